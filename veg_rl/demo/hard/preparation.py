"""A folder with the harder scenes and their starter."""

import logging
from pathlib import Path
from typing import Any

from veg_rl.agent.loading import load_dialect
from veg_rl.demo.folder import preparing, settings_for
from veg_rl.demo.from_scratch import teach_until_it_looks
from veg_rl.demo.hard.scenes import make_hard_scenes
from veg_rl.demo.scenes import write_items

log = logging.getLogger(__name__)

_HERE = Path(__file__).parent
_LESSON_SCENES, _TRAIN_SCENES, _TEST_SCENES, _DEVELOPMENT_SCENES = 4000, 1000, 500, 200


def hard_settings(folder: Path) -> dict[str, Any]:
    """The recipe's settings for the scenes and the starter that `prepare_hard` leaves in `folder`."""
    return settings_for(folder, _HERE / "recipe.yaml")


def prepare_hard(folder: Path, seed: int = 0) -> None:
    """Make `starter/`, `train.jsonl` and `test.jsonl` in `folder`, unless this seed's are there."""
    with preparing(folder / "hard.json", seed) as unfinished:
        if unfinished:
            _make(folder, seed)


def _make(folder: Path, seed: int) -> None:

    log.info("Drawing the harder scenes, and teaching their starter.")
    from veg_rl.demo.hard.starter import teach_hard_starter

    write_items(folder / "train.jsonl", make_hard_scenes(folder, "train", _TRAIN_SCENES, seed))
    # The scenes named `test` served to design the look branch, so others are held out.
    write_items(folder / "test.jsonl", make_hard_scenes(folder, "fresh", _TEST_SCENES, seed))
    lessons = make_hard_scenes(folder, "lesson", _LESSON_SCENES, seed)
    development = [
        scene.sample for scene in make_hard_scenes(folder, "development", _DEVELOPMENT_SCENES, seed)
    ]
    dialect = load_dialect(_HERE / "dialect.yaml")

    def teach(into: Path, own_seed: int) -> None:
        teach_hard_starter(into, lessons, dialect, own_seed)

    teach_until_it_looks(folder / "starter", teach, development, seed)
