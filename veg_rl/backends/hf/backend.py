"""The transformers backend: an image-text-to-text model in this process, on the CPU or a GPU."""

import gc
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
from transformers import GenerationConfig

from veg_rl.backends.checkpoint import Checkpoint, loading_alone, under_adapter
from veg_rl.backends.families import family_of
from veg_rl.backends.hf.passes import Passes, PlainPasses, batches
from veg_rl.backends.hf.precision import float32_head, warn_if_emulated
from veg_rl.backends.hf.sampling import RowLimits, SeededSampler
from veg_rl.backends.hf.shared.layout import Layout
from veg_rl.backends.hf.shared.passes import SharedPasses
from veg_rl.backends.hf.shared.proof import can_share
from veg_rl.backends.hf.shared.states import StatePasses
from veg_rl.backends.hf.vision import Features, FeatureStore, ImageInputs
from veg_rl.backends.tokens.batches import FEATURES_SHARE, Serve, cache_bytes, isolating
from veg_rl.backends.tokens.encoding import Encoded, Encoder
from veg_rl.backends.tokens.scoring import NOT_FINITE, Found, Wanted, score_rows
from veg_rl.backends.tokens.turns import TurnRules
from veg_rl.errors import InputError, brief
from veg_rl.images import View
from veg_rl.protocol import Completion, Failure, Generate, Preview, Score, Scores
from veg_rl.settings.audit import BATCH_SIZE, CPU_BATCH_SIZE

log = logging.getLogger(__name__)
R = TypeVar("R", Generate, Score)
T = TypeVar("T")

_TOO_LARGE = Failure("out of GPU memory, even at batch size 1; lower --max-pixels or --max-tokens")


class TransformersBackend:
    """Its caches are valid for one set of weights, so make a new backend after a weight update.

    `cache_gib` caps them: by default at half the GPU's free memory, or 2 GiB. 0 turns prefix sharing off.
    """

    def __init__(
        self,
        model: Any,
        encoder: Encoder,
        batch_size: int,
        checkpoint: Checkpoint | None = None,
        *,
        cache_gib: float | None = None,
        store: FeatureStore | None = None,
    ) -> None:
        _refuse_wrapper_only_adapter(model)
        self._model = under_adapter(model)
        self._store = store
        self._encoder = encoder
        self._name = checkpoint.name if checkpoint else self._model.name_or_path
        self._digests = checkpoint.digests() if checkpoint else {"weights": None}
        config = self._model.config
        context = getattr(config.get_text_config(), "max_position_embeddings", None) or 2**31
        self._rules = TurnRules(encoder, config, self._model.generation_config.eos_token_id, context)
        with self._inference():
            shares = cache_gib != 0 and can_share(self._model, encoder)
        self._shares_state = shares and family_of(config).shares_state
        # None if no keys are shared.
        self.layout = Layout(self._model, encoder) if shares and not self._shares_state else None
        self._start(batch_size, cache_bytes(self._model.device, cache_gib))

    @classmethod
    def load(
        cls,
        checkpoint: Checkpoint,
        encoder: Encoder,
        *,
        device: str | None = None,
        dtype: str | None = None,
        batch_size: int | None = None,
        cache_gib: float | None = None,
        feature_dir: str | Path | None = None,
    ) -> Self:
        """By default on the GPU in the checkpoint's own precision, or else on the CPU in float32."""
        device = device or ("cuda" if torch.cuda.is_available() else "cpu")
        try:
            torch.empty(0, device=device)
        except (RuntimeError, AssertionError) as error:
            raise InputError(f"cannot use the device {device!r}: {brief(error)}") from None
        on_cpu = torch.device(device).type == "cpu"
        with loading_alone():
            # Weights are quantised where they load.
            placed: dict[str, Any] = {"device_map": {"": device}} if checkpoint.in_4bit else {}
            model = checkpoint.load_model(dtype or ("float32" if on_cpu else "auto"), **placed).to(device)
        warn_if_emulated(model)
        store = FeatureStore(under_adapter(model), encoder, 0, feature_dir) if feature_dir else None
        size = batch_size or default_batch_size(model.device)
        return cls(model, encoder, size, checkpoint, cache_gib=cache_gib, store=store)

    def describe(self) -> Mapping[str, Any]:
        return {
            "name": self._name,
            "backend": "transformers",
            **self._digests,
            "dtype": str(self._model.dtype).removeprefix("torch."),
            "quantization": "nf4" if getattr(self._model, "is_loaded_in_4bit", False) else None,
            "device": self._model.device.type,
            "resolution": self._encoder.resolution(),
        }

    def generate(self, requests: Sequence[Generate]) -> list[Completion | Failure]:
        return self._serve(self._generate, requests)

    def score(self, requests: Sequence[Score]) -> list[Scores | Failure]:
        with float32_head(self._model):
            return self._serve(self._score, requests)

    def preview(self, request: Score) -> Preview:
        return self._encoder.preview(request)

    def features(self, view: View) -> Features:
        """The vision encoder's output for a view, for families that accept it in place of pixels."""
        with self._inference() if view not in self._images else nullcontext():
            return self._images.features([view])[0]

    def forget(self) -> None:
        """Empty the feature and prefix caches, so that later requests do not benefit from earlier ones."""
        self._start(self.batch_size, self._cache_bytes)

    def _start(self, batch_size: int, cap: int) -> None:
        self.batch_size, self._cache_bytes = batch_size, cap
        features = int(cap * FEATURES_SHARE)
        self._images = ImageInputs(self._model, self._encoder, features, self._store)
        parts = self._model, self._encoder, self._images, batch_size
        uncached = StatePasses if self._shares_state else PlainPasses
        self._passes: Passes = SharedPasses(*parts, cap - features) if self.layout else uncached(*parts)

    def _serve(self, serve: Serve[R, T], requests: Sequence[R]) -> list[T | Failure]:
        self._images.prepare(view for request in requests for view in request.conversation.views)
        before = self.batch_size, self._cache_bytes
        with self._inference():
            replies = self._within_memory(serve, requests)
        if _TOO_LARGE in replies:  # one request was too large, so restore the batch size and cache
            self._start(*before)
        elif self.batch_size != before[0]:
            log.warning("Out of GPU memory, so the batch size is now %d.", self.batch_size)
        return replies

    def _within_memory(self, serve: Serve[R, T], requests: Sequence[R]) -> list[T | Failure]:
        """Halve the batch size and cache until they fit in memory. A request that never fits fails."""
        while True:
            with suppress(torch.OutOfMemoryError):
                return isolating(serve, requests)
            at_minimum = self.batch_size == 1 and not self._cache_bytes
            self._start(max(1, self.batch_size // 2), self._cache_bytes // 2 if self.batch_size > 1 else 0)
            gc.collect()
            torch.cuda.empty_cache()
            if at_minimum and len(requests) == 1:
                return [_TOO_LARGE]
            if at_minimum:
                return [reply for request in requests for reply in self._within_memory(serve, [request])]

    def _generate(self, requests: Sequence[Generate]) -> list[Completion | Failure]:
        prompts = {request: self._encoder.encode(request.conversation) for request in requests}
        replies: dict[Generate, Completion | Failure] = {}
        for decoding in dict.fromkeys(request.decoding for request in prompts):
            alike = [r for r in prompts if r.decoding == decoding and self._rules.room(r, prompts[r])]
            for batch in batches(alike, self.batch_size, lambda request: len(prompts[request].ids)):
                replies.update(zip(batch, self._sample(batch, [prompts[r] for r in batch]), strict=True))
        # A prompt that leaves no room gets an empty reply.
        return [replies.get(r) or self._rules.completion(r, prompts[r], ()) for r in requests]

    def _sample(self, requests: list[Generate], prompts: list[Encoded]) -> list[Completion | Failure]:
        rules = self._rules
        sampler = SeededSampler(requests[0].decoding, [r.seed for r in requests], rules.banned_ids)
        sampled = self._passes.sample(prompts, sampler, RowLimits(rules, requests, prompts))
        rows = zip(requests, prompts, sampled, sampler.broken.tolist(), strict=True)
        return [NOT_FINITE if broken else rules.completion(r, p, ids) for r, p, ids, broken in rows]

    def _score(self, requests: Sequence[Score]) -> list[Scores | Failure]:
        return score_rows(self._encoder, requests, self._read)

    def _read(self, wanted: Wanted) -> Found:
        found: Found = {}
        for rows, logits in self._passes.logits({row: max(map(len, wanted[row])) for row in wanted}):
            places = [
                (index, step, token)
                for index, row in enumerate(rows)
                for tail in wanted[row]
                for step, token in enumerate(tail, -len(tail))
            ]
            values = iter(logits.float().log_softmax(-1)[tuple(torch.tensor(places).T)].tolist())
            for row in rows:
                found[row] = {tail: sum(next(values) for _ in tail) for tail in wanted[row]}
        return found

    @contextmanager
    def _inference(self) -> Iterator[None]:
        """No gradient, no dropout, and none of the checkpoint's generation defaults."""
        model, base = self._model, self._model.base_model
        # Each module gets its own mode back: a trainer may keep a frozen vision encoder in eval mode.
        training = [module for module in model.modules() if module.training]
        defaults = model.generation_config
        # Qwen keeps its last prompt's rotary offset, which a caller who is decoding from a cache still needs.
        offset = {name: value for name, value in vars(base).items() if name == "rope_deltas"}
        try:
            for module in training:
                module.training = False
            model.generation_config = GenerationConfig()
            with torch.no_grad():
                yield
        finally:
            for module in training:
                module.training = True
            model.generation_config = defaults
            vars(base).update(offset)


def default_batch_size(device: torch.device) -> int:
    return CPU_BATCH_SIZE if device.type == "cpu" else BATCH_SIZE


def _refuse_wrapper_only_adapter(model: Any) -> None:
    """We run the layers under PEFT's wrapper, so an adapter that needs the wrapper would have no effect."""
    for config in getattr(model, "peft_config", {}).values():
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            raise InputError("adapters that learn a prompt, and activated LoRA, are not supported; use LoRA")
