"""`veg-rl check`, on set-ups whose faults are planted."""

import json
import math
from dataclasses import replace

import pytest
import servers
from PIL import ImageStat
from servers import serving
from speakers import Fixed


def looks(chat):
    """It prefers B more the redder its last image is, and is never right."""
    red = ImageStat.Stat(chat.images[-1]).mean[0] / 255 if chat.images else 0
    return {"B": 0.4 + 0.3 * red, "A": 0.3 - 0.2 * red, "C": 0.05, "D": 0.05}


@pytest.fixture
def check(veg_rl):
    def check(next_token=looks, *flags, dialect="mini-o3", **settings):
        with serving(Fixed(lambda chat: "Hm.", next_token), **settings) as server:
            code, out, err = veg_rl(
                "check", "--model", "m", "--base-url", server.url, "--dialect", dialect, *flags or ["--json"]
            )
        assert out, err
        return code, out if flags else {each["name"]: each["result"] for each in json.loads(out)["checks"]}

    return check


CROP, PREFIX = "The crop reaches the model", "The answer prefix survives the template"
SCORES, LETTERS = "Scores change with the crop's pixels", "The letters can be scored"
SIZE, SERVED = "The image keeps its size", {"The server takes every crop": "pass"}


@pytest.mark.parametrize("dialect", ["deepeyes", "pixel-reasoner", "mini-o3", "qwen3-vl", "thyme"])
def test_a_sound_set_up_passes(check, dialect):
    code, results = check(dialect=dialect)
    assert (code, set(results.values())) == (0, {"pass"}) and len(results) == 5 + (dialect == "deepeyes")


def test_what_a_server_cannot_show_is_unverified(check):
    sound = dict.fromkeys((CROP, SCORES, LETTERS), "pass") | SERVED
    assert check(kind="chat") == (0, sound | {PREFIX: "unverified"})
    assert check(kind="bare") == (0, sound | dict.fromkeys((PREFIX, SCORES, LETTERS), "unverified"))


def test_a_server_that_refuses_an_open_turn_is_no_fault(veg_rl):
    def reply(chat):
        if chat.open:
            raise servers.HttpError(400, "the last message must be the user's")
        return "Hm."

    with serving(Fixed(reply), "bare") as server:
        code, out, _ = veg_rl("check", "--model", "m", "--base-url", server.url)
    assert code == 0 and "3 of 5 checks could not be verified" in out


def test_a_server_that_does_not_count_images_is_not_blamed(check, monkeypatch):
    monkeypatch.setattr(servers.Server, "_expand", lambda *_: [("word", None)] * 7)
    assert check(kind="chat")[1][CROP] == "pass"
    assert check(kind="bare") == (0, dict.fromkeys((CROP, PREFIX, SCORES, LETTERS), "unverified") | SERVED)


@pytest.mark.parametrize("kind", ["vllm", "chat", "bare"])
def test_a_dropped_crop_is_a_fault(check, tmp_path, kind):
    (tmp_path / "tool.yaml").write_text("format_version: 1\nextends: mini-o3\nobservation: {role: tool}")
    code, results = check(dialect="tool.yaml", kind=kind, drops_images="tool")
    assert (code, results[CROP]) == (1, "fault")


def test_scores_that_ignore_the_crop_are_a_fault(check):
    code, results = check(lambda chat: looks(replace(chat, messages=chat.messages[:2])))
    assert (code, results[CROP], results[SCORES]) == (1, "pass", "fault")


def test_noise_does_not_pass_for_pixels(check):
    turns = iter(range(1000))
    code, results = check(lambda chat: {"A": 0.3 + next(turns) / 1000, "B": 0.2, "C": 0.1, "D": 0.1})
    assert (code, results[SCORES]) == (0, "unverified")


def test_a_head_in_16_bits_is_named_with_its_step(check):
    def rounded(chat):
        weights = {letter: math.exp(round(8 * math.log(p)) / 8) for letter, p in looks(chat).items()}
        return {letter: weight / sum(weights.values()) for letter, weight in weights.items()}

    assert check(rounded)[1][LETTERS] == "unverified"
    assert "steps of 0.125" in check(rounded, "--show-context")[1]


def test_letters_that_are_not_listed(check):
    code, results = check(lambda chat: {"The": 0.9}, kind="chat")
    assert (code, results[LETTERS]) == (1, "fault")
    code, results = check(lambda chat: {"B": looks(chat)["B"], "The": 0.1}, kind="chat")
    assert (code, results[LETTERS]) == (0, "unverified")


def test_a_template_that_drops_reasoning_is_a_fault_and_the_context_shows_it(check):
    code, results = check(think="drops")
    assert (code, results[PREFIX]) == (1, "fault")
    code, out = check(looks, "--show-context", think="reformats")
    assert code == 0 and "maybe the left shelf" in out and "<|assistant|><answer>\n" in out


def test_an_image_that_the_server_shrinks_is_a_fault(check, monkeypatch):
    decode = servers.Server._image

    def shrinking(server, part):
        image = decode(server, part)
        return image.reduce(2) if image.width * image.height > 10**6 else image

    monkeypatch.setattr(servers.Server, "_image", shrinking)
    code, results = check(dialect="deepeyes")
    assert (code, results[SIZE]) == (1, "fault")


@pytest.mark.parametrize("dialect", ["qwen3-vl", "thyme"])
def test_a_real_checkpoint_with_random_weights_passes(veg_rl, checkpoint, dialect):
    flags = "--dialect", dialect, "--max-pixels", 4096, "--show-context"
    code, out, err = veg_rl("check", "--model", checkpoint(), *flags)
    assert code == 0 and "No fault was found." in out, out + err
    assert "maybe the left shelf" in out and "<answer>\n" in out
