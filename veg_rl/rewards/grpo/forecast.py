"""Before training: whether the largest prompt fits the context, and the tokens and memory to expect."""

import logging
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from transformers import AutoModelForImageTextToText

from veg_rl.agent.dialect import Dialect
from veg_rl.agent.prompts import conversation
from veg_rl.audit.preflight.checks import example
from veg_rl.backends.checkpoint import loading_alone
from veg_rl.backends.families import family_of
from veg_rl.backends.tokens.encoding import Encoder
from veg_rl.errors import InputError
from veg_rl.images import UnusableImage
from veg_rl.models.encoders import blanked
from veg_rl.nouns import Sample, Trajectory
from veg_rl.rewards.common.sharding import engine_of
from veg_rl.rewards.grpo.config import VegConfig

log = logging.getLogger(__name__)

_GIB = 2**30
_READING = 1024  # tokens
_NF4 = 0.5 + 4 / 64  # bytes for each weight, with the scale that 64 of them share
_ADAM = 2 * 4  # bytes for each trained weight


@dataclass(frozen=True)
class Prompt:
    item: str
    tokens: int
    with_a_call: int  # after one short turn and its crop, up to the answer


@dataclass(frozen=True)
class Forecast:
    typical: Prompt
    largest: Prompt
    completion: int  # the most tokens that may follow a prompt

    @classmethod
    def of(cls, samples: Sequence[Sample], dialect: Dialect, encoder: Encoder) -> Self:
        """Encodes only the median item and the largest, by their images, and the one with the most text."""

        def first_usable(among: Iterable[Sample]) -> Prompt:
            for sample in among:
                asked = conversation(dialect, sample.question, Trajectory())
                contexts = asked, example(dialect, sample.question).conversation
                with suppress(UnusableImage):  # training leaves such an item out, and names it
                    return Prompt(sample.id, *(len(encoder.encode(blanked(own)).ids) for own in contexts))
            raise InputError("the model's processor refuses the images of all the items")

        def text(sample: Sample) -> int:
            return len(sample.question.text) + sum(map(len, sample.question.options))

        order = sorted(samples, key=lambda s: (sum(photo.size.area for photo in s.question.photos), text(s)))
        middle = (len(order) - 1) // 2
        typical = first_usable(order[middle:] + order[:middle])
        large = first_usable(reversed(order)), first_usable(sorted(order, key=text)[::-1])
        return cls(typical, max(typical, *large, key=lambda own: own.tokens), dialect.limits.max_tokens)

    def check(self, context: int | None, flag: str | None) -> None:
        """`flag` is the one that sets the context, if it is not the model's own."""
        if context is None:
            return
        remedy = "lower --max_pixels" + (f", or raise {flag}" if flag else "")
        if self.typical.with_a_call >= context:
            raise InputError(
                f"item {self.typical.item}, of median size, takes {self.typical.with_a_call:,} tokens with "
                f"one call, and the context holds {context:,}. Calls would end at the token limit and count "
                f"as wrong, which trains against the tool; {remedy}"
            )
        if (room := context - self.largest.tokens) < self.completion:
            log.warning(
                f"The largest prompt (item {self.largest.item}) leaves {max(room, 0):,} of the context's "
                f"{context:,} tokens, and a completion may take {self.completion:,}. A rollout that runs out "
                f"counts as wrong. To make room, {remedy}; or else lower --max_completion_length."
            )

    def context_needed(self, config: Any) -> int:
        """Room for any of these items' rollouts, and for a reading after it, within the model's own limit."""
        needed = self.largest.tokens + self.completion + _READING
        return min(needed, _own_context(config) or needed)

    def describe(
        self, config: Any, args: VegConfig, dtype: str, *, adapted: bool, in_4bit: bool = False
    ) -> str:
        """For one process. The memory is arithmetic on the model's measures, and leaves out an adapter."""
        size, group = args.per_device_train_batch_size, args.num_generations
        shares = family_of(config).shares_prefixes and args.cache_gib != 0
        prompts = _groups_met(size, group) if shares else size
        completion = min(self.completion, context_of(config, args)[0] or self.completion)
        least = prompts * self.typical.tokens + size * (self.typical.with_a_call - self.typical.tokens)
        most = prompts * self.largest.tokens + size * completion
        width = getattr(torch, dtype).itemsize
        fixed, each = _weights(config, args, width, adapted, in_4bit), _activations(config, args, width)
        lines = [
            f"A prompt has about {self.typical.tokens:,} tokens, and the largest {self.largest.tokens:,}. "
            f"A gradient pass holds about {least:,} if each rollout makes one call, and at most {most:,}.",
            f"By arithmetic, each process then needs {(fixed + each * least) / _GIB:.1f} to "
            f"{(fixed + each * most) / _GIB:.1f} GiB, of which {fixed / _GIB:.1f} are weights and optimizer.",
        ]
        if args.use_vllm and args.vllm_mode == "colocate" and not args.vllm_enable_sleep_mode:
            lines.append(f"vLLM keeps a further {args.vllm_gpu_memory_utilization:.0%} of each GPU.")
        if not shares:
            lines.append("Prefixes are not shared here, so that pass computes each rollout's prompt anew.")
        elif size % group:
            lines.append(
                f"With `per_device_train_batch_size` {group}, it would compute a group's prompt only once."
            )
        return " ".join(lines)


def context_of(config: Any, args: VegConfig) -> tuple[int | None, str | None]:
    """The context's length as far as the settings tell it, and the flag that sets it."""
    if args.use_vllm and args.vllm_mode == "colocate" and args.vllm_max_model_length:
        return args.vllm_max_model_length, "--vllm_max_model_length"
    return _own_context(config), None


def _own_context(config: Any) -> int | None:
    return getattr(config.get_text_config(), "max_position_embeddings", None)


def _groups_met(size: int, group: int) -> int:
    """The most groups that a micro-batch has rollouts of."""
    return max((start * size % group + size - 1) // group + 1 for start in range(group))


def check_disk(config: Any, args: VegConfig, dtype: str) -> str:
    """For a training of all weights that has not begun. Returns what its checkpoints will take."""
    count, folder = _outline(config).num_parameters(), Path(args.output_dir)
    width = getattr(torch, dtype).itemsize
    optimizer = 4 + _ADAM if engine_of(args) else 2 * width  # sharding engines keep float32 weights too
    each = count * (width + optimizer * (not args.save_only_model))
    # An old checkpoint is deleted only once the new one is whole.
    at_once = (args.save_total_limit or 1) + 1 + bool(args.metric_for_best_model)
    kept = 0 if args.save_strategy == "no" else at_once
    needed, free = kept * each + count * width, shutil.disk_usage(folder).free
    said = f"Checkpoints of {each / _GIB:.1f} GiB each and the model need {needed / _GIB:.1f} GiB of disk"
    if needed > free:
        raise InputError(
            f"{said}, and {folder} has {free / _GIB:.1f} free; lower save_total_limit, or use LoRA"
        )
    return f"{said}."


def _outline(config: Any) -> Any:
    with loading_alone(), torch.device("meta"):
        return AutoModelForImageTextToText.from_config(config)


def _weights(config: Any, args: VegConfig, width: int, adapted: bool, in_4bit: bool) -> float:
    count: int = (model := _outline(config)).num_parameters()
    if adapted:
        layers = (
            own for own in model.get_decoder().modules() if in_4bit and isinstance(own, torch.nn.Linear)
        )
        return count * width - sum(own.weight.numel() for own in layers) * (width - _NF4)
    reference = width if args.beta else 0
    if engine_of(args) in ("fsdp", "zero3"):  # float32 shards, and the whole model gathered for the rollouts
        return count * (width + (4 + 4 + _ADAM + reference) / int(args.world_size))
    return count * (4 * width + reference)  # Adam's two moments have the weights' precision


def _activations(config: Any, args: VegConfig, width: int) -> int:
    """Bytes a token that the language model keeps for the backward pass."""
    text = config.get_text_config()
    layers, hidden = text.num_hidden_layers, text.hidden_size
    in_a_layer = 12 * hidden + 3 * getattr(text, "intermediate_size", 4 * hidden)
    # Checkpointing keeps each layer's input, then one layer's activations and their gradients.
    kept: int = layers * hidden + 2 * in_a_layer if args.gradient_checkpointing else layers * in_a_layer
    return kept * (2 if args.bf16 or args.fp16 else width)
