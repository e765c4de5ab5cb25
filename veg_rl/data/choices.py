"""A row's question, options and gold answer. A row is free text only if nothing suggests that it is not."""

import logging
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from difflib import get_close_matches
from itertools import takewhile
from string import ascii_lowercase, ascii_uppercase
from typing import NamedTuple

from veg_rl.data.rows import COLUMNS, KNOWN_COLUMNS, Row, blank, keyword, listed, shown, text
from veg_rl.data.shuffling import named_by
from veg_rl.data.tally import Tally
from veg_rl.data.wording import LABEL, take_apart, without_instruction, without_placeholder
from veg_rl.errors import InputError
from veg_rl.markup import Reasoning
from veg_rl.nouns import Sample

log = logging.getLogger(__name__)

_LABELLED = re.compile(rf"{LABEL}(\S.*)", re.DOTALL)
_OPTION_NAMES = (*COLUMNS["options"], "opts", "candidates", "alternatives", "distractors", "wrong_answers")
_QUOTED_LIST = re.compile(r"""\s*\[\s*["'].*["']\s*,?\s*]\s*""", re.DOTALL)  # `[0, 1]` is one answer
_OTHER_ANSWERS = ("answers", "possible_answers")  # lists of accepted answers, not of options
FREE_TEXT_ADVICE = "for a free-text item, set `options` to []"
LETTER = re.compile(r"(?i:option )?\(?[A-Ja-j][.):]{0,2}|(\([A-J]\)|[A-E]\)) .*")
# `B. Green` may be an option with its letter, or a name. `C. R. Okafor` is a name.
LETTER_OR_INITIAL = re.compile(r"[A-E]\. (?![A-Z]\.).*")
_RARE = 0.1  # in real free text, some answers are a letter that is read off a sign or a form


class Asked(NamedTuple):
    question: str
    options: tuple[str, ...]
    answer: str
    other_answers: tuple[str, ...] = ()
    votes: tuple[int, ...] = ()


def read_question(row: Row, tally: Tally) -> Asked:
    prompt = text(without_placeholder(text(row.get("question"), "question")), "question")
    answer, *others = votes = accepted(row.get("answer"))
    options, parts = _given_options(row), take_apart(prompt)
    if parts and options:
        written, given = list(map(_folded, filter(None, parts.options))), list(map(_folded, options.values()))
        if written == given:
            prompt = parts.question
        elif sorted(written) == sorted(given):
            raise InputError("the question lists the options in another order than their column does")
    elif parts:
        written_options = parts.by_letter
        declared_free = row.get("options") is not None  # by an empty list
        likely = parts.certain or LETTER.fullmatch(answer) or LETTER_OR_INITIAL.fullmatch(answer)
        if _candidates(answer, written_options) or (likely and not declared_free):
            prompt, options = parts.question, written_options

    hint = f"{row.text('hint')}\n" if row.get("hint") else ""
    if not options:
        _check_free_text(row, answer)
        return Asked(hint + prompt, (), answer, tuple(others), tuple(votes.values()) * (votes[answer] > 1))
    if not 2 <= len(options) <= 26:
        raise InputError("`options` must be a list of 2 to 26 texts")
    gold = list(options).index(letter := _by_index(row, answer, options) or _letter(answer, options))
    if more := [other for other in others if _letter(other, options) != letter]:
        raise InputError(
            f"both {answer!r} and {more[0]!r} are given as right, and an item has one right option"
        )
    if list(options.values()).count(options[letter]) > 1:
        tally.add("whose gold option's text stands twice, where only the gold letter counts as right", row)
    _check_gaps(row, options)
    return Asked(hint + without_instruction(prompt), tuple(options.values()), ascii_uppercase[gold])


def accepted(cell: object) -> dict[str, int]:
    """The answers in a cell, with how many annotators gave each. The commonest is first, and is read."""
    value = listed(cell) if isinstance(cell, str) and _QUOTED_LIST.fullmatch(cell) else cell
    entries = [entry for entry in value if not blank(entry)] or [None] if isinstance(value, list) else [value]
    counts = Counter(text(untagged(text(entry, "answer")), "answer") for entry in entries)
    return dict(counts.most_common())


def untagged(answer: str) -> str:
    """Strip the reasoning, tags or box from a reply that was written for fine-tuning."""
    answer = Reasoning().split(answer)[1].strip()
    _, opened, tagged = answer.rpartition("</answer>")[0].rpartition("<answer>")
    answer = tagged.strip() if opened else answer
    boxed = re.fullmatch(r"(\$*)\\boxed\{(.+)\}\1\.?", answer)
    return boxed[2].strip() if boxed else answer


def _given_options(row: Row) -> dict[str, str]:
    """The row's options, by the letter that the row gives each."""
    value = listed(row.get("options"))
    if value is None or value == []:
        return _option_columns(row)
    if isinstance(value, dict) and all(re.fullmatch("[A-Za-z]", key) for key in value):
        return dict(sorted((k.upper(), text(v, k)) for k, v in value.items() if not blank(v)))
    if isinstance(value, str) and (parts := take_apart(f"?\n{value}")) and parts.question == "?":
        return parts.by_letter
    if not isinstance(value, list) or not 2 <= len(value) <= 26:
        raise InputError(
            f'`options` must be a list of 2 to 26 texts, such as ["Red", "Green"], not {shown(value)}; '
            "or put them in columns A, B and so on"
        )
    return _without_labels([text(option, f"options[{index}]") for index, option in enumerate(value)])


def _option_columns(row: Row) -> dict[str, str]:
    columns = list(takewhile(row.has, ascii_lowercase))
    absent, beyond = ascii_uppercase[len(columns) :][:1], ascii_uppercase[len(columns) + 1 :][:1]
    if not _empty(row.cells.get(beyond.lower())):
        raise InputError(f"there is an option {beyond} but no column {absent}")
    options = {k.upper(): text(row.cells[k], k.upper()) for k in columns if not _empty(row.cells[k])}
    return dict(zip(options, _without_labels(list(options.values())).values(), strict=True))


def _empty(cell: object) -> bool:
    """pandas writes an empty cell as `nan` once its column has been made text."""
    return blank(cell) or cell == "nan"


def _without_labels(options: list[str]) -> dict[str, str]:
    """`(B) Red` is `Red`. `B. Smith` is `Smith` only where every option is labelled."""
    letters = ascii_uppercase[: len(options)]
    found = [_LABELLED.fullmatch(option) for option in options]
    labelled = {(match[1] or match[2]).upper(): match[3] for match in found if match}
    if sorted(labelled) == list(letters):
        return dict(sorted(labelled.items()))
    return {
        letter: match[3] if match and match[1] == letter else option
        for letter, option, match in zip(letters, options, found, strict=True)
    }


def _check_gaps(row: Row, options: dict[str, str]) -> None:
    """Warn that the options after an empty cell move up a letter."""
    if empty := [letter for letter in ascii_uppercase[: len(options)] if letter not in options]:
        if any(named_by(option, ascii_uppercase) for option in options.values()):
            raise InputError(f"option {empty[0]} is empty, and another option refers to letters")
        log.warning("%s: option %s is empty, so the later ones move up a letter.", row.where, empty[0])


def _by_index(row: Row, answer: str, options: dict[str, str]) -> str | None:
    """The letter, if the row's `answer_is` says that its answer is an index."""
    if blank(cell := row.cells.get("answer_is")) or (how := keyword(cell, "answer_is")) == "text":
        return None
    if how not in ("index0", "index1"):
        raise InputError(f"`answer_is` is text, index0 or index1, not {shown(cell)}")
    by_index = {str(index): letter for index, letter in enumerate(options, int(how[-1]))}
    if keyword(answer, "answer") not in by_index:
        raise InputError(
            f"the answer {shown(answer)} is no index from {min(by_index)} into {len(options)} options"
        )
    return by_index[keyword(answer, "answer")]


def _letter(answer: str, options: dict[str, str]) -> str:
    letters = _candidates(answer, options)
    if len(letters) > 1:
        raise InputError(f"the answer {answer!r} matches options {' and '.join(letters)}; give its letter")
    if not letters:
        raise InputError(
            f"the answer {shown(answer)} is not among the options: "
            f"give one of the letters {', '.join(options)}, or one of {list(options.values())}"
        )
    return letters[0]


def _candidates(answer: str, options: dict[str, str]) -> list[str]:
    """An option's capital letter wins, then an option's text, then the letter as people type it."""
    folded = {k: _folded(option) for k, option in options.items()}
    typed = re.fullmatch(r"(?:option )?\(?([a-z])(?:[.):]+ ?(.*))?", _folded(answer))
    return (
        [k for k in options if k == answer]
        or [k for k in options if options[k] == answer]
        or [k for k in options if folded[k] == _folded(answer)]
        or [k for k in options if typed and typed[1] == k.lower() and typed[2] in (None, "", folded[k])]
    )


def _folded(words: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", words).casefold().split())


def _check_free_text(row: Row, answer: str) -> None:
    if row.get("options") is not None:  # an empty list
        return
    for name, value in row.cells.items():
        if blank(value) or name in KNOWN_COLUMNS:
            continue
        alike = [known for known in _OPTION_NAMES if known[0] == name[0]]  # `captions` is no misspelling
        misspelt = get_close_matches(name, alike, cutoff=0.75)
        entries = listed(value)
        holds_answer = isinstance(entries, list) and len(entries) > 1 and answer in entries
        holds_answer &= name not in _OTHER_ANSWERS
        if re.search(r"(?<![a-z])option|choice", name) or misspelt or holds_answer:
            advice = f"call it `options`, or use columns A, B...; {FREE_TEXT_ADVICE}"
            raise InputError(f"`{name}` seems to hold options: {advice}")


@dataclass
class Doubts:
    _choices: int = 0
    _free_text: int = 0
    _letters: list[str] = field(default_factory=list)
    _initials: list[str] = field(default_factory=list)
    _indices: int = 0  # rows with options whose answer could be an index into them
    _two_readings: str | None = None
    _written_as: set[str] = field(default_factory=set)  # `letter` and `text`, in the rows that show which
    _letter_or_text: dict[int, tuple[str, str]] = field(default_factory=dict)  # as text, and the problem

    def see(self, row: Row, sample: Sample, number: int) -> None:
        if not sample.free_text:
            self._see_choice(row, sample)
            self._see_letter(row, sample, number)
        elif row.get("options") is None:  # an empty list declares free text
            self._free_text += 1
            for pattern, found in ((LETTER, self._letters), (LETTER_OR_INITIAL, self._initials)):
                if pattern.fullmatch(sample.answer):
                    found.append(f"{row.where}: the answer {shown(sample.answer)}")

    def settle(self) -> dict[int, str]:
        """Refuse what the file leaves ambiguous. Returns the gold letters that it changes, by item number."""
        mostly = 2 * len(self._initials) > self._free_text and len(self._initials) + self._choices > 1
        doubtful = self._letters + self._initials * mostly
        if len(doubtful) > _RARE * self._free_text:
            problem = f"{doubtful[0]} is an option's letter, but no options were found"
            raise InputError(f"{problem}; {FREE_TEXT_ADVICE}")
        if doubtful:
            message = "%s looks like an option's letter, and is read as free text. Such answers in all: %d."
            log.warning(message, doubtful[0], len(doubtful))
        if self._two_readings and self._indices == self._choices:
            raise InputError(
                f"{self._two_readings} Give letters, or add a column `answer_is`: text, index0 or index1"
            )
        if self._letter_or_text and len(self._written_as) != 1:
            raise InputError(next(iter(self._letter_or_text.values()))[1])
        as_text = self._letter_or_text if self._written_as == {"text"} else {}
        return {number: letter for number, (letter, _) in as_text.items()}

    def _see_letter(self, row: Row, sample: Sample, number: int) -> None:
        written, question = str(row.get("answer")).strip(), sample.question
        if written not in question.options:
            self._written_as.add("letter")
        elif written not in question.letters:
            self._written_as.add("text")
        elif (as_text := question.letters[question.options.index(written)]) != sample.answer:
            problem = (
                f"{row.where}: the answer {written} may be option {written}, or the text of option {as_text}"
                f"; write the letter in brackets, as ({written}) or ({as_text})"
            )
            self._letter_or_text[number] = as_text, problem

    def _see_choice(self, row: Row, sample: Sample) -> None:
        self._choices += 1
        written, count = str(row.get("answer")).strip(), len(sample.question.options)
        if written not in map(str, range(count + 1)) or row.cells.get("answer_is"):
            return
        self._indices += 1
        places = {base: int(written) - base for base in (0, 1) if 0 <= int(written) - base < count}
        if not self._two_readings and set(places.values()) != {sample.gold}:
            others = " and ".join(f"{ascii_uppercase[i]} counting from {base}" for base, i in places.items())
            self._two_readings = (
                f"{row.where}: the answer {written} may be an option's text, which is option "
                f"{sample.answer}. As an index it would be {others}."
            )
