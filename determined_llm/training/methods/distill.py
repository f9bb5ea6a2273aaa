"""Distillation (Hinton and others, 2015): learning a frozen teacher's whole distribution."""

import torch
import torch.nn.functional as F

from determined_llm.forward import Forward
from determined_llm.forward.heads import OutputLayer, in_chunks
from determined_llm.inference.model import InferenceModel
from determined_llm.training.frozen import Frozen
from determined_llm.training.methods import LossSums
from determined_llm.training.methods.language_modeling import LanguageModeling
from determined_llm.training.steps import Group


class Distillation(LanguageModeling):
    def open(self, model: InferenceModel, max_length: int) -> None:
        self.teacher = Frozen("teacher", model, self.trainer, max_length)

    def loss(self, groups: list[Group], forward: Forward) -> LossSums:
        settings, sequences = self.job.distill, [group.sequences[0] for group in groups]
        taught: list[tuple[OutputLayer, torch.Tensor]] = []

        def keep(layer: OutputLayer, hidden: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
            taught.append((layer, hidden))  # Its logits are made later, a chunk at a time.
            return hidden.new_zeros(())

        with self.teacher.running() as teacher:
            teacher(sequences, keep)
        ((teacher_layer, teacher_hidden),) = taught

        def head(layer: OutputLayer, hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
            def score(logits: torch.Tensor, chunk: slice) -> torch.Tensor:
                with torch.no_grad():
                    wanted = teacher_layer.logits(teacher_hidden[chunk])
                values = [self._divergence(logits, wanted)]
                if settings.alpha < 1:
                    values.append(F.cross_entropy(logits, targets[chunk], reduction="none"))
                return torch.stack(values, 1)

            return in_chunks(layer, hidden, score)

        values, router_loss = forward(sequences, head)
        divergence, cross_entropy = values[:, 0].sum(), values[:, 1:].sum()
        loss = settings.alpha * settings.temperature**2 * divergence
        loss = loss + (1 - settings.alpha) * cross_entropy + router_loss * len(values)
        return LossSums(loss, {"divergence": divergence})

    def _divergence(self, student: torch.Tensor, teacher: torch.Tensor) -> torch.Tensor:
        settings = self.job.distill
        width = min(student.shape[1], teacher.shape[1])  # Models pad one vocabulary differently.
        pair = [x[:, :width] for x in (teacher, student)]
        if settings.temperature != 1:
            pair = [x / settings.temperature for x in pair]
        first, second = (
            x.log_softmax(1) for x in (pair if settings.direction == "forward" else pair[::-1])
        )
        return torch.linalg.vecdot(first.exp(), first - second)
