"""The output head and its cross-entropy, a few rows at a time, so that full logits never exist."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from transformers.integrations import is_deepspeed_zero3_enabled

from determined_llm.forward.fast_layers import product, weight_gradient

_LOGITS_PER_CHUNK = {"cpu": 2**23}  # About what the last cache level holds.
_LOGITS_PER_CHUNK_ELSEWHERE = 2**27
_TILE_ROWS = 128  # Matrix products are quickest on whole tiles.


def chunk_rows(vocabulary: int, device: str) -> int:
    logits = _LOGITS_PER_CHUNK.get(device, _LOGITS_PER_CHUNK_ELSEWHERE)
    return _TILE_ROWS * max(1, logits // max(vocabulary, 1) // _TILE_ROWS)


def head_loss(
    head: Any, hidden: torch.Tensor, targets: torch.Tensor, project: Any = None
) -> torch.Tensor:
    """The loss summed over the rows of `hidden`. `project` stands in for calling the head."""
    project = project or head
    rows = chunk_rows(head.weight.shape[0], hidden.device.type)
    if type(head) is torch.nn.Linear and torch.is_grad_enabled():
        return _LinearLoss.apply(hidden, head.weight, head.bias, targets, rows)

    def chunk_loss(hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(project(hidden).float(), targets, reduction="sum")

    if type(head) is not torch.nn.Linear and is_deepspeed_zero3_enabled():
        return chunk_loss(hidden, targets)  # All ranks must call its parts equally often.
    # Any other head, one with an adapter for example, is called again in the backward pass.
    chunks = zip(hidden.split(rows), targets.split(rows), strict=True)
    losses = [checkpoint(chunk_loss, *chunk, use_reentrant=False) for chunk in chunks]
    return torch.stack(losses).sum()


class _LinearLoss(torch.autograd.Function):
    """Takes the gradients in the forward pass, while each chunk's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        rows: int,
    ) -> torch.Tensor:
        device = hidden.device.type
        mixed = torch.is_autocast_enabled(device)
        dtype = torch.get_autocast_dtype(device) if mixed else weight.dtype
        inputs = (hidden, weight, bias)
        ctx.dtypes = [None if x is None else x.dtype for x in inputs]
        d_hidden, d_weight, d_bias = [
            torch.empty_like(x, dtype=torch.float32) if needed and x is not None else None
            for x, needed in zip(inputs, ctx.needs_input_grad, strict=False)
        ]
        hidden, weight = hidden.to(dtype), weight.to(dtype)
        bias = None if bias is None else bias.to(dtype)
        loss = hidden.new_zeros((), dtype=torch.float32)
        with torch.autocast(device, enabled=False):
            for start in range(0, len(hidden), rows):
                chunk = slice(start, start + rows)
                wanted = targets[chunk, None]
                scores = product(hidden[chunk], weight, bias).float()
                # Through the likeliest token, whose share cannot underflow as the target's can.
                loss += (scores.amax(1, keepdim=True) - scores.gather(1, wanted)).sum()
                torch.softmax(scores, dim=1, out=scores)
                loss -= scores.amax(1).log().sum()
                scores.scatter_add_(1, wanted, scores.new_full(wanted.shape, -1))
                d_logits = scores.to(dtype)
                if d_hidden is not None:
                    d_hidden[chunk] = product(d_logits, weight.T)
                if d_weight is not None:
                    part = weight_gradient(d_logits, hidden[chunk]).float()
                    d_weight = d_weight.add_(part) if start else part  # In the layout of `part`.
                    del part
                if d_bias is not None:
                    d_bias = d_bias.add_(scores.sum(0)) if start else scores.sum(0)
                del scores, d_logits  # Or they would last while the next chunk's are made.
        ctx.save_for_backward(d_hidden, d_weight, d_bias)
        return loss

    @staticmethod
    def backward(ctx: Any, *d_loss: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradients = [
            None if gradient is None else gradient.mul_(d_loss[0]).to(dtype)
            for gradient, dtype in zip(ctx.saved_tensors, ctx.dtypes, strict=True)
        ]
        return *gradients, None, None
