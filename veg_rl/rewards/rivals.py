"""Four published rewards, to compare ours with. Pure functions from siblings to whole advantages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from statistics import fmean, stdev

from veg_rl.settings.training import RivalName

_GUARD = 1e-4  # added to a standard deviation, as in TRL
_RENT, _CASHBACK, _CAP, _DEAD_ZONE = 0.05, 0.5, 0.7, 0.05  # CounterCredit's


@dataclass(frozen=True)
class Sibling:
    correct: bool
    turns: int
    calls: int
    crops: int  # the calls that returned something
    # For IGPO, the rise in P(gold) after each turn but the last. For CounterCredit, each scored call's value.
    gains: tuple[float, ...] = ()


def countercredit(group: Sequence[Sibling], weight: float) -> list[list[float]]:
    """Cashback for calls that were needed and used, and rent for the rest: centred, and not standardised."""

    def price(own: Sibling) -> float:
        verified = [gain - _DEAD_ZONE for gain in own.gains if own.correct and gain > _DEAD_ZONE]
        return min(_CAP, _CASHBACK * sum(verified)) - _RENT * (own.calls - len(verified))

    solved = any(own.correct for own in group)
    prices = [price(own) * solved for own in group]
    return _beside_the_outcome(group, [weight * (own - fmean(prices)) for own in prices])


def hdpo(group: Sequence[Sibling], weight: float) -> list[list[float]]:
    """1 / (calls + 1), standardised among the right siblings alone."""
    thrift = iter(_standardised([1 / (own.calls + 1) for own in group if own.correct]))
    return _beside_the_outcome(group, [weight * next(thrift) if own.correct else 0.0 for own in group])


def deepeyes(group: Sequence[Sibling], weight: float) -> list[list[float]]:
    """A bonus in the reward of a right rollout with any crop."""
    rewards = [own.correct * (1 + weight * bool(own.crops)) for own in group]
    return [[value] * own.turns for own, value in zip(group, _standardised(rewards), strict=True)]


def igpo(group: Sequence[Sibling], weight: float) -> list[list[float]]:
    """A turn's reward is its gain, or last the outcome. All are standardised together, then summed onward."""
    rewards = [[*(weight * gain for gain in own.gains), float(own.correct)] for own in group]
    pooled = iter(_standardised([value for own in rewards for value in own]))
    scaled = [[next(pooled) for _ in own] for own in rewards]
    return [list(accumulate(own[::-1]))[::-1] for own in scaled]


@dataclass(frozen=True)
class Rival:
    advantages: Callable[[Sequence[Sibling], float], list[list[float]]]
    weight: float  # the published one


RIVALS: dict[RivalName, Rival] = {
    "countercredit": Rival(countercredit, 1.0),
    "igpo": Rival(igpo, 1.0),
    "hdpo": Rival(hdpo, 0.15),
    "deepeyes": Rival(deepeyes, 1.2 / 0.8),
}


def _beside_the_outcome(group: Sequence[Sibling], terms: Sequence[float]) -> list[list[float]]:
    outcomes = _standardised([float(own.correct) for own in group])
    return [[a + b] * own.turns for own, a, b in zip(group, outcomes, terms, strict=True)]


def _standardised(values: Sequence[float]) -> list[float]:
    if len(values) < 2:
        return [0.0] * len(values)
    mean, spread = fmean(values), stdev(values) + _GUARD
    return [(value - mean) / spread for value in values]
