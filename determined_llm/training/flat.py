"""The padding-free forward pass, and the proof that it is right for the model at hand."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from transformers import AttentionInterface

from determined_llm.console import log
from determined_llm.data.encoding import Example
from determined_llm.errors import first_line
from determined_llm.models import upstream
from determined_llm.training import attention
from determined_llm.training.batches import flat_inputs
from determined_llm.training.loss import head_loss

_PROBE_LENGTHS = (7, 12, 5)


class _Unsuitable(Exception):
    pass


def enable_flat_forward(model: Any, max_length: int) -> bool:
    """Teach the model to take `flat_inputs`, if that provably equals its own forward pass."""
    causal_lm = model.get_base_model() if hasattr(model, "peft_config") else model
    own_attention = upstream.attention_name(causal_lm)
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad():
            _prove(causal_lm, max_length)
    except Exception as error:  # Whatever a strange model raises, its own path still works.
        causal_lm.set_attn_implementation(own_attention)
        reason = str(error) if isinstance(error, _Unsuitable) else f"it failed: {first_line(error)}"
        log.warning("Using the plain padded path. The padding-free one does not fit: %s.", reason)
        return False
    finally:
        model.train(was_training)
    own_forward = causal_lm.forward

    # Inside forward(), so that wrappers such as DDP see the pass.
    @functools.wraps(own_forward)
    def forward(*args: Any, **kwargs: Any) -> Any:
        if "targets" not in kwargs:
            return own_forward(*args, **kwargs)
        return {"loss": _mean_loss(causal_lm, kwargs)}

    causal_lm.forward = forward
    log.info("Using the padding-free path, which matched the model's own forward pass.")
    return True


def _hidden_states(causal_lm: Any, inputs: dict[str, Any]) -> torch.Tensor:
    output = causal_lm.base_model(
        input_ids=inputs["input_ids"],
        position_ids=inputs["position_ids"],
        attention_mask=attention.lengths_as_mask(inputs["example_lengths"]),
        use_cache=False,
    )
    return output[0][0]


def _mean_loss(causal_lm: Any, inputs: dict[str, Any]) -> torch.Tensor:
    hidden = _hidden_states(causal_lm, inputs)[inputs["predicting"]]
    return head_loss(causal_lm.get_output_embeddings(), hidden, inputs["targets"]) / len(hidden)


def _prove(causal_lm: Any, max_length: int) -> None:
    if not upstream.can_swap_sdpa_in(causal_lm):
        raise _Unsuitable("the model's attention cannot be replaced")
    head, device = causal_lm.get_output_embeddings(), causal_lm.device
    random = np.random.default_rng(0)

    def example(length: int) -> Example:
        tokens = random.integers(causal_lm.get_input_embeddings().weight.shape[0], size=length)
        return Example(tokens, tokens)

    def flat(examples: list[Example]) -> dict[str, Any]:
        inputs = flat_inputs(examples)
        return {k: v.to(device) if torch.is_tensor(v) else v for k, v in inputs.items()}

    examples = [example(min(length, max_length)) for length in _PROBE_LENGTHS]
    rows = [torch.tensor(e.input_ids[None], device=device) for e in examples]
    _check_head(causal_lm, rows[0])
    own_logits = torch.cat([causal_lm(input_ids=row, use_cache=False).logits[0] for row in rows])

    causal_lm.set_attn_implementation(attention.NAME)
    with _attention_calls() as calls:
        hidden = _hidden_states(causal_lm, flat(examples))
    _check_attention(causal_lm.config, calls, max_length)
    precise = head.weight.dtype == torch.float32 and device.type == "cpu"
    tolerance = 1e-4 if precise else 3e-2
    first = len(examples[0].input_ids)
    changed = _hidden_states(causal_lm, flat([example(first), *examples[1:]]))
    # The same shapes give the same rounding, so this can be strict in any precision.
    if _gap(changed[first:], hidden[first:]) > 1e-5:
        raise _Unsuitable("one example reaches into the next, as in recurrent layers")
    if not _gap(head(hidden), own_logits) <= tolerance:
        raise _Unsuitable("its logits differ from the model's own")


def _check_head(causal_lm: Any, row: torch.Tensor) -> None:
    output = causal_lm(input_ids=row, labels=row, use_cache=False)
    plain = F.cross_entropy(output.logits[0, :-1].float(), row[0, 1:])
    if not torch.isclose(output.loss.float(), plain, rtol=1e-5):
        raise _Unsuitable("the model adds an auxiliary loss")
    # A soft cap hides while logits are small, so large ones are put in the head's place.
    large = torch.linspace(-200, 200, output.logits.numel()).view_as(output.logits)
    large = large.to(output.logits.device, torch.bfloat16).to(output.logits.dtype)
    head = causal_lm.get_output_embeddings()
    with head.register_forward_hook(lambda _, __, logits: large.to(logits.dtype, copy=True)):
        if not torch.equal(causal_lm(input_ids=row, use_cache=False).logits, large):
            raise _Unsuitable("the model scales or caps its logits")


def _check_attention(config: Any, calls: list[dict[str, Any]], max_length: int) -> None:
    """Short examples cannot show a window, so look at what the layers ask for."""
    if not calls or not all(call["per_example"] for call in calls):
        raise _Unsuitable("the model changes the mask on the way to its attention")
    if any(call.get(name) is not None for call in calls for name in ("softcap", "s_aux")):
        raise _Unsuitable("its attention has a soft cap or sinks")
    config = config.get_text_config()
    layers = getattr(config, "layer_types", None) or ["sliding_attention"]
    window = getattr(config, "sliding_window", None) if "sliding_attention" in layers else None
    hidden_window = window and not any(call.get("sliding_window") for call in calls)
    reach = window if hidden_window else getattr(config, "attention_chunk_size", None)
    if reach and reach < max_length:
        raise _Unsuitable("its attention window is known only to its mask")


@contextlib.contextmanager
def _attention_calls() -> Iterator[list[dict[str, Any]]]:
    calls = []

    def recording(*args: Any, **kwargs: Any) -> Any:
        mask = args[4] if len(args) > 4 else kwargs.get("attention_mask")
        calls.append(kwargs | {"per_example": attention.holds_lengths(mask)})
        return attention.per_example_attention(*args, **kwargs)

    AttentionInterface.register(attention.NAME, recording)
    try:
        yield calls
    finally:
        AttentionInterface.register(attention.NAME, attention.per_example_attention)


def _gap(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual.float() - expected.float()).norm() / expected.float().norm())
