"""Attention over the packed new tokens of many conversations, each attending only to its own prefix.

A slot of the KV cache holds one token's keys and values. A path lists one conversation's slots in order.
`_attend` is registered as a transformers attention function, so the model's own layers do the rest.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from veg_rl.backends.hf.shared.prefixes import Ints, common_length

_LARGE = 2**19  # a larger span gets an attention call of its own, with no mask
_CALL_ON_CPU, _CALL = 2**15, 2**19  # about the cost of one more call
_FETCH = 16  # gathering a key from the cache costs about as much as this many queries to it
_KEYS_A_CALL = 2**16
_LONG = 2**9  # in tokens; shorter paths save too little to be worth comparing
_NAME = "veg_rl_paths"
# cuDNN's kernel is left out: it builds a plan for each new shape, and shapes never repeat here.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_ALIGN = 16  # the GPU kernel would copy a mask whose length is not a multiple of this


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


class Store:
    """The KV cache: named tensors with one row per slot. It grows past `capacity` only if it must."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._tensors: dict[Hashable, torch.Tensor] = {}
        self._size = 0

    def __getitem__(self, name: Hashable) -> torch.Tensor:
        return self._tensors[name]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors.values())

    def reserve(self, slots: int) -> None:
        if slots > self._size:
            self._size = min(2 * slots, self._capacity) if slots <= self._capacity else slots + slots // 8

    def put(self, name: Hashable, slots: torch.Tensor, rows: torch.Tensor) -> None:
        old = self._tensors.get(name, rows[:0])
        if len(old) < self._size:
            self._tensors[name] = rows.new_empty(self._size, *rows.shape[1:])
            self._tensors[name][: len(old)] = old
        self._tensors[name].index_copy_(0, slots, rows)


class Pass:
    """One forward pass over the spans' new tokens, which are concatenated in the order given.

    With no `store`, a slot is a token's index in this pass, and the gradient flows through the keys too.
    """

    def __init__(self, spans: Sequence[Span], store: Store | None, device: torch.device) -> None:
        self.slots = torch.from_numpy(np.concatenate([path[-new:] for path, new in spans])).to(device)
        self._store = store
        firsts = np.cumsum([0, *(span.new for span in spans)])
        self._groups: list[_Merged | _Padded] = []
        results, done = np.empty(firsts[-1], np.int64), 0
        merged, padded = group_spans(spans, on_cpu=device.type == "cpu")
        for number, members in enumerate([*merged, *padded]):
            kind = _Merged if number < len(merged) else _Padded
            group = kind([spans[index] for index in members], firsts[members], device)
            self._groups.append(group)
            for index, width in zip(members, group.widths, strict=True):
                results[firsts[index] : firsts[index + 1]] = done + np.arange(spans[index].new)
                done += width
        self._results = torch.from_numpy(results).to(device)  # each token's index in the joined outputs

    def attend(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float | None
    ) -> torch.Tensor:
        """Tensors are [token, head, dimension]. Keys are stored first, as one span may extend another."""
        query, pairs = query.to(value.dtype), torch.stack([key.to(value.dtype), value], 1)
        if self._store is not None:
            self._store.put(layer, self.slots, pairs)
            pairs = self._store[layer]
        outputs = [group.attend(query, pairs, scale) for group in self._groups]
        return torch.cat(outputs).index_select(0, self._results)


class _Padded:
    """Spans of similar shape in one attention call, padded by repeating their last token."""

    def __init__(self, spans: Sequence[Span], firsts: Ints, device: torch.device) -> None:
        new = np.array([span.new for span in spans])[:, None]
        lengths = np.array([len(span.path) for span in spans])[:, None]
        self.widths = [int(new.max())] * len(spans)  # of each span's output
        self._masked = not is_large(spans[0])
        length = _aligned(int(lengths.max())) if self._masked else len(spans[0].path)
        steps = np.minimum(np.arange(self.widths[0]), new - 1)
        paths = np.stack([span.path.take(np.arange(length), mode="clip") for span in spans])
        self._queries = torch.from_numpy(firsts[:, None] + steps).to(device)
        self._paths = torch.from_numpy(paths).to(device)
        self._places = torch.from_numpy(lengths - new + steps).to(device)  # of each query, in its path
        self._mask: torch.Tensor | None = None

    def attend(self, query: torch.Tensor, stored: torch.Tensor, scale: float | None) -> torch.Tensor:
        query, key, value = _gather(query, self._queries, stored, self._paths)
        if not self._masked:
            key, value = (own.repeat_interleave(query.size(1) // own.size(1), 1) for own in (key, value))
            bias = causal_lower_right(query.size(2), key.size(2))
            return scaled_dot_product_attention(query, key, value, bias, scale=scale)[0].transpose(0, 1)
        if self._mask is None:
            ahead = torch.arange(key.size(2), device=key.device) > self._places[..., None]
            self._mask = _mask(ahead, query, key)
        return _under_mask(query, key, value, self._mask, scale)


class _Merged:
    """Spans with a long shared prefix as one sequence, so that its keys are fetched and read only once."""

    def __init__(self, spans: Sequence[Span], firsts: Ints, device: torch.device) -> None:
        self.widths = [span.new for span in spans]
        queries: list[int] = []
        seen: list[Ints] = []  # for each query, the columns of the keys that it attends to
        last = columns = slots = np.empty(0, np.int64)
        for (path, new), first in zip(spans, firsts, strict=True):
            shared = common_length(last, path)
            columns = np.concatenate([columns[:shared], len(slots) + np.arange(len(path) - shared)])
            last, slots = path, np.concatenate([slots, path[shared:]])
            queries += range(first, first + new)
            seen += [columns[: place + 1] for place in range(len(path) - new, len(path))]
        slots = slots.take(np.arange(_aligned(len(slots))), mode="clip")
        hidden = np.ones((len(queries), len(slots)), bool)
        for row, visible in zip(hidden, seen, strict=True):
            row[visible] = False
        self._queries = torch.tensor([queries], device=device)
        self._slots = torch.from_numpy(slots[None]).to(device)
        self._hidden = torch.from_numpy(hidden[None]).to(device)
        self._mask: torch.Tensor | None = None

    def attend(self, query: torch.Tensor, stored: torch.Tensor, scale: float | None) -> torch.Tensor:
        query, key, value = _gather(query, self._queries, stored, self._slots)
        if self._mask is None:
            self._mask = _mask(self._hidden, query, key)
        return _under_mask(query, key, value, self._mask, scale)


def _aligned(length: int) -> int:
    return -(-length // _ALIGN) * _ALIGN


def _gather(
    query: torch.Tensor, tokens: torch.Tensor, stored: torch.Tensor, slots: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The queries, keys and values of a batch of `tokens` and `slots`, each [row, head, token, dimension]."""
    query = torch.unflatten(query.index_select(0, tokens.flatten()), 0, tokens.shape)
    key, value = torch.unflatten(stored.index_select(0, slots.flatten()), 0, slots.shape).permute(
        2, 0, 3, 1, 4
    )
    return query.transpose(1, 2), key, value


def _mask(hidden: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    """From [row, query, key], for `_under_mask`."""
    hidden = hidden.repeat(1, query.size(1) // key.size(1), 1)[:, None]
    return torch.zeros_like(hidden, dtype=key.dtype).masked_fill_(hidden, -torch.inf)


def _under_mask(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor, scale: float | None
) -> torch.Tensor:
    """Query heads that share a KV head are folded into the token axis, so keys need no copies."""
    folded = query.reshape(*key.shape[:2], -1, query.size(3))
    output = scaled_dot_product_attention(folded, key, value, mask, scale=scale)
    return output.reshape(query.shape).transpose(1, 2).flatten(0, 1)


def _attend(
    module: Any, *inputs: torch.Tensor, along: Pass, scaling: float | None = None, **_: Any
) -> tuple[torch.Tensor, None]:
    query, key, value = (tensor[0].transpose(0, 1) for tensor in inputs[:3])  # the fourth is the mask
    return along.attend(module.layer_idx, query, key, value, scaling)[None], None


AttentionInterface.register(_NAME, _attend)


@contextmanager
def following_paths(decoder: Any) -> Iterator[None]:
    """Inside this context the decoder uses `_attend`, and takes a `Pass` as its keyword `along`."""
    own, decoder.config._attn_implementation = decoder.config._attn_implementation, _NAME
    try:
        with sdpa_kernel(_KERNELS):
            yield
    finally:
        decoder.config._attn_implementation = own


def follow_paths_when_recomputed(decoder: Any) -> None:
    """Gradient checkpointing runs each layer again in the backward pass, outside `following_paths`."""
    following = ExitStack()

    def enter(_: Any, __: Any, keywords: dict[str, Any]) -> None:
        if "along" in keywords and decoder.config._attn_implementation != _NAME:
            following.enter_context(following_paths(decoder))

    for module in decoder.modules():
        if "layer_idx" in vars(module):  # the attention itself, inside any checkpointing wrapper
            module.register_forward_pre_hook(enter, with_kwargs=True)
            module.register_forward_hook(lambda *_: following.close(), always_call=True)
