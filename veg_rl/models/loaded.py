"""A model that the caller has loaded, and may be training. We borrow it, and leave it as we found it."""

import copy
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from accelerate.utils import extract_model_from_parallel
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, PreTrainedModel

from veg_rl.agent.loading import REMEMBERED, published_dialect
from veg_rl.backends.checkpoint import Checkpoint, under_adapter
from veg_rl.backends.families import family_of
from veg_rl.backends.hf.backend import TransformersBackend, default_batch_size
from veg_rl.backends.hf.vision import FeatureStore, tower_weights
from veg_rl.backends.tokens.encoding import Encoder
from veg_rl.errors import InputError
from veg_rl.seeds import keeping_random_state

# What changes the output of a PEFT layer, beside its weights.
_ADAPTER_STATE = ("_active_adapter", "_disable_adapters", "scaling")


@dataclass(frozen=True)
class Loaded:
    model: Any  # with any PEFT wrapper, but without those of DDP, DeepSpeed and torch.compile
    processor: Any

    @classmethod
    def of(cls, pair: Sequence[Any]) -> Self:
        if len(pair) != 2 or not isinstance(pair[0], torch.nn.Module):
            kinds = ", ".join(type(each).__name__ for each in pair[:3])
            raise InputError(f"give a loaded model as (model, processor), not as ({kinds})")
        _refuse_shards(pair[0])
        model = extract_model_from_parallel(pair[0], keep_torch_compile=False)
        bare = under_adapter(model)
        known = (
            isinstance(bare, PreTrainedModel) and type(bare.config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        )
        if not known or bare.config.is_encoder_decoder or not bare.can_generate():
            raise InputError(
                f"{type(bare).__name__} is not an image-text-to-text decoder; "
                "load the model with AutoModelForImageTextToText"
            )
        return cls(model, _with_template(pair[1]))

    @property
    def name(self) -> str:
        """Where it was loaded from. For an adapter, that is the base model."""
        bare = under_adapter(self.model)
        name = str(bare.name_or_path)
        return str(Path(name).resolve()) if name and Path(name).is_dir() else name or type(bare).__name__

    def default_dialect(self) -> str | Path | None:
        """As for a checkpoint. PEFT forgets an adapter's folder, but the processor may come from it."""
        bare = under_adapter(self.model)
        adapter = self.processor.tokenizer.name_or_path if hasattr(self.model, "peft_config") else None
        names = [str(name) for name in (adapter, bare.name_or_path) if name]
        for name in names:
            with suppress(OSError, ValueError):  # the folder that it was loaded from is gone
                if remembered := Checkpoint(name, bare.config).file(REMEMBERED):
                    return remembered
        return next(filter(None, map(published_dialect, names)), family_of(bare.config).dialect)

    def backend(
        self,
        encoder: Encoder,
        batch_size: int | None,
        cache_gib: float | None,
        feature_dir: str | Path | None,
    ) -> TransformersBackend:
        """A new backend with empty caches. No cheap test shows whether the weights have changed."""
        bare = under_adapter(self.model)
        if feature_dir and _adapts_the_tower(bare):
            raise InputError("`feature_dir` cannot be used with a loaded adapter on the vision encoder")
        store = FeatureStore(bare, encoder, 0, feature_dir) if feature_dir else None
        size = batch_size or default_batch_size(bare.device)
        return _Borrowing(self, encoder, size, cache_gib=cache_gib, store=store)


class _Borrowing(TransformersBackend):
    def __init__(self, loaded: Loaded, encoder: Encoder, batch_size: int, **options: Any) -> None:
        super().__init__(loaded.model, encoder, batch_size, **options)
        self._name = loaded.name

    def describe(self) -> Mapping[str, Any]:
        """The digest has a key of its own, because it never equals that of the same weights in a file."""
        return {**super().describe(), "weights_in_memory": self._digest}

    @cached_property
    def _digest(self) -> str:
        """So that an audit cannot resume after a training step."""
        state = [[vars(module).get(key) for key in _ADAPTER_STATE] for module in self._model.modules()]
        digest = hashlib.sha256(repr(state).encode())
        for weight in filter(torch.is_tensor, self._model.state_dict().values()):
            digest.update(weight.flatten().contiguous().cpu().view(torch.uint8).numpy().data)
        return digest.hexdigest()[:32]

    @contextmanager
    def _inference(self) -> Iterator[None]:
        # Autocast keeps its casts of the weights until its block ends. Ours have no gradient, so they must
        # not reach the caller's forward pass, and the caller's may be from before an optimizer step.
        caching = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        try:
            with keeping_random_state(), super()._inference():
                yield
        finally:
            torch.set_autocast_cache_enabled(caching)


def _refuse_shards(model: torch.nn.Module) -> None:
    wrapped = any(isinstance(module, FSDPModule | FullyShardedDataParallel) for module in model.modules())
    if wrapped or any(
        isinstance(weight, DTensor) or hasattr(weight, "ds_id") for weight in model.parameters()
    ):
        raise InputError(
            "the model is sharded (FSDP, ZeRO-3 or tensor parallelism), and would hang, because each process "
            "runs its own number of forward passes; give the `base_url` of a server that has its weights"
        )


def _with_template(processor: Any) -> Any:
    if not (hasattr(processor, "tokenizer") and hasattr(processor, "image_processor")):
        raise InputError(
            f"{type(processor).__name__} is not a processor of text and images; load it with AutoProcessor"
        )
    if not processor.chat_template:  # older checkpoints keep it with the tokenizer
        processor = copy.copy(processor)
        processor.chat_template = processor.tokenizer.chat_template
    if not processor.chat_template:
        raise InputError("the processor has no chat template")
    return processor


def _adapts_the_tower(model: Any) -> bool:
    """Stored features are named by the tower's weights, which stay the same when an adapter is turned off."""
    tower = set(tower_weights(model))
    adapted = (module for module in model.modules() if _ADAPTER_STATE[0] in vars(module))
    return any(not tower.isdisjoint(module.parameters()) for module in adapted)
