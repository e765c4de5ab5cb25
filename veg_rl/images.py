"""Images as descriptions. Pixels are made only when a backend renders a `View`.

A description is small, hashable and can be saved, so the rollout loop does no I/O, caches key on
content, and a record says exactly what the model saw.
"""

import hashlib
import io
import math
import os
import struct
import threading
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Literal, NamedTuple, Self

import numpy as np
from cachetools import LRUCache, cached
from PIL import ExifTags, Image, ImageOps, PngImagePlugin, UnidentifiedImageError

from veg_rl.errors import InputError, brief
from veg_rl.limits import IMAGE_PIXELS

# Of decoded photos: by default two of 7680 x 4320, or eight of 3840 x 2160. Other budgets follow from it.
IMAGE_BYTES = int(os.environ.get("VEG_RL_IMAGE_MIB") or 256) * 2**20
_GREY = (128, 128, 128)
_SLACK = 1  # pixels by which rounding can move an edge off a grid's line
# Pillow suspects a bomb from 89 megapixels, which aerial photos pass. It has only this global setting.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, IMAGE_PIXELS)
# It refuses a PNG whose colour profile unpacks to over 1 MB, as printers' profiles do.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 2**25)

# What sets each EXIF orientation upright. From 5 on, width and height change places.
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_DAMAGED = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)  # as Pillow says it

Filter = Literal["bicubic", "lanczos", "nearest"]


class UnusableImage(InputError):
    """Found only when the pixels are needed, such as a file cut short. It fails one item, not the run."""


class Size(NamedTuple):
    width: int
    height: int

    @property
    def area(self) -> int:
        return self.width * self.height


class Box(NamedTuple):
    """A region in pixels of the upright photo, from the top left. `x2` and `y2` lie just outside it."""

    x1: int
    y1: int
    x2: int
    y2: int

    @property
    def size(self) -> Size:
        return Size(self.x2 - self.x1, self.y2 - self.y1)

    def overlap(self, other: "Box") -> float:
        """The share of this box that `other` covers."""
        width = max(0, min(self.x2, other.x2) - max(self.x1, other.x1))
        height = max(0, min(self.y2, other.y2) - max(self.y1, other.y1))
        return width * height / (self.size.width * self.size.height)

    def rescaled(self, old: Size, new: Size) -> "Box":
        """The same region in a scaled copy of the image. Boxes of one size stay of one size."""
        width, height = (max(1, round(self.size[i] * new[i] / old[i])) for i in range(2))
        left = min(round(self.x1 * new.width / old.width), new.width - width)
        top = min(round(self.y1 * new.height / old.height), new.height - height)
        return Box(left, top, left + width, top + height)


class Grid(NamedTuple):
    """Equal cells over a photo. Boxes of as many cells have the same size, to the pixel."""

    columns: int
    rows: int

    def around(self, box: Box, within: Size) -> Box:
        """The fewest whole cells that hold the box. A pixel past a line takes no further cell."""
        first, count = [], []
        for axis, cells in enumerate(self):
            scale = cells / within[axis]
            first.append(min(math.floor((box[axis] + _SLACK) * scale), cells - 1))
            count.append(max(1, math.ceil((box[axis + 2] - _SLACK) * scale) - first[axis]))
        return self.box(first, count, within)

    def placements(self, size: Size, within: Size) -> list[Box]:
        """Every box of whole cells that is nearest to this size."""
        count = [min(max(round(size[i] * self[i] / within[i]), 1), self[i]) for i in range(2)]
        firsts = product(*(range(self[i] - count[i] + 1) for i in range(2)))
        return [self.box(first, count, within) for first in firsts]

    def box(self, first: Sequence[int], count: Sequence[int], within: Size) -> Box:
        """So many cells across and down, from the `first` column and row."""
        left, top = (first[i] * within[i] // self[i] for i in range(2))
        width, height = (math.ceil(count[i] * within[i] / self[i]) for i in range(2))
        return Box(left, top, left + width, top + height)


@dataclass(frozen=True)
class Photo:
    """An image file. Two files with one digest are one image, to statistics and to splits."""

    path: str
    digest: str
    size: Size

    @classmethod
    def open(cls, path: str | Path) -> Self:
        try:
            with Path(path).open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()[:32]
                with Image.open(file) as image:
                    if image.width * image.height > IMAGE_PIXELS:
                        raise ValueError(
                            f"{image.width}x{image.height} is over the limit of {IMAGE_PIXELS:,} pixels"
                        )
                    turned = _orientation(image) >= 5
                    size = Size(image.height, image.width) if turned else Size(*image.size)
        except FileNotFoundError:
            raise InputError(f"the image {path} does not exist") from None
        except UnidentifiedImageError:
            raise InputError(
                f"{path} is not an image that Pillow can read; convert HEIC or any such format to JPEG or PNG"
            ) from None
        except Image.DecompressionBombError:
            raise InputError(f"the image {path} is over the limit of {IMAGE_PIXELS:,} pixels") from None
        except _DAMAGED as error:
            raise InputError(f"cannot read the image {path}: {brief(error)}") from None
        return cls(str(Path(path).resolve()), digest, size)

    @classmethod
    def saved(cls, image: Image.Image, folder: Path) -> Self:
        """Save the image under its hash, atomically, because other threads may be saving the same image."""
        encoded = io.BytesIO()
        _in_rgb(image).save(encoded, "PNG", compress_level=1)
        path = folder / f"{digest_of(encoded.getvalue())}.png"
        folder.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
        partial.write_bytes(encoded.getbuffer())
        partial.replace(path)
        return cls.open(path)

    @property
    def box(self) -> Box:
        return Box(0, 0, *self.size)

    def upright(self, stored: Box) -> Box:
        """Where a box that was drawn on the stored pixels lies once the EXIF rotation is applied."""
        with Image.open(self.path) as image:
            orientation = _orientation(image)
        x1, y1, x2, y2 = stored
        if orientation >= 5:
            x1, y1, x2, y2 = y1, x1, y2, x2
        if orientation in (2, 3, 6, 7):
            x1, x2 = self.size.width - x2, self.size.width - x1
        if orientation in (3, 4, 7, 8):
            y1, y2 = self.size.height - y2, self.size.height - y1
        return Box(x1, y1, x2, y2)


@dataclass(frozen=True)
class View:
    """An image as a model is shown it: a region of a photo at some size, or a stand-in of that size."""

    photo: Photo
    box: Box
    size: Size
    fill: Literal["photo", "noise", "blank"] = "photo"
    seed: int = 0  # of the noise
    filter: Filter = "bicubic"
    through: Size | None = None  # the photo is first scaled to this size, and loses that much detail
    made: Photo | None = None  # what a program or a function made of the region; it is shown instead

    def overlap(self, other: "View") -> float:
        """The share of this view's region that `other` covers."""
        return self.box.overlap(other.box) if self.photo.digest == other.photo.digest else 0.0

    def render(self) -> Image.Image:
        if self.fill == "blank":
            return Image.new("RGB", self.size, _GREY)
        if self.fill == "noise":
            shape = (self.size.height, self.size.width, 3)
            return Image.fromarray(np.random.default_rng(self.seed).integers(0, 256, shape, dtype=np.uint8))
        if self.made is not None:
            region = _pixels(self.made, self.made.size)
        else:
            source = _pixels(self.photo, self.through or self.photo.size)
            box = self.box.rescaled(self.photo.size, Size(*source.size))
            region = source if box.size == source.size else source.crop(box)
        shown = region.resize(self.size, Image.Resampling[self.filter.upper()])
        # With its EXIF, a server would turn it again. Only this copy is cleared: Pillow's readers use theirs.
        shown.info = {}
        return shown


def _weight(image: Image.Image) -> int:
    """Capped, or a huge photo would never be kept, and would be decoded again for every view."""
    return min(4 * image.width * image.height, IMAGE_BYTES * 3 // 4)


@cached(LRUCache(IMAGE_BYTES, getsizeof=_weight), condition=threading.Condition())
def _pixels(photo: Photo, size: Size) -> Image.Image:
    """Shared between callers and threads: never change the result."""
    image = _decode(photo)
    return image if size == photo.size else image.resize(size, Image.Resampling.BICUBIC)


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow turns these itself, and reports the upright size
        return 1
    try:
        tag = image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, ValueError, struct.error):  # viewers, too, ignore an EXIF block that does not parse
        return 1
    return int(tag) if tag in _UPRIGHT else 1


def _decode(photo: Photo) -> Image.Image:
    """The first frame, upright and in RGB. Nothing is copied that need not be: a copy can take a gigabyte."""
    try:
        # Given a path, Pillow may map the file, and then misreads an uncompressed TIFF that is turned.
        with Path(photo.path).open("rb") as file, Image.open(file) as stored:
            orientation = _orientation(stored)
            stored.load()
            image = _in_rgb(stored)
    except _DAMAGED as error:
        raise UnusableImage(f"cannot decode the image {photo.path}: {brief(error)}") from None
    if orientation in _UPRIGHT:
        image = image.transpose(_UPRIGHT[orientation])
    if image.size != photo.size:
        raise UnusableImage(f"the image {photo.path} has changed since the items were read")
    return image


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # `convert` would clip all but the darkest values to white
        values = np.asarray(image)
        # A scanner's or a camera's 10 to 14 bits are often stored in 16 as they are.
        whites = [1] if image.mode == "F" else [2**bits - 1 for bits in (8, 10, 12, 14, 16)]
        brightest = float(np.nanmax(values))
        scale = 255 / next((white for white in whites if white >= brightest), brightest)
        image = Image.fromarray(np.nan_to_num(values * np.float32(scale)).clip(0).round().astype(np.uint8))
    if image.has_transparency_data:  # and would reveal whatever lies under transparent pixels
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def digest_of(content: bytes) -> str:
    """That of the `Photo` of a file with this content."""
    return hashlib.sha256(content).hexdigest()[:32]


def photo_of(image: str | Path | bytes | Image.Image, folder: Path) -> Photo:
    """A path is opened where it is. Any other image is saved under its digest, so copies are one photo."""
    if isinstance(image, str | Path):
        return Photo.open(image)
    content = _encoded(image) if isinstance(image, Image.Image) else image
    path = folder / digest_of(content)
    if not path.exists():
        path.write_bytes(content)
    try:
        return Photo.open(path)
    except InputError as error:
        raise InputError(str(error).replace(str(path), "the given data")) from None


def _encoded(image: Image.Image) -> bytes:
    """Upright, as TIFF, which has more of Pillow's modes than PNG and takes no time to write."""
    try:
        upright = ImageOps.exif_transpose(image)
        if "transparency" in upright.info:  # TIFF keeps only an alpha channel
            upright = upright.convert("RGBA")
        upright.save(file := io.BytesIO(), "TIFF", compression="raw")
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the Pillow image: {brief(error)}") from None
    return file.getvalue()
