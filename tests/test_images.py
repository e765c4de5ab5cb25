"""A photo looks as it does in a viewer, however it is stored."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from veg_rl import InputError, images
from veg_rl.images import Box, Photo, UnusableImage, View

STORED = np.random.default_rng(0).integers(0, 256, (6, 4, 3), dtype=np.uint8)


def shown(path):
    photo = Photo.open(path)
    return View(photo, photo.box, photo.size).render()


def turned(path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(STORED).save(path, exif=exif, lossless=True)
    return path


@pytest.mark.parametrize("suffix", ["png", "tiff", "webp"])
@pytest.mark.parametrize(
    ("orientation", "upright"),
    [
        (0, STORED),
        (1, STORED),
        (2, STORED[:, ::-1]),
        (3, np.rot90(STORED, 2)),
        (4, STORED[::-1]),
        (5, STORED.swapaxes(0, 1)),
        (6, np.rot90(STORED, -1)),
        (7, np.rot90(STORED, 2).swapaxes(0, 1)),
        (8, np.rot90(STORED)),
    ],
)
def test_a_photo_is_upright_and_cannot_be_turned_twice(tmp_path, suffix, orientation, upright):
    image = shown(turned(tmp_path / f"p.{suffix}", orientation))
    assert np.array_equal(image, upright)
    assert np.array_equal(ImageOps.exif_transpose(image), upright)


def spans(length):
    return st.lists(st.integers(0, length), min_size=2, max_size=2, unique=True).map(sorted)


@given(st.integers(1, 8), spans(4), spans(6))
def test_a_box_on_the_stored_pixels_keeps_them(tmp_path, orientation, xs, ys):
    photo = Photo.open(turned(tmp_path / f"{orientation}.png", orientation))
    box = photo.upright(Box(xs[0], ys[0], xs[1], ys[1]))
    crop = np.asarray(View(photo, box, box.size).render())
    assert sorted(crop.reshape(-1, 3).tolist()) == sorted(
        STORED[slice(*ys), slice(*xs)].reshape(-1, 3).tolist()
    )


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "seen"),
    [
        ("L", 9, "png", (9, 9, 9)),
        ("1", 1, "png", (255, 255, 255)),
        ("I;16", 128 * 257, "png", (128, 128, 128)),
        ("I;16B", 128 * 257, "tiff", (128, 128, 128)),
        ("I", 128 * 257, "pgm", (128, 128, 128)),
        ("F", 0.2, "tiff", (51, 51, 51)),
        ("RGBA", (0, 0, 0, 0), "png", (255, 255, 255)),
        ("RGBA", (255, 0, 0, 51), "png", (255, 204, 204)),
        ("LA", (0, 0), "png", (255, 255, 255)),
        ("P", (0, 128, 255), "gif", (0, 128, 255)),
        ("CMYK", (255, 0, 0, 0), "jpg", (0, 255, 255)),
    ],
)
def test_other_modes_look_as_in_a_viewer(tmp_path, mode, colour, suffix, seen):
    Image.new(mode, (4, 4), colour).save(tmp_path / f"p.{suffix}")
    assert shown(tmp_path / f"p.{suffix}").getcolors() == [(16, seen)]


def test_a_transparent_palette_entry_is_white(tmp_path):
    Image.new("P", (4, 4), (0, 128, 255)).save(tmp_path / "p.png", transparency=0)
    assert shown(tmp_path / "p.png").getcolors() == [(16, (255, 255, 255))]


@pytest.mark.parametrize("suffix", ["gif", "png", "tiff", "webp", "mpo"])
def test_the_first_of_several_frames_is_shown(tmp_path, suffix):
    first, second = Image.new("RGB", (8, 4), "white"), Image.new("RGB", (8, 4), "black")
    first.save(tmp_path / f"p.{suffix}", save_all=True, append_images=[second], lossless=True)
    assert shown(tmp_path / f"p.{suffix}").getcolors() == [(32, (255, 255, 255))]


def header(path, width, height):
    path.write_bytes(f"P5 {width} {height} 255\n".encode())
    return path


@pytest.mark.filterwarnings("error")
def test_an_aerial_photo_is_no_bomb(tmp_path):
    assert Photo.open(header(tmp_path / "p.pgm", 15000, 15000)).size == (15000, 15000)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [16000, 60000])
def test_a_bomb_is_refused_from_its_header(tmp_path, side):
    with pytest.raises(InputError, match=r"p\.pgm.* over the limit of 250,000,000 pixels"):
        Photo.open(header(tmp_path / "p.pgm", side, side))


def test_a_photo_larger_than_the_cache_is_decoded_once(monkeypatch):
    side, decoded = 11000, []
    assert 4 * side**2 > images.IMAGE_BYTES
    monkeypatch.setattr(images, "_decode", lambda photo: decoded.append(photo) or Image.new("1", photo.size))
    photo = Photo("huge.png", "huge", images.Size(side, side))
    for box in (Box(0, 0, 8, 8), Box(8, 8, 16, 16)):
        View(photo, box, box.size).render()
    images._pixels.cache_clear()
    assert decoded == [photo]


def test_a_file_that_is_cut_short_or_replaced_fails_only_when_it_is_shown(tmp_path):
    photo = Photo.open(header(tmp_path / "p.pgm", 8, 8))
    with pytest.raises(UnusableImage, match="cannot decode"):
        View(photo, photo.box, photo.size).render()
    Image.new("L", (4, 4)).save(photo.path)
    with pytest.raises(UnusableImage, match="has changed"):
        View(photo, photo.box, photo.size).render()
