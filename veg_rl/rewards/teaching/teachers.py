"""Lessons from what a survey found, from an item's gold boxes, or from a recorded conversation."""

import math
import random
from dataclasses import dataclass

from veg_rl.agent.dialect import Dialect
from veg_rl.agent.tasks import Task
from veg_rl.agent.tools.tool import elsewhere
from veg_rl.agent.tools.zoom import call_at
from veg_rl.audit.levels.replay import replayed
from veg_rl.audit.store.workload import Workload
from veg_rl.errors import InputError, ItemFailed
from veg_rl.images import Box, Grid, Size
from veg_rl.nouns import Need, Sample
from veg_rl.rewards.teaching.lessons import Lesson
from veg_rl.settings.training import LessonConfig

_MISS_TRIES = 8


@dataclass(frozen=True)
class Teacher:
    """Writes lessons. Only a survey tells which items need a crop; without one, some calls are needless."""

    dialect: Dialect
    work: Workload
    config: LessonConfig

    def __post_init__(self) -> None:
        if self.work.recordings or not self.config.call_share:
            return
        source = self.work.source or "the data"
        if unplaced := next((s for s in self.work.samples if s.need is Need.CROP and not s.boxes), None):
            raise InputError(f"{source}, item {unplaced.id!r}: its `need` is crop, and it has no `boxes`")
        if not any(sample.boxes for sample in self.samples):
            raise InputError(
                f"no item of {source} has `boxes`, so no call can be taught. `veg-rl survey` finds them from "
                "the questions and answers; teach on its items.jsonl, or give --trajectories"
            )
        blind = [sample for sample in self.samples if not (sample.need or sample.boxes)]
        if len(blind) > len(self.samples) / 2:
            raise InputError(
                f"{len(blind)} of the {len(self.samples)} items of {source} have no `boxes`, so the model "
                "would learn never to call. `veg-rl survey` finds which need a crop; teach on its items.jsonl"
            )
        limit = self.dialect.limits.max_calls
        if many := next((sample for sample in self.work.samples if len(sample.boxes) > limit), None):
            raise InputError(
                f"{source}, item {many.id!r}: each of its {len(many.boxes)} `boxes` "
                f"takes a call, and the limit is {limit}; raise --max-calls"
            )

    @property
    def samples(self) -> list[Sample]:
        """An item on which no crop helped shows neither where to look nor that there is no need to."""
        return [s for s in self.work.samples if self.work.recordings or s.need is not Need.UNKNOWN]

    def lessons(self, sample: Sample, rng: random.Random) -> Task[list[Lesson]]:
        """A lesson with the tool, and sometimes one without, so that the audit's direct arm is fair."""
        lesson = (yield from self._recorded(sample)) if self.work.recordings else self._at_boxes(sample, rng)
        direct = Lesson(sample.question, answer=sample.answer, tool=False)
        return [lesson, direct] if rng.random() < self.config.direct_share else [lesson]

    def _recorded(self, sample: Sample) -> Task[Lesson]:
        """The recorded turns, under the dialect's prompt, because later rollouts will use that prompt."""
        _, trajectory = yield from replayed(self.dialect, self.work.recordings[sample.id], 0)
        if trajectory.answer is None:
            raise ItemFailed("the recording ends with no answer that can be read")
        if kept := next((call.tool for call in trajectory.calls if call.passed_through), None):
            raise ItemFailed(
                f"the result of its call of {kept} cannot be made again; give that tool as --tool"
            )
        readings = dict.fromkeys(range(trajectory.seen + 1), sample.answer)
        return Lesson(sample.question, tuple(turn.text for turn in trajectory.turns), readings=readings)

    def _at_boxes(self, sample: Sample, rng: random.Random) -> Lesson:
        dialect, config, photo = self.dialect, self.config, sample.boxed_photo
        grid = dialect.call.cells
        if sample.need:  # a survey's box is the very crop that was seen to help
            crops = list(sample.boxes) if sample.need is Need.CROP else []
        else:
            boxes = sample.boxes if rng.random() < config.call_share else ()
            crops = [crop_around(box, photo.size, grid, config, rng) for box in boxes]
        misses: list[Box] = []
        if 0 < len(crops) < dialect.limits.max_calls and rng.random() < config.miss_share:
            tries = (elsewhere(crops[0], photo.size, rng.getrandbits(32), grid) for _ in range(_MISS_TRIES))
            shown = (*sample.boxes, *sample.answer_boxes)
            misses = [crop for crop in tries if not any(box.overlap(crop) for box in shown)][:1]
        turns = tuple(
            call_at(dialect, sample.question, crop, 0, image=sample.box_image)[0]
            for crop in (*misses, *crops)
        )
        # The last turn teaches the last reading. Before a crop that is needed, the gold answer is a guess.
        readings = dict.fromkeys(() if sample.need else range(len(turns)), sample.answer)
        return Lesson(sample.question, turns, sample.answer, untaught=range(len(misses)), readings=readings)


def crop_around(box: Box, within: Size, grid: Grid | None, config: LessonConfig, rng: random.Random) -> Box:
    """A crop that holds the box and its margin, with a random offset."""
    low, high, starts, sides = [], [], [], []
    for axis, whole in enumerate(within):
        margin = round(config.box_padding * box.size[axis])
        low.append(max(box[axis] - margin, 0))
        high.append(min(box[axis + 2] + margin, whole))
        sides.append(max(high[axis] - low[axis], math.floor(config.min_crop[axis] * whole)))
        slack = sides[axis] - (high[axis] - low[axis])
        start = low[axis] - round(slack * (1 + config.box_jitter * rng.uniform(-1, 1)) / 2)
        starts.append(min(max(start, 0), whole - sides[axis]))
    if grid is None:
        return Box(starts[0], starts[1], starts[0] + sides[0], starts[1] + sides[1])
    # Whole cells give a margin of their own, so it only chooses among them, and never adds one.
    cells, padded = grid.around(box, within), Box(*low, *high)
    least = (math.floor(share * whole) for share, whole in zip(config.min_crop, within, strict=True))
    placements = grid.placements(Size(*map(max, least, cells.size)), within)
    for wanted in (cells, padded):
        most = max(map(wanted.overlap, placements)) - 1 / min(wanted.size)  # edges may differ by a pixel
        placements = [crop for crop in placements if wanted.overlap(crop) >= most]
    return min(placements, key=lambda crop: math.dist(crop[:2], starts))
