"""A training's output folder, and what it records of the run: `recipe.json` or `teaching.json`."""

from pathlib import Path
from typing import Any

from veg_rl.claims import Content, Identity, Kind, holding
from veg_rl.errors import InputError
from veg_rl.rewards.common.saving import newest_checkpoint
from veg_rl.rewards.common.sharding import engine_of

# Those of TRL's and transformers' settings that say how a run is logged or restarted, and not what it learns.
INCIDENTAL_PREFIXES = (
    *("output_dir", "logging_", "log_", "report_to", "run_name", "hub_", "local_rank", "resume_", "save_"),
    *("ddp_timeout", "vllm_server_", "vllm_group_port"),
)
_WEIGHTS = holding("config.json", "adapter_config.json", "checkpoint-[0-9]*")


def training_identity(training: Any) -> dict[str, Any]:
    processes = {"count": training.world_size, "engine": engine_of(training)}
    return {"processes": processes, "training": Identity.of(training).without(*INCIDENTAL_PREFIXES)}


def _upgraded_recipe(stored: Content, folder: Path) -> Content:
    """Version 1 had no survey. Its `stop_weight` and `look_factor` chose another loss for the branches."""
    if stored["format_version"] > 1:
        return stored
    training = stored.get("training", {})
    stop, look = training.get("stop_weight"), training.get("look_factor")
    if stop != 0 and (stop, look) != (None, None):
        advice = "choose a new output folder"
        if newest := newest_checkpoint(folder):
            advice += (
                f", and add --resume_from_checkpoint {newest} --survey false to go on under today's loss"
            )
        raise InputError(
            f"{folder} was trained with the cross-entropy loss of the branches, which is gone. Its weights "
            f"and checkpoints are kept; {advice}"
        )
    kept = {
        name: value for name, value in training.items() if not (name.endswith("_weight") and value is None)
    }
    return {"recipe": {"survey": False}} | stored | {"training": kept}


# Until there are weights, settings may change: a run that was out of memory keeps its first audit.
RECIPE = Kind("run", "recipe.json", _WEIGHTS, 2, _upgraded_recipe)
TEACHING = Kind("run", "teaching.json", _WEIGHTS)
