"""verl's vLLM servers as a backend. They get the same token ids and images as our own vLLM engine."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

from veg_rl.backends.tokens.batches import isolating
from veg_rl.backends.tokens.encoding import Encoded, Encoder, Tokens
from veg_rl.backends.tokens.scoring import NOT_FINITE, Answered, Asked, score_rows, token_by_token
from veg_rl.backends.tokens.turns import TurnRules
from veg_rl.backends.vllm.queue import Draw, sampling_params
from veg_rl.errors import BackendError, brief
from veg_rl.images import View
from veg_rl.protocol import Completion, Failure, Generate, Score, Scores

# Sends requests together, each as the keywords of `LLMServerClient.generate`.
# Each reply is a `TokenOutput`, or what the server raised.
Send = Callable[[Sequence[Mapping[str, Any]]], Sequence[Any]]
_Job = tuple[Encoded, Mapping[str, Any]]


class VerlBackend:
    """Serves one rollout, and keeps what verl needs to know of its turns."""

    def __init__(self, send: Send, encoder: Encoder, rules: TurnRules, longest_prompt: int) -> None:
        self._send = send
        self._encoder = encoder
        self._rules = rules
        self._longest_prompt = longest_prompt
        self._draws: dict[Tokens, Draw] = {}
        self.render = cache(View.render)
        self.weights: int | None = None  # the training step whose weights the server had

    def describe(self) -> Mapping[str, Any]:
        return {"name": self._encoder.tokenizer.name_or_path, "backend": "verl"}

    def generate(self, requests: Sequence[Generate]) -> list[Completion | Failure]:
        return isolating(self._generate, requests)

    def score(self, requests: Sequence[Score]) -> list[Scores | Failure]:
        read = partial(token_by_token, self._read_next)
        return isolating(lambda some: score_rows(self._encoder, some, read), requests)

    def logprobs(self, row: Encoded) -> list[float]:
        """The server's log-probability of each sampled token of the row, and 0 for the other tokens.

        A turn is looked up by its context, which checks that the loss sees the context that the server saw.
        """
        values = [0.0] * len(row.ids)
        for span in row.sampled:
            draw = self._draws.get(row.ids[: span.start])
            if draw is None or draw.ids[: len(span)] != row.ids[span.start : span.stop]:
                raise BackendError("a turn would be trained on in another context than it was sampled in")
            values[span.start : span.stop] = draw.logprobs[: len(span)]
        return values

    def _generate(self, requests: Sequence[Generate]) -> list[Completion | Failure]:
        rules = self._rules
        prompts = {request: self._encoder.encode(request.conversation) for request in requests}
        length = max(len(prompt.ids) for prompt in prompts.values())
        if not self._draws and length > self._longest_prompt:  # verl sizes its micro-batches by this limit
            cause = f"the prompt has {length} tokens, and data.max_prompt_length is {self._longest_prompt}"
            return [Failure(f"{cause}; raise it, or lower algorithm.veg.max_pixels")] * len(requests)
        jobs = {r: (p, sampling_params(rules, r, p)) for r, p in prompts.items() if rules.room(r, p)}
        draws = dict(zip(jobs, self._run(list(jobs.values())), strict=True))
        return [self._completion(r, prompts[r], draws.get(r, Draw((), ()))) for r in requests]

    def _completion(self, request: Generate, prompt: Encoded, draw: Draw | Failure) -> Completion | Failure:
        if isinstance(draw, Failure):
            return draw
        self._draws.setdefault(prompt.ids, draw)  # the probe's forced answers come after the turns
        return self._rules.completion(request, prompt, draw.ids)

    def _read_next(self, asked: Asked) -> Answered:
        """verl returns a log-probability only for the sampled token, so each token is forced in turn.

        `prompt_logprobs` would work too, but skips the prefix cache, and scores every token of the images.
        """
        forced = [(before, token) for before, tokens in asked.items() for token in sorted(tokens)]
        jobs = [(before, _forcing(token)) for before, token in forced]
        found: dict[Encoded, dict[int, float]] = {before: {} for before in asked}
        failed: Answered = {}
        for (before, token), draw in zip(forced, self._run(jobs), strict=True):
            if isinstance(draw, Failure):
                failed[before] = draw
            elif draw.ids != (token,):
                raise BackendError("verl's server ignored logit_bias, so the probe cannot read it")
            else:
                found[before][token] = draw.logprobs[0]
        return {**found, **failed}

    def _run(self, jobs: Sequence[_Job]) -> list[Draw | Failure]:
        prompts = {row: self._prompt(row) for row in dict.fromkeys(row for row, _ in jobs)}
        # To verl, `logprobs` is a switch.
        requests = [{**prompts[row], "sampling_params": {**own, "logprobs": True}} for row, own in jobs]
        return [self._draw(reply) for reply in self._send(requests)]

    def _prompt(self, row: Encoded) -> dict[str, Any]:
        return {
            "prompt_ids": list(self._encoder.collapsed(row)),
            "image_data": [self.render(view) for view in row.views],
            "mm_processor_kwargs": dict(self._encoder.pixels.settings),
        }

    def _draw(self, reply: Any) -> Draw | Failure:
        if isinstance(reply, ValueError):  # Ray's wrapper puts the cause on its last line
            return Failure(f"verl's server refuses the request: {str(reply).strip().splitlines()[-1]}")
        if isinstance(reply, BaseException):
            raise BackendError(f"verl's server failed: {brief(reply)}") from reply
        if reply.stop_reason != "completed":
            return Failure(f"verl's server ended the request as {reply.stop_reason!r}")
        self.weights = reply.extra_fields["global_steps"]
        finite = all(map(math.isfinite, reply.log_probs))
        return Draw(tuple(reply.token_ids), tuple(reply.log_probs)) if finite else NOT_FINITE


def _forcing(token: int) -> dict[str, Any]:
    """Not by `allowed_token_ids`: vLLM 0.24 can leave that mask on a batch row for a later rollout."""
    return {"max_tokens": 1, "temperature": 0.0, "detokenize": False, "logit_bias": {token: 100.0}}
