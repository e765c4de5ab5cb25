"""Working through a run's items, with each record saved as it comes."""

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import fmean

from tqdm import tqdm

from veg_rl.agent.tasks import Services, Task, drive, drive_freely
from veg_rl.agent.tools.zoom import overview
from veg_rl.audit.levels.arms import Record, audit_item, graded, judged
from veg_rl.audit.levels.replay import replay_item
from veg_rl.audit.levels.search import Searcher, cost_of, wrong_answers
from veg_rl.audit.preflight.model_change import SwapCheck
from veg_rl.audit.runs.plan import AuditPlan
from veg_rl.audit.store.folder import Manifest, Run, appending, write_usage
from veg_rl.audit.store.workload import Workload
from veg_rl.errors import BackendError, InputError
from veg_rl.images import IMAGE_BYTES
from veg_rl.nouns import Sample
from veg_rl.protocol import Backend

log = logging.getLogger(__name__)

_PIXELS_UNDER_WAY = IMAGE_BYTES / 4.8  # as PNG in base64, they about fill the cache of encoded images
GIVE_UP = 20  # so many new failures in a row mean that the server is gone


def work_through(
    plan: AuditPlan,
    work: Workload,
    everything: Sequence[Sample],
    manifest: Manifest,
    out: Path,
    backend: Backend,
    services: Services,
) -> None:
    """Audit or survey the items that `out` has no result for, several at a time.

    `everything` is the items of all shards, from which a survey draws its wrong answers.
    """
    width, served = plan.model.width, plan.model.served
    advice = f"See the server's log, if any. {out} keeps what is finished, and the same command resumes."
    with appending(out, manifest) as append:
        run = Run.of_any_kind(out, surveyed=False)
        done = {record.sample.id for record in run.records}
        failed = {record.sample.id: record for record in run.failures}
        # Items of one image run together, while its pixels and features are cached.
        waiting = sorted((s for s in work.samples if s.id not in done), key=lambda s: s.question.photo.digest)
        wrong = wrong_answers(everything, manifest.settings.seed) if manifest.survey else {}
        tasks = (_task(work, manifest, s, failed.get(s.id), wrong.get(s.id)) for s in waiting)
        if waiting and manifest.survey:
            log.info(cost_of(waiting, manifest.dialect, manifest.survey.depth))
        if served:  # each item under way holds its image, encoded
            shown = fmean(overview(manifest.dialect, s.question.photo).size.area for s in work.samples)
            width = min(width, max(2, int(_PIXELS_UNDER_WAY / shown)))
        watched = served and not plan.skip_check
        swaps = SwapCheck(backend, work, manifest, list(run.records)) if watched else None
        if swaps and waiting and (change := swaps.change()):
            raise InputError(f"{out} holds another model's run ({change}); choose a new output folder")
        errors, in_a_row, before = [], 0, _usage(backend)
        doing = "surveying" if manifest.survey else "auditing"
        bar = tqdm(total=len(work.samples), initial=len(done), desc=doing, unit="item", mininterval=1)
        try:
            for record in (drive_freely if served else drive)(backend, tasks, width, services):
                append(record)
                bar.update()
                if swaps and record.error is None:
                    swaps.unconfirmed.append(record)
                if swaps and swaps.due:
                    _stop_if_swapped(swaps, append, out)
                if record.error is None:
                    in_a_row = 0
                    continue
                errors.append(f"{record.sample.id}: {record.error}")
                bar.set_postfix(errors=len(errors))
                in_a_row += record.sample.id not in failed
                if getattr(backend, "gone", False):
                    raise BackendError(f"the server has stopped answering ({record.error}). {advice}")
                if in_a_row == GIVE_UP:
                    raise BackendError(f"{GIVE_UP} items in a row failed, the last as {errors[-1]}. {advice}")
            if swaps and swaps.unconfirmed:
                _stop_if_swapped(swaps, append, out)
        finally:
            bar.close()
            if after := _usage(backend):
                spent = {name: count and count - (before.get(name) or 0) for name, count in after.items()}
                write_usage(out, [run.usage, spent])
    if len(errors) == len(work.samples):
        raise BackendError(f"every item failed, the first as {errors[0]}")


def _stop_if_swapped(swaps: SwapCheck, append: Callable[[Record], None], out: Path) -> None:
    if change := swaps.change():
        for record in swaps.unconfirmed:
            append(Record(record.sample, error="the server's model changed at about this time"))
        raise BackendError(
            f"the server's model has changed ({change}). {out} keeps the {len(swaps.confirmed)} items from "
            "before. Serve the first model again, and the same command resumes."
        )


def _task(
    work: Workload, manifest: Manifest, sample: Sample, failed: Record | None, wrong: str | None
) -> Task[Record]:
    dialect, settings, exact = manifest.dialect, manifest.settings, manifest.exact
    if manifest.step_skipped:
        settings = settings.model_copy(update={"levels": tuple(set(settings.levels) - {"step"})})
    if failed and (failed.arms or failed.search):  # only the judge failed
        record = failed
    elif manifest.survey:
        try:
            searcher = Searcher(dialect, sample, wrong, manifest.model)
            record = Record(sample, search=(yield from searcher.search(manifest.survey.depth, settings)))
        except BackendError as error:
            return Record(sample, error=str(error))
    elif work.recordings:
        record = yield from replay_item(dialect, work.recordings[sample.id], settings, exact=exact)
    else:
        record = yield from audit_item(dialect, sample, settings, exact=exact, can_force=manifest.can_force)
    if not manifest.judge:
        return record
    return (yield from graded(record, dialect) if "function" in manifest.judge else judged(record))


def _usage(backend: Backend) -> Mapping[str, int | None]:
    return dict(backend.usage() or {}) if hasattr(backend, "usage") else {}
