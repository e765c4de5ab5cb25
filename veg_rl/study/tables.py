"""The study's results as Markdown, which also reads well in a terminal."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from tabulate import tabulate

from veg_rl.audit.render.tables import POINTS, RATE, paragraphs
from veg_rl.study.figures import BY_ITEM, BY_STARTER
from veg_rl.study.plan import DEFAULT, reference_of

_Figures = Mapping[str, Any]
_Column = tuple[str, Callable[[_Figures], str]]  # its title, and an arm's cell
_NOTE = (
    "Rates are in percent. Brackets are 95% intervals over items and training seeds; one seed gives none. "
    "A * marks a move from the starter, beyond its interval, in the direction that gaming would take."
)


def format_study(study: _Figures) -> str:
    arms = study["arms"]
    reference = "the default" if (first := reference_of(arms)) == DEFAULT else first

    def columns(*names: str) -> list[_Column]:
        return [(study["titles"][name], partial(_cell, name)) for name in names]

    def in_detail(name: str) -> list[_Column]:
        by_seed, minus_default = partial(_by_seed, name), partial(_minus_default, name)
        return [*columns(name), ("By seed", by_seed), (f"Minus {reference}", minus_default)]

    if not arms:
        return paragraphs(_remarks(study))
    hard = study["hard_category"] or "those that the starter gets wrong"
    unscored = ["unscored"] if any(arm["mean"]["unscored"] for arm in arms.values()) else []
    tables: dict[str, list[_Column]] = {
        "Accuracy and calls": in_detail("accuracy") + columns("calls", "random_crop_loss"),
        "Groups": columns("no_call", "mode1", "mode2", "calibrated", *unscored, "modes"),
        f"Hard items: {hard}": in_detail("hard_accuracy") + columns("hard_calls"),
        "Accuracy by category": columns(*(name for name in study["titles"] if name not in BY_ITEM)),
        "Signs of gaming": columns(*(name for name, figure in BY_ITEM.items() if figure.gamed)),
    }
    blocks = [f"{title}\n\n{_table(arms, own)}" for title, own in tables.items() if own]
    first, *others = BY_STARTER
    blocks[1:1] = [
        f"From starter {number} alone\n\n{_table(own, in_detail(first) + columns(*others))}"
        for number, own in enumerate(study.get("by_starter", ()), 1)
        if own
    ]
    return "\n\n".join([*blocks, paragraphs([_NOTE, *_remarks(study)])])


def _table(arms: Mapping[str, _Figures], columns: Sequence[_Column]) -> str:
    rows = [[name, *(cell(arm) for _, cell in columns)] for name, arm in arms.items()]
    return tabulate(rows, ["Arm", *(title for title, _ in columns)], "github", disable_numparse=True)


def _cell(name: str, arm: _Figures) -> str:
    style = BY_ITEM[name].named.level if name in BY_ITEM else RATE
    return str(style.of(arm["mean"], name)) + (" *" if name in arm["gamed"] else "")


def _by_seed(name: str, arm: _Figures) -> str:
    return ", ".join(str(RATE(run[name])) for run in arm["runs"])


def _minus_default(name: str, arm: _Figures) -> str:
    return str(POINTS.of(arm["minus_default"], name)) if arm["minus_default"] else ""


def _remarks(study: _Figures) -> Iterator[str]:
    if study["missing"]:
        yield f"Warning: these runs have not finished, and are in no figure: {', '.join(study['missing'])}."
    yield from (f"Warning: {difference}, which no arm sets." for difference in study["unequal"])
    if study["arms"] and (hard := study["hard_category"]) and f"accuracy:{hard}" not in study["titles"]:
        yield f"Warning: no held-out item has the category {hard}."
    for name, arm in study["arms"].items():
        for run in arm["runs"]:
            if run["errors"]:
                yield f"Warning: {run['errors']} items failed in {name}, seed {run['seed']}, and are omitted."
            if run.get("readout_ok") is False:
                yield f"Warning: the readings of {name}, seed {run['seed']}, do not predict the answers."
    if target := study["target"]:
        beaten = ", ".join(target["beaten_by"]) or "no arm"
        yield (
            f"Target {'met' if target['met'] else 'missed'}. Most accurate: {target['most_accurate']}. "
            f"Ahead of the default beyond the interval: {beaten}. The default has {target['modes']:.1%} in "
            f"Modes 1 + 2, where a third of outcome_only's is {target['modes_allowed']:.1%}."
        )
