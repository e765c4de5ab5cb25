"""A training folder as an audit sees it: which weights it holds, and at which step each was saved."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from veg_rl.audit.store.folder import Run
from veg_rl.errors import InputError
from veg_rl.files import read_json
from veg_rl.seeds import seed_for


@dataclass(frozen=True)
class Training:
    folder: Path  # resolved, as is the name of a model in a run

    @property
    def starter(self) -> dict[str, Any]:
        """The `model_name_or_path` and `weights` that the recipe or `teach` began with. Others keep none."""
        return self._stored("recipe.json", "model") or self._stored("teaching.json", "model") or {}

    @property
    def last_step(self) -> int | None:
        """The step of the model in the folder itself, which is saved when training ends."""
        best = (self._stored("recipe.json", "training") or {}).get("load_best_model_at_end")
        chosen = best and self._stored("trainer_state.json", "best_global_step")
        step: int | None = chosen or self._stored("trainer_state.json", "global_step")
        return step

    def saved(self) -> dict[int, Path]:
        """The folders of weights, by step. The final model is listed unless a checkpoint has its step."""
        ended = any((self.folder / name).is_file() for name in ("config.json", "adapter_config.json"))
        final = {self.last_step: self.folder} if ended and self.last_step is not None else {}
        return final | numbered(self.folder, "checkpoint")

    def logs(self) -> dict[str, str]:
        """A digest of the first entry that was logged at each step, as far as the newest weights."""
        saved = self.saved()
        history = Training(saved[max(saved)])._stored("trainer_state.json", "log_history") or []
        entries = (entry for entry in reversed(history) if "train_runtime" not in entry)
        return {
            str(entry.get("step")): f"{seed_for(json.dumps(entry, sort_keys=True)):016x}" for entry in entries
        }

    def step_of(self, run: Run) -> int | None:
        """None if the run is not of this training."""
        folder, model = run.folder.resolve(), Path(run.manifest.model["name"])
        if folder.parent == self.folder / "audits":  # made in training, from the weights in memory
            return _number(folder, "step")
        if model.parent == self.folder and (step := _number(model, "checkpoint")) is not None:
            return step
        if model == self.folder:
            return self.last_step
        weights = self.starter.get("weights")
        return 0 if weights and weights == run.manifest.model.get("weights") else None

    def _stored(self, file: str, key: str) -> Any:
        with suppress(InputError):  # runs are often read far from the weights
            return read_json(self.folder / file).get(key)
        return None


def training_steps(runs: Sequence[Run]) -> list[int] | None:
    """The step of each run, if all are of one training and not all of one step."""
    folders = [run.folder.resolve() for run in runs]
    models = [Path(run.manifest.model["name"]) for run in runs]
    homes = dict.fromkeys([*(f.parent.parent for f in folders), *(m.parent for m in models), *models])
    guesses = [list(map(Training(home).step_of, runs)) for home in homes]
    if len({folder.parent for folder in folders}) == 1:
        guesses.append([_number(folder, "step") for folder in folders])
    known = ([step for step in steps if step is not None] for steps in guesses)
    return next((steps for steps in known if len(steps) == len(runs) and len(set(steps)) > 1), None)


def numbered(folder: Path, prefix: str) -> dict[int, Path]:
    """The subfolders named `PREFIX-N`, by N."""
    found = ((_number(path, prefix), path) for path in folder.glob(f"{prefix}-*") if path.is_dir())
    return {number: path for number, path in found if number is not None}


def _number(path: Path, prefix: str) -> int | None:
    named = re.fullmatch(rf"{prefix}-([0-9]+)", path.name)
    return int(named[1]) if named else None
