"""1-bit Adam (Tang and others, 2021), for data-parallel ranks on a slow network.

After a warm-up as AdamW the variance is frozen. The update is then linear in the momentum, so ranks
can average their momenta in place of their gradients. They send one bit for each number, and carry
what that loses into the next step.
"""

import contextlib
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import Trainer, TrainingArguments

from determined_llm.callback.resharding import innermost
from determined_llm.parallel.ddp import AS_ADAMW, Parallelism

_BLOCK = 256  # Numbers that share a scale, which makes 1.125 bits for each.
# A weight that had next to no gradient in the warm-up would later take huge steps. So its frozen
# deviation is at least this share of its tensor's mean.
_DEVIATION_FLOOR = 0.5
_WARM_UP_SHARE = 0.2


class OneBit(Parallelism):
    def trainer_arguments(self) -> dict[str, object]:
        return AS_ADAMW

    def optimizer(self, args: TrainingArguments, steps: int) -> tuple[type, dict]:
        freeze_step = self.dims.freeze_step or math.ceil(steps * _WARM_UP_SHARE)
        _, options = Trainer.get_optimizer_cls_and_kwargs(args)
        return OneBitAdam, options | {"freeze_step": freeze_step}

    def accumulate(self, trainer: Trainer, last: bool) -> contextlib.AbstractContextManager[None]:
        return super().accumulate(trainer, last and not innermost(trainer.optimizer).compresses)

    def save(self, trainer: Trainer, checkpoint: Path) -> None:
        checkpoint.mkdir(parents=True, exist_ok=True)
        torch.save(innermost(trainer.optimizer).errors, _errors_file(checkpoint))

    def restore(self, trainer: Trainer, checkpoint: Path) -> None:
        """On other slots the errors start from zero, which costs one step's rounding."""
        if (path := _errors_file(checkpoint)).exists():
            innermost(trainer.optimizer).errors = torch.load(path, trainer.args.device.type)


class OneBitAdam(torch.optim.AdamW):
    def __init__(self, params: Iterable[torch.Tensor], freeze_step: int, **options: Any) -> None:
        super().__init__(params, **options)
        for group in self.param_groups:  # There, so that they are saved and restored.
            group.update(freeze_step=freeze_step, steps_taken=0)
        self.errors: dict[str, torch.Tensor] = {}

    @property
    def compresses(self) -> bool:
        """Whether the next step needs each rank's own gradient, not their mean."""
        return bool(self.param_groups[0]["steps_taken"] >= self.param_groups[0]["freeze_step"])

    def step(self, closure: object = None) -> None:  # type: ignore[override]
        if self.compresses:
            self._compressed_step()
        else:
            super().step()
        for group in self.param_groups:
            group["steps_taken"] += 1

    @torch.no_grad()
    def _compressed_step(self) -> None:
        weights = [(p, g) for g in self.param_groups for p in g["params"] if p in self.state]
        deviations = [self._deviation(weight, group) for weight, group in weights]
        updates = []
        for (weight, group), deviation in zip(weights, deviations, strict=True):
            gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
            momentum = self.state[weight]["exp_avg"].lerp(gradient, 1 - group["betas"][0])
            # In units of the update, where numbers are of like size and can share a scale.
            updates.append((momentum / deviation).flatten().float())
        means = self._compressed_mean(torch.cat(updates)).split([len(u) for u in updates])
        for (weight, group), deviation, mean in zip(weights, deviations, means, strict=True):
            update = mean.view_as(weight)
            self.state[weight]["exp_avg"].copy_(update * deviation)
            correction = 1 - group["betas"][0] ** (group["steps_taken"] + 1)
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(update, alpha=group["lr"] / correction)

    def _deviation(self, weight: torch.Tensor, group: dict[str, Any]) -> torch.Tensor:
        correction = 1 - group["betas"][1] ** group["freeze_step"]
        deviation: torch.Tensor = (self.state[weight]["exp_avg_sq"] / correction).sqrt()
        return deviation.clamp_(min=_DEVIATION_FLOOR * deviation.mean()).add_(group["eps"])

    def _compressed_mean(self, values: torch.Tensor) -> torch.Tensor:
        """Each rank averages one slice for all, so more ranks add no traffic to it."""
        ranks = dist.get_world_size()
        padded = torch.nn.functional.pad(values, (0, -len(values) % (ranks * _BLOCK)))
        sent = self._compress("own", padded)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent)
        mine = self._compress("slice", _expand(received).view(ranks, -1).mean(0))
        dist.all_gather(list(received.chunk(ranks)), mine)
        return _expand(received)[: len(values)]

    def _compress(self, name: str, values: torch.Tensor) -> torch.Tensor:
        """A row of bytes for each block: its signs, then its scale."""
        blocks = (values + self.errors.get(name, 0)).view(-1, _BLOCK)
        bits = (blocks >= 0).view(len(blocks), -1, 8) * _bit_values(values.device)
        scales = blocks.abs().mean(1, keepdim=True)
        packed = torch.cat([bits.sum(2, dtype=torch.uint8), scales.view(torch.uint8)], dim=1)
        self.errors[name] = blocks.flatten() - _expand(packed)
        return packed


def _errors_file(checkpoint: Path) -> Path:
    return checkpoint / f"onebit_errors_{dist.get_rank()}_of_{dist.get_world_size()}.pt"


def _bit_values(device: torch.device) -> torch.Tensor:
    return 2 ** torch.arange(8, dtype=torch.uint8, device=device)


def _expand(packed: torch.Tensor) -> torch.Tensor:
    signs, scales = packed[:, :-4], packed[:, -4:].contiguous().view(torch.float32)
    positive = (signs[:, :, None] & _bit_values(packed.device)).flatten(1) > 0
    return torch.where(positive, scales, -scales).flatten()
