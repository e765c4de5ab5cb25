"""The inputs of a pass with a gradient: each episode's row, and its branch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from veg_rl.backends.encoding import Encoded, Encoder
from veg_rl.backends.layout import Layout
from veg_rl.backends.prefixes import common_length
from veg_rl.rewards.episodes import Branch, Episode

_NO_LABEL = -100


@dataclass(frozen=True)
class Rows:
    """Row i begins with episode i. A branch is a few tokens at the end of that row, or else a further row."""

    inputs: dict[str, torch.Tensor]
    branches: list[tuple[Branch, int, slice]]  # each with its row, and the places that predict its targets

    @classmethod
    def of(
        cls, episodes: Sequence[Episode], encoder: Encoder, layout: Layout | None, *, branches: bool
    ) -> Self:
        """With a `layout`, the model must take a mask of each token to each other."""
        rows, labelled = [e.row for e in episodes], [list(e.row.sampled) for e in episodes]
        places, forks = [], {}
        for index, episode in enumerate(episodes):
            if not branches or (branch := episode.branch) is None:
                continue
            trunk, shift = episode.row, 0
            if layout and (fork := _fork(trunk, branch, layout)):
                rows[index] = Encoded(trunk.ids + branch.row.ids[fork:], trunk.views)
                forks[index], shift, row = fork, len(trunk.ids) - fork, index
            else:
                row = len(rows)
                rows.append(branch.row)
                labelled.append([])
            start, stop = branch.targets.start + shift, branch.targets.stop + shift
            labelled[row].append(range(start, stop))
            places.append((branch, row, slice(start - 1, stop - 1)))

        inputs = encoder.token_inputs(rows, pad="right")
        inputs |= encoder.pixel_inputs([view for row in rows for view in row.views])
        labels = inputs["labels"] = torch.full_like(inputs["input_ids"], _NO_LABEL)
        for index, spans in enumerate(labelled):
            for span in spans:
                labels[index, span.start : span.stop] = inputs["input_ids"][index, span.start : span.stop]
        if layout and forks:
            ends = {index: (fork, len(episodes[index].row.ids)) for index, fork in forks.items()}
            inputs |= _branching(rows, ends, layout)
        return cls(inputs, places)


def _fork(trunk: Encoded, branch: Branch, layout: Layout) -> int | None:
    """Where the branch's own tokens begin, if all are text. They take in the one before its targets."""
    fork = min(common_length(np.array(trunk.ids), np.array(branch.row.ids)), branch.targets.start - 1)
    same_images = branch.row.views == trunk.views[: len(branch.row.views)]
    return fork if same_images and layout.image_token not in branch.row.ids[fork - 1 :] else None


def _branching(
    rows: Sequence[Encoded], ends: dict[int, tuple[int, int]], layout: Layout
) -> dict[str, torch.Tensor]:
    """Tokens after a trunk's end follow its fork instead: they neither see nor count what is between."""
    width = max(len(row.ids) for row in rows)
    own = [layout.positions(row) for row in rows]
    positions = np.stack([np.pad(each, ((0, 0), (0, width - each.shape[1]))) for each in own], 1)
    sees = torch.ones(width, width, dtype=torch.bool).tril().repeat(len(rows), 1, 1)  # padding comes last
    for index, (fork, end) in ends.items():
        positions[:, index, end:] = positions[:, index, fork - 1, None] + np.arange(1, width - end + 1)
        sees[index, end:, fork:end] = False
    return {"position_ids": layout.as_input(positions), "attention_mask": sees[:, None]}
