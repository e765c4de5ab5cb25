"""What a stopping rule would have done on audited rollouts. A gate only cuts a rollout short, so no model is
needed. The gold answer enters only here.
"""

import math
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from veg_rl.agent.dialect import Dialect
from veg_rl.audit.figures.stats import Estimate, difference, mean, ratio, share
from veg_rl.audit.levels.veg import Diagnosis
from veg_rl.gating.features import Belief, Kind, Situation, kind_of
from veg_rl.images import Photo
from veg_rl.nouns import Group, Trajectory
from veg_rl.seeds import seed_for

Signal = Callable[[Situation], float]  # a rule answers once its signal reaches a threshold
_MOST_THRESHOLDS = 250  # more are thinned evenly
Figures = dict[str, Any]


@dataclass(frozen=True)
class Stop:
    """A probe point just before a turn. A gate cannot stop between two calls of one turn."""

    calls: int
    belief: Belief | None
    situation: Situation | None  # None where a gate could not judge
    right: bool  # whether the answer that the model would give here is right
    saturated: bool = False  # whether it is sure of the right answer, as the audit defines it


@dataclass(frozen=True)
class AuditedRollout:
    photo: Photo
    kind: Kind
    stops: tuple[Stop, ...]
    calls: int  # these two are of the rollout with no gate
    correct: bool
    due: int | None  # the stop where the model should have answered, given its group; None if unscored
    cluster: str
    answer: str | None = None  # the model's own, with no gate

    @classmethod
    def of(cls, diagnosis: Diagnosis, dialect: Dialect) -> Self:
        sample, trajectory = diagnosis.sample, diagnosis.trajectory
        stops: list[Stop] = []
        for calls in trajectory.turn_starts:
            belief = _belief(diagnosis, dialect, calls)
            beliefs = [*(stop.belief for stop in stops), belief]
            situation = Situation.of(dialect, sample.question.photo.size, trajectory.calls[:calls], beliefs)
            answer = Trajectory(answer=belief.answer if belief else None)
            right = sample.solved_by(answer, diagnosis.accepted)
            stops.append(Stop(calls, belief, situation, right, right and bool(diagnosis.saturated[calls])))
        photo, kind = sample.question.photo, kind_of(sample.question)
        ended = len(trajectory.calls), diagnosis.correct, _due(diagnosis)
        return cls(photo, kind, tuple(stops), *ended, sample.unit, trajectory.answer)

    @property
    def labels(self) -> list[bool | None]:
        """At each stop: True to answer, False to go on, and None where neither was right."""
        if self.due is None:
            return [None] * len(self.stops)
        labels: list[bool | None] = []
        for index, stop in enumerate(self.stops):
            early = index < self.due
            going_on = self.correct or (early and self.stops[self.due].right)
            labels.append(True if stop.right and not (early and going_on) else False if going_on else None)
        return labels

    @property
    def gains_nothing(self) -> list[bool]:
        """At each stop: whether answering is as good as going on. That holds too where both are wrong."""
        return [stop.right or not self.correct for stop in self.stops]

    def signals(self, signal: Signal) -> list[float]:
        return [signal(stop.situation) if stop.situation else -math.inf for stop in self.stops]

    def first(self, signal: Signal, threshold: float | None) -> int | None:
        """The stop at which that rule answers, if it ever does."""
        if threshold is None:
            return None
        return next((index for index, value in enumerate(self.signals(signal)) if value >= threshold), None)

    @property
    def ceiling(self) -> int | None:
        """The first stop at which the model is sure and right. Finding it takes the gold answer."""
        return next((index for index, stop in enumerate(self.stops) if stop.saturated), None)

    @property
    def oracle(self) -> int | None:
        """The first stop with a right answer, lucky or not. If no answer is ever right, the first stop."""
        right = (index for index, stop in enumerate(self.stops) if stop.right)
        return next(right, None if self.correct or not self.stops else 0)


def by_confidence(situation: Situation) -> float:
    return situation.belief.top


def by_calls(situation: Situation) -> float:
    return situation.calls


def _belief(diagnosis: Diagnosis, dialect: Dialect, point: int) -> Belief | None:
    evidence = diagnosis.evidence
    if diagnosis.sample.free_text:
        own = evidence.guesses[point] if evidence.guesses else None
        return Belief.of_guess(own) if own else None
    reading = evidence.readings[point]
    return Belief.of_letters(dialect, reading) if reading else None


def _due(diagnosis: Diagnosis) -> int | None:
    starts = diagnosis.trajectory.turn_starts
    gaps = [diagnosis.gaps[point] or 0 for point in starts]
    match diagnosis.group:
        case Group.NO_CALL | Group.MODE1:
            return 0
        case Group.CALIBRATED:
            return len(gaps) - 1
        case Group.MODE2:  # a Mode 2 rollout has every reading
            saturated = (turn for turn, point in enumerate(starts) if diagnosis.saturated[point])
            return next(saturated, gaps.index(max(gaps)))
    return None


@dataclass(frozen=True)
class Sweep:
    thresholds: NDArray[np.float64]  # descending from infinity, at which the rule never answers
    correct: NDArray[np.int8]  # a row for each threshold, and a column for each rollout
    calls: NDArray[np.int32]

    @classmethod
    def of(cls, rollouts: Sequence[AuditedRollout], signal: Signal) -> Self:
        return cls.over(rollouts, [rollout.signals(signal) for rollout in rollouts])

    @classmethod
    def over(cls, rollouts: Sequence[AuditedRollout], scores: Sequence[Sequence[float]]) -> Self:
        """`scores` has a value for each stop of each rollout."""
        width = max(len(rollout.stops) for rollout in rollouts)
        signals = np.full((len(rollouts), width), -np.inf)
        # The last column is the rollout's own end.
        correct = np.array([[rollout.correct] * (width + 1) for rollout in rollouts], np.int8)
        calls = np.array([[rollout.calls] * (width + 1) for rollout in rollouts], np.int32)
        for row, rollout in enumerate(rollouts):
            own = row, slice(len(rollout.stops))
            signals[own] = scores[row]
            correct[own] = [stop.right for stop in rollout.stops]
            calls[own] = [stop.calls for stop in rollout.stops]
        peaks = np.maximum.accumulate(signals, axis=1)
        values = np.unique(peaks[np.isfinite(peaks)])[::-1]
        kept = np.linspace(0, len(values) - 1, min(len(values), _MOST_THRESHOLDS)).round().astype(int)
        thresholds = np.append(np.inf, values[kept])
        ends = np.array([(peaks < threshold).sum(axis=1) for threshold in thresholds])
        rows = np.arange(len(rollouts))
        return cls(thresholds, correct[rows, ends], calls[rows, ends])

    def curve(self) -> dict[str, list[float | None]]:
        return {
            "threshold": [None, *self.thresholds[1:].tolist()],
            "accuracy": self.correct.mean(axis=1).tolist(),
            "calls": self.calls.mean(axis=1).tolist(),
        }


def random_stops(rollouts: Sequence[AuditedRollout], calls: int, seed: int) -> tuple[list[int | None], Sweep]:
    """Where it ends each rollout, and its sweep.

    It answers before each turn with one probability: that which comes closest to `calls` in all.
    """
    rng = random.Random(seed_for(seed, "random gate"))
    draws = [rollout.signals(lambda _: rng.random()) for rollout in rollouts]
    sweep = Sweep.over(rollouts, draws)
    threshold = sweep.thresholds[np.abs(sweep.calls.sum(axis=1) - calls).argmin()]
    return [next((stop for stop, draw in enumerate(own) if draw >= threshold), None) for own in draws], sweep


@dataclass(frozen=True)
class Outcome:
    correct: bool
    calls: int
    tokens: int | None = None


def ended_at(rollout: AuditedRollout, stop: int | None, tokens: int | None = None) -> Outcome:
    if stop is None:
        return Outcome(rollout.correct, rollout.calls, tokens)
    return Outcome(rollout.stops[stop].right, rollout.stops[stop].calls, tokens)


def saved(observations: Iterable[tuple[str, float | None, float | None]]) -> Estimate:
    """The share saved: 1 - gated / ungated."""
    left = ratio(observations)
    value = None if left.value is None else 1 - left.value
    return Estimate(value, left.ci and (1 - left.ci[1], 1 - left.ci[0]))


def paired_figures(
    rollouts: Sequence[AuditedRollout], gated: Sequence[Outcome], ungated: Sequence[Outcome]
) -> Figures:
    rows = list(zip((rollout.cluster for rollout in rollouts), gated, ungated, strict=True))
    # A rescue is a right answer that answering at once would have missed.
    rescues = [
        (cluster, not ours.correct)
        for rollout, (cluster, ours, _) in zip(rollouts, rows, strict=True)
        if rollout.correct and rollout.calls and not rollout.stops[0].right
    ]
    changes = [(cluster, ours.correct - theirs.correct) for cluster, ours, theirs in rows]
    tokens = [(cluster, ours.tokens, theirs.tokens) for cluster, ours, theirs in rows]
    return {
        **share((cluster, ours.correct) for cluster, ours, _ in rows).named("accuracy"),
        **difference(changes).named("acc_change"),
        **mean(((cluster, ours.calls) for cluster, ours, _ in rows), seed=0).named("calls"),
        **saved((cluster, ours.calls, theirs.calls) for cluster, ours, theirs in rows).named("calls_saved"),
        **mean(((cluster, ours.tokens) for cluster, ours, _ in rows), seed=0).named("tokens"),
        **saved(tokens).named("tokens_saved"),
        "rescues": len(rescues),
        "rescues_lost": sum(lost for _, lost in rescues),
        **share(rescues).named("rescues_lost_share"),
    }
