"""Starting vLLM: its arguments, the adapters that it applies in full, and errors that name the cause."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from veg_rl.backends.checkpoint import Checkpoint
from veg_rl.backends.families import family_of
from veg_rl.backends.tokens.encoding import Encoder
from veg_rl.errors import BackendError, InputError, brief
from veg_rl.files import read_json

_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",  # standard output is for results
}
_DEFAULTS = {"enable_prefix_caching": True, "limit_mm_per_prompt": {"video": 0}}
_RESERVED = {
    **dict.fromkeys(
        ("model", "revision", "tokenizer", "tokenizer_revision", "skip_tokenizer_init"),
        "it follows from the model",
    ),
    **dict.fromkeys(("enable_lora", "max_lora_rank", "lora_target_modules"), "give the adapter as the model"),
    **dict.fromkeys(("dtype", "tensor_parallel_size"), "it has an option of its own"),
    "mm_processor_kwargs": "use the dialect's images.processor",
    "logprobs_mode": "scores must be raw log-probabilities",
}
# These change speed and memory, not what is computed, so a run may resume under other values.
_CAPACITY = {
    "cpu_offload_gb",
    "disable_log_stats",
    "distributed_executor_backend",
    "enable_prefix_caching",
    "enforce_eager",
    "gpu_memory_utilization",
    "kv_cache_memory_bytes",
    "max_num_batched_tokens",
    "max_num_seqs",
    "mm_processor_cache_gb",
    "pipeline_parallel_size",
}
_RANK_LIMITS = (8, 16, 32, 64, 128, 256, 320, 512)  # the values that vLLM takes
_LANGUAGE_LAYER = re.compile(
    r"base_model\.model\.((model|language_model|text_model)\.)+layers\.\d+\.[\w.]+\.lora_[AB]\.weight"
)
# Each is refused or ignored by some version of vLLM.
_VARIANTS = (
    "alora_invocation_tokens",
    "alpha_pattern",
    "layer_replication",
    "lora_bias",
    "modules_to_save",
    "rank_pattern",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_dora",
    "use_qalora",
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others change the base weights too


def import_vllm() -> Any:
    """The package, with the submodules that we use. It reads its environment on import."""
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    try:
        import vllm.exceptions
        import vllm.lora.request
        import vllm.platforms
        import vllm.v1.engine.exceptions
    except ImportError as error:
        raise InputError(f"vLLM needs `pip install '.[vllm]'` in veg-rl's folder ({brief(error)})") from None
    return vllm


def start_engine(arguments: Mapping[str, Any]) -> Any:
    vllm = import_vllm()
    try:
        return vllm.LLM(**arguments)
    except (TypeError, ValueError, vllm.exceptions.VLLMValidationError) as error:
        # pydantic's first line holds only the number of errors.
        cause = " ".join(str(error).split()).partition(" [type=")[0]
        raise InputError(f"vLLM refuses {arguments['model']} with these settings: {cause}") from None
    except RuntimeError as error:
        raise BackendError(f"vLLM did not start: {brief(error)}") from None


def engine_arguments(
    checkpoint: Checkpoint, encoder: Encoder, tensor_parallel_size: int, given: Mapping[str, Any]
) -> dict[str, Any]:
    """The keywords of `vllm.LLM`, except the dtype. vLLM is not imported, so mistakes are found early."""
    if type(tensor_parallel_size) is not int or tensor_parallel_size < 1:
        raise InputError(
            f"tensor_parallel_size must be a whole number of 1 or more, not {tensor_parallel_size!r}"
        )
    if not isinstance(given, Mapping):
        raise InputError(f"engine_args must map the names of vLLM's arguments to values, not be {given!r}")
    for name in given:
        if name in _RESERVED:
            raise InputError(f"engine_args cannot set {name}: {_RESERVED[name]}")
    if checkpoint.in_4bit:
        raise InputError(
            f"{checkpoint.name} was trained on 4-bit weights; give vLLM its `veg-rl merge-adapter`"
        )
    check_positions(checkpoint.name, checkpoint.config)
    return {
        **_DEFAULTS,
        **given,
        # A head in 16 bits rounds the logits enough to give a useless crop a VEG above epsilon.
        "hf_overrides": {"head_dtype": "float32", **given.get("hf_overrides", {})},
        "model": (checkpoint.base or checkpoint).name,
        "tensor_parallel_size": tensor_parallel_size,
        "mm_processor_kwargs": dict(encoder.pixels.settings),
        "logprobs_mode": "raw_logprobs",
        **({"enable_lora": True, "max_lora_rank": lora_rank_limit(checkpoint)} if checkpoint.base else {}),
    }


def check_positions(name: str, config: Any) -> None:
    key = family_of(config).vllm_needs
    if key and not config.get_text_config().rope_parameters.get(key):
        raise InputError(
            f"vLLM would misread {name}: set text_config.rope_parameters.{key} to true in its config.json"
        )


def decisive(given: Mapping[str, Any]) -> dict[str, Any]:
    """The user's arguments that can change a result, without the Hugging Face token."""
    return {name: value for name, value in given.items() if name not in _CAPACITY and name != "hf_token"}


def lora_rank_limit(adapter: Checkpoint) -> int:
    """vLLM's `max_lora_rank` for the adapter. Raises unless it is plain LoRA on the language model."""
    config = read_json(_own_file(adapter, "adapter_config.json"))
    if config.get("peft_type") != "LORA":
        raise unservable(adapter, f"it is {config.get('peft_type')}, not LoRA")
    if adapter.base and adapter.base.base:
        raise unservable(adapter, "its base model is an adapter too")
    if variant := next((name for name in _VARIANTS if config.get(name)), None):
        raise unservable(adapter, f"it sets {variant}")
    if (start := config.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        raise unservable(adapter, f"its init_lora_weights is {start}")
    try:
        with safe_open(weights_file(adapter), "pt") as weights:
            names = sorted(weights.keys())
    except (OSError, SafetensorError) as error:
        raise InputError(f"cannot load the weights of {adapter.name}: {brief(error)}") from None
    if other := next((name for name in names if not _LANGUAGE_LAYER.fullmatch(name)), None):
        raise unservable(adapter, f"{other} is not LoRA on a layer of the language model")
    if type(rank := config.get("r")) is not int or not 1 <= rank <= _RANK_LIMITS[-1]:
        raise unservable(adapter, f"its rank, {rank}, is not from 1 to {_RANK_LIMITS[-1]}")
    return next(limit for limit in _RANK_LIMITS if limit >= rank)


def is_trained(adapter: Checkpoint) -> bool:
    """A new adapter changes nothing, because its B matrices start at zero."""
    with safe_open(weights_file(adapter), "pt") as weights:
        names = weights.keys()
        return any(weights.get_tensor(name).any() for name in names if ".lora_B." in name)


def weights_file(adapter: Checkpoint) -> Path:
    return _own_file(adapter, "adapter_model.safetensors")


def unservable(adapter: Checkpoint, cause: str) -> InputError:
    return InputError(
        f"vLLM would not apply all of the adapter {adapter.name}: {cause}; "
        "use the transformers engine, or merge the adapter into its model"
    )


def _own_file(adapter: Checkpoint, name: str) -> Path:
    if (path := adapter.file(name)) is None:
        raise unservable(adapter, f"it has no {name}")
    return path
