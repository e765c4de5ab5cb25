"""A transformers checkpoint, on disk or on the hub: inspect it without its weights, or load it."""

import hashlib
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    BitsAndBytesConfig,
    GenerationConfig,
)
from transformers.integrations import deepspeed
from transformers.utils import cached_file

from veg_rl.errors import InputError, brief
from veg_rl.files import read_json

TRAINED_IN_4BIT = "veg_rl_4bit.json"  # beside an adapter
# On a GPU transformers would fetch kernels from the hub, which fails offline, and which no test has run.
NO_HUB_KERNELS = {"use_kernels": False}
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin")
_CONFIGURATION = ("*config.json", "chat_template.*", "*token*.json", "*.model", "vocab.*", "merges.txt")
_VERL_ADAPTER = "lora_adapter"  # verl's merger leaves it inside the folder of the base weights
_BESIDE_AN_ADAPTER = ("non_lora_state_dict.bin", "non_lora_trainables.bin", "vit.safetensors")
_OF_A_PROCESSOR = ("preprocessor_config.json", "processor_config.json")
_RAM_EFFICIENT = "FSDP_CPU_RAM_EFFICIENT_LOADING"
_OR_NONE = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}


@dataclass(frozen=True)
class Checkpoint:
    name: str  # a hub id, or the absolute path of a folder
    config: Any
    base: "Checkpoint | None" = None  # the base model, if this is a PEFT adapter
    in_4bit: bool = False  # the language model's layers are quantised as they load

    @classmethod
    def find(cls, model: str | Path, *, in_4bit: bool | None = None) -> Self:
        """Check that this is a vision-language model, without fetching its weights.

        An adapter that was trained on 4-bit weights is applied to those, unless `in_4bit` says otherwise.
        """
        found = cls._find(model)
        if not found.base and (Path(found.name) / _VERL_ADAPTER / "adapter_config.json").exists():
            raise InputError(
                f"{found.name} has an adapter in {_VERL_ADAPTER}/, which its weights do not include; give "
                f"{Path(found.name) / _VERL_ADAPTER} to apply it, or move it away to use the weights alone"
            )
        if found.base and (apart := [name for name in _BESIDE_AN_ADAPTER if Path(found.name, name).exists()]):
            raise InputError(
                f"{found.name} keeps trained weights in {apart[0]}, apart from its adapter, and they would "
                "be left out; merge both with the script of the trainer that made them, and give that folder"
            )
        if in_4bit is None:
            in_4bit = bool(found.base and _file(found.name, TRAINED_IN_4BIT))
        if in_4bit and not find_spec("bitsandbytes"):
            raise InputError(
                "4-bit weights need bitsandbytes; run `pip install '.[qlora]'` in veg-rl's folder"
            )
        return replace(found, in_4bit=in_4bit)

    @classmethod
    def _find(cls, model: str | Path) -> Self:
        path = Path(model)
        name = str(path.resolve()) if path.is_dir() else str(model)
        if not path.is_dir() and (name.count("/") > 1 or name.startswith((".", "/", "~")) or path.exists()):
            raise InputError(f"unknown model {name!r}: no such folder")
        try:
            if adapter := _file(name, "adapter_config.json"):
                base = cls._find(_base_of(adapter))
                return cls(name, base.config, base)
            if path.is_dir() and not (path / "config.json").exists():
                raise InputError(f"unknown model {name!r}: the folder has no config.json")
            config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        except InputError:
            raise
        except (OSError, ValueError) as error:
            where = "its config.json is unusable" if path.is_dir() else "not a folder, nor found on the hub"
            raise InputError(f"unknown model {name!r}: {where} ({brief(error)})") from None
        if type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or config.is_encoder_decoder:
            raise InputError(f"{name} is a {config.model_type} model, not an image-text-to-text decoder")
        return cls(name, config)

    def file(self, name: str) -> Path | None:
        """The path of a small file, such as a config, in this checkpoint or else in its base model."""
        return _file(self.name, name) or (self.base.file(name) if self.base else None)

    def digests(self) -> dict[str, str]:
        """So that a run cannot resume after the model was retrained, or its settings or template edited."""
        weights = self._digest(_WEIGHTS) + "+nf4" * self.in_4bit
        return {"weights": weights, "configuration": self._digest(_CONFIGURATION)}

    def _digest(self, patterns: Sequence[str]) -> str:
        under = f"{self.base._digest(patterns)}+" if self.base else ""
        folder = Path(self.name)
        if not folder.is_dir():
            marker = self.file("adapter_config.json" if self.base else "config.json")
            assert marker is not None
            return under + marker.parent.name  # the hub's cache names a snapshot by its commit
        digest = hashlib.sha256()
        for path in sorted(path for pattern in patterns for path in folder.glob(pattern)):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return under + digest.hexdigest()[:32]

    def eos_ids(self) -> Any:
        """The token or tokens at which transformers would stop generating."""
        if stored := (self.base or self).file("generation_config.json"):
            return read_json(stored).get("eos_token_id")
        return GenerationConfig.from_model_config(self.config).eos_token_id

    def load_processor(self) -> Any:
        if self.base and not _file(self.name, "tokenizer_config.json"):
            return self.base.load_processor()
        try:
            if self.base and not any(_file(self.name, name) for name in _OF_A_PROCESSOR):
                processor = self.base.load_processor()
                processor.tokenizer = AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)
                processor.chat_template = processor.tokenizer.chat_template or processor.chat_template
                return processor
            self._check_image_processor()
            processor = AutoProcessor.from_pretrained(self.name, trust_remote_code=False)
        except InputError:
            raise
        except (OSError, ValueError, ImportError) as error:
            raise InputError(f"cannot load the processor of {self.name}: {brief(error)}") from None
        if not getattr(processor, "chat_template", None):  # older checkpoints keep it with the tokenizer
            processor.chat_template = getattr(getattr(processor, "tokenizer", None), "chat_template", None)
        if not processor.chat_template or not hasattr(processor, "image_processor"):
            raise InputError(f"{self.name} has no processor with a chat template and an image processor")
        return processor

    def _check_image_processor(self) -> None:
        """Some trainers saved a class name that transformers has since dropped."""
        path = _file(self.name, _OF_A_PROCESSOR[0])
        named = str(read_json(path).get("image_processor_type") or "") if path else ""
        if named and not hasattr(transformers, named.removesuffix("Fast")):
            known = "Qwen2VLImageProcessor" if named.startswith("Qwen") else "that of its base model"
            raise InputError(f"{path}: transformers has no {named}; change `image_processor_type` to {known}")

    def load_model(self, dtype: str, *, trainable: bool = False, **options: Any) -> Any:
        avoid_cudnn_attention()
        try:
            if self.base:
                return self.adapt(
                    replace(self.base, in_4bit=self.in_4bit).load_model(dtype, **options), trainable
                )
            options |= NO_HUB_KERNELS | ({"quantization_config": self._nf4(dtype)} if self.in_4bit else {})
            model, info = AutoModelForImageTextToText.from_pretrained(
                self.name, dtype=dtype, trust_remote_code=False, output_loading_info=True, **options
            )
        except (OSError, SafetensorError) as error:
            raise InputError(f"cannot load the weights of {self.name}: {brief(error)}") from None
        if missing := sorted(info["missing_keys"]):  # transformers would initialise them randomly
            raise InputError(f"{self.name} lacks {len(missing)} of its weights, such as {missing[0]}")
        if unused := sorted(key for key in info["unexpected_keys"] if "lora_" in key):
            raise InputError(f"{self.name} holds an adapter's weights, such as {unused[0]}; merge them first")
        # On such a CPU, bitsandbytes would repack a layer in a form that has no gradient.
        for layer in model.modules() if self.in_4bit else ():
            if hasattr(layer, "support_avx512bf16_for_cpu"):
                layer.support_avx512bf16_for_cpu = False
        return model

    def _nf4(self, dtype: str) -> Any:
        """Only the language model's layers: the loss reads the head's own weight, and small print needs the
        vision encoder's precision."""
        with loading_alone(), torch.device("meta"):
            outline = AutoModelForImageTextToText.from_config(self.config)
        language = set(outline.get_decoder().modules())
        linear = (pair for pair in outline.named_modules() if isinstance(pair[1], torch.nn.Linear))
        return BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=self.config.dtype if dtype == "auto" else dtype,
            llm_int8_skip_modules=[name for name, layer in linear if layer not in language],
        )

    def adapt(self, base: Any, trainable: bool = False) -> Any:
        from peft import PeftModel

        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Found missing adapter keys")  # PEFT itself only warns
            try:
                return PeftModel.from_pretrained(base, self.name, is_trainable=trainable)
            except UserWarning:
                raise InputError(
                    f"the adapter {self.name} lacks weights for layers that it targets; "
                    "was it saved for another model, or under older layer names?"
                ) from None


def _base_of(adapter_config: Path) -> str | Path:
    settings, folder = read_json(adapter_config), adapter_config.parent
    if settings.get("lora_alpha") == 0:
        raise InputError(
            f"{adapter_config}: `lora_alpha` is 0, so the adapter would change nothing; "
            "set it to the value that it was trained with"
        )
    beside_its_base = folder.name == _VERL_ADAPTER and (folder.parent / "config.json").exists()
    return settings.get("base_model_name_or_path") or (folder.parent if beside_its_base else "(none named)")


def avoid_cudnn_attention() -> None:
    """For the whole process. cuDNN builds a plan for each shape, and crops come in every size. If it were off
    only in the forward pass, a layer that is recomputed for the backward pass would save other tensors."""
    torch.backends.cuda.enable_cudnn_sdp(False)


def under_adapter(model: Any) -> Any:
    """PEFT changes the layers in place, so the model under its wrapper is the adapted one."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


@contextmanager
def loading_alone() -> Iterator[None]:
    """Load all of a model's weights in this process, even during distributed training.

    Otherwise ZeRO-3 would shard the model and wait for the other ranks, and FSDP may leave it empty.
    """
    zero, deepspeed._hf_deepspeed_config_weak_ref = deepspeed._hf_deepspeed_config_weak_ref, None
    fsdp = os.environ.pop(_RAM_EFFICIENT, None)
    try:
        yield
    finally:
        deepspeed._hf_deepspeed_config_weak_ref = zero
        if fsdp is not None:
            os.environ[_RAM_EFFICIENT] = fsdp


def _file(model: str, name: str) -> Path | None:
    found = cached_file(model, name, **_OR_NONE)
    return Path(found) if found else None
