"""What verl loads, through the entry point `verl.plugins`. It is the only module that imports verl."""

from pathlib import Path
from typing import Any, ClassVar

import torch
import transfer_queue as tq
from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput, register
from verl.trainer.ppo.core_algos import register_adv_est
from verl.trainer.ppo.v1 import PPOTrainerSync, register_trainer
from verl.utils.tensordict_utils import get_tensordict

from veg_rl.agent.loading import remember_dialect
from veg_rl.backends.checkpoint import Checkpoint
from veg_rl.backends.vllm.startup import check_positions
from veg_rl.files import make_folder
from veg_rl.rewards.verl.advantages import estimate, with_credit
from veg_rl.rewards.verl.batches import Batches, Record
from veg_rl.rewards.verl.rollouts import Rollouts
from veg_rl.rewards.verl.settings import NAME, Settings

register_adv_est(NAME)(estimate)


@register(NAME)
class VegAgentLoop(AgentLoopBase):
    """The audit's rollout loop and probe, on verl's servers."""

    # verl makes a loop for each rollout. A worker has one client, which its loops share.
    _shared: ClassVar[dict[Any, Rollouts]] = {}

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> Any:
        client = self.server_manager
        if client not in self._shared:
            self._shared[client] = Rollouts(self.config, self.processor)
        return AgentLoopOutput(**await self._shared[client].make(client, sampling_params, row))


@register_trainer(NAME)
class VegPPOTrainer(PPOTrainerSync):
    """verl's synchronous trainer, which also puts each turn's credit where the estimator reads it."""

    def __init__(self, config: Any) -> None:
        settings = Settings.checked(config)  # before any weights load
        path, rollout = config.actor_rollout_ref.model.path, config.actor_rollout_ref.rollout
        check_positions(path, Checkpoint.find(path).config)
        self._dialect = settings.dialect_for(path)
        self._batches = Batches(
            settings.reward, config.data.train_batch_size * rollout.n, rollout.temperature
        )
        super().__init__(config)

    def _build_replay_buffer(self) -> Any:
        self.trainer_mode = "sync"  # from here on, verl would take any other name for an asynchronous mode
        return super()._build_replay_buffer()

    def on_train_begin(self) -> None:
        make_folder(folder := Path(self.config.trainer.default_local_dir))
        remember_dialect(self._dialect, folder)

    def _compute_advantage(self, batch: Any, metrics: dict[str, Any]) -> Any:
        keys = [key for key, tag in zip(batch.keys, batch.tags, strict=True) if not tag.get("is_padding")]
        where = {"keys": keys, "partition_id": batch.partition_id}
        data = tq.kv_batch_get(**where, select_fields=["uid", "extra_fields", "rm_scores", "response_mask"])
        records = [Record.model_validate_json(own[NAME]) for own in list(data["extra_fields"])]
        credit, figures = self._batches.settle(self.global_steps, list(data["uid"]), records)
        metrics.update(figures)
        rewards = list(map(with_credit, data["rm_scores"].unbind(), data["response_mask"].unbind(), credit))
        nested = torch.nested.as_nested_tensor(rewards, layout=torch.jagged)
        tq.kv_batch_put(**where, fields=get_tensordict({"rm_scores": nested}))
        return super()._compute_advantage(batch, metrics)
