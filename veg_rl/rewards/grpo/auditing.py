"""An audit of held-out items every few steps, on the weights as they are in memory."""

import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from veg_rl.agent.dialect import Dialect
from veg_rl.audit import AuditSettings
from veg_rl.audit.runs.plan import AuditPlan
from veg_rl.audit.runs.reporting import report
from veg_rl.audit.runs.runner import audit
from veg_rl.models.model import Model
from veg_rl.models.services import ServiceSettings
from veg_rl.nouns import Sample
from veg_rl.rewards.grpo.generation import Policy
from veg_rl.settings.audit import DialectChoice


@dataclass(eq=False)
class AuditCallback(TrainerCallback):
    """Leaves a run folder in `audits/step-N`, and logs its main figures under `audit/`."""

    policy: Policy
    dialect: Dialect
    held_out: Sequence[Sample]
    services: ServiceSettings
    log: Callable[[str, float], None]

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step % args.audit_steps:
            return
        control.should_log = True
        with self.policy() as policy:
            if not state.is_world_process_zero:
                return
            folder = Path(args.output_dir, "audits", f"step-{state.global_step}")
            if (folder / "run.json").exists():  # left by a run that was killed, whose weights are gone
                shutil.rmtree(folder)
            settings = AuditSettings(corruptions=("random_crop",), seed=args.seed)
            model, dialect = Model(policy), DialectChoice(dialect=self.dialect)
            audit(AuditPlan(model, self.held_out, settings, dialect, self.services, skip_check=True), folder)
            summary = report(folder)
        for name, value in _figures(summary):
            if value is not None:
                self.log(f"audit/{name}", value)


def _figures(summary: Mapping[str, Any]) -> Iterator[tuple[str, float | None]]:
    yield "accuracy", summary["policy"]["acc_tool"]
    yield "ate_policy", summary["policy"]["ate"]
    yield "ate_random_crop", summary["trajectory"]["random_crop"]["ate"]
    yield "calls", summary["mean_calls"]
    yield "mean_veg", summary["step"]["mean_veg"]
    yield "errors", summary["errors"]
    for name, group in summary["groups"].items():
        yield name, group["share"]
