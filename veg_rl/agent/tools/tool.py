"""What every tool has in common. A call's counterfactual is the same tool, run on another region."""

import random
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from veg_rl.agent.dialect import Dialect
from veg_rl.agent.tasks import Task
from veg_rl.images import Box, Grid, Size, View
from veg_rl.nouns import Call, Question


@dataclass(frozen=True)
class Attempt:
    """A call as the model wrote it, with what is needed to run it."""

    dialect: Dialect
    question: Question
    earlier: Sequence[Call]
    text: str  # what follows the opening tag
    turn: int
    seed: int
    arguments: Any = None  # of a named tool, parsed from the text


class Tool(ABC):
    """A call runs in two steps, `locate` and `observe`. An intervention replaces the region between them."""

    runs_code = False  # if so, it needs the sandbox, and the user's permission

    @abstractmethod
    def locate(self, attempt: Attempt) -> Task[Call]:
        """The call, with views of the region that it asks for. It may raise `MalformedCall`."""

    def observe(self, call: Call, dialect: Dialect) -> Task[Call]:
        """Add what the tool returns for the call's views. By default it returns the views themselves."""
        yield from ()
        return call

    def move(self, call: Call, question: Question, dialect: Dialect, seed: int) -> tuple[View, ...]:
        """Views that could stand in for the call's. By default each is another box of the same size."""
        grid = dialect.call.grid
        return tuple(
            replace(v, box=elsewhere(v.box, v.photo.size, seed, grid), made=None) for v in call.views
        )


def elsewhere(box: Box, within: Size, seed: int, grid: Grid | None = None) -> Box:
    """A box of the same size, drawn evenly from the placements that overlap `box` least."""
    rng = random.Random(seed)
    if grid:
        placements = grid.placements(box.size, within)
        # Neighbouring cells may share a line of pixels, which does not count as overlap.
        allowed = min(map(box.overlap, placements)) + 1 / min(box.size)
        return rng.choice([other for other in placements if box.overlap(other) <= allowed])
    width, height = box.size
    xs, ys = range(within.width - width + 1), range(within.height - height + 1)
    above, below = ys[: max(0, box.y1 - height + 1)], ys[box.y2 :]
    left, right = xs[: max(0, box.x1 - width + 1)], xs[box.x2 :]
    between = xs[len(left) : box.x2]
    clear = [(left, ys), (right, ys), (between, above), (between, below)]
    counts = [len(columns) * len(rows) for columns, rows in clear]
    if any(counts):
        ((columns, rows),) = rng.choices(clear, counts)
        x, y = rng.choice(columns), rng.choice(rows)
        return Box(x, y, x + width, y + height)

    # Overlap shrinks with distance along each axis, so the least is in a corner.
    corners = [Box(x, y, x + width, y + height) for x in (xs[0], xs[-1]) for y in (ys[0], ys[-1])]
    least = min(map(box.overlap, corners))
    return rng.choice([corner for corner in corners if box.overlap(corner) == least])
