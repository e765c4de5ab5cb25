"""Reads our settings together with TRL's, from flags and from a YAML file."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from inspect import get_annotations
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from trl import ModelConfig, TrlParser

from veg_rl.errors import InputError, brief
from veg_rl.files import read_settings
from veg_rl.settings.fields import Setting, pick, read_all, take_flags

Own = TypeVar("Own")
Training = TypeVar("Training")

_DEFAULTS = {
    "save_steps": 25,  # the stock 500 would be a day's work on a 7B model
    "save_total_limit": 2,
}


class _Theirs(TrlParser):
    """The flags of the class that ours extends, and of TRL's `ModelConfig`."""

    def __init__(self, training: type) -> None:
        base = next(own for own in training.__mro__ if not own.__module__.startswith("veg_rl."))
        super().__init__((base, ModelConfig), add_help=False)

    def error(self, message: str) -> NoReturn:
        raise InputError(message)

    def values(self, flags: Sequence[str], defaults: Mapping[str, Any]) -> dict[str, Any]:
        if unknown := self.set_defaults_with_config(**defaults):
            raise InputError(f"unknown setting `{unknown[0].removeprefix('--')}`")
        given, rest = self.parse_known_args(flags)
        if rest:
            raise InputError(f"unknown flag {rest[0]}")
        return dict(vars(given))


def read_config(path: Path, kinds: tuple[type, type], *more_texts: str) -> dict[str, Any]:
    """A YAML file's settings, each as the same flag would give it."""
    parser = _Theirs(kinds[1])
    actions = {action.dest: action for action in reversed(parser._actions)}
    theirs = (name for name, own in actions.items() if own.type is str or own.choices)
    settings = read_settings(path, {*more_texts, *theirs, *(own.name for own in _ours(kinds) if own.is_text)})
    # From the annotations, because the parser strips `None` from the types of a dataclass's fields.
    hints = (get_annotations(base) for kind in parser.dataclass_types for base in kind.__mro__)
    optional = {name for own in hints for name, hint in own.items() if "None" in str(hint)}
    for name, value in settings.items():
        if (action := actions.get(name.replace("-", "_"))) is None:
            continue
        if value is None and isinstance(action.default, float | int) and action.dest not in optional:
            raise InputError(f"{path}: `{name}` must have a value; leave the line out for the default")
        if action.nargs == "+" and not isinstance(value, list | None):
            settings[name] = [value]
    return settings


def parse_flags(
    kinds: tuple[type[Own], type[Training]],
    flags: Sequence[str],
    defaults: Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
) -> tuple[Own, Training, ModelConfig]:
    """`kinds` are a class of our settings, and one that extends a trainer's with more of ours."""
    ours, overrides, defaults = _ours(kinds), overrides or {}, {**_DEFAULTS, **defaults}
    names = {setting.name for setting in ours}
    typed, rest = take_flags(ours, flags)
    # Renamed in transformers 5.23. The old name works in every version, but the newer ones warn of it.
    if "gradient_checkpointing" in defaults and hasattr(kinds[1], "activation_checkpointing"):
        defaults["activation_checkpointing"] = defaults.pop("gradient_checkpointing")

    def theirs(words: Sequence[str], given: Mapping[str, Any]) -> dict[str, Any]:
        values = _Theirs(kinds[1]).values(words, {key: own for key, own in given.items() if key not in names})
        return {key: own for key, own in values.items() if key not in names}

    def made(kind: Any) -> Any:
        return kind(**{own.name: values[own.name] for own in fields(kind) if own.init and own.name in values})

    try:
        last = (
            {key: own for key, own in theirs([], overrides).items() if key in overrides} if overrides else {}
        )
        values = theirs(rest, defaults) | last | dict(read_all(ours, {**defaults, **typed, **overrides}))
        return made(kinds[0]), made(kinds[1]), made(ModelConfig)
    except (TypeError, ValueError) as error:
        raise InputError(brief(error)) from None


def _ours(kinds: Sequence[type]) -> list[Setting]:
    return [setting for kind in kinds for setting in pick(kind)]
