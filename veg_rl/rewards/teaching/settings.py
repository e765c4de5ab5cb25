"""The settings of the lessons, and transformers' training arguments extended for teaching."""

from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import TrainingArguments

from veg_rl.errors import InputError, check_gib
from veg_rl.rewards.common.flags import DialectConfig
from veg_rl.rewards.episodes.settings import setting
from veg_rl.rewards.grpo.config import TOOL_FLAG, check_one_gpu

DEFAULTS: dict[str, Any] = {
    "num_train_epochs": 1,
    "per_device_train_batch_size": 1,  # an item, with all of its lessons
    "gradient_accumulation_steps": 8,
    "learning_rate": None,
    "lr_scheduler_type": "cosine",
    "warmup_steps": 0.05,
    "logging_steps": 5,
    "report_to": "none",
}


@dataclass
class LessonConfig(DialectConfig):
    data: str | None = setting(None, "Items: any file, folder or name that the audit reads.")
    trajectories: str | None = setting(None, "Teach these recorded conversations, not calls at gold boxes.")
    image_root: str | None = setting(None, "Where image paths start. Default: the data file's folder.")
    encoding: str | None = setting(None, "Of a text file that is not Unicode, such as cp1252.")
    limit: int | None = setting(None, "Use only the first N items.")
    allow_code: bool = setting(False, "Let the lessons' Python run, in a sandbox.")
    tools: list[str] | None = field(default=None, metadata=TOOL_FLAG)
    conversations: bool = setting(False, "Write the lessons as conversations, and train nothing.")
    call_share: float = setting(0.75, "How often an item with boxes and no `need` is taught with calls.")
    miss_share: float = setting(0.2, "Share of those that start with a missed call, masked from the loss.")
    direct_share: float = setting(0.5, "How often an item is also taught with no tool.")
    box_padding: float = setting(0.25, "The margin around a gold box, as a share of its sides.")
    box_jitter: float = setting(0.5, "How far a box may lie from its crop's centre. 1 reaches the edge.")
    min_crop: list[float] = field(
        default_factory=lambda: [0.1, 0.1],
        metadata={"help": "The minimum width and height of a crop, as shares of the image's."},
    )

    def __post_init__(self) -> None:
        for name in ("call_share", "miss_share", "direct_share", "box_padding", "box_jitter"):
            if not 0 <= getattr(self, name) <= 1:
                raise InputError(f"`{name}` must be from 0 to 1, not {getattr(self, name)}")
        if len(self.min_crop) != 2 or not all(0 <= share <= 1 for share in self.min_crop):
            raise InputError(f"`min_crop` is a width and a height, each from 0 to 1, not {self.min_crop}")


@dataclass
class TeachConfig(TrainingArguments):
    answer_weight: float = setting(1.0, "Loss weight of a whole answer. Every other token has weight 1.")
    keep_reasoning: bool = setting(False, "Teach only coordinates and answers, and not how a turn begins.")
    cache_gib: float | None = setting(None, "Cap on the image features that are kept in memory. Default: 2.")
    feature_dir: str | None = setting(None, "Folder that caches a frozen vision encoder's features.")

    def __post_init__(self) -> None:
        if not torch.accelerator.is_available():
            self.use_cpu = True
        if not self.answer_weight > 0:
            raise InputError(f"`answer_weight` must be above 0, not {self.answer_weight}")
        check_gib(cache_gib=self.cache_gib)
        if self.eval_strategy != "no":
            raise InputError("`eval_strategy` is not supported: `veg-rl audit` measures a checkpoint")
        self.remove_unused_columns = False
        super().__post_init__()
        check_one_gpu(self)
