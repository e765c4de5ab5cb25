"""`merge`: from the shards of one audit or survey to the run folder that one machine would have left."""

import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from veg_rl.audit.runs.reporting import report
from veg_rl.audit.runs.series import write_seeds
from veg_rl.audit.store.folder import SEEDS, Manifest, Run, appending, stored_seeds, write_usage
from veg_rl.audit.store.needs import read_needs, write_needs
from veg_rl.claims import differences
from veg_rl.errors import InputError
from veg_rl.files import check_writable


def merge(
    shards: Sequence[str | Path], out: str | Path, *, image_root: str | Path | None = None
) -> dict[str, Any]:
    """Return what `summary.json` holds, or `seeds.json` if the shards are of several seeds.

    The shards are left as they are. Merging again adds what they have finished since.
    """
    out = Path(out)
    folders = [Path(shard) for shard in shards if Path(shard).resolve() != out.resolve()]
    check_writable(out)
    if not folders:
        raise InputError("give the shards' folders, and another one for the merged run")
    if (folders[0] / SEEDS).exists():
        seeds = stored_seeds(folders[0])
        names = [f"seed-{seed}" for seed in seeds]
        summaries = [merge([f / name for f in folders], out / name, image_root=image_root) for name in names]
        return write_seeds(out, seeds, summaries)

    runs = [Run.of_any_kind(folder, surveyed=False) for folder in folders]
    with appending(out, _whole(runs)) as append:
        merged = Run.of_any_kind(out, surveyed=False)
        done = {record.sample.id for record in merged.records}
        for run in runs:
            if (run.folder / "images").is_dir():
                shutil.copytree(run.folder / "images", out / "images", dirs_exist_ok=True)
            for record in (*run.records, *run.failures):
                if record.sample.id not in done and record not in merged.failures:
                    append(record)
        write_usage(out, [run.usage for run in runs])
        if needs := {name: need for run in runs for name, need in read_needs(run.folder).items()}:
            write_needs(out, needs)
    return report(out, image_root=image_root)


def _whole(runs: Sequence[Run]) -> Manifest:
    """The manifest of the whole audit, after checking that the runs are all of its shards."""
    first = runs[0]
    count = first.manifest.shard.count if first.manifest.shard else 0
    given: Counter[int] = Counter()
    for run in runs:
        if (shard := run.manifest.shard) is None:
            raise InputError(f"{run.folder} is a whole run, not a shard")
        ours, theirs = (each.manifest.identity.without("shard") for each in (first, run))
        if changed := differences(ours, theirs) + ["the number of shards"] * (shard.count != count):
            folders = f"{first.folder} and {run.folder}"
            raise InputError(f"{folders} are of two audits, which differ in {changed[0]}")
        given[shard.index] += 1
    twice = [index for index, times in given.items() if times > 1]
    missing = [index for index in range(count) if index not in given]
    for problem, indices in (("given twice", twice), ("missing", missing)):
        if indices:
            raise InputError(f"{problem}: shard {', '.join(f'{index}/{count}' for index in indices)}")
    return first.manifest.model_copy(update={"shard": None})
