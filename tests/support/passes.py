"""Runs a model on random examples, flat or through its own padded pass."""

import numpy as np

from determined_llm.forward.flat import FlatForward
from determined_llm.forward.heads import cross_entropy
from determined_llm.rendering.example import Example


def random_examples(lengths):
    rng = np.random.default_rng(0)
    rows = [rng.integers(320, size=length) for length in lengths]
    return [Example(row, np.where(np.arange(len(row)) < len(row) // 2, -100, row)) for row in rows]


def flat_loss(model, examples, **options):
    total, router_loss = FlatForward(model, model.device, **options)(examples, cross_entropy)
    return total / sum((example.labels[1:] != -100).sum() for example in examples) + router_loss
