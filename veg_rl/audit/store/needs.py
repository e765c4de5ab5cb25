"""`needs.json` in an audit's folder: what a survey found of its items. No record depends on it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter

from veg_rl.files import check_version, read_json, validating, write_json
from veg_rl.images import Box
from veg_rl.nouns import Need, Sample

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Finding:
    need: Need
    crops: tuple[Box, ...] = ()  # those that help, best first
    image: int = 0  # which of the question's images they lie in


_FINDINGS = TypeAdapter(dict[str, Finding])


def write_needs(folder: Path, needs: Mapping[str, Finding]) -> None:
    items = _FINDINGS.dump_python(dict(sorted(needs.items())), mode="json")
    write_json(folder / "needs.json", {"format_version": FORMAT_VERSION, "items": items})


def read_needs(folder: Path) -> dict[str, Finding]:
    """By the items' ids. It is empty if the audit was given no survey."""
    if not (path := folder / "needs.json").exists():
        return {}
    check_version(content := read_json(path), FORMAT_VERSION, path)
    with validating(path):
        return _FINDINGS.validate_python(content.get("items"))


def with_need(sample: Sample, needs: Mapping[str, Finding]) -> Sample:
    """An item's own boxes are kept, for they say more exactly where the evidence is."""
    if (found := needs.get(sample.id)) is None:
        return sample
    if sample.boxes or sample.answer_boxes:
        return replace(sample, need=found.need)
    return replace(sample, need=found.need, good_crops=found.crops, box_image=found.image)
