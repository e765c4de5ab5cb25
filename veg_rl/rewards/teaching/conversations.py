"""Lessons as OpenAI-style conversations with image files, for other fine-tuning software."""

import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from veg_rl.agent.prompts import conversation
from veg_rl.agent.tasks import Services, run
from veg_rl.errors import ItemFailed
from veg_rl.files import make_folder, write_text
from veg_rl.images import UnusableImage, View
from veg_rl.nouns import Sample, Turn
from veg_rl.rewards.episodes.failures import Failures
from veg_rl.rewards.teaching.lessons import act_out
from veg_rl.rewards.teaching.teachers import Teacher
from veg_rl.seeds import seed_for


def write_conversations(teacher: Teacher, out: Path, seed: int, services: Services) -> dict[str, int]:
    """`tool.jsonl` and `direct.jsonl`, with `images/`. Returns how many conversations each file has."""
    lines: dict[str, list[str]] = {"tool": [], "direct": []}
    make_folder(out / "images")
    failures = Failures()
    for sample in tqdm(teacher.samples, "writing lessons", unit="item", mininterval=1):
        try:
            rows = list(_rows(teacher, sample, out, seed, services))
        except (ItemFailed, UnusableImage) as error:
            failures.see(sample.id, [str(error)])
            continue
        failures.see(sample.id, [None])
        for name, row in rows:
            lines[name].append(json.dumps(row, ensure_ascii=False) + "\n")
    failures.check_any_succeeded()
    for name, own in lines.items():
        write_text(out / f"{name}.jsonl", "".join(own))
    return {name: len(own) for name, own in lines.items()}


def _rows(
    teacher: Teacher, sample: Sample, out: Path, seed: int, services: Services
) -> Iterator[tuple[str, dict[str, Any]]]:
    dialect = teacher.dialect
    for lesson in run(None, teacher.lessons(sample, random.Random(seed_for(seed, sample.id))), services):
        trajectory = run(None, act_out(dialect, lesson), services)
        context = conversation(dialect, lesson.question, trajectory, tool=lesson.tool)
        taught, turn, messages = lesson.taught_turns(trajectory), 0, []
        for message in context.messages:
            row: dict[str, Any] = {"role": message.role, "content": "".join(map(_text, message.parts))}
            if message.role == "assistant":
                turn += sum(isinstance(part, Turn) for part in message.parts)
                row["weight"] = int(turn - 1 in taught)
            messages.append(row)
        row = {"id": sample.id, "messages": messages, "images": [_saved(view, out) for view in context.views]}
        tools = {"tools": json.loads(context.tools)} if context.tools else {}
        yield "tool" if lesson.tool else "direct", row | tools


def _text(part: str | View | Turn) -> str:
    return "<image>" if isinstance(part, View) else part if isinstance(part, str) else part.text


def _saved(view: View, out: Path) -> str:
    name = f"images/{seed_for((view.made or view.photo).digest, *view.box, *view.size):016x}.png"
    view.render().save(out / name, compress_level=1)
    return name
