"""Datasets on the Hugging Face hub. The files that are needed are downloaded, then read as local ones."""

import glob
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from veg_rl.data.benchmarks import VISUALPROBE_LEVELS
from veg_rl.data.conversations import spelled_out
from veg_rl.data.folders import SHARD, tables_at
from veg_rl.data.formats import READERS, read_rows
from veg_rl.data.image_cells import image_cells, is_path
from veg_rl.data.layouts import box_file, image_places
from veg_rl.data.rows import File, Row
from veg_rl.data.tally import LeftOut, Tally
from veg_rl.data.training import DEEPEYES_FILES, MINI_O3_FOLDERS, is_training, read_training
from veg_rl.errors import InputError, brief

_MOST_PATTERNS = 2000  # each is tried on every file of the dataset, so past this whole folders are fetched


class Copy(NamedTuple):
    benchmark: str
    repository: str
    table: str  # a pattern for its file, or for the first of its shards
    split: str
    config: str | None = None  # if the repository holds other benchmarks too


# What a benchmark's name stands for.
OFFICIAL = (
    Copy("vstar", "craigwu/vstar_bench", "test_questions.jsonl", "test"),
    Copy("hrbench-4k", "DreamMr/HR-Bench", "hr_bench_4k.parquet", "hrbench_4k"),
    Copy("hrbench-8k", "DreamMr/HR-Bench", "hr_bench_8k.parquet", "hrbench_8k"),
    *(
        Copy("visualprobe", f"Mini-o3/VisualProbe_{n.title()}", "val.json", "validation")
        for n in VISUALPROBE_LEVELS
    ),
    Copy(
        "mme-realworld-lite",
        "yifanzhang114/MME-RealWorld-lite-lmms-eval",
        "data/train-00000-of-*.parquet",
        "train",
    ),
    Copy("zoombench", "inclusionAI/ZoomBench", "data/test.parquet", "test"),
    Copy("treebench", "HaochenWang/TreeBench", "TreeBench.tsv", "train"),
    Copy("docvqa", "lmms-lab/DocVQA", "DocVQA/validation-00000-of-*.parquet", "validation", "DocVQA"),
    Copy("textvqa", "lmms-lab/textvqa", "data/validation-00000-of-*.parquet", "validation"),
    Copy("chartqa", "lmms-lab/ChartQA", "data/test-00000-of-*.parquet", "test"),
)
OTHERS = (
    Copy("vstar", "lmms-lab/vstar-bench", "data/test-00000-of-*.parquet", "test"),
    Copy("vstar", "lmms-lab-encoder/vstar-bench", "data/test-00000-of-*.parquet", "test"),
    Copy("vstar", "xjtupanda/VStar_Bench", "VStarBench.tsv", "test"),
    Copy("vstar", "JasperHaozhe/VStar-EvalData-PixelReasoner", "vstar.parquet", "test"),
    Copy("mme-realworld-lite", "yifanzhang114/MME-RealWorld-Lite", "data.zip", "train"),
)
# The tables of the training sets, which `datasets` may miss among their images.
TRAINING = {
    "ChenShawn/DeepEyes-Datasets-47k": DEEPEYES_FILES,
    "TIGER-Lab/PixelReasoner-RL-Data": ("release.parquet",),
    **{f"Mini-o3/{folder}": ("train.json",) for folder in MINI_O3_FOLDERS},
}


class HubTable(NamedTuple):
    repository: str
    pattern: str

    def fetch(self) -> Iterator["Fetched"]:
        """The table, then each further shard when it is asked for."""
        first = self._file(self.pattern)
        yield first
        shard = SHARD.search(first.name) if "*" in self.pattern else None
        for number in range(1, int(shard[2]) if shard else 0):
            yield self._file(self.pattern.replace("-00000-", f"-{number:05d}-"))

    def _file(self, pattern: str) -> "Fetched":
        folder = download(self.repository, [pattern])
        found = sorted(folder.glob(pattern))
        if not found:
            problem = f"the dataset {self.repository} has no file {pattern}"
            raise InputError(f"{problem}; give a local copy instead")
        return Fetched(self.repository, folder, found[0].relative_to(folder).as_posix())


class Fetched(NamedTuple):
    repository: str
    folder: Path
    name: str

    def tables(self, images: bool, limit: int | None) -> list[File]:
        """The local tables, after downloading the files that the first `limit` rows name."""
        wanted = set()
        if images and not self.name.endswith(".zip"):
            with suppress(InputError):  # loading will meet it again, and say in which row
                for row in islice(_items(self.folder / self.name), limit):
                    paths = [c for c in image_cells(row).cells if isinstance(c, str) and is_path(c)]
                    if not paths:
                        break
                    for path in paths:
                        wanted |= {*image_places(row, path), box_file(row, path) or path}
        inside = PurePosixPath(self.name).parent
        names = {f"{name.partition('.zip/')[0]}.zip" if ".zip/" in name else name for name in wanted}
        patterns = {glob.escape(str(inside / name)) for name in names}
        if len(patterns) > _MOST_PATTERNS:
            patterns = {p if p.endswith(".zip") else str(PurePosixPath(p).with_name("*")) for p in patterns}
        folder = download(self.repository, [glob.escape(self.name), *patterns]) if patterns else self.folder
        return tables_at(folder / self.name, None)


def _items(table: File) -> Iterator[Row]:
    for row in read_rows(table):
        with suppress(LeftOut):
            plain = row if is_training(row) else spelled_out(row)
            if not is_training(plain) or read_training(plain, Tally()):
                yield plain


def find_tables(repository: str, config: str | None, split: str | None) -> list[HubTable]:
    """The files of a split, as `datasets` assigns them. Its readers would alter cells like `None` or 1.50."""
    with _asking(repository):
        files = _builder(repository, config).config.data_files or {}
    if split is None and (len(files) == 1 or "test" in files):
        split = "test" if "test" in files else next(iter(files))
    if split not in files:
        raise InputError(
            f"choose a split, as {repository}:SPLIT or {repository}:CONFIG:SPLIT, "
            f"from {', '.join(map(str, files))}"
        )
    # Each is hf://datasets/OWNER/NAME@REVISION/PATH.
    names = [url.split("/", 5)[-1] for url in files[split] if "::" not in url]
    tables = [name for name in names if PurePosixPath(name).suffix.lower() in READERS]
    if not tables:
        raise InputError(f"the split {split} of {repository} has no JSON, CSV, TSV or Parquet file")
    return [HubTable(repository, glob.escape(name)) for name in tables]


def download(repository: str, patterns: Sequence[str]) -> Path:
    """The folder of the hub's cache that now holds the matching files."""
    from huggingface_hub import snapshot_download

    with _asking(repository):
        return Path(snapshot_download(repository, repo_type="dataset", allow_patterns=list(patterns)))


def _builder(repository: str, config: str | None) -> Any:
    import datasets

    return datasets.load_dataset_builder(repository, config)


@contextmanager
def _asking(repository: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # of the hub's client, its HTTP library or `datasets`, with no common base
        cause = " ".join(str(error).split())[:300] or brief(error)
        raise InputError(
            f"cannot get the dataset {repository} from the hub, and no such path exists: {cause}"
        ) from None
