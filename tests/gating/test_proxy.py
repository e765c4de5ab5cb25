"""The proxy over real sockets, between the official client and a scripted upstream."""

import json
import logging
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import openai
import pytest
from agents import OFFER, TOOLS, asking, converse, picture
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from proxies import proxying
from pytest import approx
from scouts import DIALECT, NEEDED, Scout, ServedScout, trained
from scripted import OPTIONS, call
from servers import HttpError, Said, serving, until_hung_up

from veg_rl import InputError
from veg_rl.agent import load_dialect
from veg_rl.gating import Gate, GatedAgent
from veg_rl.gating.features import Situation
from veg_rl.gating.proxy import make_proxy
from veg_rl.gating.proxy.apis import Chat, Unjudged
from veg_rl.gating.proxy.history import History

LISTED = "\nA. north\nB. south\nC. east\nD. west\nGive the letter."
IMAGE = Image.new("RGB", (200, 200))
KNOWN, UNKNOWN = asking(f"knows 1 way?{LISTED}"), asking(f"slow 1 way?{LISTED}")


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("gate"))


@pytest.fixture(autouse=True)
def no_keys(monkeypatch):
    for name in ("VEG_RL_API_KEY", "VEG_RL_GATE_KEY"):
        monkeypatch.delenv(name, raising=False)


@contextmanager
def chain(gate, kind="vllm", model=None, proxy=(), **server):
    with (
        serving(model or ServedScout(), kind, **server) as upstream,
        proxying(gate, upstream.url, **dict(proxy)) as url,
        httpx.Client(base_url=url, trust_env=False, timeout=30) as client,
    ):
        yield client, upstream


def chat(client, *messages, headers=None, **fields):
    body = {"model": "scout", "messages": list(messages), **({} if "tools" in fields else OFFER), **fields}
    return client.post("/v1/chat/completions", json=body, headers=headers)


def official(client):
    return openai.OpenAI(base_url=f"{client.base_url}/v1", api_key="EMPTY", max_retries=0)


def metric(client, name):
    found = re.search(rf"^veg_gate_{re.escape(name)} (\S+)$", client.get("/metrics").text, re.MULTILINE)
    return float(found[1]) if found else None


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize(
    ("kind", "server"),
    [("vllm", {"parses": True}), ("vllm", {"merges": (">A", ">B")}), ("chat", {})],
    ids=["tool_calls", "text, and letters that merge", "top_logprobs"],
)
def test_the_official_client_makes_only_the_calls_that_it_needs(gate, kind, server):
    class Merging(ServedScout):
        def next_token(self, chat):
            own = ServedScout().next_token(type(chat)((*chat.messages[:-1], opened), chat.body))
            rest = own["C"] + own["D"]
            if chat.open == "<answer":
                return {">A": own["A"], ">B": own["B"], ">": rest}
            return {letter: own[letter] / rest for letter in "CD"}

    opened = Said("assistant", ("<answer>",))
    tools = {"tools": TOOLS} if server.get("parses") else {}
    with chain(gate, kind, Merging() if "merges" in server else None, **server) as (client, upstream):
        agent = official(client)
        for gold, (name, needed) in enumerate(NEEDED.items()):
            for stream in (False, True):
                said, headers = converse(
                    agent, "scout", IMAGE, f"{name} {gold} way?{LISTED}", stream, **tools
                )
                assert said == f"<answer>{'ABCD'[gold]}</answer>"
                assert [each["x-veg-gate-decision"] for each in headers] == ["pass"] * needed + ["answer"]
        assert any("logprob_token_ids" in body for body in upstream.requests) == (kind == "vllm")
        assert metric(client, 'decisions_total{decision="answer",reason=""}') == 8
        eventually(lambda: metric(client, "in_flight") == 0)
        assert "client_left" not in client.get("/metrics").text


@pytest.mark.parametrize("free_text", [False, True])
def test_the_proxy_sees_the_features_that_the_loop_does(gate, free_text, tmp_path, monkeypatch):
    gate, seen, features = trained(tmp_path, free_text=True) if free_text else gate, [], Situation.features
    monkeypatch.setattr(
        Situation, "features", property(lambda self: seen.append(features.fget(self)) or seen[-1])
    )
    IMAGE.save(tmp_path / "photo.png")
    with GatedAgent(gate, Scout()) as agent:
        response = agent.ask(tmp_path / "photo.png", "slow 2 way?", () if free_text else OPTIONS)
    with chain(gate) as (client, _):
        said, _ = converse(
            official(client), "scout", IMAGE, "slow 2 way?" + ("" if free_text else LISTED), True
        )
    assert said == response.trajectory.turns[-1].text and len(seen) == 6 and seen[2].overlap == 1
    assert seen[3:] == [approx(each) for each in seen[:3]]


def test_a_passed_request_and_its_reply_are_unchanged_and_a_reading_keeps_what_shapes_the_prompt(gate):
    fields = {"chat_template_kwargs": {"x": 1}, "invented": [1], "logit_bias": {"5": 9}, "temperature": 0.3}
    with chain(gate) as (client, upstream):
        response = chat(client, UNKNOWN, headers={"X-Mine": "1", "Authorization": "Bearer k"}, **fields)
        direct = httpx.post(
            f"{upstream.url}/chat/completions", content=response.request.content, trust_env=False
        )
    reading, passed, straight = upstream.requests
    assert passed == straight and response.json()["choices"] == direct.json()["choices"]
    assert response.json()["novel"] == 7 and response.headers["x-veg-gate-calls"] == "0"
    assert (reading["invented"], reading["chat_template_kwargs"], reading["temperature"]) == (
        [1],
        {"x": 1},
        1,
    )
    assert "logit_bias" not in reading
    assert {(h["X-Mine"], h["Authorization"]) for h in upstream.headers[:-1]} == {("1", "Bearer k")}


def test_the_last_checkpoint_is_read_again_only_for_another_client_and_the_decision_is_the_same(gate):
    later = UNKNOWN, {"role": "assistant", "content": call()}, {"role": "user", "content": [picture(IMAGE)]}
    with chain(gate) as (client, upstream):
        chat(client, UNKNOWN)
        replies, readings = [], []
        for headers in ({}, {"Authorization": "Bearer other"}, {}):
            upstream.requests.clear()
            replies.append(chat(client, *later, headers=headers).headers["x-veg-gate-score"])
            readings.append(sum("logprobs" in body for body in upstream.requests))
    assert readings == [1, 2, 1] and len(set(replies)) == 1


def test_an_answer_is_a_whole_reply_and_costs_one_token(gate):
    with chain(gate) as (client, upstream):
        create = official(client).chat.completions.create
        reply = create(model="scout", messages=[KNOWN], stop=["</answer>"], **OFFER)
        chunks = list(
            create(
                model="scout", messages=[KNOWN], stream=True, stream_options={"include_usage": True}, **OFFER
            )
        )
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("<answer>B", "stop")
    assert (reply.id, reply.novel, reply.usage.completion_tokens) == ("reply", 7, 1)
    assert "prompt_token_ids" not in reply.model_dump() and len(upstream.requests) == 2
    assert chunks[-2].choices[0].finish_reason == "stop" and chunks[-1].usage.completion_tokens == 1


def test_what_it_cannot_judge_passes_unchanged_and_is_counted(gate):
    twice = {"role": "user", "content": [picture(IMAGE), *KNOWN["content"]]}
    cases = [
        ("no_options", [asking("knows 1 way?")], {}),
        ("no_image", [{"role": "user", "content": f"knows 1 way?{LISTED}"}], {}),
        ("several_images", [twice], {}),
        ("open_turn", [KNOWN, {"role": "assistant", "content": "So"}], {}),
        ("constrained", [KNOWN], {"response_format": {"type": "json_object"}}),
    ]
    with chain(gate) as (client, upstream):
        for reason, messages, fields in cases:
            response = chat(client, *messages, **fields)
            assert (response.status_code, response.headers["x-veg-gate-reason"]) == (200, reason)
            assert metric(client, f'decisions_total{{decision="unjudged",reason="{reason}"}}') == 1
        assert len(upstream.requests) == len(cases)
        response = client.post("/v1/chat/completions", content=b"{")
        assert (response.status_code, response.headers["x-veg-gate-reason"]) == (400, "unreadable")
        upstream.faults.append(HttpError(500))
        response = chat(client, KNOWN)
        assert response.headers["x-veg-gate-reason"] == "failed_reading" and "tool_call" in response.text
        assert chat(client, KNOWN).headers["x-veg-gate-decision"] == "answer"
    with chain(gate, "bare") as (client, _):
        assert chat(client, KNOWN).headers["x-veg-gate-reason"] == "failed_reading"


def test_the_upstreams_status_and_other_routes_pass_and_nothing_outside_v1(gate):
    with chain(gate, name="scout") as (client, upstream):
        upstream.faults += [HttpError(429, "slow down", headers={"Retry-After": "3"})] * 2
        response = chat(client, KNOWN)
        assert (response.status_code, response.headers["retry-after"]) == (
            429,
            "3",
        ) and "slow down" in response.text
        assert [model.id for model in official(client).models.list()] == ["scout"]
        asked = len(upstream.headers)
        assert {client.post(path, json={}).status_code for path in ("/tokenize", "/v1/%2e%2e/tokenize")} == {
            404
        }
        assert len(upstream.headers) == asked
        upstream.stop()
        assert chat(client, KNOWN).status_code == 502 and client.get("/health").json()["status"] == "ok"


def test_shadow_mode_only_logs_and_no_log_holds_a_key_or_content(gate, caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    monkeypatch.setenv("VEG_RL_API_KEY", "upstream-secret")
    with chain(gate, proxy={"shadow": True}, key="another") as (client, upstream):
        assert chat(client, KNOWN).status_code == 401  # whose message quotes the key
        upstream.key = "upstream-secret"
        response = chat(client, KNOWN)
        chat(client, KNOWN, model="other")
    assert response.headers["x-veg-gate-decision"] == "would-answer" and "tool_call" in response.text
    assert "would-answer" in caplog.messages and "requests for 'other' pass" in caplog.text
    assert not re.search("secret|base64|way", caplog.text)


def test_its_own_key_is_required_and_never_passed_on(gate, monkeypatch):
    monkeypatch.setenv("VEG_RL_GATE_KEY", "ours")
    monkeypatch.setenv("OPENAI_API_KEY", "unrelated")
    with chain(gate) as (client, upstream):
        for headers in ({}, {"Authorization": "Bearer other"}, {"Authorization": b"Bearer \xff"}):
            assert chat(client, KNOWN, headers=headers).status_code == 401
        assert (client.get("/metrics").status_code, client.get("/health").status_code) == (401, 200)
        assert not upstream.headers
        assert chat(client, UNKNOWN, headers={"Authorization": "Bearer ours"}).status_code == 200
    assert {headers["Authorization"] for headers in upstream.headers} == {None}


def test_a_large_body_is_refused_whether_it_says_so_or_not(gate):
    with chain(gate, proxy={"max_body_mb": 1}) as (client, upstream):
        for content in (b" " * (2**20 + 1), iter([b" " * 2**19] * 3)):
            assert client.post("/v1/chat/completions", content=content).status_code == 413
        assert not upstream.headers and chat(client, KNOWN).status_code == 200


def test_it_fetches_no_image_follows_no_redirect_and_uses_no_proxy(gate, monkeypatch):
    with serving(ServedScout()) as bystander:
        monkeypatch.setenv("HTTP_PROXY", bystander.url)
        monkeypatch.setenv("NO_PROXY", "")
        linked = {
            "role": "user",
            "content": [{"type": "image_url", "image_url": {"url": bystander.url}}, KNOWN["content"][1]],
        }
        with chain(gate) as (client, upstream):
            upstream._image = lambda _, own=upstream._image: own(picture(IMAGE))
            assert chat(client, linked).headers["x-veg-gate-decision"] == "answer"
            upstream.faults += [HttpError(307, headers={"Location": bystander.url})] * 2
            assert chat(client, KNOWN).status_code == 307
    assert not bystander.headers


def test_a_stream_that_breaks_off_is_an_error_for_the_client(gate):
    with chain(gate) as (client, upstream):
        upstream.mid_stream = lambda connection: connection.shutdown(socket.SHUT_RDWR)
        with pytest.raises(httpx.RemoteProtocolError):
            chat(client, UNKNOWN, stream=True)
        assert metric(client, 'failures_total{cause="upstream_broke_off"}') == 1
        eventually(lambda: metric(client, "in_flight") == 0)
        assert chat(client, UNKNOWN).status_code == 200


def test_events_arrive_as_they_come_and_a_client_that_hangs_up_frees_the_upstream(gate):
    with chain(gate) as (client, upstream):
        upstream.mid_stream = until_hung_up
        body = {"model": "scout", "messages": [UNKNOWN], "stream": True}
        with client.stream("POST", "/v1/chat/completions", json=body) as response:
            lines = response.iter_lines()
            assert "assistant" in next(lines) and not upstream.hung_up.is_set()
        assert upstream.hung_up.wait(20)
        eventually(lambda: metric(client, "in_flight") == 0)
        assert metric(client, 'failures_total{cause="client_left"}') == 1


def test_a_free_text_request_runs_beside_its_reading_and_is_cancelled_if_the_gate_answers(tmp_path):
    both = threading.Barrier(2, timeout=20)

    class Meeting(ServedScout):
        def reply(self, chat):
            both.wait()
            return super().reply(chat)

    with chain(trained(tmp_path, free_text=True), model=Meeting()) as (client, upstream):
        passed = chat(client, asking("slow 1 way?"))
        assert passed.headers["x-veg-gate-decision"] == "pass" and "tool_call" in passed.text
        assert len(upstream.requests) == 2

        upstream.mid_stream = until_hung_up
        upstream.tamper = lambda chat, reply: time.sleep(0.3 * bool(chat.open)) or reply
        answered = chat(client, asking("knows 1 way?"), stream=True)
        assert answered.headers["x-veg-gate-decision"] == "answer" and "tool_call" not in answered.text
        assert upstream.hung_up.wait(20)
        eventually(lambda: metric(client, "in_flight") == 0)


def test_a_client_that_hangs_up_on_the_last_event_is_no_failure(gate):
    with chain(gate, mid_stream_at=-1) as (client, upstream):
        upstream.mid_stream = until_hung_up
        body = {"model": "scout", "messages": [UNKNOWN], "stream": True}
        with client.stream("POST", "/v1/chat/completions", json=body) as response:
            assert "data: [DONE]" in response.iter_lines()
        assert upstream.hung_up.wait(20)
        eventually(lambda: metric(client, "in_flight") == 0)
        assert "client_left" not in client.get("/metrics").text


def test_a_client_that_hangs_up_during_the_reading_starts_no_generation(gate):
    go_on = threading.Event()

    class Slow(ServedScout):
        def next_token(self, chat):
            go_on.wait(20)
            return super().next_token(chat)

    with chain(gate, model=Slow()) as (client, upstream):
        body = json.dumps({"model": "scout", "messages": [UNKNOWN]})
        with socket.create_connection((client.base_url.host, client.base_url.port)) as connection:
            head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
            connection.sendall((head + body).encode())
            eventually(lambda: upstream.requests)
        eventually(lambda: metric(client, "in_flight") == 0)
        go_on.set()
    assert len(upstream.requests) == 1


def test_clients_at_once_get_their_own_replies(gate):
    with chain(gate) as (client, _), ThreadPoolExecutor(8) as threads:
        replies = threads.map(
            lambda n: chat(client, asking(f"knows {n % 4} way?{LISTED}"), model=f"{n}/scout"), range(32)
        )
        found = [(r.json()["model"], r.json()["choices"][0]["message"]["content"][8]) for r in replies]
    assert found == [(f"{n}/scout", "ABCD"[n % 4]) for n in range(32)]


def test_the_command_listens_on_loopback_and_finishes_its_streams_on_sigterm(gate):
    go_on = threading.Event()
    with serving(ServedScout(), mid_stream=lambda _: go_on.wait(20)) as upstream:
        command = [Path(sys.executable).with_name("veg-rl"), "gate", "serve", "--gate", gate, "--port", "0"]
        with subprocess.Popen(
            [*command, "--base-url", upstream.url], stderr=subprocess.PIPE, text=True
        ) as proxy:
            try:
                url = re.search(r"Listening on (http://127\.0\.0\.1:\d+/v1)", proxy.stderr.readline())[1]
                body = {"model": "scout", "messages": [UNKNOWN], "stream": True}
                with httpx.stream(
                    "POST", f"{url}/chat/completions", json=body, trust_env=False, timeout=60
                ) as reply:
                    proxy.send_signal(signal.SIGTERM)
                    time.sleep(0.3)
                    go_on.set()
                    assert reply.read().endswith(b"data: [DONE]\n\n")
                assert proxy.wait(20) == 0 and "Traceback" not in proxy.stderr.read()
            finally:
                proxy.kill()


def test_a_proxy_that_could_not_work_or_would_lend_its_key_does_not_start(gate, veg_rl, monkeypatch):
    monkeypatch.setenv("VEG_RL_API_KEY", "secret")
    with serving(ServedScout()) as upstream:
        for words, cause in [
            (["--port", httpx.URL(upstream.url).port], "cannot listen"),
            (["--port", 99999], "cannot listen"),
            (["--host", "0.0.0.0", "--port", 0], "set VEG_RL_GATE_KEY"),
            (["--max-body-mb", 0], "greater than or equal to 1"),
            (["--gate", "nowhere"], "holds no gate"),
        ]:
            code, _, said = veg_rl("gate", "serve", "--gate", gate, "--base-url", upstream.url, *words)
            assert code == 2 and cause in said
        with pytest.raises(InputError, match="open turn"):
            make_proxy(Gate.load(gate), upstream.url, dialect="thyme")


# The history alone.


def history(*messages, dialect=DIALECT):
    return History.of(json.dumps({"messages": messages}).encode(), dialect, Chat())


def test_the_history_is_that_of_the_last_question():
    said = lambda text: {"role": "assistant", "content": text}  # noqa: E731
    crop = {"role": "user", "content": [picture(IMAGE)]}
    last = asking("Which?(A) red (B) blue", Image.new("RGB", (400, 400)))
    twice = call() + call((0, 0, 500, 500), source=1)
    unclosed = call((500, 0, 1000, 1000)).removesuffix("</tool_call>")
    found = history(
        KNOWN, said("B"), last, said(twice), crop, said(unclosed), crop, said("<tool_call>?"), crop
    )
    assert (found.options, found.sizes, found.starts) == (("red", "blue"), ((400, 400),), (3, 5, 7, 9))
    calls = found.calls(DIALECT, found.question((1, 1)))
    assert [each.turn for each in calls] == [0, 0, 1, 2] and calls[3].malformed
    assert [each.box for each in calls[:3]] == [(80, 80, 160, 160), (80, 80, 120, 120), (200, 0, 400, 400)]
    assert history(last, said("<zoom>0, 0, 500, 1000</zoom>"), crop, dialect=load_dialect("plain")).turns


KEYS = st.sampled_from(
    ["role", "content", "type", "text", "image_url", "url", "tool_calls", "function", "name"]
)
LEAVES = (
    st.none() | st.integers() | st.sampled_from(["user", "assistant", "image_url", "data:,", call(), LISTED])
)
JSON = st.recursive(
    LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4)
)
MESSAGE = st.fixed_dictionaries(
    {"role": st.sampled_from(["user", "assistant", "tool"])}, optional={"content": JSON, "tool_calls": JSON}
)


@given(st.lists(MESSAGE | JSON | st.just(KNOWN), max_size=4))
def test_any_json_is_read_or_left_unjudged(messages):
    with suppress(Unjudged):
        found = history(KNOWN, *messages)
        assert len(found.calls(DIALECT, found.question((9, 9)))) >= len(found.starts) - 1


def test_an_open_proxy_must_be_meant(gate, veg_rl):
    flags = "--gate", gate, "--base-url", "http://127.0.0.1:1", "--host", "0.0.0.0", "--port", 0
    code, _, said = veg_rl("gate", "serve", *flags)
    assert code == 2 and "--open-to-all" in said


@pytest.mark.parametrize(
    ("fields", "proxy", "reason"),
    [
        ({"model": "other"}, {}, "other_model"),
        ({}, {"model": "alias"}, "other_model"),
        ({"tools": None}, {}, "no_tool"),
        ({"tools": [{"type": "function", "function": {"name": "weather"}}]}, {}, "no_tool"),
    ],
)
def test_it_answers_only_what_it_was_fitted_for(gate, fields, proxy, reason):
    with chain(gate, proxy=proxy) as (client, _):
        headers = chat(client, KNOWN, **fields).headers
        assert (headers["x-veg-gate-decision"], headers["x-veg-gate-reason"]) == ("unjudged", reason)


def test_a_tool_that_the_prompt_describes_counts_as_offered(gate):
    with chain(gate) as (client, _):
        system = {"role": "system", "content": "Zoom by writing <tool_call>...</tool_call>."}
        assert chat(client, system, KNOWN, tools=None).headers["x-veg-gate-decision"] == "answer"


def test_a_client_that_stalls_is_timed_out(gate, monkeypatch):
    monkeypatch.setattr("veg_rl.gating.proxy.relay.BODY_SECONDS", 0.2)
    with chain(gate) as (client, _), socket.create_connection(("127.0.0.1", client.base_url.port), 10) as own:
        own.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 999\r\n\r\n{")
        assert own.makefile("rb").read().startswith(b"HTTP/1.1 408")
        assert metric(client, 'failures_total{cause="stalled"}') == 1
