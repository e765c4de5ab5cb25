"""The `veg-rl` command."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from veg_rl import __version__
from veg_rl.cli import flags
from veg_rl.cli.exits import run_command
from veg_rl.cli.flags import add_command, add_flags, add_json_flag, as_flags, given, show
from veg_rl.cli.gate import add_gate_commands
from veg_rl.cli.teach import add_teach_flags
from veg_rl.cli.verl import add_verl_command
from veg_rl.errors import InputError


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def main(argv: Sequence[str] | None = None) -> int:
    def command() -> int:
        parser = _parser()
        args, others = parser.parse_known_args(argv)
        if others and "other_flags" not in args:
            parser.error(f"unrecognized arguments: {' '.join(others)}")
        args.other_flags = others
        code: int = args.run(args)
        return code

    return run_command(command)


def _parser() -> ArgumentParser:
    parser = _Parser(prog="veg-rl", description="Audit whether a vision-language model uses its zoom tool.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    demo = add_command(commands, "demo", _demo, "audit, train and gate a small model, on the CPU")
    demo.add_argument("--out", metavar="DIR", required=True, help="a new folder for all that it makes")
    demo.add_argument("--seed", metavar="N", type=int, default=0)

    teach = commands.add_parser("teach", help="teach a model to call the tool", allow_abbrev=False)
    add_teach_flags(teach)

    audit = add_command(commands, "audit", _audit, "audit a model at the policy, trajectory and step levels")
    for title, section in flags.AUDIT.items():
        add_flags(audit.add_argument_group(title), section)
    audit.add_argument("--config", metavar="YAML", help="flag values; typed flags override them")
    flags.add_code_flags(audit)

    survey = add_command(commands, "survey", _survey, "find which items need a crop, and which crop")
    for title, section in flags.SURVEY.items():
        add_flags(survey.add_argument_group(title), section)
    survey.add_argument("--config", metavar="YAML", help="flag values; typed flags override them")
    flags.add_code_flags(survey)

    check = add_command(commands, "check", _check, "find out in seconds whether a set-up can be trusted")
    add_flags(check, flags.MODEL | flags.DIALECT)
    check.add_argument("--config", metavar="YAML", help="audit config; reads its model and dialect keys")
    check.add_argument("--show-context", action="store_true", help="print the exact context that is scored")

    report = add_command(commands, "report", _report, "summarise a run folder again, with no model")
    report.add_argument("folder", metavar="DIR")
    add_flags(report, flags.REPORT)
    report.add_argument("--sweep", action="store_true", help="also print the groups at other thresholds")

    compare = add_command(commands, "compare", _compare, "hold one audit or many against the first")
    compare.description = "With two runs it exits 0 only for `improved`. With more it prints one table."
    compare.add_argument("before", metavar="BEFORE")
    compare.add_argument("after", metavar="AFTER")
    compare.add_argument("more", metavar="RUN", nargs="*", default=[], help="further runs")
    flags.add_comparison_flags(compare)
    compare.add_argument("--page", metavar="FILE", help="the page of two runs (default: AFTER/compare.html)")
    add_flags(compare, flags.MOVED_IMAGES)

    curve = add_command(commands, "curve", _curve, "audit each checkpoint of a training, and draw the curves")
    curve.add_argument("training", metavar="TRAINING", help="the folder that holds checkpoint-N")
    for title, section in flags.CURVE.items():
        add_flags(curve.add_argument_group(title), section)
    flags.add_code_flags(curve)

    merge = add_command(commands, "merge", _merge, "put the shards of an audit or a survey together")
    merge.add_argument("shards", metavar="SHARD", nargs="+", help="each shard's run folder")
    merge.add_argument("--out", metavar="DIR", required=True, help="the whole run's folder")
    add_flags(merge, flags.MOVED_IMAGES)

    export = add_command(commands, "export", _export, "write a run or a comparison as tables and figures")
    export.add_argument("folders", metavar="DIR", nargs="+", help="a run, runs to compare, or a compare.json")
    export.add_argument("--out", metavar="DIR", help="needed for several runs (default: DIR/export)")
    add_flags(export.add_argument_group("for one run"), flags.THRESHOLDS)
    flags.add_comparison_flags(export.add_argument_group("for several runs"))

    add_gate_commands(commands.add_parser("gate", help="train, measure or serve a gate on useless calls"))
    add_verl_command(commands)

    add_json_flag(teach, audit, survey, check, report, compare, curve, merge)
    return parser


def _values(args: Namespace, *required: str, command: str = "audit") -> dict[str, Any]:
    """The --config file's values, overridden by the flags. Both go through the same parser."""
    from veg_rl.files import read_settings

    sections = flags.SURVEY if command == "survey" else flags.AUDIT
    names = [name for section in sections.values() for name in section]
    values = given(args, *names)
    if args.config:
        content = read_settings(Path(args.config), flags.text_flags(sections))
        if {"seed", "seeds"} & values.keys():  # either flag wins over both keys
            content = {key: value for key, value in content.items() if key not in ("seed", "seeds")}
        try:
            values = given(_parser().parse_args([command, *as_flags(content, names)]), *names) | values
        except InputError as error:
            raise InputError(f"{args.config}: {error}") from None
    if missing := [f"--{name}" for name in required if name not in values]:
        raise InputError(f"give {' and '.join(missing)}")
    return values


def _demo(args: Namespace) -> int:
    from veg_rl.demo import format_demo, run_demo

    result = run_demo(args.out, args.seed)
    print(f"Open {args.out}/compare.html. So small a model says nothing about large ones.\n")
    print(format_demo(result))
    return 0


def _audit(args: Namespace) -> int:
    from veg_rl.audit import format_spread, run_audit, run_seeds

    values = _values(args, "model")
    if not values.setdefault("data", values.get("trajectories")):
        raise InputError("give --data")
    out = values.setdefault("out", _default_out(values))
    if "seeds" in values and "seed" in values:
        raise InputError("give --seed or --seeds, not both")
    values |= given(args, "allow_code", "tools")
    if "seeds" in values:
        return show(args, run_seeds(**values), format_spread)
    return _show_summary(args, run_audit(**values), out)


def _survey(args: Namespace) -> int:
    from veg_rl.audit import run_survey

    values = _values(args, "model", "data", command="survey") | given(args, "allow_code", "tools")
    out = values.setdefault("out", _default_out(values, "-survey"))
    return _show_summary(args, run_survey(**values), out)


def _default_out(values: dict[str, Any], suffix: str = "") -> str:
    from veg_rl.agent.loading import short_name

    name = f"{short_name(values['model'])}-{Path(values['data'].replace(':', '/')).stem}{suffix}"
    return f"runs/{name}" + (f"/shard-{values['shard'].replace('/', '-of-')}" if "shard" in values else "")


def _check(args: Namespace) -> int:
    from veg_rl.audit import check, format_check

    values = _values(args, "model")
    result = check(**{name: value for name, value in values.items() if name in flags.MODEL | flags.DIALECT})
    show(args, result, lambda result: format_check(result, context=args.show_context))
    return 0 if result["ok"] else 1


def _report(args: Namespace) -> int:
    from veg_rl.audit import format_spread, report, report_seeds
    from veg_rl.audit.store.folder import SEEDS

    options = given(args, *flags.REPORT)
    if (Path(args.folder) / SEEDS).exists():
        return show(args, report_seeds(args.folder, **options), format_spread)
    return _show_summary(args, report(args.folder, **options), args.folder, sweep=args.sweep)


def _merge(args: Namespace) -> int:
    from veg_rl.audit import format_spread, merge

    result = merge(args.shards, args.out, **given(args, *flags.MOVED_IMAGES))
    return show(args, result, format_spread) if "seeds" in result else _show_summary(args, result, args.out)


def _export(args: Namespace) -> int:
    from veg_rl.audit import export

    source = args.folders if len(args.folders) > 1 else args.folders[0]
    print(*export(source, args.out, **given(args, *flags.THRESHOLDS, *flags.COMPARE, "names")), sep="\n")
    return 0


def _show_summary(args: Namespace, summary: dict[str, Any], folder: str, *, sweep: bool = False) -> int:
    from veg_rl.audit import format_summary, format_survey

    page = Path(folder) / "report.html"
    if summary.get("kind") == "survey":
        files = f"Report: {page}\nItems, with their needs and boxes: {page.with_name('items.jsonl')}"
        return show(args, summary, lambda summary: f"{format_survey(summary)}\n\n{files}")
    return show(args, summary, lambda summary: f"{format_summary(summary, sweep=sweep)}\n\nReport: {page}")


def _compare(args: Namespace) -> int:
    from veg_rl.audit import compare, format_comparison

    options = given(args, *flags.COMPARE, *flags.MOVED_IMAGES, "names")
    if args.more:
        many = compare(args.before, args.after, *args.more, page=args.page, **options)
        return show(args, many, format_comparison)
    page = args.page or (Path(args.after) / "compare.html" if os.access(args.after, os.W_OK) else None)
    comparison = compare(args.before, args.after, page=page, **options)
    show(args, comparison, lambda result: f"Page: {page}\n\n" * bool(page) + format_comparison(result))
    return 0 if comparison["verdict"] == "improved" else 1


def _curve(args: Namespace) -> int:
    from veg_rl.audit import format_comparison, run_curve

    values = given(
        args, *(name for section in flags.CURVE.values() for name in section), "allow_code", "tools"
    )
    drawn = Path(values.get("out") or Path(args.training, "curve"), "export", "curves.svg")
    curve = run_curve(args.training, **values)
    return show(args, curve, lambda curve: f"{format_comparison(curve)}\n\nCurves: {drawn}")
