"""The reward functions that TRL is given: ours, which only pass a column on, and the user's."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from trl.trainer.utils import get_callable_name

from veg_rl.errors import InputError
from veg_rl.rewards.episodes.grading import RewardFunc
from veg_rl.rewards.grpo.config import VegConfig

log = logging.getLogger(__name__)


def correctness(correct: list[bool | None], **_: Any) -> list[float | None]:
    return [None if value is None else float(value) for value in correct]


def valid_format(well_formed: list[bool], **_: Any) -> list[float]:
    return [float(value) for value in well_formed]


def credit(total_credit: list[float], **_: Any) -> list[float]:
    return total_credit


@dataclass(frozen=True)
class RewardFunctions:
    funcs: list[RewardFunc]
    weights: list[float]
    grades: RewardFunc | None  # the user's function whose verdicts `correctness` reports

    @classmethod
    def of(cls, config: VegConfig, own: Sequence[RewardFunc]) -> Self:
        if bad := [func for func in own if not callable(func)]:
            raise InputError(f"a reward function must be callable, and {bad[0]!r} is not")
        weights = config.reward_weights or [1.0] * len(own)
        if len(weights) != len(own):
            raise InputError(f"there are {len(weights)} reward_weights for {len(own)} reward_funcs")
        names = [get_callable_name(func) for func in own]
        others = list(zip(own, weights, strict=True))
        grades, weight = None, 1.0
        if config.correct_by:
            if names.count(config.correct_by) != 1:
                raise InputError(f"`correct_by` must name one of reward_funcs: {', '.join(names) or 'none'}")
            grades, weight = others.pop(names.index(config.correct_by))

        terms: list[tuple[RewardFunc, float]] = [(correctness, weight), (valid_format, config.format_weight)]
        terms += others
        if config.rival and (any(weight for _, weight in others) or config.scale_rewards != "group"):
            raise InputError(
                "a `rival` makes the whole advantage, so it takes no other reward term or scaling"
            )
        if config.step_weight and (config.credit == "raw_veg" or any(weight for _, weight in terms[1:])):
            log.warning(
                "A wrong rollout can outrank a right one: credit is kept below the outcome only if that is "
                "correctness alone, and VEG is not raw."
            )
        if config.step_weight and config.credit_to == "reward":
            terms.append((credit, config.step_weight))
        return cls([func for func, _ in terms], [weight for _, weight in terms], grades)
