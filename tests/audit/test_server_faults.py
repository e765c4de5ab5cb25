"""Servers that repeat calls, set limits, filter, garble or change their model. The truth is planted."""

import itertools
import json
import math
from dataclasses import replace

import pytest
from pytest import approx
from scripted import HABITS, HUNCH, SURE, WRONG, Habit, call, make_samples, small_dialect
from servers import HttpError, serving
from speakers import Fixed, Speaker

from veg_rl import InputError
from veg_rl.audit import check, compare, format_summary, run_audit
from veg_rl.audit.store.folder import Run
from veg_rl.backends.remote import endpoint
from veg_rl.backends.remote.endpoint import Refused
from veg_rl.backends.remote.replies import Choice
from veg_rl.backends.remote.served import overflows
from veg_rl.errors import BackendError
from veg_rl.markup import Markup

KINDS = ["uses"] * 3 + ["never"] * 5 + ["ignores"] * 2  # accuracy 0.8, and Calibrated 0.3
LONG = HABITS | {"long": Habit(WRONG, SURE, SURE, calls=4)}


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(endpoint, "FIRST_WAIT", 0.001)


@pytest.fixture
def audit(tmp_path):
    def audit(server, kinds=KINDS, out="run", **options):
        samples = make_samples(tmp_path / "data", kinds)
        options = {"max_calls": 4, "corruptions": "blank", "concurrency": 2} | options
        return run_audit(
            "m", samples, tmp_path / out, base_url=server.url, dialect=small_dialect(), **options
        )

    return audit


def is_planted(summary):
    figures = summary["errors"], summary["arms"]["tool"]["acc"], summary["groups"]["calibrated"]["share"]
    return figures == approx((0, 0.8, 0.3)) and summary["mean_calls"] == 0.5


def parsed(text, **written):
    body = json.loads(text.removeprefix("<tool_call>").removesuffix("</tool_call>"))
    return {"function": {"name": body["name"], "arguments": json.dumps(body["arguments"], **written)}}


def test_a_call_that_comes_both_as_text_and_parsed_runs_once(audit):
    def twice(chat, reply):
        message = reply["choices"][0]["message"]
        if message["content"].startswith("<tool_call>"):
            message["tool_calls"] = [parsed(message["content"], sort_keys=True, indent=1)]
        return reply

    with serving(Speaker(), "chat", tamper=twice) as server:
        assert is_planted(audit(server))
    other = {"content": call((1, 2, 3, 4)), "tool_calls": [parsed(call())]}
    assert Choice(message=other).written(Markup(), continued=False).count("<tool_call>") == 2


@pytest.mark.parametrize("kind", ["vllm", "chat"])
def test_a_limit_on_images_is_found_at_the_start(audit, tmp_path, kind):
    with serving(Speaker(), kind, max_images=3) as server:
        with pytest.raises(
            InputError, match=r"takes 3 images in a request, and 4 calls need 5.*--max-calls 2"
        ):
            audit(server)
        assert not (tmp_path / "run").exists()
        assert not check("m", base_url=server.url, dialect=small_dialect())["ok"]
        assert is_planted(audit(server, max_calls=2))


def test_images_that_are_dropped_without_a_word_are_found_too(audit):
    def keeps_three(chat, reply):
        reply["usage"]["prompt_tokens"] -= 16 * max(0, len(chat.images) - 3)
        return reply

    with serving(Speaker(), "chat", tamper=keeps_three) as server, pytest.raises(InputError, match="loses"):
        audit(server)


def test_failures_of_long_rollouts_are_said_first_with_ranges_and_stop_a_verdict(
    audit, tmp_path, monkeypatch
):
    monkeypatch.setattr("veg_rl.audit.figures.trust.pixels_ignored", lambda _: ())  # the scripted model does
    kinds = ["long", "never"] * 10
    with serving(Speaker(habits=LONG), "chat") as server:
        whole = audit(server, kinds, "whole")
        server.max_images = 3
        summary = audit(server, kinds, skip_check=True)
    assert (whole["policy"]["ate"], whole["failures"], summary["policy"]["ate"]) == (0.5, None, 0)
    failures = summary["failures"]
    assert failures["differences"] == [
        "10 failed in the tool arm, and 0 in the direct arm",
        "they had made 3.0 calls on average, and the rest made 0.0",
    ]
    assert failures["ranges"]["policy.ate"] == [-0.5, 0.5] and failures["ranges"]["arms.tool.acc"] == [0.5, 1]
    assert format_summary(summary).startswith("Warning: The figures may be biased")
    assert "the policy ATE -50.0 to +50.0 points" in summary["warnings"][0]
    assert "Failed items may bias" in (tmp_path / "run/report.html").read_text()
    assert compare(tmp_path / "whole", tmp_path / "whole")["verdict"] == "not_improved"
    assert compare(tmp_path / "whole", tmp_path / "run")["verdict"] == "inconclusive"


def test_failures_that_strike_every_arm_alike_are_no_bias(audit, tmp_path):
    def refuses_some(chat, reply):
        if any(f"uses {index} " in chat.text for index in (2, 5, 9)):
            raise HttpError(400, "no")
        return reply

    with serving(Speaker(), "chat", tamper=refuses_some) as server:
        summary = audit(server, ["uses"] * 12)
    assert (summary["failures"]["count"], summary["failures"]["differences"]) == (3, [])
    assert compare(tmp_path / "run", tmp_path / "run")["verdict"] == "not_improved"


@pytest.mark.parametrize("reason", ["content_filter: PROHIBITED_CONTENT", "SAFETY", "recitation", "OTHER"])
def test_a_filtered_reply_is_an_error_and_one_arms_errors_are_a_bias(audit, reason):
    def filters_blanks(chat, reply):
        if len(chat.images) > 1 and chat.images[-1].getpixel((0, 0)) == (128, 128, 128):
            reply["choices"] = [{"message": {"content": None}, "finish_reason": reason}]
        return reply

    with serving(Speaker(), "chat", tamper=filters_blanks) as server:
        summary = audit(server)
    assert summary["errors"] == 5 and reason in " ".join(summary["warnings"])
    assert summary["failures"]["differences"][0] == "5 failed in the blank arm, and 0 in the tool arm"


def test_a_filter_that_blocks_the_first_item_fails_only_that_item(tmp_path):
    first, *others = make_samples(tmp_path / "data", KINDS)
    first = replace(first, question=replace(first.question, text=f"{first.question.text} Blocked."))

    def filters_it(chat, reply):
        if "Blocked." in chat.text:
            reply["choices"] = [{"message": {"content": None}, "finish_reason": "content_filter"}]
        return reply

    with serving(Speaker(), "chat", tamper=filters_it) as server:
        options = {"base_url": server.url, "dialect": small_dialect(), "levels": "step"}
        assert run_audit("m", [first, *others], tmp_path / "run", **options)["n"] == 9
    assert [record.sample.id for record in Run.open(tmp_path / "run").failures] == [first.id]


@pytest.mark.parametrize(
    "words",
    [
        "The decoder prompt (length 9000) is longer than the maximum model length of 8192.",
        "Input length (9000 tokens) exceeds the maximum allowed length (8186 tokens).",
        "request (9000 tokens) exceeds the available context size (8192 tokens)",
        "the input length exceeds the context length",
        "Input tokens exceed the configured limit of 8192 tokens.",
        "The input token count (9000) exceeds the maximum number of tokens allowed (8192).",
    ],
)
def test_a_full_context_in_each_servers_words(words):
    assert overflows(Refused(400, words)) and not overflows(Refused(429, words))


@pytest.mark.parametrize("told_by", ["readings", "listing", "replies"])
def test_a_model_that_is_swapped_stops_the_run_and_what_came_before_is_kept(audit, tmp_path, told_by):
    worse = Speaker(habits=HABITS | {"uses": Habit(HUNCH, WRONG, WRONG, calls=1)})
    records, kinds = tmp_path / "run/records.jsonl", ["uses"] * 80

    def swaps(chat, reply):
        if records.exists() and records.read_text().count("\n") >= 34:
            if told_by == "replies":
                return reply | {"model": "another"}
            server.model, server.root = (worse, None) if told_by == "readings" else (Speaker(), "another")
        return reply

    with serving(Speaker(), name="m", tamper=swaps) as server:
        with pytest.raises(BackendError, match=r"model has changed .* keeps the 32 items"):
            audit(server, kinds, concurrency=1, levels="step")
        assert [record.correct("tool") for record in Run.open(tmp_path / "run").records] == [1] * 32
        server.tamper = None
        if told_by != "replies":
            with pytest.raises(InputError, match="holds another"):
                audit(server, kinds, levels="step")
        server.model, server.root = Speaker(), None
        summary = audit(server, kinds, levels="step")
    assert (summary["n"], summary["arms"]["tool"]["acc"]) == (80, 1)


@pytest.mark.parametrize("value", [math.nan, -9999.0, None, "absent"])
def test_bad_log_probabilities_fail_their_items_and_a_rerun_repairs_them(audit, value):
    def spoils(chat, reply):
        if (choice := reply["choices"][0])["logprobs"] and any(f"uses {n} " in chat.text for n in (1, 2)):
            for entry in choice["logprobs"]["content"][0]["top_logprobs"]:
                entry["logprob"] = value
            choice["logprobs"] = None if value == "absent" else choice["logprobs"]
        return reply

    with serving(Speaker(), "chat", tamper=spoils) as server:
        assert audit(server)["errors"] == 2
        server.tamper = None
        assert is_planted(audit(server))


def test_scores_that_ignore_the_pixels_are_warned_of(audit):
    with serving(Fixed(Speaker().reply), "chat") as server:
        assert "seem to ignore the pixels" in " ".join(audit(server)["warnings"])
        server.model = Speaker()
        assert "ignore the pixels" not in " ".join(audit(server, out="seeing")["warnings"])


@pytest.mark.parametrize("fewest", [16, 500])
def test_a_reasoning_model_that_refuses_a_limit_of_one_token_connects(audit, fewest):
    def needs_room(chat, reply):
        if chat.body["max_completion_tokens"] < fewest:
            raise HttpError(400, "max_tokens or model output limit was reached")
        return reply

    with serving(Speaker(), "bare", rejects=("max_tokens",), tamper=needs_room) as server:
        assert audit(server)["policy"]["acc_tool"] == 0.8


@pytest.mark.parametrize("garble", [b"<html>Busy</html>", {"choices": []}, {"error": {"code": 502}}])
def test_a_garbled_reply_is_asked_for_again(audit, garble):
    count = itertools.count()
    with serving(Speaker(), "chat", tamper=lambda _, reply: reply if next(count) % 15 else garble) as server:
        assert is_planted(audit(server))
