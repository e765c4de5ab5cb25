"""Teaches the demo's model from random weights. That can stay at chance, so a starter must pass a check."""

import logging
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import torch

from veg_rl.agent.dialect import Dialect
from veg_rl.agent.rollout import calls_at
from veg_rl.agent.tasks import Task, drive
from veg_rl.audit import Model, run_audit
from veg_rl.audit.levels.probe import Probe
from veg_rl.audit.preflight.checks import example
from veg_rl.demo.model import make_model
from veg_rl.errors import BackendError
from veg_rl.nouns import Sample
from veg_rl.rewards.common.progress import show_progress
from veg_rl.rewards.teaching.lessons import Lesson
from veg_rl.rewards.teaching.trainer import LessonTrainer, TeachConfig
from veg_rl.seeds import seed_for

log = logging.getLogger(__name__)

_ATTEMPTS = 20
_LEAST_READ = 0.95  # a reward can teach where to look, but hardly mends a starter that confuses two colours
_LEAST_GAIN = 0.15  # from the tool; a starter that has learned to read crops gains 0.3
_BATCH = 128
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


def teach_until_it_looks(
    folder: Path, teach: Callable[[Path, int], None], development: Sequence[Sample], seed: int
) -> None:
    """`teach` saves a model in a folder, from a seed. Each further attempt has new weights and lessons."""
    trial = folder.with_suffix(".trial")
    for attempt in range(_ATTEMPTS):
        shutil.rmtree(trial, ignore_errors=True)
        teach(trial, seed_for(seed, "attempt", attempt) % 2**32 if attempt else seed)
        with Model(trial, device="cpu", batch_size=_BATCH) as starter:
            read = _share_read(starter, development)
            gain = _gain_from_the_tool(starter, development, seed)
        found = (
            f"Given the right crops, this starter answers {read:.0%} of the development scenes "
            f"({_LEAST_READ:.0%} are needed). Its own calls change its accuracy by {100 * gain:+.0f} points "
            f"({100 * _LEAST_GAIN:+.0f} are needed)."
        )
        if read >= _LEAST_READ and gain >= _LEAST_GAIN:
            log.info(found)
            shutil.rmtree(folder, ignore_errors=True)  # an interrupted attempt
            trial.rename(folder)
            return
        log.warning(f"{found} It is discarded.")
    raise BackendError(f"no starter learned to use its crops in {_ATTEMPTS} attempts; the last is in {trial}")


def _share_read(starter: Model, samples: Sequence[Sample]) -> float:
    """The share of samples whose answer is the likeliest option, after a crop of each of their boxes."""
    dialect = starter.dialect()
    backend = starter.backend(dialect, example(dialect, samples[0].question))
    return fmean(drive(backend, (_reads(dialect, sample) for sample in samples), _BATCH))


def _reads(dialect: Dialect, sample: Sample) -> Task[bool]:
    shown = calls_at(dialect, sample.question, sample.boxes)
    (reading,) = yield from Probe(dialect, sample.question, shown).readings([shown])
    return reading is not None and reading.gap(sample.gold) > 0


def _gain_from_the_tool(starter: Model, samples: Sequence[Sample], seed: int) -> float:
    with TemporaryDirectory() as out:
        return float(run_audit(starter, samples, out, levels=("policy",), seed=seed)["policy"]["ate"])
