"""The forward pass of a model that scores sequences outside training, as perplexity does."""

from collections.abc import Sequence

import torch

from determined_llm.forward import Forward
from determined_llm.forward.attention import choose_kernels
from determined_llm.forward.flat import FlatForward
from determined_llm.forward.flat_proof import make_flat, share_prefixes
from determined_llm.forward.heads import Head
from determined_llm.forward.padded import PaddedForward
from determined_llm.inference.model import InferenceModel
from determined_llm.rendering.example import Example


def open_scoring_pass(model: InferenceModel, max_length: int) -> tuple[Forward, str | None]:
    """Return the flat pass with shared prefixes if it is proved, and else the padded pass.

    The second value is the reason if the flat pass failed its proof. The model can still generate
    afterwards. If it `runs_in_step`, all ranks must call this function.
    """
    weights = model.weights
    plan = model.plan
    together = model.runs_in_step
    padded = PaddedForward(weights, weights.device)
    if plan.padding not in (None, "none"):
        return padded, None
    verdict = make_flat(weights, max_length, together=together)
    if verdict.reason:
        return padded, verdict.reason
    # FlexAttention would take longer to compile than most jobs take to score.
    kernels = [name for name in plan.attention_kernels if name != "flex"]
    choose_kernels(weights, verdict.layers, kernels, weights.dtype, together)
    flat = _ObservedForward(weights, weights.device)
    share_prefixes(flat, together)
    model.note_optimization("shared_prompts", False, flat.why_unshared)
    flat.to_tell = model
    return flat, None


class _ObservedForward(FlatForward):
    """A flat pass that notes in `run.json` when it first skips a shared prefix."""

    to_tell: InferenceModel | None = None

    def __call__(
        self, sequences: Sequence[Example], head: Head
    ) -> tuple[torch.Tensor, torch.Tensor | float]:
        result = super().__call__(sequences, head)
        if self.skipped and self.to_tell:
            self.to_tell.note_optimization("shared_prompts", True, None)
            self.to_tell = None
        return result
