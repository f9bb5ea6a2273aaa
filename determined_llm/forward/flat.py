"""The flat pass: a micro-batch's sequences are concatenated into one row, without padding.

`FlatForward` builds a `FlatBatch` and calls the model with it, through any wrapper such as DDP.
Inside the wrapper, `FlatPass` runs the model's own code up to the output layer, and runs the head
in place of that layer. A head is a function from hidden states to a loss or to per-token values.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from transformers import PreTrainedModel

from determined_llm.forward import Forward
from determined_llm.forward.attention import max_reuse_of_attention, placeholder_mask
from determined_llm.forward.heads import DistinctTargets, Head, LogitChange, OutputLayer, chunk_rows
from determined_llm.forward.layout import Layout, forget_layout, take, to_device
from determined_llm.forward.padded import PaddedForward
from determined_llm.forward.prefixes import SharedPrefix, shared_prefixes
from determined_llm.forward.sequence import SequenceGroup
from determined_llm.forward.vision import PictureTokens, vision_of
from determined_llm.models.forwards import replace_forwards, replacing_forwards
from determined_llm.models.loading import causal_lm_of, output_layer_of
from determined_llm.models.merging import innermost
from determined_llm.models.token_rows import rows_of
from determined_llm.models.traits import mixers_of
from determined_llm.rendering.example import Example
from determined_llm.rendering.records import IGNORE


@dataclasses.dataclass
class FlatForward:
    """A `Forward` without padding, for a model that `flat_proof.make_flat` has changed."""

    model: torch.nn.Module
    device: torch.device
    router_weight: float = 0.0
    """The coefficient of a mixture of experts' load-balancing (router) loss."""
    group: SequenceGroup | None = None
    """The ranks that share each row, under sequence parallelism."""
    fused_loss: Callable | None = None
    """The compiled `heads.softmax_loss`. `compiling.fuse_loss` sets it if its check passes."""
    shares_prefixes: bool = False
    """Whether a prefix that several sequences share, such as a prompt, is computed once."""
    why_unshared: str | None = None
    """The reason why `flat_proof.share_prefixes` left `shares_prefixes` off."""
    shares_in_training: bool = True
    """Whether `shares_prefixes` also holds in training mode, which dropout rules out."""
    takes_pictures: bool = False
    """Whether `picture_proof.prove_pictures` has passed. If not, a pass with a picture pads."""
    skipped: Sequence[Example] = ()
    """The prefixes that the last pass did not compute again."""

    def __call__(
        self, sequences: Sequence[Example], head: Head
    ) -> tuple[torch.Tensor, torch.Tensor | float]:
        """Return the head's result for all labelled tokens, and the weighted router loss."""
        if not self.takes_pictures and any(example.media for example in sequences):
            self.skipped = ()
            return PaddedForward(self.model, self.device, self.router_weight)(sequences, head)
        may_share = self.shares_in_training or not self.model.training
        batch = FlatBatch(
            sequences,
            head,
            self.device,
            group=self.group,
            with_router_loss=bool(self.router_weight),
            shares_prefixes=self.shares_prefixes and may_share,
            fused_loss=self.fused_loss,
        )
        self.skipped = batch.skipped
        output = self.model(flat=batch)
        values = output["values"]
        if self.group:
            values = self.group.join_values(values, batch.counts)
        return values, self.router_weight * output.get("aux_loss", 0.0)


def max_reuse_of(forward: Forward) -> int:
    """Return how many times its token limit a micro-batch may hold, counting repeated prefixes.

    Convolutions and recurrent layers run on every sequence in full, and keep their activations.
    """
    if not isinstance(forward, FlatForward) or not forward.shares_prefixes:
        return 1
    causal_lm = causal_lm_of(forward.model)
    return 1 if mixers_of(causal_lm) else max_reuse_of_attention(causal_lm)


class FlatBatch:
    """The inputs of one flat pass on this rank: its slice of the row, its targets and the head.

    Under sequence parallelism, each rank of `group` gets an equal, contiguous slice of the row.
    Without a `group`, the slice is the whole row. `FlatForward` describes the options.
    """

    def __init__(
        self,
        sequences: Sequence[Example],
        head: Head,
        device: torch.device,
        *,
        group: SequenceGroup | None = None,
        with_router_loss: bool = False,
        shares_prefixes: bool = False,
        fused_loss: Callable | None = None,
    ) -> None:
        self.head = head
        self.with_router_loss = with_router_loss
        self.fused_loss = fused_loss
        ranks = group.size if group else 1
        rank = group.rank if group else 0
        filler_length = -sum(len(example.input_ids) for example in sequences) % ranks
        if filler_length:  # Append an unlabelled filler, so that all ranks get equally many tokens.
            sequences = [
                *sequences,
                Example(np.zeros(filler_length, int), np.full(filler_length, IGNORE)),
            ]
        self.sequences = sequences
        self.layout = Layout([len(example.input_ids) for example in sequences], device, group)

        # A token's target is the next token's label. Both arrays are `(ranks, tokens per rank)`.
        shifted = [np.append(example.labels[1:], IGNORE) for example in sequences]
        all_targets = np.concatenate(shifted).reshape(ranks, -1)
        all_ids = np.concatenate([example.input_ids for example in sequences]).reshape(ranks, -1)
        self.counts: list[int] = (all_targets != IGNORE).sum(1).tolist()
        """The number of targets on each rank."""
        self.span = slice(sum(self.counts[:rank]), sum(self.counts[: rank + 1]))
        """The slice of the whole row's targets that belongs to this rank."""

        ids = all_ids[rank]
        predicting = np.flatnonzero(all_targets[rank] != IGNORE)
        targets = all_targets[rank, predicting]
        prefixes = shared_prefixes(sequences) if shares_prefixes else []
        self.skipped = [_skipped_part(sequences, prefix) for prefix in prefixes]
        self.distinct = None
        if prefixes:
            self.layout.share_prefixes(prefixes)
            ids = ids[self.layout.kept]
            predicting = self.layout.sources[predicting]
            self.distinct = _distinct_targets(predicting, targets, device)
        self.input_ids = to_device(ids[None], device)
        # One host-to-device copy for both.
        both = to_device(np.stack([predicting, targets]), device)
        self.predicting = both[0]
        """For each target, the index in `input_ids` of the token that predicts it."""
        self.targets = both[1]


def _skipped_part(sequences: Sequence[Example], prefix: SharedPrefix) -> Example:
    """Return a shared prefix, with those of its labels that its source has too."""
    own = sequences[prefix.sequence]
    labels = own.labels[: prefix.length]
    is_repeated = labels == sequences[prefix.source].labels[: prefix.length]
    return Example(own.input_ids[: prefix.length], np.where(is_repeated, labels, IGNORE))


def _distinct_targets(
    predicting: np.ndarray, targets: np.ndarray, device: torch.device
) -> DistinctTargets | None:
    """Find the targets that one computed token predicts for several sequences, if there are any."""
    pairs = predicting.astype(np.int64) << 32 | targets
    _, first, inverse, counts = np.unique(
        pairs, return_index=True, return_inverse=True, return_counts=True
    )
    if len(first) == len(pairs):
        return None
    return DistinctTargets(
        first=to_device(first, device),
        counts=to_device(counts, device, torch.float32),
        inverse=to_device(inverse, device),
    )


class FlatPass:
    """Runs a `FlatBatch`, including its head, inside a model's `forward`.

    Autocast, DDP and FSDP2 act around a model's `forward`, and would miss a head that ran after it.

    Args:
        causal_lm: The transformers model, inside any adapter.
        change: The scale and soft cap that the model applies to its logits.
        sharded: Whether the weights are split over ranks, which must then make the same calls.
    """

    def __init__(self, causal_lm: PreTrainedModel, change: LogitChange, sharded: bool) -> None:
        self._causal_lm = causal_lm
        self._original_forward = causal_lm.forward
        self._change = change
        self._sharded = sharded

    def install(self) -> None:
        """Make `model(flat=batch)` run this pass. Any other call of the model works as before."""

        @functools.wraps(self._original_forward)
        def forward(*args: object, flat: FlatBatch | None = None, **inputs: object) -> object:
            if flat is None:
                forget_layout()
                return self._original_forward(*args, **inputs)
            return self(flat)

        replace_forwards({self._causal_lm: forward})

    def __call__(self, batch: FlatBatch) -> dict[str, torch.Tensor]:
        """Return the head's result as `values`, and the router loss as `aux_loss` if wanted."""
        layer = output_layer_of(self._causal_lm)  # Tensor parallelism may have replaced it.
        run_head = functools.partial(self._run_head, layer, layer.forward, batch)
        results = {}

        def keep(_: object, inputs: tuple[torch.Tensor], values: torch.Tensor) -> torch.Tensor:
            # Capture the head's result. This hook runs last, so the result already carries any
            # backward hooks that a wrapper's forward hooks have attached.
            results["values"] = values
            return inputs[0][..., :0]  # The rest of the model's code gets empty logits.

        with (
            batch.layout.in_force(),
            self._showing_pictures(batch),
            replacing_forwards({layer: run_head}),
            layer.register_forward_hook(keep),
        ):
            output = self._run_model(batch)
        if batch.with_router_loss:
            results["aux_loss"] = output["aux_loss"]
        batch.layout.restore_for_backward(results["values"])
        return results

    def _showing_pictures(self, batch: FlatBatch) -> contextlib.AbstractContextManager[None]:
        """Return the context in which the model sees the batch's pictures, if it has any."""
        if not any(example.media for example in batch.sequences):
            return contextlib.nullcontext()
        vision = vision_of(self._causal_lm)
        layout = batch.layout
        offset = 0
        for example in batch.sequences:
            runs = vision.runs(example)
            layout.picture_runs += [(offset + start, offset + end) for start, end in runs]
            offset += len(example.input_ids)

        def arrange() -> PictureTokens:
            whole_row = PictureTokens.joined(vision.read(batch.sequences))
            return whole_row.only(layout.kept) if layout.shares_tokens else whole_row

        return vision.placing(arrange)

    def _run_model(self, batch: FlatBatch) -> dict[str, torch.Tensor]:
        causal_lm = self._causal_lm
        mask = {"attention_mask": placeholder_mask(batch.layout.device)}
        run = functools.partial(
            self._original_forward,
            input_ids=batch.input_ids,
            position_ids=batch.layout.position_ids,
            use_cache=False,
        )
        if batch.with_router_loss:
            # Pass the placeholder mask only to the decoder, because the router loss would interpret
            # it as a padding mask.
            def add_mask(_: object, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
                return args, kwargs | mask

            with causal_lm.base_model.register_forward_pre_hook(add_mask, with_kwargs=True):
                return run(output_router_logits=True)
        if getattr(causal_lm.config, "output_router_logits", False):
            return run(**mask, output_router_logits=False)
        return run(**mask)

    def _run_head(
        self, layer: torch.nn.Module, project: Callable, batch: FlatBatch, hidden: torch.Tensor
    ) -> torch.Tensor:
        """Run the batch's head in place of the output `layer`, whose own `forward` is `project`."""
        trained_rows = rows_of(layer)
        base_layer = trained_rows.table if trained_rows else layer
        linear = base_layer if type(base_layer) is torch.nn.Linear else None
        tokens_per_chunk = chunk_rows(len(innermost(layer).weight), hidden.device.type)
        # Use a single chunk, because all ranks must call the sharded layer's submodules equally
        # often.
        if self._sharded and linear is None:
            tokens_per_chunk = max(len(batch.targets), 1)
        output_layer = OutputLayer(
            project=trained_rows or project,
            rows=tokens_per_chunk,
            linear=linear,
            change=self._change,
            span=batch.span,
            fused_loss=batch.fused_loss,
            trained_rows=trained_rows,
            distinct=batch.distinct,
        )
        return batch.head(output_layer, take(hidden[0], 0, batch.predicting), batch.targets)
