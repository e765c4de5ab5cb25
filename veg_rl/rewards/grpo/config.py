"""TRL's GRPO settings, extended with those of the VEG reward."""

import logging
import traceback
from collections.abc import Iterator, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from trl import GRPOConfig

from veg_rl.agent.dialect import Dialect
from veg_rl.backends.vllm.startup import import_vllm
from veg_rl.errors import InputError, brief
from veg_rl.nouns import Group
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


# What an audit in training logs under `audit/`: each figure's key in `FIGURES`, and whether more is better.
AUDIT_METRICS = {
    "accuracy": ("accuracy", True),
    "ate_policy": ("policy", True),
    "ate_random_crop": ("random_crop", False),
    "calls": ("calls", False),
    "mean_veg": ("gap", True),
    **{group.value: (group.value, group is Group.CALIBRATED) for group in Group},
}


@dataclass
class VegConfig(RewardSettings, TrainerSettings, GRPOConfig):
    """`veg_rl.settings.training` declares our fields."""

    if TYPE_CHECKING:  # of transformers' own, those that are set here
        eval_strategy: str
        eval_steps: float | None
        load_best_model_at_end: bool
        metric_for_best_model: str | None
        greater_is_better: bool | None

    def __post_init__(self) -> None:
        if not torch.accelerator.is_available():
            self.use_cpu = True
        if getattr(self, "use_cpu", False) and getattr(self, "bf16", None) is None:
            self.bf16 = False  # TRL's default is slow on most CPUs, and coarsens the readings
        self._check_values()
        self._schedule_audits()
        # transformers would require an audit at every save. Here each new best is saved when it is found.
        best, self.load_best_model_at_end = self.load_best_model_at_end, False
        super().__post_init__()
        self.load_best_model_at_end = best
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

    def _schedule_audits(self) -> None:
        """The audits are transformers' evaluation, so its flags for a best checkpoint work on them."""
        if self.audit_steps:
            if self.eval_strategy == "epoch" or self.eval_steps not in (None, self.audit_steps):
                raise InputError("give `audit_steps`, or else `eval_strategy` and `eval_steps`")
            self.eval_strategy, self.eval_steps = "steps", self.audit_steps
        if self.early_stopping_patience:
            self.load_best_model_at_end = self.restore_callback_states_from_checkpoint = True
        if self.load_best_model_at_end or self.metric_for_best_model or self.save_strategy == "best":
            name = (self.metric_for_best_model or "accuracy").removeprefix("eval_").removeprefix("audit/")
            if name not in AUDIT_METRICS:
                known = ", ".join(f"audit/{own}" for own in AUDIT_METRICS)
                raise InputError(
                    f"`metric_for_best_model` is one of {known}, not {self.metric_for_best_model!r}"
                )
            if self.save_strategy == "no":
                raise InputError("a best checkpoint must be saved, so `save_strategy` cannot be no")
            self.metric_for_best_model = f"audit/{name}"
            if self.greater_is_better is None:
                self.greater_is_better = AUDIT_METRICS[name][1]
            if self.eval_strategy == "no":
                self.eval_strategy = "epoch" if self.save_strategy == "epoch" else "steps"
                self.eval_steps = self.eval_steps or self.save_steps
        elif self.eval_steps and self.eval_strategy == "no":
            self.eval_strategy = "steps"
        self.per_device_eval_batch_size = self.num_generations_eval or self.num_generations  # TRL checks it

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
