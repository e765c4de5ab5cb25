"""Putting a page together."""

import base64
import gzip
import hashlib
import json
import logging
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined

from veg_rl.audit.figures.comparison import paired
from veg_rl.audit.figures.schema import Comparison, Summary
from veg_rl.audit.levels.arms import Record
from veg_rl.audit.render import findings
from veg_rl.audit.render.comparison_tables import attribution, comparison_tables, conclusion, verdict_in_words
from veg_rl.audit.render.pages import examples, links, terms
from veg_rl.audit.render.pages.calls import Kind
from veg_rl.audit.render.pages.charts import comparison_charts, run_charts
from veg_rl.audit.render.pages.drawing import COLOURS
from veg_rl.audit.render.pages.pictures import pictures
from veg_rl.audit.render.summary_tables import all_tables
from veg_rl.audit.render.table_formats import FORMATS
from veg_rl.audit.render.tables import GAP, GROUP_NAMES, POINTS, SHORT_NAMES, counted
from veg_rl.audit.store.folder import Run
from veg_rl.files import without_local_paths, write_text
from veg_rl.images import View
from veg_rl.settings.audit import ReportSettings

log = logging.getLogger(__name__)

TEMPLATES = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
TEMPLATES.filters["data_url"] = lambda text: "data:text/plain;charset=utf-8," + quote(text, errors="replace")
# In a narrow column an interval goes under its value, and is never split.
TEMPLATES.filters["figure"] = lambda cell: str(cell).replace(", ", ",\N{NO-BREAK SPACE}")
_PICTURES = "<!--pictures-->"  # text is escaped, so only the template can hold this


def write_report(run: Run, summary: Summary, page_mb: float, image_root: Path | None) -> None:
    thresholds, dialect = summary.thresholds, run.manifest.dialect

    def example(record: Record) -> examples.Json:
        only = examples.selections(record, record.diagnosis(thresholds) if summary.step else None, summary)
        return examples.example(record, [examples.rollout(record, thresholds, dialect)], list(only))

    manifest = without_local_paths(run.manifest.model_dump(mode="json"))
    manifest["dialect"] = dialect.model_dump(mode="json") | {"wording": manifest["dialect"]["wording"]}
    _write(
        run.folder / "report.html",
        "report.html.jinja",
        list(map(example, run.records)),
        page_mb,
        [run],
        image_root,
        title=f"Audit of {without_local_paths(summary.model)}",
        headline=findings.headline(summary),
        scope=findings.scope(summary),
        warnings=summary.warnings,
        terms=terms.figures(thresholds, [step.reading for step in summary.step_levels]),
        looking=findings.looking(summary),
        next_step=findings.next_step(summary),
        levels=_levels(summary),
        charts=run_charts(run, summary),
        tables=all_tables(summary),
        link_of=partial(links.in_report, summary),
        failures=failures_of(run),
        manifest=json.dumps(manifest, indent=2, ensure_ascii=False),
    )


def write_comparison(
    path: Path, runs: Sequence[Run], comparison: Comparison, image_root: Path | None = None
) -> None:
    thresholds, pairs = comparison.thresholds, paired(*runs)

    def example(old: Record, new: Record) -> examples.Json:
        sides = [
            examples.rollout(record, thresholds, run.manifest.dialect, title)
            for record, run, title in zip((old, new), runs, ("Before", "After"), strict=True)
        ]
        return examples.example(new, sides, []) | {"category": old.sample.category}  # as the tables count

    def flipped(before: str, after: str) -> tuple[str, str]:
        change = 1 if after == "right" else -1
        count = sum(new.correct("tool") - old.correct("tool") == change for old, new in pairs)
        words = f"{counted(count, 'item')} went from {before} to {after}"
        return words, examples.link(answer_before=before, answer=after)

    before, after = (without_local_paths(run.manifest.model["name"]) for run in runs)
    readings = {"likelihood" if old.sample.free_text else "gap" for old, _ in pairs}
    _write(
        path,
        "compare.html.jinja",
        [example(*pair) for pair in pairs],
        ReportSettings.page_mb,
        runs,
        image_root,
        title="Before and after",
        headline=verdict_in_words(comparison),
        scope=f"Before: {before}. After: {after}. Items: {comparison.n}. Brackets are 95% intervals.",
        warnings=comparison.warnings,
        terms=terms.figures(thresholds, readings),
        flips=[flipped("right", "wrong"), flipped("wrong", "right")],
        attribution=attribution(comparison),
        conclusion=conclusion(comparison),
        verdict_terms=terms.VERDICT,
        charts=comparison_charts(comparison),
        tables=comparison_tables(comparison)[::-1],  # a terminal gets the checks last, and a page first
        link_of=links.in_comparison,
    )


def failures_of(*runs: Run) -> list[tuple[str, str]]:
    """Each failed item's id and error. An error may name the item's images."""

    def error(record: Record) -> str:
        text = record.error or ""
        for photo in record.sample.question.photos:
            text = text.replace(photo.path, Path(photo.path).name)
        return str(without_local_paths(text))

    return [(record.sample.id, error(record)) for run in runs for record in run.failures]


def _levels(summary: Summary) -> Iterator[dict[str, Any]]:
    """A card for each level, with its main figure if it ran."""
    arm, replaced = next(iter((summary.trajectory or {}).items()), ("", None))
    policy, step = summary.policy, summary.step
    questions = "Does having the tool help?", "Do the returned pixels matter?", "Does a call bring evidence?"
    effects = (POINTS(own.ate if own else None) for own in (policy, replaced))
    figures = *effects, GAP(step.mean_veg if step else None)
    sentences = findings.policy(summary), findings.trajectory(summary), step and findings.evidence(step)
    calls = {"Scored calls": Kind.SCORED, "Saturated calls": Kind.SATURATED}
    targets = (
        *({"Examples": examples.link(only=examples.changed_by(other))} for other in ("direct", arm)),
        {words: examples.link(call=kind, reading=step.reading) for words, kind in calls.items() if step},
    )
    cards = zip(("Policy", "Trajectory", "Step"), questions, figures, sentences, targets, strict=True)
    for name, question, figure, words, own in cards:
        value, *ends = figure.parts or ["-"]
        yield {
            "name": name,
            "question": question,
            "value": value,
            "unit": "mean VEG" if name == "Step" else "points",
            "interval": f"95% interval {' to '.join(ends)}" if ends else "",
            "words": words or "This level did not run.",
            "links": own if words else {},
        }


def _write(
    path: Path,
    template: str,
    items: list[examples.Json],
    page_mb: float,
    runs: Sequence[Run],
    image_root: Path | None,
    **content: Any,
) -> None:
    numbers: dict[View, int] = {}
    data = {"items": items, "failures": failures_of(*runs), "groups": SHORT_NAMES, "kinds": list(Kind)}
    text = json.dumps(data, default=lambda view: numbers.setdefault(view, len(numbers)))
    script = Path(__file__).with_name("viewer.js").read_text(encoding="utf-8")
    page = TEMPLATES.get_template(template).render(
        **content | {name: without_local_paths(content[name]) for name in ("scope", "warnings")},
        rules=terms.group_rules(own_calls=runs[0].manifest.settings.crops == "model"),
        group_names=GROUP_NAMES,
        formats=FORMATS,
        colours=COLOURS,
        examples=_base64(gzip.compress(text.encode(), 6, mtime=0)),
        script=script,
        script_hash=_base64(hashlib.sha256(script.encode()).digest()),
    )
    folders = [*(run.folder / "images" for run in runs), *filter(None, [image_root])]
    shown = [(tuple((r["group"], r["correct"]) for r in item["rollouts"]), _views_in(item)) for item in items]
    made = pictures(shown, page_mb * 1e6 - len(page.encode(errors="replace")) - 2 * len(numbers), folders)
    if lost := sum(any(made.get(view, "") is None for view in item["images"]) for item in items):
        message = "The images of %s are gone or have changed, so %s lacks them; see --image-root."
        log.warning(message, counted(lost, "item"), path)
    # For the viewer, null means that the file is gone, and 0 that the picture did not fit in the page.
    listed = json.dumps([made.get(view, 0) for view in numbers], separators=(",", ":"))
    write_text(path, page.replace(_PICTURES, listed))


def _views_in(example: examples.Json) -> list[View]:
    calls = [call for rollout in example["rollouts"] for call in rollout["calls"]]
    crops = (view for call in calls for own in (call, *call["swaps"]) for view in own["views"])
    return [*example["images"], *crops]


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
