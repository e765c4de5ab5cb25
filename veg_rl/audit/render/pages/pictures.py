"""Thumbnails of what the model saw, as large and as many as the page's size limit allows."""

import base64
import io
import os
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import chain, zip_longest
from pathlib import Path

from veg_rl.errors import InputError
from veg_rl.images import Photo, Size, View

_SIDES = ((720, 224), (512, 160), (384, 112), (288, 80))  # of a whole photo, and of a crop
_BYTES_A_PIXEL = 0.2  # a guess, in base64; it only chooses among the sides
_LOSSLESS = 128  # up to this side, an image that is shown at its own size keeps every pixel
_THREADS = min(8, os.cpu_count() or 1)
_Pictures = dict[View, str | None]
_Example = tuple[Hashable, Sequence[View]]  # its group, and its views


def pictures(examples: Sequence[_Example], room: float, folders: Sequence[Path]) -> _Pictures:
    """Each view as WebP in base64, or None if its file is gone or changed. `room` limits the total bytes.

    A file that is not where it was is looked for in `folders`.
    """
    by_photo: dict[Photo, dict[View, None]] = {}
    for shown in _groups_in_turn(examples):
        by_photo.setdefault(shown[0].photo, {}).update(dict.fromkeys(shown))
    photos = [list(views) for views in by_photo.values()]
    fitting = (s for s in _SIDES if _BYTES_A_PIXEL * sum(_small(v, s).area for v in chain(*photos)) <= room)
    sides = next(fitting, _SIDES[-1])

    made: _Pictures = {}
    with ThreadPoolExecutor(_THREADS) as threads:
        for start in range(0, len(photos), 2 * _THREADS):
            batch = photos[start : start + 2 * _THREADS]
            for own in threads.map(lambda views: _of_one_item(views, sides, folders), batch):
                if (room := room - sum(len(text or "") + 4 for text in own.values())) < 0:
                    return made
                made |= own
    return made


def _groups_in_turn(examples: Sequence[_Example]) -> Iterator[Sequence[View]]:
    """Take examples from each group in turn, so that a rare group gets pictures before room runs out."""
    groups: dict[Hashable, list[Sequence[View]]] = {}
    for group, views in examples:
        groups.setdefault(group, []).append(views)
    return filter(None, chain(*zip_longest(*groups.values())))


def _small(view: View, sides: tuple[int, int]) -> Size:
    scale = min(1, sides[view.size != view.photo.size or view.made is not None] / max(view.size))
    return Size(*(max(1, round(side * scale)) for side in view.size))


def _of_one_item(views: list[View], sides: tuple[int, int], folders: Sequence[Path]) -> _Pictures:
    files: dict[str, Photo | None] = {}  # by digest, because two runs may know one image by two paths
    for photo in dict.fromkeys(view.made or view.photo for view in views):
        files[photo.digest] = files.get(photo.digest) or _found(photo, folders)
    return {v: _encoded(v, files[(v.made or v.photo).digest], _small(v, sides)) for v in views}


def _encoded(view: View, photo: Photo | None, size: Size) -> str | None:
    if photo is None:
        return None
    try:
        image = replace(view, photo=photo, made=view.made and photo, size=size).render()
    except InputError:
        return None
    exact = size == view.size and max(size) <= _LOSSLESS
    image.save(file := io.BytesIO(), "WEBP", lossless=exact, quality=0 if exact else 60, method=1)
    return base64.b64encode(file.getbuffer()).decode()


def _found(photo: Photo, folders: Sequence[Path]) -> Photo | None:
    """Find the photo by its digest: another file of that name would show a crop that the model never saw."""
    parts = Path(photo.path).parts
    elsewhere = (folder.joinpath(*parts[start:]) for folder in folders for start in range(1, len(parts)))
    for path in chain([Path(photo.path)], elsewhere):
        try:
            if (found := Photo.open(path)).digest == photo.digest:
                return found
        except InputError:
            continue
    return None
