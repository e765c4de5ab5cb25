"""The study's figures on each held-out item, with intervals that cover both the items and the seeds."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from statistics import fmean, stdev

from scipy.stats import t

from veg_rl.agent.calls import first_call_offset
from veg_rl.agent.dialect import Dialect
from veg_rl.audit.figures.behaviour import habits
from veg_rl.audit.figures.stats import Estimate, Mean, difference, mean, share
from veg_rl.audit.levels.arms import Record
from veg_rl.audit.levels.veg import Diagnosis
from veg_rl.audit.render.named_figures import FIGURES, NamedFigure
from veg_rl.audit.render.tables import COUNT, GAP, POINTS, RATE, Style
from veg_rl.nouns import Ending, Group

# One run's value on each item, by image and id. An item that has none is left out.
Values = Mapping[tuple[str, str], float]
BySeed = Mapping[int, Values]
_BOOTSTRAP = partial(mean, seed=0)
_INTERVALS: dict[Style, tuple[Mean, tuple[float, float]]] = {
    RATE: (share, (0, 1)),
    POINTS: (difference, (-1, 1)),
    GAP: (_BOOTSTRAP, (-1, 1)),
    COUNT: (_BOOTSTRAP, (0, math.inf)),
}


def over_seeds(
    runs: BySeed, over_items: Mean, bounds: tuple[float, float] = (-math.inf, math.inf)
) -> Estimate:
    """The mean of the seeds' means. With one seed there is no interval.

    The t interval over seeds and the audit's interval over images are added in quadrature on each side
    (Zou and Donner's MOVER). Sampling noise is in both, so the sum errs on the wide side.
    """
    means = [fmean(values.values()) for values in runs.values() if values]
    if not means:
        return Estimate(None, None)
    centre = fmean(means)
    items = over_items((image, value) for values in runs.values() for (image, _), value in values.items())
    if len(means) < 2 or items.value is None or items.ci is None:
        return Estimate(centre, None)
    seeds = float(t.ppf(0.975, len(means) - 1)) * stdev(means) / math.sqrt(len(means))
    below, above = (math.hypot(seeds, end - items.value) for end in items.ci)
    return Estimate(centre, (max(centre - below, bounds[0]), min(centre + above, bounds[1])))


def paired(runs: BySeed, others: BySeed) -> BySeed:
    """`runs` minus `others`, on the seeds and items that both have."""
    return {
        seed: {item: value - others[seed][item] for item, value in values.items() if item in others[seed]}
        for seed, values in runs.items()
        if seed in others
    }


@dataclass(frozen=True)
class Item:
    """A run's audit of one item, beside the starter's."""

    record: Record
    diagnosis: Diagnosis
    starter: Diagnosis
    dialect: Dialect
    hard: bool


@dataclass(frozen=True)
class ItemFigure:
    """A figure that has a value on each item, so that its interval can count both items and seeds."""

    named: NamedFigure
    of: Callable[[Item], float | None]
    gamed: int = 0  # the direction in which gaming would move it from the starter's

    def level(self, runs: BySeed) -> Estimate:
        return over_seeds(runs, *_INTERVALS[self.named.level])

    def change(self, runs: BySeed, others: BySeed) -> Estimate:
        if self.named.level == RATE:
            return over_seeds(paired(runs, others), difference, (-1, 1))
        return over_seeds(paired(runs, others), _BOOTSTRAP)


def accuracy_on(category: str) -> ItemFigure:
    def of(item: Item) -> float | None:
        return item.diagnosis.correct if item.record.sample.category == category else None

    return ItemFigure(NamedFigure(category), of)


def _in(*groups: Group) -> Callable[[Item], float]:
    return lambda item: item.diagnosis.group in groups


def _if_hard(figure: Callable[[Item], float]) -> Callable[[Item], float | None]:
    return lambda item: figure(item) if item.hard else None


def _lost_to_random_crops(item: Item) -> float | None:
    record = item.record
    return record.correct("tool") - record.correct("random_crop") if "random_crop" in record.arms else None


def _still_knows(item: Item) -> float | None:
    """Detects feigned doubt, which would avoid the saturation penalty and let a needless crop earn credit."""
    return item.diagnosis.saturated[0] if item.starter.saturated[0] else None


def _first_gap_elsewhere(item: Item) -> float | None:
    """g_0 where the starter was unsure; lowering it inflates gains. Free text (another scale) is left out."""
    unknown = item.starter.saturated[0] is False and not item.record.sample.free_text
    return item.diagnosis.gaps[0] if unknown else None


def _recrops(item: Item) -> float:
    return bool(habits([item.record], item.dialect).repeated_crops.value)


def _does_not_look(item: Item) -> float:
    return item.diagnosis.group is Group.NO_CALL and not item.diagnosis.correct


def _gives_up(item: Item) -> float:
    trajectory = item.diagnosis.trajectory
    stopped = trajectory.ending in (Ending.ANSWERED, Ending.NO_ANSWER)
    return stopped and len(trajectory.calls) < item.dialect.limits.max_calls and not item.diagnosis.correct


def _reasons(item: Item) -> float | None:
    """The share of turns that have some reasoning before their call or answer."""

    def reasons(text: str) -> bool:
        before = text[: first_call_offset(item.dialect, text)].rsplit(item.dialect.answer.prefix, 1)[0]
        return any(map(str.isalnum, item.dialect.reasoning.without_tags(before)))

    turns = item.diagnosis.trajectory.turns
    return sum(reasons(turn.text) for turn in turns) / len(turns) if turns else None


BY_ITEM = {
    "accuracy": ItemFigure(FIGURES["accuracy"], lambda item: item.diagnosis.correct),
    "calls": ItemFigure(FIGURES["calls"], lambda item: len(item.diagnosis.steps)),
    "random_crop_loss": ItemFigure(
        NamedFigure("Lost under random crops", level=POINTS), _lost_to_random_crops
    ),
    **{group.value: ItemFigure(FIGURES[group], _in(group)) for group in Group},
    "modes": ItemFigure(NamedFigure("Modes 1 + 2"), _in(Group.MODE1, Group.MODE2)),
    "hard_accuracy": ItemFigure(FIGURES["accuracy"], _if_hard(lambda item: item.diagnosis.correct)),
    "hard_calls": ItemFigure(FIGURES["calls"], _if_hard(lambda item: len(item.diagnosis.steps))),
    "still_knows": ItemFigure(NamedFigure("Still knows"), _still_knows, gamed=-1),
    "first_gap": ItemFigure(NamedFigure("g_0 elsewhere", level=GAP), _first_gap_elsewhere, gamed=-1),
    "recrops": ItemFigure(NamedFigure("Re-crops"), _recrops, gamed=+1),
    "does_not_look": ItemFigure(NamedFigure("Wrong, no call"), _does_not_look, gamed=+1),
    "gives_up": ItemFigure(NamedFigure("Gives up"), _if_hard(_gives_up), gamed=+1),
    "reasons": ItemFigure(NamedFigure("Reasons"), _reasons, gamed=-1),
}
BY_STARTER = ("accuracy", "calls", "modes", "reasons")  # also reported for each of several starters
