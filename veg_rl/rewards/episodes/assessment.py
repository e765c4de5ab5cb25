"""Computes the credit of a finished rollout's calls, for both `VegTrainer` and the stock `Zoom`.

It runs the audit's probe, but skips the counterfactuals that cannot change the credit.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from veg_rl.agent.dialect import Dialect
from veg_rl.agent.prompts import answer_slot, as_answers, conversation
from veg_rl.agent.tasks import Task, together
from veg_rl.audit.levels.probe import Probe, guess, read
from veg_rl.audit.levels.veg import Diagnosis
from veg_rl.nouns import Ending, Need, Sample, Trajectory, Turn
from veg_rl.protocol import Conversation, Forced
from veg_rl.rewards.credit import CreditRule, step_credit
from veg_rl.rewards.episodes.grading import Grader
from veg_rl.settings.audit import Cutoffs
from veg_rl.settings.training import RewardSettings


class Belief(Enum):
    RIGHT = auto()  # and confident
    WRONG = auto()  # and confident
    UNSURE = auto()


def belief_of(gap: float | None, cutoffs: Cutoffs) -> Belief:
    """For an item with options."""
    if gap is None or not cutoffs.saturated(abs(gap)):
        return Belief.UNSURE
    return Belief.RIGHT if gap > 0 else Belief.WRONG


def beliefs_at(
    slots: Sequence[Conversation], dialect: Dialect, sample: Sample, cutoffs: Cutoffs, grader: Grader
) -> Task[list[Belief | None]]:
    """The model's belief at each answer slot, or None if grading failed."""

    def of_text(slot: Conversation) -> Task[Belief | None]:
        """Grades the greedy answer, because the gold text's likelihood would miss a paraphrase."""
        own = yield from guess(dialect, sample.question, slot, Forced)
        if own is None or not cutoffs.saturated(math.exp(own.logprob / own.length)):
            return Belief.UNSURE
        said = Turn(dialect.answer.prefix + own.text)
        grade = yield from grader.grade(sample, Trajectory((said,), (), Ending.ANSWERED, own.answer))
        return None if grade is None else Belief.RIGHT if grade else Belief.WRONG

    if sample.free_text:
        return (yield from together(map(of_text, slots)))
    readings = yield from read(as_answers(dialect, *sample.question.letters), slots)
    return [belief_of(each.gap(sample.gold) if each else None, cutoffs) for each in readings]


@dataclass(frozen=True)
class Assessment:
    sample: Sample
    trajectory: Trajectory
    correct: bool | None  # None if the rollout or a judgement failed. It then counts in no mean and no loss
    # The next two are computed only if a reward term needs them.
    diagnosis: Diagnosis | None = None
    beliefs: tuple[Belief, ...] = ()  # at each probe point where a call's credit or a branch needs one
    # If False, only the VEGs that the credit needs were measured, so `diagnosis.group` is not valid.
    probed_in_full: bool = False

    @property
    def saturated(self) -> tuple[bool, ...]:
        return tuple(belief is Belief.RIGHT for belief in self.beliefs)

    def call_credit(self, settings: RewardSettings, *, group_solved: bool) -> list[float]:
        """Each call's credit, from the rollout loop's record and not its text. Dropped calls get none."""
        calls = self.trajectory.calls[: self.trajectory.seen]
        if self.correct is None or not settings.step_weight:
            return [0.0] * len(calls)
        if settings.credit == "flat":
            return [-settings.idle_penalty] * len(calls)
        assert self.diagnosis is not None
        # A tool with no counterfactual earns its dM_real, or a decisive search would be charged as idle.
        steps = self.diagnosis.steps[: len(calls)]
        vegs = [s.dm_real if s.passed_through and settings.needs_veg else s.veg for s in steps]
        if settings.credit == "raw_veg":
            return [veg or 0.0 for veg in vegs]
        return step_credit(
            _known_gaps(self.diagnosis),
            vegs,
            [call.malformed for call in calls],
            correct=self.correct,
            group_solved=group_solved,
            saturated=self.saturated[: len(calls)],
            needs_crop=self.sample.need is Need.CROP,
            rule=CreditRule.of(settings, free_text=self.sample.free_text),
        )


@dataclass(frozen=True)
class Assessor:
    """Without a `grader`, free text is saturated as in the audit: by the likelihood of the gold text."""

    dialect: Dialect
    settings: RewardSettings
    grader: Grader | None = None

    def assess(self, sample: Sample, trajectory: Trajectory, seed: int, in_full: bool) -> Task[Assessment]:
        """Grade and probe a rollout. Unless `in_full`, a VEG is measured only if the credit needs it."""
        settings, grader = self.settings, self.grader
        correct = (yield from grader.grade(sample, trajectory)) if grader else sample.solved_by(trajectory)
        if correct is None or not (settings.needs_veg or settings.needs_saturation):
            return Assessment(sample, trajectory, correct)
        probe = Probe(self.dialect, sample.question, trajectory, sample.answer if sample.free_text else None)
        real = yield from probe.real_readings()
        diagnosis = Diagnosis(sample, trajectory, real, settings.thresholds())
        found = (yield from self._beliefs(diagnosis)) if settings.needs_saturation else []
        if None in found[: _tried(trajectory)]:
            return Assessment(sample, trajectory, None)
        beliefs = tuple(belief or Belief.UNSURE for belief in found)
        in_full = settings.needs_veg and (in_full or settings.credit == "raw_veg")
        if settings.needs_veg:
            only = None if in_full else _could_earn(diagnosis, beliefs) if correct else ()
            swapped = yield from probe.counterfactuals(settings.counterfactuals, seed, only)
            diagnosis = replace(diagnosis, evidence=replace(swapped, readings=real.readings))
        return Assessment(sample, trajectory, correct, diagnosis, beliefs, in_full)

    def _beliefs(self, diagnosis: Diagnosis) -> Task[list[Belief | None]]:
        sample, trajectory = diagnosis.sample, diagnosis.trajectory
        stop, look, *_ = self.settings.branch_weights
        # The branch before the answer needs one too. Asked for here, it is decoded in the same batch.
        count = _tried(trajectory) + bool((stop or look) and trajectory.ending is Ending.ANSWERED)
        if not (sample.free_text and self.grader):
            return [belief_of(gap, diagnosis.cutoffs) for gap in _known_gaps(diagnosis)[:count]]
        contexts = (conversation(self.dialect, sample.question, trajectory.until(at)) for at in range(count))
        slots = [answer_slot(self.dialect, context) for context in contexts]
        return (yield from beliefs_at(slots, self.dialect, sample, diagnosis.cutoffs, self.grader))


def _tried(trajectory: Trajectory) -> int:
    """The number of probe points at which the model called, or tried to."""
    return trajectory.seen + (trajectory.ending in (Ending.CALL_LIMIT, Ending.TOKEN_LIMIT))


def _could_earn(diagnosis: Diagnosis, beliefs: Sequence[Belief]) -> list[int]:
    """The calls of a correct rollout whose credit depends on their VEG, from the real readings alone.

    A call earns at most its rise over the best gap so far, and nothing once the answer is known.
    """
    gaps = _known_gaps(diagnosis)
    rises = (after - max(gaps[: index + 1]) for index, after in enumerate(gaps[1:]))
    epsilon = diagnosis.cutoffs.epsilon
    return [
        index for index, rise in enumerate(rises) if rise > epsilon and beliefs[index] is not Belief.RIGHT
    ]


def _known_gaps(diagnosis: Diagnosis) -> list[float]:
    gaps = [gap for gap in diagnosis.gaps if gap is not None]
    assert len(gaps) == len(diagnosis.gaps), "a model in this process scores every answer"
    return gaps


def in_full(count: int, every: int, step: int) -> list[bool]:
    """Which of a batch's rollouts get every counterfactual, for the logs.

    They are picked in advance, because a mean VEG over only the calls that can earn is biased upward.
    """
    every = min(every, count)
    return [(index - step) % every == 0 for index in range(count)]
