"""Which of a row's cells are its images, and where its text marks them. No file is opened."""

import re
from dataclasses import replace
from itertools import count, takewhile
from string import ascii_lowercase
from typing import Any, NamedTuple

from veg_rl.data.rows import COLUMNS, FRAME_COLUMNS, Row, blank, listed, nested, shown, text
from veg_rl.data.tally import Unusable

Cell = str | bytes  # an image's bytes, or text, which is a path, base64 or a row's index

_LONGEST_PATH = 1024
_NUMBERED = re.compile(r"image_?(\d{1,4})")
_QUOTED = re.compile(r"""'([^'\\]*)'|"([^"\\]*)\"""")
_VIDEO_FILE = re.compile(r"\.(mp4|m4v|avi|mov|mkv|webm|mpe?g|flv|wmv)\Z", re.IGNORECASE)
_EXTRACT = "extract the video's frames, and list them in `frames`"
_MARKER = re.compile(r"<image(?:[ _]?(\d{1,4}))?>")
_RUN = re.compile(r"(?:<image>\s*)+")
_AT_AN_EDGE = re.compile(r"^ *<image>|<image> *$", re.MULTILINE)
_VIDEO = re.compile(r"<video>[ \t]*\n?")


class ImageCells(NamedTuple):
    cells: list[Cell]
    video: bool
    columns: list[str]  # those that were read in place of `image`
    unread: list[str]  # those that hold further images beside `image`


def image_cells(row: Row) -> ImageCells:
    """From `image`, or else from a list of frames, or else from `image_1`, `image_2` and so on."""
    numbered = {int(found[1]): name for name in row.cells if (found := _NUMBERED.fullmatch(name))}
    filled = [name for name in numbered.values() if not blank(row.cells[name])]
    videos = {name: _entries(row.cells.get(name)) for name in FRAME_COLUMNS}
    lists = [name for name, entries in videos.items() if isinstance(entries, list) and entries]
    if cells := _cells(row.get("image")):
        # `image` and then `image_2`, as people number a second image.
        following = list(takewhile(filled.__contains__, (numbered.get(n) for n in count(2))))
        more = [str(name) for name in following if len(cells) == 1 and numbered.get(1) not in filled]
        cells += [_cell(row.cells[name]) for name in more]
        return ImageCells(cells, is_video(row), more, lists + [name for name in filled if name not in more])
    if lists:
        return ImageCells(_frames(videos[lists[0]], lists[0]), True, lists[:1], [])
    if filled:
        if numbered.get(0) in filled:  # a question's `<image 1>` could then mean either of two
            raise Unusable("images numbered from 0", "number the image columns from `image_1`")
        cells = _cells([row.cells.get(numbered.get(n, "")) or None for n in range(1, max(numbered) + 1)])
        return ImageCells(cells, is_video(row), list(numbered.values()), [])
    if column := next((name for name, entries in videos.items() if entries), None):
        raise Unusable("a video file", f"`{column}` is {shown(videos[column])}, not a list; {_EXTRACT}")
    raise Unusable("no image", "`image` is missing or empty")


def is_video(row: Row) -> bool:
    flag = row.cells.get("is_video") or nested(row, "extra_info", "is_video")
    return str(flag).strip().lower() in ("true", "1")


def is_path(cell: Cell) -> bool:
    return isinstance(cell, str) and len(cell) <= _LONGEST_PATH and not cell.startswith("data:")


def _frames(entries: list[Any], column: str) -> list[Cell]:
    """verl and ms-swift keep a list of videos, each of which may be a list of frames."""
    entries = [entry.get("video") or entry if isinstance(entry, dict) else entry for entry in entries]
    if len(entries) > 1 and any(isinstance(entry, list) for entry in entries):
        raise Unusable("several videos", f"`{column}` holds {len(entries)} videos, and an item may have one")
    if not (cells := _cells(entries[0] if isinstance(entries[0], list) else entries)):
        raise Unusable("no image", f"`{column}` holds no frame")
    return cells


def _entries(value: Any) -> Any:
    if isinstance(value, str) and value[:1] == "[" and re.fullmatch(r"\[[\s,]*\]", _QUOTED.sub("", value)):
        return [a or b for a, b in _QUOTED.findall(value)]  # skips `listed`, as it may be megabytes long
    return None if blank(value) else listed(value)


def _cells(value: Any) -> list[Cell]:
    entries = _entries(value)
    entries = entries if isinstance(entries, list) else [entries]
    cells = [_cell(entry) for entry in entries if not blank(entry)]
    if len(cells) > 1 and any(map(blank, entries[: len(cells)])):  # the later ones would change number
        raise Unusable("a gap among its images", "one of the row's images is empty, and a later one is not")
    return cells


def _cell(value: Any) -> Cell:
    if isinstance(value, dict):  # as `datasets` or verl stores an image
        value = value.get("bytes") or value.get("path") or value.get("image")
    if isinstance(value, bytes):
        return value
    cell = value.strip() if isinstance(value, str) else text(value, "image")
    if is_path(cell) and _VIDEO_FILE.search(cell):
        raise Unusable("a video file", f"{shown(cell)} is a video file; {_EXTRACT}")
    return cell


def with_named_images(row: Row, images: ImageCells, total: int) -> Row:
    """Each marker becomes `[image 2]` or `[frame 2]`, so that the text still says which one it means."""
    if total == 1 and not images.columns:
        return row
    asked = [name for name in ("hint", *COLUMNS["question"]) if row.has(name)][: 1 + row.has("hint")]
    listing = [name for name in COLUMNS["options"] if row.has(name)][:1]
    offered = listing if row.get("options") else [name for name in ascii_lowercase if row.has(name)]
    question, options = (
        "\n".join(str(row.cells[name]) for name in names if row.cells[name]) for names in (asked, offered)
    )
    # One run of bare markers, outside any sentence, only says where the images go.
    runs = len(_RUN.findall(question))
    placed = "<image>" not in options and (not runs or (runs == 1 and _AT_AN_EDGE.search(question)))
    if not placed and (marked := (question + options).count("<image>")) != total:
        problem = f"the text has {marked} `<image>` markers for {total} images; number them, as `<image 2>`"
        raise Unusable("markers that do not match its images", problem)
    numbers = count(1)

    def name(marker: re.Match[str]) -> str:
        if not 1 <= (number := int(marker[1] or next(numbers))) <= total:
            problem = f"the text refers to {marker[0]}, and the row's images are numbered 1 to {total}"
            raise Unusable("markers that do not match its images", problem)
        return f"[{'frame' if images.video else 'image'} {number}]"

    def named(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: named(entry) for key, entry in value.items()}
        if isinstance(value, list):
            return list(map(named, value))
        if not isinstance(value, str):
            return value
        value = _VIDEO.sub("", value) if images.video else value
        return _MARKER.sub(name, _RUN.sub("\n", value) if placed else value)

    return replace(row, cells=row.cells | {column: named(row.cells[column]) for column in asked + offered})
