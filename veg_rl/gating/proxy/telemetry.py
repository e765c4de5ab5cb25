"""What the proxy tells its operator, with none of a request's content: metrics, headers and log lines."""

import json
import logging
from datetime import UTC, datetime

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from veg_rl.gating.proxy.upstream import Headers

log = logging.getLogger(__name__)


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname.lower(), "message": record.getMessage()}
        return json.dumps(line | getattr(record, "fields", {}))


class Metrics:
    def __init__(self) -> None:
        self.registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        self.in_flight = Gauge("veg_gate_in_flight", "Requests under way", registry=own)
        self.failures = Counter("veg_gate_failures", "Requests that were not served", ["cause"], registry=own)
        self.checks = Counter("veg_gate_checks", "Final answers against the gate's", ["result"], registry=own)
        self.drifted = Gauge("veg_gate_drifted", "1 once the gate has stopped answering", registry=own)
        self.reloads = Counter("veg_gate_reloads", "Gates loaded on SIGHUP", ["result"], registry=own)
        self._decisions = Counter("veg_gate_decisions", "Requests", ["decision", "reason"], registry=own)
        self._seconds = Histogram("veg_gate_decision_seconds", "Time to decide", registry=own)
        tenths = [tenth / 10 for tenth in range(1, 11)]
        self._scores = Histogram("veg_gate_score", "Scores of judged requests", buckets=tenths, registry=own)

    def record(self, told: dict[str, str | float], seconds: float) -> Headers:
        """Count and log a decision, and give it as headers."""
        self._decisions.labels(told["decision"], told.get("reason", "")).inc()
        self._seconds.observe(seconds)
        if "score" in told:
            self._scores.observe(float(told["score"]))
        log.info("%s", told["decision"], extra={"fields": told | {"seconds": round(seconds, 4)}})
        shown = {name: f"{value:.4f}" if name == "score" else str(value) for name, value in told.items()}
        return [
            (f"x-veg-gate-{name.replace('_', '-')}".encode(), own.encode()) for name, own in shown.items()
        ]
