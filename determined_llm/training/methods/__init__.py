"""A method says what a step's loss is. Each is one file here, and one row of `config/tasks.py`."""

import abc
from typing import TYPE_CHECKING, NamedTuple

import torch

from determined_llm.config.job import Job
from determined_llm.data.encoding import Example
from determined_llm.forward import Forward
from determined_llm.training.steps import Group, Step

if TYPE_CHECKING:
    from determined_llm.training.trainer import StepTrainer


class LossSums(NamedTuple):
    """Over a micro-batch. The trainer adds all of a step's, and divides by its weight."""

    loss: torch.Tensor
    metrics: dict[str, torch.Tensor]


class Method(abc.ABC):
    def __init__(self, job: Job, trainer: "StepTrainer") -> None:
        """The trainer's model still has the weights that the job began with."""
        self.job, self.trainer = job, trainer
        self.state: dict[object, object] = {}
        """Kept in checkpoints. It must be equal on all ranks."""

    @staticmethod
    @abc.abstractmethod
    def group(example: Example, labelled: int) -> Group:
        """A stored example, with `labelled` tokens to predict, as the sequences that are run."""

    def prepare(self, step: Step) -> Step:
        """Work on the whole step, before it is dealt to the ranks. Collective."""
        return step

    @abc.abstractmethod
    def loss(self, groups: list[Group], forward: Forward) -> LossSums:
        """Of one micro-batch."""
