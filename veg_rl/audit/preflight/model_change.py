"""Is the server's model still the one that made a run's records? A restart can swap it under its name."""

from dataclasses import dataclass, field
from statistics import fmean

from veg_rl.agent.tasks import Task, run, together
from veg_rl.audit.levels.arms import Record
from veg_rl.audit.levels.probe import Probe
from veg_rl.audit.levels.replay import prompted_as_recorded
from veg_rl.audit.levels.search import Searcher
from veg_rl.audit.store.folder import Manifest
from veg_rl.audit.store.workload import Workload
from veg_rl.errors import BackendError
from veg_rl.protocol import Backend

_WITNESSES = 8  # records whose last reading is taken again
_MOVED = 0.15  # a larger mean change of their gaps cannot be numerical noise from batching
# The witnesses' photos are decoded and encoded again for each check, so checks are this many items apart.
_LEAST_BETWEEN = 4 * _WITNESSES
_SHARE_AT_RISK = 0.05  # of a long run's records, between two checks


@dataclass
class SwapCheck:
    backend: Backend
    work: Workload
    manifest: Manifest
    confirmed: list[Record]
    unconfirmed: list[Record] = field(default_factory=list)  # finished since the last check

    @property
    def due(self) -> bool:
        return len(self.unconfirmed) >= max(_LEAST_BETWEEN, _SHARE_AT_RISK * len(self.confirmed))

    def change(self) -> str | None:
        """Evidence that the model has changed, or None. If the server is down, no record is confirmed."""
        try:
            found = getattr(self.backend, "change", lambda: None)() or self._moved_readings()
        except BackendError:
            return None
        if not found:
            self.confirmed += self.unconfirmed
            self.unconfirmed = []
        return found

    def _moved_readings(self) -> str | None:
        records = (*self.confirmed, *self.unconfirmed)
        if not (witnesses := list(filter(_has_a_reading, records))[:_WITNESSES]):
            return None
        moved = fmean(run(self.backend, together(map(self._movement, witnesses))))
        if moved <= _MOVED:
            return None
        return f"taken again, the readings of {len(witnesses)} items move by {moved:.2f} on average"

    def _movement(self, record: Record) -> Task[float]:
        if record.search:
            last = record.search.looks[-1]
            by_letters = record.search.reading == "gap"
            searcher = Searcher(self.manifest.dialect, record.sample, None, self.manifest.model, by_letters)
            return abs((yield from searcher.look(last.crop)).gold - last.gold)
        sample, tool, dialect = record.sample, record.arms["tool"], self.manifest.dialect
        if self.work.recordings:
            dialect = prompted_as_recorded(dialect, self.work.recordings[sample.id])
        probe = Probe(dialect, sample.question, tool.trajectory, sample.answer if sample.free_text else None)
        (now,) = yield from probe.readings([tool.trajectory.until(tool.trajectory.seen)])
        then = tool.evidence and tool.evidence.readings[-1]
        return abs(now.gap(sample.gold) - then.gap(sample.gold)) if now and then else 0.0


def _has_a_reading(record: Record) -> bool:
    if record.search:
        return record.search.reading != "answer"
    return bool((evidence := record.arms["tool"].evidence) and evidence.readings[-1])
