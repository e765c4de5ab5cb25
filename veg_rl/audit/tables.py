"""Figures as text: number formats and tables, for the terminal and the page alike."""

import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tabulate import tabulate

from veg_rl.files import read_yaml

WIDTH = 100
RATE, POINTS, GAP, COUNT, CHANGE = "{:.1f}", "{:+.1f}", "{:+.3f}", "{:.2f}", "{:+.2f}"
GROUP_NAMES = {
    "no_call": "No call",
    "mode1": "Mode 1: calls without looking",
    "mode2": "Mode 2: looks without planning",
    "calibrated": "Calibrated",
    "unscored": "Unscored",
}
SHORT_NAMES = {group: name.partition(":")[0] for group, name in GROUP_NAMES.items()}
# For each figure, by its dotted path in a summary: its heading and its style.
PAPER_TABLES = {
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


def published() -> dict[str, Any]:
    """The paper's figures by benchmark and model, under their dotted paths in a summary."""
    return read_yaml(Path(__file__).with_name("published.yaml"))


def number(value: float | None, style: str) -> str:
    """Rates and their differences are shown in percent. A missing value is a dash, never a zero."""
    if value is None:
        return "-"
    return style.format(100 * value if style in (RATE, POINTS) else value)


def figure(figures: Mapping[str, Any], name: str, style: str) -> str:
    """A value with its interval, if it has one."""
    text, ci = number(figures[name], style), figures[f"{name}_ci"]
    return f"{text} [{number(ci[0], style)}, {number(ci[1], style)}]" if ci else text


def paragraphs(texts: Iterable[str], prefix: str = "") -> str:
    return "\n".join(
        textwrap.fill(
            text, WIDTH, initial_indent=prefix, subsequent_indent=" " * len(prefix), break_on_hyphens=False
        )
        for text in texts
    )


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    note: str = ""

    @property
    def name(self) -> str:
        """For a file."""
        return "-".join(re.findall("[a-z0-9]+", self.title.lower()))

    def __str__(self) -> str:
        align = ["left"] + ["right"] * (len(self.header) - 1)
        return f"{self.title}\n" + tabulate(self.rows, self.header, disable_numparse=True, colalign=align)
