"""Loads models with frozen 4-bit or 8-bit weights, through bitsandbytes."""

import contextlib
import typing
from collections.abc import Iterator

import torch
from transformers import BitsAndBytesConfig, PreTrainedConfig, PreTrainedModel

from determined_llm.config.model import Quantization
from determined_llm.utils.errors import UserError
from determined_llm.utils.libraries import require


def stored_quantization(config: PreTrainedConfig) -> str | None:
    """Return how a stored model's weights are quantized, such as "nf4", or None if they are not."""
    stored = getattr(config, "quantization_config", None)
    if not stored:
        return None
    stored = stored if isinstance(stored, dict) else stored.to_dict()
    if stored.get("load_in_4bit"):
        return str(stored.get("bnb_4bit_quant_type", "fp4"))
    return "int8" if stored.get("load_in_8bit") else str(stored.get("quant_method"))


def loading_options(
    kind: str | None,
    config: PreTrainedConfig,
    dtype: torch.dtype,
    device: torch.device,
    skipped: list[str] | None = None,
) -> dict[str, object]:
    """Return the arguments with which `from_pretrained` loads a quantized model onto `device`.

    `kind` is the job's `model.quantization`, and `dtype` the type in which 4-bit layers compute.
    `skipped` names the modules that stay plain, which by default is the output layer. The result is
    empty if the model is neither stored quantized nor to be quantized.
    """
    stored = stored_quantization(config)
    if stored and kind not in (None, stored):
        raise UserError(
            f"hyperparameters.model.quantization: the weights are {stored} already. Remove it."
        )
    if not stored and not kind:
        return {}
    if (stored or kind) in typing.get_args(Quantization):
        require("bitsandbytes", f"A model in {stored or kind}")
    options: dict[str, object] = {"device_map": {"": "cpu" if device.type == "cpu" else device}}
    if not stored and kind == "int8":
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_8bit=True, llm_int8_skip_modules=skipped
        )
    elif not stored:
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type=kind,
            bnb_4bit_compute_dtype=dtype,
            bnb_4bit_use_double_quant=True,
            llm_int8_skip_modules=skipped,
        )
    return options


def forbid_repacking(model: PreTrainedModel) -> None:
    """Disable bitsandbytes' CPU weight repacking, so that a 4-bit model stays trainable.

    On some CPUs, a forward pass in eval mode would otherwise repack the weights for a kernel that
    has no backward pass.
    """
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False


@contextlib.contextmanager
def without_outliers(model: PreTrainedModel) -> Iterator[None]:
    """Disable LLM.int8()'s outlier handling in this block, so that sequences stay independent.

    Normally, if any sequence has an outlier in a feature, that feature is computed in higher
    precision for the whole batch. One sequence's results then depend on the others in its batch.
    """
    states = [m.state for m in model.modules() if hasattr(getattr(m, "state", None), "threshold")]
    thresholds = [state.threshold for state in states]
    for state in states:
        state.threshold = 0.0
    try:
        yield
    finally:
        for state, threshold in zip(states, thresholds, strict=True):
            state.threshold = threshold
