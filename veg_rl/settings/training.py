"""The settings of the reward, the trainer, the recipe and teaching. TRL and transformers declare the rest."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from veg_rl.errors import InputError
from veg_rl.settings.audit import (
    AuditSettings,
    CacheSettings,
    CodeSettings,
    Corruptions,
    Depth,
    DialectSettings,
    Dtype,
    Epsilon,
    EpsilonText,
    FileSettings,
    ItemSettings,
    JudgeSettings,
    Levels,
    SurveySettings,
    TauSat,
    TauSatText,
    Thresholds,
)
from veg_rl.settings.fields import (
    DIR,
    INCIDENTAL,
    INDIRECT,
    NAME,
    SOURCE,
    Amount,
    Count,
    Flag,
    Setting,
    Share,
    check_fields,
    take_flags,
)

ADAPTER_RATE, FULL_RATE = 2e-4, 1e-5  # of teaching
_AUDIT = AuditSettings()
_OWN_LOOP = "rollouts come from veg-rl's own loop"
_NF4 = "the one quantisation is `load_in_4bit`, in plain NF4"
# Flags of TRL and transformers that would be ignored, or would lose work. Each has its one allowed value.
UNSUPPORTED: dict[str, tuple[Any, str]] = {
    "use_transformers_continuous_batching": (False, _OWN_LOOP),
    "min_p": (None, _OWN_LOOP),
    "repetition_penalty": (1, _OWN_LOOP),
    "generation_kwargs": (None, _OWN_LOOP),
    "chat_template_kwargs": (None, _OWN_LOOP),
    "max_tool_calling_iterations": (None, _OWN_LOOP),
    "cache_implementation": (None, _OWN_LOOP),
    "enable_jit_checkpoint": (False, "it saves in mid-step; lower `save_steps`"),
    "save_on_each_node": (False, "all machines must share `output_dir`"),
    "load_in_8bit": (False, _NF4),
    "bnb_4bit_quant_type": ("nf4", _NF4),
    "use_bnb_nested_quant": (False, _NF4),
    "bnb_4bit_quant_storage": (None, _NF4),
    "look_factor": (
        None,
        "the cross-entropy loss of the branches is gone; `misled_answer_weight` weighs the look branch",
    ),
    "model_revision": ("main", "download that revision, and give its folder"),
}

RivalName = Literal["countercredit", "igpo", "hdpo", "deepeyes"]
HeldOutShare = Annotated[float, Field(gt=0, lt=1), "The share of images to hold out, if no items are given."]
FullProbeEvery = Annotated[
    Count, "Probe one rollout in N with all counterfactuals, for the logs.", INCIDENTAL
]


def refuse_unsupported_flags(words: Sequence[str]) -> None:
    """The same from a command line, before TRL is imported to read it."""
    hints = {name: Annotated[bool if own is False else str, ""] for name, (own, _) in UNSUPPORTED.items()}
    given, _ = take_flags([Setting(*own) for own in hints.items()], words)
    refuse_unsupported({name: _number_or_text(value) for name, value in given.items()})


def _number_or_text(value: Any) -> Any:
    with suppress(ValueError):
        return float(value)
    return value


def refuse_unsupported(values: Mapping[str, Any]) -> None:
    for name, (allowed, why) in UNSUPPORTED.items():
        if values.get(name) and values[name] != allowed:
            raise InputError(f"`{name}` is not supported: {why}")


class BranchWeights(NamedTuple):
    stop: float
    look: float
    missed_call: float
    aim: float


@dataclass(kw_only=True)
class RewardSettings:
    """The VEG reward, whatever trainer it is used in."""

    step_weight: Annotated[Amount, "Weight of each turn's credit, relative to the outcome."] = 2.0
    stop_weight: Annotated[Amount, "Scales the next four, which weigh the branches. 0 turns them off."] = 1.0
    needless_call_weight: Annotated[Amount, "Weight against a call when the model is sure and right."] = 1.0
    misled_answer_weight: Annotated[Amount, "Weight against an answer when it is sure and wrong."] = 4.0
    missed_call_weight: Annotated[Amount, "Weight against no call where a survey found a crop."] = 0.25
    aim_weight: Annotated[Amount, "Weight of the cross-entropy of the coordinates that a survey found."] = 1.0
    format_weight: Annotated[Amount, "Weight of the format reward, which is added to the outcome."] = 0.0
    credit: Annotated[
        Literal["veg", "no_veg", "raw_veg", "flat"],
        "What a call earns: the VEG credit, its penalties alone, its plain VEG, or -idle_penalty.",
    ] = "veg"
    credit_to: Annotated[
        Literal["turn", "rollout", "reward"],
        "Where credit goes: to each turn's advantage, to the whole rollout's, or into the reward.",
    ] = "turn"
    rival: Annotated[RivalName | None, "A published reward to use in place of ours."] = None
    rival_weight: Annotated[Amount | None, "Of the rival's own term. Default: the published one."] = None
    counterfactuals: Annotated[Count, "Random crops to compare each crop with."] = _AUDIT.counterfactuals
    tau_sat: TauSat = _AUDIT.tau_sat
    tau_sat_text: TauSatText = _AUDIT.tau_sat_text
    veg_epsilon: Epsilon = _AUDIT.epsilon  # TRL's own `epsilon` is its clipping range
    epsilon_text: EpsilonText = _AUDIT.epsilon_text
    saturated_penalty: Annotated[Amount, "Cost of a saturated call."] = 0.2
    idle_penalty: Annotated[Amount, "Cost of any other call that earns nothing."] = 0.05
    credit_cap: Annotated[float, Field(ge=0), "The most that one rollout can earn."] = 0.7
    credit_floor: Annotated[
        float, Field(le=0), "The lowest that the credit from a turn onward can be."
    ] = -0.8

    def check(self) -> None:
        check_fields(self)
        if self.rival is None and self.rival_weight is not None:
            raise InputError("`rival_weight` needs a `rival`")
        if self.rival and (self.step_weight or self.format_weight or self.needs_saturation):
            raise InputError(
                "a `rival` is the whole reward; set `step_weight`, `stop_weight` and `format_weight` to 0"
            )

    def thresholds(self) -> Thresholds:
        of_text = {"tau_sat_text": self.tau_sat_text, "epsilon_text": self.epsilon_text}
        return Thresholds(tau_sat=self.tau_sat, epsilon=self.veg_epsilon, **of_text)

    @property
    def branch_weights(self) -> BranchWeights:
        own = self.needless_call_weight, self.misled_answer_weight, self.missed_call_weight, self.aim_weight
        return BranchWeights(*(self.stop_weight * weight for weight in own))

    @property
    def needs_veg(self) -> bool:
        return bool(self.step_weight) and self.credit in ("veg", "raw_veg")

    @property
    def needs_saturation(self) -> bool:
        stop, look, *_ = self.branch_weights
        return bool(stop or look or (self.step_weight and self.credit in ("veg", "no_veg")))


@dataclass(kw_only=True)
class TrainerSettings(CodeSettings, CacheSettings, JudgeSettings):
    """What `VegConfig` adds to TRL's settings and the reward's."""

    correct_by: Annotated[str | None, "The reward function that grades: 1 is right, 0 is wrong.", NAME] = None
    audit_steps: Annotated[
        int, Field(ge=0), "Audit held-out items every N steps. 0 means never.", INDIRECT
    ] = 0
    early_stopping_patience: Annotated[
        Count | None, "Stop after N audits with no new best, and end with the best weights."
    ] = None
    rollout_batch_size: Annotated[Count, "Conversations in one forward pass of a rollout or the probe."] = 16
    full_probe_every: FullProbeEvery = 8
    max_completion_length: Annotated[
        Count | None, "Tokens after the first prompt, observations included. Default: the dialect's."
    ] = None


@dataclass(kw_only=True)
class SurveyUse:
    survey: Annotated[bool, "Survey the items that have no `need`. False ignores every need."] = True
    survey_items: Annotated[Count | None, "Survey and train on N items. Default: all that are drawn."] = None
    survey_depth: Depth = SurveySettings().depth
    choose_items: Annotated[bool, "Leave the items on which no crop helped out of GRPO."] = True
    lesson_epochs: Annotated[Amount, "Passes of lessons on the found boxes, before GRPO. 0 means none."] = 1.0
    lesson_learning_rate: Annotated[
        Amount | None, f"Default: {ADAPTER_RATE:g} for an adapter, and {FULL_RATE:g} otherwise."
    ] = None
    lesson_batch_size: Annotated[Count, "Items in one step of the lessons."] = 8


@dataclass(kw_only=True)
class RecipeAudits:
    """The audits before and after training. Each has its own folder, which refuses other settings."""

    audit_dataset: Annotated[str | None, "Held-out items. Default: split off.", SOURCE, INDIRECT] = None
    audit_share: Annotated[HeldOutShare, INDIRECT] = 0.1
    audit_limit: Annotated[Count | None, "Audit only the first N held-out items.", INDIRECT] = None
    audit_levels: Annotated[Levels, "Of both audits, with step among them.", INDIRECT] = _AUDIT.levels
    audit_corruptions: Annotated[Corruptions, "Corruptions of both audits.", INDIRECT] = ("random_crop",)
    audit_seed: Annotated[int | None, "Of the split, audits and survey. Default: seed.", INDIRECT] = None
    audit_dir: Annotated[
        str | None, "Where before/, after/ and compare.json go. Default: output_dir.", DIR, INCIDENTAL
    ] = None


@dataclass(kw_only=True)
class RecipeConfig(SurveyUse, RecipeAudits, DialectSettings, FileSettings):
    dataset_name: Annotated[list[str] | None, "The training items: one set or several.", SOURCE, INDIRECT] = (
        None
    )
    dataset_weights: Annotated[
        list[Annotated[float, Field(gt=0, allow_inf_nan=False)]] | None,
        "How often each set is drawn from, relative to the others. Default: by their sizes.",
        Flag("X"),
    ] = None
    reward_funcs: Annotated[
        list[str] | None, "TRL reward functions to add to the outcome.", Flag("FILE.py:NAME"), INDIRECT
    ] = None

    def __post_init__(self) -> None:
        check_fields(self)
        if self.dataset_weights and len(self.dataset_weights) != len(self.dataset_name or ()):
            raise InputError("give `dataset_weights` one number for each of `dataset_name`")
        if "step" not in self.audit_levels:
            raise InputError("audit_levels must include step, which the verdict needs")


@dataclass(kw_only=True)
class LessonConfig(CodeSettings, DialectSettings, ItemSettings):
    data: Annotated[str | Path | None, "A survey's items, or items with `boxes`.", SOURCE, INDIRECT] = None
    call_share: Annotated[Share, "How often an item with boxes and no `need` is taught with calls."] = 0.75
    miss_share: Annotated[Share, "The share of those that begin with a miss, which gets no loss."] = 0.2
    direct_share: Annotated[Share, "How often an item is also taught with no tool."] = 0.5
    box_padding: Annotated[Share, "The margin around a gold box, as a share of its sides."] = 0.25
    box_jitter: Annotated[Share, "How far a box may lie from its crop's centre. 1 reaches the edge."] = 0.5
    min_crop: Annotated[
        list[Share],
        Field(min_length=2, max_length=2),
        "The least width and height of a crop, as shares of the image's.",
        Flag("X"),
    ] = field(default_factory=lambda: [0.1, 0.1])
    conversations: Annotated[bool, "Write the lessons as conversations, and train nothing."] = False

    def __post_init__(self) -> None:
        check_fields(self)


@dataclass(kw_only=True)
class LessonLoss(CacheSettings):
    """What `TeachConfig` adds to transformers' settings."""

    answer_weight: Annotated[float, Field(gt=0), "Weight of a whole answer. Any other token weighs 1."] = 1.0
    keep_reasoning: Annotated[bool, "Teach only coordinates and answers, and not how a turn begins."] = False


@dataclass
class MergeSettings:
    dtype: Annotated[Dtype, "Of the merged weights. 16 bits round small updates away."] = "float32"


@dataclass(kw_only=True)
class VerlItems(FileSettings):
    held_out: Annotated[str | None, "Items to validate on. Default: split off --data.", SOURCE] = None
    held_out_share: HeldOutShare = RecipeAudits.audit_share
    seed: Annotated[int, "Of the split."] = 0
