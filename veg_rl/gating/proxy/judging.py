"""Whether a request passes or is answered now, and whether the gate can still be trusted with that."""

import asyncio
import logging
import math
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

import anyio
import httpx
from cachetools import LRUCache, TTLCache

from veg_rl.agent.dialect import Dialect
from veg_rl.agent.turns import read_turn
from veg_rl.errors import BackendError
from veg_rl.files import validating
from veg_rl.gating.drift import DriftWatch, Expected
from veg_rl.gating.features import Belief, Situation
from veg_rl.gating.gate import Gate
from veg_rl.gating.proxy.apis import MALFORMED, Answer, Api, Unjudged, events_in
from veg_rl.gating.proxy.history import History
from veg_rl.gating.proxy.reading import Reader, Recent, Spellings
from veg_rl.gating.proxy.upstream import Headers, Passing, Upstream, end_to_end
from veg_rl.matching import matches
from veg_rl.seeds import seed_for

log = logging.getLogger(__name__)

_PATIENCE = 60  # seconds, for a request's readings
_MOST_MODELS = 16  # model names that each get a warning
_LARGE = 2**18  # bytes; a larger body is parsed and hashed in a thread
_NOT_FOR_A_READING = b"x-request-id", b"idempotency-key", b"accept", b"accept-encoding", b"content-type"
_FAILED = BackendError, httpx.HTTPError, httpx.InvalidURL, TimeoutError


@dataclass(frozen=True)
class Decision:
    action: Literal["answer", "would-answer", "check", "pass", "unjudged"]
    reason: str = ""  # why it is unjudged
    score: float | None = None
    calls: int | None = None
    answer: Answer | None = field(default=None, repr=False)
    checked: Reader | None = field(default=None, repr=False)  # if the upstream's reply is to be checked


class Decider:
    """One loaded gate. A request keeps its decider to the end, whatever is loaded meanwhile."""

    def __init__(
        self, gate: Gate, dialect: Dialect, upstream: Upstream, model: str | None, shadow: bool, share: float
    ) -> None:
        self.gate, self.digest = gate, f"{seed_for(gate.model_dump_json()):016x}"
        self.drift: str | None = None  # why it has stopped answering
        self._dialect, self._upstream, self._model = dialect, upstream, model
        self._shadow, self._share = shadow, share
        self._spellings: Spellings = TTLCache(256, ttl=600)  # the upstream may be replaced
        self._recent: Recent = TTLCache(1024, ttl=120)
        self._models: set[str] = set()
        self._failures: TTLCache[str, bool] = TTLCache(64, ttl=60)
        self._counted: LRUCache[tuple[str, bytes], bool] = LRUCache(4096)
        with validating("the gate's `expected` figures"):
            stored = {kind: rule.figures.get("expected", {}) for kind, rule in gate.rules.items()}
            self._watches = {kind: DriftWatch(Expected.model_validate(own)) for kind, own in stored.items()}

    def is_for(self, name: str) -> bool:
        return name == self._model if self._model else self.gate.is_for({"name": name})

    async def decide(self, api: Api, query: bytes, request: Passing) -> Decision:
        if self.drift:
            return Decision("unjudged", "drifted")
        try:
            with anyio.fail_after(_PATIENCE):
                raw = request.content
                read = partial(History.of, raw, self._dialect, api, several_images=self.gate.several_images)
                history = await anyio.to_thread.run_sync(read) if len(raw) > _LARGE else read()
                reader = self._reader(query, request.headers, history)
                # A free-text reading takes as long as a short turn, and a server decodes both at once.
                if history.kind == "free_text" and self.gate.rules[history.kind].chosen != "call_limit":
                    request.start()
                return await self._decide(reader)
        except Unjudged as why:
            return Decision("unjudged", str(why))
        except _FAILED as error:
            cause = str(error) if isinstance(error, BackendError) else type(error).__name__
            if cause not in self._failures:
                self._failures[cause] = True
                self._warn("A reading failed, so its request passes unchanged: %s.", cause)
            return Decision("unjudged", "failed_reading")

    async def check(self, reader: Reader, api: Api, reply: bytes) -> bool | None:
        """Whether a final answer is the one that the gate would have given. None if either gave none.

        The gate's is worked out again from the conversation, so another replica may have seen its start.
        """
        with suppress(*MALFORMED, *_FAILED), anyio.fail_after(_PATIENCE):
            said = api.said(events_in(reply))
            text = "".join(message.text for message in said)
            act = read_turn(self._dialect, reader.question, text, finished=True, tool=True)
            if act.answer is None or act.attempts or any(message.tool_calls for message in said):
                return None
            for turn in range(len(reader.history.starts)):
                score, belief, _ = await self._score(reader, turn, fresh=False)
                if belief and score >= self.gate.rules[reader.history.kind].threshold:
                    agreed = matches(belief.answer, act.answer)
                    if watch := self._watch(reader.history, "check"):
                        self._stop_for(watch.after_a_check(disagreed=not agreed))
                    return agreed
        return None

    def _reader(self, query: bytes, headers: Headers, history: History) -> Reader:
        self._check_model(history.body.get("model"))
        if not history.offers_the_tool:  # it may ask for anything, and has no call to save
            raise Unjudged("no_tool")
        if (rule := self.gate.rules.get(history.kind)) is None:
            raise Unjudged("has_options" if history.options else "no_options")
        own = [*end_to_end(headers, *_NOT_FOR_A_READING), (b"content-type", b"application/json")]
        target, question = b"/v1/chat/completions" + query, history.question(rule.typical_size)
        return Reader(self._upstream, target, own, self._dialect, history, question, self._spellings)

    async def _decide(self, reader: Reader) -> Decision:
        history = reader.history
        score, belief, calls = await self._score(reader, len(history.turns), fresh=True)
        if belief and not history.turns and (watch := self._watch(history, "first reading")):
            self._stop_for(watch.after_a_first_reading(belief.top))
        if score == -math.inf:
            raise Unjudged("no_answer")
        if self.drift:
            raise Unjudged("drifted")
        chosen = int.from_bytes(history.conversation[:4]) / 2**32 < self._share
        passed = Decision("pass", "", score, calls, checked=reader if chosen or self._shadow else None)
        if belief is None or score < self.gate.rules[history.kind].threshold:
            return passed
        if passed.checked:
            return replace(passed, action="would-answer" if self._shadow else "check")
        text, reading = self._dialect.answer.prefix + belief.text, reader.replies[history.starts[-1]]
        return replace(passed, action="answer", answer=Answer(text, history.body, reading))

    async def _score(self, reader: Reader, turn: int, *, fresh: bool) -> tuple[float, Belief | None, int]:
        """The rule's score before that turn, the belief if one was read, and the calls so far."""
        history, question = reader.history, reader.question
        rule = self.gate.rules[history.kind]
        calls = [call for call in history.calls(self._dialect, question) if call.turn < turn]
        if not rule.reads_after(len(calls)):
            return len(calls), None, len(calls)
        # A classifier also needs the previous probe point, which is read again unless it is cached here.
        *before, now = history.starts[: turn + 1][-2 if rule.classifier else -1 :]
        asked = (reader.recall(upto, self._recent, fresh=fresh and upto == now) for upto in (*before, now))
        beliefs = []
        for belief in await asyncio.gather(*asked, return_exceptions=True):
            if isinstance(belief, BaseException):
                raise belief
            beliefs.append(belief)
        situation = Situation.of(self._dialect, question.photo.size, calls, beliefs)
        return (rule.score(situation), situation.belief, len(calls)) if situation else (-math.inf, None, 0)

    def _watch(self, history: History, event: str) -> DriftWatch | None:
        """None for a conversation that has counted already: a client that repeats itself is no drift."""
        if not self._share or (key := (event, history.conversation)) in self._counted:
            return None
        self._counted[key] = True
        return self._watches[history.kind]

    def _stop_for(self, drift: str | None) -> None:
        if drift and not self.drift:
            self.drift = f"{drift} than in the gate's audit"
            self._warn("The gate has stopped answering, and passes every request on: %s.", self.drift)

    def _check_model(self, name: str | None) -> None:
        """A request that names no model gets the upstream's only one."""
        if not name or self.is_for(name):
            return
        if name not in self._models and len(self._models) < _MOST_MODELS:
            self._models.add(name)
            message = "The gate is for %s, so requests for %.100r pass unchanged; see --model."
            self._warn(message, self._model or self.gate.model["name"], name)
        raise Unjudged("other_model")

    def _warn(self, message: str, *values: object) -> None:
        log.warning(message, *values, extra={"fields": {"gate": self.digest}})
