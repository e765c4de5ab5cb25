"""The commands, as a user types them."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import yaml
from scripted import HABITS, Planted, small_dialect, write_items

from veg_rl.agent.loading import REMEMBERED, remember_dialect
from veg_rl.audit import AuditSettings, run_audit

SUMMARY_KEYS = {
    "policy": {"acc_tool", "acc_direct", "ate", "ate_ci"},
    "trajectory": {"random_crop", "noise", "blank"},
    "step": {"calls", "mean_veg", "mean_dm_real", "mean_dm_cf", "saturated", "poer", "mean_vmax"},
    "groups": {"no_call", "mode1", "mode2", "calibrated", "unscored"},
}


@pytest.fixture
def model(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(), tmp_path / "model")
    remember_dialect(small_dialect().with_settings(max_calls=3, max_turn_tokens=4), folder)
    return folder


@pytest.fixture
def audit(veg_rl, model, tmp_path):
    data = write_items(tmp_path / "data", ["uses"] * 3)

    def audit(*more):
        items = () if "--data" in more else ("--data", data)  # it may be given only once
        return veg_rl("audit", "--model", model, *items, "--out", "run", *more)

    return audit


def test_an_audit_of_a_real_checkpoint_leaves_the_documented_folder(audit, veg_rl, tmp_path):
    code, out, _ = audit("--crops", "gold", "--json")
    summary = json.loads(out)
    assert code == 0 and summary == json.loads((tmp_path / "run/summary.json").read_text())
    assert (summary["n"], summary["errors"], summary["mean_calls"], summary["step"]["scored"]) == (3, 0, 1, 3)
    for name, keys in SUMMARY_KEYS.items():
        assert keys <= summary[name].keys()
    manifest = json.loads((tmp_path / "run/run.json").read_text())
    assert manifest["dialect"]["limits"]["max_calls"] == 3 and "transformers" in manifest["versions"]

    (tmp_path / "run/report.html").unlink()
    code, out, _ = veg_rl("report", "run", "--tau-sat", "0.5")
    assert code == 0 and "mean VEG is" in " ".join(out.split())
    assert "above 0.5" in (tmp_path / "run/report.html").read_text()


def test_with_no_out_the_folder_is_named_after_the_model_and_the_data(veg_rl, model, tmp_path):
    data = write_items(tmp_path / "data", ["uses"])
    assert veg_rl("audit", "--model", model, "--data", data, "--levels", "policy")[0] == 0
    assert (tmp_path / "runs/model-items/summary.json").exists()


def test_flags_win_over_the_config_file(audit, tmp_path):
    (tmp_path / "audit.yaml").write_text(
        yaml.safe_dump({"levels": ["policy"], "max-calls": 7, "seed": 1, "limit": 1})
    )
    assert audit("--config", "audit.yaml", "--seed", "2")[0] == 0
    manifest = json.loads((tmp_path / "run/run.json").read_text())
    assert (manifest["settings"]["levels"], manifest["settings"]["seed"]) == (["policy"], 2)
    assert (manifest["dialect"]["limits"]["max_calls"], manifest["items"]["count"]) == (7, 1)


@pytest.mark.parametrize(("family", "dialect"), [("qwen3_vl", "qwen3-vl"), ("idefics3", "plain")])
def test_the_dialect_follows_the_model(audit, checkpoint, family, dialect):
    code, out, err = audit("--model", checkpoint(family), "--limit", 1, "--max-turn-tokens", 2, "--json")
    assert (code, json.loads(out)["dialect"]) == (0, dialect)
    assert ("Using the `plain` dialect" in err) == (dialect == "plain")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--data", "nothing.jsonl"], "nothing.jsonl does not exist"),
        (["--image-root", "elsewhere"], "line 1: the image elsewhere/0.png does not exist"),
        (["--data", "data/bad.jsonl"], "bad.jsonl, line 1: the answer 'up' is not among the options"),
        (["--model", "./nowhere"], "unknown model './nowhere'"),
        (["--model", "not a name"], "unknown model 'not a name'"),
        (["--model", "data"], "has no config.json"),
        (["--model", "text"], "is a gpt2 model, not an image-text-to-text"),
        (["--dialect", "klingon"], "unknown dialect 'klingon': give one of deepeyes, deepeyes-v2"),
        (["--levels", "policy,stop"], "`levels` should be 'policy', 'trajectory' or 'step'"),
        (["--max-calls", "0"], "max_calls"),
        (["--limit", "0"], "limit"),
        (["--device", "abacus"], "cannot use the device 'abacus'"),
        (["--out", "data/items.jsonl/run"], "is a file"),
        (["--config", "typo.yaml"], "typo.yaml: unknown key `sede`"),
        (["--sede", "1"], "unrecognized arguments"),
    ],
)
def test_bad_input_exits_2_with_one_message_before_any_work(audit, tmp_path, monkeypatch, flags, cause):
    monkeypatch.setattr(
        "veg_rl.backends.checkpoint.Checkpoint.load_model", lambda *_: pytest.fail("it loaded")
    )
    items = (tmp_path / "data/items.jsonl").read_text()
    (tmp_path / "data/bad.jsonl").write_text(items.replace('"answer": "A"', '"answer": "up"'))
    (tmp_path / "typo.yaml").write_text("sede: 1")
    (tmp_path / "text").mkdir()
    (tmp_path / "text/config.json").write_text('{"model_type": "gpt2"}')
    code, out, err = audit(*flags)
    assert (code, out, len(err.splitlines())) == (2, "", 1) and cause in err
    assert not (tmp_path / "run").exists()


def test_damaged_weights_are_bad_input(audit, model):
    weights = model / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    code, _, err = audit()
    assert code == 2 and "cannot load the weights" in err


def test_a_folder_resumes_only_with_the_same_settings_and_weights(audit, model, monkeypatch):
    assert audit("--limit", 1)[0] == audit("--limit", 1, "--batch-size", 2)[0] == 0
    weights = model / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"\0\0\0\x3f")
    code, _, err = audit("--limit", 1)
    assert code == 2 and "holds another run, which differs in model.weights" in err

    monkeypatch.setattr(
        "veg_rl.backends.checkpoint.Checkpoint.load_model", lambda *_: pytest.fail("it loaded")
    )
    (model / REMEMBERED).unlink()
    code, _, err = audit("--limit", 1)
    assert code == 2 and "holds another run, which differs in dialect" in err


def test_compare_exits_0_only_for_improved(veg_rl, tmp_path):
    data = write_items(tmp_path / "data", ["keeps_going"] * 12)
    stops = Planted({"keeps_going": replace(HABITS["keeps_going"], calls=1)})
    for name, model, calls in (("a", Planted(), 12), ("b", stops, 12), ("c", stops, 5)):
        run_audit(model, data, name, AuditSettings(levels="step"), dialect=small_dialect(), max_calls=calls)
    for runs, expected in (("ab", (0, "improved")), ("ba", (1, "not_improved"))):
        code, out, _ = veg_rl("compare", *runs, "--json", "--accuracy-margin", 0.25)
        assert (code, json.loads(out)["verdict"]) == expected
    assert [
        veg_rl("compare", *words, "--accuracy-margin", 0.25)[0]
        for words in (["a", "c"], ["a", "c", "--force"], ["a", "data"])
    ] == [
        2,
        0,
        2,
    ]


def test_ctrl_c_exits_130(audit, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("veg_rl.backends.hf.backend.TransformersBackend.generate", interrupt)
    code, _, err = audit()
    assert code == 130 and "Interrupted" in err


def test_the_demo_refuses_a_folder_that_holds_something_else(veg_rl, tmp_path):
    (tmp_path / "notes.txt").touch()
    assert veg_rl("demo", "--out", tmp_path)[0] == 2
    (tmp_path / "demo.json").write_text('{"format_version": 1, "seed": 3}')
    code, _, err = veg_rl("demo", "--out", tmp_path)
    assert code == 2 and "seed (3, then 0)" in err


@pytest.mark.parametrize(
    ("words", "absent"), [(["--help"], ["torch", "numpy"]), (["report", "nowhere"], ["torch"])]
)
def test_heavy_libraries_are_imported_only_when_needed(words, absent):
    program = "import sys; from veg_rl.cli import main\ntry: main(sys.argv[1:])\nfinally: print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", program, *words], capture_output=True, text=True
    ).stdout.split()
    assert "veg_rl.cli" in loaded and not set(absent) & set(loaded)
