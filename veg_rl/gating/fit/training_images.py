"""Recognises a gate's training images, even under another name or in another lossless format."""

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import suppress

from veg_rl.errors import InputError
from veg_rl.gating.gate import Gate
from veg_rl.images import Photo, View
from veg_rl.nouns import Sample
from veg_rl.seeds import seed_for


def digests(photos: Iterable[Photo]) -> dict[str, str | None]:
    """Each file's digest, with that of its pixels if the file is still there."""
    distinct = {photo.digest: photo for photo in photos}
    return {digest: _of_pixels(distinct[digest]) for digest in sorted(distinct)}


def cluster_digests(samples: Iterable[Sample]) -> list[str]:
    return sorted({f"{seed_for(sample.cluster):016x}" for sample in samples if sample.cluster is not None})


def refuse_seen(gate: Gate, samples: Sequence[Sample], source: str) -> None:
    seen, clusters = gate.images, set(gate.clusters)
    pixels = {digest for digest in seen.values() if digest}
    sizes = {digest.partition(":")[0] for digest in pixels}  # images of other sizes need no decoding
    photos = {photo for sample in samples for photo in sample.question.photos}
    known = {p for p in photos if p.digest in seen or (_size(p) in sizes and _of_pixels(p) in pixels)}
    if again := [sample for sample in samples if known.intersection(sample.question.photos)]:
        raise InputError(
            f"{source}: the gate was fitted on the images of {len(again)} of the {len(samples)} items, "
            f"such as {again[0].id!r}; measure it on other images"
        )
    if alike := [sample for sample in samples if clusters.intersection(cluster_digests([sample]))]:
        raise InputError(
            f"{source}: the gate was fitted on the clusters of {len(alike)} of the {len(samples)} items, "
            f"such as {alike[0].cluster!r}; measure it on other clusters"
        )


def _size(photo: Photo) -> str:
    return "{}x{}".format(*photo.size)


def _of_pixels(photo: Photo) -> str | None:
    with suppress(InputError):
        if Photo.open(photo.path).digest == photo.digest:
            pixels = View(photo, photo.box, photo.size).render().tobytes()
            return f"{_size(photo)}:{hashlib.sha256(pixels).hexdigest()[:32]}"
    return None
