"""Loads a job's config, tokenizer and model, and adds LoRA."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from determined_llm.config.job import Job, Model
from determined_llm.console import log
from determined_llm.errors import UserError, first_line, near_match, raise_problems
from determined_llm.models.location import Location, loading
from determined_llm.models.vocabulary import extend_embeddings


def load_config(model: Model, location: Location) -> Any:
    with loading("config", location.weights):
        config = AutoConfig.from_pretrained(location.weights, **location.options)
        known = [*config.to_dict(), *config.attribute_map]
        raise_problems(
            [
                f"hyperparameters.model.config.{key}: {config.model_type} has no such setting."
                + near_match(key, known)
                for key in model.config
                if key not in known
            ]
        )
    for key, value in model.config.items():
        # The master sends 0.0 as 0, and configs check their types.
        is_share = type(value) is int and isinstance(getattr(config, key), float)
        try:
            setattr(config, key, float(value) if is_share else value)
        except Exception as error:  # The validator's error class is private to huggingface_hub.
            reason = " ".join(str(error).split())
            raise UserError(f"hyperparameters.model.config.{key}: {reason}") from None
    return config


def load_tokenizer(name: str, **options: Any) -> Any:
    with loading("tokenizer", name):
        tokenizer = AutoTokenizer.from_pretrained(name, **options)
    if not tokenizer.is_fast or tokenizer.eos_token is None or len(tokenizer) < 8:
        raise UserError(
            f"{name} has no usable tokenizer: it needs a tokenizer.json and an end-of-text token. "
            "Name another in `model.tokenizer`."
        )
    return tokenizer


def load_model(job: Job, location: Location, config: Any, tokenizer: Any, bf16: bool) -> Any:
    # Weights that are trained stay in fp32, since small updates vanish in half precision.
    default = "bfloat16" if bf16 and job.lora is not None else "float32"
    dtype = getattr(torch, job.base_model.dtype or default)
    with loading("weights", location.weights):
        model, report = AutoModelForCausalLM.from_pretrained(
            location.weights,
            config=config,
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            **location.options,
        )
    if unfilled := [*report["missing_keys"], *(item[0] for item in report["mismatched_keys"])]:
        raise UserError(
            f"{location.weights} has no fitting weights for {min(unfilled)} ({len(unfilled)} in "
            "all), which would start at random. Check `model.name` and `model.config`."
        )
    try:
        model.generation_config.validate(strict=True)
    except ValueError:  # Older models set a temperature without sampling, and cannot be saved so.
        model.generation_config.do_sample = True
    new_tokens = []
    if location.tokenizer != location.weights:
        own_tokenizer = load_tokenizer(location.weights, **location.options)
        new_tokens = extend_embeddings(model, own_tokenizer, tokenizer)
    if len(tokenizer) > model.get_input_embeddings().weight.shape[0]:
        log.warning("The tokenizer has tokens that the model has no embedding for.")
    if location.adapter:
        return _with_stored_adapter(model, location, job.lora)
    return model if job.lora is None else _with_new_adapter(model, job, new_tokens)


def _with_stored_adapter(model: Any, location: Location, lora: dict[str, Any] | None) -> Any:
    from peft import PeftModel

    with loading("adapter", str(location.adapter)):
        tuned = PeftModel.from_pretrained(model, str(location.adapter), is_trainable=True)
    if lora is None:
        log.info("Merged the adapter into its base, to train all weights.")
        return tuned.merge_and_unload().requires_grad_(True)
    stored = tuned.active_peft_config
    for key, value in lora.items():
        current = getattr(stored, key)
        if current != (set(value) if isinstance(current, set) else value):
            raise UserError(
                f"hyperparameters.lora.{key}: the adapter in {location.adapter} has {current!r}, "
                "and training goes on with it. Write `lora: true`."
            )
    return tuned


def _with_new_adapter(model: Any, job: Job, new_tokens: list[int]) -> Any:
    from peft import LoraConfig, get_peft_model
    from transformers.pytorch_utils import Conv1D

    defaults: dict[str, Any] = {
        "task_type": "CAUSAL_LM",
        "target_modules": "all-linear",
        "fan_in_fan_out": any(isinstance(module, Conv1D) for module in model.modules()),
        "revision": job.base_model.revision,
    }
    assert job.lora is not None
    modules = dict(model.named_modules())

    def named(name: str, key: str) -> bool:
        return any(f".{name}".endswith(f".{ending}") for ending in _listed(job.lora, key))

    raise_problems(
        [
            f"hyperparameters.lora.{key}: the model has no module `{ending}`."
            + near_match(ending, {name.rpartition(".")[2] for name in modules})
            for key in ("target_modules", "modules_to_save", "exclude_modules")
            for ending in _listed(job.lora, key)
            if not any(f".{name}".endswith(f".{ending}") for name in modules)
        ]
    )
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    tables = [embedding] if head.weight is embedding.weight else [embedding, head]
    frozen = [
        n for n, module in modules.items() if module in tables and not named(n, "modules_to_save")
    ]
    if new_tokens and frozen:
        defaults["trainable_token_indices"] = dict.fromkeys(frozen, new_tokens)
    try:
        return get_peft_model(model, LoraConfig(**defaults | job.lora))
    except (ValueError, TypeError) as error:
        raise UserError(f"hyperparameters.lora: {first_line(error)}") from None


def _listed(lora: Any, key: str) -> list[str]:
    return lora[key] if isinstance(lora.get(key), list) else []  # Text is a pattern, not a name.
