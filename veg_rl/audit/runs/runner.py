"""`run_audit` and `run_survey`: from a model and items to a run folder."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from veg_rl.agent.dialect import Dialect
from veg_rl.audit.preflight.checks import example, image_limit, refuse, refuse_faults
from veg_rl.audit.runs.execution import work_through
from veg_rl.audit.runs.plan import AuditPlan
from veg_rl.audit.runs.reporting import needs_for, report
from veg_rl.audit.store.folder import RUN, SEEDS, Manifest, Shard, accept_repairs
from veg_rl.audit.store.needs import write_needs
from veg_rl.audit.store.workload import Workload
from veg_rl.backends.remote.backend import RemoteBackend
from veg_rl.backends.remote.served import ExampleRefused
from veg_rl.errors import InputError
from veg_rl.files import check_writable, validating
from veg_rl.models.model import Model, Source
from veg_rl.models.services import OpenServices
from veg_rl.nouns import Sample
from veg_rl.protocol import Backend, is_exact
from veg_rl.settings.audit import AuditSettings, SurveySettings

log = logging.getLogger(__name__)

_TRIALS = 3


def run_audit(
    model: Source | Model,
    data: str | Path | Sequence[Sample] | None,
    out: str | Path,
    settings: AuditSettings | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Audit `model` on `data` into the folder `out`, and return what `summary.json` holds.

    `model` is a hub id, a folder, a loaded `(model, processor)`, a `Model`, or a backend of your own, which
    needs a `dialect`. Other keywords are the flags of `veg-rl audit`, which `veg_rl.settings.audit` declares.
    `data` may be None if the `trajectories` hold their items.
    `tools` maps a name to a function of a crop, which the model may call beside the dialect's own tool.
    With `shard="I/N"` it audits that part of the items, for `merge` to put together.
    `survey` is the folder of a survey of these items. It says which need a crop, and where.
    The same call again resumes the run. Unusable input raises `InputError` before any weights load.
    """
    plan = AuditPlan.of(model, data, settings, options)
    with plan.model.closed_after(unless=model):
        audit(plan, Path(out))
    return report(out)


def run_survey(
    model: Source | Model,
    data: str | Path | Sequence[Sample],
    out: str | Path,
    *,
    depth: int = SurveySettings().depth,
    **options: Any,
) -> dict[str, Any]:
    """Find out which items need a crop, and which crop, and return what `summary.json` in `out` holds.

    `out/items.jsonl` has the items with their `need` and `boxes`, for `teach` and the recipe. `depth` is the
    most sizes of crop that are tried. Other keywords are those of `run_audit` for the model, the dialect,
    the items and shards. The same call again resumes.
    """
    of_audits = {"levels", "corruptions", "crops", "counterfactuals", "look_alike", "trajectories", "survey"}
    if unused := {*of_audits, "controls"} & options.keys():
        raise InputError(f"bad setting: {min(unused)}: a survey has no such setting")
    with validating("bad setting"):
        plan = replace(AuditPlan.of(model, data, None, options), searching=SurveySettings(depth=depth))
    with plan.model.closed_after(unless=model):
        audit(plan, Path(out))
    return report(out)


def audit(plan: AuditPlan, out: Path) -> None:
    """Fill the run folder `out` with records. The plan's model is left open."""
    check_writable(out)
    if (out / SEEDS).exists():
        raise InputError(f"{out} holds runs of several seeds; choose a new output folder")
    model, whole = plan.model, plan.load()
    dialect = plan.offered_dialect()
    if not any(sample.question.video for sample in whole.samples):
        dialect = dialect.without_video()
    whole.check(dialect)
    manifest = Manifest(
        model={},
        data=whole.source,
        items=whole.items,
        settings=whole.settings,
        dialect=dialect,
        dialect_guessed=plan.dialect.dialect is None and model.known_dialect() is None,
        survey=plan.searching,
    )
    needs = needs_for(whole.samples, plan.survey) if plan.survey is not None else None
    work, own_calls = whole, whole.settings.crops == "model" and not plan.searching
    if plan.shard is not None:
        manifest.shard = Shard.parse(plan.shard)
        work = replace(whole, samples=manifest.shard.of(whole.samples))
        manifest.shard.items = len(work.samples)
    with closing(OpenServices(plan.services, dialect, out / "images", runs_code=own_calls)) as services:
        manifest = manifest.model_copy(update={"model": {"name": model.name}, **services.described})
        accept_repairs(out, manifest, whole.samples)
        RUN.refuse_other(out, manifest.identity)
        backend = open_backend(model, dialect, whole.samples)
        manifest.model = dict(backend.describe())
        manifest.step_skipped = None if plan.searching else _why_no_step(manifest, whole.samples)
        must_force = whole.settings.crops == "gold" or dialect.observation.role == "assistant"
        if (must_force or "not_run" in whole.settings.controls) and not manifest.can_force:
            raise InputError("the server will not continue an assistant's message, which this audit needs")
        if not plan.skip_check:
            check_setup(backend, dialect, whole)
        work_through(plan, work, whole.samples, manifest, out, backend, services.handlers)
    if needs is not None:
        write_needs(out, needs)


def open_backend(model: Model, dialect: Dialect, samples: Sequence[Sample]) -> Backend:
    """A server is tried on an item. If it refuses that one, as a content filter may, it gets the next."""
    *earlier, last = samples[:_TRIALS]
    for sample in earlier:
        with suppress(ExampleRefused):
            return model.backend(dialect, example(dialect, sample.question, called=False))
    return model.backend(dialect, example(dialect, last.question, called=False))


def check_setup(backend: Backend, dialect: Dialect, work: Workload) -> None:
    """Refuse a set-up in which the model would not see this work's crops as they are meant."""
    refuse_faults(backend, dialect, work.largest)
    if isinstance(backend, RemoteBackend):
        refuse([image_limit(backend, dialect, work.samples[0].question, work.most_calls(dialect))])


def why_unscored(described: Mapping[str, Any], samples: Sequence[Sample]) -> str | None:
    """Why a backend of that description can take no reading of these items, or None."""
    if described.get("scores") == "none":
        return "the server gives no log-probabilities"
    if not is_exact(described) and all(sample.free_text for sample in samples):
        return "the server lists only its likeliest tokens, which cannot score a free-text answer"
    return None


def _why_no_step(manifest: Manifest, samples: Sequence[Sample]) -> str | None:
    levels = manifest.settings.levels
    if "step" not in levels or (why := why_unscored(manifest.model, samples)) is None:
        return None
    if levels == ("step",):
        raise InputError(f"the step level cannot run: {why}")
    log.warning("The step level will not run: %s.", why)
    return why
