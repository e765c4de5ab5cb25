"""A survey's page: its figures, the found boxes on their images, and the items where no crop helped."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from veg_rl.audit.figures.survey import SurveySummary
from veg_rl.audit.levels.arms import Record
from veg_rl.audit.render import survey_tables
from veg_rl.audit.render.pages.pictures import pictures
from veg_rl.audit.render.pages.writing import TEMPLATES, failures_of
from veg_rl.audit.render.table_formats import FORMATS
from veg_rl.audit.store.folder import Run
from veg_rl.audit.store.needs import Finding
from veg_rl.files import without_local_paths, write_text
from veg_rl.images import Box, Size, View

_SIDE = 360  # pixels
_BYTES_A_CARD = 1000  # without its picture


def write_survey(
    run: Run, summary: SurveySummary, found: Mapping[str, Finding], page_mb: float, image_root: Path | None
) -> None:
    cards = [_card(record, found[record.sample.id]) for record in run.records]
    shown = [(card["need"], [card["view"]]) for card in cards]
    made = pictures(shown, page_mb * 1e6 - _BYTES_A_CARD * len(cards), [image_root] if image_root else [])
    # Each picture is written once, as a style, however many questions it has.
    numbers = {view: number for number, view in enumerate(made) if made[view]}
    page = TEMPLATES.get_template("survey.html.jinja").render(
        title=f"Survey of {without_local_paths(summary.model)}",
        headline=survey_tables.headline(summary),
        findings=survey_tables.findings(summary),
        scope=survey_tables.scope(summary),
        warnings=summary.warnings,
        tables=survey_tables.survey_tables(summary),
        formats=FORMATS,
        link_of=lambda *_: None,
        cards={need: [card for card in cards if card["need"] == need] for need in survey_tables.NEED_NAMES},
        pictures=[(number, made[view]) for view, number in numbers.items()],
        numbers=numbers,
        failures=failures_of(run),
    )
    write_text(run.folder / "report.html", page)


def _card(record: Record, finding: Finding) -> dict[str, Any]:
    sample, search = record.sample, record.search
    assert search is not None
    question, photo = sample.question, sample.question.photos[finding.image]
    prior, best = search.looks[0], search.leads()[0][1] if finding.crops else search.best()
    scale = min(1, _SIDE / max(photo.size))
    given = (sample.answer_boxes or sample.boxes) if sample.box_image == finding.image else ()
    return {
        "id": sample.id,
        "need": finding.need,
        "question": question.text,
        "gold": question.spelt(sample.answer),
        "reading": search.reading,
        "without": (prior.answer and question.spelt(prior.answer), prior.gold),
        "with": (best.answer and question.spelt(best.answer), best.gold) if best.crop else None,
        "view": View(photo, photo.box, photo.size),
        "width": round(scale * photo.size.width),
        "boxes": [("call", _place(box, photo.size)) for box in finding.crops[:1]]
        + [("evidence", _place(box, photo.size)) for box in given],
    }


def _place(box: Box, within: Size) -> str:
    sides = zip(("left", "top", "width", "height"), (*box[:2], *box.size), (*within, *within), strict=True)
    return ";".join(f"{name}:{value / whole:.2%}" for name, value, whole in sides)
