"""The command line of `recipes/grpo_veg.py`."""

from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path

from veg_rl.cli.exits import run_command


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(lambda: _train(argv))


def _train(argv: Sequence[str] | None) -> int:
    from torch import distributed

    from veg_rl.audit import format_comparison
    from veg_rl.demo.pipeline import demo_settings, prepare
    from veg_rl.rewards.common.flags import read_config
    from veg_rl.rewards.recipe.flags import KINDS, parse_settings
    from veg_rl.rewards.recipe.stages import run_recipe

    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config", type=Path)
    known, flags = parser.parse_known_args(argv)
    settings = read_config(known.config, KINDS) if known.config else {}
    recipe, training, model = parse_settings(flags, settings)

    if model.model_name_or_path is None and recipe.dataset_name is None:
        folder = Path(training.output_dir) / "demo"
        recipe, training, model = parse_settings(flags, demo_settings(folder) | settings)
        with training.main_process_first(local=False):
            prepare(folder, training.seed)

    if comparison := run_recipe(recipe, training, model):
        print(format_comparison(comparison))
    if distributed.is_available() and distributed.is_initialized():
        distributed.destroy_process_group()
    return 0


if __name__ == "__main__":  # an installed package has no recipes/
    raise SystemExit(main())
