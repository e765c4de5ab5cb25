"""`report`: from a run's records to its summary and its page."""

from pathlib import Path
from typing import Any

from veg_rl.audit.figures.summary import summarise
from veg_rl.audit.render.warnings import with_warnings
from veg_rl.audit.runs.survey_results import write_results
from veg_rl.audit.store.folder import Run
from veg_rl.errors import check_counts
from veg_rl.files import check_writable, write_json
from veg_rl.limits import PAGE_MB


def report(
    folder: str | Path,
    *,
    page_mb: int = PAGE_MB,
    image_root: str | Path | None = None,
    **thresholds: float | None,
) -> dict[str, Any]:
    """Write `summary.json` and `report.html` from a run's records, with no model, and return the summary.

    Other keywords are fields of `Thresholds`, by default the run's own. They change only these two files.
    Pictures fill the page up to `page_mb`. Images that have moved are looked for under `image_root`.
    A survey's folder gets its `items.jsonl` too.
    """
    check_counts(page_mb=page_mb)
    run = Run.of_any_kind(folder)
    check_writable(run.folder)
    moved_to = None if image_root is None else Path(image_root).expanduser()
    if run.manifest.survey:
        return write_results(run, run.thresholds(**thresholds), page_mb, moved_to)
    summary = with_warnings(run, summarise(run, run.thresholds(**thresholds)))
    write_json(run.folder / "summary.json", figures := summary.as_json())

    from veg_rl.audit.render.pages.writing import write_report

    write_report(run, summary, page_mb, moved_to)
    return figures
