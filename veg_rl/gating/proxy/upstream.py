"""The one server that the proxy talks to."""

import asyncio
import ssl
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import anyio
import httpx
from pydantic_core import from_json

from veg_rl.backends.remote.address import Address

Headers = list[tuple[bytes, bytes]]

_OF_ONE_HOP = {b"connection", b"keep-alive", b"te", b"trailer", b"transfer-encoding", b"upgrade"}
_OF_ONE_HOP |= {b"proxy-authenticate", b"proxy-authorization", b"host", b"expect", b"date", b"server"}
_MOST_IDLE = 256
_TIMEOUT = httpx.Timeout(1200, connect=10).as_dict()  # an unstreamed reply can take minutes to start


def end_to_end(headers: Iterable[tuple[bytes, bytes]], *without: bytes) -> Headers:
    lowered = [(name.lower(), value) for name, value in headers]
    named = b",".join(value for name, value in lowered if name == b"connection").lower().split(b",")
    dropped = {*_OF_ONE_HOP, *map(bytes.strip, named), *without}
    return [(name, value) for name, value in lowered if name not in dropped]


class Upstream:
    """Uses bare transports: an httpx client would share cookies, log URLs and obey $HTTP_PROXY."""

    def __init__(self, address: Address) -> None:
        self.address = address
        root = httpx.URL(address.root)
        self._url = lru_cache(64)(lambda target: root.copy_with(raw_path=root.raw_path.rstrip(b"/") + target))
        self._tls = ssl.create_default_context()
        # One transport per request in flight: a shared pool would scan all its connections each time.
        self._idle: list[httpx.AsyncHTTPTransport] = []

    async def send(self, method: str, target: bytes, headers: Headers, content: bytes) -> httpx.Response:
        """`target` is a path with any query. The reply's body is still to come: `close` it."""
        if self.address.query:
            target += (b"&" if b"?" in target else b"?") + str(self.address.query).encode()
        if key := self.address.headers.get("Authorization"):
            headers = [*end_to_end(headers, b"authorization"), (b"authorization", key.encode())]
        url, extensions = self._url(target), {"timeout": _TIMEOUT}
        request = httpx.Request(method, url, headers=headers, content=content, extensions=extensions)
        transport = self._idle.pop() if self._idle else self._transport()
        try:
            response = await transport.handle_async_request(request)
        except BaseException:
            with anyio.CancelScope(shield=True):
                await transport.aclose()
            raise
        response.extensions["transport"] = transport
        return response

    async def close(self, response: httpx.Response) -> None:
        """Release the connection. If the body is unfinished this disconnects, which stops the generation."""
        with anyio.CancelScope(shield=True):
            await response.aclose()
            self._idle.append(response.extensions["transport"])
            if len(self._idle) > _MOST_IDLE:
                await self._idle.pop(0).aclose()

    async def ask(self, target: bytes, headers: Headers, content: bytes = b"") -> tuple[int, Any]:
        """POST any content, or else GET. Returns the status, and the JSON if there is any."""
        response = await self.send("POST" if content else "GET", target, headers, content)
        try:
            return response.status_code, from_json(await response.aread())
        except ValueError:
            return response.status_code, None
        finally:
            await self.close(response)

    async def aclose(self) -> None:
        while self._idle:
            await self._idle.pop().aclose()

    def _transport(self) -> httpx.AsyncHTTPTransport:
        # vLLM drops a connection after 5 idle seconds, and a request sent just then would be lost.
        return httpx.AsyncHTTPTransport(verify=self._tls, limits=httpx.Limits(keepalive_expiry=2))


@dataclass
class Passing:
    """A client's request, which may be sent on before the gate has decided. Closing it cancels that."""

    upstream: Upstream
    method: str
    target: bytes
    headers: Headers
    content: bytes
    _sending: asyncio.Task[httpx.Response] | None = None

    def start(self) -> None:
        """The reply is asked for uncompressed, so that the gate can check it."""
        headers = end_to_end(self.headers, b"accept-encoding")
        self._sending = self._sending or asyncio.create_task(self._send(headers))

    async def response(self) -> httpx.Response:
        """The caller must close it."""
        response = await (self._sending or self._send(self.headers))
        self._sending = None
        return response

    async def aclose(self) -> None:
        if self._sending:
            self._sending.cancel()
            with anyio.CancelScope(shield=True):
                (response,) = await asyncio.gather(self._sending, return_exceptions=True)
            if isinstance(response, httpx.Response):
                await self.upstream.close(response)

    async def _send(self, headers: Headers) -> httpx.Response:
        return await self.upstream.send(self.method, self.target, headers, self.content)
