"""What the devices at hand can do. CUDA is named only where a feature is its own."""

import importlib.util
import os
from typing import Any

import torch
from transformers.utils import is_torch_xla_available

from determined_llm.config.job import Job
from determined_llm.utils.errors import UserError

_PATH = "hyperparameters.training"
_FP8_CAPABILITY = (8, 9)
_FLASH_CAPABILITY = (8, 0)


def on_cpu(job: Job) -> bool:
    has_device = torch.accelerator.is_available() or is_torch_xla_available()
    return bool(job.training.get("use_cpu")) or not has_device


def _cuda_capability(job: Job) -> tuple[int, int]:
    return (
        torch.cuda.get_device_capability()
        if torch.cuda.is_available() and not on_cpu(job)
        else (0, 0)
    )


def has_bf16() -> bool:
    if not torch.accelerator.is_available():
        return is_torch_xla_available()
    device = torch.get_device_module(torch.accelerator.current_accelerator())
    return bool(getattr(device, "is_bf16_supported", lambda **_: False)(including_emulation=False))


def precision_arguments(job: Job) -> dict[str, Any]:
    """The defaults that suit this hardware. Refuses what it cannot do."""
    given = job.training
    if job.fp8 and _cuda_capability(job) < _FP8_CAPABILITY:
        raise UserError(
            "hyperparameters.fp8: it needs a GPU of compute capability 8.9 or more (Ada, Hopper), "
            "and there is none here. Remove it."
        )
    if not on_cpu(job):
        if given.get("bf16") and not has_bf16():
            raise UserError(f"{_PATH}.bf16: this device lacks it. Use `fp16: true`.")
        return {"bf16": has_bf16() and not given.get("fp16")}
    for name in ("fp16", "tf32"):
        if given.get(name):
            raise UserError(
                f"{_PATH}.{name}: it needs a GPU, and this job runs on CPUs. Remove it."
            )
    if given.get("use_cpu") is False:
        raise UserError(f"{_PATH}.use_cpu: it is false, and no accelerator is visible here.")
    if str(given.get("optim")).startswith("paged"):
        raise UserError(f"{_PATH}.optim: nothing is paged on a CPU. Drop the `paged_` prefix.")
    return {"use_cpu": True}


def uses_flash_attention(job: Job, half_precision: bool) -> bool:
    possible = half_precision and _cuda_capability(job) >= _FLASH_CAPABILITY
    asked = job.base_model.attention
    if asked == "flash" and not possible:
        raise UserError(
            "hyperparameters.model.attention: flash needs bf16 or fp16 on a GPU of compute "
            "capability 8.0 or more. Remove it."
        )
    installed = importlib.util.find_spec("flash_attn") is not None
    return asked == "flash" or (asked is None and possible and installed)


def without_shared_memory_op() -> None:
    """DeepSpeed would compile it first. It hangs on a leftover lock, and changes no result."""
    import deepspeed.ops

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def start_deepspeed() -> None:
    import deepspeed

    without_shared_memory_op()
    if "WORLD_SIZE" not in os.environ:  # Without a launcher it would look for MPI.
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        backend = deepspeed.get_accelerator().communication_backend_name()
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)
