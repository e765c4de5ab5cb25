"""Shared prefixes against the plain way: every row whole, through the model's own forward pass."""

import logging
import threading
from dataclasses import replace

import numpy as np
import peft
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scripted import make_samples, small_dialect

from veg_rl.agent.prompts import conversation
from veg_rl.agent.rollout import calls_at
from veg_rl.agent.tasks import run, together
from veg_rl.audit.levels.probe import Probe
from veg_rl.backends.hf.backend import TransformersBackend
from veg_rl.backends.hf.shared import attention
from veg_rl.backends.hf.shared.layout import Layout
from veg_rl.backends.hf.shared.prefixes import PrefixTree
from veg_rl.backends.tokens.encoding import Encoder
from veg_rl.images import Box
from veg_rl.models.encoders import make_encoder
from veg_rl.nouns import Trajectory, Turn
from veg_rl.protocol import Decoding, Failure, Generate, Score

FAMILIES = ["qwen3_vl", "qwen2_5_vl", "idefics3"]
BOXES = [Box(0, 0, 32, 32), Box(50, 50, 190, 90), Box(100, 20, 130, 150), Box(10, 150, 34, 166)]
GPU = pytest.param(
    "cuda", marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
)


@pytest.fixture(scope="module")
def questions(tmp_path_factory):
    return [s.question for s in make_samples(tmp_path_factory.mktemp("items"), ["uses"] * 2)]


class Rig:
    def __init__(self, checkpoint, questions, family="qwen3_vl", device="cpu"):
        model, processor = tiny.load(checkpoint(family))
        config = model.config
        config.text_config.num_key_value_heads //= 2  # as in every published checkpoint, heads share keys
        torch.manual_seed(0)
        self.model = type(model)(config).to(device).eval()
        self.dialect, self.questions = small_dialect(tiny.DIALECTS[family]), questions
        self.encoder = Encoder(processor, {})  # SmolVLM's images come in tiles

    def backend(self, batch_size=8, **options):
        return TransformersBackend(self.model, self.encoder, batch_size, **options)

    def readings(self, backend):
        """Of rollouts with 0 to 4 crops, in one batch."""
        asked = [(self.questions[count % 2], BOXES[:count]) for count in range(5)]
        probes = [Probe(self.dialect, q, calls_at(self.dialect, q, boxes)) for q, boxes in asked]
        evidence = run(backend, together(probe.everything(3, 0) for probe in probes))
        return np.array([reading.logprobs for each in evidence for reading in each.all_readings])

    def check(self, **options):
        fast = self.backend(**options)
        assert fast.layout, "it fell back"
        readings = self.readings(fast)
        assert readings == approx(self.readings(self.backend(1, cache_gib=0)), abs=1e-4)
        return readings

    def count_tokens(self):
        counts = []
        layer = self.model.get_decoder().layers[0].mlp
        layer.register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].shape[:2].numel()))
        return counts


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("family", FAMILIES)
def test_readings_are_the_plain_ones_with_lora_and_after_an_update(
    checkpoint, questions, family, device, monkeypatch
):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    rig = Rig(checkpoint, questions, family, device)
    bare = rig.check()
    lora = peft.LoraConfig(
        target_modules=r".*(_proj|qkv)", exclude_modules=".*connector.*", init_lora_weights=False
    )
    rig.model = peft.get_peft_model(rig.model, lora)
    adapted = rig.check()
    for weight in rig.model.parameters():
        weight.data += 0.02 * torch.randn_like(weight)
    assert abs(rig.check() - adapted).max() > 0.05 and abs(adapted - bare).max() > 0.05


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_spans_that_go_alone_and_unmasked_read_the_same(checkpoint, questions, monkeypatch, device):
    monkeypatch.setattr(attention, "_LARGE", 2000)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    Rig(checkpoint, questions, device=device).check()


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_merged_spans_read_and_sample_the_same(checkpoint, questions, monkeypatch, device):
    for name in ("_LONG", "_CALL", "_CALL_ON_CPU"):
        monkeypatch.setattr(attention, name, 0)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    rig, merged, attend = Rig(checkpoint, questions, device=device), [], attention._Merged.attend
    monkeypatch.setattr(attention._Merged, "attend", lambda *own: merged.append(own[0]) or attend(*own))
    rig.check()
    prompt = conversation(rig.dialect, questions[0], Trajectory())
    requests = [Generate(prompt, Decoding(temperature=1), seed, 6) for seed in range(4)]
    assert rig.backend().generate(requests) == rig.backend(cache_gib=0).generate(requests)
    assert merged[-1].widths == [1] * 4


def test_the_cache_stays_under_its_cap_and_changes_no_reading(checkpoint, questions):
    rig, cap = Rig(checkpoint, questions, "qwen2_5_vl"), 2**18
    free, capped = rig.backend(), rig.backend(cache_gib=cap / 2**30)
    assert rig.readings(capped) == approx(rig.readings(free), abs=1e-4)
    assert capped._passes.store.nbytes <= cap < free._passes.store.nbytes
    assert rig.readings(rig.backend(cache_gib=1e-9)) == approx(rig.readings(free), abs=1e-4)


def test_a_turn_costs_its_observation_and_a_group_shares_its_prompt(checkpoint, questions):
    rig, question = Rig(checkpoint, questions), questions[0]
    backend, counts = rig.backend(), rig.count_tokens()
    prompt = conversation(rig.dialect, question, Trajectory())
    replies = backend.generate([Generate(prompt, Decoding(temperature=1), seed, 5) for seed in range(4)])
    assert counts == [replies[0].prompt_tokens, 4, 4, 4, 4]

    counts.clear()
    path = replace(calls_at(rig.dialect, question, BOXES[:1]), turns=(Turn("", replies[2].token_ids),))
    request = Generate(conversation(rig.dialect, question, path), Decoding(temperature=1), 0, 3)
    (second,) = backend.generate([request])
    assert counts == [second.prompt_tokens - replies[0].prompt_tokens - 4, 1, 1]
    assert [second] == rig.backend(cache_gib=0).generate([request])


def test_a_reading_that_was_taken_costs_nothing_until_it_is_forgotten(checkpoint, questions):
    rig = Rig(checkpoint, questions)
    backend, counts = rig.backend(), rig.count_tokens()
    rig.readings(backend)
    once = sum(counts)
    rig.readings(backend)
    assert sum(counts) == once
    backend.forget()
    rig.readings(backend)
    assert sum(counts) == 2 * once


@pytest.mark.parametrize("family", FAMILIES)
def test_sampled_replies_are_the_plain_ones(checkpoint, questions, family):
    rig = Rig(checkpoint, questions, family)
    contexts = [
        conversation(rig.dialect, q, calls_at(rig.dialect, q, BOXES[:n])) for q in questions for n in (0, 3)
    ]
    decoding = Decoding(temperature=0.8, presence_penalty=1)
    requests = [Generate(context, decoding, seed, 2 + seed) for seed, context in enumerate(contexts * 2)]
    assert rig.backend(cache_gib=1e-5).generate(requests) == rig.backend(cache_gib=0).generate(requests)


def flat_positions(rig, patch):
    patch.setattr(Layout, "positions", lambda _, row: np.stack([np.arange(len(row.ids))] * 3))


def no_deepstack(rig, patch):
    patch.setattr(
        "veg_rl.backends.hf.vision.ImageInputs.levels",
        lambda s, v: [torch.cat([own.levels[0] for own in s.features(v)])],
    )


def changed_layers(rig, patch):
    patch.delattr(attention.Pass, "attend")


def sliding_window(rig, patch):
    rig.model.config.text_config.sliding_window = 4096


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (flat_positions, "off those"),
        (no_deepstack, "off those"),
        (changed_layers, "failed on"),
        (sliding_window, "window"),
    ],
)
def test_a_model_that_sharing_gets_wrong_runs_plainly_and_says_so_once(
    checkpoint, questions, monkeypatch, caplog, fault, said
):
    rig = Rig(checkpoint, questions)
    fault(rig, monkeypatch)
    with caplog.at_level(logging.WARNING):
        assert [rig.backend().layout for _ in range(2)] == [None, None]
    assert caplog.text.count("run the whole conversation") == 1 and said in caplog.text


def test_another_family_says_that_it_runs_plainly(checkpoint, caplog):
    model, processor = tiny.load(checkpoint("llava_next"))
    with caplog.at_level(logging.WARNING):
        TransformersBackend(model, make_encoder(processor, small_dialect("plain")), 1)
    assert "not llava_next" in caplog.text


def test_a_pass_that_breaks_off_leaves_nothing_half_computed(checkpoint, questions):
    def interrupt(*_):
        raise KeyboardInterrupt

    rig = Rig(checkpoint, questions)
    backend = rig.backend()
    hook = rig.model.get_decoder().layers[1].register_forward_pre_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        rig.readings(backend)
    hook.remove()
    assert rig.readings(backend) == approx(rig.readings(rig.backend()), abs=1e-4)


def with_room_for(rig, tokens):
    def allocate(_, inputs):
        if inputs[0].shape[:2].numel() > tokens:
            raise torch.OutOfMemoryError

    rig.model.get_decoder().layers[1].mlp.register_forward_pre_hook(allocate)


@pytest.mark.parametrize("cache_gib", [None, 0])
def test_running_out_of_memory_halves_the_batch(checkpoint, questions, caplog, cache_gib):
    rig = Rig(checkpoint, questions, "qwen2_5_vl")
    expected, backend = rig.readings(rig.backend()), rig.backend(cache_gib=cache_gib)
    with_room_for(rig, 1100)
    with caplog.at_level(logging.WARNING):
        assert rig.readings(backend) == approx(expected, abs=1e-4)
    assert backend.batch_size == 2 and "batch size is now 2" in caplog.text


def test_a_request_too_large_for_memory_fails_alone_and_leaves_the_batch_size(checkpoint, questions):
    rig = Rig(checkpoint, questions, "qwen2_5_vl")
    backend = rig.backend()
    with_room_for(rig, 1000)
    asked = [questions[0], replace(questions[0], text="Why? " * 1000), questions[1]]
    replies = backend.score([Score(conversation(rig.dialect, q, Trajectory()), ("A", "B")) for q in asked])
    assert [isinstance(reply, Failure) for reply in replies] == [False, True, False]
    assert "--max-pixels" in replies[1].error and backend.batch_size == 8


def test_pixels_made_ahead_are_those_made_on_demand_and_their_workers_end(checkpoint, questions, monkeypatch):
    rig = Rig(checkpoint, questions)
    expected = rig.readings(rig.backend())
    monkeypatch.setattr("veg_rl.backends.tokens.pixels._PIXELS_A_CALL", 1)
    rig.encoder = Encoder(rig.encoder.processor, {})
    assert rig.readings(rig.backend()) == approx(expected, abs=1e-5) and "_twin" in vars(rig.encoder.pixels)
    for worker in (thread for thread in threading.enumerate() if thread.name.startswith("pixels")):
        worker.join(30)
        assert not worker.is_alive()


@given(
    st.integers(0, 30),
    st.lists(st.tuples(st.booleans(), st.lists(st.integers(0, 2), min_size=1, max_size=9))),
)
def test_a_slot_always_holds_the_prefix_that_the_tree_says(capacity, steps):
    tree, contents, held, most = PrefixTree(capacity), {}, [], 0
    for release, row in steps:
        if release:
            tree.release()
            held.clear()
        keys = np.array(row)
        known = tree.match(keys)
        path = np.concatenate([known, tree.take(len(keys) - len(known))])
        contents |= {path[index]: row[: index + 1] for index in range(len(known), len(row))}
        tree.add(keys, path)
        held.append((row, path))
        prefixes = [(row[: index + 1], slot) for row, path in held for index, slot in enumerate(path)]
        assert all(contents[slot] == prefix for prefix, slot in prefixes)
        assert tree.held == len({tuple(prefix) for prefix, _ in prefixes})
        most = max(most, tree.held)
        assert tree.size <= max(capacity, most)
