"""Modules for hybrid.yaml. Each is built as `Module(config)`, or with a `layer_idx` too."""

from torch import nn
from transformers.models.gpt_neox.modeling_gpt_neox import GPTNeoXMLP

__all__ = ["GPTNeoXMLP", "SquaredReluMLP"]


class SquaredReluMLP(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.widen = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.narrow = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, hidden):
        return self.narrow(self.widen(hidden).relu().square())
