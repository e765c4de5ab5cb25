"""From a reply to an option's letter, or to free text. What is unclear is unparsed; nothing is guessed."""

import re

from veg_rl.agent.dialect import AnswerForm
from veg_rl.agent.letters import picked
from veg_rl.matching import normalised
from veg_rl.nouns import Question

_BOX = "\\boxed{"
_TEX_TEXT = re.compile(r"\\(?:text\w*|math(?:rm|bf))\{([^{}]*)\}")
_ANNOUNCED = re.compile(
    r"\b(?:answer|(?:correct|right) (?:option|choice))\**(?: is\b:?|:)[\s*]*", re.IGNORECASE
)
_MENTIONED = re.compile(r"(?:\b(?i:option|choice) \(?|\()([A-Z])\b")


def after_thinking(text: str) -> str:
    """What follows the last `</think>`, or all of the text."""
    return text.rpartition("</think>")[2]


def states_answer(form: AnswerForm, text: str, question: Question) -> bool:
    """Whether the turn answers in the dialect's own form, be the answer clear or not."""
    _, stated, rest = after_thinking(text).rpartition(form.prefix)
    if stated and form.suffix and form.suffix in rest:
        return any(map(str.isalnum, _inside(form, rest)))  # an empty pair only speaks of the form
    return bool(stated) and parse_answer(form, text, question) is not None


def parse_answer(form: AnswerForm, text: str, question: Question) -> str | None:
    """From the last use of the dialect's form; else from tags, a box, "the answer is", or the whole reply."""
    text = after_thinking(text)
    _, stated, rest = text.rpartition(form.prefix)
    # A thought that was never closed concludes nothing.
    span = _inside(form, rest) if stated else text.partition("<think>")[0]
    announced = bool(stated) and not form.suffix
    _, opened, tagged = span.rpartition("</answer>")[0].rpartition("<answer>")
    if opened:
        span, announced = tagged.partition("</answer>")[0], False
    if _BOX in span:
        span, announced = _braced(span.rpartition(_BOX)[2]), False
    *before, span = _ANNOUNCED.split(_TEX_TEXT.sub(r"\1", span).replace("\\ ", " "))
    announced = announced or bool(before)
    if question.options:
        return picked(span, question, announced=announced)
    return (span.strip().partition("\n")[0] if announced else span).strip() or None


def names_answer(text: str, question: Question, answer: str) -> bool:
    """Whether some reasoning singles out this answer. Reading the options back names none of them."""
    words = f" {normalised(text)} "
    if not question.options:
        return f" {normalised(answer)} " in words
    options = dict(zip(question.letters, map(normalised, question.options), strict=True))
    quoted = {letter for letter, option in options.items() if f" {option} " in words}
    if answer in quoted:  # `dark red` does not name `red` as well
        words = words.replace(f" {options[answer]} ", " ")
        quoted = {answer} | {letter for letter in quoted if f" {options[letter]} " in words}
    announced = {
        picked(span.partition("\n")[0], question, announced=True) for span in _ANNOUNCED.split(text)[1:]
    }
    return {*quoted, *announced, *_MENTIONED.findall(text)} & options.keys() == {answer}


def _braced(text: str) -> str:
    """Up to the brace that closes one already open."""
    depth = 1
    for brace in re.finditer("[{}]", text):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return text[: brace.start()]
    return text


def _inside(form: AnswerForm, rest: str) -> str:
    if form.suffix == "}":
        return _braced(rest)
    return rest.partition(form.suffix)[0] if form.suffix else rest
