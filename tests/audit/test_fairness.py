"""Our own verdicts blame the model only for what it did, and our own interface says what it does."""

import errno
import json
import logging
import math
from dataclasses import replace

import pytest
import transformers
from pytest import approx
from safetensors import SafetensorError
from scouts import MIX, audited
from scripted import MARK_BOX, Planted, call, make_samples, small_dialect, write_items
from training import CONVINCING, RIGHT, USELESS, rolled_out

from veg_rl import InputError
from veg_rl.audit import AuditSettings, compare, format_summary, report, run_audit
from veg_rl.audit.store.folder import Run
from veg_rl.cli.recipe import main as recipe
from veg_rl.gating import train_gate
from veg_rl.images import Box
from veg_rl.nouns import Group
from veg_rl.protocol import Scores


@pytest.fixture
def audit(tmp_path):
    def audit(model, kinds, out="run", change=lambda sample: sample, **options):
        samples = [*map(change, make_samples(tmp_path / "data", kinds))]
        return run_audit(model, samples, tmp_path / out, dialect=small_dialect(), **options)

    return audit


def test_a_second_call_of_the_same_turn_is_judged_after_the_first_ones_crop(build):
    trainer = build(
        [[call(CONVINCING) + call(USELESS), RIGHT], [RIGHT], [RIGHT], [RIGHT]], full_probe_every=1
    )
    episode = rolled_out(trainer)["episodes"][0]
    assert episode.call_credit(trainer.args, group_solved=True) == approx([0.7, -0.2])
    diagnosis = episode.diagnosis
    assert (diagnosis.poer, diagnosis.wasted, diagnosis.group) == (0.5, 1, Group.MODE2)


def test_gold_crops_are_not_held_against_the_model(audit):
    boxes = MARK_BOX, Box(120, 120, 160, 160)
    summary = audit(Planted(), ["uses"], change=lambda sample: replace(sample, boxes=boxes), crops="gold")
    assert summary["groups"]["calibrated"]["count"] == 1 and summary["step"]["poer"] is None
    assert "call without looking" not in format_summary(summary)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"dtype": "float32"}, {"dtype": "bfloat16"}),
        ({}, {"scores": "top_logprobs"}),
        ({"scores": "top_logprobs", "top_logprobs": 20}, {"scores": "top_logprobs", "top_logprobs": 5}),
    ],
)
def test_runs_of_another_precision_or_way_of_scoring_are_not_compared(audit, tmp_path, one, other):
    for name, facts in (("one", one), ("other", other)):
        model = Planted()
        model.describe = lambda facts=facts: {"name": "planted", **facts}
        audit(model, ["uses"] * 2, name)
    with pytest.raises(InputError, match=f"differ in {[*other][-1]}"):
        compare(tmp_path / "one", tmp_path / "other")
    assert "differ in" in compare(tmp_path / "one", tmp_path / "other", force=True)["warnings"][0]


def test_one_image_decides_nothing(audit, tmp_path):
    audit(Planted(), ["uses"])
    assert compare(tmp_path / "run", tmp_path / "run")["verdict"] == "inconclusive"


def test_settings_are_keywords_too_and_recordings_need_no_data(audit, tmp_path):
    audit(
        Planted(), ["uses"], settings=AuditSettings(seed=5, tau_sat=0.9), seed=1, levels="step", epsilon=0.2
    )
    expected = AuditSettings(seed=1, tau_sat=0.9, levels=("step",), epsilon=0.2, shuffle_options=False)
    assert Run.open(tmp_path / "run").manifest.settings == expected

    path = write_items(tmp_path / "data", ["never"])
    messages = [{"role": "assistant", "content": "<answer>A</answer>"}]
    path.write_text(json.dumps(json.loads(path.read_text()) | {"messages": messages}))
    summary = run_audit(Planted(), None, tmp_path / "replay", trajectories=path, dialect=small_dialect())
    assert summary["recorded"] and summary["arms"]["tool"]["acc"] == 1
    with pytest.raises(InputError, match="give `data`"):
        run_audit(Planted(), None, tmp_path / "none", dialect=small_dialect())


def test_a_backend_of_ones_own_may_count_nothing_at_first_and_dicts_are_no_items(audit, tmp_path):
    model = Planted()
    model.usage = lambda: {"prompt_tokens": 7} if model.requests else {}
    assert audit(model, ["uses"], skip_check=True)["usage"] == {"prompt_tokens": 7}
    with pytest.raises(InputError, match="item 0 of the data is a dict, not a Sample"):
        run_audit(model, [{"question": "?"}], tmp_path / "dicts", dialect=small_dialect())


def test_scores_that_are_not_numbers_fail_their_item(audit):
    model = Planted()
    read = model._read
    model._read = lambda slot: Scores((math.nan,) * 4) if model._look(slot)[0] == 1 else read(slot)
    assert audit(model, ["uses"] * 2)["errors"] == 1


def test_the_recipe_says_what_it_deletes_and_refuses_a_missing_logger_at_once(
    can_train, checkpoint, tmp_path, capsys
):
    words = f"--model_name_or_path {checkpoint()} --dataset_name {write_items(tmp_path, ['uses'] * 4)}"
    words += f" --output_dir {tmp_path / 'out'} --num_generations 4 --per_device_train_batch_size 4"
    assert recipe([*words.split(), "--report_to", "tensorboard"]) == 2
    assert "`report_to` cannot be used" in capsys.readouterr().err and not (tmp_path / "out").exists()

    def stop(*_):
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("veg_rl.rewards.recipe.stages._Run.audit", stop)
        assert recipe([*words.split(), "--report_to", "none"]) == 130
    assert "Only the newest 2 checkpoints are kept" in capsys.readouterr().err


def test_a_full_disk_while_saving_is_one_message(build, monkeypatch):
    def full(*_, **__):
        raise SafetensorError("Error while serializing: I/O error: No space left on device (os error 28)")

    monkeypatch.setattr(transformers.Trainer, "_save", full)
    with pytest.raises(OSError, match=r"no room to save .*checkpoint-1") as raised:
        build(save_strategy="steps", save_steps=1).train()
    assert raised.value.errno == errno.ENOSPC  # which every command turns into its message


def test_a_gate_says_that_its_run_is_unfinished(tmp_path, caplog):
    folder = audited(tmp_path, MIX * 2)
    records = folder / "records.jsonl"
    records.write_text("".join(records.read_text().splitlines(keepends=True)[:4]))
    with caplog.at_level(logging.WARNING), pytest.raises(InputError):
        train_gate(folder, tmp_path / "gate")
    assert "is unfinished: 4 of its audit's 8 items" in caplog.text


def test_a_model_at_chance_is_warned_of(audit, tmp_path):
    summary = audit(Planted(), ["uses"] * 3 + ["ignores"] * 9)
    assert "clearly better than chance (25%)" in " ".join(summary["warnings"])
    assert "chance" not in " ".join(audit(Planted(), ["uses"] * 12, "good")["warnings"])
    assert report(tmp_path / "run") == summary
