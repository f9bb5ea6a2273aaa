"""Finds the fastest way to decode that gives the model's own logits, on the device at hand."""

import dataclasses
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from determined_llm.forward import probe
from determined_llm.forward.reach import Reach, measure_attention
from determined_llm.inference.engines.local.choices import Tree
from determined_llm.inference.engines.local.cuda import SpanPass
from determined_llm.inference.engines.local.decoders import PagedDecoder, Speedups
from determined_llm.inference.engines.local.kv_cache import Context
from determined_llm.models import upstream
from determined_llm.models.loading import causal_lm_of
from determined_llm.models.traits import mixers_of

_LONGEST_MEASURED = 2**18  # No window or chunk is nearly as long.


class Proved(NamedTuple):
    decoder: PagedDecoder | None
    paths: dict[str, tuple[object, str | None]]
    """Those taken, each with the reason if it is not the fastest."""
    block_bytes: int = 0
    row_bytes: int = 0


def device_kind(model: PreTrainedModel) -> str:
    return str(model.device.type)


def fastest_decoder(model: PreTrainedModel, max_length: int, in_step: bool) -> Proved:
    causal_lm, reaches = causal_lm_of(model), dict[torch.nn.Module, Reach]()

    def prove(decoder: PagedDecoder) -> None:
        # A model of recurrent layers alone has no attention to replace.
        if not reaches and (upstream.can_replace_attention(causal_lm) or not mixers_of(causal_lm)):
            layers = measure_attention(causal_lm, min(max_length, _LONGEST_MEASURED))
            reaches.update({module: layer.reach for module, layer in layers.items()})
        _prove(decoder, model)

    def attempt(speedups: Speedups) -> tuple[PagedDecoder, str | None]:
        decoder = PagedDecoder(model, reaches, speedups)
        return decoder, probe.why_not(model, lambda: prove(decoder), in_step)

    kind, why_gathered = device_kind(model), None
    decoder, reason = attempt(Speedups(spans=kind != "cpu", flash=kind == "cuda"))
    if reason and kind == "cuda":
        why_gathered, (decoder, reason) = reason, attempt(Speedups(spans=True))
    if reason:
        return Proved(None, {"decoding": ("row by row", reason)})
    paths: dict[str, tuple[object, str | None]] = {"decoding": ("paged", None)}
    sizes, last = (decoder.cache.block_bytes(), decoder.states.row_bytes()), decoder.last_pass
    if kind == "cuda" and isinstance(last, SpanPass):
        if not why_gathered and last.gathering_layers:
            why_gathered = (
                f"{last.gathering_layers} of {len(reaches)} layers have fp32 values, a soft "
                "cap, chunks or a head size that the flash kernel lacks"
            )
        paths["decoding_attention"] = "gathered" if why_gathered else "flash", why_gathered
        reason = "the ranks exchange values in each layer"
        if not in_step:
            replaying, reason = attempt(dataclasses.replace(decoder.speedups, graphs=True))
            decoder = decoder if reason else replaying
        paths["decoding_graphs"] = not reason, reason
    decoder.reset()
    return Proved(decoder, paths, *sizes)


def _prove(decoder: PagedDecoder, model: PreTrainedModel) -> None:
    causal_lm = causal_lm_of(model)
    tokens = probe.random_tokens(causal_lm, 32).tolist()
    first, second = Context(tokens[:7], 32), Context(tokens[:5] + tokens[10:20], 32)
    decoder.start(first, [], [])
    decoder.logits([], [first])
    first.tokens.append(tokens.pop())
    decoder.start(second, [first], [])
    ours = decoder.logits([first], [second])
    # An accelerator takes another kernel where no row starts. The last step replays any graph.
    orders = [(second, first), (first, second)] if decoder.speedups.spans else []
    for rows in orders:
        for row in rows:
            row.tokens.append(tokens.pop())
        ours = torch.cat([ours, decoder.logits(rows, [])[[rows.index(first), rows.index(second)]]])

    def own() -> torch.Tensor:
        each = [_own_logits(model, row.tokens)[-1 - len(orders) :] for row in (first, second)]
        return torch.stack(each, 1).flatten(0, 1)

    probe.check_against(causal_lm, ours, own)


def why_no_trees(decoder: PagedDecoder, model: PreTrainedModel, in_step: bool) -> str | None:
    """A recurrent layer may be unable to go on from a state with several tokens at once."""
    trial = PagedDecoder(model, decoder.reaches, decoder.speedups)

    def prove() -> None:
        tokens = probe.random_tokens(causal_lm_of(model), 12).tolist()
        prompt, tree = tokens[:6], Tree([tokens[6:8], tokens[8:]])
        row = Context(prompt + tree.tokens, len(tokens), tree)
        trial.start(row, [], [])
        ours, path = trial.logits([], [row])[-3:], prompt + tokens[8:-1]
        probe.check_against(causal_lm_of(model), ours, lambda: _own_logits(model, path)[-3:])

    return probe.why_not(model, prove, in_step)


def _own_logits(model: PreTrainedModel, tokens: list[int]) -> torch.Tensor:
    return model(input_ids=torch.tensor([tokens], device=model.device), use_cache=False).logits[0]
