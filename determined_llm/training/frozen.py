"""A second model that is run but never trained: a teacher, or a reward model."""

import contextlib
from collections.abc import Iterator

import torch
from torch.distributed.tensor import DTensor
from transformers import TrainingArguments

from determined_llm.forward import Forward
from determined_llm.forward.cpu_layers import speed_up
from determined_llm.models.configs import position_limit
from determined_llm.models.loading import CPU, ModelSpec
from determined_llm.parallel.ddp import Parallelism
from determined_llm.plan import Plan
from determined_llm.runtime.trial import Trial
from determined_llm.training.optimizations import open_for_pictures, open_forward
from determined_llm.training.pictures import teacher_with_pictures
from determined_llm.utils.errors import UserError

_ASSUMED_POSITIONS = 2**17  # For a model whose config sets no limit.


def check_frozen(
    key: str, frozen: ModelSpec, trained: ModelSpec, max_length: int, added_tokens: int = 0
) -> None:
    """Raise `UserError` if a frozen model is unsuitable for its role. No weights are read.

    `key` is the config key that names the model. If it is "teacher", the model must be a language
    model that gives every token of the `trained` model's vocabulary the same id. It must accept
    `max_length` tokens, and the `added_tokens` that the trained model may sample after them. For
    any other key, the model must be a reward model.
    """
    where = f"hyperparameters.{key}"
    name = frozen.settings.name
    if key != "teacher":
        if not frozen.is_reward_model:
            raise UserError(f"{where}: {name} gives no single score. Name a run of `task: reward`.")
        return
    if frozen.is_reward_model:
        raise UserError(f"{where}: {name} is a reward model. Name a language model.")
    limit = position_limit(frozen.config)
    longest = max_length + added_tokens
    longest = min(longest, position_limit(trained.config) or longest)
    if limit and limit < longest:
        others = " or `distill.max_completion_length`" if added_tokens else ""
        raise UserError(
            f"{where}: {name} has {limit:,} positions. Lower `data.max_length`{others}."
        )
    student_ids = trained.tokenizer.get_vocab()
    teacher_ids = frozen.tokenizer.get_vocab()
    differing = [token for token, number in student_ids.items() if teacher_ids.get(token) != number]
    if differing:
        first = min(differing, key=student_ids.__getitem__)
        raise UserError(
            f"{where}: {name} has another vocabulary: {len(differing):,} of the student's tokens, "
            f"such as {first!r}, differ. Name a teacher of the same family."
        )


class Frozen:
    """A loaded teacher or reward model. It is sharded if the model being trained is sharded.

    A method gets one from `TrainingContext.open_frozen`, which describes `key` and `max_length`.
    `trained` is the model in training. All ranks must build it together.
    """

    def __init__(
        self,
        key: str,
        plan: Plan,
        trial: Trial,
        parallelism: Parallelism,
        args: TrainingArguments,
        max_length: int | None,
        trained: ModelSpec,
    ) -> None:
        self.sees_pictures = key == "teacher" and parallelism.has_pictures
        if self.sees_pictures:
            spec = teacher_with_pictures(plan.job, trained)
        else:
            spec = ModelSpec.of(plan.job.frozen_models[key])
        self._plan = plan
        self.spec = spec
        self.limit = position_limit(spec.config) or _ASSUMED_POSITIONS
        """The most tokens that the model takes in one sequence."""
        dtype = getattr(torch, spec.settings.dtype or "", plan.precision.products)
        device = plan.device if spec.quantization or not plan.dims.shards_weights else CPU
        self.model = parallelism.load_frozen(
            lambda: spec.for_inference(dtype, device, merge=spec.merges_without_loss(dtype)), args
        )
        if not plan.dims.shards_weights:
            speed_up(self.model)

        def note(name: str, taken: object, reason: str | None) -> None:
            trial.note_choice(f"{key.removesuffix('.model')}_{name}", taken, reason)

        self._forward = open_forward(plan, self.model, max_length or self.limit, note)
        if self.sees_pictures:
            self._forward = open_for_pictures(plan, self._forward, note)
        note("parameters_held", sum(map(_size_on_this_rank, self.model.parameters())), None)

    @contextlib.contextmanager
    def running(self) -> Iterator[Forward]:
        """Yield the model's `Forward`, with gradients disabled and the job's autocast enabled.

        If the weights are sharded, all ranks must call the `Forward` equally often.
        """
        with torch.no_grad(), self._plan.autocast():
            yield self._forward


def _size_on_this_rank(weight: torch.Tensor) -> int:
    return (weight.to_local() if isinstance(weight, DTensor) else weight).numel()
