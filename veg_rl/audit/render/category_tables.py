"""Groups and VEG by category: of one run, of two, and of many."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from veg_rl.audit.figures.schema import Category, CategoryChange, ComparedRun
from veg_rl.audit.figures.stats import Estimate
from veg_rl.audit.render.named_figures import (
    FIGURES,
    OVERALL,
    category_levels,
    changes,
    differences,
    worth_showing,
)
from veg_rl.audit.render.tables import SHORT_NAMES, Cell, Table


class _Line(NamedTuple):
    labels: Sequence[str]
    items: int
    figures: Mapping[str, Estimate]
    is_change: bool = False


def of_one_run(categories: Mapping[str, Category]) -> list[Table]:
    lines = [_Line([name], own.n, category_levels(own)) for name, own in categories.items() if own.groups]
    return _tables(["Category"], lines)


def over_training(steps: Mapping[str, Category]) -> list[Table]:
    lines = [_Line([step], own.n, category_levels(own)) for step, own in steps.items()]
    return _tables(["Step"], lines, by="training step")


def of_two_runs(categories: Mapping[str, CategoryChange]) -> list[Table]:
    lines = []
    for name, own in categories.items():
        before = {key: Estimate(change.before, None) for key, change in changes(own).items()}
        after = {key: Estimate(change.after, None) for key, change in changes(own).items()}
        lines += [_Line([name, "Before"], own.n, before), _Line([name, "After"], own.n, after)]
        lines.append(_Line([name, "Change"], own.n, differences(own), is_change=True))
    return _tables(["Category", "Run"], lines)


def of_many_runs(runs: Sequence[ComparedRun]) -> list[Table]:
    lines = []
    for name, first in runs[0].summary.categories.items():
        for run in runs:
            lines.append(_Line([name, run.name], first.n, category_levels(run.summary.categories[name])))
            if run.comparison:
                moved = differences(run.comparison.categories[name])
                lines.append(_Line([name, f"{run.name}, change"], first.n, moved, is_change=True))
    return _tables(["Category", "Run"], lines)


def _tables(labels: list[str], lines: Sequence[_Line], by: str = "category") -> list[Table]:
    def table(title: str, offered: tuple[str, ...], note: str) -> Table:
        keys = worth_showing(offered, [line.figures for line in lines])
        header = [*labels, "Items", *(FIGURES[key].heading for key in keys)]
        rows = [[*line.labels, line.items, *(_cell(line, key) for key in keys)] for line in lines]
        note += " A change of a rate is in points." * any(line.is_change for line in lines)
        return Table(title, header, rows, note, labels=len(labels))

    if not lines:
        return []
    return [
        table(f"VEG by {by}", OVERALL, "Mean VEG is over calls. With few calls, its interval is rough."),
        table(f"Groups by {by}", tuple(SHORT_NAMES), f"Shares of the {by}'s rollouts."),
    ]


def _cell(line: _Line, key: str) -> Cell:
    named = FIGURES[key]
    return (named.change if line.is_change else named.level)(line.figures.get(key))
