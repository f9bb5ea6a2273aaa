"""Answers to choose among, as a tree of tokens that one pass scores after the prompt."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch


class Tree:
    """Node 0 is the prompt's last token. The others are each opening that a choice goes on from."""

    def __init__(self, choices: Sequence[Sequence[int]]) -> None:
        nodes: dict[tuple[int, ...], int] = {}
        shape = len(choices), max(map(len, choices))
        self.paths, self._targets = np.full(shape, -1), np.zeros(shape, np.int64)
        """For each choice, the nodes that predict its tokens, and then -1."""
        for index, choice in enumerate(choices):
            openings = (tuple(choice[:length]) for length in range(len(choice)))
            self.paths[index, : len(choice)] = [nodes.setdefault(o, len(nodes)) for o in openings]
            self._targets[index, : len(choice)] = choice
        self.tokens = [opening[-1] for opening in nodes if opening]
        self.depths = np.array([len(opening) for opening in nodes if opening], np.int64)
        self.ancestry = np.zeros((len(nodes), len(nodes)), bool)
        """Whether two nodes lie on one path."""
        for path in self.paths:
            self.ancestry[np.ix_(path[path >= 0], path[path >= 0])] = True

    def log_probabilities(self, logits: torch.Tensor) -> torch.Tensor:
        """Of each choice, from the logits at the nodes."""
        paths, targets = (
            torch.from_numpy(x).to(logits.device, non_blocking=True)
            for x in (self.paths, self._targets)
        )
        each = logits[paths, targets] - logits.logsumexp(1)[paths]
        return each.masked_fill(paths < 0, 0).sum(1)


def trees_of(choices: Sequence[Sequence[int]], max_tokens: int) -> Iterator[Tree]:
    """In the choices' order. A tree holds one choice, or as many as fit."""
    group: list[Sequence[int]] = []
    for choice in choices:
        if group and sum(map(len, group)) + len(choice) > max_tokens:
            yield Tree(group)
            group = []
        group.append(choice)
    yield Tree(group)
