"""The plug-in's settings, under `algorithm.veg` in verl's configuration, and those that it needs of verl."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, Self

from veg_rl.agent.dialect import Dialect
from veg_rl.errors import InputError
from veg_rl.models.model import Model
from veg_rl.models.services import ServiceSettings
from veg_rl.settings.audit import CodeSettings, DialectSettings, JudgeSettings
from veg_rl.settings.fields import declared, pick, read_all
from veg_rl.settings.training import FullProbeEvery, RewardSettings, TrainerSettings

NAME = "veg"  # of the loop, the estimator and the trainer in verl's registries, and of our settings

# Listed one by one, so that a setting which `VegTrainer` gains is refused here until it is implemented.
_BRANCH_WEIGHTS = ("needless_call_weight", "misled_answer_weight", "stop_weight")
_OF_THE_REWARD = (
    *("credit", "credit_to"),
    *("step_weight", "format_weight", "counterfactuals", "saturated_penalty", "idle_penalty"),
    *("credit_cap", "credit_floor", "tau_sat", "veg_epsilon", "tau_sat_text", "epsilon_text"),
)
_ROLLOUT = "actor_rollout_ref.rollout"
_TOGETHER = "the loop, the trainer and the estimator work only together"
_REQUIRED = {
    f"{_ROLLOUT}.agent.default_agent_loop": (NAME, _TOGETHER),
    "trainer.use_v1": (True, _TOGETHER),
    "trainer.v1.trainer_mode": (NAME, _TOGETHER),
    "algorithm.adv_estimator": (NAME, _TOGETHER),
    f"{_ROLLOUT}.name": ("vllm", "turns and readings are requested with vLLM's parameters"),
    f"{_ROLLOUT}.logprobs_mode": ("raw_logprobs", "a reading forces a token, and needs its raw probability"),
}
_REFUSED = {
    "algorithm.use_kl_in_reward": "the estimator would take it for credit; set the actor's use_kl_loss",
    "algorithm.rollout_correction.rollout_rs": "it changes the mask, in which the estimator finds the turns",
    "reward.reward_model.enable": "the loop grades its own rollouts",
    "reward.custom_reward_function.path": "the loop grades its own rollouts",
    "data.apply_chat_template_kwargs": "the dialect makes the prompts",
    "data.mm_processor_kwargs": "use the dialect's images.processor",
    f"{_ROLLOUT}.full_determinism": "it gives one id to requests that the probe sends together",
    f"{_ROLLOUT}.enable_rollout_routing_replay": "the loop does not record a token's experts",
}


@dataclass(kw_only=True)
class Settings(DialectSettings, CodeSettings, JudgeSettings):
    reward: RewardSettings
    full_probe_every: FullProbeEvery = TrainerSettings.full_probe_every

    @classmethod
    def of(cls, algorithm: Mapping[str, Any]) -> Self:
        given = dict(algorithm.get(NAME) or {})
        if branches := [name for name in _BRANCH_WEIGHTS if given.pop(name, 0)]:
            raise InputError(f"algorithm.veg.{branches[0]} must be 0: only VegTrainer trains on branches")
        if unknown := given.keys() - {*declared(cls), *_OF_THE_REWARD}:
            raise InputError(f"algorithm.veg: {min(unknown)}: unknown key")
        try:
            reward = RewardSettings(stop_weight=0, **dict(read_all(pick(RewardSettings), given)))
            reward.check()
            return cls(reward=reward, **dict(read_all(pick(cls), given)))
        except InputError as error:
            raise InputError(f"algorithm.veg: {error}") from None

    @cached_property
    def services(self) -> ServiceSettings:
        return ServiceSettings.of(self)

    @classmethod
    def checked(cls, config: Any) -> Self:
        """From verl's whole configuration. What would give a wrong reward, or be ignored, is refused."""
        for key, (needed, why) in _REQUIRED.items():
            if (found := _at(config, key)) != needed:
                raise InputError(f"{key} must be {needed}, not {found}: {why}")
        for key, why in _REFUSED.items():
            if _at(config, key):
                raise InputError(f"{key} is not supported: {why}")
        correction, rollout = config.algorithm.rollout_correction, config.actor_rollout_ref.rollout
        if (correction.rollout_is or correction.bypass_mode) and rollout.temperature != 1:
            raise InputError(
                f"algorithm.rollout_correction needs {_ROLLOUT}.temperature 1, because the servers give "
                "log-probabilities from before the temperature"
            )
        settings = cls.of(config.algorithm)
        loss, reward = config.actor_rollout_ref.actor.policy_loss.loss_mode, settings.reward
        if loss == "geo_mean" and reward.step_weight and reward.credit_to == "turn":
            raise InputError(
                "the loss geo_mean averages a rollout's advantages, which would blur each turn's credit; "
                "use another loss, or set algorithm.veg.credit_to to rollout"
            )
        return settings

    def dialect_for(self, model: str) -> Dialect:
        functions = self.services.functions
        dialect = functions.offered_in(Model(model).chosen_dialect(self))
        functions.check(dialect)
        return dialect


def _at(config: Any, key: str) -> Any:
    return reduce(getattr, key.split("."), config)
