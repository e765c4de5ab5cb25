"""Five kinds of scene on the demo's 3 x 3 grid. Only tiles and large dots show in the overview.

plain       One large dot. No crop is needed.
misleading  A large dot, and a tile with a smaller dot of another colour, which is the answer.
lookalike   Two or three tiles. One holds the dot, and the others a ring of any colour.
pair        Two tiles with two dots each. The colour that they share takes both crops.
trail       A tile points to an unmarked cell, which points to another, which holds the dot.
"""

import random
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from veg_rl.demo.scenes import CELLS, COLOURS, Scene, centre_of, ground, square
from veg_rl.files import make_folder
from veg_rl.images import Box, Photo
from veg_rl.nouns import Question, Sample
from veg_rl.seeds import seed_for

SHARES = {"plain": 0.25, "misleading": 0.15, "lookalike": 0.2, "pair": 0.2, "trail": 0.2}
QUESTIONS = dict.fromkeys(("plain", "misleading", "lookalike"), "What colour is the smallest dot?") | {
    "pair": "Which colour is on both tiles?",
    "trail": "What colour is the dot at the end of the trail?",
}
_PALE, _BLACK = (205, 205, 205), (0, 0, 0)
_TILE_RADIUS, _LARGE_RADIUS, _SMALL_RADIUS = 28, 25, 11
_SAMPLED = np.s_[4::8, 4::8]  # the pixels that the dialect's overview is made of


@dataclass(frozen=True)
class HardScene(Scene):
    """The sample's boxes are the cells that answering takes, in order."""

    prior: frozenset[str]  # the colours that the overview suggests
    clues: Mapping[Box, frozenset[str]]  # the colours that remain possible after seeing each clue's cell

    def candidates(self, seen: Collection[Box]) -> frozenset[str]:
        found = [colours for cell, colours in self.clues.items() if cell in seen]
        return frozenset.intersection(*found) if found else self.prior


def make_hard_scenes(folder: Path, name: str, count: int, seed: int) -> list[HardScene]:
    """Draw `count` scenes into `folder/scenes`. Sets of different names share no scene."""
    make_folder(folder / "scenes")
    paths = (folder / "scenes" / f"{name}-{index:04d}.png" for index in range(count))
    return [_make_scene(path, random.Random(seed_for(seed, "hard", path.stem))) for path in paths]


def _make_scene(path: Path, rng: random.Random) -> HardScene:
    (kind,) = rng.choices(list(SHARES), list(SHARES.values()))
    answer, *others = colours = rng.sample(list(COLOURS), len(COLOURS))
    cells = rng.sample(CELLS, 3)
    tiles = cells[: {"plain": 1, "trail": 1, "lookalike": rng.choice((2, 3))}.get(kind, 2)]
    needed = cells[: {"pair": 2, "trail": 3}.get(kind, 1)]
    prior, clues = frozenset(COLOURS), {needed[-1]: frozenset({answer})}

    image = ground(rng)
    draw = ImageDraw.Draw(image)
    for cell in tiles:
        square(draw, centre_of(cell), _TILE_RADIUS, _PALE)
    if kind in ("plain", "misleading"):
        large = answer if kind == "plain" else others[0]
        draw.circle(centre_of(tiles[-1]), _LARGE_RADIUS, COLOURS[large])
        prior = frozenset({large})
    overview = np.array(image)[_SAMPLED]

    if kind == "trail":
        _trail(draw, cells)
    if kind == "lookalike":
        for cell in tiles[1:]:
            draw.circle(centre_of(cell), 2 * _SMALL_RADIUS, outline=COLOURS[rng.choice(colours)], width=5)
    if kind == "pair":
        clues = {cell: frozenset({answer, other}) for cell, other in zip(tiles, others, strict=False)}
        for cell, two in clues.items():
            x, y = centre_of(cell)
            for side, colour in zip((-14, 14), rng.sample(sorted(two), 2), strict=True):
                draw.circle((x + side, y), _SMALL_RADIUS, COLOURS[colour])
    elif kind != "plain":
        draw.circle([at + rng.randint(-4, 4) for at in centre_of(needed[-1])], _SMALL_RADIUS, COLOURS[answer])

    # A trained model can read even a one-pixel dot, so restore the pixels that the overview samples.
    pixels = np.array(image)
    pixels[_SAMPLED] = overview
    Image.fromarray(pixels).save(path, compress_level=1)

    question = Question(Photo.open(path), QUESTIONS[kind], tuple(rng.sample(colours, len(colours))))
    sample = Sample(
        path.stem, question, question.letters[question.options.index(answer)], tuple(needed), kind
    )
    return HardScene(sample, tuple(tiles), prior, clues)


def _trail(draw: ImageDraw.ImageDraw, cells: Sequence[Box]) -> None:
    """Each tile but the last is a map of the grid, with a mark where the next one is."""
    for cell in cells:
        square(draw, centre_of(cell), _TILE_RADIUS, _PALE)
    for cell, following in pairwise(cells):
        row, column = divmod(CELLS.index(following), 3)
        x, y = centre_of(cell)
        square(draw, (x + 19 * (column - 1), y + 19 * (row - 1)), 8, _BLACK)
