"""What the paged decoder can do for a model besides plain text, each tested on first use.

A row is one sequence in the batch. A row that needs something which fails its test runs alone, or
is recomputed, and `optimizations` says why.
"""

import functools

from transformers import PreTrainedModel

from determined_llm.inference.engines import Optimization
from determined_llm.inference.engines.local import probe


class Abilities:
    """Runs the later probes of a decoder, and adds their verdicts to `proved.optimizations`.

    With `in_step`, all ranks must read the same attributes in the same order.
    """

    def __init__(self, proved: probe.Proved, model: PreTrainedModel, in_step: bool) -> None:
        self._paged = proved.decoder
        self._optimizations = proved.optimizations
        self._model = model
        self._in_step = in_step

    @functools.cached_property
    def _why_no_branches(self) -> str | None:
        """Return why several tokens cannot follow a cached row in one pass, or None if they can."""
        if self._paged and self._paged.mixers:
            return probe.why_no_trees(self._paged, self._model, self._in_step)
        return self._optimizations["decoding"].why_slower

    @functools.cached_property
    def scores_trees(self) -> bool:
        """Return whether one pass can score many choices."""
        taken = "one by one" if self._why_no_branches else "in one pass"
        self._optimizations["choices"] = Optimization(taken, self._why_no_branches)
        return not self._why_no_branches

    @functools.cached_property
    def holds_rows(self) -> bool:
        """Return whether a later turn can go on from the cache of an earlier one."""
        taken = "recomputed" if self._why_no_branches else "cached"
        self._optimizations["earlier_turns"] = Optimization(taken, self._why_no_branches)
        return not self._why_no_branches

    @functools.cached_property
    def batches_pictures(self) -> bool:
        """Return whether rows with pictures can run in a batch.

        Raises UserError if the model cannot be given pictures at all.
        """
        reason = probe.why_no_pictures(self._paged, self._model, self._in_step)
        taken = "row by row" if reason else "paged"
        self._optimizations["decoding_pictures"] = Optimization(taken, reason)
        return not reason
