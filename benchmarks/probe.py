"""The probe's time, against a plain probe and against the floor.

    python benchmarks/probe.py [--json] [--shape 8b|quarter|quarter-linear|sixteenth|demo|smolvlm]

ours   the whole probe, from the image files and with nothing cached
plain  one full forward pass a reading, in batches. Its inputs are made before the clock starts
floor  each distinct image through the vision tower, and each distinct token through the language model
"""

import argparse
import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from shapes import DEVICE, SHAPES, Shape, machine, make_shape, show, spread, timed

from veg_rl.agent.tasks import drive
from veg_rl.audit.levels.probe import Probe
from veg_rl.backends.hf.backend import TransformersBackend
from veg_rl.backends.hf.passes import batches
from veg_rl.backends.hf.shared.prefixes import PrefixTree
from veg_rl.backends.tokens.encoding import Encoded, Encoder
from veg_rl.models.encoders import make_encoder
from veg_rl.nouns import Reading, Sample
from veg_rl.protocol import Score, Scores

CALLS, COUNTERFACTUALS = 3, 3


def ours(
    shape: Shape, backend: TransformersBackend, samples: Sequence[Sample], calls: int
) -> dict[Score, Scores]:
    found: dict[Score, Any] = {}

    def score(requests: Sequence[Score]) -> Sequence[Any]:
        replies = backend.score(requests)
        found.update(zip(requests, replies, strict=True))
        return replies

    probes = (Probe(shape.dialect, sample.question, shape.rollout(sample, calls)) for sample in samples)
    tasks = (probe.everything(COUNTERFACTUALS, 0) for probe in probes)
    evidence = drive(backend, tasks, backend.batch_size, {Score: score})
    if {len(each.all_readings) for each in evidence} != {1 + calls * (1 + COUNTERFACTUALS)}:
        raise RuntimeError("some readings were not taken, so the time means nothing")
    return found


def plain(model: Any, encoder: Encoder, found: dict[Score, Scores], batch_size: int) -> tuple[float, float]:
    """Its seconds, and the most by which its gaps differ from ours."""
    branches = {request: encoder.branch(request.conversation, request.continuations) for request in found}
    seconds = off = 0.0
    for requests in batches(list(found), batch_size, lambda request: len(branches[request][0].ids)):
        rows = [branches[request][0] for request in requests]
        inputs = encoder.token_inputs(rows, "left") | encoder.pixel_inputs([v for r in rows for v in r.views])
        taken, output = timed(model, **on_device(model, inputs), logits_to_keep=1, use_cache=False)
        seconds += taken
        for request, logits in zip(requests, output.logits[:, -1], strict=True):
            reading = Reading(tuple(logits[[token for (token,) in branches[request][1]]].tolist()))
            off = max(off, abs(reading.gap(0) - Reading(found[request].logprobs).gap(0)))
    return seconds, off


def floor(model: Any, encoder: Encoder, rows: Sequence[Encoded], tokens: int, batch_size: int) -> float:
    seconds, views = 0.0, list(dict.fromkeys(view for row in rows for view in row.views))
    for some in batches(views, 4 * batch_size, lambda view: view.size.area):
        seconds += timed(model.base_model.get_image_features, **on_device(model, encoder.pixel_inputs(some)))[
            0
        ]
    # Rows no longer than a conversation: one long row would attend more than the probe must.
    whole, rest = divmod(tokens, length := max(len(row.ids) for row in rows))
    sizes = [(min(batch_size, whole - start), length) for start in range(0, whole, batch_size)]
    for size in [*sizes, (1, max(1, rest))]:
        ids = torch.randint(256, size, device=DEVICE)
        seconds += timed(model.get_decoder(), input_ids=ids, use_cache=False)[0]
    return seconds


def distinct_tokens(rows: Sequence[Encoded], encoder: Encoder, image_token: int) -> int:
    tree, names = PrefixTree(2**62), {}
    for row in rows:
        keys, pixels = np.array(row.ids), encoder.pixels
        counts = [pixels.expansion(view).count(pixels.placeholder) for view in row.views]
        keys[keys == image_token] = np.repeat(
            [names.setdefault(v, -1 - len(names)) for v in row.views], counts
        )
        known = tree.match(keys)
        tree.add(keys, np.concatenate([known, tree.take(len(keys) - len(known))]))
    return tree.size


def on_device(model: Any, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {k: t.to(DEVICE, model.dtype if t.is_floating_point() else None) for k, t in inputs.items()}


@torch.no_grad()
def measure(name: str, items: int, repeats: int, batch_size: int) -> dict[str, Any]:
    shape = make_shape(name)
    model, encoder = shape.model, make_encoder(shape.processor, shape.dialect)
    backend = TransformersBackend(model, encoder, batch_size)
    fast, least, slow, off = [], [], [], 0.0
    with tempfile.TemporaryDirectory() as folder:
        for run in range(1 + 2 * repeats):  # the first loads kernels; the plain probe is timed in every other
            backend.forget()
            seconds, found = timed(ours, shape, backend, shape.samples(folder, items), CALLS)
            rows = [encoder.branch(request.conversation, request.continuations)[0] for request in found]
            tokens = distinct_tokens(rows, encoder, model.config.image_token_id)
            fast.append(seconds)
            least.append(floor(model, encoder, rows, tokens, batch_size))
            if run % 2:
                seconds, differs = plain(model, encoder, found, batch_size)
                slow, off = [*slow, seconds], max(off, differs)
    del fast[0], least[0]
    return {
        **spread("speedup", np.divide(slow, fast[::2]).tolist()),
        **spread("over_floor", np.divide(fast, least).tolist()),
        **spread("ours_seconds", fast),
        **spread("plain_seconds", slow),
        **spread("floor_seconds", least),
        "largest_gap_difference": off,
        "plain_tokens": sum(len(row.ids) for row in rows),
        "distinct_tokens": tokens,
        "shape": name,
        "items": items,
        "repeats": repeats,
        **machine(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", choices=SHAPES, default="8b" if DEVICE == "cuda" else "quarter")
    parser.add_argument(
        "--items", type=int, help="default: 128 of the demo's, else 8 on a GPU and 1 on the CPU"
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", action="store_true")
    flags = parser.parse_args()
    batch_size = 128 if flags.shape == "demo" else 8 if DEVICE == "cuda" else 4  # as the product has them
    items = flags.items or (1 if batch_size == 4 else batch_size)
    show(measure(flags.shape, items, flags.repeats, batch_size), as_json=flags.json)


if __name__ == "__main__":
    main()
