"""The tables, figures and records of a run or a comparison, in forms that other tools take."""

import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import multimode
from typing import TYPE_CHECKING, Any, Literal

from veg_rl.audit.figures.causes import cause_of, starts_sure_and_wrong
from veg_rl.audit.figures.schema import Comparison, ManyRuns
from veg_rl.audit.figures.steps import against_look_alike
from veg_rl.audit.figures.summary import groups_by_seed, summarise
from veg_rl.audit.levels.arms import Record
from veg_rl.audit.render.comparison_tables import comparison_tables, many_tables
from veg_rl.audit.render.summary_tables import all_tables
from veg_rl.audit.render.table_formats import FORMATS, csv_text
from veg_rl.audit.render.tables import Table
from veg_rl.audit.runs.comparing import side_by_side
from veg_rl.audit.store.folder import FORMAT_VERSION, RUN, Run, stored_seeds
from veg_rl.claims import Identity, Kind, claim, holding
from veg_rl.errors import InputError
from veg_rl.files import check_version, check_writable, read_json, validating, write_text
from veg_rl.images import Box
from veg_rl.seeds import seed_for
from veg_rl.settings.audit import Thresholds

if TYPE_CHECKING:
    import pandas

log = logging.getLogger(__name__)

COMPARISON = "compare.json"  # as the recipe and `run_curve` leave it
_MARKER = "export.json"
_Files = dict[str, str | bytes]
_OF_A_STEP = ("before", "after", "dm_real", "dm_cf", "veg", "saturated")
_OF_A_CALL = ("id", "image", "group", "reading", "position", "turn", *Box._fields, "error", "dropped")
_OF_A_TOOL = ("tool", "images", "tool_failed", "passed_through")
_OF_A_LOOK_ALIKE = ("look_alike_dm_cf", "look_alike_veg")


def export(
    folder: str | Path | Sequence[str | Path] | Mapping[str, Any],
    out: str | Path | None = None,
    *,
    names: Sequence[str] | None = None,
    steps: Sequence[int] | None = None,
    accuracy_margin: float | None = None,
    force: bool = False,
    **thresholds: float | None,
) -> list[Path]:
    """Write each table as CSV, Markdown and LaTeX, and each figure as SVG, to `out`. Return the files.

    For a run folder, the records are written too, as two CSV files, and `thresholds` are as for `report`.
    For a comparison, the figures are also written as PDF. It is a list of run folders, with the keywords of
    `compare`; or what `compare` returned; or that as a JSON file, or the folder of a `compare.json`.
    By default `out` is `export/` in the folder, or beside the file. It holds the export of one source.
    """
    options = {"names": names, "steps": steps, "accuracy_margin": accuracy_margin, "force": force or None}
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    if given and isinstance(folder, str | Path | Mapping):
        raise InputError("--name, --steps, --accuracy-margin and --force need two or more run folders")
    source = _source(Path(folder)) if isinstance(folder, str | Path) else folder
    if out is None:
        if not isinstance(source, Run | Path):
            raise InputError("give --out: the folder for the comparison's files")
        out = _beside(source)
    check_writable(out := Path(out))

    if isinstance(source, Run):
        files, of = _of_a_run(source, source.thresholds(**thresholds)), [_asked_of(source.folder)]
    elif any(value is not None for value in thresholds.values()):
        raise InputError("a comparison is always at its first run's thresholds, so they cannot be changed")
    elif isinstance(source, Path):  # it may be written again, as a curve's is when it grows
        files, of = _of_a_comparison(_typed(read_json(source), source)), [os.path.relpath(source, out)]
    else:
        own = (
            _typed(source, Path("the comparison"))
            if isinstance(source, Mapping)
            else side_by_side(source, **given)
        )
        folders = [run.folder for run in own.runs] if isinstance(own, ManyRuns) else [own.before, own.after]
        files, of = _of_a_comparison(own), [_asked_of(Path(folder)) for folder in folders]
    # A folder that this release has not written to may be a user's own, or the run's own earlier export.
    inside = isinstance(source, Run | Path) and out == _beside(source)
    kind = Kind("export", _MARKER, holding(_MARKER, *(() if inside else files)))
    with claim(out, kind, identity := Identity(source=f"{seed_for(*of):016x}")):
        for name in set(kind.stored(out).get("files", ())) - files.keys():
            (out / Path(name).name).unlink(missing_ok=True)
        kind.record(out, identity | {"files": list(files)})
        for name, content in files.items():
            if isinstance(content, str):
                write_text(out / name, content)
            else:
                (out / name).write_bytes(content)
    return [out / name for name in files]


def _beside(source: Run | Path) -> Path:
    return (source.folder if isinstance(source, Run) else source.parent) / "export"


def _asked_of(run: Path) -> str:
    """What the run was asked to do, wherever it lies. A comparison may outlive its runs' folders."""
    return json.dumps(RUN.stored(run) or str(run), sort_keys=True)


def _source(path: Path) -> Run | Path:
    """The run that is there, or the file of a stored comparison."""
    if path.is_file():
        return path
    stored = (path / COMPARISON).is_file() and not (path / "run.json").exists()
    return path / COMPARISON if stored else Run.pooled(path)


def _typed(content: Mapping[str, Any], where: Path) -> Comparison | ManyRuns:
    if not content.keys() & {"runs", "verdict"}:
        raise InputError(f"{where} is not what `compare --json` prints: it has no `verdict` and no `runs`")
    check_version(content, FORMAT_VERSION, where)
    with validating(where):
        return ManyRuns.model_validate(content) if "runs" in content else Comparison.model_validate(content)


def _of_a_run(run: Run, thresholds: Thresholds) -> _Files:
    from veg_rl.audit.render.pages.charts import run_charts

    summary = summarise(run, thresholds)
    files = _written(all_tables(summary), [flaw.why for flaw in summary.flaws])
    files |= {f"{chart.name}.svg": chart.svg() for chart in run_charts(run, summary)}
    for per in ("item", "call"):
        columns, rows = _records(run, thresholds, per)
        files[f"{per}s.csv"] = csv_text([columns, *([row.get(name) for name in columns] for row in rows)])
    if run.seeds > 1 and run.manifest.probed:
        files["stability.csv"] = csv_text(_stability(run, thresholds))
    return files


def _stability(run: Run, thresholds: Thresholds) -> Iterator[list[object]]:
    """Each item's commonest group, and the share of seeds that put it there. A tie has no such group."""
    seeds = stored_seeds(run.folder)
    yield ["id", "group", "stability", *(f"seed_{seed}" for seed in seeds)]
    for item, groups in groups_by_seed(run, thresholds, seeds).items():
        usual, *tied = multimode(known := [group for group in groups if group])
        yield [item, None if tied else usual, known.count(usual) / len(known), *groups]


def _of_a_comparison(comparison: Comparison | ManyRuns) -> _Files:
    from veg_rl.audit.render.plots import comparison_plots

    if isinstance(comparison, Comparison):
        tables = comparison_tables(comparison)
    else:
        first, *others = comparison.against_first.values()
        tables = ([] if others else comparison_tables(first)) + many_tables(comparison)
    return _written(tables, comparison.warnings) | comparison_plots(comparison)


def _written(tables: Sequence[Table], warnings: Sequence[str]) -> _Files:
    """Of two tables with one name, the later is kept. The warnings are printed, and go under every table."""
    for warning in warnings:
        log.warning("%s", warning)
    tables = [replace(table, warnings=warnings) for table in tables]
    return {table.name + suffix: write(table) for table in tables for suffix, (_, write) in FORMATS.items()}


def records_frame(
    folder: str | Path, per: Literal["item", "call"] = "item", **thresholds: float | None
) -> "pandas.DataFrame":
    """A row for each item, or for each call of the tool arm. What is missing is NA."""
    import pandas

    run = Run.pooled(folder)
    columns, rows = _records(run, run.thresholds(**thresholds), per)
    frame = pandas.DataFrame(rows, columns=columns)
    # Left to itself, pandas would make integers of a column of VEGs that happen to be all 0.
    kept = dict.fromkeys(frame.select_dtypes("float"), "Float64") | dict(
        frame.select_dtypes("integer").dtypes
    )
    return frame.convert_dtypes().astype(kept)


def _records(run: Run, thresholds: Thresholds, per: str) -> tuple[list[str], list[dict[str, Any]]]:
    if per == "call":
        alike = _OF_A_LOOK_ALIKE if run.manifest.settings.look_alike else ()
        origin = dict.fromkeys(name for record in run.records for name in _origin(record))
        return [*_OF_A_CALL, *_OF_A_STEP, *_OF_A_TOOL, *alike, *origin], list(_calls(run, thresholds))
    if per != "item":
        raise InputError(f"rows are per item or per call, not per {per!r}")
    rows = list(_items(run, thresholds))
    return list(dict.fromkeys(name for row in rows for name in row)), rows


def _origin(record: Record) -> dict[str, int]:
    found = {"seed": record.seed, "training_step": record.training_step}
    return {name: value for name, value in found.items() if value is not None}


def _items(run: Run, thresholds: Thresholds) -> Iterator[dict[str, Any]]:
    for record in (*run.records, *run.failures):
        sample = record.sample
        row: dict[str, Any] = {"id": sample.id, "image": record.image, "category": sample.category}
        row |= {"question": sample.question.text, "gold": sample.answer, "error": record.error}
        for name, arm in record.arms.items() if record.error is None else ():
            trajectory = arm.trajectory
            row |= {f"{name}_answer": trajectory.answer, f"{name}_correct": bool(record.correct(name))}
            row |= {f"{name}_calls": len(trajectory.calls), f"{name}_ending": str(trajectory.ending)}
            row |= {f"{name}_score": record.score(name)} if sample.metric else {}
        if record.error is None and run.manifest.probed:
            diagnosis = record.diagnosis(thresholds)
            row |= {"group": str(diagnosis.group), "reading": diagnosis.reading, "g0": diagnosis.gaps[0]}
            row |= {"v_max": diagnosis.v_max, "poer": diagnosis.poer}
            cause = cause_of(diagnosis)
            row |= {"mode1_cause": cause and cause.value, "wrong_prior": starts_sure_and_wrong(diagnosis)}
        yield row | _origin(record) | ({} if sample.cluster is None else {"cluster": sample.cluster})


def _calls(run: Run, thresholds: Thresholds) -> Iterator[dict[str, Any]]:
    for record in run.records:
        diagnosis = record.diagnosis(thresholds) if run.manifest.probed else None
        for index, call in enumerate(record.arms["tool"].trajectory.calls):
            row: dict[str, Any] = {"id": record.sample.id, "image": record.image, "position": index + 1}
            row |= {"turn": call.turn, "error": call.error, "dropped": call.dropped}
            row |= {"tool": call.tool or run.manifest.dialect.own_tool}
            row |= {"images": " ".join(map(str, call.photos)) if call.box else None}
            row |= {"tool_failed": call.tool_failed, "passed_through": call.passed_through}
            row |= call.box._asdict() if call.box else {}
            if diagnosis:
                row |= {"group": str(diagnosis.group), "reading": diagnosis.reading}
                row |= {name: getattr(diagnosis.steps[index], name) for name in _OF_A_STEP}
                alike = against_look_alike(diagnosis, diagnosis.steps[index])
                row |= dict(zip(_OF_A_LOOK_ALIKE, (alike.dm_cf, alike.veg), strict=True))
            yield row | _origin(record)
