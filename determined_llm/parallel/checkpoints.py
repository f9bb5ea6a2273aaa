"""Sharded checkpoints for FSDP2. Each rank writes its shards, and any number of ranks can load.

A weight is stored under its name, and each of its optimizer states under `name/kind`, such as
`lm_head.weight/exp_avg`. So a checkpoint does not depend on parameter groups or device placement.
"""

import dataclasses
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from transformers import Trainer

FOLDER = "shards"
_SCHEDULE = "scheduler.pt"


@dataclasses.dataclass
class ShardedState:
    """Saves and loads a Trainer's sharded weights and optimizer. All ranks call each method."""

    trainer: Trainer
    weights: dict[str, torch.Tensor]
    """The weights and buffers that training may change, by name."""

    def save(self, checkpoint: Path) -> None:
        """Write the weights, the optimizer's state and the scheduler into a checkpoint's folder."""
        optimizer = self.trainer.optimizer
        tensors = self._detached_weights()
        for name, weight in self.weights.items():
            for kind, value in optimizer.state.get(weight, {}).items():
                tensors[f"{name}/{kind}"] = value
        dcp.save(tensors, checkpoint_id=checkpoint / FOLDER)
        if self.trainer.args.should_save:
            saved = {
                "learning_rate": optimizer.param_groups[0]["lr"],
                "schedule": self.trainer.lr_scheduler.state_dict(),
            }
            torch.save(saved, checkpoint / _SCHEDULE)

    def load_weights(self, checkpoint: Path) -> None:
        """Overwrite the weights in place with those that `save` wrote."""
        dcp.load(self._detached_weights(), checkpoint_id=checkpoint / FOLDER)

    def load_optimizer(self, checkpoint: Path) -> None:
        """Give the Trainer's new optimizer and scheduler the state that `save` wrote."""
        optimizer = self.trainer.optimizer
        stored = dcp.FileSystemReader(checkpoint / FOLDER).read_metadata().state_dict_metadata
        # A new optimizer has no state yet, so each stored part first gets an empty tensor to fill.
        to_fill = {}
        for key, metadata in stored.items():
            name, _, kind = key.partition("/")
            if not kind:  # The weight itself.
                continue
            assert isinstance(metadata, dcp.TensorStorageMetadata)
            weight = self.weights[name]
            dtype = metadata.properties.dtype
            if metadata.size:
                to_fill[key] = torch.empty_like(weight, dtype=dtype, requires_grad=False)
            else:  # A scalar, the step count. Only a fused optimizer keeps it on the device.
                device = weight.device if optimizer.defaults.get("fused") else "cpu"
                to_fill[key] = torch.empty((), dtype=dtype, device=device)
            optimizer.state[weight][kind] = to_fill[key]
        if to_fill:  # SGD has no state.
            dcp.load(to_fill, checkpoint_id=checkpoint / FOLDER)
        self._load_schedule(torch.load(checkpoint / _SCHEDULE))

    def _load_schedule(self, saved: dict) -> None:
        """Restore the scheduler, and give every parameter group the first saved group's rate.

        The number of groups depends on `parallel.expert`, so it may differ from the saved number.
        """
        groups = self.trainer.optimizer.param_groups
        for group in groups:
            group["lr"] = saved["learning_rate"]
        schedule = saved["schedule"]
        for key, value in schedule.items():
            if "lr" in key and isinstance(value, list):  # It has an entry for each group.
                schedule[key] = value[:1] * len(groups)
        self.trainer.lr_scheduler.load_state_dict(schedule)

    def _detached_weights(self) -> dict[str, torch.Tensor]:
        return {name: weight.detach() for name, weight in self.weights.items()}
