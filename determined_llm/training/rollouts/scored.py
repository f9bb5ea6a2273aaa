"""A trajectory with its advantage, and how such trajectories are packed and stored."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from determined_llm.rendering.example import Example
from determined_llm.rendering.records import IGNORE
from determined_llm.training.metrics import Mean
from determined_llm.training.steps import Group, count_labelled

# In a checkpoint, a metric is two numbers under keys with these endings.
_TOTAL = " logged"
_COUNT = " count"


class ScoredTrajectory(NamedTuple):
    """One sampled answer, of one or more turns, with all that a policy loss needs of it."""

    prompt: int
    """The index of its prompt among the step's prompts."""
    examples: list[Example]
    """Its sequences, whose labels mark the sampled tokens. A single turn has one."""
    advantage: float
    """Its reward minus the mean reward of its prompt's answers, after any scaling."""
    is_masked: bool
    """Whether it is excluded from the loss because it was truncated."""
    old_logps: list[float] | None = None
    """Each sampled token's log-probability at sampling, if several steps learn from it."""
    reference_logps: list[float] | None = None
    """Each sampled token's log-probability under the model that the job began with."""
    weight: int = 0
    """What it adds to the divisor of the step's loss. The method sets it before calling `pack`."""

    @property
    def sampled_tokens(self) -> int:
        """The number of tokens that the model sampled, in all turns."""
        return sum(map(count_labelled, self.examples))


TrajectoryGroup = Group[list[ScoredTrajectory]]
"""Trajectories that share a micro-batch. Its sequences are their examples, in order."""


def pack(trajectories: Sequence[ScoredTrajectory], max_tokens: int) -> list[TrajectoryGroup]:
    """Return the trajectories as groups, in order.

    Consecutive single-example trajectories with the same prompt join one group of up to
    `max_tokens` tokens, counting the prompt once, so that a forward pass computes their prompt
    once. A trajectory is never divided, even if it exceeds `max_tokens`.
    """
    groups: list[TrajectoryGroup] = []
    for trajectory in trajectories:
        if groups and _shares_prompt(groups[-1].prepared[0], trajectory):
            joined = _joined(groups[-1], trajectory)
            if joined.length <= max_tokens:
                groups[-1] = joined
                continue
        groups.append(Group(trajectory.examples, trajectory.weight, prepared=[trajectory]))
    return groups


def _shares_prompt(first: ScoredTrajectory, second: ScoredTrajectory) -> bool:
    """Return whether both answer the same prompt and each consists of a single example.

    A trajectory with several examples is never grouped, since its later ones may differ in prefix.
    The tokens are compared too, since an environment may add its own text to each prompt.
    """
    if first.prompt != second.prompt or not len(first.examples) == len(second.examples) == 1:
        return False
    return np.array_equal(_prompt_of(first.examples[0]), _prompt_of(second.examples[0]))


def _prompt_of(example: Example) -> np.ndarray:
    """Return the tokens before the first sampled one."""
    return example.input_ids[: np.argmax(example.labels != IGNORE)]


def _joined(group: TrajectoryGroup, trajectory: ScoredTrajectory) -> TrajectoryGroup:
    (example,) = trajectory.examples
    return Group(
        sequences=[*group.sequences, example],
        weight=group.weight + trajectory.weight,
        prepared=[*group.prepared, trajectory],
        shared=group.shared + len(_prompt_of(example)),
    )


def trajectories_in(groups: Sequence[TrajectoryGroup]) -> list[ScoredTrajectory]:
    """Return the trajectories of these groups, in order."""
    return [trajectory for group in groups for trajectory in group.prepared]


class ScoredStep(NamedTuple):
    """A step's trajectories and their metrics. Checkpoints keep it while steps reuse it."""

    trajectories: list[ScoredTrajectory]
    metrics: dict[str, Mean]

    def stored(self, prompts: Sequence[Example]) -> tuple[list[tuple], dict[str, float]]:
        """Serialize the step to plain values that `torch.load` accepts. `restored` reverses it.

        A single-turn trajectory is stored without its prompt, so `restored` needs the same
        `prompts`.
        """
        entries = [_store(each, prompts[each.prompt]) for each in self.trajectories]
        sums = {}
        for name, mean in self.metrics.items():
            sums[name + _TOTAL] = float(mean.total)
            sums[name + _TOTAL + _COUNT] = float(mean.count)
        return entries, sums

    @classmethod
    def restored(
        cls, stored: tuple[list[tuple], dict[str, float]], prompts: Sequence[Example]
    ) -> "ScoredStep":
        """Rebuild a step from the result of the method `stored` and the same `prompts`."""
        entries, sums = stored
        metrics = {
            key.removesuffix(_TOTAL): Mean(total, sums[key + _COUNT])
            for key, total in sums.items()
            if not key.endswith(_COUNT)
        }
        return cls([_restore(entry, prompts) for entry in entries], metrics)


def _store(trajectory: ScoredTrajectory, prompt: Example) -> tuple:
    """Return `(prompt index, reply, advantage, is_masked, old_logps, reference_logps, ...)`.

    If the trajectory is not a single reply to `prompt` as it is stored, `reply` is None, and each
    example follows as `(input_ids, labels)`. With pictures, it also has the first token of each,
    since tools or an environment's text may have moved them.
    """
    reply = trajectory.examples[0].input_ids[len(prompt.input_ids) :]
    is_single_reply = (
        len(trajectory.examples) == 1
        and len(reply) == trajectory.sampled_tokens
        and np.array_equal(_prompt_of(trajectory.examples[0]), prompt.input_ids)
    )
    entry: list[object] = [
        trajectory.prompt,
        reply.tolist() if is_single_reply else None,
        trajectory.advantage,
        trajectory.is_masked,
        trajectory.old_logps,
        trajectory.reference_logps,
    ]
    if not is_single_reply:
        for each in trajectory.examples:
            starts = [item.start for item in each.media]
            entry.append((each.input_ids.tolist(), each.labels.tolist(), *starts))
    return tuple(entry)


def _restore(entry: tuple[Any, ...], prompts: Sequence[Example]) -> ScoredTrajectory:
    place, reply, advantage, is_masked, old_logps, reference_logps, *sequences = entry
    prompt = prompts[place]
    if not sequences:
        starts = [item.start for item in prompt.media]
        sequences = [(np.append(prompt.input_ids, reply), np.append(prompt.labels, reply), *starts)]
    examples = []
    for input_ids, labels, *starts in sequences:
        places = zip(prompt.media, starts, strict=True)
        media = tuple(item.moved(start - item.start) for item, start in places)
        examples.append(Example(np.array(input_ids), np.array(labels), prompt.fields, media))
    return ScoredTrajectory(place, examples, advantage, is_masked, old_logps, reference_logps)
