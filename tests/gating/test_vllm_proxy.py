"""The official client, through the proxy, against a real vLLM: `make test-vllm`."""

import random
from dataclasses import replace

import openai
import pytest
import tiny
import torch
from agents import converse
from PIL import Image
from proxies import proxying
from pupils import plain_logprobs
from pytest import approx
from real_vllm import serving
from scripted import make_samples

from veg_rl.agent import Dialect, load_dialect
from veg_rl.agent.prompts import conversation
from veg_rl.agent.rollout import calls_at
from veg_rl.gating import Gate, GatedAgent
from veg_rl.gating.features import Situation
from veg_rl.images import Box
from veg_rl.models.encoders import make_encoder
from veg_rl.nouns import Trajectory, Turn

PLAIN = load_dialect("plain").model_dump()
DIALECT = Dialect.model_validate(
    PLAIN
    | {
        "prompts": PLAIN["prompts"] | {"tool": {"user": "$image$question\n$options"}},
        "observation": {"role": "user"},
        "answer": {"prefix": "<answer>", "suffix": "</answer>"},
        "images": {},
    }
)
ZOOM = {"name": "zoom", "description": DIALECT.call.open}  # the short prompt does not offer the tool
OFFER = {"tools": [{"type": "function", "function": ZOOM}], "tool_choice": "none"}
BOXES = [Box(0, 0, 100, 100), Box(50, 50, 100, 150), Box(150, 0, 200, 50)]


def zoomer(folder, question):
    """A small Qwen2.5-VL that calls three times, then answers, mostly with A."""
    model, processor = tiny.load(tiny.save_for_vllm("qwen2_5_vl", folder))
    tokenizer, looks = processor.tokenizer, calls_at(DIALECT, question, BOXES)
    zooms = [turn.text for turn in looks.turns]
    tokenizer.add_tokens([*zooms, "<answer>", "</answer>"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    encoder, rng = make_encoder(processor, DIALECT), random.Random(0)

    def lesson(calls):
        texts = [*zooms[:calls], f"<answer>{rng.choice('AAAAAB')}</answer>"]
        turns = tuple(Turn(text, (*tokenizer.encode(text), tokenizer.eos_token_id)) for text in texts)
        asked = rng.choice([question, replace(question, options=())])
        return encoder.encode(conversation(DIALECT, asked, Trajectory(turns, looks.calls[:calls])))

    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for step in range(120):
        logprobs, taught = plain_logprobs(model, encoder, [lesson(calls) for calls in (3, 3, 3, step % 3)])
        (-logprobs[taught].mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def after_two_calls(model):
    tree = {"feature": "calls", "at": 1.5, "low": -9, "high": 9}
    rule = {"classifier": {"intercept": 0, "trees": [tree]}, "least_mass": 0, "threshold": 0.5}
    rule |= {"typical_size": (1, 1), "confidence": None, "call_limit": None, "figures": {}}
    rules = {"options": rule, "free_text": rule}
    return Gate(
        budget=0.1, seed=0, model={"name": model}, dialect=DIALECT, rules=rules, left_out={}, images={}
    )


@pytest.mark.vllm
def test_an_agent_is_gated_on_the_features_that_transformers_gives(tmp_path, monkeypatch):
    question = make_samples(tmp_path / "items", ["Which way?"])[0].question
    name, image = str(zoomer(tmp_path / "model", question)), Image.open(question.photo.path)
    gate, seen, features = after_two_calls(name), [], Situation.features.fget
    monkeypatch.setattr(Situation, "features", property(lambda self: seen.append(features(self)) or seen[-1]))
    listed = "".join(f"\n{k}. {text}" for k, text in zip(question.letters, question.options, strict=True))

    with (
        GatedAgent(gate, name) as local,
        serving(name, tmp_path / "log", []) as url,
        proxying(gate, url) as proxy,
    ):
        direct, gated = (
            openai.OpenAI(base_url=f"{to}/v1", api_key="EMPTY", max_retries=0) for to in (url, proxy)
        )
        said, replies = converse(direct, name, image, question.text + listed, False, temperature=0)
        assert (said, len(replies)) == ("<answer>A</answer>", 4)
        for options, text in ((question.options, question.text + listed), ((), question.text)):
            seen.clear()
            ours = local.ask(question.photo.path, question.text, options)
            expected = [approx(each, abs=2e-3) for each in seen]
            for stream in (False, True):
                seen.clear()
                said, replies = converse(gated, name, image, text, stream, temperature=0, **OFFER)
                assert [each["x-veg-gate-decision"] for each in replies] == ["pass", "pass", "answer"]
                assert said == ours.trajectory.turns[-1].text and seen == expected
                print(
                    [round(each.top, 5) for each in seen], [round(each.expected.top, 5) for each in expected]
                )
