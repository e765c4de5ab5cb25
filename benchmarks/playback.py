"""Play a real model's recorded turns back through `veg-rl audit`, and compare with its harness's scores.

    git clone https://github.com/TrerZy/Deepeyes_replication
    python benchmarks/playback.py Deepeyes_replication/results/Vstar_result/deepeyes/*_acc.jsonl

Each row has `question`, the conversation as `pred_output` or `messages`, the gold option's text as `answer`,
and the harness's own verdict as `acc`. Images are blanks, so only the reading of turns is measured.
"""

import json
import re
import subprocess
import sys
import threading
from argparse import ArgumentParser, RawDescriptionHelpFormatter
from collections.abc import Sequence
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from PIL import Image

from veg_rl.agent import load_dialect
from veg_rl.agent.dialect import Dialect
from veg_rl.audit.store.folder import Run

Row = dict[str, Any]

_MARK = re.compile(r"\[row (\d+)\]")
_LONG = 6000  # characters: about 2,048 tokens of such text
_BLANK_TAIL = 200


def _text(message: Row) -> str:
    content = message["content"] or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _said(row: Row, role: str) -> list[str]:
    return [
        _text(message) for message in row.get("pred_output") or row["messages"] if message["role"] == role
    ]


def _item(index: int, row: Row) -> Row:
    options = re.findall(r"^[A-Z]\. (.*)$", _said(row, "user")[0], re.MULTILINE)
    question = f"{row['question']} [row {index}]"
    return {"id": str(index), "image": "blank.png", "question": question, "options": options} | {
        "answer": row["answer"]
    }


def _reply(rows: Sequence[Row], dialect: Dialect, messages: Sequence[Row]) -> Row:
    """A recording has no finish reasons. A turn was cut if it is that long, or ends in a blank tail."""
    marked = _MARK.search("".join(map(_text, messages)))
    turns = _said(rows[int(marked[1])], "assistant") if marked else ["A"]
    turn = sum(message["role"] == "assistant" for message in messages)
    text = turns[min(turn, len(turns) - 1)]
    if turn >= len(turns):  # the harness took an answer that followed a call, and so asked for no more
        text = "".join(text.rpartition(dialect.answer.prefix)[1:]) if dialect.answer.prefix in text else ""
    cut = len(text) > _LONG or len(text) - len(text.rstrip()) > _BLANK_TAIL
    return {"choices": [{"message": {"content": text}, "finish_reason": "length" if cut else "stop"}]}


def play_back(rows: Sequence[Row], name: str, size: Sequence[int], folder: Path) -> Run:
    dialect = load_dialect(name)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            reply = json.dumps(_reply(rows, dialect, body["messages"])).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

        def log_message(self, *_: Any) -> None:
            pass

    Image.new("RGB", (size[0], size[1])).save(folder / "blank.png")
    items = folder / "items.jsonl"
    items.write_text("".join(json.dumps(_item(index, row)) + "\n" for index, row in enumerate(rows)))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        flags = ["--model", "recorded", "--base-url", f"http://127.0.0.1:{server.server_port}/v1"]
        flags += ["--dialect", name, "--data", str(items), "--out", str(folder / "run")]
        flags += ["--levels", "policy", "--concurrency", "2"]
        flags += ["--no-shuffle-options"]  # the recorded answers name the letters that the model saw
        command = [str(Path(sys.executable).with_name("veg-rl")), "audit", *flags]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        server.shutdown()
    return Run.open(folder / "run")


def main() -> None:
    parser = ArgumentParser(description=__doc__, formatter_class=RawDescriptionHelpFormatter)
    parser.add_argument("files", metavar="JSONL", nargs="+", type=Path)
    parser.add_argument("--dialect", default="deepeyes")
    parser.add_argument("--size", nargs=2, type=int, default=(3000, 3000), help="it must hold every box")
    args = parser.parse_args()
    rows = [json.loads(line) for file in args.files for line in file.read_text("utf-8").splitlines()]
    with TemporaryDirectory() as folder:
        run = play_back(rows, args.dialect, args.size, Path(folder))

    theirs = {record.sample.id: rows[int(record.sample.id)]["acc"] for record in run.records}
    paths = {record.sample.id: record.arms["tool"].trajectory for record in run.records}
    ours = {record.sample.id: record.correct("tool") for record in run.records}
    differing = [name for name in ours if ours[name] != theirs[name]]
    for name in differing:
        print(
            f"Row {name}: {ours[name]} against {theirs[name]:g}, after {paths[name].turns[-1].text[-160:]!r}"
        )
    calls = [call for path in paths.values() for call in path.calls]
    print(
        f"Of {len(rows)} items, {len(run.failures)} failed. veg-rl scores {sum(ours.values())} and the "
        f"harness {sum(theirs.values()):g}, and they disagree on {len(differing)}. "
        f"Of {len(calls)} calls, {sum(call.malformed for call in calls)} are malformed."
    )


if __name__ == "__main__":
    main()
