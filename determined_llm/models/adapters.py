"""Gives a model a LoRA adapter through peft: a new adapter, or one that is stored in a folder.

Throughout, `model` is a plain model and `adapted` is peft's wrapper around it.
"""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from determined_llm.config.job import Job
from determined_llm.models.hub import explaining_load_errors
from determined_llm.models.lora_limits import unusable_settings
from determined_llm.models.lora_targets import choose_targets, stored_targets
from determined_llm.models.merging import layers_without_bias
from determined_llm.models.multimodal import encoder_name, projector_names
from determined_llm.models.names import ADAPTER_CONFIG
from determined_llm.models.tied_factors import load_factors_apart
from determined_llm.models.token_rows import choose_rows, ends_with, install_rows
from determined_llm.storage import files
from determined_llm.utils.errors import UserError, first_line, near_match, raise_problems

_PATH = "hyperparameters.lora"


def with_stored_adapter(model: PreTrainedModel, folder: Path) -> PreTrainedModel:
    """Return the model with the adapter in `folder`, whose weights can be trained further."""
    from peft import PeftModel

    with explaining_load_errors("adapter", str(folder)):
        initialization = files.read_json(folder / ADAPTER_CONFIG).get("init_lora_weights")
        with _repeatable_svd(initialization):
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
    """Refuse a job's `lora` settings that differ from those of the stored adapter in `folder`.

    Training goes on with a stored adapter as it is, so other settings could not be applied.
    """
    for key, value in lora.items():
        current = getattr(adapted.active_peft_config, key)
        wanted = set(value) if isinstance(current, set) else value
        if current != wanted:
            raise UserError(
                f"hyperparameters.lora.{key}: the adapter in {folder} has {current!r}, "
                "and training goes on with it. Write `lora: true`."
            )


def refuse_unadapted_towers(model: PreTrainedModel, folder: Path, train: str) -> None:
    """Refuse `train`, a job's `images.train`, if the stored adapter leaves such a part as it is.

    `model` is the one inside peft's wrapper, which has the adapter from `folder`.
    """
    if train == "none":
        return
    projectors = projector_names(model)
    learning = [name for name, weight in model.named_parameters() if weight.requires_grad]
    in_projectors = {name for name in learning if name.startswith(tuple(projectors))}
    encoder = encoder_name(model)
    in_encoder = {name for name in learning if name.startswith(f"{encoder}.")} - in_projectors
    if not in_projectors or (train == "all" and encoder and not in_encoder):
        raise UserError(
            f"hyperparameters.images.train: the adapter in {folder} was made without `{train}`, "
            "and training goes on with it. Merge it with `detllm export`, and name the result."
        )


def with_new_adapter(
    model: PreTrainedModel,
    job: Job,
    new_tokens: list[int],
    resumed_from: Path | None = None,
    unlearned: list[int] | None = None,
) -> PreTrainedModel:
    """Return the model with a new adapter, as the job's `lora` section describes it.

    Args:
        new_tokens: The ids that the job's tokenizer adds to the model's vocabulary. The adapter
            also trains their rows of the embedding and of the output layer.
        resumed_from: A checkpoint of this run. The new adapter then targets the same layers and
            token rows as the checkpoint's adapter. The checkpoint's weights are not loaded here.
        unlearned: The ids of special tokens that the base model never learned to write. Their
            rows are trained too.
    """
    from peft import LoraConfig, get_peft_model
    from transformers.pytorch_utils import Conv1D

    assert job.lora is not None
    _refuse_unknown_modules(model, job.lora)
    defaults: dict[str, Any] = {
        "fan_in_fan_out": any(isinstance(module, Conv1D) for module in model.modules()),
        "revision": job.base_model.revision,
    }
    task_type = "SEQ_CLS" if job.data_task.is_reward_model else "CAUSAL_LM"
    try:
        if resumed_from:
            targets = stored_targets(resumed_from)
        else:
            targets = choose_targets(model, job.lora, adapts_encoder=job.images.train == "all")
        if job.images.train != "none":  # A projector is small, so all of its weights learn.
            given = job.lora.get("modules_to_save") or []
            targets["modules_to_save"] = [*given, *projector_names(model)]
        config = LoraConfig(**defaults | job.lora | targets | {"task_type": task_type})
        if not resumed_from:
            config.trainable_token_indices = choose_rows(model, config, new_tokens, unlearned or [])
            raise_problems(list(unusable_settings(model, config, job)))
        if config.init_lora_weights == "loftq" and model.device.type == "meta":
            config.init_lora_weights = True  # Skip LoftQ: meta tensors have no values to quantize.
        with _repeatable_svd(config.init_lora_weights):
            adapted = get_peft_model(model, config)
    except UserError:
        raise
    except (ValueError, TypeError, re.error) as error:
        raise UserError(f"hyperparameters.lora: {first_line(error)}") from None
    install_rows(adapted)
    return adapted


def _refuse_unknown_modules(model: PreTrainedModel, lora: dict[str, Any]) -> None:
    names = [name for name, _ in model.named_modules()]
    last_parts = {name.rpartition(".")[2] for name in names}
    problems = []
    for key in ("target_modules", "modules_to_save", "exclude_modules"):
        for ending in _listed_names(lora, key):
            if not any(ends_with(name, [ending]) for name in names):
                hint = near_match(ending, last_parts)
                problems.append(f"{_PATH}.{key}: the model has no module `{ending}`.{hint}")
    raise_problems(problems)


def _repeatable_svd(initialization: object) -> contextlib.AbstractContextManager[object]:
    """Return a context in which peft builds the same adapter from the same base each time.

    With `init_lora_weights: pissa_niter_N`, peft subtracts a randomized SVD from the base's
    weights, and draws that SVD anew whenever the adapter is loaded.
    """
    is_randomized = str(initialization).startswith("pissa_niter")
    return _SeededSketches() if is_randomized else contextlib.nullcontext()


class _SeededSketches(TorchFunctionMode):
    """Seeds the random projection in each `torch.svd_lowrank` with 0, and restores the RNG."""

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        # For a plain tensor, a mode sees only the `randn(width, rank)` inside `svd_lowrank`.
        draws_sketch = function is torch.randn and len(args) == 2
        if not (draws_sketch or function is torch.svd_lowrank):
            return function(*args, **kwargs or {})
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return function(*args, **kwargs or {})


def unmatched_settings(adapted: PreTrainedModel, job: Job) -> Iterator[str]:
    """Yield an error message for each `lora` setting that does not apply to this model.

    Example: a `rank_pattern` that matches no layer. peft would silently ignore such a setting.
    """
    lora = job.lora or {}
    tuner = adapted.base_model
    adapted_names = [*tuner.targeted_module_names, *tuner.targeted_parameter_names]
    for key, entry, pattern in _layer_patterns(lora):
        if not any(re.fullmatch(rf"(.*\.)?({pattern})", name) for name in adapted_names):
            yield f"{_PATH}.{key}: `{entry}` matches no adapted layer. Correct it."
    is_transposed = any(getattr(layer, "fan_in_fan_out", False) for layer in adapted.modules())
    if lora.get("fan_in_fan_out") and not is_transposed:
        yield f"{_PATH}.fan_in_fan_out: no layer is stored that way. Remove it."
    is_tied = getattr(adapted.config.get_text_config(), "tie_word_embeddings", False)
    if lora.get("ensure_weight_tying") and not is_tied:
        yield f"{_PATH}.ensure_weight_tying: the model has no tied weights. Remove it."
    if unbiased := layers_without_bias(adapted):
        yield (
            f"{_PATH}.lora_bias: `{unbiased[0]}` has no bias, so the adapter could "
            "not be merged into it. Remove it."
        )


def _layer_patterns(lora: dict[str, Any]) -> Iterator[tuple[str, object, str]]:
    """Yield each entry that names layers: its key, the entry, and a regex for the layers' names."""
    for key in ("rank_pattern", "alpha_pattern"):
        for pattern in lora.get(key) or ():
            yield key, pattern, pattern
    for name in _listed_names(lora, "target_parameters"):
        yield "target_parameters", name, re.escape(name)
    layers = lora.get("layers_to_transform")
    if isinstance(layers, int):
        layers = [layers]
    for number in layers or ():
        yield "layers_to_transform", number, rf"{number}\..*"


def _listed_names(lora: dict[str, Any], key: str) -> list[str]:
    """Return the setting `key` if it is a list. A string is a regex to peft, and gives []."""
    return lora[key] if isinstance(lora.get(key), list) else []
