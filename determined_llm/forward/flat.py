"""The padding-free pass, with sequences end to end."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from transformers import PreTrainedModel

from determined_llm.data.tokens.encoding import IGNORE
from determined_llm.forward.attention import placeholder_mask
from determined_llm.forward.heads import Head, LogitChange, OutputLayer, chunk_rows
from determined_llm.forward.layout import Layout, forget_layout, take, to_device
from determined_llm.forward.sequence import SequenceGroup
from determined_llm.models.loading import output_layer_of
from determined_llm.models.merging import innermost
from determined_llm.models.token_rows import rows_of
from determined_llm.rendering.example import Example


@dataclasses.dataclass
class FlatForward:
    """For a model that `make_flat` has changed."""

    model: torch.nn.Module
    device: torch.device
    router_weight: float = 0.0
    group: SequenceGroup | None = None
    fused_loss: Callable | None = None
    shares_prefixes: bool = False

    def __call__(
        self, sequences: Sequence[Example], head: Head
    ) -> tuple[torch.Tensor, torch.Tensor | float]:
        routes = bool(self.router_weight)
        batch = FlatBatch(sequences, head, self.device, self.group, routes, self.shares_prefixes)
        batch.fused_loss = self.fused_loss
        output = self.model(flat=batch)
        values = output["values"]
        if self.group:
            values = self.group.join_values(values, batch.counts)
        return values, self.router_weight * output.get("aux_loss", 0.0)


class FlatBatch:
    """This rank's stretch of the row, and the tokens in it that predict a label."""

    fused_loss: Callable | None = None

    def __init__(
        self,
        sequences: Sequence[Example],
        head: Head,
        device: torch.device,
        group: SequenceGroup | None = None,
        with_router_loss: bool = False,
        shares_prefixes: bool = False,
    ) -> None:
        ranks, rank = (group.size, group.rank) if group else (1, 0)
        if spare := -sum(len(example.input_ids) for example in sequences) % ranks:
            sequences = [*sequences, Example(np.zeros(spare, int), np.full(spare, IGNORE))]
        ids = np.concatenate([example.input_ids for example in sequences]).reshape(ranks, -1)
        targets = np.concatenate([np.append(each.labels[1:], IGNORE) for each in sequences])
        targets = targets.reshape(ranks, -1)
        predicting = np.flatnonzero(targets[rank] != IGNORE)
        self.head, self.with_router_loss = head, with_router_loss
        self.layout = Layout([len(example.input_ids) for example in sequences], device, group)
        self.counts: list[int] = (targets != IGNORE).sum(1).tolist()
        self.span = slice(sum(self.counts[:rank]), sum(self.counts[: rank + 1]))
        places = np.stack([predicting, targets[rank, predicting]])
        if shares_prefixes:
            self.layout.share_prefixes([example.input_ids for example in sequences])
            ids, places[0] = ids[:, self.layout.kept], self.layout.sources[predicting]
        self.input_ids = to_device(ids[rank, None], device)
        self.predicting, self.targets = to_device(places, device)


class FlatPass:
    """Takes the place of a model's `forward`, so that autocast and a wrapper's hooks see the head.

    The model's own code runs up to its output layer, where the head takes over.
    """

    def __init__(self, causal_lm: PreTrainedModel, change: LogitChange, sharded: bool) -> None:
        self._causal_lm, self._own = causal_lm, causal_lm.forward
        self._change, self._sharded = change, sharded

    def install(self) -> None:
        @functools.wraps(self._own)
        def forward(*args: object, flat: FlatBatch | None = None, **inputs: object) -> object:
            if flat is None:
                forget_layout()
                return self._own(*args, **inputs)
            return self(flat)

        self._causal_lm.forward = forward

    def __call__(self, batch: FlatBatch) -> dict[str, torch.Tensor]:
        layout, causal_lm, results = batch.layout, self._causal_lm, {}
        layer = output_layer_of(causal_lm)  # Tensor parallelism may have replaced it.
        mask = {"attention_mask": placeholder_mask(layout.device)}
        inputs = {"input_ids": batch.input_ids, "position_ids": layout.position_ids}

        def keep(_: object, hidden: tuple[torch.Tensor], values: torch.Tensor) -> torch.Tensor:
            results["values"] = values  # After a wrapper's own hooks have marked them.
            return hidden[0][..., :0]

        with contextlib.ExitStack() as stack:
            stack.enter_context(layout.in_force())
            stack.enter_context(_running(layer, functools.partial(self._run_head, layer, batch)))
            stack.enter_context(layer.register_forward_hook(keep))
            if batch.with_router_loss:  # That loss would take the mask for one of padding.
                add_mask = causal_lm.base_model.register_forward_pre_hook
                stack.enter_context(add_mask(lambda _, a, kw: (a, kw | mask), with_kwargs=True))
                output = self._own(**inputs, output_router_logits=True, use_cache=False)
                results["aux_loss"] = output["aux_loss"]
            else:
                has_router = getattr(causal_lm.config, "output_router_logits", False)
                router = {"output_router_logits": False} if has_router else {}
                self._own(**inputs, **mask, **router, use_cache=False)
        layout.restore_for_backward(results["values"])
        return results

    def _run_head(
        self, layer: torch.nn.Module, batch: FlatBatch, project: Callable, hidden: torch.Tensor
    ) -> torch.Tensor:
        trained_rows = rows_of(layer)
        table = layer
        if trained_rows:
            table, project = trained_rows.table, trained_rows
        linear = table if type(table) is torch.nn.Linear else None
        rows = chunk_rows(len(innermost(layer).weight), hidden.device.type)
        if self._sharded and linear is None:  # All ranks must call its parts equally often.
            rows = hidden.shape[1]
        output = OutputLayer(
            project, rows, linear, self._change, batch.span, batch.fused_loss, trained_rows
        )
        return batch.head(output, take(hidden[0], 0, batch.predicting), batch.targets)


@contextlib.contextmanager
def _running(layer: torch.nn.Module, replacement: Callable) -> Iterator[None]:
    """The replacement gets the layer's own `forward` first."""
    own = vars(layer).get("forward")
    layer.forward = functools.partial(replacement, layer.forward)
    try:
        yield
    finally:
        del layer.forward
        vars(layer).update({"forward": own} if own else {})
