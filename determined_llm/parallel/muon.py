"""Muon for the matrices of a model's blocks, and AdamW for its other weights."""

from collections.abc import Collection, Iterable

import torch
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D


def hidden_matrices(model: PreTrainedModel) -> set[torch.Tensor]:
    """Return the weights of the linear layers in a model's blocks, including those of adapters.

    The embeddings and the output layer lie outside the blocks, and Muon suits neither.
    """
    matrices = set()
    for blocks in model.modules():
        if isinstance(blocks, torch.nn.ModuleList):
            for layer in blocks.modules():
                if isinstance(layer, torch.nn.Linear | Conv1D):
                    matrices.add(layer.weight)
    return matrices


class Muon(torch.optim.AdamW):
    """One optimizer that updates `matrices` by torch's Muon, and all other weights by AdamW.

    Muon's updates are scaled to match the RMS of AdamW's, so both can use the same learning rate
    and weight decay.

    Args:
        params: All trained weights, or groups of them.
        matrices: The weights among them that Muon updates.
        muon: Options of `torch.optim.Muon`, such as `momentum`.
        options: Options of AdamW.
    """

    def __init__(
        self,
        params: Iterable[torch.Tensor],
        matrices: Collection[torch.Tensor],
        muon: dict[str, float],
        **options: object,
    ) -> None:
        super().__init__(params, **options)  # type: ignore[arg-type]
        self._matrices = matrices
        self._muon_options = muon | {"adjust_lr_fn": "match_rms_adamw"}

    @torch.no_grad()
    def step(self, closure: object = None) -> None:  # type: ignore[override]
        """Update all weights, and clear the gradients of `matrices`. `closure` is ignored.

        If the weights are sharded, all ranks must call it.
        """
        for group in self.param_groups:
            for weight in group["params"]:
                if weight in self._matrices and weight.grad is not None:
                    self._update(weight, weight.grad, group["lr"], group["weight_decay"])
                    weight.grad = None  # This makes AdamW skip the weight.
        super().step()

    def _update(
        self, weight: torch.Tensor, gradient: torch.Tensor, rate: float, decay: float
    ) -> None:
        """Take Muon's step. It needs the whole matrix, so a sharded one is gathered briefly."""
        state = self.state[weight]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(weight)
        whole_weight = _whole(weight)
        whole_momentum = _whole(state["momentum_buffer"])
        whole_weight.grad = _whole(gradient)
        muon = torch.optim.Muon([whole_weight], lr=rate, weight_decay=decay, **self._muon_options)  # type: ignore[arg-type]
        muon.state[whole_weight]["momentum_buffer"] = whole_momentum
        muon.step()
        _write_back(weight, whole_weight)
        _write_back(state["momentum_buffer"], whole_momentum)

    def load_state_dict(self, state_dict: dict) -> None:
        """Load a saved state, first adding the `step` entry that AdamW expects of every weight."""
        for state in state_dict["state"].values():
            state.setdefault("step", torch.zeros(()))
        super().load_state_dict(state_dict)


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor.detach()


def _write_back(tensor: torch.Tensor, whole: torch.Tensor) -> None:
    """Copy this rank's part of `whole` into a shard. A plain tensor shares its memory already."""
    if isinstance(tensor, DTensor):
        shard = distribute_tensor(whole, tensor.device_mesh, tensor.placements, src_data_rank=None)
        tensor.copy_(shard)
