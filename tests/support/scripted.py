"""Scripted models, whose behaviour is planted, and items for them. They look at real pixels."""

import json
import math
import random
from dataclasses import dataclass, field

from PIL import Image

from veg_rl.agent import load_dialect, tasks
from veg_rl.agent.tools import locate
from veg_rl.agent.tools.tool import Attempt
from veg_rl.data import load_samples
from veg_rl.images import Box, Photo, Size
from veg_rl.nouns import Question
from veg_rl.protocol import Completion, Failure, Scores

MARK = (255, 0, 255)
MARK_BOX = Box(40, 40, 80, 80)  # in a 200 x 200 image; 200 to 400 on Qwen's grid
OPTIONS = ("north", "south", "east", "west")

# A question with no file behind it, for tests that never render.
QUESTION = Question(Photo("nowhere.png", "0", Size(1000, 1000)), "Which way?", OPTIONS)


def small_dialect(name="qwen3-vl"):
    """A built-in dialect, greedy, with images of a few tokens."""
    content = load_dialect(name).model_dump()
    content["images"] |= {
        "overview": {"factor": 8, "max_pixels": 1024},
        "crop": {"factor": 8, "max_pixels": 1024},
    }
    if name == "qwen3-vl":  # the same tokens, in the role that TRL's own tool loop uses
        content["observation"] = {"role": "tool"}
    return type(load_dialect(name)).model_validate(content | {"decoding": {}})


def call(box=(200, 200, 400, 400), source=0):
    arguments = {"bbox_2d": list(box), "label": "mark", "img_idx": source}
    return f"<tool_call>\n{json.dumps({'name': 'image_zoom_in_tool', 'arguments': arguments})}\n</tool_call>"


def write_items(folder, kinds):
    """One image and one item for each kind. The question names the kind, the item and its gold letter."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for index, kind in enumerate(kinds):
        rng = random.Random(index)
        image = Image.frombytes("RGB", (20, 20), bytes(rng.randrange(200) for _ in range(1200)))
        image = image.resize((200, 200), Image.Resampling.NEAREST)
        image.paste(MARK, MARK_BOX)
        image.save(folder / f"{index}.png")
        gold = "ABCD"[index % 4]
        question = {"question": f"{kind} {index} {gold}", "options": OPTIONS, "answer": gold}
        rows.append({"id": f"item-{index}", "image": f"{index}.png", **question, "boxes": [MARK_BOX]})
    (folder / "items.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "items.jsonl"


def write_held_out(folder):
    """Two items whose images no test trains on."""
    path = write_items(folder, ["uses"] * 42)
    path.write_text("".join(path.read_text().splitlines(keepends=True)[-2:]))
    return path


def make_samples(folder, kinds):
    return load_samples(write_items(folder, kinds))


# Beliefs: the probability of the gold option, then of the three after it.
SURE = (0.985, 0.005, 0.005, 0.005)  # g = +0.98
FAIRLY_SURE = (0.55, 0.15, 0.15, 0.15)  # g = +0.4
HUNCH = (0.4, 0.2, 0.2, 0.2)  # g = +0.2
WRONG_HUNCH = (0.2, 0.4, 0.2, 0.2)  # g = -0.2
WRONG = (0.1, 0.7, 0.1, 0.1)  # g = -0.6


@dataclass(frozen=True)
class Habit:
    prior: tuple  # with no crop
    marked: tuple  # once any crop has shown the mark
    unmarked: tuple  # when none of the crops has
    calls: int
    searches: bool = False  # it goes on calling until it has seen the mark


HABITS = {
    "never": Habit(SURE, SURE, SURE, calls=0),
    "ignores": Habit(WRONG, WRONG, WRONG, calls=1),
    "uses": Habit(WRONG_HUNCH, SURE, WRONG, calls=1),
    "keeps_going": Habit(HUNCH, SURE, HUNCH, calls=3, searches=True),
    "misled": Habit(FAIRLY_SURE, WRONG, FAIRLY_SURE, calls=1),
    "knows": Habit(SURE, SURE, SURE, calls=1),
    "guesses": Habit(HUNCH, HUNCH, HUNCH, calls=1),
}


@dataclass
class Planted:
    """Follows the habit that each question names, and answers with its leading option."""

    habits: dict = field(default_factory=lambda: HABITS)
    scale: float = 1.0  # on its logits
    jitter: float = 0.0  # nats of noise on each logit, which any change of pixels draws anew
    mass: float = 1.0
    failing: frozenset = frozenset()  # the items whose readings fail
    box: tuple = (200, 200, 400, 400)
    name: str = "planted"
    requests: list = field(default_factory=list)

    def describe(self):
        return {"name": self.name}

    def generate(self, requests):
        self.requests += requests
        return [self._speak(request.conversation) for request in requests]

    def score(self, requests):
        self.requests += requests
        return [self._read(request.conversation) for request in requests]

    def _look(self, conversation):
        prompt = next(m for m in conversation.messages if m.role == "user").parts[1]
        kind, index, gold = prompt.removeprefix("Question:").split()[:3]
        crops = conversation.views[1:]
        marked = any(
            view.render().getpixel((0, 0)) == view.render().getpixel((9, 9)) == MARK for view in crops
        )
        habit = self.habits[kind]
        belief = habit.marked if marked else habit.unmarked if crops else habit.prior
        rng = random.Random(repr((index, [(view.box, view.fill) for view in crops])))
        logits = [
            self.scale * math.log(belief[(option - "ABCD".index(gold)) % 4]) + rng.gauss(0, self.jitter)
            for option in range(4)
        ]
        return int(index), logits, len(crops) < habit.calls or (habit.searches and not marked)

    def _speak(self, conversation):
        _, logits, wants_to_call = self._look(conversation)
        answer = f"{'ABCD'[logits.index(max(logits))]}</answer>"
        if conversation.messages[-1].role == "assistant":
            return Completion(answer)
        return Completion(call(self.box) if conversation.tools and wants_to_call else f"<answer>{answer}")

    def _read(self, conversation):
        index, logits, _ = self._look(conversation)
        if index in self.failing:
            return Failure("the server fell over")
        total = math.log(sum(map(math.exp, logits)) / self.mass)
        return Scores(tuple(logit - total for logit in logits))


class Recital:
    """Says its lines in order. A word is a token, and an image is a hundred."""

    def __init__(self, *lines):
        self.lines = list(lines)
        self.requests = []

    def generate(self, requests):
        (request,) = requests
        self.requests.append(request)
        parts = [part for message in request.conversation.messages for part in message.parts]
        texts = [getattr(part, "text", part) for part in parts]
        length = sum(len(text.split()) if isinstance(text, str) else 100 for text in texts)
        if request.max_length is not None and length >= request.max_length:
            return [Completion("", False, (), length)]
        line = self.lines.pop(0)
        return [Completion(line, prompt_tokens=length) if isinstance(line, str) else line]

    def score(self, requests):
        self.requests += requests
        return [Scores(tuple(map(math.log, HUNCH))) for _ in requests]


#                        g_0    after its crops    after others   VEG          direct  tool   corrupted
#  2 never              +0.98                                                  right   right  right
#  1 ignores            -0.6    -0.6               -0.6           0            wrong   wrong  wrong
#  4 uses               -0.2    +0.98              -0.6           1.58         wrong   right  wrong
#  2 keeps_going        +0.2    +0.98 three times  +0.2, +0.98    0.78, 0, 0   right   right  HitMax
#  1 misled             +0.4    -0.6               +0.4           -1           right   wrong  right
KINDS = ["never"] * 2 + ["ignores"] + ["uses"] * 4 + ["keeps_going"] * 2 + ["misled"]


def execute(dialect, photo, earlier, attempt, turn):
    """The Call that the loop records for the text after an opening tag."""
    return tasks.run(None, locate(Attempt(dialect, Question(photo, ""), earlier, attempt, turn, 0)))
