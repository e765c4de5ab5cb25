"""What makes a large model fit: LoRA, checkpointing, bfloat16, accumulation, and the KL term beside them.

Rollouts are really sampled. Each update is held to the plain one, or to arithmetic on ordinary logits.
"""

import json
import logging

import pytest
import tiny
import torch
from launching import RECIPES
from pupils import build, identical, lora, plain_logprobs, pupil, recipe_flags, saved_weights
from pytest import approx
from scripted import write_items

from veg_rl.backends.checkpoint import Checkpoint
from veg_rl.cli.recipe import main as recipe


def trained(model):
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def gradient(trainer, episodes=None):
    """Of one step, by name. With `episodes` it trains on those, and samples none."""
    play, found = trainer._make_episodes, {}
    trainer.episodes = episodes

    def playing(samples):
        trainer.episodes = episodes or play(samples)
        return trainer.episodes

    def clip(model):
        found.update({name: weight.grad.float().clone() for name, weight in trained(model).items()})

    trainer._make_episodes, trainer._clip_grad_norm, trainer.args.max_grad_norm = playing, clip, 1
    trainer.train()
    return found


def error(found, expected):
    a, b = (torch.cat([each[name].flatten() for name in expected]) for each in (found, expected))
    assert b.norm() > 1e-3
    return (a - b).norm() / b.norm()


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    trainer = build(pupil(), tmp_path_factory.mktemp("plain"), gradient_checkpointing=False)
    return gradient(trainer), trainer.episodes


def test_lora_gets_the_full_gradient_through_the_chain_rule_and_nothing_else_moves(plain, tmp_path):
    trainer = build(pupil(), tmp_path, peft_config=lora(lora_alpha=12))
    before = {name: weight.clone() for name, weight in trainer.model.state_dict().items()}
    found = gradient(trainer)
    expected = {}
    for name in (name for name in found if ".lora_B." in name):
        layer = name.removeprefix("base_model.model.").replace("lora_B.default.", "")
        expected[name] = 12 / 4 * plain[0][layer] @ before[name.replace("lora_B", "lora_A")].T
    assert len(expected) == 14 and error(found, expected) < 1e-4
    after = trainer.model.state_dict()
    assert {name for name in before if not torch.equal(before[name], after[name])} == set(expected)


@pytest.mark.parametrize("peft_config", [None, lora()], ids=["full", "lora"])
def test_checkpointing_runs_each_layer_again_for_the_same_gradient(peft_config, tmp_path):
    def run(checkpointing):
        trainer = build(pupil(), tmp_path, peft_config=peft_config, gradient_checkpointing=checkpointing)
        mlp = next(m for name, m in trainer.model.named_modules() if name.endswith("layers.0.mlp"))
        passes = []
        mlp.register_forward_pre_hook(lambda *_: passes.append(torch.is_grad_enabled()))
        return gradient(trainer), sum(passes)

    (stored, once), (recomputed, twice) = run(False), run(True)
    assert (once, twice) == (1, 2) and error(recomputed, stored) < 1e-5


def test_accumulating_gives_the_gradient_of_one_batch(plain, tmp_path):
    trainer = build(pupil(), tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=6)
    assert error(gradient(trainer), plain[0]) < 1e-4
    assert len({len(e.completion) for e in trainer.episodes}) > 2 and any(e.branch for e in trainer.episodes)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_bfloat16_is_used_throughout_and_gives_nearly_the_same_gradient(dtype, plain, tmp_path, caplog):
    with caplog.at_level(logging.WARNING):
        sampling, replaying = (build(pupil(), tmp_path, dtype=dtype, bf16=True) for _ in range(2))
    assert ("round to nothing" in caplog.text) == (dtype == "bfloat16")
    assert 1e-4 < error(gradient(replaying, plain[1]), plain[0]) < 0.1
    seen = set()
    layer = sampling.model.model.language_model.layers[0].mlp.up_proj
    layer.register_forward_hook(lambda _, __, output: seen.add((torch.is_grad_enabled(), output.dtype)))
    sampling.train()
    assert seen == {(False, torch.bfloat16), (True, torch.bfloat16)}


def test_an_adapter_on_bfloat16_weights_is_kept_in_float32(tmp_path, caplog):
    trainer = build(pupil(), tmp_path, dtype="bfloat16", bf16=True, peft_config=lora(), learning_rate=1e-6)
    trainer.train()
    weights = trained(trainer.model)
    assert {weight.dtype for weight in weights.values()} == {torch.float32}
    assert all(weight.any() for weight in weights.values()) and "round to nothing" not in caplog.text


@pytest.mark.parametrize("kind", ["full", "new adapter", "saved adapter"])
def test_the_kl_term_pulls_towards_the_model_that_training_began_with(kind, plain, tmp_path):
    start = tiny.save_adapter(pupil(), tmp_path / "adapter", r=2) if kind == "saved adapter" else None

    def drifted(beta):
        peft_config = lora() if kind == "new adapter" else None
        settings = {"beta": beta, "use_bias_correction_kl": False}
        trainer = build(pupil(), tmp_path, start=start, peft_config=peft_config, **settings)
        torch.manual_seed(1)
        for weight in trained(trainer.model).values():
            weight.data += (0.02 if kind == "full" else 0.2) * torch.randn_like(weight)
        return trainer

    trainer, rows = drifted(0.5), [episode.row for episode in plain[1]]
    policy, sampled = plain_logprobs(trainer.model, trainer._encoder, rows)
    with torch.no_grad():
        reference, _ = plain_logprobs(
            Checkpoint.find(start or pupil()).load_model("float32"), trainer._encoder, rows
        )
    ratio = (reference - policy)[sampled]
    kl = (ratio.exp() - ratio - 1).mean()
    weights = trained(trainer.model)
    expected = dict(zip(weights, torch.autograd.grad(0.5 * kl, list(weights.values())), strict=True))

    pulled, free = gradient(trainer, plain[1]), gradient(drifted(0), plain[1])
    assert error({name: pulled[name] - free[name] for name in pulled}, expected) < 0.01
    assert trainer.state.log_history[0]["kl"] == approx(kl.item(), rel=0.01)


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl"])
def test_each_qwen_trains_on_its_own_samples(family, tmp_path):
    assert (
        recipe(recipe_flags(pupil(family), tmp_path, "--max_steps 2 --logging_steps 1 --full_probe_every 1"))
        == 0
    )
    logs = json.loads((tmp_path / "trainer_state.json").read_text())["log_history"][:2]
    assert all(log["veg/calls"] > 0 and log["veg/scored"] > 0 for log in logs)
    before, after = saved_weights(pupil(family)), saved_weights(tmp_path)
    assert [name for name in before if torch.equal(before[name], after[name])] == []


@pytest.mark.slow
def test_pretrained_smolvlm_trains_an_adapter_with_its_shipped_recipe(tmp_path):
    items = write_items(tmp_path / "items", ["Which way?"] * 4)
    words = "--max_steps 2 --gradient_accumulation_steps 1 --max_completion_length 24 --save_steps 1"
    words += " --audit_limit 1 --audit_levels step --report_to none"
    places = [
        "--config",
        RECIPES / "smolvlm-lora.yaml",
        "--dataset_name",
        items,
        "--output_dir",
        tmp_path / "out",
    ]
    assert recipe([*map(str, places), *words.split()]) == 0
    first, last = saved_weights(tmp_path / "out/checkpoint-1"), saved_weights(tmp_path / "out")
    assert all(weight.any() for weight in last.values())  # half of them began at zero
    assert not identical(first, last) and (tmp_path / "out/compare.json").exists()
