"""The config sections `model`, `teacher`, `lora` and `tokenizer`, and their validation.

The functions whose names end in `problems` yield error messages for the user, and do not raise.
"""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from determined_llm.config.fields import Count, Section, check_fields, unknown_field
from determined_llm.config.library_fields import field_names
from determined_llm.config.tasks import TaskSpec

Quantization = Literal["nf4", "fp4", "int8"]

_MODEL = "hyperparameters.model"
_LORA = "hyperparameters.lora"
_NOT_CALIBRATED = "it needs a pass over the data before training, which a job does not make"
# The keys of `LoraConfig` that peft would accept but silently ignore here, each with the reason.
_UNAPPLIED_LORA = {
    "eva_config": _NOT_CALIBRATED,
    "corda_config": _NOT_CALIBRATED,
    "astra_config": _NOT_CALIBRATED,
    "lora_ga_config": _NOT_CALIBRATED,
    "use_qalora": "only GPTQ layers apply it",
    "qalora_group_size": "only GPTQ layers apply it",
    "megatron_config": "only Megatron's layers apply it",
    "megatron_core": "only Megatron's layers apply it",
    "auto_mapping": "peft fills it in",
    "peft_version": "peft fills it in",
}


class ModelConfig(Section):
    """Which model a job uses, and how it is loaded. `model: X` is short for `model: {name: X}`."""

    name: str | None = Field(default=None, min_length=1)
    """The model to load: a Hub name, a model's folder, a run's or a search's folder, a checkpoint's
    UUID, `experiment:ID` for that experiment's best trial, or `registry:MODEL[/VERSION]`."""
    architecture: str | None = None
    """To train from scratch, give a model type of transformers, such as `llama`, and no `name`."""
    revision: str | None = None
    """The branch, tag or commit of a model on the Hub. By default it is the main branch."""
    tokenizer: str | None = None
    """With `architecture`, this names the new model's tokenizer. With `name`, it names a tokenizer
    that extends the model's vocabulary, as `tokenizer.merge_into` makes one."""
    config: dict[str, Any] = {}
    """These values replace those in the model's `config.json`. With `lora`, only dropout rates may
    be set."""
    own_class: str | None = None
    """A model class that you wrote, as `FILE.py:CLASS`, is used in place of the usual class."""
    modules: dict[str, str] = {}
    """Each entry `PATTERN: FILE.py:CLASS` replaces the modules whose names match the pattern with
    a class that you wrote."""
    quantization: Quantization | None = None
    """Hold the frozen weights in 4 or 8 bits. By default they are not quantized, except that an
    adapter's base model is quantized as it was in training."""
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """The dtype that weights are loaded in. By default it is float32, but on a GPU frozen weights
    are in half precision."""
    attention: Literal["flash", "sdpa", "eager"] | None = None
    """How attention is computed. By default a GPU runs one flash or flex kernel for all examples
    of a batch, and other devices use SDPA."""
    trust_remote_code: bool = False
    """Allow Python code that comes with the model to run."""


class Tokenizer(Section):
    """The tokenizer that the task `tokenizer` trains."""

    algorithm: Literal["bpe", "unigram"] = "bpe"
    """`bpe` is byte-level BPE. `unigram` is a unigram model that falls back to bytes."""
    vocab_size: Annotated[Count, Field(ge=300)]
    """The number of tokens to learn, at least 300."""
    merge_into: str | None = None
    """Add the learned tokens to the vocabulary of this model or tokenizer. By default the new
    tokenizer stands alone."""


def problems(model: ModelConfig, task: str, data_task: TaskSpec) -> Iterator[str]:
    """Validate the section `model`, and yield an error message for each mistake.

    `task` is the name of the job's task, and `data_task` describes the task that its data is
    tokenized for. They differ only for `prepare`: with `prepare_for: dpo`, `task` is "prepare" and
    `data_task` is `TASKS["dpo"]`.
    """
    if bool(model.name) == bool(model.architecture):
        yield f"{_MODEL}: give either a `name` to load, or an `architecture` to start from scratch."
    if model.architecture and not model.tokenizer:
        yield f"{_MODEL}.tokenizer: a new model has none. Name one; `detllm tokenizer` makes one."
    if not data_task.method:
        for key in ("architecture", "own_class", "modules", "tokenizer"):
            if getattr(model, key):
                yield f"{_MODEL}.{key}: task {task} takes a trained model as it is. Remove it."
        if model.attention == "flash":
            yield f"{_MODEL}.attention: flash serves training alone. Remove it."
    if task == "export" and model.quantization:
        yield f"{_MODEL}.quantization: an export has plain weights. Quantize when loading it."
    for key in ("revision", "quantization"):
        if model.architecture and getattr(model, key):
            yield f"{_MODEL}.{key}: a model from scratch has no stored weights. Remove it."
    if data_task.is_reward_model and model.config.get("output_router_logits"):
        yield f"{_MODEL}.config: a reward model has no router loss. Remove it."


def teacher_problems(teacher: ModelConfig) -> Iterator[str]:
    """Validate the section `teacher`, and yield an error message for each mistake.

    A distillation teacher must be an existing model, so it needs a `name`, and must not set the
    keys that build or modify a model.
    """
    if not teacher.name:
        yield "hyperparameters.teacher.name: a teacher is a trained model. Name one."
    for key in ("architecture", "own_class", "modules", "tokenizer", "attention"):
        if getattr(teacher, key):
            yield f"hyperparameters.teacher.{key}: a teacher is taken as it is. Remove it."


def trained_weights_problems(model: ModelConfig, uses_lora: bool) -> Iterator[str]:
    """Yield an error message for each key of `model` that conflicts with how it is trained.

    Full fine-tuning (`uses_lora` is false) cannot update quantized or float16 weights. A LoRA
    adapter is later loaded onto the base model as that is stored, so the job must not alter the
    base.
    """
    if not uses_lora:
        if model.quantization:
            yield f"{_MODEL}.quantization: quantized weights cannot be trained. Add `lora: true`."
        if model.dtype == "float16":
            yield (
                f"{_MODEL}.dtype: float16 weights cannot be trained. Remove it; "
                "`training.fp16` computes in half precision."
            )
        return
    for key in ("architecture", "own_class", "modules"):
        if getattr(model, key):
            yield (
                f"{_MODEL}.{key}: an adapter is loaded on a stored base, and this model is "
                "not stored. Train it without `lora` first, and name that run."
            )
    for key in model.config:
        if model.name and "drop" not in key:  # Dropout acts only while training.
            yield (
                f"{_MODEL}.config.{key}: an adapter is loaded on the base's own config, so "
                "this would be lost. Remove it, or train without `lora`."
            )


def check_lora(given: Mapping[str, Any], is_reward_model: bool) -> tuple[dict[str, Any], list[str]]:
    """Check the section `lora` against peft's `LoraConfig`.

    Return the values that are well formed, and an error message for each mistake. `is_reward_model`
    says that the adapter is for a reward model, and not for a language model.
    """
    from peft import LoraConfig

    values = dict(given)
    replicates_layers = values.pop("layer_replication", None)
    # Exempt values such as `pissa_niter_4` from the type check. peft's annotation lists only the
    # literal placeholder "pissa_niter_[number of iters]".
    unchecked = {}
    if re.fullmatch(r"pissa_niter_\d+", str(values.get("init_lora_weights"))):
        unchecked["init_lora_weights"] = values.pop("init_lora_weights")
    checked, found = check_fields(values, LoraConfig, _LORA)
    checked |= unchecked

    if checked.get("init_lora_weights") == "pissa_niter_[number of iters]":
        found.append(f"{_LORA}.init_lora_weights: write a number: pissa_niter_4.")
    if replicates_layers:
        found.append(
            f"{_LORA}.layer_replication: copied layers share their weights, so the "
            "adapter could not be merged into them. Remove it."
        )
    if checked.get("loftq_config"):
        checked["loftq_config"], loftq_problems = _check_loftq(checked["loftq_config"])
        found += loftq_problems
    if checked.get("r", 1) < 1:
        found.append(f"{_LORA}.r: expected at least 1, got {checked['r']}.")
    if not 0 <= checked.get("lora_dropout", 0) < 1:
        found.append(f"{_LORA}.lora_dropout: expected a share from 0 to below 1.")
    values_the_job_sets = ("LORA", "SEQ_CLS" if is_reward_model else "CAUSAL_LM")
    for name in ("inference_mode", "peft_type", "task_type", "base_model_name_or_path"):
        if checked.get(name) and checked[name] not in values_the_job_sets:
            found.append(f"{_LORA}.{name}: the job sets this. Remove it.")
    return checked, found


def wrong_lora_keys(given: Mapping[str, object]) -> Iterator[str]:
    """Yield the messages that `check_lora` gives for unknown keys, without its slow import."""
    known = field_names("LoraConfig") if given else None
    for name in given:
        if known and name not in known:
            yield unknown_field(name, known, "LoraConfig", _LORA)


def _check_loftq(values: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return `lora.loftq_config` with its defaults filled in, and a list of error messages.

    peft fills in no defaults for a plain dict, and validates it only after the weights are loaded.
    """
    from peft import LoftQConfig

    path = f"{_LORA}.loftq_config"
    checked, found = check_fields(values, LoftQConfig, path)
    complete = dataclasses.asdict(LoftQConfig(**checked))
    if complete["loftq_bits"] not in (4, 8) or complete["loftq_iter"] < 1:
        found.append(f"{path}: expected `loftq_bits` of 4 or 8, and `loftq_iter` of 1 or more.")
    return complete, found


def unapplied_lora_settings(
    lora: Mapping[str, Any], base_revision: str | None, is_padded: bool
) -> Iterator[str]:
    """Yield an error message for each key of `lora` that peft would accept but silently ignore.

    `base_revision` is the job's `model.revision`, and `is_padded` whether the job asks for padding.
    """
    from peft import LoraConfig

    # Look only at values that differ from peft's defaults, since users may paste a whole
    # `adapter_config.json`.
    defaults = LoraConfig()
    changed = {key for key, value in lora.items() if value and value != getattr(defaults, key)}
    reasons = {key: _UNAPPLIED_LORA[key] for key in sorted(changed & _UNAPPLIED_LORA.keys())}
    initialization = lora.get("init_lora_weights")
    if initialization in ("eva", "corda", "astra"):
        reasons["init_lora_weights"] = _NOT_CALIBRATED
    if "loftq_config" in changed and initialization != "loftq":
        reasons["loftq_config"] = "`init_lora_weights` is not loftq"
    if "revision" in changed and lora["revision"] != base_revision:
        reasons["revision"] = "`model.revision` chooses the base"
    if "alora_invocation_tokens" in changed and not is_padded:
        reasons["alora_invocation_tokens"] = "it needs `padding: longest` to tell examples apart"
    for key, reason in reasons.items():
        yield f"{_LORA}.{key}: it cannot be applied, as {reason}. Remove it."
