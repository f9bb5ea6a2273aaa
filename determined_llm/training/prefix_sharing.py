"""Decides whether training computes shared prefixes once, and records what the passes did.

`flat_proof.share_prefixes` has already tested the model in eval mode. Training adds one condition.
Dropout and other noise must be drawn for each example, which a shared prefix would prevent.
"""

import warnings
from collections.abc import Callable

import torch

from determined_llm.forward.flat import FlatForward, max_reuse_of
from determined_llm.forward.flat_proof import probe_examples
from determined_llm.forward.heads import all_logits
from determined_llm.forward.prefixes import shared_prefixes
from determined_llm.rendering.example import Example
from determined_llm.training.micro_batches import StepRunner
from determined_llm.training.steps import Group, Step

_CHOICE = "shared_prompts"  # The key in `run.json`.


class PrefixSharing:
    """Sets a runner up for shared prefixes, and notes in `run.json` whether training shared any.

    All ranks must build it together, with the model's dropout rates as they will be in training.

    Args:
        note: Records a choice as `note(name, value, reason for a fallback)`.
        has_noise: Whether NEFTune adds noise to the embeddings in training.
        may_regroup: Whether the loss is the same for any division of a step into micro-batches.
    """

    def __init__(
        self,
        runner: StepRunner,
        note: Callable[[str, object, str | None], None],
        *,
        has_noise: bool,
        may_regroup: bool,
    ) -> None:
        forward = runner.forward
        self._note = note
        self._flat = forward if isinstance(forward, FlatForward) else None
        self._why_unshared = self._flat.why_unshared if self._flat else None
        self._is_noted = False
        self._skipped: list[Example] = []
        note(_CHOICE, False, None)
        flat = self._flat
        if flat is None or not flat.shares_prefixes:
            return

        if has_noise or _draws_random_numbers(flat):
            flat.shares_in_training = False
            self._why_unshared = "dropout or other noise differs from example to example"
        max_reuse = max_reuse_of(flat)
        if may_regroup:
            runner.validation_split = runner.validation_split._replace(max_reuse=max_reuse)
        if may_regroup and flat.shares_in_training:
            runner.training_split = runner.training_split._replace(max_reuse=max_reuse)

    def begin_step(self, step: Step) -> None:
        """Forget the last step's passes. Note a fallback once a step has something to share."""
        self._skipped = []
        if self._why_unshared and not self._is_noted:
            sequences = [each for group in step.groups for each in group.sequences]
            if shared_prefixes(sequences):
                self._note(_CHOICE, False, self._why_unshared)
                self._is_noted = True

    def count_pass(self) -> None:
        """Add the prefixes that the model's last pass skipped."""
        if self._flat:
            self._skipped += self._flat.skipped
        if self._skipped and not self._is_noted:
            self._note(_CHOICE, True, None)
            self._is_noted = True

    @property
    def skipped(self) -> Step:
        """The prefixes that this rank skipped in the last step, as a step of their own."""
        return Step([Group(self._skipped, weight=0)], is_training=True)


@torch.no_grad()
def _draws_random_numbers(flat: FlatForward) -> bool:
    """Return whether a pass in training mode advances a random generator.

    Comparing two passes would miss the dropout of a new LoRA adapter, whose output is still zero.
    """
    model = flat.model
    device = flat.device

    def generator_states() -> list[torch.Tensor]:
        states = [torch.get_rng_state()]
        if device.type != "cpu":
            states.append(torch.get_device_module(device).get_rng_state(device))
        return states

    was_training = model.training
    before = generator_states()
    # Activation checkpointing warns of a training pass without gradients. This one pass is not
    # worth compiling the blocks again.
    with warnings.catch_warnings(action="ignore"), torch.compiler.set_stance("force_eager"):
        model.train()
        flat(probe_examples(model, (2,)), all_logits)
        model.train(was_training)
    return not all(map(torch.equal, before, generator_states()))
