"""Sets each candidate's threshold within the budget, and keeps the simplest that does as well as any."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from veg_rl.audit.figures.stats import Z, difference
from veg_rl.gating.fit.stops import Sweep, saved
from veg_rl.gating.gate import Candidate

_BOUND_WITH_NO_LOSS = Z * math.sqrt(2) + 0.5  # in clusters


def loss_bound(clusters: Sequence[str], changes: Iterable[float]) -> float:
    """An upper confidence bound on the loss of accuracy, given each item's change in correctness.

    The bound is the worse end of the audit's 95% interval, plus 0.5 / (number of clusters). That margin
    keeps it at least as wide as the exact one-sided 95% bound when losses are rare, as they are for a gate.
    """
    ci = difference(zip(clusters, changes, strict=True)).ci
    return 0.5 / len(set(clusters)) - ci[0] if ci else 1.0


def clusters_needed(budget: float) -> int:
    """The fewest clusters with which even a lossless gate can be shown to meet the budget."""
    return math.ceil(_BOUND_WITH_NO_LOSS / budget)


def least_budget(clusters: int) -> float:
    """The smallest budget that this many clusters can support, rounded up."""
    return math.ceil(1000 * _BOUND_WITH_NO_LOSS / clusters) / 1000


def within_budget(sweep: Sweep, clusters: Sequence[str], budget: float) -> list[int]:
    """The rows of the sweep that hold the budget, from the fewest calls, and then from the most accurate.

    Thresholds are tried from the strictest, and the first failure ends the search. Looking beyond it would
    be multiple testing: each further threshold could pass by luck.
    """
    passed = []
    for row in range(1, len(sweep.thresholds)):
        correct = sweep.correct[row]
        changed = row == 1 or (correct != sweep.correct[row - 1]).any()
        if changed and loss_bound(clusters, (correct - sweep.correct[0]).tolist()) > budget:
            break
        passed.append(row)
    return sorted(passed, key=lambda row: (sweep.calls[row].sum(), -sweep.correct[row].sum()))


@dataclass(frozen=True)
class Choice:
    thresholds: dict[Candidate, float]  # of the candidates that can hold the budget
    chosen: Candidate | None  # None if none of them saves a call or adds a right answer


@dataclass(frozen=True)
class _Tuned:
    """A candidate at one threshold, with each rollout's result."""

    threshold: float
    correct: list[int]
    calls: list[int]


def gainful_limit(sweep: Sweep, clusters: Sequence[str], budget: float) -> int | None:
    """The call limit, if it raises accuracy. It does that by making a rollout answer that would run out."""
    limit = _if_it_gains(sweep, clusters, budget)
    return int(limit.threshold) if limit else None


def choose(sweeps: Mapping[Candidate, Sweep], clusters: Sequence[str], budget: float) -> Choice:
    """`sweeps` go from the simplest candidate, which is the call limit."""
    ungated = _at(sweeps["call_limit"], 0)
    limit = _if_it_gains(sweeps["call_limit"], clusters, budget)
    tuned: dict[Candidate, _Tuned] = {}
    for name, sweep in sweeps.items():
        passed = (_at(sweep, row) for row in within_budget(sweep, clusters, budget))
        if limit and name != "call_limit":  # the others may not spend the accuracy that it gains
            passed = (own for own in passed if loss_bound(clusters, _gains(own, limit)) <= budget)
        if cheapest := next(passed, None):
            tuned[name] = cheapest
    useful = {
        name: own
        for name, own in tuned.items()
        if sum(own.calls) < sum(ungated.calls) or sum(own.correct) > sum(ungated.correct)
    }
    thresholds = {name: own.threshold for name, own in tuned.items()}
    if not useful:
        return Choice(thresholds, None)
    best = min(useful.values(), key=lambda own: sum(own.calls))
    return Choice(thresholds, next(name for name, own in useful.items() if _as_well(own, best, clusters)))


def _if_it_gains(sweep: Sweep, clusters: Sequence[str], budget: float) -> _Tuned | None:
    """The candidate at its cheapest threshold within the budget, if that is more accurate than no gate."""
    rows = within_budget(sweep, clusters, budget)
    return _at(sweep, rows[0]) if rows and sweep.correct[rows[0]].sum() > sweep.correct[0].sum() else None


def _at(sweep: Sweep, row: int) -> _Tuned:
    return _Tuned(float(sweep.thresholds[row]), sweep.correct[row].tolist(), sweep.calls[row].tolist())


def _gains(one: _Tuned, other: _Tuned) -> list[int]:
    return [ours - theirs for ours, theirs in zip(one.correct, other.correct, strict=True)]


def _as_well(simple: _Tuned, best: _Tuned, clusters: Sequence[str]) -> bool:
    """True unless a paired 95% interval shows that `best` makes fewer calls, or is more accurate."""
    fewer_calls = saved(zip(clusters, best.calls, simple.calls, strict=True))
    more_accurate = difference(zip(clusters, _gains(best, simple), strict=True))
    return fewer_calls.direction <= 0 and more_accurate.direction <= 0
