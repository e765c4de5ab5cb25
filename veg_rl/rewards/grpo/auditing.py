"""The trainer's evaluation: an audit of held-out items, on the weights as they are in memory."""

import logging
import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from accelerate.utils import broadcast_object_list

from veg_rl.agent.dialect import Dialect
from veg_rl.audit.render.named_figures import FIGURES
from veg_rl.audit.runs.plan import AuditPlan
from veg_rl.audit.runs.reporting import report
from veg_rl.audit.runs.runner import audit
from veg_rl.errors import InputError
from veg_rl.models.model import Model
from veg_rl.models.services import ServiceSettings
from veg_rl.nouns import Sample
from veg_rl.rewards.grpo.config import AUDIT_METRICS, VegConfig
from veg_rl.rewards.grpo.generation import Policy
from veg_rl.settings.audit import AuditSettings, DialectChoice

log = logging.getLogger(__name__)

_SHOWN = ("accuracy", "calls", "calibrated")


@dataclass(frozen=True)
class Auditor:
    args: VegConfig
    policy: Policy
    dialect: Dialect
    held_out: Sequence[Sample]
    services: ServiceSettings

    def figures(self, step: int) -> dict[str, float]:
        """Leaves a run folder in `audits/step-N`. All processes call this together, and get the same."""
        if not self.held_out:
            raise InputError("an audit in training needs `held_out` items")
        found = {}
        with self.policy() as policy:
            if self.args.process_index == 0:
                found = self._audit(Model(policy), Path(self.args.output_dir, "audits", f"step-{step}"))
                shown = (f"{name} {found.get(f'audit/{name}', math.nan):.3f}" for name in _SHOWN)
                log.info("Audit at step %d: %s.", step, ", ".join(shown))
        return dict(broadcast_object_list([found])[0])

    def _audit(self, model: Model, folder: Path) -> dict[str, float]:
        if (folder / "run.json").exists():  # left by a run that was killed, whose weights are gone
            shutil.rmtree(folder)
        settings = AuditSettings(corruptions=("random_crop",), seed=self.args.seed)
        dialect = DialectChoice(dialect=self.dialect)
        audit(AuditPlan(model, self.held_out, settings, dialect, self.services, skip_check=True), folder)
        summary = report(folder)
        named = {name: FIGURES[key] for name, (key, _) in AUDIT_METRICS.items()}
        found = {name: own.value for name, figure in named.items() if (own := figure.of(summary))}
        found["errors"] = summary["errors"]
        found |= {f"{name}/accuracy": own["acc_tool"] for name, own in summary["categories"].items()}
        return {f"audit/{name}": value for name, value in found.items() if value is not None}
