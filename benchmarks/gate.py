"""The gate against its baselines, on the study's harder scenes and on free text.

    python benchmarks/gate.py --out runs/gate-benchmark [--scenes DIR] [--seeds 0 1 2] [--only hard|free_text]

Each has one starter. A seed draws the scenes to fit on, those to measure on, and the rollouts.
`--scenes` may name a folder that `prepare_hard` made with seed 0, which spares teaching that starter again.
"""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any

from tabulate import tabulate

from veg_rl.agent.loading import REMEMBERED, load_dialect
from veg_rl.audit import AuditSettings, Model, run_audit
from veg_rl.audit.render.tables import CHANGE, RATE
from veg_rl.demo.hard import prepare_hard
from veg_rl.demo.hard.scenes import make_hard_scenes
from veg_rl.demo.scenes import Scene, make_scenes
from veg_rl.demo.starter import teach_starter
from veg_rl.gating import evaluate_gate, format_evaluation, format_gate, train_gate
from veg_rl.gating.evaluation.tables import RULE_NAMES

BUDGET, FITTING, MEASURING = 0.01, 2000, 500
Draw = Callable[[Path, str, int, int], Sequence[Scene]]


def in_words(folder: Path, name: str, count: int, seed: int) -> list[Scene]:
    """The demo's scenes with no options. The starter spells the colour, a token for each letter."""

    def worded(scene: Scene) -> Scene:
        sample, question = scene.sample, scene.sample.question
        free = replace(sample, question=replace(question, options=()), answer=question.options[sample.gold])
        return replace(scene, sample=free)

    return list(map(worded, make_scenes(folder, name, count, seed)))


def speller(folder: Path) -> Path:
    if not (folder / "starter" / REMEMBERED).exists():
        dialect = load_dialect(str(files("veg_rl.demo") / "dialect.yaml")).with_settings(max_turn_tokens=12)
        teach_starter(folder / "starter", in_words(folder, "lesson", 1500, 0), dialect, 0)
    return folder / "starter"


def measure(starter: Path, draw: Draw, folder: Path, seed: int) -> dict[str, Any]:
    fitting, measuring = (
        [scene.sample for scene in draw(folder, f"gate-{name}", count, seed)]
        for name, count in (("fit", FITTING), ("test", MEASURING))
    )
    with Model(starter, batch_size=128) as model:
        run_audit(
            model, fitting, folder / "audit", AuditSettings(levels=("step",), counterfactuals=2, seed=seed)
        )
        gate = train_gate(folder / "audit", folder / "gate", budget=BUDGET, seed=seed)
        figures = evaluate_gate(gate, model, measuring, folder / "gate", seed=seed)
    (rule,) = gate.rules.values()
    quality = {name: rule.figures[name] for name in ("auc", "brier", "confidence_auc")}
    print(f"\n{folder}\n\n{format_gate(gate)}\n{quality}\n\n{format_evaluation(figures)}", flush=True)
    return figures


def table(runs: Sequence[dict[str, Any]]) -> str:
    def cell(rule: str, name: str, style: str, scale: int = 1) -> str:
        return ", ".join(style.format(scale * run["rules"][rule][name]) for run in runs)

    columns = {
        "Accuracy, %": ("accuracy", "{:.1f}", 100),
        "Calls": ("calls", "{:.2f}", 1),
        "Tokens saved, %": ("tokens_saved", "{:.0f}", 100),
        "Rescues lost": ("rescues_lost", "{}", 1),
    }
    rows = [
        [title, *(cell(rule, *column) for column in columns.values())] for rule, title in RULE_NAMES.items()
    ]
    margins = "; ".join(str(CHANGE.of(run["against_threshold"], "calls_change")) for run in runs)
    text = tabulate(rows, ["By seed", *columns], "github", disable_numparse=True)
    shares, times = (
        "; ".join(str(RATE.of(run, name)) for run in runs) for name in ("share_of_ceiling", "time_saved")
    )
    return (
        f"{text}\n\nThe gate's calls, less a plain threshold's at equal accuracy: {margins}\n"
        f"Calls saved, as a share of the ceiling's, %: {shares}\nWall time saved, %: {times}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--scenes", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--only", choices=["hard", "free_text"])
    args = parser.parse_args()
    if args.only != "free_text":
        prepare_hard(scenes := args.scenes or args.out / "hard.scenes")
        runs = [measure(scenes / "starter", make_hard_scenes, args.out / f"hard-{s}", s) for s in args.seeds]
        print(f"\nThe harder scenes\n\n{table(runs)}")
    if args.only != "hard":
        starter = speller(args.out / "speller")
        runs = [measure(starter, in_words, args.out / f"free_text-{s}", s) for s in args.seeds]
        print(f"\nFree text\n\n{table(runs)}")


if __name__ == "__main__":
    main()
