"""From a study's finished runs to `study.json`, its tables and its plot. No model is needed."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from veg_rl.audit.store.folder import Run
from veg_rl.claims import Identity, differences
from veg_rl.errors import InputError
from veg_rl.files import read_json, write_json, write_text
from veg_rl.study.figures import BY_ITEM, BY_STARTER, BySeed, Item, ItemFigure, Values, accuracy_on
from veg_rl.study.plan import BASELINE, DEFAULT, FORMAT_VERSION, STARTER, Plan, reference_of
from veg_rl.study.tables import format_study

_CURVES = ("veg/accuracy", "veg/calls", "veg/call_rate", "veg/reasoning_tokens", "veg/all_wrong_groups")

Figures = dict[str, Any]


@dataclass(frozen=True)
class _Audit:
    values: dict[str, Values]  # by figure
    facts: Figures


_Row = Mapping[int, _Audit]  # by seed


def report_study(folder: str | Path, hard_category: str | None = None) -> Figures:
    """Write `study.json`, `study.md` and `study.png` from the finished runs, and return the first."""
    from veg_rl.study.plot import plot_study

    plan = Plan.of_folder(folder)
    plan = plan.model_copy(update={"hard_category": hard_category or plan.hard_category})
    rows, figures = _read(plan)
    arms = _arms(rows, figures)
    missing = [f"{arm}/seed-{seed}" for seed in plan.seeds for arm in plan.arms if seed not in rows[arm]]
    study = {
        "format_version": FORMAT_VERSION,
        "hard_category": plan.hard_category,
        "titles": {name: figure.named.name for name, figure in figures.items()},
        "missing": missing,
        "unequal": _unequal(plan),
        "target": None if missing else _target(arms),
        "arms": arms,
        "by_starter": _by_starter(plan, rows),
    }
    write_json(plan.output_dir / "study.json", study)
    write_text(plan.output_dir / "study.md", format_study(study) + "\n")
    if arms:
        plot_study(study, plan.output_dir / "study.png")
    return study


def _read(plan: Plan) -> tuple[dict[str, dict[int, _Audit]], dict[str, ItemFigure]]:
    rows: dict[str, dict[int, _Audit]] = {name: {} for name in (STARTER, *plan.arms)}
    figures = dict(BY_ITEM)
    for seed in plan.seeds:
        folders = {arm: plan.folder(arm, seed) for arm in plan.arms if plan.finished(arm, seed)}
        if not folders:
            continue
        starter = Run.open(next(iter(folders.values())) / "before")
        categories = sorted({r.sample.category for r in starter.records if r.sample.category})
        figures |= {f"accuracy:{name}": accuracy_on(name) for name in categories}
        rows[STARTER][seed] = _Audit(_values(starter, starter, figures, plan), _counts(starter))
        for arm, folder in folders.items():
            _check_same_start(starter, Run.open(folder / "before"))
            run = Run.open(folder / "after")
            rows[arm][seed] = _Audit(_values(run, starter, figures, plan), _counts(run) | _training(folder))
    return rows, figures


def _check_same_start(one: Run, other: Run) -> None:
    """Runs made on other machines or at the same time have separate starter audits, which must agree."""

    def start(run: Run) -> Figures:
        return Identity(run.manifest.identity, model=run.manifest.model.get("weights"))

    if changed := differences(start(one), start(other)):
        raise InputError(f"the arms do not compare: {one.folder} and {other.folder} differ in {changed[0]}")


def _unequal(plan: Plan) -> list[str]:
    """Where runs were trained differently although no arm asks for it."""
    varied = {"seed", *(name for arm in plan.arms.values() for name in arm)}

    def shared(folder: Path) -> Figures:
        recipe = read_json(folder / "recipe.json")
        given = recipe["training"] | recipe["model"] | {"processes": recipe.get("processes")}
        return {name: value for name, value in given.items() if name not in varied}

    first: dict[int, Path] = {}  # of each starter
    pairs = [
        (first.setdefault(plan.starter_of(seed), plan.folder(arm, seed)), plan.folder(arm, seed))
        for seed in plan.seeds
        for arm in plan.arms
        if plan.finished(arm, seed)
    ]
    return [
        f"{one} and {other} differ in {', '.join(changed)}"
        for one, other in pairs
        if (changed := differences(shared(one), shared(other)))
    ]


def _values(run: Run, starter: Run, figures: Mapping[str, ItemFigure], plan: Plan) -> dict[str, Values]:
    thresholds, category = starter.manifest.settings.thresholds, plan.hard_category
    earlier = {record.sample.id: record.diagnosis(thresholds) for record in starter.records}
    items = {}
    for record in run.records:
        if before := earlier.get(record.sample.id):
            hard = record.sample.category == category if category else not before.correct
            item = Item(record, record.diagnosis(thresholds), before, run.manifest.dialect, hard)
            items[record.cluster, record.sample.id] = item
    return {
        name: {key: float(value) for key, item in items.items() if (value := figure.of(item)) is not None}
        for name, figure in figures.items()
    }


def _counts(run: Run) -> Figures:
    return {"n": len(run.records), "errors": len(run.failures)}


def _training(folder: Path) -> Figures:
    comparison = read_json(folder / "compare.json")
    history = read_json(folder / "trainer_state.json")["log_history"]
    logs = [entry for entry in history if any(name in entry for name in _CURVES)]
    return {
        "verdict": comparison["verdict"],
        "readout_ok": comparison["readout_ok"],
        "curves": {name: [entry.get(name) for entry in logs] for name in ("step", *_CURVES)},
    }


def _arms(rows: Mapping[str, _Row], figures: Mapping[str, ItemFigure]) -> dict[str, Figures]:
    return {name: _figures(row, rows, figures) for name, row in rows.items() if row}


def _by_starter(plan: Plan, rows: Mapping[str, _Row]) -> list[dict[str, Figures]]:
    """The main figures on each starter's own seeds, for a mean over unlike starters describes neither."""

    def of(starter: int, row: _Row) -> _Row:
        return {seed: audit for seed, audit in row.items() if plan.starter_of(seed) == starter}

    figures = {name: BY_ITEM[name] for name in BY_STARTER}
    starters = range(len(plan.starters)) if len(plan.starters) > 1 else ()
    return [_arms({name: of(starter, row) for name, row in rows.items()}, figures) for starter in starters]


def _figures(row: _Row, rows: Mapping[str, _Row], figures: Mapping[str, ItemFigure]) -> Figures:
    def runs(of: _Row, name: str) -> BySeed:
        return {seed: audit.values.get(name, {}) for seed, audit in of.items()}

    def against(other: str) -> Figures | None:
        if not rows.get(other) or rows[other] is row:
            return None
        changes = (m.change(runs(row, n), runs(rows[other], n)).named(n) for n, m in figures.items())
        return {key: value for change in changes for key, value in change.items()}

    levels = (figure.level(runs(row, name)).named(name) for name, figure in figures.items())
    return {
        "mean": {key: value for level in levels for key, value in level.items()},
        "minus_starter": (moved := against(STARTER)),
        "minus_default": against(reference_of(name for name, own in rows.items() if own)),
        "gamed": [
            name
            for name, figure in figures.items()
            if moved and (ci := moved[f"{name}_ci"]) and all(figure.gamed * end > 0 for end in ci)
        ],
        "runs": [
            {"seed": seed, **{n: fmean(v.values()) if v else None for n, v in audit.values.items()}}
            | audit.facts
            for seed, audit in row.items()
        ],
    }


def _target(arms: Mapping[str, Figures]) -> Figures | None:
    """Met if no arm clearly beats the default, and its Modes 1 + 2 are at most a third of the baseline's."""
    if DEFAULT not in arms or BASELINE not in arms:
        return None
    leads = {n: arm["minus_default"]["accuracy_ci"] for n, arm in arms.items() if n not in (STARTER, DEFAULT)}
    if not all(leads.values()):
        return None
    beaten_by = [name for name, (low, _) in leads.items() if low > 0]
    modes, allowed = arms[DEFAULT]["mean"]["modes"], arms[BASELINE]["mean"]["modes"] / 3
    return {
        "met": not beaten_by and modes <= allowed,
        "most_accurate": max((DEFAULT, *leads), key=lambda name: arms[name]["mean"]["accuracy"]),
        "beaten_by": beaten_by,
        "modes": modes,
        "modes_allowed": allowed,
    }
