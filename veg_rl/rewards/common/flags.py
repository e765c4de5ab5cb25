"""The parser that reads our settings together with TRL's, and the settings that choose a dialect."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from inspect import get_annotations
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from trl import TrlParser

from veg_rl.agent.dialect import Dialect
from veg_rl.audit import Model
from veg_rl.errors import InputError, brief
from veg_rl.files import read_settings
from veg_rl.models.dialect_choice import DialectChoice
from veg_rl.rewards.episodes.settings import setting
from veg_rl.rewards.grpo.config import VegConfig

A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")

_ONE_SOURCE = ("dataset_name", "audit_dataset")
_DEFAULTS = {
    "save_steps": 25,  # the stock 500 would be a day's work on a 7B model
    "save_total_limit": 2,
}


@dataclass
class DialectConfig:
    dialect: str | None = setting(None, "A name or a YAML file. Default: chosen as by the audit.")
    wording: str | None = setting(None, "Prompts to use in place of the dialect's, as in the audit.")
    max_calls: int | None = setting(None, "The call limit. Default: the dialect's.")
    max_pixels: int | None = setting(None, "Most pixels in the overview. Default: the dialect's.")

    def dialect_for(self, model: str) -> Dialect:
        limits: dict[str, Any] = {"max_calls": self.max_calls, "max_pixels": self.max_pixels}
        return DialectChoice(self.dialect, self.wording, **limits).for_model(Model(model))


class _Parser(TrlParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(message)


def read_config(path: Path, kinds: Sequence[type], *more_texts: str) -> dict[str, Any]:
    """A YAML file's settings, each as the same flag would give it."""
    actions = {action.dest: action for action in reversed(_Parser(kinds)._actions)}
    texts = (name for name, own in actions.items() if own.type is str or own.choices)
    settings = read_settings(path, {*more_texts, *texts})
    optional = {name for kind in kinds for base in kind.__mro__ for name in _optional_in(base)}
    for name, value in settings.items():
        if (action := actions.get(name.replace("-", "_"))) is None:
            continue
        if value is None and isinstance(action.default, float | int) and action.dest not in optional:
            raise InputError(f"{path}: `{name}` must have a value; leave the line out for the default")
        if action.nargs == "+" and not isinstance(value, list | None):
            settings[name] = [value]
    return settings


def _optional_in(kind: type) -> list[str]:
    """From the annotations, because the parser strips `None` from the types of a dataclass's fields."""
    return [name for name, annotation in get_annotations(kind).items() if "None" in str(annotation)]


def parse_flags(
    kinds: tuple[type[A], type[B], type[C]], flags: Sequence[str], defaults: Mapping[str, Any]
) -> tuple[A, B, C]:
    named = [flag.partition("=")[0].replace("-", "_") for flag in flags]
    if twice := [name for name in _ONE_SOURCE if named.count(f"__{name}") > 1]:
        raise InputError(f"--{twice[0]} is given twice, and takes one source; put the items in one file")
    values = {**_DEFAULTS, **defaults}
    # Renamed in transformers 5.23. The old name works in every version, but the newer ones warn of it.
    if "gradient_checkpointing" in values and hasattr(VegConfig, "activation_checkpointing"):
        values["activation_checkpointing"] = values.pop("gradient_checkpointing")
    parser = _Parser(kinds, usage="%(prog)s [--config YAML] [flags]")
    if unknown := parser.set_defaults_with_config(**values):
        raise InputError(f"unknown setting `{unknown[0].removeprefix('--')}`")
    try:
        own, training, model, rest = parser.parse_args_into_dataclasses(
            list(flags), return_remaining_strings=True
        )
    except (TypeError, ValueError) as error:
        raise InputError(brief(error)) from None
    if rest:
        raise InputError(f"unknown flag {rest[0]}")
    return own, training, model
