"""The crops that a survey tries: overlapping windows over an image, then over the best of those."""

import math
from itertools import product
from typing import NamedTuple

from veg_rl.agent.dialect import CallSyntax
from veg_rl.images import Box, Grid, Size
from veg_rl.nouns import Question

# Parts across and down. The second set is for a region that has too few cells for the first.
_SPLITS = ((2, 2), (1, 3), (3, 1)), ((1, 2), (2, 1))
_SMALLEST = 16  # pixels a side


class Crop(NamedTuple):
    image: int  # which of the question's images
    box: Box
    depth: int  # 1 for the largest crops

    def overlaps(self, other: "Crop") -> bool:
        """Neighbours may share a line of pixels, which does not count."""
        slack = 2 / min(self.box.size)
        return self.image == other.image and self.box.overlap(other.box) > slack


def first_crops(syntax: CallSyntax, question: Question) -> list[Crop]:
    photos = question.photos if syntax.names_images else question.photos[:1]
    wholes = (Crop(index, photo.box, 0) for index, photo in enumerate(photos))
    return [crop for whole in wholes for crop in crops_inside(whole, syntax, question)]


def crops_inside(outer: Crop, syntax: CallSyntax, question: Question) -> list[Crop]:
    """Windows half a window apart, so that what one cuts at its edge lies whole in the next.

    They are as near to square as the dialect's grid allows. There are none if `outer` is too small to split.
    """
    size = question.photos[outer.image].size
    grid = syntax.cells or Grid(*size)
    first = [round(outer.box[axis] * grid[axis] / size[axis]) for axis in range(2)]
    span = [max(1, round(outer.box.size[axis] * grid[axis] / size[axis])) for axis in range(2)]

    def window(parts: tuple[int, int]) -> Size:
        return Size(*(span[axis] // parts[axis] * size[axis] // grid[axis] for axis in range(2)))

    def allowed(parts: tuple[int, int]) -> bool:
        short, long = sorted(window(parts))
        return short >= max(_SMALLEST, syntax.min_side) and long <= syntax.max_aspect * short

    if not (splits := next(filter(None, (list(filter(allowed, own)) for own in _SPLITS)), None)):
        return []
    parts = min(splits, key=lambda parts: abs(math.log(window(parts).width / window(parts).height)))
    cells = [span[axis] // parts[axis] for axis in range(2)]
    starts = [_starts(first[axis], span[axis] - cells[axis], 2 * parts[axis] - 1) for axis in range(2)]
    boxes = (grid.box((x, y), cells, size) for y, x in product(starts[1], starts[0]))
    return [Crop(outer.image, box, outer.depth + 1) for box in boxes]


def _starts(first: int, room: int, count: int) -> list[int]:
    return sorted({first + room * index // max(count - 1, 1) for index in range(count)})
