"""The harder scenes' starter. Its teacher zooms sloppily, trusts large dots, and loses most trails."""

import random
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from veg_rl.agent.dialect import Dialect
from veg_rl.agent.rollout import calls_at
from veg_rl.demo.from_scratch import teach_from_scratch
from veg_rl.demo.hard.scenes import QUESTIONS, HardScene
from veg_rl.demo.model import make_processor
from veg_rl.demo.scenes import CELLS, COLOURS
from veg_rl.images import Box
from veg_rl.nouns import Question
from veg_rl.rewards.teaching.lessons import Lesson
from veg_rl.seeds import seed_for

STEPS = 700
_BATCH = 64
_DIRECT_SHARE = 0.08  # lessons with no tool, so that the policy level has a fair direct arm
_READING_SHARE = 0.45  # lessons cut short at the answer slot, where the probe will read
# With options in random order from the start, most starters never learn which letter a colour has.
# So the first lessons keep one order, and fewer and fewer do, until none do after this share of the steps.
_FIXED_ORDER_SHARE = 0.3

# The teacher's habits, as probabilities.
_REASONS = 0.9  # under 1, so that a reward could teach the model to drop its reasoning
_AIMS_WELL = 0.8
_FOLLOWS_POINTER = 0.3
_LOOKS_AGAIN = 0.6  # at the last cell, when it does not follow a pointer
_FIRST_CALL = {"sure": 0.75, "unsure": 0.95}
_NEXT_CALL = {"sure": 0.6, "unsure": 0.92}

_UNSURE = "unsure"
_PLACES = [f"{row} {column}" for row in ("top", "middle", "bottom") for column in ("left", "centre", "right")]
# Turns alternate, so the template omits their roles. That saves a third of the tokens.
_TEMPLATE = (
    "{% for message in messages %}{% for part in message.content %}"
    "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
    "{% endfor %}<|im_end|>{% endfor %}"
)


def teach_hard_starter(
    folder: Path, scenes: list[HardScene], dialect: Dialect, seed: int, steps: int = STEPS
) -> None:
    rng = random.Random(seed_for(seed, "teacher"))
    lessons = []
    for step in range(steps):
        for scene in rng.choices(scenes, k=_BATCH):
            shuffled = rng.random() < step / (_FIXED_ORDER_SHARE * steps)
            order = rng.sample(list(COLOURS), len(COLOURS)) if shuffled else list(COLOURS)
            lessons.append(_lesson(scene, order, dialect, rng))
    processor = _processor_for(dialect, scenes[0].sample.question)
    teach_from_scratch(folder, processor, dialect, lessons, seed, _BATCH)


def _processor_for(dialect: Dialect, question: Question) -> Any:
    """One token for each question, option, thought and box, which keeps conversations short."""
    calls = [turn.text for turn in calls_at(dialect, question, CELLS).turns]
    boxes = [text.removeprefix(dialect.call.open).removesuffix(dialect.call.close) for text in calls]
    options = [f"{letter}. {colour}" for letter in question.letters for colour in COLOURS]
    prompts = [*dict.fromkeys(QUESTIONS.values()), " Zoom.", " Answer at once!", dialect.observation.error]
    thoughts = ["<think>", "</think>", _UNSURE, *COLOURS, *_PLACES]
    whole: list[Any] = [*boxes, *prompts, *thoughts, *(AddedToken(option, rstrip=True) for option in options)]
    return make_processor([], whole, _TEMPLATE)


def _pointed_at(scene: HardScene, seen: list[Box]) -> Box | None:
    """Where the trail goes on, if a pointer has been seen."""
    trail = scene.sample.boxes if scene.sample.category == "trail" else ()
    return next((trail[step] for step in range(len(trail) - 1, 0, -1) if trail[step - 1] in seen), None)


def _next_zoom(scene: HardScene, seen: list[Box], limit: int, rng: random.Random) -> Box | None:
    """Where the teacher looks next, needed or not. While unsure it even asks beyond the limit."""
    sure = len(scene.candidates(seen)) == 1
    keenness = (_NEXT_CALL if seen else _FIRST_CALL)["sure" if sure else "unsure"]
    if (sure and len(seen) == limit) or rng.random() >= keenness:
        return None
    if onward := _pointed_at(scene, seen):
        if rng.random() < _FOLLOWS_POINTER:
            return onward
        return seen[-1] if rng.random() < _LOOKS_AGAIN else rng.choice(CELLS)
    unseen = [tile for tile in scene.tiles if tile not in seen]
    return rng.choice(unseen or scene.tiles) if rng.random() < _AIMS_WELL else rng.choice(CELLS)


def _reasoning(scene: HardScene, seen: list[Box], rng: random.Random) -> str:
    """The colour that it believes in, or else where the trail goes on."""
    candidates, onward = scene.candidates(seen), _pointed_at(scene, seen)
    thought = min(candidates) if len(candidates) == 1 else _PLACES[CELLS.index(onward)] if onward else _UNSURE
    return f"<think>{thought}</think>" if rng.random() < _REASONS else ""


def _lesson(scene: HardScene, options: list[str], dialect: Dialect, rng: random.Random) -> Lesson:
    question = replace(scene.sample.question, options=tuple(options))
    tool, reading = rng.random() >= _DIRECT_SHARE, rng.random() < _READING_SHARE
    limit = dialect.limits.max_calls
    boxes: list[Box] = []
    while tool and len(boxes) <= limit and (box := _next_zoom(scene, boxes, limit, rng)):
        boxes.append(box)
    if reading:
        boxes = boxes[: rng.randint(0, min(len(boxes), limit))]

    zooms = calls_at(dialect, question, boxes)
    turns = tuple(_reasoning(scene, boxes[:index], rng) + turn.text for index, turn in enumerate(zooms.turns))
    if len(boxes) > limit:
        return Lesson(question, turns)
    letter = question.letters[question.options.index(rng.choice(sorted(scene.candidates(boxes))))]
    if reading:
        return Lesson(question, turns, tool=tool, readings={len(boxes): letter})
    return Lesson(question, turns, letter, _reasoning(scene, boxes, rng), tool)
