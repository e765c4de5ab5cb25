"""How large an input may be. Each limit is far above real use, and docs/results.md states them all."""

from typing import Any

from veg_rl.errors import InputError

IMAGE_PIXELS = 250_000_000  # an 8K photograph has 33 million
ROW_CHARACTERS = 2**28  # an 8K photograph as PNG in base64 has up to 133 million
SETTINGS_BYTES = 2**20  # of a YAML file
NESTING = 64
VALUES = 2**20  # in one row or file, with YAML's aliases written out
REPLY_BYTES = 2**26  # of a server's whole answer
REPLY_CHARACTERS = 2**20  # of one turn


def check_nesting(content: Any, where: object) -> None:
    level, count = [content], 0
    for _ in range(NESTING + 1):
        holders = [
            value.values() if isinstance(value, dict) else value
            for value in level
            if isinstance(value, dict | list | tuple)
        ]
        if not holders:
            return
        if (count := count + sum(map(len, holders))) > VALUES:
            raise InputError(f"{where}: over the limit of {VALUES:,} values")
        level = [value for holder in holders for value in holder]
    raise too_deep(where)


def too_deep(where: object) -> InputError:
    return InputError(f"{where}: nested too deeply; the limit is {NESTING} levels")
