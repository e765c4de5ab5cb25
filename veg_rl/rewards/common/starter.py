"""The model that teaching or the recipe starts from, as TRL's `ModelConfig` describes it."""

import re
from dataclasses import dataclass, replace
from typing import Any, Self

from trl import ModelConfig

from veg_rl.agent.dialect import Dialect
from veg_rl.backends.checkpoint import Checkpoint
from veg_rl.backends.families import family_of
from veg_rl.claims import Identity
from veg_rl.errors import InputError
from veg_rl.models.functions import Functions
from veg_rl.models.model import Model
from veg_rl.rewards.common.sharding import check_engine, engine_of
from veg_rl.settings.audit import DialectSettings
from veg_rl.settings.training import refuse_unsupported


@dataclass(frozen=True)
class Starter:
    config: ModelConfig
    checkpoint: Checkpoint

    @classmethod
    def find(cls, config: ModelConfig, training: Any) -> Self:
        """Find the model and check that these settings can train it, without loading its weights."""
        if config.model_name_or_path is None:
            raise InputError("give model_name_or_path")
        refuse_unsupported(vars(config))
        checkpoint = Checkpoint.find(config.model_name_or_path, in_4bit=config.load_in_4bit or None)
        targets = config.lora_target_modules or family_of(checkpoint.config).lora_targets
        if config.use_peft and _names_the_head(targets):
            raise InputError(
                "LoRA on `lm_head` would not learn, for the loss reads the head's own weight; leave it out"
            )
        starter = cls(replace(config, lora_target_modules=targets), checkpoint)
        if checkpoint.base and config.use_peft:
            raise InputError(f"{checkpoint.name} is an adapter, which is trained further; leave out use_peft")
        if checkpoint.in_4bit and not starter.adapted:
            raise InputError("4-bit weights cannot learn; add use_peft, which trains an adapter on them")
        if checkpoint.in_4bit and (getattr(training, "use_vllm", False) or engine_of(training)):
            raise InputError("`load_in_4bit` does not work with vLLM, FSDP or DeepSpeed; use one GPU, or DDP")
        check_engine(training, adapter=starter.adapted)
        return starter

    @property
    def adapted(self) -> bool:
        return bool(self.checkpoint.base or self.config.use_peft)

    @property
    def dtype(self) -> str:
        stored = str(self.checkpoint.config.dtype or "float32").removeprefix("torch.")
        return stored if self.config.dtype in (None, "auto") else str(self.config.dtype)

    def identity(self) -> Identity:
        return Identity.of(self.config, model_name_or_path=self.checkpoint.name, **self.checkpoint.digests())

    def dialect(self, choice: DialectSettings, functions: Functions) -> Dialect:
        """With the user's changes, offering the user's tools."""
        functions.check(dialect := functions.offered_in(Model(self.checkpoint.name).chosen_dialect(choice)))
        return dialect

    def load(self, training: Any) -> Any:
        options = {"attn_implementation": self.config.attn_implementation}
        if self.checkpoint.in_4bit:
            options["device_map"] = {"": training.device}
        return self.checkpoint.load_model(self.dtype, trainable=True, **options)


def _names_the_head(targets: str | list[str] | None) -> bool:
    """PEFT takes one text as a pattern, and TRL makes a list of one into that text."""
    patterns = [targets] if isinstance(targets, str) else targets or []
    return any(re.fullmatch(pattern, "lm_head") for pattern in patterns)
