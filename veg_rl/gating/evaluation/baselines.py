"""The simpler ways to end the calling, replayed on the rollouts that had no gate."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from veg_rl.gating.evaluation.pairing import Pair
from veg_rl.gating.features import Situation
from veg_rl.gating.fit.stops import (
    AuditedRollout,
    Figures,
    Outcome,
    Signal,
    Sweep,
    by_calls,
    by_confidence,
    ended_at,
)
from veg_rl.gating.gate import Gate

_DRAWS, _AT_ONCE = 1000, 50


def replayed(gate: Gate, pairs: Sequence[Pair], at_random: Sequence[int | None]) -> dict[str, list[Outcome]]:
    def setting(rollout: AuditedRollout, name: str) -> Any:
        return getattr(gate.rules[rollout.kind], name) if rollout.kind in gate.rules else None

    def outcome(pair: Pair, stop: int | None, *, reads: bool = False) -> Outcome:
        """A rule that takes no readings still pays the tokens of the one reading that gives its answer."""
        reached = pair.rollout.stops if stop is None else pair.rollout.stops[: stop + 1]
        readings = list(enumerate(each.belief for each in reached))
        paid = readings if reads else [] if stop is None else readings[-1:]
        return ended_at(pair.rollout, stop, pair.cost.of(stop, paid) if pair.cost else None)

    def confident(pair: Pair) -> Outcome:
        threshold = setting(pair.rollout, "confidence")
        return outcome(pair, pair.rollout.first(by_confidence, threshold), reads=threshold is not None)

    def limited(pair: Pair) -> Outcome:
        return outcome(pair, pair.rollout.first(by_calls, setting(pair.rollout, "call_limit")))

    return {
        "always_allow": [outcome(pair, None) for pair in pairs],
        "never_call": [outcome(pair, 0) for pair in pairs],
        "call_limit": [limited(pair) for pair in pairs],
        "confidence": [confident(pair) for pair in pairs],
        "ceiling": [outcome(pair, pair.rollout.ceiling, reads=True) for pair in pairs],
        "random": list(map(outcome, pairs, at_random)),
        "oracle": [outcome(pair, pair.rollout.oracle) for pair in pairs],  # only for readers of the JSON
    }


def sweeps(gate: Gate, rollouts: Sequence[AuditedRollout]) -> dict[str, Sweep]:
    """A threshold sweep for each signal, applied only to kinds of question that the gate has a rule for."""

    def where_gated(signal: Signal) -> Signal:
        return lambda situation: signal(situation) if situation.belief.kind in gate.rules else -math.inf

    def score(situation: Situation) -> float:
        return gate.rules[situation.belief.kind].score(situation)

    signals = {"gate": score, "confidence": by_confidence, "call_limit": by_calls}
    return {name: Sweep.of(rollouts, where_gated(signal)) for name, signal in signals.items()}


def against_threshold(rollouts: Sequence[AuditedRollout], gated: Sequence[Outcome], plain: Sweep) -> Figures:
    """The gate's mean calls minus those of the cheapest confidence threshold that is at least as accurate.

    That threshold is chosen in hindsight, which favours it, and again in each bootstrap draw. If
    none is as accurate as the gate, the most accurate one is used.
    """
    _, cluster = np.unique([rollout.cluster for rollout in rollouts], return_inverse=True)
    ours = np.array([(outcome.correct, outcome.calls) for outcome in gated], float)
    correct, calls = plain.correct.T.astype(float), plain.calls.T.astype(float)

    def matched(weights: NDArray[Any]) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
        (own_correct, own_calls), theirs = (weights @ ours).T, weights @ correct
        enough = theirs >= np.minimum(own_correct, theirs.max(axis=1))[:, None]
        needed = np.where(enough, weights @ calls, np.inf)
        return needed.argmin(axis=1), (own_calls - needed.min(axis=1)) / weights.sum(axis=1)

    (best,), (change,) = matched(np.ones((1, len(rollouts))))
    count, rng = cluster.max() + 1, np.random.default_rng(0)
    draws = (rng.multinomial(count, np.full(count, 1 / count), _AT_ONCE) for _ in range(_DRAWS // _AT_ONCE))
    ci = np.quantile([matched(draw[:, cluster])[1] for draw in draws], [0.025, 0.975]).tolist()
    return {
        **{name: values[best] for name, values in plain.curve().items()},
        "calls_change": float(change),
        "calls_change_ci": ci if count > 1 else None,
        "gate_is_better": bool(count > 1 and ci[1] < 0),
    }
