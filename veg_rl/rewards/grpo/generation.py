"""Samples a training batch's turns, with the policy itself or with vLLM holding a copy of its weights."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

from veg_rl.backends.hf.backend import TransformersBackend
from veg_rl.backends.tokens.batches import isolating
from veg_rl.backends.tokens.encoding import Encoded, Encoder, Tokens
from veg_rl.backends.tokens.scoring import NOT_FINITE
from veg_rl.backends.tokens.turns import TurnRules
from veg_rl.backends.vllm.queue import Draw, Job, sampling_params
from veg_rl.backends.vllm.startup import check_positions
from veg_rl.errors import BackendError
from veg_rl.images import View
from veg_rl.protocol import Backend, Completion, Failure, Generate, Score, Scores
from veg_rl.rewards.episodes.episode import Episode
from veg_rl.rewards.grpo.config import VegConfig, needs_logprobs
from veg_rl.rewards.grpo.forecast import context_of
from veg_rl.rewards.grpo.vllm_colocated import ColocatedVllm
from veg_rl.rewards.grpo.vllm_server import ServedVllm

Policy = Callable[[], AbstractContextManager[TransformersBackend]]
# Keyed by the prompt's tokens. Prompts with the same tokens may have different images.
_Draws = dict[Tokens, list[tuple[tuple[View, ...], Draw]]]


class Engine(Protocol):
    """All processes call `begin` and `end` together. Between them, each calls `run` as often as it needs."""

    context: int

    def begin(self) -> None:
        """Load the policy's weights, and clear every cache that the old weights filled."""

    def run(self, jobs: Sequence[Job]) -> list[Draw | Failure]: ...

    def end(self) -> None: ...


class Generation:
    """`policy` lends the policy's own backend. `vllm` is TRL's `VLLMGeneration`, if it has one."""

    def __init__(self, args: VegConfig, model: Any, encoder: Encoder, policy: Policy, vllm: Any) -> None:
        self._args, self._model, self._encoder, self._policy = args, model, encoder, policy
        self._draws: _Draws = {}
        self._engine: Engine | None = None
        if args.use_vllm:
            check_positions(model.name_or_path, model.config)
            served = args.vllm_mode == "server"
            self._engine = (
                ServedVllm(vllm, encoder, needs_logprobs(args)) if served else ColocatedVllm(vllm, encoder)
            )

    def context(self) -> tuple[int | None, str | None]:
        """The context's length, and the flag that sets it. A server's is known only once it is contacted."""
        if isinstance(self._engine, ServedVllm):
            return self._engine.context, "the server's --max-model-len"
        return context_of(self._model.config, self._args)

    @contextmanager
    def backends(self) -> Iterator[tuple[Backend, TransformersBackend]]:
        """The backend for one batch of rollouts and probes, and the policy's own backend.

        All processes enter and leave together.
        """
        if (engine := self._engine) is None:
            with self._policy() as policy:
                yield policy, policy
            return
        engine.begin()
        self._draws = defaultdict(list)
        eos = self._model.generation_config.eos_token_id
        rules = TurnRules(self._encoder, self._model.config, eos, engine.context)
        with self._policy() as policy:
            yield _VllmTurns(engine, policy, self._encoder, rules, self._draws), policy
            engine.end()  # before leaving `policy()`, which may wait for a process that still needs this one

    def logprobs(self, episodes: Sequence[Episode]) -> list[list[float]] | None:
        """vLLM's log-probability of each completion token, or None if the policy sampled them itself."""
        if self._engine is None:
            return None
        rows = []
        for episode in episodes:
            values = [0.0] * len(episode.row.ids)  # observation tokens stay 0, and the loss mask drops them
            for span in () if episode.error else episode.row.sampled:
                values[span.start : span.stop] = self._drawn(episode.row, span)
            rows.append(values[episode.completion.start :])
        return rows

    def _drawn(self, row: Encoded, span: range) -> tuple[float, ...]:
        """Look a turn up by its context, which checks that the loss sees the context that vLLM saw."""
        for views, draw in self._draws.get(row.ids[: span.start], ()):
            if views == row.views[: len(views)] and draw.ids[: len(span)] == row.ids[span.start : span.stop]:
                return draw.logprobs[: len(span)]
        raise BackendError("a turn would be trained on in another context than vLLM sampled it in")


class _VllmTurns:
    """Turns come from vLLM. Readings come from the policy, so that the reward does not depend on vLLM."""

    def __init__(
        self, engine: Engine, policy: Backend, encoder: Encoder, rules: TurnRules, draws: _Draws
    ) -> None:
        self._engine = engine
        self._policy = policy
        self._encoder = encoder
        self._rules = rules
        self._draws = draws

    def describe(self) -> Mapping[str, Any]:
        return {**self._policy.describe(), "turns": "vllm"}

    def score(self, requests: Sequence[Score]) -> Sequence[Scores | Failure]:
        return self._policy.score(requests)

    def generate(self, requests: Sequence[Generate]) -> list[Completion | Failure]:
        return isolating(self._generate, requests)

    def _generate(self, requests: Sequence[Generate]) -> list[Completion | Failure]:
        rules = self._rules
        prompts = {request: self._encoder.encode(request.conversation) for request in requests}
        jobs = {r: (p, sampling_params(rules, r, p)) for r, p in prompts.items() if rules.room(r, p)}
        draws = dict(zip(jobs, self._engine.run(list(jobs.values())), strict=True))
        return [self._completion(r, prompts[r], draws.get(r, Draw((), ()))) for r in requests]

    def _completion(self, request: Generate, prompt: Encoded, draw: Draw | Failure) -> Completion | Failure:
        if isinstance(draw, Failure):
            return draw
        if not all(map(math.isfinite, draw.logprobs)):
            return NOT_FINITE
        completion = self._rules.completion(request, prompt, draw.ids)
        if not completion.finished and len(draw.ids) < self._rules.room(request, prompt):
            return Failure("vLLM broke off a turn before its end or its limit")
        self._draws[prompt.ids].append((prompt.views, draw))
        return completion
