"""Whether a chat request passes or is answered now, and reporting that with none of the request's content."""

import asyncio
import logging
import math
from dataclasses import dataclass, field
from typing import Any, Literal

import anyio
import httpx
from cachetools import TTLCache
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from veg_rl.agent.dialect import Dialect
from veg_rl.errors import BackendError
from veg_rl.gating.features import Situation
from veg_rl.gating.gate import Gate
from veg_rl.gating.proxy.history import History, Unjudged
from veg_rl.gating.proxy.reading import Reader, Recent, Spellings
from veg_rl.gating.proxy.upstream import Headers, Upstream, end_to_end

log = logging.getLogger(__name__)

_PATIENCE = 60  # seconds, for a request's readings
_MOST_MODELS = 16  # model names that each get a warning
_NOT_FOR_A_READING = b"x-request-id", b"idempotency-key", b"accept", b"accept-encoding", b"content-type"


@dataclass(frozen=True)
class Decision:
    action: Literal["answer", "pass", "unjudged"]
    reason: str = ""  # why it is unjudged
    score: float | None = None
    calls: int | None = None
    # For an answer: its text, and the request and the reading that it came from.
    text: str = field(default="", repr=False)
    request: dict[str, Any] = field(default_factory=dict, repr=False)
    reading: dict[str, Any] = field(default_factory=dict, repr=False)


class Decider:
    def __init__(self, gate: Gate, dialect: Dialect, upstream: Upstream, model: str | None) -> None:
        self._gate, self._dialect, self._upstream, self._model = gate, dialect, upstream, model
        self._spellings: Spellings = TTLCache(256, ttl=600)  # the upstream may be replaced
        self._recent: Recent = TTLCache(1024, ttl=120)
        self._models: set[str] = set()
        self._failures: TTLCache[str, bool] = TTLCache(64, ttl=60)

    async def decide(self, target: bytes, headers: Headers, raw: bytes) -> Decision:
        try:
            with anyio.fail_after(_PATIENCE):
                history = History.of(raw, self._dialect, several_images=self._gate.several_images)
                return await self._decide(target, headers, history)
        except Unjudged as why:
            return Decision("unjudged", str(why))
        except (BackendError, httpx.HTTPError, httpx.InvalidURL, TimeoutError) as error:
            self._warn_of(str(error) if isinstance(error, BackendError) else type(error).__name__)
            return Decision("unjudged", "failed_reading")

    async def _decide(self, target: bytes, headers: Headers, history: History) -> Decision:
        dialect = self._dialect
        self._check_model(history.body.get("model"))
        if not history.offers_the_tool:  # it may ask for anything, and has no call to save
            raise Unjudged("no_tool")
        if (rule := self._gate.rules.get("options" if history.options else "free_text")) is None:
            raise Unjudged("has_options" if history.options else "no_options")
        question = history.question(rule.typical_size)
        calls = history.calls(dialect, question)
        if not rule.reads_after(len(calls)):
            return Decision("pass", "", len(calls), len(calls))
        own = [*end_to_end(headers, *_NOT_FOR_A_READING), (b"content-type", b"application/json")]
        reader = Reader(self._upstream, target, own, dialect, history, question, self._spellings)
        # A classifier also needs the previous probe point, which is read again unless it is cached here.
        *before, now = history.starts[-2 if rule.classifier else -1 :]
        asked = (reader.recall(upto, self._recent, fresh=upto == now) for upto in (*before, now))
        readings = await asyncio.gather(*asked, return_exceptions=True)
        beliefs = []
        for belief in readings:
            if isinstance(belief, BaseException):
                raise belief
            beliefs.append(belief)
        situation = Situation.of(dialect, question.photo.size, calls, beliefs)
        if situation is None or (score := rule.score(situation)) == -math.inf:
            raise Unjudged("no_answer")
        if score < rule.threshold:
            return Decision("pass", "", score, situation.calls)
        text, reading = dialect.answer.prefix + situation.belief.text, reader.replies[history.starts[-1]]
        return Decision("answer", "", score, situation.calls, text, history.body, reading)

    def _check_model(self, name: str | None) -> None:
        """A request that names no model gets the upstream's only one."""
        if not name or (name == self._model if self._model else self._gate.is_for({"name": name})):
            return
        if name not in self._models and len(self._models) < _MOST_MODELS:
            self._models.add(name)
            message = "The gate is for %s, so requests for %.100r pass unchanged; see --model."
            log.warning(message, self._model or self._gate.model["name"], name)
        raise Unjudged("other_model")

    def _warn_of(self, cause: str) -> None:
        if cause not in self._failures:
            self._failures[cause] = True
            log.warning("A reading failed, so its request passes unchanged: %s.", cause)


class Metrics:
    def __init__(self, *, shadow: bool) -> None:
        self._shadow = shadow
        self.registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        self.in_flight = Gauge("veg_gate_in_flight", "Requests under way", registry=own)
        self.failures = Counter("veg_gate_failures", "Requests that were not served", ["cause"], registry=own)
        self._decisions = Counter("veg_gate_decisions", "Chat requests", ["decision", "reason"], registry=own)
        self._seconds = Histogram("veg_gate_decision_seconds", "Time to decide", registry=own)
        tenths = [tenth / 10 for tenth in range(1, 11)]
        self._scores = Histogram("veg_gate_score", "Scores of judged requests", buckets=tenths, registry=own)

    def record(self, decision: Decision, seconds: float) -> Headers:
        action = "would-answer" if self._shadow and decision.action == "answer" else decision.action
        self._decisions.labels(action, decision.reason).inc()
        self._seconds.observe(seconds)
        told: dict[str, str] = {"decision": action}
        if decision.score is None:
            told["reason"] = decision.reason
        else:
            self._scores.observe(decision.score)
            told |= {"score": f"{decision.score:.4f}", "calls": str(decision.calls)}
        log.info("%s", " ".join(f"{name}={value}" for name, value in told.items()))
        return [(f"x-veg-gate-{name}".encode(), value.encode()) for name, value in told.items()]
