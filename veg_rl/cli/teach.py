"""The command `veg-rl teach`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from veg_rl.cli.flags import TEACH, add_code_flags, add_flags, given, show
from veg_rl.errors import InputError


def add_teach_flags(parser: ArgumentParser) -> None:
    for title, flags in TEACH.items():
        add_flags(parser.add_argument_group(title), flags)
    parser.add_argument("--config", metavar="YAML", type=Path, help="flag values; typed flags override them")
    add_code_flags(parser)
    parser.epilog = (
        "Any flag of transformers' TrainingArguments or TRL's ModelConfig is taken too, "
        "such as --bf16, --lora-r or --gradient-accumulation-steps."
    )
    parser.set_defaults(run=_teach, other_flags=[])


def _teach(args: Namespace) -> int:
    from torch import distributed

    from veg_rl.rewards.common.flags import read_config
    from veg_rl.rewards.teaching.course import KINDS, teach_by_flags

    config = read_config(args.config, KINDS, "model", "out") if args.config else {}
    settings = {key.replace("-", "_"): value for key, value in config.items()}
    if settings.keys() & {"allow_code", "tool", "tools"}:
        raise InputError(f"{args.config}: a file cannot allow code to run; give --allow-code or --tool")
    settings |= given(args, "allow_code", "tools", *(name for flags in TEACH.values() for name in flags))
    for ours, theirs in (("model", "model_name_or_path"), ("out", "output_dir")):
        settings[theirs] = settings.pop(ours, settings.get(theirs))
        if settings[theirs] is None:
            raise InputError(f"give --{ours}")
    result = teach_by_flags(args.other_flags, settings)
    if distributed.is_available() and distributed.is_initialized():
        rank = distributed.get_rank()
        distributed.destroy_process_group()
        if rank:
            return 0
    return show(args, result, _as_text)


def _as_text(result: dict[str, Any]) -> str:
    out = result["out"]
    if counts := result.get("conversations"):
        return "\n".join(f"{count} conversations in {out}/{name}.jsonl" for name, count in counts.items())
    losses = result["losses"]
    fall = f" The loss went from {losses[0]:.3f} to {losses[-1]:.3f}." if len(losses) > 1 else ""
    taught = f"Taught the dialect {result['dialect']} on {result['items']} items, in {result['steps']} steps."
    return f"{taught}{fall}\nMeasure it on other items: veg-rl audit --model {out} --data HELD_OUT"
