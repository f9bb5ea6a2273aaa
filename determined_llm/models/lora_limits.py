"""Finds the LoRA settings that a job must refuse, and the adapters that go beyond plain LoRA.

A setting is refused if the model that is later loaded, merged or exported would not be the model
that was trained. A "table" is the embedding or the output layer.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from determined_llm.config.job import Job
from determined_llm.config.parallel import ParallelDims
from determined_llm.models.multimodal import modules_in_towers
from determined_llm.models.names import ADAPTER_CONFIG
from determined_llm.models.quantization import stored_quantization
from determined_llm.models.token_rows import ends_with, has_tied_tables, is_target, table_names
from determined_llm.storage import files

_PATH = "hyperparameters.lora"
_TABLES = ("embed_tokens", "lm_head", "embed_in", "embed_out", "wte", "word_embeddings")
_BEYOND_PLAIN_LORA = (
    "use_dora", "modules_to_save", "trainable_token_indices", "rank_pattern", "alpha_pattern",
    "lora_bias", "alora_invocation_tokens", "layer_replication", "kasa_config", "use_bdlora",
)  # fmt: skip


def rewrites_base(initialization: object) -> bool:
    """Say whether a value of `init_lora_weights` changes the base model's weights.

    PiSSA, OLoRA and LoftQ move a part of each weight into the adapter's first values.
    """
    return str(initialization).lower().startswith(("pissa", "olora", "loftq"))


def is_plain_lora(adapter: Path) -> bool:
    """Return whether a stored adapter is vanilla LoRA: only A and B matrices, on the blocks.

    It is not if it changes the embedding or output layer, rewrites the base's weights, or uses an
    extension such as DoRA, `modules_to_save` or per-layer ranks.
    """
    from peft import load_peft_weights

    stored = files.read_json(adapter / ADAPTER_CONFIG)
    weight_names = load_peft_weights(str(adapter), device="cpu").keys()
    in_blocks = all(
        name.endswith((".lora_A.weight", ".lora_B.weight"))
        and not ends_with(name.rpartition(".lora_")[0], _TABLES)
        for name in weight_names
    )
    has_extras = any(stored.get(key) for key in _BEYOND_PLAIN_LORA)
    return in_blocks and not has_extras and not rewrites_base(stored.get("init_lora_weights"))


def unusable_settings(model: PreTrainedModel, config: Any, job: Job) -> Iterator[str]:
    """Yield a message for each setting that cannot be used with this model and job.

    `config` is peft's `LoraConfig`, which the plain `model` is about to get.
    """
    if config.alora_invocation_tokens:
        yield (
            f"{_PATH}.alora_invocation_tokens: such an adapter cannot be merged, so it could be "
            "neither evaluated nor exported. Remove it."
        )
    is_quantized = bool(job.base_model.quantization or stored_quantization(model.config))
    if is_quantized:
        yield from _for_quantized_layers(model, config)
    yield from _for_initialization(model, config, job, is_quantized)
    yield from _for_tied_factors(model, config, job)


def _for_quantized_layers(model: PreTrainedModel, config: Any) -> Iterator[str]:
    plain = {model.get_output_embeddings(), *modules_in_towers(model)}
    quantized = []
    for name, layer in model.named_modules():
        if not isinstance(layer, torch.nn.Linear | Conv1D):
            continue
        # Assume that every linear layer outside the head and the towers is quantized. The weights'
        # dtype alone cannot tell, because `detllm check` builds the model unquantized.
        is_plain = layer in plain or name == "score"
        if not is_plain or not layer.weight.is_floating_point():
            quantized.append(name)
    for key in ("modules_to_save", "trainable_token_indices"):
        for ending in getattr(config, key) or ():
            if any(f".{ending}." in f".{name}." for name in quantized):
                yield (
                    f"{_PATH}.{key}: the weights of `{ending}` are quantized, and cannot be "
                    "trained. Name it in `target_modules` instead."
                )


def _for_initialization(
    model: PreTrainedModel, config: Any, job: Job, is_quantized: bool
) -> Iterator[str]:
    start = config.init_lora_weights
    _, head = table_names(model)
    if rewrites_base(start) and is_quantized:
        yield (
            f"{_PATH}.init_lora_weights: {start} rewrites the base's weights, and these are "
            "quantized. Remove it."
        )
    if rewrites_base(start) and head and has_tied_tables(model) and is_target(head, config):
        yield (
            f"{_PATH}.init_lora_weights: {start} rewrites `{head}`, which would also change the "
            "embedding that is tied to it. Remove it, or take that layer out of `target_modules`."
        )
    if job.has_reference and start in (False, "loftq"):
        yield (
            f"{_PATH}.init_lora_weights: with it, training starts from another model than the "
            "base, and that would become the reference. Remove it."
        )


def _for_tied_factors(model: PreTrainedModel, config: Any, job: Job) -> Iterator[str]:
    """Yield the problems of sharing LoRA's A and B matrices between the two tied tables."""
    tables = filter(None, table_names(model))
    if not config.ensure_weight_tying or not any(is_target(name, config) for name in tables):
        return
    if config.use_dora:
        yield (
            f"{_PATH}.ensure_weight_tying: DoRA scales each table in its own way, so they would "
            "not stay tied. Remove one of the two."
        )
    dims = ParallelDims.of(job, 1)
    if dims.stage is not None or dims.shard:
        yield (
            f"{_PATH}.ensure_weight_tying: FSDP2 and DeepSpeed would give each table LoRA weights "
            "of its own. Remove it, or name the tables in `modules_to_save` instead."
        )
