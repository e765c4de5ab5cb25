"""The vLLM backend. It starts an engine, and sends it the same token ids as the transformers backend uses."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self

from veg_rl.backends.checkpoint import Checkpoint
from veg_rl.backends.tokens.batches import isolating
from veg_rl.backends.tokens.encoding import Encoded, Encoder
from veg_rl.backends.tokens.scoring import NOT_FINITE, Answered, Asked, score_rows, token_by_token
from veg_rl.backends.tokens.turns import TurnRules
from veg_rl.backends.vllm.queue import EngineQueue, sampling_params
from veg_rl.backends.vllm.startup import (
    decisive,
    engine_arguments,
    import_vllm,
    is_trained,
    start_engine,
    unservable,
    weights_file,
)
from veg_rl.errors import InputError
from veg_rl.images import Box, Photo, Size, View
from veg_rl.protocol import Completion, Conversation, Failure, Generate, Message, Preview, Score, Scores

_NOISE = View(Photo("", "", Size(128, 128)), Box(0, 0, 128, 128), Size(128, 128), fill="noise")
_TRIAL = Conversation((Message("user", (_NOISE, "What is this?")),))


class VllmBackend:
    """Make one with `load`, and `close` it to free the GPUs."""

    def __init__(
        self,
        llm: Any,
        encoder: Encoder,
        checkpoint: Checkpoint,
        batch_size: int,
        engine_args: Mapping[str, Any],
    ) -> None:
        self.batch_size = batch_size
        self._queue = EngineQueue(llm, encoder)
        self._encoder = encoder
        self._checkpoint, self._digests = checkpoint, checkpoint.digests()
        self._dtype = str(llm.model_config.dtype).removeprefix("torch.")
        self._engine_args = decisive(engine_args)
        self._rules = TurnRules(encoder, checkpoint.config, checkpoint.eos_ids(), self._queue.context)
        self._adapter = None
        if checkpoint.base:
            folder = str(weights_file(checkpoint).parent)
            self._adapter = import_vllm().lora.request.LoRARequest("adapter", 1, folder)

    @classmethod
    def load(
        cls,
        checkpoint: Checkpoint,
        encoder: Encoder,
        *,
        dtype: str | None = None,
        tensor_parallel_size: int = 1,
        engine_args: Mapping[str, Any] | None = None,
    ) -> Self:
        """By default in vLLM's choice of precision on a GPU, or in float32 on the CPU.

        `engine_args` are further keywords of `vllm.LLM`, such as `max_model_len`.
        """
        given = {} if engine_args is None else engine_args
        arguments = engine_arguments(checkpoint, encoder, tensor_parallel_size, given)
        on_cpu = import_vllm().platforms.current_platform.is_cpu()
        llm = start_engine(arguments | {"dtype": dtype or ("float32" if on_cpu else "auto")})
        backend = cls(llm, encoder, checkpoint, 4 if on_cpu else 32, given)
        try:
            backend._verify()
        except BaseException:
            backend.close()
            raise
        return backend

    def describe(self) -> Mapping[str, Any]:
        return {
            "name": self._checkpoint.name,
            "backend": "vllm",
            **self._digests,
            "dtype": self._dtype,
            "head": None if self._dtype == "float32" else "float32",  # unless `engine_args` say otherwise
            "engine_args": self._engine_args,
            "resolution": self._encoder.resolution(),
        }

    def generate(self, requests: Sequence[Generate]) -> list[Completion | Failure]:
        return isolating(self._generate, requests)

    def score(self, requests: Sequence[Score]) -> list[Scores | Failure]:
        read = partial(token_by_token, self._read_next)
        return isolating(lambda some: score_rows(self._encoder, some, read), requests)

    def preview(self, request: Score) -> Preview:
        return self._encoder.preview(request)

    def usage(self) -> dict[str, int]:
        """The prompt tokens served so far, and how many of them came from the prefix cache."""
        return dict(self._queue.usage)

    def close(self) -> None:
        self._queue.close()

    def _verify(self) -> None:
        """Raise unless the engine reads an image as the processor does, and the adapter has an effect."""
        job = (self._encoder.encode(_TRIAL), _reading(range(32)))
        (reply,) = self._queue.run([job], self._adapter)
        if isinstance(reply, Failure):
            raise InputError(f"vLLM cannot serve {self._checkpoint.name}: {reply.error}")
        if self._adapter and is_trained(self._checkpoint):
            (plain,) = self._queue.run([job])
            if not isinstance(plain, Failure) and _logprobs(plain) == _logprobs(reply):
                raise unservable(self._checkpoint, "the scores are the same without it")
        self._queue.usage.subtract(dict(self._queue.usage))

    def _generate(self, requests: Sequence[Generate]) -> list[Completion | Failure]:
        prompts = {request: self._encoder.encode(request.conversation) for request in requests}
        rules = self._rules
        jobs = {r: (p, sampling_params(rules, r, p)) for r, p in prompts.items() if rules.room(r, p)}
        outputs = dict(zip(jobs, self._queue.run(list(jobs.values()), self._adapter), strict=True))
        return [self._completion(request, prompts[request], outputs.get(request)) for request in requests]

    def _completion(self, request: Generate, prompt: Encoded, output: Any) -> Completion | Failure:
        if output is None:
            return self._rules.completion(request, prompt, ())
        if isinstance(output, Failure):
            return output
        if not math.isfinite(output.cumulative_logprob):
            return NOT_FINITE
        return self._rules.completion(request, prompt, output.token_ids)

    def _read_next(self, asked: Asked) -> Answered:
        """Send one job per context. `prompt_logprobs` needs fewer jobs, but skips the prefix cache."""
        jobs = [(before, _reading(tokens)) for before, tokens in asked.items()]
        outputs = zip(asked, self._queue.run(jobs, self._adapter), strict=True)
        return {before: out if isinstance(out, Failure) else _logprobs(out) for before, out in outputs}


def _reading(tokens: Iterable[int]) -> dict[str, Any]:
    return {"max_tokens": 1, "temperature": 0.0, "detokenize": False, "logprob_token_ids": sorted(tokens)}


def _logprobs(output: Any) -> dict[int, float]:
    return {token: entry.logprob for token, entry in output.logprobs[0].items()}
