"""Finds the model to compare another with, as `--against` and `evaluation.against` name it."""

from pathlib import Path
from typing import Any

from determined_llm.config.model import ModelConfig
from determined_llm.models import originals
from determined_llm.models.loading import ModelSpec
from determined_llm.models.location import Location, locate
from determined_llm.models.names import ADAPTER_CONFIG, resolve, uploaded_with
from determined_llm.records.job_file import ADAPTER_DIGEST, read_job_file
from determined_llm.utils.errors import Outage, UserError


def other_model(model: ModelConfig, spec: ModelSpec | None, name: str, key: str) -> ModelConfig:
    """Return a copy of the settings `model` that loads the model `name`, for a comparison.

    The copy drops the revision and config overrides of `model`. The special name `base` means the
    model that `model` was fine-tuned from; `UserError` is raised if that cannot be determined.
    `spec` is the `ModelSpec` of `model`, or None if `model` runs on a remote server. `key` is the
    setting to name in error messages.
    """
    began: dict[str, Any] = {"name": name}
    if name == "base":
        if spec is None:
            raise UserError(f"{key}: name the served base model.")
        began = {} if spec.is_reward_model else _began_with(spec.location, key)
        if "name" not in began:
            raise UserError(f"{key}: {model.name} names no base of its kind. Name the other model.")
    return model.model_copy(
        update={"name": began["name"], "revision": began.get("revision"), "config": {}}
    )


def _began_with(location: Location, key: str) -> dict[str, Any]:
    """Return the `name` and `revision` of the model that training began with, or {} if unknown.

    The model name in the training job's config cannot simply be reused. It may not exist on this
    machine, or its weights may have changed since. `UserError` is raised if they are gone.
    """
    trained = Path(location.adapter or location.weights)
    described = read_job_file(trained)
    began: dict[str, Any] = described.get("hyperparameters", {}).get("model", {})
    if ADAPTER_DIGEST in described:
        was_adapter = described[ADAPTER_DIGEST] is not None
    else:  # An earlier release did not record whether training began with an adapter.
        was_adapter = _is_adapter(began.get("name"))
    if location.adapter and not was_adapter:
        return {"name": location.weights, "revision": location.options["revision"]}
    if "name" not in began:
        return {}
    if found := uploaded_with(trained, began["name"]):
        return {"name": str(found)}
    if not Path(resolve(began["name"])).is_dir():
        commit = described.get("hub_commits", {}).get(began["name"])
        return began | {"revision": commit or began.get("revision")}
    if original := _original(trained, began):
        return {"name": original}
    raise UserError(
        f"{key}: {began['name']} has changed since training began. Name the other model."
    )


def _original(trained: Path, began: dict[str, Any]) -> str | None:
    """Return a name for the local weights that training began with, or None if they are gone."""
    name: str = began["name"]
    if is_start := originals.start_matcher(trained):
        found = Path(resolve(name))
        original = originals.find_original(found, is_start)
        if original is None:
            return None
        return name if original == found else str(original)
    digest = originals.digest_in_checkpoint(trained)
    named = ModelConfig(name=name, tokenizer=began.get("tokenizer"))
    return name if digest is None or locate(named).digest() == digest else None


def _is_adapter(name: str | None) -> bool:
    try:
        return name is not None and Path(resolve(name), ADAPTER_CONFIG).is_file()
    except Outage:
        raise
    except UserError:
        return False
