"""Finds the values that show that training has diverged. Each finding is a phrase for the user."""

import math

import torch
from torch.distributed.tensor import DTensor

from determined_llm.records.run_folder import Metrics


def in_metrics(
    training: Metrics, validation: Metrics, metric: str | None, fp16: bool
) -> str | None:
    """Describe the first watched metric that is not finite, as in "loss is nan", or return None.

    The losses and the searcher's `metric` are watched, and the gradient's norm except under `fp16`.
    """
    watched = {"loss": training.get("loss")}
    if not fp16:  # Its loss scaler overflows the gradients on purpose, and skips that step.
        watched["grad_norm"] = training.get("grad_norm")
    watched |= {name: validation.get(name) for name in ("eval_loss", metric) if name}
    for name, value in watched.items():
        if isinstance(value, float) and not math.isfinite(value):
            return f"{name} is {value}"
    return None


@torch.no_grad()
def in_weights(model: torch.nn.Module) -> str | None:
    """Describe the first trained weight of which this rank's part is not finite, if any.

    This waits for the device, so it is not for every step.
    """
    for name, weight in model.named_parameters():
        if weight.requires_grad and not _own_part(weight).isfinite().all():
            return f"the weights of {name} are not finite"
    return None


def _own_part(weight: torch.Tensor) -> torch.Tensor:
    """Return the values that this rank holds: FSDP2's shard, ZeRO-3's, or the whole weight."""
    if isinstance(weight, DTensor):
        return weight.to_local()
    part: torch.Tensor | None = getattr(weight, "ds_tensor", None)
    if part is None:
        return weight
    # ZeRO-3 pads the last parts with memory that it never writes.
    rank = torch.distributed.get_rank(weight.ds_process_group)  # type: ignore[attr-defined]
    return part[: max(weight.ds_numel - rank * len(part), 0)]  # type: ignore[attr-defined]
