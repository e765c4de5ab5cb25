"""TRL's loss on episodes: a forward pass that has every crop, and the loss of the branches."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from veg_rl.rewards.episodes.episode import Branch, Episode
from veg_rl.rewards.grpo.policy import PolicyTrainer

_NEARLY_CERTAIN = math.log(0.999)  # above this, rounding spoils 1 - P


class EpisodeTrainer(PolicyTrainer):
    # TRL's methods pass only tensors, so the episodes behind those tensors are kept here.
    _in_hand: Sequence[Episode] = ()
    _branch_loss: torch.Tensor | None = None

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> torch.Tensor:
        self._in_hand = inputs["episodes"]
        loss: torch.Tensor = super()._compute_loss(model, inputs)
        branch_loss, self._branch_loss = self._branch_loss, None
        if branch_loss is None:
            return loss
        total: torch.Tensor = loss + branch_loss / self._divisor(inputs)
        return total

    def _divisor(self, inputs: dict[str, Any]) -> Any:
        """What TRL divides the sum over tokens by, so that a branch weighs the same under every loss."""
        accumulated = self.current_gradient_accumulation_steps
        if self.loss_type in ("dr_grpo", "luspo"):
            length = self.max_completion_length if self.loss_type == "dr_grpo" else 1
            return len(inputs["episodes"]) * length * accumulated
        # The loss tokens of one optimizer step. The losses that average by rollout come to about that.
        tokens = inputs["num_items_in_batch"].clamp(min=1) / self.accelerator.num_processes
        return tokens * accumulated / self.args.steps_per_generation

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        compute_aux_loss: bool = False,
        **_: Any,
    ) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
        """TRL's version would drop the crops. This one runs the current episodes with all their images."""
        assert len(self._in_hand) == len(input_ids), "the episodes in hand are not this batch's"
        logps, entropies, aux_losses = [], [], []
        size = batch_size or len(input_ids)
        for start in range(0, len(input_ids), size):
            episodes = self._in_hand[start : start + size]
            # Branches join the training forward pass, because DDP allows one forward per backward.
            branches = [e.branch for e in episodes if e.branch and torch.is_grad_enabled()]
            openings = [opening for branch in branches for opening in branch.openings]
            wanted: list[Sequence[int]] = [*(e.sampled for e in episodes), *(o.targets for o in openings)]
            rows = [*(e.row for e in episodes), *(o.row for o in openings)]
            router = {"output_router_logits": True} if compute_aux_loss else {}
            output = self._log_probs(model, rows, wanted, **router)
            lengths = list(map(len, wanted))
            own = output.log_probs[0].split(lengths)
            logps += _in_place(own, episodes, logits_to_keep)
            if compute_entropy:
                entropies += _in_place(output.entropy[0].split(lengths), episodes, logits_to_keep)
            aux_losses.append(output.aux_loss)
            if branches:
                of_openings = (each.sum() for each in own[len(episodes) :])
                losses, aims = torch.stack([_losses_of(branch, of_openings) for branch in branches]).T
                weights = losses.new_tensor([branch.weight for branch in branches])
                self._branch_loss = losses @ weights + self.args.aim_weight * aims.sum()
                # Not gathered: another process may have no branch.
                self._metrics["train"]["veg/branch_loss"].append(losses.mean().item())
        return (
            torch.stack(logps),
            torch.stack(entropies) if compute_entropy else None,
            torch.stack(aux_losses).mean() if compute_aux_loss else None,
        )


def _losses_of(branch: Branch, logps: Iterator[torch.Tensor]) -> torch.Tensor:
    """Of its choice and of its aim. Takes the log-probability of each of its openings from `logps`."""
    better, worse, aim = (next(logps) if own else None for own in (branch.better, branch.worse, branch.aim))
    losses = _of_a_choice(better, worse), None if aim is None else -aim
    zero = next(loss for loss in losses if loss is not None).new_zeros(())
    return torch.stack([zero if loss is None else loss for loss in losses])


def _of_a_choice(better: torch.Tensor | None, worse: torch.Tensor | None) -> torch.Tensor | None:
    """From the log-probabilities of its two openings.

    Lowering the worse opening raises all others in proportion, reasoning included. Raising the better one
    would take from reasoning, so under the two-sided loss it only stands in where 1 - P cannot be computed.
    """
    if worse is None:
        return None if better is None else -better
    unlikelihood = -torch.log1p(-worse.clamp(max=_NEARLY_CERTAIN).exp())
    return unlikelihood if better is None else torch.where(worse > _NEARLY_CERTAIN, -better, unlikelihood)


def _in_place(values: Sequence[torch.Tensor], episodes: Sequence[Episode], width: int) -> list[torch.Tensor]:
    """Scatter the sampled tokens' values to their positions in the completion, padded to `width`."""
    rows = []
    for own, episode in zip(values, episodes, strict=False):
        places = torch.tensor(episode.sampled, device=own.device) - episode.completion.start
        rows.append(own.new_zeros(width).index_put((places,), own))
    return rows
