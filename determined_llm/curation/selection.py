"""Chooses which of a prompt's answers are kept, and writes them as rows of training data."""

import base64
import collections
import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from determined_llm.config.curate import Curate
from determined_llm.curation.candidates import CandidateAnswer
from determined_llm.curation.pictures import moved_picture
from determined_llm.curation.questions import Question
from determined_llm.data.pictures.written import is_inline
from determined_llm.rendering.messages import Message, as_openai, content_parts
from determined_llm.rendering.pictures import Picture
from determined_llm.storage.paths import is_url

# What becomes of an answer that has no flaw. Most of these may also be why a prompt gives no row.
KEPT = "kept"
FAILED = "failed"
NO_REWARD = "no reward"
LOW_REWARD = "low reward"
TIE = "tie"
SAME_ANSWER = "same answer"
NOT_THE_BEST = "not the best"

# If a prompt gives no row, its reason is the first of these that holds for one of its answers. So a
# prompt is never blamed for bad answers while one of its requests has failed.
_REASONS_IN_ORDER = (FAILED, TIE, LOW_REWARD, NO_REWARD)


@dataclasses.dataclass
class Rated:
    """A candidate, with what its rewards said, and what becomes of it."""

    candidate: CandidateAnswer
    reward: float | None = None
    """The weighted sum of its rewards, or None if it got none."""
    error: str | None = None
    """Why it could not be sampled or scored."""
    fate: str = NOT_THE_BEST


@dataclasses.dataclass
class Selection:
    """What becomes of one prompt's answers."""

    answers: list[Rated]
    kept: list[tuple[Rated, ...]]
    """The answers of each row to write, best first: one answer, or a chosen and a rejected one."""

    @property
    def reason(self) -> str:
        """Return why the prompt gives no row. Read it only if `kept` is empty."""
        fates = collections.Counter(answer.fate for answer in self.answers)
        return next(filter(fates.get, _REASONS_IN_ORDER), fates.most_common(1)[0][0])

    @property
    def detail(self) -> str:
        """Return the first error, or else a phrase such as "2 cut, 6 low reward; at best 0.5"."""
        errors = [answer.error for answer in self.answers if answer.error]
        if errors:
            return errors[0]
        fates = collections.Counter(answer.fate for answer in self.answers)
        counts = ", ".join(f"{count} {fate}" for fate, count in fates.most_common())
        rewards = [answer.reward for answer in self.answers if answer.reward is not None]
        return f"{counts}; at best {max(rewards):.4g}" if rewards else counts


def select(answers: list[Rated], settings: Curate, *, are_scored: bool) -> Selection:
    """Give each answer its `fate`, and return those to keep. Of equal answers, the earlier wins."""
    ranked = _ranked(answers, are_scored=are_scored)
    good = []
    for answer in ranked:
        minimum = settings.min_reward
        if minimum is None or (answer.reward is not None and answer.reward >= minimum):
            good.append(answer)
        else:
            answer.fate = LOW_REWARD
    best = good[: settings.best or (1 if are_scored else None)]

    kept: list[tuple[Rated, ...]] = [(answer,) for answer in best]
    if settings.pairs:
        kept = _pairs(best, ranked)
    for row in kept:
        for answer in row:
            answer.fate = KEPT
    return Selection(answers, kept)


def _ranked(answers: list[Rated], *, are_scored: bool) -> list[Rated]:
    """Return the distinct usable answers, best first, and give all others their `fate`."""
    usable = []
    for answer in answers:
        if answer.error:
            answer.fate = FAILED
        elif answer.candidate.flaw:
            answer.fate = answer.candidate.flaw
        elif are_scored and answer.reward is None:
            answer.fate = NO_REWARD
        else:
            usable.append(answer)
    # Rank before looking for copies, since a reward may care about case or spacing.
    by_key: dict[str, Rated] = {}
    for answer in sorted(usable, key=lambda answer: -(answer.reward or 0)):
        if by_key.setdefault(answer.candidate.key(), answer) is not answer:
            answer.fate = SAME_ANSWER
    return list(by_key.values())


def _pairs(best: list[Rated], ranked: list[Rated]) -> list[tuple[Rated, ...]]:
    """Pair the best answer with the worst, the next with the next, and so on while they differ."""
    pairs: list[tuple[Rated, ...]] = []
    for chosen, rejected in zip(best, reversed(ranked), strict=False):
        if (chosen.reward or 0) > (rejected.reward or 0):
            pairs.append((chosen, rejected))
    if not pairs:
        for answer in best:
            answer.fate = TIE
    return pairs


def training_row(question: Question, answers: Sequence[Rated]) -> dict[str, Any]:
    """Return a row of `messages` for one answer, or of `chosen` and `rejected` for two."""
    first = answers[0]
    prompt = first.candidate.prompt(question.chat)
    turns = [_as_json(turn) for turn in prompt.messages]
    row = dict(question.other_columns)
    if len(answers) == 1:
        row["messages"] = [*turns, *first.candidate.turns]
        rewards = {"reward": first.reward}
    else:
        second = answers[1]
        row |= {"prompt": turns, "chosen": first.candidate.turns}
        row["rejected"] = second.candidate.turns
        rewards = {"chosen_reward": first.reward, "rejected_reward": second.reward}
    if prompt.tools:
        row["tools"] = prompt.tools
    return row if first.reward is None else row | rewards


def _as_json(turn: Message) -> dict[str, Any]:
    """Return a prompt's turn in OpenAI's form, with its pictures and its marks for training."""
    written: dict[str, Any] = dict(turn)
    if "tool_calls" in turn:
        written["tool_calls"] = as_openai(turn)["tool_calls"]
    if written.pop("pictures", None):
        written["content"] = content_parts(turn, _picture_part)
    return written


def _picture_part(picture: Picture) -> dict[str, Any]:
    if picture.content is not None:
        return {"type": "image", "base64": base64.b64encode(picture.content).decode()}
    # A relative path is made absolute again, unless its file was uploaded to a cluster.
    address = picture.address if is_url(picture.address) else os.path.relpath(picture.address)
    value = moved_picture(address, rows_file=None, folder=None)
    if is_inline(value):
        return {"type": "image_url", "image_url": {"url": value}}
    return {"type": "image", "path": value}
