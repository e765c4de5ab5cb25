"""`teach`: from a model and items to a checkpoint that speaks a dialect."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from peft import get_peft_model
from transformers import set_seed
from trl import get_peft_config

from veg_rl.agent.loading import REMEMBERED
from veg_rl.agent.tasks import Services
from veg_rl.audit import AuditSettings
from veg_rl.audit.store.workload import Workload
from veg_rl.claims import Identity, Kind, claim, holding
from veg_rl.errors import InputError
from veg_rl.files import check_writable, read_json
from veg_rl.models.services import OpenServices, ServiceSettings
from veg_rl.rewards.common.flags import parse_flags
from veg_rl.rewards.common.output_folder import TEACHING, claim_training, training_identity
from veg_rl.rewards.common.progress import show_progress
from veg_rl.rewards.common.saving import announce_limit, check_before_start, newest_checkpoint
from veg_rl.rewards.common.sharding import release
from veg_rl.rewards.common.starter import Starter
from veg_rl.rewards.teaching.conversations import write_conversations
from veg_rl.rewards.teaching.teachers import Teacher
from veg_rl.rewards.teaching.trainer import DEFAULTS, LessonTrainer, TeachConfig
from veg_rl.settings.training import ADAPTER_RATE, FULL_RATE, LessonConfig

log = logging.getLogger(__name__)

KINDS = LessonConfig, TeachConfig
_CONVERSATIONS = Kind("set of lessons", "conversations.json", holding("tool.jsonl", "direct.jsonl"))


def teach(model: str | Path, data: str | Path | None, out: str | Path, **settings: Any) -> dict[str, Any]:
    """Teach `model` to call and answer on the items `data`, and leave the result in the folder `out`.

    Other keywords are the flags of `veg-rl teach`. The same call again resumes. Returns what `--json` prints.
    """
    given = {"model_name_or_path": model, "data": data, "output_dir": out, **settings}
    return teach_by_flags([], {key: str(own) if isinstance(own, Path) else own for key, own in given.items()})


def teach_by_flags(flags: Sequence[str], settings: Mapping[str, Any]) -> dict[str, Any]:
    lessons, training, model = parse_flags(KINDS, flags, {**DEFAULTS, **settings})
    out = Path(training.output_dir)
    check_writable(out)
    if (data := lessons.data or lessons.trajectories) is None:
        raise InputError("give --data")
    starter = Starter.find(model, training)
    allowed = ServiceSettings.of(lessons)
    dialect = starter.dialect(lessons, allowed.functions)
    seeded = AuditSettings(seed=training.seed)
    work = Workload.load(
        data,
        seeded,
        lessons.image_root,
        lessons.limit,
        lessons.trajectories,
        lessons.encoding,
        lessons.metric,
    )
    teacher = Teacher(dialect, work, lessons)
    result = {"out": str(out), "dialect": dialect.name, "items": len(teacher.samples)}

    with ExitStack() as held:
        services = held.enter_context(closing(OpenServices(allowed, dialect)))
        if lessons.conversations:
            held.enter_context(
                claim(out, _CONVERSATIONS, Identity(_identity(teacher, services), seed=training.seed))
            )
            return result | {
                "conversations": write_conversations(teacher, out, training.seed, services.handlers)
            }

        run_course(starter, teacher, training, services)
    state = read_json(out / "trainer_state.json")
    losses = [logs["loss"] for logs in state["log_history"] if "loss" in logs]
    return result | {"steps": state["global_step"], "losses": losses}


def run_course(starter: Starter, teacher: Teacher, training: TeachConfig, services: OpenServices) -> None:
    """Leave the taught model in `training.output_dir`, unless it is there. All processes must call this."""
    out = Path(training.output_dir)
    check_before_start(training)
    if training.learning_rate is None:
        training.learning_rate = ADAPTER_RATE if starter.adapted else FULL_RATE
    with ExitStack() as held:
        with training.main_process_first(local=False):
            if training.process_index == 0:
                own = {
                    "model": starter.identity(),
                    **_identity(teacher, services),
                    **training_identity(training),
                }
                held.enter_context(claim_training(out, TEACHING, Identity(own)))
        if not (out / REMEMBERED).exists():  # it is written last
            announce_limit(training)
            _train(starter, teacher, training, services.handlers)


def _identity(teacher: Teacher, services: OpenServices) -> Identity:
    """Everything that the lessons depend on, but their seed."""
    items, dialect = Identity.of(teacher.work.items), teacher.dialect.model_dump(mode="json")
    code = services.described.get("tools")
    return Identity(items=items, dialect=dialect, lessons=Identity.of(teacher.config), code=code)


def _train(starter: Starter, teacher: Teacher, training: TeachConfig, services: Services) -> None:
    start = training.resume_from_checkpoint or newest_checkpoint(Path(training.output_dir))
    if training.process_index == 0:
        log.info("Teaching the dialect %s%s.", teacher.dialect.name, f", from {start}" if start else "")
    set_seed(training.seed)  # a new adapter's weights are random
    model, samples = starter.load(training), teacher.samples
    if adapter := get_peft_config(starter.config):
        model = get_peft_model(model, adapter)
    trainer = LessonTrainer(
        model,
        training,
        teacher.dialect,
        [sample.id for sample in samples],
        lambda index, rng: teacher.lessons(samples[index], rng),
        services,
        processing_class=starter.checkpoint.load_processor(),
    )
    show_progress(trainer, "teaching", {"loss": "loss"})
    trainer.train(resume_from_checkpoint=str(start) if start else None)
    trainer.save_state()
    trainer.save_model()
    release(trainer)
