"""Reward functions and a zoom environment for TRL's own GRPOTrainer. A rollout gets one number of credit."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from datasets import Dataset

from veg_rl.agent.answers import states_answer
from veg_rl.agent.calls import find_calls
from veg_rl.agent.dialect import Dialect
from veg_rl.agent.loading import load_dialect
from veg_rl.agent.tasks import run, together
from veg_rl.backends.hf.backend import TransformersBackend
from veg_rl.errors import InputError
from veg_rl.nouns import Ending, Sample, Trajectory
from veg_rl.rewards.credit import CreditRule
from veg_rl.rewards.episodes.assessment import Assessment, Assessor, in_full
from veg_rl.rewards.episodes.metrics import of_diagnosis
from veg_rl.rewards.episodes.monitor import Monitor
from veg_rl.rewards.stock.environment import dataset_for, environment_for
from veg_rl.rewards.stock.rollouts import Rollouts
from veg_rl.seeds import seed_for
from veg_rl.settings.audit import BATCH_SIZE, AuditSettings, ModelSettings
from veg_rl.settings.fields import check_keywords
from veg_rl.settings.training import RewardSettings, TrainerSettings

LogMetric = Callable[[str, float], None]

# These generation settings can end a turn without an end-of-turn token.
_CUTTING = ("max_new_tokens", "max_tokens", "stop", "stop_strings", "stop_token_ids", "eos_token_id")


class Zoom:
    """Give TRL `dataset(...)`, `environment` and the three reward functions, then `attach` the trainer."""

    def __init__(
        self,
        dialect: str | Path | Dialect,
        *,
        rule: CreditRule | None = None,
        counterfactuals: int = RewardSettings.counterfactuals,
        batch_size: int = BATCH_SIZE,
        cache_gib: float | None = None,
        full_probe_every: int = TrainerSettings.full_probe_every,
    ) -> None:
        check_keywords(ModelSettings, batch_size=batch_size, cache_gib=cache_gib)
        check_keywords(TrainerSettings, full_probe_every=full_probe_every)
        self.environment = environment_for(load_dialect(dialect))
        self.dialect = self.environment.dialect
        rule = rule or CreditRule()
        amounts = asdict(rule)
        AuditSettings.taken_from({**amounts, "counterfactuals": counterfactuals})  # only to check them
        amounts["veg_epsilon"] = amounts.pop("epsilon")
        settings = RewardSettings(**amounts, counterfactuals=counterfactuals, stop_weight=0)
        self._assessor = Assessor(self.dialect, settings)
        self._batch_size, self._cache_gib, self._full_every = batch_size, cache_gib, full_probe_every
        self._trainer: Any = None

    def dataset(self, samples: Sequence[Sample]) -> Dataset:
        """A row for each sample, with its other columns. The environment supplies the image."""
        return dataset_for(self.dialect, samples)

    def attach(self, trainer: Any) -> None:
        """Give the probe the trainer's policy, ban sampling of image placeholders, and set the call limit."""
        _check(trainer, self.environment)
        rollouts = Rollouts(self.dialect, trainer)
        if settings := rollouts.encoder.pixels.settings:
            raise InputError(f"TRL ignores the dialect's images.processor; set {settings} on the processor")
        banned = sorted(rollouts.banned_ids)
        if not trainer.use_vllm:
            config = trainer.generation_config
            config.suppress_tokens = sorted({*(config.suppress_tokens or ()), *banned})
        elif not {*banned} <= {*map(int, (trainer.args.generation_kwargs or {}).get("logit_bias", ()))}:
            bias = {"logit_bias": dict.fromkeys(banned, -100)}
            raise InputError(f"vLLM could sample an image placeholder; set generation_kwargs={bias}")
        if trainer.args.max_tool_calling_iterations is None:
            trainer.max_tool_calling_iterations = self.dialect.limits.max_calls
        self._trainer, self._rollouts = trainer, rollouts
        self._monitor = Monitor(trainer.temperature)

    def outcome_reward(self, log_metric: LogMetric, **batch: Any) -> list[float]:
        """1 for the right answer, else 0."""
        rewards = [float(sample.solved_by(trajectory)) for sample, trajectory in self._trajectories(batch)]
        return _logged(log_metric, "veg/outcome", rewards)

    def format_reward(self, log_metric: LogMetric, **batch: Any) -> list[float]:
        """1 if every call is well formed, and the last turn answers in the dialect's form with no call."""
        rewards = [
            float(
                trajectory.ending is Ending.ANSWERED
                and not any(call.malformed for call in trajectory.calls)
                and states_answer(self.dialect, trajectory.turns[-1].text, sample.question)
                and not find_calls(self.dialect, trajectory.turns[-1].text)
            )
            for sample, trajectory in self._trajectories(batch)
        ]
        return _logged(log_metric, "veg/format", rewards)

    def veg_reward(self, log_metric: LogMetric, **batch: Any) -> list[float]:
        """The sum of the rollout's step credit, and at least the rule's floor."""
        trainer, settings = self._trainer, self._assessor.settings
        assessed = self._assess(self._trajectories(batch))
        self._report(assessed, log_metric)
        size = trainer.num_generations if trainer.model.training else trainer.num_generations_eval
        outcomes = gather_object([each.correct for each in assessed])  # siblings may span processes
        rewards = []
        for index, each in enumerate(assessed, trainer.accelerator.process_index * len(assessed)):
            solved = any(outcomes[index - index % size :][:size])
            credit = float(sum(each.call_credit(settings, group_solved=solved)))
            rewards.append(max(credit, settings.credit_floor))
        return _logged(log_metric, "veg/credit", rewards)

    def _trajectories(self, batch: dict[str, Any]) -> list[tuple[Sample, Trajectory]]:
        if self._trainer is None:
            raise InputError("call zoom.attach(trainer) before training")
        columns = (batch[key] for key in ("environments", "prompts", "completions", "completion_ids"))
        return [(row[0].sample, self._rollouts.of(*row)) for row in zip(*columns, strict=True)]

    def _assess(self, rollouts: Sequence[tuple[Sample, Trajectory]]) -> list[Assessment]:
        trainer, step = self._trainer, self._trainer.state.global_step
        seed, probed = trainer.args.seed + step, in_full(len(rollouts), self._full_every, step)
        tasks = (
            self._assessor.assess(sample, trajectory, seed_for(seed, sample.id, "counterfactual"), full)
            for (sample, trajectory), full in zip(rollouts, probed, strict=True)
        )
        model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        encoder = self._rollouts.encoder
        with trainer.accelerator.autocast():
            # A new backend each time, so that its caches never hold results of older weights.
            backend = TransformersBackend(model, encoder, self._batch_size, cache_gib=self._cache_gib)
            return run(backend, together(tasks))

    def _report(self, assessed: Sequence[Assessment], log_metric: LogMetric) -> None:
        for each in assessed:
            log_metric("veg/calls", len(each.trajectory.calls))
            log_metric("veg/dropped_calls", len(each.trajectory.calls) - each.trajectory.seen)
            for name, value in of_diagnosis(each.diagnosis) if each.diagnosis and each.probed_in_full else ():
                log_metric(f"veg/{name}", value)
        diagnoses = [each.diagnosis for each in assessed if each.diagnosis]
        self._monitor.see_readings(self._trainer.state.global_step, diagnoses, last=False)


def _logged(log_metric: LogMetric, name: str, rewards: list[float]) -> list[float]:
    for reward in rewards:
        log_metric(name, reward)
    return rewards


def _check(trainer: Any, environment: type) -> None:
    factories = list((trainer.environment_factories or {}).values())
    if factories != [environment] or len(trainer.tools) != 1 or trainer.rollout_func is not None:
        raise InputError("give TRL environment_factory=zoom.environment, and no tools or rollout_func")
    zero = getattr(trainer.accelerator.state, "deepspeed_plugin", None)
    split = getattr(trainer.accelerator.parallelism_config, "non_data_parallel_size", 1) > 1
    if trainer.is_fsdp_enabled or split or (zero is not None and zero.zero_stage == 3):
        raise InputError(
            "each process runs the probe on its own, so the model cannot be sharded (FSDP, ZeRO-3, tensor "
            "parallelism); use DDP, or VegTrainer"
        )
    if cutting := [key for key in _CUTTING if key in (trainer.args.generation_kwargs or {})]:
        raise InputError(f"generation_kwargs[{cutting[0]!r}] hides the ends of turns; remove it")
