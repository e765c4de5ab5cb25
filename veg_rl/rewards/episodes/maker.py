"""Making an `Episode`: the audit's rollout, then its probe, as far as the reward needs it."""

from dataclasses import dataclass, replace

from veg_rl.agent.dialect import Dialect
from veg_rl.agent.prompts import conversation
from veg_rl.agent.rollout import rollout
from veg_rl.agent.tasks import Task
from veg_rl.backends.tokens.encoding import Encoder
from veg_rl.errors import ItemFailed
from veg_rl.images import UnusableImage
from veg_rl.models.encoders import blank_conversation
from veg_rl.nouns import Ending, Sample, Trajectory, Turn
from veg_rl.rewards.episodes.assessment import Assessor
from veg_rl.rewards.episodes.branching import Brancher
from veg_rl.rewards.episodes.episode import Episode
from veg_rl.rewards.episodes.grading import Grader
from veg_rl.rewards.episodes.rival_gains import rival_gains
from veg_rl.rewards.episodes.settings import RewardSettings
from veg_rl.seeds import seed_for


@dataclass(frozen=True)
class EpisodeMaker:
    dialect: Dialect  # with the training's sampling
    encoder: Encoder
    settings: RewardSettings
    grader: Grader

    def make(self, sample: Sample, seed: int, in_full: bool) -> Task[Episode]:
        try:
            return (yield from self._make(sample, seed, in_full))
        except (ItemFailed, UnusableImage) as error:
            # TRL needs a row per rollout, and a sharded vision encoder needs an image in every process.
            nothing = Trajectory((Turn("", (self.encoder.pad_id,)),), ending=Ending.NO_ANSWER)
            row = self.encoder.encode(blank_conversation(self.dialect, nothing))
            return Episode(sample, nothing, None, row=row, error=str(error))

    def _make(self, sample: Sample, seed: int, in_full: bool) -> Task[Episode]:
        dialect, settings = self.dialect, self.settings
        trajectory = yield from rollout(dialect, sample.question, seed_for(seed, "rollout"))
        assessor = Assessor(dialect, settings, self.grader)
        assessed = yield from assessor.assess(sample, trajectory, seed_for(seed, "counterfactual"), in_full)
        # No turn was sampled after the last one's observations, so they are left out of the row.
        sampled = replace(trajectory, calls=trajectory.calls[: trajectory.turn_starts[-1]])
        row = self.encoder.encode(conversation(dialect, sample.question, sampled))
        episode = Episode(**vars(assessed), row=row)
        if episode.correct is not None and settings.rival:
            gains = yield from rival_gains(dialect, settings, assessed, seed_for(seed, "counterfactual"))
            return replace(episode, rival_gains=gains)
        if episode.correct is None or not settings.has_branches:
            return episode
        brancher = Brancher(dialect, self.encoder, settings, self.grader)
        return replace(episode, branch=(yield from brancher.branch(episode, seed_for(seed, "stop"))))
