"""Runs the vision encoder once for each image, and keeps its outputs while its weights do not change."""

import hashlib
import inspect
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from cachetools import LRUCache
from safetensors import SafetensorError
from safetensors.torch import load, save

from veg_rl.backends.families import family_of
from veg_rl.backends.tokens.batches import through_cache
from veg_rl.backends.tokens.encoding import Encoder
from veg_rl.files import make_folder
from veg_rl.images import View


@dataclass(frozen=True)
class Features:
    levels: list[torch.Tensor]  # one image's embeddings, then any deepstack levels
    grid: torch.Tensor | None  # the shape of its patch grid, in families that have one

    @property
    def nbytes(self) -> int:
        return sum(level.nbytes for level in self.levels)

    def to(self, device: torch.device | str) -> "Features":
        grid = None if self.grid is None else self.grid.to(device)
        return Features([level.to(device) for level in self.levels], grid)


class FeatureStore:
    """Caches up to `cap` bytes in CPU memory, and everything in `folder` if one is given.

    Models and processes may share a folder: a file's name is a hash of the vision encoder and the image.
    """

    def __init__(self, model: Any, encoder: Encoder, cap: int, folder: str | Path | None = None) -> None:
        self._model, self._encoder = model, encoder
        self._memory: LRUCache[View, Features] = LRUCache(cap, getsizeof=lambda own: own.nbytes)
        self._folder = Path(folder) if folder else None
        if self._folder:
            make_folder(self._folder)

    def __contains__(self, view: View) -> bool:
        return view in self._memory or (self._folder is not None and self._path(view).exists())

    def get(self, view: View) -> Features | None:
        if view in self._memory or self._folder is None:
            return self._memory.get(view)
        try:
            tensors = load(self._path(view).read_bytes())
        except (FileNotFoundError, SafetensorError):  # a damaged file is recomputed
            return None
        grid = tensors.pop("grid", None)
        return Features([tensors[str(level)] for level in range(len(tensors))], grid)

    def put(self, view: View, features: Features) -> None:
        features = features.to("cpu")
        with suppress(ValueError):  # larger than the cap
            self._memory[view] = features
        if self._folder is not None:
            tensors = {str(index): level.contiguous() for index, level in enumerate(features.levels)}
            partial = self._path(view).with_suffix(f".{os.getpid()}")
            partial.write_bytes(save(tensors | ({} if features.grid is None else {"grid": features.grid})))
            partial.replace(self._path(view))

    def _path(self, view: View) -> Path:
        assert self._folder is not None
        made = view.made and replace(view.made, path="")
        content = replace(view, photo=replace(view.photo, path=""), made=made)
        name = hashlib.sha256(f"{self._tower} {content}".encode()).hexdigest()[:32]
        return self._folder / f"{name}.safetensors"

    @cached_property
    def _tower(self) -> str:
        """A hash of the vision encoder's weights and settings. Its first use must see unsharded weights."""
        model, device = self._model, self._model.device.type
        autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        vision = model.config.vision_config.to_diff_dict()
        settings = [version("transformers"), device, autocast, vision, self._encoder.pixels.configuration()]
        settings += [getattr(module, "scaling", None) for module in _tower_modules(model)]  # LoRA's scale
        digest = hashlib.sha256(repr([each for each in settings if each is not None]).encode())
        for weight in tower_weights(model):
            digest.update(weight.detach().flatten().cpu().view(torch.uint8).numpy().data)
        return digest.hexdigest()


class ImageInputs:
    """Builds a batch's image arguments. Its cache is stale after a weight update, so make a new one.

    Features are read from `store` if they are there, and written to it otherwise.
    """

    def __init__(
        self, model: Any, encoder: Encoder, cache_bytes: int, store: FeatureStore | None = None
    ) -> None:
        self._store = store
        self._model = model
        self._encoder = encoder
        self._cache: LRUCache[View, Features] = LRUCache(cache_bytes, getsizeof=lambda own: own.nbytes)
        self._takes_features = takes_features(model)

    def __call__(self, views: Sequence[View]) -> dict[str, Any]:
        if self._takes_features:
            return feature_inputs(self._model, self.features(views))
        return self._pixels(views)

    def __contains__(self, view: View) -> bool:
        return view in self._cache

    def features(self, views: Sequence[View]) -> list[Features]:
        return through_cache(self._cache, views, self._fetch)

    def levels(self, views: Sequence[View]) -> list[torch.Tensor]:
        """The views' embeddings, then any deepstack levels, each concatenated to [token, dimension]."""
        by_image = [own.levels for own in self.features(views)]
        return [torch.cat(level).flatten(0, -2) for level in zip(*by_image, strict=True)]

    def prepare(self, views: Iterable[View]) -> None:
        """Start preprocessing the upcoming views in the background, unless their features are cached."""
        store = self._store
        self._encoder.pixels.prepare(v for v in views if v not in self._cache and not (store and v in store))

    def _pixels(self, views: Sequence[View]) -> dict[str, torch.Tensor]:
        return {
            key: tensor.to(self._model.device, self._model.dtype if tensor.is_floating_point() else None)
            for key, tensor in self._encoder.pixel_inputs(views).items()
        }

    def _fetch(self, views: Sequence[View]) -> Iterator[tuple[View, Features]]:
        store, new = self._store, []
        for view in views:
            if store and (stored := store.get(view)):
                yield view, stored.to(self._model.device)
            else:
                new.append(view)
        for view, features in self._encode(new) if new else ():
            if store:
                store.put(view, features)
            yield view, features

    def _encode(self, views: Sequence[View]) -> Iterator[tuple[View, Features]]:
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
            yield view, Features([level[index].clone() for level in levels], grids[index])


def takes_features(model: Any) -> bool:
    """Whether the model's forward pass accepts the vision encoder's output in place of pixels."""
    accepted = "mm_encoder_outputs" in inspect.signature(type(model).forward).parameters
    return accepted and family_of(model.config).pack_features is not None


def feature_inputs(model: Any, images: Sequence[Features]) -> dict[str, Any]:
    """The forward pass's keyword arguments for these precomputed image features."""
    embeddings, *deepstack = (list(level) for level in zip(*(own.levels for own in images), strict=True))
    pack = family_of(model.config).pack_features
    assert pack is not None
    inputs: dict[str, Any] = {"mm_encoder_outputs": {"image": pack(embeddings, deepstack)}}
    if grids := [own.grid for own in images if own.grid is not None]:
        inputs["image_grid_thw"] = torch.stack(grids)  # Qwen's rotary positions need it
    return inputs


def tower_weights(model: Any) -> list[torch.Tensor]:
    """The weights of the vision encoder and of its projection into the language model."""
    return [weight for module in _tower_modules(model) for weight in module.parameters(recurse=False)]


def _tower_modules(model: Any) -> list[Any]:
    language = {*model.get_decoder().modules(), *model.get_output_embeddings().modules()}
    return [module for module in model.modules() if module not in language]
