"""The trainer on real TRL and a real Qwen3-VL. Rollouts are scripted wherever the truth must be known."""

import logging
from dataclasses import replace
from functools import partial
from statistics import fmean, stdev
from types import SimpleNamespace

import pytest
import tiny
import torch
from accelerate.state import AcceleratorState
from datasets import Dataset
from pytest import approx
from scripted import call, execute, small_dialect
from training import (
    CONVINCING,
    MISLEADING,
    ONE_PLAIN_STEP,
    RIGHT,
    SCRIPTS,
    USEFUL,
    USELESS,
    WRONG,
    by_turn,
    follow,
    rolled_out,
    runs,
    same,
    update,
)
from transformers.utils import get_json_schema
from trl import GRPOConfig, GRPOTrainer

from veg_rl import BackendError, InputError
from veg_rl.agent import load_dialect
from veg_rl.agent.dialect import Dialect
from veg_rl.agent.loading import REMEMBERED
from veg_rl.agent.prompts import conversation
from veg_rl.agent.rollout import calls_at
from veg_rl.agent.tools.zoom import overview
from veg_rl.backends.hf.backend import TransformersBackend
from veg_rl.images import Box
from veg_rl.nouns import Trajectory
from veg_rl.protocol import Failure
from veg_rl.rewards.episodes import assessment
from veg_rl.rewards.grpo import siblings
from veg_rl.rewards.grpo.config import VegConfig


def test_each_credit_lands_on_its_own_turn(build):
    # Credit:  [0.4, -0.05, 0]    [0]    [0.7, -0.2, 0]    [-0.05, 0]
    # Onward:  [0.35, -0.05, 0]   [0]    [0.5, -0.2, 0]    [-0.05, 0]     baselines 0.2, -0.25/3, 0
    centred = [[0.15, 0.1 / 3, 0], [-0.2], [0.3, -0.35 / 3, 0], [-0.25, 0.25 / 3]]
    outcomes = [0.25 / 0.5001] * 3 + [-0.75 / 0.5001]
    trainer = build()
    batch = rolled_out(trainer)
    for row, script in enumerate(SCRIPTS):
        pieces = runs(trainer, batch, row)
        assert [text for text, _, _ in pieces[::2]] == [line + "<|im_end|>" for line in script]
        assert [advantage for _, _, advantage in pieces[::2]] == approx(
            [outcomes[row] + 2 * c for c in centred[row]], abs=1e-5
        )
        assert all(in_loss for _, in_loss, _ in pieces[::2])
        for text, in_loss, advantage in pieces[1::2]:
            assert "<|image_pad|>" in text and text.endswith("assistant\n") and not in_loss and advantage == 0


def test_observation_tokens_get_no_gradient(build):
    trainer = build(stop_weight=0, cache_gib=0)  # a row for each rollout
    batch = rolled_out(trainer)
    states = []
    trainer.model.model.language_model.norm.register_forward_hook(lambda _, __, out: states.append(out))
    loss = trainer._compute_loss(trainer.model, batch)
    (gradient,) = torch.autograd.grad(loss, states)
    prompt = batch["prompt_ids"].size(1)
    trained = gradient.abs().sum(-1) > 0  # of the state that predicts the next token
    assert not trained[:, : prompt - 1].any()
    assert (trained[:, prompt - 1 : -1] == (batch["tool_mask"] * batch["completion_mask"]).bool()).all()


def test_the_loss_changes_when_a_crops_pixels_change(build):
    trainer = build(stop_weight=0, num_iterations=2)  # with old log-probabilities, the value tells too
    batch = rolled_out(trainer)

    def loss_and_gradient(episodes):
        loss = trainer._compute_loss(trainer.model, batch | {"episodes": episodes})
        return loss.item(), torch.autograd.grad(loss, trainer.model.lm_head.weight)[0]

    first, *others = batch["episodes"]
    question, crop, *rest = first.row.views
    blanked = replace(first, row=replace(first.row, views=(question, replace(crop, fill="blank"), *rest)))
    real, again, changed = (loss_and_gradient([episode, *others]) for episode in (first, first, blanked))
    assert real[0] == again[0] and same(again[1], real[1])
    assert abs(changed[0] - real[0]) > 1e-5 and not same(changed[1], real[1])


def test_a_crop_that_goes_missing_raises(build):
    trainer = build()
    batch = rolled_out(trainer)
    first = batch["episodes"][0]
    batch["episodes"][0] = replace(first, row=replace(first.row, views=first.row.views[:-1]))
    with pytest.raises((ValueError, StopIteration)):
        trainer._compute_loss(trainer.model, batch)


@pytest.mark.parametrize("settings", [{}, {"loss_type": "grpo", "temperature": 0.7}], ids=["dapo", "grpo"])
def test_with_both_weights_at_0_the_update_is_that_of_trls_own_tool_loop(
    build, checkpoint, sample, tmp_path, settings
):
    def image_zoom_in_tool(bbox_2d: list[float], label: str, img_idx: int):
        """Zoom.

        Args:
            bbox_2d: Where.
            label: What.
            img_idx: Which.
        """
        (view,) = execute(
            dialect, sample.question.photo, (), call(bbox_2d).removeprefix("<tool_call>"), 0
        ).views
        return [{"type": "image", "image": view.render()}]

    class Stock(GRPOTrainer):
        turn = 0

        def _generate_single_turn(self, *args, **kwargs):
            lines = [script[self.turn] for script in scripts if self.turn < len(script)]
            self.turn += 1
            return [self._tokenizer.encode(line + "<|im_end|>") for line in lines], None, None

    scripts = [[call(USEFUL), call(USELESS), call(CONVINCING), RIGHT], *SCRIPTS[1:]]
    content = small_dialect().model_dump()
    content["prompts"]["tool"]["tools"] = [get_json_schema(image_zoom_in_tool)]
    dialect = type(small_dialect()).model_validate(content)
    system, user = conversation(dialect, sample.question, Trajectory()).messages
    row = {
        "prompt": [
            {"role": "system", "content": system.parts[0]},
            {"role": "user", "content": user.parts[1]},
        ],
        "image": overview(dialect, sample.question.photo).render(),
    }
    model, processor = tiny.load(checkpoint())
    stock = Stock(
        model,
        lambda completions, **_: [float(RIGHT in str(messages[-1]["content"])) for messages in completions],
        GRPOConfig(str(tmp_path / "stock"), max_completion_length=2000, **ONE_PLAIN_STEP | settings),
        Dataset.from_list([row]),
        processing_class=processor,
        tools=[image_zoom_in_tool],
    )
    plain = update(stock)
    assert same(update(build(scripts, dialect=dialect, step_weight=0, stop_weight=0, **settings)), plain)
    assert not same(update(build(scripts, dialect=dialect, stop_weight=0, **settings)), plain)


@pytest.mark.parametrize(
    "settings",
    [
        {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4},
        {"pad_to_multiple_of": 64},
        {"beta": 0.1},  # at the first step the policy is its reference, if both are shown the same pixels
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_the_update_does_not_depend_on_how_the_batch_is_laid_out(build, settings):
    assert same(update(build(**settings)), update(build()))


def test_an_observation_over_the_budget_loses_tokens_pixels_and_credit_together(build, checkpoint):
    tokenizer = tiny.load(checkpoint())[1].tokenizer
    scripts = [[call(USEFUL), RIGHT], [RIGHT], [WRONG], [WRONG]]
    trainer = build(scripts, max_completion_length=len(tokenizer.encode(call(USEFUL))) + 5)
    batch = rolled_out(trainer)
    episode = batch["episodes"][0]
    assert [text for text, _, _ in runs(trainer, batch, 0)] == [call(USEFUL) + "<|im_end|>"]
    assert len(episode.row.views) == 1 and episode.call_credit(trainer.args, group_solved=True) == []
    assert trainer._metrics["train"]["veg/dropped_calls"] == [0.25]


def test_a_probe_that_fails_stops_the_first_step(build, monkeypatch):
    trainer = build()
    monkeypatch.setattr(
        TransformersBackend, "score", lambda _, requests: [Failure("no logits")] * len(requests)
    )
    with pytest.raises(BackendError, match="no logits"):
        trainer.train()


RIGHT_ONE, WRONG_ONE = 0.25 / 0.5001, -0.75 / 0.5001  # the outcomes of SCRIPTS, standardised


def standardised(rewards):
    return [(reward - fmean(rewards)) / (stdev(rewards) + 1e-4) for reward in rewards]


def test_credit_to_the_rollout_is_one_centred_value_on_all_its_turns(build):
    trainer = build(credit_to="rollout")  # totals 0.35, 0, 0.5 and -0.05, around 0.2
    expected = [[RIGHT_ONE + 0.3] * 3, [RIGHT_ONE - 0.4], [RIGHT_ONE + 0.6] * 3, [WRONG_ONE - 0.5] * 2]
    assert by_turn(trainer, rolled_out(trainer)) == [approx(row, abs=1e-5) for row in expected]


@pytest.mark.parametrize(
    ("credit", "rewards"), [("raw_veg", [1.4, 1, 1.98, 0.4]), ("flat", [0.9, 1, 0.9, -0.05])]
)
def test_credit_in_the_reward_is_standardised_with_the_outcome(build, credit, rewards):
    trainer = build(credit=credit, credit_to="reward", step_weight=1, stop_weight=0)
    expected = [[value] * len(script) for value, script in zip(standardised(rewards), SCRIPTS, strict=True)]
    assert by_turn(trainer, rolled_out(trainer)) == [approx(row, abs=1e-5) for row in expected]


def test_without_veg_only_the_penalties_are_left_and_no_counterfactual_is_read(build):
    # Onward:  [-0.1, -0.05, 0]   [0]   [-0.25, -0.2, 0]   [-0.05, 0]     baselines -0.1, -0.25/3
    trainer = build(credit="no_veg")
    batch = rolled_out(trainer)
    first_turns = [RIGHT_ONE, RIGHT_ONE + 0.2, RIGHT_ONE - 0.3, WRONG_ONE + 0.1]
    assert [turns[0] for turns in by_turn(trainer, batch)] == approx(first_turns, abs=1e-5)
    assert not any(swaps for e in batch["episodes"] for swaps in e.diagnosis.evidence.counterfactuals)
    assert batch["episodes"][2].branch and "veg/unscored" not in trainer._metrics["train"]


@pytest.mark.parametrize("settings", [{"step_weight": 0}, {"credit": "flat"}])
def test_a_reward_that_needs_no_reading_takes_none(build, monkeypatch, settings):
    trainer = build(stop_weight=0, **settings)
    monkeypatch.setattr(TransformersBackend, "score", lambda *_: pytest.fail("it probed"))
    trainer.train()
    assert trainer.state.log_history[0]["veg/probe_share"] == 0


def test_only_counterfactuals_that_can_change_the_credit_are_read(build):
    scripts = [[RIGHT], [call(USEFUL), call(USEFUL), call(CONVINCING), call(USEFUL), RIGHT], *SCRIPTS[2:]]
    lean, full = build(scripts), build(scripts, full_probe_every=1)
    batch = rolled_out(lean)
    read = [[len(swaps) for swaps in e.diagnosis.evidence.counterfactuals] for e in batch["episodes"]]
    assert read == [[], [3, 0, 3, 0], [3, 0], [0]]  # not after no rise, saturation, or a wrong answer
    assert torch.equal(batch["advantages"], rolled_out(full)["advantages"])
    # The logs know only of the rollout that was probed in full, which here made no call.
    assert lean._metrics["train"]["veg/no_call"] == [1] and "veg/mean_veg" not in lean._metrics["train"]


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl", "idefics3"])
def test_a_branch_on_its_episodes_row_gives_the_update_of_a_row_of_its_own(build, family):
    zoom = call if family == "qwen3_vl" else lambda box: f"<zoom>{list(box)}</zoom>"
    right, wrong = (RIGHT, WRONG) if family == "qwen3_vl" else (" Answer: A", " Answer: B")
    scripts = [
        [zoom(CONVINCING), f"So. {zoom(USELESS)}", zoom(USEFUL), right],
        [wrong],
        [zoom(USEFUL), zoom(CONVINCING), zoom(USELESS), wrong],
        [zoom(MISLEADING), f"Then. {wrong}"],
    ]
    dialect = small_dialect(tiny.DIALECTS[family])
    dialect = dialect.model_copy(update={"call": dialect.call.model_copy(update={"min_side": 32})})
    updates, rows = [], []
    for cache_gib in (None, 0):
        trainer = build(scripts, family, dialect, cache_gib=cache_gib, stop_weight=20)
        layer = trainer.model.get_decoder().norm
        layer.register_forward_hook(lambda _, __, out: rows.append(len(out)) if out.requires_grad else None)
        updates.append(update(trainer))
    assert rows == [1, 6] and same(*updates)


def test_a_useless_crop_ranks_below_the_other_right_rollouts_and_the_wrong_one_is_last(build):
    trainer = build([[call(USEFUL), RIGHT], [RIGHT], [call(USELESS), RIGHT], [call(USEFUL), WRONG]])
    needed, direct, useless, wrong = (turns[0] for turns in by_turn(trainer, rolled_out(trainer)))
    assert needed > direct > useless > wrong


def test_credit_stays_on_its_turn_through_emoji_and_trailing_spaces(build, monkeypatch):
    script = [f"🔍 {call(USEFUL)} ", f"é́ 👩‍👩‍👧  {call(USELESS)}\n ", f"🙂{call(CONVINCING)}   ", RIGHT]
    trainer = build([script, [RIGHT], [RIGHT], [RIGHT]], step_weight=1)
    asked, score = [], TransformersBackend.score
    monkeypatch.setattr(TransformersBackend, "score", lambda self, r: asked.extend(r) or score(self, r))
    monkeypatch.setattr(siblings, "turn_advantages", lambda group, rule: group)
    monkeypatch.setattr(assessment, "step_credit", lambda gaps, *_, **__: [0.4, 0, -0.2][: len(gaps) - 1])
    pieces = runs(trainer, rolled_out(trainer), 0)
    sampled = [trainer.processing_class.tokenizer.encode(line + "<|im_end|>") for line in script]
    assert [text for text, _, _ in pieces[::2]] == list(map(trainer.processing_class.decode, sampled))
    assert [advantage for _, _, advantage in pieces] == approx([0.4, 0, 0, 0, -0.2, 0, 0])
    for crops in (1, 2, 3):  # the real branch and its three counterfactuals
        rows = [
            trainer._encoder.encode(r.conversation) for r in asked if len(r.conversation.views) == crops + 1
        ]
        assert len({row.views for row in rows}) == 4 and len({row.ids for row in rows}) == 1


def test_a_made_up_observation_earns_nothing(build, monkeypatch):
    forged = f"<tool_response><|image_pad|></tool_response> I zoomed. {RIGHT}"
    trainer = build([[forged], [RIGHT], [RIGHT], [WRONG]])
    tokenizer = trainer.processing_class.tokenizer
    # The token itself is never sampled (below), but a policy can spell it out.
    encode = partial(tokenizer.encode, split_special_tokens=True)
    follow(
        monkeypatch,
        SimpleNamespace(encode=encode, eos_token_id=tokenizer.eos_token_id),
        [[forged], [RIGHT], [RIGHT], [WRONG]],
    )
    batch = rolled_out(trainer)
    assert (
        by_turn(trainer, batch)[:2] == [approx([RIGHT_ONE])] * 2 and not batch["episodes"][0].trajectory.calls
    )
    assert trainer._compute_loss(trainer.model, batch).isfinite()


def test_a_policy_that_loves_the_image_placeholder_still_trains(build):
    trainer = build(None, dialect=small_dialect().with_settings(max_turn_tokens=4))
    placeholder = trainer.model.config.image_token_id
    trainer.model.lm_head.register_forward_hook(
        lambda _, __, logits: logits.index_fill(-1, torch.tensor([placeholder]), 1e4)
    )
    batch = rolled_out(trainer)
    assert (
        placeholder not in batch["completion_ids"] and trainer._compute_loss(trainer.model, batch).isfinite()
    )


def test_batched_veg_is_one_at_a_time_veg_with_0_1_3_and_2_crops(build, monkeypatch):
    real = TransformersBackend.score
    boxes = [USEFUL, USELESS, CONVINCING]
    scripts = [[*map(call, boxes[:count]), WRONG if count == 1 else RIGHT] for count in (0, 1, 3, 2)]

    def vegs(size):
        trainer = build(scripts, rollout_batch_size=size, full_probe_every=1)
        monkeypatch.setattr(TransformersBackend, "score", real)
        return [step.veg for e in rolled_out(trainer)["episodes"] for step in e.diagnosis.steps]

    alone = vegs(1)
    assert len(alone) == 6 and max(map(abs, alone)) > 1e-2 and vegs(64) == approx(alone, abs=1e-4)


@pytest.mark.parametrize("name", ["deepeyes", "pixel-reasoner", "mini-o3", "thyme"])
def test_each_published_dialect_trains(build, request, sample, name, monkeypatch):
    def the_first(choices, weights):
        return [next(choice for choice, weight in zip(choices, weights, strict=True) if weight)]

    drawing = SimpleNamespace(Random=lambda _: SimpleNamespace(choices=the_first))
    monkeypatch.setattr("veg_rl.rewards.episodes.branching.random", drawing)
    if name == "thyme":
        request.getfixturevalue("bubblewrap")
    content = small_dialect(name).model_dump()
    content["images"]["source"] = None
    content["call"] |= {"padding": 0} | ({} if name == "mini-o3" else {"coordinates": "original_pixels"})
    dialect = Dialect.model_validate(content)
    look, again, misled = (
        turn.text
        for turn in calls_at(
            dialect, sample.question, [Box(134, 0, 166, 128), Box(0, 0, 64, 64), Box(100, 100, 180, 180)]
        ).turns
    )
    right, wrong = (
        dialect.answer.lead + dialect.answer.prefix + letter + dialect.answer.suffix for letter in "AB"
    )
    scripts = [[look, f"Once more. {again}", right], [look, right], [misled, f"So. {wrong}"], [wrong]]
    trainer = build(scripts, "qwen2_5_vl", dialect, allow_code=True)
    batch = rolled_out(trainer)
    twice, once, *_ = batch["episodes"]
    assert [e.call_credit(trainer.args, group_solved=True) for e in (twice, once)] == [[0.7, -0.2], [0.7]]
    decode = trainer.processing_class.decode
    assert [
        text.removesuffix("<|im_end|>") for text, in_loss, _ in runs(trainer, batch, 0) if in_loss
    ] == scripts[0]
    assert len(twice.row.views) == 3 and len(twice.branch.better.row.views) == 2
    assert "Once more." in decode(twice.branch.better.row.ids[: twice.branch.better.targets.start])
    # An opening keeps the space that the rollout put before its own.
    assert f" {dialect.answer.lead}{dialect.answer.prefix}".startswith(
        decode(twice.branch.better.row.ids[twice.branch.better.targets.start :]) or "?"
    )
    row, targets = twice.branch.worse.row, twice.branch.worse.targets
    assert decode(row.ids[: targets.start]).rstrip().endswith("Once more.")
    assert dialect.call.open.startswith(decode(row.ids[targets.start :]).lstrip() or "?")
    trainer._compute_loss(trainer.model, batch).backward()
    assert trainer.model.lm_head.weight.grad.norm() > 0


def test_programs_need_the_flag(build):
    with pytest.raises(InputError, match="allow-code"):
        build(dialect=small_dialect("thyme"))


@pytest.mark.parametrize("family", tiny.DIALECTS)
def test_each_family_trains_on_crops_of_unequal_size(build, family):
    zoom = call if family == "qwen3_vl" else lambda box: f"<zoom>{list(box)}</zoom>"
    right, wrong = (RIGHT, WRONG) if family == "qwen3_vl" else (" Answer: A", " Answer: B")
    scripts = [
        [right],
        [zoom(USEFUL), wrong],
        [zoom(CONVINCING), zoom(USELESS), zoom(USEFUL), right],
        [zoom(USELESS)] * 2 + [right],
    ]
    whole = update(build(scripts, family))
    assert same(
        update(build(scripts, family, per_device_train_batch_size=1, gradient_accumulation_steps=4)), whole
    )


def test_real_rollouts_of_a_random_model_warn_of_its_readout_and_remember_the_dialect(
    build, tmp_path, caplog
):
    dialect = small_dialect().with_settings(max_calls=2, max_turn_tokens=8)
    trainer = build(None, dialect=dialect, max_steps=2)
    with caplog.at_level(logging.WARNING):
        trainer.train()
    assert "of the probability at the answer slot" in caplog.text
    trainer.save_model()
    assert load_dialect(tmp_path / "out" / REMEMBERED) == dialect


@pytest.mark.parametrize(
    ("settings", "warns"),
    [
        ({}, False),
        ({"num_generations": 2}, True),
        ({"step_weight": 2.5}, True),
        ({"scale_rewards": "none"}, True),
    ],
)
def test_settings_that_let_a_wrong_rollout_win_are_warned_of(caplog, tmp_path, settings, warns):
    with caplog.at_level(logging.WARNING):
        VegConfig(str(tmp_path), **ONE_PLAIN_STEP | settings)
    assert ("can outrank" in caplog.text) == warns


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.1},
        {"stop_weight": -1},
        {"tau_sat": 2},
        {"credit": "some"},
        {"importance_sampling_level": "sequence"},
    ],
)
def test_settings_that_would_be_ignored_or_make_no_sense_are_refused(tmp_path, settings):
    with pytest.raises(InputError, match=next(iter(settings))):
        VegConfig(str(tmp_path), **ONE_PLAIN_STEP | settings)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_the_gpu_makes_the_cpus_update(build, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    on_cpu = update(build())
    AcceleratorState._reset_state(reset_partial_state=True)
    assert same(update(build(use_cpu=False)).cpu(), on_cpu)
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_all_weights_learn_in_bfloat16_with_checkpointing_on_the_gpu(build):
    AcceleratorState._reset_state(reset_partial_state=True)
    assert update(build(use_cpu=False, bf16=True, gradient_checkpointing=True)).norm() > 1e-3
    AcceleratorState._reset_state(reset_partial_state=True)


def test_logged_completions_name_their_item_and_what_each_call_earned(build, sample, tmp_path):
    build(log_completions=True).train()
    table = Dataset.from_parquet(
        str(tmp_path / "out/completions/completions_00001.parquet"), cache_dir=tmp_path
    )
    assert list(table["id"]) == [sample.id] * 4
    assert list(table["group"]) == ["calibrated", "no_call", "mode2", "calibrated"]
    assert list(table["call_credit"]) == [approx([0.4, -0.05]), [], approx([0.7, -0.2]), approx([-0.05])]
    assert list(table["call_veg"]) == [approx([0.4, 0]), [], approx([0.98, 0]), approx([0.4])]
