"""Direct preference optimization (Rafailov and others, 2023), and its variants, by TRL's names."""

import functools
import math

import numpy as np
import torch
import xxhash
from torch.nn.functional import logsigmoid
from torch.nn.utils.rnn import pad_sequence

from determined_llm.config.job import Job
from determined_llm.config.method_settings import Dpo
from determined_llm.data.encoding import IGNORE, Example, split_pair
from determined_llm.forward import Forward
from determined_llm.forward.heads import log_probabilities
from determined_llm.forward.layout import to_device
from determined_llm.training.methods import LossSums, Method
from determined_llm.training.steps import Group, Step
from determined_llm.training.trainer import StepTrainer


class DPO(Method):
    """The reference is this very model on its first weights, and scores each pair only once."""

    def __init__(self, job: Job, trainer: StepTrainer) -> None:
        super().__init__(job, trainer)
        trained = (weight for weight in trainer.model.parameters() if weight.requires_grad)
        self._first_weights = {w: trainer.parallelism.stored(w).detach().clone() for w in trained}
        for module in trainer.model.modules() if job.dpo.disable_dropout else ():
            for name, value in vars(module).items():  # Attention keeps its rate as a number.
                is_rate = "drop" in name or (name == "p" and isinstance(module, torch.nn.Dropout))
                if is_rate and isinstance(value, float):
                    setattr(module, name, 0.0)

    @staticmethod
    def group(example: Example, labelled: int) -> Group:
        prompt, chosen, _ = split_pair(example)
        halves = (np.split(array, [len(prompt) + len(chosen)]) for array in example)
        return Group(list(map(Example, *halves)), weight=1)

    def prepare(self, step: Step) -> Step:
        keys = [_key(group, step.is_training) for group in step.groups]
        if new := [(k, g) for k, g in zip(keys, step.groups, strict=True) if k not in self.state]:
            with self.trainer.parallelism.swap_weights(self.trainer, self._first_weights):
                scores = self.trainer.map_groups(
                    step._replace(groups=[group for _, group in new]),
                    lambda groups, forward: self._score(groups, forward)[0].tolist(),
                )
            self.state.update(zip((key for key, _ in new), scores, strict=True))
        known = (g._replace(prepared=self.state[k]) for k, g in zip(keys, step.groups, strict=True))
        return step._replace(groups=list(known))

    def _score(self, groups: list[Group], forward: Forward) -> tuple[torch.Tensor, ...]:
        """Each reply's log-probability, its tokens' values and its length, and the router loss.

        The first two dimensions are the pair and the side, of which chosen comes first.
        """
        dpo, sequences = self.job.dpo, [side for group in groups for side in group.sequences]
        head = functools.partial(log_probabilities, collisions=dpo.use_weighting)
        values, router_loss = forward(sequences, head)
        counts = [int((side.labels[1:] != IGNORE).sum()) for side in sequences]
        tokens = pad_sequence(list(values.split(counts)), batch_first=True).unflatten(0, (-1, 2))
        lengths = to_device(counts, values.device).view(-1, 2)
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
        metrics = {
            "rewards/chosen": chosen,
            "rewards/rejected": rejected,
            "rewards/accuracies": chosen > rejected,
            "rewards/margins": chosen - rejected,
            "logps/chosen": logps[:, 0],
            "logps/rejected": logps[:, 1],
        }
        return LossSums((losses + router_loss).sum(), {k: v.sum() for k, v in metrics.items()})


def _key(group: Group, is_training: bool) -> int:
    """Validation keeps its own scores, as its other batches would round a tie into a preference."""
    content = b"".join(array.tobytes() for side in group.sequences for array in side)
    return xxhash.xxh3_64_intdigest(content, seed=is_training)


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
