"""Checks of each step's gradient: that it is finite, and that it reaches every weight that is to learn."""

import logging
from collections.abc import Container, Iterable, Mapping
from typing import Any

import torch
from transformers import TrainerCallback

from veg_rl.backends.checkpoint import under_adapter
from veg_rl.backends.hf.vision import tower_weights
from veg_rl.errors import BackendError, InputError

log = logging.getLogger(__name__)

_GIVE_UP = 10  # skipped steps in a row


class GradientCheck(TrainerCallback):
    """Not for DeepSpeed, which keeps the gradients to itself. There only the check before saving applies."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        self._first, self._in_a_row, self._skipped = True, 0, 0

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, model: Any = None, **_: Any) -> None:
        trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        if self._first:
            self._first = False
            _check_reach(trained, {id(weight) for weight in tower_weights(under_adapter(model))})
        gradients = [weight.grad for weight in trained.values() if weight.grad is not None]
        if self._accelerator.scaler is not None or all_finite(gradients, self._accelerator):
            self._in_a_row = 0  # float16's scaler skips such steps itself
            return
        for weight in trained.values():
            weight.grad = None  # the optimizer then leaves it and its moments alone
        self._skipped, self._in_a_row = self._skipped + 1, self._in_a_row + 1
        step = state.global_step + 1
        if self._in_a_row == _GIVE_UP:
            raise BackendError(f"the gradient has not been finite for {_GIVE_UP} steps, up to step {step}")
        if state.is_world_process_zero:
            log.warning(
                "Step %d is skipped, as its gradient is not finite. Skipped so far: %d.", step, self._skipped
            )


def _check_reach(trained: Mapping[str, torch.Tensor], tower: Container[int]) -> None:
    """A batch need not reach every expert, and LLaVA does not use its vision encoder's last layer."""
    seeing = any(weight.grad is not None for weight in trained.values() if id(weight) in tower)
    excused = {
        name for name, weight in trained.items() if "expert" in name or (seeing and id(weight) in tower)
    }
    if idle := [name for name, weight in trained.items() if weight.grad is None and name not in excused]:
        raise InputError(
            f"{len(idle)} of the weights to train get no gradient, such as {idle[0]}; leave them out"
        )


def all_finite(tensors: Iterable[torch.Tensor], accelerator: Any) -> bool:
    """In every process's shards. All processes call this together."""
    shards = (
        getattr(own, "ds_tensor", own.to_local() if hasattr(own, "to_local") else own) for own in tensors
    )
    sound = [shard.isfinite().all().to(accelerator.device) for shard in shards]
    faulty = ~torch.stack(sound).all() if sound else torch.tensor(False, device=accelerator.device)
    return not accelerator.reduce(faulty.float(), "sum").item()
