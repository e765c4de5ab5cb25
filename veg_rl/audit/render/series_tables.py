"""Tables of figures over several seeds: their spread, and the paper's tables beside its published figures."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from veg_rl.audit.figures.stats import Estimate
from veg_rl.audit.render.named_figures import FIGURES
from veg_rl.audit.render.tables import SHORT_NAMES, Cell, Style, Table, blocks, counted, paragraphs
from veg_rl.files import read_yaml

_TABLES = {
    "Policy level": ("with_tool", "direct", "policy"),
    "Trajectory level": (
        "random_crop_accuracy",
        "random_crop",
        "random_crop_hit_max",
        "forced",
        "noise",
        "blank",
    ),
    "Step level": ("gap", "unsaturated_veg", "correct_veg", "wrong_veg", "saturated", "wasted", "poer"),
    "Groups": (*SHORT_NAMES, "calibrated_ate"),
}


def format_spread(spread: Mapping[str, Any]) -> str:
    def row(path: str, figure: Mapping[str, Any]) -> list[Cell]:
        named = next(own for own in FIGURES.values() if own.path == path)
        name, style = named.heading, named.level
        mean = style(Estimate(figure["mean"], figure.get("ci")))
        least, most = (style(figure[key]) for key in ("min", "max"))
        return [name, mean, style.unsigned(figure["sd"]), least, most]

    title = f"Audit of {spread['model']}, over the seeds {', '.join(map(str, spread['seeds']))}"
    rows = [row(path, figure) for path, figure in spread["figures"].items()]
    notes = [
        "Brackets are 95% intervals over the items and the seeds. The other columns show the spread of "
        "sampling on the same items."
    ]
    if groups := spread.get("groups"):
        moved = sum(len({*own} - {None}) > 1 for own in groups.values())
        notes.append(
            f"{moved} of {counted(len(groups), 'item')} changed group between seeds. `veg-rl export` "
            "writes each item's groups."
        )
    table = Table(title, ["", "Mean", "SD", "Least", "Most"], rows)
    return blocks(table, paragraphs(notes), paragraphs(spread["warnings"], "Warning: "))


def published() -> dict[str, Any]:
    """The paper's figures by benchmark and model, under their dotted paths in a summary."""
    return read_yaml(Path(__file__).with_name("published.yaml"))


def paper_row(
    name: str, model: str, benchmark: str | None, summaries: Sequence[Mapping[str, Any]]
) -> dict[str, Any]:
    """One model on one benchmark, from the summary of each seed."""
    columns = (FIGURES[key] for keys in _TABLES.values() for key in keys)
    return {
        "name": name,
        "n": [summary["n"] for summary in summaries],
        "reading": next((summary["step"]["reading"] for summary in summaries if summary["step"]), None),
        "figures": {own.path: own.over_runs(summaries) for own in columns},
        "published": published().get(benchmark or "", {}).get(model, {}),
        "warnings": list(dict.fromkeys(warning for summary in summaries for warning in summary["warnings"])),
    }


def format_paper(paper: Mapping[str, Any]) -> str:
    tables = []
    for title, keys in _TABLES.items():
        columns = [FIGURES[key] for key in keys]
        lines: list[list[Cell]] = []
        for row in paper["rows"]:
            name = row["name"] + ("*" if title == "Step level" and row["reading"] == "likelihood" else "")
            cells = [_cell(row["figures"][own.path], own.level) for own in columns]
            lines.append([name, "/".join(map(str, dict.fromkeys(row["n"]))) or "-", *cells])
            if any(own.path in row["published"] for own in columns):
                theirs = (own.level(row["published"].get(own.path)) for own in columns)
                lines.append(["  published", "", *theirs])
        tables.append(Table(title, ["", "Items", *(own.heading for own in columns)], lines))
    notes = [
        "Means over seeds, +- their standard deviation; each run's report has its intervals. A dash was not "
        "run, or not published. * Free text: VEG is in likelihoods, not gaps.",
        "Published figures come from a summary of arXiv 2608.06270. Its prompts and ours may differ.",
    ]
    warnings = [f"{row['name']}: {warning}" for row in paper["rows"] for warning in row["warnings"]]
    failures = paragraphs(paper["failures"], "Failed: ")
    return blocks(*tables, paragraphs(notes), paragraphs(warnings, "Warning: "), failures)


def _cell(figure: Mapping[str, Any], style: Style) -> str:
    return f"{style(figure['mean'])}" + ("" if figure["sd"] is None else f" +-{style.unsigned(figure['sd'])}")
