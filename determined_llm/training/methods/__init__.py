"""Training methods. A method defines the loss of a task, such as SFT, DPO or GRPO.

Each method has one file here, and is named in `config/tasks.py`. A step is the data of one
optimizer update. A group is a set of sequences that must share a micro-batch. A step's weight is
the sum of its groups' weights, such as its number of labelled tokens or of pairs.

The trainer calls a method in this order:

1. `group` turns each stored example into the sequences that must share a micro-batch.
2. `prepare` sees the whole step on all ranks, and may score it or sample answers for it.
3. `loss` returns sums for one micro-batch. The trainer divides them by the step's weight.

`language_modeling.py` is the smallest example, and `dpo.py` shows a reference and stored state.
"""

import abc
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
import torch.nn.functional as F

from determined_llm.config.job import Job
from determined_llm.data.tokens.prepared import PreparedData
from determined_llm.forward import Forward
from determined_llm.forward.heads import Head, log_probabilities
from determined_llm.forward.layout import to_device
from determined_llm.rendering.example import Example, key_of
from determined_llm.training.context import TrainingContext
from determined_llm.training.metrics import BatchMetrics
from determined_llm.training.steps import Group, Prepared, Step, count_labelled

T = TypeVar("T")


class LossSums(NamedTuple):
    """The loss and the metrics of one micro-batch, as sums and not as means."""

    loss: torch.Tensor
    """A scalar with a gradient. The trainer sums it over the step and divides by `Step.weight`."""
    metrics: BatchMetrics
    """For each name a scalar sum, which is divided like the loss, or a `Mean` with its own count.

    The tensors are on the loss's device. Every micro-batch must give the same names in one order.
    """


class Method(abc.ABC, Generic[Prepared]):
    """The loss of a training task. `Prepared` is the type of `Group.prepared` for this method."""

    needs_whole_steps = False
    """Whether a group's loss depends on its step, so validation uses training's step size."""

    def __init__(self, job: Job, context: TrainingContext) -> None:
        """All ranks build the method together, once the model can run. It may load other models."""
        self.job = job
        self.context = context
        self.state: dict[object, Any] = {}
        """Plain values that checkpoints hold and a resume restores. They are equal on all ranks."""

    @staticmethod
    def data_warning(job: Job, data: PreparedData) -> str | None:
        """Return a warning for the user if the data suits this method badly."""
        return None

    @staticmethod
    @abc.abstractmethod
    def group(example: Example, labelled: int) -> Group[Prepared]:
        """Return the sequences to run for a stored example with `labelled` tokens to predict.

        The data loader calls it, perhaps in another process.
        """

    def prepare(self, step: Step[Prepared]) -> Step[Prepared]:
        """Return the step as `loss` needs it. All ranks call it, and must return the same step."""
        return step

    @staticmethod
    def split(group: Group[Prepared], max_tokens: int) -> list[Group[Prepared]]:
        """Divide a group into groups of at most `max_tokens`, in order, if the loss allows it.

        It is called only after an out-of-memory error. By default the group is returned undivided.
        """
        return [group]

    @abc.abstractmethod
    def loss(self, groups: list[Group[Prepared]], forward: Forward) -> LossSums:
        """Return the summed loss and metrics of one micro-batch's groups.

        Each rank calls it with its own groups. It must call `forward` equally often on all ranks.
        """

    def derived_metrics(self, means: Mapping[str, float], *, is_training: bool) -> dict[str, float]:
        """Return additional metrics that are computed from the other metrics' final `means`."""
        return {}

    def check_result(self) -> None:
        """Raise `UserError` after the last step if the trained model should not be exported."""

    def forget_rows(self) -> None:
        """Drop any `state` that is tied to data rows. It is called if a resume changes the rows."""

    def save(self, folder: Path) -> None:
        """Write the files that the run's report shows for this method. Only rank 0 calls it."""

    def reference_scores(
        self, step: Step[Prepared], compute: Callable[[list[Group[Prepared]], Forward], list[T]]
    ) -> list[T]:
        """Return `compute`'s value for each group under the reference (the job's initial model).

        The values are kept in `state`, so a group is scored only once in a run. They must be
        plain numbers or lists. All ranks must call it.
        """
        # Cache training and validation scores separately. Validation batches the groups differently
        # and so rounds differently, which could turn an exact tie into a preference.
        keys = [key_of(group.sequences, seed=step.is_training) for group in step.groups]
        unscored = {
            key: group
            for key, group in zip(keys, step.groups, strict=True)
            if key not in self.state
        }
        if unscored:
            with self.context.reference():
                new_step = Step(list(unscored.values()), step.is_training)
                scores = self.context.map_groups(new_step, compute)
            self.state.update(zip(unscored, scores, strict=True))
        return [self.state[key] for key in keys]


class TokenTable(NamedTuple):
    """Per-token values of a micro-batch, such as log-probabilities, as a right-padded tensor.

    A row holds the labelled tokens of one sequence or, from `in_rows`, any run of such tokens.
    """

    values: torch.Tensor
    """`(rows, tokens, the head's columns)`, with zeros after each row's last token."""
    lengths: torch.Tensor
    """`(rows,)`: the number of tokens in each row."""
    router_loss: torch.Tensor | float
    """The weighted balancing loss of a mixture of experts, as a mean. Other models give 0."""


def per_sequence(
    forward: Forward, sequences: Sequence[Example], head: Head = log_probabilities
) -> TokenTable:
    """Run the sequences, and return the head's values with one row for each sequence."""
    return in_rows(forward, sequences, head, [count_labelled(each) for each in sequences])


def in_rows(
    forward: Forward, sequences: Sequence[Example], head: Head, row_lengths: Sequence[int]
) -> TokenTable:
    """Run the sequences, and split the head's per-token values into rows of `row_lengths`.

    `row_lengths` must add up to the number of labelled tokens. A row may span several sequences.
    """
    values, router_loss = forward(sequences, head)
    lengths = np.array(row_lengths)
    starts = lengths.cumsum() - lengths
    columns = np.arange(lengths.max())
    # Padding positions get index -1, which selects a row of zeros appended after the last value.
    indices = np.where(columns < lengths[:, None], starts[:, None] + columns, -1)
    table = F.pad(values, (0, 0, 0, 1))[to_device(indices, values.device)]
    return TokenTable(table, to_device(lengths, values.device), router_loss)
