"""Says whether a job fits its devices, and finds a change that makes it fit."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from determined_llm.config.validation import conflicts, examine_job
from determined_llm.memory import GB, MemoryEstimate
from determined_llm.plan import make_plan
from determined_llm.utils.errors import UserError
from determined_llm.utils.trees import merged, to_yaml

_TILE_TOKENS = 2048


def describe_fit(estimate: MemoryEstimate, device_gb: float | None) -> str:
    """Return a message about the job's peak memory, and whether it fits in `device_gb` GB.

    If `device_gb` is None, only the estimate is described. If the job does not fit, raise
    `UserError`. The error suggests the least intrusive settings that would make it fit, or says
    that there are none.
    """
    estimate = _on_device(estimate, device_gb)
    text = _describe(estimate)
    if device_gb is None:
        return text
    if estimate.gigabytes <= device_gb:
        return f"{text} It fits in {device_gb:g} GB."
    text += f" It does not fit in {device_gb:g} GB."
    for changes in _combinations(_remedies(estimate)):
        changed = _with_changes(estimate, changes)
        if changed is None:
            continue
        needed = _on_device(changed, device_gb).gigabytes
        if needed <= device_gb:
            lines = to_yaml({"hyperparameters": changes}).rstrip()
            raise UserError(f"{text} It needs {needed:.2f} GB with these lines:\n\n{lines}\n")
    raise UserError(
        f"{text} No setting makes it fit. Use more slots, a shorter `data.max_length` or a "
        "smaller model."
    )


def _on_device(estimate: MemoryEstimate, device_gb: float | None) -> MemoryEstimate:
    """Return the estimate with the micro-batch size that the job would choose on such a GPU.

    On CPUs, or without `device_gb`, the estimate is returned unchanged.
    """
    if device_gb and not estimate.plan.hardware.is_cpu:
        return estimate.fitted(device_gb)
    return estimate


def _describe(estimate: MemoryEstimate) -> str:
    parts = ", ".join(f"{name} {size / GB:.2f}" for name, size in estimate.parts.items())
    device = "CPU rank" if estimate.plan.hardware.is_cpu else "GPU"
    layout = "padded" if estimate.is_padded else "flat"
    text = (
        f"About {estimate.gigabytes:.2f} GB on each {device} ({parts}), with {estimate.tokens:,} "
        f"tokens in a {layout} micro-batch."
    )
    full_gb = dataclasses.replace(estimate, lengths=()).gigabytes
    if full_gb > estimate.gigabytes:
        text += f" That is for rows like the first ones; rows of full length need {full_gb:.2f} GB."
    return text


class _Remedy(NamedTuple):
    """A setting that saves memory: its dotted key, and the values to try in turn."""

    key: str
    values: list[object]


def _remedies(estimate: MemoryEstimate) -> list[_Remedy]:
    """Return the memory-saving settings that apply to this job, least intrusive first.

    The first ones keep the result and the speed, and the last ones change what is learned.
    """
    plan = estimate.plan
    dims = plan.dims
    slots = plan.hardware.slots
    has_gpus = not plan.hardware.is_cpu
    can_shard = slots > 1 and dims.tensor == 1
    has_long_rows = estimate.longest > 2 * _TILE_TOKENS
    remedies = []

    def offer(key: str, *values: object) -> None:
        remedies.append(_Remedy(key, list(values)))

    if estimate.tokens > estimate.longest:
        offer("micro_batch_tokens", estimate.longest)
    if can_shard and dims.stage is None and not dims.shard:
        offer("training.fsdp", True)
    if can_shard and dims.stage in (0, 1):
        offer("training.deepspeed", "deepspeed_configs/zero2.json")
    if not plan.recomputes_activations:
        offer("training.activation_checkpointing", True)
    if can_shard and dims.stage in (0, 1, 2):
        offer("training.deepspeed", "deepspeed_configs/zero3.json")
    if has_long_rows and not plan.job.mlp_tile_tokens:
        offer("mlp_tile_tokens", _TILE_TOKENS)
    if has_long_rows and not estimate.is_padded:
        larger_groups = [size for size in range(dims.sequence + 1, slots + 1) if slots % size == 0]
        offer("parallel.sequence", *larger_groups)
    if has_long_rows and has_gpus:
        offer("training.activation_checkpointing_kwargs", {"offload": True})
    if plan.optimizer.startswith("adamw_torch"):
        offer("training.optim", "adamw_8bit")
    if has_gpus:
        offer("training.deepspeed", "deepspeed_configs/zero2_offload.json")
    if plan.job.lora is None:
        offer("lora", True)
    if not estimate.shape.quantization:
        offer("model.quantization", "nf4")
    return remedies


def _combinations(remedies: list[_Remedy]) -> Iterator[dict[str, object]]:
    """Yield every combination of remedies as nested settings.

    All combinations of the milder remedies come before the first that uses a harsher one.
    """
    # `product` varies its last list fastest, so the mildest remedy goes last. None leaves one out.
    options = [[None, *remedy.values] for remedy in reversed(remedies)]
    for chosen in itertools.product(*options):
        changes: dict[str, object] = {}
        for remedy, value in zip(remedies, reversed(chosen), strict=True):
            if value is not None:
                section, _, name = remedy.key.rpartition(".")
                changes = merged(changes, {section: {name: value}} if section else {name: value})
        yield changes


def _with_changes(estimate: MemoryEstimate, changes: dict[str, object]) -> MemoryEstimate | None:
    """Return the estimate for the job with `changes`, or None if they make the job invalid."""
    plan = estimate.plan
    values = merged(plan.job.model_dump(exclude_unset=True), changes)
    job, problems = examine_job(values, {}, plan.hardware.slots)
    # Ignore the conflicts that the job has even without the changes.
    if not job or set(problems) - set(conflicts(plan.job)):
        return None
    return dataclasses.replace(estimate, plan=make_plan(job, plan.hardware))
