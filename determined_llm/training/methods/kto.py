"""KTO (Ethayarajh and others, 2024): learning from single replies that are good or bad."""

import functools
import json
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np
import torch

from determined_llm.config.method_settings import Kto
from determined_llm.data.tokens.encoding import IGNORE
from determined_llm.data.tokens.prepared import NamedPart
from determined_llm.forward import Forward
from determined_llm.forward.heads import entropy, log_probabilities
from determined_llm.forward.layout import to_device
from determined_llm.inference.model import InferenceModel
from determined_llm.rendering.example import Example
from determined_llm.training.methods import LossSums, Method, per_sequence
from determined_llm.training.steps import Group, Step


class _Known(NamedTuple):
    is_good: bool
    reference: float
    baseline: float


class KTO(Method):
    needs_whole_steps = True

    def open(self, model: InferenceModel, max_length: int) -> None:
        self.max_length = max_length

    @staticmethod
    def group(example: Example, labelled: int) -> Group:
        return Group([example], weight=1, prepared=json.loads(str(example.fields))["is_good"])

    def prepare(self, step: Step) -> Step:
        references, baseline = self.remembered(step, _scores), self._baseline(step)
        groups = [
            group._replace(prepared=_Known(bool(group.prepared), cast(float, reference), baseline))
            for group, reference in zip(step.groups, references, strict=True)
        ]
        return step._replace(groups=groups, sums={"kl": baseline * len(groups)})

    def _baseline(self, step: Step) -> float:
        """The KL divergence from the reference, on each prompt with the reply of the row before."""
        if self.job.kto.loss_type != "kto" or len(step.groups) == 1:
            return 0.0
        rows = [group.sequences[0] for group in step.groups]
        crossed = [Group([self._crossed(row, rows[n - 1])], 1) for n, row in enumerate(rows)]
        own = self.trainer.map_groups(step._replace(groups=crossed), _scores)
        references = self.by_reference(crossed, step.is_training, _scores)
        return max(statistics.fmean(own) - statistics.fmean(references), 0.0)

    def _crossed(self, asking: Example, answering: Example) -> Example:
        prompt = asking.input_ids[: np.argmax(asking.labels != IGNORE)]
        reply = answering.input_ids[answering.labels != IGNORE][: self.max_length - len(prompt)]
        return Example(np.append(prompt, reply), np.append(np.full_like(prompt, IGNORE), reply))

    def loss(self, groups: list[Group], forward: Forward) -> LossSums:
        kto, head = self.job.kto, functools.partial(log_probabilities, statistic=entropy)
        values, lengths, router_loss = per_sequence(forward, [g.sequences[0] for g in groups], head)
        logps, entropies = values.sum(1).T
        good, reference, baseline = to_device(
            [g.prepared for g in groups], logps.device, logps.dtype
        ).T
        rewards = kto.beta * (logps - reference)
        gains = (rewards - kto.beta * baseline) * (2 * good - 1)
        weights = torch.where(good > 0, kto.desirable_weight, kto.undesirable_weight)
        sums = {"entropy": entropies.sum(), "tokens": lengths.sum()}
        for side, members in {"chosen": good, "rejected": 1 - good}.items():
            sums |= {side: members.sum(), f"rewards/{side}": rewards @ members}
            sums |= {f"logps/{side}": logps @ members}
        return LossSums((weights * (-gains).sigmoid() + router_loss).sum(), sums)

    def means(self, sums: Mapping[str, float], weight: float) -> dict[str, float]:
        means = {name: sums[name] / weight for name in ("loss", "kl") if name in sums}
        means["entropy"] = sums["entropy"] / sums["tokens"]
        for side in filter(sums.get, ("chosen", "rejected")):
            means |= {
                f"{kind}/{side}": sums[f"{kind}/{side}"] / sums[side]
                for kind in ("rewards", "logps")
            }
        if (sums["chosen"] and sums["rejected"]) or "loss" in sums:  # A search may rank by it.
            chosen, rejected = (means.get(f"rewards/{side}", 0) for side in ("chosen", "rejected"))
            means["rewards/margins"] = chosen - rejected
        return means


def _scores(groups: list[Group], forward: Forward) -> list:
    return per_sequence(forward, [group.sequences[0] for group in groups])[0].sum((1, 2)).tolist()


def imbalance(kto: Kto, sources: Sequence[NamedPart]) -> str | None:
    """The paper wants the good rows to weigh 1 to 4/3 as much as the bad. This allows more."""
    counts = [source.account["counts"] for source in sources]
    good, bad = (sum(each.get(kind, 0) for each in counts) for kind in ("good", "bad"))
    if not good or not bad:
        return f"Every row is labelled {'good' if good else 'bad'}. KTO needs some of each."
    if 2 / 3 <= good * kto.desirable_weight / (bad * kto.undesirable_weight or math.inf) <= 2:
        return None
    weight = (kto.undesirable_weight or 1) * bad / good
    return (
        f"The classes are unbalanced: {good:,} rows are good, and {bad:,} bad. To even them out, "
        f"set `kto.desirable_weight: {weight:.3g}`."
    )
