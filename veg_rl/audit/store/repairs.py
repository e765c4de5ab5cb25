"""Resuming a run after the images of its failed items were replaced. No finished item may differ."""

import logging
from collections.abc import Sequence
from pathlib import Path

from veg_rl.audit.store.folder import Manifest, Run, rewrite
from veg_rl.data import fingerprint
from veg_rl.errors import InputError
from veg_rl.nouns import Sample

log = logging.getLogger(__name__)


def accept_repairs(folder: Path, manifest: Manifest, samples: Sequence[Sample]) -> None:
    """Accept items that differ from the folder's only where they failed. Name a finished one that differs."""
    if not (folder / "run.json").exists() or manifest.shard:
        return
    stored = Run.of_any_kind(folder, surveyed=False)
    then, now = stored.manifest.items, manifest.items
    if then.digest == now.digest or then.count != now.count:
        return
    # A derived id changes with the image, so failed items are also matched by their path.
    failed = [record.sample for record in stored.failures]
    ids, paths = {s.id for s in failed}, set(map(_paths, failed))
    kept = [s for s in samples if s.id not in ids and _paths(s) not in paths]
    finished = [r.sample for r in stored.records if _paths(r.sample) in paths]
    current = {sample.id: fingerprint([sample]) for sample in samples}
    for record in stored.records:
        if current.get(record.sample.id) != fingerprint([record.sample]):
            raise InputError(
                f"{folder} holds another run, which differs in items.digest: its finished item "
                f"{record.sample.id!r} has changed or is gone; choose a new output folder"
            )
    if fingerprint([*kept, *finished, *failed]) != then.digest:
        return
    repaired = stored.manifest.model_copy(update={"items": now})
    if repaired.identity == manifest.identity | {"model": repaired.model}:
        log.info("Only items that had failed have changed, so %s goes on with the new ones.", folder)
        rewrite(folder, repaired, stored.records)


def _paths(sample: Sample) -> tuple[str, ...]:
    return tuple(photo.path for photo in sample.question.photos)
