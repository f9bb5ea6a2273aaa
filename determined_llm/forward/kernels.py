"""Optional ways to run the model's blocks faster."""

import torch
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from determined_llm.utils.errors import UserError

_PATH = "hyperparameters.training.torch_compile"
_FP8_MULTIPLE = 16


def compile_blocks(model: PreTrainedModel, options: dict[str, str]) -> int:
    """Block by block: they share one compilation, and weights keep their names."""
    blocks = [m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)]
    if not blocks:
        raise UserError(f"{_PATH}: this model's blocks cannot be found. Remove it.")
    try:
        for block in blocks:
            # Dynamic from the start, so that a resume runs the same kernels as an unbroken run.
            block.compile(dynamic=True, **options)
    except RuntimeError as error:
        raise UserError(f"{_PATH}_mode: {error}") from None
    return len(blocks)


def multiply_in_fp8(model: PreTrainedModel, emulate: bool = False) -> int:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    head, converted = model.get_output_embeddings(), []

    def suits(layer: torch.nn.Linear, name: str) -> bool:
        if layer is head or layer.in_features % _FP8_MULTIPLE or layer.out_features % _FP8_MULTIPLE:
            return False
        converted.append(name)
        return True

    # Padded, because an unpadded batch has any number of tokens.
    config = Float8LinearConfig(pad_inner_dim=True, emulate=emulate)
    convert_to_float8_training(model, module_filter_fn=suits, config=config)
    if not converted:
        raise UserError(
            f"hyperparameters.fp8: no layer's sizes are multiples of {_FP8_MULTIPLE}. Remove it."
        )
    return len(converted)
