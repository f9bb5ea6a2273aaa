"""GRPO (Shao and others, 2024): an answer is reinforced by how far it beats its group's mean."""

import functools
import math
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from determined_llm.forward import Forward
from determined_llm.forward.heads import log_probabilities
from determined_llm.forward.layout import to_device
from determined_llm.inference.model import InferenceModel
from determined_llm.records.run_folder import ROLLOUTS_FILE
from determined_llm.rendering.example import Example
from determined_llm.runtime.launch import REHEARSAL_VARIABLE
from determined_llm.storage import files
from determined_llm.training.methods import LossSums, Method, per_sequence
from determined_llm.training.rollouts.rewards import Rollouts
from determined_llm.training.rollouts.sampler import Sampler
from determined_llm.training.steps import Group, Step
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError

_STEPS_BEFORE_WARNING = 5
_SHOWN_GROUPS, _SHOWN_CHARACTERS = 12, 600
# The endings of the keys of sums. A reward function may log a metric under any name.
_COUNT, _LOGGED = " count", " logged"
_OUR_METRICS = re.compile(
    r"loss|reward|kl|entropy|grad_norm|learning_rate|epochs?|batches|tokens|progress|step|mfu"
    r"|runtime|peak_memory_gb|frac_reward_zero_std|.*_per_second|(rewards|completions|clip_ratio)/.*"
)


class Judged(NamedTuple):
    """One answer, in plain values that a checkpoint can hold."""

    prompt: int
    """Its place in the step."""
    tokens: list[int]
    advantage: float
    is_masked: bool
    old: list[float] | None = None
    """Its log-probabilities when it was sampled, if the model has changed since."""
    reference: list[float] | None = None


class GRPO(Method):
    shares_prompts = needs_whole_steps = True

    def open(self, model: InferenceModel, max_length: int) -> None:
        self.sampler = Sampler(model, self.trainer)

    @staticmethod
    def group(example: Example, labelled: int) -> Group:
        return Group([example], weight=1)

    def prepare(self, step: Step) -> Step:
        grpo = self.job.grpo
        is_reused = step.is_training and grpo.num_iterations > 1
        is_repeat = is_reused and self.trainer.state.global_step % grpo.num_iterations
        if is_repeat and "answers" in self.state:
            stored, sums = self._stored("answers")
            return self.deal(step, [Judged(*each) for each in stored])._replace(sums=sums)
        answers, sums = self._answer(step)
        if is_reused:
            answers = self._with_scores(step, answers, "old")
        if grpo.beta:
            answers = self._with_scores(step, answers, "reference")
        if is_reused:
            self.state["answers"] = [tuple(answer) for answer in answers], sums
        return self.deal(step, answers)._replace(sums=sums)

    def forget_rows(self) -> None:
        self.state.pop("answers", None)

    def _stored(self, name: str, default: object = None) -> Any:
        return self.state.setdefault(name, default)

    def _answer(self, step: Step) -> tuple[list[Judged], dict[str, float]]:
        grpo, groups = self.job.grpo, self.sampler.sample(step)
        each = self.sampler.reward(groups)
        weighted = np.stack([each[name] * self.job.rewards[name].weight for name in each])
        rewards = np.where(np.isnan(weighted).all(0), np.nan, np.nansum(weighted, 0))
        gains = advantages(rewards, grpo.scale_rewards)
        answers = [
            Judged(number, tokens, float(gain), is_cut and grpo.mask_truncated_completions)
            for number, group in enumerate(groups)
            for tokens, is_cut, gain in zip(group.tokens, group.are_cut, gains[number], strict=True)
        ]
        by_answer = {"reward": rewards} | {f"rewards/{name}": each[name] for name in each}
        by_answer["completions/mean_length"] = np.array([len(a.tokens) for a in answers])
        by_answer["completions/clipped_ratio"] = np.array([group.are_cut for group in groups])
        if rewards.shape[1] > 1:
            by_answer["frac_reward_zero_std"] = np.asarray(~gains.any(1))
        sums = {name: float(np.nansum(values)) for name, values in by_answer.items()}
        sums |= {f"{name} count": int((~np.isnan(v)).sum()) for name, v in by_answer.items()}
        sums["entropy"] = math.fsum(group.entropy for group in groups)
        sums["entropy count"] = sums["completions/mean_length"]
        for name, value in (metric for group in groups for metric in group.logs.metrics):
            key = (f"logged/{name}" if _OUR_METRICS.fullmatch(name) else name) + _LOGGED
            sums[key] = sums.get(key, 0.0) + value
            sums[key + _COUNT] = sums.get(key + _COUNT, 0) + 1
        if step.is_training:
            self._watch(
                groups[0], rewards[0], any(a.advantage and not a.is_masked for a in answers)
            )
        return answers, sums

    def _watch(self, group: Rollouts, rewards: np.ndarray, has_signal: bool) -> None:
        state, chief = self.trainer.state, self.trainer.is_world_process_zero()
        idle = self.state["idle"] = 0 if has_signal else self._stored("idle", 0) + 1
        rounds = math.ceil(state.max_steps / self.job.grpo.num_iterations)
        if idle == min(_STEPS_BEFORE_WARNING, rounds) and chief:
            causes, remedy = self._why_idle()
            log.warning("For %d steps, %s, so nothing is being learned. %s", idle, causes, remedy)
        number = state.global_step // self.job.grpo.num_iterations
        if number % math.ceil(rounds / _SHOWN_GROUPS) == 0 or number == rounds - 1:
            answers = [
                [None if math.isnan(reward) else reward, text[:_SHOWN_CHARACTERS]]
                for reward, text in zip(rewards.tolist(), group.texts, strict=True)
            ]
            prompt = group.row["turns"][-1]["content"][-_SHOWN_CHARACTERS:]
            shown = {"step": state.global_step + 1, "prompt": prompt, "answers": answers}
            for column, values in group.logs.extra.items():
                shown.setdefault("extra", {})[column] = [v[:_SHOWN_CHARACTERS] for v in values]
            self._stored("shown", []).append(shown)

    def _why_idle(self) -> tuple[str, str]:
        causes = "all answers to a prompt got the same reward"
        remedy = "Check the rewards, or use easier prompts or a higher `grpo.num_generations`."
        if self.job.grpo.mask_truncated_completions:
            causes += ", or were cut and masked"
        if self.job.grpo.mask_truncated_completions or any(
            source.metric for source in self.job.rewards.values()
        ):
            remedy += " If most are cut, raise `grpo.max_completion_length`."
        return causes, remedy

    def check_result(self) -> None:
        """Checkpoints count the rounds since the last signal, so that may be all there were."""
        rounds = math.ceil(self.trainer.state.global_step / self.job.grpo.num_iterations)
        if self._stored("idle", 0) >= rounds and not os.environ.get(REHEARSAL_VARIABLE):
            causes, remedy = self._why_idle()
            raise UserError(
                f"GRPO never had a signal, so there is no model. At every step, {causes}. {remedy}"
            )

    def save(self, folder: Path) -> None:
        files.write_json(folder / ROLLOUTS_FILE, self._stored("shown", []))

    def _with_scores(self, step: Step, answers: list[Judged], name: str) -> list[Judged]:
        def compute(groups: list[Group], forward: Forward) -> list[list[list[float]]]:
            rows = iter(self._score(groups, forward)[0][..., 0].tolist())
            return [[next(rows)[: len(a.tokens)] for a in _answers([group])] for group in groups]

        dealt = self.deal(step, answers)
        if name == "old":
            values = self.trainer.map_groups(dealt, compute)
        else:
            values = self.by_reference(dealt.groups, step.is_training, compute)
        scores = dict(
            zip(map(id, _answers(dealt.groups)), (v for each in values for v in each), strict=True)
        )
        return [answer._replace(**{name: scores.get(id(answer))}) for answer in answers]  # type: ignore[arg-type]

    def deal(self, step: Step, answers: list[Judged]) -> Step:
        """An answer without an advantage has no gradient, unless the KL term gives it one."""
        is_run = [not a.is_masked and bool(a.advantage or self.job.grpo.beta) for a in answers]
        if not any(is_run):  # The optimizer steps all the same.
            is_run[int(np.argmin([len(answer.tokens) for answer in answers]))] = True
        run, skipped = (
            list(
                self._pack(
                    step, [a for a, flag in zip(answers, is_run, strict=True) if flag == kind]
                )
            )
            for kind in (True, False)
        )
        return Step(run, step.is_training, skipped)

    def _pack(self, step: Step, answers: list[Judged]) -> Iterator[Group]:
        """A prompt's answers go together as far as a micro-batch has room."""
        shares = getattr(self.trainer.forward, "shares_prefixes", False)
        most, packs = self.trainer.splits[step.is_training].max_tokens, list[list[Judged]]()
        for answer in answers:
            pack, room = packs[-1] if packs else [], most - step.groups[answer.prompt].length
            fits = sum(len(each.tokens) for each in (*pack, answer)) <= room
            if shares and pack and pack[0].prompt == answer.prompt and fits:
                pack.append(answer)
            else:
                packs.append([answer])
        for pack in packs:
            prompt, masked, _ = step.groups[pack[0].prompt].sequences[0]
            sequences = [
                Example(np.append(prompt, a.tokens), np.append(masked, a.tokens)) for a in pack
            ]
            yield Group(
                sequences, sum(map(self._weight, pack)), pack, len(prompt) * (len(pack) - 1)
            )

    def split(self, group: Group, max_tokens: int) -> list[Group]:
        """Each part computes the prompt again."""
        if len(group.sequences) == 1:
            return [group]
        answers, parts = _answers([group]), list[Group]()
        prompt = group.shared // (len(answers) - 1)
        for sequence, answer in zip(group.sequences, answers, strict=True):
            part = Group([sequence], self._weight(answer), [answer])
            if parts and parts[-1].length + len(answer.tokens) <= max_tokens:
                last = parts.pop()
                sequences, weight = [*last.sequences, sequence], last.weight + part.weight
                part = Group(sequences, weight, _answers([last, part]), last.shared + prompt)
            parts.append(part)
        return parts

    def _weight(self, answer: Judged) -> int:
        grpo, tokens = self.job.grpo, len(answer.tokens) * (not answer.is_masked)
        return {"grpo": 1, "dapo": tokens, "dr_grpo": grpo.max_completion_length}[grpo.loss_type]

    def _score(
        self, groups: list[Group], forward: Forward
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | float]:
        head = functools.partial(log_probabilities, temperature=self.job.grpo.temperature)
        return per_sequence(forward, [each for group in groups for each in group.sequences], head)

    def loss(self, groups: list[Group], forward: Forward) -> LossSums:
        grpo, answers = self.job.grpo, _answers(groups)
        values, lengths, router_loss = self._score(groups, forward)
        logps = values[..., 0]

        def table(rows: list[Any]) -> torch.Tensor:
            padded = [row + [0.0] * (logps.shape[1] - len(row)) for row in rows]
            return to_device(padded, logps.device, logps.dtype)

        mask = table([[1.0 - answer.is_masked] * len(answer.tokens) for answer in answers])
        gains = to_device([[answer.advantage] for answer in answers], logps.device, logps.dtype)
        moves = logps - (table([a.old for a in answers]) if answers[0].old else logps.detach())
        by_token = grpo.importance_sampling_level == "token"
        ratios = (moves if by_token else (moves.sum(1) / lengths)[:, None]).exp()
        clipped = ratios.clamp(1 - grpo.epsilon, 1 + (grpo.epsilon_high or grpo.epsilon))
        bounded = ratios.clamp(max=grpo.delta) if grpo.delta else ratios
        losses = -torch.min(bounded * gains, clipped * gains)
        by_tokens = {
            "clip_ratio/region_mean": clipped * gains < ratios * gains,
        }
        if grpo.beta:
            gap = table([answer.reference for answer in answers]) - logps
            by_tokens["kl"] = (gap.exp() - gap - 1) * (
                moves.exp() if grpo.use_bias_correction_kl else 1
            )
            losses = losses + grpo.beta * by_tokens["kl"]
        totals = (losses * mask).sum(1) / (lengths if grpo.loss_type == "grpo" else 1)
        sums = {name: (each * mask).sum() for name, each in by_tokens.items()}
        sums |= {f"{name} count": mask.sum() for name in by_tokens}
        return LossSums(totals.sum() + router_loss * sum(group.weight for group in groups), sums)

    def means(self, sums: Mapping[str, float], weight: float) -> dict[str, float]:
        counts = {key: sums.get(key + _COUNT, weight) for key in sums if not key.endswith(_COUNT)}
        return {key.removesuffix(_LOGGED): sums[key] / n for key, n in counts.items() if n}


def _answers(groups: list[Group]) -> list[Judged]:
    return [answer for group in groups for answer in group.prepared]  # type: ignore[attr-defined]


def advantages(rewards: np.ndarray, scaling: str) -> np.ndarray:
    """From `(prompts, answers)`. An answer whose reward is NaN gets 0."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Too few rewards.
        gains = rewards - np.nanmean(rewards, 1, keepdims=True)
        gains *= np.nanmax(rewards, 1, keepdims=True) > np.nanmin(rewards, 1, keepdims=True)
        if scaling != "none":
            axis = 1 if scaling == "group" else None
            gains /= np.nanstd(rewards, axis, ddof=1, keepdims=True) + 1e-4
    return np.asarray(np.nan_to_num(gains))
