"""The gate's proxy under load, on loopback, in front of a scripted upstream that replies at once.

    python benchmarks/proxy.py [--clients 64] [--requests 5000]

Clients, proxy and upstream are three processes. It needs Linux, and exits 1 if a target is missed.
"""

import argparse
import asyncio
import base64
import io
import json
import math
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import aiohttp
from aiohttp import web
from PIL import Image

from veg_rl.agent import load_dialect
from veg_rl.gating import Gate

ZOOM = {"name": "image_zoom_in_tool", "arguments": {"bbox_2d": [0, 0, 99, 99], "label": "", "img_idx": 0}}
CALL = f"<tool_call>{json.dumps(ZOOM)}</tool_call>"
TOOLS = [{"type": "function", "function": {"name": "image_zoom_in_tool"}}]
CHAT = "/v1/chat/completions"
ADDED_MS, GROWTH_MIB = 10, 5


async def upstream(port: int) -> None:
    """`user` is `NUMBER HABIT`. The reply names the number, so a crossed one shows."""
    state = Counter[str]()

    async def chat(request: web.Request) -> web.StreamResponse:
        await request.read()  # waiting for the body is not its own time
        start, body = time.perf_counter(), await request.json()
        number, habit = body["user"].split()
        choice: dict[str, Any] = {"index": 0, "message": {"role": "assistant", "content": f"{number} {CALL}"}}
        if tokens := body.get("logprob_token_ids"):
            top = 0.97 if habit == "sure" else 0.4
            shares = [top if index == int(number) % 4 else (1 - top) / 3 for index in range(4)]
            listed = [
                {"token": f"token_id:{t}", "logprob": math.log(p)}
                for t, p in zip(tokens, shares, strict=True)
            ]
            choice["logprobs"] = {"content": [listed[0] | {"top_logprobs": listed}]}
        if not body.get("stream"):
            ids = [*[0] * 1000, *b"<answer>"] if tokens else None
            reply = web.json_response({"id": number, "choices": [choice], "prompt_token_ids": ids})
            state["microseconds"] += round(1e6 * (time.perf_counter() - start))
            return reply
        await (stream := web.StreamResponse(headers={"Content-Type": "text/event-stream"})).prepare(request)
        state["streams"] += 1
        try:
            for piece in (number, " ", CALL):
                event = {"id": number, "choices": [{"index": 0, "delta": {"content": piece}}]}
                await stream.write(f"data: {json.dumps(event)}\n\n".encode())
                if habit == "dies" and request.transport:
                    request.transport.close()
                if habit in ("dies", "endless"):
                    await asyncio.Event().wait()  # until its connection is lost
            await stream.write(b"data: [DONE]\n\n")
            return stream
        finally:
            state["streams"] -= 1

    async def tokenize(request: web.Request) -> web.Response:
        return web.json_response({"tokens": [*(await request.json())["messages"][-1]["content"].encode()]})

    async def detokenize(request: web.Request) -> web.Response:
        return web.json_response({"prompt": bytes((await request.json())["tokens"]).decode()})

    async def report(_: web.Request) -> web.Response:
        return web.json_response(state)

    app = web.Application(client_max_size=2**27)
    routes = {CHAT: chat, "/tokenize": tokenize, "/detokenize": detokenize, "/state": report}
    app.add_routes(web.route("*", path, handler) for path, handler in routes.items())
    await (runner := web.AppRunner(app, handler_cancellation=True)).setup()
    await web.TCPSite(runner, "127.0.0.1", port, backlog=1024).start()
    print(f"http://127.0.0.1:{runner.addresses[0][1]}", file=sys.stderr, flush=True)
    await asyncio.Event().wait()


def write_gate(folder: Path) -> None:
    """A hundred trees, as a trained gate has, which together answer above a confidence of 0.9."""
    tree: Any = {"feature": "top", "at": 0.9, "low": -0.05, "high": 0.05}
    for feature in ("calls", "overlap"):
        tree = {"feature": feature, "at": 0.5, "low": tree, "high": tree}
    rule = {"classifier": {"intercept": 0, "trees": [tree] * 100}, "least_mass": 0.5, "threshold": 0.5}
    rule |= {"typical_size": (640, 480), "confidence": None, "call_limit": None, "figures": {}}
    content = {"budget": 0.02, "seed": 0, "model": {"name": "m"}, "dialect": load_dialect("qwen3-vl")}
    Gate.model_validate(content | {"rules": {"options": rule}, "left_out": {}, "images": {}}).save(folder)


@contextmanager
def running(log: Path, *command: object) -> Iterator[tuple[str, int]]:
    """Its URL, which is the first that it prints, and its process."""
    with log.open("w") as file, subprocess.Popen(list(map(str, command)), stderr=file) as process:
        try:
            while not (found := re.search(r"(http://127\.0\.0\.1:\d+)\D", log.read_text())):
                assert process.poll() is None, log.read_text()
                time.sleep(0.05)
            yield found[1], process.pid
        finally:
            process.terminate()


def picture(side: int) -> dict[str, Any]:
    Image.frombytes("RGB", (side, side), random.Random(0).randbytes(3 * side**2)).save(
        png := io.BytesIO(), "PNG"
    )
    return {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"},
    }


class Bench:
    def __init__(self, session: aiohttp.ClientSession, direct: str, proxy: str, pid: int) -> None:
        self.session, self.direct, self.proxy, self.pid = session, direct, proxy, pid

    def use_image(self, side: int) -> int:
        """Every request comes after one call, so that it has two checkpoints. Returns its size in bytes."""
        question = {"type": "text", "text": "Which?\nA. red\nB. green\nC. blue\nD. black"}
        turns = [("user", [picture(side), question]), ("assistant", CALL), ("user", [picture(32)])]
        self._messages = json.dumps([{"role": role, "content": content} for role, content in turns]).encode()
        return len(self._messages)

    def post(self, url: str, number: int, habit: str, stream: bool) -> Any:
        head = json.dumps(
            {"model": "m", "user": f"{number} {habit}", "stream": stream, "tools": TOOLS}
        ).encode()
        return self.session.post(
            url + CHAT, data=io.BytesIO(head[:-1] + b', "messages": ' + self._messages + b"}")
        )

    async def is_served(self, number: int) -> bool:
        habit, stream = ("sure", "unsure", "unsure")[number % 3], number % 5 < 2
        try:
            async with self.post(self.proxy, number, habit, stream) as response:
                text = await response.text()
        except aiohttp.ClientError:
            return False
        parts = [json.loads(part) for part in (re.findall(r"data: (\{.*)", text) if stream else [text])]
        choices = [choice for part in parts for choice in part.get("choices", ())]
        said = "".join((choice.get("message") or choice["delta"]).get("content", "") for choice in choices)
        expected = f"<answer>{'ABCD'[number % 4]}</answer>" if habit == "sure" else f"{number} {CALL}"
        return said == expected and {part["id"] for part in parts} == {str(number)}

    async def load(self, clients: int, requests: int) -> dict[str, Any]:
        numbers, served, memory, start = iter(range(requests)), [], [], time.perf_counter()

        async def client() -> None:
            for number in numbers:
                served.append(await self.is_served(number))
                if len(served) % (requests // 5) == 0:
                    memory.append(self.resident_mib())

        await asyncio.gather(*(client() for _ in range(clients)))
        rate = round(requests / (time.perf_counter() - start))
        return {"lost_or_crossed": requests - sum(served), "a_second": rate, "mib_at_each_fifth": memory}

    async def changes(self, clients: int, requests: int, restart: Callable[[], None]) -> dict[str, Any]:
        """Load, with five reloads and a restart of the upstream. A client asks again after an error."""
        numbers, counts, memory = iter(range(requests)), Counter[str](), []

        async def outcome(number: int) -> str:
            try:
                async with self.post(self.proxy, number, "unsure", False) as response:
                    reply = await response.json()
            except aiohttp.ClientPayloadError:  # the proxy has broken off a reply that the upstream did
                return "errors"
            except aiohttp.ClientError:
                return "lost_or_crossed"
            own = response.status == 200 and reply["id"] == str(number)
            return "served" if own else "errors" if response.status == 502 else "lost_or_crossed"

        async def client() -> None:
            for number in numbers:
                if number % (requests // 5) == requests // 10:
                    os.kill(self.pid, signal.SIGHUP)
                    memory.append(self.resident_mib())
                if number == requests // 2 + 1:
                    await asyncio.to_thread(restart)
                while (found := await outcome(number)) == "errors":
                    counts[found] += 1
                    await asyncio.sleep(0.5)
                counts[found] += 1

        await asyncio.gather(*(client() for _ in range(clients)))
        return {"lost_or_crossed": 0, **counts, "mib_at_each_fifth": memory}

    async def added(self, habit: str, count: int, *, cold: bool = False) -> dict[str, float]:
        """Through the proxy, less the same request sent straight, less the upstream's time on readings.

        In an agent's loop the proxy has just read the checkpoint before. If `cold`, it never has.
        """

        async def timed(url: str, number: int) -> float:
            before, start = (await self.state())["microseconds"], time.perf_counter()
            async with self.post(url, number, habit, False) as response:
                await response.read()
            elapsed = time.perf_counter() - start
            return 1e3 * elapsed - ((await self.state())["microseconds"] - before) / 1e3

        numbers = range(10**6, 10**6 + count) if cold else [0] * count
        added = [await timed(self.proxy, number) - await timed(self.direct, number) for number in numbers]
        return {"median_ms": round(median(added), 2), "p95_ms": round(quantiles(added, n=20)[-1], 2)}

    async def faults(self, habit: str, count: int) -> dict[str, Any]:
        async def one(number: int) -> bool:
            async with self.post(self.proxy, number, habit, True) as response:
                try:
                    await (response.read() if habit == "dies" else response.content.readline())
                except aiohttp.ClientPayloadError:
                    return True
                response.close()
                return False

        sockets, memory, broken = [], [], 0
        for _ in range(5):
            for _ in range(count // 100):
                broken += sum(await asyncio.gather(*map(one, range(20))))
            await asyncio.sleep(0.5)
            sockets.append(len(list(Path(f"/proc/{self.pid}/fd").iterdir())))
            memory.append(self.resident_mib())
        async with self.session.get(f"{self.proxy}/metrics") as response:
            (in_flight,) = re.findall(r"^veg_gate_in_flight (\S+)", await response.text(), re.MULTILINE)
        left = float(in_flight) + (await self.state())["streams"]
        return {
            "seen_as_errors": broken,
            "left_open": left,
            "open_files": sockets,
            "mib_at_each_fifth": memory,
        }

    async def state(self) -> Counter[str]:
        async with self.session.get(f"{self.direct}/state") as response:
            return Counter(await response.json())

    def resident_mib(self) -> float:
        return round(
            int(re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text())[0]) / 1024, 1
        )


async def measure(
    direct: str, proxy: str, pid: int, clients: int, requests: int, restart: Callable[[], None]
) -> dict[str, Any]:
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        bench = Bench(session, direct, proxy, pid)
        results: dict[str, Any] = {"request_bytes": bench.use_image(160)}
        results["load"] = await bench.load(clients, requests)
        results["changes"] = await bench.changes(clients, requests, restart)
        results["added"] = {
            "passed": await bench.added("unsure", 300),
            "answered": await bench.added("sure", 300),
        }
        results["added_cold"] = await bench.added("unsure", 300, cold=True)
        results["upstream_dies"] = await bench.faults("dies", 500)
        results["client_hangs_up"] = await bench.faults("endless", 500)
        results["added_by_request_bytes"] = {
            bench.use_image(side): await bench.added("unsure", 60) for side in (512, 1600)
        }
    return results


def missed(results: dict[str, Any]) -> Iterator[str]:
    if results["load"]["lost_or_crossed"] or results["changes"]["lost_or_crossed"]:
        yield "replies were lost or crossed"
    if max(each["median_ms"] for each in results["added"].values()) >= ADDED_MS:
        yield f"it adds {ADDED_MS} ms or more"
    if results["upstream_dies"]["seen_as_errors"] != 500:
        yield "a broken stream ended cleanly"
    for name in ("load", "changes", "upstream_dies", "client_hangs_up"):
        own = results[name]
        files, memory = own.get("open_files", [0]), own["mib_at_each_fifth"]
        if own.get("left_open") or files[-1] > files[0] or memory[-1] > memory[0] + GROWTH_MIB:
            yield f"{name} leaks"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--be-the-upstream", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.be_the_upstream is not None:
        asyncio.run(upstream(args.be_the_upstream))
    with tempfile.TemporaryDirectory() as name:
        write_gate(folder := Path(name))
        serve = [Path(sys.executable).with_name("veg-rl"), "gate", "serve", "--gate", folder, "--port", 0]
        be_upstream = folder / "upstream.log", sys.executable, __file__, "--be-the-upstream"
        with ExitStack() as server:
            direct, _ = server.enter_context(running(*be_upstream, 0))

            def restart() -> None:
                server.close()
                server.enter_context(running(*be_upstream, direct.rpartition(":")[2]))

            with running(folder / "proxy.log", *serve, "--base-url", direct) as (proxy, pid):
                results = asyncio.run(measure(direct, proxy, pid, args.clients, args.requests, restart))
    results["missed"] = list(missed(results))
    print(json.dumps(results, indent=2))
    return bool(results["missed"])


if __name__ == "__main__":
    raise SystemExit(main())
