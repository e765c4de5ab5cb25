"""What a training run logs, what it warns of, and its audits on the way."""

import json
import logging
from dataclasses import replace

import pytest
import torch
from pytest import approx
from scripted import call, make_samples, small_dialect
from training import RIGHT, USELESS, WRONG, follow
from transformers import TrainerCallback

from veg_rl import InputError
from veg_rl.audit import AuditSettings, run_audit
from veg_rl.data import load_samples
from veg_rl.rewards.episodes.monitor import Monitor


@pytest.fixture
def warnings(caplog):
    caplog.set_level(logging.WARNING)
    return lambda about: [record.getMessage() for record in caplog.records if about in record.getMessage()]


def test_every_term_and_behaviour_is_logged(build):
    trainer = build(full_probe_every=1)
    trainer.train()
    logs = trainer.state.log_history[0]
    thought = len(trainer.processing_class.tokenizer.tokenize("Let me look 🙂"))
    expected = {
        "accuracy": 0.75,
        "calls": 1.25,
        "call_rate": 0.75,
        "mean_veg": 1.78 / 5,
        "scored": 1,
        "calibrated": 0.5,
        "mode2": 0.25,
        "no_call": 0.25,
        "credit": 0.2,
        "earned": 1.1 / 4,
        "penalties": -0.3 / 4,
        "stop_branches": 0.5,  # the third rollout calls and then answers when it already knows
        "all_wrong_groups": 0,
        "valid_format": 1,
        "reasoning_tokens": thought / 4,
    }
    assert {name: logs[f"veg/{name}"] for name in expected} == approx(expected, abs=1e-6)
    assert logs["rewards/correctness/mean"] == logs["reward"] == 0.75 and 0 < logs["veg/probe_share"] < 1


def test_a_run_that_earns_nothing_says_so(build, warnings):
    whole_image = call((0, 0, 1000, 1000))
    trainer = build([[whole_image, WRONG], [call(USELESS), WRONG], [WRONG], [WRONG]], full_probe_every=1)
    trainer.train()
    logs = trainer.state.log_history[0]
    assert (logs["veg/all_wrong_groups"], logs["veg/scored"]) == (1, 0.5)
    assert warnings("`correctness` was zero") and warnings("`veg/earned` was zero")
    assert not warnings("valid_format")  # its weight is 0


def test_a_healthy_run_is_not_warned(build, warnings):
    build().train()
    assert not warnings("Step ")


def test_a_term_is_named_once_after_ten_empty_batches(warnings):
    monitor = Monitor(1.0)
    for step in range(30):
        monitor.see_terms(step, {"dead": step < 3, "rare": step % 10 == 0}, last=step == 29)
    assert warnings("zero") == ["Step 12: The reward term `dead` was zero for every rollout of 10 batches."]


@pytest.mark.parametrize(
    ("rates", "history", "warned"),
    [
        ([0.9 - 0.03 * step for step in range(31)], [], 1),
        ([0.9] * 10 + [0.4] * 20, [], 0),  # it only dropped the useless calls
        ([0.9] * 10 + [0] + [0.9] * 10, [], 0),  # one batch of easy items
        ([0.05] * 5, [{"veg/call_rate": 0.9}], 1),  # resumed
    ],
)
def test_a_sliding_call_rate_is_warned_of(warnings, rates, history, warned):
    monitor = Monitor(1.0)
    for step, rate in enumerate(rates):
        monitor.see_call_rate(step, rate, history)
    assert len(warnings("call rate is collapsing")) == warned


def test_the_trainer_notices_when_its_policy_stops_calling(build, warnings, monkeypatch):
    trainer = build(max_steps=7, step_weight=0, stop_weight=0, learning_rate=0.0)

    class GiveUp(TrainerCallback):
        def on_log(self, *_, **__):
            follow(monkeypatch, trainer.processing_class.tokenizer, [[RIGHT]] * 4)

    trainer.add_callback(GiveUp())
    trainer.train()
    assert warnings("call rate is collapsing")


def test_audit_items_that_show_a_training_image_are_refused(build, sample):
    with pytest.raises(InputError, match="such as 'twin', show an image that training has too"):
        build(held_out=[replace(sample, id="twin")])


def test_items_without_gold_never_reach_training(sample, tmp_path):
    row = {"id": "q", "image": sample.question.photo.path, "question": "Where?", "options": ["a", "b"]}
    (tmp_path / "items.jsonl").write_text(json.dumps(row))
    with pytest.raises(InputError, match=r"items\.jsonl.*answer"):
        load_samples(tmp_path / "items.jsonl")


def test_the_callback_audits_the_current_weights_and_leaves_training_alone(build, tmp_path):
    held_out = make_samples(tmp_path / "held", ["uses"] * 3)[1:]
    dialect = small_dialect().with_settings(max_turn_tokens=4)

    def noise(completion_ids, **_):
        return [sum(ids) % 7 for ids in completion_ids]

    def train(**settings):
        trainer = build(
            None, dialect=dialect, max_steps=4, reward_funcs=[noise], held_out=held_out, **settings
        )
        trainer.train()
        return trainer

    plain, audited = train(), train(audit_steps=2)
    assert all(map(torch.equal, plain.model.parameters(), audited.model.parameters()))
    logs = [entry for entry in audited.state.log_history if "audit/accuracy" in entry]
    assert [entry["step"] for entry in logs] == [2, 4]

    audited.save_model(tmp_path / "saved")
    settings = AuditSettings(corruptions=("random_crop",), seed=audited.args.seed)
    saved = run_audit(tmp_path / "saved", held_out, tmp_path / "again", settings)
    early, late = (json.loads((tmp_path / f"out/audits/step-{n}/summary.json").read_text()) for n in (2, 4))
    masses = [summary["guards"]["readout"]["mass"] for summary in (saved, late, early)]
    assert masses[0] == approx(masses[1], rel=1e-3) and masses[0] != approx(masses[2], rel=1e-2)
    assert logs[1]["audit/no_call"] == saved["groups"]["no_call"]["share"]
