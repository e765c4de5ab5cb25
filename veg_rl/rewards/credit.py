"""What each call earns, and how that becomes an advantage for each turn. Pure functions on sequences."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Self

from veg_rl.settings.audit import Cutoffs
from veg_rl.settings.training import RewardSettings


@dataclass(frozen=True)
class CreditRule:
    tau_sat: float = RewardSettings.tau_sat
    epsilon: float = RewardSettings.veg_epsilon
    saturated_penalty: float = RewardSettings.saturated_penalty
    idle_penalty: float = RewardSettings.idle_penalty
    credit_cap: float = RewardSettings.credit_cap  # the most that one rollout can earn
    credit_floor: float = (
        RewardSettings.credit_floor
    )  # the lowest that the credit from any turn onward can be

    @classmethod
    def of(cls, own: RewardSettings, *, free_text: bool = False) -> Self:
        amounts = own.saturated_penalty, own.idle_penalty, own.credit_cap, own.credit_floor
        return cls(*own.thresholds().of(free_text=free_text), *amounts)


_DEFAULT = CreditRule()


def step_credit(
    gaps: Sequence[float],
    vegs: Sequence[float | None],
    malformed: Sequence[bool],
    *,
    correct: bool,
    group_solved: bool,
    saturated: Sequence[bool] | None = None,
    needs_crop: bool = False,
    rule: CreditRule = _DEFAULT,
) -> list[float]:
    """The credit of each of a rollout's n calls. `gaps` holds g_0 to g_n; a missing VEG is None or NaN.

    `group_solved` says whether any rollout of the same item was correct. `saturated` marks the calls
    that came when the answer was already known; by default, those after a gap above `tau_sat`.
    `needs_crop` says that a survey found a crop that helps, so a miss is free until one is found.
    """
    if saturated is None:
        saturated = list(map(Cutoffs(rule.tau_sat, rule.epsilon).saturated, gaps[:-1]))
    credits = []
    room = rule.credit_cap
    for index, (after, veg, bad, known) in enumerate(zip(gaps[1:], vegs, malformed, saturated, strict=True)):
        # Plain VEG would reward a call whose counterfactuals merely confuse the model, or a repeated crop.
        gain = -math.inf if veg is None or math.isnan(veg) else min(veg, after - max(gaps[: index + 1]))
        if known:
            credits.append(-rule.saturated_penalty)
        elif correct and gain > rule.epsilon:
            credits.append(float(min(gain, room)))
            room -= credits[-1]
        else:
            # Penalising a search that is still needed would teach the model to give up.
            searching = not group_solved or (needs_crop and room == rule.credit_cap)
            credits.append(-rule.idle_penalty if bad or not searching else 0.0)
    return credits


def turn_advantages(group: Sequence[Sequence[float]], rule: CreditRule = _DEFAULT) -> list[list[float]]:
    """For each sibling and each of its turns: the credit from that turn onward, minus a baseline.

    `group` holds each turn's credit, with 0 for a turn that made no call. The baseline is the mean of
    the siblings that reach the turn. Dividing by their standard deviation would amplify tiny differences.
    """
    onward = [[max(sum(turns[k:]), rule.credit_floor) for k in range(len(turns))] for turns in group]
    longest = max(map(len, onward), default=0)
    baselines = [fmean(returns[k] for returns in onward if k < len(returns)) for k in range(longest)]
    return [[value - baselines[k] for k, value in enumerate(returns)] for returns in onward]


def smallest_outcome_gap(group_size: int) -> float:
    """The smallest lead of a right rollout over a wrong one, once 0/1 outcomes are standardised."""
    right = group_size // 2
    return math.sqrt(group_size * (group_size - 1) / (right * (group_size - right)))
