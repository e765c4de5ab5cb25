"""Whole conversations in front of a real vLLM, with and without the gate's proxy.

    veg-rl merge-adapter runs/receipts/taught --out runs/starter
    veg-rl audit --model runs/starter --data runs/receipts/items/train.jsonl --levels step --out runs/audit
    veg-rl gate train runs/audit --budget 0.1 --out runs/gate
    VLLM_SERVER_DEV_MODE=1 vllm serve runs/starter --host 127.0.0.1 --dtype bfloat16 --block-size 32 \\
        --mm-processor-kwargs '{"do_image_splitting": false}'
    python benchmarks/served_gate.py runs/gate runs/receipts/items/test.jsonl

One agent, on the official `openai` client, asks each item both ways, and each way goes first in turn. The
server's caches are emptied before every conversation, which needs its development mode.
"""

import argparse
import json
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import httpx
import openai
from proxy import running
from shapes import show
from tqdm import tqdm

from veg_rl.agent import Dialect
from veg_rl.agent.rollout import rollout
from veg_rl.agent.tasks import run
from veg_rl.audit.figures.stats import difference, mean, ratio
from veg_rl.backends.remote.messages import chat_body
from veg_rl.backends.remote.pixels import json_chunks
from veg_rl.data import load_samples
from veg_rl.gating import Gate
from veg_rl.gating.fit.stops import saved
from veg_rl.gating.fit.training import refuse_seen
from veg_rl.nouns import Sample
from veg_rl.protocol import Completion, Generate


@dataclass
class Conversation:
    seconds: float = 0
    calls: int = 0
    correct: bool = False
    requests: list[tuple[float, str | None]] = field(default_factory=list)  # seconds, and the gate's decision

    @classmethod
    def of(cls, client: openai.OpenAI, model: str, dialect: Dialect, sample: Sample) -> Self:
        own = cls()

        def generate(requests: Sequence[Generate]) -> list[Completion]:
            (request,) = requests
            body, start = (
                json.loads(b"".join(json_chunks(chat_body(request.conversation)))),
                time.perf_counter(),
            )
            reply = client.chat.completions.with_raw_response.create(
                model=model,
                **body,
                temperature=0,
                max_tokens=request.max_tokens,
                stop=request.stop,
                extra_body={"include_stop_str_in_output": True},
            )
            own.requests.append((time.perf_counter() - start, reply.headers.get("x-veg-gate-decision")))
            (choice,) = reply.parse().choices
            return [Completion(choice.message.content.strip(), choice.finish_reason == "stop")]

        start = time.perf_counter()
        trajectory = run(None, rollout(dialect, sample.question, 0), {Generate: generate})
        seconds = time.perf_counter() - start
        return replace(
            own, seconds=seconds, calls=len(trajectory.calls), correct=sample.solved_by(trajectory)
        )


def figures(pairs: Sequence[tuple[str, Conversation, Conversation]]) -> dict[str, Any]:
    """Of each item's cluster, and its conversations with and without the gate."""
    passed = [
        (cluster, seconds, alone)
        for cluster, gated, plain in pairs
        for (seconds, decision), (alone, _) in zip(gated.requests, plain.requests, strict=False)
        if decision != "answer"
    ]
    return {
        "items": len(pairs),
        "decisions": dict(Counter(decision for _, gated, _ in pairs for _, decision in gated.requests)),
        **mean(((cluster, plain.seconds) for cluster, _, plain in pairs), seed=0).named(
            "seconds_with_no_gate"
        ),
        **saved((cluster, gated.calls, plain.calls) for cluster, gated, plain in pairs).named("calls_saved"),
        **saved((cluster, gated.seconds, plain.seconds) for cluster, gated, plain in pairs).named(
            "time_saved"
        ),
        **difference((cluster, a.correct - b.correct) for cluster, a, b in pairs).named("acc_change"),
        **ratio(passed).named("passed_over_no_proxy"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("gate", type=Path)
    parser.add_argument("items", type=Path)
    parser.add_argument("--base-url", default="http://127.0.0.1:8000")
    parser.add_argument("--limit", type=int, help="use the first so many items")
    flags = parser.parse_args()
    gate, samples = Gate.load(flags.gate), load_samples(flags.items)[: flags.limit]
    refuse_seen(gate, samples, str(flags.items))
    server = httpx.Client(base_url=flags.base_url, trust_env=False)
    model = server.get("/v1/models").json()["data"][0]["id"]

    def converse(client: openai.OpenAI, sample: Sample) -> Conversation:
        while not server.post("/reset_prefix_cache").raise_for_status().json()["success"]:
            time.sleep(0.1)  # a cancelled request still holds its blocks
        for cache in ("mm", "encoder"):
            server.post(f"/reset_{cache}_cache").raise_for_status()
        return Conversation.of(client, model, gate.dialect, sample)

    serve = [Path(sys.executable).with_name("veg-rl"), "gate", "serve", "--gate", flags.gate, "--port", 0]
    serve += ["--base-url", flags.base_url, "--model", model]
    with tempfile.TemporaryDirectory() as folder, running(Path(folder) / "log", *serve) as (proxy, _):
        clients = [openai.OpenAI(base_url=f"{url}/v1", api_key="EMPTY") for url in (proxy, flags.base_url)]
        pairs = []
        for index, sample in enumerate(tqdm([samples[-1], *samples])):  # the first only warms up
            found = {client: converse(client, sample) for client in clients[:: 1 if index % 2 else -1]}
            pairs.append((sample.unit, *map(found.get, clients)))
    show(figures(pairs[1:]), as_json=False)


if __name__ == "__main__":
    main()
