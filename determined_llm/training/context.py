"""The interface through which a training method (a loss, such as DPO) accesses the run.

A step is the data of one optimizer update. A group is a set of sequences that must be in the same
micro-batch, such as a preference pair. The reference is the model as it was when the job began.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from transformers import PreTrainedConfig, Trainer, TrainerState

from determined_llm.forward import Forward
from determined_llm.forward.flat import FlatForward, max_reuse_of
from determined_llm.forward.vision import vision_of
from determined_llm.parallel.ddp import Parallelism
from determined_llm.rendering.example import Example
from determined_llm.training.frozen import Frozen
from determined_llm.training.micro_batches import StepRunner
from determined_llm.training.policy import Policy
from determined_llm.training.steps import Group, Prepared, Step

T = TypeVar("T")


class TrainingContext:
    """Gives a method forward passes, the reference model, frozen models and the step count.

    Example: a method's `prepare` scores a step with the reference model.

        with self.context.reference():
            scores = self.context.map_groups(step, score_each_group)
    """

    def __init__(
        self,
        trainer: Trainer,
        parallelism: Parallelism,
        runner: StepRunner,
        policy: Policy,
        first_weights: dict[torch.nn.Parameter, torch.Tensor],
        max_length: int,
    ) -> None:
        """`first_weights` holds this rank's part of each trainable weight's initial value."""
        self._trainer = trainer
        self._parallelism = parallelism
        self._runner = runner
        self._first_weights = first_weights
        self.policy = policy
        """Generates with the model in training."""
        self.max_length = max_length
        """The maximum sequence length, including any tokens that the method samples."""

    @property
    def step(self) -> int:
        """How many optimizer steps the run has finished. During the first step it is 0."""
        return int(self._trainer.state.global_step)

    @property
    def total_steps(self) -> int:
        """How many optimizer steps the run will take, unless it is stopped early."""
        return int(self._trainer.state.max_steps)

    @property
    def seed(self) -> int:
        """The job's `training.seed`."""
        return int(self._trainer.args.seed)

    @property
    def is_chief(self) -> bool:
        """Whether this is rank 0, which alone logs and writes the run's files."""
        return bool(self._trainer.is_world_process_zero())

    @property
    def trainer_state(self) -> TrainerState:
        """The Trainer's state, which a user's reward function may ask for, as in TRL."""
        return self._trainer.state

    @property
    def model_config(self) -> PreTrainedConfig:
        """The config of the model in training."""
        return self._runner.model.config

    @property
    def shares_prefixes(self) -> bool:
        """Whether a training pass computes a prefix that several sequences share only once."""
        forward = self._runner.forward
        if not isinstance(forward, FlatForward):
            return False
        return forward.shares_prefixes and forward.shares_in_training

    def micro_batch_tokens(self, step: Step) -> int:
        """Return the most tokens that a micro-batch of this step may hold."""
        return self._runner.split_of(step).max_tokens

    def map_groups(
        self, step: Step[Prepared], compute: Callable[[list[Group[Prepared]], Forward], list[T]]
    ) -> list[T]:
        """Return a value for each of the step's groups, in order, without dropout or gradients.

        All ranks must call it with the same step. They share the work, and all get every value.

        Args:
            compute: Takes one micro-batch's groups and the model's `Forward`, and returns one
                picklable value for each group. After an out-of-memory error, `Method.split` may
                divide a group into smaller groups. The result then has one value for each of those.
        """
        return self._runner.map_groups(step, compute)

    def reference(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which the model in training has the weights that the job began with.

        All ranks must enter it. Only a job whose `has_reference` is true keeps those weights.
        """
        assert self._first_weights, "the task's row in `config/tasks.py` needs `has_reference`"
        return self._parallelism.swap_weights(self._trainer, self._first_weights)

    def open_frozen(self, key: str, max_length: int | None) -> Frozen:
        """Load a second model, which is run but never trained. All ranks must call it.

        Args:
            key: The model's key in `job.frozen_models`, such as "teacher".
            max_length: The longest sequence that it will get. None means the model's own limit.
        """
        model = self.policy.model
        args = self._trainer.args
        frozen = Frozen(
            key, model.plan, model.trial, self._parallelism, args, max_length, model.spec
        )
        if frozen.sees_pictures:
            self._runner.visions.append(vision_of(frozen.model))
        with frozen.running() as forward:
            self._runner.limit_reuse(max_reuse_of(forward))
        return frozen

    def stored_examples(self) -> Iterator[Example]:
        """Yield this rank's share of all training and validation examples, each once."""
        args = self._trainer.args
        validation = self._trainer.eval_dataset or {}
        validation_sets = validation.values() if isinstance(validation, dict) else [validation]
        for steps in (self._trainer.train_dataset, *validation_sets):
            yield from steps.stored_examples(args.process_index, args.world_size)
