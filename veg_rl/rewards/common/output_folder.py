"""An output folder belongs to one training run, and to one process of it at a time."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from veg_rl.errors import InputError
from veg_rl.files import make_folder, read_json, refuse_other_run, write_json
from veg_rl.rewards.grpo.saving import checkpoints
from veg_rl.rewards.grpo.sharding import engine_of

FORMAT_VERSION = 1
# These do nothing without a survey, and are recorded with its settings.
OF_THE_SURVEY = ("missed_call_weight", "aim_weight")
# Settings that say where and how a run is logged or restarted, not what it learns.
_INCIDENTAL = (
    *("output_dir", "logging_", "log_", "report_to", "run_name", "hub_", "local_rank", "resume_", "save_"),
    *("ddp_timeout", "cache_gib", "feature_dir", "full_probe_every", "vllm_server_", "vllm_group_port"),
    "tools",  # their paths; the functions themselves are compared
    "judge_url",  # which may also hold a key
    *OF_THE_SURVEY,
)


def training_identity(training: Any) -> dict[str, Any]:
    """The training settings that the weights depend on."""
    settings = {name: value for name, value in training.to_dict().items() if not name.startswith(_INCIDENTAL)}
    if not settings.get("keep_reasoning"):  # it is recorded only where it does something
        settings.pop("keep_reasoning", None)
    return {"processes": {"count": training.world_size, "engine": engine_of(training)}, "training": settings}


def keep_earlier_loss(folder: Path, training: Any) -> None:
    """A run from a release with no two-sided loss goes on under the same command, with its cross-entropy."""
    path = folder / "recipe.json"
    stored = read_json(path).get("training", {}) if path.exists() and _has_weights(folder) else {}
    if stored and stored.get("needless_call_weight") is None:
        training.needless_call_weight = training.misled_answer_weight = None
        for name in ("stop_weight", "look_factor"):
            if getattr(training, name) is None:
                setattr(training, name, stored.get(name))


@contextmanager
def claimed(folder: Path, identity: Mapping[str, Any], name: str = "recipe.json") -> Iterator[None]:
    """Lock `folder` and record the run's identity in it. Raises if it holds another run's weights."""
    path = folder / name
    # Until there are weights, settings may change: a run that was out of memory keeps its first audit.
    if _has_weights(folder):
        if not path.exists():
            raise InputError(f"{folder} already holds a model; choose a new output folder")
        refuse_other_run(path, identity, FORMAT_VERSION)
    make_folder(folder)
    try:
        lock = FileLock(folder / ".recipe.lock").acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"another run is writing to {folder}; if its launcher was killed, its processes may live on"
        ) from None
    with lock:
        write_json(path, {"format_version": FORMAT_VERSION, **identity})
        yield


def _has_weights(folder: Path) -> bool:
    configs = ("config.json", "adapter_config.json")
    return any((folder / config).exists() for config in configs) or bool(checkpoints(folder))
