"""LoRA adapters, new and stored."""

from typing import Any

from transformers import PreTrainedModel

from determined_llm.config.job import Job
from determined_llm.models.location import Location, loading
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError, first_line, near_match, raise_problems


def with_stored_adapter(
    model: PreTrainedModel, location: Location, lora: dict[str, Any] | None
) -> PreTrainedModel:
    """Without `lora`, for training all weights, the adapter is merged."""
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


def with_new_adapter(model: PreTrainedModel, job: Job, new_tokens: list[int]) -> PreTrainedModel:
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
