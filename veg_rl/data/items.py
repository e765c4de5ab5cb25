"""Operations on a set of samples."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from veg_rl.errors import InputError
from veg_rl.metrics import ANNOTATORS, Metric
from veg_rl.nouns import Sample
from veg_rl.seeds import seed_for


def check_samples(items: Iterable[object]) -> list[Sample]:
    samples = []
    for index, item in enumerate(items):
        if not isinstance(item, Sample):
            raise InputError(
                f"item {index} of the data is a {type(item).__name__}, not a Sample; save the rows as JSONL "
                "and give its path, or read them with veg_rl.data.load_samples"
            )
        samples.append(item)
    return samples


def with_metric(sample: Sample, metric: Metric | None) -> Sample:
    """An option is right or wrong under any metric."""
    if metric is None or not sample.free_text:
        return sample
    if metric == "vqa" and (count := len(sample.annotations)) < ANNOTATORS:
        raise InputError(
            f"the metric vqa needs every annotator's answer, at least {ANNOTATORS}, and {count} "
            f"{'is' if count == 1 else 'are'} given; list them in `answers`, or use another metric"
        )
    return replace(sample, metric=metric)


def beyond_one_image(sample: Sample) -> tuple[str | int, ...]:
    """What else identifies an item with several images. It is empty for an item with one."""
    more = [photo.digest for photo in sample.question.more_photos]
    return (*more, sample.question.video, sample.box_image) if more else ()


def content_of(sample: Sample) -> tuple[object, ...]:
    """What makes two items the same, whatever their ids and the order of their options."""
    question = sample.question
    gold = sample.answer if sample.free_text else question.options[sample.gold]
    return tuple(photo.digest for photo in question.photos), question.text, frozenset(question.options), gold


def fingerprint(samples: Sequence[Sample]) -> str:
    """A digest of the items' content, whatever their order and wherever their images are kept."""
    rows = sorted(
        (s.id, s.question.photo.digest, s.question.text, s.question.options, s.answer, s.boxes)
        + ((s.cluster, s.answer_boxes) if s.cluster or s.answer_boxes else ())
        + beyond_one_image(s)
        + ((s.need,) if s.need else ())
        + s.other_answers
        + ((s.metric, s.votes) if s.metric else ())
        for s in samples
    )
    return hashlib.sha256(json.dumps(rows).encode()).hexdigest()[:32]


def with_joined_clusters(samples: Sequence[Sample]) -> list[Sample]:
    """Items and clusters that share any image become one cluster."""
    if all(sample.cluster is None and not sample.question.more_photos for sample in samples):
        return list(samples)
    from scipy.cluster.hierarchy import DisjointSet

    links = [(sample.unit, photo.digest) for sample in samples for photo in sample.question.photos]
    joined = DisjointSet(name for link in links for name in link)
    for link in links:
        joined.merge(*link)
    names: dict[str, str] = {}
    for cluster, unit in sorted({(s.cluster, s.unit) for s in samples if s.cluster is not None}):
        names.setdefault(joined[unit], cluster)
    firsts: dict[str, str] = {}
    for unit in sorted({sample.unit for sample in samples}):  # items whose first images differ need a name
        if (first := firsts.setdefault(joined[unit], unit)) != unit:
            names.setdefault(joined[unit], f"image {first}")
    return [replace(sample, cluster=names.get(joined[sample.unit])) for sample in samples]


def as_row(sample: Sample, path_of: Callable[[str], str] = str) -> dict[str, Any]:
    """The row that `load_samples` reads as this item. `path_of` rewrites its images' paths."""
    question = sample.question
    paths = [path_of(photo.path) for photo in question.photos]
    images = {"frames": paths} if question.video else {"image": paths if len(paths) > 1 else paths[0]}
    # A bare letter could also be the text of another option.
    letter = f"({sample.answer})" if sample.answer in question.options else sample.answer
    answer = sample.annotations if len(sample.annotations) > 1 else letter
    asked = {"question": question.text, "options": question.options, "answer": answer, "boxes": sample.boxes}
    optional = ("need", "answer_boxes", "category", "subcategory", "cluster", "metric")
    own = {name: value for name in optional if (value := getattr(sample, name))}
    return {"id": sample.id, **images, **asked, **own} | (
        {"box_image": sample.box_image} if len(paths) > 1 else {}
    )


def check_held_out(items: Sequence[Sample], held_out: Sequence[Sample]) -> None:
    """A model is never judged on the images or clusters that it was trained on."""
    seen = {photo.digest for sample in items for photo in sample.question.photos}
    clusters = {sample.cluster for sample in items} - {None}
    shared = [s for s in held_out if any(photo.digest in seen for photo in s.question.photos)]
    for what, found in (
        ("show an image", shared),
        ("are in a cluster", [s for s in held_out if s.cluster in clusters]),
    ):
        if found:
            raise InputError(
                f"{len(found)} of the {len(held_out)} audit items, such as {found[0].id!r}, {what} that "
                "training has too; give other audit items, or none, so that some are split off"
            )


def split_by_image(samples: Sequence[Sample], share: float, seed: int) -> tuple[list[Sample], list[Sample]]:
    """Training and held-out items, with no image or cluster on both sides, and `share` of them held out."""
    samples = with_joined_clusters(samples)
    units = sorted({sample.unit for sample in samples}, key=lambda unit: seed_for(seed, unit, "split"))
    if len(units) < 2:
        what = "image" if all(sample.cluster is None for sample in samples) else "cluster"
        raise InputError(f"all items share one {what}, so none can be held out; give separate audit items")
    held_out = set(units[: min(max(round(share * len(units)), 1), len(units) - 1)])
    return [s for s in samples if s.unit not in held_out], [s for s in samples if s.unit in held_out]
