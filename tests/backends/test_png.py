"""Our PNG writer, read back by Pillow."""

import io

from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

from veg_rl.backends.remote.pixels import png

_SIDE = st.integers(1, 40)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(arrays("uint8", st.tuples(_SIDE, _SIDE, st.just(3))))
def test_every_pixel_comes_back(pixels):
    image = Image.fromarray(pixels)
    Image.open(io.BytesIO(png(image))).verify()  # the checksums
    back = Image.open(io.BytesIO(png(image)))
    assert (back.mode, back.size, back.tobytes()) == ("RGB", image.size, image.tobytes())
