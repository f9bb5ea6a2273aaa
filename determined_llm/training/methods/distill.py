"""Distillation (Hinton and others, 2015): learning a frozen teacher's whole distribution."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from determined_llm.config.job import Job
from determined_llm.forward import Forward
from determined_llm.forward.heads import OutputLayer, in_chunks
from determined_llm.rendering.example import Example
from determined_llm.training.context import TrainingContext
from determined_llm.training.methods import LossSums
from determined_llm.training.methods.language_modeling import LanguageModeling
from determined_llm.training.steps import Group


class Distillation(LanguageModeling):
    """At each labelled token, `alpha * T² * KL + (1 - alpha) * cross-entropy`.

    The student is the model being trained. KL is `KL(teacher || student)` if `distill.direction` is
    "forward", and otherwise `KL(student || teacher)`, both at temperature T. The logits are
    computed one chunk of tokens at a time.

    Groups are those of `LanguageModeling`: one sequence, weighted by its number of tokens to
    predict, with no extra data in `prepared`.
    """

    def __init__(self, job: Job, context: TrainingContext) -> None:
        super().__init__(job, context)
        self._teacher = context.open_frozen("teacher", context.max_length)

    def loss(self, groups: list[Group[None]], forward: Forward) -> LossSums:
        """Return the loss and the metric `divergence`, summed over the labelled tokens."""
        settings = self.job.distill
        sequences = [group.sequences[0] for group in groups]
        teacher_layer, teacher_hidden = self._run_teacher(sequences)

        def head(layer: OutputLayer, hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
            def score(logits: torch.Tensor, chunk: slice) -> torch.Tensor:
                with torch.no_grad():
                    teacher_logits = teacher_layer.logits(teacher_hidden[chunk])
                columns = [self._divergence(logits, teacher_logits)]
                if settings.alpha < 1:
                    columns.append(F.cross_entropy(logits, targets[chunk], reduction="none"))
                return torch.stack(columns, 1)

            return in_chunks(layer, hidden, score)

        values, router_loss = forward(sequences, head)
        divergence = values[:, 0].sum()
        cross_entropy = values[:, 1:].sum()  # With an `alpha` of 1 there is no such column.
        loss = self._divergence_weight() * divergence
        loss = loss + (1 - settings.alpha) * cross_entropy + router_loss * len(values)
        return LossSums(loss, {"divergence": divergence})

    def _divergence_weight(self) -> float:
        """Return the divergence's factor. T² keeps its gradient's size at any temperature."""
        return self.job.distill.alpha * self.job.distill.temperature**2

    def _run_teacher(self, sequences: Sequence[Example]) -> tuple[OutputLayer, torch.Tensor]:
        """Return the teacher's output layer, and its last hidden states at the labelled tokens."""
        kept: list[tuple[OutputLayer, torch.Tensor]] = []

        def keep(layer: OutputLayer, hidden: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
            kept.append((layer, hidden))
            return hidden.new_zeros(())

        with self._teacher.running() as forward:
            forward(sequences, keep)
        (layer_and_hidden,) = kept
        return layer_and_hidden

    def _divergence(self, student: torch.Tensor, teacher: torch.Tensor) -> torch.Tensor:
        """Return each token's KL divergence, from two models' logits of `(tokens, vocabulary)`."""
        settings = self.job.distill
        # Keep only the common columns, since models pad the same vocabulary to different sizes.
        width = min(student.shape[1], teacher.shape[1])

        def log_distribution(logits: torch.Tensor) -> torch.Tensor:
            logits = logits[:, :width]
            if settings.temperature != 1:
                logits = logits / settings.temperature
            return logits.log_softmax(1)

        if settings.is_reverse:
            return _kl_divergence(log_distribution(student), log_distribution(teacher))
        return _kl_divergence(log_distribution(teacher), log_distribution(student))


def _kl_divergence(log_p: torch.Tensor, log_q: torch.Tensor) -> torch.Tensor:
    # Not `vecdot`, which autocast would round to half precision.
    return (log_p.exp() * (log_p - log_q)).sum(-1)
