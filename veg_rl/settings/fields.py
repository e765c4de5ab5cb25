"""A typed field is a setting's keyword, flag, YAML key, default and help.

    batch_size: Annotated[Count | None, "Rows in one forward pass.", INCIDENTAL] = None

pydantic converts and checks the values, whether they come from a flag, a file or Python.
"""

import json
from argparse import SUPPRESS, Action, ArgumentParser, Namespace
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from enum import Enum, auto
from functools import cached_property
from inspect import get_annotations, signature
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NoReturn, Union, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, Field, TypeAdapter, ValidationError

from veg_rl.errors import InputError


class Uncounted(Enum):
    """A setting counts towards a run's `Identity`, unless it has one of these marks."""

    INCIDENTAL = auto()  # it changes no result, so a run may resume with another value
    INDIRECT = auto()  # what it leads to is recorded in its place, such as the content of a file


INCIDENTAL, INDIRECT = Uncounted


@dataclass(frozen=True)
class Flag:
    metavar: str
    once: bool = False  # given twice, the last would silently replace the first


DIR, FILE, NAME, URL = map(Flag, ("DIR", "FILE", "NAME", "URL"))
SOURCE = Flag("NAME_OR_PATH", once=True)

Count = Annotated[int, Field(ge=1)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Share = Annotated[float, Field(ge=0, le=1)]
COMMAS = BeforeValidator(
    lambda text: [part.strip() for part in text.split(",")] if type(text) is str else text
)
JSON = BeforeValidator(lambda text: json.loads(text) if type(text) is str else text)
_TOOL = {
    "metavar": "NAME=FILE.py:FUNCTION",
    "help": "Offer a function from a crop to text or an image as a further tool. Repeatable.",
}


@dataclass(frozen=True)
class Setting:
    name: str
    hint: Any  # `Annotated`, with the help and any marks
    default: Any = None

    @property
    def counts(self) -> bool:
        return self._mark(Uncounted) is None

    @property
    def help(self) -> str:
        return self._mark(str) or ""

    @property
    def is_text(self) -> bool:
        """Whether YAML must not take its value for a number or a truth value."""
        several = get_origin(self._type) in (list, tuple, dict) and self._type != list[str]
        return not several and self._type not in (bool, int, float)

    def read(self, value: Any) -> Any:
        """The value in the field's type."""
        if self.name == "tools":  # Python may give functions
            return value
        try:
            if type(value) is bool and self._type in (int, float):
                raise InputError(f"`{self.name}` should be a number, not {value}")
            return self._adapter.validate_python([value] if self._is_list and type(value) is str else value)
        except ValidationError as error:
            cause = error.errors()[0]["msg"].replace("Value error,", "is unreadable:")
            raise InputError(f"`{self.name}` {cause.removeprefix('Input ')}, not {value!r}") from None

    def add_to(self, parser: Any, *, as_trl: bool = False, required: bool = False) -> None:
        """As `--max-calls`; or `as_trl` does, as `--max_calls` too, with a value after a switch."""
        if self.name == "tools":
            many = {"action": "extend", "nargs": "+"} if as_trl else {"action": "append"}
            parser.add_argument("--tool", dest=self.name, default=SUPPRESS, **_TOOL, **many)
            return
        dashed = self.name.replace("_", "-")
        spellings = list(dict.fromkeys([self.name, dashed] if as_trl else [dashed]))
        own = self._switch(as_trl) if self._type is bool else self._option()
        for name, help in zip(spellings, (self._described, SUPPRESS), strict=False):
            parser.add_argument(
                f"--{name}", dest=self.name, default=SUPPRESS, help=help, required=required, **own
            )
        if self._type is bool:
            negated = [f"--no{dash}{name}" for name, dash in ((dashed, "-"), (self.name, "_"))[: 1 + as_trl]]
            parser.add_argument(
                *negated, dest=self.name, action="store_false", default=SUPPRESS, help=SUPPRESS
            )

    def _switch(self, as_trl: bool) -> dict[str, Any]:
        return {"nargs": "?", "const": True, "metavar": "BOOL"} if as_trl else {"action": "store_true"}

    def _option(self) -> dict[str, Any]:
        choices = "|".join(get_args(self._type)) if get_origin(self._type) is Literal else None
        flag = self._mark(Flag) or Flag(choices or {int: "N", float: "X"}.get(self._type, "TEXT"))
        return {"metavar": flag.metavar, "action": _Once if flag.once else "store"} | (
            {"nargs": "+"} if self._is_list else {}
        )

    @property
    def _described(self) -> str:
        default = self.default
        if isinstance(default, tuple | list):
            default = (" " if self._is_list else ",").join(map(str, default))
        shown = "" if default is None or default is False else f" Default: {default}."
        return f"{self.help}{shown}".replace("%", "%%")

    @property
    def _is_list(self) -> bool:
        """Whether its flag takes several words."""
        return get_origin(self._type) is list and COMMAS not in self.hint.__metadata__

    @cached_property
    def _type(self) -> Any:
        """With no marks, and the first of a union."""
        hint = self.hint
        while get_origin(hint) in (Annotated, Union, UnionType):
            hint = next(each for each in get_args(hint) if each is not NoneType)
        return hint

    @cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.hint)

    def _mark(self, kind: type) -> Any:
        return next((mark for mark in self.hint.__metadata__ if isinstance(mark, kind)), None)


class _Once(Action):
    def __call__(self, parser: Any, given: Namespace, value: Any, flag: str | None = None) -> None:
        if self.dest in given:
            raise InputError(f"{flag} is given twice, and the first would be lost; give it once")
        setattr(given, self.dest, value)


class Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def take_flags(settings: Iterable[Setting], words: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """The values of these settings among flags that are written as TRL's are, and the other words."""
    parser = Parser(add_help=False, allow_abbrev=False)
    for setting in (settings := list(settings)):
        setting.add_to(parser, as_trl=True)
    given, others = parser.parse_known_args(words)
    if any(word.partition("=")[0] == "--tools" for word in others):
        raise InputError("unknown flag --tools; give --tool once for each")
    return dict(read_all(settings, vars(given))), others


def declared(kind: Any) -> dict[str, Setting]:
    """The annotated fields of a dataclass or a pydantic model, from those of its last base on."""
    hints = {
        name: hint
        for base in reversed(kind.__mro__)
        for name, hint in get_annotations(base).items()
        if hasattr(hint, "__metadata__")
    }
    defaults = defaults_of(kind)
    return {name: Setting(name, hint, defaults.get(name)) for name, hint in hints.items()}


def defaults_of(kind: Any) -> dict[str, Any]:
    if issubclass(kind, BaseModel):
        return {name: own.default for name, own in kind.model_fields.items() if not own.is_required()}
    return {
        own.name: own.default_factory() if callable(own.default_factory) else getattr(kind, own.name, None)
        for own in fields(kind)
    }


def pick(kind: type, *names: str, without: Iterable[str] = ()) -> list[Setting]:
    """Some of a class's settings, or with no names all of them."""
    own = declared(kind)
    return [own[name] for name in names or own if name not in without]


def check_fields(settings: Any) -> None:
    """Convert and check a dataclass's fields."""
    for setting in pick(type(settings)):
        setattr(settings, setting.name, setting.read(getattr(settings, setting.name)))


def check_keywords(kind: type, **given: Any) -> None:
    """For a function that takes some of a class's settings as its own keywords."""
    for name, value in given.items():
        declared(kind)[name].read(value)


def read_all(settings: Iterable[Setting], given: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Those of the `given` values that are of these settings, each in its type."""
    return ((own.name, own.read(given[own.name])) for own in settings if own.name in given)


def sort_keywords(given: Mapping[str, Any], *kinds: type) -> list[dict[str, Any]]:
    """For each kind of settings, the keywords that its constructor takes. The first kind to take one wins."""
    left, found = dict(given), []
    for kind in kinds:
        found.append({name: left.pop(name) for name in signature(kind).parameters if name in left})
    if unknown := [name for name, value in left.items() if value is not None]:
        raise InputError(f"bad setting: {unknown[0]}: unknown key")
    return found
