"""On-policy distillation (Agarwal and others, 2024): a teacher corrects the student's answers."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from determined_llm.config.inference import Generation
from determined_llm.config.job import Job
from determined_llm.forward.heads import OutputLayer
from determined_llm.rendering.example import Example
from determined_llm.training.context import TrainingContext
from determined_llm.training.methods.distill import Distillation
from determined_llm.training.metrics import Mean
from determined_llm.training.rollouts.sampler import RolloutSampler
from determined_llm.training.steps import Step, count_labelled


class OnPolicyDistillation(Distillation):
    """Samples one answer for each of a step's prompts, and distills the teacher on its tokens.

    The loss is the mean KL divergence over the step's sampled tokens. No gradient flows through
    the sampling. The answers follow from the seed, the step and the weights, so a checkpoint need
    not hold them.

    `needs_whole_steps` makes validation use training's step size. Copies of one prompt get their
    seeds by their order in a step, which must then not depend on the number of ranks.
    """

    needs_whole_steps = True

    def __init__(self, job: Job, context: TrainingContext) -> None:
        super().__init__(job, context)
        self._sampler = RolloutSampler(context)

    def prepare(self, step: Step[None]) -> Step[None]:
        """Return a step of the student's answers in place of a step of prompts."""
        settings = self.job.distill
        generation = Generation(
            max_new_tokens=settings.max_completion_length, temperature=settings.temperature
        )
        prompts = [group.sequences[0] for group in step.groups]
        rollouts = self._sampler.collect(prompts, generation, is_training=step.is_training)
        answers = [answer for (answer,) in rollouts.trajectories]
        groups = []
        for answer in answers:
            groups += [self.group(each, count_labelled(each)) for each in answer.examples]

        tokens = sum(group.weight for group in groups)
        truncated = sum(answer.is_truncated for answer in answers)
        metrics = {
            "completions/mean_length": Mean(tokens, len(answers)),
            "completions/clipped_ratio": Mean(truncated, len(answers)),
            "entropy": Mean(math.fsum(answer.entropy for answer in answers), tokens),
        }
        return Step(groups, step.is_training, metrics=metrics)

    def _divergence_weight(self) -> float:
        """Return 1, as in TRL. There is no cross-entropy that a factor of T² would balance."""
        return 1.0

    def _run_teacher(self, sequences: Sequence[Example]) -> tuple[OutputLayer, torch.Tensor]:
        # A student whose vocabulary is padded further than the teacher's may sample an id from that
        # padding. It stands for no text, and the teacher has no embedding for it.
        last_id = self._teacher.spec.config.get_text_config().vocab_size - 1
        readable = [
            sequence._replace(input_ids=np.minimum(sequence.input_ids, last_id))
            for sequence in sequences
        ]
        return super()._run_teacher(readable)
