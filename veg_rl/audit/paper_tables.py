"""The paper's tables, with its published figures beside ours."""

from collections.abc import Mapping, Sequence
from typing import Any

from veg_rl.audit.spread import spread_of
from veg_rl.audit.tables import GAP, POINTS, RATE, Table, number, paragraphs, published

_TABLES = {
    "Policy level": {
        "policy.acc_tool": ("Tool %", RATE),
        "policy.acc_direct": ("Direct %", RATE),
        "policy.ate": ("ATE", POINTS),
    },
    "Trajectory level": {
        "trajectory.random_crop.acc": ("Random crop %", RATE),
        "trajectory.random_crop.ate": ("Its ATE", POINTS),
        "trajectory.random_crop.hit_max": ("HitMax %", RATE),
        "trajectory.random_crop.acc_forced": ("Forced %", RATE),
        "trajectory.noise.ate": ("Noise ATE", POINTS),
        "trajectory.blank.ate": ("Blank ATE", POINTS),
    },
    "Step level": {
        "step.mean_veg": ("Mean VEG", GAP),
        "step.by_saturation.unsaturated.mean_veg": ("Unsaturated", GAP),
        "step.by_outcome.correct.mean_veg": ("Correct", GAP),
        "step.by_outcome.wrong.mean_veg": ("Wrong", GAP),
        "step.saturated": ("Saturated %", RATE),
        "step.wasted": ("Wasted %", RATE),
        "step.poer": ("POER %", RATE),
    },
    "Groups": {
        "groups.no_call.share": ("No call %", RATE),
        "groups.mode1.share": ("Mode 1 %", RATE),
        "groups.mode2.share": ("Mode 2 %", RATE),
        "groups.calibrated.share": ("Calibrated %", RATE),
        "groups.unscored.share": ("Unscored %", RATE),
        "groups.calibrated.contribution": ("Calibrated's ATE", POINTS),
    },
}


def paper_row(
    name: str, model: str, benchmark: str | None, summaries: Sequence[Mapping[str, Any]]
) -> dict[str, Any]:
    """One model on one benchmark, from the summary of each seed."""
    return {
        "name": name,
        "n": [summary["n"] for summary in summaries],
        "reading": next((summary["step"]["reading"] for summary in summaries if summary["step"]), None),
        "figures": {path: spread_of(summaries, path) for columns in _TABLES.values() for path in columns},
        "published": published().get(benchmark or "", {}).get(model, {}),
        "warnings": list(dict.fromkeys(warning for summary in summaries for warning in summary["warnings"])),
    }


def format_paper(paper: Mapping[str, Any]) -> str:
    blocks = []
    for title, columns in _TABLES.items():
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
