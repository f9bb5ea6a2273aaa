"""Loads a model's transformers config with overrides, or creates one for training from scratch."""

import math
from collections.abc import Iterable, Iterator

from transformers import AutoConfig, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from determined_llm.config.model import ModelConfig
from determined_llm.models import own_code
from determined_llm.models.hub import explaining_load_errors
from determined_llm.models.location import Location
from determined_llm.utils.errors import UserError, near_match, raise_problems

_SECTION = "hyperparameters.model"
_ALIASES = {"qwen": "qwen2"}
_DEFAULT_LENGTH = 2048


def load_config(
    model: ModelConfig, location: Location, tokenizer: PreTrainedTokenizerBase
) -> PreTrainedConfig:
    """Return the model's config with the job's `model.config` applied, or refuse a bad setting.

    With `model.architecture`, the config is new, and takes its vocabulary from the tokenizer.
    """
    config = (
        _new_config(model, tokenizer) if model.architecture else _stored_config(model, location)
    )
    if own_code.OwnCode.of(model):
        setattr(config, own_code.MARK, True)
    return config


def position_limit(config: PreTrainedConfig) -> int | None:
    """Return the most tokens that the model takes in one sequence, or None for no limit."""
    config = config.get_text_config()
    return getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)


def rotary_switches(config: PreTrainedConfig) -> list[int]:
    """Return the lengths past which the rotary embedding changes for all tokens of a pass.

    They are in ascending order. LongRoPE has one, which may differ between types of layer. Most
    models have none.
    """
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    of_layer_types = [each for each in rope.values() if isinstance(each, dict)]
    switches = {
        each["original_max_position_embeddings"]
        for each in of_layer_types or [rope]
        if each.get("rope_type") == "longrope"
    }
    return sorted(switches)


def rotary_switch(config: PreTrainedConfig) -> float:
    """Return the first of a model's `rotary_switches`, or infinity if it has none."""
    return min(rotary_switches(config), default=math.inf)


def fitting_length(key: str, given: int | None, config: PreTrainedConfig) -> int:
    """Return `given`, or if it is None, the smaller of 2,048 and the model's context length.

    If `given` exceeds the context length, a `UserError` is raised that names the setting `key`.
    """
    limit = position_limit(config)
    if given and limit and given > limit:
        raise UserError(
            f"hyperparameters.{key}: {given} is more than the model's {limit} positions. "
            f"Use {limit} or less."
        )
    return int(given or min(limit or _DEFAULT_LENGTH, _DEFAULT_LENGTH))


def _stored_config(model: ModelConfig, location: Location) -> PreTrainedConfig:
    with explaining_load_errors("config", location.weights):
        config = AutoConfig.from_pretrained(location.weights, **location.options)
    if getattr(config, own_code.MARK, False) and not model.trust_remote_code:
        raise UserError(
            f"{location.weights} has model code of its own. If you trust it, set "
            "`model.trust_remote_code: true`."
        )
    text = config.get_text_config()  # The same object, unless the model is multimodal.
    _refuse_unknown([key for key in model.config if key not in text.to_dict()], config, model)
    per_layer = model.config.keys() & (text.per_layer_attributes or set())
    problem = "this model's layers differ in it. Remove it."
    raise_problems([f"{_SECTION}.config.{key}: {problem}" for key in per_layer])
    for key, value in _with_floats(model.config, text).items():
        holders = [each for each in (config, text) if hasattr(each, key)] or [config]
        try:
            for holder in holders:
                setattr(holder, key, value)
        except Exception as error:  # The validator's error class is private to huggingface_hub.
            raise UserError(f"{_SECTION}.config.{key}: {' '.join(str(error).split())}") from None
    return config


def _new_config(model: ModelConfig, tokenizer: PreTrainedTokenizerBase) -> PreTrainedConfig:
    name = _ALIASES.get(str(model.architecture), str(model.architecture))
    if name not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        hint = near_match(name, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES) or " Try llama or mistral."
        raise UserError(
            f"{_SECTION}.architecture: transformers has no causal model {name!r}.{hint}"
        )
    stock = AutoConfig.for_model(name)
    values = {
        "vocab_size": len(tokenizer),
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": None,  # A padding token's embedding would never be trained.
    } | _with_floats(model.config, stock)
    try:
        # Pass the values to the constructor, so that derived sizes are computed from them.
        config = AutoConfig.for_model(name, **values)
    except Exception as error:
        raise UserError(f"{_SECTION}.config: {' '.join(str(error).split())}") from None
    # Check only the keys that the new config kept. transformers converts legacy keys such as
    # `rope_theta` to their new names, so those are valid although the stock config lacks them.
    _refuse_unknown(model.config.keys() & config.to_dict().keys(), stock, model)
    raise_problems(
        [f"{_SECTION}.config.{text}" for text in _shape_problems(config, len(tokenizer))]
    )
    return config


def _with_floats(values: dict[str, object], config: PreTrainedConfig) -> dict[str, object]:
    """Return the values with whole numbers as floats wherever the config holds a float.

    The Determined master serializes 0.0 as 0, which a config's type validation would reject.
    """
    present = config.to_dict()
    converted = dict(values)
    for key, value in values.items():
        stored_key = config.attribute_map.get(key, key)
        if type(value) is int and isinstance(present.get(stored_key), float):
            converted[key] = float(value)
    return converted


def _refuse_unknown(keys: Iterable[str], config: PreTrainedConfig, model: ModelConfig) -> None:
    """Refuse the keys that neither the config has nor the user's own model code mentions."""
    known = [*config.to_dict(), *config.attribute_map]
    code = own_code.OwnCode.of(model)
    problems = []
    for key in keys:
        if key not in known and not (code and key in code.text):
            hint = near_match(key, known)
            problems.append(
                f"{_SECTION}.config.{key}: {config.model_type} has no such setting.{hint}"
            )
    raise_problems(problems)


def _shape_problems(config: PreTrainedConfig, tokens: int) -> Iterator[str]:
    """Yield a message for each size of a new config that does not fit the others."""
    if config.vocab_size < tokens:
        yield f"vocab_size: {config.vocab_size} is below the tokenizer's {tokens}. Remove it."
    if config.is_heterogeneous:  # The sizes are per layer, so check the first layer.
        config = config.per_layer_config[0]
    heads = getattr(config, "num_attention_heads", 1)
    key_heads = getattr(config, "num_key_value_heads", None) or 1
    width = getattr(config, "hidden_size", 0)
    if heads < 1 or (width % heads and not getattr(config, "head_dim", None)):
        yield f"num_attention_heads: {heads} heads do not divide a width of {width}. Change one."
    elif heads % key_heads:
        yield f"num_key_value_heads: {key_heads} does not divide {heads} heads. Set it."
    elif (getattr(config, "rotary_dim", None) or 0) > width // heads:
        yield f"rotary_dim: {config.rotary_dim} is more than a head's {width // heads}. Set it."
