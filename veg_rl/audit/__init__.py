"""Does a model use what its zoom tool returns? `run_audit`, then `report` or `compare`."""

from veg_rl.audit.checking import check, format_check
from veg_rl.audit.comparison import compare
from veg_rl.audit.comparison_tables import format_comparison
from veg_rl.audit.exports import export, records_frame
from veg_rl.audit.merging import merge
from veg_rl.audit.models import Model
from veg_rl.audit.paper import run_paper
from veg_rl.audit.paper_tables import format_paper
from veg_rl.audit.reporting import format_summary, report
from veg_rl.audit.runner import run_audit
from veg_rl.audit.settings import AuditSettings, Thresholds
from veg_rl.audit.spread import format_spread, report_seeds, run_seeds

__all__ = [
    "AuditSettings",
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
    "merge",
    "records_frame",
    "report",
    "report_seeds",
    "run_audit",
    "run_paper",
    "run_seeds",
]
