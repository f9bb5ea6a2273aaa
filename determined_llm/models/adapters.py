"""LoRA adapters, new and stored."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from determined_llm.config.job import Job
from determined_llm.models.location import Location, loading
from determined_llm.models.lora_targets import choose_targets, stored_targets
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError, first_line, near_match, raise_problems

_BY_PATTERN = ("rank_pattern", "alpha_pattern")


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


def with_new_adapter(
    model: PreTrainedModel, job: Job, new_tokens: list[int], resumed_from: Path | None = None
) -> PreTrainedModel:
    from peft import LoraConfig, get_peft_model
    from transformers.pytorch_utils import Conv1D

    kind = {"task_type": "SEQ_CLS" if job.rows == "ranked" else "CAUSAL_LM"}
    defaults: dict[str, Any] = {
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
    tables = [embedding] if head is None or head.weight is embedding.weight else [embedding, head]
    frozen = [
        n for n, module in modules.items() if module in tables and not named(n, "modules_to_save")
    ]
    if new_tokens and frozen:
        defaults["trainable_token_indices"] = dict.fromkeys(frozen, new_tokens)
    try:
        targets = stored_targets(resumed_from) if resumed_from else choose_targets(model, job.lora)
        return get_peft_model(model, LoraConfig(**defaults | job.lora | targets | kind))
    except (ValueError, TypeError, re.error) as error:
        raise UserError(f"hyperparameters.lora: {first_line(error)}") from None


def unmatched_settings(adapted: PreTrainedModel, job: Job) -> Iterator[str]:
    """What `lora` names and the adapter did not find. peft would train on without it."""
    lora, tuner = job.lora or {}, adapted.base_model
    names = [*tuner.targeted_module_names, *tuner.targeted_parameter_names]
    layers = lora.get("layers_to_transform")
    layers = [layers] if isinstance(layers, int) else layers or []
    wanted = [
        *((key, entry, entry) for key in _BY_PATTERN for entry in lora.get(key) or ()),
        *(
            ("target_parameters", each, re.escape(each))
            for each in _listed(lora, "target_parameters")
        ),
        *(("layers_to_transform", number, rf"{number}\..*") for number in layers),
    ]
    for key, entry, pattern in wanted:
        if not any(re.fullmatch(rf"(.*\.)?({pattern})", name) for name in names):
            yield f"hyperparameters.lora.{key}: `{entry}` matches no adapted layer. Correct it."
    is_transposed = any(getattr(layer, "fan_in_fan_out", False) for layer in adapted.modules())
    if lora.get("fan_in_fan_out") and not is_transposed:
        yield "hyperparameters.lora.fan_in_fan_out: no layer is stored that way. Remove it."
    is_tied = getattr(adapted.config.get_text_config(), "tie_word_embeddings", False)
    if lora.get("ensure_weight_tying") and not is_tied:
        yield "hyperparameters.lora.ensure_weight_tying: the model has no tied weights. Remove it."


def _listed(lora: Any, key: str) -> list[str]:
    return lora[key] if isinstance(lora.get(key), list) else []  # Text is a pattern, not a name.
