"""The advantage estimator. verl shows it only token rewards, the mask and each rollout's item.

So a turn's credit travels as the reward of the turn's first token, and the outcome as that of the last
token of the rollout. A turn is a run of ones in the mask, and a rollout that was not judged has none.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import groupby
from statistics import fmean, stdev
from typing import Any

import torch

from veg_rl.errors import BackendError
from veg_rl.rewards.credit import CreditRule, turn_advantages
from veg_rl.rewards.verl.settings import Settings
from veg_rl.settings.training import RewardSettings

_EPSILON = 1e-4  # added to the standard deviation, as in TRL


def with_credit(rewards: torch.Tensor, mask: torch.Tensor, credit: Sequence[float]) -> torch.Tensor:
    """One rollout's token rewards, with each turn's credit beside the outcome."""
    turns, rewards = _turns(mask), rewards.clone()
    if not turns:
        return rewards
    if len(turns) != len(credit) or (credit[-1] and len(turns[-1]) == 1):
        raise BackendError("a rollout's mask does not show its turns, so their credit cannot be placed")
    rewards[[turn.start for turn in turns]] += rewards.new_tensor(credit)
    return rewards


def estimate(
    token_level_rewards: torch.Tensor,
    response_mask: torch.Tensor,
    index: Iterable[Hashable],
    config: Mapping[str, Any],
    **_: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each token's advantage and, as for verl's GRPO, the same again as its return."""
    settings, scale = Settings.of(config).reward, config["norm_adv_by_std_in_grpo"]
    items: dict[Hashable, dict[int, list[range]]] = defaultdict(dict)
    for row, item in enumerate(index):
        if turns := _turns(response_mask[row]):
            items[item][row] = turns

    advantages = torch.zeros_like(token_level_rewards)
    for siblings in items.values():
        read = [_read(token_level_rewards[row], turns) for row, turns in siblings.items()]
        values = _of_siblings([outcome for outcome, _ in read], [own for _, own in read], settings, scale)
        for (row, turns), own in zip(siblings.items(), values, strict=True):
            for turn, value in zip(turns, own, strict=True):
                advantages[row, turn.start : turn.stop] = value
    return advantages, advantages


def _of_siblings(
    outcomes: list[float], credit: list[list[float]], settings: RewardSettings, scale: bool
) -> list[list[float]]:
    """The advantage of each sibling's turns."""
    weight, rule = settings.step_weight, CreditRule.of(settings)
    if settings.credit_to == "turn":
        added = turn_advantages(credit, rule)
    elif settings.credit_to == "rollout":
        totals = turn_advantages([[sum(own)] for own in credit], rule)
        added = [total * len(own) for total, own in zip(totals, credit, strict=True)]
    else:
        outcomes = [outcome + weight * sum(own) for outcome, own in zip(outcomes, credit, strict=True)]
        added = [[0.0] * len(own) for own in credit]
    mean = fmean(outcomes)
    spread = stdev(outcomes) + _EPSILON if scale and len(outcomes) > 1 else 1.0
    pairs = zip(outcomes, added, strict=True)
    return [[(outcome - mean) / spread + weight * value for value in own] for outcome, own in pairs]


def _read(rewards: torch.Tensor, turns: Sequence[range]) -> tuple[float, list[float]]:
    """The outcome, and each turn's credit."""
    last = turns[-1][-1]
    return rewards[last].item(), [0.0 if t.start == last else rewards[t.start].item() for t in turns]


def _turns(mask: torch.Tensor) -> list[range]:
    turns, start = [], 0
    for sampled, run in groupby(mask.tolist()):
        stop = start + len(list(run))
        if sampled:
            turns.append(range(start, stop))
        start = stop
    return turns
