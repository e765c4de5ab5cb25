"""The choices that shape an audit's figures, beside the model, the items and the dialect."""

from typing import Any, Literal, NamedTuple, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from veg_rl.files import validating

Level = Literal["policy", "trajectory", "step"]
Corruption = Literal["random_crop", "noise", "blank"]


class Cutoffs(NamedTuple):
    """The thresholds of one kind of item."""

    tau_sat: float
    epsilon: float

    def saturated(self, gap: float) -> bool:
        """Whether the model is already sure. The audit, the reward and the gate all use this test."""
        return gap > self.tau_sat


class Thresholds(BaseModel):
    """Applied to saved readings, so they can be changed with no model."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    tau_sat: float = Field(default=0.95, ge=0, le=1)  # above this gap, the question is already answered
    epsilon: float = Field(default=0.01, gt=0, le=2)  # below this, a VEG counts as none
    # Free text is read as a likelihood, which has another scale.
    tau_sat_text: float = Field(default=0.9, ge=0, le=1)
    epsilon_text: float = Field(default=0.01, gt=0, le=1)

    def of(self, *, free_text: bool) -> Cutoffs:
        if free_text:
            return Cutoffs(self.tau_sat_text, self.epsilon_text)
        return Cutoffs(self.tau_sat, self.epsilon)


class SurveySettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    depth: int = Field(default=3, ge=1, le=8)  # the most sizes of crop that an item is read with


class AuditSettings(Thresholds):
    levels: tuple[Level, ...] = Field(default=get_args(Level), min_length=1)
    corruptions: tuple[Corruption, ...] = Field(default=get_args(Corruption), min_length=1)
    crops: Literal["model", "gold"] = "model"
    counterfactuals: int = Field(default=3, ge=2)  # the placebo needs two
    look_alike: bool = Field(default=False, exclude_if=lambda on: not on)  # one more, which is only reported
    shuffle_options: bool | None = None  # by default, only if the gold option keeps one place
    seed: int = 0

    @field_validator("levels", "corruptions", mode="before")
    @classmethod
    def _split(cls, names: Any) -> Any:
        return [name.strip() for name in names.split(",")] if isinstance(names, str) else names

    @field_validator("levels", "corruptions")
    @classmethod
    def _in_order(cls, names: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        known = get_args(Level if info.field_name == "levels" else Corruption)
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
