"""The lines of a text file of any size."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from veg_rl.data.rows import File
from veg_rl.errors import InputError

_UNDECODED = re.compile("[\udc80-\udcff]")
_ENCODING: ContextVar[str] = ContextVar("encoding", default="utf-8")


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
