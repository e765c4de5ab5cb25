"""Which settings each command takes, in the groups of its `--help`. The first group is for a newcomer."""

from argparse import ArgumentParser, Namespace
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from veg_rl.errors import InputError
from veg_rl.files import read_settings
from veg_rl.settings.audit import (
    AuditSettings,
    CodeSettings,
    CompareSettings,
    DialectChoice,
    DialectSettings,
    FileSettings,
    ItemSettings,
    JudgeSettings,
    ModelSettings,
    ReportSettings,
    RunSettings,
    SurveySettings,
    Thresholds,
)
from veg_rl.settings.fields import COMMAS, DIR, INDIRECT, SOURCE, URL, Flag, Setting, pick, read_all
from veg_rl.settings.gate import FitSettings, ProxySettings
from veg_rl.settings.training import (
    ADAPTER_RATE,
    FULL_RATE,
    LessonConfig,
    LessonLoss,
    MergeSettings,
    RecipeAudits,
    RecipeConfig,
    RewardSettings,
    SurveyUse,
    TrainerSettings,
    VerlItems,
)


@dataclass(frozen=True)
class Flags:
    """A setting that is in several groups stands in the first."""

    groups: Mapping[str, list[Setting]]
    required: Collection[str] = ()
    without: Collection[str] = ()
    as_trl: bool = False
    by_name: dict[str, Setting] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for setting in (own for group in self.groups.values() for own in group):
            if setting.name not in self.without:
                self.by_name.setdefault(setting.name, setting)

    def add_to(self, parser: ArgumentParser) -> None:
        waiting = dict(self.by_name)
        for title, settings in self.groups.items():
            group = parser.add_argument_group(title)
            for setting in (waiting.pop(own.name) for own in settings if own.name in waiting):
                setting.add_to(group, as_trl=self.as_trl)

    def values(self, args: Namespace, from_file: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Those that were given. A flag overrides the file."""
        values = {**(from_file or {}), **dict(read_all(self.by_name.values(), vars(args)))}
        if missing := [f"--{name.replace('_', '-')}" for name in self.required if name not in values]:
            raise InputError(f"give {' and '.join(missing)}")
        return values

    def read_file(self, path: Path) -> dict[str, Any]:
        texts = {name for name, setting in self.by_name.items() if setting.is_text}
        content = without_code(read_settings(path, texts), path)
        try:
            if unknown := content.keys() - self.by_name.keys():
                raise InputError(f"unknown key `{min(unknown)}`")
            return dict(read_all(self.by_name.values(), {k: v for k, v in content.items() if v is not None}))
        except InputError as error:
            raise InputError(f"{path}: {error}") from None


def without_code(content: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """A file's keys, as keywords. A file may come from anyone, so it cannot make code run."""
    named = {key.replace("-", "_"): value for key, value in content.items()}
    if named.keys() & {"allow_code", "tool", "tools"}:
        raise InputError(f"{path}: a file cannot allow code to run; give --allow-code or --tool")
    return named


def _flag(name: str, help: str, kind: Any = str, *marks: Any) -> Setting:
    """An argument of a command's function that is no field of its settings, or one of TRL's settings."""
    return Setting(name, Annotated[kind, help, *marks])


def _out(help: str) -> Setting:
    return _flag("out", help, str, DIR)


_PATH = Flag("ID_OR_PATH")
_MODEL = _flag(
    "model", "A hub id, a checkpoint's or adapter's folder, or a server's name for it.", str, _PATH
)
_DATA = _flag(
    "data",
    "A file or folder of items, a hub id, or one of vstar, hrbench-4k, hrbench-8k, visualprobe, "
    "mme-realworld-lite, zoombench, treebench, docvqa, textvqa and chartqa.",
    str,
    SOURCE,
    INDIRECT,
)
_GATE = _flag("gate", "The folder from `gate train`.", str, DIR)
_START = "start with these"
_LIMIT, _SHUFFLE, _SEED = (
    pick(ItemSettings, "limit"),
    pick(AuditSettings, "shuffle_options"),
    pick(AuditSettings, "seed"),
)
_MOVED_IMAGES = pick(ReportSettings, "image_root")
_SHARED = {
    "the items": [*pick(ItemSettings), *_SHUFFLE, *pick(JudgeSettings)],
    "where the model runs": pick(ModelSettings),
    "changes to the dialect": pick(DialectChoice),
    "further tools": pick(CodeSettings),
}
_SEEDS = _flag("seeds", "One run for each, and their spread.", list[int], COMMAS, Flag("N,N"))
_AUDITING = {
    "the interventions": [
        *pick(AuditSettings, without=[*Thresholds.model_fields, "shuffle_options"]),
        _SEEDS,
    ],
    "the thresholds": pick(Thresholds),
    "the run": pick(RunSettings),
    **_SHARED,
}
_FIRST = [*pick(DialectSettings, "dialect"), *_LIMIT]

AUDIT = Flags(
    {
        _START: [_MODEL, _DATA, _out("The run folder, which resumes. Default: runs/MODEL-DATA."), *_FIRST],
        **_AUDITING,
    },
    required=["model"],
)
SURVEY = Flags(
    {
        _START: [_MODEL, _DATA, _out("It resumes. Default: runs/MODEL-DATA-survey."), *_FIRST],
        "the search": [*pick(SurveySettings), *_SEED, *pick(Thresholds, "tau_sat", "tau_sat_text")],
        "the run": pick(RunSettings, "shard", "skip_check"),
        **_SHARED,
    },
    required=["model", "data"],
    without=[
        "trajectories",
        "max_calls",
        "max_turn_tokens",
        "temperature",
        "top_p",
        "top_k",
        "presence_penalty",
    ],
)
CHECK = Flags(
    {"the model": [_MODEL, *pick(ModelSettings)], "the dialect": pick(DialectChoice)}, required=["model"]
)
_STARTER = _flag("starter", "The model at step 0. Default: the one that TRAINING names.", str, _PATH)
CURVE = Flags(
    {_START: [_DATA, _out("For the audits and the curves. Default: TRAINING/curve."), _STARTER], **_AUDITING},
    required=["data"],
    without=["base_url", "concurrency", "timeout", "trajectories", "seeds", "shard"],
)
REPORT = Flags(
    {"the thresholds, by default the run's own": pick(Thresholds), "the page": pick(ReportSettings)}
)
COMPARE = Flags({"the comparison": [*pick(CompareSettings), *_MOVED_IMAGES]})
MERGE = Flags({"the run": [_out("The whole run's folder."), *_MOVED_IMAGES]}, required=["out"])
EXPORT = Flags(
    {
        "the files": [_out("Needed for several runs. Default: DIR/export.")],
        "for one run, by default its own": pick(Thresholds),
        "for several runs": pick(CompareSettings),
    }
)
MERGE_ADAPTER = Flags({"the merged model": [_out("Its folder."), *pick(MergeSettings)]}, required=["out"])
TO_VERL = Flags(
    {"the items": [_DATA, _out("Gets train.parquet and the held-out items."), *pick(VerlItems)]},
    required=["data", "out"],
)

GATE_TRAIN = Flags({"the gate": [_out("The gate's folder."), *pick(FitSettings)]}, required=["out"])
GATE_EVAL = Flags(
    {
        _START: [_GATE, _MODEL, _DATA, _out("For the figures. Default: runs/GATE-MODEL-DATA."), *_LIMIT],
        "the run": [*_SEED, *pick(RunSettings, "skip_check")],
        **_SHARED,
    },
    required=["gate", "model", "data"],
    without=["trajectories"],
)
_UPSTREAM = _flag("base_url", "The upstream server. Its key is $VEG_RL_API_KEY.", str, URL)
GATE_SERVE = Flags({"the proxy": [_GATE, _UPSTREAM, *pick(ProxySettings)]}, required=["gate", "base_url"])

# Of TRL's and transformers' several hundred flags, these are the ones that most runs set.
_USE_PEFT = _flag("use_peft", "Train a LoRA adapter, and not all weights.", bool)
_DTYPE = _flag("dtype", "float32, bfloat16, float16 or auto. Default: float32.", str, Flag("NAME"))
_QLORA = _flag("load_in_4bit", "QLoRA: train the adapter on 4-bit weights.", bool)
TEACH = Flags(
    {
        _START: [_MODEL, *pick(LessonConfig, "data"), _out("For the taught model. It resumes."), _USE_PEFT],
        "the dialect": pick(DialectSettings),
        "the lessons": pick(LessonConfig, without=["allow_code", "tools"]),
        "the training": [
            _DTYPE,
            _QLORA,
            _flag("max_steps", "Default: one pass over the items.", int),
            _flag(
                "learning_rate",
                f"Default: {ADAPTER_RATE:g} for an adapter, and {FULL_RATE:g} otherwise.",
                float,
            ),
            _flag("seed", "Of every random draw. Default: 42.", int),
            *pick(LessonLoss),
        ],
        "further tools": pick(CodeSettings),
    }
)
RECIPE = Flags(
    {
        _START: [
            _flag("model_name_or_path", "The model to start from: a hub id or a folder.", str, _PATH),
            *pick(RecipeConfig, "dataset_name"),
            _flag("output_dir", "For the trained model. It resumes. Default: runs/grpo_veg.", str, DIR),
            _USE_PEFT,
            _flag("max_steps", "Default: three passes over the items.", int),
        ],
        "the usual flags of TRL": [
            _flag("learning_rate", "Default: 1e-6.", float),
            _flag("num_generations", "Rollouts of each item. Default: 8.", int),
            _flag("per_device_train_batch_size", "Rollouts in one gradient pass. Default: 8.", int),
            _flag("gradient_accumulation_steps", "Gradient passes in one step. Default: 1.", int),
            _flag("temperature", "Of the rollouts. Default: 1.", float),
            _flag("beta", "Weight of the KL term. Default: 0.", float),
            _DTYPE,
            _QLORA,
            _flag("bf16", "Mixed precision. Default: on with a GPU.", bool),
            _flag("lora_r", "The adapter's rank. Default: 16.", int),
            _flag("use_vllm", "Sample the rollouts with vLLM.", bool),
            _flag("save_steps", "Steps between checkpoints. Default: 25.", int),
            _flag("save_total_limit", "Checkpoints to keep; 0 keeps all. Default: 2.", int),
            _flag("report_to", "A logger, such as wandb or tensorboard.", str, Flag("NAME")),
            _flag("seed", "Of every random draw. Default: 42.", int),
        ],
        "the items and the dialect": [
            *pick(RecipeConfig, "dataset_weights"),
            *pick(FileSettings),
            *pick(DialectSettings),
        ],
        "the survey and its lessons": pick(SurveyUse),
        "the audits before and after": pick(RecipeAudits),
        "the audits in training": [
            *pick(TrainerSettings, "audit_steps"),
            _flag("load_best_model_at_end", "End with the weights whose audit was the best.", bool),
            _flag("metric_for_best_model", "What is best. Default: audit/accuracy.", str, Flag("NAME")),
            *pick(TrainerSettings, "early_stopping_patience"),
        ],
        "the reward": pick(RewardSettings),
        "grading": [
            *pick(RecipeConfig, "reward_funcs"),
            *pick(TrainerSettings, "correct_by"),
            *pick(JudgeSettings),
        ],
        "further tools": pick(CodeSettings),
        "speed and memory": pick(TrainerSettings),
    },
    as_trl=True,
)
