"""Stores the two sides of a preference pair as one example, and takes them apart again.

The stored tokens are: prompt, chosen reply, prompt, rejected reply. Only the replies have labels,
so the labels alone say where each part ends.
"""

from collections.abc import Sequence

import numpy as np

from determined_llm.rendering.example import Example
from determined_llm.rendering.messages import Message
from determined_llm.rendering.records import IGNORE, Chat, Pair
from determined_llm.utils.errors import UserError


def split_pair(pair: Example) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the tokens of a stored pair's prompt, its chosen reply and its rejected reply."""
    edges = np.flatnonzero(np.diff(pair.labels == IGNORE)) + 1
    prompt, chosen, _, rejected = np.split(pair.input_ids, edges)
    return prompt, chosen, rejected


def pair_sides(pair: Example) -> list[Example]:
    """Return a stored pair as two examples, chosen and then rejected, each with the prompt."""
    prompt, chosen, _ = split_pair(pair)
    middle = len(prompt) + len(chosen)
    chosen_media = tuple(item for item in pair.media if item.start < middle)
    rejected_media = tuple(item.moved(-middle) for item in pair.media if item.start >= middle)
    return [
        Example(pair.input_ids[:middle], pair.labels[:middle], media=chosen_media),
        Example(pair.input_ids[middle:], pair.labels[middle:], media=rejected_media),
    ]


def join_sides(sides: list[Example], shared_prompt: list[int] | None = None) -> Example | None:
    """Concatenate `sides = [chosen, rejected]` into one example, or return None if they are equal.

    Each side is truncated after its last labelled token, and all its tokens after the prompt are
    labelled. By default the prompt ends at the earliest label of either side. If `shared_prompt`
    gives the tokens of the turns that both chats share, the prompt is the common prefix of those
    tokens and both sides.
    """
    learned = [np.flatnonzero(side.labels != IGNORE) for side in sides]
    chosen, rejected = (side.prefix(at[-1] + 1) for side, at in zip(sides, learned, strict=True))
    tokens = [chosen.input_ids, rejected.input_ids]
    length = len(chosen.input_ids)
    has_same_media = chosen.media_key(0, length) == rejected.media_key(0, length)
    if has_same_media and np.array_equal(tokens[0], tokens[1]):
        return None
    if shared_prompt:  # As in TRL, all that follows it counts as the reply.
        start = _shared_length([shared_prompt, *tokens])
    else:  # Take the earlier start, since in one side a token may span the end of the prompt.
        start = min(at[0] for at in learned)
    labels = [np.where(np.arange(len(side)) < start, IGNORE, side) for side in tokens]
    media = (*chosen.media, *(item.moved(length) for item in rejected.media))
    return Example(np.concatenate(tokens), np.concatenate(labels).astype(np.int32), media=media)


def answers_one_prompt(pair: Pair) -> bool:
    """Return whether the pair has both chats, and they begin with the same user's turn."""
    if pair.rejected is None:
        return False
    return any(turn["role"] == "user" for turn in _shared_turns(pair.chosen, pair.rejected))


def shared_prompt_if_diverging(chosen: Chat, rejected: Chat, where: str) -> Chat | None:
    """Return the turns that two chats share, if the chats diverge before their last turn.

    Return None in the usual case that only the last turn differs. Everything after the shared turns
    enters the preference loss. So `UserError` is raised if the data masks a reply there, as with
    `train: false`, or has a picture there. `where` is the row's location, for that message.
    """
    shared = _shared_turns(chosen, rejected)
    if max(len(chosen.messages), len(rejected.messages)) <= len(shared) + 1:
        return None
    for turn in (*chosen.messages[len(shared) :], *rejected.messages[len(shared) :]):
        if "pictures" in turn:
            raise UserError(
                f"{where}: a picture comes after the two chats have parted, where all tokens are "
                "compared, and a picture's cannot be. Show it before they part, or remove the row."
            )
        if turn["role"] == "assistant" and "train" in turn:
            raise UserError(
                f"{where}: a reply is marked not to be learned, but the two chats have parted by "
                "then, and all that follows is compared. Remove the mark, or the row."
            )
    return Chat(shared, chosen.tools)


def _shared_turns(chosen: Chat, rejected: Chat) -> list[Message]:
    """Return the turns with which both chats begin, before their last. Marks do not count."""
    shared = []
    for first, second in zip(chosen.messages[:-1], rejected.messages[:-1], strict=False):
        if first | {"train": False} != second | {"train": False}:
            break
        shared.append(first)
    return shared


def _shared_length(sequences: list[Sequence[int] | np.ndarray]) -> int:
    """Return how many tokens all the sequences begin with."""
    length = 0
    for column in zip(*sequences, strict=False):
        if len(set(column)) > 1:
            break
        length += 1
    return length
