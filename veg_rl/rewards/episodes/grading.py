"""The user's TRL reward functions, and grading an answer: by matching, by a judge, or by one of those."""

import asyncio
import inspect
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from veg_rl.agent.tasks import Services, Task
from veg_rl.errors import BackendError, InputError
from veg_rl.files import load_function
from veg_rl.models.functions import digest_of
from veg_rl.nouns import Call, Sample, Trajectory
from veg_rl.protocol import Failure, Grade, Judge, Reply, Verdict

log = logging.getLogger(__name__)

_GIVE_UP = 100  # after this many failed judgements in a row, the judge is assumed to be down
RewardFunc = Callable[..., Any]


def load_reward_funcs(names: Sequence[str] | None) -> list[RewardFunc]:
    """Each name is `FILE.py:NAME` or `MODULE:NAME`."""
    return [load_function(name, "reward function") for name in names or ()]


def reward_arguments(rollouts: Sequence[tuple[Sample, Trajectory]]) -> dict[str, list[Any]]:
    """The arguments that TRL's tool loop would pass: conversations, and a list for each data column."""
    rows = [_row(sample, trajectory) for sample, trajectory in rollouts]
    return {key: [row.get(key) for row in rows] for key in dict.fromkeys(key for row in rows for key in row)}


def _row(sample: Sample, trajectory: Trajectory) -> dict[str, Any]:
    messages = []
    for index, turn in enumerate(trajectory.turns):
        messages.append({"role": "assistant", "content": turn.text})
        seen = (call for call in trajectory.calls if call.turn == index and not call.dropped)
        messages += ({"role": "tool", "content": _returned(call)} for call in seen)
    return {
        "solution": sample.answer,  # TRL's own reward functions look for this name
        **sample.columns,
        "id": sample.id,
        "answer": sample.answer,
        "options": sample.question.options,
        "category": sample.category,
        "parsed_answer": trajectory.answer,
        "prompts": [{"role": "user", "content": sample.question.text}],
        "completions": messages,
        "completion_ids": [token for turn in trajectory.turns for token in turn.token_ids or ()],
    }


def _returned(call: Call) -> str:
    return call.error or call.printed or "<image>" * len(call.shown)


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

    @property
    def digest(self) -> str:
        return digest_of(self._func)

    @cached_property
    def _func(self) -> RewardFunc:
        return load_reward_funcs([self.func])[0] if isinstance(self.func, str) else self.func

    @cached_property
    def _grader(self) -> Grader:
        extras = {"trainer_state": None, "log_metric": lambda *_: None, "log_extra": lambda *_: None}
        return Grader(self.name, self._func, lambda: extras, {})

    def __call__(self, requests: Sequence[Grade]) -> Sequence[Reply]:
        return self._grader.services[Grade](requests)
