"""Making an `Episode`: the audit's rollout, then its probe, as far as the reward needs it."""

from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import fmean

from veg_rl.agent.calls import reasoning_of
from veg_rl.agent.dialect import Dialect
from veg_rl.agent.prompts import answer_slot, as_answers, conversation
from veg_rl.agent.rollout import rollout
from veg_rl.agent.tasks import Task
from veg_rl.audit.levels.probe import Probe, read
from veg_rl.backends.tokens.encoding import Encoder
from veg_rl.errors import ItemFailed
from veg_rl.images import UnusableImage
from veg_rl.models.encoders import blank_conversation
from veg_rl.nouns import Ending, Reading, Sample, Trajectory, Turn
from veg_rl.rewards.episodes.assessment import Assessment, Assessor
from veg_rl.rewards.episodes.branching import Brancher
from veg_rl.rewards.episodes.episode import Episode
from veg_rl.rewards.episodes.grading import Grader
from veg_rl.seeds import seed_for
from veg_rl.settings.training import RewardSettings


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
        if episode.correct is None or not any(settings.branch_weights):
            return episode
        brancher = Brancher(dialect, self.encoder, settings, self.grader)
        return replace(episode, branch=(yield from brancher.branch(episode, seed_for(seed, "stop"))))


def rival_gains(
    dialect: Dialect, settings: RewardSettings, own: Assessment, seed: int
) -> Task[tuple[float, ...]]:
    sample, trajectory = own.sample, own.trajectory
    probe = Probe(dialect, sample.question, trajectory, sample.answer if sample.free_text else None)
    if settings.rival == "igpo":
        readings = yield from probe.readings([trajectory.until(at) for at in trajectory.turn_starts])
        return tuple(b - a for a, b in pairwise(_p_gold(sample, each) for each in readings))
    if settings.rival == "countercredit" and own.correct:
        return (yield from _call_values(probe, sample, settings.counterfactuals, seed))
    return ()


def _call_values(probe: Probe, sample: Sample, counterfactuals: int, seed: int) -> Task[tuple[float, ...]]:
    """The smaller of a crop's two gains: over answering after the turn's reasoning, and over random crops."""
    dialect, trajectory = probe.dialect, probe.trajectory
    evidence = yield from probe.everything(counterfactuals, seed)
    scored = [index for index, swaps in enumerate(evidence.counterfactuals) if swaps]
    slots = []
    for turn in (trajectory.calls[index].turn for index in scored):
        context = conversation(dialect, sample.question, trajectory.until(trajectory.turn_starts[turn]))
        thought = reasoning_of(dialect, trajectory.turns[turn].text)
        slots.append(answer_slot(dialect, context, Turn(thought) if thought.strip() else None))
    answers = as_answers(dialect, *sample.question.letters or [sample.answer])
    values = []
    for index, now in zip(scored, (yield from read(answers, slots)) if slots else (), strict=True):
        random = fmean(_p_gold(sample, swap.reading) for swap in evidence.counterfactuals[index])
        values.append(_p_gold(sample, evidence.readings[index + 1]) - max(_p_gold(sample, now), random))
    return tuple(values)


def _p_gold(sample: Sample, reading: Reading | None) -> float:
    assert reading is not None, "a model in this process scores every answer"
    return reading.gap(sample.gold) if sample.free_text else reading.probabilities[sample.gold]
