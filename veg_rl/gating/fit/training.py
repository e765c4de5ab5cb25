"""`train_gate`: from run folders to a gate, with no model."""

import hashlib
import logging
import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import median_low

from veg_rl.audit.figures.trust import flaws_of
from veg_rl.audit.store.folder import SEEDS, Run
from veg_rl.data.items import with_joined_clusters
from veg_rl.errors import InputError
from veg_rl.files import check_writable, without_local_paths
from veg_rl.gating.features import KIND_NAMES, Kind
from veg_rl.gating.fit.candidates import clusters_needed, least_budget
from veg_rl.gating.fit.procedure import Folds, Procedure, cross_fitted, expected
from veg_rl.gating.fit.stops import AuditedRollout
from veg_rl.gating.gate import CLASSIFIERS, FORMAT_VERSION, Gate, Rule, dialect_changes, same_model
from veg_rl.images import Photo, View
from veg_rl.nouns import Sample
from veg_rl.seeds import seed_for
from veg_rl.settings.fields import check_keywords
from veg_rl.settings.gate import FitSettings

log = logging.getLogger(__name__)

_FOLDS, _MOST_FOLDS = 5, 10
_LEAST_CLUSTERS = 30  # with fewer, an interval cannot be trusted

Runs = str | Path | Sequence[str | Path]


def train_gate(
    runs: Runs, out: str | Path, *, budget: float = FitSettings.budget, seed: int = FitSettings.seed
) -> Gate:
    """Fit a gate on step-level audits of one model, and save it in the folder `out`.

    `budget` is the accuracy that it may lose, as a fraction. Each kind of question gets a rule of its own,
    if the audits can show that it holds the budget. If none does, `InputError` says what is lacking.
    A rule's `figures` are a cross-fitted estimate of what it saves and loses.
    """
    check_keywords(FitSettings, budget=budget)
    check_writable(Path(out))
    opened = _open(runs)
    manifest, samples = opened[0].manifest, [record.sample for run in opened for record in run.records]
    rules: dict[Kind, Rule] = {}
    left_out: dict[Kind, str] = {}
    for kind, rollouts in _rollouts(opened).items():
        try:
            rules[kind] = _rule(rollouts, budget, seed)
        except InputError as error:
            left_out[kind] = str(error)
    if not rules:
        reasons = (f"no gate for {KIND_NAMES[kind]}: {why}" for kind, why in left_out.items())
        raise InputError("; ".join(reasons))
    # Only an audit with a video keeps the dialect's section for videos.
    dialect = next((run.manifest.dialect for run in opened if run.manifest.dialect.video), manifest.dialect)
    return Gate(
        format_version=FORMAT_VERSION,
        budget=budget,
        seed=seed,
        model=without_local_paths(manifest.model),
        dialect=dialect.model_copy(update={"wording": without_local_paths(dialect.wording)}),
        rules=rules,
        left_out=left_out,
        images=digests(photo for sample in samples for photo in sample.question.photos),
        clusters=cluster_digests(samples),
        several_images=any(sample.question.more_photos for sample in samples),
    ).save(Path(out))


def smallest_budget(runs: Runs) -> float:
    """The smallest budget that these audits have enough images for, with at least one kind of question."""
    kinds = _rollouts(_open(runs)).values()
    return _smallest_budget(max(len({rollout.cluster for rollout in own}) for own in kinds))


def _open(given: Runs) -> list[Run]:
    folders = [
        own
        for folder in map(Path, [given] if isinstance(given, str | Path) else given)
        for own in (sorted(folder.glob("seed-*")) if (folder / SEEDS).exists() else [folder])
    ]
    distinct = {folder.resolve(): folder for folder in folders}
    runs = [Run.open(distinct[path]) for path in sorted(distinct)]
    if not runs:
        raise InputError("give at least one run folder")
    for run in runs:
        ours, first = run.manifest, runs[0].manifest
        if not ours.probed:
            raise InputError(f"{run.folder} has no step level, which a gate learns from")
        if ours.settings.crops == "gold":
            raise InputError(f"{run.folder} has gold crops; a gate learns from the model's own calls")
        if not run.records:
            raise InputError(f"{run.folder} has no finished item")
        if unsound := [flaw for flaw in flaws_of(run) if flaw.kind != "unfinished"]:
            raise InputError(f"{run.folder} cannot be trusted to label a gate. {unsound[0].why}")
        changed = dialect_changes(first.dialect, ours.dialect)
        if changed or not same_model(first.model, ours.model, known_as=str):
            what = f"the dialect's {changed[0]}" if changed else "their model"
            raise InputError(f"{runs[0].folder} and {run.folder} differ in {what}; a gate is for one of each")
        if missing := ours.items.count - len(run.records):
            message = "%s is unfinished: %d of its audit's %d items failed or have not run, and are left out."
            log.warning(message, run.folder, missing, ours.items.count)
    return runs


def _rollouts(runs: Sequence[Run]) -> dict[Kind, list[AuditedRollout]]:
    diagnoses = [r.diagnosis(run.manifest.settings.thresholds) for run in runs for r in run.records]
    samples = with_joined_clusters([each.sample for each in diagnoses])  # two audits may share an image
    rollouts = [
        replace(AuditedRollout.of(diagnosis, runs[0].manifest.dialect), cluster=sample.unit)
        for diagnosis, sample in zip(diagnoses, samples, strict=True)
    ]
    return {kind: [r for r in rollouts if r.kind == kind] for kind in sorted({r.kind for r in rollouts})}


def _rule(rollouts: Sequence[AuditedRollout], budget: float, seed: int) -> Rule:
    if not any(rollout.calls for rollout in rollouts):
        raise InputError("the model never calls, so there is nothing to save")
    if not any(stop.situation for rollout in rollouts for stop in rollout.stops):
        raise InputError("the audits hold no reading that a gate may use; free text needs exact scores")
    folds = _split(rollouts, budget, seed)
    procedure = Procedure(folds, budget, seed)
    if (final := procedure.fit()).chosen is None:
        also = f" (there is no classifier: {why})" if (why := final.dropped.get("classifier")) else ""
        raise InputError(
            f"no candidate saves a call within a budget of {budget:g}{also}; "
            "audit more images, or raise the budget"
        )
    fits = [procedure.fit(without=index) for index in range(len(folds))]
    figures = cross_fitted(folds, fits, seed) | {"expected": expected(folds, fits).model_dump(mode="json")}
    limit = final.thresholds.get("call_limit")
    widths, heights = zip(*(rollout.photo.size for rollout in rollouts), strict=True)
    return Rule(
        **dict(final.scorers[final.chosen]),
        threshold=final.thresholds[final.chosen],
        typical_size=(median_low(widths), median_low(heights)),
        confidence=final.thresholds.get("confidence"),
        call_limit=None if limit is None else int(limit),
        figures=figures | {f"no_{name}": final.dropped.get(name) for name in CLASSIFIERS},
    )


def _split(rollouts: Sequence[AuditedRollout], budget: float, seed: int) -> Folds:
    """Folds of whole clusters. There are more than five if the budget needs more clusters in each fit."""
    clusters = sorted({r.cluster for r in rollouts}, key=lambda cluster: seed_for(seed, cluster, "gate"))
    smallest, needed = _smallest_budget(len(clusters)), clusters_needed(budget)
    enough = (count for count in range(_FOLDS, _MOST_FOLDS + 1) if _in_a_fit(len(clusters), count) >= needed)
    if (count := next(enough, None)) is None:
        images = len({rollout.photo.digest for rollout in rollouts})
        wanted = math.ceil(needed * _MOST_FOLDS / (_MOST_FOLDS - 1))
        raise InputError(
            f"too few {'images' if images == len(clusters) else 'clusters'}: a budget of {budget:g} needs "
            f"{wanted}, and the audits have {len(clusters)}, which allow --budget {smallest:g} or more"
        )
    fold_of = {cluster: index % count for index, cluster in enumerate(clusters)}
    return [[rollout for rollout in rollouts if fold_of[rollout.cluster] == fold] for fold in range(count)]


def _in_a_fit(clusters: int, folds: int) -> int:
    """The clusters that are left without the largest fold."""
    return clusters - math.ceil(clusters / folds)


def _smallest_budget(clusters: int) -> float:
    if clusters < _LEAST_CLUSTERS:
        raise InputError(
            f"too few images or clusters: any budget needs {_LEAST_CLUSTERS}, and the audits have {clusters}"
        )
    return least_budget(_in_a_fit(clusters, _MOST_FOLDS))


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
