"""A run folder: `run.json` says what was asked, and `records.jsonl` grows as items end."""

import json
import logging
import os
import platform
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, BinaryIO, Self

from filelock import FileLock, Timeout
from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from veg_rl import __version__
from veg_rl.agent.dialect import Dialect
from veg_rl.agent.loading import is_earlier_form
from veg_rl.audit.levels.arms import Record
from veg_rl.audit.settings import AuditSettings, SurveySettings, Thresholds
from veg_rl.audit.store.needs import read_needs, with_need
from veg_rl.audit.store.shards import Shard
from veg_rl.errors import InputError
from veg_rl.files import (
    check_version,
    make_folder,
    read_json,
    refuse_other_run,
    validating,
    write_json,
    write_text,
)
from veg_rl.protocol import is_exact

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
SEEDS = "seeds.json"  # in a folder that holds a run for each of several seeds
_RECORD = TypeAdapter(Record)
_LIBRARIES = ("torch", "transformers", "pillow", "numpy")


class Items(BaseModel):
    count: int
    digest: str
    benchmark: str | None = None
    trajectories: str | None = None  # a digest of the rollouts, if they were recorded elsewhere
    crops_assumed: bool = False  # the recordings do not show which results were images


class Manifest(BaseModel):
    """run.json. A folder resumes only with the same items, dialect, settings and model."""

    format_version: int = FORMAT_VERSION
    model: dict[str, Any]
    data: str | None  # where the items were read from
    items: Items
    settings: AuditSettings
    dialect: Dialect
    judge: dict[str, Any] | None = None
    sandbox: dict[str, Any] | None = None
    tools: dict[str, str] | None = Field(
        default=None, exclude_if=lambda digests: not digests
    )  # a user's functions
    step_skipped: str | None = None  # why the step level was asked for, and could not run
    dialect_guessed: bool = False  # none was given, and the model's is not known
    shard: Shard | None = None  # `items` are still those of the whole audit
    survey: SurveySettings | None = None  # if the run is a survey, and not an audit
    versions: dict[str, str] = {}

    @property
    def identity(self) -> dict[str, Any]:
        """Every field that can change a result."""
        return self.model_dump(mode="json", exclude={"data", "dialect_guessed", "step_skipped", "versions"})

    @property
    def exact(self) -> bool:
        return is_exact(self.model)

    @property
    def planned(self) -> int:
        """How many items this folder is to hold."""
        return self.shard.items if self.shard else self.items.count

    @property
    def can_force(self) -> bool:
        return bool(self.model.get("continues", True))

    @property
    def probed(self) -> bool:
        return "step" in self.settings.levels and self.step_skipped is None


@dataclass(frozen=True)
class Run:
    folder: Path
    manifest: Manifest
    records: list[Record]  # of the items that were audited
    failures: list[Record]
    usage: dict[str, int | None] | None  # the tokens that a server or vLLM reported

    @classmethod
    def open(cls, folder: str | Path) -> Self:
        """An audit."""
        if (run := cls.of_any_kind(folder)).manifest.survey:
            raise InputError(f"{folder} holds a survey, and this needs an audit")
        return run

    @classmethod
    def of_any_kind(cls, folder: str | Path, *, surveyed: bool = True) -> Self:
        """An audit or a survey. Unless `surveyed`, its items are as given, with no survey's needs."""
        folder = Path(folder)
        path = folder / "run.json"
        if (folder / SEEDS).exists():
            raise InputError(f"{folder} holds runs of several seeds; give one, such as {folder / 'seed-0'}")
        if not path.is_file():
            raise InputError(f"{folder} is not a run folder: it has no run.json")
        content = read_json(path)
        check_version(content, FORMAT_VERSION, path)
        with validating(path):
            manifest = Manifest.model_validate(content)
        # An item that failed and was tried again has two lines. The later one stands.
        latest = {record.sample.id: record for record in _read_records(folder / "records.jsonl")}
        own_calls = manifest.settings.crops == "model"
        needs = read_needs(folder) if surveyed else {}
        ordered = [
            replace(record, sample=with_need(record.sample, needs), own_calls=own_calls)
            for _, record in sorted(latest.items())
        ]
        records = [record for record in ordered if record.error is None]
        failures = [record for record in ordered if record.error is not None]
        usage = read_json(folder / "usage.json") if (folder / "usage.json").exists() else {}
        return cls(folder, manifest, records, failures, usage.get("tokens"))

    def thresholds(self, **changed: float | None) -> Thresholds:
        given = {name: value for name, value in changed.items() if value is not None}
        with validating("bad threshold"):
            return Thresholds(**self.manifest.settings.thresholds.model_dump() | given)


def dialect_to_resume(folder: Path, chosen: Dialect) -> Dialect:
    """A run that began before a built-in dialect was corrected keeps the earlier dialect."""
    if not (path := folder / "run.json").exists():
        return chosen
    with suppress(ValidationError):  # `check_folder` says what is wrong
        if is_earlier_form(stored := Dialect.model_validate(read_json(path).get("dialect")), chosen):
            log.warning(
                f"The dialect {chosen.name} has been corrected since {folder} began, and that run keeps the "
                "earlier one. Choose a new output folder to use the correction."
            )
            return stored
    return chosen


def check_folder(folder: Path, manifest: Manifest) -> None:
    """Refuse a folder that holds another run. Before the model is loaded, its name is all we know of it."""
    path = folder / "run.json"
    if not path.exists():
        for name in ("records.jsonl", "summary.json", "report.html"):
            if (folder / name).exists():
                raise InputError(f"{folder} holds a {name} but no run.json; choose a new output folder")
        return
    identity = manifest.identity
    stored_model = read_json(path).get("model")
    if isinstance(stored_model, Mapping):
        identity["model"] = {**stored_model, **identity["model"]}
    refuse_other_run(path, identity, FORMAT_VERSION)


@contextmanager
def appending(folder: Path, manifest: Manifest) -> Iterator[Callable[[Record], None]]:
    """Start or resume a run as its only writer. Each record is on disk before the next is begun."""
    make_folder(folder)
    with _lock(folder):
        check_folder(folder, manifest)
        if not (folder / "run.json").exists():
            versions = {"veg-rl": __version__, "python": platform.python_version()}
            versions |= {name: version(name) for name in _LIBRARIES}
            content = manifest.model_dump(mode="json") | {"versions": manifest.versions or versions}
            write_json(folder / "run.json", content)
        with (folder / "records.jsonl").open("a+b") as file:
            file.seek(0)
            file.truncate(sum(map(len, _whole_lines(file))))

            def append(record: Record) -> None:
                file.write(_line(record))
                file.flush()
                os.fsync(file.fileno())

            yield append


def rewrite(folder: Path, manifest: Manifest, records: Sequence[Record]) -> None:
    with _lock(folder):
        write_text(folder / "records.jsonl", b"".join(map(_line, records)).decode())
        write_json(folder / "run.json", manifest.model_dump(mode="json"))


def _lock(folder: Path) -> AbstractContextManager[object]:
    try:
        return FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"another audit is writing to {folder}") from None


def _line(record: Record) -> bytes:
    left_out: dict[str, Any] = {"sample": {"columns", "good_crops"}, "own_calls": True}
    left_out["sample"] |= {name for name in ("need", "other_answers") if not getattr(record.sample, name)}
    left_out["arms"] = {name: {"grades"} for name, arm in record.arms.items() if not arm.grades}
    if record.search is None:
        left_out["search"] = True
    if record.error is None:
        left_out |= {"failed_arms": True, "calls_made": True}
    return _RECORD.dump_json(record, exclude=left_out) + b"\n"


def write_usage(folder: Path, parts: Sequence[Mapping[str, int | None] | None]) -> None:
    """Save token totals over a run's restarts or shards. A count that was never reported stays None."""
    totals: dict[str, int | None] = {}
    for name, count in (pair for part in parts for pair in (part or {}).items()):
        totals[name] = totals.get(name) if count is None else (totals.get(name) or 0) + count
    if totals:
        write_json(folder / "usage.json", {"format_version": FORMAT_VERSION, "tokens": totals})


def _read_records(path: Path) -> Iterator[Record]:
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(_whole_lines(file), 1):
            if line.strip():
                with validating(f"{path}, line {number}"):
                    record = _RECORD.validate_json(line)
                yield record


def _whole_lines(file: BinaryIO) -> Iterator[bytes]:
    """Skip a last line that a crash or a full disk cut short. Damage anywhere else is an error."""
    last = next(file, b"")
    for line in file:
        yield last
        last = line
    try:
        json.loads(last)
    except (ValueError, RecursionError):
        return
    if last.endswith(b"\n"):
        yield last
