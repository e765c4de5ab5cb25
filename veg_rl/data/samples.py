"""`load_samples`: from a source to checked items."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TypeVar

from tqdm import tqdm

from veg_rl.data.boxes import (
    PUBLISHED,
    box_image,
    corner_boxes,
    has_boxes,
    published_boxes,
    unread_boxes,
    vstar_boxes,
)
from veg_rl.data.choices import Doubts, read_question
from veg_rl.data.conversations import spelled_out
from veg_rl.data.formats import decoding_as, read_rows
from veg_rl.data.hub import HubTable, find_tables
from veg_rl.data.image_cells import image_cells, with_named_images
from veg_rl.data.items import beyond_one_image, with_metric
from veg_rl.data.layouts import box_file, in_our_terms, is_zoombench, recognise, table_rows
from veg_rl.data.photos import Photos
from veg_rl.data.rows import File, Row, folder_of, other_columns
from veg_rl.data.sources import parse_source
from veg_rl.data.tally import LeftOut, Tally
from veg_rl.data.training import is_training, read_training
from veg_rl.errors import InputError
from veg_rl.images import Box, Photo
from veg_rl.metrics import METRICS
from veg_rl.nouns import Need, Question, Sample
from veg_rl.seeds import seed_for

log = logging.getLogger(__name__)
T = TypeVar("T")


def load_samples(
    source: str | Path,
    image_root: str | Path | None = None,
    limit: int | None = None,
    *,
    encoding: str | None = None,
) -> list[Sample]:
    """Read and check the first `limit` items, or all, with their options in the stored order.

    `source` is a benchmark's name, `NAME:PATH` for a local copy of one, a file, a folder, or a dataset on
    the hub as `OWNER/NAME[[:CONFIG]:SPLIT]`. Image paths start at `image_root`, or else at the file's folder.
    In a published training set, unusable rows are left out, and a warning counts them.
    `encoding` is that of a text file which is not Unicode.
    """
    if limit is not None and limit < 1:
        raise InputError(f"limit must be 1 or more, not {limit}")
    root = None if image_root is None else Path(image_root).expanduser()
    samples: list[Sample] = []
    first_use: dict[str, tuple[File, str]] = {}
    repeats: Counter[str] = Counter()
    tally, doubts = Tally(), Doubts()
    too_large: set[str] = set()

    def items() -> Iterator[tuple[Row, Sample]]:
        for table in _tables(source, root is None, lambda: limit and limit - len(samples)):
            photos = Photos(table, root)
            for row in table_rows(table):
                try:
                    if not (is_training(row) or recognise(row)):
                        row.check_columns()
                    plain = in_our_terms(row if is_training(row) else spelled_out(row))
                    yield plain, _sample(plain, photos, tally, too_large)
                except LeftOut as reason:
                    tally.add(f"left out for {reason}", row)
                except InputError as error:
                    raise InputError(f"{row.where}: {error}") from None

    progress = tqdm(islice(items(), limit), "checking items", limit, unit="item", delay=3, leave=False)
    with decoding_as(encoding), progress:
        for row, sample in progress:
            if not is_training(row):
                doubts.see(row, sample, len(samples))
            name = sample.id
            if row.get("id") is None or is_training(row):  # the same item may well be there twice
                repeats[name] += 1
                name += f"-{repeats[name]}" if repeats[name] > 1 else ""
            if name in first_use:
                file, place = first_use[name]
                elsewhere = "" if file is row.file else f" of {file}"
                raise InputError(f"{row.where}: the id {name!r} is already used on {place}{elsewhere}")
            first_use[name] = row.file, row.place
            samples.append(replace(sample, id=name))
    if not samples:
        raise InputError("; ".join([f"{source} holds no items", *tally.lines]))
    for index, letter in doubts.settle().items():
        samples[index] = replace(samples[index], answer=letter)
    if tally.lines:
        log.warning("%s gave %s items: %s.", source, f"{len(samples):,}", "; ".join(tally.lines))
    return samples


def _tables(source: str | Path, images: bool, wanted: Callable[[], int | None]) -> Iterator[File]:
    """A table on the hub is downloaded only when it is reached, with images for the rows still `wanted`."""
    parsed = parse_source(source)
    for table in find_tables(*parsed.dataset) if parsed.dataset else parsed.tables:
        if isinstance(table, HubTable):
            for fetched in table.fetch():
                yield from fetched.tables(images, wanted())
        else:
            yield table


def _sample(row: Row, photos: Photos, tally: Tally, too_large: set[str]) -> Sample:
    asked = read_training(row, tally) if is_training(row) else None
    images = image_cells(row)
    if asked and images.video and photos.lacks(row, images.cells):  # videos are a download of their own
        raise LeftOut("a video whose frames are not in this copy")
    for column in images.unread:
        tally.add(f"whose `{column}` is not shown, as it has an `image` too", row)
    first, *more = shown = photos.of(row, images.cells)
    read = asked or read_question(with_named_images(row, images, len(shown)), tally)
    text, options, answer, others, votes = read
    question = Question(first, text, options, tuple(more), video=images.video and bool(more))
    categories = row.text("category"), row.text("subcategory")
    columns, cluster = other_columns(row, images.columns, too_large), row.text("cluster")
    sample = Sample(
        "", question, answer, (), *categories, columns, cluster, other_answers=others, votes=votes
    )
    sample = with_metric(replace(sample, need=_one_of(Need, row, "need")), _one_of(METRICS, row, "metric"))
    index = box_image(row, len(shown))
    if index is None and has_boxes(row):
        if not asked:
            advice = "give `box_image`, the index from 0 of the image that they lie in"
            raise InputError(f"the row has boxes and {len(shown)} images; {advice}")
        tally.add("with boxes dropped, as no `box_image` says which image they lie in", row)
    else:
        photo = shown[index or 0]
        boxes = _boxes(row, photo, photos.file_of(row, images.cells[0]), tally)
        answer_boxes = corner_boxes(row.get("answer_boxes"), photo, "answer_boxes")
        sample = replace(sample, boxes=boxes, answer_boxes=answer_boxes, box_image=index or 0)
    # A missing id is derived from the content, so it survives a change of order, format or folder.
    derived = seed_for(first.digest, text, *options, *beyond_one_image(sample))
    return replace(sample, id=row.text("id") or f"{derived:016x}")


def _one_of(values: Iterable[T], row: Row, column: str) -> T | None:
    """A column of that name with other values is the user's own."""
    written = str(row.cells.get(column) or "").strip().casefold()
    return next((value for value in values if value == written), None)


def _boxes(row: Row, photo: Photo, image: File | None, tally: Tally) -> tuple[Box, ...]:
    if row.get("boxes") is not None:
        return corner_boxes(row.get("boxes"), photo)
    if row.has("bbox", "target_object"):
        return vstar_boxes(row.cells["bbox"], photo)
    if column := next(
        (name for name in (("bbox",) if is_zoombench(row) else PUBLISHED) if row.has(name)), None
    ):
        return published_boxes(row, column, photo, tally)
    if image and (name := box_file(row, image.name)) and (folder_of(image) / name).exists():
        notes = read_rows(folder_of(image) / name)
        return tuple(box for note in notes for box in vstar_boxes(note.cells.get("bbox"), photo))
    for column in unread_boxes(row):
        advice = "if it holds x1, y1, x2, y2 in pixels, call it `boxes`"
        tally.add(f"with no gold boxes, as `{column}` is not read; {advice}", row)
    return ()
