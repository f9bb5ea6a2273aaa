"""Finds the special tokens that a job teaches the model to write."""

import numpy as np
from transformers import PreTrainedTokenizerBase

from determined_llm.config.job import Job
from determined_llm.data.tokens.prepared import PreparedData
from determined_llm.models.vocabulary import TaughtTokens
from determined_llm.rendering.chat import ChatFormat

_MOST_EXAMPLES = 100_000


def taught_tokens(job: Job, tokenizer: PreTrainedTokenizerBase, data: PreparedData) -> TaughtTokens:
    """The tokenizer has the chat template that the data was rendered with."""
    if job.rows == "ranked":
        return TaughtTokens()
    special = tokenizer.get_added_vocab()
    labelled, is_complete = _labelled_tokens(data, max(special.values(), default=0) + 1)
    taught = labelled & set(special.values())
    if job.rows == "text":
        return TaughtTokens(sorted(taught))
    chat = ChatFormat(tokenizer, None)
    ends = {special[token] for token in chat.stop_tokens if token in special}
    if job.answer_tokens:  # The model writes the replies, and is taught by those that end.
        taught |= ends
    if not is_complete:  # Rows that were not read may hold any token that the template writes.
        taught |= {index for token, index in special.items() if token in chat.template}
    new_ends = ends & taught if job.dataset.chat_template else set()
    return TaughtTokens(sorted(taught), sorted(new_ends))


def _labelled_tokens(data: PreparedData, limit: int) -> tuple[set[int], bool]:
    """Return those below `limit`, and whether every example was read. One shard of each is."""
    is_labelled, is_complete = np.zeros(limit, bool), True
    for source in data.train:
        if source.weight == 0 or not len(source.part):
            continue
        count = min(source.part.shard_sizes[0], _MOST_EXAMPLES)
        is_complete &= count == len(source.part)
        for index in range(count):
            labels = source.part[index].labels[1:]
            is_labelled[labels[(labels >= 0) & (labels < limit)]] = True
    return set(np.flatnonzero(is_labelled).tolist()), is_complete
