"""Rewards sampled answers with a frozen model that a run of `task: reward` has trained."""

from collections.abc import Sequence

import numpy as np

from determined_llm.forward import Forward, score
from determined_llm.rendering.example import Example
from determined_llm.training.context import TrainingContext
from determined_llm.training.rollouts.rewards import Rollouts, chat_to_score
from determined_llm.training.steps import Group, Step
from determined_llm.utils.errors import UserError


class RewardModel:
    """A model that scores whole chats. All ranks must build it and call `score` together.

    It reads the answers as text, so its tokenizer and chat template may differ from the policy's.
    """

    def __init__(self, key: str, context: TrainingContext) -> None:
        """`key` is the job's key that names the model, such as "rewards.helpful.model"."""
        self._key = key
        self._context = context
        self._frozen = context.open_frozen(key, max_length=None)
        self._renderer = self._frozen.spec.renderer()

    def score(self, groups: Sequence[Rollouts]) -> np.ndarray:
        """Return the score of each prompt with each of its answers, as `(prompts, answers)`.

        Each item of `groups` is a `Rollouts`: one prompt and the answers sampled for it.
        It raises `UserError` if a chat is too long for the model, or if a score is not finite.
        """
        # A `Group` is the trainer's unit of batching. Here each one holds a single chat.
        chats: list[Group[None]] = []
        for rollouts in groups:
            for index in range(len(rollouts.texts)):
                chats.append(Group([self._encode(rollouts, index)], weight=1))
        padding = self._frozen.model.config.get_text_config().pad_token_id

        def compute(batch: list[Group[None]], _: Forward) -> list[float]:
            rows = [chat.sequences[0].input_ids for chat in batch]
            with self._frozen.running() as forward:
                return score(forward, rows, padding).tolist()

        # `is_training=True` selects training's micro-batch limits instead of validation's.
        # `map_groups` computes no gradients either way.
        values = self._context.map_groups(Step(chats, is_training=True), compute)
        scores = np.array(values).reshape(len(groups), -1)
        for rollouts, prompt_scores in zip(groups, scores, strict=True):
            if not np.isfinite(prompt_scores).all():
                raise UserError(
                    f"hyperparameters.{self._key}: it gave no number for {rollouts.where}."
                )
        return scores

    def _encode(self, rollouts: Rollouts, index: int) -> Example:
        chat = chat_to_score(rollouts, index, self._renderer.quote)
        example = self._renderer.scored(chat, rollouts.where)
        if len(example.input_ids) >= self._frozen.limit:
            raise UserError(
                f"hyperparameters.{self._key}: the prompt of {rollouts.where} with its answer is "
                f"longer than its {self._frozen.limit:,} positions. "
                "Lower `grpo.max_completion_length`."
            )
        return example
