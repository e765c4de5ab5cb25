"""A progress bar for training, and the time that each stage took."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tqdm import tqdm
from transformers import PrinterCallback, ProgressCallback, TrainerCallback

from veg_rl.files import read_json, write_json

TIMES = "times.json"


@contextmanager
def timed(folder: Path, stage: str, *, main: bool = True) -> Iterator[None]:
    """Add the stage's seconds to `times.json`: by the clock, and of this process's CPU. A crash adds none."""
    started = time.perf_counter(), time.process_time()
    yield
    if main:
        spent = {"seconds": time.perf_counter() - started[0], "cpu_seconds": time.process_time() - started[1]}
        times: dict[str, Any] = (
            read_json(folder / TIMES) if (folder / TIMES).exists() else {"format_version": 1}
        )
        times[stage] = {
            name: round(own + times.get(stage, {}).get(name, 0), 1) for name, own in spent.items()
        }
        write_json(folder / TIMES, times)


def show_progress(trainer: Any, title: str, shown: Mapping[str, str]) -> None:
    """Replace the stock bar, which prints about forty metrics. `shown` maps metric names to labels."""
    for stock in (ProgressCallback, PrinterCallback):
        trainer.remove_callback(stock)
    trainer.add_callback(_Bar(title, shown))


class _Bar(TrainerCallback):
    def __init__(self, title: str, shown: Mapping[str, str]) -> None:
        self._title, self._shown = title, shown

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._bar = tqdm(
            total=state.max_steps,
            initial=state.global_step,
            desc=self._title,
            unit="step",
            mininterval=1,
            disable=not state.is_world_process_zero,
        )

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._bar.update()

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, float], **_: Any) -> None:
        if shown := {name: f"{logs[key]:.2f}" for key, name in self._shown.items() if key in logs}:
            self._bar.set_postfix(shown, refresh=False)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._bar.close()
