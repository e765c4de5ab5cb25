"""`merge_adapter`: from an adapter and its base to one model, which is shown to read as the adapter did."""

import json
import shlex
import shutil
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from veg_rl.agent.dialect import Dialect
from veg_rl.agent.loading import remember_dialect
from veg_rl.agent.rollout import calls_at
from veg_rl.agent.tasks import run
from veg_rl.audit.levels.probe import Probe
from veg_rl.audit.preflight.checks import example
from veg_rl.audit.runs.checking import picture
from veg_rl.audit.runs.series import free_memory
from veg_rl.claims import Identity, Kind, claim, holding
from veg_rl.errors import BackendError, InputError
from veg_rl.images import Size
from veg_rl.models.model import Model
from veg_rl.settings.fields import check_keywords
from veg_rl.settings.training import MergeSettings

_MERGED = Kind("merged model", "merged.json", holding("*config.json", "*.safetensors"))
_EXACT, _ROUNDED = 1e-3, 0.25  # in nats, by which a letter's score may move: in float32, and in 16 bits


def merge_adapter(
    adapter: str | Path, out: str | Path, *, dtype: str = MergeSettings.dtype
) -> dict[str, Any]:
    """Write the whole model, with its processor and dialect, to `out`. Returns what `--json` prints.

    It runs on the CPU in float32, so a 7B model takes about 35 GB of memory.
    """
    import torch

    from veg_rl.backends.checkpoint import Checkpoint

    check_keywords(MergeSettings, dtype=dtype)
    checkpoint, out = Checkpoint.find(adapter), Path(out)
    if checkpoint.base is None:
        raise InputError(f"{adapter} is a whole model already, and not an adapter")
    dialect = Model(adapter).dialect()
    with (
        claim(out, _MERGED, Identity(adapter=checkpoint.digests(), dtype=dtype)),
        TemporaryDirectory(dir=out, prefix=".") as folder,
    ):
        draft, drawn = Path(folder, "model"), Path(folder, "picture.png")
        expected = _readings(adapter, dialect, drawn)
        # An adapter that was trained on 4-bit weights has learned to make up for their rounding.
        base = replace(checkpoint.base, in_4bit=checkpoint.in_4bit).load_model("float32", device_map="cpu")
        merged = checkpoint.adapt(base.dequantize() if checkpoint.in_4bit else base).merge_and_unload(
            safe_merge=True
        )
        merged.to(getattr(torch, dtype)).save_pretrained(draft)
        checkpoint.load_processor().save_pretrained(draft)
        del base, merged
        free_memory()
        moved = max(abs(a - b) for a, b in zip(expected, _readings(draft, dialect, drawn), strict=True))
        if not moved <= (_EXACT if dtype == "float32" else _ROUNDED):
            advice = "" if dtype == "float32" else "; leave out --dtype"
            raise BackendError(
                f"merged, the model's scores move by {moved:.3g} nats, so it is not saved{advice}"
            )
        for path in draft.iterdir():
            shutil.move(path, out / path.name)
        remember_dialect(dialect, out)
    return {
        "out": str(out),
        "dialect": dialect.name,
        "largest_difference": moved,
        "serve": _serving(out, dialect, dtype),
    }


def _readings(source: str | Path, dialect: Dialect, drawn: Path) -> list[float]:
    """Each letter's score with no crop, and after each of two."""
    question, patches = picture(drawn, Size(448, 336))
    probe = Probe(dialect, question, calls_at(dialect, question, patches[:2]))
    with Model(source, device="cpu", dtype="float32") as model:
        readings = run(model.backend(dialect, example(dialect, question)), probe.readings(probe.points))
    free_memory()
    return [score for reading in readings if reading for score in reading.logprobs]


def _serving(out: Path, dialect: Dialect, dtype: str) -> str:
    """The server's name for the model is its folder, where an audit then finds the dialect."""
    words = ["vllm", "serve", str(out.resolve()), "--host", "127.0.0.1", "--dtype", dtype]
    words += ["--hf-overrides", json.dumps({"head_dtype": "float32"})] * (dtype != "float32")
    words += ["--mm-processor-kwargs", json.dumps(dict(dialect.images.processor))] * bool(
        dialect.images.processor
    )
    return shlex.join(words)
