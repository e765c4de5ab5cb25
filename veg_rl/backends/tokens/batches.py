"""Serving a batch: through a cache, and so that one request's bad image does not fail the rest."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TypeVar

import torch
from cachetools import Cache

from veg_rl.images import UnusableImage
from veg_rl.protocol import Failure

K = TypeVar("K")
V = TypeVar("V")

FEATURES_SHARE = 0.2  # of the cap; a token's features take about a quarter of what its keys and values do
_HOST_CACHE = 2 * 2**30
R = TypeVar("R")
T = TypeVar("T")
Serve = Callable[[Sequence[R]], list[T | Failure]]


def cache_bytes(device: torch.device, gib: float | None) -> int:
    """The caches' budget in bytes: `gib` if given, else half of a GPU's free memory, or 2 GiB."""
    if gib is not None:
        return int(gib * 2**30)
    if device.type != "cuda":
        return _HOST_CACHE
    free, _ = torch.cuda.mem_get_info(device)
    return (free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)) // 2


def through_cache(
    cache: Cache[K, V], keys: Sequence[K], compute: Callable[[list[K]], Iterable[tuple[K, V]]]
) -> list[V]:
    """The value of each key. The distinct keys that miss the cache go to `compute` in one call."""
    known = {key: cache[key] for key in keys if key in cache}
    if missing := [key for key in dict.fromkeys(keys) if key not in known]:
        for key, value in compute(missing):
            known[key] = value
            with suppress(ValueError):  # larger than the whole cache
                cache[key] = value
    return [known[key] for key in keys]


def isolating(serve: Serve[R, T], requests: Sequence[R]) -> list[T | Failure]:
    """Serve a batch. If an image is unusable, bisect the batch so that only its requests fail."""
    try:
        return serve(requests)
    except UnusableImage as error:
        if len(requests) == 1:
            return [Failure(str(error))]
    half = len(requests) // 2
    return isolating(serve, requests[:half]) + isolating(serve, requests[half:])
