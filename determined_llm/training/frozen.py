"""A second model that is only run: a teacher, or a reward model."""

import contextlib
from collections.abc import Iterator

import torch
from torch.distributed.tensor import DTensor

from determined_llm.forward import Forward
from determined_llm.forward.cpu_layers import speed_up
from determined_llm.inference.model import InferenceModel
from determined_llm.models.configs import position_limit
from determined_llm.models.loading import CPU, ModelSpec
from determined_llm.training.paths import open_forward
from determined_llm.training.trainer import StepTrainer
from determined_llm.utils.errors import UserError


def check_frozen(key: str, frozen: ModelSpec, trained: ModelSpec, max_length: int) -> None:
    path, name = f"hyperparameters.{key}", frozen.settings.name
    if key != "teacher":
        if not frozen.gives_scores:
            raise UserError(f"{path}: {name} gives no single score. Name a run of `task: reward`.")
        return
    if frozen.gives_scores:
        raise UserError(f"{path}: {name} is a reward model. Name a language model.")
    if (limit := position_limit(frozen.config)) and limit < max_length:
        raise UserError(f"{path}: {name} has {limit:,} positions. Lower `data.max_length`.")
    ours, theirs = trained.tokenizer.get_vocab(), frozen.tokenizer.get_vocab()
    if others := [token for token, number in ours.items() if theirs.get(token) != number]:
        raise UserError(
            f"{path}: {name} has another vocabulary: {len(others):,} of the student's tokens, such "
            f"as {min(others, key=ours.__getitem__)!r}, differ. Name a teacher of the same family."
        )


class Frozen:
    """It is sharded as the trained model is. Making it is collective."""

    def __init__(
        self, key: str, trained: InferenceModel, trainer: StepTrainer, max_length: int | None
    ) -> None:
        """Without `max_length`, rows may be as long as the model allows."""
        self._plan = plan = trained.plan
        self.spec = spec = ModelSpec.of(plan.job.frozen_models[key])
        self.limit = position_limit(spec.config) or 2**17
        dtype = getattr(torch, spec.settings.dtype or "", plan.precision.products)
        device = plan.device if spec.quantization or not plan.dims.shards_weights else CPU
        self.model = trainer.parallelism.load_frozen(
            lambda: spec.for_use(dtype, device, merge=spec.merges_without_loss(dtype)), trainer.args
        )
        if not plan.dims.shards_weights:
            speed_up(self.model)

        def note(name: str, taken: object, reason: str | None) -> None:
            trained.trial.note_path(f"{key.removesuffix('.model')}_{name}", taken, reason)

        self._forward = open_forward(plan, self.model, max_length or self.limit, note)
        held = sum(
            (w.to_local() if isinstance(w, DTensor) else w).numel() for w in self.model.parameters()
        )
        note("parameters_held", held, None)

    @contextlib.contextmanager
    def running(self) -> Iterator[Forward]:
        with torch.no_grad(), self._plan.autocast():
            yield self._forward
