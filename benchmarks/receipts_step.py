"""A GRPO step on the receipts with the process reward, against the same step with the outcome alone.

    python benchmarks/receipts_step.py runs/receipts

The folder is that of a finished `recipes/receipts.py`. Both arms start from its model after the lessons, and
learn nothing, so they sample the same rollouts. They take turns step by step. The arm with VEG goes first, so
it pays for any image features that are not stored yet.
"""

import argparse
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from multiprocessing import get_context
from pathlib import Path

from shapes import machine, show, spread
from step import Clock

from veg_rl.audit import Model
from veg_rl.data import load_samples
from veg_rl.files import read_json, read_yaml
from veg_rl.rewards.common.starter import Starter
from veg_rl.rewards.grpo.trainer import VegTrainer
from veg_rl.rewards.recipe.stages import parse_settings
from veg_rl.rewards.recipe.surveying import chosen

SETTINGS = read_yaml(Path(__file__).parents[1] / "recipes/sroie/settings.yaml")["train"]
ARMS = {"veg": {}, "outcome_only": {"step_weight": 0, "stop_weight": 0}}


def dtype_of(run: Path) -> str:
    return str(read_json(run / "taught/teaching.json")["model"]["dtype"])


def measure(arm: str, run: Path, repeats: int, clock: Clock) -> tuple[list[float], dict[str, float]]:
    lessons, dtype = run / "trained/lessons", dtype_of(run)
    own = {
        "model_name_or_path": str(lessons),
        "feature_dir": str(run / "features"),
        "dtype": dtype,
        "seed": 0,
    }
    own |= {"max_steps": repeats + 1, "logging_steps": repeats + 1, "learning_rate": 0, "save_strategy": "no"}
    try:
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
            _, training, model = parse_settings([], SETTINGS | ARMS[arm] | own | {"output_dir": folder})
            starter, items = Starter.find(model, training), load_samples(run / "survey/items.jsonl")
            parts = {"processing_class": starter.checkpoint.load_processor(), "callbacks": [clock]}
            given = starter.load(training), training, chosen(items, training), Model(lessons).dialect()
            (trainer := VegTrainer(*given, **parts)).train()
    finally:
        for _ in range(repeats + 1 - len(clock.seconds)):  # after a failure, let the other finish
            clock.following.release()
    logs = trainer.state.log_history[0]
    return clock.seconds[1:], {name: logs[f"veg/{name}"] for name in ("calls", "accuracy", "probe_share")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("--repeats", type=int, default=4, help="timed steps of each arm")
    flags, context = parser.parse_args(), get_context("spawn")
    with context.Manager() as shared, ProcessPoolExecutor(2, context) as pool:
        turns = shared.Semaphore(1), shared.Semaphore(0)
        clocks = Clock(*turns), Clock(*reversed(turns))
        found = list(pool.map(measure, ARMS, [flags.run] * 2, [flags.repeats] * 2, clocks))
    figures = {arm: spread("seconds", own) | work for arm, (own, work) in zip(ARMS, found, strict=True)}
    own_dtype = {"dtype": dtype_of(flags.run)}
    ratios = [ours / theirs for ours, theirs in zip(found[0][0], found[1][0], strict=True)]
    show(figures | spread("veg_over_outcome_only", ratios) | machine() | own_dtype, as_json=False)


if __name__ == "__main__":
    main()
