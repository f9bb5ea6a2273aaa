"""Preferences with no reference: ORPO (Hong and others, 2024), SimPO (Meng and others, 2024)."""

import torch
from torch.nn.functional import logsigmoid

from determined_llm.data.tokens.pairs import pair_sides
from determined_llm.forward import Forward
from determined_llm.forward.layout import to_device
from determined_llm.rendering.example import Example
from determined_llm.rendering.records import IGNORE
from determined_llm.training.methods import LossSums, Method, TokenTable, per_sequence
from determined_llm.training.methods.dpo import pair_metrics
from determined_llm.training.steps import Group, Step, count_labelled


class ReferenceFree(Method[float]):
    """The task `dpo` with the loss `orpo` or `simpo`, which compare mean log-probabilities.

    Both losses add the chosen side's cross-entropy, as a mean over the step's chosen tokens. But
    the trainer divides the summed loss by the step's number of pairs. So the summed cross-entropy
    is multiplied by `pairs / tokens`, which `prepare` stores in each group's `prepared`.

    That factor is the `float` in `Method[float]`. `needs_whole_steps` makes validation use
    training's step size, because the factor depends on the step.
    """

    needs_whole_steps = True

    @staticmethod
    def group(example: Example, labelled: int) -> Group[float]:
        """Return a group of two sequences: a pair's chosen side, and its rejected side.

        The stored example holds the prompt with the chosen reply, followed by the prompt with the
        rejected reply. `labelled`, its number of tokens to predict, is unused, since each pair has
        weight 1.
        """
        return Group(pair_sides(example), weight=1)

    @property
    def _is_orpo(self) -> bool:
        return self.job.dpo.loss_type == ["orpo"]

    def _for_cross_entropy(self, chosen: Example) -> Example:
        """Return the chosen side with the labels of its cross-entropy.

        As in TRL, ORPO's cross-entropy also covers the prompt, here without its pictures' tokens.
        SimPO's covers only the reply.
        """
        if not self._is_orpo:
            return chosen
        labels = chosen.input_ids.copy()
        for item in chosen.media:
            labels[item.start : item.end] = IGNORE
        return chosen._replace(labels=labels)

    def prepare(self, step: Step[float]) -> Step[float]:
        """Set each group's `prepared` to the step's pairs divided by its chosen tokens."""
        chosen_sides = [self._for_cross_entropy(group.sequences[0]) for group in step.groups]
        factor = len(step.groups) / sum(map(count_labelled, chosen_sides))
        return step._replace(groups=[group._replace(prepared=factor) for group in step.groups])

    def loss(self, groups: list[Group[float]], forward: Forward) -> LossSums:
        """Return ORPO's or SimPO's loss, summed over the pairs."""
        dpo = self.job.dpo
        sequences = []
        for group in groups:
            chosen, rejected = group.sequences
            sequences += [self._for_cross_entropy(chosen), rejected]
        table = per_sequence(forward, sequences)
        logps = _mean_reply_logps(table, groups)
        # `table.values` holds log-probabilities as `(2 * pairs, tokens, 1)`, padded with zeros. Its
        # rows alternate between chosen and rejected, so `[::2]` takes the chosen sides.
        cross_entropy = -table.values[::2].sum() * groups[0].prepared

        if self._is_orpo:
            # The log odds are log(p / (1 - p)), with p = exp(logps) and 1 - p = -expm1(logps).
            log_odds = logps - (-logps.expm1()).clamp(min=1e-30).log()
            loss = cross_entropy - dpo.beta * logsigmoid(log_odds[:, 0] - log_odds[:, 1]).sum()
        else:
            margin = dpo.beta * (logps[:, 0] - logps[:, 1]) - dpo.simpo_gamma
            # This is a label-smoothed log-sigmoid. With s = `label_smoothing`, it equals (1 - s) *
            # logsigmoid(margin) + s * logsigmoid(-margin).
            smoothed = torch.lerp(logsigmoid(margin), logsigmoid(-margin), dpo.label_smoothing)
            loss = dpo.cpo_alpha * cross_entropy - smoothed.sum()
        metrics = pair_metrics(rewards=dpo.beta * logps, logps=logps)
        return LossSums(loss + table.router_loss * len(groups), metrics)


def _mean_reply_logps(table: TokenTable, groups: list[Group[float]]) -> torch.Tensor:
    """Return each reply's mean log-probability per token, as `(pairs, 2)`.

    Under ORPO, a chosen row of `table` begins with the prompt's tokens, which are skipped here.
    """
    device = table.values.device
    counts = [count_labelled(side) for group in groups for side in group.sequences]
    reply_lengths = to_device(counts, device)
    reply_starts = table.lengths - reply_lengths
    in_reply = torch.arange(table.values.shape[1], device=device) >= reply_starts[:, None]
    return ((table.values[..., 0] * in_reply).sum(1) / reply_lengths).view(-1, 2)
