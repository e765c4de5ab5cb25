"""Figures as text: number formats and tables, for the terminal and the page alike."""

import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import ROUND_HALF_UP, Decimal, localcontext
from typing import Any

from tabulate import tabulate

from veg_rl.audit.figures.stats import Estimate

WIDTH = 100


@dataclass(frozen=True)
class Style:
    """How one kind of figure is written. Rates and their differences are in percent."""

    spec: str
    unit: int = 1

    def __call__(self, figure: Estimate | float | None) -> "Number":
        return Number(figure if isinstance(figure, Estimate) else Estimate(figure, None), self)

    def of(self, figures: Mapping[str, Any], name: str) -> "Number":
        """Format a figure that is stored in JSON as `name` and `name_ci`."""
        return self(Estimate.read(figures, name))

    @property
    def unsigned(self) -> "Style":
        return Style(self.spec.removeprefix("+"), self.unit)


@dataclass(frozen=True)
class Number:
    figure: Estimate
    style: Style

    @property
    def parts(self) -> list[str]:
        """The value and the ends of any interval. A missing value has no parts."""
        values = () if self.figure.value is None else (self.figure.value, *(self.figure.ci or ()))
        with localcontext(rounding=ROUND_HALF_UP):  # as by hand, and whatever a float's last bits are
            texts = [format(Decimal(f"{self.style.unit * v:.12g}"), self.style.spec) for v in values]
        # What rounds to zero has no sign. An interval that began at +0.0 would seem to exclude 0.
        return [text if float(text) else text.lstrip("+-") for text in texts]

    def __str__(self) -> str:
        """A missing value is a dash, never a zero."""
        value, *ends = self.parts or ["-"]
        return f"{value} [{', '.join(ends)}]" if ends else value


Cell = str | int | Number
RATE, POINTS = Style(".1f", 100), Style("+.1f", 100)
GAP, COUNT, CHANGE = Style("+.3f"), Style(".2f"), Style("+.2f")
GROUP_NAMES = {
    "no_call": "No call",
    "mode1": "Mode 1: calls without looking",
    "mode2": "Mode 2: looks without planning",
    "calibrated": "Calibrated",
    "unscored": "Unscored",
}
CAUSE_NAMES = {
    "already_knew": "Already knew",
    "malformed": "Malformed calls",
    "aimed_elsewhere": "Aimed elsewhere",
    "unused": "Aimed well, did not use it",
    "unknown_aim": "Aim unknown",
    "no_result": "Aimed well, got no result to score",
}
CONTROL_NAMES = {
    "no_image": "No image",
    "placeholder": "A text in each crop's place",
    "not_run": "The tool offered, and not run",
}
SHORT_NAMES = {group: name.partition(":")[0] for group, name in GROUP_NAMES.items()}


def percent(share: Estimate | float | None) -> str:
    """A share in a sentence, rounded as in the tables."""
    return f"{RATE(share.value if isinstance(share, Estimate) else share)}%"


def counted(count: float, noun: str) -> str:
    """As in "1 call" and "2 calls"."""
    return f"{count:.10g} {noun}{'s' * (count != 1)}"


def paragraphs(texts: Iterable[str], prefix: str = "") -> str:
    indent = " " * len(prefix)
    wrapper = textwrap.TextWrapper(WIDTH, prefix, subsequent_indent=indent, break_on_hyphens=False)
    return "\n".join(map(wrapper.fill, texts))


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    note: str = ""
    labels: int = 1  # how many columns name the row, and so are set to the left
    stem: str = ""  # of its files, if the title would make a poor one
    warnings: Sequence[str] = ()  # they stand under it wherever it is exported

    @property
    def name(self) -> str:
        """The title as a file name."""
        return self.stem or "-".join(re.findall("[a-z0-9]+", self.title.lower()))

    def __str__(self) -> str:
        align = ["left"] * self.labels + ["right"] * (len(self.header) - self.labels)
        rows = [list(map(str, row)) for row in self.rows]
        return f"{self.title}\n" + tabulate(rows, self.header, disable_numparse=True, colalign=align)


def blocks(*texts: object) -> str:
    """Join the texts with blank lines. Empty ones are left out."""
    return "\n\n".join(str(text) for text in texts if text)
