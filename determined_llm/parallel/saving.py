"""Writes an ordinary Hugging Face folder, holding one file's weights at a time."""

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
Weights = dict[str, torch.Tensor]
Whole = Callable[[str, torch.Tensor], torch.Tensor]
"""A weight's values, from its name and what this rank has of it. It may be collective."""


@torch.no_grad()
def save_model(model: PreTrainedModel, folder: Path, whole: Whole, writes: bool = True) -> None:
    """Every rank that `whole` needs calls this, and one of them `writes`."""
    if hasattr(model, "peft_config"):
        return _save_adapter(model, folder, whole, writes)
    blocks = _blocks(model, whole)
    if not writes:
        for _ in blocks:
            pass
        return None
    model.save_pretrained(folder, state_dict={})
    written, waiting, total = list[list[str]](), Weights(), 0

    def flush() -> None:
        save_file(waiting, folder / f"{len(written)}.part", metadata={"format": "pt"})
        written.append(list(waiting))
        waiting.clear()

    for block in blocks:
        # Some families are stored in another layout than they run in, such as expert by expert.
        stored = revert_weight_conversion(model, {n: w.cpu() for n, w in block.items()})
        if waiting and _size(waiting) + _size(stored) > FILE_BYTES:
            flush()
        waiting |= {n: w.clone(memory_format=torch.contiguous_format) for n, w in stored.items()}
        total += _size(stored)
        del block, stored
    flush()
    return _name_files(folder, written, total)


def _size(weights: Weights) -> int:
    return sum(weight.nbytes for weight in weights.values())


def _blocks(model: PreTrainedModel, whole: Whole) -> Iterator[Weights]:
    """Block by block, since a change of layout may join a block's weights. Tied ones come once."""
    first_names = dict[torch.Tensor, str]()
    for name, weight in model.state_dict(keep_vars=True).items():
        first_names.setdefault(weight, name)
    for _, block in itertools.groupby(first_names.items(), lambda item: _block_of(item[1])):
        yield {name: whole(name, weight) for weight, name in block}


def _block_of(name: str) -> str:
    found = re.match(r".*?\.\d+\.", name)
    return found[0] if found else name.rpartition(".")[0]


def _name_files(folder: Path, written: list[list[str]], total: int) -> None:
    count = len(written)
    names = [f"model-{number + 1:05}-of-{count:05}.safetensors" for number in range(count)]
    for number, name in enumerate(names if count > 1 else [SAFE_WEIGHTS_NAME]):
        (folder / f"{number}.part").replace(folder / name)
    if count > 1:
        places = {key: name for name, keys in zip(names, written, strict=True) for key in keys}
        index = {"metadata": {"total_size": total}, "weight_map": places}
        files.write_text(folder / SAFE_WEIGHTS_INDEX_NAME, json.dumps(index, indent=2))


def _save_adapter(model: PreTrainedModel, folder: Path, whole: Whole, writes: bool) -> None:
    """peft picks from what it is given, and wants the embeddings if they were resized."""
    tables = (model.get_input_embeddings(), model.get_output_embeddings())
    wanted = {weight for table in tables if table for weight in table.parameters()}
    weights = {
        name: whole(name, weight).cpu() if weight.requires_grad or weight in wanted else weight
        for name, weight in model.state_dict(keep_vars=True).items()
    }
    if writes:
        model.save_pretrained(folder, state_dict=weights)
