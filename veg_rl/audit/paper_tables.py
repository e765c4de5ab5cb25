"""The paper's tables, with its published figures beside ours."""

from collections.abc import Mapping, Sequence
from typing import Any

from veg_rl.audit.spread import spread_of
from veg_rl.audit.tables import PAPER_TABLES, Table, number, paragraphs, published


def paper_row(
    name: str, model: str, benchmark: str | None, summaries: Sequence[Mapping[str, Any]]
) -> dict[str, Any]:
    """One model on one benchmark, from the summary of each seed."""
    return {
        "name": name,
        "n": [summary["n"] for summary in summaries],
        "reading": next((summary["step"]["reading"] for summary in summaries if summary["step"]), None),
        "figures": {
            path: spread_of(summaries, path) for columns in PAPER_TABLES.values() for path in columns
        },
        "published": published().get(benchmark or "", {}).get(model, {}),
        "warnings": list(dict.fromkeys(warning for summary in summaries for warning in summary["warnings"])),
    }


def format_paper(paper: Mapping[str, Any]) -> str:
    blocks = []
    for title, columns in PAPER_TABLES.items():
        lines = []
        for row in paper["rows"]:
            name = row["name"] + ("*" if title == "Step level" and row["reading"] == "likelihood" else "")
            cells = [_cell(row["figures"][path], style) for path, (_, style) in columns.items()]
            lines.append([name, "/".join(map(str, dict.fromkeys(row["n"]))) or "-", *cells])
            if not row["published"].keys().isdisjoint(columns):
                cells = [number(row["published"].get(path), style) for path, (_, style) in columns.items()]
                lines.append(["  published", "", *cells])
        blocks.append(str(Table(title, ["", "Items", *(name for name, _ in columns.values())], lines)))
    notes = [
        "Means over seeds, +- their standard deviation; each run's report has its intervals. A dash was not "
        "run, or not published. * Free text: VEG is in likelihoods, not gaps.",
        "Published figures come from a summary of arXiv 2608.06270. Its prompts and ours may differ.",
    ]
    warnings = [f"{row['name']}: {warning}" for row in paper["rows"] for warning in row["warnings"]]
    blocks += [
        paragraphs(notes),
        paragraphs(warnings, "Warning: "),
        paragraphs(paper["failures"], "Failed: "),
    ]
    return "\n\n".join(filter(None, blocks))


def _cell(figure: Mapping[str, Any], style: str) -> str:
    spread = "" if figure["sd"] is None else f" +-{number(figure['sd'], style).removeprefix('+')}"
    return number(figure["mean"], style) + spread
