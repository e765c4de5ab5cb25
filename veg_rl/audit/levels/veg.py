"""Visual Evidence Gain, and the groups that it sorts trajectories into. Pure arithmetic on readings."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Literal

from veg_rl.audit.levels.probe import Evidence
from veg_rl.nouns import Ending, Group, Sample, Trajectory
from veg_rl.settings.audit import Cutoffs, Thresholds


@dataclass(frozen=True)
class Step:
    """The gaps around one call. What could not be measured is None."""

    position: int  # from 1
    saturated: bool | None
    before: float | None
    after: float | None
    swapped: tuple[float, ...]  # the gap after each counterfactual
    epsilon: float
    tool: str | None = None  # as in its `Call`
    passed_through: bool = False  # its tool has no counterfactual, so it has a dM_real and no VEG

    @property
    def dm_real(self) -> float | None:
        if self.before is None or self.after is None or not (self.swapped or self.passed_through):
            return None
        return self.after - self.before

    @property
    def dm_cf(self) -> float | None:
        return fmean(self.swapped) - self.before if self.swapped and self.before is not None else None

    @property
    def veg(self) -> float | None:
        return None if self.dm_real is None or self.dm_cf is None else self.dm_real - self.dm_cf

    @property
    def helpful(self) -> bool | None:
        """This and the next two are None for a call with no VEG."""
        return None if self.veg is None else self.veg >= self.epsilon

    @property
    def wasted(self) -> bool | None:
        return None if self.veg is None else abs(self.veg) < self.epsilon

    @property
    def harmful(self) -> bool | None:
        return None if self.veg is None else self.veg < -self.epsilon

    def placebo(self, draw: int) -> float | None:
        """The VEG of one counterfactual against the others, scaled to the noise of a real VEG."""
        others = list(self.swapped)
        if len(others) < 2:
            return None
        scale = math.sqrt(1 - 1 / len(others) ** 2)  # sqrt(8/9) for three
        return (others.pop(draw % len(others)) - fmean(others)) * scale


@dataclass(frozen=True)
class Diagnosis:
    """A trajectory's gaps, VEGs and group, computed from its readings and the gold answer."""

    sample: Sample
    trajectory: Trajectory
    evidence: Evidence
    thresholds: Thresholds
    accepted: Collection[str] = ()  # the free-text answers that a judge accepted
    own_calls: bool = True  # False with gold crops, where the number of calls is not the model's choice
    grade: bool | None = None  # by a user's function, which overrules matching

    @property
    def cutoffs(self) -> Cutoffs:
        return self.thresholds.of(free_text=self.sample.free_text)

    @property
    def reading(self) -> Literal["gap", "likelihood"]:
        """What the values in `gaps` measure."""
        return "likelihood" if self.sample.free_text else "gap"

    @cached_property
    def gaps(self) -> list[float | None]:
        """The gap at each probe point."""
        return [reading.gap(self.sample.gold) if reading else None for reading in self.evidence.readings]

    @cached_property
    def saturated(self) -> list[bool | None]:
        """At each point, whether the model was already sure of the right answer."""
        return [None if gap is None else self.cutoffs.saturated(gap) for gap in self.gaps]

    @cached_property
    def steps(self) -> list[Step]:
        steps, trajectory = [], self.trajectory
        for index, call in enumerate(trajectory.calls):
            # Even inside a turn, or a policy could escape Mode 2 by sending its calls together.
            point = min(index, trajectory.seen)
            before, saturated = self.gaps[point], self.saturated[point]
            after = None if call.dropped else self.gaps[index + 1]
            swaps = () if call.dropped else self.evidence.counterfactuals[index]
            swapped = tuple(swap.reading.gap(self.sample.gold) for swap in swaps if swap.reading)
            if None in (before, after) or len(swapped) < len(swaps):
                swapped = ()  # a mean over only the readings that are present would be biased
            gaps = saturated, before, after, swapped, self.cutoffs.epsilon
            steps.append(Step(index + 1, *gaps, call.tool, call.passed_through))
        return steps

    @property
    def correct(self) -> bool:
        return self.sample.solved_by(self.trajectory, self.accepted) if self.grade is None else self.grade

    @property
    def v_max(self) -> float | None:
        return _largest([step.veg for step in self.steps])

    @property
    def poer(self) -> float | None:
        """The share of calls that are saturated and not the first."""
        later = [step.saturated for step in self.steps[1:]]
        if not (self.steps and self.own_calls) or None in later:
            return None
        return later.count(True) / len(self.steps)

    @property
    def wasted(self) -> int:
        return sum(bool(step.wasted) for step in self.steps)

    @cached_property
    def group(self) -> Group:
        return self._group(self.v_max)[0]

    @property
    def why(self) -> str:
        """The rule that put it in its group."""
        return self._group(self.v_max)[1].format(**self.cutoffs._asdict(), v_max=self.v_max, g0=self.gaps[0])

    @cached_property
    def placebo(self) -> float:
        """How often it is Calibrated when each counterfactual in turn poses as the real crop."""
        draws = range(max((len(step.swapped) for step in self.steps), default=0))
        groups = [self._group(_largest([step.placebo(draw) for step in self.steps]))[0] for draw in draws]
        return groups.count(Group.CALIBRATED) / len(groups) if groups else 0.0

    @property
    def calibrated_net(self) -> float:
        return (self.group is Group.CALIBRATED) - self.placebo

    def _group(self, v_max: float | None) -> tuple[Group, str]:
        calls = self.trajectory.calls
        if not calls:
            return Group.NO_CALL, "It made no call."
        if self.steps[0].saturated:
            return Group.MODE1, "It knew the answer before the first call: {g0:.3f} is over {tau_sat:g}."
        if all(call.malformed for call in calls):
            return Group.MODE1, "Every call was malformed."
        if v_max is None or None in self.evidence.all_readings:  # a missing one could hide the largest VEG
            return Group.UNSCORED, "No call has a VEG, or a reading is missing."
        if v_max < self.cutoffs.epsilon:
            why = "No crop beat a random one: the largest VEG, {v_max:+.3f}, is under {epsilon:g}."
            return Group.MODE1, why
        helped = "A crop beat a random one (VEG {v_max:+.3f}), "
        if self.trajectory.ending is not Ending.ANSWERED:
            return Group.MODE2, helped + "but it never answered."
        if self.poer:
            return Group.MODE2, helped + "but it called again when it knew the answer."
        why = helped + "and it made no call once it knew the answer."
        if not any(self.saturated):
            why = helped + "and it stopped, though it never became sure of the right answer."
        return Group.CALIBRATED, why + ("" if self.correct else " Its answer is wrong all the same.")


def _largest(values: list[float | None]) -> float | None:
    return max((value for value in values if value is not None), default=None)
