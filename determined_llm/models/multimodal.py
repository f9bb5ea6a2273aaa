"""Handles models that also take pictures or sound.

Their "towers" are the modules that text does not pass through. For pictures those are an "encoder",
such as a vision transformer, and a "projector", which turns the encoder's output into embeddings.
A tower is frozen, unless the job's `images.train` names it.
"""

import shutil
from pathlib import Path

import torch
from safetensors import safe_open
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
from transformers.utils import cached_file

from determined_llm.models.location import Location
from determined_llm.records.job_file import read_job_file
from determined_llm.rendering.processor import PictureProcessor
from determined_llm.storage import files

_PROCESSOR_FILES = (
    "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json",
)  # fmt: skip
_WORDS_FOR_SOUND = ("audio", "speech")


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


def modules_in_towers(model: PreTrainedModel) -> set[torch.nn.Module]:
    """Return the towers, and all modules inside them."""
    return {module for name in towers_of(model) for module in model.get_submodule(name).modules()}


def modules_in_used_towers(model: PreTrainedModel) -> set[torch.nn.Module]:
    """Return `modules_in_towers` if the model was given a processor of pictures, and else none."""
    return modules_in_towers(model) if processor_of(model) else set()


def picture_towers(model: PreTrainedModel) -> list[str]:
    """Return the names of the towers that a picture passes through."""
    return [name for name in towers_of(model) if not any(word in name for word in _WORDS_FOR_SOUND)]


def tower_holders(model: PreTrainedModel) -> list[torch.nn.Module]:
    """Return the modules of which the towers for pictures are children.

    A weight of a holder's own counts as the projector's, since it goes into a picture's features.
    One is the embedding with which LLaVA-NeXT ends a row of patches.
    """
    names = dict.fromkeys(name.rpartition(".")[0] for name in picture_towers(model))
    return [model.get_submodule(name) for name in names]


def encoder_name(model: PreTrainedModel) -> str | None:
    """Return the name of the encoder of pictures, or None if they go straight to a projector."""
    encoder = model.get_encoder("image")
    return next((name for name in towers_of(model) if model.get_submodule(name) is encoder), None)


def projector_names(model: PreTrainedModel) -> list[str]:
    """Return the names of the modules that make embeddings of the encoder's output.

    They lie beside the encoder or, as Qwen's "mergers" do, inside it.
    """
    encoder = encoder_name(model)
    found = [name for name in picture_towers(model) if name != encoder]
    if encoder:
        children = model.get_submodule(encoder).named_children()
        found += [f"{encoder}.{name}" for name, _ in children if "merger" in name]
    names = []
    for name in found:
        module = model.get_submodule(name)
        if isinstance(module, torch.nn.ModuleList):  # peft can train its entries, but not a list.
            names += [f"{name}.{number}" for number in range(len(module))]
        elif list(module.parameters()):
            names.append(name)
    return names


def trained_towers(model: PreTrainedModel, train: str) -> list[str]:
    """Return the names of the modules that learn, for a value of the job's `images.train`."""
    if train == "none":
        return []
    return picture_towers(model) if train == "all" else projector_names(model)


def freeze_towers(model: PreTrainedModel, train: str, resumed_from: Path | None) -> None:
    """Freeze the towers' weights, other than those that `train`, the job's `images.train`, names.

    A run that resumes from a checkpoint in which all towers were trainable keeps them so. Such a
    checkpoint's optimizer state includes their weights, and would not load if they were frozen.
    """
    if resumed_from and train == "none":
        recorded = read_job_file(resumed_from).get("paths", {})
        if not recorded.get("frozen_towers"):
            return
    trained = {
        weight
        for name in trained_towers(model, train)
        for weight in model.get_submodule(name).parameters()
    }
    for name in towers_of(model):
        for weight in model.get_submodule(name).parameters():
            if weight not in trained:
                weight.requires_grad_(False)


def freeze_holders(model: PreTrainedModel) -> None:
    """Freeze the weights that lie beside the towers, which only a picture gives a gradient."""
    for holder in tower_holders(model):
        for weight in holder.parameters(recurse=False):
            weight.requires_grad_(False)


def give_processor(model: PreTrainedModel, processor: PictureProcessor | None) -> None:
    """Store the processor on a loaded model, so that any pass on that model can read pictures."""
    model.detllm_processor = processor


def processor_of(model: PreTrainedModel) -> PictureProcessor | None:
    """Return what `give_processor` stored, or None if the model takes no pictures."""
    return getattr(model, "detllm_processor", None)


def copy_processor(location: Location, folder: Path) -> None:
    """Copy the base model's settings for images, sound and video into the folder, if it has any."""
    for name in _PROCESSOR_FILES:
        try:
            source = cached_file(location.weights, name, revision=location.options["revision"])
        except OSError:  # No model has them all.
            continue
        if source:
            shutil.copyfile(source, folder / name)
