"""The command `veg-rl to-verl`."""

from argparse import Namespace
from typing import Any

from veg_rl.cli.flags import Flags, add_command, add_flags, add_json_flag, given, show

TO_VERL: Flags = {
    "data": {"metavar": "NAME_OR_PATH", "required": True, "help": "the items, as for an audit"},
    "out": {"metavar": "DIR", "required": True, "help": "gets train.parquet and the held-out items"},
    "held_out": {"metavar": "NAME_OR_PATH", "help": "items to validate on (default: split off --data)"},
    "held_out_share": {"type": float, "help": "the share of images to split off (default 0.1)"},
    "image_root": {"metavar": "DIR", "help": "where image paths start (default: each data file's folder)"},
    "encoding": {"metavar": "NAME", "help": "of a text file that is not Unicode, such as cp1252"},
    "seed": {"type": int, "help": "of the split (default 0)"},
}


def add_verl_command(commands: Any) -> None:
    parser = add_command(
        commands, "to-verl", _to_verl, "write items as the Parquet files that verl trains on"
    )
    add_flags(parser, TO_VERL)
    add_json_flag(parser)


def _to_verl(args: Namespace) -> int:
    from veg_rl.rewards.verl.items import write_items

    counts = write_items(**given(args, *TO_VERL))
    return show(args, counts, lambda _: "\n".join(f"{n} items in {path}" for path, n in counts.items()))
