"""TRL's GRPOTrainer with the audit's rollouts and probe, and a credit for each turn.

TRL still standardises the outcome, computes the policy loss, and does the optimising and logging.
"""

import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from datasets import Dataset

from veg_rl.agent.dialect import Dialect
from veg_rl.agent.loading import load_dialect
from veg_rl.agent.tasks import Services, run, together
from veg_rl.data.items import check_held_out, check_samples
from veg_rl.errors import InputError
from veg_rl.models.services import OpenServices
from veg_rl.nouns import Sample
from veg_rl.protocol import Score
from veg_rl.rewards.credit import turn_advantages
from veg_rl.rewards.episodes import metrics
from veg_rl.rewards.episodes.assessment import in_full
from veg_rl.rewards.episodes.confidence import Forced
from veg_rl.rewards.episodes.episode import Episode
from veg_rl.rewards.episodes.failures import Failures
from veg_rl.rewards.episodes.grading import AuditGrading, Grader
from veg_rl.rewards.episodes.maker import EpisodeMaker
from veg_rl.rewards.episodes.monitor import Monitor
from veg_rl.rewards.episodes.user_rewards import RewardFunc, reward_arguments
from veg_rl.rewards.grpo.auditing import AuditCallback
from veg_rl.rewards.grpo.config import VegConfig
from veg_rl.rewards.grpo.forecast import Forecast
from veg_rl.rewards.grpo.generation import Generation
from veg_rl.rewards.grpo.loss import EpisodeTrainer
from veg_rl.rewards.grpo.reward_functions import RewardFunctions
from veg_rl.rewards.grpo.vllm_start import starting_vllm
from veg_rl.rewards.rivals import RIVALS
from veg_rl.seeds import seed_for


class VegTrainer(EpisodeTrainer):
    """Trains `model` on `samples` in `dialect`. Other keywords, such as `peft_config`, go to TRL.

    `reward_funcs` are TRL reward functions to add to the outcome. `held_out` is for `args.audit_steps`.
    """

    def __init__(
        self,
        model: Any,
        args: VegConfig,
        samples: Sequence[Sample],
        dialect: str | Path | Dialect,
        *,
        reward_funcs: Sequence[RewardFunc] = (),
        held_out: Sequence[Sample] = (),
        **kwargs: Any,
    ) -> None:
        samples, held_out = check_samples(samples), check_samples(held_out)
        args.check_enough(samples)
        if args.audit_steps and not held_out:
            raise InputError("`audit_steps` needs `held_out` items")
        check_held_out(samples, held_out)
        self._samples = samples
        services = args.services()
        chosen = services.functions.offered_in(load_dialect(dialect))
        terms = RewardFunctions.of(args, reward_funcs)
        self._services = OpenServices(services, chosen)
        grader = Grader(args.correct_by, terms.grades, self._reward_extras, self._services.handlers)

        prompts = [sample.question.text for sample in samples]
        rows = Dataset.from_dict({"prompt": prompts, "index": list(range(len(samples)))})
        own_weights, args.reward_weights = args.reward_weights, terms.weights
        try:
            with starting_vllm(args):
                super().__init__(chosen, model, terms.funcs, args, rows, **kwargs)
        finally:
            args.reward_weights = own_weights

        self._maker = EpisodeMaker(args.for_training(chosen), self._encoder, args, grader)
        self.max_completion_length = self._maker.dialect.limits.max_tokens
        self.rollout_func = self._hand_over
        self._generation = Generation(self, self._encoder)
        if args.process_index == 0:
            Forecast.of(samples, self._maker.dialect, self._encoder).check(*self._generation.context())
        self._monitor = Monitor(args.temperature)
        self._failures = Failures(quiet=args.process_index > 0)
        self._credit: list[list[float]] = []  # of each call in the current episodes
        self._probe_seconds = 0.0  # since the last log
        if args.audit_steps:
            grading = AuditGrading(args.correct_by, terms.grades) if terms.grades else None
            self.add_callback(AuditCallback(self, held_out, grading))

    def _set_signature_columns_if_needed(self) -> None:
        self._signature_columns = ["prompt", "index"]

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        episodes = self._in_hand = self._make_episodes([self._samples[row["index"]] for row in inputs])
        for siblings in self._by_item([(episode.sample.id, episode.error) for episode in episodes]):
            self._failures.see(siblings[0][0], [error for _, error in siblings])
        if self._is_last_batch() and not self._resumed:
            self._failures.check_any_succeeded()
        # One item's rollouts may span processes, so their outcomes and credit are gathered first.
        outcomes = self._by_item([episode.correct for episode in episodes])
        solved = self._own([any(siblings) for siblings in outcomes for _ in siblings])
        pairs = zip(episodes, solved, strict=True)
        self._credit = [e.call_credit(self.args, group_solved=any_right) for e, any_right in pairs]
        for name, value in metrics.of_batch(self._maker, episodes, self._credit, outcomes):
            self._log_metric(f"veg/{name}", value)
        for name, column in metrics.columns(episodes, self._credit).items():
            self._log_completion_extra(name, column)
        batch: dict[str, Any] = super()._generate_and_score_completions(inputs)

        judged = batch["tool_mask"].new_tensor([episode.correct is not None for episode in episodes])
        batch["tool_mask"] = batch["tool_mask"] * judged[:, None]
        in_loss = batch["tool_mask"] * batch["completion_mask"]
        advantages = batch["advantages"][:, None].repeat(1, in_loss.size(1))
        if self.args.rival:
            advantages, weight, added = advantages * 0, 1.0, self._rival_advantages(episodes)
        else:
            weight, added = self.args.step_weight, self._step_advantages(episodes)
        for row, episode, turns in zip(advantages, episodes, added, strict=True):
            if turns is not None:
                row[: len(episode.completion)] += weight * row.new_tensor(episode.per_token(turns))
        return batch | {
            "advantages": advantages * in_loss,
            "num_items_in_batch": self.accelerator.gather(in_loss.sum()).sum(),
            "episodes": episodes,
        }

    def _make_episodes(self, samples: Sequence[Sample]) -> list[Episode]:
        for path in self._services.images.iterdir() if self._services.images else ():  # of the last batch
            path.unlink()
        first = self.accelerator.process_index * len(samples)
        seeds = (seed_for(self.args.seed, s.id, self._micro_step, first + i) for i, s in enumerate(samples))
        every = 1 if self.args.log_completions else self.args.full_probe_every  # a group needs every VEG
        full = in_full(len(samples), every, self.state.global_step)
        tasks = map(self._maker.make, samples, seeds, full)
        with self._generation.backends() as (backend, policy):
            probing: Services = {Score: self._timed(backend.score), Forced: self._timed(backend.generate)}
            episodes = run(backend, together(tasks), {**self._maker.grader.services, **probing})
            self._features = {}
            self._hold_features(policy, [row for episode in episodes for row in episode.rows])
        return episodes

    def _hand_over(self, prompts: list[str], trainer: "VegTrainer") -> dict[str, Any]:
        """TRL's `rollout_func`. The rollouts are already made."""
        episodes = self._in_hand
        return {
            "prompt_ids": [list(e.row.ids[: e.completion.start]) for e in episodes],
            "completion_ids": [list(e.row.ids[e.completion.start :]) for e in episodes],
            "env_mask": [[int(own) for own in e.per_token([1] * len(e.row.sampled))] for e in episodes],
            "logprobs": self._generation.logprobs(episodes),
        }

    def _calculate_rewards(self, *_: Any) -> torch.Tensor:
        """Run TRL's reward step on the rollout loop's messages. An unjudged rollout gets no reward at all."""
        episodes = self._in_hand
        columns = reward_arguments([(e.sample, e.trajectory) for e in episodes]) | {
            "correct": [e.correct for e in episodes],
            "well_formed": [metrics.valid_format(self.dialect, e) for e in episodes],
            "total_credit": [sum(credit) for credit in self._credit],
        }
        conversations = [columns.pop(key) for key in ("prompts", "completions", "completion_ids")]
        rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
        rewards: torch.Tensor = super()._calculate_rewards(rows, *conversations)
        rewards[rewards[:, 0].isnan()] = torch.nan
        self._show_monitor(rewards)
        return rewards

    def _reward_extras(self) -> dict[str, Any]:
        # Grading is not done in batch order, so `log_extra` columns would not line up with TRL's table.
        return {"trainer_state": self.state, "log_metric": self._log_metric, "log_extra": lambda *_: None}

    def _step_advantages(self, episodes: Sequence[Episode]) -> list[list[float] | None]:
        """For each turn, what its credit adds to its advantage. None for a rollout that gets nothing."""
        if self.args.credit_to == "reward":
            return [None] * len(episodes)
        whole = self.args.credit_to == "rollout"
        own = [
            None if e.correct is None else [sum(credit)] if whole else e.by_turn(credit)
            for e, credit in zip(episodes, self._credit, strict=True)
        ]
        centred = self._among_siblings(own, partial(turn_advantages, rule=self.args.credit_rule()))
        pairs = zip(episodes, centred, strict=True)
        return [turns * len(e.trajectory.turns) if turns and whole else turns for e, turns in pairs]

    def _rival_advantages(self, episodes: Sequence[Episode]) -> list[list[float] | None]:
        rival = RIVALS[self.args.rival]
        weight = rival.weight if self.args.rival_weight is None else self.args.rival_weight
        return self._among_siblings(
            [e.as_sibling() for e in episodes], lambda own: rival.advantages(own, weight)
        )

    def _among_siblings(self, own: list[Any], compare: Callable[[Any], list[Any]]) -> list[Any]:
        """Apply `compare` to each item's values from all processes. A None is left out, and stays None."""
        results = []
        for siblings in self._by_item(own):
            judged = iter(compare([value for value in siblings if value is not None]))
            results += [None if value is None else next(judged) for value in siblings]
        return self._own(results)

    def _by_item(self, own: list[Any]) -> list[list[Any]]:
        """Gather values from all processes, and split them into one list of siblings for each item."""
        values, size = gather_object(own), self.num_generations
        return [values[start : start + size] for start in range(0, len(values), size)]

    def _own(self, values: list[Any]) -> list[Any]:
        count = len(values) // self.accelerator.num_processes
        return values[self.accelerator.process_index * count :][:count]

    def _show_monitor(self, rewards: torch.Tensor) -> None:
        """Give the monitor the whole batch. Readings come from this process only, which is a fair sample."""
        episodes, step = self._in_hand, self.state.global_step
        called = gather_object([bool(e.trajectory.calls) for e in episodes if not e.error])
        earned = gather_object([any(value > 0 for value in credit) for credit in self._credit])
        if not (called and self.accelerator.is_main_process):
            return
        terms = zip(self.reward_func_names, self.reward_weights, rewards.nan_to_num().T, strict=True)
        nonzero = {name: bool(values.any()) for name, weight, values in terms if weight}
        if self.args.needs_veg:
            nonzero["veg/earned"] = any(earned)
        last = self._is_last_batch()
        self._monitor.see_call_rate(step, sum(called) / len(called), self.state.log_history)
        self._monitor.see_terms(step, nonzero, last=last)
        self._monitor.see_readings(step, [e.diagnosis for e in episodes if e.diagnosis], last=last)

    def _is_last_batch(self) -> bool:
        each = self.args.steps_per_generation * self.num_iterations / self.args.gradient_accumulation_steps
        return bool(self.state.global_step + each >= self.state.max_steps)

    def _timed(self, serve: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def timed(requests: Any) -> Any:
            start = time.perf_counter()
            replies = serve(requests)
            self._probe_seconds += time.perf_counter() - start
            return replies

        return timed

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if seconds := sum(self._metrics["train"].get("step_time", ())):
            logs["veg/probe_share"], self._probe_seconds = self._probe_seconds / seconds, 0.0
        super().log(logs, start_time)
