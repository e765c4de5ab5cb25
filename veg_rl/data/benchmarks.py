"""The published benchmarks, and how each one scores itself."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean

from veg_rl.errors import InputError
from veg_rl.metrics import Metric
from veg_rl.nouns import Sample

Results = Sequence[tuple[Sample, float]]

VSTAR_CATEGORIES = ("direct_attributes", "relative_position")
VISUALPROBE_LEVELS = ("easy", "medium", "hard")


def benchmark_score(name: str, results: Sequence[tuple[Sample, float | None]]) -> dict[str, float]:
    """The benchmark's headline under `score`, then its other figures, from each item's credit in [0, 1].

    A credit of None or NaN is missing. A figure with no item behind it is left out, even `score`.
    """
    if name not in _SCORES:
        raise InputError(f"unknown benchmark {name!r}; choose from {', '.join(BENCHMARKS)}")
    known = [(sample, credit) for sample, credit in results if credit is not None and not math.isnan(credit)]
    return _SCORES[name](known) if known else {}


def _accuracy(results: Results) -> float:
    return fmean(credit for _, credit in results)


def _split(results: Results, key: Callable[[Sample], str | None]) -> dict[str, Results]:
    parts = defaultdict(list)
    for sample, credit in results:
        if name := key(sample):
            parts[name].append((sample, credit))
    return dict(sorted(parts.items()))


def _by_category(results: Results, figure: Callable[[Results], float] = _accuracy) -> dict[str, float]:
    parts = _split(results, lambda sample: sample.category)
    return {"score": figure(results)} | {k: figure(part) for k, part in parts.items() if k != "score"}


def _hrbench(results: Results) -> dict[str, float]:
    """The mean accuracy over option orders. A question need not be right in all four."""

    def over_orders(part: Results) -> float:
        return fmean(map(_accuracy, _split(part, lambda sample: sample.subcategory or "only").values()))

    return _by_category(results, over_orders)


def _mme_realworld(results: Results) -> dict[str, float]:
    """A category is `task/domain`. Avg-C is the unweighted mean over the domains of one task."""
    figures = _by_category(results)
    for task, part in _split(results, lambda sample: (sample.category or "").rpartition("/")[0]).items():
        domains = _split(part, lambda sample: sample.category)
        figures |= {task: _accuracy(part), f"{task}/Avg-C": fmean(map(_accuracy, domains.values()))}
    return {"score": figures.pop("score")} | dict(sorted(figures.items()))


_SCORES: dict[str, Callable[[Results], dict[str, float]]] = {
    "vstar": _by_category,
    "hrbench-4k": _hrbench,
    "hrbench-8k": _hrbench,
    "visualprobe": _by_category,
    "mme-realworld-lite": _mme_realworld,
    "zoombench": _by_category,
    "treebench": _by_category,
    "docvqa": _by_category,
    "textvqa": _by_category,
    "chartqa": _by_category,
}
METRIC_OF: dict[str | None, Metric] = {"docvqa": "anls", "textvqa": "vqa", "chartqa": "relaxed"}
BENCHMARKS = tuple(_SCORES)
