"""The recipe's settings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from trl import ModelConfig

from veg_rl.audit.settings import SurveySettings
from veg_rl.errors import InputError, check_counts
from veg_rl.rewards.common.flags import DialectConfig, parse_flags
from veg_rl.rewards.episodes.settings import setting
from veg_rl.rewards.grpo.config import VegConfig

_RECIPE_DEFAULTS = {
    "output_dir": "runs/grpo_veg",
    "ddp_timeout": 24 * 3600,  # processes wait for one another's audits
}


@dataclass
class RecipeConfig(DialectConfig):
    dataset_name: str | None = setting(None, "Training items: any file, folder or name that the audit reads.")
    audit_dataset: str | None = setting(None, "Held-out items. Default: split off the training items.")
    audit_share: float = setting(0.1, "The share of images to hold out when there is no audit_dataset.")
    audit_limit: int | None = setting(None, "Audit only the first N held-out items.")
    audit_levels: str = setting("policy,trajectory,step", "Levels of both audits; the verdict needs step.")
    audit_corruptions: str = setting("random_crop", "Corruptions of both audits.")
    audit_dir: str | None = setting(None, "Where before/, after/ and compare.json go. Default: output_dir.")
    audit_seed: int | None = setting(None, "Of the held-out split, the audits and the survey. Default: seed.")
    image_root: str | None = setting(None, "Where image paths start. Default: each data file's folder.")
    encoding: str | None = setting(None, "Of a text file that is not Unicode, such as cp1252.")
    reward_funcs: list[str] | None = field(
        default=None, metadata={"help": "TRL reward functions, as FILE.py:NAME or MODULE:NAME."}
    )
    survey: bool = setting(True, "Survey the training items, unless they have a `need`. False: use no need.")
    survey_items: int | None = setting(None, "Survey and train on N items. Default: as many as GRPO draws.")
    survey_depth: int = setting(SurveySettings().depth, "The most sizes of crop that the survey tries.")
    choose_items: bool = setting(True, "Leave the items on which no crop helped out of GRPO.")
    lesson_epochs: float = setting(1.0, "Passes of lessons on the found boxes, before GRPO. 0 means none.")
    lesson_learning_rate: float | None = setting(None, "Default: 2e-4 for an adapter, and 1e-5 otherwise.")
    lesson_batch_size: int = setting(8, "Items in one step of the lessons.")

    def __post_init__(self) -> None:
        counts = "survey_items", "survey_depth", "lesson_batch_size"
        check_counts(**{name: getattr(self, name) for name in counts})
        if not self.lesson_epochs >= 0:
            raise InputError(f"`lesson_epochs` must be 0 or more, not {self.lesson_epochs}")

    @property
    def surveying(self) -> dict[str, Any] | None:
        """The settings that say how a survey shapes training."""
        own = {name: value for name, value in vars(self).items() if name.startswith(("survey_", "lesson_"))}
        return own | {"choose_items": self.choose_items} if self.survey else None


KINDS = RecipeConfig, VegConfig, ModelConfig


def parse_settings(
    flags: Sequence[str], defaults: Mapping[str, Any]
) -> tuple[RecipeConfig, VegConfig, ModelConfig]:
    """Parse TRL's flags and the recipe's. Flags override `defaults`."""
    return parse_flags(KINDS, flags, {**_RECIPE_DEFAULTS, **defaults})
