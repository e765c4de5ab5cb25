"""Steering a run from the recipe's command line: the best checkpoint, more steps, several sets, and QLoRA."""

import json
import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from launching import in_two
from pupils import build, identical, lora, pupil, recipe_flags, saved_weights
from pytest import approx
from scripted import write_items

from veg_rl import BackendError
from veg_rl.agent.loading import REMEMBERED
from veg_rl.audit import Model, merge_adapter, run_audit
from veg_rl.audit.store.folder import Run
from veg_rl.audit.store.trainings import Training
from veg_rl.backends.checkpoint import Checkpoint
from veg_rl.cli.recipe import main as recipe
from veg_rl.rewards.grpo.auditing import Auditor
from veg_rl.rewards.recipe.items import Splits
from veg_rl.rewards.teaching import teach
from veg_rl.settings.training import RecipeConfig

ACCURACY = {1: 0.2, 2: 0.9, 3: 0.5, 4: 0.4, 5: 1.0}  # by step
QUICK = "--survey false --per_device_train_batch_size 4 --logging_steps 1"


def read(path):
    return json.loads(path.read_text())


def steps(folder):
    return sorted(int(path.name.split("-")[1]) for path in folder.glob("checkpoint-*"))


def planted(_, model, folder):
    return {"audit/accuracy": ACCURACY[int(folder.name.split("-")[1])]}


@pytest.fixture
def train(tmp_path):
    return lambda more, out="out": recipe(recipe_flags(pupil(), tmp_path / out, f"{QUICK} {more}"))


@pytest.mark.parametrize("adapter", ["", "--use_peft"])
def test_a_run_that_its_audits_stop_ends_with_its_best_weights(train, tmp_path, monkeypatch, adapter):
    monkeypatch.setattr(Auditor, "_audit", planted)
    assert train(f"--max_steps 5 --audit_steps 1 --early_stopping_patience 2 --save_steps 1 {adapter}") == 0
    out, state = tmp_path / "out", read(tmp_path / "out/trainer_state.json")
    assert (state["global_step"], state["best_global_step"], steps(out)) == (4, 2, [2, 3, 4])
    assert identical(saved_weights(out), saved_weights(out / "checkpoint-2"))
    assert not identical(saved_weights(out), saved_weights(out / "checkpoint-4"))
    assert read(out / "checkpoint-4/trainer_state.json")["best_model_checkpoint"] == str(out / "checkpoint-2")
    assert Training(out).last_step == 2


def stopped_early(words):
    Auditor._audit = planted
    return recipe(words)


@pytest.mark.slow
@pytest.mark.parametrize("config", ["ddp", "fsdp"])
def test_two_processes_stop_together_on_the_best_weights(tmp_path, config):
    more = (
        f"{QUICK} --max_steps 5 --audit_steps 1 --early_stopping_patience 1 --per_device_train_batch_size 2"
    )
    assert in_two(config, stopped_early, recipe_flags(pupil(), tmp_path, more), precision="no") == [0, 0]
    assert read(tmp_path / "trainer_state.json")["global_step"] == 3
    assert identical(saved_weights(tmp_path), saved_weights(tmp_path / "checkpoint-2"))


def test_the_best_is_saved_and_chosen_on_other_items_than_the_verdicts(train, tmp_path, capsys):
    assert train("--max_steps 2 --save_strategy best --eval_steps 1 --metric_for_best_model audit/calls") == 0
    out, state = tmp_path / "out", read(tmp_path / "out/trainer_state.json")
    calls = {entry["step"]: entry["audit/calls"] for entry in state["log_history"] if "audit/calls" in entry}
    assert state["best_global_step"] == min(calls, key=calls.get) in steps(out) and len(calls) == 2
    chose, judged = ({r.image for r in Run.open(out / name).records} for name in ("audits/step-1", "after"))
    assert chose and judged and not chose & judged
    assert "Audit at step 2: accuracy" in capsys.readouterr().err


def test_more_steps_extend_a_finished_run_on_the_longer_schedule(train, tmp_path, capsys):
    constant = "--lr_scheduler_type constant"
    assert train(f"--max_steps 1 {constant}") == train(f"--max_steps 2 {constant}") == 0
    assert train(f"--max_steps 2 {constant}", "whole") == 0
    assert identical(saved_weights(tmp_path / "out"), saved_weights(tmp_path / "whole"))
    early, late = (Run.open(tmp_path / "out" / name).manifest.model for name in ("after-step-1", "after"))
    assert early["weights"] != late["weights"] == Checkpoint.find(tmp_path / "out").digests()["weights"]
    assert train(f"--max_steps 1 {constant}") == train(f"--max_steps 3 {constant} --seed 1") == 2

    assert train("--max_steps 1", "linear") == train("--max_steps 4 --save_steps 3", "linear") == 0
    logs = read(tmp_path / "linear/trainer_state.json")["log_history"]
    assert [entry["learning_rate"] for entry in logs if "loss" in entry] == approx(
        [1e-3, 7.5e-4, 5e-4, 2.5e-4]
    )
    assert steps(tmp_path / "linear") == [3, 4]

    shutil.rmtree(tmp_path / "whole/checkpoint-2")
    assert (
        train(f"--max_steps 3 {constant}", "whole") == 2 and "cannot be extended" in capsys.readouterr().err
    )
    assert (tmp_path / "whole/compare.json").exists() and (tmp_path / "whole" / REMEMBERED).exists()


@pytest.fixture
def sets(tmp_path):
    rows = write_items(tmp_path, ["uses"] * 24).read_text().splitlines(keepends=True)
    for name, own in (("small.jsonl", rows[:6]), ("large.jsonl", rows[6:])):
        (tmp_path / name).write_text("".join(own))
    return [str(tmp_path / "small.jsonl"), str(tmp_path / "large.jsonl")]


def test_weights_set_each_sets_share_and_leave_no_item_out(sets):
    splits = Splits.of(RecipeConfig(dataset_name=sets, dataset_weights=[3, 1]), 0, choosing=False)
    drawn = splits.weighted(splits.training)
    counts = Counter(sample.id.partition("/")[0] for sample in drawn)
    assert counts["small.jsonl"] == 3 * counts["large.jsonl"] and {*drawn} == {*splits.training}


def test_each_of_several_sets_gets_its_figures(sets, tmp_path):
    words = recipe_flags(
        pupil(), tmp_path / "out", f"{QUICK} --max_steps 2 --audit_share 0.5 --audit_limit 2"
    )
    words[3:4] = sets
    assert recipe([*words, "--dataset_weights", "1", "1", "--per_device_train_batch_size", "16"]) == 0
    logged = {name for entry in read(tmp_path / "out/trainer_state.json")["log_history"] for name in entry}
    assert {"veg/small.jsonl/accuracy", "veg/large.jsonl/calls"} <= logged
    assert read(tmp_path / "out/compare.json")["categories"].keys() == {"small.jsonl", "large.jsonl"}


def first_reading(model, out, **options):
    run_audit(model, pupil() / "items.jsonl", out, levels="step", limit=1, skip_check=True, **options)
    return Run.open(out).records[0].arms["tool"].evidence.readings[0].logprobs


def test_qlora_trains_audits_and_merges_in_one_precision(train, veg_rl, tmp_path):
    assert train("--max_steps 1 --use_peft --load_in_4bit --learning_rate 0.05") == 0
    out = tmp_path / "out"
    assert {Run.open(out / name).manifest.model["quantization"] for name in ("before", "after")} == {"nf4"}
    assert all(own.dtype == torch.float32 and own.any() for own in saved_weights(out).values())
    adapted = first_reading(out, tmp_path / "a")
    assert adapted != approx(first_reading(out, tmp_path / "b", load_in_4bit=False), abs=1e-3)
    assert veg_rl("merge-adapter", out, "--out", "merged")[0] == 0
    assert adapted == approx(first_reading("merged", tmp_path / "c"), abs=1e-3)


def test_teach_takes_qlora_and_more_steps(tmp_path):
    options = {"use_peft": True, "load_in_4bit": True, "call_share": 0}
    lengths = [
        teach(pupil(), pupil() / "items.jsonl", tmp_path, max_steps=n, **options)["steps"] for n in (1, 2)
    ]
    assert lengths == [1, 2] and Checkpoint.find(tmp_path).in_4bit


def test_a_merged_adapter_keeps_its_dialect_and_is_refused_if_it_reads_otherwise(veg_rl, monkeypatch):
    build(pupil(), "adapter", peft_config=lora(init_lora_weights=False)).save_model()
    code, out, _ = veg_rl("merge-adapter", "adapter", "--out", "merged")
    assert code == 0 and f"vllm serve {Path('merged').resolve()} " in out
    assert Model("merged").dialect() == Model("adapter").dialect() and not Checkpoint.find("merged").base
    assert veg_rl("merge-adapter", "merged", "--out", "again")[0] == 2
    assert veg_rl("merge-adapter", "adapter", "--out", pupil())[0] == 2

    monkeypatch.setattr("peft.LoraModel.merge_and_unload", lambda self, **_: self.unload())
    with pytest.raises(BackendError, match="scores move by"):
        merge_adapter("adapter", "lossy")
    assert not Path("lossy/config.json").exists()


def test_no_kernel_comes_from_the_hub_or_from_cudnn(tmp_path):
    torch.backends.cuda.enable_cudnn_sdp(True)
    trainer = build(pupil(), tmp_path, beta=0.1)
    assert not (trainer.model.use_kernels or trainer.ref_model.use_kernels)
    assert not torch.backends.cuda.cudnn_sdp_enabled() and trainer.args.model_init_kwargs is None


def test_checkpoints_that_the_disk_cannot_hold_are_refused_before_the_first_audit(
    train, tmp_path, monkeypatch, capsys
):
    size = sum(own.numel() * 4 for own in saved_weights(pupil()).values())
    monkeypatch.setattr(
        "shutil.disk_usage", lambda _: SimpleNamespace(free=9 * size)
    )  # three checkpoints only
    assert train("--max_steps 1") == 2 and "GiB of disk" in capsys.readouterr().err
    assert not (tmp_path / "out/before").exists()
