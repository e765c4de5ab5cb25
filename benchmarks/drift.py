"""Simulate the proxy's checks of drift: how soon a changed model is caught, and how often a sound one is.

    python benchmarks/drift.py [--days 300] [--requests 50000]

Each day has a new gate, from a new audit, so the audit's own noise counts among the false alarms. A
conversation has a confidence before its first call, and the gate answers at once above 0.8. Otherwise it
answers after one call on half of them. An answer differs from the model's final one with a set probability.
"""

import argparse
import random
from collections.abc import Callable
from statistics import median

from veg_rl.gating.drift import DriftWatch, Expected
from veg_rl.settings.gate import ProxySettings

Model = Callable[[random.Random], tuple[float, bool]]  # a conversation's confidence, and if it would differ


def sound(rng: random.Random) -> tuple[float, bool]:
    return rng.betavariate(2, 1), rng.random() < 0.04


CHANGES: dict[str, Model] = {
    "overconfident, and 60% differ": lambda rng: (rng.betavariate(40, 1), rng.random() < 0.6),
    "as confident, and 60% differ": lambda rng: (rng.betavariate(2, 1), rng.random() < 0.6),
    "as confident, and 30% differ": lambda rng: (rng.betavariate(2, 1), rng.random() < 0.3),
    "less confident": lambda rng: (rng.betavariate(1, 2), rng.random() < 0.04),
}


def answers(confidence: float, rng: random.Random) -> bool:
    return confidence > 0.8 or rng.random() < 0.5


def fitted(images: int, rng: random.Random) -> DriftWatch:
    audit = [(str(image), *sound(rng)) for image in range(images)]
    differ = [(image, differs) for image, confidence, differs in audit if answers(confidence, rng)]
    return DriftWatch(Expected.of(differ, [(image, confidence) for image, confidence, _ in audit]))


def requests_until_caught(watch: DriftWatch, model: Model, most: int, rng: random.Random) -> int | None:
    """A conversation that is not answered at once takes two requests, and so does one that is checked."""
    requests = 0
    while requests < most:
        confidence, differs = model(rng)
        checked = answers(confidence, rng) and rng.random() < ProxySettings.check_share
        requests += 1 + (confidence <= 0.8 or checked)
        if watch.after_a_first_reading(confidence) or (checked and watch.after_a_check(disagreed=differs)):
            return requests
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--days", type=int, default=300)
    parser.add_argument("--requests", type=int, default=50_000, help="in a day")
    args, rng = parser.parse_args(), random.Random(0)
    for images in (200, 2000):
        watches = [fitted(images, rng) for _ in range(args.days)]
        alarms = sum(bool(requests_until_caught(own, sound, args.requests, rng)) for own in watches)
        print(f"An audit of {images} images: false alarms on {alarms} of {args.days} days.")
        for name, model in CHANGES.items():
            watches = [fitted(images, rng) for _ in range(args.days)]
            took = [requests_until_caught(own, model, args.requests, rng) or args.requests for own in watches]
            soon = sum(count <= 400 for count in took) / len(took)
            print(f"  {name}: caught after a median of {median(took):.0f} requests, {soon:.0%} within 400")


if __name__ == "__main__":
    main()
