"""What the recipe does with a survey: which items it surveys, which it keeps, and the lessons before GRPO."""

import math
import shutil
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import fields, replace
from pathlib import Path

from accelerate.state import AcceleratorState

from veg_rl.agent.calls import reasoning_of
from veg_rl.agent.dialect import Dialect
from veg_rl.audit import AuditSettings
from veg_rl.audit.store.folder import Run
from veg_rl.audit.store.workload import Workload
from veg_rl.models.services import OpenServices, ServiceSettings
from veg_rl.nouns import Need, Sample
from veg_rl.rewards.common.saving import checkpoints
from veg_rl.rewards.common.starter import Starter
from veg_rl.rewards.grpo.config import VegConfig
from veg_rl.rewards.teaching.course import run_course
from veg_rl.rewards.teaching.teachers import Teacher
from veg_rl.rewards.teaching.trainer import DEFAULTS, TeachConfig
from veg_rl.seeds import seed_for
from veg_rl.settings.training import LessonConfig, RecipeConfig

# The lessons run on the same devices, in the same precision and with the same sharding as GRPO.
_AS_IN_GRPO = (
    *("use_cpu", "bf16", "fp16", "tf32", "seed", "fsdp", "deepspeed", "ddp_", "cache_gib", "feature_dir"),
    *("gradient_checkpointing", "activation_checkpointing", "disable_tqdm"),
)
_REASONS = 0.1  # if more of the starter's turns begin with reasoning, the lessons leave that alone


def items_to_survey(
    items: Sequence[Sample], recipe: RecipeConfig, training: VegConfig, seed: int
) -> list[Sample]:
    """A fair sample of as many as training will draw. An item that is given several times is likelier."""
    a_batch = training.generation_batch_size // training.num_generations
    if recipe.survey_items is not None:
        count = recipe.survey_items
    elif training.max_steps > 0:
        steps_a_batch = training.steps_per_generation * training.num_iterations
        count = a_batch * math.ceil(training.max_steps * training.gradient_accumulation_steps / steps_a_batch)
    else:
        count = len(items)
    repeats = Counter(sample.id for sample in items)
    draws = {
        name: min(seed_for(seed, name, "survey" + "+" * n) for n in range(own))
        for name, own in repeats.items()
    }
    ids = set(sorted(draws, key=draws.__getitem__)[: max(count, a_batch)])
    return list({sample.id: sample for sample in items if sample.id in ids}.values())


def is_telling(items: Sequence[Sample]) -> bool:
    """Whether the survey found a crop for most of the items that the model does not know.

    Otherwise those that need no crop would be most of what is taught, and would teach never to call.
    """
    needs = Counter(sample.need for sample in items)
    return needs[Need.CROP] >= max(needs[Need.UNKNOWN], 1)


def chosen(items: Sequence[Sample], training: VegConfig) -> list[Sample]:
    """Those that teach where to look, or that there is no need to. On the rest, rollouts all fail."""
    kept = [sample for sample in items if sample.need is not Need.UNKNOWN]
    fills_a_batch = len(kept) >= training.generation_batch_size // training.num_generations
    return kept if fills_a_batch and is_telling(items) else list(items)


def reasons(audit: Path) -> bool:
    """Whether the model of that audit writes anything before it calls or answers."""
    run = Run.open(audit)
    dialect = run.manifest.dialect
    turns = [turn.text for record in run.records for turn in record.arms["tool"].trajectory.turns]
    # A reply that lacks the dialect's form altogether is an answer, and not reasoning.
    formed = [text for text in turns if dialect.call.open in text or dialect.answer.prefix in text]
    return sum(bool(reasoning_of(dialect, text).strip()) for text in formed) > _REASONS * len(formed)


def teach_aim(
    starter: Starter,
    dialect: Dialect,
    items: Sequence[Sample],
    recipe: RecipeConfig,
    training: VegConfig,
    *,
    keep_reasoning: bool,
) -> Starter:
    """Teach the found boxes into `lessons/`, and return that model. All processes call this together."""
    folder = Path(training.output_dir, "lessons")
    shared = [f.name for f in fields(TeachConfig) if f.init and f.name.startswith(_AS_IN_GRPO)]
    own = {
        "output_dir": str(folder),
        "num_train_epochs": recipe.lesson_epochs,
        "learning_rate": recipe.lesson_learning_rate,
        "gradient_accumulation_steps": math.ceil(recipe.lesson_batch_size / training.world_size),
        "keep_reasoning": keep_reasoning,
        "save_total_limit": 1,
    }
    course = TeachConfig(**DEFAULTS | {name: getattr(training, name) for name in shared} | own)
    work = Workload.load(items, AuditSettings(shuffle_options=False), None, None)
    teacher = Teacher(dialect, work, LessonConfig(miss_share=0, direct_share=0))
    with closing(OpenServices(ServiceSettings.of(training), dialect)) as services:
        run_course(starter, teacher, course, services)
    if training.process_index == 0:  # their optimizer states are of no further use, and may take 100 GB
        for path in checkpoints(folder):
            shutil.rmtree(path)
    AcceleratorState._reset_state()  # or GRPO's accelerator would keep the lessons' engine settings
    return Starter.find(replace(starter.config, model_name_or_path=str(folder), use_peft=False), training)
