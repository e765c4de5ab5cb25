"""Stand-ins for photographs, so that a benchmark needs no data."""

from functools import cache

import numpy as np
from PIL import Image


def picture(size: tuple[int, int], seed: int) -> Image.Image:
    """Grain on a smooth ground compresses about as a detailed photo does."""
    ground = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (12, 12, 3), dtype=np.uint8))
    return Image.blend(ground.resize(size, Image.Resampling.BILINEAR), _grain(size), 0.12)


@cache
def _grain(size: tuple[int, int]) -> Image.Image:
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, size[::-1], dtype=np.uint8)).convert(
        "RGB"
    )
