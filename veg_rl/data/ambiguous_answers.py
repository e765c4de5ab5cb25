"""Detects gold answers that may be misread, such as indices. That takes the whole file, not one row."""

import logging
import re
from dataclasses import dataclass, field
from string import ascii_uppercase

from veg_rl.data.rows import Row, shown
from veg_rl.errors import InputError
from veg_rl.nouns import Sample

log = logging.getLogger(__name__)

FREE_TEXT_ADVICE = "for a free-text item, set `options` to []"
LETTER = re.compile(r"(?i:option )?\(?[A-Ja-j][.):]{0,2}|(\([A-J]\)|[A-E]\)) .*")
# `B. Green` may be an option with its letter, or a name. `C. R. Okafor` is a name.
LETTER_OR_INITIAL = re.compile(r"[A-E]\. (?![A-Z]\.).*")
_RARE = 0.1  # in real free text, some answers are a letter that is read off a sign or a form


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
