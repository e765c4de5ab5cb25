"""The proxy on a loopback port of its own."""

import socket
import threading
from contextlib import contextmanager

import uvicorn

from veg_rl.gating.proxy import make_proxy


@contextmanager
def proxying(gate, upstream, **options):
    """Yields its root URL. Unless `check_share` is given, it answers every conversation that it may."""
    options = {"check_share": 0} | options
    server = uvicorn.Server(
        uvicorn.Config(make_proxy(gate, upstream, **options), log_config=None, access_log=False)
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join(30)
