"""The paper's audit: models by benchmarks by seeds, from one YAML file."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from veg_rl.agent.loading import short_name
from veg_rl.agent.tools import tool_of
from veg_rl.audit.render.series_tables import paper_row
from veg_rl.audit.runs.plan import AuditPlan
from veg_rl.audit.runs.reporting import report
from veg_rl.audit.runs.series import audit_each
from veg_rl.audit.store.folder import FORMAT_VERSION, Run
from veg_rl.data import benchmark_of, load_samples
from veg_rl.errors import BackendError, InputError
from veg_rl.files import check_writable, make_folder, read_yaml, validating, write_json
from veg_rl.models.model import Model
from veg_rl.settings.audit import DialectSettings, JudgeSettings
from veg_rl.settings.fields import declared

log = logging.getLogger(__name__)

_KINDS = Model, AuditPlan, DialectSettings, JudgeSettings
_TEXTS = {name for kind in _KINDS for name, setting in declared(kind).items() if setting.is_text}
_NOT_HERE = ("out", "seed", "seeds", "trajectories", "allow_code", "tools", "config", "shard")

_Options = dict[str, Any]


def _options(key: str | None = None) -> BeforeValidator:
    """The flags of `audit`, as keys. An entry of a list may be just the value of its `key`."""

    def read(entry: Any) -> _Options:
        given = entry if isinstance(entry, dict) else {key: entry}
        options = {str(name).replace("-", "_"): value for name, value in given.items()}
        if key and not isinstance(options.get(key), str):
            raise ValueError(f"needs a `{key}`")
        for name, value in options.items():
            if name in _NOT_HERE:
                raise ValueError(f"`{name}` cannot be set here")
            if name in _TEXTS and not isinstance(value, str | None):
                raise ValueError(f"`{name}` must be text, not {value!r}")
        return options

    return BeforeValidator(read)


class _Grid(BaseModel):
    model_config = ConfigDict(extra="forbid")

    out: Path
    seeds: list[int] = Field(default=[0], min_length=1)
    options: Annotated[_Options, _options()] = {}
    models: list[Annotated[_Options, _options("model")]] = Field(min_length=1)
    benchmarks: list[Annotated[_Options, _options("data")]] = Field(min_length=1)


@dataclass(frozen=True)
class _Cell:
    """One model on one benchmark."""

    name: str  # of its folder, as MODEL/BENCHMARK
    data: str
    plan: AuditPlan


def run_paper(config: str | Path, *, allow_code: bool = False, run: bool = True) -> dict[str, Any]:
    """Audit each model on each benchmark under each seed, and return what `paper.json` holds.

    An audit that fails is listed under `failures`, and the others go on. With `run` off, only the runs
    that are already there are tabulated.
    """
    with validating(config):
        grid = _Grid.model_validate(read_yaml(Path(config)))
    check_writable(grid.out)
    seeds = list(dict.fromkeys(grid.seeds))
    try:
        by_model = [list(_cells(grid, entry, allow_code=allow_code)) for entry in grid.models]
        cells = [cell for own in by_model for cell in own]
        if len({cell.name for cell in cells}) < len(cells):
            raise InputError("two models or two benchmarks would share a folder; give one a `name`")
        if run:
            _check(cells)
    except InputError as error:
        raise InputError(f"{config}: {error}") from None

    failures = []
    for own in by_model if run else ():
        with own[0].plan.model:
            for cell in own:
                try:
                    list(audit_each(cell.plan.for_seeds(seeds).items(), grid.out / cell.name))
                except (InputError, BackendError) as error:
                    failures.append(f"{cell.name}: {error}")
                    log.warning("%s", failures[-1])
    rows = [_row(cell, grid.out, seeds) for cell in cells]
    paper = {"format_version": FORMAT_VERSION, "rows": rows, "failures": failures}
    make_folder(grid.out)
    write_json(grid.out / "paper.json", paper)
    return paper


def _cells(grid: _Grid, entry: _Options, *, allow_code: bool) -> Iterator[_Cell]:
    """One model's cell for each benchmark. They share one `Model`, which is loaded once."""
    shared = grid.options | entry
    source, name = shared.pop("model"), shared.pop("name", None)
    placement = {key: shared.pop(key) for key in declared(Model) if key in shared}
    model = Model.of(source, **placement)
    for benchmark in grid.benchmarks:
        options: _Options = shared | benchmark | {"allow_code": allow_code}
        data = options.pop("data")
        names = name or short_name(source), options.pop("name", benchmark_of(data) or Path(data).stem)
        folder = "/".join(re.sub(r"[^\w.-]|^\.", "-", str(part)) for part in names)
        yield _Cell(folder, data, AuditPlan.of(model, data, None, options))


def _check(cells: Sequence[_Cell]) -> None:
    """Find a mistake in the last entry now, and not after hours on the first."""
    for plan in (cell.plan for cell in cells):
        runs_code = tool_of(plan.model.chosen_dialect(plan.dialect)).runs_code
        if runs_code and plan.settings.crops == "model" and not plan.services.allow_code:
            raise InputError(f"{plan.model.name} writes Python; give --allow-code, or take it off the list")
    for data, image_root in dict.fromkeys((cell.data, cell.plan.image_root) for cell in cells):
        load_samples(data, image_root, limit=1)


def _row(cell: _Cell, out: Path, seeds: Sequence[int]) -> dict[str, Any]:
    folders = [out / cell.name / label for label in cell.plan.for_seeds(seeds)]
    summaries = [report(f) for f in folders if (f / "run.json").exists() and Run.open(f).records]
    return paper_row(cell.name, short_name(str(cell.plan.model.source)), benchmark_of(cell.data), summaries)
