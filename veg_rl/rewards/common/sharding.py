"""Support for weights sharded by FSDP or DeepSpeed: checks of the set-up, and gathering the shards."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from accelerate import FullyShardedDataParallelPlugin, ParallelismConfig
from accelerate.utils import parse_flag_from_env
from torch import distributed
from torch.distributed.fsdp import FSDPModule

from veg_rl.errors import InputError


def engine_of(args: Any) -> str | None:
    """The sharding engine in use, such as `fsdp` or `zero3`. None for plain data parallelism."""
    if args.deepspeed_plugin is not None:
        return f"zero{args.deepspeed_plugin.zero_stage}"
    return "fsdp" if args.fsdp or parse_flag_from_env("ACCELERATE_USE_FSDP") else None


def check_engine(args: Any, *, adapter: bool) -> None:
    """Refuse what would hang, train on wrong numbers, or leave no model. No weights are needed."""
    layout = args.parallelism_config
    if layout is None and parse_flag_from_env("ACCELERATE_USE_PARALLELISM_CONFIG"):
        layout = ParallelismConfig()
    if layout is not None and layout.non_data_parallel_size > 1:
        raise InputError("tensor and context parallelism are not supported: processes have separate rollouts")
    if args.deepspeed_plugin is not None:
        _check_deepspeed(args)
    elif engine_of(args) == "fsdp":
        _check_fsdp(args, needs_reference=bool(getattr(args, "beta", 0)) and not adapter)


def check_process(args: Any) -> None:
    if args.n_gpu > 1:
        raise InputError("one process sees several GPUs; launch one for each, or set CUDA_VISIBLE_DEVICES")


def prepare_engine(args: Any, accelerator: Any) -> None:
    if getattr(accelerator.state, "fsdp_plugin", None) is not None:
        # Otherwise each process would hold the full gradient while accumulating.
        accelerator.gradient_state.plugin_kwargs["sync_each_batch"] = True
    elif engine_of(args) == "fsdp":  # accelerate would go on without it
        raise InputError("FSDP needs several processes with an accelerator each")


def _check_deepspeed(args: Any) -> None:
    plugin = args.deepspeed_plugin
    config = plugin.hf_ds_config
    for name in ("bf16", "fp16"):
        if config.get_value(f"{name}.enabled") is True and not getattr(args, name):
            raise InputError(f"DeepSpeed's configuration asks for {name}, so set `{name}` for training too")
    if config.get_value("tensor_parallel.autotp_size", 0) > 1:
        raise InputError("DeepSpeed's tensor parallelism is not supported: each process has its own rollouts")
    gathers = config.get_value("zero_optimization.stage3_gather_16bit_weights_on_model_save")
    if plugin.zero_stage == 3 and not gathers:
        raise InputError(
            "ZeRO-3 would save no whole model; set `zero3_save_16bit_model` in accelerate's configuration, "
            "or `stage3_gather_16bit_weights_on_model_save` in DeepSpeed's"
        )


def _check_fsdp(args: Any, *, needs_reference: bool) -> None:
    given = args.fsdp_plugin_args or {}
    if int(given.get("fsdp_version", os.environ.get("FSDP_VERSION", 1))) != 2:
        raise InputError("FSDP 1 is not supported; set `fsdp_version: 2`")
    plugin = FullyShardedDataParallelPlugin(**given)
    if plugin.activation_checkpointing and args.gradient_checkpointing:
        raise InputError("turn off either `fsdp_activation_checkpointing` or `gradient_checkpointing`")
    if plugin.cpu_ram_efficient_loading and needs_reference:
        # TRL shards the reference without first sending its weights to the processes that loaded none.
        raise InputError("`beta` on a full model needs `fsdp_cpu_ram_efficient_loading: false`")


@contextmanager
def unsharded(model: Any) -> Iterator[None]:
    """Let a sharded model run like a plain one, with no collective calls. ZeRO-3 must be gathered first.

    FSDP's hooks would shard each layer again after it ran, and note an order of layers that the next
    backward pass gathers by. The hook that TRL leaves of ZeRO-3's compares such an order between processes.
    """
    units = _units(model)
    if units:
        # Otherwise FSDP fixes its gradient dtype in the first forward pass, when the adapter may be off.
        units[0]._get_fsdp_state()._lazy_init()
    hooks = [
        (table, key, hook)
        for module in units or [model]
        for table in (module._forward_pre_hooks, module._forward_hooks)
        for key, hook in table.items()
        if getattr(hook, "__module__", "").startswith(("torch.distributed.", "deepspeed."))
    ]
    # transformers puts FSDP's hooks around `generate`.
    generate = vars(model).pop("generate", None) if units else None
    for table, key, _ in hooks:
        table[key] = lambda *_: None
    try:
        for unit in units:
            unit.unshard()
        yield
    finally:
        reshard(model)
        for table, key, hook in hooks:
            table[key] = hook
        if generate is not None:
            model.generate = generate


def gather_head(model: Any) -> None:
    """Call before a pass through TRL's fused head, which reads the head's weight but never runs the module.

    FSDP then does not gather it, and TRL's own gathering keeps each process's gradient from the others.
    """
    if isinstance(model, FSDPModule) and isinstance(head := model.get_output_embeddings(), FSDPModule):  # type: ignore[attr-defined]
        head.unshard()


def reshard(model: Any) -> None:
    """FSDP leaves some layers gathered after a forward pass, for a backward pass that may not come."""
    for unit in _units(model):
        unit.reshard()


def release(trainer: Any) -> None:
    """Free a finished trainer's models. DeepSpeed's hooks and globals would keep them in memory."""
    trainer.accelerator.free_memory()
    if trainer.is_deepspeed_enabled:
        if getattr(trainer, "ref_model", None) is not None:
            trainer.ref_model.destroy()
        # A layer stays on this stack each time that gradient checkpointing stops its second pass early.
        import_module("deepspeed.runtime.zero.parameter_offload").FWD_MODULE_STACK.clear()


def leave_the_group() -> int:
    """End distributed work, if there was any. Returns this process's rank."""
    if not (distributed.is_available() and distributed.is_initialized()):
        return 0
    rank = distributed.get_rank()
    distributed.destroy_process_group()
    return rank


def _units(model: Any) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, FSDPModule)]
