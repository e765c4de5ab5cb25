"""Probing rollouts that were recorded elsewhere."""

import json

import pytest
from pytest import approx
from scripted import OPTIONS, call, write_items
from servers import serving
from speakers import Fixed, Speaker, shows_mark, thyme

from veg_rl.audit.store.folder import Run

STUB = {"type": "image_url", "image_url": {"url": "data:image/jpeg;base64,"}}
ARGUMENTS = {"bbox_2d": [200, 200, 400, 400], "label": "mark", "img_idx": 0}


def asked(question, options=OPTIONS):
    lines = "".join(f"\n{letter}. {text}" for letter, text in zip("ABCD", options, strict=True))
    return {"role": "user", "content": [STUB, {"type": "text", "text": f"For $5: {question}{lines}"}]}


def said(text, **more):
    return {"role": "assistant", "content": text, **more}


CROP = {"role": "user", "content": [STUB]}


@pytest.fixture
def probe(veg_rl, tmp_path):
    data = write_items(tmp_path / "data", ["uses", "ignores", "uses"])

    def probe(rows, *flags, model=None, name="Qwen3-VL-8B-Instruct", text=None):
        (tmp_path / "rollouts.jsonl").write_text(text or "".join(json.dumps(row) + "\n" for row in rows))
        with serving(model or Speaker()) as server:
            code, out, err = veg_rl(
                *("audit", "--model", name, "--base-url", server.url, "--out", "run", "--json"),
                *("--trajectories", "rollouts.jsonl", *(flags or ("--data", data))),
            )
        assert all(body.get("max_tokens", 1) == 1 for body in server.requests)  # nothing is generated
        return json.loads(out) if code == 0 else (code, err), server

    return probe


@pytest.mark.parametrize(
    "calling",
    [
        [said(call()), CROP],
        [said(call()), {"role": "tool", "content": "<image>"}],
        [
            said(
                None,
                tool_calls=[{"function": {"name": "image_zoom_in_tool", "arguments": json.dumps(ARGUMENTS)}}],
            ),
            {"role": "tool", "tool_call_id": "1", "content": [STUB]},
        ],
        [
            said("Let me look."),
            said("", function_call={"name": "image_zoom_in_tool", "arguments": ARGUMENTS}),
            {"role": "function", "content": [{"image": "/gone/crop.png"}]},
        ],
    ],
    ids=["text", "marker", "openai", "qwen-agent"],
)
def test_the_planted_veg_with_the_recorded_prompt(probe, calling):
    rows = [
        {"id": "item-0", "messages": [asked("uses 0 A"), *calling, said("<answer>A</answer>")]},
        {"id": "item-0", "messages": [asked("uses 0 A"), said("<answer>B</answer>")]},
        {"id": "item-1", "messages": [asked("ignores 1 B"), *calling, said("<answer>C</answer>")]},
    ]
    summary, server = probe(rows)
    assert (summary["n"], summary["policy"], summary["step"]["mean_veg"]) == (3, None, approx(1.58 / 2))
    assert [summary["groups"][name]["count"] for name in ("no_call", "mode1", "calibrated")] == [1, 1, 1]
    assert "For $5: ignores 1 B" in json.dumps(server.requests)


def test_deepeyes_results_with_shuffled_options_and_no_closing_tag(probe):
    def next_token(chat):
        north = chat.text.partition(". north")[0][-1]
        belief = dict.fromkeys("ABCD", 0.25)
        return dict.fromkeys("ABCD", 0.1) | {north: 0.7} if any(map(shows_mark, chat.images[1:])) else belief

    zoom = '<tool_call>{"name": "image_zoom_in_tool", "arguments": {"bbox_2d": [40, 40, 78, 78]}}'
    messages = [
        {"role": "system", "content": "Their own words."},
        asked("uses 0 A", ("west", "east", "north", "south")),
        *(said(zoom), CROP, said("<answer>C</answer>")),
    ]
    row = {"image": "0.png", "question": "uses 0 A", "pred_output": messages}
    summary, server = probe(
        None, model=Fixed(lambda chat: "", next_token), name="DeepEyes-7B", text=json.dumps([row], indent=1)
    )
    assert (summary["arms"]["tool"]["acc"], summary["step"]["mean_veg"]) == (1, approx(0.6))
    assert "Their own words." in json.dumps(server.requests[-1])


def test_rows_that_hold_their_own_items_need_no_data(probe):
    item = {"id": 7, "image": "0.png", "question": "uses 0 A", "options": OPTIONS, "answer": "A"}
    messages = [{"role": "user", "content": "uses 0 A"}, said(call()), CROP, said("A")]
    summary, server = probe([item | {"messages": messages}], "--image-root", "data")
    assert summary["step"]["mean_veg"] == approx(1.58)
    assert "B. south" in json.dumps(server.requests[-1])  # the recorded question had no options to read


@pytest.mark.parametrize("line", ["{lower}) {text}", "{letter} - {text}", "[{letter}] {text}", "* {text}"])
def test_a_shuffle_is_followed_or_refused_however_it_is_written(probe, line):
    pairs = zip("ABCD", reversed(OPTIONS), strict=True)
    lines = [line.format(letter=letter, lower=letter.lower(), text=text) for letter, text in pairs]
    messages = [{"role": "user", "content": "\n".join(["uses 0 A", *lines])}, said("D")]
    result, _ = probe([{"id": "item-0", "messages": messages}])
    assert "in another order" in result[1] if line[0] == "*" else result["arms"]["tool"]["acc"] == 1


def test_a_result_with_no_image_is_a_crop_only_if_the_file_never_shows_one(probe, tmp_path):
    def row(result):
        return {"id": "item-0", "messages": [asked("uses 0 A"), said(call()), result, said("A")]}

    silent = row({"role": "tool", "content": "Nothing there."})
    summary, _ = probe([silent])
    assert summary["step"]["scored"] == 1 and "taken to have returned its crop" in " ".join(
        summary["warnings"]
    )
    (tmp_path / "run").rename(tmp_path / "first")
    summary, _ = probe([silent, row(CROP)])
    assert (summary["n"], summary["errors"]) == (1, 1)


def test_a_call_that_was_never_answered_is_hitmax(probe):
    summary, _ = probe([{"id": "item-0", "messages": [asked("uses 0 A"), said(call()), CROP, said(call())]}])
    assert (summary["arms"]["tool"]["endings"]["call_limit"], summary["step"]["calls"]) == (1, 1)


def test_thymes_one_long_turn(probe, bubblewrap):
    turn = thyme([0.2, 0.2, 0.4, 0.4], None, False).removesuffix("<answer>unstopped")
    content = [
        {"text": f"{turn}<sandbox_output>"},
        STUB,
        {"text": "</sandbox_output></think><answer>A</answer>"},
    ]
    row = {"id": "item-0", "messages": [asked("uses 0 A"), said(content)]}
    summary, _ = probe([row], "--data", "data/items.jsonl", "--allow-code", name="Thyme-RL")
    assert (summary["step"]["mean_veg"], summary["groups"]["calibrated"]["count"]) == (approx(1.58), 1)


@pytest.mark.parametrize(
    ("turns", "cause"),
    [
        ([said("<grounding>{}</grounding>"), CROP], "turn 1 ends the rollout"),
        ([said(call((9, 9, 1, 1))), CROP], "got 1 images there, and gets 0 here (the box is empty"),
        ([said(call()), {"role": "tool", "content": "Error: too small"}], "got 0 images there, and gets 1"),
    ],
)
def test_a_recording_that_does_not_fit_the_dialect_is_an_error_not_a_score(probe, turns, cause):
    rows = [{"id": "item-0", "messages": [asked("uses 0 A"), *each, said("A")]} for each in ([], turns)]
    summary, _ = probe(rows)
    assert (summary["n"], summary["errors"]) == (1, 1) and cause in Run.open("run").failures[0].error


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"id": "item-9", "messages": [said("A")]}, "no item with the id 'item-9'"),
        ({"question": "what?", "messages": [said("A")]}, "no item of the data has its question"),
        ({"id": "item-0"}, "a list of `messages`"),
        ({"id": "item-0", "messages": ["hello"]}, "not an OpenAI-style message"),
        ({"id": "item-0", "messages": [asked("uses 0 A")]}, "must alternate"),
        ({"id": "item-0", "messages": [asked("uses 0 A", "wxyz"), said("A")]}, "lists other options"),
    ],
)
def test_a_bad_row_is_named_before_any_work(probe, row, cause):
    (code, err), server = probe([{"id": "item-0", "messages": [said("A")]}, row])
    assert code == 2 and "rollouts.jsonl, line 2: " in err and cause in err and not server.requests


def test_fresh_arms_are_refused(probe):
    (code, err), _ = probe(
        [{"id": "item-0", "messages": [said("A")]}], "--data", "data", "--levels", "policy"
    )
    assert code == 2 and "only the step level" in err
