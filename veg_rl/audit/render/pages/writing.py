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
from veg_rl.audit.figures.stats import Estimate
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
from veg_rl.audit.render.tables import GAP, GROUP_NAMES, POINTS, SHORT_NAMES, Style, counted
from veg_rl.audit.store.folder import Run, short_names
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
        further_terms=terms.of_a_report(summary),
        looking=[*findings.controls(summary), *findings.looking(summary)],
        next_step=findings.next_step(summary),
        levels=_levels(run, summary),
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
        name = old.name if new.seed is None else new.name if old.seed in (None, new.seed) else None
        own = {"id": name or f"{old.name} and {new.seed}", "category": old.sample.category}  # as tables count
        return examples.example(new, sides, []) | own

    def flipped(before: str, after: str) -> tuple[str, str]:
        change = 1 if after == "right" else -1
        count = sum(new.correct("tool") - old.correct("tool") == change for old, new in pairs)
        noun = "item" if len(pairs) == comparison.n else "paired rollout"
        words = f"{counted(count, noun)} went from {before} to {after}"
        return words, examples.link(answer_before=before, answer=after) * bool(count)

    names = short_names([run.folder for run in runs])
    before, after = (
        f"the run {name}, of {without_local_paths(run.manifest.model['name'])}"
        for name, run in zip(names, runs, strict=True)
    )
    readings = {"likelihood" if old.sample.free_text else "gap" for old, _ in pairs}
    _write(
        path,
        "compare.html.jinja",
        [example(*pair) for pair in pairs],
        ReportSettings.page_mb,
        runs,
        image_root,
        title=f"Before and after: {' and '.join(names)}",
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

    return [(record.name, error(record)) for run in runs for record in run.failures]


def _levels(run: Run, summary: Summary) -> Iterator[dict[str, Any]]:
    """A card for each level, with its main figures if it ran."""
    ranges = summary.failures.ranges if summary.failures else {}

    def figure(own: Estimate | None, style: Style, unit: str, key: str) -> dict[str, str]:
        value, *ends = style(own).parts or ["-"]
        interval = f"95% interval {' to '.join(ends)}" * bool(ends)
        anywhere = " to ".join(str(style(end)) for end in ranges.get(key, ()))
        return {"value": value, "unit": unit, "interval": interval, "range": anywhere}

    def changed(arm: str) -> dict[str, str]:
        some = any(r.correct(arm) != r.correct("tool") for r in run.records if arm in r.arms)
        return {"Examples": examples.link(only=examples.changed_by(arm))} if some else {}

    arm, replaced = next(iter((summary.trajectory or {}).items()), ("", None))
    yield {
        "name": "Policy",
        "question": "Does having the tool help?",
        "figures": [figure(summary.policy.ate if summary.policy else None, POINTS, "points", "policy.ate")],
        "words": findings.policy(summary),
        "links": changed("direct"),
    }
    yield {
        "name": "Trajectory",
        "question": "Do the returned pixels matter?",
        "figures": [figure(replaced.ate if replaced else None, POINTS, "points", f"trajectory.{arm}.ate")],
        "words": findings.trajectory(summary),
        "links": changed(arm),
    }
    figures, links = [], {}
    for step, key in zip(summary.step_levels, ("step", "step_free_text"), strict=False):
        of = f" of {findings.KINDS[step.reading]}" * (len(summary.step_levels) > 1)
        figures.append(figure(step.mean_veg, GAP, f"mean VEG{of}", f"{key}.mean_veg"))
        for kind, some in ((Kind.SCORED, step.scored), (Kind.SATURATED, step.saturated.value)):
            if some:
                links[f"{kind.capitalize()} calls{of}"] = examples.link(call=kind, reading=step.reading)
    yield {
        "name": "Step",
        "question": "Does a call bring evidence?",
        "figures": figures or [figure(None, GAP, "mean VEG", "")],
        "words": " ".join(findings.evidence(summary)),
        "links": links,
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
    items = sorted(items, key=lambda item: examples.in_natural_order(item["id"]))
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
