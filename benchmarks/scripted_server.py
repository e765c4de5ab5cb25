"""A /chat/completions whose model zooms once and answers A. Every request brings its images again."""

import json
import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

_ZOOM = {
    "name": "image_zoom_in_tool",
    "arguments": {"bbox_2d": [200, 200, 400, 400], "label": "", "img_idx": 0},
}
CALL = f"<tool_call>\n{json.dumps(_ZOOM)}\n</tool_call>"


@contextmanager
def serving(delay: float = 0, slots: int = 32) -> Iterator[tuple[str, list[tuple[float, float]]]]:
    """Yields its URL, and a list that gains the times between which each request held a slot."""
    free, held = threading.Semaphore(slots), []

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_POST(self) -> None:
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            with free:
                start = time.time()
                time.sleep(delay)
                held.append((start, time.time()))
            zooms = b'"tools"' in body and b"<tool_call>" not in body
            listed = [{"token": letter, "logprob": math.log(0.25)} for letter in "ABCD"]
            choice = {
                "message": {"content": CALL if zooms else "<answer>A</answer>"},
                "finish_reason": "stop",
                "logprobs": {"content": [listed[0] | {"top_logprobs": listed}]},
            }
            reply = json.dumps({"choices": [choice]}).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

        def log_message(self, *_: Any) -> None:
            pass

    class Listener(ThreadingHTTPServer):
        request_queue_size = 256

    with Listener(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1", held
        server.shutdown()
