"""Items from FUNSD's scanned forms (Jaume, Ekenel and Thiran), to check the survey on other pages.

    python benchmarks/funsd.py FUNSD/testing_data items.jsonl [--forms N]

Each form is asked for the values of up to four keys. A value's published box only scores the survey.
"""

import argparse
import json
import random
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_QUESTIONS_A_FORM = 4


def rows(folder: Path, name: str) -> Iterator[dict[str, Any]]:
    """Keys that stand once on the form, and have one short value."""
    entries = {
        own["id"]: own for own in json.loads((folder / f"annotations/{name}.json").read_bytes())["form"]
    }
    keys = [own for own in entries.values() if own["label"] == "question" and own["text"].strip(" :")]
    counts = Counter(own["text"].strip(" :").casefold() for own in keys)
    for key in keys:
        text = key["text"].strip(" :")
        values = [
            entries[to] for at, to in key["linking"] if at == key["id"] and entries[to]["label"] == "answer"
        ]
        if counts[text.casefold()] == len(values) == 1 and 3 <= len(values[0]["text"]) <= 40:
            yield {
                "id": f"{name}-{key['id']}",
                "image": str((folder / f"images/{name}.png").resolve()),
                "question": f'What is filled in for "{text}" on this form?',
                "options": [],
                "answer": values[0]["text"],
                "boxes": [values[0]["box"]],
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--forms", type=int, help="a seeded sample of so many (default: all)")
    flags, rng = parser.parse_args(), random.Random(0)
    names = sorted(path.stem for path in flags.folder.glob("annotations/*.json"))
    with flags.out.open("w") as file:
        for name in rng.sample(names, flags.forms or len(names)):
            own = list(rows(flags.folder, name))
            file.writelines(
                json.dumps(row) + "\n" for row in rng.sample(own, min(len(own), _QUESTIONS_A_FORM))
            )


if __name__ == "__main__":
    main()
