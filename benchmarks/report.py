"""The size of a report of 2,000 photographs, and how long it takes to write and to open in Chromium.

    python benchmarks/report.py [--items 2000] [--keep DIR]

It prints JSON, and exits 1 over 30 MB or 3 seconds. The model makes up to five calls, with 100 words a turn.
"""

import argparse
import json
import math
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import Any

from photos import picture
from playwright.sync_api import sync_playwright

from veg_rl.audit import AuditSettings, run_audit
from veg_rl.images import Photo
from veg_rl.nouns import Question, Sample
from veg_rl.protocol import Completion, Generate, Score, Scores

WORDS = [f"{n:x}" for n in random.Random(0).sample(range(2**20), 3000)]


class Rambler:
    def describe(self) -> Mapping[str, Any]:
        return {"name": "rambler"}

    def generate(self, requests: Sequence[Generate]) -> list[Completion]:
        return [self._turn(random.Random(r.seed), len(r.conversation.views) <= 5) for r in requests]

    def score(self, requests: Sequence[Score]) -> list[Scores]:
        draws = (random.Random(repr(request.conversation.views)) for request in requests)
        weights = ([rng.random() ** 8 + 1e-9 for _ in range(4)] for rng in draws)
        return [Scores(tuple(math.log(weight / sum(own)) for weight in own)) for own in weights]

    def _turn(self, rng: random.Random, may_call: bool) -> Completion:
        x, y = rng.randrange(700), rng.randrange(700)
        call = {
            "name": "image_zoom_in_tool",
            "arguments": {"bbox_2d": [x, y, x + 200, y + 250], "label": "", "img_idx": 0},
        }
        end = (
            f"<tool_call>{json.dumps(call)}</tool_call>"
            if may_call and rng.random() < 0.8
            else "<answer>A</answer>"
        )
        return Completion(" ".join([*rng.choices(WORDS, k=100), end]))


def seconds_to_open(page: Path) -> list[float]:
    times = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )
        for _ in range(5):
            tab, start = browser.new_page(), time.perf_counter()
            tab.goto(page.resolve().as_uri())
            tab.wait_for_selector("body[data-ready] #item img")
            times.append(round(time.perf_counter() - start, 2))
            tab.close()
    return times


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--items", type=int, default=2000)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="where to leave the run")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        samples, out = [], flags.keep or Path(folder, "run")
        for seed in range(flags.items):
            picture((800, 600), seed).save(path := Path(folder, f"{seed}.jpg"))
            samples.append(
                Sample(str(seed), Question(Photo.open(path), "Which way?", tuple("wxyz")), "ABCD"[seed % 4])
            )
        summary = run_audit(
            Rambler(),
            samples,
            out,
            AuditSettings(corruptions="random_crop"),
            dialect="qwen3-vl",
            skip_check=True,
        )
        page = out / "report.html"
        megabytes, times = page.stat().st_size / 1e6, seconds_to_open(page)
        writing = page.stat().st_mtime - (out / "records.jsonl").stat().st_mtime
    figures = {"items": summary["n"], "calls": summary["step"]["calls"], "megabytes": round(megabytes, 1)}
    print(
        json.dumps(
            figures | {"seconds_to_write": round(writing), "seconds_to_open": median(times), "each": times}
        )
    )
    return int(megabytes >= 30 or median(times) >= 3)


if __name__ == "__main__":
    sys.exit(main())
