"""Finds the special tokens that a job teaches the model to write.

A base model may never have been trained on such a token, and a plain LoRA adapter cannot teach it,
because it leaves the embeddings and the output layer frozen. So `models.vocabulary` needs to know
these tokens before the adapter is created.
"""

import numpy as np

from determined_llm.config.job import Job
from determined_llm.data.tokens.prepared import PreparedData
from determined_llm.models.loading import ModelSpec
from determined_llm.models.vocabulary import TaughtTokens

_MOST_EXAMPLES = 100_000


def taught_tokens(job: Job, model: ModelSpec, data: PreparedData) -> TaughtTokens:
    """Return the tokenizer's added tokens that the job will, or may, train the model to write.

    These are the added tokens that occur as labels in the training data. For chat data, the tokens
    that end a reply are included if the method samples its own replies, and every added token in
    the chat template is included if only part of the data was scanned. A reward model has none.

    Call it after `load_inputs`, which gives the model the chat template that rendered the data.
    """
    if job.data_task.is_reward_model:
        return TaughtTokens()
    added = model.tokenizer.get_added_vocab()
    labelled, has_read_all = _labelled_tokens(data, limit=max(added.values(), default=0) + 1)
    taught = labelled & set(added.values())
    if job.data_task.reads_plain_text:
        return TaughtTokens(sorted(taught))
    renderer = model.renderer()
    ends = renderer.end_tokens()
    # The method samples replies, as GRPO does, and so trains on the tokens that end them.
    if job.method_settings.added_tokens:
        taught |= ends
    if not has_read_all:  # Rows that were not read may hold any token that the template writes.
        taught |= {token_id for token, token_id in added.items() if token in renderer.template}
    new_ends = ends & taught if job.dataset.chat_template else set()
    return TaughtTokens(sorted(taught), sorted(new_ends))


def _labelled_tokens(data: PreparedData, limit: int) -> tuple[set[int], bool]:
    """Return the labelled token ids below `limit`, and whether every example was read.

    Only the first shard of each source is read, and at most `_MOST_EXAMPLES` examples of it.
    """
    is_labelled = np.zeros(limit, bool)
    has_read_all = True
    for source in data.train:
        if source.weight == 0 or not len(source.part):
            continue
        count = min(source.part.shard_sizes[0], _MOST_EXAMPLES)
        has_read_all &= count == len(source.part)
        for index in range(count):
            labels = source.part[index].labels[1:]
            is_labelled[labels[(labels >= 0) & (labels < limit)]] = True
    return set(np.flatnonzero(is_labelled).tolist()), has_read_all
