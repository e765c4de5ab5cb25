"""Each figure that tables set side by side: its name, its style, and where a summary has it.

A new entry in `FIGURES` appears in the tables of many runs and of seeds, and in their exports.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Flag, auto
from statistics import fmean, stdev
from typing import Any

from veg_rl.audit.figures.schema import Category, CategoryChange, Change, Comparison, Summary
from veg_rl.audit.figures.stats import Estimate
from veg_rl.audit.render.tables import CHANGE, COUNT, GAP, POINTS, RATE, SHORT_NAMES, Style


class In(Flag):
    """The tables that show a figure unasked. The paper's tables name their own."""

    NONE = 0
    RUNS = auto()
    SEEDS = auto()


@dataclass(frozen=True)
class NamedFigure:
    name: str
    path: str = ""  # dotted, in summary.json
    level: Style = RATE
    shown: In = In.RUNS | In.SEEDS

    @property
    def change(self) -> Style:
        return {RATE: POINTS, COUNT: CHANGE}.get(self.level, self.level)

    @property
    def change_heading(self) -> str:
        return f"{self.name}, change" + " in points" * (self.change == POINTS)

    @property
    def heading(self) -> str:
        return self.name + {RATE: " %", POINTS: ", points"}.get(self.level, "")

    def of(self, summary: Mapping[str, Any]) -> Estimate | None:
        """None if its level did not run."""
        *parents, name = self.path.split(".")
        for key in parents:
            summary = summary.get(key) or {}
        return Estimate.read(summary, name) if name in summary else None

    def over_runs(self, summaries: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        values = [own.value if own else None for own in map(self.of, summaries)]
        known = [value for value in values if value is not None]
        return {
            "values": values,
            "mean": fmean(known) if known else None,
            "sd": stdev(known) if len(known) > 1 else None,
            "min": min(known, default=None),
            "max": max(known, default=None),
        }


def _of_a_corruption(arm: str, name: str) -> dict[str, NamedFigure]:
    return {
        f"{arm}_accuracy": NamedFigure(f"{name} accuracy", f"trajectory.{arm}.acc", shown=In.SEEDS),
        arm: NamedFigure(f"{name} ATE", f"trajectory.{arm}.ate", POINTS),
        f"{arm}_hit_max": NamedFigure(f"{name} HitMax", f"trajectory.{arm}.hit_max", shown=In.SEEDS),
    }


FIGURES = {
    "accuracy": NamedFigure("Accuracy", "arms.tool.acc", shown=In.RUNS),
    "score": NamedFigure("Score", "arms.tool.score"),
    "with_tool": NamedFigure("Accuracy with the tool", "policy.acc_tool", shown=In.SEEDS),
    "direct": NamedFigure("Accuracy with no tool", "policy.acc_direct"),
    "policy": NamedFigure("Policy ATE", "policy.ate", POINTS),
    **_of_a_corruption("random_crop", "Random crop"),
    **_of_a_corruption("noise", "Noise"),
    **_of_a_corruption("blank", "Blank"),
    "no_image": NamedFigure("Accuracy with no image", "controls.no_image.acc"),
    "placeholder": NamedFigure("Accuracy with placeholders", "controls.placeholder.acc"),
    "not_run": NamedFigure("Accuracy with the tool not run", "controls.not_run.acc"),
    "forced": NamedFigure("Forced", "trajectory.random_crop.acc_forced", shown=In.NONE),
    "calls": NamedFigure("Calls an item", "mean_calls", COUNT),
    "gap": NamedFigure("Mean VEG", "step.mean_veg", GAP),
    "likelihood": NamedFigure("Mean VEG of free text", "step_free_text.mean_veg", GAP, In.RUNS),
    "unsaturated_veg": NamedFigure("Unsaturated", "step.by_saturation.unsaturated.mean_veg", GAP, In.NONE),
    "correct_veg": NamedFigure("Correct", "step.by_outcome.correct.mean_veg", GAP, In.NONE),
    "wrong_veg": NamedFigure("Wrong", "step.by_outcome.wrong.mean_veg", GAP, In.NONE),
    "saturated": NamedFigure("Saturated calls", "step.saturated", shown=In.SEEDS),
    "wasted": NamedFigure("Wasted calls", "step.wasted", shown=In.NONE),
    "poer": NamedFigure("POER", "step.poer", shown=In.NONE),
    **{group: NamedFigure(name, f"groups.{group}.share") for group, name in SHORT_NAMES.items()},
    "calibrated_ate": NamedFigure("Calibrated's ATE", "groups.calibrated.contribution", POINTS, In.NONE),
    "calibrated_net": NamedFigure(
        "Calibrated net of placebo", "guards.placebo.calibrated_net", POINTS, In.RUNS
    ),
}
OVERALL = ("accuracy", "calls", "gap", "likelihood")  # with the groups, these are in every table and plot
CHECK_NAMES = {
    "calibrated": "Calibrated rose",
    "modes": "Modes 1 + 2 fell",
    "calibrated_matched": "Calibrated rose at matched confidence",
    "modes_matched": "Modes 1 + 2 fell at matched confidence",
    "calibrated_net": "Calibrated rose net of placebo",
    "modes_or_unscored": "Modes 1 + 2 + unscored fell",
    "accuracy": "Accuracy held",
}
READOUT_CHECK = "Readings predict the model's answers"


def shown_in(tables: In) -> dict[str, NamedFigure]:
    return {key: figure for key, figure in FIGURES.items() if tables in figure.shown}


def levels(summary: Summary) -> dict[str, Estimate]:
    """A run's figures, by their keys. Those of a level that did not run are absent."""
    content = summary.model_dump(mode="json")
    if summary.step and summary.step.reading == "likelihood":  # `step` then repeats the free text's figures
        content["step_free_text"] = content.pop("step")
    return {key: own for key, figure in shown_in(In.RUNS).items() if (own := figure.of(content))}


def category_levels(category: Category) -> dict[str, Estimate]:
    found = {"accuracy": category.acc_tool, "calls": category.mean_calls}
    found |= {reading: calls.mean_veg for reading, calls in category.by_reading.items()}
    return found | {name: group.share for name, group in category.groups.items()}


def changes(moved: Comparison | CategoryChange) -> dict[str, Change]:
    found = {"calls": moved.calls, **moved.mean_veg, **moved.groups}
    if isinstance(moved, CategoryChange):
        return found | {"accuracy": moved.accuracy}
    if moved.accuracy_direct and moved.policy_ate:
        found |= {"direct": moved.accuracy_direct, "policy": moved.policy_ate}
    found |= moved.trajectory_ate | moved.controls | ({"score": moved.score} if moved.score else {})
    return found | {name: moved.checks[name] for name in ("accuracy", "calibrated_net")}


def differences(moved: Comparison | CategoryChange) -> dict[str, Estimate]:
    return {key: change.change for key, change in changes(moved).items()}


def worth_showing(keys: tuple[str, ...], rows: list[Mapping[str, Estimate]]) -> list[str]:
    """The figures that some row has. Most runs have no Unscored rollout, and then need no room for it."""
    values = {key: {row[key].value for row in rows if key in row} for key in keys}
    return [key for key in keys if values[key] - ({None, 0} if key == "unscored" else {None})]
