"""The model that another is compared with."""

from pathlib import Path

from determined_llm.config.job import ModelConfig
from determined_llm.models.loading import ModelSpec
from determined_llm.records.job_file import read_job_file
from determined_llm.utils.errors import UserError


def other_model(model: ModelConfig, spec: ModelSpec | None, name: str, key: str) -> ModelConfig:
    """`base` names the one that training began with. A server's model has no `spec`."""
    began: dict = {"name": name}
    if name == "base":
        if spec is None:
            raise UserError(f"{key}: name the served base model.")
        location = spec.location
        trained = read_job_file(Path(location.adapter or location.weights))
        began = trained.get("hyperparameters", {}).get("model", {})
        if location.adapter and not began:
            began = {"name": location.weights, "revision": location.options["revision"]}
        if "name" not in began or spec.gives_scores:
            raise UserError(f"{key}: {model.name} names no base of its kind. Name the other model.")
    return model.model_copy(
        update={"name": began["name"], "revision": began.get("revision"), "config": {}}
    )
