"""Qwen3.5, on transformers' own classes and Qwen's own chat templates."""

import json

import pytest
import tiny
import torch
from pytest import approx
from safetensors.torch import load_file
from scholars import ocr
from scripted import small_dialect, write_held_out, write_items

from veg_rl.agent.loading import REMEMBERED, remember_dialect
from veg_rl.agent.prompts import answer_slot, conversation
from veg_rl.agent.rollout import calls_at, reciting, rollout
from veg_rl.agent.tasks import run
from veg_rl.audit import Model
from veg_rl.audit.levels.probe import Probe
from veg_rl.backends.hf.backend import TransformersBackend
from veg_rl.cli import recipe
from veg_rl.images import Box
from veg_rl.models.encoders import make_encoder
from veg_rl.models.functions import Functions
from veg_rl.models.services import OpenServices, ServiceSettings
from veg_rl.protocol import Score

DIALECT = small_dialect("qwen3.5")
BOXES = [Box(40, 40, 80, 80), Box(100, 20, 190, 60)]
ARGUMENTS = {"bbox_2d": [200, 200, 400, 400], "label": "detail", "img_idx": 0}


@pytest.mark.parametrize("thinks", ["think", "nothink"])
@pytest.mark.parametrize(
    "reasoning", ["", "It is small.\n</think>\n\n", "<think>\nIt is small.\n</think>\n\n"]
)
def test_a_call_and_its_crop_have_the_tokens_that_the_template_gives_them(sample, thinks, reasoning):
    _, processor = tiny.qwen3_5(thinks)
    question, (turn,) = sample.question, calls_at(DIALECT, sample.question, BOXES[:1]).turns
    called = run(None, reciting(rollout(DIALECT, question, 0), [reasoning + turn.text])).until(1)
    slot = answer_slot(DIALECT, conversation(DIALECT, question, called))
    system, user = (message.parts for message in slot.messages[:2])
    tool_call = {"function": {"name": "image_zoom_in_tool", "arguments": ARGUMENTS}}
    messages = [
        {"role": "system", "content": system[0]},
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": user[1]}]},
        {"role": "assistant", "content": reasoning, "tool_calls": [tool_call]},
        {"role": "tool", "content": [{"type": "image"}]},
        {"role": "assistant", "content": "<answer>"},
    ]
    text = processor.tokenizer.apply_chat_template(
        messages,
        json.loads(slot.tools),
        chat_template=processor.chat_template,
        continue_final_message=True,
        tokenize=False,
    )
    expected = processor(images=[view.render() for view in slot.views], text=[text])["input_ids"][0]
    encoder = make_encoder(processor, DIALECT)
    assert encoder.decode(encoder.encode(slot).ids) == encoder.decode(list(map(int, expected)))


@pytest.mark.parametrize("cache_gib", [None, 0], ids=["shared", "plain"])
def test_readings_of_two_tools_are_those_of_plain_forward_passes(checkpoint, sample, cache_gib):
    """Padding must not enter the state of the linear attention."""
    (model, processor), question = tiny.load(checkpoint("qwen3_5")), sample.question
    encoder = make_encoder(processor, DIALECT)
    dialect, services = Functions({"ocr": ocr}).offered_in(DIALECT), ServiceSettings(tools={"ocr": ocr})
    lines = [
        calls_at(dialect, question, [box], tool=tool).turns[0].text
        for box, tool in zip(BOXES, [None, "ocr"], strict=True)
    ]
    backend, scored, tokens = TransformersBackend(model, encoder, 3, cache_gib=cache_gib), {}, []

    def score(requests):
        scored.update(zip(requests, backend.score(requests), strict=True))
        return [scored[request] for request in requests]

    handlers = OpenServices(services, dialect).handlers | {Score: score}
    trajectory = run(None, reciting(rollout(dialect, question, 0), lines), handlers)
    assert [call.tool for call in trajectory.calls] == [None, "ocr"]
    with model.get_input_embeddings().register_forward_hook(lambda _, ids, __: tokens.append(ids[0].numel())):
        run(None, Probe(dialect, question, trajectory).everything(2, 0), handlers)
    rows = {request: encoder.encode(request.conversation) for request in scored}
    for request, row in rows.items():
        inputs = encoder.token_inputs([row], pad="right") | encoder.pixel_inputs(row.views)
        with torch.no_grad():
            logprobs = model(**inputs).logits[0, -1].log_softmax(-1)
        plain = logprobs[processor.tokenizer.convert_tokens_to_ids([*"ABCD"])].tolist()
        assert scored[request].logprobs == approx(plain, abs=1e-4)
    assert (
        len({reply.logprobs for reply in scored.values()}) == 5
    )  # the OCR's counterfactuals read as it does
    shared = sum(tokens) < sum(len(row.ids) for row in rows.values()) / 2
    assert shared == (cache_gib != 0)


def test_it_is_taught_and_then_trained_with_lora_on_both_kinds_of_attention(can_train, checkpoint, tmp_path):
    from veg_rl.rewards.teaching import teach

    items, start = write_items(tmp_path, ["uses"] * 2), checkpoint("qwen3_5")
    assert Model(start).dialect().name == "qwen3.5"
    remember_dialect(DIALECT.with_settings(max_turn_tokens=128, max_calls=2), tmp_path)
    settings = {"dialect": tmp_path / REMEMBERED, "use_peft": True, "gradient_accumulation_steps": 1}
    teach(start, items, tmp_path / "taught", max_steps=2, learning_rate=0.01, warmup_steps=0, **settings)
    weights = load_file(tmp_path / "taught" / "adapter_model.safetensors")
    moved = {name.split(".")[-3] for name, weight in weights.items() if "lora_B" in name and weight.any()}
    assert {"in_proj_qkv", "in_proj_z", "out_proj", "q_proj", "up_proj"} <= moved

    (tmp_path / "own.py").write_text(
        "def parity(completion_ids, **_): return [sum(c) % 7 for c in completion_ids]"
    )
    flags = f"--model_name_or_path {tmp_path}/taught --dataset_name {items} --max_steps 2"
    flags += f" --audit_dataset {write_held_out(tmp_path / 'held')}"
    flags += f" --output_dir {tmp_path}/veg --reward_funcs {tmp_path}/own.py:parity --max_completion_length 8"
    flags += " --num_generations 4 --per_device_train_batch_size 4 --audit_levels step --report_to none"
    assert recipe.main(flags.split()) == 0
    trained = load_file(tmp_path / "veg" / "adapter_model.safetensors")
    assert all(not torch.equal(trained[name], weights[name]) for name in weights if "in_proj_qkv" in name)
