"""A run folder: `run.json` says what was asked, and `records.jsonl` grows as items end."""

import json
import logging
import os
import platform
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Self

from pydantic import BaseModel, Field, TypeAdapter

from veg_rl import __version__
from veg_rl.agent.dialect import Dialect
from veg_rl.audit.levels.arms import Record
from veg_rl.audit.store.needs import read_needs, with_need
from veg_rl.claims import Identity, Kind, claim, differences, holding, locked
from veg_rl.data import fingerprint
from veg_rl.errors import InputError
from veg_rl.files import (
    check_version,
    read_json,
    validating,
    write_json,
    write_text,
)
from veg_rl.nouns import Sample
from veg_rl.protocol import is_exact
from veg_rl.settings.audit import AuditSettings, SurveySettings, Thresholds
from veg_rl.settings.fields import INCIDENTAL, INDIRECT

log = logging.getLogger(__name__)
FORMAT_VERSION = 1
SEEDS = "seeds.json"  # in a folder that holds a run for each of several seeds
RUN = Kind("run", "run.json", holding("records.jsonl", "summary.json", "report.html"), FORMAT_VERSION)
_RECORD = TypeAdapter(Record)
_LIBRARIES = ("torch", "transformers", "pillow", "numpy")


class Shard(BaseModel):
    index: int  # from 0
    count: int
    items: int = 0

    @classmethod
    def parse(cls, text: str) -> Self:
        """N/N is 0/N, so a scheduler may count from 0 or from 1."""
        found = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", str(text).strip())
        if not found or not int(found[2]) or int(found[1]) > int(found[2]):
            raise InputError(f"a shard is I/N with I from 0 to N, such as 2/8, not {text!r}")
        return cls(index=int(found[1]) % int(found[2]), count=int(found[2]))

    def of(self, samples: Sequence[Sample]) -> list[Sample]:
        """This shard's items. Images are assigned in order of digest, which is the same on every machine."""
        images = sorted({sample.question.photo.digest for sample in samples})
        if len(images) < self.count:
            raise InputError(f"{len(images)} images cannot fill {self.count} shards")
        own = set(images[self.index :: self.count])
        return [sample for sample in samples if sample.question.photo.digest in own]


class Items(BaseModel):
    count: int
    digest: str
    labels: str | None = None  # a digest of the categories, which change no record but split the figures
    benchmark: str | None = None
    trajectories: str | None = None  # a digest of the rollouts, if they were recorded elsewhere
    crops_assumed: bool = False  # the recordings do not show which results were images


class Manifest(BaseModel):
    """run.json. A folder resumes only with the same items, dialect, settings and model."""

    format_version: Annotated[int, INCIDENTAL] = FORMAT_VERSION
    model: dict[str, Any]
    data: Annotated[str | None, INDIRECT]  # where the items were read from
    items: Items
    settings: AuditSettings
    dialect: Dialect
    judge: dict[str, Any] | None = None
    sandbox: dict[str, Any] | None = None
    tools: dict[str, str] | None = Field(default=None, exclude_if=lambda own: not own)  # their digests
    step_skipped: Annotated[str | None, INDIRECT] = (
        None  # why the step level was asked for, and could not run
    )
    dialect_guessed: Annotated[bool, INDIRECT] = False  # none was given, and the model's is not known
    shard: Shard | None = None  # `items` are still those of the whole audit
    survey: SurveySettings | None = None  # if the run is a survey, and not an audit
    versions: Annotated[dict[str, str], INCIDENTAL] = {}

    @property
    def identity(self) -> Identity:
        """Before the model is loaded, its name is all that is known of it, and all that is compared."""
        parts = {name: Identity.of(getattr(self, name)) for name in ("items", "settings")}
        return Identity.of(
            self, model=Identity(self.model), judge=self.judge and Identity(self.judge), **parts
        )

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
    seeds: int = 1

    @classmethod
    def pooled(cls, folder: str | Path) -> Self:
        """An audit, or those in a folder of seeds as one, with a record for each item and seed."""
        if not (Path(folder) / SEEDS).exists():
            return cls.open(folder)
        runs = {seed: cls.open(Path(folder, f"seed-{seed}")) for seed in stored_seeds(Path(folder))}
        first, *others = (run.manifest for run in runs.values())
        for own in others:
            alike = own.model_copy(update={"items": first.items, "settings": first.settings})
            if changed := differences(first.identity, alike.identity):
                raise InputError(f"the seeds in {folder} are not of one audit: they differ in {changed[0]}")
        # Each seed shuffles the options in its own way.
        digest = "+".join(sorted({own.items.digest for own in (first, *others)}))
        items = first.items.model_copy(update={"count": first.items.count * len(runs), "digest": digest})
        every = [replace(r, seed=seed) for seed, run in runs.items() for r in (*run.records, *run.failures)]
        every.sort(key=lambda record: record.sample.id)
        shard = first.shard and first.shard.model_copy(update={"items": first.shard.items * len(runs)})
        manifest = first.model_copy(update={"items": items, "shard": shard})
        return cls(Path(folder), manifest, *_finished_and_failed(every), None, len(runs))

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
        usage = read_json(folder / "usage.json") if (folder / "usage.json").exists() else {}
        return cls(folder, manifest, *_finished_and_failed(ordered), usage.get("tokens"))

    def thresholds(self, **changed: float | None) -> Thresholds:
        given = {name: value for name, value in changed.items() if value is not None}
        with validating("bad threshold"):
            return Thresholds(**self.manifest.settings.thresholds.model_dump() | given)


def _finished_and_failed(records: Sequence[Record]) -> tuple[list[Record], list[Record]]:
    return [own for own in records if own.error is None], [own for own in records if own.error is not None]


def short_names(folders: Sequence[str | Path]) -> list[str]:
    """For each folder, the shortest end of its path that no other has. One given twice is numbered."""
    paths = [Path(os.path.normpath(Path(folder).absolute())).parts for folder in folders]
    names = []
    for index, parts in enumerate(paths):
        ends = (parts[-size:] for size in range(1, len(parts) + 1))
        end = next(end for end in ends if all(other[-len(end) :] != end for other in paths if other != parts))
        copy = paths[: index + 1].count(parts)
        names.append(Path(*end).as_posix() + f" ({copy})" * (copy > 1))
    return names


def stored_seeds(folder: Path) -> list[int]:
    stored = read_json(folder / SEEDS)
    check_version(stored, FORMAT_VERSION, folder / SEEDS)
    return list(stored["seeds"])


@contextmanager
def appending(folder: Path, manifest: Manifest) -> Iterator[Callable[[Record], None]]:
    """Start or resume a run as its only writer. Each record is on disk before the next is begun."""
    versions = {"veg-rl": __version__, "python": platform.python_version()}
    versions |= {name: version(name) for name in _LIBRARIES}
    content = manifest.model_dump(mode="json") | {"versions": manifest.versions or versions}
    with claim(folder, RUN, manifest.identity, content), (folder / "records.jsonl").open("a+b") as file:
        file.seek(0)
        file.truncate(sum(map(len, _whole_lines(file))))

        def append(record: Record) -> None:
            file.write(_line(record))
            file.flush()
            os.fsync(file.fileno())

        yield append


def rewrite(folder: Path, manifest: Manifest, records: Sequence[Record]) -> None:
    with locked(folder, "run"):
        write_text(folder / "records.jsonl", b"".join(map(_line, records)).decode())
        write_json(folder / "run.json", manifest.model_dump(mode="json"))


def _line(record: Record) -> bytes:
    left_out: dict[str, Any] = {"sample": {"columns", "good_crops"}, "own_calls": True, "seed": True}
    optional = "need", "other_answers", "metric", "votes"
    left_out["sample"] |= {name for name in optional if not getattr(record.sample, name)}
    left_out["arms"] = {name: {"grades"} for name, arm in record.arms.items() if not arm.grades}
    left_out |= {name: True for name in ("search", "training_step") if getattr(record, name) is None}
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


def accept_repairs(folder: Path, manifest: Manifest, samples: Sequence[Sample]) -> None:
    """Accept items that differ from the folder's only where they failed. Name a finished one that differs."""
    if not (folder / "run.json").exists() or manifest.shard:
        return
    stored = Run.of_any_kind(folder, surveyed=False)
    then, now = stored.manifest.items, manifest.items
    if then.digest == now.digest or then.count != now.count:
        return
    # A derived id changes with the image, so failed items are also matched by their path.
    failed = [record.sample for record in stored.failures]
    ids, paths = {s.id for s in failed}, set(map(_paths, failed))
    kept = [s for s in samples if s.id not in ids and _paths(s) not in paths]
    finished = [r.sample for r in stored.records if _paths(r.sample) in paths]
    current = {sample.id: fingerprint([sample]) for sample in samples}
    for record in stored.records:
        if current.get(record.sample.id) != fingerprint([record.sample]):
            raise InputError(
                f"{folder} holds another run, which differs in items.digest: its finished item "
                f"{record.sample.id!r} has changed or is gone; choose a new output folder"
            )
    if fingerprint([*kept, *finished, *failed]) != then.digest:
        return
    repaired = stored.manifest.model_copy(update={"items": now})
    if not differences(repaired.identity, manifest.identity):
        log.info("Only items that had failed have changed, so %s goes on with the new ones.", folder)
        rewrite(folder, repaired, stored.records)


def _paths(sample: Sample) -> tuple[str, ...]:
    return tuple(photo.path for photo in sample.question.photos)
