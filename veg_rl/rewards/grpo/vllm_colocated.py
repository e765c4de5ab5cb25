"""The engine that TRL starts inside each training process."""

from collections.abc import Sequence
from typing import Any

import torch

from veg_rl.backends.tokens.encoding import Encoder
from veg_rl.backends.vllm.queue import Draw, EngineQueue, Job
from veg_rl.errors import BackendError, InputError
from veg_rl.protocol import Failure


class ColocatedVllm:
    def __init__(self, trl: Any, encoder: Encoder) -> None:
        """`trl` is the trainer's `VLLMGeneration`."""
        model = trl.llm.llm_engine.model_executor.driver_worker.model_runner.model
        if trl.accelerator.device.type == "cpu" and not all(weight.numel() for weight in model.parameters()):
            raise InputError(
                "`use_vllm` needs a GPU: on the CPU vLLM packs its weights, and takes no new ones"
            )
        self._trl = trl
        self._queue = EngineQueue(trl.llm, encoder, encoder.pixels.settings)
        self.context = self._queue.context

    def begin(self) -> None:
        llm = self._trl.llm
        self._trl.sync_weights()  # which also wakes the weights
        if self._trl.enable_sleep_mode:
            llm.wake_up(tags=["kv_cache"])
        # TRL resets only the prefix cache, without checking. Stale image features would remain.
        llm.llm_engine.reset_encoder_cache()
        llm.reset_mm_cache()
        if not llm.reset_prefix_cache():
            raise BackendError("vLLM kept prefixes that the old weights computed")
        self._trl.accelerator.wait_for_everyone()

    def run(self, jobs: Sequence[Job]) -> list[Draw | Failure]:
        shares = self._gather(jobs)
        rank = self._trl.accelerator.process_index % len(shares)
        start = sum(len(share or ()) for share in shares[:rank])
        return self._serve(shares)[start : start + len(jobs)]

    def end(self) -> None:
        # Each process holds a shard of the weights, so it serves until all its peers have finished.
        while (shares := self._gather(None)).count(None) < len(shares):
            self._serve(shares)
        if self._trl.enable_sleep_mode:
            self._trl.llm.sleep(level=2)  # drops the weights; `begin` sends them again

    def _gather(self, jobs: Sequence[Job] | None) -> list[Sequence[Job] | None]:
        """The jobs of each process in the tensor-parallel group, or None from one that has finished."""
        shares = [jobs] * self._trl.tensor_parallel_size
        if len(shares) > 1:
            torch.distributed.all_gather_object(shares, jobs, group=self._trl.tp_group)
        return list(shares)

    def _serve(self, shares: Sequence[Sequence[Job] | None]) -> list[Draw | Failure]:
        # The caller has autocast on for the policy, but vLLM's kernels choose their own dtypes.
        with torch.autocast(self._trl.accelerator.device.type, enabled=False):
            outputs = self._queue.run([job for share in shares for job in share or ()])
        return [output if isinstance(output, Failure) else _draw(output) for output in outputs]


def _draw(output: Any) -> Draw:
    steps = zip(output.token_ids, output.logprobs, strict=True)
    return Draw(tuple(output.token_ids), tuple(listed[token].logprob for token, listed in steps))
