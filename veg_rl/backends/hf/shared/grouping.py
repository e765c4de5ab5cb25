"""Chooses which spans go into one attention call. Costs are counted in query-key pairs."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from veg_rl.backends.hf.shared.prefixes import Ints, common_length

_LARGE = 2**19  # a larger span gets an attention call of its own, with no mask
_CALL_ON_CPU, _CALL = 2**15, 2**19  # about the cost of one more call
_FETCH = 16  # gathering a key from the cache costs about as much as this many queries to it
_KEYS_A_CALL = 2**16
_LONG = 2**9  # in tokens; shorter paths save too little to be worth comparing


class Span(NamedTuple):
    path: Ints
    new: int  # how many of the path's last tokens this pass computes


class Grouping(NamedTuple):
    """The spans' indices, for each call."""

    merged: list[list[int]]  # over one copy of their shared keys; in an order that keeps siblings adjacent
    padded: list[list[int]]  # each over a copy of its own keys


def is_large(span: Span) -> bool:
    return span.new * len(span.path) > _LARGE


def group_spans(spans: Sequence[Span], *, on_cpu: bool) -> Grouping:
    call = _CALL_ON_CPU if on_cpu else _CALL
    small = {index: span for index, span in enumerate(spans) if not is_large(span)}
    large = [[index] for index in range(len(spans)) if index not in small]
    merged = [members for members, saving in _siblings(small) if saving > call]
    for index in (index for members in merged for index in members):
        del small[index]
    return Grouping(merged, [*large, *_of_like_shape(small, call)])


def _siblings(spans: Mapping[int, Span]) -> Iterator[tuple[list[int], int]]:
    """Runs of spans that are cheaper over one copy of their keys, and by how much.

    Every query then meets every key of the run, so it pays when they are few and most keys are shared:
    in sampling, and in readings.
    """
    members: list[int] = []
    keys = queries = saving = 0
    long = (index for index, span in spans.items() if len(span.path) >= _LONG)
    for index in sorted(long, key=lambda index: spans[index].path.tobytes()):
        path, new = spans[index]
        own = len(path) - (common_length(spans[members[-1]].path, path) if members else 0)
        more = (keys + own) * (queries + new + _FETCH) - keys * (queries + _FETCH)
        saved = len(path) * (new + _FETCH) - more
        if members and (saved <= 0 or keys + own > _KEYS_A_CALL):
            yield members, saving
            members, keys, queries, saving, own, saved = [], 0, 0, 0, len(path), 0
        members.append(index)
        keys, queries, saving = keys + own, queries + new, saving + saved
    if members:
        yield members, saving


def _of_like_shape(spans: Mapping[int, Span], call: int) -> Iterator[list[int]]:
    """Runs of spans whose padding costs less than one more call."""
    members: list[int] = []
    longest = needed = 0
    for width, length, index in sorted((s.new + _FETCH, len(s.path), index) for index, s in spans.items()):
        keys = (len(members) + 1) * max(longest, length)
        if members and (keys > _KEYS_A_CALL or keys * width - needed - width * length > call):
            yield members
            members, longest, needed = [], 0, 0
        members.append(index)
        longest, needed = max(longest, length), needed + width * length
    if members:
        yield members
