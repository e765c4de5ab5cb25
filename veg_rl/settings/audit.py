"""The settings of an audit and a survey. Training and the gate share many of them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from veg_rl.files import validating
from veg_rl.settings.fields import (
    COMMAS,
    DIR,
    FILE,
    INCIDENTAL,
    INDIRECT,
    JSON,
    NAME,
    URL,
    Amount,
    Count,
    Flag,
    Share,
)

CONCURRENCY = 32
TIMEOUT = 1200  # seconds; replies are not streamed, so a long one sends nothing for minutes
BATCH_SIZE, CPU_BATCH_SIZE = 8, 4
# Listed from the files, because importing their package would slow `--help` down.
_DIALECTS = sorted(path.stem for path in (Path(__file__).parents[1] / "agent" / "dialects").glob("*.yaml"))

Level = Literal["policy", "trajectory", "step"]
Corruption = Literal["random_crop", "noise", "blank"]
Control = Literal["no_image", "placeholder", "not_run"]
Levels = Annotated[tuple[Level, ...], COMMAS, Field(min_length=1), Flag("NAME,NAME")]
Corruptions = Annotated[tuple[Corruption, ...], COMMAS, Field(min_length=1), Flag("NAME,NAME")]
Dtype = Literal["float32", "bfloat16", "float16"]


@dataclass(kw_only=True)
class CacheSettings:
    cache_gib: Annotated[
        Amount | None, "Cap on the caches, in GiB. Default: half of the free GPU memory; CPU: 2.", INCIDENTAL
    ] = None
    feature_dir: Annotated[
        str | Path | None, "Keep a frozen vision encoder's features here, for later runs.", DIR, INCIDENTAL
    ] = None


@dataclass(kw_only=True)
class ModelSettings(CacheSettings):
    """Where a model runs. None leaves the choice to its engine, which refuses the others' settings."""

    base_url: Annotated[
        str | None, "A vLLM or other OpenAI-style server. Its key is $VEG_RL_API_KEY.", URL, INCIDENTAL
    ] = None
    concurrency: Annotated[Count | None, f"Requests at once. Default: {CONCURRENCY}.", INCIDENTAL] = None
    timeout: Annotated[Count | None, f"Seconds to wait for it. Default: {TIMEOUT}.", INCIDENTAL] = None
    engine: Annotated[Literal["transformers", "vllm"] | None, "In process. Default: transformers."] = None
    dtype: Annotated[Dtype | None, "Default: the model's own, and float32 on a CPU."] = None
    device: Annotated[str | None, "For transformers, such as cuda:1. Default: any GPU.", NAME] = None
    load_in_4bit: Annotated[bool | None, "For transformers: as QLoRA trains. Default: as an adapter was."] = (
        None
    )
    batch_size: Annotated[
        Count | None, f"For transformers. Default: {BATCH_SIZE}; CPU: {CPU_BATCH_SIZE}.", INCIDENTAL
    ] = None
    tensor_parallel_size: Annotated[Count | None, "For vllm: how many GPUs.", INCIDENTAL] = None
    engine_args: Annotated[
        dict[str, Any] | Mapping[str, Any] | None, JSON, "For vllm: further engine arguments.", Flag("JSON")
    ] = None


@dataclass(kw_only=True)
class FileSettings:
    image_root: Annotated[
        str | Path | None, "Where image paths start. Default: the data file's folder.", DIR, INDIRECT
    ] = None
    encoding: Annotated[str | None, "Of text that is not Unicode, such as cp1252.", NAME, INDIRECT] = None
    metric: Annotated[
        Literal["anls", "vqa", "relaxed"] | None,
        "Score free text as DocVQA, TextVQA or ChartQA does. Default: a benchmark's own.",
        INDIRECT,
    ] = None


@dataclass(kw_only=True)
class ItemSettings(FileSettings):
    limit: Annotated[Count | None, "Take only the first N items."] = None
    trajectories: Annotated[
        str | Path | None, "Take these rollouts: OpenAI-style messages, or a trainer's log.", FILE, INDIRECT
    ] = None


@dataclass(kw_only=True)
class DialectSettings:
    """Which dialect, and the changes that training allows too. None keeps the dialect's own value."""

    dialect: Annotated[  # from Python, also a `Dialect`
        Any, f"{', '.join(_DIALECTS)} or a file. Default: the model's.", Flag("NAME_OR_YAML"), INDIRECT
    ] = None
    wording: Annotated[
        str | Path | None, "Prompts from a copy of the model's repository, or a YAML file.", FILE, INDIRECT
    ] = None
    max_calls: Annotated[Count | None, "The call limit."] = None
    max_pixels: Annotated[Count | None, "The most pixels that the question's image is shown with."] = None


@dataclass(kw_only=True)
class DialectChoice(DialectSettings):
    coordinates: Annotated[
        str | float | None,
        "The unit of boxes: a grid size such as 1000, shown_pixels, original_pixels or uncapped_pixels.",
        Flag("UNIT"),
    ] = None
    max_turn_tokens: Annotated[int | None, "The most tokens in one turn."] = None
    max_tokens: Annotated[int | None, "Tokens after the first prompt, observations included."] = None
    temperature: Annotated[float | None, "0 is greedy."] = None
    top_p: Annotated[float | None, "Sample from the likeliest tokens that hold this probability."] = None
    top_k: Annotated[int | None, "Sample from this many of the likeliest tokens."] = None
    presence_penalty: Annotated[float | None, "Subtracted from the logit of a token that was said."] = None


@dataclass(kw_only=True)
class CodeSettings:
    """These let code run, so the --config file of a command cannot set them."""

    allow_code: Annotated[bool, "Run the Python that the model writes, in a sandbox.", INCIDENTAL] = False
    tools: Annotated[list[str] | None, INDIRECT] = None  # the flag is `--tool`, once for each


@dataclass(kw_only=True)
class JudgeSettings:
    judge_url: Annotated[
        str | None, "A server that judges free text. Its key is $VEG_RL_JUDGE_API_KEY.", URL, INCIDENTAL
    ] = None
    judge_model: Annotated[str | None, "The judge's name on that server.", NAME] = None


@dataclass(kw_only=True)
class RunSettings:
    shard: Annotated[str | None, "Take one of N parts of the items, for `merge`.", Flag("I/N")] = None
    survey: Annotated[
        str | Path | None, "A survey of these items, for aim and adaptiveness with no boxes.", DIR, INCIDENTAL
    ] = None
    skip_check: Annotated[bool, "Go on even if the set-up fails a check.", INCIDENTAL] = False


class Cutoffs(NamedTuple):
    """The thresholds of one kind of item."""

    tau_sat: float
    epsilon: float

    def saturated(self, gap: float) -> bool:
        """Whether the model is already sure. The audit, the reward and the gate all use this test."""
        return gap > self.tau_sat


Epsilon = Annotated[float, Field(gt=0, le=2), "A VEG below this counts as none."]
TauSat = Annotated[Share, "A call that is made at a gap above this is saturated."]
TauSatText = Annotated[Share, "The same for free text, whose reading is a likelihood."]
EpsilonText = Annotated[float, Field(gt=0, le=1), "The least VEG that counts, for free text."]


class Thresholds(BaseModel):
    """Applied to saved readings, so they can be changed with no model."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    tau_sat: TauSat = 0.95
    tau_sat_text: TauSatText = 0.9
    epsilon: Epsilon = 0.01
    epsilon_text: EpsilonText = 0.01

    def of(self, *, free_text: bool) -> Cutoffs:
        if free_text:
            return Cutoffs(self.tau_sat_text, self.epsilon_text)
        return Cutoffs(self.tau_sat, self.epsilon)


class AuditSettings(Thresholds):
    levels: Annotated[Levels, "The levels to run."] = get_args(Level)
    corruptions: Annotated[Corruptions, "What replaces the crops at the trajectory level."] = get_args(
        Corruption
    )
    controls: Annotated[
        tuple[Control, ...],
        COMMAS,
        Field(exclude_if=lambda names: not names),
        Flag("NAME,NAME"),
        "Further arms: no_image, placeholder (a text in each crop's place), not_run (it cannot call).",
    ] = ()
    crops: Annotated[Literal["model", "gold"], "gold makes the call at each item's boxes."] = "model"
    # The placebo needs two.
    counterfactuals: Annotated[int, Field(ge=2), "Random crops to compare each crop with."] = 3
    look_alike: Annotated[
        bool, Field(exclude_if=lambda on: not on), "Also compare each crop with the most similar region."
    ] = False
    shuffle_options: Annotated[
        bool | None, "Default: if the gold option keeps one place. --no-shuffle-options forbids it."
    ] = None
    seed: Annotated[int, "Of every random draw."] = 0

    @field_validator("levels", "corruptions", "controls")
    @classmethod
    def _in_order(cls, names: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        known = get_args({"levels": Level, "corruptions": Corruption}.get(str(info.field_name), Control))
        return tuple(name for name in known if name in names)

    @model_validator(mode="after")
    def _look_alike_is_probed(self) -> Self:
        if self.look_alike and "step" not in self.levels:
            raise ValueError("look_alike needs the step level")
        return self

    @classmethod
    def taken_from(cls, options: dict[str, Any], base: Self | None = None) -> Self:
        """The defaults, or else `base`, changed by the `options` that name a field. Those are removed."""
        given = {name: options.pop(name) for name in cls.model_fields if name in options}
        with validating("bad setting"):
            return cls(**(base.model_dump(exclude_unset=True) if base else {}) | given)

    @property
    def thresholds(self) -> Thresholds:
        return Thresholds(**self.model_dump(include=set(Thresholds.model_fields)))


Depth = Annotated[
    int, Field(ge=1, le=8), "The most sizes of crop that a survey tries, each half of the last."
]


class SurveySettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    depth: Depth = 3


@dataclass
class ReportSettings:
    page_mb: Annotated[Count, "The most megabytes of the HTML report."] = 18  # so that it can be sent by mail
    image_root: Annotated[str | None, "Where to look for images that have moved.", DIR] = None


@dataclass
class CompareSettings:
    accuracy_margin: Annotated[Share, "The loss of accuracy that a verdict allows, as a fraction."] = 0.02
    force: Annotated[bool, "Compare runs that were not measured alike."] = False
    steps: Annotated[
        list[int] | None, COMMAS, "Each run's training step. Default: its model's.", Flag("N,N")
    ] = None
