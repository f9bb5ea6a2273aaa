"""The cross-entropy of the next token, as a mean over a step's labelled tokens."""

from determined_llm.forward import Forward
from determined_llm.forward.heads import cross_entropy
from determined_llm.rendering.example import Example
from determined_llm.training.methods import LossSums, Method
from determined_llm.training.steps import Group


class LanguageModeling(Method):
    @staticmethod
    def group(example: Example, labelled: int) -> Group:
        return Group([example], weight=labelled)

    def loss(self, groups: list[Group], forward: Forward) -> LossSums:
        loss, router_loss = forward([group.sequences[0] for group in groups], cross_entropy)
        return LossSums(loss + router_loss * sum(group.weight for group in groups), {})
