"""The proxy's routes."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from pathlib import Path

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from veg_rl.agent.dialect import Dialect
from veg_rl.agent.loading import load_dialect
from veg_rl.backends.remote.address import Address, read_key
from veg_rl.errors import InputError, check_counts
from veg_rl.gating.gate import Gate
from veg_rl.gating.proxy.judging import Decider
from veg_rl.gating.proxy.metrics import Metrics
from veg_rl.gating.proxy.relay import Relay
from veg_rl.gating.proxy.upstream import Upstream

KEY = "VEG_RL_GATE_KEY"
_MAX_BODY_MB = 128  # an 8K photograph, as PNG in base64, is under that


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
    max_body_mb: int = _MAX_BODY_MB,
) -> FastAPI:
    """The ASGI app. With $VEG_RL_GATE_KEY set, clients must send that key.

    `model` is the name that requests give the gate's model, if it is not the gate's own.
    """
    check_counts(max_body_mb=max_body_mb)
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
