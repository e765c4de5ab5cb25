"""The paper's audit: models by benchmarks by seeds, from one YAML file."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from veg_rl.agent.loading import short_name
from veg_rl.audit.folder import FORMAT_VERSION, Run
from veg_rl.audit.models import Model, as_model
from veg_rl.audit.paper_tables import paper_row
from veg_rl.audit.reporting import report
from veg_rl.audit.runner import run_audit
from veg_rl.audit.settings import AuditSettings
from veg_rl.data import benchmark_of, load_samples
from veg_rl.errors import BackendError, InputError
from veg_rl.files import check_writable, make_folder, read_yaml, validating, write_json

log = logging.getLogger(__name__)

_OF_THE_RUN = ("image_root", "limit", "judge_url", "judge_model", "skip_check")
_TEXTS = (
    "image_root",
    "dialect",
    "wording",
    "base_url",
    "judge_url",
    "judge_model",
    "engine",
    "device",
    "dtype",
)
_NOT_HERE = ("out", "seed", "seeds", "trajectories", "allow_code", "config", "shard")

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
    model: Model
    data: str
    settings: AuditSettings
    options: _Options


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
        by_model = [list(_cells(grid, entry)) for entry in grid.models]
        cells = [cell for own in by_model for cell in own]
        if len({cell.name for cell in cells}) < len(cells):
            raise InputError("two models or two benchmarks would share a folder; give one a `name`")
        if run:
            _check(cells, allow_code=allow_code)
    except InputError as error:
        raise InputError(f"{config}: {error}") from None

    failures = []
    for own in by_model if run else ():
        with own[0].model:
            for cell in own:
                try:
                    _audit(cell, grid.out, seeds, allow_code=allow_code)
                except (InputError, BackendError) as error:
                    failures.append(f"{cell.name}: {error}")
                    log.warning("%s", failures[-1])
    rows = [_row(cell, grid.out, seeds) for cell in cells]
    paper = {"format_version": FORMAT_VERSION, "rows": rows, "failures": failures}
    make_folder(grid.out)
    write_json(grid.out / "paper.json", paper)
    return paper


def _cells(grid: _Grid, entry: _Options) -> Iterator[_Cell]:
    shared = grid.options | entry
    model = as_model(shared.pop("model"), shared)
    model_name = shared.pop("name", short_name(str(model.source)))
    for benchmark in grid.benchmarks:
        options = shared | benchmark
        data = options.pop("data")
        names = model_name, options.pop("name", benchmark_of(data) or Path(data).stem)
        name = "/".join(re.sub(r"[^\w.-]|^\.", "-", str(part)) for part in names)
        yield _Cell(name, model, data, AuditSettings.taken_from(options), options)


def _check(cells: Sequence[_Cell], *, allow_code: bool) -> None:
    """A slip in the last entry should not come to light after a night on the first."""
    for cell in cells:
        changes = {name: value for name, value in cell.options.items() if name not in _OF_THE_RUN}
        dialect = cell.model.dialect(changes.pop("dialect", None), changes.pop("wording", None))
        if (
            dialect.with_settings(**changes).call.program
            and cell.settings.crops == "model"
            and not allow_code
        ):
            raise InputError(f"{cell.model.name} writes Python; give --allow-code, or take it off the list")
    for data, image_root in dict.fromkeys((cell.data, cell.options.get("image_root")) for cell in cells):
        load_samples(data, image_root, limit=1)


def _audit(cell: _Cell, out: Path, seeds: Sequence[int], *, allow_code: bool) -> None:
    for seed in seeds:
        log.info("%s, seed %d.", cell.name, seed)
        settings = cell.settings.model_copy(update={"seed": seed})
        folder = out / cell.name / f"seed-{seed}"
        run_audit(cell.model, cell.data, folder, settings, allow_code=allow_code, **cell.options)


def _row(cell: _Cell, out: Path, seeds: Sequence[int]) -> dict[str, Any]:
    folders = [out / cell.name / f"seed-{seed}" for seed in seeds]
    summaries = [report(f) for f in folders if (f / "run.json").exists() and Run.open(f).records]
    return paper_row(cell.name, short_name(str(cell.model.source)), benchmark_of(cell.data), summaries)
