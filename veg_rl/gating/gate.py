"""The trained gate. These classes are also the schema of `gate.json`."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, JsonValue, PositiveInt, model_validator

from veg_rl.agent.dialect import Dialect
from veg_rl.agent.loading import short_name
from veg_rl.errors import InputError
from veg_rl.files import check_version, differences, make_folder, read_json, validating, write_json
from veg_rl.gating.classifier import Classifier, Stored
from veg_rl.gating.features import Kind, Situation

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
FILE = "gate.json"

Candidate = Literal["call_limit", "confidence", "classifier"]  # from the simplest
CANDIDATE_NAMES: dict[Candidate, str] = {
    "call_limit": "call limit",
    "confidence": "confidence threshold",
    "classifier": "classifier",
}


class Scorer(Stored):
    chosen: Candidate = "classifier"  # format version 1 had no other
    classifier: Classifier | None
    least_mass: float  # readings with less probability on the options are out of distribution
    most_calls: int | None = None  # after these, a classifier scores 1: it has taken over a call limit

    @model_validator(mode="after")
    def _has_what_it_chose(self) -> Self:
        if (self.classifier is None) == (self.chosen == "classifier"):
            raise ValueError("a rule has a `classifier` if, and only if, that is what it has `chosen`")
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
        content = read_json(path)
        check_version(content, FORMAT_VERSION, path)
        with validating(path):
            return cls.model_validate(content)

    def save(self, folder: Path) -> Self:
        """Write `gate.json`. A different gate in the folder may be in use, so it is never overwritten."""
        if (folder / FILE).exists() and self.load(folder) != self:
            raise InputError(f"{folder} holds another gate; choose a new output folder")
        make_folder(folder)
        write_json(folder / FILE, self.model_dump(mode="json"))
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


def same_model(one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
    """Compare weight digests or servers' `root` if both have them, and otherwise names without folders."""
    if one.get("weights") and other.get("weights"):
        return bool(one["weights"] == other["weights"])
    keys = ["root"] if one.get("root") and other.get("root") else ["name", "root"]
    ours, theirs = ({short_name(str(each[key])) for key in keys if each.get(key)} for each in (one, other))
    return bool(ours & theirs)


def dialect_changes(one: Dialect, other: Dialect) -> list[str]:
    old, new = (each.model_dump(mode="json", exclude={"wording", "video"}) for each in (one, other))
    return differences(old, new)
