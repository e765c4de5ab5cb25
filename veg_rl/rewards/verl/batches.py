"""The trainer's part: it settles each rollout's credit among its siblings, and watches the run."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from statistics import fmean
from typing import Self

from pydantic import BaseModel, ConfigDict

from veg_rl.errors import BackendError
from veg_rl.rewards.episodes import metrics
from veg_rl.rewards.episodes.episode import Episode
from veg_rl.rewards.episodes.failures import Failures
from veg_rl.rewards.episodes.maker import EpisodeMaker
from veg_rl.rewards.episodes.monitor import Monitor
from veg_rl.settings.training import RewardSettings

_MOST_LOST = 0.1  # of a batch


class Earnings(BaseModel):
    model_config = ConfigDict(frozen=True)

    turns: list[float]  # the credit of each turn's calls
    figures: list[tuple[str, float]]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)

    item: str
    correct: bool | None
    error: str | None
    if_solved: Earnings  # if any rollout of the item is right
    if_unsolved: Earnings

    @classmethod
    def of(cls, maker: EpisodeMaker, episode: Episode) -> Self:
        def earnings(*, solved: bool) -> Earnings:
            credit = episode.call_credit(maker.settings, group_solved=solved)
            figures = metrics.of_batch(maker, [episode], [credit], [])
            return Earnings(turns=episode.by_turn(credit), figures=list(figures))

        return cls(
            item=episode.sample.id,
            correct=episode.correct,
            error=episode.error,
            if_solved=earnings(solved=True),
            if_unsolved=earnings(solved=False),
        )


class Batches:
    """Each batch should have `size` rollouts. verl drops one that raises an error, and goes on."""

    def __init__(self, settings: RewardSettings, size: int, temperature: float) -> None:
        self._settings = settings
        self._size = size
        self._failures = Failures()
        self._monitor = Monitor(temperature)

    def settle(
        self, step: int, items: Sequence[Hashable], records: Sequence[Record]
    ) -> tuple[list[list[float]], dict[str, float]]:
        """The credit of each rollout's turns, and the batch's metrics. Siblings share an entry of `items`."""
        if (lost := self._size - len(records)) > _MOST_LOST * self._size:
            raise BackendError(f"{lost} of {self._size} rollouts raised an error; verl's log above has each")
        values: dict[str, list[float]] = defaultdict(list)
        by_item: dict[Hashable, list[Record]] = defaultdict(list)
        for item, record in zip(items, records, strict=True):
            by_item[item].append(record)
        solved = {item: any(record.correct for record in siblings) for item, siblings in by_item.items()}
        for item, siblings in by_item.items():
            self._failures.see(siblings[0].item, [record.error for record in siblings])
            if any(record.correct is not None for record in siblings):
                values["all_wrong_groups"].append(not solved[item])
        if all(record.correct is None for record in records):  # verl would stop too, and not say why
            cause = records[0].error or "the judge could not grade it"
            raise BackendError(
                f"step {step} has no rollout to train on. The first is of item {records[0].item!r}: {cause}"
            )

        settled = [r.if_solved if solved[i] else r.if_unsolved for i, r in zip(items, records, strict=True)]
        figures = [figure for earnings in settled for figure in earnings.figures]
        for name, value in figures + [("failed", 1.0)] * lost:
            values[name].append(value)
        means = {name: fmean(own) for name, own in values.items()}
        if "call_rate" in means:
            self._monitor.see_call_rate(step, means["call_rate"], [])
        if self._settings.needs_veg:
            self._monitor.see_terms(step, {"veg/earned": bool(means.get("earned"))}, last=False)
        return [own.turns for own in settled], {f"veg/{name}": mean for name, mean in means.items()}
