"""Peak memory of loading and auditing a large TSV of base64 images, in HR-Bench's layout.

    python benchmarks/large_tsv.py [--gigabytes 2] [--rows-per-image 4] [--folder DIR]

It needs free disk of about twice the table's size, and deletes what it wrote. It exits 1 over the budget.
"""

import argparse
import base64
import io
import math
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from photos import picture
from scripted_server import CALL, serving

from veg_rl.audit import run_audit
from veg_rl.data import load_samples
from veg_rl.protocol import Completion, Generate, Score, Scores

SIDE = 4032  # of HR-Bench 4K's images
BUDGET_MIB = 1024


class Renderer:
    """Zooms once and answers A. It makes the pixels of every view in a batch, as a real backend must."""

    def __init__(self) -> None:
        self.rendered = 0

    def describe(self) -> Mapping[str, Any]:
        return {"name": "renderer"}

    def generate(self, requests: Sequence[Generate]) -> list[Completion]:
        self._render(requests)
        zooms = (r.conversation.tools and len(r.conversation.views) == 1 for r in requests)
        return [Completion(CALL if zoom else "<answer>A</answer>") for zoom in zooms]

    def score(self, requests: Sequence[Score]) -> list[Scores]:
        self._render(requests)
        return [Scores(tuple(map(math.log, (0.4, 0.2, 0.2, 0.2)))) for _ in requests]

    def _render(self, requests: Sequence[Generate | Score]) -> None:
        for view in dict.fromkeys(view for request in requests for view in request.conversation.views):
            view.render()
            self.rendered += 1


def write(table: Path, size: float, rows_per_image: int) -> str:
    rows = 0
    with table.open("w", encoding="ascii") as file:
        file.write("index\tquestion\tanswer\tcategory\tA\tB\tC\tD\tcycle_category\timage\n")
        while file.tell() < size:
            picture((SIDE, SIDE), rows).save(jpeg := io.BytesIO(), "JPEG", quality=90)
            image = base64.b64encode(jpeg.getvalue()).decode()
            for _ in range(rows_per_image):
                item = f"{rows}\tWhich way?\t{'ABCD'[rows % 4]}\tsingle\tnorth\tsouth\teast\twest\t{rows % 4}"
                file.write(f"{item}\t{image}\n")
                rows += 1
    return (
        f"{table.stat().st_size / 1e9:.2f} GB, {rows} rows, {rows // rows_per_image} images of {SIDE}x{SIDE}"
    )


def load(table: Path) -> str:
    return f"{len(load_samples(table))} items"


def audit(table: Path) -> str:
    backend = Renderer()
    count = _probed(run_audit(backend, table, table.parent / "run", dialect="qwen3-vl"))
    return f"{count} items, {backend.rendered} views rendered"


def served(table: Path, url: str) -> str:
    summary = run_audit("scripted", table, table.parent / "served", dialect="qwen3-vl", base_url=url)
    return f"{_probed(summary)} items"


def _probed(summary: Mapping[str, Any]) -> int:
    if summary["errors"] or summary["step"]["calls"] != summary["n"]:
        raise RuntimeError("the audit did not probe one call for each item, so its memory means nothing")
    return int(summary["n"])


def _measured(stage: Callable[..., str], *arguments: Any) -> tuple[str, float, float]:
    start = time.perf_counter()
    outcome = stage(*arguments)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # bytes on macOS, else KiB
    return outcome, time.perf_counter() - start, peak / (2**20 if sys.platform == "darwin" else 2**10)


def measure(stage: Callable[..., str], table: Path, *arguments: Any) -> float:
    """Run it in a process of its own, with an empty image cache, and return its peak in MiB."""
    with tempfile.TemporaryDirectory(dir=table.parent) as cache:
        os.environ["VEG_RL_CACHE"] = cache
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            outcome, seconds, peak = process.submit(_measured, stage, table, *arguments).result()
    print(f"{stage.__name__:<6}{seconds:6.0f} s{peak:6.0f} MiB  {outcome}", flush=True)
    return peak


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gigabytes", type=float, default=2.0)
    parser.add_argument("--rows-per-image", type=int, default=4, help="HR-Bench has 4")
    parser.add_argument("--folder", type=Path, help="where to write; by default, the temporary folder")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=flags.folder) as folder:
        table = Path(folder, "hr_bench_4k.tsv")
        measure(write, table, flags.gigabytes * 1e9, flags.rows_per_image)
        with serving() as (url, _):
            peaks = measure(load, table), measure(audit, table), measure(served, table, url)
        return int(max(peaks) > BUDGET_MIB)


if __name__ == "__main__":
    sys.exit(main())
