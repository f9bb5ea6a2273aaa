"""Replacements for the small layers of a model while an engine decodes, each in one kernel.

They are Llama's RMS norm, its gated activation and its rotary embedding, which most families share.
A family's own code is replaced only if it is seen to compute the same. A tower is left alone, so
that a picture's features equal those that training computes.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.llama.modeling_llama import LlamaRMSNorm, apply_rotary_pos_emb

from determined_llm.models.forwards import Forwards
from determined_llm.models.multimodal import modules_in_used_towers
from determined_llm.models.traits import is_llama_norm, is_silu_mlp

_ROTARY_NAME = "apply_rotary_pos_emb"


@functools.cache
def triton_kernels() -> ModuleType:
    """Return the module of our kernels. It is imported late, since a machine may lack Triton."""
    from determined_llm.inference.engines.local import triton_kernels

    return triton_kernels


def fused_norms(model: torch.nn.Module) -> Forwards:
    """Return a fused `forward` for each RMS norm, which launches one kernel instead of eight."""
    in_towers = modules_in_used_towers(model)
    norms = [each for each in model.modules() if each not in in_towers and is_llama_norm(each)]
    return {norm: functools.partial(_fused_norm, norm) for norm in norms}


def _fused_norm(norm: LlamaRMSNorm, hidden: Tensor) -> Tensor:
    if hidden.dtype != norm.weight.dtype:  # The fused kernel needs equal dtypes.
        return type(norm).forward(norm, hidden)
    return F.rms_norm(hidden, hidden.shape[-1:], norm.weight, norm.variance_epsilon)


def fused_feed_forwards(model: torch.nn.Module) -> Forwards:
    """Return a `forward` for each SiLU-gated MLP, whose activation is one Triton kernel."""
    in_towers = modules_in_used_towers(model)
    mlps = [each for each in model.modules() if each not in in_towers and is_silu_mlp(each)]
    # Keep a `forward` that was replaced already, such as one that runs in tiles to save memory.
    return {mlp: functools.partial(_fused_mlp, mlp) for mlp in mlps if "forward" not in vars(mlp)}


def _fused_mlp(mlp: Any, hidden: Tensor) -> Tensor:
    return mlp.down_proj(triton_kernels().silu_gated(mlp.gate_proj(hidden), mlp.up_proj(hidden)))


def rotary_homes(model: torch.nn.Module, layers: Iterable[torch.nn.Module]) -> list[ModuleType]:
    """Return the Python modules of these attention layers that have Llama's rotary function."""
    homes = {sys.modules[type(layer).__module__] for layer in layers}
    # A tower whose code is in the same file may call the same function.
    homes -= {sys.modules[type(each).__module__] for each in modules_in_used_towers(model)}
    return [home for home in homes if _rotates_like_llama(getattr(home, _ROTARY_NAME, None))]


def _rotates_like_llama(function: Any) -> bool:
    generator = torch.Generator().manual_seed(0)
    query, key = torch.randn(2, 1, 2, 3, 8, generator=generator, device="cpu")
    cosines, sines = torch.randn(2, 1, 3, 8, generator=generator, device="cpu")
    try:
        found = function(query.clone(), key.clone(), cosines, sines)
        expected = apply_rotary_pos_emb(query, key, cosines, sines)
        return all(torch.equal(*pair) for pair in zip(found, expected, strict=True))
    except Exception:  # Any error means that the function differs, or that there is none.
        return False


@contextlib.contextmanager
def fusing_rotary(homes: Iterable[ModuleType]) -> Iterator[None]:
    """Within this block, the layers from `rotary_homes` rotate in one Triton kernel, and not ten.

    transformers calls the function by its global name, so there is no `forward` to replace.
    """
    originals = {home: getattr(home, _ROTARY_NAME) for home in homes}
    for home, original in originals.items():
        setattr(home, _ROTARY_NAME, functools.partial(_fused_rotary, original))
    try:
        yield
    finally:
        for home, original in originals.items():
            setattr(home, _ROTARY_NAME, original)


def _fused_rotary(original: Callable, *arguments: Any, **options: object) -> tuple[Tensor, Tensor]:
    """Rotate whole heads of one flat row with our kernel, and leave other calls to `original`."""
    if options or len(arguments) != 4:
        return original(*arguments, **options)
    query, key, cosines, sines = arguments
    is_one_row = query.ndim == 4 and len(query) == 1
    if not is_one_row or cosines.shape != (1, *query.shape[2:]) or key.shape[2:] != query.shape[2:]:
        return original(*arguments)
    tokens_first = [each[0].transpose(0, 1) for each in (query, key)]
    query, key = triton_kernels().rotate(*tokens_first, cosines[0], sines[0])
    return query.transpose(0, 1)[None], key.transpose(0, 1)[None]
