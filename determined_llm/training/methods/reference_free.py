"""Preferences with no reference: ORPO (Hong and others, 2024), SimPO (Meng and others, 2024)."""

import torch
from torch.nn.functional import logsigmoid

from determined_llm.data.tokens.encoding import pair_sides
from determined_llm.forward import Forward
from determined_llm.forward.layout import to_device
from determined_llm.rendering.example import Example
from determined_llm.training.methods import LossSums, Method, per_sequence
from determined_llm.training.methods.dpo import pair_metrics
from determined_llm.training.steps import Group, Step, count_labelled


class ReferenceFree(Method):
    shares_prompts = needs_whole_steps = True

    @staticmethod
    def group(example: Example, labelled: int) -> Group:
        return Group(pair_sides(example), weight=1)

    def _learned(self, chosen: Example) -> Example:
        """As in TRL, ORPO's cross-entropy covers the prompt too."""
        is_orpo = self.job.dpo.loss_type == ["orpo"]
        return chosen._replace(labels=chosen.input_ids) if is_orpo else chosen

    def prepare(self, step: Step) -> Step:
        """The cross-entropy is a mean over the whole step's tokens, and the rest over its pairs."""
        tokens = sum(count_labelled(self._learned(group.sequences[0])) for group in step.groups)
        share = len(step.groups) / tokens
        return step._replace(groups=[group._replace(prepared=share) for group in step.groups])

    def loss(self, groups: list[Group], forward: Forward) -> LossSums:
        dpo, pairs = self.job.dpo, [group.sequences for group in groups]
        sequences = [side for chosen, other in pairs for side in (self._learned(chosen), other)]
        values, lengths, router_loss = per_sequence(forward, sequences)
        replies = to_device(
            [count_labelled(side) for pair in pairs for side in pair], values.device
        )
        in_reply = (
            torch.arange(values.shape[1], device=values.device) >= (lengths - replies)[:, None]
        )
        logps = ((values[..., 0] * in_reply).sum(1) / replies).view(-1, 2)
        cross_entropy = -values[::2].sum() * groups[0].prepared  # type: ignore[operator]
        if dpo.loss_type == ["orpo"]:
            odds = logps - (-logps.expm1()).clamp(min=1e-30).log()
            loss = cross_entropy - dpo.beta * logsigmoid(odds[:, 0] - odds[:, 1]).sum()
        else:
            margin = dpo.beta * (logps[:, 0] - logps[:, 1]) - dpo.simpo_gamma
            wins = torch.lerp(logsigmoid(margin), logsigmoid(-margin), dpo.label_smoothing)
            loss = dpo.cpo_alpha * cross_entropy - wins.sum()
        chosen, rejected = dpo.beta * logps.T
        return LossSums(loss + router_loss * len(groups), pair_metrics(chosen, rejected, logps))
