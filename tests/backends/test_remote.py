"""The HTTP backends and the judge, against scripted servers whose every probability is known."""

import json
import logging
import math
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pytest import approx
from servers import END, IMAGE, HttpError, serving

from veg_rl.backends.remote import RemoteJudge, connect, endpoint
from veg_rl.backends.remote.letters import branch, read_letters
from veg_rl.backends.remote.replies import Choice, Position
from veg_rl.errors import BackendError, InputError
from veg_rl.images import Box, Photo, Size, View
from veg_rl.markup import Markup
from veg_rl.nouns import Turn
from veg_rl.protocol import (
    Completion,
    Conversation,
    Decoding,
    Failure,
    Generate,
    Judge,
    Message,
    Preview,
    Score,
    Scores,
    Verdict,
)

LETTERS = ("A", "B", "C", "D")
BELIEF = {"A": 0.5, "C": 0.3, "B": 0.1, "D": 0.05, "x": 0.05}
TOOLS = json.dumps([{"type": "function", "function": {"name": "zoom_in"}}])
CALL = '<tool_call>\n{"name": "zoom_in", "arguments": {"box": [1, 2, 3, 4]}}\n</tool_call>'
KINDS = ("vllm", "chat", "bare")
SECRET = "sk-0123456789"


def noise(seed, side=64):
    return View(
        Photo("nowhere.png", "0", Size(side, side)), Box(0, 0, side, side), Size(side, side), "noise", seed
    )


QUESTION = Conversation((Message("user", (noise(0), "Which way?")),))


def slot(context=QUESTION, prefix="<answer>", continuations=LETTERS):
    return Score(context.then(Message("assistant", (prefix,))), continuations)


def zoomed(view, role="tool"):
    if role == "assistant":
        return QUESTION.then(Message(role, (Turn("<code>crop()</code>"), "<output>", view, "</output>")))
    return QUESTION.then(Message("assistant", (Turn(CALL),)), Message(role, (view,)))


def speak(backend, context=QUESTION, max_tokens=100, **more):
    (reply,) = backend.generate([Generate(context, Decoding(), 1, max_tokens, **more)])
    return reply


def chances(backend, request=None):
    (scores,) = backend.score([request or slot()])
    assert isinstance(scores, Scores), scores
    return [math.exp(logprob) for logprob in scores.logprobs]


@dataclass
class Model:
    """Each of `says` and `believes` is a value, or a function of the chat."""

    says: object = "It points north."
    believes: object = field(default_factory=lambda: BELIEF)
    last: object = None

    def reply(self, chat):
        self.last = chat
        return self.says(chat) if callable(self.says) else self.says

    def next_token(self, chat):
        self.last = chat
        return self.believes(chat) if callable(self.believes) else self.believes


@contextmanager
def connected(kind="vllm", model=None, example=None, concurrency=32, **settings):
    with (
        serving(model or Model(), kind, **settings) as server,
        closing(connect(server.url, "m", example or slot(), concurrency=concurrency)) as backend,
    ):
        server.requests.clear()
        yield backend, server


@pytest.fixture(autouse=True)
def no_keys_and_no_waits(monkeypatch):
    monkeypatch.setattr(endpoint, "FIRST_WAIT", 0)
    for name in ("VEG_RL_API_KEY", "VEG_RL_JUDGE_API_KEY", "OPENAI_API_KEY"):
        monkeypatch.delenv(name, raising=False)


def test_it_needs_neither_torch_nor_transformers():
    program = "import sys, veg_rl.backends.remote; sys.exit(bool({'torch', 'transformers'} & {*sys.modules}))"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


# Connecting


@pytest.mark.parametrize("prefix", ["/v1", ""])
@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
@pytest.mark.parametrize(
    ("kind", "found"),
    [("vllm", "vllm-server exact"), ("chat", "chat-server top_logprobs"), ("bare", "chat-server none")],
)
def test_the_kind_is_detected_at_any_form_of_the_url(kind, found, suffix, prefix):
    with (
        serving(Model(), kind, prefix=prefix) as server,
        closing(connect(server.url.removesuffix("/v1") + suffix, "m", slot())) as backend,
    ):
        assert "{backend} {scores}".format(**backend.describe()) == found
        assert speak(backend).text == "It points north."


def test_the_description_names_the_weights_and_not_the_address():
    with connected(name="m") as (backend, _):
        assert backend.describe() == {
            "name": "m",
            "backend": "vllm-server",
            "scores": "exact",
            "root": "weights/m",
        }


@pytest.mark.parametrize(
    ("kind", "says"), [("vllm", "no model 'm'; it serves other"), ("chat", "`m` does not exist")]
)
def test_an_unknown_model_is_bad_input(kind, says):
    with serving(Model(), kind, name="other") as server, pytest.raises(InputError, match=says):
        connect(server.url, "m", slot())


@pytest.mark.parametrize(
    "url", ["", "ftp://127.0.0.1", "http://", f"http://me:{SECRET}/x@127.0.0.1", "http://127.0.0.1:99999"]
)
def test_a_malformed_url_is_bad_input_and_is_not_quoted(url):
    with pytest.raises(InputError, match="URL is not valid") as error:
        connect(url, "m", slot())
    assert SECRET not in str(error.value)


def test_credentials_are_sent_and_never_shown(monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    shown = []
    with serving(Model(), "chat", key=SECRET) as server:
        with pytest.raises(InputError, match=r"wants a key.*VEG_RL_API_KEY"):
            connect(server.url, "m", slot())
        monkeypatch.setenv("OPENAI_API_KEY", SECRET)
        for other in ("", "http://127.0.0.1:1/v1", server.url.replace("http", "https")):
            monkeypatch.setenv("OPENAI_BASE_URL", other)
            for opening in (lambda: connect(server.url, "m", slot()), lambda: RemoteJudge(server.url, "j")):
                with pytest.raises(InputError, match=r"wants a key.*VEG_RL_(JUDGE_)?API_KEY"):
                    opening()
        assert not any("Authorization" in headers for headers in server.headers)
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        with closing(connect(server.url, "m", slot())) as backend:
            server.key = "changed"
            shown += [backend.describe(), speak(backend)]
            assert "Incorrect API key" in shown[-1].error
        monkeypatch.setenv("VEG_RL_API_KEY", "changed\n")
        connect(server.url, "m", slot()).close()
        in_url = server.url.replace("//", f"//me:{SECRET}@") + f"?key={SECRET}"
        with pytest.raises(InputError, match="refuses the key") as refused:
            connect(in_url, "m", slot())
        assert server.headers[-1]["Authorization"].startswith("Basic ")
    with pytest.raises(InputError, match="cannot reach") as gone:
        connect(in_url, "m", slot())
    assert SECRET not in str([*shown, refused.value, gone.value]) + caplog.text


def test_refused_fields_are_left_out_and_named(caplog):
    rejects = ("top_k", "seed", "continue_final_message", "max_tokens")
    with connected("chat", rejects=rejects, top=5) as (backend, server):
        assert speak(backend, max_tokens=2).text == "It points"
        assert server.requests[0].keys() >= {"temperature", "top_p", "min_p", "max_completion_tokens"}
        assert chances(backend) == approx([0.5, 0.1, 0.3, 0.05])
        assert backend.describe()["refused_fields"] == ["top_k", "seed", "continue_final_message"]
        assert backend.describe()["top_logprobs"] == 5
    assert "refuses top_k, seed" in caplog.text


def picky(refuses):
    def check(value):
        def answer(chat):
            if refuses(chat):
                raise HttpError(400, "not like that")
            return value

        return answer

    return Model(check("Fine."), check(BELIEF))


def test_other_spellings_of_a_field_are_found():
    def refuses(chat):
        return chat.body.get("top_k") == 0 or (chat.tools and "tool_choice" not in chat.body)

    with_tools = replace(QUESTION, tools=TOOLS)
    with connected("chat", picky(refuses), slot(with_tools)) as (backend, server):
        assert speak(backend, with_tools).text == "Fine."
        assert server.requests[0]["top_k"] == -1
        assert backend.describe()["refused_fields"] == []


@pytest.mark.parametrize("refuses", [lambda chat: chat.open, lambda chat: "logprobs" in chat.body])
def test_a_server_that_refuses_to_score_can_still_generate(refuses):
    with connected("chat", picky(refuses)) as (backend, _):
        assert backend.describe()["scores"] == "none"
        assert speak(backend).text == "Fine."
        assert backend.score([slot()]) == [Failure("the server gives no log-probabilities")]


@pytest.mark.parametrize("faults", [3, 16])
def test_a_busy_vllm_is_never_taken_for_a_lesser_server(faults):
    with serving(Model(), faults=[HttpError(503)] * faults) as server:
        try:
            with closing(connect(server.url, "m", slot())) as backend:
                assert (faults, backend.describe()["scores"]) == (3, "exact")
        except InputError as error:
            assert (faults, "503" in str(error)) == (16, True)


# Generating


@pytest.mark.parametrize(("kind", "seed"), [("vllm", 2**62 + 7), ("chat", 7)])
def test_every_decoding_setting_is_sent(kind, seed):
    with connected(kind) as (backend, server):
        decoding = Decoding(temperature=0.7, top_p=0.8, top_k=20, presence_penalty=1.5)
        backend.generate([Generate(QUESTION, decoding, 2**62 + 7, 50)])
        neutral = {"repetition_penalty": 1, "frequency_penalty": 0, "min_p": 0}
        expected = decoding.model_dump() | neutral | {"seed": seed, "max_tokens": 50}
        assert {key: server.requests[0][key] for key in expected} == expected


@pytest.mark.parametrize(("kind", "names_stop"), [("vllm", True), ("chat", True), ("bare", False)])
@pytest.mark.parametrize(
    ("says", "max_tokens", "text", "finished"),
    [
        ("<code>x</code> made up output", 100, "<code>x</code>", True),
        ("<code>x</code> made up output", 9, "<code>x</code>", True),
        ("<code>x", 100, "<code>x", True),
        ("<code>x</code>", 4, "<code>x", False),
    ],
)
def test_the_stop_string_is_there_only_if_it_was_said(kind, names_stop, says, max_tokens, text, finished):
    with connected(kind, Model(says), names_stop=names_stop) as (backend, server):
        reply = speak(backend, max_tokens=max_tokens, stop="</code>")
        assert (reply.text, reply.finished) == (text, finished)
        assert ("stop" in server.requests[0]) == names_stop


@pytest.mark.parametrize("kind", KINDS)
def test_token_limits(kind):
    with connected(kind, Model("one two three four"), context=60) as (backend, _):
        prompt = speak(backend).prompt_tokens
        assert prompt == 16 + 6  # the image, three tokens of text, and the template's three
        outcomes = [speak(backend, max_length=prompt + room) for room in (0, 2, 5)]
        expected = [("", False), ("one two", False), ("one two three four", True)]
        assert [(reply.text, reply.finished) for reply in outcomes] == expected
        for too_long in (noise(1, 128), "word " * 80):
            assert speak(backend, QUESTION.then(Message("user", (too_long,)))) == Completion("", False)
            assert chances(backend) if kind != "bare" else speak(backend).finished


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("parses", [False, True])
def test_calls_and_reasoning_come_back_as_text(kind, parses):
    model = Model(f"<think>too small</think>Let me look.\n{CALL}\n{CALL}")
    with connected(kind, model, parses=parses) as (backend, _):
        assert speak(backend, replace(QUESTION, tools=TOOLS), 500).text == model.says
        assert model.last.tools == json.loads(TOOLS)


def test_malformed_arguments_and_unfinished_reasoning_are_not_repaired():
    broken = {"tool_calls": [{"function": {"name": "f", "arguments": "{1,"}}]}
    written = Choice(message=broken).written(Markup(), continued=False)
    assert written == '<tool_call>\n{"name": "f", "arguments": {1,}\n</tool_call>'
    assert Choice(message={"reasoning": "so far"}).written(Markup(), continued=False) == "<think>so far"
    assert (
        Choice(message={"reasoning": "left", "content": "B"}).written(Markup(), continued=True)
        == "left</think>B"
    )


@pytest.mark.parametrize(("kind", "says"), [("vllm", "B</answer>"), ("bare", "<answer>B</answer>")])
def test_an_open_turn_is_continued(kind, says):
    with connected(kind, model := Model(says)) as (backend, _):
        assert speak(backend, slot().conversation).text == "B</answer>"
        assert model.last.open == "<answer>"


# Images and templates


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("role", ["user", "tool", "assistant"])
def test_images_arrive_in_place_and_unchanged(kind, role):
    with connected(kind, model := Model()) as (backend, _):
        for _ in range(2):
            assert speak(backend, zoomed(noise(1), role)).finished
        assert [image.tobytes() for image in model.last.images] == [
            noise(i).render().tobytes() for i in (0, 1)
        ]
        if role == "assistant":
            assert model.last.messages[-1].parts[::2] == ("<code>crop()</code><output>", "</output>")


def test_each_image_goes_to_vllm_once_and_again_if_it_is_forgotten():
    def believes(chat):
        return {"A": chat.images[-1].getpixel((0, 0))[0] / 255}

    seeds = [1, 2, 3] * 8
    truth = approx([noise(seed).render().getpixel((0, 0))[0] / 255 for seed in seeds])
    with connected(model=Model(believes=believes)) as (backend, server), ThreadPoolExecutor(24) as threads:
        before = server.uploads
        assert list(threads.map(lambda seed: chances(backend, slot(zoomed(noise(seed))))[0], seeds)) == truth
        assert server.uploads - before == 3
        server.known.clear()
        assert [chances(backend, slot(zoomed(noise(seed))))[0] for seed in seeds] == truth


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("role", ["tool", "assistant"])
def test_a_template_that_drops_the_crop_is_named(kind, role):
    with connected(kind, drops_images=role) as (backend, _):
        assert (
            f"chat template drops images from {role} messages" in speak(backend, zoomed(noise(1), role)).error
        )
        assert speak(backend, zoomed(noise(1), "user")).finished


@pytest.mark.parametrize(
    ("fault", "context", "says"),
    [
        ({"moves_images": True}, zoomed(noise(1), "assistant"), "moves images out of the assistant's turn"),
        ({"drops_tools": True}, replace(QUESTION, tools=TOOLS), "does not describe tools"),
        ({"max_images": 1}, zoomed(noise(1)), "--limit-mm-per-prompt"),
    ],
)
def test_other_faults_of_a_vllm_set_up_are_named(fault, context, says):
    with connected(**fault) as (backend, _):
        assert says in speak(backend, context).error


@pytest.mark.parametrize("think", [None, "reformats"])
def test_the_scored_context_keeps_its_reasoning_and_ends_at_the_slot(think):
    request = slot(prefix="<think>maybe the left shelf</think><answer>")
    with connected(example=request, think=think) as (backend, _):
        assert "".join(backend.preview(request).text.split()).endswith(
            "<think>maybetheleftshelf</think><answer>"
        )
        assert chances(backend, request) == approx([0.5, 0.1, 0.3, 0.05])


def test_a_template_that_drops_reasoning_is_refused_at_the_start():
    with (
        serving(Model(), think="drops") as server,
        pytest.raises(InputError, match="template drops the reasoning"),
    ):
        connect(server.url, "m", slot(prefix="<think>maybe the left shelf</think><answer>"))


def test_a_placeholder_in_the_text_takes_no_image():
    with connected(model=(model := Model())) as (backend, _):
        context = QUESTION.then(Message("assistant", (Turn(f"See {IMAGE}"),)), Message("user", (noise(1),)))
        assert speak(backend, context).finished
        assert IMAGE not in model.last.text


def test_an_undecodable_image_fails_alone(tmp_path):
    Image.effect_noise((64, 64), 50).save(path := tmp_path / "cut.png")
    photo = Photo.open(path)
    path.write_bytes(path.read_bytes()[:200])
    with connected() as (backend, _):
        bad, good = backend.score([slot(zoomed(View(photo, photo.box, photo.size))), slot()])
        assert "cannot decode" in bad.error
        assert len(good.logprobs) == 4


# Scoring


def test_vllm_scores_letters_exactly_in_one_cached_request():
    belief = {f"word{index}": 0.03 for index in range(30)} | {
        "A": 1e-3,
        "B": 1e-4,
        "C": 1e-5,
        "D": 1e-8,
        " A": 0.05,
    }
    with connected(model=Model(believes=belief)) as (backend, server):
        before = backend.usage()
        assert chances(backend) == approx([1e-3, 1e-4, 1e-5, 1e-8])
        assert len(server.requests) == 1
        assert {key: count - before[key] for key, count in backend.usage().items()} == {
            "prompt_tokens": 25,
            "cached_tokens": 16,
        }


def test_letters_that_merge_with_the_prefix_are_scored_from_where_they_begin():
    beliefs = {"<answer": {">A": 0.5, ">B": 0.2, ">C": 0.1, ">": 0.2}, "<answer>": {"D": 0.5, "A": 0.4}}
    with connected(model=Model(believes=lambda chat: beliefs[chat.open]), merges=(">A", ">B", ">C")) as (
        backend,
        _,
    ):
        assert chances(backend) == approx([0.5, 0.2, 0.1, 0.2 * 0.5])
        text = f"<|user|>{IMAGE}Which way?{END}<|assistant|><answer"
        assert backend.preview(slot()) == Preview(text, 24, (">A", ">B", ">C", ">D"))


@pytest.mark.parametrize("words", [3, 40])  # a request for each token, and one for them all
def test_free_text_is_the_sum_over_its_tokens(words):
    model = Model(believes=lambda chat: {" very": 1 / (2 + chat.open.count("very"))})
    with connected(model=model) as (backend, server):
        (scores,) = backend.score([slot(prefix="Answer:", continuations=(" very" * words,))])
        assert scores == Scores((approx(-math.log(math.factorial(words + 1))),), (words,))
        assert len(server.requests) == (3 if words == 3 else 1)


def test_no_stem_ends_inside_a_character():
    def decode(tokens):
        return bytes(tokens).decode(errors="replace")

    plain, accented = branch("A:", [" ok", " é"], lambda text: tuple(text.encode()), decode)
    assert [stem.text for stem in plain.stems] == ["A:", "A: ", "A: o"]
    assert (accented.stems, accented.tokens, accented.whole.text) == ((), tuple(" é".encode()), "A: é")


@pytest.mark.parametrize("kind", ["vllm", "chat"])
def test_logits_are_not_taken_for_log_probabilities(kind):
    with connected(kind, model := Model()) as (backend, _):
        model.believes = {"A": 30.0, "B": 20.0}
        assert "not log-probabilities" in backend.score([slot()])[0].error


@pytest.mark.parametrize(
    ("belief", "expected", "bounded"),
    [
        ({"A": 0.5, "C": 0.2, "x": 0.1}, [0.5, 0.1, 0.2, 0.1], (1, 3)),  # no likelier than the last listed
        ({"A": 0.6, "C": 0.39}, [0.6, 0.01, 0.39, 0.01], (1, 3)),  # nor than what is left
        ({"x": 0.6, "Apple": 0.2, "a": 0.1, "-A": 0.05}, [], ()),
        ({">A": 0.4, ">B": 0.3, ">C": 0.2, ">": 0.02}, [0.4, 0.3, 0.2, 0.02], (3,)),
        ({"A": 0.3, " B": 0.3, " A": 0.2, "C": 0.01}, [0.5, 0.3, 0.01, 0.02], (3,)),
    ],
)
def test_letters_from_the_likeliest_tokens(belief, expected, bounded):
    with connected("chat", Model(believes=belief)) as (backend, _):
        assert chances(backend) == approx(expected, abs=1e-5)
        assert backend.score([slot()])[0].bounded == bounded


TOKENS = [*LETTERS, *(f" {letter}" for letter in LETTERS), "x", "y", "z"]


@given(st.lists(st.floats(-15, 0), min_size=11, max_size=11), st.integers(1, 11), st.sampled_from(TOKENS))
def test_a_bound_is_never_below_the_truth(logits, top, sampled):
    total = math.log(sum(map(math.exp, logits)))
    truth = {token: logit - total for token, logit in zip(TOKENS, logits, strict=True)}
    shown = list(dict.fromkeys([sampled, *sorted(truth, key=truth.get, reverse=True)]))[:top]
    position = Position(token=sampled, top_logprobs=[{"token": t, "logprob": truth[t]} for t in shown])
    scores = read_letters(position, LETTERS, "<answer>")
    spaces = {token[:-1] for token in shown if token.strip() in LETTERS}
    assert bool(scores.logprobs) == bool(spaces)
    for index in scores.bounded:
        assert (
            math.exp(scores.logprobs[index])
            >= sum(math.exp(truth[s + LETTERS[index]]) for s in spaces) - 1e-12
        )


def test_a_chat_server_scores_no_free_text_and_shows_only_a_count():
    with connected("chat") as (backend, _):
        assert "letters alone" in backend.score([slot(continuations=("north",))])[0].error
        assert backend.preview(slot()) == Preview(tokens=25)


# Failures and threads


def test_passing_faults_are_retried_and_others_are_not():
    with connected("chat") as (backend, server):
        server.faults += [HttpError(500), HttpError(429, headers={"Retry-After": 0}), HttpError(503)]
        assert speak(backend).finished
        server.faults += [HttpError(400, "no\nway"), HttpError(400)]
        assert speak(backend) == Failure("the server answered 400: no way")
        assert len(server.faults) == 1


def test_a_server_that_seems_dead_gets_one_attempt_a_request_until_it_recovers():
    with connected("chat") as (backend, server):
        server.faults += [HttpError(503)] * (7 + 7 + 1 + 1)
        assert [type(speak(backend)) for _ in range(5)] == [Failure] * 4 + [Completion]
        server.faults += [HttpError(503)] * 4
        assert speak(backend).finished


@pytest.mark.parametrize("kind", ["vllm", "chat"])
def test_a_dead_server_gives_failures(kind):
    with connected(kind) as (backend, server):
        server.stop()
        replies = [*backend.score([slot()] * 3), speak(backend)]
        assert all("cannot reach the server" in reply.error for reply in replies)
        with pytest.raises(BackendError):
            backend.preview(slot())


@pytest.mark.parametrize("kind", ["vllm", "bare"])
def test_requests_overlap_up_to_the_limit_and_keep_their_order(kind):
    together = threading.Barrier(4, timeout=20)

    def says(chat):
        together.wait()
        return chat.messages[-1].parts[0]

    requests = [Generate(QUESTION.then(Message("user", (str(i),))), Decoding(), i, 9) for i in range(16)]
    with (
        connected(kind, model := Model(), concurrency=4) as (backend, server),
        ThreadPoolExecutor(16) as threads,
    ):
        model.says = says
        assert [reply.text for reply in backend.generate(requests)] == [str(i) for i in range(16)]
        alone = threads.map(lambda request: backend.generate([request])[0].text, requests)
        assert list(alone) == [str(i) for i in range(16)]
        assert server.peak == 4


def test_closing_ends_a_request_in_flight():
    arrived, over = threading.Event(), threading.Event()
    with connected("bare", model := Model()) as (backend, _), ThreadPoolExecutor(1) as threads:
        model.says = lambda chat: arrived.set() or str(over.wait(60))
        reply = threads.submit(speak, backend)
        arrived.wait(20)
        backend.close()
        try:
            assert "closed" in reply.result(20).error
        finally:
            over.set()


# The judge


@pytest.mark.parametrize("parses", [False, True])
def test_only_a_clear_verdict_counts(parses):
    clear = {"No, they differ.": False, "Yes\nThere is no difference.": True, "0": False}
    clear |= {"yes": True, " **No.**\n": False, "<think>no, wait</think>\nYes": True}
    unclear = [
        "",
        "yes and no",
        "Yes?",
        "Yes. Actually, no.",
        "No idea",
        "0.5",
        "not yes",
        "nope",
        "<think>yes",
        "<think>yes</think>",
        "yes" + " " * 5000,
    ]
    replies = [*clear, *unclear]
    model = Model("yes")
    with serving(model, "bare", parses=parses) as server, closing(RemoteJudge(server.url, "j")) as judge:
        model.says = lambda chat: replies[int(chat.text.partition('Answer: "')[2].partition('"')[0])]
        verdicts = judge.judge([Judge("Which way?", "north", str(index)) for index in range(len(replies))])
        assert verdicts[: len(clear)] == [Verdict(correct) for correct in clear.values()]
        assert all(isinstance(verdict, Failure) for verdict in verdicts[len(clear) :])
        assert {body["temperature"] for body in server.requests} == {0}
        assert 'Reference: "north"' in model.last.text


@pytest.mark.parametrize("settings", [{"context": 300}, {"rejects": ("max_tokens", "temperature")}])
def test_the_judge_adapts_to_its_server(settings):
    with serving(Model("no"), "bare", **settings) as server, closing(RemoteJudge(server.url, "j")) as judge:
        assert judge.judge([Judge("Which way?", "north", "up")]) == [Verdict(False)]
        assert ("temperature" in judge.describe()) == ("rejects" not in settings)


def test_the_judge_has_its_own_key(monkeypatch):
    monkeypatch.setenv("VEG_RL_API_KEY", SECRET)
    with serving(Model("yes"), "bare", key="judge's") as server:
        with pytest.raises(InputError, match="VEG_RL_JUDGE_API_KEY"):
            RemoteJudge(server.url, "j")
        assert not any("Authorization" in headers for headers in server.headers)
        monkeypatch.setenv("VEG_RL_JUDGE_API_KEY", "judge's")
        with closing(RemoteJudge(server.url, "j")) as judge:
            assert judge.describe()["name"] == "j"
