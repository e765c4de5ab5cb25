"""One request, from its first byte to its last: admitted, judged, then answered or passed on."""

import hmac
import json
import logging
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import anyio
import httpx
from fastapi import Request, Response
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from veg_rl.gating.proxy.judging import Decider, Decision, Metrics
from veg_rl.gating.proxy.upstream import Headers, Upstream, end_to_end

log = logging.getLogger(__name__)

_LAST_EVENT = b"data: [DONE]"
BODY_SECONDS = 30  # that a client may stall for
_SLOWEST = 2**14  # bytes a second
_OF_THE_READING = ("choices", "usage", "prompt_token_ids", "prompt_text", "prompt_logprobs")


def answer(decision: Decision) -> Response:
    """The chat completion. Its `id`, `usage` and unknown fields come from the upstream's reading."""
    request, reading = decision.request, decision.reading
    reply_id = f"chatcmpl-{uuid.uuid4().hex}"
    envelope = {"id": reply_id, "created": int(time.time()), "model": request.get("model")}
    envelope |= {name: value for name, value in reading.items() if name not in _OF_THE_READING}
    text = _stopped(decision.text, request)
    if request.get("stream"):
        usage = reading.get("usage") if (request.get("stream_options") or {}).get("include_usage") else None
        events = [*map(json.dumps, _chunks(envelope, text, usage)), "[DONE]"]
        return Response("".join(f"data: {event}\n\n" for event in events), media_type="text/event-stream")
    message = {"role": "assistant", "content": text}
    choices = [{"index": 0, "message": message, "logprobs": None, "finish_reason": "stop"}]
    content = envelope | {"object": "chat.completion", "choices": choices, "usage": reading.get("usage")}
    return Response(json.dumps(content), media_type="application/json")


def _stopped(text: str, request: dict[str, Any]) -> str:
    stops = request.get("stop") or []
    kept = bool(request.get("include_stop_str_in_output"))
    for stop in [stops] if isinstance(stops, str) else stops:
        if stop and stop in text:
            text = text[: text.index(stop) + kept * len(stop)]
    return text


def _chunks(envelope: dict[str, Any], text: str, usage: Any) -> Iterator[dict[str, Any]]:
    envelope = envelope | {"object": "chat.completion.chunk"}
    opening = {"role": "assistant", "content": ""}
    for delta, finish in ((opening, None), ({"content": text}, None), ({}, "stop")):
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}
        yield envelope | {"choices": [choice]}
    if usage:
        yield envelope | {"choices": [], "usage": usage}


@dataclass
class _Reply:
    """An ASGI `send` that notes when a stream has ended. OpenAI's client hangs up at once on that event."""

    send: Send
    tail: bytes = b""

    async def __call__(self, message: Message) -> None:
        self.tail = (self.tail + message.get("body", b""))[-2 * len(_LAST_EVENT) :]
        await self.send(message)

    @property
    def ended(self) -> bool:
        return self.tail.rstrip().endswith(_LAST_EVENT)


@dataclass(frozen=True)
class Relay:
    """A raw ASGI app, because a FastAPI handler would keep working after the client disconnects."""

    upstream: Upstream
    judge: Decider
    metrics: Metrics
    key: str
    max_body: int
    shadow: bool

    def refusal(self, request: Request) -> Response | None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        known = scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), self.key.encode())
        return None if known or not self.key else self._error(401, "unauthorized", "wrong or missing key")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        with self.metrics.in_flight.track_inprogress():
            try:
                admitted = self.refusal(request) or await self._body(request)
            except ClientDisconnect:
                self.metrics.failures.labels("client_left").inc()
                return
            if isinstance(admitted, Response):
                await admitted(scope, receive, send)
                return
            async with anyio.create_task_group() as tasks:
                reply = _Reply(send)
                tasks.start_soon(self._end_if_the_client_leaves, receive, reply, tasks.cancel_scope)
                last = await self._serve(request, admitted, reply)
                tasks.cancel_scope.cancel()
                # Send the last chunk after cancelling, so that finishing is not counted as a disconnect.
                with anyio.CancelScope(shield=True):
                    if last is not None:
                        await send({"type": "http.response.body", "body": last})

    async def _end_if_the_client_leaves(
        self, receive: Receive, reply: _Reply, work: anyio.CancelScope
    ) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        if not (work.cancel_called or reply.ended):
            self.metrics.failures.labels("client_left").inc()
        work.cancel()

    async def _body(self, request: Request) -> bytes | Response:
        if {".", ".."} & set(request.scope["path"].replace("\\", "/").split("/")):  # it could lead out of /v1
            return self._error(404, "bad_path", "no such route")
        declared, size, chunks = request.headers.get("content-length", ""), 0, []
        if not (declared.isdecimal() and int(declared) > self.max_body):
            begun = anyio.current_time()
            with anyio.move_on_after(BODY_SECONDS) as waiting:
                async for chunk in request.stream():
                    if (size := size + len(chunk)) > self.max_body:
                        break
                    chunks.append(chunk)
                    # Each piece earns time, so a large body may take long, and a trickle may not.
                    earned = begun + size / _SLOWEST
                    waiting.deadline = min(earned, anyio.current_time()) + BODY_SECONDS
                else:
                    return b"".join(chunks)
            if waiting.cancelled_caught:
                reply = self._error(408, "stalled", "the request's body stopped coming")
                reply.headers["connection"] = "close"
                return reply
        return self._error(413, "too_large", f"the body is over {self.max_body} bytes (--max-body-mb)")

    async def _serve(self, request: Request, body: bytes, send: Send) -> bytes | None:
        """Sends all of the reply but its end, which it returns. None breaks the connection."""
        path, query = request.scope["raw_path"], request.scope["query_string"]
        path = path if path.startswith(b"/v1/") else b"/v1" + path
        target = path + b"?" + query if query else path
        headers = end_to_end(request.headers.raw, b"content-length", b"authorization" if self.key else b"")
        told: Headers = []
        if request.method == "POST" and path.rstrip(b"/") == b"/v1/chat/completions":
            start = time.perf_counter()
            decision = await self.judge.decide(target, headers, body)
            told = self.metrics.record(decision, time.perf_counter() - start)
            if decision.action == "answer" and not self.shadow:
                return await _begin(answer(decision), told, send)
        try:
            response = await self.upstream.send(request.method, target, headers, body)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            status, cause = 504 if isinstance(error, httpx.TimeoutException) else 502, type(error).__name__
            log.warning("The upstream gave no reply: %s.", cause)
            reply = self._error(status, "upstream_down", f"no reply from the upstream ({cause})")
            return await _begin(reply, told, send)
        return await self._pass_back(response, told, send)

    async def _pass_back(self, response: httpx.Response, told: Headers, send: Send) -> bytes | None:
        try:
            # With no Content-Length the client waits for our last chunk, instead of disconnecting early.
            headers = end_to_end(response.headers.raw, b"content-length") + told
            await send({"type": "http.response.start", "status": response.status_code, "headers": headers})
            async for chunk in response.aiter_raw():
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
        except httpx.HTTPError as error:  # ending cleanly would make a truncated reply look complete
            self.metrics.failures.labels("upstream_broke_off").inc()
            log.warning("The upstream broke off a reply: %s.", type(error).__name__)
            return None
        finally:
            await self.upstream.close(response)
        return b""

    def _error(self, status: int, cause: str, message: str) -> Response:
        self.metrics.failures.labels(cause).inc()
        error = {"message": f"veg-rl gate: {message}", "type": cause, "param": None, "code": status}
        return JSONResponse({"error": error}, status)


async def _begin(response: Response, told: Headers, send: Send) -> bytes:
    headers = response.raw_headers + told
    await send({"type": "http.response.start", "status": response.status_code, "headers": headers})
    return bytes(response.body)
