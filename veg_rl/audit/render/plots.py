"""The plots of a comparison, as SVG and PDF, at the width of a paper's page."""

import io
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from veg_rl.audit.figures.schema import Comparison, ManyRuns
from veg_rl.audit.figures.stats import MISSING, Estimate
from veg_rl.audit.render.named_figures import FIGURES, OVERALL, differences, levels, worth_showing
from veg_rl.audit.render.pages.drawing import BLUE, COLOURS
from veg_rl.audit.render.tables import POINTS, SHORT_NAMES

_WIDTH = 7.0  # inches
_GREY = "#7b8794"
_MARKERS = "osD^v"  # so that colour is not the only cue
_STYLE: dict[Any, Any] = {
    "font.size": 8,
    "axes.titlesize": 8.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "text.parse_math": False,  # a run's name is text
    "text.usetex": False,
    "pdf.fonttype": 42,  # many venues refuse the default, Type 3
    "svg.fonttype": "none",
    "svg.hashsalt": "veg-rl",
}
_UNDATED = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}

_Figures = Mapping[str, Estimate]


def comparison_plots(comparison: Comparison | ManyRuns) -> dict[str, bytes]:
    """The content of each file, by its name."""
    pairs = {"After": comparison} if isinstance(comparison, Comparison) else comparison.against_first
    moved = {name: differences(pair) for name, pair in pairs.items()}
    plots: dict[str, Callable[[], Figure]] = {}
    if isinstance(comparison, ManyRuns):
        own = {run.name: levels(run.summary) for run in comparison.runs}
        steps = [
            (run.training_step, own[run.name]) for run in comparison.runs if run.training_step is not None
        ]
        plots = {"curves": partial(curves, steps)} if steps else {}
        plots["runs"] = partial(dots, own)
    first = "Before" if isinstance(comparison, Comparison) else comparison.runs[0].name
    plots["changes"] = partial(dots, moved, against=first)

    files = {}
    with matplotlib.rc_context(_STYLE):
        for name, draw in plots.items():
            figure = draw()
            for kind, metadata in _UNDATED.items():
                figure.savefig(file := io.BytesIO(), format=kind, metadata=metadata)
                files[f"{name}.{kind}"] = file.getvalue()
    return files


def curves(points: Sequence[tuple[int, _Figures]]) -> Figure:
    """Each figure over the steps, with its interval as a band. A missing value breaks the line."""
    steps, rows = zip(*sorted(points, key=lambda point: point[0]), strict=True)
    panels = {
        FIGURES[key].heading: worth_showing((key, "direct") if key == "accuracy" else (key,), list(rows))
        for key in worth_showing(OVERALL, list(rows))
    }
    panels["Groups, % of rollouts"] = worth_showing(tuple(SHORT_NAMES), list(rows))
    names = {"accuracy": "With the tool", "direct": "With no tool", **SHORT_NAMES}
    figure = Figure((_WIDTH, 4.6), layout="constrained")
    for place, (title, keys) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(2, math.ceil(len(panels) / 2), place)
        for key, marker in zip(keys, _MARKERS, strict=False):
            value, low, high = _scaled(rows, key)
            axes.plot(steps, value, marker=marker, markersize=3, color=_colour(key), label=names.get(key))
            axes.fill_between(steps, low, high, color=_colour(key), alpha=0.15, linewidth=0)
        axes.set(xlabel="Training step", ylabel=title)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        if len(keys) > 1:
            above: dict[str, Any] = {"loc": "lower center", "bbox_to_anchor": (0.5, 1), "borderaxespad": 0}
            axes.legend(**above, ncols=4 if len(panels) < 5 else 2, columnspacing=0.8, handlelength=1.2)
    return figure


def dots(runs: Mapping[str, _Figures], against: str | None = None) -> Figure:
    """A panel for each figure, and in it each run's value and interval, or its change `against` a run."""
    rows = list(runs.values())
    grid = [worth_showing(keys, rows) for keys in (OVERALL, tuple(SHORT_NAMES))]
    labels = 0.07 * max(0, max(map(len, runs)) - 20)  # long names widen the figure, and spare the panels
    figure = Figure((_WIDTH + labels, 1.5 + 0.4 * len(rows)), layout="constrained")
    panels = figure.subplots(2, max(map(len, grid)), sharey=True, squeeze=False)
    for keys, line in zip(grid, panels, strict=True):
        for key, axes in zip(keys, line, strict=False):
            _dots(axes, rows, key, changed=against is not None)
        for axes in line[len(keys) :]:
            axes.remove()
    panels[0, 0].set_yticks(range(len(rows)), list(runs))
    panels[0, 0].set_ylim(len(rows) - 0.5, -0.5)
    if against is not None:
        figure.supxlabel(f"Change against {against}, with 95% intervals", fontsize=8)
    return figure


def _dots(axes: Axes, rows: Sequence[_Figures], key: str, *, changed: bool) -> None:
    named, places = FIGURES[key], range(len(rows))
    value, low, high = _scaled(rows, key)
    axes.hlines(places, low, high, color=_colour(key), linewidth=1.2)
    axes.plot(value, places, "o", markersize=4, color=_colour(key))
    if changed:
        axes.axvline(0, color=_GREY, linewidth=0.7, zorder=0)
    axes.set_title(named.name + ", points" * (named.change == POINTS) if changed else named.heading)
    axes.xaxis.set_major_locator(MaxNLocator(3))
    axes.tick_params(left=False)


def _scaled(rows: Sequence[_Figures], key: str) -> NDArray[np.float64]:
    """The values, the lower ends and the upper ends, in the unit that is shown. What is missing is NaN."""
    estimates = (row.get(key, MISSING) for row in rows)
    table = np.array([(each.value, *(each.ci or (None, None))) for each in estimates], dtype=np.float64)
    return FIGURES[key].level.unit * table.T


def _colour(key: str) -> str:
    return COLOURS.get(key, _GREY if key == "direct" else BLUE)
