"""Finds out whether a loaded model's activations fit in float16, which holds nothing over 65,504.

Some models that were trained in bfloat16, such as Gemma 3, exceed that on any text.
"""

import contextlib
import functools

import numpy as np
import torch
from transformers import PreTrainedModel

_TOKENS = 32


def overflowing_layer(causal_lm: PreTrainedModel) -> str | None:
    """Run a model on random tokens, and return the first layer whose output is not finite, if any.

    The logits alone would not do, since a soft cap or a gate can turn an infinity into a number.
    The pass runs under the caller's autocast. If the weights are split, all ranks must call it.
    """
    config = causal_lm.config.get_text_config()
    length = min(_TOKENS, getattr(config, "max_position_embeddings", None) or _TOKENS)
    tokens = np.random.default_rng(0).integers(config.vocab_size, size=length)
    first_token = getattr(config, "bos_token_id", None)
    if isinstance(first_token, int) and 0 <= first_token < config.vocab_size:
        tokens[0] = first_token  # The largest activations are usually at this token.
    overflowing = []

    def check(name: str, _: object, __: object, output: object) -> None:
        main = output[0] if isinstance(output, tuple) else output
        if isinstance(main, torch.Tensor) and not main.isfinite().all():
            overflowing.append(name)

    was_training = causal_lm.training
    with contextlib.ExitStack() as stack, torch.no_grad():
        stack.callback(causal_lm.train, was_training)
        for name, module in causal_lm.eval().named_modules():
            if next(module.parameters(recurse=False), None) is not None:
                stack.enter_context(module.register_forward_hook(functools.partial(check, name)))
        causal_lm(input_ids=torch.tensor(tokens[None], device=causal_lm.device), use_cache=False)
    return overflowing[0] if overflowing else None
