"""`serve_gate`: the proxy on a port, until it is told to stop."""

import logging
import signal
import socket
import threading
from ipaddress import ip_address
from pathlib import Path
from typing import Any

import uvicorn

from veg_rl.backends.remote.address import read_key
from veg_rl.errors import InputError
from veg_rl.gating.gate import Gate
from veg_rl.gating.proxy.app import KEY, make_proxy, upstream_address

log = logging.getLogger(__name__)

_GRACE = 60  # seconds for the requests under way


def serve_gate(
    gate: str | Path | Gate,
    base_url: str,
    *,
    host: str = "127.0.0.1",
    port: int = 8001,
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
