"""Shuffles an item's options without changing what any of them means."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from string import ascii_uppercase

from veg_rl.nouns import Question, Sample
from veg_rl.seeds import seed_for

_ENOUGH, _NEARLY_ALL = 10, 0.9
# "Above" alone is an ordinary answer to a question about a picture.
_POINTS = re.compile(
    r"\b(the|of) (above|below|foregoing|preceding|previous (options|answers|choices))\b"
    r"|\b(options?|answers?|choices?) (listed )?(above|below)\b|^(all|none) above\W*$"
    r"|以上(都|均|皆|选项|答案)",
    re.IGNORECASE,
)
_CATCH_ALL = re.compile(
    r"^(all|none|neither|both) of (these|them|those|the (other|option|answer|choice))"
    r"|\bimage (does not|doesn.t) feature\b",
    re.IGNORECASE,
)
_JOINING = re.compile(
    r"\b(both|and|or|n?either|nor|only|but|not|all|of|except|same|as|is|are|options?|answers?|choices?"
    r"|correct|right|true|wrong|false|incorrect)\b|\W",
    re.IGNORECASE,
)


def shuffle_options(sample: Sample, seed: int) -> Sample:
    """The options in an order drawn from the seed and the item's id, with the gold letter following."""
    if sample.free_text:
        return sample
    options = sample.question.options
    order = list(range(len(options)))
    for places in _interchangeable(sample):
        drawn = sorted(places, key=lambda place: seed_for(seed, sample.id, "options", place))
        for place, source in zip(places, drawn, strict=True):
            order[place] = source
    question = replace(sample.question, options=tuple(options[source] for source in order))
    return replace(sample, question=question, answer=question.letters[order.index(sample.gold)])


def usual_letter(samples: Sequence[Sample]) -> tuple[str, int, int] | None:
    """The gold letter of nearly all the items with options, if there is one: with its count, and theirs."""
    letters = Counter(sample.answer for sample in samples if not sample.free_text)
    for letter, count in letters.most_common(1):
        if letters.total() >= _ENOUGH and count >= _NEARLY_ALL * letters.total():
            return letter, count, letters.total()
    return None


def named_by(option: str, letters: Sequence[str]) -> set[str]:
    """The letters of the options that this one names, as `Both A and B` does and `Gate A` does not."""
    rest = _JOINING.sub(" ", option).upper().split()
    return set(rest) if set(rest) <= set(letters) and len(option.strip()) > 1 else set()


def refers_to_others(question: Question) -> bool:
    """Whether some option means nothing alone, as `None of the above` does, or a mark in the picture."""
    options, letters = question.options, question.letters
    return options == letters or any(named_by(own, letters) or _POINTS.search(own) for own in options)


def _interchangeable(sample: Sample) -> list[list[int]]:
    """The blocks of positions whose options can be swapped. Nothing crosses a `None of the above`."""
    options, letters = sample.question.options, sample.question.letters
    if options == letters:  # they stand for marks in the picture
        return []
    if (
        sample.category == "Perception/OCR"
    ):  # TreeBench prints these options, with their letters, in the image
        return []
    fixed = set()
    for place, option in enumerate(options):
        if named := named_by(option, letters):
            fixed |= {place, *map(ascii_uppercase.index, named)}
    # MME-RealWorld's E says that the rest are wrong, in many wordings.
    realworld = len(options) == 5 and (sample.category or "").startswith(("Perception/", "Reasoning/"))
    if realworld or _CATCH_ALL.search(options[-1]):
        fixed.add(len(options) - 1)

    blocks: list[list[int]] = [[]]
    for place, option in enumerate(options):
        if _POINTS.search(option):
            blocks.append([])
        elif place not in fixed:
            blocks[-1].append(place)
    return blocks
