"""Warnings for a run that raises no error but learns nothing, or the wrong thing."""

import logging
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from statistics import fmean

from veg_rl.audit.figures.readout import Readout
from veg_rl.audit.levels.veg import Diagnosis

log = logging.getLogger(__name__)

_RATE_WINDOW = 5  # batches
_COLLAPSE = 0.2  # of the highest call rate so far; dropping only the useless calls rarely goes so low
_LEAST_PEAK = 0.1  # under this call rate there is nothing to collapse
_ZERO_BATCHES = 10
_READOUT_WINDOW = 256  # rollouts; fewer would warn by chance


class Monitor:
    """Watches each training batch, and gives each warning once."""

    def __init__(self, temperature: float) -> None:
        self._temperature = temperature
        self._batches = 0
        self._rates: deque[float] = deque(maxlen=_RATE_WINDOW)
        self._peak = 0.0
        self._zeros: Counter[str] = Counter()
        self._unread: list[Diagnosis] = []
        self._read = False
        self._warned: set[str] = set()

    def see_call_rate(self, step: int, rate: float, history: Sequence[Mapping[str, float]]) -> None:
        if not self._rates:  # a resumed run remembers its peak from the logs
            self._peak = max((logs.get("veg/call_rate", 0.0) for logs in history), default=0.0)
        self._rates.append(rate)
        if len(self._rates) < _RATE_WINDOW:
            return
        recent = fmean(self._rates)
        self._peak = max(self._peak, recent)
        if self._peak >= _LEAST_PEAK and recent < _COLLAPSE * self._peak:
            fall = f"{recent:.0%} of rollouts call the tool, down from {self._peak:.0%}"
            advice = "Check that the items need it, or lower the penalties."
            self._warn(step, "call rate", f"The call rate is collapsing: {fall}. {advice}")

    def see_terms(self, step: int, nonzero: Mapping[str, bool], *, last: bool) -> None:
        """`nonzero` maps each reward term to whether it was nonzero for any rollout of the batch."""
        self._batches += 1
        for name, some in nonzero.items():
            zeros = self._zeros[name] = 0 if some else self._zeros[name] + 1
            if zeros >= _ZERO_BATCHES or (last and zeros == self._batches):
                message = f"The reward term `{name}` was zero for every rollout of {zeros} batches."
                self._warn(step, name, message)

    def see_readings(self, step: int, diagnoses: Sequence[Diagnosis], *, last: bool) -> None:
        self._unread += diagnoses
        if len(self._unread) >= _READOUT_WINDOW or (self._unread and last and not self._read):
            if problems := Readout.of(self._unread, self._temperature).problems:
                self._warn(step, "readout", " ".join([*problems, "The VEG reward rests on these readings."]))
            self._unread, self._read = [], True

    def _warn(self, step: int, topic: str, message: str) -> None:
        if topic not in self._warned:
            log.warning("Step %d: %s", step, message)
            self._warned.add(topic)
