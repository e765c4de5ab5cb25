"""The audit's probe, less the counterfactuals that cannot change a rollout's credit."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from veg_rl.agent.dialect import Dialect
from veg_rl.agent.tasks import Task
from veg_rl.audit.probe import Probe
from veg_rl.audit.settings import Thresholds
from veg_rl.audit.veg import Diagnosis
from veg_rl.nouns import Sample, Trajectory


def real_readings(
    dialect: Dialect, sample: Sample, path: Trajectory, thresholds: Thresholds
) -> Task[Diagnosis]:
    """Every gap, and no VEG yet."""
    return Diagnosis(sample, path, (yield from _probe(dialect, sample, path).checkpoints()), thresholds)


def with_veg(
    dialect: Dialect, diagnosis: Diagnosis, count: int, seed: int, only: Collection[int] | None
) -> Task[Diagnosis]:
    """The same, with the VEG of every call or of `only` those."""
    probe = _probe(dialect, diagnosis.sample, diagnosis.trajectory)
    swapped = yield from probe.counterfactuals(count, seed, only)
    return replace(diagnosis, evidence=replace(swapped, readings=diagnosis.evidence.readings))


def _probe(dialect: Dialect, sample: Sample, path: Trajectory) -> Probe:
    return Probe(dialect, sample.question, path, sample.answer if sample.free_text else None)


def could_earn(diagnosis: Diagnosis, saturated: Sequence[bool] | None = None) -> list[int]:
    """The calls of a correct rollout whose credit depends on their VEG, from the real readings alone.

    A call earns at most its rise over the best gap so far, and nothing once the answer is known.
    """
    gaps = known_gaps(diagnosis)
    if saturated is None:
        saturated = [bool(step.saturated) for step in diagnosis.steps]
    rises = (after - max(gaps[: index + 1]) for index, after in enumerate(gaps[1:]))
    return [index for index, rise in enumerate(rises) if rise > diagnosis.epsilon and not saturated[index]]


def known_gaps(diagnosis: Diagnosis) -> list[float]:
    gaps = [gap for gap in diagnosis.gaps if gap is not None]
    assert len(gaps) == len(diagnosis.gaps), "a model in this process scores every answer"
    return gaps


def in_full(count: int, every: int, step: int) -> list[bool]:
    """Which of a batch's rollouts get every counterfactual, for the logs.

    They are chosen beforehand: a mean VEG over the calls that could earn would flatter any policy.
    """
    every = min(every, count)
    return [(index - step) % every == 0 for index in range(count)]
