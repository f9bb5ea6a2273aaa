"""Collates examples into what a model takes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from determined_llm.data.encoding import IGNORE, Example


def flat_inputs(examples: Sequence[Example]) -> dict[str, Any]:
    lengths = [len(example.input_ids) for example in examples]
    targets = np.concatenate([np.append(example.labels[1:], IGNORE) for example in examples])
    predicting = np.flatnonzero(targets != IGNORE)
    return {
        "input_ids": _long(np.concatenate([example.input_ids for example in examples]))[None],
        "position_ids": _long(np.concatenate([np.arange(length) for length in lengths]))[None],
        "example_lengths": lengths,
        "predicting": _long(predicting),
        "targets": _long(targets[predicting]),
    }


def padded_inputs(
    examples: Sequence[Example], shape: tuple[int, int] | None = None
) -> dict[str, Any]:
    shape = shape or (len(examples), max(len(example.input_ids) for example in examples))
    ids, mask, labels = np.zeros(shape), np.zeros(shape), np.full(shape, IGNORE)
    mask[:, 0] = 1  # A spare row must attend to something.
    for row, example in enumerate(examples):
        filled = slice(len(example.input_ids))
        ids[row, filled], labels[row, filled] = example
        mask[row, filled] = 1
    return {
        "input_ids": _long(ids),
        "attention_mask": _long(mask),
        "labels": _long(labels),
        "use_cache": False,
    }


def _long(values: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(values.astype(np.int64))
