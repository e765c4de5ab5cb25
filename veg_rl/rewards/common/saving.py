"""Atomic saving of checkpoints, and a saved model that remembers its dialect."""

import errno
import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from accelerate.utils import is_peft_model
from transformers import TrainerCallback
from transformers.integrations import get_reporting_integration_callbacks

from veg_rl.agent.dialect import Dialect
from veg_rl.agent.loading import remember_dialect
from veg_rl.backends.checkpoint import TRAINED_IN_4BIT, Checkpoint
from veg_rl.errors import BackendError, InputError, brief
from veg_rl.files import write_json
from veg_rl.rewards.common.gradients import GradientCheck, all_finite

log = logging.getLogger(__name__)

_Trainer: Any = object  # whichever class follows among the bases
POSITION = "position.json"  # in each checkpoint that holds enough to resume from
_UNFINISHED = ".unfinished"  # a checkpoint lies here while it is written or deleted
_OF_THE_OPTIMIZER = ("initial_lr", "weight_decay", "betas", "eps")
_DISK_FULL = re.compile(
    r"No space left|quota exceeded|File too large|file write failed|unexpected pos \d+ vs"
)


def checkpoints(folder: Path) -> list[Path]:
    """From the earliest step to the latest."""
    found = [path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.removeprefix("checkpoint-")))


def newest_checkpoint(folder: Path) -> Path | None:
    return next((path for path in reversed(checkpoints(folder)) if (path / POSITION).exists()), None)


def check_saving(args: Any) -> None:
    if getattr(args, "sync_ref_model", False) and args.save_strategy != "no" and not args.save_only_model:
        raise InputError(
            "checkpoints do not hold the reference that `sync_ref_model` moves; set `save_only_model`"
        )


def check_before_start(args: Any) -> None:
    """The trainer would find these faults only after the first audit, which may take hours."""
    check_saving(args)
    try:
        for logger in get_reporting_integration_callbacks(args.report_to):
            logger()
    except (ImportError, RuntimeError, ValueError) as error:
        raise InputError(f"`report_to` cannot be used: {brief(error)}") from None
    if args.resume_from_checkpoint is True:  # the newest one, which is the default here
        args.resume_from_checkpoint = None
    if args.resume_from_checkpoint:
        position_file(args.resume_from_checkpoint)


def announce_limit(args: Any) -> None:
    if args.save_total_limit and args.save_strategy != "no" and args.should_save:
        limit = args.save_total_limit
        best = " and the best" * bool(args.metric_for_best_model)
        log.info("Only the newest %d checkpoints%s are kept; `save_total_limit: 0` keeps all.", limit, best)


def position_file(folder: str | Path) -> Path:
    """Where a checkpoint records how far training got. Raises if training cannot resume from it."""
    if not (path := Path(folder, POSITION)).exists():
        raise InputError(f"cannot resume from {folder}: it is no checkpoint of veg-rl's with an optimizer")
    return path


class _OwnIntervals(TrainerCallback):
    """A resumed state would bring back its own run's intervals of saving, logging and auditing."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.compute_steps(args, state.max_steps)


class SavesSafely(_Trainer):
    """Goes before a trainer of transformers' or TRL's. It never saves or keeps anything but sound weights."""

    def __init__(self, dialect: Dialect, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.dialect = dialect  # as a checkpoint remembers it, and as audits use it
        self._loaded_in, self._saving = self.model.dtype, False
        self.add_callback(_OwnIntervals())
        if not self.is_deepspeed_enabled:
            self.add_callback(GradientCheck(self.accelerator))

    def _position(self) -> dict[str, int]:
        """What resuming needs beyond the state that transformers saves."""
        return {}

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if self.is_fsdp_enabled or is_peft_model(self.model):
            super()._load_from_checkpoint(resume_from_checkpoint, model)
            return
        # transformers saves Qwen2.5-VL's weights under their old names, and here would skip them all.
        saved = Checkpoint(resume_from_checkpoint, self.model.config).load_model(self.model.dtype)
        self.model.load_state_dict(saved.state_dict())

    def _load_best_model(self) -> None:
        if self.is_deepspeed_enabled:
            super()._load_best_model()
        else:
            self._load_from_checkpoint(self.state.best_model_checkpoint, self.model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """The stored state would bring back the learning rate and the other settings of its own run."""
        asked = [
            {key: own[key] for key in _OF_THE_OPTIMIZER if key in own} for own in self.optimizer.param_groups
        ]
        super()._load_optimizer_and_scheduler(checkpoint)
        for group, own in zip(self.optimizer.param_groups, asked, strict=True):
            if group.get("initial_lr") and "initial_lr" in own:
                group["lr"] *= own["initial_lr"] / group["initial_lr"]
            group.update(own)
        schedules = getattr(self.lr_scheduler, "lr_lambdas", ())  # they differ if the run is now longer
        for group, share in zip(self.optimizer.param_groups, schedules, strict=False):
            group["lr"] = group["initial_lr"] * share(self.lr_scheduler.last_epoch)
        if hasattr(self.lr_scheduler, "base_lrs"):
            self.lr_scheduler.base_lrs = [group["initial_lr"] for group in self.optimizer.param_groups]
            self.lr_scheduler._last_lr = [group["lr"] for group in self.optimizer.param_groups]  # the logs'

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        if self.state.global_step >= self.state.max_steps:  # a finished run would take another step on resume
            return [], None
        return super().get_batch_samples(*args, **kwargs)

    def _get_output_dir(self, trial: Any) -> str:
        return str(Path(super()._get_output_dir(trial), _UNFINISHED if self._saving else ""))

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if not self._saving:  # the upload is asynchronous, and the folder is about to move
            super()._push_from_checkpoint(checkpoint_folder)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        final = Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}")
        draft = final.parent / _UNFINISHED / final.name
        if self.args.should_save:
            shutil.rmtree(draft.parent, ignore_errors=True)
        self.accelerator.wait_for_everyone()
        self._saving = True
        try:
            with _writing(draft):
                super()._save_checkpoint(model, trial)
        finally:
            self._saving = False
        self.accelerator.wait_for_everyone()  # each process writes files of its own
        if self.state.best_global_step == self.state.global_step:  # transformers has noted the draft's path
            self.state.best_model_checkpoint = str(final)
        if self.args.should_save:
            self.state.save_to_json(str(draft / "trainer_state.json"))
            if not self.args.save_only_model:
                write_json(draft / POSITION, self._position())
            _publish(draft, final, self.args.save_total_limit, f"checkpoint-{self.state.best_global_step}")
        self.accelerator.wait_for_everyone()
        if self.args.push_to_hub:
            self._push_from_checkpoint(str(final))

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        """FSDP's master weights are float32, which would double the size of the model and of its audits."""
        if not (state_dict and self.is_fsdp_enabled) or is_peft_model(self.model):
            super()._save(output_dir, state_dict)
            return
        cast = {
            name: own.to(self._loaded_in) if own.is_floating_point() else own
            for name, own in state_dict.items()
        }
        super()._save(output_dir, cast)
        if self.args.should_save:
            self.model.config.dtype = self._loaded_in
            self.model.config.save_pretrained(output_dir or self.args.output_dir)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """The whole model or adapter, however it is sharded. All processes must call this."""
        if not all_finite((own for own in self.model.parameters() if own.requires_grad), self.accelerator):
            raise BackendError(
                f"the weights are not finite at step {self.state.global_step}, so they are not saved; the "
                f"checkpoints in {self.args.output_dir} are sound"
            )
        plugin = getattr(self.accelerator.state, "fsdp_plugin", None)
        folder = Path(output_dir or self.args.output_dir)
        with _writing(folder):
            if plugin and plugin.state_dict_type.name != "FULL_STATE_DICT":  # transformers would save nothing
                self._save(output_dir, self.accelerator.get_state_dict(self.model))
            super().save_model(output_dir, _internal_call)
        if self.args.should_save:
            # Nothing reads this pickle of the settings, and the judge's URL in it may hold a key.
            (folder / "training_args.bin").unlink(missing_ok=True)
            if getattr(self.model, "is_loaded_in_4bit", False):
                write_json(folder / TRAINED_IN_4BIT, {"format_version": 1, "quantization": "nf4"})
            remember_dialect(self.dialect, folder)
        self.accelerator.wait_for_everyone()


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    """safetensors, tokenizers and torch each report a full disk as an error of their own."""
    try:
        yield
    except Exception as error:
        if not _DISK_FULL.search(str(error)):
            raise
        raise OSError(errno.ENOSPC, f"There is no room to save {folder}") from None


def _publish(draft: Path, final: Path, limit: int | None, best: str) -> None:
    """Move a checkpoint into place by an atomic rename, and only then delete the old ones but the `best`."""
    for path in draft.rglob("*"):
        if path.is_file():
            with path.open("r+b") as file:
                os.fsync(file.fileno())
    if final.exists():  # of an earlier run
        final.rename(draft.with_name("replaced"))
    older = sorted(checkpoints(final.parent), key=lambda path: path.stat().st_mtime)
    draft.rename(final)
    for path in older[: max(len(older) + 1 - limit, 0)] if limit and limit > 0 else ():
        if path.name != best:
            path.rename(draft.with_name(path.name))
    shutil.rmtree(draft.parent)
