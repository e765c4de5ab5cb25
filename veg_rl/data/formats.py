"""The rows of a JSON, CSV or Parquet file, one at a time, so that no file need fit in memory."""

import codecs
import csv
import io
import json
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import islice
from typing import Any

from veg_rl.data.rows import (
    COLUMNS,
    CONVERSATION_COLUMNS,
    FRAME_COLUMNS,
    KNOWN_COLUMNS,
    File,
    Number,
    Row,
    column_name,
    make_row,
    shown,
)
from veg_rl.errors import InputError, brief
from veg_rl.limits import ROW_CHARACTERS, check_nesting, too_deep

_UNDECODED = re.compile("[\udc80-\udcff]")
_ENCODING: ContextVar[str] = ContextVar("encoding", default="utf-8")
_PIECE = 2**16  # characters
_TITLE_LINES = 50  # how far down a header is looked for
_HEADER = {
    "image": (*COLUMNS["image"], *FRAME_COLUMNS, "image_1", "image1"),
    "question": COLUMNS["question"],
    "answer": COLUMNS["answer"],
}
_BETWEEN = re.compile(r"(?:[\s,\ufeff]|//.*|```\w*)*")  # what may separate the items of a JSON file
_LAST_COMMA = re.compile(r",\s*(?=[]}])")  # a trailing comma, common in hand-edited files
# A number stays as it was written: the option 1.50 must not become 1.5.
_DECODER = json.JSONDecoder(parse_int=Number, parse_float=Number, parse_constant=lambda _: None)


@contextmanager
def decoding_as(encoding: str | None) -> Iterator[None]:
    """Inside this context, every file that is not marked as Unicode is read in that encoding."""
    try:
        token = _ENCODING.set(codecs.lookup(encoding or _ENCODING.get()).name)
        b"".decode(_ENCODING.get())
    except LookupError:
        raise InputError(f"there is no text encoding {encoding!r}; give one such as cp1252 or gbk") from None
    try:
        yield
    finally:
        _ENCODING.reset(token)


def read_lines(file: File, longest: int = -1) -> Iterator[str]:
    """Each line with its end as `\\n`. One of over `longest` characters comes in pieces."""
    with file.open("rb") as raw:
        marked = json.detect_encoding(raw.read(4))
        encoding = _ENCODING.get() if marked == "utf-8" else marked
        raw.seek(0)
        stream, number = io.TextIOWrapper(raw, encoding, "surrogateescape"), 1
        try:
            while line := stream.readline(longest):
                if not line.isascii() and _UNDECODED.search(line):
                    raise InputError(
                        f"{file}, line {number}: not {encoding.upper()} text; save the file as UTF-8, or "
                        "name its encoding, such as --encoding cp1252 (Western Windows) or cp1250 (Central)"
                    )
                number += line.endswith("\n")
                yield line
        except UnicodeError:
            raise InputError(f"{file}: damaged {encoding.upper()} text; save the file as UTF-8") from None


def read_rows(file: File) -> Iterator[Row]:
    if file.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise InputError(f"{file} is a workbook; save the sheet as CSV")
    try:
        yield from READERS.get(file.suffix.lower(), _unnamed_rows)(file)
    except (OSError, zipfile.BadZipFile) as error:
        raise InputError(f"cannot read {file}: {getattr(error, 'strerror', None) or brief(error)}") from None


def _unnamed_rows(file: File) -> Iterator[Row]:
    with file.open("rb") as raw:
        if raw.read(4) == b"PAR1":
            return _parquet_rows(file)
    first = next((line for line in read_lines(file, _PIECE) if line.strip()), "")
    return _json_rows(file) if first.lstrip().startswith(("{", "[")) else _csv_rows(file)


def _json_rows(file: File) -> Iterator[Row]:
    for line, _, item in json_items(file, _DECODER):
        if not isinstance(item, dict):
            raise InputError(f"{file}, line {line}: not a JSON object; expected one object an item")
        row = make_row(file, f"line {line}", item.items())
        lists = [v for v in item.values() if isinstance(v, list) and v and all(type(i) is dict for i in v)]
        wrapped = lists[0] if len(lists) == 1 and not _is_item(row, lists[0][0]) else None  # {"data": [...]}
        if inside := wrapped or _of_pandas(item):
            for number, inner in enumerate(inside, 1):
                check_nesting(inner, f"{file}, item {number}")
                yield make_row(file, f"item {number}", inner.items())
        else:
            check_nesting(item, row.where)
            yield row


def _of_pandas(frame: dict[str, Any]) -> list[dict[str, Any]] | None:
    """The rows of what `to_json` writes: by column, which is its default, by index, or split."""
    names, rows = frame.get("columns"), frame.get("data")
    if isinstance(names, list) and isinstance(rows, list) and frame.keys() <= {"columns", "index", "data"}:
        whole = all(isinstance(row, list) and len(row) == len(names) for row in rows)
        return [dict(zip(map(str, names), row, strict=True)) for row in rows] if whole else None
    parts = list(frame.values())
    if not (parts and all(isinstance(part, dict) and part.keys() == parts[0].keys() for part in parts)):
        return None
    if KNOWN_COLUMNS.isdisjoint(map(column_name, frame)):
        return parts
    return [{name: column[index] for name, column in frame.items()} for index in parts[0]]


def _is_item(row: Row, inner: dict[str, Any]) -> bool:
    """Whether an object with one list, which starts with `inner`, is an item and not a wrapper of items."""
    if any(map(row.has, CONVERSATION_COLUMNS)) and inner.keys() & {"role", "from"}:
        return True
    return row.get("question") is not None or row.get("image") is not None or row.has("reward_model")


def json_items(file: File, decoder: json.JSONDecoder) -> Iterator[tuple[int, bool, Any]]:
    """The values of a JSON array or of JSON Lines, each as (first line, inside an array, value)."""
    pieces = read_lines(file, _PIECE)
    ahead, line, started, in_array = "", 1, False, False

    def read_more() -> bool:
        nonlocal ahead
        if len(ahead) > ROW_CHARACTERS:
            raise _too_long(f"{file}, line {line}")
        more, size = [], 0
        wanted = max(min(len(ahead), ROW_CHARACTERS - len(ahead)), _PIECE // 16)
        while size < wanted and (piece := next(pieces, "")):
            more.append(piece)
            size += len(piece)
        ahead += "".join(more)
        return size > 0

    while ahead or read_more():
        gap = _BETWEEN.match(ahead)
        end = gap.end() if gap else 0
        if end > len(ahead) - 4 and read_more():
            continue
        if end == 0 and ahead[0] == "[" and not started:
            end, started, in_array = 1, True, True
        elif end == 0 and ahead[0] == "]" and in_array:
            end, in_array = 1, False
        elif end == 0:
            try:
                item, end = decoder.raw_decode(ahead)
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(ahead) - 16
                if cut_short and read_more():
                    continue
                comma = _LAST_COMMA.match(ahead, max(0, ahead.rfind(",", 0, error.pos + 1)))
                if comma and comma.end() >= error.pos:
                    ahead = ahead[: comma.start()] + ahead[comma.start() + 1 :]
                    continue
                near = shown(ahead[max(0, error.pos - 20) : error.pos + 20])
                raise InputError(f"{file}, line {line}: not valid JSON ({error.msg}) near {near}") from None
            except RecursionError:
                raise too_deep(f"{file}, line {line}") from None
            started = True
            yield line, in_array, item
        line, ahead = line + ahead.count("\n", 0, end), ahead[end:]
    if in_array:
        raise InputError(f"{file}, line {line}: not valid JSON: the array never ends; is the file cut short?")


def _csv_rows(file: File) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)  # a cell may hold an image
    lines = _limited_lines(file)
    above, separator, header = _find_header(file, lines)
    marks: list[int] = []  # the separators in each line of the row

    def counted() -> Iterator[str]:
        for text in lines:
            marks.append(text.count(separator))
            yield text

    reader = csv.reader(counted(), delimiter=separator, skipinitialspace=True, strict=True)
    line = above + 1
    try:
        for cells in reader:
            if sum(map(len, cells)) > ROW_CHARACTERS:
                raise _too_long(f"{file}, line {line}")
            filled = [cell for cell in cells if cell and not cell.isspace()]
            if filled and filled != ["```"] and cells != header:
                if len(cells) > len(header):
                    raise InputError(
                        f"{file}, line {line}: {len(cells)} cells under {len(header)} column names; "
                        f"put a cell that holds {separator!r} in double quotes"
                    )
                if len(marks) > 1 and set(marks) == {len(header) - 1}:
                    raise InputError(
                        f"{file}, line {line}: a quote here either opens a cell of {len(marks)} lines, or is "
                        'text, and each line is a row; if it is text, quote the cell and write it as ""'
                    )
                # Which cell is missing cannot be told, and those after it would be read under other names.
                if any(header[len(cells) :]):
                    raise InputError(
                        f"{file}, line {line}: {len(cells)} cells under {len(header)} column names; "
                        f"mark each empty cell with {separator!r}"
                    )
                cells += [""] * (len(header) - len(cells))
                yield make_row(file, f"line {line}", zip(header, cells, strict=True))
            line = above + reader.line_num + 1
            marks.clear()
    except csv.Error as error:
        raise InputError(
            f"{file}, line {line}: a stray or unclosed quote ({error}); "
            'put the whole cell in double quotes, and write each of its own as ""'
        ) from None


def _limited_lines(file: File) -> Iterator[str]:
    for number, line in enumerate(read_lines(file, ROW_CHARACTERS + 1), 1):
        if len(line) > ROW_CHARACTERS:
            raise _too_long(f"{file}, line {number}")
        yield line


def _too_long(where: str) -> InputError:
    limit = f"{ROW_CHARACTERS:,} characters"
    return InputError(f"{where}: the row is over the limit of {limit}; give its image as a path")


def _find_header(file: File, lines: Iterator[str]) -> tuple[int, str, list[str]]:
    """The number of the line that names the columns, its separator and its cells."""
    closest, most = None, -1
    for number, line in enumerate(islice(lines, _TITLE_LINES), 1):
        for separator in ",\t;|" if line.strip() else "":
            cells = next(csv.reader([line[:_PIECE]], delimiter=separator, skipinitialspace=True))
            names = {column_name(cell[:80]) for cell in cells}
            found = sum(not names.isdisjoint(known) for known in _HEADER.values())
            if found == 3:
                return number, separator, cells
            if found > most:
                closest, most = (number, line, names), found
    if closest is None:
        raise InputError(f"{file} holds no items")
    number, line, names = closest
    lacking = [f"`{field}`" for field, known in _HEADER.items() if names.isdisjoint(known)]
    raise InputError(f"{file}, line {number}: no column {' or '.join(lacking)} in {shown(line.strip())}")


def _parquet_rows(file: File) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        with file.open("rb") as raw:
            # Without a buffer, a whole column of a row group is read at once.
            table = pyarrow.parquet.ParquetFile(raw, buffer_size=2**20, pre_buffer=False)
            classes = _class_names(table.schema_arrow.metadata or {})
            for number, batch in enumerate(table.iter_batches(batch_size=1, use_threads=False), 1):
                if batch.nbytes > ROW_CHARACTERS:
                    raise _too_long(f"{file}, row {number}")
                (cells,) = batch.to_pylist()
                named = {k: names[cells[k]] for k, names in classes.items() if cells.get(k) in names}
                yield make_row(file, f"row {number}", (cells | named).items())
    except pyarrow.ArrowException as error:
        raise InputError(f"cannot read {file} as Parquet: {brief(error)}") from None


def _class_names(metadata: dict[bytes, bytes]) -> dict[str, dict[int, str]]:
    """`datasets` stores a ClassLabel as a number, and its names beside the table."""
    features = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features", {})
    return {
        column: dict(enumerate(feature["names"]))
        for column, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }


# In the order of preference, where a folder holds one benchmark in several.
READERS: dict[str, Callable[[File], Iterator[Row]]] = {
    ".parquet": _parquet_rows,
    ".tsv": _csv_rows,
    ".csv": _csv_rows,
    ".jsonl": _json_rows,
    ".ndjson": _json_rows,
    ".json": _json_rows,
}
