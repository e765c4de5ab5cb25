"""What a study compares, and where its runs go."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, JsonValue, NonNegativeInt

from veg_rl import files
from veg_rl.claims import Identity, Kind, claim, holding
from veg_rl.errors import InputError
from veg_rl.settings.fields import INCIDENTAL, INDIRECT
from veg_rl.settings.training import RecipeConfig

if TYPE_CHECKING:
    from trl import ModelConfig

    from veg_rl.rewards.grpo.config import VegConfig

FORMAT_VERSION = 1
DEFAULT, BASELINE = "default", "outcome_only"  # the arms that the study's target compares
STARTER = "starter"  # its row in the results
_STUDY = Kind("study", "plan.json", holding("plan.json"), FORMAT_VERSION)
_URL = re.compile(r"https?://\S+")
_OF_THE_STUDY = ("seed", "output_dir", "audit_dir")


def _not_the_studys(settings: dict[str, JsonValue]) -> dict[str, JsonValue]:
    if taken := [name for name in _OF_THE_STUDY if name in settings]:
        raise ValueError(f"the study sets `{taken[0]}` for each run")
    return settings


def _not_the_starters(name: str) -> str:
    if name == STARTER:
        raise ValueError("is the name of the model before training")
    return name


_Settings = Annotated[dict[str, JsonValue], AfterValidator(_not_the_studys)]
_Name = Annotated[str, Field(pattern=r"^\w[\w-]*$"), AfterValidator(_not_the_starters)]


class Plan(BaseModel):
    """The study's YAML. An arm's settings override `flags`, then its starter's, then `settings`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    output_dir: Annotated[Path, INCIDENTAL] = Path("runs/reward_study")
    seeds: Annotated[
        list[NonNegativeInt], AfterValidator(lambda s: sorted(set(s))), Field(min_length=1), INDIRECT
    ]
    arms: dict[_Name, _Settings] = Field(min_length=1)
    settings: _Settings = {}
    starters: list[_Settings] = []  # what differs between starting models, which take the seeds in turn
    flags: list[str] = []
    # Reported separately. By default, the items that the starter gets wrong are.
    hard_category: Annotated[str | None, INCIDENTAL] = None

    @classmethod
    def load(cls, path: str | Path, **changes: Any) -> Self:
        """A change of None keeps the file's value."""
        given = {name: value for name, value in changes.items() if value is not None}
        with files.validating(path):
            return cls.model_validate(files.read_yaml(Path(path)) | given)

    @classmethod
    def of_folder(cls, folder: str | Path) -> Self:
        path = Path(folder) / "plan.json"
        if not path.is_file():
            raise InputError(f"{folder} holds no study: it has no plan.json")
        stored = _STUDY.stored(Path(folder))
        del stored["format_version"]
        with files.validating(path):
            return cls.model_validate(stored | {"output_dir": folder})

    def folder(self, arm: str, seed: int) -> Path:
        return self.output_dir / arm / f"seed-{seed}"

    def finished(self, arm: str, seed: int) -> bool:
        return (self.folder(arm, seed) / "compare.json").exists()  # the recipe writes it last

    def starter_of(self, seed: int) -> int:
        return seed % (len(self.starters) or 1)

    def settings_of(self, arm: str, seed: int) -> tuple[RecipeConfig, "VegConfig", "ModelConfig"]:
        from veg_rl.rewards.recipe.stages import parse_settings

        if taken := [flag for flag in self.flags if flag.partition("=")[0] in ("--seed", "--audit_dir")]:
            raise InputError(f"the study sets {taken[0]} for each run; it takes --seeds and --output_dir")
        folder = str(self.folder(arm, seed))
        own: dict[str, JsonValue] = {**self.arms[arm], "seed": seed, "output_dir": folder}
        starter = self.starters[self.starter_of(seed)] if self.starters else {}
        # The study compares rewards, and a survey's lessons would do much of their work.
        return parse_settings(self.flags, {"survey": False} | self.settings | starter, own)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Write `plan.json`. Arms and seeds may be added, but the settings of a finished run are fixed."""
        content = self.model_dump(mode="json", exclude={"output_dir"})
        # A judge's URL may hold a key. The runs record which judge they had.
        for settings in (content["settings"], *content["starters"]):
            settings.pop("judge_url", None)
        content["flags"] = [_URL.sub("URL", flag) for flag in self.flags]
        begun = {path.parts[-3] for path in self.output_dir.glob("*/seed-*/compare.json")}
        arms = Identity({arm: own for arm, own in self.arms.items() if arm in begun})
        shared = {name: content[name] for name in ("settings", "starters", "flags")}
        fixed = Identity.of(self, arms=arms, **shared) if begun else Identity()
        with claim(self.output_dir, _STUDY, fixed, content, wait=True):
            earlier = self.of_folder(self.output_dir)
            seeds = sorted({*earlier.seeds, *self.seeds})
            _STUDY.record(self.output_dir, content | {"arms": earlier.arms | self.arms, "seeds": seeds})
            yield


def reference_of(arms: Iterable[str]) -> str:
    """The arm that the others are held against: `default`, or else the first."""
    names = [name for name in arms if name != STARTER]
    return DEFAULT if DEFAULT in names or not names else names[0]
