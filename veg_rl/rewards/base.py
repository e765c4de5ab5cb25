"""What TRL's GRPOTrainer needs to learn from episodes: every crop's pixels, and the branches."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import is_peft_model
from torch.nn.utils.rnn import pad_sequence
from trl.models import unwrap_model_for_generation

from veg_rl.agent.dialect import Dialect
from veg_rl.agent.loading import remember_dialect
from veg_rl.audit.encoders import make_encoder
from veg_rl.backends.layout import Layout
from veg_rl.backends.local import TransformersBackend
from veg_rl.errors import InputError
from veg_rl.rewards.episodes import Episode
from veg_rl.rewards.resuming import ResumableTrainer
from veg_rl.rewards.rows import Rows
from veg_rl.rewards.sharding import check_engine, engine_of, gather_head, reshard, unsharded

log = logging.getLogger(__name__)


class EpisodeTrainer(ResumableTrainer):
    """The half of `VegTrainer` that touches the weights. It knows nothing of rewards."""

    def __init__(
        self, dialect: Dialect, model: Any, rewards: Any, args: Any, *more: Any, **kwargs: Any
    ) -> None:
        adapted = not isinstance(model, str) and is_peft_model(model)
        check_engine(args, adapter=adapted or kwargs.get("peft_config") is not None)
        super().__init__(model, rewards, args, *more, **kwargs)
        if engine_of(args) == "fsdp" and not self.is_fsdp_enabled:  # accelerate would go on without it
            raise InputError("FSDP needs several processes with an accelerator each")
        if self.is_fsdp_enabled:  # or each process would hold a whole gradient while it accumulates
            self.accelerator.gradient_state.plugin_kwargs["sync_each_batch"] = True
        self._warn_of_rounding()
        self.dialect = dialect  # as a checkpoint remembers it, and as audits use it
        self._encoder = make_encoder(self.processing_class, dialect)
        self.eos_token_ids.extend(self._encoder.end_of_turn_ids)  # TRL tells a cut turn by them
        # TRL's methods pass tensors only. The episodes behind those tensors are kept here meanwhile.
        self._in_hand: list[Episode] = []
        self._branch_loss: torch.Tensor | None = None
        self._layout: Layout | None = None

    def _warn_of_rounding(self) -> None:
        keeps_float32 = self.accelerator.mixed_precision != "no" and engine_of(self.args)
        if not keeps_float32 and any(
            p.requires_grad and p.element_size() < 4 for p in self.model.parameters()
        ):
            log.warning(
                "The trained weights have 16 bits, so small updates will round to nothing. "
                "Load the model in float32 and set `bf16`, or use LoRA, FSDP or DeepSpeed."
            )

    @property
    def _micro_step(self) -> int:
        """Counted from the start of training, also when it has resumed."""
        each: int = self.args.gradient_accumulation_steps
        return int(self.state.global_step * each + self._step % each)

    @contextmanager
    def policy(self) -> Iterator[TransformersBackend]:
        """The weights as they are now. All processes enter together; inside, each works on its own."""
        checkpointing = self.args.gradient_checkpointing_kwargs
        with (
            unwrap_model_for_generation(
                self.model_wrapped, self.accelerator, gradient_checkpointing_kwargs=checkpointing
            ) as model,
            unsharded(model),
            self.accelerator.autocast(),
        ):
            # A new backend each time, so that no cached feature outlives the weights that made it.
            backend = TransformersBackend(
                model, self._encoder, self.args.rollout_batch_size, cache_gib=self.args.cache_gib
            )
            # A branch can then share its episode's row, if the attention takes a mask.
            takes_masks = model.config.get_text_config()._attn_implementation == "sdpa"
            self._layout = backend.layout if takes_masks else None
            try:
                yield backend
            finally:
                backend.forget()  # the backward pass needs the memory

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> torch.Tensor:
        self._in_hand = inputs["episodes"]
        # TRL trims each micro-batch's padding from every tensor but this one.
        advantages = inputs["advantages"][:, : inputs["completion_ids"].size(1)]
        loss: torch.Tensor = super()._compute_loss(model, inputs | {"advantages": advantages})
        branch_loss, self._branch_loss = self._branch_loss, None
        if branch_loss is None:
            return loss
        total: torch.Tensor = loss + self.args.stop_weight * branch_loss / self._divisor(inputs)
        return total

    def _divisor(self, inputs: dict[str, Any]) -> Any:
        """What TRL divides the sum over tokens by, so that `stop_weight` means the same under every loss."""
        accumulated = self.current_gradient_accumulation_steps
        if self.loss_type in ("dr_grpo", "luspo"):
            length = self.max_completion_length if self.loss_type == "dr_grpo" else 1
            return len(inputs["episodes"]) * length * accumulated
        # The loss tokens of one optimizer step. The losses that average by rollout come to about that.
        tokens = inputs["num_items_in_batch"].clamp(min=1) / self.accelerator.num_processes
        return tokens * accumulated / self.args.steps_per_generation

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        compute_aux_loss: bool = False,
        **_: Any,
    ) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
        """TRL's version would show the model no crop. This one runs the episodes in hand, with all pixels."""
        assert len(self._in_hand) == len(input_ids), "the episodes in hand are not this batch's"
        logps, entropies, aux_losses = [], [], []
        size = batch_size or len(input_ids)
        for start in range(0, len(input_ids), size):
            episodes = self._in_hand[start : start + size]
            # The branches ride in the pass that has a gradient: DDP allows one forward for each backward.
            rows = Rows.of(episodes, self._encoder, self._layout, branches=torch.is_grad_enabled())
            output = self._forward(model, rows.inputs, compute_aux_loss)
            for index, episode in enumerate(episodes):
                predictions = slice(episode.completion.start - 1, episode.completion.stop - 1)
                logps.append(output.log_probs[index, predictions])
                if compute_entropy:
                    entropies.append(output.entropy[index, predictions])
            aux_losses.append(output.aux_loss)
            if rows.branches:
                branch_logps = torch.stack([output.log_probs[row, at].sum() for _, row, at in rows.branches])
                weights = branch_logps.new_tensor([branch.weight for branch, _, _ in rows.branches])
                self._branch_loss = -branch_logps @ weights
                # Not gathered: another process may have no branch.
                self._metrics["train"]["veg/branch_loss"].append(-branch_logps.mean().item())
        return (
            _padded(logps, logits_to_keep),
            _padded(entropies, logits_to_keep) if compute_entropy else None,
            torch.stack(aux_losses).mean() if compute_aux_loss else None,
        )

    def _forward(self, model: Any, inputs: dict[str, torch.Tensor], aux_loss: bool) -> Any:
        """Scores the labelled tokens. The model raises if pixels and tokens disagree."""
        inputs = {key: tensor.to(self.accelerator.device) for key, tensor in inputs.items()}
        gather_head(model)
        with self.accelerator.autocast():
            output = model(
                **inputs, fused_lm_head=True, **({"output_router_logits": True} if aux_loss else {})
            )
        if not torch.is_grad_enabled():
            reshard(model)
        return output

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """The whole model or adapter, however it is sharded. All processes must call this."""
        plugin = getattr(self.accelerator.state, "fsdp_plugin", None)
        if plugin and plugin.state_dict_type.name != "FULL_STATE_DICT":  # transformers would save nothing
            self._save(output_dir, self.accelerator.get_state_dict(self.model))
        super().save_model(output_dir, _internal_call)
        if self.args.should_save:
            folder = Path(output_dir or self.args.output_dir)
            # Nothing reads this pickle of the settings, and the judge's URL in it may hold a key.
            (folder / "training_args.bin").unlink(missing_ok=True)
            remember_dialect(self.dialect, folder)
        self.accelerator.wait_for_everyone()


def _padded(rows: Sequence[torch.Tensor], width: int) -> torch.Tensor:
    """TRL may have cut a masked completion short, or padded to a multiple."""
    padded = pad_sequence(list(rows), batch_first=True)
    return torch.nn.functional.pad(padded, (0, width - padded.size(1)))
