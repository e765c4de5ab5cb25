"""The gate's inputs. No type here can hold a gold answer, or anything derived from one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Literal, NamedTuple, Self

from veg_rl.agent.dialect import Dialect
from veg_rl.agent.prompts import as_answers
from veg_rl.agent.tools import tool_of
from veg_rl.audit.levels.probe import Guess
from veg_rl.images import Box, Size
from veg_rl.matching import matches
from veg_rl.nouns import Call, Question, Reading

Kind = Literal["options", "free_text"]
KIND_NAMES = {"options": "questions with options", "free_text": "free-text questions"}
_ROUNDING = 1e-7  # of a float32 probability


def kind_of(question: Question) -> Kind:
    return "options" if question.options else "free_text"


@dataclass(frozen=True)
class Belief:
    """What the model would answer now, and how confidently."""

    kind: Kind
    answer: str
    text: str  # the answer as it follows the answer prefix
    top: float
    margin: float  # in nats
    entropy: float
    mass: float = 1.0  # the total probability of the options' letters
    tokens: int = 1  # how many were generated to take the reading

    @classmethod
    def of_letters(cls, dialect: Dialect, reading: Reading) -> Self:
        if len(reading.logprobs) < 2:
            raise TypeError("an audit reads free text as the gold answer's likelihood, which no gate may see")
        letter, shares = ascii_uppercase[reading.leader], reading.probabilities
        text = as_answers(dialect, letter)[0] + dialect.answer.suffix
        entropy = -sum(p * math.log(p) for p in shares if p) / math.log(len(shares))
        return cls("options", letter, text, max(shares), reading.margin, entropy, reading.mass)

    @classmethod
    def of_guess(cls, own: Guess) -> Self:
        """For free text: the margin is the answer's log-odds, and the entropy is its mean token surprisal."""
        top = math.exp(min(own.logprob, 0))
        margin = own.logprob - math.log(max(1 - top, _ROUNDING))
        entropy = -own.logprob / own.length
        return cls("free_text", own.answer, own.text, top, margin, entropy, 1, own.generated)

    def agrees_with(self, other: Self) -> bool:
        return matches(self.answer, other.answer)


class Features(NamedTuple):
    top: float
    margin: float
    entropy: float
    top_change: float
    margin_change: float
    entropy_change: float
    answer_changed: float
    calls: float
    overlap: float  # the largest share of the last box that an earlier box covered
    pixels: float  # of the image as it is shown


@dataclass(frozen=True)
class Situation:
    """A rollout just before one of its turns."""

    belief: Belief
    previous: Belief  # before the last turn; at the start, the same
    calls: int
    boxes: tuple[Box, ...]
    shown: Size

    @classmethod
    def of(
        cls, dialect: Dialect, size: Size, calls: Sequence[Call], beliefs: Sequence[Belief | None]
    ) -> Self | None:
        """`beliefs` ends with the present one. None if that, or the one before it, could not be read."""
        previous, belief = beliefs[-2:][0], beliefs[-1]
        if belief is None or previous is None:
            return None
        # Only the sandbox knows where a program cropped, and the proxy cannot see the sandbox.
        located = [] if tool_of(dialect).runs_code else [call for call in calls if call.box]
        boxes = tuple(call.box for call in located if call.box and call.photos == located[-1].photos)
        return cls(belief, previous, len(calls), boxes, dialect.images.overview.fit(size))

    @property
    def features(self) -> Features:
        now, before = self.belief, self.previous
        return Features(
            now.top,
            now.margin,
            now.entropy,
            now.top - before.top,
            now.margin - before.margin,
            now.entropy - before.entropy,
            not now.agrees_with(before),
            self.calls,
            max((self.boxes[-1].overlap(box) for box in self.boxes[:-1]), default=0),
            self.shown.area,
        )
