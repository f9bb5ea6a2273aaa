"""Writes an ordinary Hugging Face folder for a model that no process can hold whole.

The weights are gathered one block (such as a decoder layer) at a time. Only the current block and
the weights of the file being filled are in memory at once.
"""

import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from determined_llm.storage import files

FILE_BYTES = 6e8
"""The maximum size of a weights file. A single block that is larger gets a file of its own."""

Weights = dict[str, torch.Tensor]
Whole = Callable[[str, torch.Tensor], torch.Tensor]
"""Returns a weight's full values, given its name and this rank's part. It may need all ranks."""


@torch.no_grad()
def save_model(model: PreTrainedModel, folder: Path, whole: Whole, writes: bool = True) -> None:
    """Write a model's config and weights into `folder`, or only its adapter if it has one.

    `whole` gathers one weight from the ranks. Every rank that takes part in gathering must call
    this function, and exactly one of them must pass `writes=True`.
    """
    if hasattr(model, "peft_config"):
        _save_adapter(model, folder, whole, writes)
    elif writes:
        _write_files(model, folder, _whole_blocks(model, whole))
    else:
        # Take part in each gather, since the writing rank needs this rank's shards.
        for _ in _whole_blocks(model, whole):
            pass


def _write_files(model: PreTrainedModel, folder: Path, blocks: Iterator[Weights]) -> None:
    model.save_pretrained(folder, state_dict={})  # This writes only the config files.
    names_by_file: list[list[str]] = []
    waiting: Weights = {}
    total_bytes = 0

    def flush() -> None:
        save_file(waiting, folder / f"{len(names_by_file)}.part", metadata={"format": "pt"})
        names_by_file.append(list(waiting))
        waiting.clear()

    for block in blocks:
        # Convert to the checkpoint format. Some models are saved in another layout than they run
        # in, for example with one tensor for each expert.
        stored = revert_weight_conversion(model, {name: part.cpu() for name, part in block.items()})
        if waiting and _size(waiting) + _size(stored) > FILE_BYTES:
            flush()
        for name in stored:
            waiting[name] = stored[name].clone(memory_format=torch.contiguous_format)
        total_bytes += _size(stored)
        del block, stored  # Free them before the next block is gathered.
    flush()
    _name_files(folder, names_by_file, total_bytes)


def _size(weights: Weights) -> int:
    return sum(weight.nbytes for weight in weights.values())


def _whole_blocks(model: PreTrainedModel, whole: Whole) -> Iterator[Weights]:
    """Yield the full weights block by block, since a change of layout may join a block's weights.

    A tied weight comes once, under its first name.
    """
    first_names: dict[torch.Tensor, str] = {}
    for name, weight in model.state_dict(keep_vars=True).items():
        first_names.setdefault(weight, name)
    weights = {name: weight for weight, name in first_names.items()}
    for _, names in itertools.groupby(weights, _block_of):
        yield {name: whole(name, weights[name]) for name in names}


def _block_of(name: str) -> str:
    """Return a weight's name up to its first index, like `model.layers.3.`, or its module name."""
    found = re.match(r".*?\.\d+\.", name)
    return found[0] if found else name.rpartition(".")[0]


def _name_files(folder: Path, names_by_file: list[list[str]], total_bytes: int) -> None:
    """Rename the `.part` files to Hugging Face's names, and write an index if there are several."""
    count = len(names_by_file)
    if count == 1:
        (folder / "0.part").replace(folder / SAFE_WEIGHTS_NAME)
        return
    weight_map = {}
    for number, names in enumerate(names_by_file):
        file_name = f"model-{number + 1:05}-of-{count:05}.safetensors"
        (folder / f"{number}.part").replace(folder / file_name)
        weight_map.update(dict.fromkeys(names, file_name))
    index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    files.write_text(folder / SAFE_WEIGHTS_INDEX_NAME, json.dumps(index, indent=2))


def _save_adapter(model: PreTrainedModel, folder: Path, whole: Whole, writes: bool) -> None:
    """Gather what peft may save (trainable weights and the embeddings), and write the adapter.

    peft saves the embeddings if they were resized.
    """
    embeddings = set()
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        if table is not None:
            embeddings.update(table.parameters())
    weights = {}
    for name, weight in model.state_dict(keep_vars=True).items():
        is_wanted = weight.requires_grad or weight in embeddings
        weights[name] = whole(name, weight).cpu() if is_wanted else weight
    if writes:
        model.save_pretrained(folder, state_dict=weights)
