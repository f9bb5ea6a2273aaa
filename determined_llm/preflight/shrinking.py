"""Builds the small model with random weights that stands in for a large one in a rehearsal."""

from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig

from determined_llm.models.loading import ModelSpec

_LAYERS = 2
_HEADS = 2
_TOWER_SIZES = {
    "num_hidden_layers": _LAYERS,
    "depth": _LAYERS,
    "deepstack_visual_indexes": [0],
    "fullatt_block_indexes": [1],
}


def shrunken(model: dict[str, Any], spec: ModelSpec, folder: Path) -> dict[str, Any]:
    """Return the `model` settings of a narrow two-layer model of the same architecture.

    If the job trains from scratch (`model.architecture`), only config overrides are added.
    Otherwise a model with random weights is saved in `folder`, and the settings point to it.
    """
    config = spec.config.get_text_config()
    if "architecture" in model:
        return model | {"config": model.get("config", {}) | _text_sizes(config)}
    if spec.pictures:
        _shrink_with_towers(spec.config)
        config = spec.config
        auto_class = AutoModelForImageTextToText
    else:
        config.update(_text_sizes(config))
        auto_class = AutoModelForCausalLM
    if hasattr(config, "quantization_config"):
        del config.quantization_config
    trusted = spec.settings.trust_remote_code
    auto_class.from_config(config, trust_remote_code=trusted).save_pretrained(folder)
    spec.tokenizer.save_pretrained(folder)
    spec.save_processor(folder)
    replaced = ("revision", "tokenizer", "config")
    kept = {key: value for key, value in model.items() if key not in replaced}
    return kept | {"name": str(folder)}


def _text_sizes(config: PreTrainedConfig) -> dict[str, Any]:
    """Return the overrides that make a language model small."""
    small = {"num_hidden_layers": _LAYERS, "hidden_size": 16 * config.num_attention_heads}
    optional: dict[str, Any] = {
        "head_dim": 16,
        "qk_rope_head_dim": 16,  # Latent attention rotates a part of that size.
        "rotary_dim": 8,
        "intermediate_size": 128,
        "ffn_hidden_size": 128,
        "num_kv_shared_layers": 0,
        "per_layer_config": {},
    }
    kinds = getattr(config, "layer_types", None)
    if kinds:  # A model that mixes kinds of layers keeps two different ones.
        other_kind = next((kind for kind in kinds if kind != kinds[0]), kinds[0])
        optional["layer_types"] = [kinds[0], other_kind]
    return small | _where_set(config, optional)


def _shrink_with_towers(config: PreTrainedConfig) -> None:
    """Make a vision-language model small, in place. A picture keeps its number of tokens."""
    text = config.get_text_config()
    sizes = _text_sizes(text)
    # The heads keep their width, since positions with several axes divide it in fixed parts.
    sizes.pop("head_dim", None)
    head_width = text.hidden_size // text.num_attention_heads
    if text.to_dict().get("head_dim") in (None, head_width):
        sizes |= {"hidden_size": _HEADS * head_width, "num_attention_heads": _HEADS}
        sizes |= _where_set(text, {"num_key_value_heads": _HEADS})
    text.update(sizes)
    for name in config.sub_configs:
        tower = getattr(config, name, None)
        if tower is not None and tower is not text:
            tower.update(_where_set(tower, _TOWER_SIZES | {"out_hidden_size": text.hidden_size}))


def _where_set(config: PreTrainedConfig, overrides: dict[str, Any]) -> dict[str, Any]:
    """Return those of the overrides for which the config has a value already."""
    values = config.to_dict()
    return {key: value for key, value in overrides.items() if values.get(key)}
