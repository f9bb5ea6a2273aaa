"""The padding-free forward pass, and the proof that it is right for the model at hand."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from transformers import AttentionInterface, PreTrainedModel

from determined_llm.data.encoding import Example
from determined_llm.forward import attention
from determined_llm.forward.batches import flat_inputs
from determined_llm.forward.heads import head_loss
from determined_llm.forward.probe import Unsuitable, check_attention_calls, gap, tolerance
from determined_llm.models import upstream
from determined_llm.models.loading import causal_lm_of
from determined_llm.models.quantization import without_outliers
from determined_llm.utils.errors import first_line

_PROBE_LENGTHS = (7, 12, 5)


def accept_flat_inputs(model: PreTrainedModel) -> None:
    """Inside forward(), so that DDP, autocast and ZeRO-3's hooks on the head see the pass."""
    causal_lm = causal_lm_of(model)
    head = causal_lm.get_output_embeddings()
    own_forward, own_head = causal_lm.forward, head.forward

    @functools.wraps(own_forward)
    def forward(*args: Any, **kwargs: Any) -> Any:
        if "targets" not in kwargs:
            return own_forward(*args, **kwargs)
        hidden = _hidden_states(causal_lm, kwargs)[kwargs["predicting"]]
        current = causal_lm.get_output_embeddings()  # Tensor parallelism may have replaced it.
        loss = head if current is head else functools.partial(head_loss, current)
        return {"loss": loss(hidden, kwargs["targets"]) / len(hidden)}

    def head_forward(hidden: torch.Tensor, targets: torch.Tensor | None = None) -> Any:
        return own_head(hidden) if targets is None else head_loss(head, hidden, targets, own_head)

    causal_lm.forward, head.forward = forward, head_forward


def why_not_flat(model: PreTrainedModel, max_length: int, flash: bool = False) -> str | None:
    """Switch to attention for each example, if that provably equals the model's own pass."""
    causal_lm = causal_lm_of(model)
    own_attention = upstream.attention_name(causal_lm)
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad(), without_outliers(model):
            _prove(causal_lm, max_length, attention.FLASH_NAME if flash else attention.NAME)
    except Exception as error:  # Whatever a strange model raises, its own path still works.
        causal_lm.set_attn_implementation(own_attention)
        return str(error) if isinstance(error, Unsuitable) else f"it failed: {first_line(error)}"
    finally:
        model.train(was_training)
    return None


def _hidden_states(causal_lm: PreTrainedModel, inputs: dict[str, Any]) -> torch.Tensor:
    output = causal_lm.base_model(
        input_ids=inputs["input_ids"],
        position_ids=inputs["position_ids"],
        attention_mask=attention.lengths_as_mask(inputs["example_lengths"]),
        use_cache=False,
    )
    return output[0][0]


def _prove(causal_lm: PreTrainedModel, max_length: int, name: str) -> None:
    if not upstream.can_swap_sdpa_in(causal_lm):
        raise Unsuitable("the model's attention cannot be replaced")
    head, device = causal_lm.get_output_embeddings(), causal_lm.device
    random = np.random.default_rng(0)

    def example(length: int) -> Example:
        tokens = random.integers(causal_lm.config.get_text_config().vocab_size, size=length)
        return Example(tokens, tokens)

    def flat(examples: list[Example]) -> dict[str, Any]:
        inputs = flat_inputs(examples)
        return {k: v.to(device) if torch.is_tensor(v) else v for k, v in inputs.items()}

    examples = [example(min(length, max_length)) for length in _PROBE_LENGTHS]
    rows = [torch.tensor(e.input_ids[None], device=device) for e in examples]
    _check_head(causal_lm, rows[0])
    own_logits = torch.cat([causal_lm(input_ids=row, use_cache=False).logits[0] for row in rows])

    causal_lm.set_attn_implementation(name)
    with _attention_calls(name) as calls:
        hidden = _hidden_states(causal_lm, flat(examples))
    check_attention_calls(causal_lm.config, calls, max_length)
    if not all(call["per_example"] for call in calls):
        raise Unsuitable("the model changes the mask on the way to its attention")
    first = len(examples[0].input_ids)
    changed = _hidden_states(causal_lm, flat([example(first), *examples[1:]]))
    # The same shapes give the same rounding, so this can be strict in any precision.
    if gap(changed[first:], hidden[first:]) > 1e-5:
        raise Unsuitable("one example reaches into the next, as in recurrent layers")
    if not gap(head(hidden), own_logits) <= tolerance(causal_lm):
        raise Unsuitable("its logits differ from the model's own")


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
def _attention_calls(name: str) -> Iterator[list[dict[str, Any]]]:
    calls = []

    def recording(*args: Any, **kwargs: Any) -> Any:
        mask = args[4] if len(args) > 4 else kwargs.get("attention_mask")
        calls.append(kwargs | {"per_example": attention.holds_lengths(mask)})
        return attention.FUNCTIONS[name](*args, **kwargs)

    AttentionInterface.register(name, recording)
    try:
        yield calls
    finally:
        AttentionInterface.register(name, attention.FUNCTIONS[name])
