"""The kinds of call that the figures count, so that the viewer can list and mark the calls of each kind."""

from collections.abc import Iterator
from enum import StrEnum

from veg_rl.agent.dialect import Dialect
from veg_rl.audit.figures.behaviour import crop_habits
from veg_rl.audit.figures.looking import any_hits, is_located
from veg_rl.audit.figures.steps import POSITIONS, against_look_alike
from veg_rl.audit.levels.arms import Record
from veg_rl.audit.levels.veg import Diagnosis, Step


class Kind(StrEnum):
    """The values are the words in the viewer's menu and in its address."""

    MADE = "of any kind"
    SCORED = "scored"
    HELPFUL = "beat a random crop"
    WASTED = "wasted"
    HARMFUL = "harmful"
    SATURATED = "saturated"
    UNSATURATED = "unsaturated"
    SATURATED_LATER = "saturated, after the first"
    MALFORMED = "malformed"
    TOOL_ERROR = "tool error"
    PASSED_THROUGH = "passed through"
    TINY = "tiny crop"
    REPEATED = "repeated crop"
    AIMED = "region known"
    HIT = "shows the answer"
    COUNTERFACTUAL_HIT = "a random crop shows the answer"
    LOOK_ALIKE = "has a look-alike"


def at_position(name: str) -> str:
    return f"at position {name}"


def of_tool(name: str) -> str:
    return f"of the tool {name}"


def tags(record: Record, diagnosis: Diagnosis | None, dialect: Dialect) -> Iterator[list[str]]:
    """For each call of the tool arm: its kinds, its position and its tool."""
    sample, arm, positions = record.sample, record.arms["tool"], list(POSITIONS)
    for index, (tiny, repeated) in enumerate(crop_habits(record, dialect)):
        call = arm.trajectory.calls[index]
        aimed = bool(call.box and call.views and is_located(sample))
        swaps = arm.evidence.counterfactuals[index] if arm.evidence and not call.dropped else ()
        kinds = {
            Kind.MADE: True,
            **(_of_a_step(diagnosis, diagnosis.steps[index]) if diagnosis else {}),
            Kind.MALFORMED: call.malformed,
            Kind.TOOL_ERROR: call.tool_failed,
            Kind.PASSED_THROUGH: call.passed_through,
            Kind.TINY: tiny,
            Kind.REPEATED: repeated,
            Kind.AIMED: aimed,
            Kind.HIT: aimed and any_hits(sample, call.views),
            Kind.COUNTERFACTUAL_HIT: any(any_hits(sample, swap.views) for swap in swaps),
        }
        position = at_position(positions[min(index, len(positions) - 1)])
        yield [*filter(kinds.get, kinds), position, of_tool(call.tool or dialect.own_tool)]


def _of_a_step(diagnosis: Diagnosis, step: Step) -> dict[Kind, bool | None]:
    return {
        Kind.SATURATED: step.saturated is True,
        Kind.UNSATURATED: step.saturated is False,
        Kind.SATURATED_LATER: step.saturated is True and step.position > 1,
        Kind.SCORED: step.veg is not None,
        Kind.HELPFUL: step.helpful,
        Kind.WASTED: step.wasted,
        Kind.HARMFUL: step.harmful,
        Kind.LOOK_ALIKE: step.veg is not None and bool(against_look_alike(diagnosis, step).swapped),
    }
