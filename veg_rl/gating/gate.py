"""The trained gate. These classes are also the schema of `gate.json`."""

import logging
import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, JsonValue, PositiveInt, field_validator, model_validator

from veg_rl.agent.dialect import Dialect
from veg_rl.agent.loading import short_name
from veg_rl.claims import Identity, claim, differences, holding
from veg_rl.claims import Kind as FolderKind
from veg_rl.errors import InputError
from veg_rl.files import validating
from veg_rl.gating.features import Features, Kind, Situation

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
FILE = "gate.json"
_GATE = FolderKind("gate", FILE, holding(FILE), FORMAT_VERSION)
_NUMBERED = re.compile(r"(checkpoint|(global_)?step|epoch)[-_]?\d+")

Candidate = Literal["call_limit", "confidence", "classifier", "gain"]  # from the simplest
CANDIDATE_NAMES: dict[Candidate, str] = {
    "call_limit": "call limit",
    "confidence": "confidence threshold",
    "classifier": "classifier",
    "gain": "gain classifier",
}
CLASSIFIERS: tuple[Candidate, ...] = ("classifier", "gain")  # they differ only in their labels


class Stored(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Split(Stored):
    feature: str
    at: float
    low: "float | Split"  # up to and including `at`
    high: "float | Split"

    @field_validator("feature")
    @classmethod
    def _known(cls, name: str) -> str:
        if name not in Features._fields:
            raise ValueError(f"there is no feature {name!r}")
        return name


class Classifier(Stored):
    """The sum of the trees and the intercept is the log-odds that a probe point is labelled `answer`."""

    intercept: float
    trees: tuple[float | Split, ...]

    def probability(self, features: Features) -> float:
        rounded = np.array(features, np.float32)  # scikit-learn's trees compare in float32
        values = dict(zip(Features._fields, rounded.tolist(), strict=True))
        total = self.intercept
        for node in self.trees:
            while isinstance(node, Split):
                node = node.low if values[node.feature] <= node.at else node.high
            total += node
        return 0.5 + math.tanh(total / 2) / 2


class Scorer(Stored):
    chosen: Candidate = "classifier"  # format version 1 had no other
    classifier: Classifier | None
    least_mass: float  # readings with less probability on the options are out of distribution
    most_calls: int | None = None  # after these, a classifier scores 1: it has taken over a call limit

    @model_validator(mode="after")
    def _has_what_it_chose(self) -> Self:
        if (self.classifier is None) == (self.chosen in CLASSIFIERS):
            raise ValueError("a rule has a `classifier` if, and only if, it has `chosen` one")
        return self

    def score(self, situation: Situation) -> float:
        """The calls so far, the top probability, or the classifier's; minus infinity if it cannot say."""
        if self.classifier:
            return self.bounded(self.classifier.probability(situation.features), situation)
        return self.bounded(
            situation.calls if self.chosen == "call_limit" else situation.belief.top, situation
        )

    def bounded(self, score: float, situation: Situation) -> float:
        """The score, unless `least_mass` or `most_calls` overrules it."""
        if situation.belief.mass < self.least_mass:
            return -math.inf
        return 1 if self.most_calls is not None and situation.calls >= self.most_calls else score


class Rule(Scorer):
    """For one kind of question: answer once the score reaches the threshold."""

    threshold: float = Field(ge=0)
    typical_size: tuple[PositiveInt, PositiveInt]  # for a request whose image is a link
    # The simple candidates' thresholds, which are the baselines. None if no threshold meets the budget.
    confidence: float | None
    call_limit: int | None
    figures: dict[str, JsonValue]  # the cross-fitted estimate

    @model_validator(mode="after")
    def _can_be_reached(self) -> Self:
        if self.threshold > 1 and self.chosen != "call_limit":
            raise ValueError("the `threshold` on a probability is at most 1")
        return self

    def reads_after(self, calls: int) -> bool:
        """A call limit needs no reading until it is reached."""
        return self.chosen != "call_limit" or calls >= self.threshold


class Gate(Stored):
    format_version: int = 1  # `train_gate` writes the current one
    budget: float
    seed: int
    model: dict[str, JsonValue]  # as its audits describe it
    dialect: Dialect
    rules: dict[Kind, Rule] = Field(min_length=1)
    left_out: dict[Kind, str]  # why a kind that the audits held has no rule
    images: dict[str, str | None]  # each image of its audits: its file digest, and its pixel digest
    clusters: list[str] = Field(default=[], exclude_if=lambda digests: not digests)  # of their names
    several_images: bool = Field(default=False, exclude_if=lambda several: not several)  # some items had them

    @classmethod
    def load(cls, folder: "str | Path | Gate") -> "Gate":
        if isinstance(folder, Gate):
            return folder
        path = Path(folder) if Path(folder).name == FILE else Path(folder) / FILE
        if not path.is_file():
            raise InputError(f"{folder} holds no gate: it has no {FILE}")
        with validating(path):
            return cls.model_validate(_GATE.stored(path.parent))

    def save(self, folder: Path) -> Self:
        """Write `gate.json`. A different gate in the folder may be in use, so it is never overwritten."""
        with claim(folder, _GATE, Identity.of(self), self.model_dump(mode="json")):
            return self

    def is_for(self, model: Mapping[str, Any]) -> bool:
        return same_model(self.model, model)

    def other_model(self, model: Mapping[str, Any]) -> str | None:
        """A sentence that says so, if the gate was fitted for another model."""
        other = "other weights of that name" if model["name"] == self.model["name"] else model["name"]
        return (
            None if self.is_for(model) else f"The gate was trained for {self.model['name']}, not for {other}."
        )

    def mismatches(self, model: Mapping[str, Any], dialect: Dialect) -> list[str]:
        """Why its budget may not hold for this model and dialect. Each is also logged as a warning."""
        found = list(filter(None, [self.other_model(model)]))
        if changed := dialect_changes(self.dialect, dialect):
            found.append(f"The dialect differs from the gate's in {', '.join(changed[:3])}.")
        warnings = [f"{text} Its budget may not hold." for text in found]
        for warning in warnings:
            log.warning("%s", warning)
        return warnings


def _last_names(model: str) -> str:
    """A model keeps its name when it is copied to a server, but every training has a checkpoint-100."""
    name = short_name(model)
    return f"{Path(model).parent.name}/{name}" if _NUMBERED.fullmatch(name) else name


def same_model(
    one: Mapping[str, Any], other: Mapping[str, Any], known_as: Callable[[str], str] = _last_names
) -> bool:
    """By their digests if both have them, and otherwise by a server's `root` or by their names."""
    if digests := [
        key for key in ("weights", "weights_in_memory", "configuration") if one.get(key) and other.get(key)
    ]:
        return all(one[key] == other[key] for key in digests)
    keys = ["root"] if one.get("root") and other.get("root") else ["name", "root"]
    ours, theirs = ({known_as(str(each[key])) for key in keys if each.get(key)} for each in (one, other))
    return bool(ours & theirs)


def dialect_changes(one: Dialect, other: Dialect) -> list[str]:
    old, new = (each.model_dump(mode="json", exclude={"wording", "video"}) for each in (one, other))
    return differences(old, new)
