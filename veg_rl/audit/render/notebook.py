"""One diagnosis as HTML for a notebook: no script, no style sheet, and every picture inline."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image, ImageDraw

from veg_rl.audit.levels.probe import Counterfactual
from veg_rl.audit.levels.veg import Diagnosis
from veg_rl.audit.render.tables import GAP, SHORT_NAMES
from veg_rl.errors import InputError
from veg_rl.images import Photo, Size, View, photo_of
from veg_rl.nouns import Call

_TEMPLATES = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
_TEMPLATES.filters["gap"] = lambda value: str(GAP(value))
# Okabe and Ito's colours, which readers with a colour deficiency can tell apart.
_COLOURS = ("#d55e00", "#0072b2", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_IMAGE, _ONE_OF_MANY, _CROP = 420, 210, 120  # pixels on the longer side
_LABEL = 16


def as_html(diagnosis: Diagnosis, files: Mapping[Photo, bytes], warnings: Sequence[str]) -> str:
    """`files` holds the content of the photos whose files no longer exist."""
    question, calls = diagnosis.sample.question, diagnosis.trajectory.calls
    coloured = list(zip(calls, cycle(_COLOURS)))
    with TemporaryDirectory(prefix="veg-rl-") as folder:
        pictures = _Pictures({photo: photo_of(content, Path(folder)) for photo, content in files.items()})
        side = _IMAGE if len(question.photos) == 1 else _ONE_OF_MANY
        rows = zip(coloured, diagnosis.steps, diagnosis.evidence.counterfactuals, strict=True)
        return _TEMPLATES.get_template("notebook.html.jinja").render(
            diagnosis=diagnosis,
            group=SHORT_NAMES[diagnosis.group],
            warnings=warnings,
            images=[pictures.with_boxes(photo, side, coloured) for photo in question.photos],
            rows=[
                {
                    "call": call,
                    "colour": colour,
                    "step": step,
                    "real": pictures.result(call, step.after),
                    "swaps": [
                        pictures.result(
                            swap, swap.reading.gap(diagnosis.sample.gold) if swap.reading else None
                        )
                        for swap in swaps
                    ],
                }
                for (call, colour), step, swaps in rows
            ],
        )


@dataclass(frozen=True)
class _Pictures:
    """Each picture is a data URL, or None if its file is gone or has changed."""

    restored: Mapping[Photo, Photo]

    def with_boxes(self, photo: Photo, side: int, calls: Sequence[tuple[Call, str]]) -> str | None:
        if (image := self._render(View(photo, photo.box, photo.size), side)) is None:
            return None
        draw = ImageDraw.Draw(image)
        for number, (call, colour) in enumerate(calls, 1):
            for view in call.views if call.box else ():
                if view.photo.digest == photo.digest:
                    x1, y1, x2, y2 = view.box.rescaled(photo.size, Size(*image.size))
                    draw.rectangle((x1, y1, x2 - 1, y2 - 1), outline=colour, width=3)
                    # A repeated box gets its label beside the earlier ones.
                    x1 += _LABEL * sum(view in earlier.views for earlier, _ in calls[: number - 1])
                    top = y1 - _LABEL if y1 >= _LABEL else y1
                    draw.rectangle((x1, top, x1 + _LABEL - 1, top + _LABEL - 1), colour)
                    centre = x1 + _LABEL / 2, top + _LABEL / 2
                    draw.text(centre, str(number), "white", anchor="mm", font_size=_LABEL - 3)
        return _data_url(image)

    def result(self, of: Call | Counterfactual, gap: float | None) -> dict[str, Any]:
        """What a tool returned. Beside a text stands the crop that it was read from."""
        images = (self._render(view, _CROP) for view in of.returned or of.views)
        return {"pictures": [image and _data_url(image) for image in images], "text": of.printed, "gap": gap}

    def _render(self, view: View, side: int) -> Image.Image | None:
        """With no more detail than the model got, which is why it is scaled after it is rendered."""
        source = view.made or view.photo
        try:
            if (found := self.restored.get(source) or Photo.open(source.path)).digest != source.digest:
                return None
            image = replace(view, photo=found, made=view.made and found).render()
        except InputError:
            return None
        width, height = (max(1, round(own * side / max(image.size))) for own in image.size)
        enlarged = max(image.size) < side
        return image.resize(
            (width, height), Image.Resampling.NEAREST if enlarged else Image.Resampling.LANCZOS
        )


def _data_url(image: Image.Image) -> str:
    image.save(file := io.BytesIO(), "JPEG", quality=90, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getbuffer()).decode()}"
