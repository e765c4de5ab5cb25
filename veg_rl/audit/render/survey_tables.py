"""A survey as tables and sentences."""

from collections.abc import Iterator, Mapping
from typing import Any

from veg_rl.audit.figures.looking import SHOWN
from veg_rl.audit.figures.survey import LUCK, SurveyPart, SurveySummary
from veg_rl.audit.render.tables import POINTS, RATE, Table, blocks, counted, paragraphs

NEED_NAMES = {"crop": "Needs a crop", "none": "Needs none", "unknown": "Unknown"}
_MANY_UNKNOWN = 0.5
_LITTLE = 0.1  # of accuracy


def format_survey(summary: Mapping[str, Any], *, tables: bool = True) -> str:
    typed = SurveySummary.model_validate(summary)
    return blocks(
        paragraphs([f"Survey of {typed.model}", scope(typed)]),
        *(survey_tables(typed) if tables else ()),
        paragraphs([headline(typed), *findings(typed)], "* "),
        paragraphs(typed.warnings, "Warning: "),
    )


def scope(summary: SurveySummary) -> str:
    return (
        f"Items: {summary.n}. Crops read: {summary.crops_read}. Dialect: {summary.dialect}. "
        "Brackets are 95% intervals."
    )


def headline(summary: SurveySummary) -> str:
    """Is training worth it? No sentence claims a direction that its interval does not."""
    accuracy = summary.accuracy
    if accuracy.headroom.direction <= 0:
        if accuracy.headroom.ci and accuracy.headroom.ci[1] < _LITTLE:
            return "No crop raises accuracy much beyond luck, so these items give little to train on."
        return f"These items are too few to tell what a crop adds: {POINTS(accuracy.headroom)} points."
    gain = f"The best crop would add {POINTS.unsigned(accuracy.headroom)} points of accuracy"
    if accuracy.from_aim.direction > 0:
        over_fixed = POINTS.unsigned(accuracy.from_aim)
        return f"{gain}, and {over_fixed} over the best fixed crop, so there is an aim to learn."
    return f"{gain}, but it is not seen to beat a crop at one fixed place."


def findings(summary: SurveySummary) -> list[str]:
    counts = {name: part.count for name, part in summary.needs.items()}
    found = [
        f"{RATE(summary.teachable)}% of items can teach something, net of luck: {counts['crop']} teach where "
        f"to look, and {counts['none']} that there is no need to."
    ]
    if counts["unknown"]:
        found.append(
            f"On {counted(counts['unknown'], 'item')} no crop helped. The model cannot read them, is right "
            "without being sure, or has been given wrong gold answers. The page lists them."
        )
    return found


def survey_tables(summary: SurveySummary) -> list[Table]:
    parts: dict[str, SurveyPart] = {"All items": summary, **summary.categories}
    margins = " and ".join(f"{margin:.2f} in {kind}" for kind, margin in summary.margins.items())
    tables = [
        Table(
            "What the items need, %",
            ["", "Items", *NEED_NAMES.values(), "A wrong answer gets a box"],
            [
                [name, p.n, *(RATE(p.needs[need].share) for need in NEED_NAMES), RATE(p.lucky_boxes)]
                for name, p in parts.items()
            ],
            f"An item needs a crop if one beats both no crop and the crops that do not overlap it by "
            f"{margins}. A wrong answer passes that margin at most {LUCK:.1%} of the time on the items that "
            "set it; the last column is measured on others.",
        ),
        Table(
            "Accuracy, net of luck, %",
            ["", "No crop", "Best fixed crop", "Best crop", "Luck, points"],
            [
                [name, *map(RATE, (a.no_crop, a.fixed_crop, a.best_crop)), POINTS(a.luck.value)]
                for name, a in ((name, part.accuracy) for name, part in parts.items())
            ],
            "The fixed crop is at one place for all items, and is scored on clusters that did not choose it. "
            "The best crop is chosen with the gold answer. Luck is what the same search gains for a wrong "
            "answer, and has been taken off. An item that needs no crop gets none in any column.",
        ),
    ]
    if summary.boxes_hit.value is not None:
        tables.append(
            Table(
                "Found boxes against the gold boxes, %",
                ["", "Show the answer", "By chance"],
                [[name, RATE(part.boxes_hit), RATE(part.chance_hit)] for name, part in parts.items()],
                f"A box shows the answer if it covers {SHOWN:.0%} of a gold box. Chance is that of one of "
                "the bank's largest crops, drawn blindly. The search never sees the gold boxes.",
            )
        )
    return tables


def with_warnings(summary: SurveySummary) -> SurveySummary:
    return summary.model_copy(update={"warnings": list(_warnings(summary))})


def _warnings(summary: SurveySummary) -> Iterator[str]:
    if missing := summary.planned - summary.n - summary.errors:
        yield f"The survey is unfinished: {missing} of its {summary.planned} items are still to do."
    if summary.errors:
        yield f"Failed, and left out: {counted(summary.errors, 'item')}. The same command tries again."
    if count := summary.readings.get("answer"):
        yield (
            f"The server could not score {counted(count, 'item')}, so only its answers were used. A right "
            "answer with no crop then counts as sure, even if it was a guess."
        )
    if summary.needs["unknown"].count > _MANY_UNKNOWN * summary.n:
        yield (
            "No crop helped on most items. Check that the dialect is the model's, and that the gold answers "
            "are written as the model would write them."
        )
