"""The method of `sft` and `pretrain`: predicting each labelled token from the tokens before it."""

from determined_llm.forward import Forward
from determined_llm.forward.heads import cross_entropy
from determined_llm.rendering.example import Example
from determined_llm.training.methods import LossSums, Method
from determined_llm.training.steps import Group


class LanguageModeling(Method[None]):
    """The cross-entropy of the next token, as a mean over a step's labelled tokens.

    `Method[None]` means that a group needs no extra data, so its `prepared` is None.
    """

    @staticmethod
    def group(example: Example, labelled: int) -> Group[None]:
        """Return a group of one sequence, whose weight in the step's mean is `labelled`.

        The stored example holds token ids and their labels. `labelled` is the number of its tokens
        that the loss predicts.
        """
        return Group([example], weight=labelled)

    def loss(self, groups: list[Group[None]], forward: Forward) -> LossSums:
        """Return the cross-entropy, summed over the micro-batch's labelled tokens."""
        loss, router_loss = forward([group.sequences[0] for group in groups], cross_entropy)
        # Multiply the MoE router loss by the token count. It is already a mean, and the trainer
        # divides the result by the step's token count.
        tokens = sum(group.weight for group in groups)
        return LossSums(loss + router_loss * tokens, {})
