"""Credit and advantages among the rollouts of one item, which may be spread over several processes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from accelerate.utils import gather_object

from veg_rl.rewards.credit import CreditRule, turn_advantages
from veg_rl.rewards.episodes.episode import Episode
from veg_rl.rewards.rivals import RIVALS
from veg_rl.settings.training import RewardSettings


@dataclass(frozen=True)
class Siblings:
    """All processes call each method together, with their own part of the batch."""

    settings: RewardSettings
    count: int  # of one item's rollouts
    accelerator: Any

    def by_item(self, own: list[Any]) -> list[list[Any]]:
        """The values of all processes, in one list for each item."""
        values = gather_object(own)
        return [values[start : start + self.count] for start in range(0, len(values), self.count)]

    def credit(self, episodes: Sequence[Episode], outcomes: list[list[bool | None]]) -> list[list[float]]:
        """Of each call. `outcomes` are by item."""
        solved = self._own([any(siblings) for siblings in outcomes for _ in siblings])
        return [
            e.call_credit(self.settings, group_solved=own) for e, own in zip(episodes, solved, strict=True)
        ]

    def advantages(self, episodes: Sequence[Episode], credits: list[list[float]]) -> list[list[float] | None]:
        """For each turn, its credit's advantage, or a rival's whole one. None for a rollout with neither."""
        settings = self.settings
        if settings.rival:
            rival = RIVALS[settings.rival]
            weight = rival.weight if settings.rival_weight is None else settings.rival_weight
            return self._compared(
                [e.as_sibling() for e in episodes], lambda own: rival.advantages(own, weight)
            )
        if settings.credit_to == "reward":
            return [None] * len(episodes)
        whole = settings.credit_to == "rollout"
        own = [
            None if e.correct is None else [sum(credit)] if whole else e.by_turn(credit)
            for e, credit in zip(episodes, credits, strict=True)
        ]
        centred = self._compared(own, partial(turn_advantages, rule=CreditRule.of(settings)))
        pairs = zip(episodes, centred, strict=True)
        return [turns * len(e.trajectory.turns) if turns and whole else turns for e, turns in pairs]

    def _compared(self, own: list[Any], compare: Callable[[Any], list[Any]]) -> list[Any]:
        """Apply `compare` to each item's values. A None is left out, and stays None."""
        results = []
        for siblings in self.by_item(own):
            judged = iter(compare([value for value in siblings if value is not None]))
            results += [None if value is None else next(judged) for value in siblings]
        return self._own(results)

    def _own(self, values: list[Any]) -> list[Any]:
        count = len(values) // self.accelerator.num_processes
        return values[self.accelerator.process_index * count :][:count]
