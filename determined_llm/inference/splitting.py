"""Splits one model over all ranks, with DeepSpeed's tensor parallelism."""

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from determined_llm.forward.probe import gap, tolerance
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError, first_line

# DeepSpeed cannot cut the attention of these, so only their two feed-forward layers are split.
_FEED_FORWARD = {"gpt2": ("c_fc", "c_proj"), "falcon": ("dense_h_to_4h", "dense_4h_to_h")}


def split_model(model: PreTrainedModel, ranks: int) -> PreTrainedModel:
    """DeepSpeed guesses how to cut a layer from its name, so the result is checked."""
    import deepspeed

    probe, whole = torch.arange(8)[None], model.num_parameters()
    expected = model(input_ids=probe, use_cache=False).logits
    try:
        if names := _FEED_FORWARD.get(model.config.model_type):
            deepspeed.init_distributed(verbose=False)
            _split_feed_forward(model, *names)
            model.to(deepspeed.get_accelerator().current_device_name())
        else:
            deepspeed.init_inference(model, tensor_parallel={"tp_size": ranks}, dtype=model.dtype)
        logits = model(input_ids=probe.to(model.device), use_cache=False).logits.cpu()
        problem = None if gap(logits, expected) <= tolerance(model) else "its logits change"
    except (AssertionError, RuntimeError, ValueError) as error:
        problem = first_line(error)
    if problem:
        raise UserError(
            f"hyperparameters.engine.name: DeepSpeed cannot split this {model.config.model_type} "
            f"over {ranks} slots: {problem:.200}. Use the local engine."
        )
    log.info("This rank holds %s of %s parameters.", f"{model.num_parameters():,}", f"{whole:,}")
    return model


def _split_feed_forward(model: PreTrainedModel, widening: str, narrowing: str) -> None:
    from deepspeed.module_inject.layers import LinearAllreduce, LinearLayer

    for block in model.base_model.h:
        for name, kind in ((widening, LinearLayer), (narrowing, LinearAllreduce)):
            layer = getattr(block.mlp, name)
            if isinstance(layer, Conv1D):
                layer.weight.data = layer.weight.data.T
            setattr(block.mlp, name, kind(layer, torch.distributed.group.WORLD, name=name))
