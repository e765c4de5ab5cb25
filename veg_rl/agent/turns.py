"""Parses a turn. Real models keep writing after a call or an answer, repeat themselves, and get cut off."""

import re
from dataclasses import dataclass

from veg_rl.agent.answers import closed_answer, parse_answer
from veg_rl.agent.calls import acts_of, find_calls, first_call_offset
from veg_rl.agent.dialect import Dialect
from veg_rl.nouns import Question


@dataclass(frozen=True)
class Act:
    text: str  # the part of the turn that stays in the conversation
    attempts: tuple[str, ...] = ()  # what follows the opening tag of each call that is to run
    answer: str | None = None
    cut_in_call: bool = False  # the token limit fell inside its only call


def read_turn(dialect: Dialect, question: Question, text: str, *, finished: bool, tool: bool) -> Act:
    """The turn counts as a call or as an answer, whichever is complete first.

    A turn that calls ends with its last call, so no reading sees an answer that was written before the crop.
    """
    syntax, tags = dialect.call, dialect.reasoning
    said = text
    if not finished and dialect.observation.role != "assistant":  # such a dialect calls while it reasons
        kept = tags.blanked(text).partition(tags.open)[0]  # reasoning that was cut off is only a draft
        said = text[: len(kept)]
    start = first_call_offset(dialect, said) if tool else None
    if start is None and tool and (bare := _without_its_tags(dialect, question, said)):
        return Act(text if not text[bare.stop :].strip() else text[: bare.stop], (said[bare] + syntax.close,))
    if start is None or closed_answer(dialect, said[:start], question):
        whole = parse_answer if finished else closed_answer
        return Act(text, answer=whole(dialect, said, question))

    acts = acts_of(dialect, said)
    acts = acts[: _next_answer(dialect, question, acts, start)]
    if not finished:
        if syntax.close not in acts[start:]:
            return Act(text, cut_in_call=True)
        acts = _until_repeat(dialect, acts, start)
    attempts = find_calls(dialect, acts)
    index = 0 if syntax.per_turn == "first" else acts.count(syntax.open) - 1
    _, closed, after = attempts[-1].partition(syntax.close)
    end = len(syntax.open.join(acts.split(syntax.open)[: index + 2])) - len(after)
    return Act(text[:end] if text[end:].strip() or (closed and not finished) else text, tuple(attempts))


def _without_its_tags(dialect: Dialect, question: Question, said: str) -> slice | None:
    """A call in XML that lacks the opening tag, as Qwen3.5 sometimes writes it. vLLM runs it too."""
    function, acts = dialect.call.function, acts_of(dialect, said)
    start = acts.find("<function=") if function and function.xml else -1
    if start < 0 or closed_answer(dialect, said[:start], question):
        return None
    closing = re.compile(rf"</function>(?:\s*{re.escape(dialect.call.close)})?").search(acts, start)
    return slice(start, closing.end() if closing else len(said))


def _next_answer(dialect: Dialect, question: Question, acts: str, start: int) -> int | None:
    """Where the text that holds an answer begins, after a closed call. Calls after it are ignored."""
    syntax, at = dialect.call, start
    for attempt in acts[start:].split(syntax.open)[1:]:
        at += len(syntax.open + attempt)
        after = attempt.partition(syntax.close)[2]
        if closed_answer(dialect, after, question):
            return at - len(after)
    return None


def _until_repeat(dialect: Dialect, acts: str, start: int) -> str:
    """Drop a last call that was cut off, and calls that repeat until the token limit."""
    syntax, end, seen = dialect.call, start, set[str]()
    for attempt in acts[start:].split(syntax.open)[1:]:
        body, closed, _ = attempt.partition(syntax.close)
        if seen and (not closed or body.strip() in seen):
            break
        seen.add(body.strip())
        end += len(syntax.open + attempt)
    return acts[:end]
