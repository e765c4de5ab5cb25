"""All that needs a GPU, in one JSON file: the GPU tests, bfloat16's noise, and both speed benchmarks.

    python benchmarks/gpu.py [--out FILE] [--shape 8b|quarter|sixteenth]

The 8B shape is meant for a card of 80 GB. Nothing is downloaded. A part that fails leaves the end of its
output in the file, and the others still run.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from shapes import DEVICE, QWENS, machine

ROOT = Path(__file__).parents[1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("runs/gpu.json"))
    parser.add_argument("--shape", choices=QWENS, default="8b")
    flags = parser.parse_args()
    if DEVICE != "cuda":
        parser.error("PyTorch finds no CUDA device, so every GPU test would be skipped")
    parts = {"tests": ["-m", "pytest", "-q", "-m", "gpu", "--tb", "line"]}
    for name in ("noise", "probe", "step"):
        parts[name] = [f"benchmarks/{name}.py", "--json", "--shape", flags.shape]

    # The trainer refuses a process that sees several GPUs.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    results: dict[str, object] = {"machine": machine()}
    failed = []
    flags.out.parent.mkdir(parents=True, exist_ok=True)
    for name, words in parts.items():
        print(f"Running {name}.", file=sys.stderr)
        done = subprocess.run([sys.executable, *words], cwd=ROOT, capture_output=True, text=True)
        if done.returncode or name == "tests":
            said = (done.stdout + done.stderr).splitlines()
            results[name] = {"exit_code": done.returncode, "output": said[-40:]}
        else:
            results[name] = json.loads(done.stdout)
        failed += [name] * bool(done.returncode)
        flags.out.write_text(json.dumps(results, indent=2) + "\n")
    print(f"Wrote {flags.out}.", f"These failed: {', '.join(failed)}." if failed else "All passed.")
    return bool(failed)


if __name__ == "__main__":
    raise SystemExit(main())
