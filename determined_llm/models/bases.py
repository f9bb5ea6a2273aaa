"""The model that another is compared with."""

from pathlib import Path

from determined_llm.config.job import ModelConfig
from determined_llm.models import originals
from determined_llm.models.loading import ModelSpec
from determined_llm.models.location import ADAPTER_CONFIG, resolve, uploaded_with
from determined_llm.records.job_file import read_job_file
from determined_llm.utils.errors import Outage, UserError


def other_model(model: ModelConfig, spec: ModelSpec | None, name: str, key: str) -> ModelConfig:
    """`base` names the one that training began with. A server's model has no `spec`."""
    began: dict = {"name": name}
    if name == "base":
        if spec is None:
            raise UserError(f"{key}: name the served base model.")
        location = spec.location
        trained = read_job_file(Path(location.adapter or location.weights))
        began = trained.get("hyperparameters", {}).get("model", {})
        # The job's own name for it may lead nowhere here, or to another model.
        if location.adapter and not _is_adapter(began.get("name")):
            began = {"name": location.weights, "revision": location.options["revision"]}
        elif "name" in began and (found := uploaded_with(Path(location.weights), began["name"])):
            began = {"name": str(found)}
        elif "name" in began and not (location.adapter or trained.get("began_with_adapter")):
            began = began | {"name": _original(Path(location.weights), began["name"], key)}
        if "name" not in began or spec.gives_scores:
            raise UserError(f"{key}: {model.name} names no base of its kind. Name the other model.")
    return model.model_copy(
        update={"name": began["name"], "revision": began.get("revision"), "config": {}}
    )


def _original(model: Path, name: str, key: str) -> str:
    """The folder that a model began with may hold other weights by now."""
    is_base = originals.base_test(model)
    if is_base is None:
        return name
    found = Path(resolve(name))
    original = originals.find_original(found, is_base)
    if original is None:
        raise UserError(f"{key}: {name} has changed since training began. Name the other model.")
    return name if original == found else str(original)


def _is_adapter(name: str | None) -> bool:
    try:
        return name is not None and Path(resolve(name), ADAPTER_CONFIG).is_file()
    except Outage:
        raise
    except UserError:
        return False
