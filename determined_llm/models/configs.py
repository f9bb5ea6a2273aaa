"""A model's config: a stored one with overrides, or a new one for an architecture."""

from collections.abc import Iterable, Iterator

from transformers import AutoConfig, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from determined_llm.config.job import ModelConfig
from determined_llm.models import own_code
from determined_llm.models.location import Location, loading
from determined_llm.utils.errors import UserError, near_match, raise_problems

_PATH = "hyperparameters.model"
_ALIASES = {"qwen": "qwen2"}
_DEFAULT_LENGTH = 2048


def load_config(
    model: ModelConfig, location: Location, tokenizer: PreTrainedTokenizerBase
) -> PreTrainedConfig:
    config = (
        _new_config(model, tokenizer) if model.architecture else _stored_config(model, location)
    )
    if own_code.OwnCode.of(model):
        setattr(config, own_code.MARK, True)
    return config


def position_limit(config: PreTrainedConfig) -> int | None:
    config = config.get_text_config()
    return getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)


def fitting_length(key: str, given: int | None, config: PreTrainedConfig) -> int:
    limit = position_limit(config)
    if given and limit and given > limit:
        raise UserError(
            f"hyperparameters.{key}: {given} is more than the model's {limit} positions. "
            f"Use {limit} or less."
        )
    return int(given or min(limit or _DEFAULT_LENGTH, _DEFAULT_LENGTH))


def _stored_config(model: ModelConfig, location: Location) -> PreTrainedConfig:
    with loading("config", location.weights):
        config = AutoConfig.from_pretrained(location.weights, **location.options)
    if getattr(config, own_code.MARK, False) and not model.trust_remote_code:
        raise UserError(
            f"{location.weights} has model code of its own. If you trust it, set "
            "`model.trust_remote_code: true`."
        )
    text = config.get_text_config()  # The same object, unless the model is multimodal.
    _refuse_unknown([key for key in model.config if key not in text.to_dict()], config, model)
    raise_problems(
        [
            f"{_PATH}.config.{key}: this model's layers differ in it. Remove it."
            for key in model.config.keys() & (text.per_layer_attributes or set())
        ]
    )
    for key, value in _typed(model.config, text).items():
        try:
            for each in [c for c in (config, text) if hasattr(c, key)] or [config]:
                setattr(each, key, value)
        except Exception as error:  # The validator's error class is private to huggingface_hub.
            raise UserError(f"{_PATH}.config.{key}: {' '.join(str(error).split())}") from None
    return config


def _new_config(model: ModelConfig, tokenizer: PreTrainedTokenizerBase) -> PreTrainedConfig:
    name = _ALIASES.get(str(model.architecture), str(model.architecture))
    if name not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        hint = near_match(name, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES) or " Try llama or mistral."
        raise UserError(f"{_PATH}.architecture: transformers has no causal model {name!r}.{hint}")
    stock = AutoConfig.for_model(name)
    values = {
        "vocab_size": len(tokenizer),
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": None,  # Its embedding would never be trained.
    } | _typed(model.config, stock)
    try:
        # As arguments, so that sizes which derive from others follow.
        config = AutoConfig.for_model(name, **values)
    except Exception as error:
        raise UserError(f"{_PATH}.config: {' '.join(str(error).split())}") from None
    # Older names such as rope_theta are taken in under new ones, and so are not kept.
    _refuse_unknown(model.config.keys() & config.to_dict().keys(), stock, model)
    raise_problems([f"{_PATH}.config.{text}" for text in _shape_problems(config, len(tokenizer))])
    return config


def _typed(values: dict[str, object], config: PreTrainedConfig) -> dict[str, object]:
    """The master sends 0.0 as 0, and configs check their types."""
    own, aliases = config.to_dict(), config.attribute_map
    return {
        key: float(value)
        if type(value) is int and isinstance(own.get(aliases.get(key, key)), float)
        else value
        for key, value in values.items()
    }


def _refuse_unknown(keys: Iterable[str], config: PreTrainedConfig, model: ModelConfig) -> None:
    known = [*config.to_dict(), *config.attribute_map]
    code = own_code.OwnCode.of(model)
    raise_problems(
        [
            f"{_PATH}.config.{key}: {config.model_type} has no such setting."
            + near_match(key, known)
            for key in keys
            if key not in known and not (code and key in code.text)
        ]
    )


def _shape_problems(config: PreTrainedConfig, tokens: int) -> Iterator[str]:
    if config.vocab_size < tokens:
        yield f"vocab_size: {config.vocab_size} is below the tokenizer's {tokens}. Remove it."
    if config.is_heterogeneous:  # Then only a layer has these sizes.
        config = config.per_layer_config[0]
    heads, width = getattr(config, "num_attention_heads", 1), getattr(config, "hidden_size", 0)
    if heads < 1 or (width % heads and not getattr(config, "head_dim", None)):
        yield f"num_attention_heads: {heads} heads do not divide a width of {width}. Change one."
    elif heads % (shared := getattr(config, "num_key_value_heads", None) or 1):
        yield f"num_key_value_heads: {shared} does not divide {heads} heads. Set it."
    elif (getattr(config, "rotary_dim", None) or 0) > width // heads:
        yield f"rotary_dim: {config.rotary_dim} is more than a head's {width // heads}. Set it."
