"""Cuts documents into windows, and scores them."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from determined_llm.config.data_settings import Source
from determined_llm.config.inference_settings import Generation
from determined_llm.data.reading.layouts import Layouts
from determined_llm.data.reading.sources import open_source
from determined_llm.data.tokens.encoding import IGNORE, Encoder, EncodingConfig
from determined_llm.data.tokens.summary import row_remarks
from determined_llm.inference.engines.finite import NOT_FINITE, broken_model
from determined_llm.inference.inputs import template_of
from determined_llm.inference.ledger import Batches, Record
from determined_llm.rendering.chat import ChatFormat
from determined_llm.rendering.example import Example
from determined_llm.utils.console import log

_TOKENS_IN_A_PASS = {"cpu": 1024}
_TOKENS_ELSEWHERE = 4096


def windows(document: Example, size: int, stride: int) -> Iterator[Example]:
    """No token is scored twice. A window's first is never scored, as nothing precedes it."""
    scored = 0
    for start in range(0, len(document.input_ids), stride):
        labels = document.labels[start : start + size].copy()
        labels[: max(scored - start, 1)] = IGNORE
        scored = start + len(labels)
        if (labels != IGNORE).any():
            yield Example(document.input_ids[start:scored], labels)


@dataclasses.dataclass
class Documents:
    """A text file as it stands; a `text` row, or a row's replies, as training sees them."""

    source: Source
    tokenizer: PreTrainedTokenizerBase
    most: int | None
    settings: Generation

    def __post_init__(self) -> None:
        self.opened = open_source(self.source, "hyperparameters.input", "test")
        self._has_warned = False

    def __iter__(self) -> Iterator[Example]:
        return itertools.chain(self._texts(), self._rows())

    def _texts(self) -> Iterator[Example]:
        for text in self.opened.whole_texts():
            tokens = np.array(self.tokenizer(text, verbose=False)["input_ids"], np.int32)
            yield Example(tokens, tokens)

    def layouts(self) -> Layouts:
        return Layouts(self.source.columns, prefer_text=False, template=template_of(self.settings))

    def _rows(self) -> Iterator[Example]:
        layouts = self.layouts()
        rows = itertools.islice(self.opened.rows(layouts.is_header, texts=False), self.most)
        if first := next(rows, None):
            settings = self.settings
            chat = ChatFormat(
                self.tokenizer,
                None,
                settings.template_arguments,
                settings.special_tokens,
                section="generation",
                system=settings.system,
            )
            recipe = EncodingConfig(self.tokenizer, chat, 2**31, "drop")
            encoder = Encoder(recipe, layouts)
            yield from (example for _, example in encoder.encode(itertools.chain([first], rows)))
            for warning in [] if self._has_warned else row_remarks(encoder.account())[1]:
                log.warning("%s: %s", self.source.path, warning)
            self._has_warned = True


@torch.no_grad()
def score(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    numbered: Iterable[tuple[int, Example]],
) -> Batches:
    budget = _TOKENS_IN_A_PASS.get(model.device.type, _TOKENS_ELSEWHERE)
    batch: list[tuple[int, Example]] = []
    for item in numbered:
        longest = max(len(window.input_ids) for _, window in (*batch, item))
        if batch and longest * (len(batch) + 1) > budget:
            yield _score_batch(model, tokenizer, batch)
            batch = []
        batch.append(item)
    if batch:
        yield _score_batch(model, tokenizer, batch)


def _score_batch(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, batch: list[tuple[int, Example]]
) -> list[Record]:
    # Padded on the right, where a causal model never looks.
    rows = [torch.tensor(window.input_ids, dtype=torch.int64) for _, window in batch]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(model.device)
    records = []
    for (number, window), logits in zip(
        batch, model(input_ids=ids, use_cache=False).logits, strict=True
    ):
        targets = torch.tensor(window.labels[1:], dtype=torch.int64, device=model.device)
        loss = F.cross_entropy(logits[: len(targets)].float(), targets, reduction="sum")
        if not loss.isfinite():
            raise broken_model(f"Cannot score window {number + 1}: {NOT_FINITE}")
        scored = window.labels[window.labels != IGNORE].tolist()
        text = tokenizer.decode(
            scored, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        out = {"loss": loss.item(), "tokens": len(scored), "bytes": len(text.encode())}
        records.append({"row": number, "out": out, "tokens": len(scored)})
    return records


def summarize(scored: list[dict[str, float]]) -> dict[str, float]:
    loss, tokens, size = (
        sum(window[key] for window in scored) for key in ("loss", "tokens", "bytes")
    )
    return {
        "perplexity": math.exp(min(loss / tokens, 700)),
        "loss": loss / tokens,
        "bits_per_byte": loss / math.log(2) / max(size, 1),
        "tokens": tokens,
    }
