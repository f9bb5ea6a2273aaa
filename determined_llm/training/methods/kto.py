"""KTO (Ethayarajh and others, 2024): learning from single replies that are good or bad."""

import functools
import math
import statistics
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

from determined_llm.config.job import Job
from determined_llm.data.tokens.prepared import PreparedData
from determined_llm.forward import Forward
from determined_llm.forward.heads import entropy, log_probabilities
from determined_llm.forward.layout import to_device
from determined_llm.rendering.example import Example
from determined_llm.rendering.records import IGNORE
from determined_llm.training.methods import LossSums, Method, per_sequence
from determined_llm.training.metrics import Mean
from determined_llm.training.steps import Group, Step


class _LabelledReply(NamedTuple):
    """The per-reply inputs of the loss. `KTO.prepare` fills in `reference` and `baseline`."""

    is_good: bool
    reference: float = 0.0
    """The reply's log-probability under the reference, the model that the job began with."""
    baseline: float = 0.0
    """The step's estimate of the KL divergence from the reference."""


class KTO(Method[_LabelledReply]):
    """Pushes the reward of a good reply above a baseline, and that of a bad reply below it.

    A reply's reward is `beta * (logp - reference logp)`, where the reference is the model that the
    job began with. The baseline is `beta` times the step's estimate of the KL divergence from the
    reference. A good reply's loss is `desirable_weight * sigmoid(baseline - reward)`, and a bad
    reply's is `undesirable_weight * sigmoid(reward - baseline)`.

    `_LabelledReply` is the type of a group's `prepared`. `needs_whole_steps` makes validation use
    training's step size, because the baseline is estimated from all replies of a step.
    """

    needs_whole_steps = True

    @staticmethod
    def data_warning(job: Job, data: PreparedData) -> str | None:
        """Return a warning if one class is missing, or if the weighted classes are unbalanced.

        The ratio is `(good rows * desirable_weight) / (bad rows * undesirable_weight)`. The paper
        recommends 1 to 4/3, and this warns outside 2/3 to 2.
        """
        counts = [source.account["counts"] for source in data.train]
        good = sum(each.get("good", 0) for each in counts)
        bad = sum(each.get("bad", 0) for each in counts)
        if not good or not bad:
            return f"Every row is labelled {'good' if good else 'bad'}. KTO needs some of each."
        good_weight = good * job.kto.desirable_weight
        bad_weight = bad * job.kto.undesirable_weight
        if 2 / 3 <= good_weight / (bad_weight or math.inf) <= 2:
            return None
        even_weight = (job.kto.undesirable_weight or 1) * bad / good
        return (
            f"The classes are unbalanced: {good:,} rows are good, and {bad:,} bad. To even them "
            f"out, set `kto.desirable_weight: {even_weight:.3g}`."
        )

    @staticmethod
    def group(example: Example, labelled: int) -> Group[_LabelledReply]:
        """Return a group of one sequence, with whether its reply is good in `prepared`.

        The stored example holds a prompt with one reply, and the field `is_good`. `labelled`, its
        number of tokens to predict, is unused, since each reply has weight 1.
        """
        is_good = example.row_fields()["is_good"]
        return Group([example], weight=1, prepared=_LabelledReply(bool(is_good)))

    def prepare(self, step: Step[_LabelledReply]) -> Step[_LabelledReply]:
        """Add each reply's reference score and the step's baseline, which is the metric `kl`."""
        references = self.reference_scores(step, _reply_logps)
        baseline = self._baseline(step)
        groups = [
            group._replace(prepared=_LabelledReply(group.prepared.is_good, reference, baseline))
            for group, reference in zip(step.groups, references, strict=True)
        ]
        kl = Mean(total=baseline * len(groups), count=len(groups))
        return step._replace(groups=groups, metrics={"kl": kl})

    def _baseline(self, step: Step) -> float:
        """Estimate the KL divergence from the reference on mismatched prompts and replies.

        Each prompt is paired with the previous row's reply, and the estimate is clamped at 0. It is
        also 0 if the step has a single row, or if `loss_type` is not "kto".
        """
        if self.job.kto.loss_type != "kto" or len(step.groups) == 1:
            return 0.0
        rows = [group.sequences[0] for group in step.groups]
        groups: list[Group[None]] = [
            Group([self._mismatched(prompt_of=row, reply_of=rows[number - 1])], weight=1)
            for number, row in enumerate(rows)
        ]
        mismatched = Step(groups, step.is_training)
        under_model = self.context.map_groups(mismatched, _reply_logps)
        with self.context.reference():
            under_reference = self.context.map_groups(mismatched, _reply_logps)
        return max(statistics.fmean(under_model) - statistics.fmean(under_reference), 0.0)

    def _mismatched(self, *, prompt_of: Example, reply_of: Example) -> Example:
        prompt = prompt_of.input_ids[: np.argmax(prompt_of.labels != IGNORE)]
        room = self.context.max_length - len(prompt)
        reply = reply_of.input_ids[reply_of.labels != IGNORE][:room]
        labels = np.append(np.full_like(prompt, IGNORE), reply)
        media = tuple(item for item in prompt_of.media if item.end <= len(prompt))
        return prompt_of._replace(input_ids=np.append(prompt, reply), labels=labels, media=media)

    def loss(self, groups: list[Group[_LabelledReply]], forward: Forward) -> LossSums:
        """Return KTO's loss, summed over the replies. Its metrics are means for each label."""
        kto = self.job.kto
        head = functools.partial(log_probabilities, statistic=entropy)
        table = per_sequence(forward, [group.sequences[0] for group in groups], head)
        logps, entropies = table.values.sum(1).T
        known = to_device([group.prepared for group in groups], logps.device, logps.dtype)
        is_good, reference, baseline = known.T  # `is_good` is 1.0 or 0.0.

        rewards = kto.beta * (logps - reference)
        signs = 2 * is_good - 1
        gains = (rewards - kto.beta * baseline) * signs
        weights = torch.where(is_good > 0, kto.desirable_weight, kto.undesirable_weight)
        losses = weights * (-gains).sigmoid() + table.router_loss

        metrics = {"entropy": Mean(entropies.sum(), table.lengths.sum())}
        for side, members in {"chosen": is_good, "rejected": 1 - is_good}.items():
            metrics[f"rewards/{side}"] = Mean(rewards @ members, members.sum())
            metrics[f"logps/{side}"] = Mean(logps @ members, members.sum())
        return LossSums(losses.sum(), metrics)

    def derived_metrics(self, means: Mapping[str, float], *, is_training: bool) -> dict[str, float]:
        """Return `rewards/margins`: the good replies' mean reward minus the bad replies'.

        In training it is reported only if both classes occurred. In validation it is always
        reported, because a hyperparameter search may rank by it, and a missing class counts as 0.
        """
        has_both = "rewards/chosen" in means and "rewards/rejected" in means
        if is_training and not has_both:
            return {}
        margin = means.get("rewards/chosen", 0) - means.get("rewards/rejected", 0)
        return {"rewards/margins": margin}


def _reply_logps(groups: list[Group], forward: Forward) -> list[float]:
    """Return the log-probability of each group's reply."""
    table = per_sequence(forward, [group.sequences[0] for group in groups])
    return table.values.sum((1, 2)).tolist()
