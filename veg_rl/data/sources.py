"""What `--data` names: a benchmark, a local copy of one, a file, a folder or a dataset on the hub."""

import os
import re
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from veg_rl.data.benchmarks import BENCHMARKS
from veg_rl.data.folders import benchmark_in, tables_at
from veg_rl.data.formats import READERS
from veg_rl.data.hub import OFFICIAL, OTHERS, TRAINING, HubTable
from veg_rl.data.rows import File
from veg_rl.errors import InputError

_DATASET = re.compile(r"(hf:)?(?P<id>\w[\w.-]*/[\w.-]+)(?::(?P<config>[^:]+)(?=:))?(?::(?P<split>[^:]*))?")


@dataclass(frozen=True)
class Source:
    benchmark: str | None = None
    tables: tuple[File | HubTable, ...] = ()
    dataset: tuple[str, str | None, str | None] | None = None  # id, config and split, to look up on the hub


def benchmark_of(source: str | Path, image_root: str | Path | None = None) -> str | None:
    """The benchmark that `load_samples` would read, if any. It opens no image and never asks the hub."""
    try:
        return parse_source(source).benchmark
    except InputError:  # which loading will report
        return None


def parse_source(source: str | Path) -> Source:
    written = str(source)
    name, colon, rest = written.partition(":")
    if name.lower() in BENCHMARKS and colon:
        return _local(rest, name.lower())
    if name.lower() in BENCHMARKS:
        copies = [copy for copy in OFFICIAL if copy.benchmark == name.lower()]
        return Source(name.lower(), tuple(HubTable(copy.repository, copy.table) for copy in copies))
    if os.path.lexists(Path(written).expanduser()):
        return _local(written, None)
    if dataset := _DATASET.fullmatch(written):
        # A mistyped path is not sent to the hub.
        path = Path(dataset["id"])
        if dataset[1] or not (path.parent.is_dir() or path.suffix.lower() in (*READERS, ".zip", ".xlsx")):
            return _on_hub(dataset["id"], dataset["config"], dataset["split"] or None)
    if get_close_matches(name.lower(), BENCHMARKS, cutoff=0.5) and not Path(name).suffix:
        raise InputError(f"{written} does not exist, and is none of the benchmarks {', '.join(BENCHMARKS)}")
    raise InputError(f"{written} does not exist")


def _local(path: str, benchmark: str | None) -> Source:
    if not path:
        raise InputError("the path of the items is empty")
    try:
        tables = tables_at(Path(path).expanduser(), benchmark)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    found = benchmark_in(tables[0])
    if benchmark and found and found != benchmark:
        raise InputError(f"{path} is a copy of {found}, not of {benchmark}")
    return Source(benchmark or found, tuple(tables))


def _on_hub(repository: str, config: str | None, split: str | None) -> Source:
    for name, tables in TRAINING.items():
        if name.lower() == repository.lower() and split in (None, "train"):
            return Source(tables=tuple(HubTable(name, table) for table in tables))
    copies = [copy for copy in (*OFFICIAL, *OTHERS) if copy.repository.lower() == repository.lower()]
    known = [copy for copy in copies if split in (None, copy.split) and copy.config in (None, config)]
    if len(known) == 1:
        return Source(known[0].benchmark, (HubTable(known[0].repository, known[0].table),))
    return Source(dataset=(repository, config, split))
