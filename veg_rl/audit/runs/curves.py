"""`run_curve`: the same audit of every checkpoint of a training, and its figures over the steps."""

import logging
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from veg_rl.audit.runs.comparing import side_by_side
from veg_rl.audit.runs.exports import COMPARISON, export
from veg_rl.audit.runs.plan import AuditPlan
from veg_rl.audit.runs.series import audit_each
from veg_rl.audit.store.folder import RUN, Run
from veg_rl.audit.store.trainings import Training, numbered
from veg_rl.claims import Identity, Kind, claim, differences, holding
from veg_rl.errors import InputError
from veg_rl.files import check_writable, write_json
from veg_rl.nouns import Sample
from veg_rl.settings.audit import AuditSettings, DialectChoice

log = logging.getLogger(__name__)

_CURVE = Kind("curve", "curve.json", holding("curve.json"))


def run_curve(
    training: str | Path,
    data: str | Path | Sequence[Sample],
    out: str | Path | None = None,
    settings: AuditSettings | None = None,
    *,
    starter: str | Path | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Audit the starter and each checkpoint in the folder `training`, and return what `compare.json` holds.

    `out`, by default `curve/` in that folder, gets a run folder for each step, and the curves in `export/`.
    `starter` is the model at step 0, by default the one that the folder names. Other keywords are as for
    `run_audit`. The same call again resumes, and adds the checkpoints that were saved since.
    """
    if not Path(training).is_dir():
        raise InputError(f"{training} is not a training folder: no such folder")
    source, out = Training(Path(training).resolve()), Path(training, "curve") if out is None else Path(out)
    if not (saved := source.saved()):
        raise InputError(f"{training} holds no checkpoint-N folder, and no trained model")
    check_writable(out)
    if (out / "run.json").exists():
        raise InputError(f"{out} holds a single run; choose a new output folder")
    plan = _plan(saved[max(saved)], data, settings, options)
    models: dict[int, str | Path] = {**saved, **_starter(source, starter)}
    kept = [step for step, path in numbered(out, "step").items() if (path / "run.json").exists()]
    if len(steps := sorted({*models, *kept})) < 2:
        raise InputError(f"{training} has weights of only one step; give the model at step 0 with --starter")
    logs, then = source.logs(), _CURVE.stored(out).get("training_log", {})
    # A training that goes on only adds to its log. One that was begun again in that folder has another.
    with claim(out, _CURVE, Identity(training_log={step: logs.get(step) for step in then})):
        _check_kept(source, out, kept, saved, vouched=bool(then))
        with closing(_plans(plan, models, out)) as plans:
            list(audit_each(plans, out))
        _CURVE.record(out, {"training_log": logs})
        return _drawn(source, out, [step for step in steps if _is_whole(out / f"step-{step}")])


def _plans(
    plan: AuditPlan, models: dict[int, str | Path], out: Path
) -> Generator[tuple[str, AuditPlan], None, None]:
    dtype = None
    for step, source in sorted(models.items()):
        label = f"step-{step}"
        if step and not Path(source).is_dir():
            log.warning("%s has been deleted since this command began.", source)
        # The first is never skipped, because `audit` is what refuses other items or settings for a folder.
        elif not (dtype and _is_done(out / label, source)):
            with replace(plan.model, source=source, dtype=dtype or plan.model.dtype) as model:
                yield label, replace(plan, model=model)
            # Checkpoints may be saved in another dtype, and rounding must not look like a change.
            dtype = RUN.stored(out / label)["model"]["dtype"]


def _plan(
    newest: Path, data: str | Path | Sequence[Sample], settings: AuditSettings | None, options: dict[str, Any]
) -> AuditPlan:
    """Every step is audited in the newest checkpoint's dialect, which the starter may not know."""
    if options.get("trajectories") is not None:
        raise InputError(
            "a curve rolls each checkpoint out; `veg-rl audit --trajectories` draws a log's curve"
        )
    if given := [name for name in ("base_url", "shard") if options.get(name) is not None]:
        raise InputError(f"a curve loads each checkpoint and audits it whole, so `{given[0]}` does not apply")
    plan = AuditPlan.of(newest, data, settings, options)
    if "step" not in plan.settings.levels:
        raise InputError("a curve needs the step level; add it to --levels")
    from veg_rl.backends.checkpoint import Checkpoint

    if plan.model.load_in_4bit is None and Checkpoint.find(newest).in_4bit:  # the starter is not an adapter
        plan.model.load_in_4bit = True
    return replace(plan, dialect=DialectChoice(dialect=plan.model.chosen_dialect(plan.dialect)))


def _starter(training: Training, given: str | Path | None) -> dict[int, str | Path]:
    from veg_rl.backends.checkpoint import Checkpoint

    if not (starter := given or training.starter.get("model_name_or_path")):
        log.warning("%s does not name its starter, so there is no step 0; see --starter.", training.folder)
        return {}
    try:
        Checkpoint.find(starter)
    except InputError as error:
        raise InputError(f"the starter of {training.folder}: {error}; give it with --starter") from None
    return {0: starter}


def _check_kept(
    training: Training, out: Path, kept: list[int], saved: Mapping[int, Path], *, vouched: bool
) -> None:
    """Training keeps only its newest checkpoints, so an earlier audit may be of weights that are gone."""
    gone = [step for step in kept if step and step not in saved]  # step 0 is whichever starter was given
    for step in gone:
        if training.step_of(Run.open(out / f"step-{step}")) != step:
            raise InputError(f"{out}/step-{step} is not an audit of {training.folder}; choose a new --out")
    if witness := max(saved.keys() & kept, default=None):
        RUN.refuse_other(out / f"step-{witness}", Identity(model=_digests(saved[witness])))
    elif gone and not vouched:
        raise InputError(
            f"the checkpoints that {out} holds audits of are gone, and {training.folder} has no log to show "
            "that it is still that training; choose a new --out"
        )


def _is_done(folder: Path, model: str | Path) -> bool:
    """Whether these very weights have a finished audit there. This is known without loading them."""
    if not (folder / "report.html").exists():
        return False
    run = Run.open(folder)
    finished = len(run.records) == run.manifest.planned
    return finished and not differences(run.manifest.model, _digests(model))


def _digests(model: str | Path) -> Identity:
    from veg_rl.backends.checkpoint import Checkpoint

    return Identity(Checkpoint.find(model).digests())


def _is_whole(folder: Path) -> bool:
    """An unfinished audit is left out, because every step would be cut down to its items."""
    run = Run.open(folder) if (folder / "run.json").exists() else None
    if not (whole := bool(run and len(run.records) + len(run.failures) >= run.manifest.planned)):
        log.warning("%s is left out: its audit is unfinished, and its weights are gone.", folder)
    return whole


def _drawn(training: Training, out: Path, steps: Sequence[int]) -> dict[str, Any]:
    folders = [out / f"step-{step}" for step in steps]
    curve = side_by_side(folders, names=[f"step {step}" for step in steps], steps=steps)
    began = training.starter.get("weights")
    if began and steps[0] == 0 and Run.open(folders[0]).manifest.model.get("weights") != began:
        curve.warnings.append("The weights at step 0 are not those that this training began with.")
    write_json(out / COMPARISON, content := curve.as_json())
    export(out / COMPARISON)
    return content
