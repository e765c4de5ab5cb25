"""The per-rollout metrics that training logs."""

from collections.abc import Iterator, Sequence
from typing import Any

from veg_rl.agent.answers import states_answer
from veg_rl.agent.calls import reasoning_of
from veg_rl.agent.dialect import Dialect
from veg_rl.agent.tools import named_tools
from veg_rl.audit.levels.veg import Diagnosis
from veg_rl.nouns import Ending, Group
from veg_rl.rewards.episodes.episode import Episode
from veg_rl.rewards.episodes.maker import EpisodeMaker

SET_COLUMN = "dataset_name"  # if several sets are mixed, it names an item's own


def valid_format(dialect: Dialect, episode: Episode) -> bool:
    """Whether every call is well formed, and the answer has the dialect's prefix and suffix."""
    trajectory, form = episode.trajectory, dialect.answer
    last = trajectory.turns[-1].text
    return (
        trajectory.ending is Ending.ANSWERED
        and not any(call.malformed for call in trajectory.calls)
        and states_answer(dialect, last, episode.sample.question)
        and form.suffix in dialect.reasoning.blanked(last).rpartition(form.prefix)[2]
    )


def of_batch(
    maker: EpisodeMaker,
    episodes: Sequence[Episode],
    credits: Sequence[Sequence[float]],
    outcomes: Sequence[Sequence[bool | None]],
) -> Iterator[tuple[str, float]]:
    """(name, value) pairs for the logger to average. Values that were not measured are left out."""
    settings = maker.settings
    for siblings in outcomes:
        if any(correct is not None for correct in siblings):
            yield "all_wrong_groups", not any(siblings)
    for episode, credit in zip(episodes, credits, strict=True):
        yield "failed", episode.error is not None
        if episode.error:
            continue
        yield from _behaviour(maker.dialect, maker.encoder.tokenizer, episode)
        if episode.correct is None:
            continue
        if name := episode.sample.columns.get(SET_COLUMN):
            yield f"{name}/accuracy", episode.correct
            yield f"{name}/calls", len(episode.trajectory.calls)
        if named_tools(maker.dialect, episode.sample.question):
            yield from _by_tool(maker.dialect, episode, credit)
        if episode.probed_in_full:
            assert episode.diagnosis is not None
            yield from of_diagnosis(episode.diagnosis)
        if settings.step_weight:
            yield "credit", sum(credit)
            yield "earned", sum(value for value in credit if value > 0)
            yield "penalties", sum(value for value in credit if value < 0)
        stop, look, *_ = settings.branch_weights
        if stop:
            yield "stop_branches", episode.branch.stops if episode.branch else 0
        if look:
            yield "look_branches", bool(episode.branch and episode.branch.look)


def columns(episodes: Sequence[Episode], credits: Sequence[Sequence[float]]) -> dict[str, list[Any]]:
    """For the table of logged completions. What was not measured is None."""
    diagnoses = [episode.diagnosis if episode.probed_in_full else None for episode in episodes]
    pairs = zip(episodes, credits, strict=True)
    return {
        "id": [episode.sample.id for episode in episodes],
        "call_veg": [own and [step.veg for step in own.steps] for own in diagnoses],
        "call_credit": [None if episode.correct is None else list(credit) for episode, credit in pairs],
        "group": [own and own.group.value for own in diagnoses],
    }


def _behaviour(dialect: Dialect, tokenizer: Any, episode: Episode) -> Iterator[tuple[str, float]]:
    calls = episode.trajectory.calls
    yield "unjudged", episode.correct is None
    if episode.correct is not None:
        yield "accuracy", episode.correct
        if (score := episode.sample.score(episode.trajectory)) is not None:
            yield "score", score
    yield "calls", len(calls)
    yield "call_rate", bool(calls)
    yield "dropped_calls", sum(call.dropped for call in calls)
    yield "valid_format", valid_format(dialect, episode)
    thoughts = (reasoning_of(dialect, turn.text).strip() for turn in episode.trajectory.turns)
    yield "reasoning_tokens", sum(len(tokenizer.tokenize(thought)) for thought in thoughts if thought)


def _by_tool(dialect: Dialect, episode: Episode, credit: Sequence[float]) -> Iterator[tuple[str, float]]:
    """Each tool's calls and credit. One with no counterfactual has a mean dM_real in place of a mean VEG."""
    calls, suffix = episode.trajectory.calls, "_text" * episode.sample.free_text
    used = [call.tool or dialect.own_tool for call in calls]
    for name in (dialect.own_tool, *named_tools(dialect, episode.sample.question)):
        yield f"{name}/calls", used.count(name)
    for name, call, value in zip(used, calls, credit, strict=False):
        yield f"{name}/credit", value
        yield f"{name}/tool_failed", call.tool_failed
    for name, step in zip(used, episode.diagnosis.steps if episode.diagnosis else (), strict=False):
        if step.passed_through and step.dm_real is not None:
            yield f"{name}/mean_dm_real{suffix}", step.dm_real
        elif episode.probed_in_full and step.veg is not None:
            yield f"{name}/mean_veg{suffix}", step.veg


def of_diagnosis(diagnosis: Diagnosis) -> Iterator[tuple[str, float]]:
    """The group and the VEGs. Free-text VEG has another scale, so it is logged under its own name."""
    for group in Group:
        yield group.value, diagnosis.group is group
    for step in (step for step in diagnosis.steps if not step.passed_through):
        yield "scored", step.veg is not None
        if step.veg is not None:
            yield "mean_veg_text" if diagnosis.sample.free_text else "mean_veg", step.veg
