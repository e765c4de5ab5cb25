"""A planted model for surveys, and pages for it. It reads a page's word only in a crop of the mark."""

import json
import math
import random
from dataclasses import dataclass, field

import numpy as np
from PIL import Image
from scripted import MARK, call

from veg_rl.protocol import Completion, Failure, Scores

WORDS = ("north", "south", "east", "west")
CORNERS = [(10, 10), (160, 10), (10, 160), (160, 160)]  # of the mark, which is 30 x 30 in 200 x 200
QUARTERS = [(0, 0, 100, 100), (100, 0, 200, 100), (0, 100, 100, 200), (100, 100, 200, 200)]


def write_pages(folder, kinds, *, options=False, boxes=False):
    """Item N has its mark in corner N % 4, and the word N // 4 % 4. Its question names its kind.

    `known` needs no crop, `marked` any crop with the mark, `tiny` one of a quarter of the side, and
    `mislabelled` has another gold answer than its page.
    """
    folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for index, kind in enumerate(kinds):
        (x, y), word = CORNERS[index % 4], WORDS[index // 4 % 4]
        image = Image.new("RGB", (200, 200), (index % 200, index // 200, 0))
        image.paste(MARK, (x, y, x + 30, y + 30))
        image.save(folder / f"{index}.png")
        gold = WORDS[WORDS.index(word) - 1] if kind == "mislabelled" else word
        row = {
            "id": f"item-{index}",
            "image": f"{index}.png",
            "question": f"{kind} {index} {word}",
            "answer": gold,
        }
        row |= {"category": kind} | ({"options": WORDS} if options else {})
        rows.append(row | ({"boxes": [[x, y, x + 30, y + 30]]} if boxes else {}))
    (folder / "items.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "items.jsonl"


@dataclass
class Reader:
    """The page's word has the probability 0.985 once it is read. Before, `up` has 0.5 and each word 0.1."""

    aim: object = None  # from an item's kind and number to the box that it calls at, in pixels, or None
    noise: float = 0.0  # nats on each word, drawn anew for each crop
    scores: str = "exact"
    failing: frozenset = frozenset()
    requests: list = field(default_factory=list)

    def describe(self):
        return {"name": "reader", "scores": self.scores}

    def _believe(self, conversation):
        prompt = next(m for m in conversation.messages if m.role == "user").parts[1]
        kind, index, word = prompt.removeprefix("Question:").split()[:3]
        crops = conversation.views[1:]
        read = kind == "known" or (kind != "blank" and any(_legible(view, kind) for view in crops))
        rng = random.Random(repr((index, [view.box for view in crops])))
        belief = {each: (0.985 if each == word else 0.005) if read else 0.1 for each in WORDS}
        if not read and kind == "tiny" and any(_legible(view, "marked") for view in crops):
            belief[word] = 0.15  # a hint of where to look closer
        belief = {each: min(1, p * math.exp(rng.gauss(0, self.noise))) for each, p in belief.items()}
        return kind, int(index), belief, "A. north" in prompt

    def generate(self, requests):
        self.requests += requests
        return [self._speak(request.conversation) for request in requests]

    def _speak(self, conversation):
        kind, index, belief, lettered = self._believe(conversation)
        best = max(belief, key=belief.get)
        answer = "ABCD"[WORDS.index(best)] if lettered else best if belief[best] > 0.3 else "up"
        if conversation.messages[-1].role == "assistant":
            return Completion(f"{answer}</answer>")
        box = (
            self.aim(kind, index)
            if self.aim and conversation.tools and len(conversation.views) == 1
            else None
        )
        return Completion(call([5 * value for value in box]) if box else f"<answer>{answer}</answer>")

    def score(self, requests):
        self.requests += requests
        return [self._score(request) for request in requests]

    def _score(self, request):
        _, index, belief, _ = self._believe(request.conversation)
        if index in self.failing:
            return Failure("the server fell over")
        belief |= dict(zip("ABCD", belief.values(), strict=True)) | {"up": 0.5}
        logprobs = tuple(math.log(belief[text]) for text in request.continuations)
        return Scores(logprobs, (1,) * len(logprobs))


def _legible(view, kind):
    photo = np.asarray(Image.open(view.photo.path).crop(view.box))
    return (photo == MARK).all(-1).sum() == 900 and (kind != "tiny" or view.box.size.width <= 50)
