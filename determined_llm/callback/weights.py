"""Loads a checkpoint's weights in cases where the Trainer would silently skip some of them."""

from pathlib import Path

import safetensors
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel, Trainer
from transformers.integrations import is_deepspeed_zero3_enabled

from determined_llm.callback import upstream
from determined_llm.runtime.trial import Checkpoint
from determined_llm.utils.errors import UserError


def load_renamed(trainer: Trainer, checkpoint: Path) -> bool:
    """Load a checkpoint whose weight names differ from the model's, and return True if loaded.

    Some families, such as GPT-NeoX and Mixtral, are saved under other names than they have in
    memory. The Trainer would skip those weights and keep training, so they are read through
    `from_pretrained`, which converts the names.

    False means that the model is unchanged: the names already match, the checkpoint does not fit
    even after conversion, or the model is wrapped (by DeepSpeed, FSDP or peft).
    """
    model = trainer.model
    is_wrapped = trainer.deepspeed is not None or _uses_fsdp(trainer)
    if is_wrapped or not isinstance(model, PreTrainedModel):
        return False
    if not _first_mismatched_weight(model, checkpoint):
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
    """Load only the weights of another run's checkpoint, so that training begins at step 0.

    Raises:
        UserError: The weights do not fit the model, or the Trainer would replace them later.
    """
    problem: str | None
    if trainer.model_init is not None or is_deepspeed_zero3_enabled() or _uses_fsdp(trainer):
        problem = "the Trainer would replace them, as it uses model_init, ZeRO-3 or FSDP"
    elif load_renamed(trainer, checkpoint.path):
        return
    else:
        problem = _why_weights_do_not_fit(trainer.model, checkpoint.path)
    if problem:
        raise UserError(
            f"Cannot start from the weights of checkpoint {checkpoint.name}: {problem}. Use the "
            "same model and LoRA settings, or load the checkpoint as the model (`model.name`)."
        )
    upstream.load_weights(trainer, checkpoint.path)


def _uses_fsdp(trainer: Trainer) -> bool:
    """Say whether the model is sharded, by the Trainer's own FSDP or by a job's."""
    return trainer.is_fsdp_enabled or isinstance(trainer.model, FSDPModule)


def _why_weights_do_not_fit(model: PreTrainedModel, checkpoint: Path) -> str | None:
    if not any(checkpoint.glob("*.safetensors")):
        return "it holds no safetensors file"
    if weight := _first_mismatched_weight(model, checkpoint):
        return f"this model has no place for {weight}"
    if _lacks_token_rows(model, checkpoint):
        return "its adapter lacks the rows of tokens that this one trains"
    return None


def _lacks_token_rows(model: PreTrainedModel, checkpoint: Path) -> bool:
    """Return whether the model's adapter trains single token embeddings that are not stored."""
    if not hasattr(model, "peft_config"):
        return False
    from peft import get_peft_model_state_dict, load_peft_weights

    missing = get_peft_model_state_dict(model).keys() - load_peft_weights(str(checkpoint)).keys()
    return any("trainable_tokens" in name for name in missing)


def _first_mismatched_weight(model: PreTrainedModel, checkpoint: Path) -> str | None:
    """Describe the first stored weight that the model lacks, or has in another shape."""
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
