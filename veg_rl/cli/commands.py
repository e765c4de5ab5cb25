"""The `veg-rl` command."""

import logging
import os
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from veg_rl import __version__
from veg_rl.cli import flags
from veg_rl.cli.exits import add_json_flag, run_command, show
from veg_rl.cli.flags import Flags
from veg_rl.errors import InputError
from veg_rl.files import read_yaml
from veg_rl.settings.fields import Parser
from veg_rl.settings.training import refuse_unsupported, refuse_unsupported_flags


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
    parser = Parser(prog="veg-rl", description="Audit whether a vision-language model uses its zoom tool.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(
        name: str, run: Callable[[Namespace], int], own: Flags, help: str, words: str, to: Any = commands
    ) -> Any:
        command = to.add_parser(name, help=help, usage=f"%(prog)s {words} [flags]")
        command.set_defaults(run=run)
        own.add_to(command)
        return command

    demo = commands.add_parser("demo", help="audit, train and gate a small model, on the CPU")
    demo.add_argument("--out", metavar="DIR", required=True, help="A new folder for all that it makes.")
    demo.add_argument("--seed", metavar="N", type=int, default=0, help="Default: %(default)s.")
    demo.set_defaults(run=_demo)

    both = "--model MODEL --data ITEMS"
    audit = add("audit", _audit, flags.AUDIT, "audit a model at the policy, trajectory and step levels", both)
    survey = add("survey", _survey, flags.SURVEY, "find which items need a crop, and which crop", both)
    teach = add("teach", _teach, flags.TEACH, "teach a model to call the tool", f"{both} --out DIR")
    teach.allow_abbrev = False
    teach.set_defaults(other_flags=[])
    teach.epilog = (
        "Any flag of transformers' TrainingArguments or TRL's ModelConfig is taken too, "
        "such as --bf16, --lora-r or --gradient-accumulation-steps."
    )
    check = add(
        "check", _check, flags.CHECK, "find out in seconds whether a set-up can be trusted", "--model MODEL"
    )
    check.add_argument("--show-context", action="store_true", help="Print the exact context that is scored.")

    report = add("report", _report, flags.REPORT, "summarise a run folder again, with no model", "DIR")
    report.add_argument("folder", metavar="DIR")
    report.add_argument("--sweep", action="store_true", help="Also print the groups at other thresholds.")
    compare = add(
        "compare",
        _compare,
        flags.COMPARE,
        "hold one audit or many against the first",
        "BEFORE AFTER [RUN ...]",
    )
    compare.epilog = "With two runs it exits 0 only for `improved`. With more it prints one table."
    compare.add_argument("before", metavar="BEFORE")
    compare.add_argument("after", metavar="AFTER")
    compare.add_argument("more", metavar="RUN", nargs="*", default=[], help="Further runs.")
    compare.add_argument("--page", metavar="FILE", help="The page of two runs. Default: AFTER/compare.html.")
    curve = add(
        "curve",
        _curve,
        flags.CURVE,
        "audit each checkpoint of a training, and draw the curves",
        "TRAINING --data ITEMS",
    )
    curve.add_argument("training", metavar="TRAINING", help="The folder that holds checkpoint-N.")
    merge = add(
        "merge", _merge, flags.MERGE, "put the shards of an audit or a survey together", "SHARD ... --out DIR"
    )
    merge.add_argument("shards", metavar="SHARD", nargs="+", help="Each shard's run folder.")
    export = add(
        "export", _export, flags.EXPORT, "write a run or a comparison as tables and figures", "DIR ..."
    )
    export.add_argument(
        "folders", metavar="DIR", nargs="+", help="A run, runs to compare, or a compare.json."
    )
    label = "A run's label, once for each run. Default: the end of its path."
    for own in (compare, export):
        own.add_argument("--name", dest="names", action="append", metavar="TEXT", help=label)

    adapter = add(
        "merge-adapter",
        _merge_adapter,
        flags.MERGE_ADAPTER,
        "write an adapter and its base as one model",
        "ADAPTER --out DIR",
    )
    adapter.add_argument("adapter", metavar="ADAPTER")

    gate = commands.add_parser("gate", help="train, measure or serve a gate on useless calls")
    gates = gate.add_subparsers(required=True, metavar="COMMAND")
    fit = add(
        "train", _fit, flags.GATE_TRAIN, "fit a gate on audits, with no model", "RUN ... --out DIR", gates
    )
    fit.add_argument("runs", metavar="RUN", nargs="+", help="Run folders of one model and dialect.")
    evaluate = add(
        "eval",
        _evaluate,
        flags.GATE_EVAL,
        "measure a gate on new images, beside simpler rules",
        f"--gate DIR {both}",
        gates,
    )
    serve = add(
        "serve",
        _serve,
        flags.GATE_SERVE,
        "an OpenAI-compatible proxy in front of vLLM",
        "--gate DIR --base-url URL",
        gates,
    )
    verl = add(
        "to-verl",
        _to_verl,
        flags.TO_VERL,
        "write items as the Parquet files that verl trains on",
        "--data ITEMS --out DIR",
    )

    for own in (audit, survey, teach, check, serve):
        own.add_argument(
            "--config", metavar="YAML", type=Path, help="Values of flags. Typed flags override them."
        )
    for own in (teach, audit, survey, check, report, compare, curve, merge, adapter, fit, evaluate, verl):
        add_json_flag(own)
    return parser


def _demo(args: Namespace) -> int:
    from veg_rl.demo import format_demo, run_demo

    result = run_demo(args.out, args.seed)
    print(f"Open {args.out}/compare.html. So small a model says nothing about large ones.\n")
    print(format_demo(result))
    return 0


def _audit(args: Namespace) -> int:
    from_file = flags.AUDIT.read_file(args.config) if args.config else {}
    if {"seed", "seeds"} & vars(args).keys():  # either flag wins over both keys
        from_file = {key: value for key, value in from_file.items() if key not in ("seed", "seeds")}
    values = flags.AUDIT.values(args, from_file)
    if not values.setdefault("data", values.get("trajectories")):
        raise InputError("give --data")
    if "seeds" in values and "seed" in values:
        raise InputError("give --seed or --seeds, not both")
    from veg_rl.audit import format_spread, run_audit, run_seeds

    out = values.setdefault("out", _default_out(values))
    if "seeds" in values:
        return show(args, run_seeds(**values), format_spread)
    return _show_summary(args, run_audit(**values), out)


def _survey(args: Namespace) -> int:
    values = flags.SURVEY.values(args, args.config and flags.SURVEY.read_file(args.config))
    from veg_rl.audit import run_survey

    out = values.setdefault("out", _default_out(values, "-survey"))
    return _show_summary(args, run_survey(**values), out)


def _default_out(values: dict[str, Any], suffix: str = "") -> str:
    from veg_rl.agent.loading import short_name

    names = [short_name(values[key]) for key in ("gate", "model") if key in values]
    name = "-".join([*names, Path(values["data"].replace(":", "/")).stem]) + suffix
    return f"runs/{name}" + (f"/shard-{values['shard'].replace('/', '-of-')}" if "shard" in values else "")


def _check(args: Namespace) -> int:
    of_an_audit = flags.AUDIT.read_file(args.config) if args.config else {}
    values = flags.CHECK.values(
        args, {key: own for key, own in of_an_audit.items() if key in flags.CHECK.by_name}
    )
    from veg_rl.audit import check, format_check

    show(args, result := check(**values), lambda result: format_check(result, context=args.show_context))
    return 0 if result["ok"] else 1


def _report(args: Namespace) -> int:
    from veg_rl.audit import format_spread, report, report_seeds
    from veg_rl.audit.store.folder import SEEDS

    options = flags.REPORT.values(args)
    if (Path(args.folder) / SEEDS).exists():
        return show(args, report_seeds(args.folder, **options), format_spread)
    return _show_summary(args, report(args.folder, **options), args.folder, sweep=args.sweep)


def _merge(args: Namespace) -> int:
    from veg_rl.audit import format_spread, merge

    result = merge(args.shards, **flags.MERGE.values(args))
    return show(args, result, format_spread) if "seeds" in result else _show_summary(args, result, args.out)


def _merge_adapter(args: Namespace) -> int:
    values = flags.MERGE_ADAPTER.values(args)
    from veg_rl.audit import merge_adapter

    said = (
        "Wrote {out}, in the dialect {dialect}. "
        "Its scores are within {largest_difference:.1g} nats of the adapter's."
    )
    return show(args, merge_adapter(args.adapter, **values), f"{said}\nServe it with:\n{{serve}}".format_map)


def _export(args: Namespace) -> int:
    from veg_rl.audit import export

    source = args.folders if len(args.folders) > 1 else args.folders[0]
    print(*export(source, names=args.names, **flags.EXPORT.values(args)), sep="\n")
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

    options = flags.COMPARE.values(args) | {"names": args.names}
    if args.more:
        many = compare(args.before, args.after, *args.more, page=args.page, **options)
        return show(args, many, format_comparison)
    page = args.page or (Path(args.after) / "compare.html" if os.access(args.after, os.W_OK) else None)
    comparison = compare(args.before, args.after, page=page, **options)
    show(args, comparison, lambda result: f"Page: {page}\n\n" * bool(page) + format_comparison(result))
    return 0 if comparison["verdict"] == "improved" else 1


def _curve(args: Namespace) -> int:
    from veg_rl.audit import format_comparison, run_curve

    values = flags.CURVE.values(args)
    drawn = Path(values.get("out") or Path(args.training, "curve"), "export", "curves.svg")
    curve = run_curve(args.training, **values)
    return show(args, curve, lambda curve: f"{format_comparison(curve)}\n\nCurves: {drawn}")


def _teach(args: Namespace) -> int:
    values = flags.TEACH.values(args)
    refuse_unsupported_flags(args.other_flags)
    refuse_unsupported(flags.without_code(read_yaml(args.config), args.config) if args.config else {})
    from veg_rl.rewards.common.flags import read_config
    from veg_rl.rewards.common.sharding import leave_the_group
    from veg_rl.rewards.teaching.course import KINDS, teach_by_flags

    if args.config:
        values = flags.without_code(read_config(args.config, KINDS, "model", "out"), args.config) | values
    for ours, theirs in (("model", "model_name_or_path"), ("out", "output_dir")):
        values[theirs] = values.pop(ours, values.get(theirs))
        if values[theirs] is None:
            raise InputError(f"give --{ours}")
    result = teach_by_flags(args.other_flags, values)
    return 0 if leave_the_group() else show(args, result, _taught)


def _taught(result: dict[str, Any]) -> str:
    out = result["out"]
    if counts := result.get("conversations"):
        return "\n".join(f"{count} conversations in {out}/{name}.jsonl" for name, count in counts.items())
    losses = result["losses"]
    fall = f" The loss went from {losses[0]:.3f} to {losses[-1]:.3f}." if len(losses) > 1 else ""
    taught = f"Taught the dialect {result['dialect']} on {result['items']} items, in {result['steps']} steps."
    return f"{taught}{fall}\nMeasure it on other items: veg-rl audit --model {out} --data HELD_OUT"


def _fit(args: Namespace) -> int:
    from veg_rl.gating import format_gate, train_gate

    gate = train_gate(args.runs, **flags.GATE_TRAIN.values(args))
    bulk: Any = {"dialect": True, "images": True, "rules": {"__all__": {"classifier"}}}
    return show(args, gate.model_dump(mode="json", exclude=bulk), lambda _: format_gate(gate))


def _evaluate(args: Namespace) -> int:
    values = flags.GATE_EVAL.values(args)
    from veg_rl.gating import evaluate_gate, format_evaluation

    plot = Path(values.setdefault("out", _default_out(values)), "evaluation.png")
    return show(
        args, evaluate_gate(**values), lambda figures: f"{format_evaluation(figures)}\n\nPlot: {plot}"
    )


def _serve(args: Namespace) -> int:
    values = flags.GATE_SERVE.values(args, args.config and flags.GATE_SERVE.read_file(args.config))
    from veg_rl.gating.proxy import serve_gate
    from veg_rl.gating.proxy.telemetry import JsonLines

    for handler in logging.getLogger("veg_rl").handlers:
        handler.setFormatter(JsonLines())
    try:
        serve_gate(**values)
    except KeyboardInterrupt:  # it has shut down already, and has no work to keep
        return 130
    return 0


def _to_verl(args: Namespace) -> int:
    values = flags.TO_VERL.values(args)
    from veg_rl.rewards.verl.items import write_items

    counts = write_items(**values)
    return show(args, counts, lambda _: "\n".join(f"{n} items in {path}" for path, n in counts.items()))
