"""Turns the logits of one pass into results: each row's next token, or the scores of its choices.

A row is one sequence in the batch. If a function here runs out of memory, no row has advanced.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from determined_llm.forward.heads import entropy
from determined_llm.inference.engines.local import sampling
from determined_llm.inference.engines.local.choices import Tree
from determined_llm.inference.engines.local.decoders import PagedDecoder
from determined_llm.inference.engines.local.rows import BatchRow
from determined_llm.inference.requests import NOT_FINITE

_NO_TOKEN = -1


def sample_tokens(
    logits: Tensor, rows: list[BatchRow], *, in_step: bool, ahead: PagedDecoder | None
) -> None:
    """Give each row its next token, from logits of shape (rows, vocabulary).

    `in_step` means that all ranks run the same rows. If `ahead` is a decoder, it launches the rows'
    next pass before the host waits for these tokens.
    """
    request = rows[0].owner.request
    entropies = logits.new_zeros(len(rows))
    if request.wants_entropy:  # Such requests come together, with one temperature.
        temperature = request.settings.temperature
        entropies = entropy((logits if temperature == 1 else logits / temperature).log_softmax(1))
    is_finite = logits.amax(1).isfinite()  # Only the maximum: -inf may ban a token.
    tokens, logprobs = sampling.choose(logits, [row.draw() for row in rows])
    tokens = torch.where(is_finite, tokens, _NO_TOKEN)
    if in_step and torch.distributed.is_initialized():
        # Use rank 0's tokens everywhere, since ranks may round a near tie differently.
        torch.distributed.broadcast(tokens, 0)
    if logprobs is None:
        logprobs = logits.new_zeros(len(rows))

    results = [tokens, logprobs, entropies]
    if ahead and any(len(row.tokens) + 1 < row.max_length for row in rows):
        with _copying_to_host(results) as results:
            ahead.decode_ahead(rows, tokens.clamp(min=0))
    columns = [each.tolist() for each in results]
    for row, token, logprob, token_entropy in zip(rows, *columns, strict=True):
        row.entropy += token_entropy
        if token == _NO_TOKEN:
            row.problem = NOT_FINITE
        else:
            row.advance(token, logprob)


@contextlib.contextmanager
def _copying_to_host(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    """Yield copies of CUDA tensors on the host, which may be read only after the block.

    Leaving the block waits for the copies, but not for the kernels that the block has launched.
    """
    copies = [each.to("cpu", non_blocking=True) for each in tensors]
    copied = torch.cuda.Event()
    copied.record()
    yield copies
    copied.synchronize()


def score_choices(logits: Tensor, rows: list[BatchRow]) -> None:
    """Give each row the log-probabilities of its choices, from the logits at all their nodes."""
    trees: list[Tree] = [row.tree for row in rows if row.tree]
    parts = logits.split([tree.size for tree in trees])
    # All are computed before any row changes, since memory may still run out.
    logprobs = [tree.log_probabilities(part) for tree, part in zip(trees, parts, strict=True)]
    for row, values in zip(rows, logprobs, strict=True):
        row.choice_logprobs = values.tolist()
