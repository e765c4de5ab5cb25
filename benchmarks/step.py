"""The time of a training step with VEG, without it, and in TRL's own tool loop.

    python benchmarks/step.py [--json] [--shape 8b|quarter|sixteenth] [--photo-4k]

Every arm trains the same LoRA on rollouts of three calls and an answer, of 60 tokens a turn. Random weights
never call, so each token is computed and then overruled, and so is each reading. The readings decide how
much of the probe is needed, so there are two cases:

veg        half the rollouts are right; the second call finds the evidence, so every rollout has stop branches
veg_worst  all are right and every call raises the gap, so no counterfactual can be skipped

Each arm has a process of its own. On a CPU they take turns step by step, so that a drift in the machine's
speed meets all alike. One GPU cannot hold four models, so there they run one after another.
"""

import argparse
import json
import math
import random
import resource
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import replace
from multiprocessing import get_context
from typing import Any
from unittest.mock import patch

import torch
from peft import LoraConfig
from shapes import DEVICE, QWENS, Shape, machine, make_shape, now, show, spread
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from veg_rl.backends.hf.backend import TransformersBackend
from veg_rl.protocol import Score, Scores
from veg_rl.rewards.grpo.config import VegConfig
from veg_rl.rewards.grpo.trainer import VegTrainer
from veg_rl.rewards.stock import Zoom

CALLS = 3
ARMS = ("outcome_only", "veg", "veg_worst", "stock_trl")
GAPS = {"veg": (0.1, 0.1, 0.98, 0.98), "veg_worst": (0.1, 0.3, 0.5, 0.7)}  # at each checkpoint


class Script:
    """While a turn is being sampled, it overrules the model's head. No two rollouts say the same."""

    def __init__(self, shape: Shape, letters: str) -> None:
        self.tokens = 0
        self._shape, self._letters, self._rng = shape, letters, random.Random(0)
        self._turn, self._step, self._lines = 0, None, torch.empty(0)
        shape.model.get_output_embeddings().register_forward_hook(self._overrule)

    def around(self, generate: Callable[..., Any]) -> Callable[..., Any]:
        def scripted(*arguments: Any, **keywords: Any) -> Any:
            self._step = 0
            try:
                return generate(*arguments, **keywords)
            finally:
                self._turn, self._step = self._turn + 1, None

        return scripted

    def _overrule(self, _: Any, __: Any, logits: torch.Tensor) -> torch.Tensor | None:
        if self._step is None:
            return None
        if self._step == 0:
            self._lines = torch.tensor([self._line(row) for row in range(len(logits))], device=logits.device)
        self._step, self.tokens = self._step + 1, self.tokens + len(logits)
        return logits.scatter(-1, self._lines[:, None, self._step - 1, None], 1e4)

    def _line(self, row: int) -> list[int]:
        x, y = self._rng.randrange(100, 800), self._rng.randrange(100, 800)
        arguments = {"bbox_2d": [x, y, x + 192, y + 192], "label": "sign", "img_idx": 0}
        text = (
            f"<tool_call>\n{json.dumps({'name': 'image_zoom_in_tool', 'arguments': arguments})}\n</tool_call>"
        )
        if self._turn % (CALLS + 1) == CALLS:
            text = f"<answer>{self._letters[row % len(self._letters)]}</answer>"
        return list(
            self._shape.processor.tokenizer.encode(self._shape.padded(text + "<|im_end|>", self._rng))
        )


def planting(gaps: Sequence[float], score: Callable[..., Any]) -> Callable[..., list[Scores]]:
    def planted(backend: TransformersBackend, requests: Sequence[Score]) -> list[Scores]:
        if not all(isinstance(reply, Scores) for reply in score(backend, requests)):
            raise RuntimeError("a reading failed")
        own = [gaps[len(request.conversation.views) - 1] for request in requests]
        return [Scores((math.log((1 + 3 * g) / 4), *[math.log((1 - g) / 4)] * 3)) for g in own]

    return planted


class Clock(TrainerCallback):
    """Waits for its arm's turn before each step, and then hands the turn on. Both are semaphores."""

    def __init__(self, own: Any, following: Any) -> None:
        self.own, self.following = own, following
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.own.acquire()
        self._start = now()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(now() - self._start)
        print(f"A step took {self.seconds[-1]:.1f} s.", file=sys.stderr, flush=True)
        self.following.release()


def train(arm: str, flags: argparse.Namespace, folder: str, clock: Clock) -> dict[str, Any]:
    shape, steps = make_shape(flags.shape), flags.repeats + 1
    # The first step is not timed, and a small photo loads the kernels as well as a large one.
    samples = replace(shape, photo=(1408, 704)).samples(folder, flags.items)
    if flags.photo_4k:
        shape.photo, shape.dialect = (3840, 2160), shape.dialect.with_settings(max_pixels=3840 * 2176)
    samples += shape.samples(folder, flags.items * flags.repeats)
    # Ours shares a prompt within a micro-batch. TRL gains nothing from a larger one, which takes more memory.
    batch = 2 if arm == "stock_trl" else flags.group
    script = Script(shape, "A" if arm == "veg_worst" else "AB")
    rollouts = flags.items * flags.group
    settings = {
        "max_steps": steps,
        "shuffle_dataset": False,
        "num_generations": flags.group,
        "per_device_train_batch_size": batch,
        "gradient_accumulation_steps": rollouts // batch,
        "max_completion_length": 2048,
        "use_cpu": DEVICE == "cpu",
        "bf16": DEVICE == "cuda",
        "logging_steps": steps,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    lora = LoraConfig(r=16, target_modules=r".*language_model\..*_proj")
    parts = {"processing_class": shape.processor, "peft_config": lora, "callbacks": [clock]}
    if arm == "stock_trl":
        zoom, args = Zoom(shape.dialect), GRPOConfig(folder, **settings)
        trainer = GRPOTrainer(
            shape.model, outcome, args, zoom.dataset(samples), environment_factory=zoom.environment, **parts
        )
        sampling = GRPOTrainer, "_generate_single_turn"
    else:
        weights = {"step_weight": 0, "stop_weight": 0} if arm == "outcome_only" else {}
        args = VegConfig(folder, rollout_batch_size=rollouts, **settings, **weights)
        trainer = VegTrainer(shape.model, args, samples, shape.dialect, **parts)
        sampling = TransformersBackend, "generate"
    with (
        patch.object(*sampling, script.around(getattr(*sampling))),
        patch.object(TransformersBackend, "score", planting(GAPS.get(arm, ()), TransformersBackend.score)),
    ):
        trainer.train()
    logs = trainer.state.log_history[0]
    work = {
        "calls": logs.get("veg/calls", logs.get("tools/call_frequency")),
        "sampled_tokens": script.tokens / rollouts / steps,
        "stop_branches": logs.get("veg/stop_branches"),
        "probe_share": logs.get("veg/probe_share"),
    }
    if work["calls"] != CALLS or logs.get("tools/failure_frequency"):
        raise RuntimeError(f"{arm} did not follow the script, so its time means nothing: {logs}")
    return work


def measure(arm: str, flags: argparse.Namespace, clock: Clock) -> tuple[list[float], dict[str, Any]]:
    try:
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
            work = train(arm, flags, folder, clock)
    finally:
        for _ in range(flags.repeats + 1 - len(clock.seconds)):  # after a failure, let the others finish
            clock.following.release()
    on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts KiB
    peak = torch.cuda.max_memory_allocated() if DEVICE == "cuda" else on_host
    return clock.seconds[1:], work | {"peak_gib": round(peak / 2**30, 2)}  # the first step loads kernels


def outcome(completions: Sequence[Any], **_: Any) -> list[float]:
    return [float("<answer>A" in str(messages[-1]["content"])) for messages in completions]


def main() -> None:
    gpu = DEVICE == "cuda"
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shape", choices=QWENS, default="8b" if gpu else "sixteenth")
    parser.add_argument("--items", type=int, default=2 if gpu else 1, help="in a step")
    parser.add_argument("--group", type=int, default=8, help="rollouts of an item")
    parser.add_argument("--repeats", type=int, default=5, help="timed steps of each arm")
    parser.add_argument("--photo-4k", action="store_true", help="a photo of 8,160 tokens in place of 968")
    parser.add_argument("--json", action="store_true")
    flags = parser.parse_args()
    context = get_context("spawn")
    with (
        context.Manager() as shared,
        ProcessPoolExecutor(1 if gpu else len(ARMS), context, max_tasks_per_child=1) as pool,
    ):
        turns = [shared.Semaphore(int(gpu or arm == ARMS[0])) for arm in ARMS]
        clocks = map(Clock, turns, turns if gpu else [*turns[1:], turns[0]])
        found = dict(zip(ARMS, pool.map(measure, ARMS, [flags] * len(ARMS), clocks), strict=True))
    seconds = {arm: own for arm, (own, _) in found.items()}
    figures = {arm: spread("seconds", own) | work for arm, (own, work) in found.items()}
    for arm in GAPS:
        for other in ("outcome_only", "stock_trl"):
            figures |= spread(
                f"{arm}_over_{other}", [a / b for a, b in zip(seconds[arm], seconds[other], strict=True)]
            )
    show(figures | vars(flags) | machine(), as_json=flags.json)


if __name__ == "__main__":
    main()
