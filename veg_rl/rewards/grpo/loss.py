"""The forward pass of some episodes, with every crop, and the loss of their branches."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch

from veg_rl.rewards.common.likelihood import Likelihood
from veg_rl.rewards.episodes.episode import Branch, Episode

_NEARLY_CERTAIN = math.log(0.999)  # above this, rounding spoils 1 - P


@dataclass(frozen=True)
class Forward:
    episodes: Sequence[Episode]
    branches: Sequence[Branch]
    output: Any  # of TRL's fused head: the episodes' sampled tokens, then the branches' openings
    lengths: list[int]

    @classmethod
    def of(cls, likelihood: Likelihood, model: Any, episodes: Sequence[Episode], **arguments: Any) -> Self:
        # Branches join the training forward pass, because DDP allows one forward per backward.
        branches = [e.branch for e in episodes if e.branch and torch.is_grad_enabled()]
        openings = [opening for branch in branches for opening in branch.openings]
        wanted: list[Sequence[int]] = [*(e.sampled for e in episodes), *(o.targets for o in openings)]
        rows = [*(e.row for e in episodes), *(o.row for o in openings)]
        output = likelihood.log_probs(model, rows, wanted, **arguments)
        return cls(episodes, branches, output, list(map(len, wanted)))

    def by_token(self, name: str, width: int) -> list[torch.Tensor]:
        """`log_probs` or `entropy`, at the sampled tokens' places in each completion, padded to `width`."""
        rows = []
        for own, episode in zip(
            getattr(self.output, name)[0].split(self.lengths), self.episodes, strict=False
        ):
            places = torch.tensor(episode.sampled, device=own.device) - episode.completion.start
            rows.append(own.new_zeros(width).index_put((places,), own))
        return rows

    def branch_losses(self, aim_weight: float) -> tuple[torch.Tensor, float]:
        """Their weighted sum, and the mean loss of a choice."""
        logps = (own.sum() for own in self.output.log_probs[0].split(self.lengths)[len(self.episodes) :])
        losses, aims = torch.stack([_losses_of(branch, logps) for branch in self.branches]).T
        weights = losses.new_tensor([branch.weight for branch in self.branches])
        return losses @ weights + aim_weight * aims.sum(), losses.mean().item()


def _losses_of(branch: Branch, logps: Iterator[torch.Tensor]) -> torch.Tensor:
    """Of its choice and of its aim. Takes the log-probability of each of its openings from `logps`."""
    better, worse, aim = (next(logps) if own else None for own in (branch.better, branch.worse, branch.aim))
    losses = None if worse is None else _of_a_choice(better, worse), None if aim is None else -aim
    zero = next(loss for loss in losses if loss is not None).new_zeros(())
    return torch.stack([zero if loss is None else loss for loss in losses])


def _of_a_choice(better: torch.Tensor | None, worse: torch.Tensor) -> torch.Tensor:
    """From the log-probabilities of its two openings.

    Lowering the worse opening raises all others in proportion, reasoning included. Raising the better one
    would take from reasoning, so it only stands in where 1 - P cannot be computed.
    """
    unlikelihood = -torch.log1p(-worse.clamp(max=_NEARLY_CERTAIN).exp())
    return unlikelihood if better is None else torch.where(worse > _NEARLY_CERTAIN, -better, unlikelihood)
