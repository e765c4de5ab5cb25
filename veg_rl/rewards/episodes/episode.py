"""One training rollout, with what the loss needs: tokens, outcome, readings and a branch."""

from collections.abc import Sequence
from dataclasses import dataclass

from veg_rl.backends.tokens.encoding import Encoded
from veg_rl.rewards.episodes.assessment import Assessment
from veg_rl.rewards.rivals import Sibling


@dataclass(frozen=True)
class Opening:
    """A row that ends with the first tokens of an answer or of a call."""

    row: Encoded
    targets: Sequence[int]  # the positions of those tokens


@dataclass(frozen=True)
class Branch:
    """One of a rollout's choices between answering and calling, sampled from those that the probe decides."""

    better: Opening | None  # only if the rollout chose the other
    worse: Opening | None  # None if there is only an aim
    weight: float  # the total over all those choices
    stops: int
    look: bool
    aim: Opening | None = None  # a first call at the box that a survey found

    @property
    def openings(self) -> list[Opening]:
        return [opening for opening in (self.better, self.worse, self.aim) if opening]


@dataclass(frozen=True, kw_only=True)
class Episode(Assessment):
    row: Encoded  # the whole conversation, to the end of the last turn
    branch: Branch | None = None
    error: str | None = None  # why the rollout or its probe failed; its row is then a stand-in with no loss
    rival_gains: tuple[float, ...] = ()

    def as_sibling(self) -> Sibling | None:
        """What a rival reward needs of it, or None if it is not judged."""
        if self.correct is None:
            return None
        calls = self.trajectory.calls
        crops = sum(not (call.malformed or call.dropped) for call in calls)
        return Sibling(self.correct, len(self.trajectory.turns), len(calls), crops, self.rival_gains)

    @property
    def completion(self) -> range:
        return range(self.row.sampled[0].start, len(self.row.ids))

    @property
    def sampled(self) -> list[int]:
        return [token for span in self.row.sampled for token in span]

    @property
    def rows(self) -> list[Encoded]:
        return [self.row, *(own.row for own in (self.branch.openings if self.branch else ()))]

    def per_token(self, per_turn: list[float]) -> list[float]:
        """A value for each token of the completion: its turn's, or 0 in an observation."""
        values = [0.0] * len(self.row.ids)
        for span, value in zip(self.row.sampled, per_turn, strict=True):
            values[span.start : span.stop] = [value] * len(span)
        return values[self.completion.start :]

    def by_turn(self, per_call: list[float]) -> list[float]:
        per_turn = [0.0] * len(self.trajectory.turns)
        for call, value in zip(self.trajectory.calls, per_call, strict=False):
            per_turn[call.turn] += value
        return per_turn
