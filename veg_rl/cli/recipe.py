"""The command line of `recipes/grpo_veg.py`."""

import sys
from collections.abc import Sequence
from pathlib import Path

from veg_rl.cli.exits import run_command
from veg_rl.cli.flags import RECIPE
from veg_rl.files import read_yaml
from veg_rl.settings.fields import Parser, pick, take_flags
from veg_rl.settings.training import (
    RecipeConfig,
    RewardSettings,
    TrainerSettings,
    refuse_unsupported,
    refuse_unsupported_flags,
)

_DESCRIPTION = (
    "Audit a model, survey its items, teach the aim, train with the VEG reward in GRPO, and audit again. "
    "With neither a model nor data, it trains the demo's starter."
)
_THE_REST = (
    "The other fields of TRL's GRPOConfig and ModelConfig are flags too: see "
    "https://huggingface.co/docs/trl/grpo_trainer. One that would have no effect here is refused."
)


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(lambda: _train(argv))


def _train(argv: Sequence[str] | None) -> int:
    config, flags = _read_lightly(sys.argv[1:] if argv is None else argv)
    from veg_rl.audit import format_comparison
    from veg_rl.demo.pipeline import demo_settings, prepare
    from veg_rl.rewards.common.flags import read_config
    from veg_rl.rewards.common.sharding import leave_the_group
    from veg_rl.rewards.recipe.stages import KINDS, parse_settings, run_recipe

    settings = read_config(config, KINDS) if config else {}
    recipe, training, model = parse_settings(flags, settings)

    if model.model_name_or_path is None and recipe.dataset_name is None:
        folder = Path(training.output_dir) / "demo"
        recipe, training, model = parse_settings(flags, demo_settings(folder) | settings)
        with training.main_process_first(local=False):
            prepare(folder, training.seed)

    if comparison := run_recipe(recipe, training, model):
        print(format_comparison(comparison))
    leave_the_group()
    return 0


def _read_lightly(words: Sequence[str]) -> tuple[Path | None, list[str]]:
    """Answer `--help`, and refuse what is known to be wrong, before torch and TRL take seconds to import."""
    usage = "%(prog)s --model_name_or_path MODEL --dataset_name ITEMS [flags]"
    parser = Parser(usage=usage, description=_DESCRIPTION, epilog=_THE_REST, allow_abbrev=False)
    parser.add_argument(
        "--config", metavar="YAML", type=Path, help="Values of flags. Typed flags override them."
    )
    if {"-h", "--help"} & {*words}:
        RECIPE.add_to(parser)
    known, flags = parser.parse_known_args(words)
    take_flags([*pick(RecipeConfig), *pick(RewardSettings), *pick(TrainerSettings)], flags)
    refuse_unsupported_flags(flags)
    refuse_unsupported(read_yaml(known.config) if known.config else {})
    return known.config, flags


if __name__ == "__main__":  # an installed package has no recipes/
    raise SystemExit(main())
