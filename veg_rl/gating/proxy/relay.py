"""One request, from its first byte to its last: admitted, judged, then answered or passed on."""

import hmac
import logging
import re
import time
import uuid
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial

import anyio
import httpx
from fastapi import Request, Response
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from veg_rl.gating.proxy.apis import APIS
from veg_rl.gating.proxy.judging import Decider, Decision
from veg_rl.gating.proxy.telemetry import Metrics
from veg_rl.gating.proxy.upstream import Headers, Passing, Upstream, end_to_end

log = logging.getLogger(__name__)

_LAST_EVENT = b"data: [DONE]"
BODY_SECONDS = 30  # that a client may stall for
_SLOWEST = 2**14  # bytes a second
_LONGEST_CHECKED = 2**22  # bytes of a reply that are kept, to hold its answer against the gate's
_NOT_GENERATING = re.compile(
    rb".*/(embeddings|score|rerank|count_tokens|input_tokens|cancel|\w+_lora_adapter)"
)
_OTHER_ROUTE = Decision("unjudged", "other_route")
_REQUEST_ID = re.compile("[A-Za-z0-9_.-]{1,64}")


@dataclass
class _Reply:
    """An ASGI `send` that notes when a stream has ended. OpenAI's client hangs up at once on that event."""

    send: Send
    tail: bytes = b""
    check: Callable[[bytes], Awaitable[bool | None]] | None = None  # to be given the whole reply
    kept: bytearray = field(default_factory=bytearray)

    async def __call__(self, message: Message) -> None:
        if self.check and len(self.kept) < _LONGEST_CHECKED:
            self.kept += message.get("body", b"")
        self.tail = (self.tail + message.get("body", b""))[-2 * len(_LAST_EVENT) :]
        await self.send(message)

    @property
    def ended(self) -> bool:
        return self.tail.rstrip().endswith(_LAST_EVENT)


@dataclass
class Relay:
    """A raw ASGI app, because a FastAPI handler would keep working after the client disconnects."""

    upstream: Upstream
    judge: Decider
    metrics: Metrics
    key: str
    max_body: int

    def admits(self, request: Request) -> bool:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        known = scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), self.key.encode())
        return known or not self.key

    def refusal(self, request: Request) -> Response | None:
        return None if self.admits(request) else self._error(401, "unauthorized", "wrong or missing key")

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
            reply, last = _Reply(send), None
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._end_if_the_client_leaves, receive, reply, tasks.cancel_scope)
                last = await self._serve(request, admitted, reply)
                tasks.cancel_scope.cancel()
                # Send the last chunk after cancelling, so that finishing is not counted as a disconnect.
                with anyio.CancelScope(shield=True):
                    if last is not None:
                        await send({"type": "http.response.body", "body": last})
            whole = (last is not None or reply.ended) and len(reply.kept) < _LONGEST_CHECKED
            if whole and reply.check and (agreed := await reply.check(bytes(reply.kept))) is not None:
                self.metrics.checks.labels("agreed" if agreed else "disagreed").inc()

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

    async def _serve(self, request: Request, body: bytes, send: _Reply) -> bytes | None:
        """Sends all of the reply but its end, which it returns. None breaks the connection."""
        path, query = request.scope["raw_path"], request.scope["query_string"]
        path = path if path.startswith(b"/v1/") else b"/v1" + path
        query = query and b"?" + query
        headers = end_to_end(request.headers.raw, b"content-length", b"authorization" if self.key else b"")
        told: Headers = []
        async with aclosing(Passing(self.upstream, request.method, path + query, headers, body)) as passing:
            if request.method == "POST" and not _NOT_GENERATING.fullmatch(route := path.rstrip(b"/")):
                start, judge, api = time.perf_counter(), self.judge, APIS.get(route)
                decision = await judge.decide(api, query, passing) if api else _OTHER_ROUTE
                told = self.metrics.record(_told(decision, request, judge), time.perf_counter() - start)
                if api and decision.answer:
                    return await _begin(api.reply(decision.answer), told, send)
                if api and decision.checked:
                    send.check = partial(judge.check, decision.checked, api)
                    passing.start()
            try:
                response = await passing.response()
            except (httpx.HTTPError, httpx.InvalidURL) as error:
                status, cause = (
                    504 if isinstance(error, httpx.TimeoutException) else 502,
                    type(error).__name__,
                )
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


def _told(decision: Decision, request: Request, judge: Decider) -> dict[str, str | float]:
    """A client's own id for its request is kept, unless it could be text."""
    own = _REQUEST_ID.fullmatch(request.headers.get("x-request-id", ""))
    told: dict[str, str | float] = {"request_id": own[0] if own else uuid.uuid4().hex, "gate": judge.digest}
    if decision.score is None or decision.calls is None:
        return told | {"decision": decision.action, "reason": decision.reason}
    return told | {"decision": decision.action, "score": decision.score, "calls": decision.calls}


async def _begin(response: Response, told: Headers, send: Send) -> bytes:
    headers = response.raw_headers + told
    await send({"type": "http.response.start", "status": response.status_code, "headers": headers})
    return bytes(response.body)
