"""Where a model looks, and when: its aim, against a fixed crop too, and its adaptiveness."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from veg_rl.agent.dialect import Dialect
from veg_rl.audit.figures.schema import Adaptiveness, Aim, FixedAim, UsualPlace
from veg_rl.audit.figures.stats import MISSING, Estimate, difference, share
from veg_rl.audit.levels.arms import Record
from veg_rl.images import Grid, Size, View
from veg_rl.nouns import Call, Need, Sample

SHOWN = 0.5  # of a gold box's area
# Of the smaller of a crop and a survey's box. The survey's neighbouring windows share a half, and must miss.
MATCHED = 0.6
SAME_PLACE = 0.7  # intersection over union
_FINE = Grid(20, 20)  # where a fixed crop may lie, if the dialect has no grid
_MOST_PLACES = 200  # that are tried as the usual one
_Array = NDArray[np.float64]


def is_located(sample: Sample) -> bool:
    """Whether it is known where its evidence lies."""
    return bool(sample.answer_boxes or sample.boxes or sample.good_crops)


def hits(sample: Sample, boxes: ArrayLike) -> NDArray[np.bool_]:
    """For each box in the item's boxed image, whether it shows the evidence."""
    crops = np.asarray(boxes, float).reshape(-1, 4)
    if gold := sample.answer_boxes or sample.boxes:
        places = np.array(gold, float)
        found = _common(crops, places) >= SHOWN * _area(places)
    else:
        places = np.array(sample.good_crops, float).reshape(-1, 4)
        found = _common(crops, places) >= MATCHED * np.minimum(_area(crops)[:, None], _area(places))
    return np.asarray(found.any(1))


def any_hits(sample: Sample, views: Sequence[View]) -> bool:
    return bool(hits(sample, [v.box for v in views if v.photo.digest == sample.boxed_photo.digest]).any())


def aim(records: Sequence[Record], dialect: Dialect) -> Aim | None:
    """How often a crop shows the answer, and how often a counterfactual does, which biases VEG down.

    Items with neither gold boxes nor a survey's are left out.
    """
    if not (located := [record for record in records if is_located(record.sample)]):
        return None
    crops = [(record, call.views) for record in located for call in _crops(record)]
    probed = ((record, record.arms["tool"].evidence) for record in located)
    swaps = [(r, swap.views) for r, found in probed if found for own in found.counterfactuals for swap in own]
    real, swapped = (
        share((r.cluster, any_hits(r.sample, views)) for r, views in own) for own in (crops, swaps)
    )
    return Aim(
        n=len(located),
        by_survey=sum(bool(record.sample.good_crops) for record in located),
        crop_hits=real,
        counterfactual_hits=swapped,
        coverage=share((record.cluster, _coverage(record.sample, views)) for record, views in crops),
        fixed=against_fixed(located, dialect),
    )


def against_fixed(records: Sequence[Record], dialect: Dialect) -> FixedAim | None:
    """Each rollout's first crop, against a crop of their usual size at the best single place.

    That place is chosen on these very items, which favours the fixed crop.
    """
    firsts = [(r, _crops(r)[0]) for r in records if r.own_calls and is_located(r.sample) and _crops(r)]
    if not firsts:
        return None
    own = [any_hits(record.sample, call.views) for record, call in firsts]
    sides = np.median([np.subtract(*_relative(call).reshape(2, 2)[::-1]) for _, call in firsts], 0)
    grid = dialect.call.cells or _FINE
    whole = Size(*(1000 * cells for cells in grid))
    places = np.array(grid.placements(Size(*(sides * whole)), whole)) / [*whole, *whole]
    by_place = np.array([hits(r.sample, places * (2 * r.sample.boxed_photo.size)) for r, _ in firsts])
    fixed = by_place[:, by_place.sum(0).argmax()].tolist()
    clusters = [record.cluster for record, _ in firsts]
    return FixedAim(
        n=len(firsts),
        first_crop_hits=share(zip(clusters, own, strict=True)),
        fixed_crop_hits=share(zip(clusters, fixed, strict=True)),
        lead=difference((name, a - b) for name, a, b in zip(clusters, own, fixed, strict=True)),
    )


def usual_place(records: Sequence[Record]) -> UsualPlace | None:
    """The place that most first crops are at, whatever the question. It needs no boxes."""
    firsts = [(r.cluster, _relative(_crops(r)[0])) for r in records if r.own_calls and _crops(r)]
    if not firsts:
        return None
    boxes = np.array([box for _, box in firsts])
    tried = boxes[:: math.ceil(len(boxes) / _MOST_PLACES)]
    common = _common(boxes, tried)
    same = common >= SAME_PLACE * (_area(boxes)[:, None] + _area(tried) - common)
    best = same.sum(0).argmax()
    members = zip((name for name, _ in firsts), same[:, best].tolist(), strict=True)
    return UsualPlace(n=len(firsts), box=tried[best].round(2).tolist(), share=share(members))


def adaptiveness(records: Sequence[Record]) -> Adaptiveness | None:
    """None if no item's need is known. Calling always, never or at random all score a half."""

    def rate(need: Need) -> tuple[int, Estimate]:
        own = [record for record in records if record.own_calls and record.sample.need is need]
        wanted = need is Need.CROP
        return len(own), share((r.cluster, bool(r.arms["tool"].trajectory.calls) is wanted) for r in own)

    (needless, answers), (needed, calls) = rate(Need.NONE), rate(Need.CROP)
    if not (needless or needed):
        return None
    score = _mean_of(answers, calls)
    return Adaptiveness(score=score, need_none=needless, need_crop=needed, no_call=answers, call=calls)


def _mean_of(one: Estimate, other: Estimate) -> Estimate:
    """The interval is recovered from those of the two shares, as in Newcombe's method."""
    if one.value is None or other.value is None:
        return MISSING
    value = (one.value + other.value) / 2
    if not (one.ci and other.ci):
        return Estimate(value, None)
    below, above = (math.hypot(one.value - one.ci[end], other.value - other.ci[end]) / 2 for end in (0, 1))
    return Estimate(value, (value - below, value + above))


def _crops(record: Record) -> list[Call]:
    return [call for call in record.arms["tool"].trajectory.calls if call.box and call.views]


def _relative(call: Call) -> _Array:
    """In shares of its image's sides."""
    view = call.views[0]
    return np.divide(view.box, 2 * view.photo.size)


def _coverage(sample: Sample, views: Sequence[View]) -> float | None:
    """The largest share of a gold box that one view shows."""
    boxes = [view.box for view in views if view.photo.digest == sample.boxed_photo.digest]
    places = sample.answer_boxes or sample.boxes
    return max((place.overlap(box) for box in boxes for place in places), default=0.0) if places else None


def _common(ones: _Array, others: _Array) -> _Array:
    """The area that each of `ones` shares with each of `others`."""
    low, high = np.maximum(ones[:, None, :2], others[:, :2]), np.minimum(ones[:, None, 2:], others[:, 2:])
    return np.asarray((high - low).clip(0).prod(-1))


def _area(boxes: _Array) -> _Array:
    return np.asarray((boxes[:, 2:] - boxes[:, :2]).prod(-1))
