"""RMS norms as one kernel. Written out they take eight, most of them in fp32."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from determined_llm.forward.cpu_layers import has_forward_of
from determined_llm.forward.kernels import Forwards


def _forward(norm: LlamaRMSNorm, hidden: Tensor) -> Tensor:
    if hidden.dtype != norm.weight.dtype:  # The kernel takes one type.
        return type(norm).forward(norm, hidden)
    return F.rms_norm(hidden, hidden.shape[-1:], norm.weight, norm.variance_epsilon)


def fused_norms(model: torch.nn.Module) -> Forwards:
    norms = (each for each in model.modules() if has_forward_of(each, LlamaRMSNorm))
    return {norm: functools.partial(_forward, norm) for norm in norms}
