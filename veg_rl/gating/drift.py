"""Whether a served gate still meets what it was fitted on. Nothing here needs a gold answer.

Each watched share has Page's CUSUM test, which stays sensitive however long the traffic was healthy. A day
brings far more requests than the audit had items, so each test allows for the audit's own interval.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from pydantic import BaseModel

from veg_rl.audit.figures.stats import share

_Interval = tuple[float, float]
_CLOSEST = 0.002  # confidences nearer than this may swap places by rounding alone


class Expected(BaseModel):
    """What fitting saw, as 95% intervals. The defaults are for a gate that did not store it."""

    disagreement: _Interval = (0, 0.3)  # of the gate's answers with the model's final ones
    above: list[tuple[float, _Interval]] = []  # some confidences before any call, and the share above each

    @classmethod
    def of(cls, disagreements: Sequence[tuple[str, bool]], confidences: Sequence[tuple[str, float]]) -> Self:
        """Each observation comes with its cluster."""
        values = np.sort([value for _, value in confidences])
        gaps = np.flatnonzero(np.diff(values) > _CLOSEST)
        nearest = {
            gaps[abs(gaps + 1 - part * len(values)).argmin()] for part in (0.25, 0.5, 0.75) if len(gaps)
        }
        cuts = sorted(float(values[at : at + 2].mean()) for at in nearest)
        shares = [(cut, share((cluster, value > cut) for cluster, value in confidences).ci) for cut in cuts]
        return cls(
            disagreement=share(disagreements).ci or cls().disagreement,
            above=[(cut, interval) for cut, interval in shares if interval],
        )


@dataclass
class _Rise:
    """Notices that a share has risen from `allowed` or less to about `shift` more."""

    what: str
    allowed: float
    shift: float
    limit: float  # in nats. At `allowed` itself, false alarms are over exp(limit) observations apart
    evidence: float = 0.0

    def alarms(self, hit: bool) -> bool:
        if (risen := min(self.allowed + self.shift, 0.99)) <= self.allowed:
            return False
        ratio = risen / self.allowed if hit else (1 - risen) / (1 - self.allowed)
        self.evidence = max(0, self.evidence + math.log(ratio))
        return self.evidence > self.limit


class DriftWatch:
    """For one rule. Each method returns what has drifted, if anything has."""

    def __init__(self, expected: Expected) -> None:
        what = "the model's final answers differ from the gate's more often"
        self._disagreement = _Rise(what, expected.disagreement[1] + 0.02, 0.3, 8)
        self._spread = [
            (cut, sign, _Rise(f"the model is {how} confident before its first call", most + 0.05, 0.25, 14))
            for cut, (low, high) in expected.above
            for sign, how, most in ((1, "more", high), (-1, "less", 1 - low))
        ]

    def after_a_check(self, *, disagreed: bool) -> str | None:
        return self._disagreement.what if self._disagreement.alarms(disagreed) else None

    def after_a_first_reading(self, confidence: float) -> str | None:
        found = [test.what for cut, sign, test in self._spread if test.alarms(sign * (confidence - cut) > 0)]
        return found[0] if found else None
