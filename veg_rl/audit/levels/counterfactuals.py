"""What a tool is given in place of the region that was asked for: another region, noise or a blank."""

from dataclasses import replace

from veg_rl.agent.dialect import Dialect
from veg_rl.agent.rollout import Intervene
from veg_rl.agent.tasks import Task, ask, together
from veg_rl.agent.tools import tool_of
from veg_rl.images import View
from veg_rl.nouns import Call, Question, Sample
from veg_rl.protocol import FindLookAlike
from veg_rl.seeds import seed_for
from veg_rl.settings.audit import Corruption

MAX_OVERLAP = 0.5  # a crop that shares more than this with the real one is not a different crop
_TRIES = 16  # to keep the replacements of a call's several images off each other's regions
_ROUNDS = 8  # of draws, to find results that are comparable with the real one
_LENGTH_RATIO = 2


def corrupt(
    call: Call, kind: Corruption, seed: int, dialect: Dialect, question: Question
) -> tuple[View, ...]:
    if kind == "random_crop":
        return tool_of(dialect, call.tool).move(call, question, dialect, seed)
    return tuple(
        replace(view, made=None, fill=kind, seed=seed if kind == "noise" else 0) for view in call.views
    )


def corrupting(kind: Corruption, seed: int, dialect: Dialect, question: Question) -> Intervene:
    """The rollout hook that replaces every call's region before its tool runs."""
    return lambda index, call: corrupt(call, kind, seed_for(seed, index), dialect, question)


def swapped_calls(
    call: Call, count: int, seed: int, dialect: Dialect, question: Question
) -> Task[list[Call]]:
    """Up to `count` versions of the call, each with another region and what the tool returns for it.

    There are none if it has no region, if there is no room for a different one, or if too few are comparable.
    """
    tool, found = tool_of(dialect, call.tool), list[Call]()
    for first in range(0, _ROUNDS * count if call.views and call.error is None else 0, count):
        draws = [_moved(call, seed, draw, dialect, question) for draw in range(first, first + count)]
        if any(overlap(call, views) > MAX_OVERLAP for views in draws):
            return []
        swaps = yield from together(tool.observe(replace(call, views=views), dialect) for views in draws)
        found += [swap for swap in swaps if comparable(call, swap)]
        if len(found) >= count:
            return found[:count]
    return found if len(found) > 1 else []  # the placebo needs two


def overlap(call: Call, views: tuple[View, ...]) -> float:
    """The largest share of a real view's region that one of these views covers."""
    return max(real.overlap(view) for real in call.views for view in views)


def comparable(real: Call, swap: Call) -> bool:
    """Text from elsewhere is often empty, and VEG would then measure any text against none."""
    if swap.error is not None or bool(swap.shown) != bool(real.shown):
        return False
    shorter, longer = sorted(len((call.printed or "").strip()) for call in (real, swap))
    return longer <= _LENGTH_RATIO * shorter


def _moved(call: Call, seed: int, draw: int, dialect: Dialect, question: Question) -> tuple[View, ...]:
    retries = range(1, _TRIES if len(call.views) > 1 else 1)
    seeds = [seed_for(seed, draw), *(seed_for(seed, draw, again) for again in retries)]
    tries = zip(*(corrupt(call, "random_crop", each, dialect, question) for each in seeds), strict=True)
    return tuple(min(views, key=lambda view: overlap(call, (view,))) for views in tries)


def look_alike(call: Call, sample: Sample, dialect: Dialect) -> Task[list[Call]]:
    """The call on its look-alike, or nothing if it has no room for one or the result is not comparable."""
    if call.box is None or len(call.views) != 1 or call.error is not None:
        return []
    (view,) = call.views
    gold = (*sample.boxes, *sample.answer_boxes) if view.photo.digest == sample.boxed_photo.digest else ()
    (found,) = yield from ask([FindLookAlike(view.photo, view.box, gold, dialect.call.grid)])
    if found.box is None:
        return []
    moved = replace(call, views=(replace(view, box=found.box, made=None),))
    swap = yield from tool_of(dialect, call.tool).observe(moved, dialect)
    return [swap] if comparable(call, swap) else []
