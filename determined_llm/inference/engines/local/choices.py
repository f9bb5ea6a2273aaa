"""Answers to choose among, as a tree of tokens that one pass scores after the prompt."""

from collections.abc import Sequence

import numpy as np
import torch

_NO_NODE = -1


class Tree:
    """Several choices, each given as tokens, with the openings that they share stored once.

    A node is a place where the model predicts a choice's next token. Node 0 is the prompt's last
    token. The choices `[a, b]` and `[a, c, d]` add two more nodes: `a`, and `c` after `a`.
    """

    def __init__(self, choices: Sequence[Sequence[int]]) -> None:
        shape = (len(choices), max(map(len, choices)))
        self.branches = np.full(shape, _NO_NODE)
        """For each choice, the nodes that predict its tokens, padded with -1."""
        self._targets = np.zeros(shape, np.int64)
        nodes: dict[tuple[int, ...], int] = {}
        for index, choice in enumerate(choices):
            for length, token in enumerate(choice):
                opening = tuple(choice[:length])
                self.branches[index, length] = nodes.setdefault(opening, len(nodes))
                self._targets[index, length] = token

        self.size = len(nodes)
        """The number of nodes, with node 0."""
        self.tokens = [opening[-1] for opening in nodes if opening]
        """The token at each node after node 0. They follow the prompt in the pass."""
        self.depths = np.array([len(opening) for opening in nodes if opening], np.int64)
        """For each of `tokens`, how many positions it lies after the prompt's last token."""
        self.ancestry = np.zeros((self.size, self.size), bool)
        """Whether two nodes lie on one branch, so that the later may attend to the earlier."""
        for padded in self.branches:
            branch = padded[padded != _NO_NODE]
            self.ancestry[np.ix_(branch, branch)] = True

    def log_probabilities(self, logits: torch.Tensor) -> torch.Tensor:
        """Return each choice's log-probability, from logits of shape (nodes, vocabulary)."""
        branches = torch.from_numpy(self.branches).to(logits.device, non_blocking=True)
        targets = torch.from_numpy(self._targets).to(logits.device, non_blocking=True)
        by_token = logits[branches, targets] - logits.logsumexp(1)[branches]
        return by_token.masked_fill(branches == _NO_NODE, 0).sum(1)


def trees_of(choices: Sequence[Sequence[int]], max_tokens: int) -> list[Tree]:
    """Pack the choices, in their order, into trees of at most `max_tokens` tokens.

    A choice that is longer gets a tree to itself. So with 0, every choice does.
    """
    trees = []
    group: list[Sequence[int]] = []
    for choice in choices:
        if group and sum(map(len, group)) + len(choice) > max_tokens:
            trees.append(Tree(group))
            group = []
        group.append(choice)
    trees.append(Tree(group))
    return trees
