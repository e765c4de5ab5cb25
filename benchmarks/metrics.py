"""Hold each metric against lmms-eval's scoring code, on generated answers.

git clone https://github.com/EvolvingLMMs-Lab/lmms-eval
python benchmarks/metrics.py lmms-eval
"""

import argparse
import ast
import random
import re
import statistics
from pathlib import Path
from typing import Any

from veg_rl.metrics import METRICS

NUMBERS = (
    "0 0.0 1 2 two Ten none 12.5 12.50 13.1 11.9 -3 1,000 1000 1e3 50% 0.5 0.52 .5 5. 100 105 95 nan inf"
)
WORDS = (
    "the a An coca-cola Coca Cola St. U.S.A. men's mens it's its Straße 3:15 $5 (x) a/b yes, no? x_y 北京 \t"
)


def definitions(root: Path) -> dict[str, Any]:
    """Only the scoring functions, because their modules import the whole of lmms-eval."""
    wanted = {
        "api/metrics.py": {"anls", "levenshtein_distance"},
        "tasks/_task_utils/vqa_eval_metric.py": {"EvalAIAnswerProcessor"},
        "tasks/textvqa/utils.py": {"textvqa_process_results"},
        "tasks/chartqa/utils.py": {"relaxed_correctness"},
    }
    found: dict[str, Any] = {"re": re, "statistics": statistics}
    found["register_metric"] = lambda **_: lambda function: function
    for file, names in wanted.items():
        module = ast.parse((root / "lmms_eval" / file).read_text(encoding="utf-8"))
        module.body = [node for node in module.body if getattr(node, "name", None) in names]
        exec(compile(module, file, "exec"), found)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--answers", type=int, default=20_000)
    args = parser.parse_args()
    theirs, rng = definitions(args.checkout), random.Random(0)
    contractions = list(theirs["EvalAIAnswerProcessor"].CONTRACTIONS.items())

    def variants() -> list[str]:
        """Answers that are near each other, as an annotator's and a model's are."""
        if rng.random() < 0.3:
            return rng.choices(NUMBERS.split(), k=4)
        words = rng.choices([*WORDS.split(" "), *NUMBERS.split()], k=rng.randint(1, 3))
        bare, spelt = (" ".join([*words, each]).strip() for each in rng.choice(contractions))
        at = rng.randrange(len(bare))
        return [bare, spelt, bare.upper() + ".", bare[:at] + rng.choice("-, x'!") + bare[at:]]

    def vqa(answer: str, golds: list[str]) -> Any:
        return theirs["textvqa_process_results"]({"answers": golds, "question_id": 0}, [answer])[
            "exact_match"
        ]

    references = {
        "anls": (2, lambda answer, golds: theirs["anls"](golds, [answer])["anls"]),
        "vqa": (10, vqa),
        "relaxed": (1, lambda answer, golds: theirs["relaxed_correctness"](answer, golds[0])),
    }
    for name, score in METRICS.items():
        (count, reference), differ, scores = references[name], 0, []
        for _ in range(args.answers):
            answer, *golds = rng.choices(variants() + variants(), k=1 + count)
            scores.append(score(answer, golds))
            differ += abs(scores[-1] - reference(answer, golds)) > 1e-12
        print(f"{name}: {differ} of {args.answers} differ; the mean score is {statistics.fmean(scores):.3f}")


if __name__ == "__main__":
    main()
