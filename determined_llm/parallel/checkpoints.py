"""What FSDP2 needs for a resume. Each rank writes its shards, and any number of ranks reads them.

All is stored under the weight's name, so it does not matter how weights were grouped or placed.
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
    """Every method is collective."""

    trainer: Trainer
    weights: dict[str, torch.Tensor]
    """Those that training may change, buffers among them."""

    def save(self, checkpoint: Path) -> None:
        optimizer = self.trainer.optimizer
        moments = {
            f"{name}/{kind}": value
            for name, weight in self.weights.items()
            for kind, value in optimizer.state.get(weight, {}).items()
        }
        dcp.save(self._values() | moments, checkpoint_id=checkpoint / FOLDER)
        if self.trainer.args.should_save:
            rate, schedule = optimizer.param_groups[0]["lr"], self.trainer.lr_scheduler.state_dict()
            torch.save({"learning_rate": rate, "schedule": schedule}, checkpoint / _SCHEDULE)

    def load_weights(self, checkpoint: Path) -> None:
        dcp.load(self._values(), checkpoint_id=checkpoint / FOLDER)

    def load_optimizer(self, checkpoint: Path) -> None:
        optimizer, moments = self.trainer.optimizer, {}
        stored = dcp.FileSystemReader(checkpoint / FOLDER).read_metadata().state_dict_metadata
        for key, about in stored.items():
            name, _, kind = key.partition("/")
            if not kind:
                continue
            assert isinstance(about, dcp.TensorStorageMetadata)
            weight, dtype = self.weights[name], about.properties.dtype
            if about.size:
                moments[key] = torch.empty_like(weight, dtype=dtype, requires_grad=False)
            else:  # A count of steps, which only a fused optimizer keeps on the device.
                device = weight.device if optimizer.defaults.get("fused") else "cpu"
                moments[key] = torch.empty((), dtype=dtype, device=device)
            optimizer.state[weight][kind] = moments[key]
        if moments:  # SGD has none.
            dcp.load(moments, checkpoint_id=checkpoint / FOLDER)
        self._load_schedule(torch.load(checkpoint / _SCHEDULE))

    def _load_schedule(self, saved: dict) -> None:
        """All groups share one rate. Their number changes with `parallel.expert`."""
        groups, schedule = self.trainer.optimizer.param_groups, saved["schedule"]
        for group in groups:
            group["lr"] = saved["learning_rate"]
        for key, value in schedule.items():
            if "lr" in key and isinstance(value, list):
                schedule[key] = value[:1] * len(groups)
        self.trainer.lr_scheduler.load_state_dict(schedule)

    def _values(self) -> dict[str, torch.Tensor]:
        return {name: weight.detach() for name, weight in self.weights.items()}
