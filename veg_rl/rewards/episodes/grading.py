"""Grades an answer by string matching, the audit's judge, or one of the user's TRL reward functions."""

import asyncio
import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from veg_rl.agent.tasks import Services, Task
from veg_rl.errors import BackendError, InputError
from veg_rl.nouns import Sample, Trajectory
from veg_rl.protocol import Failure, Grade, Judge, Reply, Verdict
from veg_rl.rewards.episodes.user_rewards import RewardFunc, load_reward_funcs, reward_arguments

log = logging.getLogger(__name__)

_GIVE_UP = 100  # after this many failed judgements in a row, the judge is assumed to be down


class Grader:
    """Uses the user's `func` if there is one, and otherwise matching and any judge in `services`.

    `extras` gives what TRL passes to every reward function, such as `trainer_state`.
    """

    def __init__(
        self,
        name: str | None,
        func: RewardFunc | None,
        extras: Callable[[], Mapping[str, Any]],
        services: Services,
    ) -> None:
        self._name, self._func, self._extras = name, func, extras
        self._failures = 0
        self._warned = False
        self.services: Services = {**services, Grade: self._call}

    def grade(self, sample: Sample, trajectory: Trajectory) -> Task[bool | None]:
        """Whether the answer is right, or None if the judgement failed."""
        asked = sample.question.text, " or ".join(sample.answers), trajectory.answer or ""
        if self._func is not None:
            return self._verdict(*(yield [Grade(*asked, sample, trajectory)]))
        matched = sample.solved_by(trajectory)
        if matched or not (Judge in self.services and sample.free_text and trajectory.answer):
            return matched
        return self._verdict(*(yield [Judge(*asked)]))

    def _verdict(self, reply: Any) -> bool | None:
        if isinstance(reply, Verdict):
            self._failures = 0
            return reply.correct
        self._failures += 1
        if self._failures >= _GIVE_UP:
            raise BackendError(f"{_GIVE_UP} judgements in a row failed, the last because {reply.error}")
        if not self._warned:
            log.warning("A judgement failed: %s. Such rollouts are left out; see veg/unjudged.", reply.error)
            self._warned = True
        return None

    def _call(self, requests: Sequence[Grade]) -> list[Verdict | Failure]:
        assert self._func is not None
        columns = reward_arguments([(request.sample, request.trajectory) for request in requests])
        values = self._func(**columns, **self._extras())
        if inspect.iscoroutine(values):
            values = asyncio.run(values)
        if len(values) != len(requests):
            raise InputError(f"{self._name} gave {len(values)} values for {len(requests)} completions")
        return [self._read(value, request.sample) for value, request in zip(values, requests, strict=True)]

    def _read(self, value: Any, sample: Sample) -> Verdict | Failure:
        if value is None or value != value:  # TRL also treats NaN as unscorable
            return Failure(f"{self._name} gave no value")
        if value not in (0, 1):  # any threshold on a shaped reward would be a guess
            raise InputError(
                f"{self._name} gave {value!r} on item {sample.id!r}, but `correct_by` needs 1, 0 or None"
            )
        return Verdict(bool(value))


@dataclass(frozen=True)
class AuditGrading:
    """`correct_by` for an audit, so that it grades as training does. `func` may be its full name."""

    name: str | None
    func: RewardFunc | str

    @cached_property
    def _grader(self) -> Grader:
        func = load_reward_funcs([self.func])[0] if isinstance(self.func, str) else self.func
        extras = {"trainer_state": None, "log_metric": lambda *_: None, "log_extra": lambda *_: None}
        return Grader(self.name, func, lambda: extras, {})

    def __call__(self, requests: Sequence[Grade]) -> Sequence[Reply]:
        return self._grader.services[Grade](requests)
