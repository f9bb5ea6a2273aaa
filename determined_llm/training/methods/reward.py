"""A reward model: the chosen conversation should score above the rejected one (Bradley-Terry)."""

from torch.nn.functional import logsigmoid

from determined_llm.data.tokens.pairs import pair_sides
from determined_llm.forward import Forward, score
from determined_llm.forward.layout import to_device
from determined_llm.rendering.example import Example
from determined_llm.training.methods import LossSums, Method
from determined_llm.training.steps import Group


class RewardModeling(Method[float]):
    """Trains a model to give a conversation one score. The loss is a mean over a step's pairs.

    `float` is the type of a group's `prepared`, which is the margin by which its chosen side should
    win.
    """

    @staticmethod
    def group(example: Example, labelled: int) -> Group[float]:
        """Return a pair's chosen and rejected conversation, with the row's `margin` or else 0.

        The stored example holds the two conversations one after the other. `labelled`, its number
        of tokens to predict, is unused, since each pair has weight 1.
        """
        margin = example.row_fields().get("margin", 0.0)
        return Group(pair_sides(example), weight=1, prepared=margin)

    def loss(self, groups: list[Group[float]], forward: Forward) -> LossSums:
        """Return `-log sigmoid(chosen - rejected - margin)`, summed over the pairs.

        If `center_rewards_coefficient` is set, each pair adds it times `(chosen + rejected)²`.
        """
        rows = [side.input_ids for group in groups for side in group.sequences]
        padding = self.context.model_config.get_text_config().pad_token_id
        chosen, rejected = score(forward, rows, padding).view(-1, 2).T
        margins = to_device([group.prepared for group in groups], chosen.device, chosen.dtype)
        losses = -logsigmoid(chosen - rejected - margins)
        if centering := self.job.reward.center_rewards_coefficient:
            losses = losses + centering * (chosen + rejected).square()
        metrics = {
            "accuracy": chosen > rejected,
            "margin": chosen - rejected,
            "mean_reward": (chosen + rejected) / 2,
        }
        return LossSums(losses.sum(), {name: values.sum() for name, values in metrics.items()})
