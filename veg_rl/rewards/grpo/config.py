"""TRL's GRPO settings, extended with those of the VEG reward."""

import logging
import traceback
from collections.abc import Iterator, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from trl import GRPOConfig

from veg_rl.agent.dialect import Dialect
from veg_rl.backends.vllm.startup import import_vllm
from veg_rl.errors import InputError, brief
from veg_rl.rewards.common.sharding import check_process
from veg_rl.rewards.credit import smallest_outcome_gap
from veg_rl.settings.training import RewardSettings, TrainerSettings, refuse_unsupported

log = logging.getLogger(__name__)


def needs_logprobs(args: Any) -> bool:
    """Whether TRL's loss will use the sampler's log-probabilities."""
    return bool(args.vllm_importance_sampling_correction) or args.off_policy_mask_threshold is not None


def check_vllm_settings(args: Any) -> None:
    """Refuse those of TRL's settings that would be ignored, or would bias the loss."""
    if not args.use_vllm:
        return
    if args.vllm_structured_outputs_regex is not None:
        raise InputError("`vllm_structured_outputs_regex` is not supported: the dialect shapes the turns")
    # TRL corrects for top-p and top-k truncation only in its own generation.
    if needs_logprobs(args) and (args.top_p < 1 or args.top_k):
        raise InputError(
            "with `top_p` or `top_k`, vLLM's log-probabilities are not comparable with the policy's; leave "
            "both out, or turn off `vllm_importance_sampling_correction` and `off_policy_mask_threshold`"
        )
    if args.vllm_mode == "server" and (args.vllm_tensor_parallel_size != 1 or args.vllm_enable_sleep_mode):
        raise InputError(
            "`vllm_tensor_parallel_size` and `vllm_enable_sleep_mode` have no effect on a server; "
            "give `vllm serve` its own flags"
        )


@contextmanager
def starting_vllm(args: Any) -> Iterator[None]:
    """Wrap TRL's constructor, so that errors from its vLLM set-up become `InputError`."""
    if args.use_vllm:
        import_vllm()
    try:
        yield
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
        if not any(module.startswith("trl.generation.") for module in modules):
            raise
        raise InputError(f"cannot train with vLLM in {args.vllm_mode} mode: {brief(error)}") from error


@dataclass
class VegConfig(RewardSettings, TrainerSettings, GRPOConfig):
    """`veg_rl.settings.training` declares our fields."""

    def __post_init__(self) -> None:
        if not torch.accelerator.is_available():
            self.use_cpu = True
        if getattr(self, "use_cpu", False) and getattr(self, "bf16", None) is None:
            self.bf16 = False  # TRL's default is slow on most CPUs, and coarsens the readings
        self._check_values()
        super().__post_init__()
        check_process(self)
        self._check_ranking()

    def _check_values(self) -> None:
        refuse_unsupported(vars(self))
        self.check()
        if self.importance_sampling_level == "sequence" and self.step_weight and self.credit_to == "turn":
            raise InputError(
                "`importance_sampling_level` sequence gives every token of a rollout the same gradient, "
                "which would blur each turn's credit; use token, or set `credit_to` to rollout"
            )
        if self.correct_by and (self.judge_url or self.judge_model):
            raise InputError("give `correct_by` or a judge, not both: one signal says what is right")
        if not self.temperature > 0:
            raise InputError(f"`temperature` must be above 0, not {self.temperature}")
        check_vllm_settings(self)

    def _check_ranking(self) -> None:
        gap = 1.0 if self.scale_rewards == "none" else smallest_outcome_gap(self.num_generations)
        penalty = self.step_weight * -self.credit_floor
        if self.credit_to != "reward" and penalty >= gap:
            log.warning(
                f"A wrong rollout can outrank a right one: step_weight x |credit_floor| is {penalty:.2f}, "
                f"and outcomes may differ by only {gap:.2f}. Lower either, or standardise 4 or more siblings."
            )

    def to_dict(self) -> dict[str, Any]:
        """The settings for the loggers, without the judge's URL, which may hold an API key."""
        return {name: value for name, value in super().to_dict().items() if name != "judge_url"}

    def check_enough(self, items: Sized) -> None:
        """TRL drops an incomplete batch, so with too few items it would train on nothing."""
        if len(items) < (needed := self.generation_batch_size // self.num_generations):
            raise InputError(f"one batch needs {needed} training items, and there are {len(items)}")

    def for_training(self, dialect: Dialect) -> Dialect:
        """The dialect with TRL's sampling settings, which the loss's log-probabilities assume."""
        return dialect.with_settings(
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k or 0,
            presence_penalty=0.0,
            max_tokens=self.max_completion_length,
        )
