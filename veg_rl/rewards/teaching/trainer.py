"""transformers' Trainer on lessons: cross-entropy on the teacher's tokens, and none on observations."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from transformers import Trainer, TrainingArguments
from trl.trainer.utils import add_fused_lm_head

from veg_rl.agent.dialect import Dialect
from veg_rl.agent.tasks import Services, Task, run
from veg_rl.backends.checkpoint import under_adapter
from veg_rl.backends.hf.backend import TransformersBackend
from veg_rl.errors import InputError, ItemFailed
from veg_rl.images import UnusableImage
from veg_rl.rewards.common.likelihood import Likelihood
from veg_rl.rewards.common.saving import SavesSafely
from veg_rl.rewards.common.sharding import check_process, engine_of
from veg_rl.rewards.episodes.failures import Failures
from veg_rl.rewards.teaching.lessons import Lesson, Passage, act_out, passages
from veg_rl.seeds import seed_for
from veg_rl.settings.fields import check_fields
from veg_rl.settings.training import LessonLoss, refuse_unsupported

DEFAULTS: dict[str, Any] = {
    "num_train_epochs": 1,
    "per_device_train_batch_size": 1,  # an item, with all of its lessons
    "gradient_accumulation_steps": 8,
    "learning_rate": None,
    "lr_scheduler_type": "cosine",
    "warmup_steps": 0.05,
    "logging_steps": 5,
    "report_to": "none",
}
Lessons = Callable[[int, random.Random], Task[Sequence[Lesson]]]


@dataclass
class TeachConfig(LessonLoss, TrainingArguments):
    def __post_init__(self) -> None:
        if not torch.accelerator.is_available():
            self.use_cpu = True
        refuse_unsupported(vars(self))
        check_fields(self)
        if self.eval_strategy != "no" or self.load_best_model_at_end or self.save_strategy == "best":
            raise InputError(
                "`eval_strategy` and a best checkpoint are for the recipe; `veg-rl curve` audits these"
            )
        self.remove_unused_columns = False
        super().__post_init__()
        check_process(self)


class LessonTrainer(SavesSafely, Trainer):
    """`items` are names. `lessons(index, rng)` is called each time that an item is visited."""

    def __init__(
        self,
        model: Any,
        args: TeachConfig,
        dialect: Dialect,
        items: Sequence[str],
        lessons: Lessons,
        services: Services | None = None,
        **kwargs: Any,
    ) -> None:
        add_fused_lm_head(under_adapter(model))
        super().__init__(dialect, model, args, _collate, range(len(items)), **kwargs)
        self._likelihood = Likelihood(self.model, self.processing_class, dialect, args, self.accelerator)
        self._encoder = self._likelihood.encoder
        self.model_accepts_loss_kwargs = True  # the loss is already a share of the whole step's
        self._items, self._lessons, self._services = items, lessons, services
        self._failures = Failures()
        self._failed: list[bool] = []  # since the last log

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[dict[str, Any]], torch.Tensor]:
        """One optimizer step's micro-batches, and their total loss weight averaged over the processes."""
        batches, _ = super().get_batch_samples(*args, **kwargs)
        self._likelihood.drop_features()
        written = [[own for index in batch["items"] for own in self._write(index)] for batch in batches]
        if self._tower:
            self._tower.forget()  # the backward pass needs the memory
        weight = sum(sum(passage.weights.values()) for batch in written for passage in batch)
        total = self.accelerator.reduce(torch.tensor(float(weight), device=self.accelerator.device), "mean")
        return [{"passages": batch} for batch in written], total

    @cached_property
    def _tower(self) -> TransformersBackend | None:
        """The backend for image features. None for a sharded model, which one process cannot run alone."""
        if engine_of(self.args) in ("fsdp", "zero3"):
            return None
        with self.accelerator.autocast():
            return self._likelihood.backend(self.model, 1)

    def _write(self, index: int) -> list[Passage]:
        """An item's passages. A failed item is replaced by the next, so that no micro-batch is empty."""
        while True:
            try:
                written = self._passages(index)
            except (ItemFailed, UnusableImage) as error:
                self._failed.append(True)
                self._failures.see(self._items[index], [str(error)])  # raises after too many in a row
                index = (index + 1) % len(self._items)
            else:
                self._failed.append(False)
                self._failures.see(self._items[index], [None])
                return written

    def _passages(self, index: int) -> list[Passage]:
        rng = random.Random(seed_for(self.args.seed, self._items[index], self.state.global_step))
        weight, keep = self.args.answer_weight, self.args.keep_reasoning
        written: list[Passage] = []
        for lesson in run(None, self._lessons(index, rng), self._services):
            trajectory = run(None, act_out(self.dialect, lesson), self._services)
            written += passages(self.dialect, self._encoder, lesson, trajectory, weight, keep_reasoning=keep)
        rows = [passage.row for passage in written]
        context = getattr(self.model.config.get_text_config(), "max_position_embeddings", None)
        if context and (longest := max(len(row.ids) for row in rows)) > context:
            raise ItemFailed(
                f"its lesson has {longest} tokens, and the model takes {context}; lower --max-pixels"
            )
        if self._tower and self._likelihood.store:
            with self.accelerator.autocast():
                self._likelihood.hold_features(self._tower, rows)
        else:
            self._encoder.pixels.of([view for row in rows for view in row.views])  # finds a damaged image
        return written

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> torch.Tensor:
        written: list[Passage] = inputs["passages"]
        rows, wanted = [own.row for own in written], [list(own.weights) for own in written]
        output = self._likelihood.log_probs(model, rows, wanted)
        weights = output.log_probs.new_tensor([each for own in written for each in own.weights.values()])
        loss: torch.Tensor = -output.log_probs[0] @ weights / num_items_in_batch
        return loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if self._failed:
            logs["failed"], self._failed = sum(self._failed) / len(self._failed), []
        super().log(logs, start_time)


def _collate(items: list[int]) -> dict[str, list[int]]:
    return {"items": items}
