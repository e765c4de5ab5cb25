"""Runs a model's processor on images, to get their tensors and their expanded placeholder text."""

import copy
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from itertools import groupby
from operator import attrgetter
from typing import Any

import torch
from cachetools import LRUCache
from PIL import Image

from veg_rl.backends.tokens.batches import through_cache
from veg_rl.errors import InputError, brief
from veg_rl.images import Size, UnusableImage, View

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_CACHE_BYTES = 512 * 2**20
_PIXELS_A_CALL = 2**17  # for tiny images the processor's overhead is most of the cost, so they share a call
_PIXELS_AHEAD = 2**24  # about 400 MB of tensors
_THREADS = min(8, os.cpu_count() or 1)
_RESOLUTION = ("size", "max_image_size", "patch_size", "merge_size", "do_image_splitting", "max_patches")

Tensors = Mapping[str, torch.Tensor]


class Pixels:
    def __init__(self, processor: Any, settings: Mapping[str, Any]) -> None:
        if getattr(processor, "image_token", None) is None:
            raise InputError(f"{type(processor).__name__} has no image placeholder, which veg-rl needs")
        self.placeholder = str(processor.image_token)
        self.settings = {k: v for k, v in settings.items() if hasattr(processor.image_processor, k)}
        self._processor = processor
        self._expansions: dict[Size, str] = {}
        self._cache: LRUCache[View, Tensors] = LRUCache(_CACHE_BYTES, getsizeof=_bytes)
        self._ahead: dict[View, Future[list[Tensors]]] = {}

    def resolution(self) -> dict[str, str]:
        stored = self._processor.image_processor.to_dict() | self.settings
        return {k: json.dumps(stored[k], sort_keys=True) for k in _RESOLUTION if stored.get(k) is not None}

    def configuration(self) -> str:
        """All of the processor's settings."""
        stored = self._processor.image_processor.to_dict() | self.settings
        return json.dumps(stored, sort_keys=True, default=str)

    def expansion(self, view: View) -> str:
        """What the processor puts in place of the placeholder. It depends on the size alone."""
        if view.size not in self._expansions:
            self.of([view])
        return self._expansions[view.size]

    def prepare(self, views: Iterable[View]) -> None:
        """Start processing the first few large views in background threads. Others pending are cancelled."""
        earlier, self._ahead, room = self._ahead, {}, _PIXELS_AHEAD
        workers = ThreadPoolExecutor(_THREADS, "pixels")
        for view in views:
            if room <= 0:
                break
            large = max(view.size.area, view.photo.size.area) > _PIXELS_A_CALL
            if large and view not in self._cache and view not in self._ahead:
                begun = earlier.pop(view, None)
                self._ahead[view] = begun or workers.submit(self._process_alike, [view], self._twin)
                room -= view.size.area
        for future in earlier.values():
            future.cancel()
        # An idle worker would keep its OpenMP threads. With more of those than cores, OpenMP puts them to
        # sleep between operations, which makes sampling on a CPU much slower.
        workers.shutdown(wait=False)

    def of(self, views: Sequence[View]) -> list[Tensors]:
        return through_cache(self._cache, views, self._process)

    def batch(self, views: Sequence[View]) -> dict[str, torch.Tensor]:
        images = self.of(views)
        return {key: _stack([image[key] for image in images]) for key in images[0]}

    def run_processor(self, images: Sequence[Image.Image], processor: Any = None) -> Tensors:
        inputs: Tensors = (processor or self._processor)(
            text=[self.placeholder] * len(images),
            images=[[image] for image in images],
            add_special_tokens=False,
            return_tensors="pt",
            **self.settings,
        )
        return inputs

    @cached_property
    def _twin(self) -> Any:
        """A copy of the processor for background threads, because a tokenizer stores each call's options."""
        twin = copy.deepcopy(self._processor)
        self.run_processor([Image.new("RGB", (64, 64))], twin)  # stores the options before threads share it
        return twin

    def _process(self, views: list[View]) -> Iterator[tuple[View, Tensors]]:
        begun = {view: self._ahead.pop(view) for view in views if view in self._ahead}
        yield from ((view, future.result()[0]) for view, future in begun.items())
        views = [view for view in views if view not in begun]
        for size, group in groupby(sorted(views, key=attrgetter("size")), attrgetter("size")):
            alike = list(group)
            step = max(1, _PIXELS_A_CALL // size.area)
            for batch in (alike[start : start + step] for start in range(0, len(alike), step)):
                yield from zip(batch, self._process_alike(batch, self._processor), strict=True)

    def _process_alike(self, views: Sequence[View], processor: Any) -> list[Tensors]:
        """Process views of one size in one call, then split each tensor equally among them."""
        images = [view.render() for view in views]
        try:
            inputs = self.run_processor(images, processor)
        except ValueError as error:
            path = views[0].photo.path
            raise UnusableImage(f"the processor refuses a view of {path}: {brief(error)}") from None
        ids = inputs["input_ids"][0].tolist()
        self._expansions[views[0].size] = processor.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        keys = [key for key in inputs if key not in ("input_ids", "attention_mask", *TOKEN_TYPES)]
        if len(views) == 1:
            return [{key: inputs[key] for key in keys}]
        parts = {key: inputs[key].chunk(len(views)) for key in keys}
        return [{key: parts[key][index].clone() for key in keys} for index in range(len(views))]


def _bytes(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def _stack(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Concatenate, padding the other dimensions with zeros, as processors do for unequal tile counts."""
    shapes = {tensor.shape[1:] for tensor in tensors}
    if len(shapes) == 1:
        return torch.cat(list(tensors))
    largest = [max(sides) for sides in zip(*shapes, strict=True)]
    padded = []
    for tensor in tensors:
        canvas = tensor.new_zeros(len(tensor), *largest)
        canvas[tuple(map(slice, tensor.shape))] = tensor
        padded.append(canvas)
    return torch.cat(padded)
