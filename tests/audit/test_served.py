"""Whole audits of served models: the faults that people have met, and servers that offer less."""

import json
import random
import re
import threading

import pytest
from PIL import Image
from pytest import approx
from scripted import KINDS, OPTIONS, call, write_items
from servers import HttpError, serving
from speakers import Fixed, Speaker, shows_mark

from veg_rl.audit.store.folder import Run

PLANTED_VEG = (4 * 1.58 + 2 * 0.78 - 1) / 12  # see test_audit.py


@pytest.fixture
def audit(veg_rl, tmp_path):
    """Serve a model, audit it in a small qwen3-vl dialect, and return the summary and the server."""
    (tmp_path / "small.yaml").write_text(
        "format_version: 1\nextends: qwen3-vl\nimages: {overview: {min_pixels: 1}, crop: {min_pixels: 1}}"
    )

    def audit(model, data, *flags, out="run", expect=0, **server):
        with serving(model, **server) as served:
            code, text, err = veg_rl(
                *("audit", "--model", "m", "--base-url", served.url, "--data", data, "--out", out, "--json"),
                *("--dialect", "small.yaml", "--corruptions", "random_crop", "--max-calls", 4, *flags),
            )
        assert code == expect, err
        return json.loads(text) if code == 0 else err, served

    return audit


def rewritten(path, change):
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    path.write_text("".join(json.dumps(row | change(row)) + "\n" for row in rows))
    return path


def zooms_then(answer):
    return lambda chat: call() if chat.tools and len(chat.images) == 1 else answer(chat)


def warnings(summary):
    return " ".join(summary["warnings"])


def test_gold_always_first_is_warned_of_and_a_shuffle_brings_chance(audit, tmp_path):
    data = rewritten(write_items(tmp_path / "data", ["guesses"] * 40), lambda row: {"answer": "A"})
    says_a = Fixed(zooms_then(lambda chat: "<answer>A</answer>"))
    summary, _ = audit(says_a, data, "--levels", "policy", "--no-shuffle-options")
    assert summary["policy"]["acc_tool"] == 1 and "gold answer is A in 40 of 40" in warnings(summary)

    summary, server = audit(says_a, data, out="shuffled")
    low, high = summary["policy"]["acc_tool_ci"]
    assert low < 0.25 < high < 0.5 and "gold answer is A" not in warnings(summary)
    orders = {}
    for body in server.requests:
        if asked := re.search(r"guesses (\d+) [A-D](.*?)Give", json.dumps(body)):
            orders.setdefault(asked[1], set()).add(asked[2])
    assert len(orders) == 40 and all(len(seen) == 1 for seen in orders.values())

    summary, _ = audit(says_a, f"vstar:{data}", "--levels", "policy", out="benchmark")
    assert summary["benchmark"]["scores"]["tool"]["score"] == summary["policy"]["acc_tool"] < 0.5


@pytest.mark.parametrize(
    ("reply", "unparsed"),
    [("<answer>D. west</answer>", 0), ("<answer>BC</answer>", 1), ("The sign is too blurred to read.", 1)],
)
def test_neither_a_substring_nor_a_failed_parse_is_right(audit, tmp_path, reply, unparsed):
    data = rewritten(write_items(tmp_path / "data", ["never"] * 20), lambda row: {"answer": "B"})
    for seed in (0, 1):
        summary, _ = audit(Fixed(lambda chat: reply), data, "--seed", seed, "--no-shuffle-options", out=seed)
        assert {(arm["acc"], arm["unparsed"]) for arm in summary["arms"].values()} == {(0, unparsed)}


def test_a_model_that_ignores_its_crop_under_two_seeds(audit, veg_rl, tmp_path):
    data = write_items(tmp_path / "data", ["guesses"] * 191)
    sampling = Fixed(zooms_then(lambda chat: random.Random(chat.body["seed"]).choice("ABCD")))
    spread, _ = audit(sampling, data, "--seeds", "0,1", "--levels", "trajectory,step")
    figures = spread["figures"]
    assert figures["step.mean_veg"]["values"] == approx([0, 0])
    assert figures["groups.mode1.share"]["values"] == [1, 1]
    summaries = [json.loads((tmp_path / f"run/seed-{seed}/summary.json").read_text()) for seed in (0, 1)]
    for summary in summaries:
        low, high = summary["trajectory"]["random_crop"]["ate_ci"]
        assert low < 0 < high
    first, second = (summary["trajectory"]["random_crop"]["acc"] for summary in summaries)
    accuracy = figures["trajectory.random_crop.acc"]
    assert first != second and accuracy["mean"] == approx((first + second) / 2)
    assert accuracy["sd"] == approx(abs(first - second) / 2**0.5)
    code, out, _ = veg_rl("report", "run")
    assert code == 0 and "over the seeds 0, 1" in out
    assert "several seeds" in audit(sampling, data, expect=2)[0]
    assert "run cannot be compared" in veg_rl("compare", "run", "run")[2]


def test_odd_boxes_use_budget_and_the_run_goes_on(audit, tmp_path):
    boxes = [(10, 10, 12, 900), (300, 300, 300, 340), (400, 90, 200, 20), (5000, 0, 5100, 80)]
    data = write_items(tmp_path / "data", ["guesses"])
    Image.effect_noise((1000, 1000), 50).save(tmp_path / "data/0.png")

    def reply(chat):
        turn = sum(message.role == "assistant" for message in chat.messages)
        return call(boxes[turn]) if turn < 4 else call()

    summary, _ = audit(Fixed(reply), data, "--levels", "step", "--coordinates", "original_pixels")
    assert summary["arms"]["tool"]["malformed_calls"] == 3
    assert (summary["step"]["calls"], summary["step"]["scored"]) == (4, 1)
    assert summary["arms"]["tool"]["endings"]["call_limit"] == 1


@pytest.mark.parametrize(
    ("turn", "calls"), [(call() + "<answer>B</answer>", 4), ("<answer>B</answer>" + call(), 1)]
)
def test_the_first_of_a_call_and_an_answer_counts_and_no_reading_holds_the_answer(
    audit, tmp_path, turn, calls
):
    summary, server = audit(
        Fixed(zooms_then(lambda _: turn)), write_items(tmp_path, ["uses"]), "--levels", "step"
    )
    assert summary["step"]["calls"] == calls
    readings = [json.dumps(body["messages"]) for body in server.requests if body.get("logprobs")]
    assert len(readings) >= 5 and not any("<answer>B" in text for text in readings)


@pytest.mark.parametrize("kind", ["vllm", "chat"])
def test_a_token_budget_is_no_call_limit(audit, tmp_path, kind):
    data = write_items(tmp_path, ["uses"])
    flags = "--levels", "step", "--max-calls", 12, "--max-tokens", 200
    summary, _ = audit(Fixed(lambda chat: call()), data, *flags, kind=kind)
    assert summary["arms"]["tool"]["endings"] == {
        "answered": 0,
        "call_limit": 0,
        "token_limit": 1,
        "no_answer": 0,
    }
    assert summary["step"]["scored"] == 2


@pytest.mark.parametrize("kind", ["vllm", "chat"])
def test_a_template_that_drops_the_crop_stops_the_audit(audit, tmp_path, kind):
    data = write_items(tmp_path, ["uses"])
    (tmp_path / "tool.yaml").write_text("format_version: 1\nextends: small.yaml\nobservation: {role: tool}")
    err, _ = audit(Speaker(), data, "--dialect", "tool.yaml", expect=2, kind=kind, drops_images="tool")
    assert "template" in err and "tool" in err and not (tmp_path / "run").exists()


def test_a_server_with_only_top_logprobs_gives_the_planted_veg(audit, tmp_path, monkeypatch):
    monkeypatch.setenv("VEG_RL_API_KEY", "very-secret")
    summary, _ = audit(Speaker(), write_items(tmp_path / "data", KINDS), kind="chat", key="very-secret")
    assert summary["step"]["mean_veg"] == approx(PLANTED_VEG) and not summary["guards"]["readout"]["bounded"]
    assert not any(b"very-secret" in path.read_bytes() for path in (tmp_path / "run").iterdir())


def test_a_server_with_no_logprobs_runs_two_levels_and_says_why(audit, veg_rl, tmp_path):
    data = write_items(tmp_path / "data", KINDS)
    summary, _ = audit(Speaker(), data, kind="bare")
    assert (summary["policy"]["ate"], summary["trajectory"]["random_crop"]["ate"]) == approx((0.3, -0.5))
    assert summary["step"] is summary["groups"] is None
    assert "did not run: the server gives no log-probabilities" in (tmp_path / "run/report.html").read_text()
    assert "has no step level" in veg_rl("compare", "run", "run")[2]
    assert "cannot run" in audit(Speaker(), data, "--levels", "step", out="step", expect=2, kind="bare")[0]


def test_a_server_that_cannot_force_an_answer_keeps_its_hitmax_items(audit, tmp_path):
    honest, data = Speaker(), write_items(tmp_path / "data", KINDS)

    def refusing(chat):
        if chat.open:
            raise HttpError(400, "the last message must be the user's")
        return honest.reply(chat)

    summary, _ = audit(Fixed(refusing), data, kind="bare")
    crop = summary["trajectory"]["random_crop"]
    assert (summary["n"], crop["hit_max"], crop["acc_forced"], crop["ate_forced"]) == (10, 0.2, None, None)
    err, _ = audit(Fixed(refusing), data, "--crops", "gold", out="gold", expect=2, kind="bare")
    assert "will not continue" in err

    ignoring = Fixed(lambda chat: call() if chat.open else honest.reply(chat))
    summary, _ = audit(ignoring, data, out="ignoring", kind="bare")
    assert "2 of 2 forced answers in random_crop were unparsable" in warnings(summary)


def test_unlisted_letters_are_flagged_bounds(audit, tmp_path):
    listing = Fixed(Speaker().reply, lambda chat: {"A": 0.6, "C": 0.3, "The": 0.06})
    summary, _ = audit(listing, write_items(tmp_path, ["uses"] * 2), "--levels", "step", kind="chat")
    readout = summary["guards"]["readout"]
    assert (readout["bounded"], readout["readings"], readout["mass"]) == (10, 10, approx(0.9))
    assert readout["slack"] == approx(2 * 0.08 / 0.98, abs=1e-4)  # B and D are each under the 0.04 left
    assert not readout["ok"] and "did not list every letter" in warnings(summary)


def test_no_letter_is_a_missing_value(audit, tmp_path):
    honest = Speaker()

    def next_token(chat):
        lost = "uses 1" in chat.text and len(chat.images) > 1 and not shows_mark(chat.images[1])
        return {"The": 0.9, "I": 0.1} if lost else honest.next_token(chat)

    summary, _ = audit(Fixed(honest.reply, next_token), write_items(tmp_path, ["uses"] * 2), kind="chat")
    step = summary["step"]
    assert (step["calls"], step["scored"], step["mean_veg"]) == (2, 1, approx(1.58))
    assert [summary["groups"][name]["count"] for name in ("calibrated", "mode1", "unscored")] == [1, 0, 1]
    assert "3 of 10 readings are missing" in warnings(summary)


def test_a_letter_that_merges_with_the_prefix_is_scored_exactly(audit, tmp_path):
    honest = Speaker()

    def next_token(chat):
        merged = {f">{letter}": p for letter, p in honest.next_token(chat).items()}
        return merged if chat.open.endswith("<answer") else {"?": 1.0}

    model, merges = Fixed(honest.reply, next_token), (">A", ">B", ">C", ">D")
    summary, _ = audit(model, write_items(tmp_path, ["uses"] * 2), "--levels", "step", merges=merges)
    assert (summary["step"]["mean_veg"], summary["guards"]["readout"]["mass"]) == approx((1.58, 1))


def test_items_that_a_server_refuses_are_errors_and_resume(audit, tmp_path):
    honest, data = Speaker(), write_items(tmp_path / "data", ["uses"] * 3)

    def reply(chat):
        if "uses 1" in chat.text:
            raise HttpError(400, "the worker died")
        return honest.reply(chat)

    summary, _ = audit(Fixed(reply, honest.next_token), data)
    assert (summary["n"], summary["errors"], summary["policy"]["acc_tool"]) == (2, 1, 1)
    resumed, _ = audit(honest, data)  # on another port
    assert (resumed["n"], resumed["errors"]) == (3, 0)
    assert resumed["usage"]["prompt_tokens"] > summary["usage"]["prompt_tokens"]


def test_a_server_that_dies_ends_the_run_and_keeps_its_work(audit, tmp_path):
    honest, data = Speaker(), write_items(tmp_path / "data", ["never"] * 30)
    replies = iter(range(100))

    def reply(chat):
        if chat.body["max_tokens"] > 1 and next(replies) >= 6:
            raise HttpError(400, "the engine is dead")
        return honest.reply(chat)

    flags = "--levels", "policy", "--concurrency", 1
    err, _ = audit(Fixed(reply, honest.next_token), data, *flags, expect=1)
    assert "20 items in a row failed" in err and len(Run.open("run").records) == 3
    assert audit(honest, data, *flags)[0]["n"] == 30


def test_items_do_not_wait_for_each_other(audit, tmp_path):
    last_began, overtaken = threading.Event(), []

    def hold_one_item(chat, reply):
        if "uses 11 " in chat.text:
            last_began.set()
        elif "uses 5 " in chat.text and not overtaken:
            overtaken.append(last_began.wait(30))
        return reply

    items = write_items(tmp_path, ["uses"] * 12)
    _, server = audit(Speaker(), items, "--concurrency", 4, tamper=hold_one_item)
    assert overtaken == [True] and 1 < server.peak <= 4


def test_flags_of_another_backend_are_refused(audit, tmp_path):
    err, _ = audit(Speaker(), write_items(tmp_path, ["uses"]), "--dtype", "float32", expect=2)
    assert "--dtype does not apply to a model run by a server" in err


# Free text. The gold answer is two tokens: `north` and ` gate`.
def free_text(folder, kinds, answers):
    rows = write_items(folder, kinds)
    written = {"options": None, "answer": "north gate"}
    data = rewritten(rows, lambda row: written if int(row["id"][5:]) in answers else {})
    choosing = Speaker()

    def reply(chat):
        index = re.search(r"\w+ (\d+) [A-D]", chat.text)
        if OPTIONS[1] in chat.text or index is None or (chat.tools and len(chat.images) == 1):
            return choosing.reply(chat)
        return f"<answer>{answers[int(index[1])] if len(chat.images) > 1 else 'no idea'}</answer>"

    def next_token(chat):
        if OPTIONS[1] in chat.text:
            return choosing.next_token(chat)
        first, second = (0.9, 0.4) if any(map(shows_mark, chat.images[1:])) else (0.1, 0.4)
        return {" gate": second, "?": 0.01} if chat.open.endswith("north") else {"north": first, "A": 0.01}

    return Fixed(reply, next_token), data


def test_free_text_is_read_as_a_likelihood_and_never_pooled(audit, veg_rl, tmp_path):
    model, data = free_text(tmp_path, ["uses"] * 4, {0: "The North Gate.", 1: "north"})
    summary, _ = audit(model, data)
    assert (summary["step"]["reading"], summary["step"]["mean_veg"]) == ("gap", approx(1.58))
    written = summary["step_free_text"]
    assert (written["calls"], written["mean_veg"]) == (2, approx((0.9 * 0.4) ** 0.5 - (0.1 * 0.4) ** 0.5))
    assert summary["policy"]["acc_tool"] == 0.75 and "1 of 2 free-text answers" in warnings(summary)
    assert summary["groups"]["calibrated"]["share"] == 1
    stricter = json.loads(veg_rl("report", "run", "--tau-sat-text", 0.1, "--json")[1])
    assert stricter["groups"]["mode1"]["count"] == 2
    assert json.loads(veg_rl("compare", "run", "run", "--json")[1])["confidence_scale_free_text"] == 1


def test_top_logprobs_cannot_score_free_text(audit, tmp_path):
    model, data = free_text(tmp_path, ["uses"], {0: "north gate"})
    summary, _ = audit(model, data, kind="chat")
    assert summary["policy"]["acc_tool"] == 1 and "cannot score a free-text" in summary["step_skipped"]


def test_a_failed_judgement_is_missing_and_only_it_is_repeated(audit, tmp_path):
    model, data = free_text(
        tmp_path, ["uses"] * 3, {0: "north gate", 1: "the northern one", 2: "the back door"}
    )
    moods = {"back door": "Hard to say.", "northern": "yes", "no idea": "no"}
    judge = Fixed(lambda chat: next((said for key, said in moods.items() if key in chat.text), "yes"))
    with serving(judge, kind="bare") as judging:
        flags = "--levels", "policy", "--judge-url", judging.url, "--judge-model", "judge"
        summary, _ = audit(model, data, *flags)
        assert (summary["n"], summary["errors"], summary["policy"]["acc_tool"]) == (2, 1, 1)
        assert "The judge failed on 1 item." in warnings(summary)
        moods["back door"] = "no"
        summary, server = audit(model, data, *flags)
    assert (summary["n"], summary["policy"]["acc_tool"], summary["policy"]["acc_direct"]) == (
        3,
        approx(2 / 3),
        0,
    )
    assert all(body.get("max_tokens", 1) == 1 for body in server.requests)  # no rollout was made again
    assert Run.open("run").manifest.judge["name"] == "judge"
