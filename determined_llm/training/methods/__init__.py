"""A method says what a step's loss is. Each is one file here, and one row of `config/tasks.py`."""

import abc
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
import xxhash

from determined_llm.config.job import Job
from determined_llm.forward import Forward
from determined_llm.forward.heads import Head, log_probabilities
from determined_llm.forward.layout import to_device
from determined_llm.rendering.example import Example
from determined_llm.training import dropout
from determined_llm.training.steps import Group, Step, count_labelled

if TYPE_CHECKING:
    from determined_llm.inference.model import InferenceModel
    from determined_llm.training.trainer import StepTrainer

T = TypeVar("T")


class LossSums(NamedTuple):
    """Over a micro-batch. The trainer adds all of a step's, and divides the loss by its weight."""

    loss: torch.Tensor
    metrics: dict[str, torch.Tensor]


class Method(abc.ABC):
    shares_prompts = False
    """Whether the sequences of a group begin alike, so that the flat pass computes that once."""
    needs_whole_steps = False
    """Whether a group's loss depends on the others, so that validation needs steps of one size."""

    def __init__(self, job: Job, trainer: "StepTrainer") -> None:
        """The trainer's model still has the weights that the job began with."""
        self.job, self.trainer = job, trainer
        self.state: dict[object, object] = {}
        """Kept in checkpoints. It must be equal on all ranks."""
        if job.has_reference:
            trained = (weight for weight in trainer.model.parameters() if weight.requires_grad)
            self._first = {w: trainer.parallelism.stored(w).detach().clone() for w in trained}
        if job.disables_dropout:
            dropout.disable_in_modules(trainer.model)

    def open(self, model: "InferenceModel", max_length: int) -> None:  # noqa: B027
        """Load what else it needs, once the trainer's model can run. Collective."""

    @staticmethod
    @abc.abstractmethod
    def group(example: Example, labelled: int) -> Group:
        """A stored example, with `labelled` tokens to predict, as the sequences that are run."""

    def prepare(self, step: Step) -> Step:
        """Work on the whole step, before it is dealt to the ranks. Collective."""
        return step

    def split(self, group: Group, max_tokens: int) -> list[Group]:
        """Return a group in parts of at most this size, as far as the loss allows, and in order."""
        return [group]

    @abc.abstractmethod
    def loss(self, groups: list[Group], forward: Forward) -> LossSums:
        """Of one micro-batch."""

    def means(self, sums: Mapping[str, float], weight: float) -> dict[str, float]:
        """The metrics, from the sums over some steps."""
        return {name: value / weight for name, value in sums.items()}

    def check_result(self) -> None:  # noqa: B027
        """Raise if the run, which has taken its last step, has no model to deliver."""

    def forget_rows(self) -> None:  # noqa: B027
        """Drop from `state` what belongs to a step's rows, since the run goes on with others."""

    def save(self, folder: Path) -> None:  # noqa: B027
        """What the report should show. Only the chief calls it."""

    def by_reference(
        self,
        groups: list[Group],
        is_training: bool,
        compute: Callable[[list[Group], Forward], list[T]],
    ) -> list[T]:
        """A value for each group. The reference is this very model on its first weights."""
        with self.trainer.parallelism.swap_weights(self.trainer, self._first):
            return self.trainer.map_groups(Step(groups, is_training), compute)

    def remembered(
        self, step: Step, compute: Callable[[list[Group], Forward], list[object]]
    ) -> list[object]:
        """The same, computed only once for each group of the data."""
        keys = [_key(group, step.is_training) for group in step.groups]
        if new := {k: g for k, g in zip(keys, step.groups, strict=True) if k not in self.state}:
            values = self.by_reference(list(new.values()), step.is_training, compute)
            self.state.update(zip(new, values, strict=True))
        return [self.state[key] for key in keys]


def _key(group: Group, is_training: bool) -> int:
    """Validation keeps its own scores, as its other batches would round a tie into a preference."""
    content = b"".join(side.input_ids.tobytes() + side.labels.tobytes() for side in group.sequences)
    return xxhash.xxh3_64_intdigest(content, seed=is_training)


def per_sequence(
    forward: Forward, sequences: Sequence[Example], head: Head = log_probabilities
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | float]:
    """A head's values as `(sequences, tokens, columns)` with zeros after each one's end.

    Also how many each has, and the router loss.
    """
    values, router_loss = forward(sequences, head)
    counts = np.array([count_labelled(each) for each in sequences])
    columns = np.arange(counts.max())
    places = np.where(columns < counts[:, None], (counts.cumsum() - counts)[:, None] + columns, -1)
    padded = F.pad(values, (0, 0, 0, 1))[to_device(places, values.device)]
    return padded, to_device(counts, values.device), router_loss
