"""Direct preference optimization (Rafailov and others, 2023), and its variants, by TRL's names."""

import functools
import math

import torch
from torch.nn.functional import logsigmoid

from determined_llm.config.method_settings import Dpo
from determined_llm.data.tokens.encoding import pair_sides
from determined_llm.forward import Forward
from determined_llm.forward.heads import log_probabilities
from determined_llm.forward.layout import to_device
from determined_llm.rendering.example import Example
from determined_llm.training.methods import LossSums, Method, per_sequence
from determined_llm.training.steps import Group, Step


class DPO(Method):
    shares_prompts = True

    @staticmethod
    def group(example: Example, labelled: int) -> Group:
        return Group(pair_sides(example), weight=1)

    def prepare(self, step: Step) -> Step:
        scores = self.remembered(step, lambda *batch: self._score(*batch)[0].tolist())
        known = zip(step.groups, scores, strict=True)
        return step._replace(groups=[group._replace(prepared=each) for group, each in known])

    def _score(self, groups: list[Group], forward: Forward) -> tuple[torch.Tensor, ...]:
        """Each reply's log-probability, its tokens' values and its length, and the router loss.

        The first two dimensions are the pair and the side, of which chosen comes first.
        """
        dpo, sequences = self.job.dpo, [side for group in groups for side in group.sequences]
        statistic = _collisions if dpo.use_weighting else None
        head = functools.partial(log_probabilities, statistic=statistic)
        values, lengths, router_loss = per_sequence(forward, sequences, head)
        tokens, lengths = values.unflatten(0, (-1, 2)), lengths.view(-1, 2)
        logps = tokens[..., 0]
        if dpo.ld_alpha is not None:
            places = torch.arange(logps.shape[2], device=values.device)
            is_shared = places < lengths.amin(1)[:, None, None]
            logps = torch.where(is_shared, logps, dpo.ld_alpha * logps)
        return logps.sum(2), tokens.sum(2), lengths, torch.as_tensor(router_loss)

    def loss(self, groups: list[Group], forward: Forward) -> LossSums:
        dpo = self.job.dpo
        logps, sums, lengths, router_loss = self._score(groups, forward)
        reference = to_device([group.prepared for group in groups], logps.device, logps.dtype)
        cross_entropy = -sums[:, 0, 0].sum() / lengths[:, 0].sum()
        losses = torch.zeros_like(logps[:, 0])
        weights = dpo.loss_weights or [1] * len(dpo.loss_type)
        for name, weight in zip(dpo.loss_type, weights, strict=True):
            each = cross_entropy if name == "sft" else _loss(name, dpo, logps, reference, lengths)
            losses += weight * each
        if dpo.use_weighting:  # Weighted preference optimization.
            losses = losses * ((sums[..., 0] - sums[..., 1]) / lengths).sum(1).exp().detach()
        chosen, rejected = (dpo.beta * (logps - reference)).T
        return LossSums((losses + router_loss).sum(), pair_metrics(chosen, rejected, logps))


def pair_metrics(
    chosen: torch.Tensor, rejected: torch.Tensor, logps: torch.Tensor
) -> dict[str, torch.Tensor]:
    """From the two sides' rewards."""
    metrics = {
        "rewards/chosen": chosen,
        "rewards/rejected": rejected,
        "rewards/accuracies": chosen > rejected,
        "rewards/margins": chosen - rejected,
        "logps/chosen": logps[:, 0],
        "logps/rejected": logps[:, 1],
    }
    return {name: values.sum() for name, values in metrics.items()}


def _collisions(scores: torch.Tensor) -> torch.Tensor:
    """The log of the sum of p²."""
    return (2 * scores).logsumexp(1)


def _rewards(dpo: Dpo, log_ratios: torch.Tensor) -> torch.Tensor:
    """Beta times the derivative of the divergence's generator."""
    if dpo.f_divergence_type == "js_divergence":
        return dpo.beta * (math.log(2) + logsigmoid(log_ratios))
    powers = {"forward_kl": -1, "alpha_divergence": dpo.f_alpha_divergence_coef - 1}
    if abs(power := powers.get(dpo.f_divergence_type, 0)) < 1e-6:
        return dpo.beta * log_ratios
    return dpo.beta * (power * log_ratios).clamp(max=80).expm1() / power


def _loss(
    name: str, dpo: Dpo, logps: torch.Tensor, reference: torch.Tensor, lengths: torch.Tensor
) -> torch.Tensor:
    """One for each pair, from arguments of shape `(pairs, 2)`."""
    beta, noise = dpo.beta, dpo.label_smoothing
    rewards = _rewards(dpo, logps - reference)
    if name in ("ipo", "sigmoid_norm"):
        rewards = rewards / lengths
    # The aot losses compare distributions, so they pair values of equal rank.
    chosen, rejected = (rewards.sort(0).values if name == "aot_unpaired" else rewards).T
    margin = chosen - rejected
    if name == "aot":
        ours, theirs = ((x[:, 0] - x[:, 1]).sort().values for x in (logps, reference))
        margin = beta * (ours - theirs)
    wins, loses = logsigmoid(margin), logsigmoid(-margin)
    match name:
        case "sigmoid" | "sigmoid_norm":  # Equation 7 of the paper.
            return -wins
        case "aot" | "aot_unpaired":
            return -(1 - noise) * wins - noise * loses
        case "robust":
            return (noise * loses - (1 - noise) * wins) / (1 - 2 * noise)
        case "udpo":
            odds = noise / (1 - noise)
            scale = (1 + math.sqrt(odds)) / (1 - math.sqrt(odds))
            return -scale * (wins.logaddexp(loses + math.log(odds)) if odds else wins)
        case "exo_pair":
            to_win, to_lose = math.log1p(-noise), math.log(noise)
            return wins.exp() * (wins - to_win) + loses.exp() * (loses - to_lose)
        case "hinge":
            return (1 - margin).relu()
        case "ipo":
            return ((margin - 0.5) / beta) ** 2
        case "discopop":
            return torch.lerp(-wins, (-margin).exp(), (margin / dpo.discopop_tau).sigmoid())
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
