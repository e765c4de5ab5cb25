"""The command lines of `recipes/audit_paper.py` and `recipes/reward_study.py`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from veg_rl.cli.exits import add_json_flag, run_command, show
from veg_rl.errors import InputError

_HARD_SEEDS = (3, 4)  # of the two starters and their scenes; the settings were chosen on others


def paper(default: Path, argv: Sequence[str] | None = None) -> int:
    parser = ArgumentParser(description="Audit models by benchmarks, and print the paper's tables.")
    parser.add_argument("--config", metavar="YAML", type=Path, default=default, help="default: %(default)s")
    parser.add_argument("--allow-code", action="store_true", help="run the models' Python, in a sandbox")
    parser.add_argument("--tables-only", action="store_true", help="tabulate the runs that are there")
    add_json_flag(parser)
    args = parser.parse_args(argv)

    def command() -> int:
        from veg_rl.audit import format_paper, run_paper

        tables = run_paper(args.config, allow_code=args.allow_code, run=not args.tables_only)
        show(args, tables, format_paper)
        return 1 if tables["failures"] else 0

    return run_command(command)


def study(default: Path, argv: Sequence[str] | None = None) -> int:
    parser = ArgumentParser(
        description="Train one model on the same data with each reward, and compare the results.",
        epilog="Any flag of recipes/grpo_veg.py applies to every arm that does not set it. With neither "
        "--model_name_or_path nor --dataset_name, the study makes its own scenes and two small starters.",
        allow_abbrev=False,
    )
    parser.add_argument("--config", metavar="YAML", type=Path, default=default, help="default: %(default)s")
    parser.add_argument("--output_dir", metavar="DIR", help="default: the YAML's")
    parser.add_argument("--seeds", metavar="N", type=int, nargs="+", help="default: the YAML's")
    parser.add_argument("--arms", metavar="NAME", nargs="+", help="run only these")
    parser.add_argument("--hard_category", metavar="NAME", help="the category of items to report apart")
    parser.add_argument("--tables-only", action="store_true", help="tabulate the runs that are there")
    add_json_flag(parser)
    args, flags = parser.parse_known_args(argv)

    def command() -> int:
        from veg_rl.study import format_study

        results = _study(args, flags)
        return show(args, results, format_study) if results else 0

    return run_command(command)


def _study(args: Namespace, flags: list[str]) -> dict[str, Any] | None:
    from veg_rl.demo.hard import hard_settings, prepare_hard
    from veg_rl.study import Plan, report_study, run_study

    chosen = {name: getattr(args, name) for name in ("output_dir", "seeds", "hard_category")}
    plan = Plan.load(args.config, flags=flags or None, **chosen)
    if args.tables_only:
        return report_study(plan.output_dir, plan.hard_category)
    recipe, _, model = plan.settings_of(next(iter(plan.arms)), plan.seeds[0])
    if model.model_name_or_path and recipe.dataset_name:
        return run_study(plan, args.arms)
    if model.model_name_or_path or recipe.dataset_name:
        raise InputError("give both model_name_or_path and dataset_name, or neither")
    folders = [plan.output_dir / f"hard-{seed}.scenes" for seed in _HARD_SEEDS]  # no arm's name has a dot
    starters = [hard_settings(folder) | plan.settings for folder in folders]
    plan = plan.model_copy(update={"starters": starters, "hard_category": plan.hard_category or "trail"})

    def prepare() -> None:
        for index in sorted(set(map(plan.starter_of, plan.seeds))):
            prepare_hard(folders[index], _HARD_SEEDS[index])

    return run_study(plan, args.arms, prepare)
