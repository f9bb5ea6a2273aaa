"""Detects NaN or infinite metrics and weights, which show that training has diverged.

Each check returns a short description for an error message, or None if all values are finite.
"""

import math

import torch
from torch.distributed.tensor import DTensor

from determined_llm.records.run_folder import Metrics


def in_metrics(
    training: Metrics, validation: Metrics, metric: str | None, fp16: bool
) -> str | None:
    """Describe the first watched metric that is not finite, as in "loss is nan", or return None.

    The watched metrics are `loss` and `grad_norm` in `training`, and `eval_loss` and `metric` in
    `validation`. `metric` names the metric that a hyperparameter search optimizes, if any. If
    `fp16` is true, `grad_norm` is not watched.
    """
    watched = {"loss": training.get("loss")}
    if not fp16:  # The fp16 loss scaler lets gradients overflow on purpose, and skips that step.
        watched["grad_norm"] = training.get("grad_norm")
    watched |= {name: validation.get(name) for name in ("eval_loss", metric) if name}
    for name, value in watched.items():
        if isinstance(value, float) and not math.isfinite(value):
            return f"{name} is {value}"
    return None


@torch.no_grad()
def in_weights(model: torch.nn.Module) -> str | None:
    """Describe the first trainable weight that holds NaN or infinity, or return None.

    Only this rank's shard of each weight is checked. The check forces a GPU sync, so do not call it
    on every step.
    """
    for name, weight in model.named_parameters():
        if weight.requires_grad and not _local_shard(weight).isfinite().all():
            return f"the weights of {name} are not finite"
    return None


def _local_shard(weight: torch.Tensor) -> torch.Tensor:
    """Return the values that this rank holds: FSDP2's shard, ZeRO-3's, or the whole weight."""
    if isinstance(weight, DTensor):
        return weight.to_local()
    part: torch.Tensor | None = getattr(weight, "ds_tensor", None)
    if part is None:
        return weight
    # Drop the padding: ZeRO-3 pads the last ranks' shards with uninitialized memory.
    rank = torch.distributed.get_rank(weight.ds_process_group)  # type: ignore[attr-defined]
    return part[: max(weight.ds_numel - rank * len(part), 0)]  # type: ignore[attr-defined]
