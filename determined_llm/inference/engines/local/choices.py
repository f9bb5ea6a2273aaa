"""Scores a fixed list of answers (choices) in one pass, as a trie of tokens after the prompt."""

from collections.abc import Sequence

import numpy as np
import torch

_NO_NODE = -1


class Tree:
    """A trie of choices, each given as tokens, in which shared prefixes are stored once.

    A node is a token whose logits predict the next token of some choice. Node 0 is the prompt's
    last token. A choice's own last token predicts nothing, and so needs no node.

    Example: the choices `[a, b]` and `[a, c, d]` add two nodes to node 0: `a`, and `c` after `a`.
    """

    def __init__(self, choices: Sequence[Sequence[int]]) -> None:
        shape = (len(choices), max(map(len, choices)))
        self.branches = np.full(shape, _NO_NODE)
        """For each choice, the nodes that predict its tokens, padded with -1."""
        self._targets = np.zeros(shape, np.int64)
        nodes: dict[tuple[int, ...], int] = {}
        for index, choice in enumerate(choices):
            for length, token in enumerate(choice):
                prefix = tuple(choice[:length])
                self.branches[index, length] = nodes.setdefault(prefix, len(nodes))
                self._targets[index, length] = token

        self.size = len(nodes)
        """The number of nodes, including node 0."""
        self.tokens = [prefix[-1] for prefix in nodes if prefix]
        """The token at each node after node 0. They follow the prompt in the pass."""
        self.depths = np.array([len(prefix) for prefix in nodes if prefix], np.int64)
        """For each of `tokens`, how many positions it lies after the prompt's last token."""
        self.ancestry = np.zeros((self.size, self.size), bool)
        """A (nodes, nodes) mask, True where two nodes lie on the path of one choice.

        Combined with a causal mask, it lets each node attend only to itself and its ancestors.
        """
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

    A choice longer than `max_tokens` gets a tree of its own, so `max_tokens=0` gives one tree per
    choice. Tokens are counted before shared prefixes are merged.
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
