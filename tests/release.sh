#!/usr/bin/env bash
# Install the last commit as a user would, outside the checkout, and run the demo and the other commands.
# usage: release.sh wheel|git [SEED] [FOLDER]     A folder that is given is kept.
set -euo pipefail
source=git+file://$(cd "$(dirname "$0")/.." && pwd)
folder=${3:-$(mktemp -d)}
[[ -n ${3:-} ]] || trap 'rm -rf "$folder"' EXIT
mkdir -p "$folder" && cd "$folder"

if [[ ! -x env/bin/veg-rl ]]; then
    "${PYTHON:-python3}" -m venv env
    if [[ $1 == wheel ]]; then
        env/bin/pip wheel --quiet --no-deps "$source"
        source=$(echo ./veg_rl-*.whl)
    fi
    env/bin/pip install --quiet "$source"
fi
PATH=$PWD/env/bin:$PATH

time veg-rl --help >/dev/null
time veg-rl demo --out demo --seed "${2:-0}"
for shard in 0 1; do
    veg-rl audit --model demo/trained --data demo/test.jsonl --limit 40 --shard $shard/2 --out "shard-$shard" >/dev/null
done
veg-rl merge shard-0 shard-1 --out audit | tail -n 12
veg-rl export audit >/dev/null
ls demo/compare.html audit/report.html audit/export/groups.svg
