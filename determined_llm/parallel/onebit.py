"""1-bit Adam (Tang and others, 2021), for data-parallel ranks on a slow network.

The optimizer is plain AdamW during a warm-up, after which Adam's variance is frozen. The update is
then linear in the momentum, so the ranks can average their momenta instead of their gradients. Each
value is sent as one sign bit. The compression error is added to the next step's values (error
feedback).
"""

import contextlib
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import Trainer, TrainingArguments

from determined_llm.callback.resharding import inner_optimizer
from determined_llm.parallel.ddp import AS_ADAMW, Parallelism

_BLOCK = 256  # Values per block. A block shares one fp32 scale, so a value costs 1.125 bits.
_SCALE_BYTES = 4
# The frozen standard deviation is clamped to at least this fraction of its tensor's mean. Otherwise
# a weight with almost no gradient during the warm-up would later take huge steps.
_DEVIATION_FLOOR = 0.5
_WARM_UP_SHARE = 0.2


class OneBit(Parallelism):
    """DDP during the warm-up, after which `OneBitAdam` does all the communicating."""

    def trainer_arguments(self) -> dict[str, object]:
        """Return the arguments that make the Trainer prepare AdamW's options."""
        return AS_ADAMW

    def optimizer(self, args: TrainingArguments, steps: int) -> tuple[type, dict]:
        """Return `OneBitAdam` and its options. By default a fifth of the `steps` are warm-up."""
        freeze_step = self.dims.freeze_step or math.ceil(steps * _WARM_UP_SHARE)
        _, options = Trainer.get_optimizer_cls_and_kwargs(args)
        return OneBitAdam, options | {"freeze_step": freeze_step}

    def accumulate(self, trainer: Trainer, last: bool) -> contextlib.AbstractContextManager[None]:
        """Let DDP average the gradients in the `last` pass of a step, but only in the warm-up."""
        is_warming_up = not inner_optimizer(trainer.optimizer).compresses
        return super().accumulate(trainer, last=last and is_warming_up)

    def save(self, trainer: Trainer, checkpoint: Path) -> None:
        """Write this rank's compression errors into the checkpoint. Each rank has its own file."""
        checkpoint.mkdir(parents=True, exist_ok=True)
        torch.save(inner_optimizer(trainer.optimizer).errors, _errors_file(checkpoint))

    def restore(self, trainer: Trainer, checkpoint: Path) -> None:
        """Read this rank's compression errors.

        If the number of ranks has changed, no file matches and the errors start from zero. That
        loses only one step's compression error.
        """
        path = _errors_file(checkpoint)
        if path.exists():
            errors = torch.load(path, map_location=trainer.args.device.type)
            inner_optimizer(trainer.optimizer).errors = errors


class OneBitAdam(torch.optim.AdamW):
    """AdamW for `freeze_step` steps. After that, `step` averages 1-bit momenta over the ranks."""

    def __init__(self, params: Iterable[torch.Tensor], freeze_step: int, **options: Any) -> None:
        super().__init__(params, **options)
        # Store both counters in the parameter groups, so that checkpoints include them.
        for group in self.param_groups:
            group.update(freeze_step=freeze_step, steps_taken=0)
        self.errors: dict[str, torch.Tensor] = {}
        """This rank's compression errors: "own" for its updates, "slice" for its slice's mean."""

    @property
    def compresses(self) -> bool:
        """Whether the warm-up is over, so that the next step needs each rank's own gradient."""
        return bool(self.param_groups[0]["steps_taken"] >= self.param_groups[0]["freeze_step"])

    def step(self, closure: object = None) -> None:  # type: ignore[override]
        """Update the weights, to the same values on all ranks. All ranks must call it."""
        if self.compresses:
            self._compressed_step()
        else:
            super().step()
        for group in self.param_groups:
            group["steps_taken"] += 1

    @torch.no_grad()
    def _compressed_step(self) -> None:
        trained = []
        for group in self.param_groups:
            trained += [(weight, group) for weight in group["params"] if weight in self.state]
        deviations = [self._deviation(weight, group) for weight, group in trained]
        updates = []
        for (weight, group), deviation in zip(trained, deviations, strict=True):
            gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
            momentum = self.state[weight]["exp_avg"].lerp(gradient, 1 - group["betas"][0])
            # Divide by Adam's denominator before compressing, so that the values have similar
            # magnitudes and can share a scale.
            updates.append((momentum / deviation).flatten().float())
        sizes = [len(update) for update in updates]
        means = self._compressed_mean(torch.cat(updates)).split(sizes)
        for (weight, group), deviation, mean in zip(trained, deviations, means, strict=True):
            update = mean.view_as(weight)
            self.state[weight]["exp_avg"].copy_(update * deviation)
            correction = 1 - group["betas"][0] ** (group["steps_taken"] + 1)
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(update, alpha=group["lr"] / correction)

    def _deviation(self, weight: torch.Tensor, group: dict[str, Any]) -> torch.Tensor:
        """Return Adam's denominator for a weight, from the frozen variance."""
        correction = 1 - group["betas"][1] ** group["freeze_step"]
        deviation: torch.Tensor = (self.state[weight]["exp_avg_sq"] / correction).sqrt()
        return deviation.clamp_(min=_DEVIATION_FLOOR * deviation.mean()).add_(group["eps"])

    def _compressed_mean(self, values: torch.Tensor) -> torch.Tensor:
        """Return the approximate mean of the ranks' 1D `values`. All ranks get the same result.

        Each rank receives and averages one slice, and the averaged slices are then all-gathered. So
        a rank's traffic does not grow with the number of ranks.
        """
        ranks = dist.get_world_size()
        padded = torch.nn.functional.pad(values, (0, -len(values) % (ranks * _BLOCK)))
        sent = self._compress("own", padded)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent)
        mean_of_my_slice = _expand(received).view(ranks, -1).mean(0)
        dist.all_gather(list(received.chunk(ranks)), self._compress("slice", mean_of_my_slice))
        return _expand(received)[: len(values)]

    def _compress(self, error_name: str, values: torch.Tensor) -> torch.Tensor:
        """Return a row of bytes for each block of `values`: its signs, and then its scale.

        The error of the last call with this name is added first, and the new error is kept.
        """
        blocks = (values + self.errors.get(error_name, 0)).view(-1, _BLOCK)
        bits = (blocks >= 0).view(len(blocks), -1, 8) * _bit_values(values.device)
        scales = blocks.abs().mean(1, keepdim=True)
        packed = torch.cat([bits.sum(2, dtype=torch.uint8), scales.view(torch.uint8)], dim=1)
        self.errors[error_name] = blocks.flatten() - _expand(packed)
        return packed


def _errors_file(checkpoint: Path) -> Path:
    return checkpoint / f"onebit_errors_{dist.get_rank()}_of_{dist.get_world_size()}.pt"


def _bit_values(device: torch.device) -> torch.Tensor:
    return 2 ** torch.arange(8, dtype=torch.uint8, device=device)


def _expand(packed: torch.Tensor) -> torch.Tensor:
    """Decompress the output of `_compress` to a 1D tensor, in which a value is `sign * scale`."""
    signs = packed[:, :-_SCALE_BYTES]
    scales = packed[:, -_SCALE_BYTES:].contiguous().view(torch.float32)
    is_positive = (signs[:, :, None] & _bit_values(packed.device)).flatten(1) > 0
    return torch.where(is_positive, scales, -scales).flatten()
