"""The scores that DocVQA, TextVQA and ChartQA give a free-text answer, from 0 to 1.

Each follows its benchmark's scoring code, oddities included, so that its figures can stand beside theirs.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from statistics import fmean
from typing import Literal

from rapidfuzz.distance import Levenshtein

Metric = Literal["anls", "vqa", "relaxed"]
ANNOTATORS = 4  # the fewest answers with which `vqa` can give a full score

_MARKS = ';/[]"{}()=+\\_-><@`!'
_NUMBERS = "zero one two three four five six seven eight nine ten"
_CONTRACTED = """
    ain't aren't can't could've couldn't couldn't've didn't doesn't don't hadn't hadn't've hasn't haven't he'd
    he'd've he's how'd how'll how's isn't it'd it'd've it'll ma'am mightn't mightn't've might've mustn't
    must've needn't not've o'clock oughtn't 'ow's'at shan't she'd've should've shouldn't shouldn't've
    somebody'd somebody'd've somebody'll somebody's someone'd someone'd've someone'll someone's something'd
    something'd've something'll that's there'd there'd've there're there's they'd they'd've they'll they're
    they've 'twas wasn't we'd've we've weren't what'll what're what's what've when's where'd where's where've
    who'd who'd've who'll who's who've why'll why're why's won't would've wouldn't wouldn't've y'all y'all'll
    y'all'd've you'd you'd've you'll you're you've"""
_SPELLINGS = {
    "none": "0",
    **{word: str(number) for number, word in enumerate(_NUMBERS.split())},
    # A contraction may lack any one of its apostrophes.
    **{own[:at] + own[at + 1 :]: own for own in _CONTRACTED.split() for at, c in enumerate(own) if c == "'"},
}


def _anls(answer: str, golds: Sequence[str]) -> float:
    """One minus the normalised edit distance to the nearest gold answer, and 0 if that is under a half."""

    def similarity(gold: str) -> float:
        edits = Levenshtein.distance(*(" ".join(text.lower().split()) for text in (answer, gold)))
        return 1 - edits / max(len(answer.upper()), len(gold.upper()), 1)

    best = max(map(similarity, golds))
    return best if best >= 0.5 else 0.0


def _vqa(answer: str, golds: Sequence[str]) -> float:
    """A third for each annotator who agrees, up to 1, averaged over leaving each annotator out."""
    said = _as_vqa_compares(answer)
    agree = [_as_vqa_compares(gold) == said for gold in golds]
    return fmean(min(1, (sum(agree) - left_out) / 3) for left_out in agree)


def _as_vqa_compares(text: str) -> str:
    text = re.sub("[\n\t]", " ", re.sub("[,?]", "", text.lower()).replace("'s", " 's")).strip()
    spaced = {ord(mark): "" if f"{mark} " in text or f" {mark}" in text else " " for mark in _MARKS}
    words = re.sub(r"\.(?!\d)", "", text.translate(spaced)).split()
    return " ".join(_SPELLINGS.get(word, word) for word in words if word not in ("a", "an", "the"))


def _relaxed(answer: str, golds: Sequence[str]) -> float:
    """A number within 5% of the gold one. Any other answer, and a gold 0, must be the same text."""

    def agrees(gold: str) -> bool:
        said, wanted = _number(answer), _number(gold)
        if said is None or not wanted:
            return answer.lower() == gold.lower()
        return abs(said - wanted) / abs(wanted) <= 0.05

    return float(any(map(agrees, golds)))


def _number(text: str) -> float | None:
    with suppress(ValueError):
        return float(text.rstrip("%")) / 100 if text.endswith("%") else float(text)
    return None


METRICS: dict[Metric, Callable[[str, Sequence[str]], float]] = {
    "anls": _anls,
    "vqa": _vqa,
    "relaxed": _relaxed,
}
