"""A training's output folder, and what it records of the run: `recipe.json` or `teaching.json`."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from veg_rl.agent.loading import REMEMBERED
from veg_rl.claims import Content, Identity, Kind, claim, holding
from veg_rl.errors import InputError
from veg_rl.files import read_json
from veg_rl.rewards.common.saving import newest_checkpoint
from veg_rl.rewards.common.sharding import engine_of

# Those of TRL's and transformers' settings that say how a run is logged or restarted, and not what it learns.
INCIDENTAL_PREFIXES = (
    *("output_dir", "logging_", "log_", "report_to", "run_name", "hub_", "local_rank", "resume_", "save_"),
    *("ddp_timeout", "vllm_server_", "vllm_group_port", "eval_", "do_eval", "per_device_eval_"),
)
_WEIGHTS = holding("config.json", "adapter_config.json", "checkpoint-[0-9]*")


def training_identity(training: Any) -> dict[str, Any]:
    processes = {"count": training.world_size, "engine": engine_of(training)}
    # When audits run matters to the weights only if they choose among them.
    audits = [training.eval_strategy, training.eval_steps] if training.load_best_model_at_end else None
    return {
        "processes": processes,
        "training": Identity.of(training, audits=audits).without(*INCIDENTAL_PREFIXES),
    }


@contextmanager
def claim_training(
    folder: Path, kind: Kind, identity: Identity, set_aside: Callable[[int], None] = lambda _: None
) -> Iterator[None]:
    """As `claim`, but the same run with more steps extends it.

    `set_aside` then gets the step at which a finished run ended, to move what was made of its final weights.
    """
    now = identity["training"]
    longer = bool(kind.work(folder)) and _is_longer(kind.stored(folder).get("training", {}), now)
    asked = Identity(identity, training=now.without("max_steps", "num_train_epochs")) if longer else identity
    with claim(folder, kind, asked):
        if longer:
            if not newest_checkpoint(folder):
                raise InputError(
                    f"{folder} has no checkpoint with an optimizer, so it cannot be extended; give it as "
                    "the model of a new run"
                )
            if (folder / REMEMBERED).exists():
                set_aside(read_json(folder / "trainer_state.json")["global_step"])
                (folder / REMEMBERED).unlink()  # which marks the training as unfinished
            kind.record(folder, identity)
        yield


def _is_longer(then: Content, now: Content) -> bool:
    steps = then.get("max_steps", 0), now["max_steps"]
    if min(steps) > 0:
        return bool(steps[1] > steps[0])
    return bool(max(steps) <= 0 and now["num_train_epochs"] > then.get("num_train_epochs", math.inf))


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
