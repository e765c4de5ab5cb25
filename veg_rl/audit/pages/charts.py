"""The plots, as SVG in which each mark links to its examples. They hold no text of a user's or a model's."""

import io
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from veg_rl.audit.pages import examples
from veg_rl.audit.pages.examples import link
from veg_rl.audit.summary_tables import step_levels
from veg_rl.audit.tables import GAP, POINTS, RATE, SHORT_NAMES, number, published
from veg_rl.audit.veg import Diagnosis

Figures = Mapping[str, Any]

# Okabe and Ito's colours, which readers with a colour deficiency can tell apart.
COLOURS = {
    "no_call": "#56b4e9",
    "mode1": "#d55e00",
    "mode2": "#e69f00",
    "calibrated": "#009e73",
    "unscored": "#999999",
}
_INK, _BLUE, _FAINT = "#1f2933", "#4c78a8", "#c5ccd3"
_MOST_POINTS = 6000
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


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    note: str
    draw: Callable[[Axes], None]
    examples: str = link()
    height: float = 2.9  # inches

    def svg(self) -> str:
        with matplotlib.rc_context(_STYLE):
            figure = Figure((4.7, self.height), layout="constrained")
            self.draw(figure.subplots())
            figure.savefig(
                file := io.StringIO(),
                format="svg",
                metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")),
            )
        text = file.getvalue()
        return text[text.index("<svg") :].replace(' target="_blank"', "")


def run_charts(summary: Figures, diagnoses: Sequence[tuple[str, Diagnosis]]) -> list[Chart]:
    """`diagnoses` come with their items' ids."""
    arms = [
        (name.replace("_", " "), arm, _BLUE, link(only=examples.wrong_in(name)))
        for name, arm in summary["arms"].items()
    ]
    charts = [
        Chart(
            "arms",
            "Accuracy in each arm",
            "Direct has no tool. In the arms after it, every crop is replaced as it returns. A bar leads to "
            "its wrong answers.",
            lambda axes: _bars(axes, arms, "acc", RATE, "Accuracy, %"),
            link(only=examples.wrong_in("tool")),
        )
    ]
    if not summary["step"]:
        return charts
    groups = [
        (SHORT_NAMES[name], row, COLOURS[name], link(group=name)) for name, row in summary["groups"].items()
    ]
    charts.append(
        Chart(
            "groups",
            "How rollouts use the tool",
            "Mode 1 calls without looking, Mode 2 looks without planning, and Calibrated uses a crop and "
            "stops in time.",
            lambda axes: _bars(axes, groups, "share", RATE, "Share of rollouts, %"),
        )
    )
    if summary["policy"]:
        charts.append(
            Chart(
                "contributions",
                "Where the tool's effect comes from",
                "The bars sum to the policy-level effect. Groups are defined with the gold answer, so this "
                "describes; it is no causal estimate.",
                lambda axes: _bars(
                    axes, groups, "contribution", POINTS, "Tool minus direct, points of accuracy"
                ),
                link(only=examples.changed_by("direct")),
            )
        )
    for step in step_levels(summary):
        charts += _step_charts(step, diagnoses) if step["scored"] else []
    if summary["budget"]:
        charts.append(
            Chart(
                "budget",
                "Accuracy against the call budget",
                "A rollout that goes past the budget is given the answer that its reading led with there. "
                "Nothing was generated anew.",
                lambda axes: _budget(axes, summary["budget"]),
                link(only=examples.wrong_within(0)),
            )
        )
    return [
        *charts,
        Chart(
            "sweep",
            "Calibrated share at other thresholds, %",
            "A conclusion that holds in one cell only rests on the thresholds.",
            lambda axes: _sweep(axes, summary["sweep"]),
            link(group="calibrated"),
        ),
        Chart(
            "published",
            "For scale: the published audit on V*",
            "Wang, Peng, Wei and Lu (arXiv 2608.06270), from a summary of the paper, and not reproduced "
            "here. Other items and prompts, so no ranking.",
            lambda axes: _published(axes, summary["groups"]),
        ),
    ]


def _step_charts(step: Figures, diagnoses: Sequence[tuple[str, Diagnosis]]) -> list[Chart]:
    free_text = step["reading"] == "likelihood"
    suffix, of = ("-free-text", ", free text") if free_text else ("", "")
    calls = [
        (item, d.group, call.before, call.veg)
        for item, d in diagnoses
        for call in d.steps
        if d.sample.free_text == free_text and call.veg is not None
    ]
    note = (
        "A point is a call, and leads to its rollout. Right of the dashed line, the answer was already known."
    )
    if len(calls) > _MOST_POINTS:
        note += f" {_MOST_POINTS:,} of {len(calls):,} calls are drawn, chosen at random."
        calls = random.Random(0).sample(calls, _MOST_POINTS)
    rows = [
        (f"call {name} (n = {row['scored']})", row, _BLUE, link(only=examples.has_call(name)))
        for name, row in step["by_position"].items()
    ]
    called = link(only=examples.has_call("1"))
    return [
        Chart(
            f"calls{suffix}",
            f"VEG against the {step['reading']} before the call{of}",
            note,
            lambda axes: _scatter(axes, calls, step),
            called,
        ),
        Chart(
            f"positions{suffix}",
            f"VEG by position{of}",
            "The mean over the calls that have a VEG.",
            lambda axes: _bars(axes, rows, "mean_veg", GAP, "Mean VEG"),
            called,
        ),
    ]


def movement_chart(movement: Mapping[str, Mapping[str, int]]) -> Chart:
    used = [g for g in movement if any(movement[g].values()) or any(row[g] for row in movement.values())]
    names = [SHORT_NAMES[group] for group in used]
    cells = [
        [
            (
                movement[old][new],
                str(movement[old][new]),
                link(only=examples.moved(SHORT_NAMES[old], SHORT_NAMES[new])),
            )
            for new in used
        ]
        for old in used
    ]
    note = "Items, by their group in each run. A cell leads to them. Sampling alone moves some, too."
    return Chart(
        "movement",
        "Movement between groups",
        note,
        lambda axes: _grid(axes, cells, ("Before", names), ("After", names)),
    )


def shares_chart(groups: Figures) -> Chart:
    rows = [(SHORT_NAMES[name], row, COLOURS[name], link(group=name)) for name, row in groups.items()]
    note = "Paired by item. A bar leads to the items that are in its group afterwards."
    return Chart(
        "changes",
        "Change of each group's share",
        note,
        lambda axes: _bars(axes, rows, "change", POINTS, "After minus before, points"),
    )


def _bars(
    axes: Axes, rows: Sequence[tuple[str, Figures, str, str]], key: str, style: str, label: str
) -> None:
    """Each row is a name, its figures, a colour and a link. The values stand in a column at the right."""
    unit = 1 if style == GAP else 100
    for place, (_, figures, colour, url) in enumerate(rows):
        if (value := figures[key]) is not None:
            axes.barh(place, unit * value, 0.62, color=colour, url=url)
        if ci := figures[f"{key}_ci"]:
            axes.plot([unit * end for end in ci], [place] * 2, "|-", color=_INK, linewidth=1.1, url=url)
        axes.text(
            1.02, place, number(value, style), va="center", transform=axes.get_yaxis_transform(), url=url
        )
    axes.axvline(0, color=_INK, linewidth=0.7)
    axes.set_yticks(range(len(rows)), [row[0] for row in rows])
    axes.set(xlabel=label, ylim=(len(rows) - 0.4, -0.6), xlim=(0, 100) if style == RATE else None)
    axes.spines["left"].set_visible(False)
    axes.tick_params(left=False)


def _scatter(axes: Axes, calls: Sequence[tuple[str, Any, Any, Any]], step: Figures) -> None:
    axes.axhline(0, color=_FAINT, linewidth=0.8, zorder=0)
    axes.axvline(step["tau_sat"], color=_INK, linewidth=0.8, linestyle="--", zorder=0)
    for group, colour in COLOURS.items():
        if own := [call for call in calls if call[1] == group]:
            items, _, before, veg = zip(*own, strict=True)
            dots = axes.scatter(before, veg, 14, colour, alpha=0.6, linewidths=0, label=SHORT_NAMES[group])
            dots.set_urls([link(item=item) for item in items])
    least = -1 if step["reading"] == "gap" else 0
    axes.set(
        xlabel=f"{step['reading'].capitalize()} before the call", ylabel="VEG", xlim=(least - 0.05, 1.05)
    )
    axes.legend(
        loc="lower center",
        bbox_to_anchor=(0.5, 1),
        ncols=4,
        handletextpad=0,
        columnspacing=0.8,
        markerscale=1.6,
    )


def _budget(axes: Axes, rows: Sequence[Figures]) -> None:
    calls, accuracy = [row["calls"] for row in rows], [100 * row["acc"] for row in rows]
    if all(row["acc_ci"] for row in rows):
        low, high = ([100 * row["acc_ci"][end] for row in rows] for end in (0, 1))
        axes.fill_between(calls, low, high, color=_BLUE, alpha=0.15, linewidth=0)
    axes.plot(calls, accuracy, color=_BLUE)
    axes.scatter(calls, accuracy, 40, _BLUE).set_urls([link(only=examples.wrong_within(n)) for n in calls])
    axes.set(
        xlabel="Calls allowed", ylabel="Accuracy, %", ylim=(0, 103), xticks=calls[:: 1 + len(calls) // 14]
    )


def _sweep(axes: Axes, rows: Sequence[Figures]) -> None:
    shares = {(row["tau_sat"], row["epsilon"]): row["calibrated"] for row in rows}
    taus, epsilons = (sorted(set(values)) for values in zip(*shares, strict=True))
    cells = [
        [
            (shares[t, e], number(shares[t, e], RATE), link(only=examples.calibrated_at(t, e)))
            for e in epsilons
        ]
        for t in taus
    ]
    _grid(axes, cells, ("tau_sat", [f"{t:g}" for t in taus]), ("epsilon", [f"{e:g}" for e in epsilons]))


def _grid(
    axes: Axes,
    cells: Sequence[Sequence[tuple[float, str, str]]],
    down: tuple[str, list[str]],
    across: tuple[str, list[str]],
) -> None:
    """Each cell is a value, its text and a link."""
    most = max(value for row in cells for value, _, _ in row) or 1
    for y, row in enumerate(cells):
        for x, (value, text, url) in enumerate(row):
            colour = matplotlib.colormaps["Blues"](0.04 + 0.42 * value / most)
            axes.add_patch(Rectangle((x - 0.48, y - 0.47), 0.96, 0.94, color=colour, url=url))
            axes.text(x, y, text, ha="center", va="center", url=url)
    axes.set_xticks(range(len(across[1])), across[1])
    axes.set_yticks(range(len(down[1])), down[1])
    axes.set(
        xlabel=across[0], ylabel=down[0], xlim=(-0.5, len(across[1]) - 0.5), ylim=(len(cells) - 0.5, -0.5)
    )
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0)


def _published(axes: Axes, groups: Figures) -> None:
    shown = ("calibrated", "mode1")
    rows = {"This run": [groups[group]["share"] for group in shown]}
    for model, figures in published()["vstar"].items():
        if all(f"groups.{group}.share" in figures for group in shown):
            rows[model.removesuffix("-Instruct")] = [figures[f"groups.{group}.share"] for group in shown]
    for index, group in enumerate(shown):
        places = [place + 0.36 * index - 0.18 for place in range(len(rows))]
        bars = axes.barh(
            places,
            [100 * row[index] for row in rows.values()],
            0.34,
            color=COLOURS[group],
            label=SHORT_NAMES[group],
        )
        bars[0].set_url(link(group=group))
        axes.bar_label(bars, fmt="%.0f", padding=2, fontsize=8)
    axes.set_yticks(range(len(rows)), list(rows))
    axes.get_yticklabels()[0].set_fontweight("bold")
    axes.set(xlabel="Share of rollouts, %", xlim=(0, 108), ylim=(len(rows) - 0.5, -0.5))
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    axes.tick_params(left=False)
