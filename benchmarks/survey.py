"""The survey's time, against one plain forward pass for each crop that it read.

    python benchmarks/survey.py [--json] [--shape 8b|quarter|sixteenth]

ours   the whole search, from the files, with nothing cached. It reads a wrong answer and the letters too
plain  one full forward pass for each candidate, in batches. Its inputs are made before the clock starts
"""

import argparse
import tempfile
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from probe import on_device
from shapes import DEVICE, QWENS, machine, make_shape, show, spread, timed

from veg_rl.agent.rollout import calls_at
from veg_rl.agent.tasks import drive
from veg_rl.audit import Thresholds
from veg_rl.audit.levels.probe import Probe
from veg_rl.audit.levels.search import Searcher
from veg_rl.backends.hf.backend import TransformersBackend
from veg_rl.backends.hf.passes import batches
from veg_rl.models.encoders import make_encoder


@torch.no_grad()
def measure(name: str, items: int, repeats: int, depth: int, batch_size: int) -> dict[str, Any]:
    shape = make_shape(name)
    model, dialect, encoder = shape.model, shape.dialect, make_encoder(shape.processor, shape.dialect)
    backend = TransformersBackend(model, encoder, batch_size)

    def ours(samples: list[Any]) -> list[Any]:
        def search(sample: Any) -> Any:
            found = yield from Searcher(dialect, sample, "B", backend.describe()).search(depth, Thresholds())
            return sample.question, found.looks

        return list(drive(backend, map(search, samples), batch_size))

    def plain(searched: list[Any]) -> float:
        rows = []
        for question, looks in searched:
            for look in looks:
                at = calls_at(dialect, question, [look.crop.box] if look.crop else [])
                rows.append(encoder.encode(Probe(dialect, replace(question, options=()), at).slot(at)))
        seconds = 0.0
        for some in batches(rows, batch_size, lambda row: len(row.ids)):
            inputs = encoder.token_inputs(some, "left") | encoder.pixel_inputs(
                [v for r in some for v in r.views]
            )
            seconds += timed(model, **on_device(model, inputs), logits_to_keep=1, use_cache=False)[0]
        return seconds

    fast, slow = [], []
    with tempfile.TemporaryDirectory() as folder:
        ours(shape.samples(folder, 1))  # which loads kernels
        for _ in range(repeats):
            backend.forget()
            seconds, searched = timed(ours, shape.samples(folder, items))
            fast.append(seconds)
            slow.append(plain(searched))
    return {
        **spread("speedup", np.divide(slow, fast).tolist()),
        **spread("ours_seconds", fast),
        **spread("plain_seconds", slow),
        "candidates_an_item": np.mean([len(looks) for _, looks in searched]),
        **{"shape": name, "items": items, "repeats": repeats, "depth": depth},
        **machine(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", choices=QWENS, default="8b" if DEVICE == "cuda" else "quarter")
    parser.add_argument("--items", type=int, default=8 if DEVICE == "cuda" else 1)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--depth", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    flags = parser.parse_args()
    batch_size = 8 if DEVICE == "cuda" else 4  # as the product has them
    show(measure(flags.shape, flags.items, flags.repeats, flags.depth, batch_size), as_json=flags.json)


if __name__ == "__main__":
    main()
