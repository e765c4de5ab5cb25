"""The recipe and the demo, end to end, cut down to seconds. The full-size runs are marked slow."""

import json
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from veg_rl.agent import load_dialect
from veg_rl.audit.store.folder import Run
from veg_rl.cli import main as veg_rl
from veg_rl.cli.recipe import main as recipe
from veg_rl.demo import pipeline, starter
from veg_rl.files import read_yaml
from veg_rl.rewards.recipe.stages import parse_settings
from veg_rl.rewards.teaching import teach

RECIPE = Path(__file__).parents[2] / "recipes" / "grpo_veg.py"
# The YAML that is not named after a script of its own.
SHIPPED = sorted(path for path in RECIPE.parent.glob("*.yaml") if not path.with_suffix(".py").exists())
BIN = Path(sys.executable).parent


def read(path):
    return json.loads(path.read_text())


@pytest.fixture(scope="module")
def shrunk():
    settings = pipeline.demo_settings
    with pytest.MonkeyPatch.context() as patch:
        for name, count in (("_LESSON_SCENES", 100), ("_TRAIN_SCENES", 40), ("_TEST_SCENES", 12)):
            patch.setattr(pipeline, name, count)
        patch.setattr(pipeline, "_GATE_SCENES", 8)
        patch.setattr(starter, "teach_starter", partial(starter.teach_starter, steps=30))
        patch.setattr(pipeline, "demo_settings", lambda folder: settings(folder) | {"max_steps": 2})
        yield


@pytest.fixture(scope="module")
def demo(shrunk, tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    assert veg_rl(["demo", "--out", str(folder), "--seed", "5"]) == 0
    return folder


@pytest.fixture
def flags(demo, tmp_path):
    words = "--max_steps 2 --learning_rate 1e-2 --num_generations 4 --audit_levels step"
    words += f" --output_dir {tmp_path / 'out'}"
    return [
        "--model_name_or_path",
        str(demo / "starter"),
        "--dataset_name",
        str(demo / "train.jsonl"),
        *words.split(),
    ]


def test_the_demo_leaves_what_it_promises(demo):
    assert {"before", "after", "compare.json", "starter", "trained", "test.jsonl"} <= {
        p.name for p in demo.iterdir()
    }
    assert read(demo / "starter/config.json")["architectures"] == ["Qwen3VLForConditionalGeneration"]
    before, after = (load_file(demo / name / "model.safetensors") for name in ("starter", "trained"))
    assert any(not torch.equal(before[name], after[name]) for name in before)
    assert read(demo / "before/summary.json")["mean_calls"] > 0
    assert read(demo / "compare.json")["n"] == 12


def test_teach_takes_the_demos_starter_and_items_with_no_flags(demo, tmp_path):
    result = teach(demo / "starter", demo / "train.jsonl", tmp_path)
    logs = read(tmp_path / "trainer_state.json")["log_history"]
    assert result["steps"] == 5 and [entry["failed"] for entry in logs if "failed" in entry] == [0]


def test_the_demo_again_repeats_no_work(demo, capsys):
    made = [demo / "starter/model.safetensors", demo / "trained/model.safetensors"]
    times = [path.stat().st_mtime_ns for path in made]
    assert veg_rl(["demo", "--out", str(demo), "--seed", "5"]) == 0
    out, said = capsys.readouterr()
    assert out.endswith(f"Verdict: {read(demo / 'compare.json')['verdict']}\n") and "gets no gate" in said
    assert [path.stat().st_mtime_ns for path in made] == times


def test_the_demo_ends_with_a_gate_that_the_command_measures_alike(demo, tmp_path, monkeypatch, capsys):
    """So briefly taught a starter knows nothing, so the budget is wide."""
    folder = shutil.copytree(demo, tmp_path / "demo", ignore=shutil.ignore_patterns("gate*"))
    for name, value in {
        "demo.pipeline._GATE_SCENES": 70,
        "demo.pipeline._GATE_BUDGET": 0.9,
    }.items():
        monkeypatch.setattr(f"veg_rl.{name}", value)
    monkeypatch.setattr("veg_rl.audit.figures.trust._at_chance", lambda _: ())  # so short a teaching is
    figures = pipeline._gate(folder, 5)
    assert "The gate saves" in pipeline.format_demo(
        {"comparison": read(demo / "compare.json"), "gate": figures}
    )
    words = ["gate", "eval", "--gate", folder / "gate", "--model", folder / "starter", "--seed", 5, "--json"]
    capsys.readouterr()
    assert veg_rl([*map(str, words), "--data", str(folder / "test.jsonl"), "--out", str(tmp_path)]) == 0
    again = json.loads(capsys.readouterr().out)
    assert again["calls_saved"] == figures["calls_saved"] > 0 and again["warnings"] == []
    assert again["rules"]["always_allow"]["calls"] == read(demo / "before/summary.json")["mean_calls"]
    assert veg_rl([*map(str, words), "--data", str(folder / "gate.jsonl"), "--out", str(tmp_path)]) == 2


def test_the_trained_checkpoint_audits_again_with_no_further_flags(demo, tmp_path):
    words = ["--model", demo / "trained", "--data", demo / "test.jsonl", "--out", tmp_path, "--seed", 5]
    assert veg_rl(["audit", *map(str, words)]) == 0
    again, original = Run.open(tmp_path), Run.open(demo / "after")
    assert (
        again.manifest.dialect == original.manifest.dialect and again.manifest.dialect.limits.max_calls == 4
    )
    for one, other in zip(again.records, original.records, strict=True):
        assert one.arms["tool"].trajectory == other.arms["tool"].trajectory


def test_with_no_arguments_the_recipe_trains_the_demos_starter(shrunk, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert recipe([]) == 0
    assert read(tmp_path / "runs/grpo_veg/recipe.json")["model"]["model_name_or_path"].endswith(
        "demo/starter"
    )
    assert read(tmp_path / "runs/grpo_veg/compare.json")["n"] == 12


def test_accelerate_launch_leaves_an_adapter_that_the_audit_opens_with_no_further_flags(demo, tmp_path):
    command = [BIN / "accelerate", "launch", RECIPE, "--model_name_or_path", demo / "starter"]
    command += ["--dataset_name", demo / "train.jsonl", "--use_peft", "--max_steps", "3", "--output_dir", "D"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Verdict: " in done.stdout and not (tmp_path / "D/model.safetensors").exists()
    assert all(weight.any() for weight in load_file(tmp_path / "D/adapter_model.safetensors").values())
    words = ["--model", tmp_path / "D", "--data", demo / "test.jsonl", "--out", tmp_path / "audit"]
    assert veg_rl(["audit", *map(str, words)]) == 0
    run = Run.open(tmp_path / "audit")
    assert len(run.records) == 12 and run.manifest.dialect.name == "demo"


def test_an_adapter_is_audited_on_items_split_off(flags, tmp_path):
    assert recipe([*flags, "--use_peft", "--max_calls", "2"]) == 0
    before, after = (Run.open(tmp_path / "out" / name) for name in ("before", "after"))
    assert len(after.records) == 4 and after.manifest.dialect.limits.max_calls == 2
    first_readings = [run.records[0].arms["tool"].evidence.readings[0].logprobs for run in (before, after)]
    assert first_readings[0] != pytest.approx(first_readings[1], abs=1e-4)


def test_a_users_reward_is_trained_on_and_its_risk_is_named_once(flags, demo, tmp_path, capsys):
    (tmp_path / "mine.py").write_text("def seven(completions, **_): return [7.0] * len(completions)")
    more = ["--reward_funcs", f"{tmp_path / 'mine.py'}:seven", "--audit_dataset", str(demo / "test.jsonl")]
    assert recipe([*flags, *more, "--audit_limit", "2", "--audit_steps", "2"]) == 0
    said = capsys.readouterr().err
    assert said.count("can outrank") == 1 and said.index("can outrank") < said.index(
        "Auditing the model before"
    )
    logs = read(tmp_path / "out/trainer_state.json")["log_history"]
    assert "audit/accuracy" in logs[0] and logs[1]["rewards/seven/mean"] == 7
    assert read(tmp_path / "out/recipe.json")["reward_funcs"] == more[1:2]


def test_there_is_a_recipe_for_each_model():
    large = {f"{name}-{n}gpu" for name in ("qwen2.5-vl-7b", "qwen3-vl-4b", "qwen3-vl-8b") for n in (1, 8)}
    assert {"demo", "smolvlm-lora", *large} <= {path.stem for path in SHIPPED}


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
def test_each_shipped_recipe_parses_and_says_if_it_has_run(path):
    settings, training, model = parse_settings([], read_yaml(path))
    assert "# Status: " in path.read_text() and f"--config recipes/{path.name}" in path.read_text()
    assert "step" in settings.audit_levels
    if model.model_name_or_path:
        dialect = load_dialect(settings.dialect).with_settings(max_calls=settings.max_calls)
        assert training.for_training(dialect).limits.max_tokens == training.max_completion_length
        if training.use_vllm:  # a photo at the cap, 1,024 tokens of text, and the completion
            photo = settings.max_pixels // dialect.images.overview.factor**2
            assert photo + 1024 + training.max_completion_length <= training.vllm_max_model_length
        assert model.use_peft or path.stem.endswith("8gpu")


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (["--dataset_name", "nothing.jsonl"], "nothing.jsonl does not exist"),
        (["--model_name_or_path", "./nowhere"], "unknown model"),
        (["--dialect", "klingon"], "unknown dialect"),
        (["--audit_levels", "policy"], "must include step"),
        (["--per_device_train_batch_size", "400"], "one batch needs 100 training items"),
        (["--num_generations", "3"], "divisible"),
        (["--max_steps", "many"], "max_steps"),
        (["--metric_for_best_model", "loss"], "is one of audit/accuracy"),
        (["--min_p", "0.1"], "not supported"),
        (["--reward_funcs", "nothing.py:mine"], "cannot load the reward function"),
        (["--reward_weights", "1"], "1 reward_weights for 0"),
        (["--wording", "nothing.yaml"], "nothing.yaml"),
        (["--resume_from_checkpoint", "nowhere"], "cannot resume from nowhere"),
        (["--enable_jit_checkpoint"], "enable_jit_checkpoint"),
        (["--save_on_each_node"], "save_on_each_node"),
        (["--sync_ref_model", "--beta", "0.1"], "sync_ref_model"),
        (["--sede", "1"], "--sede"),
        (["--config", "typo.yaml"], "unknown setting `sede`"),
    ],
)
def test_bad_input_exits_2_before_any_work(flags, more, cause, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "typo.yaml").write_text("sede: 1")
    if "--dataset_name" in more:  # it may be given only once
        flags = flags[: (at := flags.index("--dataset_name"))] + flags[at + 2 :]
    assert recipe([*flags, *more]) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert cause in message and not (tmp_path / "out").exists()


def test_an_output_folder_with_another_model_or_run_is_refused(flags, demo, capsys):
    assert recipe([*flags, "--output_dir", str(demo / "starter")]) == 2
    assert recipe([*flags, "--output_dir", str(demo / "trained")]) == 2
    assert recipe([*flags, "--audit_dir", str(demo)]) == 2
    model, run, audit = capsys.readouterr().err.splitlines()
    assert "but no recipe.json" in model and "holds another run" in run and "after holds another" in audit


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "results"),
    [
        ([BIN / "veg-rl", "demo", "--out", "demo", "--seed", "7"], "demo"),
        ([BIN / "accelerate", "launch", RECIPE], "runs/grpo_veg"),
    ],
    ids=["demo", "recipe"],
)
def test_at_full_size_the_starter_improves(tmp_path, command, results):
    subprocess.run(command, cwd=tmp_path, check=True)
    comparison = read(tmp_path / results / "compare.json")
    checks = comparison["checks"]
    assert comparison["verdict"] == "improved" and checks["calibrated"]["change"] >= 0.25
    assert checks["modes_or_unscored"]["after"] <= 0.1 and checks["accuracy"]["change"] >= 0
    if results == "demo":
        gate = read(tmp_path / "demo/gate/evaluation.json")
        # About half of the starter's calls are needless, so 400 items fall on either side of that.
        assert gate["calls_saved_ci"][1] >= 0.5 and gate["tokens_saved"] >= 0.35
        assert gate["acc_change_ci"][1] >= -0.005
