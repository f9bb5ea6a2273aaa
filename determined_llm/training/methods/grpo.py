"""GRPO (Shao and others, 2024): an answer is reinforced by how far it beats its group's mean.

`rollouts/` samples several answers to each prompt and rewards them. This module turns the rewards
into advantages, and those into a loss on the sampled tokens. A "round" is the `grpo.num_iterations`
steps in a row that learn from the same answers.
"""

import functools
import math
import os
import warnings
from pathlib import Path

import numpy as np
import torch

from determined_llm.config.inference import Generation
from determined_llm.config.job import Job
from determined_llm.forward import Forward
from determined_llm.forward.heads import log_probabilities
from determined_llm.forward.layout import to_device
from determined_llm.records.run_folder import ROLLOUTS_FILE
from determined_llm.rendering.example import Example
from determined_llm.runtime.launch import REHEARSAL_VARIABLE
from determined_llm.storage import files
from determined_llm.training.context import TrainingContext
from determined_llm.training.methods import LossSums, Method, TokenTable, in_rows
from determined_llm.training.metrics import Mean
from determined_llm.training.rollouts.sampler import RolloutSampler, StepRollouts
from determined_llm.training.rollouts.scored import (
    ScoredStep,
    ScoredTrajectory,
    TrajectoryGroup,
    pack,
    trajectories_in,
)
from determined_llm.training.steps import Group, Step
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError

_IDLE_ROUNDS_BEFORE_WARNING = 5
_SHOWN_ROUNDS = 12


class GRPO(Method[list[ScoredTrajectory]]):
    """Samples answers for a step's prompts, and makes the better ones more likely.

    `list[ScoredTrajectory]` is the type of a group's `prepared`, which holds its scored answers.
    `needs_whole_steps` makes validation use training's step size, because a step's prompts are
    scored together.

    `state` has up to three entries:

    - "answers": the current round's `ScoredStep` in stored form, if several steps reuse it.
    - "idle": the number of consecutive rounds in which no unmasked answer had a nonzero advantage.
    - "shown": sample answers from a few rounds, for the run's report.
    """

    needs_whole_steps = True

    def __init__(self, job: Job, context: TrainingContext) -> None:
        super().__init__(job, context)
        self._sampler = RolloutSampler(context)

    @staticmethod
    def group(example: Example, labelled: int) -> TrajectoryGroup:
        """Return a group that holds only the prompt. `prepare` replaces it with its answers.

        The stored example holds the prompt's tokens and the data row's fields for the rewards.
        `labelled`, its number of tokens to predict, is unused.
        """
        return Group([example], weight=1, prepared=[])

    def prepare(self, step: Step) -> Step:
        """Return a step of scored answers in place of a step of prompts.

        The answers are sampled in the first step of a round, and reused in its other steps.
        Validation always samples.
        """
        grpo = self.job.grpo
        prompts = [group.sequences[0] for group in step.groups]
        is_reused = step.is_training and grpo.num_iterations > 1
        begins_round = self.context.step % grpo.num_iterations == 0
        if is_reused and not begins_round and "answers" in self.state:
            trajectories, metrics = ScoredStep.restored(self.state["answers"], prompts)
            return self._deal(step, trajectories)._replace(metrics=metrics)

        trajectories, metrics = self._sample(step, prompts)
        if is_reused:
            scored = zip(trajectories, self._token_logps(step, trajectories), strict=True)
            trajectories = [each._replace(old_logps=logps) for each, logps in scored]
        if grpo.beta:
            with self.context.reference():
                scored = zip(trajectories, self._token_logps(step, trajectories), strict=True)
            trajectories = [each._replace(reference_logps=logps) for each, logps in scored]
        if is_reused:
            self.state["answers"] = ScoredStep(trajectories, metrics).stored(prompts)
        return self._deal(step, trajectories)._replace(metrics=metrics)

    def forget_rows(self) -> None:
        """Drop the current round's answers, so that the next step samples for its own prompts."""
        self.state.pop("answers", None)

    def _sample(self, step: Step, prompts: list[Example]) -> ScoredStep:
        """Sample and reward answers to the prompts, and give each answer its advantage."""
        grpo = self.job.grpo
        rollouts = self._sampler.collect(
            prompts, self._generation(step), is_training=step.is_training
        )
        advantages_by_prompt = advantages(rollouts.rewards, grpo.scale_rewards)
        scored = []
        for prompt_index, answers in enumerate(rollouts.trajectories):
            for answer, advantage in zip(
                answers, advantages_by_prompt[prompt_index].tolist(), strict=True
            ):
                is_masked = answer.is_truncated and grpo.mask_truncated_completions
                scored.append(ScoredTrajectory(prompt_index, answer.examples, advantage, is_masked))

        metrics = rollouts.metrics()
        if advantages_by_prompt.shape[1] > 1:
            all_equal = ~advantages_by_prompt.any(1)
            metrics["frac_reward_zero_std"] = Mean(int(all_equal.sum()), len(advantages_by_prompt))
        if step.is_training:
            self._count_idle_rounds(scored)
            self._keep_for_report(rollouts)
        return ScoredStep(scored, metrics)

    def _generation(self, step: Step) -> Generation:
        grpo = self.job.grpo
        count = grpo.num_generations
        if not step.is_training and grpo.num_generations_eval:
            count = grpo.num_generations_eval
        return Generation(
            n=count,
            max_new_tokens=grpo.max_completion_length,
            temperature=grpo.temperature,
            top_p=grpo.top_p,
            top_k=grpo.top_k or None,
            min_p=grpo.min_p or 0.0,
            repetition_penalty=grpo.repetition_penalty,
        )

    # From scored trajectories to micro-batches

    def _deal(self, step: Step, trajectories: list[ScoredTrajectory]) -> Step:
        """Pack the trajectories into a step. Those without a gradient go into `Step.skipped`."""
        to_run = []
        to_skip = []
        for trajectory, is_run in zip(trajectories, self._are_run(trajectories), strict=True):
            weighted = trajectory._replace(weight=self._weight(trajectory))
            if is_run:
                to_run.append(weighted)
            else:
                to_skip.append(weighted)
        # Group the answers to one prompt only if the forward pass computes their shared prompt
        # once. A limit of 0 gives each answer its own group.
        max_tokens = self.context.micro_batch_tokens(step) if self.context.shares_prefixes else 0
        return Step(pack(to_run, max_tokens), step.is_training, skipped=pack(to_skip, max_tokens))

    def _are_run(self, trajectories: list[ScoredTrajectory]) -> list[bool]:
        """Return for each trajectory whether it needs a forward and backward pass.

        A masked answer has no gradient. Nor has one with zero advantage, unless there is a KL term.
        """
        has_kl_term = bool(self.job.grpo.beta)
        are_run = [
            not each.is_masked and (has_kl_term or each.advantage != 0) for each in trajectories
        ]
        # Run the shortest answer anyway, because the optimizer step needs a backward pass.
        if not any(are_run):
            shortest = int(np.argmin([each.sampled_tokens for each in trajectories]))
            are_run[shortest] = True
        return are_run

    def _weight(self, trajectory: ScoredTrajectory) -> int:
        """Return what a trajectory adds to the loss's divisor, which depends on `loss_type`."""
        grpo = self.job.grpo
        if grpo.loss_type == "grpo":
            return 1
        if grpo.loss_type == "dr_grpo":
            return grpo.max_completion_length
        return 0 if trajectory.is_masked else trajectory.sampled_tokens

    @staticmethod
    def split(group: TrajectoryGroup, max_tokens: int) -> list[TrajectoryGroup]:
        """Divide a prompt's answers among smaller groups. Each computes the prompt again."""
        return pack(group.prepared, max_tokens)

    # The loss

    def _score(self, groups: list[TrajectoryGroup], forward: Forward) -> TokenTable:
        """Return the sampled tokens' log-probabilities, with one row for each trajectory."""
        head = functools.partial(log_probabilities, temperature=self.job.grpo.temperature)
        sequences = [sequence for group in groups for sequence in group.sequences]
        lengths = [each.sampled_tokens for each in trajectories_in(groups)]
        return in_rows(forward, sequences, head, lengths)

    def _token_logps(
        self, step: Step, trajectories: list[ScoredTrajectory]
    ) -> list[list[float] | None]:
        """Return each trajectory's token log-probabilities, or None if it will be skipped."""

        def compute(groups: list[TrajectoryGroup], forward: Forward) -> list[list[list[float]]]:
            rows = iter(self._score(groups, forward).values[..., 0].tolist())
            by_group = []
            for group in groups:
                by_group.append([next(rows)[: each.sampled_tokens] for each in group.prepared])
            return by_group

        by_group = self.context.map_groups(self._deal(step, trajectories), compute)
        rows = (row for group_rows in by_group for row in group_rows)
        return [next(rows) if is_run else None for is_run in self._are_run(trajectories)]

    def loss(self, groups: list[TrajectoryGroup], forward: Forward) -> LossSums:
        """Return PPO's clipped loss with any KL term, summed over the sampled tokens.

        With `loss_type: grpo`, each trajectory adds the mean over its tokens instead.
        """
        grpo = self.job.grpo
        trajectories = trajectories_in(groups)
        scores = self._score(groups, forward)
        logps = scores.values[..., 0]  # (trajectories, tokens), like the padded tensors below.

        def padded_tensor(rows: list) -> torch.Tensor:
            padded = [row + [0.0] * (logps.shape[1] - len(row)) for row in rows]
            return to_device(padded, logps.device, logps.dtype)

        mask = padded_tensor(
            [[float(not each.is_masked)] * each.sampled_tokens for each in trajectories]
        )
        advantage = to_device(
            [[each.advantage] for each in trajectories], logps.device, logps.dtype
        )
        if trajectories[0].old_logps:
            log_ratios = logps - padded_tensor([each.old_logps for each in trajectories])
        else:  # On-policy: each ratio is exactly 1, but still has a gradient.
            log_ratios = logps - logps.detach()
        if grpo.importance_sampling_level == "token":
            ratios = log_ratios.exp()
        else:
            ratios = (log_ratios.sum(1) / scores.lengths)[:, None].exp()

        clipped = ratios.clamp(1 - grpo.epsilon, 1 + (grpo.epsilon_high or grpo.epsilon))
        bounded = ratios.clamp(max=grpo.delta) if grpo.delta else ratios
        losses = -torch.min(bounded * advantage, clipped * advantage)
        is_clipped = clipped * advantage < ratios * advantage
        metrics = {"clip_ratio/region_mean": Mean((is_clipped * mask).sum(), mask.sum())}
        if grpo.beta:
            reference_log_ratios = (
                padded_tensor([each.reference_logps for each in trajectories]) - logps
            )
            kl = reference_log_ratios.exp() - reference_log_ratios - 1
            if grpo.use_bias_correction_kl:
                kl = kl * log_ratios.exp()
            losses = losses + grpo.beta * kl
            metrics["kl"] = Mean((kl * mask).sum(), mask.sum())

        by_trajectory = (losses * mask).sum(1)
        if grpo.loss_type == "grpo":
            by_trajectory = by_trajectory / scores.lengths
        weight = sum(group.weight for group in groups)
        return LossSums(by_trajectory.sum() + scores.router_loss * weight, metrics)

    # Telling the user how it goes

    def _rounds_in(self, steps: int) -> int:
        return math.ceil(steps / self.job.grpo.num_iterations)

    def _count_idle_rounds(self, trajectories: list[ScoredTrajectory]) -> None:
        has_signal = any(each.advantage and not each.is_masked for each in trajectories)
        idle = 0 if has_signal else self.state.get("idle", 0) + 1
        self.state["idle"] = idle
        patience = min(_IDLE_ROUNDS_BEFORE_WARNING, self._rounds_in(self.context.total_steps))
        if idle == patience and self.context.is_chief:
            causes, remedy = self._why_idle()
            log.warning("For %d steps, %s, so nothing is being learned. %s", idle, causes, remedy)

    def check_result(self) -> None:
        """Raise `UserError` if no round of the run had an unmasked answer with an advantage.

        The check is skipped in the short test run of `detllm check`, which need not learn anything.
        """
        was_always_idle = self.state.get("idle", 0) >= self._rounds_in(self.context.step)
        if was_always_idle and not os.environ.get(REHEARSAL_VARIABLE):
            causes, remedy = self._why_idle()
            raise UserError(
                f"GRPO never had a signal, so there is no model. At every step, {causes}. {remedy}"
            )

    def _why_idle(self) -> tuple[str, str]:
        """Return the possible causes of a round without a signal, and what the user can do."""
        masks_cut_answers = self.job.grpo.mask_truncated_completions
        causes = "all answers to a prompt got the same reward"
        if masks_cut_answers:
            causes += ", or were cut and masked"
        remedy = "Check the rewards, or use easier prompts or a higher `grpo.num_generations`."
        if masks_cut_answers or any(source.metric for source in self.job.rewards.values()):
            remedy += " If most are cut, raise `grpo.max_completion_length`."
        return causes, remedy

    def _keep_for_report(self, rollouts: StepRollouts) -> None:
        """Keep the first prompt's answers, in a few evenly spaced rounds and in the last."""
        rounds = self._rounds_in(self.context.total_steps)
        number = self.context.step // self.job.grpo.num_iterations
        if number % math.ceil(rounds / _SHOWN_ROUNDS) == 0 or number == rounds - 1:
            shown = {"step": self.context.step + 1} | rollouts.excerpt()
            self.state.setdefault("shown", []).append(shown)

    def save(self, folder: Path) -> None:
        """Write the answers that were kept for the report."""
        files.write_json(folder / ROLLOUTS_FILE, self.state.get("shown", []))


def advantages(rewards: np.ndarray, scaling: str) -> np.ndarray:
    """Return each reward minus its prompt's mean reward. Both arrays are `(prompts, answers)`.

    If `scaling` is "group", the result is divided by `std + 1e-4` of the prompt's rewards. If it is
    "batch", `std` is taken over all rewards, and "none" does not divide. A NaN reward is excluded
    from the mean and the standard deviation, and its advantage is 0.
    """
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Too few rewards.
        centered = rewards - np.nanmean(rewards, 1, keepdims=True)
        # Use exactly 0 if a prompt's rewards are all equal. Their mean can differ from them by
        # rounding, which must not become an advantage.
        differ = np.nanmax(rewards, 1, keepdims=True) > np.nanmin(rewards, 1, keepdims=True)
        centered = np.where(differ, centered, 0.0)
        if scaling != "none":
            axis = 1 if scaling == "group" else None
            centered /= np.nanstd(rewards, axis, ddof=1, keepdims=True) + 1e-4
    return np.asarray(np.nan_to_num(centered))
