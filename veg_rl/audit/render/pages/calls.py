"""The kinds of call that the figures count, so that the viewer can list and mark the calls of each kind."""

from collections import defaultdict
from collections.abc import Iterator
from enum import StrEnum
from statistics import fmean

from veg_rl.agent.dialect import Dialect
from veg_rl.audit.figures.behaviour import REPEATED, TINY, _iou
from veg_rl.audit.figures.looking import any_hits, is_located
from veg_rl.audit.figures.steps import POSITIONS, against_look_alike
from veg_rl.audit.levels.arms import Record
from veg_rl.audit.levels.veg import Diagnosis, Step
from veg_rl.images import Box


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
    COUNTERFACTUAL_HIT = "counterfactual shows the answer"
    LOOK_ALIKE = "has a look-alike"


def at_position(name: str) -> str:
    return f"at position {name}"


def of_tool(name: str) -> str:
    return f"of the tool {name}"


def tags(record: Record, diagnosis: Diagnosis | None, dialect: Dialect) -> Iterator[list[str]]:
    """For each call of the tool arm: its kinds, its position and its tool."""
    sample, arm, positions = record.sample, record.arms["tool"], list(POSITIONS)
    for index, (tiny, repeated) in enumerate(_crop_habits(record, dialect)):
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


def _of_a_step(diagnosis: Diagnosis, step: Step) -> dict[Kind, bool]:
    kinds = {
        Kind.SATURATED: step.saturated is True,
        Kind.UNSATURATED: step.saturated is False,
        Kind.SATURATED_LATER: step.saturated is True and step.position > 1,
    }
    if (veg := step.veg) is None:
        return kinds
    epsilon = diagnosis.cutoffs.epsilon
    return kinds | {
        Kind.SCORED: True,
        Kind.HELPFUL: veg >= epsilon,
        Kind.WASTED: abs(veg) < epsilon,
        Kind.HARMFUL: veg < -epsilon,
        Kind.LOOK_ALIKE: bool(against_look_alike(diagnosis, step).swapped),
    }


def _crop_habits(record: Record, dialect: Dialect) -> Iterator[tuple[bool | None, bool | None]]:
    """For each call, whether its crop is tiny and whether it is repeated, as `behaviour.habits` counts."""
    photos = record.sample.question.photos
    earlier: dict[tuple[str | None, str], list[Box]] = defaultdict(list)  # by tool and image
    for call in record.arms["tool"].trajectory.calls:
        if (box := call.box) is None:
            yield None, None
            continue
        places = [earlier[call.tool, photos[index].digest] for index in call.photos]
        if dialect.video and call.tool == dialect.video.tool:  # whole frames, which are never tiny
            yield None, fmean(map(bool, places)) > REPEATED
        else:
            tiny = box.size.area < TINY * photos[call.photos[0]].size.area
            yield tiny, any(_iou(box, other) > REPEATED for other in places[0])
        for boxes in places:
            boxes.append(box)
