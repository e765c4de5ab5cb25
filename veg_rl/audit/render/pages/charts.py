"""The pages' charts and their captions. They contain no text from a user or a model."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from matplotlib.axes import Axes

from veg_rl.audit.figures.schema import Comparison, StepLevel, Summary
from veg_rl.audit.figures.stats import Estimate
from veg_rl.audit.levels.veg import Diagnosis
from veg_rl.audit.render.pages import drawing, examples
from veg_rl.audit.render.pages.calls import Kind, at_position
from veg_rl.audit.render.pages.drawing import BLUE, COLOURS, Bar, bars
from veg_rl.audit.render.pages.examples import link, wrong_in
from veg_rl.audit.render.summary_tables import shown_causes
from veg_rl.audit.render.tables import CAUSE_NAMES, GAP, POINTS, RATE, SHORT_NAMES
from veg_rl.audit.store.folder import Run

_MOST_POINTS = 2500  # each is a link, and more are slow to open


@dataclass(frozen=True)
class Chart:
    name: str
    title: str
    note: str
    draw: Callable[[Axes], None]
    examples: str = link()
    with_rules: bool = False  # the groups' rules stand beside it

    def svg(self) -> str:
        return drawing.svg(self.draw)


def run_charts(run: Run, summary: Summary) -> Iterator[Chart]:
    if groups := summary.groups:
        present = [name for name, group in groups.items() if group.count]
        shares = _by_group({name: group.share for name, group in groups.items()}, present)
        yield Chart(
            "groups",
            "How rollouts use the tool",
            "Each rollout with the tool is in one group. Click a bar to see its rollouts.",
            lambda axes: bars(axes, shares, RATE, "Share of rollouts, %"),
            with_rules=True,
        )
    if summary.training_steps:
        yield Chart(
            "training",
            "Over the training",
            "Each step has its own items, so a part of the movement is theirs. The tables have intervals.",
            partial(drawing.over_training, steps=summary.training_steps),
        )
    arms: list[Bar] = [
        (name.replace("_", " "), arm.acc, BLUE, link(only=wrong_in(name)) if arm.acc.value != 1 else None)
        for name, arm in summary.arms.items()
    ]
    told = ["Direct has no tool."] * bool(summary.policy)
    if replaced := ", ".join(summary.trajectory or ()).replace("_", " "):
        told.append(f"Every crop is replaced as it returns in: {replaced}.")
    yield Chart(
        "arms",
        "Accuracy in each arm",
        " ".join([*told, "Click a bar to see its wrong answers."]),
        lambda axes: bars(axes, arms, RATE, "Accuracy, %"),
        link(only=wrong_in("tool")),
    )
    if not (groups and summary.sweep):
        return
    if summary.mode1_causes and groups["mode1"].count:
        causes: list[Bar] = [
            (CAUSE_NAMES[n], p.share, COLOURS["mode1"], link(only=examples.caused_by(n)) if p.count else None)
            for n, p in shown_causes(summary.mode1_causes).items()
        ]
        yield Chart(
            "causes",
            "Why the crop did not help",
            "The bars sum to Mode 1. A rollout aimed well if one of its crops covers half of a gold box.",
            lambda axes: bars(axes, causes, RATE, "Share of rollouts, %"),
            link(group="mode1"),
        )
    if summary.policy:
        parts = _by_group({name: group.contribution for name, group in groups.items()}, present)
        yield Chart(
            "contributions",
            "Where the tool's effect comes from",
            "The bars sum to the policy-level effect. Groups are defined with the gold answer, so this "
            "split describes the effect; it is not a causal estimate.",
            lambda axes: bars(axes, parts, POINTS, "Tool minus direct, points of accuracy"),
            link(only=examples.changed_by("direct")),
        )
    diagnoses = [record.diagnosis(summary.thresholds) for record in run.records]
    for step in summary.step_levels:
        yield from _step_charts(step, diagnoses) if step.scored else ()
    if summary.budget:
        yield Chart(
            "budget",
            "Accuracy against the call budget",
            "A rollout that goes past the budget is scored by the likeliest answer of its reading at the "
            "budget. Nothing was generated again.",
            partial(drawing.budget, rows=summary.budget),
            link(only=examples.wrong_within(0)),
        )
    yield Chart(
        "sweep",
        "Calibrated share at other thresholds, %",
        "A conclusion that holds in only one cell depends on the thresholds.",
        partial(drawing.sweep, rows=summary.sweep),
        link(group="calibrated"),
    )
    yield Chart(
        "published",
        "For scale: the published audit on V*",
        "Wang, Peng, Wei and Lu (arXiv 2608.06270), from a summary of the paper, and not reproduced "
        "here. Their items and prompts differ from this run's, so the chart is not a ranking.",
        partial(drawing.beside_published, groups=groups),
    )


def _step_charts(step: StepLevel, diagnoses: Sequence[Diagnosis]) -> Iterator[Chart]:
    suffix, of = ("-free-text", ", free text") if step.reading == "likelihood" else ("", "")
    own = ((d, call) for d in diagnoses if d.reading == step.reading for call in d.steps)
    calls = [
        (link(item=d.sample.id, mark=call.position), d.group, call.before, call.veg)
        for d, call in own
        if call.veg is not None
    ]
    scored = partial(link, call=Kind.SCORED, reading=step.reading)
    note = "Each point is a call; click it to see that call. Right of the dashed line, it is saturated."
    if len(calls) > _MOST_POINTS:
        note += f" {_MOST_POINTS:,} of {len(calls):,} calls are drawn, chosen at random."
        calls = random.Random(0).sample(calls, _MOST_POINTS)
    rows: list[Bar] = [
        (f"call {at} (n = {r.scored})", r.mean_veg, BLUE, scored(among=at_position(at)) if r.scored else None)
        for at, r in step.by_position.items()
    ]
    called, title = scored(), f"VEG against the {step.reading} before the call{of}"
    yield Chart(f"calls{suffix}", title, note, lambda axes: drawing.scatter(axes, calls, step), called)
    title, note = f"VEG by position{of}", "The mean over the calls that have a VEG."
    yield Chart(f"positions{suffix}", title, note, lambda axes: bars(axes, rows, GAP, "Mean VEG"), called)


def comparison_charts(comparison: Comparison) -> Iterator[Chart]:
    moves = comparison.movement
    used = [g for g in moves if any(moves[g].values()) or any(row[g] for row in moves.values())]
    names = [SHORT_NAMES[group] for group in used]

    def cell(old: str, new: str) -> tuple[float, str, str]:
        return moves[old][new], str(moves[old][new]), link(group_before=old, group=new)

    cells = [[cell(old, new) for new in used] for old in used]
    yield Chart(
        "movement",
        "Movement between groups",
        "Rollouts, by their group in each run. Click a cell to see them. Sampling alone moves some, too.",
        lambda axes: drawing.grid(axes, cells, ("Before", names), ("After", names)),
        with_rules=True,
    )
    groups = comparison.groups.items()
    changes = _by_group(
        {name: group.change for name, group in groups}, [n for n, group in groups if group.after]
    )
    yield Chart(
        "changes",
        "Change of each group's share",
        "Paired by item. Click a bar to see the items that are in its group afterwards.",
        lambda axes: bars(axes, changes, POINTS, "After minus before, points"),
    )


def _by_group(figures: Mapping[str, Estimate], present: Sequence[str]) -> list[Bar]:
    """An empty group has no examples to lead to."""
    return [
        (SHORT_NAMES[name], figure, COLOURS[name], link(group=name) if name in present else None)
        for name, figure in figures.items()
    ]
