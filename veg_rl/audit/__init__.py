"""Does a model use what its zoom tool returns? `run_audit`, or `measure` for one conversation."""

from veg_rl.audit.render.comparison_tables import format_comparison
from veg_rl.audit.render.findings import format_summary
from veg_rl.audit.render.series_tables import format_paper, format_spread
from veg_rl.audit.render.survey_tables import format_survey
from veg_rl.audit.runs.adapters import merge_adapter
from veg_rl.audit.runs.checking import check, format_check
from veg_rl.audit.runs.comparing import compare
from veg_rl.audit.runs.curves import run_curve
from veg_rl.audit.runs.exports import export, records_frame
from veg_rl.audit.runs.measuring import Measurement, measure, measure_batch
from veg_rl.audit.runs.merging import merge
from veg_rl.audit.runs.paper import run_paper
from veg_rl.audit.runs.reporting import report
from veg_rl.audit.runs.runner import run_audit, run_survey
from veg_rl.audit.runs.series import report_seeds, run_seeds
from veg_rl.models.model import Model
from veg_rl.settings.audit import AuditSettings, Thresholds

__all__ = [
    "AuditSettings",
    "Measurement",
    "Model",
    "Thresholds",
    "check",
    "compare",
    "export",
    "format_check",
    "format_comparison",
    "format_paper",
    "format_spread",
    "format_summary",
    "format_survey",
    "measure",
    "measure_batch",
    "merge",
    "merge_adapter",
    "records_frame",
    "report",
    "report_seeds",
    "run_audit",
    "run_curve",
    "run_paper",
    "run_seeds",
    "run_survey",
]
