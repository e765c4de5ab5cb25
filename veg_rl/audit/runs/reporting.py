"""From a run's records to its summary and its page, and from a survey's to its items and their needs."""

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from veg_rl.audit.figures.summary import summarise
from veg_rl.audit.figures.survey import findings, summarise_survey
from veg_rl.audit.render import survey_tables
from veg_rl.audit.render.warnings import with_warnings
from veg_rl.audit.store.folder import Run
from veg_rl.audit.store.needs import Finding
from veg_rl.data.items import as_row, content_of
from veg_rl.errors import InputError
from veg_rl.files import check_writable, write_json, write_text
from veg_rl.nouns import Sample
from veg_rl.settings.audit import ReportSettings, Thresholds
from veg_rl.settings.fields import check_keywords


def report(
    folder: str | Path,
    *,
    page_mb: int = ReportSettings.page_mb,
    image_root: str | Path | None = None,
    **thresholds: float | None,
) -> dict[str, Any]:
    """Write `summary.json` and `report.html` from a run's records, with no model, and return the summary.

    Other keywords are fields of `Thresholds`, by default the run's own. They change only these two files.
    Pictures fill the page up to `page_mb`. Images that have moved are looked for under `image_root`.
    A survey's folder gets its `items.jsonl` too.
    """
    check_keywords(ReportSettings, page_mb=page_mb)
    run = Run.of_any_kind(folder)
    check_writable(run.folder)
    moved_to = None if image_root is None else Path(image_root).expanduser()
    if run.manifest.survey:
        return _report_survey(run, run.thresholds(**thresholds), page_mb, moved_to)
    summary = with_warnings(run, summarise(run, run.thresholds(**thresholds)))
    write_json(run.folder / "summary.json", figures := summary.as_json())

    from veg_rl.audit.render.pages.writing import write_report

    write_report(run, summary, page_mb, moved_to)
    return figures


def _report_survey(run: Run, thresholds: Thresholds, page_mb: int, image_root: Path | None) -> dict[str, Any]:
    from veg_rl.audit.render.pages.survey_page import write_survey

    found = findings(run.records, thresholds)
    summary = survey_tables.with_warnings(summarise_survey(run, thresholds, found))
    write_json(run.folder / "summary.json", figures := summary.as_json())
    relative = partial(os.path.relpath, start=run.folder.resolve())
    rows = (as_row(as_found(r.sample, found[r.sample.id]), relative) for r in run.records)
    write_text(
        run.folder / "items.jsonl", "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    )
    write_survey(run, summary, found, page_mb, image_root)
    return figures


def as_found(sample: Sample, finding: Finding) -> Sample:
    """The item with its need, and with the best crop in place of any boxes that it came with."""
    return replace(
        sample, need=finding.need, boxes=finding.crops[:1], answer_boxes=(), box_image=finding.image
    )


def needs_for(samples: Sequence[Sample], folder: str | Path) -> dict[str, Finding]:
    """By id, for those of the items that the survey in `folder` has finished. Items are paired by content."""
    survey = Run.of_any_kind(folder)
    if not survey.manifest.survey:
        raise InputError(f"{folder} holds an audit, and not a survey; `veg-rl survey` makes one")
    if survey.manifest.shard:
        raise InputError(f"{folder} is one shard of a survey; put the shards together with `veg-rl merge`")
    if (done := len(survey.records) + len(survey.failures)) < survey.manifest.planned:
        raise InputError(
            f"the survey in {folder} has {done} of its {survey.manifest.planned} items; run its command again"
        )
    found = findings(survey.records, survey.thresholds())
    by_content = {content_of(record.sample): found[record.sample.id] for record in survey.records}
    if not (needs := {s.id: by_content[key] for s in samples if (key := content_of(s)) in by_content}):
        raise InputError(
            f"the survey in {folder} is of other items: none has the same image, question and answer"
        )
    return needs
