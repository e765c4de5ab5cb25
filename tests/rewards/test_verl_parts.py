"""The parts of the plug-in for verl that need no verl, against hand arithmetic."""

import json
import math
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest
import tiny
import torch
from scripted import small_dialect, write_items

from veg_rl import BackendError, InputError
from veg_rl.agent.prompts import answer_slot, conversation
from veg_rl.backends.tokens.turns import TurnRules
from veg_rl.data import load_samples
from veg_rl.models.encoders import make_encoder
from veg_rl.nouns import Trajectory
from veg_rl.protocol import Failure, Score
from veg_rl.rewards import versions
from veg_rl.rewards.verl import items
from veg_rl.rewards.verl.advantages import estimate, with_credit
from veg_rl.rewards.verl.backend import VerlBackend
from veg_rl.rewards.verl.batches import Batches, Earnings, Record
from veg_rl.rewards.verl.settings import Settings

# Item, mask, outcome and each turn's credit. The third was not judged, and the last has no sibling.
ROLLOUTS = [
    ("a", [1, 1, 0, 1, 1, 0, 1], 1, [0.7, -0.2, 0]),
    ("a", [1], 0, [0]),
    ("a", [0, 0], 0, [0]),
    ("b", [1, 1, 0, 1], 1, [0.4, 0]),
]
Z = 0.5 / (math.sqrt(0.5) + 1e-4)


@pytest.mark.parametrize(
    ("credit_to", "scale", "first", "second"),
    [
        ("turn", True, [Z + 0.5, Z, Z], -Z - 0.5),  # 0.5 and 0 lie ahead of the first turns
        ("turn", False, [1, 0.5, 0.5], -1),
        ("rollout", False, [1, 1, 1], -1),
        ("reward", True, [1 / (math.sqrt(2) + 1e-4)] * 3, -1 / (math.sqrt(2) + 1e-4)),  # rewards 2 and 0
    ],
)
def test_advantages_by_hand(credit_to, scale, first, second):
    rewards, masks = torch.zeros(4, 7), torch.zeros(4, 7, dtype=torch.long)
    for row, (_, mask, outcome, credit) in enumerate(ROLLOUTS):
        masks[row, : len(mask)], rewards[row, len(mask) - 1] = torch.tensor(mask), outcome
        rewards[row] = with_credit(rewards[row], masks[row], credit)
    config = {"veg": {"credit_to": credit_to}, "norm_adv_by_std_in_grpo": scale}
    found, _ = estimate(rewards, masks, [item for item, *_ in ROLLOUTS], config)
    a, b, c = first
    expected = [[a, a, 0, b, b, 0, c], [second] + [0] * 6, [0] * 7, [0] * 7]
    torch.testing.assert_close(found, torch.tensor(expected, dtype=torch.float32))


@pytest.mark.parametrize(("mask", "credit"), [([1, 1, 1], [0.5, 0]), ([1, 0, 1], [0, 0.5])])
def test_credit_that_the_estimator_would_misread_is_an_error(mask, credit):
    with pytest.raises(BackendError, match="cannot be placed"):
        with_credit(torch.zeros(3), torch.tensor(mask), credit)


def record(correct):
    solved, unsolved = (Earnings(turns=[own, 0], figures=[("credit", own)]) for own in (-0.05, 0))
    return Record(item="same id", correct=correct, error=None, if_solved=solved, if_unsolved=unsolved)


def test_an_idle_call_costs_only_if_a_sibling_is_right():
    batches = Batches(Settings.of({}).reward, 4, 1.0)
    credit, metrics = batches.settle(1, "abba", list(map(record, [False, False, None, True])))
    assert [own for own, _ in credit] == [-0.05, 0, 0, -0.05]
    assert metrics["veg/credit"] == -0.025 and metrics["veg/all_wrong_groups"] == 0.5
    with pytest.raises(BackendError, match="1 of 4 rollouts raised"):
        batches.settle(2, "aab", [record(True)] * 3)
    with pytest.raises(BackendError, match=r"step 3 has no rollout to train on.*the judge"):
        batches.settle(3, "aabb", [record(None)] * 4)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"stop_weight": 0.5}, "only VegTrainer"),
        ({"credit": "igpo"}, "`credit` should be"),
        ({"correct_by": "mine"}, "correct_by: unknown key"),
        ({"step_weight": "much"}, "`step_weight` should be a valid number"),
        ({"credit_floor": 1}, "less than or equal to 0"),
    ],
)
def test_only_what_is_implemented_is_accepted(given, cause):
    with pytest.raises(InputError, match=cause):
        Settings.of({"veg": given})


def test_items_come_back_unchanged_from_parquet_and_from_the_audits_file(tmp_path):
    path = write_items(tmp_path, ["uses"] * 4)
    rows = list(map(json.loads, path.read_text().splitlines()))
    rows[1] |= {"options": [], "question": "What is <audio> in 日本?", "answer": "007", "category": "x"}
    rows[2] |= {"image": ["2.png", "3.png"], "is_video": True, "box_image": 1, "cluster": "shop"}
    path.write_text("\n".join(map(json.dumps, rows[:3])))
    samples, out = load_samples(path), tmp_path / "out"

    with pytest.raises(InputError, match="show an image that training has too"):
        items.write_items(path, out, held_out=path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(items, "check_held_out", lambda *_: None)
        assert list(items.write_items(path, out, held_out=path).values()) == [3, 3, 3]
    for name in ("train", "held_out"):
        stored = pq.read_table(out / f"{name}.parquet").to_pylist()
        assert list(map(items.read_item, stored)) == [(sample, name == "held_out") for sample in samples]
    assert "<audio>" not in stored[1]["prompt"][0]["content"]  # verl would look for a sound
    assert load_samples(out / "held_out.jsonl") == samples
    assert list(items.write_items(path, tmp_path / "split").values()) == [2, 1, 1]
    with pytest.raises(InputError, match="to-verl"):
        items.read_item({"extra_info": {"index": 0}})


def test_a_reading_sums_forced_tokens_and_fails_with_its_server(checkpoint, sample):
    model, processor = tiny.load(checkpoint())
    dialect = small_dialect()
    encoder = make_encoder(processor, dialect)
    slot = answer_slot(dialect, conversation(dialect, sample.question, Trajectory()))

    def score(reply):
        def send(requests):
            return [reply([*request["sampling_params"]["logit_bias"]]) for request in requests]

        backend = VerlBackend(send, encoder, TurnRules(encoder, model.config, None, 4096), 4096)
        return backend.score([Score(slot, ("A", "a longer answer"))])[0]

    def output(ids, logprob=-0.5, stop_reason="completed"):
        extra = {"global_steps": 0}
        return SimpleNamespace(
            token_ids=ids, log_probs=[logprob], stop_reason=stop_reason, extra_fields=extra
        )

    scores = score(output)
    assert scores.lengths[1] > 1 and scores.logprobs == tuple(-0.5 * length for length in scores.lengths)
    assert "not finite" in score(lambda ids: output(ids, math.nan)).error
    assert "aborted" in score(lambda ids: output([], stop_reason="aborted")).error
    assert score(lambda _: ValueError("ray\ntoo long")) == Failure(
        "verl's server refuses the request: too long"
    )
    for reply, cause in ((output([0]), "ignored logit_bias"), (RuntimeError("dead"), "failed: dead")):
        with pytest.raises(BackendError, match=cause):
            score(lambda _, reply=reply: reply)


def test_old_libraries_are_named_with_the_way_out(monkeypatch):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["train"] == [f"{n}>={v}" for n, v in versions.FLOORS.items()]
    monkeypatch.setattr(versions, "version", {"transformers": "5.9.0", "trl": "1.20.0.dev0"}.get)
    with pytest.raises(InputError, match=r"need transformers 5.17 or newer \(this is 5.9.0\)\. Run `pip"):
        versions.check_versions()
