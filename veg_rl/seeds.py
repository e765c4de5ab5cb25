"""Seeds by name, so that order, batching and resuming change no draw. No global generator is moved."""

import hashlib
import json
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np


def seed_for(*names: int | str) -> int:
    """A 63-bit seed that depends on the names alone: a parent seed, an item, a purpose."""
    digest = hashlib.blake2b(json.dumps(names).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


@contextmanager
def keeping_random_state() -> Iterator[None]:
    """Python's, NumPy's and torch's. Loading an adapter, retrying a request or a user's tool may draw."""
    with ExitStack() as restoring:
        restoring.callback(random.setstate, random.getstate())
        restoring.callback(np.random.set_state, np.random.get_state())
        if torch := sys.modules.get("torch"):  # a caller who has not imported it has no state to keep
            gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
            restoring.enter_context(torch.random.fork_rng(gpus, device_type="cuda"))
        yield
