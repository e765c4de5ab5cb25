"""The vocabulary.

A `Sample` is a `Question` with its gold answer. A rollout of the question is a `Trajectory` of `Turn`s
and `Call`s. The probe takes a `Reading` at each probe point of it, and the readings put it in a `Group`.
Point 0 is just after the question, and point i is just after observation i.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from string import ascii_uppercase
from typing import Any

from veg_rl.images import Box, Photo, View
from veg_rl.matching import matches
from veg_rl.metrics import METRICS, Metric


@dataclass(frozen=True)
class Question:
    """All that a model may see. Code that takes a Question cannot know the answer."""

    photo: Photo  # its only image, or its first
    text: str
    options: tuple[str, ...] = ()  # none for a free-text question
    more_photos: tuple[Photo, ...] = ()
    video: bool = False  # the images are the frames of one video

    @property
    def photos(self) -> tuple[Photo, ...]:
        return self.photo, *self.more_photos

    @property
    def letters(self) -> tuple[str, ...]:
        return tuple(ascii_uppercase[: len(self.options)])

    def spelt(self, answer: str) -> str:
        """The text of the option with that letter. Any other answer is its own text."""
        return dict(zip(self.letters, self.options, strict=True)).get(answer, answer)


class Need(StrEnum):
    """What a survey found that an item needs."""

    NONE = "none"  # the model is sure and right with no crop
    CROP = "crop"
    UNKNOWN = "unknown"  # no crop was seen to help


@dataclass(frozen=True)
class Sample:
    id: str
    question: Question
    answer: str  # the gold letter, or the gold text of a free-text question
    boxes: tuple[Box, ...] = ()  # where the evidence is
    category: str | None = None
    subcategory: str | None = None  # a finer split that a benchmark's own score needs
    # The row's other fields, for a user's reward function. They are no part of the item, nor of its record.
    columns: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    cluster: str | None = None  # items that share it, such as one shop's receipts, are not independent
    answer_boxes: tuple[Box, ...] = ()  # every place that shows the answer, if any one of them would do
    box_image: int = 0  # the index of the image that the boxes lie in
    other_answers: tuple[str, ...] = ()  # of free text: also right, though readings score only `answer`
    need: Need | None = None  # None if it was not surveyed
    # The crops that a survey found to help, best first. They stand in for gold boxes when an aim is scored.
    good_crops: tuple[Box, ...] = ()
    metric: Metric | None = None  # of free text
    votes: tuple[int, ...] = ()  # how many annotators gave each of the `answers`, if any gave the same

    @property
    def boxed_photo(self) -> Photo:
        return self.question.photos[self.box_image]

    @property
    def unit(self) -> str:
        """What intervals resample and splits keep whole: its cluster, or else its image."""
        return self.question.photo.digest if self.cluster is None else f"cluster {self.cluster}"

    @property
    def free_text(self) -> bool:
        return not self.question.options

    @property
    def answers(self) -> tuple[str, ...]:
        return self.answer, *self.other_answers

    @property
    def annotations(self) -> tuple[str, ...]:
        """Each answer, as often as it was given."""
        votes = self.votes or [1] * len(self.answers)
        return tuple(answer for answer, count in zip(self.answers, votes, strict=True) for _ in range(count))

    @property
    def gold(self) -> int:
        """The index of the right answer among those that a reading scores."""
        return 0 if self.free_text else self.question.letters.index(self.answer)

    def solved_by(self, trajectory: "Trajectory", accepted: Collection[str] = ()) -> bool:
        """By matching, by a full score of its metric, or because a judge has `accepted` that answer."""
        if trajectory.answer is None or not self.free_text:
            return trajectory.answer == self.answer
        if trajectory.answer in accepted or self.score(trajectory) == 1:
            return True
        # Among ten annotators, one often gives a stray answer.
        agreed = [self.answer, *(own for own in self.other_answers if self.annotations.count(own) > 1)]
        golds = agreed if self.metric == "vqa" else self.answers
        return any(matches(trajectory.answer, gold) for gold in golds)

    def score(self, trajectory: "Trajectory") -> float | None:
        """By its metric, if it has one."""
        if self.metric is None:
            return None
        return METRICS[self.metric](trajectory.answer, self.annotations) if trajectory.answer else 0.0


@dataclass(frozen=True)
class Turn:
    """What the assistant said. `token_ids` are the tokens as sampled; None if we wrote any of the text."""

    text: str
    token_ids: tuple[int, ...] | None = None
    ran_on: bool = False  # the tokens go on past the text, and the rest are in no later context


@dataclass(frozen=True)
class Call:
    """One attempt to use a tool, as the loop recorded it. A turn may hold several."""

    turn: int
    box: Box | None = None  # the region requested, whatever was returned; None if a program's is unknown
    views: tuple[View, ...] = ()  # of the region that the tool was given
    error: str | None = None  # what the model was told instead, if the call was malformed or the tool failed
    dropped: bool = False  # the observation did not fit the token budget, so the model never saw it
    program: str | None = None  # in a dialect that calls by writing code
    printed: str | None = None  # the text that the tool returned in place of the views
    returned: tuple[View, ...] = ()  # the images that it returned in place of the views
    tool: str | None = None  # its name, unless it is the dialect's own tool
    photos: tuple[int, ...] = (0,)  # which of the question's images were requested, whatever was returned
    arguments: str | None = None  # as JSON, for a tool that takes no region
    tool_failed: bool = False  # the call was well formed, and the `error` is the tool's

    @property
    def shown(self) -> tuple[View, ...]:
        """The images that the model got."""
        return self.returned or (self.views if self.printed is None and self.error is None else ())

    @property
    def malformed(self) -> bool:
        return self.error is not None and not self.tool_failed

    @property
    def passed_through(self) -> bool:
        """Its tool has no counterfactual, so no intervention changes what it returned."""
        return self.arguments is not None and self.error is None

    @property
    def unlocated(self) -> bool:
        """A program returned an image, and where it was cut from is unknown."""
        return bool(self.views) and self.box is None


class Ending(StrEnum):
    ANSWERED = "answered"
    CALL_LIMIT = "call_limit"  # HitMax: it asked for a call that its budget did not allow
    TOKEN_LIMIT = "token_limit"
    NO_ANSWER = "no_answer"  # it stopped, and no answer could be parsed


@dataclass(frozen=True)
class Trajectory:
    turns: tuple[Turn, ...] = ()
    calls: tuple[Call, ...] = ()
    ending: Ending | None = None  # None while it is under way
    answer: str | None = None

    @property
    def seen(self) -> int:
        """The number of the last point. Dropped calls come last, and have none."""
        return sum(not call.dropped for call in self.calls)

    @property
    def turn_starts(self) -> list[int]:
        """The point at which each turn began."""
        return [sum(call.turn < turn for call in self.calls) for turn in range(len(self.turns))]

    def until(self, checkpoint: int) -> "Trajectory":
        """As it stood at that probe point, with nothing that was generated later."""
        calls = self.calls[:checkpoint]
        return Trajectory(self.turns[: calls[-1].turn + 1] if calls else (), calls)


@dataclass(frozen=True)
class Reading:
    """The log-probability of each option's letter at the answer slot, over the whole vocabulary.

    For free text it holds one value: the mean log-probability of the gold answer's tokens.
    """

    logprobs: tuple[float, ...]
    bounded: tuple[int, ...] = ()  # options that a server did not list, whose values are upper bounds

    @property
    def mass(self) -> float:
        """How much of the model's probability is known to lie on the options at all."""
        return min(1.0, sum(math.exp(v) for i, v in enumerate(self.logprobs) if i not in self.bounded))

    @property
    def slack(self) -> float:
        """The most by which the bounds can have moved the gap."""
        return min(2.0, 2 * sum(self.probabilities[index] for index in self.bounded))

    @property
    def probabilities(self) -> list[float]:
        """The softmax over the options alone."""
        top = max(self.logprobs)
        weights = [math.exp(logprob - top) for logprob in self.logprobs]
        total = sum(weights)
        return [weight / total for weight in weights]

    @property
    def leader(self) -> int:
        return self.logprobs.index(max(self.logprobs))

    @property
    def margin(self) -> float:
        """How firmly it is held, in nats: the best option's lead, or the gold text's surprise."""
        if len(self.logprobs) == 1:
            return -self.logprobs[0]
        second, best = sorted(self.logprobs)[-2:]
        return best - second

    def gap(self, gold: int) -> float:
        """g = P(gold) - max P(wrong option), in [-1, 1]. For free text, the likelihood, in [0, 1]."""
        if len(self.logprobs) == 1:
            return math.exp(self.logprobs[0])
        others = self.probabilities
        return others.pop(gold) - max(others)

    def scaled(self, factor: float) -> "Reading":
        """The same preferences, held more or less firmly. Its `mass` means nothing."""
        return Reading(tuple(factor * logprob for logprob in self.logprobs), self.bounded)


class Group(StrEnum):
    NO_CALL = "no_call"
    MODE1 = "mode1"  # Calling Without Looking
    MODE2 = "mode2"  # Looking Without Planning
    CALIBRATED = "calibrated"
    UNSCORED = "unscored"
