"""The proxy's routes, and serving them on a port."""

import logging
import signal
import socket
import threading
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from ipaddress import ip_address
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from veg_rl.agent.dialect import Dialect
from veg_rl.agent.loading import load_dialect
from veg_rl.backends.remote.address import Address, read_key
from veg_rl.errors import InputError
from veg_rl.gating.gate import Gate
from veg_rl.gating.proxy.judging import Decider, Metrics
from veg_rl.gating.proxy.relay import Relay
from veg_rl.gating.proxy.upstream import Upstream
from veg_rl.settings.fields import check_keywords
from veg_rl.settings.gate import ProxySettings

log = logging.getLogger(__name__)

_GRACE = 60  # seconds for the requests under way
KEY = "VEG_RL_GATE_KEY"


def upstream_address(base_url: str) -> Address:
    """OPENAI_API_KEY is not read: it is often set, and would replace each client's own key."""
    return Address(base_url, "VEG_RL_API_KEY", or_openai_key=False)


def make_proxy(
    gate: str | Path | Gate,
    base_url: str,
    *,
    dialect: str | Path | Dialect | None = None,
    model: str | None = None,
    shadow: bool = False,
    max_body_mb: int = ProxySettings.max_body_mb,
) -> FastAPI:
    """The ASGI app. With $VEG_RL_GATE_KEY set, clients must send that key.

    `model` is the name that requests give the gate's model, if it is not the gate's own.
    """
    check_keywords(ProxySettings, max_body_mb=max_body_mb)
    gate = Gate.load(gate)
    spoken = load_dialect(dialect or gate.dialect)
    if spoken.observation.role == "assistant":
        raise InputError(
            f"in the dialect {spoken.name}, crops return inside an open turn, which the proxy does not "
            "judge; use GatedAgent"
        )
    gate.mismatches(gate.model, spoken)
    upstream, metrics = Upstream(upstream_address(base_url)), Metrics(shadow=shadow)
    decider = Decider(gate, spoken, upstream, model)
    relay = Relay(upstream, decider, metrics, read_key(KEY), max_body_mb * 2**20, shadow)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with aclosing(upstream):
            yield

    app = FastAPI(lifespan=lifespan, openapi_url=None, redirect_slashes=False)

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok", "mode": "shadow" if shadow else "gating"}

    @app.get("/metrics")
    async def figures(request: Request) -> Response:
        refusal = relay.refusal(request)
        return refusal or Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    # Nothing else is passed on: vLLM's key guards only /v1, and other routes can replace its weights.
    for path in ("/v1/{rest:path}", "/chat/completions", "/models"):
        app.add_route(path, relay)  # type: ignore[arg-type]
    return app


def serve_gate(
    gate: str | Path | Gate,
    base_url: str,
    *,
    host: str = ProxySettings.host,
    port: int = ProxySettings.port,
    open_to_all: bool = False,
    **options: Any,
) -> None:
    """Other keywords are those of `make_proxy`. SIGTERM and Ctrl-C let the requests under way finish."""
    app, upstream = make_proxy(gate, base_url, **options), upstream_address(base_url)
    with _bound(host, port) as listener:
        address, port = listener.getsockname()[:2]
        if upstream.loopback and upstream.root.endswith(f":{port}"):
            raise InputError(f"the upstream is on port {port}; give the proxy another --port")
        if not (ip_address(address).is_loopback or read_key(KEY)):
            if upstream.headers or upstream.query:
                raise InputError(f"anyone who reaches {host} could use the upstream's key; set {KEY}")
            if not open_to_all:
                raise InputError(
                    f"anyone who reaches {host} could use the proxy; set {KEY}, or give --open-to-all"
                )
        listener.listen(2048)
        shown = f"[{address}]" if ":" in address else address
        log.info("Listening on http://%s:%d/v1, in front of %s.", shown, port, upstream.root)
        # The access log would show each query, which may hold a key.
        quiet: dict[str, Any] = {"access_log": False, "log_level": "warning", "server_header": False}
        timeouts: dict[str, Any] = {"timeout_graceful_shutdown": _GRACE, "timeout_keep_alive": 75}
        config = uvicorn.Config(app, ws="none", **timeouts, **quiet)
        if main := threading.current_thread() is threading.main_thread():
            # uvicorn sends itself the signal again once it has shut down, which would end the process.
            before = signal.signal(signal.SIGTERM, lambda *_: None)
        try:
            uvicorn.Server(config).run([listener])
        finally:
            if main:
                signal.signal(signal.SIGTERM, before)


def _bound(host: str, port: int) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        cause = getattr(error, "strerror", error)
        raise InputError(f"cannot listen on {host}, port {port}: {cause}") from None
    return listener
