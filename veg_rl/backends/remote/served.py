"""One model on one server: finding it, asking it, and counting its tokens."""

import logging
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from pydantic import ValidationError

from veg_rl.backends.remote.address import Address
from veg_rl.backends.remote.endpoint import Endpoint, Json, Read, Refused, Unreachable
from veg_rl.backends.remote.replies import ChatReply
from veg_rl.errors import BackendError, InputError
from veg_rl.images import UnusableImage
from veg_rl.limits import REPLY_CHARACTERS
from veg_rl.protocol import Failure

log = logging.getLogger(__name__)
R = TypeVar("R")
T = TypeVar("T")

_OVERFLOW = re.compile(
    r"context[ _](length|size|window)|max(imum)?[ _]model[ _]len|(prompt|input) is too long|"
    r"max_new_tokens. must be <=|max_(completion_)?tokens\W+ is too large|"
    r"tokens\)? exceeds? the (maximum allowed length|configured limit)|maximum number of tokens allowed",
    re.IGNORECASE,
)


def overflows(error: BackendError) -> bool:
    """Servers agree on no code for a full context, so this goes by their wording."""
    return isinstance(error, Refused) and error.status != 429 and bool(_OVERFLOW.search(error.reason))


class ExampleRefused(InputError):
    """The first request failed in a way that may be due to its item."""


class ServedModel:
    def __init__(
        self, base_url: str, name: str, key_variable: str, concurrency: int, timeout: float | None = None
    ) -> None:
        if concurrency < 1:
            raise InputError(f"concurrency must be at least 1, not {concurrency}")
        self.name = name
        self.endpoint = Endpoint(Address(base_url, key_variable), concurrency, timeout)
        self._pool = ThreadPoolExecutor(concurrency, "veg-rl-server")
        self._prefixes = ["/v1", ""]  # until one of them has answered
        self._cards: dict[str, Json] = {}
        self._counts: dict[str, int | None] = {"prompt_tokens": None, "cached_tokens": None}
        self._answered_as: dict[str, None] = {}  # in order
        self._lock = threading.Lock()

    @contextmanager
    def connecting(self) -> Iterator[None]:
        """Wraps the first requests. A failure there is a set-up error, so it becomes an `InputError`."""
        try:
            self._cards = self._listing()
            yield
        except BaseException as error:
            self.endpoint.close()
            if isinstance(error, BackendError):
                # Only these are the same for every item.
                lasting = isinstance(error, Unreachable) or getattr(error, "status", 400) not in (
                    200,
                    400,
                    422,
                )
                kind = InputError if lasting else ExampleRefused
                raise kind(f"{self.endpoint.address.root}: {self._explain(error)}") from None
            raise
        if self._cards and self.name not in self._cards:
            log.warning("The server answers to %r, but lists only %s.", self.name, self._listed())

    def weights(self) -> dict[str, Any]:
        return _weights(self._cards, self.name)

    def change(self) -> str | None:
        """How the model that the server reports has changed since connecting, or None."""
        with self._lock:
            names = list(self._answered_as)
        if len(names) > 1:
            return f"it answered as {names[0]}, and then as {names[-1]}"
        then, now = self.weights(), _weights(self._listing() if self._cards else {}, self.name)
        swapped = then and now and then != now
        return f"it listed {then['root']}, and now lists {now['root']}" if swapped else None

    def post(self, path: str, body: Json, again: Json | None = None, read: Read = lambda got: got) -> Any:
        named = {"model": self.name}
        return self.endpoint.request(path, {**named, **body}, again=again and {**named, **again}, read=read)

    def chat(self, body: Json, again: Json | None = None) -> ChatReply:
        reply: ChatReply = self._post_chat(body, again)
        if reply.choice.broken_off:
            raise BackendError(f"the server broke off its reply: {reply.choice.finish_reason}")
        if len(reply.choice.message.text) > REPLY_CHARACTERS:
            raise BackendError(f"the model's reply is over the limit of {REPLY_CHARACTERS:,} characters")
        with self._lock:
            if isinstance(reply.model, str) and reply.model:
                self._answered_as[reply.model] = None
            for key, count in reply.counts.items():
                if count is not None:
                    self._counts[key] = (self._counts[key] or 0) + count
        return reply

    def each(self, serve: Callable[[R], T], requests: Sequence[R]) -> list[T | Failure]:
        """Serve the requests concurrently. One that fails does not affect the others."""

        def isolated(request: R) -> T | Failure:
            try:
                return serve(request)
            except (BackendError, UnusableImage) as error:
                return Failure(str(error))

        return list((self._pool.map if len(requests) > 1 else map)(isolated, requests))

    def usage(self) -> dict[str, int | None]:
        with self._lock:
            return dict(self._counts)

    def _post_chat(self, body: Json, again: Json | None) -> Any:
        refusals = []
        for prefix in self._prefixes:
            try:
                content = self.post(f"{prefix}/chat/completions", body, again, _completion)
            except Refused as error:
                if error.status not in (404, 405):
                    raise
                refusals.append(error)
            else:
                self._prefixes = [prefix]
                return content
        raise max(refusals, key=lambda error: "model" in error.reason.lower())

    def _listing(self) -> dict[str, Json]:
        """The model cards from /models, if any. Many servers lack that route, or forbid it to a chat key."""
        for prefix in self._prefixes:
            with suppress(Refused, LookupError, TypeError):
                return {card["id"]: card for card in self.endpoint.request(f"{prefix}/models")["data"]}
        return {}

    def _listed(self) -> str:
        names = [str(name) for name in self._cards]
        return ", ".join(names[:10]) + (f" and {len(names) - 10} more" if len(names) > 10 else "")

    def _explain(self, error: BackendError) -> str:
        if not isinstance(error, Refused):
            return str(error)
        if error.status in (401, 403):
            address = self.endpoint.address
            problem = "refuses the key" if address.headers else "wants a key"
            return f"the server {problem} ({error.status}); set {address.key_variable}"
        about_model = error.status == 404 or "model" in error.reason.lower()
        if self._cards and self.name not in self._cards and about_model:
            return f"the server has no model {self.name!r}; it serves {self._listed()}"
        return f"cannot chat with {self.name!r}: {error}"


def _weights(cards: Mapping[str, Json], name: str) -> dict[str, Any]:
    """The weights that /models lists for this name. A server with one model may accept any name."""
    only = next(iter(cards.values())) if len(cards) == 1 else {}
    card = cards.get(name, only)
    base = cards.get(str(card.get("parent")), {})  # an adapter's base model
    found = {"root": card.get("root") or card.get("id"), "base": base.get("root")}
    return {key: value for key, value in found.items() if value}


def _completion(content: Any) -> ChatReply:
    try:
        return ChatReply.model_validate(content)
    except ValidationError as error:
        where = ".".join(map(str, error.errors()[0]["loc"]))
        raise ValueError(f"its reply is not a chat completion (at {where!r})") from None
