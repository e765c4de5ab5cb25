"""Submits rows of token ids to a running vLLM engine, and checks that it read exactly those tokens."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from cachetools import LRUCache
from PIL import Image

from veg_rl.backends.tokens.batches import through_cache
from veg_rl.backends.tokens.encoding import Encoded, Encoder, Tokens
from veg_rl.backends.tokens.turns import TurnRules
from veg_rl.backends.vllm.startup import import_vllm
from veg_rl.errors import BackendError, brief
from veg_rl.images import UnusableImage, View
from veg_rl.protocol import Failure, Generate

_NEVER = -1e9  # a bias on a logit
_CACHE_BYTES = 2 * 2**30

Job = tuple[Encoded, Mapping[str, Any]]  # a prompt, and the keywords of its `SamplingParams`


class Draw(NamedTuple):
    """Sampled tokens, each with its log-probability under the distribution that it was drawn from."""

    ids: Tokens
    logprobs: tuple[float, ...]


def sampling_params(rules: TurnRules, request: Generate, prompt: Encoded) -> dict[str, Any]:
    """The keywords of `SamplingParams`. All are given, or the checkpoint's defaults could fill them in."""
    return {
        **request.decoding.model_dump(),
        "min_p": 0.0,
        "frequency_penalty": 0.0,
        "repetition_penalty": 1.0,
        "seed": request.seed,
        "max_tokens": rules.room(request, prompt),
        "logit_bias": dict.fromkeys(rules.banned_ids, _NEVER),
        "ignore_eos": True,
        "stop_token_ids": sorted(rules.stop_ids),
        "stop": request.stop or None,
        "detokenize": bool(request.stop),
        "skip_special_tokens": False,
        "spaces_between_special_tokens": False,
        "logprobs": 0,  # only the sampled token's, which also reveals non-finite logits
    }


class EngineQueue:
    def __init__(self, llm: Any, encoder: Encoder, image_settings: Mapping[str, Any] | None = None) -> None:
        """`image_settings` go with each prompt, for an engine that was started without them."""
        self.context: int = llm.model_config.max_model_len
        self.usage = Counter(prompt_tokens=0, cached_tokens=0)
        self._vllm = import_vllm()
        self._llm = llm
        self._encoder = encoder
        self._image_settings = image_settings
        self._images: LRUCache[View, tuple[Image.Image, str]] = LRUCache(
            _CACHE_BYTES, getsizeof=lambda entry: 4 * entry[0].width * entry[0].height
        )

    def run(self, jobs: Sequence[Job], adapter: Any = None) -> list[Any | Failure]:
        """Each job's `CompletionOutput`. One that vLLM refuses fails alone."""
        if self._llm is None:
            raise BackendError("the vLLM engine is closed")
        replies: dict[int, Any] = {}
        queued: dict[int, Encoded] = {}
        for index, (row, settings) in enumerate(jobs):
            if len(row.ids) >= self.context:
                replies[index] = Failure(f"{len(row.ids)} tokens fill vLLM's max_model_len, {self.context}")
                continue
            try:
                sampling = self._vllm.SamplingParams(**settings)
                self._llm.enqueue([self._prompt(row)], sampling, lora_request=adapter, use_tqdm=False)
                queued[index] = row
            except UnusableImage as error:
                replies[index] = Failure(str(error))
            except (ValueError, self._vllm.exceptions.VLLMValidationError) as error:
                replies[index] = Failure(f"vLLM refuses the request: {brief(error)}")
                # vLLM now treats its images as cached although they never arrived, so reset that cache.
                replies |= self._finish(queued)
                queued = {}
                self._llm.reset_mm_cache()
            except self._vllm.v1.engine.exceptions.EngineDeadError:
                raise _stopped() from None
        replies |= self._finish(queued)
        return [replies[index] for index in range(len(jobs))]

    def close(self) -> None:
        if self._llm is not None:
            self._llm.llm_engine.engine_core.shutdown()
            self._llm = None

    def _finish(self, queued: Mapping[int, Encoded]) -> dict[int, Any | Failure]:
        try:
            outputs = self._llm.wait_for_completion(use_tqdm=False)  # in the order that they were queued
        except self._vllm.v1.engine.exceptions.EngineDeadError:
            raise _stopped() from None
        outputs = outputs[len(outputs) - len(queued) :]  # any before them were left by an interrupted call
        return {index: self._reply(queued[index], out) for index, out in zip(queued, outputs, strict=True)}

    def _reply(self, row: Encoded, output: Any) -> Any | Failure:
        (reply,) = output.outputs
        if reply.finish_reason not in ("stop", "length"):
            return Failure(f"vLLM ended the request with {reply.finish_reason!r}")
        if tuple(output.prompt_token_ids) != row.ids:
            return Failure(
                f"vLLM read other tokens than the model's processor gives ({len(output.prompt_token_ids)} "
                f"against {len(row.ids)}); use the transformers engine"
            )
        self.usage.update(prompt_tokens=len(row.ids), cached_tokens=output.num_cached_tokens or 0)
        return reply

    def _prompt(self, row: Encoded) -> dict[str, Any]:
        prompt: dict[str, Any] = {"prompt_token_ids": list(self._encoder.collapsed(row))}
        if images := through_cache(self._images, row.views, _render):
            prompt["multi_modal_data"] = {"image": [image for image, _ in images]}
            prompt["multi_modal_uuids"] = {"image": [uuid for _, uuid in images]}
        if self._image_settings:
            prompt["mm_processor_kwargs"] = dict(self._image_settings)
        return prompt


def _render(views: Sequence[View]) -> Iterator[tuple[View, tuple[Image.Image, str]]]:
    """vLLM trusts a known uuid over the pixels, so the uuid is a hash of the pixels."""
    for view in views:
        image = view.render()
        yield view, (image, f"{image.width}x{image.height}-{hashlib.sha256(image.tobytes()).hexdigest()}")


def _stopped() -> BackendError:
    return BackendError("the vLLM engine has stopped; its log above says why")
