"""The proxy's routes, and serving them on a port."""

import logging
import signal
import socket
import threading
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Any

import anyio
import httpx
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from veg_rl.agent.dialect import Dialect
from veg_rl.agent.loading import load_dialect
from veg_rl.backends.remote.address import Address, read_key
from veg_rl.errors import InputError
from veg_rl.gating.gate import Gate
from veg_rl.gating.proxy.judging import Decider
from veg_rl.gating.proxy.relay import Relay
from veg_rl.gating.proxy.telemetry import Metrics
from veg_rl.gating.proxy.upstream import Upstream
from veg_rl.settings.fields import check_keywords
from veg_rl.settings.gate import ProxySettings

log = logging.getLogger(__name__)

_GRACE = 60  # seconds for the requests under way
_READY_SECONDS = 5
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
    check_share: float = ProxySettings.check_share,
    max_body_mb: int = ProxySettings.max_body_mb,
) -> FastAPI:
    """The ASGI app. With $VEG_RL_GATE_KEY set, clients must send that key.

    `model` is the name that requests give the gate's model, if it is not the gate's own.
    The app's `state.reload()` reads the gate's folder again.
    """
    check_keywords(ProxySettings, max_body_mb=max_body_mb, check_share=check_share)
    upstream, metrics = Upstream(upstream_address(base_url)), Metrics()

    def load() -> Decider:
        loaded = Gate.load(gate)
        spoken = load_dialect(dialect or loaded.dialect)
        if spoken.observation.role == "assistant":
            raise InputError(
                f"in the dialect {spoken.name}, crops return inside an open turn, which the proxy does not "
                "judge; use GatedAgent"
            )
        loaded.mismatches(loaded.model, spoken)
        return Decider(loaded, spoken, upstream, model, shadow, check_share)

    def reload() -> None:
        try:
            relay.judge = load()
        except InputError as error:
            metrics.reloads.labels("failed").inc()
            log.warning(
                "The gate stays as it was: %s.", error, extra={"fields": {"gate": relay.judge.digest}}
            )
        else:
            metrics.reloads.labels("loaded").inc()
            log.info("The gate is loaded again.", extra={"fields": {"gate": relay.judge.digest}})

    relay = Relay(upstream, load(), metrics, read_key(KEY), max_body_mb * 2**20)
    metrics.drifted.set_function(lambda: bool(relay.judge.drift))

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with aclosing(upstream):
            yield

    app = FastAPI(lifespan=lifespan, openapi_url=None, redirect_slashes=False)

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok", "mode": "shadow" if shadow else "gating"}

    app.state.reload, app.state.relay = reload, relay

    @app.get("/ready")
    async def ready(request: Request) -> Response:
        """A gate that has drifted is still ready, or a load balancer would drop every replica at once."""
        judge, serves = relay.judge, await _serves(upstream, relay.judge)
        state = {"status": "drifted" if judge.drift else "ready" if serves else "unready"}
        details = {"gate": judge.digest, "model": judge.gate.model["name"], "drift": judge.drift}
        details["upstream"] = {None: "down", False: "lacks the model", True: "up"}[serves]
        return JSONResponse(state | (details if relay.admits(request) else {}), 200 if serves else 503)

    @app.get("/metrics")
    async def figures(request: Request) -> Response:
        refusal = relay.refusal(request)
        return refusal or Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    # Nothing else is passed on: vLLM's key guards only /v1, and other routes can replace its weights.
    for path in ("/v1/{rest:path}", "/chat/completions", "/responses", "/models"):
        app.add_route(path, relay)  # type: ignore[arg-type]
    return app


async def _serves(upstream: Upstream, judge: Decider) -> bool | None:
    """Whether the upstream has the gate's model. None if it does not answer."""
    with suppress(httpx.HTTPError), anyio.move_on_after(_READY_SECONDS):
        match await upstream.ask(b"/v1/models", []):
            case 200, {"data": [*models]}:
                return any(judge.is_for(str(own.get("id"))) for own in models if isinstance(own, dict))
            case status, _ if status < 500:  # it may want each client's own key
                return True
    return None


def serve_gate(
    gate: str | Path | Gate,
    base_url: str,
    *,
    host: str = ProxySettings.host,
    port: int = ProxySettings.port,
    open_to_all: bool = False,
    **options: Any,
) -> None:
    """Other keywords are those of `make_proxy`.

    SIGTERM and Ctrl-C let the requests under way finish, and SIGHUP loads the gate again.
    """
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
        # The access log would show each query, which may hold a key.
        quiet: dict[str, Any] = {"access_log": False, "log_level": "warning", "server_header": False}
        timeouts: dict[str, Any] = {"timeout_graceful_shutdown": _GRACE, "timeout_keep_alive": 75}
        config = uvicorn.Config(app, ws="none", **timeouts, **quiet)
        handlers: dict[int, Any] = {}
        if threading.current_thread() is threading.main_thread():
            # uvicorn sends itself SIGTERM again once it has shut down, which would end the process.
            handlers[signal.SIGTERM] = lambda *_: None
            if hasattr(signal, "SIGHUP"):
                handlers[signal.SIGHUP] = lambda *_: threading.Thread(target=app.state.reload).start()
        before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
        told = {"fields": {"gate": app.state.relay.judge.digest}}
        log.info("Listening on http://%s:%d/v1, in front of %s.", shown, port, upstream.root, extra=told)
        try:
            uvicorn.Server(config).run([listener])
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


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
