"""Samples several answers for each of a step's prompts, and rewards them."""

import collections
import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np
import xxhash

from determined_llm.callback.session import Diverged
from determined_llm.config.agent import ENVIRONMENT_REWARD
from determined_llm.config.inference import Generation
from determined_llm.data.pictures.thumbnails import Thumbnails
from determined_llm.data.tokens.method_rows import prompt_turns
from determined_llm.inference.agents.partner import Partner, close_all
from determined_llm.inference.agents.toolkit import Toolkit
from determined_llm.inference.episodes import Start, episode_seed
from determined_llm.inference.requests import Request
from determined_llm.inference.trajectories import Trajectory, turn_lines
from determined_llm.rendering.example import Example
from determined_llm.rendering.messages import as_written, pictures_in
from determined_llm.rendering.records import Chat
from determined_llm.training.context import TrainingContext
from determined_llm.training.metrics import Mean
from determined_llm.training.rollouts.reward_models import RewardModel
from determined_llm.training.rollouts.rewards import (
    Rollouts,
    StoredRow,
    as_shown,
    no_reward,
    open_functions,
    place_of,
    reset_arguments,
)
from determined_llm.training.rollouts.transcripts import Transcriber
from determined_llm.utils.console import log, shortened
from determined_llm.utils.errors import UserError

T = TypeVar("T")

_SHOWN_CHARACTERS = 600
_THUMBNAIL_BYTES = 40_000  # Checkpoints hold a dozen excerpts.
# The names of built-in metrics. If a reward function logs one, it gets the prefix `logged/`.
_OUR_METRICS = re.compile(
    r"loss|reward|kl|entropy|grad_norm|learning_rate|epochs?|batches|tokens|progress|step|mfu"
    r"|runtime|peak_memory_gb|frac_reward_zero_std|.*_per_second|(rewards|completions|clip_ratio)/.*"
)


@dataclasses.dataclass
class StepRollouts:
    """The answers that were sampled for a step's prompts, with their rewards."""

    trajectories: list[list[Trajectory]]
    """For each prompt, its answers as tokens to learn from."""
    transcripts: list[Rollouts]
    """For each prompt, the same answers as the rewards saw them."""
    rewards_by_name: dict[str, np.ndarray]
    """Each reward's values as `(prompts, answers)`, with NaN where its function returned None."""
    weights: Mapping[str, float]
    """Each reward's factor in the sum."""

    @property
    def rewards(self) -> np.ndarray:
        """The weighted sums, `(prompts, answers)`. An answer that got no reward at all has NaN."""
        weighted = np.stack(
            [values * self.weights[name] for name, values in self.rewards_by_name.items()]
        )
        return np.where(np.isnan(weighted).all(0), np.nan, np.nansum(weighted, 0))

    def metrics(self) -> dict[str, Mean]:
        """Return mean rewards, length, truncation rate, entropy, and what functions logged."""
        metrics = {"reward": _mean_without_nan(self.rewards)}
        for name, values in self.rewards_by_name.items():
            metrics[f"rewards/{name}"] = _mean_without_nan(values)

        answers = [answer for of_prompt in self.trajectories for answer in of_prompt]
        tokens = sum(len(each) for group in self.transcripts for each in group.tokens)
        truncated = sum(answer.is_truncated for answer in answers)
        metrics["completions/mean_length"] = Mean(tokens, len(answers))
        metrics["completions/clipped_ratio"] = Mean(truncated, len(answers))
        metrics["entropy"] = Mean(math.fsum(answer.entropy for answer in answers), tokens)
        of_episodes = _episode_metrics(answers) if self.transcripts[0].episodes else {}
        metrics |= of_episodes

        for group in self.transcripts:
            for name, value in group.logs.metrics:
                is_ours = _OUR_METRICS.fullmatch(name) or name in of_episodes
                key = f"logged/{name}" if is_ours else name
                metrics[key] = metrics.get(key, Mean(0, 0)).plus(Mean(value, 1))
        return metrics

    def excerpt(self) -> dict[str, object]:
        """Return the first prompt with its answers and their rewards, shortened for the report."""
        group = self.transcripts[0]
        prompt = as_written(group.row["turns"][-1])["content"]
        texts = [text[:_SHOWN_CHARACTERS] for text in group.texts]
        if group.episodes:
            texts = [_episode_text(episode, prompt) for episode in group.episodes]
        answers = [
            [None if math.isnan(reward) else reward, text]
            for reward, text in zip(self.rewards[0].tolist(), texts, strict=True)
        ]
        excerpt: dict[str, object] = {"prompt": prompt[-_SHOWN_CHARACTERS:], "answers": answers}
        excerpt |= Thumbnails(_THUMBNAIL_BYTES).field(pictures_in(group.row["turns"]))
        extra = {}
        for column, values in group.logs.extra.items():
            extra[column] = [value[:_SHOWN_CHARACTERS] for value in values]
        return excerpt | {"extra": extra} if extra else excerpt


def _episode_metrics(episodes: Sequence[Trajectory]) -> dict[str, Mean]:
    """Return the replies and the calls per episode, and the share of calls that failed."""
    calls = sum(episode.calls for episode in episodes)
    failed_calls = sum(episode.failed_calls for episode in episodes)
    return {
        "turns": Mean(sum(len(episode.samples) for episode in episodes), len(episodes)),
        "tools/call_frequency": Mean(calls, len(episodes)),
        "tools/failure_frequency": Mean(failed_calls, max(calls, 1)),
    }


def _episode_text(episode: Trajectory, prompt: str) -> str:
    """Return what followed the row's `prompt` in an episode, with each long line shortened."""
    added = as_written(episode.opening[-1])["content"].removeprefix(prompt)
    lines = [f"environment: {added.strip()}"] if added else []
    for turn in episode.transcript:
        lines += turn_lines(turn)
    return "\n".join(shortened(line, _SHOWN_CHARACTERS) for line in lines)


def _mean_without_nan(values: np.ndarray) -> Mean:
    return Mean(float(np.nansum(values)), int(np.count_nonzero(~np.isnan(values))))


class RolloutSampler:
    """Samples answers from the policy, and scores them with the job's `rewards`.

    All ranks must build it and call `collect` together. They share the work, and all get the same
    result, or raise the same error.
    """

    def __init__(self, context: TrainingContext) -> None:
        """Load the rewards. Unless the run is resumed, check every row's reference answer."""
        model = context.policy.model
        self._context = context
        self._job = model.job
        self._trial = model.trial
        self._renderer = model.spec.renderer()
        self._transcriber = Transcriber(self._renderer, self._job.dataset.system)
        self._functions = open_functions(self._job.rewards)
        self._toolkit = Toolkit(self._job.agent) if self._job.agent else None
        self._has_warned_of_template = False
        # A resumed run's rows were checked when it began.
        self._columns = self._survey_rows(checks_references=not model.plan.is_resumed)
        self._reward_models = {
            name: RewardModel(f"rewards.{name}.model", context)
            for name, source in self._job.rewards.items()
            if source.model
        }

    def _survey_rows(self, *, checks_references: bool) -> list[str]:
        """Return the names of all columns in the data, and optionally check the references."""
        functions = self._functions.values() if checks_references else ()
        columns: set[str] = set()
        failure = None
        try:
            for example in self._context.stored_examples():
                row = example.row_fields()
                columns.update(row["columns"])
                for function in functions:
                    function.check_row(row)
        except UserError as error:
            failure = error
        return sorted(set().union(*self._from_all_ranks(columns, failure)))

    def _from_all_ranks(self, value: T, failure: UserError | None) -> list[T]:
        """Return every rank's value. If a rank had a failure, all ranks raise the first one."""
        gathered = self._trial.allgather((value, failure))
        for _, error in gathered:
            if error is not None:
                raise error
        return [each for each, _ in gathered]

    def collect(
        self, prompts: Sequence[Example], settings: Generation, *, is_training: bool
    ) -> StepRollouts:
        """Sample `settings.n` answers to each prompt with the current weights, and reward them.

        It raises `Diverged` if the logits are not finite after the first optimizer step, and
        `UserError` if generation fails otherwise, or a reward or the environment fails.
        """
        seeds = self._seeds(prompts, is_training=is_training)
        starts = [
            self._start(prompt_index, prompt, settings, seeds[prompt_index])
            for prompt_index, prompt in enumerate(prompts)
        ]
        try:
            trajectories = self._context.policy.sample_rollouts(starts, self._renderer)
            for start, answers in zip(starts, trajectories, strict=True):
                for answer in answers:
                    self._raise_failure(start, answer)
            transcripts, rewards = self._call_functions(starts, trajectories)
        finally:
            close_all(partner for start in starts for partner in start.partners)

        for name, reward_model in self._reward_models.items():
            rewards[name] = reward_model.score(transcripts)
        rewards_by_name = {name: rewards[name] for name in self._job.rewards}
        weights = {name: source.weight for name, source in self._job.rewards.items()}
        given = [[answer.reward for answer in answers] for answers in trajectories]
        if any(reward is not None for of_prompt in given for reward in of_prompt):
            rewards_by_name[ENVIRONMENT_REWARD] = np.array(given, float)  # None becomes NaN.
            weights[ENVIRONMENT_REWARD] = 1.0
        elif self._toolkit and not rewards_by_name:
            raise no_reward()
        return StepRollouts(trajectories, transcripts, rewards_by_name, weights)

    def _seeds(self, prompts: Sequence[Example], *, is_training: bool) -> list[int]:
        """Return a seed for each prompt, which does not depend on the ranks or on a resume."""
        # Use the same seeds in every validation, so that results differ only through the model.
        step_key = self._context.step + 1 if is_training else 0
        earlier_copies: collections.Counter[int] = collections.Counter()
        seeds = []
        for prompt in prompts:
            media = prompt.media_key(0, len(prompt.input_ids))
            content = xxhash.xxh3_64_intdigest(prompt.input_ids.tobytes() + media)
            seed_parts = [self._context.seed, step_key, content, earlier_copies[content]]
            if (
                self._job.has_environment
            ):  # Rows may share a prompt, and get their task from a seed.
                seed_parts.append(xxhash.xxh3_64_intdigest(prompt.row_fields()["where"].encode()))
            seeds.append(int(np.random.SeedSequence(seed_parts).generate_state(1, np.uint64)[0]))
            earlier_copies[content] += 1
        return seeds

    def _start(self, prompt_index: int, prompt: Example, settings: Generation, seed: int) -> Start:
        row: StoredRow = prompt.row_fields() | {"turns": prompt_turns(prompt)}
        request = Request(
            prompt_index,
            prompt,
            settings,
            fields=row,
            templated=True,
            seed=seed,
            wants_entropy=True,
            tools=row.get("tools"),
            reference_calls=row.get("reference_calls"),
        )
        chat = Chat(row["turns"], row.get("tools"))
        if self._toolkit is None:
            return Start(request, chat)
        arguments = reset_arguments(self._as_shown(request)) if self._job.has_environment else {}
        partners = [
            Partner(
                self._toolkit,
                arguments,
                place_of(row),
                episode_seed(request, index),
                stays_open=True,
            )
            for index in range(settings.n)
        ]
        return Start(
            request,
            chat,
            partners=partners,
            max_completion_length=settings.max_new_tokens,
            max_length=self._context.max_length,
        )

    def _as_shown(self, request: Request) -> StoredRow:
        """Return a request's row as the user's code gets it."""
        assert isinstance(request.prompt, Example)
        system = self._transcriber.system_prompt_of(request.prompt.input_ids.tolist())
        return as_shown(request.fields, system, self._columns)

    def _raise_failure(self, start: Start, answer: Trajectory) -> None:
        if answer.fault:
            raise UserError(answer.fault)
        if answer.is_broken and self._context.step:
            raise Diverged("the model's logits are not finite")
        if not answer.error:
            return
        where = f"{start.request.fields['where']} of the data"
        _, _, reason = answer.error.partition(": ")  # Drop the engine's row number prefix.
        if not answer.is_unrenderable:
            raise UserError(f"Cannot answer {where}: {reason}")
        # What the model writes must not stop the run, such as two calls where one is allowed.
        if self._context.is_chief and not self._has_warned_of_template:
            log.warning("An episode on %s ended early, and others may too: %s", where, reason)
            self._has_warned_of_template = True

    def _call_functions(
        self, starts: list[Start], trajectories: list[list[Trajectory]]
    ) -> tuple[list[Rollouts], dict[str, np.ndarray]]:
        """Return each prompt's answers as text, and all rewards except those of reward models.

        Each rank transcribes and rewards its own share of the prompts. These are also the prompts
        whose environments it has run.
        """
        ranks = self._trial.ranks
        state = self._context.trainer_state
        own = {}
        failure = None
        try:
            prompt_indices = range(ranks.rank, len(starts), ranks.size)
            groups = [
                self._transcribe(starts[prompt_index], trajectories[prompt_index])
                for prompt_index in prompt_indices
            ]
            scores = {name: each.score(groups, state) for name, each in self._functions.items()}
            for index, prompt_index in enumerate(prompt_indices):
                groups[index].environments = None  # They cannot be sent to other ranks.
                own[prompt_index] = (groups[index], {name: scores[name][index] for name in scores})
        except UserError as error:
            failure = error

        by_prompt_index = {}
        for of_rank in self._from_all_ranks(own, failure):
            by_prompt_index.update(of_rank)
        in_order = [by_prompt_index[prompt_index] for prompt_index in range(len(starts))]
        rewards = {}
        for name in self._functions:
            rewards[name] = np.array([by_name[name] for _, by_name in in_order])
        return [group for group, _ in in_order], rewards

    def _transcribe(self, start: Start, answers: list[Trajectory]) -> Rollouts:
        """Decode one prompt's answers. In a multi-turn episode, the text is the last turn's."""
        last_replies = [answer.samples[-1] for answer in answers]
        rollouts = Rollouts(
            self._as_shown(start.request),
            texts=list(map(self._transcriber.whole_text, last_replies)),
            answers=[reply.text for reply in last_replies],
            tokens=[_sampled_tokens(answer) for answer in answers],
            are_truncated=[answer.is_truncated for answer in answers],
            calls=[reply.tool_calls for reply in last_replies],
            are_malformed=[
                reply.has_malformed_call or reply.has_unfinished_call for reply in last_replies
            ],
        )
        if start.partners:
            rollouts.episodes = answers
        if self._job.has_environment:
            rollouts.environments = [partner.environment for partner in start.partners]
        return rollouts


def _sampled_tokens(answer: Trajectory) -> list[int]:
    return [token for sample in answer.samples for token in sample.tokens or ()]
