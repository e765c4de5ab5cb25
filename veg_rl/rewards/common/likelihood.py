"""The training forward pass that teaching and GRPO share. It gives log-probabilities of chosen tokens."""

import logging
from collections.abc import Sequence
from typing import Any

import torch

from veg_rl.agent.dialect import Dialect
from veg_rl.backends.checkpoint import avoid_cudnn_attention, under_adapter
from veg_rl.backends.hf.backend import TransformersBackend
from veg_rl.backends.hf.precision import warn_if_emulated
from veg_rl.backends.hf.shared.attention import follow_paths_when_recomputed
from veg_rl.backends.hf.shared.layout import Layout
from veg_rl.backends.hf.vision import Features, FeatureStore, feature_inputs, takes_features, tower_weights
from veg_rl.backends.tokens.batches import cache_bytes
from veg_rl.backends.tokens.encoding import Encoded
from veg_rl.images import View
from veg_rl.models.encoders import make_encoder
from veg_rl.rewards.common.rows import Rows, SeparateRows, SharedRow
from veg_rl.rewards.common.sharding import engine_of, gather_head, prepare_engine, reshard

log = logging.getLogger(__name__)


class Likelihood:
    """A trainer's part. Its model must have TRL's fused LM head, and its settings our `CacheSettings`."""

    def __init__(self, model: Any, processor: Any, dialect: Dialect, args: Any, accelerator: Any) -> None:
        self._model, self._args, self._accelerator = model, args, accelerator
        prepare_engine(args, accelerator)
        avoid_cudnn_attention()
        under_adapter(model).use_kernels = False  # or `train()` would fetch some from the hub
        if getattr(model, "is_loaded_in_4bit", False):  # TRL gives such an adapter 16 bits
            for weight in (own for own in model.parameters() if own.requires_grad):
                weight.data = weight.data.float()
        self._warn_of_rounding()
        self.encoder = make_encoder(processor, dialect)
        self._layout: Layout | None = None
        self._features: dict[View, Features] = {}  # of the current batch
        self.store: FeatureStore | None = None  # only if the vision encoder is frozen
        model = under_adapter(self._model)
        warn_if_emulated(model)
        if takes_features(model) and not any(weight.requires_grad for weight in tower_weights(model)):
            cap = cache_bytes(torch.device("cpu"), self._args.cache_gib)
            self.store = FeatureStore(model, self.encoder, cap, self._args.feature_dir)

    def _warn_of_rounding(self) -> None:
        keeps_float32 = self._accelerator.mixed_precision != "no" and engine_of(self._args)
        trained = (weight for weight in self._model.parameters() if weight.requires_grad)
        if not keeps_float32 and any(weight.element_size() < 4 for weight in trained):
            log.warning(
                "The trained weights have 16 bits, so small updates will round to nothing. "
                "Load the model in float32 and set `bf16`, or use LoRA, FSDP or DeepSpeed."
            )

    def backend(self, model: Any, batch_size: int) -> TransformersBackend:
        """A backend on unsharded weights. Creating it also verifies whether prefix sharing works."""
        backend = TransformersBackend(
            model, self.encoder, batch_size, cache_gib=self._args.cache_gib, store=self.store
        )
        if backend.layout and not self._layout:
            follow_paths_when_recomputed(under_adapter(model).get_decoder())
        self._layout = backend.layout
        return backend

    def hold_features(self, backend: TransformersBackend, sequences: Sequence[Encoded]) -> None:
        """Keep a frozen vision encoder's features in CPU memory, for forward passes over these sequences."""
        if self.store:
            for view in (view for row in sequences for view in row.views if view not in self._features):
                self._features[view] = backend.features(view).to("cpu")

    def drop_features(self) -> None:
        self._features = {}

    def _drop_input_hooks(self) -> None:
        """Remove the hooks that make the embeddings require a gradient.

        Gradient checkpointing adds them each time that it is enabled, but only the reentrant kind needs them.
        They would make the backward pass run through a frozen vision encoder too.
        """
        for hooks in (module._forward_hooks for module in self._model.modules() if module._forward_hooks):
            for key, hook in list(hooks.items()):
                if getattr(hook, "__name__", None) == "make_inputs_require_grads":
                    del hooks[key]
        if (self._args.gradient_checkpointing_kwargs or {}).get("use_reentrant"):
            self._model.enable_input_require_grads()

    def _rows(self, sequences: Sequence[Encoded]) -> Rows:
        if self._layout:
            return SharedRow(sequences, self.encoder, self._layout)
        return SeparateRows(sequences, self.encoder, getattr(self._args, "pad_to_multiple_of", None))

    def log_probs(
        self, model: Any, sequences: Sequence[Encoded], wanted: Sequence[Sequence[int]], **arguments: Any
    ) -> Any:
        """The fused head's output, in one row: each sequence's `wanted` tokens, one after another."""
        device, bare = self._accelerator.device, under_adapter(self._accelerator.unwrap_model(model))
        rows = self._rows(sequences)
        if self._features:
            arguments |= feature_inputs(bare, [self._features[view].to(device) for view in rows.views])
        else:
            arguments |= {key: own.to(device) for key, own in self.encoder.pixel_inputs(rows.views).items()}
        self._drop_input_hooks()
        gather_head(model)
        with self._accelerator.autocast():
            output = rows.run(model, bare, wanted, arguments, device)
        if not torch.is_grad_enabled():
            reshard(model)
        return output
