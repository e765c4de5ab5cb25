"""The step-level intervention: read the model's answer at each probe point, with real and swapped crops."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from veg_rl.agent.answers import parse_answer
from veg_rl.agent.dialect import Dialect
from veg_rl.agent.prompts import answer_slot, as_answers, conversation
from veg_rl.agent.rollout import FORCED_TOKENS
from veg_rl.agent.tasks import Task, ask, together
from veg_rl.audit.levels.counterfactuals import overlap, swapped_calls
from veg_rl.errors import ItemFailed
from veg_rl.images import View
from veg_rl.nouns import Call, Question, Reading, Trajectory
from veg_rl.protocol import Conversation, Decoding, Generate, Score, Scores
from veg_rl.seeds import seed_for


@dataclass(frozen=True)
class Counterfactual:
    views: tuple[View, ...]
    overlap: float | None  # the share of the real box that it covers, if that box is known
    reading: Reading | None
    printed: str | None = None  # as in a `Call`
    returned: tuple[View, ...] = ()


@dataclass(frozen=True)
class Guess:
    text: str  # the greedy reply, after the answer prefix
    answer: str
    logprob: float  # of the reply up to the end of the answer
    length: int  # of that part, in tokens
    generated: int  # tokens in the whole reply


@dataclass(frozen=True)
class Evidence:
    """Raw readings of one trajectory, with no threshold. One that a server could not give is None."""

    readings: tuple[Reading | None, ...]  # at point 0, then after each observation
    counterfactuals: tuple[tuple[Counterfactual, ...], ...]  # for each observation; empty if it has none
    guesses: tuple[Guess | None, ...] = ()  # for free text, the model's own answer at each point
    look_alikes: tuple[tuple[Counterfactual, ...], ...] = ()  # if asked for: one or none for each observation

    @property
    def all_readings(self) -> list[Reading | None]:
        """Those that the groups rest on, so not the look-alikes'."""
        return [*self.readings, *(swap.reading for swaps in self.counterfactuals for swap in swaps)]

    def scaled(self, factor: float) -> "Evidence":
        def scale(swap: Counterfactual) -> Counterfactual:
            return replace(swap, reading=swap.reading and swap.reading.scaled(factor))

        readings = tuple(reading and reading.scaled(factor) for reading in self.readings)
        random, alike = (
            tuple(tuple(map(scale, own)) for own in kind) for kind in (self.counterfactuals, self.look_alikes)
        )
        return Evidence(readings, random, self.guesses, alike)


def read(answers: tuple[str, ...], slots: Sequence[Conversation]) -> Task[list[Reading | None]]:
    """One reading for each conversation that ends at the answer slot. With no answers, each is missing."""
    if not answers:
        return [None] * len(slots)
    replies = yield from ask([Score(slot, answers) for slot in slots])
    return [_reading(reply) for reply in replies]


def _reading(scores: Scores) -> Reading | None:
    if not all(map(math.isfinite, scores.logprobs)):
        raise ItemFailed("the model's scores are not finite")
    if len(scores.logprobs) == 1:  # free text
        return Reading((scores.logprobs[0] / scores.lengths[0],)) if scores.lengths else None
    return Reading(scores.logprobs, scores.bounded) if scores.logprobs else None


@dataclass(frozen=True)
class Probe:
    """Takes a trajectory's readings, by scoring the options' letters or a free-text answer's `text`."""

    dialect: Dialect
    question: Question
    trajectory: Trajectory
    text: str | None = None

    @property
    def points(self) -> list[Trajectory]:
        """The trajectory as it stood at each probe point."""
        return [self.trajectory.until(index) for index in range(self.trajectory.seen + 1)]

    def slot(self, at: Trajectory) -> Conversation:
        return answer_slot(self.dialect, conversation(self.dialect, self.question, at))

    def everything(self, count: int, seed: int) -> Task[Evidence]:
        """The real and the counterfactual readings, requested in one batch."""
        real, swapped = yield from together([self.real_readings(), self.counterfactuals(count, seed)])
        return replace(swapped, readings=real.readings)

    def real_readings(self) -> Task[Evidence]:
        """Take a reading at every probe point, with no counterfactuals."""
        readings = yield from self.readings(self.points)
        return Evidence(tuple(readings), ((),) * self.trajectory.seen)

    def counterfactuals(self, count: int, seed: int, only: Collection[int] | None = None) -> Task[Evidence]:
        """Read after each call, or `only` these, with `count` other crops in place of its own."""
        points = self.points[1:]
        chosen = [index for index in range(len(points)) if only is None or index in only]
        drawn = yield from together(
            swapped_calls(points[i].calls[-1], count, seed_for(seed, i + 1), self.dialect, self.question)
            for i in chosen
        )
        swaps = dict(zip(chosen, drawn, strict=True))
        return Evidence((), (yield from self.after_swaps([swaps.get(i, []) for i in range(len(points))])))

    def after_swaps(self, swaps: Sequence[Sequence[Call]]) -> Task[tuple[tuple[Counterfactual, ...], ...]]:
        """For each call, read after each of its `swaps` in place of it."""
        pairs = list(zip(self.points[1:], swaps, strict=True))
        branches = [replace(at, calls=(*at.calls[:-1], swap)) for at, own in pairs for swap in own]
        readings = iter((yield from self.readings(branches)) if branches else ())

        def counterfactual(real: Call, swap: Call) -> Counterfactual:
            shared = None if real.unlocated else overlap(real, swap.views)
            return Counterfactual(swap.views, shared, next(readings), swap.printed, swap.returned)

        return tuple(tuple(counterfactual(at.calls[-1], swap) for swap in own) for at, own in pairs)

    def readings(self, trajectories: Sequence[Trajectory]) -> Task[list[Reading | None]]:
        answers = as_answers(self.dialect, *(self.question.letters if self.text is None else [self.text]))
        return read(answers, list(map(self.slot, trajectories)))


def guess(
    dialect: Dialect, question: Question, slot: Conversation, kind: type[Generate] = Generate
) -> Task[Guess | None]:
    """None if no whole answer comes, or if the backend cannot score it."""
    (reply,) = yield from ask([kind(slot, Decoding(), 0, FORCED_TOKENS)])
    if (found := find_answer(dialect, question, reply.text, finished=reply.finished)) is None:
        return None
    text, answer, spelt = found
    (scores,) = yield from ask([Score(slot, (spelt,))])
    if not scores.lengths:
        return None
    (length,) = scores.lengths
    return Guess(text, answer, scores.logprobs[0], length, len(reply.token_ids or ()) or length)


def find_answer(
    dialect: Dialect, question: Question, reply: str, *, finished: bool
) -> tuple[str, str, str] | None:
    """The reply up to any call, its answer, and the part to score: the reply up to the answer's end."""
    text = reply.partition(dialect.call.open)[0]
    answer = parse_answer(dialect, dialect.answer.prefix + text, question)
    if answer is None:
        return None
    before, found, after = text.partition(answer)
    cut_short = not (finished or after.strip() or text != reply)
    return None if cut_short else (text, answer, before + found)
