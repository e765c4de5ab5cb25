"""`check`: can a set-up be trusted, before hours are spent on it?"""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from PIL import Image, ImageDraw

from veg_rl.audit.preflight.checks import CheckResult, SetupChecks, example, image_limit
from veg_rl.audit.render.tables import blocks, paragraphs
from veg_rl.audit.store.folder import FORMAT_VERSION
from veg_rl.backends.remote.backend import RemoteBackend
from veg_rl.images import Box, Photo, Size
from veg_rl.models.model import Model, Source
from veg_rl.nouns import Question
from veg_rl.settings.audit import DialectChoice
from veg_rl.settings.fields import sort_keywords

_COLOURS = ("red", "green", "blue", "yellow")
_SMALL, _LARGE = Size(896, 672), Size(2240, 1568)  # the second is of V*'s size


def check(model: Source | Model, **options: Any) -> dict[str, Any]:
    """Try a model on a drawn picture. `ok` is False only if a fault is proven.

    Other keywords are those of `run_audit` that shape the model or the dialect.
    """
    options, changes = sort_keywords(options, Model, DialectChoice)
    with Model.of(model, **options).closed_after(unless=model) as subject, TemporaryDirectory() as folder:
        chosen = subject.chosen_dialect(DialectChoice(**changes))
        size = _LARGE if chosen.call.counts_shown_pixels else _SMALL
        question, patches = picture(Path(folder) / "patches.png", size)
        backend = subject.backend(chosen, example(chosen, question, called=False))
        checks = SetupChecks(backend, chosen, question)
        results = list(checks.of_the_context())
        arrives = results[0].result != "fault"
        if arrives:
            results += checks.of_the_scores(patches)
        if results[0].result == "unverified" and results[-2].result == "pass":
            results[0] = CheckResult(results[0].name, "pass", "the scores depend on it")
        if arrives and isinstance(backend, RemoteBackend):
            results.append(image_limit(backend, chosen, question, chosen.limits.max_calls))
        return {
            "format_version": FORMAT_VERSION,
            "ok": all(each.result != "fault" for each in results),
            "model": backend.describe(),
            "dialect": chosen.name,
            "checks": [asdict(each) for each in results],
            "context": checks.context() if arrives else None,
        }


def picture(path: Path, size: Size) -> tuple[Question, list[Box]]:
    """Four patches of colour along the diagonal, each the size of the crop that the checks make."""
    width, height = size.width // 4, size.height // 4
    patches = [Box(i * width, i * height, (i + 1) * width, (i + 1) * height) for i in range(4)]
    image = Image.new("RGB", size, "white")
    for patch, colour in zip(patches, _COLOURS, strict=True):
        image.paste(colour, patch)
        centre = (patch.x1 + patch.x2) / 2, (patch.y1 + patch.y2) / 2
        ImageDraw.Draw(image).text(centre, colour, "black", anchor="mm", font_size=height // 4)
    image.save(path)
    return Question(Photo.open(path), "Which colour fills the last image?", _COLOURS), patches


def format_check(result: Mapping[str, Any], *, context: bool = False) -> str:
    model, checks = result["model"], result["checks"]
    backend = model.get("backend", "your backend")
    title = f"{model['name']} through {backend}, in the dialect {result['dialect']}"
    lines = "\n".join(paragraphs([f"{c['name']}: {c['detail']}."], f"{c['result']:<12}") for c in checks)
    unverified = sum(each["result"] == "unverified" for each in checks)
    doubt = f", but {unverified} of {len(checks)} checks could not be verified" if unverified else ""
    verdict = f"No fault was found{doubt}." if result["ok"] else "An audit of this set-up would mislead."
    return blocks(title, lines, context and result["context"], verdict)
