"""Forward passes with a prefix cache: each distinct prefix is computed once and reused by later rows.

A reading computes only its answer prefix, a counterfactual only its crop, and a turn only its observation.
"""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from cachetools import LRUCache

from veg_rl.backends.hf.passes import batches
from veg_rl.backends.hf.sampling import RowLimits, SeededSampler
from veg_rl.backends.hf.shared.attention import Pass, Span, Store, following_paths
from veg_rl.backends.hf.shared.layout import Layout
from veg_rl.backends.hf.shared.prefixes import Ints, PrefixTree
from veg_rl.backends.hf.vision import ImageInputs
from veg_rl.backends.tokens.encoding import Encoded, Encoder
from veg_rl.images import View

_TOKENS_A_ROW = 512  # a pass takes up to this many new tokens, times the batch size
_CPU_ELEMENTS = 2**19  # of a pass's hidden states; a larger pass falls out of the processor's cache
_LOGITS_AT_ONCE = 64  # rows
_STATES = "final"  # the store's key for final hidden states; a layer's keys and values are under its index


class _Row(NamedTuple):
    encoded: Encoded
    keys: Ints  # the token ids, with each image's tokens replaced by a negative number unique to the view


class SharedPasses:
    """Valid for one set of weights. The cache exceeds `cache_bytes` only if the current rows need more."""

    def __init__(
        self, model: Any, encoder: Encoder, images: ImageInputs, batch_size: int, cache_bytes: int
    ) -> None:
        self._model = model
        self._decoder = model.get_decoder()
        self._device = model.device
        self._images = images
        self._layout = Layout(model, encoder)
        self._pass_tokens = batch_size * _TOKENS_A_ROW
        if self._device.type == "cpu":
            width = model.config.get_text_config().hidden_size
            self._pass_tokens = min(self._pass_tokens, max(_CPU_ELEMENTS // width, _TOKENS_A_ROW))
        capacity = cache_bytes // _bytes_a_token(model)
        self._tree, self.store = PrefixTree(capacity), Store(capacity)
        self._names: LRUCache[View, int] = LRUCache(2**14)
        self._unused_names = itertools.count(-1, -1)

    def logits(self, keep: dict[Encoded, int]) -> Iterator[tuple[list[Encoded], torch.Tensor]]:
        waiting = self._in_order(list(keep))
        while waiting:
            self._tree.release()
            paths = self._advance(waiting, within_capacity=True)
            for rows in batches(list(paths), _LOGITS_AT_ONCE, keep.__getitem__):
                last = np.arange(-keep[rows[-1]], 0)
                slots = np.stack([paths[row][np.maximum(last, -keep[row])] for row in rows])
                distinct, back = np.unique(slots, return_inverse=True)
                yield rows, self._head(distinct)[torch.from_numpy(back.reshape(slots.shape))]

    def sample(self, prompts: list[Encoded], sampler: SeededSampler, limits: RowLimits) -> list[list[int]]:
        self._tree.release()
        waiting = self._in_order(prompts)
        keys = {row.encoded: row.keys for row in waiting}
        filled: dict[Encoded, Ints] = {}
        while waiting:
            filled |= self._advance(waiting, within_capacity=False)
        paths = [filled[prompt] for prompt in prompts]
        ends = np.stack([self._layout.positions(prompt)[:, -1] for prompt in prompts], 1)

        live = list(range(len(prompts)))
        said = torch.empty(len(prompts), 0, dtype=torch.long, device=self._device)
        logits = self._head(np.array([path[-1:] for path in paths]))[:, 0].float()
        with self._forgetting_on_error():
            while True:
                said = torch.cat([said, sampler(said, logits).argmax(-1, keepdim=True)], 1)
                ended = limits(said).tolist()
                if not (live := [index for index in live if not ended[index]]):
                    break
                slots = self._tree.take(len(live))
                for index, slot in zip(live, slots, strict=True):
                    paths[index] = np.append(paths[index], slot)
                embeddings = self._model.get_input_embeddings()(said[live, -1])
                self._run([Span(paths[i], 1) for i in live], embeddings, ends[:, live] + said.size(1))
                logits[live] = self._head(slots[:, None])[:, 0].float()

            replies: list[list[int]] = said.tolist()
            for prompt, path, reply in zip(prompts, paths, replies, strict=True):
                self._tree.add(np.append(keys[prompt], reply)[: len(path)], path)
        return replies

    def _in_order(self, rows: Sequence[Encoded]) -> deque[_Row]:
        """Sort rows by prefix, so that even a small cache computes a shared prefix only once."""
        keyed = []
        for row in dict.fromkeys(rows):
            keys = np.array(row.ids)
            for view, places in zip(row.views, self._layout.images(keys, row.views), strict=True):
                keys[places] = self._names.setdefault(view, next(self._unused_names))
            keyed.append(_Row(row, keys))
        return deque(sorted(keyed, key=lambda row: row.keys.tobytes()))

    def _advance(self, waiting: deque[_Row], *, within_capacity: bool) -> dict[Encoded, Ints]:
        """Take as many rows as fit in one pass, compute their uncached tokens, and return their paths."""
        self._images.prepare(view for row in waiting for view in row.encoded.views)
        paths: dict[Encoded, Ints] = {}
        tree, fresh, tokens = self._tree, [], 0
        with self._forgetting_on_error():
            while waiting:
                row = waiting[0]
                known = tree.match(row.keys)
                new = len(row.keys) - len(known)
                too_long = tokens and tokens + new > self._pass_tokens
                if too_long or (paths and within_capacity and tree.held + new > tree.capacity):
                    break
                path = paths[row.encoded] = np.concatenate([known, tree.take(new)])
                if new:
                    tree.add(row.keys, path)
                    fresh.append((row.encoded, Span(path, new)))
                tokens += new
                waiting.popleft()
            if fresh:
                self._compute(fresh, waiting)
        return paths

    def _compute(self, fresh: Sequence[tuple[Encoded, Span]], later: Sequence[_Row]) -> None:
        views: list[View] = []
        for row, span in fresh:
            # Rows that share an image's first token share its view, so no image is partly cached.
            places = self._layout.images(np.array(row.ids), row.views)
            views += [v for v, at in zip(row.views, places, strict=True) if at[0] >= len(row.ids) - span.new]
        ids = torch.tensor([token for row, span in fresh for token in row.ids[-span.new :]]).to(self._device)
        positions = np.concatenate([self._layout.positions(row)[:, -span.new :] for row, span in fresh], 1)
        embeddings, more = self._model.get_input_embeddings()(ids), {}
        if views:
            features, *deepstack = self._images.levels(views)
            visual = ids == self._layout.image_token
            embeddings = embeddings.masked_scatter(visual[:, None], features.to(embeddings.dtype))
            if deepstack:
                more = {"visual_pos_masks": visual[None], "deepstack_visual_embeds": deepstack}
        self._images.prepare(view for row in later for view in row.encoded.views)
        self._run([span for _, span in fresh], embeddings, positions, **more)

    def _run(self, spans: Sequence[Span], embeddings: torch.Tensor, positions: Ints, **more: Any) -> None:
        self.store.reserve(self._tree.size)
        along = Pass(spans, self.store, self._device)
        more["position_ids"] = self._layout.as_input(positions[:, None]).to(self._device)
        with following_paths(self._decoder):
            output = self._decoder(inputs_embeds=embeddings[None], use_cache=False, along=along, **more)
        self.store.put(_STATES, along.slots, output.last_hidden_state[0])

    def _head(self, slots: Ints) -> torch.Tensor:
        states = self.store[_STATES][torch.from_numpy(slots).to(self._device)]
        logits: torch.Tensor = self._model.get_output_embeddings()(states)
        return logits

    @contextmanager
    def _forgetting_on_error(self) -> Iterator[None]:
        """Reset the tree on an error: tokens are added to it before their keys and values are computed."""
        try:
            yield
        except BaseException:
            self._tree = PrefixTree(self._tree.capacity)
            raise


def working_dtype(model: Any) -> torch.dtype:
    kind = model.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else model.dtype


def _bytes_a_token(model: Any) -> int:
    text = model.config.get_text_config()
    head = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    pairs = 2 * text.num_hidden_layers * text.num_key_value_heads * head
    return int(pairs * working_dtype(model).itemsize + text.hidden_size * model.dtype.itemsize)
