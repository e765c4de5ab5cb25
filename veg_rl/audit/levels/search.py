"""The survey of one item: the probe on a bank of crops, with no rollout. It never sees a gold box.

The best of many readings flatters, so each crop is also read for a wrong answer. That needs no new image,
and shows what the same search finds by luck.
"""

import math
import random
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from statistics import median
from typing import Any, Literal, NamedTuple

from veg_rl.agent.dialect import CallSyntax, Dialect
from veg_rl.agent.prompts import as_answers
from veg_rl.agent.rollout import always, calls_at, observed, rollout
from veg_rl.agent.tasks import Task, together
from veg_rl.audit.levels.probe import Probe, guess, read
from veg_rl.data.shuffling import refers_to_others
from veg_rl.errors import ItemFailed
from veg_rl.images import Box, Grid, Size
from veg_rl.nouns import Question, Reading, Sample, Trajectory
from veg_rl.protocol import is_exact
from veg_rl.seeds import seed_for
from veg_rl.settings.audit import Thresholds

# Parts across and down. The second set is for a region that has too few cells for the first.
_SPLITS = ((2, 2), (1, 3), (3, 1)), ((1, 2), (2, 1))
_SMALLEST = 16  # pixels a side
LEAST_MARGIN = 0.1  # a smaller lead makes no box, however rare it is by luck
# With its options hidden, such a question has many right answers.
_ABOUT_THE_OPTIONS = re.compile(
    r"\b(following|options?|choices?|statements?|of these|listed|not|except)\b|下列|以下|选项", re.IGNORECASE
)
_DRAWS = 16  # to find another item whose answer differs

# The gold text's likelihood; the gap between letters; or, with no scores, 1 if it is the model's answer.
ReadingKind = Literal["likelihood", "gap", "answer"]
Target = Literal["gold", "wrong"]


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


@dataclass(frozen=True)
class Look:
    """What the model makes of an item with one crop, or with none."""

    crop: Crop | None
    gold: float  # the reading of the gold answer
    wrong: float | None  # and of the wrong one
    answer: str | None  # its own answer to the question as it is asked
    sureness: float | None = None  # of that answer, as a gap or a likelihood; only with no crop


@dataclass(frozen=True)
class Search:
    reading: ReadingKind
    wrong: str | None  # a wrong option's letter, or another item's gold text
    looks: tuple[Look, ...]  # the first has no crop

    def leads(self, target: Target = "gold") -> list[tuple[float, Look]]:
        """By how much each crop beats both no crop and the crops that do not overlap it. Best first."""
        prior, *others = ((look, getattr(look, target)) for look in self.looks)
        found = []
        for look, value in others:
            assert look.crop is not None
            apart = [own for other, own in others if other.crop and not look.crop.overlaps(other.crop)]
            # A window in the middle overlaps all the rest, so it is held against a typical one.
            rival = max(apart, default=median(own for _, own in others))
            found.append((value - max(prior[1], rival), look))
        return sorted(found, key=lambda pair: -pair[0])

    def best(self, target: Target = "gold") -> Look:
        """The look in which that answer reads highest."""
        return max(self.looks, key=lambda look: getattr(look, target))


@dataclass(frozen=True)
class Searcher:
    dialect: Dialect
    sample: Sample
    wrong: str | None
    model: Mapping[str, Any]  # as its backend describes it
    by_letters: bool = False  # even where the text could be read

    @property
    def reading(self) -> ReadingKind:
        """The text finds the evidence far more often than the letters do, so it is used where it can be."""
        question = self.sample.question
        if is_exact(self.model) and stands_alone(question) and not self.by_letters:
            return "likelihood"
        return "gap" if question.options and self.model.get("scores") != "none" else "answer"

    def search(self, depth: int, thresholds: Thresholds) -> Task[Search]:
        """From coarse to fine, until the model is right with no crop, or because of one."""
        sample, syntax = self.sample, self.dialect.call
        search = Search(self.reading, self.wrong, ((yield from self.look(None)),))
        knows = is_sure(sample, search.looks[0], thresholds) and is_right(sample, search.looks[0].answer)
        crops = [] if knows else first_crops(syntax, sample.question)
        while crops:
            looks = yield from together(map(self.look, crops))
            search = replace(search, looks=(*search.looks, *looks))
            if crops[0].depth == 1 and self._answers_only_in_letters(search, thresholds):
                return (yield from replace(self, by_letters=True).search(depth, thresholds))
            lead, leader = search.leads()[0]
            if crops[0].depth == depth or (lead > LEAST_MARGIN and is_right(sample, leader.answer)):
                break
            outer, _ = max(zip(crops, looks, strict=True), key=lambda pair: pair[1].gold)
            crops = crops_inside(outer, syntax, sample.question)
        return search

    def _answers_only_in_letters(self, search: Search, thresholds: Thresholds) -> bool:
        """A model that was trained on multiple choice may give no option's text any probability."""
        values = (value or 0 for look in search.looks for value in (look.gold, look.wrong))
        hidden = search.reading == "likelihood" and not self.sample.free_text
        return hidden and max(values) < thresholds.epsilon_text

    def look(self, crop: Crop | None) -> Task[Look]:
        at = Trajectory()
        if crop is not None:
            called = calls_at(self.dialect, self.sample.question, [crop.box], image=crop.image)
            at = yield from observed(self.dialect, called)
        if self.reading == "answer":
            return (yield from self._by_answer(crop, at))
        if self.sample.free_text:
            values = yield from self._likelihoods(at)
            return Look(crop, *values, *(yield from self._own_answer(at, how_sure=crop is None)))
        question = self.sample.question
        (letters,) = yield from Probe(self.dialect, question, at).readings([at])
        if letters is None:
            raise ItemFailed("the server listed none of the options' letters")
        if self.reading == "likelihood":
            values = yield from self._likelihoods(at)
        else:
            wrong = None if self.wrong is None else letters.gap(question.letters.index(self.wrong))
            values = letters.gap(self.sample.gold), wrong
        sureness = letters.gap(letters.leader) if crop is None else None
        return Look(crop, *values, question.letters[letters.leader], sureness)

    def _likelihoods(self, at: Trajectory) -> Task[tuple[float, float | None]]:
        """Of the gold text and of the wrong one, with any options hidden."""
        question = self.sample.question
        slot = Probe(self.dialect, replace(question, options=()), at).slot(at)
        texts = [question.spelt(answer) for answer in (self.sample.answer, self.wrong) if answer]
        found = yield from together(read(as_answers(self.dialect, text), [slot]) for text in texts)
        gold, *wrong = (_likelihood(reading) for (reading,) in found)
        return gold, next(iter(wrong), None)

    def _own_answer(self, at: Trajectory, *, how_sure: bool) -> Task[tuple[str | None, float | None]]:
        question = self.sample.question
        if not how_sure:
            return (yield from self._said(at)), None
        own = yield from guess(self.dialect, question, Probe(self.dialect, question, at).slot(at))
        return (own.answer, math.exp(own.logprob / own.length)) if own else (None, None)

    def _by_answer(self, crop: Crop | None, at: Trajectory) -> Task[Look]:
        """With no scores there is no telling how sure the model is, so a right answer counts as sure."""
        answer = yield from self._said(at)
        wrong = None if self.wrong is None else gives(self.sample, self.wrong, answer)
        values = float(is_right(self.sample, answer)), None if wrong is None else float(wrong)
        return Look(crop, *values, answer, 1.0 if crop is None else None)

    def _said(self, at: Trajectory) -> Task[str | None]:
        """The greedy answer. A server that cannot be made to answer at once is asked in the usual way."""
        greedy = self.dialect.with_settings(temperature=0, presence_penalty=0)
        forced = self.model.get("continues", True)
        # Otherwise the model could look for itself, and the answer would not be due to this crop.
        tool = forced or bool(at.calls)
        greedy = greedy if forced else greedy.with_settings(max_calls=1)
        question, hook = self.sample.question, always if forced else None
        return (yield from rollout(greedy, question, 0, tool=tool, start=at, must_answer=hook)).answer


def _likelihood(reading: Reading | None) -> float:
    if reading is None:
        raise ItemFailed("the answer's text could not be scored")
    return reading.gap(0)


def stands_alone(question: Question) -> bool:
    """Whether it can be asked with its options hidden."""
    return not question.options or not (
        refers_to_others(question) or _ABOUT_THE_OPTIONS.search(question.text)
    )


def is_right(sample: Sample, answer: str | None) -> bool:
    return sample.solved_by(Trajectory(answer=answer))


def gives(sample: Sample, wrong: str, answer: str | None) -> bool:
    """Whether `answer` is that wrong one."""
    return is_right(replace(sample, answer=wrong, other_answers=()), answer)


def is_sure(sample: Sample, prior: Look, thresholds: Thresholds) -> bool:
    """Whether the model is sure of its own answer with no crop."""
    return thresholds.of(free_text=sample.free_text).saturated(prior.sureness or 0.0)


def wrong_answers(samples: Sequence[Sample], seed: int) -> dict[str, str]:
    """For each item that has one, a wrong option, or the gold text of another item.

    That item has the same question if possible, because an answer of the right form gains most by luck.
    """
    by_question: dict[str | None, list[str]] = defaultdict(list)
    for sample in sorted((s for s in samples if s.free_text), key=lambda sample: sample.id):
        by_question[sample.question.text].append(sample.answer)
        by_question[None].append(sample.answer)
    found = {}
    for sample in samples:
        rng, question = random.Random(seed_for(seed, sample.id, "wrong answer")), sample.question
        if sample.free_text:
            drawn = (rng.choice(by_question[key]) for key in (question.text, None) for _ in range(_DRAWS))
            wrong = next((text for text in drawn if not is_right(sample, text)), None)
        else:
            options = zip(question.letters, question.options, strict=True)
            others = [letter for letter, text in options if text != question.options[sample.gold]]
            wrong = rng.choice(others) if others else None
        if wrong is not None:
            found[sample.id] = wrong
    return found


def cost_of(samples: Sequence[Sample], dialect: Dialect, depth: int) -> str:
    """What a survey of these items will take, before it starts."""
    first = deepest = 0
    for question in (sample.question for sample in samples):
        crops = first_crops(dialect.call, question)
        first += len(crops)
        for _ in range(depth):
            deepest += len(crops)
            crops = crops_inside(crops[0], dialect.call, question) if crops else []
    finer = f", and about {deepest:,} if every search goes to its finest" * (deepest > first)
    return (
        f"Surveying {len(samples):,} items. Each is read with no crop. Those that the model does not know "
        f"are read with crops too: {first:,} crops if it knows none{finer}."
    )
