"""Trains the demo's model from random weights, with the trainer of `veg-rl teach`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from veg_rl.agent.dialect import Dialect
from veg_rl.agent.tasks import Task
from veg_rl.demo.model import make_model
from veg_rl.rewards.common.progress import show_progress
from veg_rl.rewards.teaching.lessons import Lesson
from veg_rl.rewards.teaching.settings import TeachConfig
from veg_rl.rewards.teaching.trainer import LessonTrainer
from veg_rl.seeds import seed_for

_LEARNING_RATE = 1e-2


def teach_from_scratch(
    folder: Path, processor: Any, dialect: Dialect, lessons: Sequence[Lesson], seed: int, batch: int
) -> None:
    """Train a new model on the lessons for one epoch, in order, and save it in `folder`."""
    torch.manual_seed(seed_for(seed, "weights"))
    model = make_model(processor)
    settings = TeachConfig(
        str(folder),
        use_cpu=True,
        seed=seed,
        per_device_train_batch_size=batch,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        lr_scheduler_type="cosine",
        warmup_steps=0.1,
        answer_weight=3,
        save_strategy="no",
        logging_steps=10,
        report_to="none",
    )

    def lesson(index: int, _: object) -> Task[list[Lesson]]:
        yield from ()
        return [lessons[index]]

    names = [str(index) for index in range(len(lessons))]
    optimizers = _MuonAndAdam(model), None
    trainer = LessonTrainer(
        model, settings, dialect, names, lesson, processing_class=processor, optimizers=optimizers
    )
    show_progress(trainer, "teaching the starter", {"loss": "loss"})
    trainer.train()
    trainer.save_model()


class _MuonAndAdam(torch.optim.Optimizer):
    """Muon for the hidden matrices: it learns to read a crop in fewer steps than AdamW alone."""

    def __init__(self, model: Any) -> None:
        hidden: list[torch.Tensor] = []
        others: list[torch.Tensor] = []
        for name, weight in model.named_parameters():
            is_hidden = weight.ndim == 2 and "embed" not in name and "lm_head" not in name
            (hidden if is_hidden else others).append(weight)
        muon = torch.optim.Muon(hidden, _LEARNING_RATE, weight_decay=0.01, adjust_lr_fn="match_rms_adamw")
        self._parts: list[torch.optim.Optimizer] = [muon, torch.optim.AdamW(others, _LEARNING_RATE)]
        # The parameter groups are shared with both optimizers, so the learning-rate schedule reaches them.
        super().__init__([group for part in self._parts for group in part.param_groups], {})

    def step(self, closure: Any = None) -> Any:
        for part in self._parts:
            part.step()
