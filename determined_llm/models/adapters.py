"""LoRA adapters, new and stored."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from transformers import PreTrainedModel

from determined_llm.config.job import Job
from determined_llm.models.location import loading
from determined_llm.models.lora_limits import unusable_settings
from determined_llm.models.lora_targets import choose_targets, stored_targets
from determined_llm.models.merging import layers_without_bias
from determined_llm.models.tied_factors import load_factors_apart
from determined_llm.models.token_rows import choose_rows, ends_with, install_rows
from determined_llm.utils.errors import UserError, first_line, near_match, raise_problems

_BY_PATTERN = ("rank_pattern", "alpha_pattern")


def with_stored_adapter(model: PreTrainedModel, folder: Path) -> PreTrainedModel:
    from peft import PeftModel

    with loading("adapter", str(folder)), _repeatable_svd():
        adapted = PeftModel.from_pretrained(model, str(folder), is_trainable=True)
    for key in ("alora_invocation_tokens", "layer_replication"):
        if getattr(adapted.active_peft_config, key, None):
            raise UserError(
                f"The adapter in {folder} has `{key}`, which only peft's own pass applies. Use it "
                "there, or train one without that."
            )
    load_factors_apart(adapted, folder)
    install_rows(adapted)
    return adapted


def refuse_other_settings(adapted: PreTrainedModel, folder: Path, lora: dict[str, Any]) -> None:
    """Training goes on with a stored adapter as it is."""
    for key, value in lora.items():
        current = getattr(adapted.active_peft_config, key)
        if current != (set(value) if isinstance(current, set) else value):
            raise UserError(
                f"hyperparameters.lora.{key}: the adapter in {folder} has {current!r}, "
                "and training goes on with it. Write `lora: true`."
            )


def with_new_adapter(
    model: PreTrainedModel,
    job: Job,
    new_tokens: list[int],
    resumed_from: Path | None = None,
    unlearned: list[int] | None = None,
) -> PreTrainedModel:
    """The adapter also trains the rows of `new_tokens` and of the `unlearned` ones."""
    from peft import LoraConfig, get_peft_model
    from transformers.pytorch_utils import Conv1D

    assert job.lora is not None
    _refuse_unknown_modules(model, job.lora)
    defaults: dict[str, Any] = {
        "fan_in_fan_out": any(isinstance(module, Conv1D) for module in model.modules()),
        "revision": job.base_model.revision,
    }
    kind = {"task_type": "SEQ_CLS" if job.rows == "ranked" else "CAUSAL_LM"}
    try:
        targets = stored_targets(resumed_from) if resumed_from else choose_targets(model, job.lora)
        config = LoraConfig(**defaults | job.lora | targets | kind)
        if not resumed_from:
            config.trainable_token_indices = choose_rows(model, config, new_tokens, unlearned or [])
            raise_problems(list(unusable_settings(model, config, job)))
        if config.init_lora_weights == "loftq" and model.device.type == "meta":
            config.init_lora_weights = True  # There are no values to quantize.
        with _repeatable_svd():
            adapted = get_peft_model(model, config)
    except UserError:
        raise
    except (ValueError, TypeError, re.error) as error:
        raise UserError(f"hyperparameters.lora: {first_line(error)}") from None
    install_rows(adapted)
    return adapted


def _refuse_unknown_modules(model: PreTrainedModel, lora: dict[str, Any]) -> None:
    names = [name for name, _ in model.named_modules()]
    raise_problems(
        [
            f"hyperparameters.lora.{key}: the model has no module `{ending}`."
            + near_match(ending, {name.rpartition(".")[2] for name in names})
            for key in ("target_modules", "modules_to_save", "exclude_modules")
            for ending in _listed(lora, key)
            if not any(ends_with(name, [ending]) for name in names)
        ]
    )


def _repeatable_svd() -> contextlib.AbstractContextManager[object]:
    """`pissa_niter_N` takes a random sketch out of the base, which peft draws at each load."""
    sketch = torch.svd_lowrank

    def seeded(weight: torch.Tensor, *args: Any, **options: Any) -> tuple[torch.Tensor, ...]:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return sketch(weight, *args, **options)

    return mock.patch.object(torch, "svd_lowrank", seeded)


def unmatched_settings(adapted: PreTrainedModel, job: Job) -> Iterator[str]:
    """What `lora` needs and the adapter did not find. peft would train on without it."""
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
    if unbiased := layers_without_bias(adapted):
        yield (
            f"hyperparameters.lora.lora_bias: `{unbiased[0]}` has no bias, so the adapter could "
            "not be merged into it. Remove it."
        )


def _listed(lora: Any, key: str) -> list[str]:
    return lora[key] if isinstance(lora.get(key), list) else []  # Text is a pattern, not a name.
