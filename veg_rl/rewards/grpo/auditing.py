"""An audit of held-out items every few steps, on the weights as they are in memory."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from veg_rl.audit import AuditSettings
from veg_rl.audit.runs.plan import AuditPlan
from veg_rl.audit.runs.reporting import report
from veg_rl.audit.runs.runner import audit
from veg_rl.models.dialect_choice import DialectChoice
from veg_rl.models.model import Model
from veg_rl.nouns import Sample
from veg_rl.rewards.episodes.grading import AuditGrading
from veg_rl.rewards.grpo.policy import PolicyTrainer


class AuditCallback(TrainerCallback):
    """Leaves a run folder in `audits/step-N`, and logs its main figures under `audit/`."""

    def __init__(
        self, trainer: PolicyTrainer, held_out: Sequence[Sample], grading: AuditGrading | None
    ) -> None:
        self._trainer, self._held_out, self._grading = trainer, held_out, grading

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step % args.audit_steps:
            return
        control.should_log = True
        with self._trainer.policy() as policy:
            if not state.is_world_process_zero:
                return
            folder = Path(args.output_dir, "audits", f"step-{state.global_step}")
            if (folder / "run.json").exists():  # left by a run that was killed, whose weights are gone
                shutil.rmtree(folder)
            settings = AuditSettings(corruptions=("random_crop",), seed=args.seed)
            dialect = DialectChoice(self._trainer.dialect)
            model, services = Model(policy), replace(args.services(), grading=self._grading)
            audit(AuditPlan(model, self._held_out, settings, dialect, services, skip_check=True), folder)
            summary = report(folder)
        for name, value in _figures(summary):
            if value is not None:
                self._trainer._metrics["train"][f"audit/{name}"] = [value]


def _figures(summary: Mapping[str, Any]) -> Iterator[tuple[str, float | None]]:
    yield "accuracy", summary["policy"]["acc_tool"]
    yield "ate_policy", summary["policy"]["ate"]
    yield "ate_random_crop", summary["trajectory"]["random_crop"]["ate"]
    yield "calls", summary["mean_calls"]
    yield "mean_veg", summary["step"]["mean_veg"]
    yield "errors", summary["errors"]
    for name, group in summary["groups"].items():
        yield name, group["share"]
