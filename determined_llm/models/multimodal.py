"""Handles models that also take images or sound. We tune them on text alone.

Their towers, which are the modules that encode images or sound, are kept frozen and saved as is.
"""

import shutil
from pathlib import Path

from safetensors import safe_open
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
from transformers.utils import cached_file

from determined_llm.models.location import Location
from determined_llm.records.job_file import read_job_file
from determined_llm.storage import files

_PROCESSOR_FILES = (
    "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json",
)  # fmt: skip


def keeps_towers(config: PreTrainedConfig, trained: Path | None) -> bool:
    """Return whether the model is loaded with its towers, and not as its text model alone.

    `trained` is the folder of a checkpoint or adapter to continue from, if any. The model is then
    loaded in the same way as it was saved there, since some were saved without the towers.
    """
    if config.model_type not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        return False
    if trained and (trained / "config.json").exists():
        return "text_config" in files.read_json(trained / "config.json")
    if trained and (trained / "adapter_model.safetensors").exists():
        with safe_open(trained / "adapter_model.safetensors", "pt") as adapter:
            names = adapter.keys()
        return not any(name.startswith("base_model.model.model.layers.") for name in names)
    return config.get_text_config() is not config


def towers_of(model: PreTrainedModel) -> list[str]:
    """Return the names of the outermost modules that text does not pass through."""
    if model.config.get_text_config() is model.config:
        return []
    text_modules = {*model.get_decoder().modules(), model.get_output_embeddings()}
    apart = [
        name
        for name, module in model.named_modules()
        if text_modules.isdisjoint(module.modules()) and name != "score"
    ]
    # A module inside a tower is left out, as its parent is listed.
    return [name for name in apart if name.rpartition(".")[0] not in apart]


def freeze_towers(model: PreTrainedModel, resumed_from: Path | None) -> None:
    """Freeze the towers, unless the run resumes from a checkpoint in which they were trainable.

    Such a checkpoint's optimizer state includes the towers' weights, and would not load if they
    were frozen.
    """
    if not resumed_from or read_job_file(resumed_from).get("paths", {}).get("frozen_towers"):
        for name in towers_of(model):
            model.get_submodule(name).requires_grad_(False)


def copy_processor(location: Location, folder: Path) -> None:
    """Copy the base model's settings for images, sound and video into the folder, if it has any."""
    for name in _PROCESSOR_FILES:
        try:
            source = cached_file(location.weights, name, revision=location.options["revision"])
        except OSError:  # No model has them all.
            continue
        if source:
            shutil.copyfile(source, folder / name)
