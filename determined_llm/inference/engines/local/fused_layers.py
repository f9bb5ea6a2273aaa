"""Llama's RMS norm as one call, which is a replacement for `forward` while an engine decodes."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from determined_llm.models.forwards import Forwards
from determined_llm.models.multimodal import modules_in_towers, processor_of
from determined_llm.models.traits import is_llama_norm


def fused_norms(model: torch.nn.Module) -> Forwards:
    """Return a fused `forward` for each RMS norm, which launches one kernel instead of eight.

    A tower keeps its own norms, so that a picture's features equal those that training computes.
    """
    in_towers = modules_in_towers(model) if processor_of(model) else set()
    norms = [each for each in model.modules() if each not in in_towers and is_llama_norm(each)]
    return {norm: functools.partial(_fused_norm, norm) for norm in norms}


def _fused_norm(norm: LlamaRMSNorm, hidden: Tensor) -> Tensor:
    if hidden.dtype != norm.weight.dtype:  # The fused kernel needs equal dtypes.
        return type(norm).forward(norm, hidden)
    return F.rms_norm(hidden, hidden.shape[-1:], norm.weight, norm.variance_epsilon)
