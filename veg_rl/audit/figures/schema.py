"""The types of summaries and comparisons. JSON, tables, pages and exports are all made from these."""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from veg_rl.audit.figures.readout import Readout
from veg_rl.audit.figures.stats import MISSING, Estimate
from veg_rl.settings.audit import Thresholds


class Figures(BaseModel):
    """In JSON, an `Estimate` named `x` is two keys: its value in `x`, and its interval in `x_ci`."""

    @model_validator(mode="before")
    @classmethod
    def _join(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        return {name: Estimate.read(given, name) if f"{name}_ci" in given else given[name] for name in given}

    @model_serializer(mode="wrap")
    def _split(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        flat: dict[str, Any] = {}
        for name, value in dump(self).items():
            flat |= own.named(name) if isinstance(own := getattr(self, name), Estimate) else {name: value}
        return flat

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_unset=True)


class ArmFigures(Figures):
    acc: Estimate
    mean_calls: Estimate
    unparsed: Estimate
    endings: dict[str, int]
    malformed_calls: int
    dropped_calls: int
    unlocated_calls: int
    tool_errors: int = 0  # well-formed calls on which a user's function raised
    passed_through_calls: int = 0
    score: Estimate = MISSING  # if the items have a metric


class PolicyLevel(Figures):
    acc_tool: Estimate
    acc_direct: Estimate
    ate: Estimate
    won: Estimate = MISSING  # right only with the tool. The ATE is `won` minus `lost`
    lost: Estimate = MISSING
    # If the items have a metric.
    score_tool: Estimate = MISSING
    score_direct: Estimate = MISSING
    score_ate: Estimate = MISSING


class ControlFigures(Figures):
    acc: Estimate
    ate: Estimate  # the control minus the tool arm
    over_direct: Estimate
    ate_forced: Estimate


class TrajectoryLevel(Figures):
    """The figures of one corruption's arm."""

    acc: Estimate
    ate: Estimate
    hit_max: Estimate
    acc_forced: Estimate
    ate_forced: Estimate
    forced_unparsed: int
    barely_changed_calls: int  # their box is so large that the random crop overlaps most of it


class CallFigures(Figures):
    calls: int
    scored: int  # those that have a VEG
    mean_veg: Estimate
    saturated: Estimate
    wasted: Estimate
    harmful: Estimate


class LookAlike(Figures):
    """Over the calls that have both a look-alike and random crops, so that the two can be compared."""

    scored: int
    mean_veg: Estimate
    mean_dm_cf: Estimate
    random_veg: Estimate
    random_dm_cf: Estimate
    veg_difference: Estimate  # the look-alike's minus the random crops'


class ToolFigures(CallFigures):
    mean_dm_real: Estimate  # over the scored calls; for a tool with none, over those that passed through
    mean_dm_cf: Estimate
    # Counts of calls that have no VEG, by the reason.
    passed_through: int = 0  # the tool has no counterfactual
    unmatched: int = 0  # there was room for other regions, but what they returned was not comparable
    tool_errors: int = 0


class StepLevel(ToolFigures):
    reading: Literal["gap", "likelihood"]
    tau_sat: float
    epsilon: float
    n: int
    poer: Estimate
    mean_vmax: Estimate
    by_position: dict[str, CallFigures]
    by_outcome: dict[str, CallFigures]
    by_saturation: dict[str, CallFigures]
    by_tool: dict[str, ToolFigures] = {}  # the tools that were called
    look_alike: LookAlike | None = None


class Accuracy(Figures):
    n: int
    acc: Estimate


class Budget(Accuracy):
    calls: int


class Habits(Figures):
    """These are missing in a run with gold crops, where the calls are not the model's."""

    answer_first: Estimate = MISSING
    tiny_crops: Estimate = MISSING
    repeated_crops: Estimate = MISSING


class Behaviour(Habits):
    by_calls: dict[str, Accuracy]


class Part(Figures):
    count: int
    share: Estimate


class FixedAim(Figures):
    """On the rollouts that have a crop, and whose evidence is located."""

    n: int
    first_crop_hits: Estimate
    fixed_crop_hits: Estimate  # of the same size, at the one place that is best for these items
    lead: Estimate


class UsualPlace(Figures):
    n: int
    box: list[float]  # x1, y1, x2, y2, in shares of the image's sides
    share: Estimate  # of the rollouts' first crops


class Adaptiveness(Figures):
    score: Estimate  # the mean of `no_call` and `call`
    need_none: int
    need_crop: int
    no_call: Estimate  # where no crop is needed
    call: Estimate  # where one is


class Category(PolicyLevel):
    n: int
    mean_calls: Estimate = MISSING
    # These two are empty without the step level.
    groups: dict[str, Part] = {}
    by_reading: dict[str, CallFigures] = {}  # `gap` for items with options, and `likelihood` for free text
    aim: FixedAim | None = None
    adaptiveness: Adaptiveness | None = None


class WrongPriors(Part):
    """The items on which the model is sure of a wrong answer before any call."""

    looks: Estimate  # the share of those in which it calls anyway
    rescued: Estimate  # the share of those with a call that end right


class GroupFigures(Part, Habits):
    mean_delta: Estimate
    contribution: Estimate
    wasted_calls: int = 0


class Aim(Figures):
    n: int
    by_survey: int = 0  # how many of those items are located by a survey, and not by gold boxes
    crop_hits: Estimate
    counterfactual_hits: Estimate
    coverage: Estimate = MISSING  # how much of a gold box a crop shows, on average
    fixed: FixedAim | None = None


class Placebo(Figures):
    calibrated: Estimate
    calibrated_net: Estimate
    calibrated_correct: Estimate
    calibrated_wrong: Estimate


class Guards(Figures):
    placebo: Placebo
    readout: Readout


class BenchmarkScores(Figures):
    name: str
    scores: dict[str, dict[str, float]]  # by arm, and then by the benchmark's own names


class FailedItems(Figures):
    count: int
    differences: list[str]  # how they are seen to differ from the rest
    ranges: dict[str, tuple[float, float]]  # of each headline figure, by its dotted key


class Flaw(Figures):
    """A reason not to trust a run."""

    kind: Literal["failures", "unfinished", "one_letter", "chance", "pixels_ignored", "readout"]
    why: str


class Summary(Figures):
    """A level that was not run is None. A field with a default may be absent from an older summary."""

    format_version: int
    model: str
    dialect: str
    tools: list[str] = []  # the dialect's own, and then any other that it offers or that was called
    wording: dict[str, str]
    crops: Literal["model", "gold"]
    recorded: bool
    metric: str | None = None
    seeds: int = 1  # with several, `n` and the other counts are of all their rollouts
    thresholds: Thresholds
    n: int
    errors: int
    images: int
    clusters: int | None = None
    mean_calls: Estimate
    arms: dict[str, ArmFigures]
    policy: PolicyLevel | None
    trajectory: dict[str, TrajectoryLevel] | None
    controls: dict[str, ControlFigures] = {}
    step: StepLevel | None
    step_free_text: StepLevel | None
    groups: dict[str, GroupFigures] | None
    mode1_causes: dict[str, Part] | None = None
    wrong_priors: WrongPriors | None = None
    wrong_without_a_call: Part | None = None  # as a share of all rollouts
    guards: Guards | None
    sweep: list[dict[str, float]] | None  # `tau_sat`, `epsilon`, and each group's share
    budget: list[Budget] | None = None
    step_skipped: str | None
    behaviour: Behaviour | None
    aim: Aim | None = None
    usual_place: UsualPlace | None = None
    adaptiveness: Adaptiveness | None = None
    categories: dict[str, Category]
    training_steps: dict[str, Category] = {}  # of rollouts from a trainer's log
    benchmark: BenchmarkScores | None
    usage: dict[str, int | None] | None
    failures: FailedItems | None = None
    flaws: list[Flaw] = []
    warnings: list[str]

    @property
    def step_levels(self) -> list[StepLevel]:
        """One for each kind of item that the run has."""
        return list({level.reading: level for level in (self.step, self.step_free_text) if level}.values())


class Change(Figures):
    before: float | None
    after: float | None
    change: Estimate


class Check(Change):
    result: Literal["pass", "unclear", "fail"]


class CategoryChange(Figures):
    n: int
    accuracy: Change
    calls: Change
    mean_veg: dict[str, Change]  # by reading
    groups: dict[str, Change]


class Comparison(Figures):
    format_version: int
    verdict: Literal["improved", "not_improved", "inconclusive"]
    before: str
    after: str
    n: int
    seeds: tuple[int, int] = (1, 1)  # of each side
    thresholds: Thresholds
    accuracy_margin: float
    checks: dict[str, Check]
    readout_ok: bool
    readouts: tuple[Readout, Readout] | None = None  # of each run
    failures_ok: bool = True
    withheld: list[str] = []  # the flaws of either run that allow no verdict
    confidence_scale: float | None
    confidence_scale_free_text: float | None
    smallest_detectable_change: float | None
    groups: dict[str, Change]
    movement: dict[str, dict[str, int]] = {}  # items by their group before, and then after
    calls: Change
    wasted_calls: Change
    # If both runs have the policy level. Their changes sum to that of the accuracy with the tool.
    accuracy_direct: Change | None = None
    policy_ate: Change | None = None
    trajectory_ate: dict[str, Change] = {}  # for each corruption that both runs have
    controls: dict[str, Change] = {}  # the accuracy of each control that both runs have
    score: Change | None = None
    mean_veg: dict[str, Change] = {}  # by reading, each side over its own calls
    categories: dict[str, CategoryChange] = {}
    warnings: list[str]


class ComparedRun(Figures):
    name: str
    folder: str
    training_step: int | None  # if all the runs are of one training
    summary: Summary  # on the items that the first run finished too; its warnings are those of the whole run
    comparison: Comparison | None  # with the first run, which has none


class ManyRuns(Figures):
    format_version: int
    n: int
    runs: list[ComparedRun] = Field(min_length=2)
    warnings: list[str]

    @property
    def against_first(self) -> dict[str, Comparison]:
        return {run.name: run.comparison for run in self.runs if run.comparison}
