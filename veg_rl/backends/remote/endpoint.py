"""HTTP to one server: a bound on requests in flight, retries, and errors that hold no credentials."""

import logging
import random
import socket
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from typing import Any
from weakref import WeakSet

import httpx
from tenacity import RetryCallState, Retrying, retry_if_exception, sleep_using_event

from veg_rl.backends.remote.address import Address
from veg_rl.backends.remote.pixels import json_chunks
from veg_rl.errors import BackendError, brief
from veg_rl.limits import REPLY_BYTES
from veg_rl.settings.audit import TIMEOUT

Json = Mapping[str, Any]
Read = Callable[[Any], Any]

_PIECE = 2**18  # bytes
FIRST_WAIT = 0.25  # seconds; the wait doubles with each retry
_LONGEST_WAIT = 60.0
_ATTEMPTS, _ATTEMPTS_IF_THROTTLED = 7, 9
_ATTEMPTS_IF_UNTRIED = 3  # for a path that has never sent a valid reply, and may be a web page
_DEAD_AFTER = 2  # requests in a row that used up their attempts


class Unreachable(BackendError):
    def __init__(self, message: str, transient: bool = False) -> None:
        super().__init__(message)
        self.transient = transient


class Refused(BackendError):
    """The server answered with an error."""

    def __init__(self, status: int, reason: str, wait: float = 0.0) -> None:
        super().__init__(f"the server answered {status}: {reason[:300]}")
        self.status, self.reason, self.wait = status, reason, wait
        self.transient = status in (408, 429) or (status >= 500 and status != 501)


class Garbled(Refused):
    """A success status with an invalid body, such as a proxy sends while it restarts."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(status, reason)
        self.transient = True


class Endpoint:
    def __init__(self, address: Address, concurrency: int, timeout: float | None = None) -> None:
        self.address = address
        self.gone = False
        self._slots = threading.Semaphore(concurrency)
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=concurrency, keepalive_expiry=2)
        self._client = httpx.Client(
            headers=address.headers,
            params=address.query,
            timeout=httpx.Timeout(timeout or TIMEOUT, connect=10),
            limits=limits,
            trust_env=not address.loopback,  # an HTTP proxy could not reach our localhost
        )
        self._lock = threading.Lock()
        self._sockets: WeakSet[socket.socket] = WeakSet()
        self._closed = threading.Event()
        self._reached = False
        self._working: set[str] = set()  # paths
        self._given_up = 0
        logging.getLogger("httpx").addFilter(self._redact)

    def request(
        self, path: str, body: Json | None = None, *, again: Json | None = None, read: Read = lambda got: got
    ) -> Any:
        """POST the body, or GET without one. Attempts after the first send `again`, if it is given.

        `read` parses the reply's JSON, and raises `ValueError` if it has the wrong structure.
        """
        retrying = Retrying(
            retry=retry_if_exception(lambda error: getattr(error, "transient", False)),
            stop=lambda state: self._gives_up(state, path),
            wait=_backoff,
            sleep=sleep_using_event(self._closed),
            reraise=True,
        )
        bodies = iter([body])
        return retrying(lambda: self._attempt(path, next(bodies, again or body), read))

    def close(self) -> None:
        """Requests in flight fail at once, so that Ctrl-C need not wait for a long reply."""
        self._closed.set()
        with self._lock:
            for connection in self._sockets:
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
        self._client.close()
        logging.getLogger("httpx").removeFilter(self._redact)

    def _attempt(self, path: str, body: Json | None, read: Read) -> Any:
        with self._slots:
            response = self._send(path, body)
        self._reached, self.gone = True, False
        try:
            content = response.json()
        except (ValueError, RecursionError):
            content = None
        failed = content is None or (isinstance(content, dict) and content.get("error"))
        if response.is_success and not failed:
            try:
                result = read(content)
            except ValueError as error:
                raise Garbled(response.status_code, str(error)) from None
            self._given_up = 0
            self._working.add(path)
            return result
        reason = " ".join(self.address.redact(_reason(response, content)).split())
        if response.is_success and content is None:
            raise Garbled(response.status_code, reason)
        wait = response.headers.get("Retry-After", "")
        raise Refused(_status(response, content), reason, float(wait) if wait.isdecimal() else 0.0)

    def _send(self, path: str, body: Json | None) -> httpx.Response:
        url, watched = self.address.root + path, {"trace": self._watch}
        chunks = [] if body is None else json_chunks(body)
        headers = {"Content-Type": "application/json", "Content-Length": str(sum(map(len, chunks)))}
        try:
            if body is None:
                return _limited(self._client.stream("GET", url, extensions=watched, timeout=30))
            # The client copies what it is given, several times, so it is given a little at a time.
            pieces = (chunk[at : at + _PIECE] for chunk in chunks for at in range(0, len(chunk), _PIECE))
            streaming = self._client.stream("POST", url, content=pieces, headers=headers, extensions=watched)
            return _limited(streaming)
        except BackendError:
            raise
        except (httpx.HTTPError, RuntimeError) as error:  # a closed client raises RuntimeError
            if self._closed.is_set():
                raise Unreachable("the connection to the server was closed") from None
            # A wrong address is not worth another try.
            never_up = isinstance(error, httpx.ConnectError | httpx.ConnectTimeout) and not self._reached
            cause = self.address.redact(brief(error))
            raise Unreachable(f"cannot reach the server: {cause}", not never_up) from None

    def _gives_up(self, state: RetryCallState, path: str) -> bool:
        """Whether to stop retrying. A server that seems dead gets no retries until it answers again."""
        error = _error(state)
        if isinstance(error, Garbled) and path not in self._working:
            return state.attempt_number >= _ATTEMPTS_IF_UNTRIED
        throttled = isinstance(error, Refused) and error.status == 429
        attempts = _ATTEMPTS_IF_THROTTLED if throttled else _ATTEMPTS
        with self._lock:
            if state.attempt_number >= attempts:
                self._given_up += 1
                self.gone = isinstance(error, Unreachable) and self._given_up >= _DEAD_AFTER
            return state.attempt_number >= attempts or self._given_up >= _DEAD_AFTER

    def _watch(self, event: str, info: Json) -> None:
        if event.endswith(("connect_tcp.complete", "start_tls.complete")):
            connection = info["return_value"].get_extra_info("socket")
            # A crashed host never closes its connections. TCP keep-alive notices within a minute.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in (("TCP_KEEPIDLE", 20), ("TCP_KEEPINTVL", 10), ("TCP_KEEPCNT", 3)):
                with suppress(AttributeError, OSError):  # not on every system
                    connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
            with self._lock:
                self._sockets.add(connection)

    def _redact(self, record: logging.LogRecord) -> bool:
        """httpx logs each URL with its query."""
        record.msg, record.args = self.address.redact(record.getMessage()), ()
        return True


def _limited(streaming: AbstractContextManager[httpx.Response]) -> httpx.Response:
    """The whole response, unless it grows past the limit."""
    with streaming as response:
        content = bytearray()
        for chunk in response.iter_bytes():
            content += chunk
            if len(content) > REPLY_BYTES:
                raise BackendError(f"the server's reply is over the limit of {REPLY_BYTES // 2**20} MiB")
    headers = [pair for pair in response.headers.multi_items() if pair[0] != "content-encoding"]
    return httpx.Response(response.status_code, headers=headers, content=bytes(content))


def _error(state: RetryCallState) -> BaseException | None:
    return state.outcome.exception() if state.outcome else None


def _backoff(state: RetryCallState) -> float:
    error = _error(state)
    wait = FIRST_WAIT * 2.0 ** (state.attempt_number - 1) * random.uniform(0.75, 1.25)
    return min(_LONGEST_WAIT, max(wait, error.wait if isinstance(error, Refused) else 0.0))


def _status(response: httpx.Response, content: Any) -> int:
    """A router that has already sent 200 puts the real status into the error."""
    match content:
        case {"error": {"code": int(code)}} if response.is_success and 400 <= code < 600:
            return code
    return response.status_code


def _reason(response: httpx.Response, content: Any) -> str:
    if response.is_redirect:
        return f"it redirects to {response.headers.get('Location', '').partition('?')[0]}"
    if content is None:
        plain = response.text if "<html" not in response.text.lower() else ""
        return "not JSON" if response.is_success else plain or response.reason_phrase
    for key in ("error", "detail", "message"):
        if isinstance(content, dict) and content.get(key):
            content = content[key]
    return str(content)
