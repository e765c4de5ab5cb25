"""The behaviour checks: what a model does, seen without any intervention."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean

from veg_rl.agent.answers import names_answer
from veg_rl.agent.calls import reasoning_of
from veg_rl.agent.dialect import Dialect
from veg_rl.audit.figures.schema import Accuracy, Behaviour, Habits
from veg_rl.audit.figures.stats import share
from veg_rl.audit.levels.arms import Record
from veg_rl.images import Box
from veg_rl.nouns import Ending

TINY = 0.04  # of the image's area
REPEATED = 0.5  # intersection over union with an earlier box, or the share of frames that were shown before


def behaviour(records: Sequence[Record], dialect: Dialect) -> Behaviour:
    """The habits, and accuracy by the number of calls. Rollouts that hit the limit are listed as `limit`."""
    rows: dict[float, list[tuple[str, int]]] = defaultdict(list)
    for record in records:
        trajectory = record.arms["tool"].trajectory
        calls = math.inf if trajectory.ending is Ending.CALL_LIMIT else len(trajectory.calls)
        rows[calls].append((record.cluster, record.correct("tool")))
    by_calls = {
        "limit" if calls == math.inf else str(calls): Accuracy(n=len(own), acc=share(own))
        for calls, own in sorted(rows.items())
    }
    return Behaviour(**dict(habits(records, dialect)), by_calls=by_calls)


def habits(records: Sequence[Record], dialect: Dialect) -> Habits:
    """Rates of three habits in the tool arm."""
    crops = [(record.cluster, *own) for record in records for own in crop_habits(record, dialect)]
    return Habits(
        answer_first=share((record.cluster, _answered_first(record, dialect)) for record in records),
        tiny_crops=share((cluster, tiny) for cluster, tiny, _ in crops),
        repeated_crops=share((cluster, repeated) for cluster, _, repeated in crops),
    )


def crop_habits(record: Record, dialect: Dialect) -> Iterator[tuple[bool | None, bool | None]]:
    """For each call, whether its crop is tiny and whether it is repeated. None if its region is unknown.

    A call repeats only calls of the same tool: reading a region's text after a zoom brings something new.
    """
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


def _answered_first(record: Record, dialect: Dialect) -> bool | None:
    """Whether the final answer was named before the first call. None without a call and an answer."""
    trajectory = record.arms["tool"].trajectory
    if not trajectory.calls or trajectory.answer is None:
        return None
    reasoning = dialect.reasoning.without_tags(reasoning_of(dialect, trajectory.turns[0].text))
    return names_answer(reasoning, record.sample.question, trajectory.answer)


def _iou(one: Box, other: Box) -> float:
    common = one.overlap(other) * one.size.area
    return common / (one.size.area + other.size.area - common)
