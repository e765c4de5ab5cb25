"""A lesson is a scripted conversation. The rollout loop and the encoder turn it into training tokens."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from veg_rl.agent.dialect import Dialect
from veg_rl.agent.prompts import answer_slot, as_answers, conversation
from veg_rl.agent.rollout import reciting, rollout
from veg_rl.agent.tasks import Task
from veg_rl.backends.hf.shared.prefixes import common_length
from veg_rl.backends.tokens.encoding import Encoded, Encoder
from veg_rl.errors import ItemFailed
from veg_rl.nouns import Question, Trajectory, Turn
from veg_rl.rewards.episodes.branching import coordinates_in


@dataclass(frozen=True)
class Lesson:
    question: Question
    turns: tuple[str, ...] = ()
    answer: str | None = None  # a letter or free text, said in one more turn, in the dialect's form
    reasoning: str = ""  # before that answer
    tool: bool = True
    untaught: Collection[int] = ()  # turns that are only context, such as a call that misses
    # Answers to teach at the answer slot, by probe point. The loss mask leaves out the answer's
    # prefix, so these do not teach the model to stop there.
    readings: Mapping[int, str] = field(default_factory=dict)

    def taught_turns(self, trajectory: Trajectory) -> list[int]:
        left_out = {*self.untaught, *(call.turn for call in trajectory.calls if call.malformed)}
        return [index for index in range(len(trajectory.turns)) if index not in left_out]


@dataclass(frozen=True)
class Passage:
    row: Encoded
    weights: dict[int, float]  # of the tokens that get a loss, by their place in the row


def act_out(dialect: Dialect, lesson: Lesson) -> Task[Trajectory]:
    """Replay the lesson through the rollout loop, which adds the observations."""
    lines, form = list(lesson.turns), dialect.answer
    if lesson.answer is not None:
        lead = form.lead if lines and dialect.observation.role == "assistant" else ""
        lines.append(lesson.reasoning + lead + form.prefix + _after_prefix(dialect, lesson.answer))
    if dialect.call.stop and lesson.tool:
        lines = ["".join(line.partition(dialect.call.close)[:2]) for line in lines]
    trajectory = yield from reciting(rollout(dialect, lesson.question, 0, tool=lesson.tool), lines)
    if (said := len(trajectory.turns)) < len(lines):
        raise ItemFailed(f"turn {said} of {len(lines)} ends the rollout ({trajectory.ending})")
    return replace(trajectory, turns=trajectory.turns[: len(lines)])


def passages(
    dialect: Dialect,
    encoder: Encoder,
    lesson: Lesson,
    trajectory: Trajectory,
    answer_weight: float,
    *,
    keep_reasoning: bool = False,
) -> Iterator[Passage]:
    """The training sequences of a lesson: its rollout, then one for each of its readings.

    To `keep_reasoning`, only coordinates and answers are taught, so the model begins its turns as before.
    """
    turns = (_as_sampled(dialect, encoder, turn.text, index) for index, turn in enumerate(trajectory.turns))
    trajectory = replace(trajectory, turns=tuple(turns))
    if taught := lesson.taught_turns(trajectory):
        said = replace(trajectory, calls=trajectory.calls[: trajectory.turn_starts[-1]])
        row = encoder.encode(conversation(dialect, lesson.question, said, tool=lesson.tool))
        weights = {token: 1.0 for index in taught for token in row.sampled[index]}
        if keep_reasoning:
            aims = (coordinates_in(dialect, encoder, row, row.sampled[index]) for index in taught)
            weights = {token: 1.0 for own in aims for token in own}
        if lesson.answer is not None:
            opening = trajectory.turns[-1].text.removesuffix(_after_prefix(dialect, lesson.answer))
            weights |= _of_answer(dialect, encoder, opening, lesson.answer, row.sampled[-1], answer_weight)
        yield Passage(row, weights)

    for seen, answer in lesson.readings.items():
        so_far = conversation(dialect, lesson.question, trajectory.until(seen), tool=lesson.tool)
        context, (tail,) = encoder.branch(answer_slot(dialect, so_far), [_after_prefix(dialect, answer)])
        ids = (*context.ids, *tail, encoder.closing_id)
        span = range(len(context.ids), len(ids))
        weights = dict.fromkeys(span, 1.0) | _of_answer(dialect, encoder, "", answer, span, answer_weight)
        yield Passage(Encoded(ids, context.views), weights)


def _of_answer(
    dialect: Dialect, encoder: Encoder, opening: str, answer: str, span: range, weight: float
) -> dict[int, float]:
    """Split `weight` equally over the answer's tokens, in a span that begins with `opening`.

    If each token got the full weight, long answers would outweigh the few tokens that say where to look.
    """
    before, through = (
        np.array(encoder.as_sampled(text, opens=False, closes=False).token_ids)
        for text in (opening, opening + as_answers(dialect, answer)[0])
    )
    tokens = span[:-1][common_length(before, through) : len(through)]
    return {token: weight / len(tokens) for token in tokens}


def _after_prefix(dialect: Dialect, answer: str) -> str:
    return as_answers(dialect, answer)[0] + dialect.answer.suffix


def _as_sampled(dialect: Dialect, encoder: Encoder, text: str, index: int) -> Turn:
    opens = index == 0 or dialect.observation.role != "assistant"
    stopped = dialect.call.stop and text.endswith(dialect.call.close)
    turn = encoder.as_sampled(encoder.spaced(text, dialect.reasoning), opens=opens, closes=not stopped)
    if (length := len(turn.token_ids or ())) > (limit := dialect.limits.max_turn_tokens):
        raise ItemFailed(f"turn {index + 1} has {length} tokens, and the dialect allows {limit}")
    return turn
