"""TRL's GRPOTrainer with the audit's rollouts and probe, and a credit for each turn.

TRL still standardises the outcome, computes the policy loss, and does the optimising and logging.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object, is_peft_model
from datasets import Dataset
from transformers import EarlyStoppingCallback, Trainer
from trl import GRPOTrainer
from trl.models import unwrap_model_for_generation
from trl.trainer.utils import split_tensor_dict

from veg_rl.agent.dialect import Dialect
from veg_rl.agent.loading import load_dialect
from veg_rl.agent.tasks import Services, run, together
from veg_rl.backends.checkpoint import NO_HUB_KERNELS
from veg_rl.backends.hf.backend import TransformersBackend
from veg_rl.data.items import check_held_out, check_samples
from veg_rl.errors import InputError
from veg_rl.files import read_json
from veg_rl.models.services import OpenServices, ServiceSettings
from veg_rl.nouns import Sample
from veg_rl.protocol import Forced, Score
from veg_rl.rewards.common.likelihood import Likelihood
from veg_rl.rewards.common.saving import SavesSafely, check_saving, newest_checkpoint, position_file
from veg_rl.rewards.common.sharding import check_engine, unsharded
from veg_rl.rewards.episodes import metrics
from veg_rl.rewards.episodes.assessment import in_full
from veg_rl.rewards.episodes.episode import Episode
from veg_rl.rewards.episodes.failures import Failures
from veg_rl.rewards.episodes.grading import AuditGrading, Grader, RewardFunc, reward_arguments
from veg_rl.rewards.episodes.maker import EpisodeMaker
from veg_rl.rewards.episodes.monitor import Monitor
from veg_rl.rewards.grpo.auditing import Auditor
from veg_rl.rewards.grpo.config import VegConfig, starting_vllm
from veg_rl.rewards.grpo.forecast import Forecast
from veg_rl.rewards.grpo.generation import Generation
from veg_rl.rewards.grpo.loss import Forward
from veg_rl.rewards.grpo.reward_functions import RewardFunctions
from veg_rl.rewards.grpo.siblings import Siblings
from veg_rl.seeds import seed_for


class VegTrainer(SavesSafely, GRPOTrainer):
    """Trains `model` on `samples` in `dialect`. Other keywords, such as `peft_config`, go to TRL.

    `reward_funcs` are TRL reward functions to add to the outcome. `held_out` is for the audits in training.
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
        if args.eval_strategy != "no" and not held_out:
            raise InputError("an audit in training needs `held_out` items")
        check_held_out(samples, held_out)
        self._samples = samples
        services = ServiceSettings.of(args)
        chosen = services.functions.offered_in(load_dialect(dialect))
        terms = RewardFunctions.of(args, reward_funcs)
        self._services = OpenServices(services, chosen)
        grader = Grader(args.correct_by, terms.grades, self._reward_extras, self._services.handlers)

        prompts = [sample.question.text for sample in samples]
        rows = Dataset.from_dict({"prompt": prompts, "index": list(range(len(samples)))})
        adapter = kwargs.get("peft_config") is not None or (
            not isinstance(model, str) and is_peft_model(model)
        )
        check_engine(args, adapter=adapter)
        own_weights, args.reward_weights = args.reward_weights, terms.weights
        own_loading = args.model_init_kwargs
        if isinstance(model, str) or (args.beta and not adapter):  # TRL then loads the model, or a reference
            args.model_init_kwargs = NO_HUB_KERNELS | (own_loading or {})
        try:
            with starting_vllm(args):  # `evaluate` reads no rows, but transformers asks for some
                super().__init__(chosen, model, terms.funcs, args, rows, rows, **kwargs)
        finally:
            args.reward_weights, args.model_init_kwargs = own_weights, own_loading

        self._likelihood = Likelihood(self.model, self.processing_class, chosen, args, self.accelerator)
        self._encoder = encoder = self._likelihood.encoder
        self._maker = EpisodeMaker(args.for_training(chosen), encoder, args, grader)
        self._siblings = Siblings(args, self.num_generations, self.accelerator)
        vllm = self.vllm_generation if args.use_vllm else None
        self._generation = Generation(args, self.model, encoder, self.policy, vllm)
        self._monitor = Monitor(args.temperature)
        self._failures = Failures(quiet=args.process_index > 0)
        self.eos_token_ids.extend(encoder.end_of_turn_ids)  # TRL detects truncation by these
        self.max_completion_length = self._maker.dialect.limits.max_tokens
        self.rollout_func = self._hand_over
        if args.process_index == 0:
            Forecast.of(samples, self._maker.dialect, encoder).check(*self._generation.context())
        grading = AuditGrading(args.correct_by, terms.grades) if terms.grades else None
        self._auditor = Auditor(args, self.policy, chosen, held_out, ServiceSettings.of(args, grading))
        if args.early_stopping_patience:
            self.add_callback(EarlyStoppingCallback(args.early_stopping_patience))

        # TRL's methods pass only tensors, so what lies behind those tensors is kept here.
        self._in_hand: Sequence[Episode] = ()
        self._credit: list[list[float]] = []  # of each of their calls
        self._branch_loss: torch.Tensor | None = None
        self._probe_seconds = 0.0  # since the last log
        self._resumed_at = {"epochs": 0, "micro_steps": 0}
        self._saved_at = 0  # the micro-step of the last checkpoint
        self._save_is_due = self._audit_is_due = False

    @contextmanager
    def policy(self) -> Iterator[TransformersBackend]:
        """A backend on the current weights. All processes must enter together, then each works alone."""
        checkpointing = self.args.gradient_checkpointing_kwargs
        with (
            unwrap_model_for_generation(
                self.model_wrapped, self.accelerator, gradient_checkpointing_kwargs=checkpointing
            ) as model,
            unsharded(model),
            self.accelerator.autocast(),
        ):
            # A new backend each time, so that its caches never hold results of older weights.
            backend = self._likelihood.backend(model, self.args.rollout_batch_size)
            try:
                yield backend
            finally:
                backend.forget()  # the backward pass needs the memory

    # Rollouts and advantages

    def _prepare_inputs(self, generation_batch: Any) -> dict[str, Any]:
        """Like TRL's, but with no shuffle: siblings in one micro-batch compute their prompt only once."""
        parts = self.args.steps_per_generation
        if self._step % (parts * self.num_iterations) == 0:
            batch = self._generate_and_score_completions(generation_batch)
            self._buffered_inputs = split_tensor_dict(batch, parts)
        return dict(self._buffered_inputs[self._step % parts])

    def _set_signature_columns_if_needed(self) -> None:
        self._signature_columns = ["prompt", "index"]

    def _generate_and_score_completions(self, inputs: list[dict[str, Any]]) -> dict[str, Any]:
        episodes = self._in_hand = self._make_episodes([self._samples[row["index"]] for row in inputs])
        for siblings in self._siblings.by_item([(episode.sample.id, episode.error) for episode in episodes]):
            self._failures.see(siblings[0][0], [error for _, error in siblings])
        if self._is_last_batch() and not self._resumed_at["micro_steps"]:
            self._failures.check_any_succeeded()
        # One item's rollouts may span processes, so their outcomes and credit are gathered first.
        outcomes = self._siblings.by_item([episode.correct for episode in episodes])
        self._credit = self._siblings.credit(episodes, outcomes)
        for name, value in metrics.of_batch(self._maker, episodes, self._credit, outcomes):
            self._log_metric(f"veg/{name}", value)
        for name, column in metrics.columns(episodes, self._credit).items():
            self._log_completion_extra(name, column)
        batch: dict[str, Any] = super()._generate_and_score_completions(inputs)

        judged = batch["tool_mask"].new_tensor([episode.correct is not None for episode in episodes])
        batch["tool_mask"] = batch["tool_mask"] * judged[:, None]
        in_loss = batch["tool_mask"] * batch["completion_mask"]
        advantages = batch["advantages"][:, None].repeat(1, in_loss.size(1))
        advantages, weight = (advantages * 0, 1.0) if self.args.rival else (advantages, self.args.step_weight)
        added = self._siblings.advantages(episodes, self._credit)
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
        each = self.args.gradient_accumulation_steps
        micro_step = self.state.global_step * each + self._step % each  # counting those before a resume
        seeds = (seed_for(self.args.seed, s.id, micro_step, first + i) for i, s in enumerate(samples))
        every = 1 if self.args.log_completions else self.args.full_probe_every  # a group needs every VEG
        full = in_full(len(samples), every, self.state.global_step)
        tasks = map(self._maker.make, samples, seeds, full)
        with self._generation.backends() as (backend, policy):
            probing: Services = {Score: self._timed(backend.score), Forced: self._timed(backend.generate)}
            episodes = run(backend, together(tasks), {**self._maker.grader.services, **probing})
            self._last_loaded_step = self.state.global_step  # stops TRL from sending vLLM the weights again
            self._likelihood.drop_features()
            self._likelihood.hold_features(policy, [row for episode in episodes for row in episode.rows])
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

    # The loss

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> torch.Tensor:
        self._in_hand = inputs["episodes"]
        loss: torch.Tensor = super()._compute_loss(model, inputs)
        branch_loss, self._branch_loss = self._branch_loss, None
        return loss if branch_loss is None else loss.add(branch_loss / self._divisor(inputs))

    def _divisor(self, inputs: dict[str, Any]) -> Any:
        """What TRL divides the sum over tokens by, so that a branch weighs the same under every loss."""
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
        """TRL's version would drop the crops. This one runs the current episodes with all their images."""
        assert len(self._in_hand) == len(input_ids), "the episodes in hand are not this batch's"
        logps, entropies, aux_losses = [], list[torch.Tensor](), []
        size, router = (
            batch_size or len(input_ids),
            {"output_router_logits": True} if compute_aux_loss else {},
        )
        for start in range(0, len(input_ids), size):
            forward = Forward.of(self._likelihood, model, self._in_hand[start : start + size], **router)
            logps += forward.by_token("log_probs", logits_to_keep)
            entropies += forward.by_token("entropy", logits_to_keep) if compute_entropy else ()
            aux_losses.append(forward.output.aux_loss)
            if forward.branches:
                self._branch_loss, mean = forward.branch_losses(self.args.branch_weights.aim)
                self._log_alone("veg/branch_loss", mean)  # another process may have no branch
        return (
            torch.stack(logps),
            torch.stack(entropies) if compute_entropy else None,
            torch.stack(aux_losses).mean() if compute_aux_loss else None,
        )

    # Audits

    def evaluate(self, *_: Any, **__: Any) -> dict[str, float]:
        """Audit the held-out items. Figures are logged under `audit/` and returned under `eval_audit/`."""
        figures = self._auditor.figures(self.state.global_step)
        Trainer.log(self, dict(figures))  # TRL's own would add the training's metrics, and clear them
        metrics = {f"eval_{name}": value for name, value in figures.items()}
        if name := self.args.metric_for_best_model:
            metrics.setdefault(f"eval_{name}", math.nan)  # one that is missing is never the best
        self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def _determine_best_metric(self, metrics: dict[str, float], trial: Any) -> bool:
        is_best = bool(super()._determine_best_metric(metrics, trial))
        self.control.should_save |= is_best
        return is_best

    # Resuming, exactly as if there had been no interruption

    def train(
        self, resume_from_checkpoint: str | Path | bool | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        check_saving(self.args)
        start = resume_from_checkpoint
        if start is True and (start := newest_checkpoint(Path(self.args.output_dir))) is None:
            raise InputError(f"{self.args.output_dir} holds no checkpoint to resume from")
        self._resumed_at = read_json(position_file(start)) if start else {"epochs": 0, "micro_steps": 0}
        self._step = self._saved_at = self._resumed_at["micro_steps"]
        return super().train(str(start) if start else None, *args, **kwargs)

    def _position(self) -> dict[str, int]:
        return {"epochs": int(self.state.epoch), "micro_steps": self._step}

    def _get_train_sampler(self, dataset: Any = None) -> Any:
        sampler = super()._get_train_sampler(dataset)
        for _ in range(self._resumed_at["epochs"]):  # skip the orders of finished epochs, so none is repeated
            next(iter(sampler))
        return sampler

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        """A checkpoint stores no rollouts, so saving waits until the buffered ones are used up.

        So does an audit that may choose a checkpoint.
        """
        used_up = self._step % (self.args.steps_per_generation * self.num_iterations) == 0
        control = self.control
        due = (self._save_is_due or control.should_save) and self._step != self._saved_at
        control.should_save, self._save_is_due = due and used_up, due and not used_up
        if self.args.metric_for_best_model:
            due = self._audit_is_due or control.should_evaluate
            control.should_evaluate, self._audit_is_due = due and used_up, due and not used_up
        super()._maybe_log_save_evaluate(*args, **kwargs)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        super()._save_checkpoint(model, trial)
        self._saved_at = self._step

    # Logs

    def _log_alone(self, name: str, value: float) -> None:
        """TRL's own `_log_metric` gathers, so every process would have to call it."""
        self._metrics["train"][name].append(value)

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
