"""Items as rows of verl's Parquet files, and back."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import TypeAdapter

from veg_rl.audit.store.workload import Workload
from veg_rl.claims import Identity, Kind, claim, holding
from veg_rl.data import fingerprint, split_by_image
from veg_rl.data.items import as_row, check_held_out
from veg_rl.errors import InputError
from veg_rl.files import check_version, check_writable, validating, write_text
from veg_rl.metrics import Metric
from veg_rl.nouns import Sample
from veg_rl.settings.audit import AuditSettings
from veg_rl.settings.fields import check_keywords
from veg_rl.settings.training import VerlItems

FORMAT_VERSION = 1
_ITEMS = Kind("set of items", "to-verl.json", holding("train.parquet", "held_out.*"))
_SAMPLE = TypeAdapter(Sample)


def write_items(
    data: str | Path,
    out: str | Path,
    *,
    held_out: str | Path | None = None,
    held_out_share: float = VerlItems.held_out_share,
    image_root: str | Path | None = None,
    encoding: str | None = None,
    metric: Metric | None = None,
    seed: int = VerlItems.seed,
) -> dict[str, int]:
    """Write the training and held-out items, split as the recipe splits them. Returns each file's rows."""
    check_keywords(VerlItems, held_out_share=held_out_share)
    check_writable(out := Path(out))

    def load(source: str | Path) -> list[Sample]:
        settings = AuditSettings(seed=seed)
        return list(Workload.load(source, settings, image_root, None, None, encoding, metric).samples)

    items = load(data)
    items, others = (items, load(held_out)) if held_out else split_by_image(items, held_out_share, seed)
    check_held_out(items, others)
    with claim(out, _ITEMS, Identity(train=fingerprint(items), held_out=fingerprint(others))):
        for name, samples in (("train", items), ("held_out", others)):
            rows = [_row(sample, index, name) for index, sample in enumerate(samples)]
            pq.write_table(pa.Table.from_pylist(rows), out / f"{name}.parquet")
        write_text(out / "held_out.jsonl", "".join(json.dumps(as_row(sample)) + "\n" for sample in others))
    counts = {"train.parquet": len(items), "held_out.parquet": len(others), "held_out.jsonl": len(others)}
    return {str(out / name): count for name, count in counts.items()}


def read_item(row: Mapping[str, Any]) -> tuple[Sample, bool]:
    """The row's item, and whether it is held out."""
    own = (row.get("extra_info") or {}).get("veg")
    if not isinstance(own, Mapping):
        raise InputError("a row of verl's data has no extra_info.veg; write the files with `veg-rl to-verl`")
    where = f"row {row['extra_info'].get('index')} of verl's data"
    check_version(own, FORMAT_VERSION, Path(where))
    with validating(where):
        return _SAMPLE.validate_json(own["item"]), row["extra_info"].get("split") == "held_out"


def _row(sample: Sample, index: int, split: str) -> dict[str, Any]:
    """The loop reads only `extra_info`. verl's dataset and logs need the rest."""
    question = sample.question
    options = (f"{letter}. {text}" for letter, text in zip(question.letters, question.options, strict=True))
    text = re.sub(r"<(image|video|audio)>", r"[\1]", "\n".join([question.text, *options]))  # verl's markers
    item = _SAMPLE.dump_json(sample, exclude={"columns"}).decode()
    return {
        "data_source": "veg",
        "prompt": [{"role": "user", "content": "<image>" * len(question.photos) + text}],
        "images": [photo.path for photo in question.photos],
        "reward_model": {"style": "rule", "ground_truth": sample.answer},
        "extra_info": {
            "index": index,
            "split": split,
            "veg": {"format_version": FORMAT_VERSION, "item": item},
        },
    }
