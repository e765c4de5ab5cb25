"""`compare`: run folders paired by item, and the verdict on each against the first."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from veg_rl.audit.figures import trust
from veg_rl.audit.figures.comparison import compared, items_in, paired
from veg_rl.audit.figures.schema import ComparedRun, ManyRuns, Summary
from veg_rl.audit.figures.summary import summarise
from veg_rl.audit.levels.arms import Record
from veg_rl.audit.render.warnings import with_warnings
from veg_rl.audit.store.folder import FORMAT_VERSION, Run, short_names
from veg_rl.audit.store.trainings import training_steps
from veg_rl.claims import differences
from veg_rl.data.items import content_of
from veg_rl.errors import InputError
from veg_rl.files import check_writable, make_folder
from veg_rl.settings.audit import CompareSettings, Thresholds
from veg_rl.settings.fields import check_keywords

_MAY_DIFFER = {"levels", "corruptions", "controls", "seed", "look_alike"}


def compare(
    before: str | Path,
    after: str | Path,
    *more: str | Path,
    accuracy_margin: float = CompareSettings.accuracy_margin,
    force: bool = False,
    page: str | Path | None = None,
    image_root: str | Path | None = None,
    names: Sequence[str] | None = None,
    steps: Sequence[int] | None = None,
) -> dict[str, Any]:
    """Pair runs by item. Runs that were not measured alike raise `InputError`, unless `force` is set.

    For two runs, `verdict` is `improved`, `not_improved` or `inconclusive`. The before-and-after `page` is
    written to that file, if one is given, and images that have moved are looked for under `image_root`.

    For more, `runs` has each one's `summary`, and its `comparison` with the first. `names` are their labels,
    and `steps` their training steps; by default both are found from the folders.
    """
    if more:
        if page is not None or image_root is not None:
            raise InputError("--page and --image-root are for the page of two runs; more runs have no page")
        folders = [before, after, *more]
        return side_by_side(folders, names, steps, accuracy_margin, force).as_json()
    if names is not None or steps is not None:
        raise InputError("two runs are called Before and After; --name and --steps are for more, or `export`")
    check_keywords(CompareSettings, accuracy_margin=accuracy_margin)
    if page is not None:
        check_writable(Path(page).parent)
        if Path(page).suffix != ".html":
            raise InputError(f"the page is a file whose name ends in .html, not {page}")
    runs = Run.pooled(before), Run.pooled(after)
    warnings = _check_comparable(*runs, "The runs", force=force)
    records = paired(*runs)
    warnings += _unfinished(runs, items_in(records), "both runs")
    comparison = compared({"Before": runs[0], "After": runs[1]}, records, accuracy_margin, warnings)
    if page is not None:
        from veg_rl.audit.render.pages.writing import write_comparison  # matplotlib is slow to import

        make_folder(Path(page).parent)
        moved_to = None if image_root is None else Path(image_root).expanduser()
        write_comparison(Path(page), runs, comparison, moved_to)
    return comparison.as_json() | {"before": str(before), "after": str(after)}  # as the caller wrote them


def side_by_side(
    folders: Sequence[str | Path],
    names: Sequence[str] | None = None,
    steps: Sequence[int] | None = None,
    accuracy_margin: float = CompareSettings.accuracy_margin,
    force: bool = False,
) -> ManyRuns:
    """Each run is paired with the first alone, so a further run changes no other's figures or verdict."""
    if len(folders) < 2:
        raise InputError("a comparison needs at least two runs")
    check_keywords(CompareSettings, accuracy_margin=accuracy_margin)
    names = short_names(folders) if names is None else names
    _check_labels(len(folders), names, steps)
    runs = dict(zip(names, map(Run.pooled, folders), strict=True))
    (first_name, first), *later = runs.items()
    unlike = {n: _check_comparable(first, run, f"{first_name} and {n}", force=force) for n, run in later}
    steps = steps or training_steps(list(runs.values()))

    found = []
    for index, (name, run) in enumerate(runs.items()):
        pairs = paired(first, run)
        unpaired = _unfinished([first, run], items_in(pairs), f"{first_name} and {name}")
        sides: Mapping[str, Run] = {first_name: first, name: run}
        found.append(
            ComparedRun(
                name=name,
                folder=str(folders[index]),
                training_step=steps[index] if steps else None,
                summary=_summary(run, pairs, first.manifest.settings.thresholds),
                comparison=compared(sides, pairs, accuracy_margin, unlike[name] + unpaired)
                if index
                else None,
            )
        )
    warnings = dict.fromkeys(
        warning for run in found if run.comparison for warning in run.comparison.warnings
    )
    count = len({record.sample.id for record in first.records})
    return ManyRuns(format_version=FORMAT_VERSION, n=count, runs=found, warnings=list(warnings))


def _summary(run: Run, pairs: Sequence[tuple[Record, Record]], thresholds: Thresholds) -> Summary:
    """On the paired items, in the first run's categories and clusters, with the whole run's warnings."""
    whole = with_warnings(run, summarise(run, thresholds))
    records = [
        replace(own, sample=replace(own.sample, category=first.sample.category, cluster=first.sample.cluster))
        for first, own in {own.name: (first, own) for first, own in pairs}.values()
    ]
    if records == run.records:
        return whole
    return summarise(replace(run, records=records), thresholds).model_copy(
        update={"warnings": whole.warnings, "flaws": whole.flaws}
    )


def _check_labels(runs: int, names: Sequence[str], steps: Sequence[int] | None) -> None:
    if isinstance(names, str) or len(names) != runs:
        raise InputError(f"give --name once for each of the {runs} runs, in their order")
    for name in names:
        if not (name.strip() and name.isprintable()):
            raise InputError(f"a run cannot be called {name!r}; give --name one line of text")
        if names.count(name) > 1:
            raise InputError(f"two runs are called {name!r}; give each its own --name")
    if steps is not None and (
        len(steps) != runs or not all(type(step) is int and step >= 0 for step in steps)
    ):
        raise InputError(
            f"--steps needs a whole number of 0 or more for each of the {runs} runs, not {steps}"
        )


def _unfinished(runs: Sequence[Run], common: int, both: str) -> list[str]:
    planned = max(run.manifest.items.count // run.seeds for run in runs)
    return [f"Only the {common} of {planned} items that {both} finished are compared."] * (common < planned)


def _items(run: Run) -> set[object]:
    """Whatever the order of their options, which each seed may have shuffled."""
    samples = (record.sample for record in (*run.records, *run.failures))
    return {(sample.id, content_of(sample), sample.metric, sample.boxes) for sample in samples}


def _check_comparable(before: Run, after: Run, both: str, *, force: bool) -> list[str]:
    def conditions(run: Run) -> dict[str, Any]:
        manifest = run.manifest
        if not manifest.probed:
            raise InputError(f"{run.folder} has no step level, which the verdict needs")
        if not force and (blind := list(trust.pixels_ignored(run))):
            raise InputError(f"{run.folder} cannot be compared. {blind[0]}")
        # In 16 bits, two engines or devices round differently enough to move a rollout between groups.
        coarse = ("backend", "device") if manifest.model.get("dtype") not in (None, "float32") else ()
        return {
            **{name: manifest.model.get(name) for name in coarse},
            "items": manifest.items.digest,
            "judge": manifest.judge,
            "functions": manifest.tools,
            "recorded": manifest.items.trajectories is not None,
            "scores": manifest.model.get("scores", "exact"),
            "refused_fields": manifest.model.get("refused_fields") or [],
            **{
                name: manifest.model.get(name)
                for name in ("resolution", "top_logprobs", "dtype", "quantization", "head")
            },
            **manifest.dialect.model_dump(mode="json", exclude={"format_version", "name", "wording"}),
            **manifest.settings.model_dump(mode="json", exclude=_MAY_DIFFER),
        }

    then, now = conditions(before), conditions(after)
    if before.seeds + after.seeds > 2 and _items(before) == _items(after):
        now["items"] = then["items"]
    changed = ", ".join(differences(then, now))
    if changed and not force:
        raise InputError(
            f"{before.folder} and {after.folder} differ in {changed}, so a change would not be the model's "
            "alone; --force compares them anyway"
        )
    return [f"{both} differ in {changed}. The thresholds of the first are used."] if changed else []
