"""Parses a reply into an option's letter or free text. An unclear reply is left unparsed, not guessed."""

import re

from veg_rl.agent.dialect import AnswerForm, Dialect
from veg_rl.agent.letters import picked
from veg_rl.matching import normalised
from veg_rl.nouns import Question

_BOX = "\\boxed{"
_TEX_TEXT = re.compile(r"\\(?:text\w*|math(?:rm|bf))\{([^{}]*)\}")
_ANNOUNCED = re.compile(
    r"""(?: \b(?:answer|(?:correct|right|best|closest|nearest|matching|likely|appropriate|final|my)
                 \ (?:option|choice|match))\**
            (?: \ is\b:? (?!\ (?:based|derived|inferred|supported|determined|obtained|consistent)\b) | : )
          | \u7b54\u6848(?:\u5e94\u8be5)?[\u662f\u4e3a:\uff1a]+ | \u6545\u9009  # the same, in Chinese
        )[\s*]*""",
    re.IGNORECASE | re.VERBOSE,
)
# Weaker ways to state a choice. They count only where nothing else does, and only before a letter.
_CHOSEN = re.compile(
    r"""(?: \b(?i:(?:I|we)(?:'ll|'d|\ will|\ would)?\ (?:choose|pick|select|go\ with)
                 | corresponds\ to | (?<!not\ )matches):?[\s*]+
          | (?<=[.,\n])[ ]?(?=\**(?i:option|choice)\ \(?[A-Z]\)?\**\ is\ (?:the\ )?(?:correct|right)\b)
        )""",
    re.VERBOSE,
)
_IN_JSON = re.compile(r'"answer"\s*:\s*"([^"]*)"', re.IGNORECASE)
_MENTIONED = re.compile(r"(?:\b(?i:option|choice) \(?|\()([A-Z])\b")


def states_answer(dialect: Dialect, text: str, question: Question) -> bool:
    """Whether the turn uses the dialect's answer format, even if the answer in it is unclear."""
    form = dialect.answer
    stated = dialect.reasoning.blanked(text).split(form.prefix)[1:]
    if form.suffix and any(_closes(form, rest) for rest in stated):
        return True
    return bool(stated) and parse_answer(dialect, text, question) is not None


def closed_answer(dialect: Dialect, text: str, question: Question) -> str | None:
    """The last complete answer in the dialect's format, in a text that may have been cut off."""
    form, said = dialect.answer, dialect.reasoning.blanked(text)
    rest = next((rest for rest in said.split(form.prefix)[:0:-1] if _closes(form, rest)), None)
    if rest is None:
        return None
    if form.suffix:
        return _read(_inside(form, rest), question, announced=False)
    return _read(rest.lstrip().partition("\n")[0], question, announced=True)


def parse_answer(dialect: Dialect, text: str, question: Question) -> str | None:
    """Read the last use of the dialect's format, else tags, a box, "the answer is" or the whole reply."""
    form = dialect.answer
    _, stated, rest = dialect.reasoning.blanked(text).rpartition(form.prefix)
    if not stated:
        return _read(dialect.reasoning.conclusion(text), question, announced=False)
    last = _read(_inside(form, rest), question, announced=not form.suffix)
    if form.suffix and not _closes(form, rest):  # it may just mention the format after answering
        closed = closed_answer(dialect, text, question)
        return last or closed if question.options else closed or last
    if last is None and form.prefix == _BOX:  # the box may have held some working
        return _read(dialect.reasoning.conclusion(text), question, announced=False)
    return last


def _closes(form: AnswerForm, rest: str) -> bool:
    """Whether the answer is complete. Empty tags are no answer; with no suffix, a line break ends it."""
    if not form.suffix:
        return "\n" in rest.lstrip()
    return _inside(form, rest) != rest and any(map(str.isalnum, _inside(form, rest)))


def _read(span: str, question: Question, *, announced: bool) -> str | None:
    _, opened, tagged = span.rpartition("</answer>")[0].rpartition("<answer>")
    if opened:
        span, announced = tagged.partition("</answer>")[0], False
    elif "</answer>" in span:  # the dialect's prefix opened it
        span = span.partition("</answer>")[0]
    elif fields := _IN_JSON.findall(span):
        span, announced = fields[-1], False
    before, box, rest = span.rpartition(_BOX)
    if not box:
        return _said(span, question, announced=announced)
    # A box may hold working, so an answer that is announced apart from it wins.
    after = rest[len(_braced(rest)) + 1 :]
    if _ANNOUNCED.search(after) and (later := _said(after, question, announced=False)):
        return later
    boxed = _said(_braced(rest), question, announced=False)
    *spoken, line = _ANNOUNCED.split(before)
    if not (announced or spoken):
        return boxed
    if question.options:
        return boxed or _said(line, question, announced=True)
    return _said(line, question, announced=True) if re.match(r" *\S.*(?<!:)\n", line) else boxed


def _said(span: str, question: Question, *, announced: bool) -> str | None:
    *before, span = _ANNOUNCED.split(_TEX_TEXT.sub(r"\1", span).replace("\\ ", " "))
    announced = announced or bool(before)
    if question.options:
        *chose, chosen = _CHOSEN.split(span)
        stated = picked(chosen, question, announced=True) if chose and not announced else None
        return picked(span, question, announced=announced) or stated
    return (span.strip().partition("\n")[0] if announced else span).strip() or None


def names_answer(text: str, question: Question, answer: str) -> bool:
    """Whether some reasoning names this answer and no other. Listing all the options does not count."""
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
    """The text up to the brace that closes one opened before it."""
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
