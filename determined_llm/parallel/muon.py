"""Muon for the matrices of a model's blocks, and AdamW for its other weights."""

from collections.abc import Collection, Iterable

import torch
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D


def hidden_matrices(model: PreTrainedModel) -> set[torch.Tensor]:
    """Of its linear layers and their adapters. Muon suits neither embeddings nor a head."""
    lists = (module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    layers = (layer for blocks in lists for layer in blocks.modules())
    return {layer.weight for layer in layers if isinstance(layer, torch.nn.Linear | Conv1D)}


class Muon(torch.optim.AdamW):
    """Its updates are scaled to AdamW's size, so one learning rate and decay serve both."""

    def __init__(
        self,
        params: Iterable[torch.Tensor],
        matrices: Collection[torch.Tensor],
        muon: dict[str, float],
        **options: object,
    ) -> None:
        super().__init__(params, **options)  # type: ignore[arg-type]
        self._matrices = matrices
        self._muon = muon | {"adjust_lr_fn": "match_rms_adamw"}

    @torch.no_grad()
    def step(self, closure: object = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight in self._matrices and weight.grad is not None:
                    self._update(weight, weight.grad, group["lr"], group["weight_decay"])
                    weight.grad = None  # So that AdamW passes over it.
        super().step()

    def _update(
        self, weight: torch.Tensor, gradient: torch.Tensor, rate: float, decay: float
    ) -> None:
        """Orthogonalizing needs the whole matrix, so a sharded one is gathered for a moment."""
        if not (state := self.state[weight]):
            state["momentum_buffer"] = torch.zeros_like(weight)
        parts = (weight, state["momentum_buffer"])
        whole, momentum = map(_whole, parts)
        whole.grad = _whole(gradient)
        muon = torch.optim.Muon([whole], lr=rate, weight_decay=decay, **self._muon)  # type: ignore[arg-type]
        muon.state[whole]["momentum_buffer"] = momentum
        muon.step()
        for part, value in zip(parts, (whole, momentum), strict=True):
            if isinstance(part, DTensor):
                mesh, placements = part.device_mesh, part.placements
                part.copy_(distribute_tensor(value, mesh, placements, src_data_rank=None))

    def load_state_dict(self, state_dict: dict) -> None:
        """AdamW expects its count of steps with every weight."""
        for state in state_dict["state"].values():
            state.setdefault("step", torch.zeros(()))
        super().load_state_dict(state_dict)


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor.detach()
