"""Decides whether a checkpoint may be continued, and starts from another trial's weights."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import datasets
import safetensors
import xxhash
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel, Trainer, TrainerState, TrainingArguments
from transformers.integrations import is_deepspeed_zero3_enabled
from transformers.trainer import TRAINER_STATE_NAME

from determined_llm.callback import upstream
from determined_llm.config.resume import FIXED_ARGUMENTS
from determined_llm.runtime.trial import Checkpoint
from determined_llm.utils.errors import UserError

_VALIDATION_ROWS_COMPARED = 2000


def fixed_settings(trainer: Trainer, job_settings: Mapping[str, object] | None) -> dict[str, Any]:
    args = trainer.args
    settings = {name: getattr(args, name) for name in FIXED_ARGUMENTS}
    if job_settings is not None:
        del settings["bf16"]  # Its default follows the hardware. The job's own text is compared.
    else:
        # The Trainer finds its place in the data by counting batches.
        settings["examples_per_step"] = trainer.get_total_train_batch_size(args)
        if hasattr(trainer.train_dataset, "__len__"):
            settings["training_examples"] = len(trainer.train_dataset)
        settings["training data (sample)"] = _sample_digest(trainer.train_dataset, most=32)
        sets = trainer.eval_dataset
        sets = sets if isinstance(sets, dict) else {"": sets}
        settings["validation data (sample)"] = [
            _sample_digest(each, most=_VALIDATION_ROWS_COMPARED) for each in sets.values()
        ]
        name = getattr(trainer.model, "name_or_path", "")
        # A folder may be a fresh download with a new name at each start.
        settings["model"] = None if Path(name).is_dir() else name
    settings.update(job_settings or {})
    return dict(json.loads(json.dumps(settings, default=str)))


def _sample_digest(dataset: Any, most: int) -> str | None:
    """Only of stored tokens: any other kind of data set may draw random numbers when read."""
    if isinstance(dataset, datasets.Dataset) and "input_ids" in dataset.column_names:
        dataset = dataset.with_format(None).select_columns("input_ids")
    elif not (isinstance(dataset, list) and dataset and isinstance(dataset[0], Mapping)):
        return None
    rows = [dataset[index] for index in range(0, len(dataset), max(1, len(dataset) // most))]
    return xxhash.xxh3_64_hexdigest(repr([row.get("input_ids") for row in rows]).encode())


def asked_length(args: TrainingArguments) -> dict[str, float]:
    if args.max_steps > 0:
        return {"max_steps": args.max_steps}
    return {"num_train_epochs": args.num_train_epochs}


def planned_steps(checkpoint: Checkpoint) -> int:
    """Return the length in steps that the run had when it saved the checkpoint."""
    return int(TrainerState.load_from_json(checkpoint.path / TRAINER_STATE_NAME).max_steps)


def _uses_fsdp(trainer: Trainer) -> bool:
    """The Trainer's own, or a job's."""
    return trainer.is_fsdp_enabled or isinstance(trainer.model, FSDPModule)


def load_renamed(trainer: Trainer, checkpoint: Path) -> bool:
    """Some models, such as GPT-NeoX and Mixtral, are saved under other names than they have.

    The Trainer would skip those weights and train on. Returns whether this was such a model.
    """
    model = trainer.model
    is_wrapped = trainer.deepspeed is not None or _uses_fsdp(trainer)
    if is_wrapped or not isinstance(model, PreTrainedModel) or not _stray(model, checkpoint):
        return False
    stored, report = type(model).from_pretrained(
        checkpoint,
        config=model.config,
        dtype=model.dtype,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    if any(report[kind] for kind in ("missing_keys", "unexpected_keys", "mismatched_keys")):
        return False
    model.load_state_dict(stored.state_dict())
    return True


def warm_start(trainer: Trainer, checkpoint: Checkpoint) -> None:
    """Load the weights alone. The Trainer by itself would skip those that do not fit."""
    problem = None
    if trainer.model_init is not None or is_deepspeed_zero3_enabled() or _uses_fsdp(trainer):
        problem = "the Trainer would replace them, as it uses model_init, ZeRO-3 or FSDP"
    elif load_renamed(trainer, checkpoint.path):
        return
    elif not any(checkpoint.path.glob("*.safetensors")):
        problem = "it holds no safetensors file"
    elif stray := _stray(trainer.model, checkpoint.path):
        problem = f"this model has no place for {stray}"
    elif _lacks_rows(trainer.model, checkpoint.path):
        problem = "its adapter lacks the rows of tokens that this one trains"
    if problem:
        raise UserError(
            f"Cannot start from the weights of checkpoint {checkpoint.name}: {problem}. Use the "
            "same model and LoRA settings, or load the checkpoint as the model (`model.name`)."
        )
    upstream.load_weights(trainer, checkpoint.path)


def _lacks_rows(model: PreTrainedModel, checkpoint: Path) -> bool:
    if not hasattr(model, "peft_config"):
        return False
    from peft import get_peft_model_state_dict, load_peft_weights

    missing = get_peft_model_state_dict(model).keys() - load_peft_weights(str(checkpoint)).keys()
    return any("trainable_tokens" in name for name in missing)


def _stray(model: PreTrainedModel, checkpoint: Path) -> str | None:
    """A stored weight for which the model has no place."""
    if hasattr(model, "peft_config"):
        from peft import get_peft_model_state_dict

        weights = get_peft_model_state_dict(model)
    else:
        weights = model.state_dict()
    for path in sorted(checkpoint.glob("*.safetensors")):
        with safetensors.safe_open(path, "pt") as stored:
            for name in stored.keys():  # noqa: SIM118 - not a dict
                shape = stored.get_slice(name).get_shape()
                if name not in weights or list(weights[name].shape) != shape:
                    return f"{name} of shape {shape}"
    return None
