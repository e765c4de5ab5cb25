"""Many audits: one runner of labelled plans, and the same audit under several seeds."""

import gc
import logging
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from veg_rl.audit.figures.summary import groups_by_seed, summarise
from veg_rl.audit.render.named_figures import In, shown_in
from veg_rl.audit.runs.plan import AuditPlan
from veg_rl.audit.runs.reporting import report
from veg_rl.audit.runs.runner import audit
from veg_rl.audit.store.folder import FORMAT_VERSION, SEEDS, Run, stored_seeds
from veg_rl.errors import InputError
from veg_rl.files import write_json
from veg_rl.models.model import Model, Source
from veg_rl.nouns import Sample
from veg_rl.settings.audit import AuditSettings, Thresholds

log = logging.getLogger(__name__)


def audit_each(plans: Iterable[tuple[str, AuditPlan]], out: Path) -> Iterator[dict[str, Any]]:
    """Audit each plan into the folder of its label, and yield its summary.

    One model is in memory at a time: it is closed when the next plan has another.
    """
    model = None
    for label, plan in plans:
        if model is not None and plan.model is not model:
            model.close()
            free_memory()
        model = plan.model
        log.info("Auditing %s.", out / label)
        audit(plan, out / label)
        yield report(out / label)


def free_memory() -> None:
    """The next model sizes its cache by the memory that is free."""
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


def run_seeds(
    model: Source | Model,
    data: str | Path | Sequence[Sample] | None,
    out: str | Path,
    seeds: Sequence[int],
    settings: AuditSettings | None = None,
    **options: Any,
) -> dict[str, Any]:
    """`run_audit` into `out/seed-N` for each seed, loading the model once. Returns `seeds.json`'s content."""
    if "seed" in options:
        raise InputError("give `seed` or `seeds`, not both")
    out, plan = Path(out), AuditPlan.of(model, data, settings, options)
    if not seeds or len(set(seeds)) < len(seeds):
        raise InputError(f"the seeds must be different whole numbers, not {list(seeds)}")
    if (out / "run.json").exists():
        raise InputError(f"{out} holds a run of one seed; choose a new output folder")
    with plan.model.closed_after(unless=model):
        return write_seeds(out, seeds, list(audit_each(plan.for_seeds(seeds).items(), out)))


def report_seeds(folder: str | Path, **options: Any) -> dict[str, Any]:
    """`report` for each run of a folder that `run_seeds` left, and their spread."""
    folder = Path(folder)
    seeds = stored_seeds(folder)
    return write_seeds(folder, seeds, [report(folder / f"seed-{seed}", **options) for seed in seeds])


def write_seeds(folder: Path, seeds: Sequence[int], summaries: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    figures = {figure.path: figure.over_runs(summaries) for figure in shown_in(In.SEEDS).values()}
    spread: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "model": summaries[0]["model"],
        "seeds": list(seeds),
        "n": [summary["n"] for summary in summaries],
        "figures": {path: figure for path, figure in figures.items() if figure["mean"] is not None},
        "warnings": list(dict.fromkeys(warning for summary in summaries for warning in summary["warnings"])),
    }
    write_json(folder / SEEDS, spread)
    if (run := Run.pooled(folder)).records:
        thresholds = Thresholds(**summaries[0]["thresholds"])
        pooled = summarise(run, thresholds).as_json()
        for named in shown_in(In.SEEDS).values():
            if (own := named.of(pooled)) and named.path in spread["figures"]:
                spread["figures"][named.path]["ci"] = own.ci and list(own.ci)
        if run.manifest.probed:
            spread["groups"] = groups_by_seed(run, thresholds, seeds)
        write_json(folder / SEEDS, spread)
    return spread
