"""Calls written as XML, as Qwen3.5 writes them."""

import json
from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scripted import KINDS, QUESTION, Planted, call, make_samples, small_dialect
from test_zoom import zoom

from veg_rl import InputError
from veg_rl.agent import load_dialect
from veg_rl.agent.loading import published_dialect
from veg_rl.audit import run_audit
from veg_rl.backends.remote.replies import Choice
from veg_rl.gating.proxy.apis import Chat
from veg_rl.gating.proxy.history import History
from veg_rl.images import Box
from veg_rl.markup import read_xml_call, write_xml_call
from veg_rl.protocol import Completion

QWEN = load_dialect("qwen3.5")
BOX = "<parameter=bbox_2d>\n[200, 200, 400, 400]\n</parameter>\n"
CALL = f"<tool_call>\n<function=image_zoom_in_tool>\n{BOX}</function>\n</tool_call>"
PARSED = {"function": {"name": "image_zoom_in_tool", "arguments": '{"bbox_2d": [200, 200, 400, 400]}'}}


@pytest.mark.parametrize(
    "text",
    [
        CALL,
        CALL.replace("\n", ""),
        f"It is small.\n</think>\n\n{CALL}",
        CALL.replace(
            BOX, f"<parameter=label>\na > b, [1\n</parameter>\n{BOX}<parameter=img_idx>\n0\n</parameter>"
        ),
        CALL.replace("</parameter>", "<parameter=label>\nsign"),
        CALL.replace("</function>", ""),
    ],
)
def test_well_formed_calls(text):
    assert zoom(text, dialect=QWEN).box == Box(200, 200, 400, 400)


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (call(), "does not begin with <function=image_zoom_in_tool>"),
        (CALL.replace("image_zoom_in_tool", "search"), "the only tool is"),
        (CALL.replace(BOX, ""), "bbox_2d is missing"),
        (CALL.replace(", 400]", "]"), "four numbers"),
        (CALL.replace("400]", "NaN]"), "four numbers"),
        (CALL.replace(BOX, f"{BOX}<parameter=img_idx>\n1\n</parameter>"), "no such image"),
        (CALL.removesuffix("</tool_call>"), "not closed"),
    ],
)
def test_malformed_calls(text, error):
    assert error in zoom(text, dialect=QWEN).error


@given(st.dictionaries(st.from_regex("[a-z_]+", fullmatch=True), st.integers() | st.lists(st.integers())))
def test_what_is_written_is_read_back(arguments):
    assert read_xml_call(write_xml_call("f", arguments)) == {"name": "f", "arguments": arguments}


@pytest.mark.parametrize("content", [None, CALL, CALL.replace("\n", "")])
def test_a_call_that_a_server_parsed_is_restored_once(content):
    choice = Choice(message={"content": content, "tool_calls": [PARSED]})
    assert choice.written(QWEN.markup, continued=False) == (content or CALL)


def test_the_proxy_finds_the_box_of_a_parsed_call():
    asked = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}
    messages = [asked, {"role": "assistant", "tool_calls": [PARSED]}, {"role": "tool", "content": "ok"}]
    history = History.of(json.dumps({"messages": messages}).encode(), QWEN, Chat())
    assert [own.box for own in history.calls(QWEN, QUESTION)] == [Box(200, 200, 400, 400)]


@dataclass
class PlantedInXml(Planted):
    def _speak(self, conversation):
        return Completion(super()._speak(conversation).text.replace(call(), CALL))


def test_the_figures_are_those_of_the_same_behaviour_in_json(tmp_path):
    samples = make_samples(tmp_path, KINDS)
    in_json = run_audit(Planted(), samples, tmp_path / "json", dialect=small_dialect(), max_calls=5)
    in_xml = run_audit(
        PlantedInXml(), samples, tmp_path / "xml", dialect=small_dialect("qwen3.5"), max_calls=5
    )
    assert in_xml == in_json | {"dialect": "qwen3.5"}
    assert in_xml["policy"]["ate"] == approx(0.3) and in_xml["arms"]["tool"]["malformed_calls"] == 0


def test_a_recording_may_hold_the_call_parsed(tmp_path):
    (sample,) = make_samples(tmp_path, ["uses"])
    said = [{"role": "assistant", "tool_calls": [PARSED]}, {"role": "tool", "content": "<image>"}]
    row = {"id": sample.id, "messages": [*said, {"role": "assistant", "content": "<answer>A</answer>"}]}
    (tmp_path / "log.jsonl").write_text(json.dumps(row))
    options = {"dialect": small_dialect("qwen3.5"), "trajectories": tmp_path / "log.jsonl"}
    assert run_audit(Planted(), [sample], tmp_path / "run", **options)["step"]["mean_veg"] == approx(
        0.98 + 0.6
    )


def test_the_published_names_get_the_dialect():
    assert [published_dialect(f"Qwen/Qwen3.5-{size}") for size in ("0.8B", "35B-A3B")] == ["qwen3.5"] * 2


def test_xml_needs_a_name(tmp_path):
    (tmp_path / "own.yaml").write_text("format_version: 1\nextends: qwen3.5\ncall: {function: {name: null}}")
    with pytest.raises(InputError, match="needs the function's `name`"):
        load_dialect(tmp_path / "own.yaml")
