"""A row of any table: what its columns may be called, how to read a cell, and which other fields are kept."""

import json
import logging
import math
import re
import unicodedata
import zipfile
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import json5

from veg_rl.errors import InputError

log = logging.getLogger(__name__)

File = Path | zipfile.Path

# Our name for each field, then the benchmarks'. The first that a row has is the one that is read.
COLUMNS = {
    "id": ("id", "question_id", "doc_id", "qid", "index"),
    "image": ("image", "images", "bytes", "image_path", "file_name", "img_path"),
    "question": ("question", "problem", "text"),
    "options": ("options", "choices", "answer_choices", "multi_choice_options"),
    "answer": ("answer", "answers", "ground_truth", "solution", "label"),
    "boxes": ("boxes", "box"),
    "answer_boxes": ("answer_boxes",),
    "box_image": ("box_image",),
    "cluster": ("cluster",),
    "category": ("category", "data_source"),
    "subcategory": ("subcategory", "cycle_category", "l2_category"),
    "hint": ("hint",),
}
# The fields that two columns may compete for, with the names that count only where no other does.
_EASILY_CONFUSED = {"question": ("query", "prompt"), "options": (), "answer": (), "boxes": ()}
KNOWN_COLUMNS = {name for names in COLUMNS.values() for name in names}
FRAME_COLUMNS = ("frames", "video", "videos")  # read only in a row with no `image`
CONVERSATION_COLUMNS = ("conversations", "conversation", "messages")
_LONGEST_JSON5 = 2**14  # characters; that parser is slow
# NumPy prints a list with no commas, and one of arrays as `[array([1, 2]), array([3, 4])]`.
_PRINTED = re.compile(
    r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d+(?:\.\d*)?(?:e[-+]\d+)?|[][])|array\(|dtype=[^)]*|[\s,)]"""
)
_INVISIBLE = str.maketrans({"\xa0": " ", "\u202f": " ", "\0": None, "\ufeff": None, "\u200b": None})


class Number(str):
    """A JSON number, as it was written."""


@dataclass(frozen=True)
class Row:
    file: File
    place: str  # such as `line 3`
    cells: dict[str, Any]  # by `column_name`
    written: dict[str, Any]  # by heading, and without what a layout implies

    @property
    def where(self) -> str:
        return f"{self.file}, {self.place}"

    def has(self, *columns: str) -> bool:
        return all(column in self.cells for column in columns)

    def get(self, field: str) -> Any:
        """None if the field is absent or empty. An empty `answer` does not fall back to `label`."""
        values = [self.cells[column] for column in COLUMNS[field] if column in self.cells]
        return next((value for value in values[: None if field == "image" else 1] if not blank(value)), None)

    def check_columns(self) -> None:
        """Our own name for a field settles it. Two other names with different values do not."""
        for field, others in _EASILY_CONFUSED.items():
            names = [name for name in (*COLUMNS[field], *others) if not blank(self.cells.get(name))]
            if field not in self.cells and any(self.cells[name] != self.cells[names[0]] for name in names):
                both = " and ".join(f"`{name}`" for name in names)
                raise InputError(f"{both} could each be the {field}; call the right column `{field}`")

    def text(self, field: str) -> str | None:
        value = self.get(field)
        return None if value is None else text(value, field)


def folder_of(file: File) -> File:
    return cast(File, file.parent)  # which the stubs of zipfile leave vague


def make_row(file: File, place: str, pairs: Iterable[tuple[str, Any]]) -> Row:
    row = Row(file, place, {}, {})
    for heading, value in pairs:
        name = column_name(heading)
        row.written.setdefault(heading.strip(), value)
        if name and row.cells.setdefault(name, value) != value and (len(name) == 1 or name in KNOWN_COLUMNS):
            raise InputError(f"{row.where}: two columns are called `{name}`")
    return row


def column_name(heading: str) -> str:
    """`Ground truth` is `ground_truth`. `Option A`, `choice_a` and `(A)` are all `a`."""
    name = "_".join(re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", heading).casefold()))
    return re.sub(r"^(?:option|opt|choice|answer)_([a-z])$", r"\1", name)


def blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and math.isnan(value))


def text(value: Any, name: str) -> str:
    """A cell's text, with only its spacing and Unicode form normalised."""
    if isinstance(value, int | float) and not blank(value):
        return json.dumps(value)
    if not blank(value) and not isinstance(value, str):
        raise InputError(f"`{name}` must be text, not {shown(value)}")
    written = "" if blank(value) else unicodedata.normalize("NFC", value).translate(_INVISIBLE).strip()
    if not written:
        raise InputError(f"`{name}` is missing or empty")
    if re.search("[\ud800-\udfff]", written):
        raise InputError(f"`{name}` holds half of a Unicode surrogate pair")
    return written.replace("\r\n", "\n")


def keyword(value: Any, name: str) -> str:
    """A label that is compared and not shown to a model: `Single.` is `single`, and 2.0 is `2`."""
    word = unicodedata.normalize("NFKC", text(value, name)).casefold().rstrip(".")
    return f"{float(word):.15g}" if re.fullmatch(r"\d{1,15}(\.\d+)?(e[+-]?\d+)?", word) else word


def listed(value: Any) -> Any:
    """Parse a cell that holds a list or object as JSON, Python or NumPy text. Other cells are unchanged."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    readings = [(json, value)]
    if len(value) <= _LONGEST_JSON5:
        readings += [(json5, value), (json5, _with_commas(value))]
    for parser, written in readings:
        try:
            return parser.loads(written, parse_int=_as_written, parse_float=_as_written)
        except (ValueError, RecursionError):
            continue
    return value


def nested(row: Row, column: str, key: str) -> Any:
    cell = listed(row.cells.get(column))
    return cell.get(key) if isinstance(cell, dict) else None


def _with_commas(printed: str) -> str:
    if _PRINTED.sub("", printed):
        return ""
    tokens = filter(None, _PRINTED.findall(printed))
    return "".join(token + "," * (token != "[") for token in tokens).removesuffix(",")


def _as_written(number: str, base: int = 10) -> str:
    return number


def shown(value: Any) -> str:
    """The value's repr, cut short for a message, because a cell may hold a whole image."""
    quoted = repr(value[:80] if isinstance(value, str | bytes) else value)
    return quoted if len(quoted) <= 80 else f"{quoted[:77]}..."


_LARGEST = 2**14  # characters in one cell
# What the sample holds in its own fields. To TRL, `prompt` is what the dialect makes of the question.
_TAKEN = {*COLUMNS, *COLUMNS["image"], *COLUMNS["options"], "prompt"}
_TAKEN -= {"cluster", "answer_boxes", "box_image"}


def other_columns(row: Row, images: Collection[str], warned: set[str]) -> dict[str, Any]:
    """The other fields but the columns of `images`, by heading. `warned` collects those too large."""
    columns = {}
    for heading, value in row.written.items():
        name = column_name(heading)
        is_option = len(name) == 1 and row.has("a", "b") and name.isalpha()
        if not name or name in _TAKEN or name in images or is_option:
            continue
        if _size(value) <= _LARGEST:
            columns[heading] = _typed(value)
        elif heading not in warned:
            warned.add(heading)
            message = "%s: `%s` holds bytes or over %d characters, so reward functions do not get such cells."
            log.warning(message, row.where, heading, _LARGEST)
    return columns


def _size(value: Any) -> int:
    if isinstance(value, dict):
        return sum(map(_size, [*value, *value.values()]))
    if isinstance(value, list | tuple):
        return sum(map(_size, value))
    return _LARGEST + 1 if isinstance(value, bytes) else len(value) if isinstance(value, str) else 1


def _typed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _typed(entry) for key, entry in value.items()}
    if isinstance(value, list):
        return list(map(_typed, value))
    return json.loads(value) if isinstance(value, Number) else value
