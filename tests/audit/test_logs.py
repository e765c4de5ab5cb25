"""Other programs' logs. The same rollout, as each of them writes it, must give the model the same context."""

import base64
import json
from dataclasses import replace

import pytest
from openai.types.responses import ResponseFunctionToolCall, ResponseOutputMessage, ResponseReasoningItem
from pytest import approx
from scripted import Planted, call, make_samples, small_dialect
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from veg_rl import InputError
from veg_rl.audit import export, measure_batch, run_audit
from veg_rl.audit.store.folder import Run
from veg_rl.audit.store.recordings import load_recordings
from veg_rl.data import load_samples

SYSTEM, THOUGHT, ANSWER = "Look closely.", "<think>Where is it?</think>", "<answer>A</answer>"
OPTIONS = "\nA. north\nB. south\nC. east\nD. west"
CALL = json.loads(call().split("\n")[1])
PIXELS = "<|vision_start|><|image_pad|><|image_pad|><|vision_end|>"
FUNCTION = {"name": CALL["name"], "arguments": json.dumps(CALL["arguments"])}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def chatml(*messages):
    return (
        "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in messages)
        + "<|im_start|>assistant\n"
    )


def without_special_tokens(text):
    """As verl decodes a rollout."""
    letters = pre_tokenizers.ByteLevel.alphabet()
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.add_special_tokens(
        [f"<|{n}|>" for n in ("im_start", "im_end", "vision_start", "vision_end", "image_pad")]
    )
    return tokenizer.decode(tokenizer.encode(text).ids, skip_special_tokens=True)


def ours(question, _):
    turns = [say("assistant", f"{THOUGHT}\n{call()}"), say("tool", "<image>"), say("assistant", ANSWER)]
    return {"id": "item-0", "messages": [say("system", SYSTEM), say("user", f"<image>{question}"), *turns]}


def verl(question, _, after_the_call="\n"):
    result = chatml(("user", f"<tool_response>\n{PIXELS}\n</tool_response>"))
    texts = {
        "input": chatml(("system", SYSTEM), ("user", PIXELS + question)),
        "output": f"{THOUGHT}\n{call()}<|im_end|>{after_the_call}{result}{ANSWER}<|im_end|>",
    }
    return {name: without_special_tokens(text) for name, text in texts.items()} | {
        "gts": "A",
        "score": 1,
        "step": 3,
    }


def swift_completions(question, _):
    pixels = "<|vision_start|>[151655 * 2]<|vision_end|>"
    turns = [("assistant", f"{THOUGHT}\n{call()}"), ("user", "<tool_response>\n<image>\n</tool_response>")]
    prompt = chatml(("system", SYSTEM), ("user", pixels + question), *turns)
    return {"step": ["3"], "prompt": [prompt], "completion": [f"{ANSWER}<|im_end|>"], "advantages": [0.0]}


def swift_roles(question, image):
    turns = [
        say("assistant", f"{THOUGHT}\n"),
        say("tool_call", json.dumps(CALL)),
        say("tool_response", "<image>"),
    ]
    asked = [say("system", SYSTEM), say("user", f"<image>{question}")]
    return {"messages": [*asked, *turns, say("assistant", ANSWER)], "images": [str(image), str(image)]}


def sharegpt(question, image):
    turns = {
        "human": f"<image>{question}",
        "function_call": THOUGHT + json.dumps([CALL]),
        "observation": "<image>",
        "gpt": ANSWER,
    }
    said = [{"from": role, "value": text} for role, text in turns.items()]
    return {"conversations": said, "system": SYSTEM, "images": [str(image), str(image)]}


def qwen_agent(question, image):
    return [
        say("system", SYSTEM),
        say("user", [{"image": f"file://{image}"}, {"text": question}]),
        say("assistant", "", reasoning_content="Where is it?"),
        say("assistant", "", function_call=FUNCTION, extra={"function_id": "1"}),
        say("function", [{"image": "/gone/crop.png"}], name=CALL["name"]),
        say("assistant", ANSWER),
    ]


def responses(question, image):
    shown = {
        "type": "input_image",
        "image_url": "data:image/png;base64," + base64.b64encode(image.read_bytes()).decode(),
    }
    thought = [{"type": "reasoning_text", "text": "Where is it?"}]
    text = [{"type": "output_text", "text": ANSWER, "annotations": []}]
    return [
        say("developer", SYSTEM),
        say("user", [shown, {"type": "input_text", "text": question}], type="message"),
        ResponseReasoningItem(id="r", type="reasoning", summary=[], content=thought).model_dump(),
        ResponseFunctionToolCall(type="function_call", call_id="c", **FUNCTION).model_dump(),
        {"type": "function_call_output", "call_id": "c", "output": [shown]},
        ResponseOutputMessage(
            id="m", type="message", role="assistant", status="completed", content=text
        ).model_dump(),
    ]


WRITERS = [
    verl,
    lambda *given: verl(*given, ""),
    swift_completions,
    swift_roles,
    sharegpt,
    qwen_agent,
    responses,
]


@pytest.fixture
def samples(tmp_path):
    return make_samples(tmp_path, ["uses", "ignores", "uses"])


@pytest.fixture
def written(tmp_path):
    def written(rows, name="log.jsonl"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return tmp_path / name

    return written


def audit(model, samples, log, out, **options):
    return run_audit(
        model, samples, out, trajectories=log, dialect=small_dialect(), skip_check=True, **options
    )


@pytest.mark.parametrize("writer", WRITERS)
def test_each_log_gives_the_readings_of_our_own_form(samples, written, tmp_path, monkeypatch, writer):
    monkeypatch.setattr("veg_rl.audit.render.pages.writing.write_report", lambda *_: None)
    asked, models = ("uses 0 A" + OPTIONS, tmp_path / "0.png"), []
    for name, own in (("ours", ours), ("theirs", writer)):
        models.append(Planted())
        summary = audit(models[-1], samples, written([own(*asked)] * 2), tmp_path / name)
        assert (summary["n"], summary["step"]["mean_veg"]) == (2, approx(1.58))
    assert models[0].requests == models[1].requests


@pytest.mark.parametrize("writer", [verl, swift_roles, sharegpt, qwen_agent, responses])
def test_measure_reads_them_too(samples, tmp_path, writer):
    row = writer("uses 0 A" + OPTIONS, tmp_path / "0.png")
    row = (
        {"messages": row}
        if isinstance(row, list)
        else row | {"image": tmp_path / "0.png"}
        if writer is verl
        else row
    )
    found = measure_batch(Planted(), [row | {"answer": "A"}], dialect=small_dialect())[0]
    assert found.vegs == approx([1.58])


def test_a_row_that_holds_its_item_does_not_take_the_crop_for_a_second_image(samples, written, tmp_path):
    (sample,) = load_samples(written([sharegpt("uses 0 A" + OPTIONS, tmp_path / "0.png") | {"answer": "A"}]))
    assert sample.question == samples[0].question


def test_a_row_is_matched_by_its_question_and_image_and_never_guessed(samples, written, tmp_path):
    def found(items, row):
        return load_recordings(written([row]), items, own=False)[0].sample.id

    question = "Which way?" + OPTIONS
    same = [replace(s, question=replace(s.question, text="Which way?")) for s in samples]
    assert [found(same, w(question, tmp_path / "2.png")) for w in (sharegpt, qwen_agent, responses)] == [
        "item-2"
    ] * 3
    assert found(same, verl(question, None) | {"gts": "B"}) == "item-1"
    with pytest.raises(InputError, match=r"log\.jsonl, line 1, rollout 1: .*'item-0' and 'item-1'"):
        found(same, swift_completions(question, None))
    for items, row in (
        (same, verl("Which way is up?" + OPTIONS, None)),
        (samples, sharegpt("uses 0 A", tmp_path / "1.png")),
    ):
        with pytest.raises(InputError, match="no item of the data has its question and its image"):
            found(items, row)
    with pytest.raises(InputError, match="Qwen's chat template"):
        found(samples, {"input": "[INST] uses 0 A [/INST]", "output": ANSWER})


def test_the_steps_of_a_log_become_a_curve(samples, written, tmp_path):
    for step, questions in {2: ["ignores 1 B", "uses 0 A", "uses 2 C"], 10: ["uses 0 A", "uses 2 C"]}.items():
        written([verl(own + OPTIONS, None) | {"step": step} for own in questions], f"dumps/{step}.jsonl")
    model = Planted()
    steps = audit(model, samples, tmp_path / "dumps", out := tmp_path / "run", limit=2)["training_steps"]
    assert [(step, own["groups"]["calibrated"]["share"]) for step, own in steps.items()] == [
        ("2", 0.5),
        ("10", 1),
    ]
    assert not any(hasattr(request, "max_tokens") for request in model.requests)
    assert sorted(record.training_step for record in Run.open(out).records) == [2, 2, 10, 10]
    assert {"training.svg", "groups-by-training-step.csv"} <= {path.name for path in export(out)}
