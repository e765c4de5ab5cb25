"""The recipe's audits and its survey. Each process takes a shard, on the engine that training uses."""

import os
import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any, TypeVar

import torch
from accelerate.utils import broadcast_object_list, clear_environment

from veg_rl.agent.dialect import Dialect
from veg_rl.audit import AuditSettings, Model, merge
from veg_rl.audit.runs.plan import AuditPlan
from veg_rl.audit.runs.runner import audit
from veg_rl.audit.store.folder import Run
from veg_rl.models.services import ServiceSettings
from veg_rl.nouns import Sample
from veg_rl.rewards.episodes.grading import AuditGrading
from veg_rl.rewards.grpo.config import VegConfig
from veg_rl.settings.audit import DialectChoice, SurveySettings

T = TypeVar("T")

_OF_THE_LAUNCHER = (
    *("RANK", "LOCAL_RANK", "GROUP_", "ROLE_", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_"),
    *("TORCHELASTIC_", "ACCELERATE_", "FSDP_"),
)
_VLLM_SHARE = 0.9  # of the free memory; after training, TRL's own engine may still hold some


@dataclass(frozen=True)
class Audits:
    folder: Path  # gets before/ and after/
    samples: Sequence[Sample]
    settings: AuditSettings
    dialect: Dialect
    training: VegConfig
    dtype: Any  # one for both audits, so that rounding cannot look like a change
    context: int  # for vLLM, which would reserve memory for the model's whole context
    grading: AuditGrading | None = None
    searching: SurveySettings | None = None  # with this, it makes surveys
    in_4bit: bool = False

    def run(self, stage: str, checkpoint: str | Path) -> None:
        """All processes call this together."""
        out, shards = self.folder / stage, self.folder / f"{stage}.shards"
        images = len({sample.question.photo.digest for sample in self.samples})
        is_whole = (out / "run.json").exists() and not shards.exists()
        rank, count = self.training.process_index, 1 if is_whole else min(self.training.world_size, images)
        count, with_vllm = broadcast_object_list([count, rank == 0 and self._uses_vllm()])
        parts = [shards / f"{index}-of-{count}" for index in range(count)] if count > 1 else [out]
        if rank < count:
            model = self._model(checkpoint, with_vllm=with_vllm)
            dialect, services = (
                DialectChoice(dialect=self.dialect),
                ServiceSettings.of(self.training, self.grading),
            )
            shard = f"{rank}/{count}" if count > 1 else None
            plan = AuditPlan(
                model, self.samples, self.settings, dialect, services, shard=shard, searching=self.searching
            )
            if with_vllm:
                apart(self.training.device, _audit, plan, parts[rank])
            else:
                _audit(plan, parts[rank])
        self.training.distributed_state.wait_for_everyone()
        if rank == 0 and count > 1:
            merge(parts, out)
            shutil.rmtree(shards)

    def _uses_vllm(self) -> bool:
        """The engine of a first audit that has begun, or else a change of engine could look like learning."""
        if ((before := self.folder / "before") / "run.json").exists():
            return bool(Run.open(before).manifest.model.get("backend") == "vllm")
        return bool(self.training.use_vllm)

    def _model(self, checkpoint: str | Path, *, with_vllm: bool) -> Model:
        training = self.training
        if with_vllm:
            arguments: dict[str, Any] = {"max_model_len": self.context}
            if training.device.type == "cuda":
                free, total = torch.cuda.mem_get_info(training.device)
                arguments["gpu_memory_utilization"] = _VLLM_SHARE * free / total
            return Model(checkpoint, engine="vllm", dtype=self.dtype, engine_args=arguments)
        return Model(
            checkpoint,
            batch_size=training.rollout_batch_size,
            cache_gib=training.cache_gib,
            feature_dir=training.feature_dir,
            device=str(training.device),
            dtype=self.dtype,
            load_in_4bit=self.in_4bit or None,
        )


def _audit(plan: AuditPlan, out: Path) -> None:
    with plan.model:
        audit(plan, out)


def apart(device: torch.device, work: Callable[..., T], *arguments: Any) -> T:
    """Run `work` in a new process that sees only `device`, and none of the launcher's variables.

    Otherwise vLLM would take the first GPU and join the training's rendezvous. It also frees all its memory.
    """
    own = {name: value for name, value in os.environ.items() if not name.startswith(_OF_THE_LAUNCHER)}
    if device.type == "cuda":
        visible = own.get("CUDA_VISIBLE_DEVICES")
        own["CUDA_VISIBLE_DEVICES"] = visible.split(",")[device.index] if visible else str(device.index)
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        with clear_environment():
            os.environ.update(own)
            result = process.submit(work, *arguments)  # which starts the process
        return result.result()
