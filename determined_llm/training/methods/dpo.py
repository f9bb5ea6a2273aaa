"""Direct preference optimization (Rafailov and others, 2023) and TRL's variants of it.

The "reference" is the model that the job began with, and `logps` are log-probabilities. In a
tensor of shape `(pairs, 2)`, the chosen side comes first and the rejected side second.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch.nn.functional import logsigmoid

from determined_llm.config.methods import Dpo
from determined_llm.data.tokens.pairs import pair_sides
from determined_llm.forward import Forward
from determined_llm.forward.heads import log_probabilities
from determined_llm.forward.layout import to_device
from determined_llm.rendering.example import Example
from determined_llm.training.methods import LossSums, Method, per_sequence
from determined_llm.training.steps import Group, Step


class _PairScores(NamedTuple):
    """What one pass finds out about the replies of some pairs. Each tensor is `(pairs, 2)`."""

    logps: torch.Tensor
    """Each reply's log-probability. `ld_alpha` scales tokens past the shorter reply's end."""
    plain_logps: torch.Tensor
    """Each reply's log-probability without `ld_alpha`."""
    log_collisions: torch.Tensor | None
    """For `use_weighting`: `_log_collision_probability`, summed over each reply's tokens."""
    lengths: torch.Tensor
    router_loss: torch.Tensor | float


class DPO(Method[list[float]]):
    """Raises a chosen reply's probability against the rejected one's, relative to the reference.

    `list[float]` is the type of a group's `prepared`, which holds the reference's log-probabilities
    of its two replies.
    """

    @staticmethod
    def group(example: Example, labelled: int) -> Group[list[float]]:
        """Return a group of two sequences: a pair's chosen side, and its rejected side.

        The stored example holds the prompt with the chosen reply, followed by the prompt with the
        rejected reply. `labelled`, its number of tokens to predict, is unused, since each pair has
        weight 1.
        """
        return Group(pair_sides(example), weight=1)

    def prepare(self, step: Step[list[float]]) -> Step[list[float]]:
        """Give each pair its reference scores, which are computed only once in a run."""

        def logps(groups: list[Group], forward: Forward) -> list[list[float]]:
            return self._score(groups, forward).logps.tolist()

        scored = zip(step.groups, self.reference_scores(step, logps), strict=True)
        return step._replace(groups=[group._replace(prepared=each) for group, each in scored])

    def _score(self, groups: list[Group], forward: Forward) -> _PairScores:
        dpo = self.job.dpo
        sequences = [side for group in groups for side in group.sequences]
        statistic = _log_collision_probability if dpo.use_weighting else None
        head = functools.partial(log_probabilities, statistic=statistic)
        table = per_sequence(forward, sequences, head)
        values = table.values.unflatten(0, (-1, 2))  # (pairs, 2, tokens, columns)
        lengths = table.lengths.view(-1, 2)

        token_logps = values[..., 0]
        if dpo.ld_alpha is not None:
            positions = torch.arange(token_logps.shape[2], device=values.device)
            within_shorter_reply = positions < lengths.amin(1)[:, None, None]
            token_logps = torch.where(within_shorter_reply, token_logps, dpo.ld_alpha * token_logps)
        sums = values.sum(2)
        return _PairScores(
            logps=token_logps.sum(2),
            plain_logps=sums[..., 0],
            log_collisions=sums[..., 1] if dpo.use_weighting else None,
            lengths=lengths,
            router_loss=table.router_loss,
        )

    def loss(self, groups: list[Group[list[float]]], forward: Forward) -> LossSums:
        """Return the weighted sum of the losses that `dpo.loss_type` names, over the pairs."""
        dpo = self.job.dpo
        scores = self._score(groups, forward)
        logps = scores.logps
        reference = to_device([group.prepared for group in groups], logps.device, logps.dtype)

        losses = torch.zeros_like(logps[:, 0])
        weights = dpo.loss_weights or [1] * len(dpo.loss_type)
        for name, weight in zip(dpo.loss_type, weights, strict=True):
            # Every pair gets the same term: the mean cross-entropy per token of the micro-batch's
            # chosen replies.
            if name == "sft":
                term = -scores.plain_logps[:, 0].sum() / scores.lengths[:, 0].sum()
            else:
                term = _pair_losses(name, dpo, logps, reference, scores.lengths)
            losses += weight * term
        if scores.log_collisions is not None:  # Weighted preference optimization, equation 2.
            log_weights = (scores.plain_logps - scores.log_collisions) / scores.lengths
            losses = losses * log_weights.sum(1).exp().detach()
        metrics = pair_metrics(rewards=dpo.beta * (logps - reference), logps=logps)
        return LossSums((losses + scores.router_loss).sum(), metrics)


def pair_metrics(rewards: torch.Tensor, logps: torch.Tensor) -> dict[str, torch.Tensor]:
    """Return the metrics of preferences, summed over the pairs. Both inputs are `(pairs, 2)`."""
    chosen, rejected = rewards.T
    metrics = {
        "rewards/chosen": chosen,
        "rewards/rejected": rejected,
        "rewards/accuracies": chosen > rejected,
        "rewards/margins": chosen - rejected,
        "logps/chosen": logps[:, 0],
        "logps/rejected": logps[:, 1],
    }
    return {name: values.sum() for name, values in metrics.items()}


def _log_collision_probability(logps: torch.Tensor) -> torch.Tensor:
    """Return the log of the sum of p² over the vocabulary, from `(tokens, vocabulary)`."""
    return (2 * logps).logsumexp(1)


def _rewards(dpo: Dpo, log_ratios: torch.Tensor) -> torch.Tensor:
    """Return the replies' implicit rewards, from their log-ratios of model to reference.

    For an f-divergence, the reward is `beta` times the derivative of f at the ratio. With the
    default, the reverse KL divergence, that is `beta` times the log-ratio.
    """
    if dpo.f_divergence_type == "js_divergence":
        return dpo.beta * (math.log(2) + logsigmoid(log_ratios))
    powers = {"forward_kl": -1, "alpha_divergence": dpo.f_alpha_divergence_coef - 1}
    power = powers.get(dpo.f_divergence_type, 0)
    if abs(power) < 1e-6:
        return dpo.beta * log_ratios
    return dpo.beta * (power * log_ratios).clamp(max=80).expm1() / power


def _pair_losses(
    name: str, dpo: Dpo, logps: torch.Tensor, reference: torch.Tensor, lengths: torch.Tensor
) -> torch.Tensor:
    """Return the loss `name` for each pair, from tensors of shape `(pairs, 2)`."""
    beta = dpo.beta
    smoothing = dpo.label_smoothing
    rewards = _rewards(dpo, logps - reference)
    if name in ("ipo", "sigmoid_norm"):
        rewards = rewards / lengths
    # The two aot losses compare distributions, so they sort, and pair values of equal rank.
    if name == "aot_unpaired":
        rewards = rewards.sort(0).values
    chosen, rejected = rewards.T
    margin = chosen - rejected
    if name == "aot":
        model_margins = (logps[:, 0] - logps[:, 1]).sort().values
        reference_margins = (reference[:, 0] - reference[:, 1]).sort().values
        margin = beta * (model_margins - reference_margins)
    log_p_chosen = logsigmoid(margin)  # The log-probability that the chosen reply is preferred.
    log_p_rejected = logsigmoid(-margin)
    match name:
        case "sigmoid" | "sigmoid_norm":  # Equation 7 of the paper.
            return -log_p_chosen
        case "aot" | "aot_unpaired":
            return -(1 - smoothing) * log_p_chosen - smoothing * log_p_rejected
        case "robust":
            return (smoothing * log_p_rejected - (1 - smoothing) * log_p_chosen) / (
                1 - 2 * smoothing
            )
        case "udpo":
            odds = smoothing / (1 - smoothing)
            scale = (1 + math.sqrt(odds)) / (1 - math.sqrt(odds))
            return -scale * (
                log_p_chosen.logaddexp(log_p_rejected + math.log(odds)) if odds else log_p_chosen
            )
        case "exo_pair":
            log_target_chosen = math.log1p(-smoothing)
            log_target_rejected = math.log(smoothing)
            return log_p_chosen.exp() * (
                log_p_chosen - log_target_chosen
            ) + log_p_rejected.exp() * (log_p_rejected - log_target_rejected)
        case "hinge":
            return (1 - margin).relu()
        case "ipo":
            return ((margin - 0.5) / beta) ** 2
        case "discopop":
            return torch.lerp(-log_p_chosen, (-margin).exp(), (margin / dpo.discopop_tau).sigmoid())
        case "nca_pair":
            return -logsigmoid(chosen) - (logsigmoid(-chosen) + logsigmoid(-rejected)) / 2
        case "bco_pair":
            return -logsigmoid(chosen) - logsigmoid(-rejected)
        case "sppo_hard":
            return ((chosen - 0.5) ** 2 + (rejected + 0.5) ** 2) / beta**2
        case "apo_zero":
            return (-chosen).sigmoid() + rejected.sigmoid()
        case "apo_down":
            return chosen.sigmoid() + (-margin).sigmoid()
    raise AssertionError(f"the config admits no loss {name}")
