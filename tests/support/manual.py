"""The manual's examples, for the tests that run them."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]


def blocks(page, language, *sections):
    """The fenced blocks of a page, or of those of its sections."""
    parts = re.split(r"^## ", (ROOT / "docs" / page).read_text(), flags=re.MULTILINE)
    text = "".join(part for part in parts if not sections or part.partition("\n")[0] in sections)
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def commands(page, *sections, program="veg-rl"):
    """The words after the program's name, for each of its commands in the shell blocks."""
    text = "".join(blocks(page, "sh", *sections)).replace("\\\n", " ")
    return [shlex.split(line, comments=True) for line in re.findall(rf"\b(?:{program}) ([^&\n]*)", text)]
