"""Live rollouts of the same items with and without the gate, timed, then audited."""

import time
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby
from typing import TypeVar

from veg_rl.agent.dialect import Dialect
from veg_rl.agent.prompts import answer_slot, conversation
from veg_rl.agent.rollout import rollout
from veg_rl.agent.tasks import Services, Task, ask, drive, drive_freely
from veg_rl.audit.levels.arms import Arm, Record, gather_evidence, judged
from veg_rl.audit.levels.probe import Evidence
from veg_rl.errors import BackendError
from veg_rl.gating.agent import GatedAgent
from veg_rl.gating.features import Belief
from veg_rl.gating.fit.stops import AuditedRollout, Outcome
from veg_rl.gating.hook import GateHook
from veg_rl.nouns import Group, Question, Sample, Trajectory, Turn
from veg_rl.protocol import Backend, Conversation, Decoding, Generate, Judge, Message, forget, is_exact
from veg_rl.seeds import seed_for
from veg_rl.settings.audit import AuditSettings

T = TypeVar("T")

_LEAST_BLOCKS, _MOST_BLOCKS = 6, 20


@dataclass(frozen=True)
class Cost:
    before: tuple[int, ...]  # tokens before each turn, not counting the first prompt
    whole: int
    prefixes: tuple[int, ...]  # tokens in the answer prefix, at the first turn and at later ones

    def of(self, stop: int | None, readings: Sequence[tuple[int, Belief | None]]) -> int:
        """Tokens used if the rollout ends at turn `stop`, with these readings. The last one is the answer."""
        read = (self.prefixes[bool(turn)] + (belief.tokens if belief else 1) for turn, belief in readings)
        return (self.whole if stop is None else self.before[stop]) + sum(read)


def cost(dialect: Dialect, question: Question, trajectory: Trajectory) -> Task[Cost | None]:
    """None if the backend does not count tokens."""
    # Some chat templates drop earlier reasoning, so count turns singly, and observations after empty turns.
    starts = [trajectory.until(point) for point in trajectory.turn_starts]
    emptied = [replace(at, turns=(Turn(""),) * len(at.turns)) for at in starts]
    contexts = [conversation(dialect, question, at) for at in emptied]
    without_ids = [turn for turn in trajectory.turns if not turn.token_ids]
    alone = [contexts[0].then(Message("assistant", (turn,))) for turn in without_ids]
    slots = [answer_slot(dialect, context) for context in contexts[:2]]
    lengths = yield from _lengths([*contexts, *alone, *slots])
    if lengths is None:
        return None
    first, retokenised = lengths[contexts[0]], iter(alone)
    # The end-of-turn token is sampled unless a stop string ended the turn. Do not count it twice.
    sampled_end = not dialect.call.stop
    generated = [
        len(turn.token_ids) if turn.token_ids else lengths[next(retokenised)] - first + sampled_end
        for turn in trajectory.turns
    ]
    said = [0, *accumulate(count - sampled_end for count in generated)]
    before = tuple(lengths[context] - first + said[turn] for turn, context in enumerate(contexts))
    prefixes = tuple(lengths[slot] - lengths[context] for slot, context in zip(slots, contexts, strict=False))
    return Cost(before, before[-1] + generated[-1], prefixes)


def _lengths(contexts: Sequence[Conversation]) -> Task[dict[Conversation, int] | None]:
    """Each context's length in tokens. A reply reports it even when there is no room to generate."""
    replies = yield from ask([Generate(context, Decoding(), 0, 1, max_length=1) for context in contexts])
    counts = [each.prompt_tokens for each in replies if each.prompt_tokens]
    return dict(zip(contexts, counts, strict=True)) if len(counts) == len(contexts) else None


@dataclass(frozen=True)
class Pair:
    """One item, with and without the gate."""

    id: str
    rollout: AuditedRollout  # the ungated one
    cost: Cost | None  # of the ungated rollout
    gated: Outcome
    groups: dict[str, Group]  # `ungated` and `gated`
    stopped: bool
    diverged: bool  # the two differ before the gate ended one, though their seeds are the same
    failed_readings: int


@dataclass(frozen=True)
class Block:
    """Items that were timed together, because batching gives no time for a single item."""

    pairs: list[Pair]
    errors: dict[str, str]  # by item; these count in neither arm
    gated_seconds: float
    ungated_seconds: float


@dataclass(frozen=True)
class Pairing:
    agent: GatedAgent
    backend: Backend
    settings: AuditSettings
    services: Services

    def blocks(self, samples: Sequence[Sample], done: Container[str]) -> Iterator[Block]:
        """Run the items that are not `done`. The arms alternate in going first, since caches may be warm."""
        ordered = sorted(samples, key=lambda sample: sample.question.photo.digest)
        images = [list(own) for _, own in groupby(ordered, lambda sample: sample.question.photo.digest)]
        full_batches = len(samples) // self.agent.model.width // 2 * 2
        count = min(len(images), max(_LEAST_BLOCKS, min(_MOST_BLOCKS, full_batches)))
        self._each(self._gated, ordered[:1])  # a warm-up, so that lazy initialisation is not timed
        for index in range(count):
            if waiting := [s for own in images[index::count] for s in own if s.id not in done]:
                yield self._block(waiting, gated_first=bool(index % 2))

    def _block(self, samples: Sequence[Sample], *, gated_first: bool) -> Block:
        if gated_first:
            gated, gated_seconds = self._each(self._gated, samples)
        ungated, ungated_seconds = self._each(self._ungated, samples)
        if not gated_first:
            gated, gated_seconds = self._each(self._gated, samples)

        def audited(sample: Sample) -> Task[Pair]:
            trajectory, with_gate = ungated[sample.id], gated[sample.id]
            if isinstance(trajectory, BackendError):
                raise trajectory
            if isinstance(with_gate, BackendError):
                raise with_gate
            return (yield from self._pair(sample, trajectory, *with_gate))

        results, _ = self._each(audited, samples)
        pairs = [pair for sample in samples if isinstance(pair := results[sample.id], Pair)]
        errors = {name: str(error) for name, error in results.items() if isinstance(error, BackendError)}
        return Block(pairs, errors, gated_seconds, ungated_seconds)

    def _each(
        self, work: Callable[[Sample], Task[T]], samples: Sequence[Sample]
    ) -> tuple[dict[str, T | BackendError], float]:
        def named(sample: Sample) -> Task[tuple[str, T | BackendError]]:
            try:
                return sample.id, (yield from work(sample))
            except BackendError as error:
                return sample.id, error

        forget(self.backend)  # clear the caches, so that one arm cannot reuse the other's work
        model, start = self.agent.model, time.perf_counter()
        driver = drive_freely if model.served else drive
        results = dict(driver(self.backend, map(named, samples), model.width, self.services))
        return results, time.perf_counter() - start

    def _seed(self, sample: Sample) -> int:
        return seed_for(self.settings.seed, sample.id, "tool")  # as in an audit

    def _ungated(self, sample: Sample) -> Task[Trajectory]:
        return rollout(self.agent.dialect, sample.question, self._seed(sample))

    def _gated(self, sample: Sample) -> Task[tuple[Trajectory, GateHook]]:
        return self.agent.answering(sample.question, self._seed(sample))

    def _pair(self, sample: Sample, ungated: Trajectory, gated: Trajectory, hook: GateHook) -> Task[Pair]:
        dialect = self.agent.dialect
        evidence, price = yield from self._examined(sample, ungated)
        stop = len(gated.turns) - 1 if hook.stopped else None
        same = gated == ungated
        if stop is not None and stop < len(ungated.turns):
            calls = tuple(call for call in ungated.calls if call.turn < stop)
            same = (gated.turns[:stop], gated.calls) == (ungated.turns[:stop], calls)
        own_evidence, own_price = (
            (_until(evidence, gated.seen), price) if same else (yield from self._examined(sample, gated))
        )
        arms = {"tool": Arm(ungated, None, evidence), "gated": Arm(gated, None, own_evidence)}
        record = Record(sample, arms)
        if Judge in self.services and (record := (yield from judged(record))).error:
            raise BackendError(record.error)
        diagnosis = record.diagnosis(self.settings.thresholds)
        own = replace(diagnosis, trajectory=gated, evidence=own_evidence)
        readings = [(turn, belief) for turn, belief in hook.beliefs.items() if turn < len(gated.turns)]
        return Pair(
            sample.id,
            AuditedRollout.of(diagnosis, dialect),
            price,
            Outcome(own.correct, len(own.steps), own_price.of(stop, readings) if own_price else None),
            {"ungated": diagnosis.group, "gated": own.group},
            hook.stopped,
            not same,
            len(hook.failures),
        )

    def _examined(self, sample: Sample, trajectory: Trajectory) -> Task[tuple[Evidence, Cost | None]]:
        dialect = self.agent.dialect
        exact = is_exact(self.backend.describe())
        evidence = yield from gather_evidence(dialect, sample, trajectory, self.settings, exact=exact)
        return evidence, (yield from cost(dialect, sample.question, trajectory))


def _until(evidence: Evidence, point: int) -> Evidence:
    end = point + 1
    return Evidence(evidence.readings[:end], evidence.counterfactuals[:point], evidence.guesses[:end])
