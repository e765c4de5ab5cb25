"""Run the vision tower once for each distinct image. An item's arms and readings share most of theirs."""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from cachetools import LRUCache
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.qwen3_vl.modeling_qwen3_vl import BaseModelOutputWithDeepstackFeatures

from veg_rl.backends.caching import through_cache
from veg_rl.backends.encoding import Encoder
from veg_rl.images import View

# The families whose cached results the tests hold to a plain forward pass. Others get their pixels.
FAMILIES = ("qwen3_vl", "qwen2_5_vl", "idefics3")

# One image: its embeddings followed by any deepstack levels, and its grid of patches if it has one.
_Features = tuple[list[torch.Tensor], torch.Tensor | None]


class ImageInputs:
    """A model's image arguments for a batch. Valid for one set of weights: make a new one after an update."""

    def __init__(self, model: Any, encoder: Encoder, cache_bytes: int) -> None:
        self._model = model
        self._encoder = encoder
        self._cache: LRUCache[View, _Features] = LRUCache(cache_bytes, getsizeof=_bytes)
        accepted = "mm_encoder_outputs" in inspect.signature(type(model).forward).parameters
        self._takes_features = accepted and model.config.model_type in FAMILIES

    def __call__(self, views: Sequence[View]) -> dict[str, Any]:
        if not self._takes_features:
            return self._pixels(views)
        images = through_cache(self._cache, views, self._encode)
        embeddings, *deepstack = (
            list(level) for level in zip(*(levels for levels, _ in images), strict=True)
        )
        if self._model.config.model_type == "qwen3_vl":
            features = BaseModelOutputWithDeepstackFeatures(
                pooler_output=embeddings, deepstack_features=deepstack
            )
        elif self._model.config.model_type == "idefics3":
            features = BaseModelOutputWithPooling(pooler_output=torch.cat(embeddings))
        else:
            features = BaseModelOutputWithPooling(pooler_output=embeddings)
        inputs: dict[str, Any] = {"mm_encoder_outputs": {"image": features}}
        if grids := [grid for _, grid in images if grid is not None]:
            inputs["image_grid_thw"] = torch.stack(grids)  # Qwen's rotary positions need it
        return inputs

    def levels(self, views: Sequence[View]) -> list[torch.Tensor]:
        """[token, dimension] of all the views: their embeddings, then any deepstack levels."""
        images = through_cache(self._cache, views, self._encode)
        return [torch.cat(level).flatten(0, -2) for level in zip(*(own for own, _ in images), strict=True)]

    def prepare(self, views: Iterable[View]) -> None:
        """Have the pixels made meanwhile, of those that will come next and are new."""
        self._encoder.pixels.prepare(view for view in views if view not in self._cache)

    def _pixels(self, views: Sequence[View]) -> dict[str, torch.Tensor]:
        return {
            key: tensor.to(self._model.device, self._model.dtype if tensor.is_floating_point() else None)
            for key, tensor in self._encoder.pixel_inputs(views).items()
        }

    def _encode(self, views: Sequence[View]) -> Iterator[tuple[View, _Features]]:
        pixels = self._pixels(views)
        output = self._model.base_model.get_image_features(**pixels, return_dict=True)
        embeddings = output.pooler_output
        if isinstance(embeddings, torch.Tensor):  # by tile, not by image, in transformers 5.19's Idefics3
            tiles = [image["pixel_values"].shape[1] for image in self._encoder.pixels.of(views)]
            embeddings = torch.split(embeddings, tiles)
        levels = [embeddings]
        for level in output.get("deepstack_features") or ():  # in one piece, in transformers 5.17
            levels.append(torch.split(level, list(map(len, embeddings))) if torch.is_tensor(level) else level)
        grids = pixels.get("image_grid_thw", [None] * len(views))
        for index, view in enumerate(views):
            # Cloned, because a slice would keep its whole batch alive.
            yield view, ([level[index].clone() for level in levels], grids[index])


def _bytes(features: _Features) -> int:
    return sum(level.nbytes for level in features[0])
