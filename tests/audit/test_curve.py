"""`curve`: every checkpoint of a training folder is audited once, alike, and as it was saved."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from scripted import Planted, small_dialect, write_items

from veg_rl import InputError
from veg_rl.agent.loading import remember_dialect
from veg_rl.audit import Model, run_curve
from veg_rl.backends.checkpoint import Checkpoint


@pytest.fixture
def save(checkpoint):
    def save(folder, shift):
        shutil.copytree(checkpoint(), folder, dirs_exist_ok=True)
        weights = load_file(folder / "model.safetensors")
        save_file({name: each + shift / 1000 for name, each in weights.items()}, folder / "model.safetensors")
        if shift:
            remember_dialect(small_dialect().with_settings(max_turn_tokens=4, max_calls=2), folder)
        return folder

    return save


@pytest.fixture
def training(save, tmp_path, monkeypatch):
    """A starter that knows no dialect, and the checkpoints of steps 20 and 100."""
    monkeypatch.setattr("veg_rl.audit.render.plots.comparison_plots", lambda _: {})
    starter = save(tmp_path / "starter", 0)
    for step in (20, 100):
        save(tmp_path / "trained" / f"checkpoint-{step}", step)
    began = {"model_name_or_path": str(starter), "weights": Checkpoint.find(starter).digests()["weights"]}
    (tmp_path / "trained" / "recipe.json").write_text(json.dumps({"model": began}))
    write_items(tmp_path, ["uses", "knows"])
    return tmp_path / "trained"


@pytest.fixture
def loaded(monkeypatch):
    """The names and dtypes of the models that are started. A planted model stands in for each."""
    started = []

    def start(model, *_):
        started.append((Path(model.name).name, model.dtype))
        own = {
            "name": model.name,
            "weights": Checkpoint.find(model.name).digests()["weights"],
            "dtype": "bfloat16",
        }
        backend = Planted()
        backend.describe = lambda: own
        return backend

    monkeypatch.setattr(Model, "_start", start)
    return started


def curve(training, **options):
    return run_curve(
        training, training.parent / "items.jsonl", **{"levels": "step", "skip_check": True} | options
    )


def steps(result):
    return [run["training_step"] for run in result["runs"]]


def test_the_command_audits_real_checkpoints(veg_rl, training):
    code, out, said = veg_rl("curve", "trained", "--data", "items.jsonl", "--levels", "step", "--json")
    assert code == 0, said
    result = json.loads(out)
    assert result == json.loads((training / "curve" / "compare.json").read_text())
    assert steps(result) == [0, 20, 100] and (training / "curve" / "export" / "runs.tex").exists()
    manifests = [json.loads(Path(run["folder"], "run.json").read_text()) for run in result["runs"]]
    assert [Path(each["model"]["name"]).name for each in manifests] == [
        "starter",
        "checkpoint-20",
        "checkpoint-100",
    ]
    assert len({each["model"]["weights"] for each in manifests}) == 3
    assert [each["dialect"]["limits"]["max_calls"] for each in manifests] == [2] * 3


def test_it_resumes_adds_new_weights_and_keeps_the_audits_of_deleted_ones(training, loaded, save):
    first = curve(training)
    assert loaded == [("starter", None), ("checkpoint-20", "bfloat16"), ("checkpoint-100", "bfloat16")]
    records = training / "curve" / "step-100" / "records.jsonl"
    records.write_text(records.read_text().splitlines(keepends=True)[0])
    loaded.clear()
    assert curve(training) == first and [name for name, _ in loaded] == ["starter", "checkpoint-100"]

    shutil.rmtree(training / "checkpoint-20")
    save(training, 130)
    (training / "trainer_state.json").write_text(json.dumps({"global_step": 130}))
    loaded.clear()
    assert steps(curve(training)) == [0, 20, 100, 130] and [name for name, _ in loaded] == [
        "starter",
        "trained",
    ]

    records.write_text(records.read_text().splitlines(keepends=True)[0])
    shutil.rmtree(training / "checkpoint-100")
    result = curve(training)
    assert (steps(result), result["n"]) == ([0, 20, 130], 2)


def test_finished_audits_of_other_items_weights_or_trainings_are_not_passed_off(training, loaded, save):
    curve(training)
    with pytest.raises(InputError, match=r"step-0 holds another run, which differs in items"):
        curve(training, limit=1)
    other = save(training.parent / "other" / "checkpoint-7", 7).parent
    with pytest.raises(InputError, match="step-20 is not an audit of"):
        curve(other, out=training / "curve", starter=training.parent / "starter")
    save(training / "checkpoint-100", 101)
    with pytest.raises(InputError, match=r"step-100 holds another run, which differs in model\.weights"):
        curve(training)


def test_the_starter_may_have_moved_or_be_unknown(training, loaded, save):
    shutil.rmtree(training.parent / "starter")
    with pytest.raises(InputError, match="no such folder; give it with --starter"):
        curve(training)
    (warning,) = curve(training, starter=save(training.parent / "wrong", 1))["warnings"]
    assert "not those that this training began with" in warning
    (training / "recipe.json").unlink()
    assert steps(curve(training, out=training / "late")) == [20, 100]


@pytest.mark.parametrize(
    ("folder", "options", "said"),
    [
        ("trained", {"levels": "policy"}, "needs the step level"),
        ("trained", {"shard": "0/2"}, "`shard` does not apply"),
        ("starter", {}, "holds no checkpoint-N"),
        ("nowhere", {}, "no such folder"),
    ],
)
def test_bad_input_is_refused_before_any_weights_load(training, loaded, folder, options, said):
    with pytest.raises(InputError, match=said):
        curve(training.parent / folder, **options)
    assert not loaded


@pytest.mark.parametrize("logs", [True, False])
def test_a_training_that_was_begun_again_does_not_join_the_curve(training, loaded, save, logs):
    def train(step, loss):
        for old in training.glob("checkpoint-*"):
            shutil.rmtree(old)
        state = {"log_history": [{"step": 5, "loss": loss}] * logs}
        (save(training / f"checkpoint-{step}", step) / "trainer_state.json").write_text(json.dumps(state))

    train(20, 0.5)
    curve(training)
    if logs:
        train(40, 0.5)  # it went on, and has deleted every checkpoint that was audited
        assert steps(curve(training)) == [0, 20, 40]
    train(60, 0.6)
    with pytest.raises(InputError, match="differs in training_log" if logs else "no log to show"):
        curve(training)
