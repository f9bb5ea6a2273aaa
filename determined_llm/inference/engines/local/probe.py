"""Finds the fastest decoder that reproduces the model's own logits on the current device.

The probe is a short self-test. It runs each decoder configuration on a few random tokens, and
compares the logits with those of the model's plain forward pass. A row is one sequence in a batch.
Choices and pictures have tests of their own, which run before the first row that has them.
"""

import dataclasses
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from determined_llm.forward.attention_layers import Reach, layers_seeing_pictures, measure_attention
from determined_llm.forward.picture_proof import PictureProbe, probing, prove_features
from determined_llm.forward.probe import check_against, failure_reason, random_tokens
from determined_llm.inference.engines import Optimization
from determined_llm.inference.engines.local.choices import Tree
from determined_llm.inference.engines.local.cuda import SpanPass
from determined_llm.inference.engines.local.decoders import PagedDecoder, Speedups
from determined_llm.inference.engines.local.fused_layers import triton_kernels
from determined_llm.inference.engines.local.kv_cache import Context
from determined_llm.models import upstream
from determined_llm.models.loading import causal_lm_of
from determined_llm.models.traits import mixers_of

# Look for sliding windows and attention chunks up to this length. Real ones are far shorter.
_LONGEST_MEASURED = 2**18
# The probe with a picture decodes this many of its example's last tokens.
_STEPS_AFTER_A_PICTURE = 3


class Proved(NamedTuple):
    """What the probe found out about decoding one model."""

    decoder: PagedDecoder | None
    """The fastest paged decoder that passed the test, or None if rows must run one at a time."""
    optimizations: dict[str, Optimization]
    block_bytes: int = 0
    """The size of one block of the KV cache, over all layers."""
    row_bytes: int = 0
    """The size of the state that recurrent layers keep for one row."""


def device_kind(model: PreTrainedModel) -> str:
    """Return the type of the model's device, such as "cpu" or "cuda"."""
    return str(model.device.type)


def fastest_decoder(model: PreTrainedModel, max_length: int, in_step: bool) -> Proved:
    """Return the fastest paged decoder that passes the test, for rows up to `max_length` tokens.

    On CUDA, this tries flash attention, and falls back to attention without it. It then tries our
    Triton kernels, and CUDA graphs. The result's `optimizations` give the reason for each fallback.

    `in_step` means that the model's weights are sharded over the ranks. All ranks must then call
    this function, and all get the same verdict.
    """
    causal_lm = causal_lm_of(model)
    reaches: dict[torch.nn.Module, Reach] = {}

    def prove(decoder: PagedDecoder) -> None:
        # Measure the attention layers inside the first test, so that a failure to measure also
        # counts as a reason to fall back. A purely recurrent model has no attention to measure.
        has_attention = upstream.can_replace_attention(causal_lm) or not mixers_of(causal_lm)
        if has_attention and not reaches:
            layers = measure_attention(causal_lm, min(max_length, _LONGEST_MEASURED))
            reaches.update({module: layer.reach for module, layer in layers.items()})
        _prove_decoding(decoder, model)

    def attempt(speedups: Speedups) -> tuple[PagedDecoder, str | None]:
        """Return a decoder, and the reason why it failed the test, or None if it passed."""
        decoder = PagedDecoder(model, reaches, speedups)
        return decoder, failure_reason(model, lambda: prove(decoder), in_step)

    is_cuda = device_kind(model) == "cuda"
    decoder, why_not_paged = attempt(Speedups(spans=device_kind(model) != "cpu", flash=is_cuda))
    why_no_flash = None
    if why_not_paged and is_cuda:
        why_no_flash = why_not_paged
        decoder, why_not_paged = attempt(Speedups(spans=True))
    if why_not_paged:
        return Proved(None, {"decoding": Optimization("row by row", why_not_paged)})

    optimizations = {"decoding": Optimization("paged", None)}
    block_bytes = decoder.cache.block_bytes()
    row_bytes = decoder.states.row_bytes()
    if is_cuda:
        # Try Triton alone first, since an error in the middle of a sharded model's pass is fatal.
        why_no_triton = failure_reason(model, lambda: _launch_a_kernel(model.device), in_step)
        if not why_no_triton:
            fused, why_no_triton = attempt(dataclasses.replace(decoder.speedups, triton=True))
        if why_no_triton:
            why_no_flash = why_no_flash or _why_layers_gather(decoder)
            attention = "gathered" if why_no_flash else "flash"
            reasons = "; ".join(filter(None, (why_no_triton, why_no_flash)))
            optimizations["decoding_attention"] = Optimization(attention, reasons)
        else:
            decoder = fused
            optimizations["decoding_attention"] = Optimization("triton", None)
        why_no_graphs: str | None = "the ranks exchange values in each layer"
        if not in_step:
            replaying, why_no_graphs = attempt(dataclasses.replace(decoder.speedups, graphs=True))
            if not why_no_graphs:
                decoder = replaying
        optimizations["decoding_graphs"] = Optimization(not why_no_graphs, why_no_graphs)
    decoder.reset()
    return Proved(decoder, optimizations, block_bytes, row_bytes)


def _launch_a_kernel(device: torch.device) -> None:
    """Raise if Triton cannot run here, as when there is no C compiler."""
    values = torch.ones(1, 1, device=device)
    triton_kernels().silu_gated(values, values)


def _why_layers_gather(decoder: PagedDecoder) -> str | None:
    """Return why some layers did not use flash attention in the last pass, or None if all did."""
    last_pass = decoder.last_pass
    assert isinstance(last_pass, SpanPass)
    if not last_pass.gathering_layers:
        return None
    return (
        f"{last_pass.gathering_layers} of {len(decoder.reaches)} layers have fp32 values, a soft "
        "cap, chunks or a head size that the flash kernel lacks"
    )


def _prove_decoding(decoder: PagedDecoder, model: PreTrainedModel) -> None:
    """Raise if the decoder's logits differ from those of the model's plain forward pass.

    The test includes a mixed pass, in which one row decodes while a second row that shares a prefix
    with it prefills.
    """
    causal_lm = causal_lm_of(model)
    tokens = random_tokens(causal_lm, 32).tolist()
    first = Context(tokens[:7], max_length=32)
    second = Context(tokens[:5] + tokens[10:20], max_length=32)
    decoder.start(first, [], [])
    decoder.logits([], [first])
    first.tokens.append(tokens.pop())
    decoder.start(second, [first], [])
    ours = decoder.logits([first], [second])
    # On an accelerator, add two decode-only passes, since those use another kernel. With CUDA
    # graphs, the first pass captures a graph and the second replays it.
    further_steps = [(second, first), (first, second)] if decoder.speedups.spans else []
    for rows in further_steps:
        for row in rows:
            row.tokens.append(tokens.pop())
        logits = decoder.logits(rows, [])
        ours = torch.cat([ours, logits[[rows.index(first), rows.index(second)]]])

    def own() -> torch.Tensor:
        steps = 1 + len(further_steps)
        by_row = [_own_logits(model, row.tokens)[-steps:] for row in (first, second)]
        return torch.stack(by_row, 1).flatten(0, 1)

    check_against(causal_lm, ours, own)


def why_no_trees(decoder: PagedDecoder, model: PreTrainedModel, in_step: bool) -> str | None:
    """Return why the decoder cannot score a tree of choices in one pass, or None if it can.

    A tree is a trie of candidate answers after one prompt. Scoring it fails if a recurrent layer
    cannot continue from a stored state with several tokens at once. The test runs on a new decoder
    with the same settings. With `in_step`, all ranks must call this function.
    """
    causal_lm = causal_lm_of(model)
    fresh = PagedDecoder(model, decoder.reaches, decoder.speedups)

    def prove() -> None:
        tokens = random_tokens(causal_lm, 12).tolist()
        prompt = tokens[:6]
        last_choice = tokens[8:]
        tree = Tree([tokens[6:8], last_choice])
        row = Context(prompt + tree.tokens, len(tokens), tree)
        fresh.start(row, [], [])
        ours = fresh.logits([], [row])[-3:]
        check_against(causal_lm, ours, lambda: _own_logits(model, prompt + last_choice[:-1])[-3:])

    return failure_reason(model, prove, in_step)


class _PictureVerdict(NamedTuple):
    reason: str | None
    layers: set[torch.nn.Module]


def why_no_pictures(
    decoder: PagedDecoder | None, model: PreTrainedModel, in_step: bool
) -> str | None:
    """Set the decoder up for pictures, or return why rows with pictures must run one at a time.

    Raises UserError if the model cannot be given pictures at all. The test runs on a new decoder
    with the same settings. With `in_step`, all ranks must call this function.
    """
    # The test runs the tower, and training opens an engine at each validation. So the verdict is
    # kept with the model. Ranks in step have their own, as each of them must take part.
    verdicts = vars(causal_lm_of(model)).setdefault("detllm_picture_verdicts", {})
    key = (in_step, decoder.speedups if decoder else None)
    if key not in verdicts:
        verdicts[key] = _try_pictures(decoder, model, in_step)
    verdict: _PictureVerdict = verdicts[key]
    if decoder:
        decoder.layers_seeing_pictures = verdict.layers
    return verdict.reason


def _try_pictures(
    decoder: PagedDecoder | None, model: PreTrainedModel, in_step: bool
) -> _PictureVerdict:
    layers: set[torch.nn.Module] = set()
    with probing(model) as sample:
        vision = sample.vision
        reason = None if vision.places_features else prove_features(sample, in_step)
        if reason or decoder is None:
            return _PictureVerdict(reason or "its text is decoded so too", layers)

        def prove() -> None:
            types = vision.token_types([sample.example], (1, len(sample.example.input_ids)))
            layers.update(layers_seeing_pictures(vision.causal_lm, types))
            fresh = PagedDecoder(model, decoder.reaches, decoder.speedups)
            fresh.layers_seeing_pictures = layers
            _prove_picture(fresh, model, sample)

        return _PictureVerdict(failure_reason(model, prove, in_step), layers)


def _prove_picture(decoder: PagedDecoder, model: PreTrainedModel, sample: PictureProbe) -> None:
    """Raise unless a row with a picture gets the logits of the model's pass on its own inputs.

    The row prefills while a row of text decodes, and then both decode.
    """
    causal_lm = causal_lm_of(model)
    tokens = sample.example.input_ids.tolist()
    text = Context(random_tokens(causal_lm, 4).tolist(), max_length=32)
    row = Context(tokens[:-_STEPS_AFTER_A_PICTURE], len(tokens), prompt=sample.example)
    decoder.start(text, [], [])
    decoder.logits([], [text])
    text.tokens.append(tokens[-1])
    decoder.start(row, [text], [])
    ours = [decoder.logits([text], [row])[1].clone()]
    for token in tokens[-_STEPS_AFTER_A_PICTURE:]:
        text.tokens.append(token)
        row.tokens.append(token)
        ours.append(decoder.logits([text, row], [])[1].clone())

    def own() -> torch.Tensor:
        return model(**sample.own_inputs, use_cache=False).logits[0, -len(ours) :]

    check_against(causal_lm, torch.stack(ours), own)


def _own_logits(model: PreTrainedModel, tokens: list[int]) -> torch.Tensor:
    """Return the logits of the model's plain pass, of shape (tokens, vocabulary)."""
    return model(input_ids=torch.tensor([tokens], device=model.device), use_cache=False).logits[0]
