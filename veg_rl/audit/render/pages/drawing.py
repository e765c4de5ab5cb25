"""Drawing with matplotlib, as SVG in which each mark links to its examples.

A mark that has a `label` as well as a `url` is also a stop for the Tab key, and the label is its name.
"""

import html
import io
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from veg_rl.audit.figures.schema import Budget, Category, GroupFigures, StepLevel
from veg_rl.audit.figures.stats import Estimate
from veg_rl.audit.render.pages import examples
from veg_rl.audit.render.pages.examples import link
from veg_rl.audit.render.series_tables import published
from veg_rl.audit.render.tables import RATE, SHORT_NAMES, Style, counted

Bar = tuple[str, Estimate, str, str | None]  # a name, its figure, a colour, and a link if it has examples
_Axis = tuple[str, list[str]]  # its label, and those of its ticks

# Okabe and Ito's colours, which readers with a colour deficiency can tell apart.
COLOURS = {
    "no_call": "#56b4e9",
    "mode1": "#d55e00",
    "mode2": "#e69f00",
    "calibrated": "#009e73",
    "unscored": "#999999",
}
_INK, BLUE, _FAINT = "#1f2933", "#4c78a8", "#c5ccd3"
_LINK = re.compile(r'<a xlink:href="([^"]*)"(?: target="_blank")?>')  # matplotlib 3.10 adds no target
_ABOVE: dict[str, Any] = {"loc": "lower center", "bbox_to_anchor": (0.5, 1)}
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "veg-rl",
    "font.family": "sans-serif",
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#7b8794",
    "legend.frameon": False,
    "legend.fontsize": 9,
    "text.usetex": False,
}


def svg(draw: Callable[[Axes], None]) -> str:
    with matplotlib.rc_context(_STYLE):
        figure = Figure((4.7, 2.9), layout="constrained")
        draw(axes := figure.subplots())
        undated = dict.fromkeys(("Date", "Creator", "Format", "Type"))
        figure.savefig(file := io.StringIO(), format="svg", metadata=undated)
    text = file.getvalue()
    names = {mark.get_url(): str(mark.get_label()) for mark in axes.get_children()}
    return _with_stops(text[text.index("<svg") :], names)


def _with_stops(text: str, names: Mapping[str | None, str]) -> str:
    """A bar, its interval and its value all lead to one place. Only the last of them is a stop."""
    left = Counter(_LINK.findall(text))

    def rewritten(found: re.Match[str]) -> str:
        left[url := found[1]] -= 1
        name = names.get(html.unescape(url), "")
        if left[url] or not name or name.startswith("_"):  # matplotlib's own labels start so
            return f'<a href="{url}" tabindex="-1" aria-hidden="true">'
        return f'<a href="{url}" aria-label="{html.escape(name)}">'

    return _LINK.sub(rewritten, text)


def bars(axes: Axes, rows: Sequence[Bar], style: Style, label: str) -> None:
    """The values stand in a column at the right."""
    beside = axes.get_yaxis_transform()
    for place, (name, figure, colour, url) in enumerate(rows):
        if figure.value is not None:
            axes.barh(place, style.unit * figure.value, 0.62, color=colour, url=url)
        if figure.ci:
            ends = [style.unit * end for end in figure.ci]
            axes.plot(ends, [place] * 2, "|-", color=_INK, linewidth=1.1, url=url)
        value = str(style(figure.value))
        axes.text(1.02, place, value, va="center", transform=beside, url=url, label=f"{name}: {value}")
    axes.axvline(0, color=_INK, linewidth=0.7)
    axes.set_yticks(range(len(rows)), [row[0] for row in rows])
    for tick, (*_, url) in zip(axes.get_yticklabels(), rows, strict=True):
        tick.set_url(url)
    axes.set(xlabel=label, ylim=(len(rows) - 0.4, -0.6), xlim=(0, 100) if style == RATE else None)
    axes.spines["left"].set_visible(False)
    axes.tick_params(left=False)


def scatter(axes: Axes, calls: Sequence[tuple[str, Any, Any, Any]], step: StepLevel) -> None:
    """Each call is its link, its group, the gap before it and its VEG."""
    axes.axhline(0, color=_FAINT, linewidth=0.8, zorder=0)
    axes.axvline(step.tau_sat, color=_INK, linewidth=0.8, linestyle="--", zorder=0)
    for group, colour in COLOURS.items():
        if own := [call for call in calls if call[1] == group]:
            urls, _, before, veg = zip(*own, strict=True)
            dots = axes.scatter(before, veg, 14, colour, alpha=0.6, linewidths=0, label=SHORT_NAMES[group])
            dots.set_urls(urls)
    least = -1 if step.reading == "gap" else 0
    axes.set(xlabel=f"{step.reading.capitalize()} before the call", ylabel="VEG", xlim=(least - 0.05, 1.05))
    axes.legend(**_ABOVE, ncols=4, handletextpad=0, columnspacing=0.8, markerscale=1.6)


def budget(axes: Axes, rows: Sequence[Budget]) -> None:
    calls, accuracy = [row.calls for row in rows], [100 * row.acc.measured for row in rows]
    if intervals := [row.acc.ci for row in rows if row.acc.ci]:  # all have one, or none has
        low, high = ([100 * interval[end] for interval in intervals] for end in (0, 1))
        axes.fill_between(calls, low, high, color=BLUE, alpha=0.15, linewidth=0)
    axes.plot(calls, accuracy, color=BLUE)
    for allowed, value in zip(calls, accuracy, strict=True):
        name, url = f"{counted(allowed, 'call')}: {value:.1f}", link(only=examples.wrong_within(allowed))
        axes.plot(allowed, value, "o", color=BLUE, url=url, label=name)
    ticks = calls[:: 1 + len(calls) // 14]
    axes.set(xlabel="Calls allowed", ylabel="Accuracy, %", ylim=(0, 103), xticks=ticks)


def over_training(axes: Axes, steps: Mapping[str, Category]) -> None:
    at, dots = list(map(int, steps)), "o" if len(steps) < 30 else ""
    axes.plot(at, [100 * own.acc_tool.measured for own in steps.values()], color=_INK, label="Accuracy")
    for group, colour in COLOURS.items():
        if any(shares := [100 * own.groups[group].share.measured for own in steps.values()]):
            axes.plot(at, shares, color=colour, marker=dots, markersize=3, label=SHORT_NAMES[group])
    axes.set(xlabel="Training step", ylabel="Share of rollouts, %", ylim=(-3, 103))
    axes.locator_params("x", integer=True)
    axes.legend(**_ABOVE, ncols=3, columnspacing=0.8)


def sweep(axes: Axes, rows: Sequence[Mapping[str, float]]) -> None:
    shares = {(row["tau_sat"], row["epsilon"]): row["calibrated"] for row in rows}
    taus, epsilons = (sorted(set(values)) for values in zip(*shares, strict=True))
    cells = [
        [(shares[t, e], str(RATE(shares[t, e])), link(only=examples.calibrated_at(t, e))) for e in epsilons]
        for t in taus
    ]
    down, across = ([f"{value:g}" for value in values] for values in (taus, epsilons))
    grid(axes, cells, ("Saturated above", down), ("Least VEG", across))


def grid(axes: Axes, cells: Sequence[Sequence[tuple[float, str, str]]], down: _Axis, across: _Axis) -> None:
    """Each cell is a value, its text and a link."""
    most = max(value for row in cells for value, _, _ in row) or 1
    for y, row in enumerate(cells):
        for x, (value, text, target) in enumerate(row):
            url = target if value else None
            colour = matplotlib.colormaps["Blues"](0.04 + 0.42 * value / most)
            axes.add_patch(Rectangle((x - 0.48, y - 0.47), 0.96, 0.94, color=colour, url=url))
            name = f"{down[0]} {down[1][y]}, {across[0]} {across[1][x]}: {text}"
            axes.text(x, y, text, ha="center", va="center", url=url, label=name)
    axes.set_xticks(range(len(across[1])), across[1])
    axes.set_yticks(range(len(down[1])), down[1])
    axes.set(xlabel=across[0], xlim=(-0.5, len(across[1]) - 0.5))
    axes.set(ylabel=down[0], ylim=(len(cells) - 0.5, -0.5))
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)


def beside_published(axes: Axes, groups: Mapping[str, GroupFigures]) -> None:
    shown = ("calibrated", "mode1")
    rows = {"This run": [groups[group].share.measured for group in shown]}
    for model, figures in published()["vstar"].items():
        if all(f"groups.{group}.share" in figures for group in shown):
            rows[model.removesuffix("-Instruct")] = [figures[f"groups.{group}.share"] for group in shown]
    for index, group in enumerate(shown):
        places = [place + 0.36 * index - 0.18 for place in range(len(rows))]
        widths = [100 * row[index] for row in rows.values()]
        drawn = axes.barh(places, widths, 0.34, color=COLOURS[group], label=SHORT_NAMES[group])
        drawn[0].set_url(link(group=group))
        axes.bar_label(drawn, [str(RATE(row[index])) for row in rows.values()], padding=2, fontsize=8)
    axes.set_yticks(range(len(rows)), list(rows))
    axes.get_yticklabels()[0].set_fontweight("bold")
    axes.set(xlabel="Share of rollouts, %", xlim=(0, 112), ylim=(len(rows) - 0.5, -0.5))
    axes.legend(**_ABOVE, ncols=2)
    axes.tick_params(left=False)
