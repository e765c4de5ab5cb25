"""Scanned receipts: from a SmolVLM that crops at random to one that aims, with no boxes.

    git clone https://github.com/zzzDavid/ICDAR-2019-SROIE sroie
    python recipes/receipts.py --data sroie --out runs/receipts-short --short

The same command again resumes. See docs/training.md.
"""

from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Sequence
from pathlib import Path

from veg_rl.cli.exits import run_command


def main(argv: Sequence[str] | None = None) -> int:
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("--data", metavar="DIR", type=Path, required=True, help="a clone of the repository")
    parser.add_argument("--out", metavar="DIR", type=Path, required=True, help="for all that it makes")
    parser.add_argument("--seed", metavar="N", type=int, default=0)
    parser.add_argument("--short", action="store_true", help="only the recipe, smaller and with one seed")
    parser.add_argument("--dev", action="store_true", help="audit the development split, to choose settings")
    parser.add_argument("--config", metavar="YAML", type=Path, help="changes to recipes/sroie/settings.yaml")
    args = parser.parse_args(argv)

    def command() -> int:
        from sroie.stages import Stages

        stages = Stages.of(args.data, args.out, args.seed, args.config, short=args.short, dev=args.dev)
        print(stages.run())
        return 0

    return run_command(command)


if __name__ == "__main__":
    raise SystemExit(main())
