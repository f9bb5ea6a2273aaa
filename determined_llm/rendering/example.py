"""A sequence of tokens, with the labels that say which of them are learned."""

from typing import NamedTuple

import numpy as np


class Example(NamedTuple):
    input_ids: np.ndarray
    labels: np.ndarray
    """Unshifted, with IGNORE where masked. The first is never predicted."""
    fields: str | None = None
    """As JSON, what else a method needs of the row."""
