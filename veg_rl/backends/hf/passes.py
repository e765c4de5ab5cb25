"""The interface for running token rows through a model, and its implementation without a prefix cache."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

import torch
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from veg_rl.backends.hf.sampling import RowLimits, SeededSampler
from veg_rl.backends.hf.vision import ImageInputs
from veg_rl.backends.tokens.encoding import Encoded, Encoder

T = TypeVar("T")


class Passes(Protocol):
    def logits(self, keep: dict[Encoded, int]) -> Iterator[tuple[list[Encoded], torch.Tensor]]:
        """Yield batches of rows with [row, token, vocabulary] logits, padded before the last `keep[row]`."""

    def sample(self, prompts: list[Encoded], sampler: SeededSampler, limits: RowLimits) -> list[list[int]]:
        """The tokens sampled after each prompt. A row may have extra tokens after its end."""


class PlainPasses:
    """Uses the model's own `forward` and `generate`, so it works with every family."""

    def __init__(self, model: Any, encoder: Encoder, images: ImageInputs, batch_size: int) -> None:
        self._model = model
        self._encoder = encoder
        self._images = images
        self._batch_size = batch_size

    def logits(self, keep: dict[Encoded, int]) -> Iterator[tuple[list[Encoded], torch.Tensor]]:
        for rows in batches(list(keep), self._batch_size, lambda row: len(row.ids)):
            last = max(keep[row] for row in rows)
            output = self._model(**self._inputs(rows), logits_to_keep=last, use_cache=False)
            yield rows, output.logits[:, -last:]

    def sample(self, prompts: list[Encoded], sampler: SeededSampler, limits: RowLimits) -> list[list[int]]:
        inputs = self._inputs(prompts)
        start = inputs["input_ids"].shape[1]
        output = self._model.generate(
            **inputs,
            generation_config=GenerationConfig(
                max_new_tokens=limits.longest,
                pad_token_id=self._encoder.pad_id,
                use_cache=True,
                eos_token_id=limits.stop_ids,
                disable_compile=True,
            ),
            logits_processor=LogitsProcessorList([lambda ids, scores: sampler(ids[:, start:], scores)]),
            stopping_criteria=StoppingCriteriaList([lambda ids, *_, **__: limits(ids[:, start:])]),
            synced_gpus=False,  # under ZeRO-3 it would wait for the other processes at every token
        )
        replies: list[list[int]] = output[:, start:].tolist()
        return replies

    def _inputs(self, rows: Sequence[Encoded]) -> dict[str, Any]:
        tokens = self._encoder.token_inputs(rows, pad="left")
        views = [view for row in rows for view in row.views]
        images = self._images(views) if views else {}
        return {key: tensor.to(self._model.device) for key, tensor in tokens.items()} | images


def batches(items: list[T], size: int, length: Callable[[T], int]) -> Iterator[list[T]]:
    items = sorted(items, key=length)  # similar lengths need little padding
    for start in range(0, len(items), size):
        yield items[start : start + size]
