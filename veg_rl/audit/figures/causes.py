"""Why the crops did not help, and what the model does when it starts out sure and wrong."""

import math
from collections.abc import Sequence
from enum import StrEnum

from veg_rl.audit.figures.looking import any_hits, is_located
from veg_rl.audit.figures.schema import Part, WrongPriors
from veg_rl.audit.figures.stats import share
from veg_rl.audit.levels.veg import Diagnosis, Step
from veg_rl.nouns import Call, Group, Trajectory


class Cause(StrEnum):
    """Why a rollout is in Mode 1."""

    ALREADY_KNEW = "already_knew"
    MALFORMED = "malformed"
    AIMED_ELSEWHERE = "aimed_elsewhere"
    UNUSED = "unused"  # a crop showed the evidence, and did not beat a random one
    UNKNOWN_AIM = "unknown_aim"
    NO_RESULT = "no_result"  # a named tool was aimed well, and gave nothing that could be scored


def cause_of(diagnosis: Diagnosis) -> Cause | None:
    """None outside Mode 1. The first two rules are those that put it there, in the same order."""
    if diagnosis.group is not Group.MODE1:
        return None
    sample, calls = diagnosis.sample, diagnosis.trajectory.calls
    if diagnosis.steps[0].saturated:
        return Cause.ALREADY_KNEW
    if all(call.malformed for call in calls):
        return Cause.MALFORMED
    if not is_located(sample):
        return Cause.UNKNOWN_AIM
    pairs = zip(calls, diagnosis.steps, strict=True)
    if hits := [(call, step) for call, step in pairs if call.box and any_hits(sample, call.views)]:
        return Cause.UNUSED if any(_had_a_result(*hit) for hit in hits) else Cause.NO_RESULT
    return Cause.UNKNOWN_AIM if any(call.unlocated for call in calls) else Cause.AIMED_ELSEWHERE


def _had_a_result(call: Call, step: Step) -> bool:
    """The model cannot be said to ignore a failure or an empty text, nor a result that has no VEG."""
    return call.tool is None or (step.veg is not None and bool(call.shown or (call.printed or "").strip()))


def mode1_causes(diagnoses: Sequence[Diagnosis]) -> dict[str, Part]:
    """As shares of all rollouts, so they sum to the share of Mode 1."""
    found = [(diagnosis.sample.unit, cause_of(diagnosis)) for diagnosis in diagnoses]
    return {cause.value: _part([(cluster, own is cause) for cluster, own in found]) for cause in Cause}


def starts_sure_and_wrong(diagnosis: Diagnosis) -> bool | None:
    """Saturation's mirror image, at point 0. None if that point could not be read."""
    sample, guesses = diagnosis.sample, diagnosis.evidence.guesses
    if not sample.free_text:
        return None if (gap := diagnosis.gaps[0]) is None else diagnosis.cutoffs.saturated(-gap)
    # An unlikely gold text does not show that the model is sure of another, so its own answer is used.
    if not guesses or (own := guesses[0]) is None:
        return False if guesses else None
    right = sample.solved_by(Trajectory(answer=own.answer), diagnosis.accepted)
    return not right and diagnosis.cutoffs.saturated(math.exp(own.logprob / own.length))


def wrong_priors(diagnoses: Sequence[Diagnosis]) -> WrongPriors:
    known = [(d, found) for d in diagnoses if (found := starts_sure_and_wrong(d)) is not None]
    fooled = [diagnosis for diagnosis, found in known if found]
    return WrongPriors(
        **dict(_part([(d.sample.unit, found) for d, found in known])),
        looks=share((d.sample.unit, bool(d.steps)) for d in fooled if d.own_calls),
        rescued=share((d.sample.unit, d.correct) for d in fooled if d.steps),
    )


def wrong_without_a_call(diagnoses: Sequence[Diagnosis]) -> Part:
    return _part([(d.sample.unit, d.group is Group.NO_CALL and not d.correct) for d in diagnoses])


def _part(members: Sequence[tuple[str, bool]]) -> Part:
    return Part(count=sum(member for _, member in members), share=share(members))
