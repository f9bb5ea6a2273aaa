"""The padding-free pass, with sequences end to end, and its proof for the model at hand."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from accelerate.utils import send_to_device
from transformers import AttentionInterface, PreTrainedModel

from determined_llm.data.encoding import IGNORE, Example
from determined_llm.forward import attention, probe
from determined_llm.forward.heads import Head, OutputLayer, chunk_rows
from determined_llm.forward.probe import Unsuitable
from determined_llm.models import upstream
from determined_llm.models.loading import causal_lm_of

_PROBE_LENGTHS = (7, 12, 5)


@dataclasses.dataclass
class FlatForward:
    """For a model that `make_flat` has changed."""

    model: torch.nn.Module
    device: torch.device

    def __call__(self, sequences: Sequence[Example], head: Head) -> tuple[torch.Tensor, float]:
        return self.model(**_flat_inputs(sequences, self.device), head=head)["values"], 0.0


def _flat_inputs(sequences: Sequence[Example], device: torch.device) -> dict[str, object]:
    lengths = [len(example.input_ids) for example in sequences]
    targets = np.concatenate([np.append(example.labels[1:], IGNORE) for example in sequences])
    predicting = np.flatnonzero(targets != IGNORE)
    arrays = {
        "input_ids": np.concatenate([example.input_ids for example in sequences])[None],
        "position_ids": np.concatenate([np.arange(length) for length in lengths])[None],
        "predicting": predicting,
        "targets": targets[predicting],
    }
    tensors = {name: torch.from_numpy(array).long() for name, array in arrays.items()}
    return {**send_to_device(tensors, device, non_blocking=True), "lengths": lengths}


def _hidden_states(causal_lm: PreTrainedModel, inputs: dict[str, Any]) -> torch.Tensor:
    output = causal_lm.base_model(
        input_ids=inputs["input_ids"],
        position_ids=inputs["position_ids"],
        attention_mask=attention.lengths_as_mask(inputs["lengths"]),
        use_cache=False,
    )
    return output[0][0]


def make_flat(
    model: PreTrainedModel, max_length: int, flash: bool = False, sharded: bool = False
) -> str | None:
    """Let the model take flat inputs if that equals its own pass, or say why not. Collective."""
    causal_lm = causal_lm_of(model)
    own, ours = upstream.attention_name(causal_lm), attention.NAMES[flash]
    if reason := probe.why_not(model, lambda: _prove(causal_lm, max_length, ours), together=True):
        causal_lm.set_attn_implementation(own)
        return reason
    # Heads run inside forward(), where autocast and the hooks of a parallel wrapper see them.
    layer = causal_lm.get_output_embeddings()
    own_forward, project = causal_lm.forward, layer.forward

    @functools.wraps(own_forward)
    def forward(*args: object, head: Head | None = None, **inputs: Any) -> object:
        if head is None:
            return own_forward(*args, **inputs)
        hidden = _hidden_states(causal_lm, inputs)[inputs["predicting"]]
        run = layer if causal_lm.get_output_embeddings() is layer else layer_forward
        return {"values": run(hidden, inputs["targets"], head)}

    def layer_forward(
        hidden: torch.Tensor, targets: torch.Tensor | None = None, head: Head | None = None
    ) -> torch.Tensor:
        if head is None or targets is None:
            return project(hidden)
        current = causal_lm.get_output_embeddings()  # Tensor parallelism may have replaced it.
        rows = chunk_rows(current.weight.shape[0], hidden.device.type)
        linear = current if type(current) is torch.nn.Linear else None
        if sharded and linear is None:  # All ranks must call its parts equally often.
            rows = len(hidden)
        output = OutputLayer(project if current is layer else current, rows, linear)
        return head(output, hidden, targets)

    causal_lm.forward, layer.forward = forward, layer_forward
    return None


def _prove(causal_lm: PreTrainedModel, max_length: int, name: str) -> None:
    probe.check_attention_is_replaceable(causal_lm)
    device = causal_lm.device
    lengths = [min(length, max_length) for length in (*_PROBE_LENGTHS, _PROBE_LENGTHS[0])]
    tokens = np.split(probe.random_tokens(causal_lm, sum(lengths)), np.cumsum(lengths[:-1]))
    *examples, other_first = (Example(row, row) for row in tokens)
    rows = [torch.tensor(e.input_ids[None], device=device) for e in examples]
    _check_head(causal_lm, rows[0])
    own_logits = torch.cat([causal_lm(input_ids=row, use_cache=False).logits[0] for row in rows])

    causal_lm.set_attn_implementation(name)
    with _record_attention_calls(name) as calls:
        hidden = _hidden_states(causal_lm, _flat_inputs(examples, device))
    probe.check_attention_calls(causal_lm.config, calls, max_length)
    if not all(call["per_example"] for call in calls):
        raise Unsuitable("the model changes the mask on the way to its attention")
    changed = _hidden_states(causal_lm, _flat_inputs([other_first, *examples[1:]], device))
    logits = causal_lm.get_output_embeddings()(hidden)
    # The same shapes give the same rounding, so this can be strict in any precision.
    if probe.gap(changed[lengths[0] :], hidden[lengths[0] :]) > 1e-5:
        raise Unsuitable("one example reaches into the next, as in recurrent layers")
    probe.check_logits(causal_lm, logits, own_logits)


def _check_head(causal_lm: PreTrainedModel, row: torch.Tensor) -> None:
    output = causal_lm(input_ids=row, labels=row, use_cache=False)
    plain = F.cross_entropy(output.logits[0, :-1].float(), row[0, 1:])
    if not torch.isclose(output.loss.float(), plain, rtol=1e-5):
        raise Unsuitable("the model adds an auxiliary loss")
    # A soft cap hides while logits are small, so large ones are put in the head's place.
    large = torch.linspace(-200, 200, output.logits.numel()).view_as(output.logits)
    large = large.to(output.logits.device, torch.bfloat16).to(output.logits.dtype)
    head = causal_lm.get_output_embeddings()
    with head.register_forward_hook(lambda _, __, logits: large.to(logits.dtype, copy=True)):
        if not torch.equal(causal_lm(input_ids=row, use_cache=False).logits, large):
            raise Unsuitable("the model scales or caps its logits")


@contextlib.contextmanager
def _record_attention_calls(name: str) -> Iterator[list[dict[str, object]]]:
    calls, attend = [], AttentionInterface()[name]

    def recording(*args: object, **kwargs: object) -> object:
        mask = args[4] if len(args) > 4 else kwargs.get("attention_mask")
        calls.append(kwargs | {"per_example": attention.holds_lengths(mask)})
        return attend(*args, **kwargs)

    AttentionInterface.register(name, recording)
    try:
        yield calls
    finally:
        AttentionInterface.register(name, attend)
