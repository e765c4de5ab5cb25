"""The parser that reads our settings together with TRL's, and the settings that choose a dialect."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from trl import TrlParser

from veg_rl.agent.dialect import Dialect
from veg_rl.audit import Model
from veg_rl.errors import InputError, brief
from veg_rl.models.dialect_choice import DialectChoice
from veg_rl.rewards.episodes.settings import setting
from veg_rl.rewards.grpo.config import VegConfig

A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")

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


def parse_flags(
    kinds: tuple[type[A], type[B], type[C]], flags: Sequence[str], defaults: Mapping[str, Any]
) -> tuple[A, B, C]:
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
