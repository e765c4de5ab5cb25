"""The functions that a user gives with `--tool`: loading them, offering them, and running them."""

import hashlib
import inspect
import json
import logging
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from cachetools import LRUCache
from PIL import Image

from veg_rl.agent.dialect import Dialect
from veg_rl.errors import InputError, brief
from veg_rl.files import load_function, read_text, validating
from veg_rl.images import Photo, UnusableImage
from veg_rl.protocol import Apply, Failure, Output

log = logging.getLogger(__name__)

Function = Callable[..., Any]
# As flags, `NAME=FILE.py:FUNCTION`; or from each name to a function or to its `FILE.py:FUNCTION`.
GivenTools = str | Sequence[str] | Mapping[str, str | Function]
_LONGEST_TEXT = 8192  # characters
_TEXTS_KEPT = 4096
_IMPORTED = re.compile(r"^\s*(?:from|import) \.?(\w+)", re.MULTILINE)


class Functions:
    def __init__(self, given: GivenTools | None) -> None:
        named = given.items() if isinstance(given, Mapping) else _pairs(given or ())
        self._functions = {name: f if callable(f) else load_function(f, "tool") for name, f in named}
        self._lock = threading.Lock()  # items run in threads, and few OCR libraries allow for that
        self._failed: set[str] = set()
        self._texts: LRUCache[Apply, Output] = LRUCache(_TEXTS_KEPT)  # arms and siblings repeat their calls

    def offered_in(self, dialect: Dialect) -> Dialect:
        """The dialect with a tool of a region for each function that it does not list already."""
        listed = {tool.name for tool in dialect.tools}
        described = {name: _description(f) for name, f in self._functions.items() if name not in listed}
        new = [{"name": name, "description": text} for name, text in described.items()]
        with validating("bad --tool"):
            return Dialect.model_validate({**dict(dialect), "tools": [*dialect.tools, *new]})

    def check(self, dialect: Dialect) -> None:
        for tool in dialect.tools:
            if tool.takes == "region" and tool.name not in self._functions:
                raise InputError(
                    f"the dialect {dialect.name} offers the tool {tool.name}; "
                    f"give its function as --tool {tool.name}=FILE.py:FUNCTION"
                )

    def describe(self) -> dict[str, str]:
        """A digest of each function, so that a run is not resumed with another function."""
        return {name: digest_of(function) for name, function in self._functions.items()}

    def apply(self, requests: Sequence[Apply], images: Path) -> list[Output | Failure]:
        """The images that the functions return are saved in the folder `images`."""
        with self._lock:
            return [self._texts.get(request) or self._apply(request, images) for request in requests]

    def _apply(self, request: Apply, images: Path) -> Output | Failure:
        name = request.tool
        if name not in self._functions:
            return Output(error=f"the tool {name} is not available")
        try:
            crops = [request.crop.render()] if request.crop else []
        except UnusableImage as error:
            return Failure(str(error))
        try:
            result = self._functions[name](*crops, **json.loads(request.arguments or "{}"))
            if isinstance(result, Image.Image):
                return Output(((Photo.saved(result, images), None),))
            if not isinstance(result, str):
                raise TypeError(f"it returned {type(result).__name__}, and not a string or a Pillow image")
        except Exception as error:  # the user's code can raise anything
            if name not in self._failed:
                self._failed.add(name)
                log.warning("The tool %s failed. Later failures are only counted.", name, exc_info=error)
            return Output(error=f"the tool {name} failed: {brief(error)}")
        self._texts[request] = Output(printed=result[:_LONGEST_TEXT].encode(errors="replace").decode())
        return self._texts[request]


def _pairs(flags: str | Sequence[str]) -> list[tuple[str, str]]:
    found: dict[str, str] = {}
    for flag in [flags] if isinstance(flags, str) else flags:
        name, equals, place = flag.partition("=")
        if not equals:
            raise InputError(f"give a tool as NAME=FILE.py:FUNCTION, not {flag!r}")
        if found.setdefault(name, place) != place:
            raise InputError(f"two functions are given for the tool {name}")
    return list(found.items())


def _description(function: Function) -> str:
    return " ".join((inspect.getdoc(function) or "").split())


def digest_of(function: Function) -> str:
    """Of its file, the modules beside that file that it imports, and the plain values bound to it."""
    bound: list[Any] = []
    while isinstance(function := inspect.unwrap(function), partial):
        bound += [*function.args, *sorted(function.keywords.items())]
        function = function.func
    own = function if inspect.isroutine(function) else type(function).__call__
    texts = [getattr(own, "__qualname__", "")]
    with suppress(OSError, TypeError, ValueError):  # not every callable has source
        used = inspect.getclosurevars(own)
        bound += [*used.nonlocals.values(), *used.globals.values(), own.__defaults__]
        texts.append(inspect.getsource(own))
        home = Path(inspect.getfile(own))
        beside = (home.with_name(f"{name}.py") for name in _IMPORTED.findall(read_text(home)))
        texts += [read_text(path) for path in (home, *beside) if path.is_file()]
    texts += [repr(value) for value in bound if _is_plain(value)]
    return hashlib.sha256("\n".join(texts).encode()).hexdigest()[:16]


def _is_plain(value: Any) -> bool:
    """A list or an object may be a cache that fills as the function runs, so it does not count."""
    return (
        all(map(_is_plain, value))
        if isinstance(value, tuple)
        else isinstance(value, str | int | float | Path)
    )
