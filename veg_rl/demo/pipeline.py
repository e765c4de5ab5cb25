"""The demo: make scenes and a starter, then hand them to the same recipe that a 7B model would get."""

import logging
from pathlib import Path
from typing import Any

from veg_rl.agent.loading import load_dialect
from veg_rl.audit import AuditSettings, Model, format_comparison, run_audit
from veg_rl.demo.folder import preparing, settings_for
from veg_rl.demo.scenes import make_scenes, write_items
from veg_rl.errors import InputError
from veg_rl.files import read_json
from veg_rl.gating import evaluate_gate, format_evaluation, train_gate

log = logging.getLogger(__name__)

_HERE = Path(__file__).parent
_LESSON_SCENES, _TRAIN_SCENES, _TEST_SCENES = 1500, 1000, 400
_GATE_SCENES, _GATE_BUDGET = 2000, 0.005
_BATCH = 128


def demo_settings(folder: Path) -> dict[str, Any]:
    """The recipe's settings for the scenes and the starter that `prepare` leaves in `folder`."""
    return settings_for(folder, _HERE / "recipe.yaml")


def prepare(folder: Path, seed: int) -> None:
    """Make `starter/`, `train.jsonl` and `test.jsonl` in `folder`, unless this seed's are there."""
    with preparing(folder / "demo.json", seed) as unfinished:
        if unfinished:
            _make(folder, seed)


def _make(folder: Path, seed: int) -> None:

    log.info("Drawing scenes, and teaching a small Qwen3-VL a sloppy habit of zooming.")
    from veg_rl.demo.starter import teach_starter

    write_items(folder / "train.jsonl", make_scenes(folder, "train", _TRAIN_SCENES, seed))
    write_items(folder / "test.jsonl", make_scenes(folder, "test", _TEST_SCENES, seed))
    lessons = make_scenes(folder, "lesson", _LESSON_SCENES, seed)
    teach_starter(folder / "starter", lessons, load_dialect(_HERE / "dialect.yaml"), seed)


def run_demo(out: str | Path, seed: int = 0) -> dict[str, Any]:
    """Run the demo in the folder `out`, and return the `comparison` and any `gate`'s figures."""
    out = Path(out)
    prepare(out, seed)

    from veg_rl.rewards.recipe.stages import parse_settings, run_recipe

    settings = demo_settings(out) | {"output_dir": str(out / "trained"), "audit_dir": str(out), "seed": seed}
    comparison = run_recipe(*parse_settings([], settings))
    assert comparison is not None, "the demo runs in one process"
    return {"comparison": comparison, "gate": _gate(out, seed)}


def _gate(out: Path, seed: int) -> dict[str, Any] | None:
    measured = out / "gate" / "evaluation.json"
    if measured.exists():
        return read_json(measured)
    log.info("Auditing the starter on other scenes, to train a gate for it.")
    write_items(out / "gate.jsonl", make_scenes(out, "gate", _GATE_SCENES, seed))
    with Model(out / "starter", device="cpu", batch_size=_BATCH) as starter:
        settings = AuditSettings(levels=("step",), counterfactuals=2, seed=seed)
        run_audit(starter, out / "gate.jsonl", out / "gate-audit", settings)
        try:
            gate = train_gate(out / "gate-audit", out / "gate", budget=_GATE_BUDGET, seed=seed)
        except InputError as error:  # having no gate is a result of the demo, not a user error
            log.warning("This starter gets %s.", error)
            return None
        return evaluate_gate(gate, starter, out / "test.jsonl", out / "gate", seed=seed)


def format_demo(result: dict[str, Any]) -> str:
    text = format_comparison(result["comparison"])
    if gate := result["gate"]:
        text += f"\n\nThe starter behind a gate, with no training, on the same {gate['n']} items:\n"
        text += format_evaluation(gate, tables=False)
    return text
