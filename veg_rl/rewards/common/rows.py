"""Lays token sequences out for the training forward pass, so that a shared prefix is computed once."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from veg_rl.backends.hf.shared.attention import Pass, Span, following_paths
from veg_rl.backends.hf.shared.layout import Layout
from veg_rl.backends.hf.shared.prefixes import Ints, common_length
from veg_rl.backends.tokens.encoding import Encoded, Encoder
from veg_rl.images import View

_Inputs = AbstractContextManager[dict[str, torch.Tensor]]


class Rows(ABC):
    views: list[View]  # in the order in which the model meets them
    _places: dict[int, tuple[int, Ints]]  # each sequence's row and columns

    def __init__(self, sequences: Sequence[Encoded], encoder: Encoder) -> None:
        self._sequences, self._encoder = sequences, encoder

    def run(
        self,
        model: Callable[..., Any],
        bare: Any,
        wanted: Sequence[Sequence[int]],
        arguments: Mapping[str, Any],
        device: torch.device,
    ) -> Any:
        """The output of TRL's fused head, in one row: each sequence's `wanted` tokens, one after another.

        `bare` is the model without its wrappers. `arguments` must hold the pixels or features of `views`.
        """
        targets = []
        for index, tokens in enumerate(wanted):
            row, columns = self._places[index]
            targets += [(row, columns[token - 1], self._sequences[index].ids[token]) for token in tokens]
        # Sequences that share a prefix share its targets, and the head is wide, so each is computed once.
        distinct, back = torch.unique(torch.tensor(targets), dim=0, return_inverse=True)
        *predicting, labels = distinct.T.contiguous().to(device)

        # The token before a fork has several labels, so gather one hidden state for each label.
        def keep_wanted(_: torch.nn.Module, __: Any, output: Any) -> None:
            states = output.last_hidden_state
            output.last_hidden_state = states[tuple(at.to(states.device) for at in predicting)][None]

        with bare.base_model.register_forward_hook(keep_wanted), self._inputs(bare, device) as inputs:
            inputs = {key: tensor.to(device) for key, tensor in inputs.items()}
            output = model(**inputs, **arguments, shift_labels=labels[None], fused_lm_head=True)
        for name in output.keys() & {"log_probs", "entropy"}:
            output[name] = output[name].index_select(1, back.to(output[name].device))
        return output

    @abstractmethod
    def _inputs(self, bare: Any, device: torch.device) -> _Inputs: ...


class SeparateRows(Rows):
    """A row for each sequence. The width is rounded up to any `pad_to_multiple_of`."""

    def __init__(self, sequences: Sequence[Encoded], encoder: Encoder, multiple: int | None) -> None:
        super().__init__(sequences, encoder)
        self.views = [view for row in sequences for view in row.views]
        self._places = {index: (index, np.arange(len(row.ids))) for index, row in enumerate(sequences)}
        self._multiple = multiple or 1

    def _inputs(self, bare: Any, device: torch.device) -> _Inputs:
        inputs = self._encoder.token_inputs(self._sequences, pad="right")
        more = 0, -inputs["input_ids"].size(1) % self._multiple
        fill = {"input_ids": self._encoder.pad_id}
        return nullcontext(
            {key: torch.nn.functional.pad(own, more, value=fill.get(key, 0)) for key, own in inputs.items()}
        )


class SharedRow(Rows):
    """All the sequences in one row, as a prefix tree written depth first, with no padding and no mask.

    Each token keeps its own position and attends only to its ancestors, so the log-probabilities and the
    gradient are those of a row for each sequence.
    """

    def __init__(self, sequences: Sequence[Encoded], encoder: Encoder, layout: Layout) -> None:
        super().__init__(sequences, encoder)
        self.views, self._places, self._layout = [], {}, layout
        self._ids: list[int] = []
        self._positions: list[Ints] = []  # [axis, token], in pieces
        self._spans: list[Span] = []

        numbers: dict[View, int] = {}
        keys = [np.array(sequence.ids) for sequence in sequences]
        images = [layout.images(own, sequence.views) for own, sequence in zip(keys, sequences, strict=True)]
        for own, sequence, places in zip(keys, sequences, images, strict=True):
            for view, tokens in zip(sequence.views, places, strict=True):
                own[tokens] = -1 - numbers.setdefault(view, len(numbers))  # tells different images apart

        last = path = np.empty(0, np.int64)
        for index in sorted(range(len(keys)), key=lambda index: keys[index].tolist()):
            sequence, shared = sequences[index], common_length(last, keys[index])
            new = len(sequence.ids) - shared
            last, path = keys[index], np.concatenate([path[:shared], len(self._ids) + np.arange(new)])
            self._places[index] = 0, path
            if new:
                self._spans.append(Span(path, new))
                self._ids += sequence.ids[shared:]
                self._positions.append(layout.positions(sequence)[:, shared:])
                self.views += sequence.views[sum(tokens[0] < shared for tokens in images[index]) :]

    @contextmanager
    def _inputs(self, bare: Any, device: torch.device) -> Iterator[dict[str, torch.Tensor]]:
        inputs = self._encoder.token_inputs([Encoded(tuple(self._ids), ())], pad="right")
        inputs["position_ids"] = self._layout.as_input(np.hstack(self._positions)[:, None])
        decoder, along = bare.get_decoder(), {"along": Pass(self._spans, None, device)}
        # Given to the decoder alone, so that neither the vision encoder nor a parallel wrapper sees it.
        giving = decoder.register_forward_pre_hook(
            lambda _, own, named: (own, named | along), with_kwargs=True
        )
        with giving, following_paths(decoder):
            yield inputs
