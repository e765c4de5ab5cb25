"""A folder with one seed's scenes and starter."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from veg_rl.agent.loading import REMEMBERED
from veg_rl.claims import Identity, Kind, claim, holding
from veg_rl.errors import InputError
from veg_rl.files import read_yaml


@contextmanager
def preparing(marker: Path, seed: int) -> Iterator[bool]:
    """Claim the marker's folder, and yield whether its starter is still to be made."""
    if not 0 <= seed < 2**32:
        raise InputError(f"the seed must be from 0 to {2**32 - 1}, not {seed}")
    with claim(marker.parent, Kind("demo", marker.name, holding("[!.]*")), Identity(seed=seed), wait=True):
        yield not (marker.parent / "starter" / REMEMBERED).exists()  # that file is written last


def settings_for(folder: Path, recipe: Path) -> dict[str, Any]:
    return read_yaml(recipe) | {
        "model_name_or_path": str(folder / "starter"),
        "dataset_name": str(folder / "train.jsonl"),
        "audit_dataset": str(folder / "test.jsonl"),
    }
