"""A small real model that its owner has loaded, and is training."""

import gc
import json
import pickle
import random
import runpy
import shutil
import sys
from importlib.resources import files
from pathlib import Path

import numpy as np
import peft
import pytest
import tiny
import torch
from manual import blocks
from PIL import Image
from pupils import identical, pupil, saved_weights
from pytest import approx
from scripted import OPTIONS, small_dialect, write_items
from served_model import Served
from servers import serving

from veg_rl import InputError, rewards
from veg_rl.agent.loading import load_dialect, remember_dialect
from veg_rl.audit import Model, Thresholds, check, measure, run_audit
from veg_rl.audit.store.folder import Run
from veg_rl.backends.hf.backend import TransformersBackend
from veg_rl.gating import GatedAgent

DIALECT = load_dialect(str(files("veg_rl.demo") / "dialect.yaml"))
ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "recipes" / "plain_loop.py"
LORA = {"target_modules": r".*language_model\..*_proj", "init_lora_weights": False, "lora_dropout": 0.3}


@pytest.fixture(scope="module")
def items(tmp_path_factory):
    return write_items(tmp_path_factory.mktemp("data"), ["uses"])


@pytest.fixture(scope="module")
def messages(items):
    shown = {"type": "image", "image": str(items.with_name("0.png"))}
    return [
        {"role": "user", "content": [shown, {"type": "text", "text": "uses 0 A Zoom."}]},
        {"role": "assistant", "content": "<tool_call>0 0 1 1</tool_call>"},
        {"role": "user", "content": [{"type": "image"}]},
        {"role": "assistant", "content": "<answer>A"},
    ]


@pytest.fixture
def figures(messages):
    def figures(model, **more):
        m = measure(model, messages, "A", OPTIONS, **{"id": "item-0", "dialect": DIALECT, **more})
        return [*m.gaps, *m.vegs]

    return figures


@pytest.fixture
def pair(checkpoint):
    return tiny.load(checkpoint())


def adapted(pair):
    """As in training: LoRA with dropout, a hook, and a vision encoder that stays in eval mode."""
    torch.manual_seed(0)
    model = peft.get_peft_model(pair[0], peft.LoraConfig(**LORA)).train()
    model.enable_input_require_grads()
    pair[0].model.visual.eval()
    return model, pair[1]


def test_loaded_served_and_from_a_folder_agree_with_the_audit(
    pair, figures, checkpoint, items, messages, tmp_path
):
    (rows := tmp_path / "rows.jsonl").write_text(json.dumps({"id": "item-0", "messages": messages}))
    run_audit(checkpoint(), items, tmp_path / "run", trajectories=rows, dialect=DIALECT, seed=5)
    audited = Run.open(tmp_path / "run").records[0].diagnosis(Thresholds())
    expected = approx([*audited.gaps, audited.steps[0].veg], abs=1e-5)
    assert figures(pair, seed=5) == figures(checkpoint(), seed=5) == expected != figures(pair, seed=6)
    with serving(Served(*pair)) as server:
        assert figures("tiny", base_url=server.url, seed=5) == expected


def state(model):
    hooks = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks"
    bare = model.get_base_model()
    configs = bare.config, bare.config.text_config, bare.config.vision_config
    return {
        "modules": [(m.training, [list(getattr(m, kind)) for kind in hooks]) for m in model.modules()],
        "attention": [config._attn_implementation for config in configs],
        "generation": (id(bare.generation_config), bare.generation_config.to_dict()),
        "offset": id(bare.model.rope_deltas),
        "gradients": [(weight.requires_grad, weight.grad) for weight in model.parameters()],
        "flags": (torch.is_grad_enabled(), torch.is_autocast_cache_enabled()),
        "random": (pickle.dumps((random.getstate(), np.random.get_state())), torch.get_rng_state().tolist()),
    }


@pytest.mark.parametrize("cache_gib", [None, 0], ids=["shared", "plain"])
def test_it_is_left_as_found_even_when_interrupted(pair, figures, cache_gib):
    model, processor = adapted(pair)
    seen, interrupting = set(), False

    def watch(*_):
        seen.add((torch.is_grad_enabled(), any(module.training for module in pair[0].modules())))
        torch.rand(1), random.random()
        if interrupting:
            raise KeyboardInterrupt

    pair[0].get_decoder().layers[1].register_forward_hook(watch)
    pair[0].model.rope_deltas = offset = torch.tensor([[7]])
    before, policy = state(model), Model((model, processor), cache_gib=cache_gib)
    figures(policy)
    assert state(model) == before
    interrupting = True
    with pytest.raises(KeyboardInterrupt):
        figures(policy)
    assert state(model) == before and seen == {(False, False)} and offset.item() == 7


@pytest.mark.parametrize("autocast", [False, True])
def test_training_gives_the_same_weights_with_and_without_it(checkpoint, figures, autocast):
    def train(measuring):
        model, processor = adapted(tiny.load(checkpoint()))
        optimizer, policy = torch.optim.AdamW(model.parameters(), 1e-2), Model((model, processor))
        for _ in range(2):
            ids = torch.randint(100, (2, 8))
            with torch.autocast("cpu", enabled=autocast):
                measuring(policy)
                loss = model(ids, labels=ids, use_cache=False).loss
            measuring(policy)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    found = []
    plain, measured = train(lambda _: None), train(lambda policy: found.append(figures(policy)))
    assert all(torch.equal(plain[name], measured[name]) for name in plain) and found[1] != found[3]


def test_an_open_model_reads_the_weights_as_they_are_now(pair, figures, tmp_path):
    base = figures(pair)
    model, processor = adapted(pair)
    policy = Model((torch.compile(torch.nn.DataParallel(model), backend="eager"), processor))
    first = figures(policy)
    with model.disable_adapter():
        assert figures(policy) == approx(base) != first
    for weight in model.parameters():
        weight.data *= 1.1  # no version counter sees this
    now = figures(policy)
    assert now != approx(first) and now == approx(figures((model.merge_and_unload(), processor)), abs=1e-4)


def test_no_cache_outlives_the_call(pair, figures, monkeypatch):
    freed = []
    monkeypatch.setattr(TransformersBackend, "__del__", lambda _: freed.append(True), raising=False)
    policy = Model(pair)
    gc.disable()
    try:
        figures(policy)
    finally:
        gc.enable()
    assert freed == [True]


def test_it_finds_the_dialect_of_its_folder_or_its_adapters(checkpoint, pair, tmp_path):
    remember_dialect(DIALECT, shutil.copytree(checkpoint(), tmp_path / "taught"))
    taught = tiny.load(tmp_path / "taught")
    assert (Model(taught).dialect().name, Model(pair).dialect().name) == ("demo", "qwen3-vl")
    assert Model((adapted(pair)[0], taught[1])).dialect().name == "demo"
    shutil.rmtree(tmp_path / "taught")
    assert Model(taught).dialect().name == "qwen3-vl"


def test_an_audit_takes_it_and_does_not_resume_after_a_step(pair, items, tmp_path):
    model, processor = adapted(pair)
    before, settings = state(model), {"dialect": DIALECT, "crops": "gold", "levels": "step"}
    assert check((model, processor), dialect=DIALECT)["ok"]
    for _ in range(2):
        assert run_audit((model, processor), items, tmp_path, **settings)["step"]["mean_veg"] != 0
    assert state(model) == before
    with model.disable_adapter(), pytest.raises(InputError, match="weights_in_memory"):
        run_audit((model, processor), items, tmp_path, **settings)
    pair[0].lm_head.weight.data[0, 0] += 1
    with pytest.raises(InputError, match="weights_in_memory"):
        run_audit((model, processor), items, tmp_path, **settings)


def test_a_gated_agent_follows_the_weights(pair, items):
    gate, asked = ROOT / "tests/fixtures/v1/gate", (items.with_name("0.png"), "Which way?", OPTIONS)
    with GatedAgent(gate, pair, dialect=DIALECT, force=True) as agent:
        before = agent.ask(*asked).trajectory
        for weight in pair[0].model.parameters():
            weight.data = weight.data.flip(0)
        after = agent.ask(*asked).trajectory
    assert before != after == GatedAgent(gate, pair, dialect=DIALECT, force=True).ask(*asked).trajectory


def test_what_would_hang_or_mislead_is_refused(pair, checkpoint, figures, tmp_path):
    model, processor = pair
    sharded, prompted, seeing = (tiny.load(checkpoint())[0] for _ in range(3))
    sharded.lm_head.weight.ds_id = 0  # how ZeRO-3 marks a weight
    sizes = {"token_dim": 64, "num_layers": 2, "num_attention_heads": 4, "num_virtual_tokens": 2}
    prompted = peft.get_peft_model(prompted, peft.PromptTuningConfig(task_type="CAUSAL_LM", **sizes))
    seeing = peft.get_peft_model(seeing, peft.LoraConfig(target_modules=["qkv"]))
    for given, more, problem in [
        (model, {}, r"as \(model, processor\)"),
        ((processor, model), {}, r"not as \(Qwen3VLProcessor, "),
        ((model, processor.tokenizer), {}, "AutoProcessor"),
        ((model.model, processor), {}, "AutoModelForImageTextToText"),
        (pair, {"dtype": "float16"}, "--dtype does not apply"),
        ((sharded, processor), {}, "sharded"),
        ((prompted, processor), {}, "learn a prompt"),
        ((seeing, processor), {"feature_dir": tmp_path}, "adapter on the vision encoder"),
    ]:
        with pytest.raises(InputError, match=problem):
            figures(given, **more)


def test_the_manuals_python_runs(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    remember_dialect(small_dialect(), shutil.copytree(checkpoint(), Path("model")))
    Image.effect_noise((160, 90), 64).save("street.jpg")
    names = dict(zip(("model", "processor"), tiny.load("model"), strict=True))
    for block in blocks("reports.md", "python", "Measuring one conversation"):
        exec(block, names)
    assert names["m"].vegs[0] and [len(own) for own in names["advantages"]] == [2, 1]


def test_the_plain_loop_trains_with_the_credit(tmp_path, monkeypatch):
    starter = pupil()
    first = json.loads((starter / "items.jsonl").read_text().splitlines()[0])
    (tmp_path / "one.jsonl").write_text(json.dumps(first | {"image": str(starter / first["image"])}))

    def run(out):
        monkeypatch.setattr(sys, "argv", ["", str(starter), str(tmp_path / "one.jsonl"), str(tmp_path / out)])
        return runpy.run_path(str(EXAMPLE))

    names = run("veg")
    assert any(veg for m in names["found"] for veg in m.vegs) and any(map(any, names["by_turn"]))
    monkeypatch.setattr(rewards, "step_credit", lambda gaps, vegs, *_, **__: [0.0] * len(vegs))
    assert [m.vegs for m in run("outcome")["found"]] == [m.vegs for m in names["found"]]
    assert not identical(saved_weights(tmp_path / "veg"), saved_weights(tmp_path / "outcome"))
    assert len(EXAMPLE.read_text().splitlines()) < 60
