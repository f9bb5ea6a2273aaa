"""Turns rendered text into tokens and labels, many texts at a time."""

import itertools
from collections.abc import Sequence

import numpy as np
import tokenizers
from transformers import PreTrainedTokenizerBase

from determined_llm.rendering.example import Example
from determined_llm.rendering.placeholders import Placeholders
from determined_llm.rendering.records import IGNORE, MarkedText, Span
from determined_llm.rendering.special_tokens import QUOTE, Quoter, build_backend
from determined_llm.rendering.templates import adds_bos


class BatchTokenizer:
    """Makes training's examples in two steps, so that the slow one can run on another thread.

    `encode_batch` uses all cores and releases the GIL. `chat_example` or `document_example` then
    labels each result:

        encodings = batch_tokenizer.encode_batch([each.text for each in marked], with_offsets=True)
        examples = list(map(batch_tokenizer.chat_example, marked, encodings))

    `quoter` and `placeholders` are needed only for chats, whose text may hold quoted special tokens
    and pictures.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        quoter: Quoter | None = None,
        placeholders: Placeholders | None = None,
    ) -> None:
        self._placeholders = placeholders or Placeholders(tokenizer, None)
        self._backend = build_backend(tokenizer.backend_tokenizer.to_str())
        self._quoter = quoter
        self._bos_id = tokenizer.bos_token_id if adds_bos(tokenizer) else None
        self._eos_id = tokenizer.eos_token_id
        self._eos_text = tokenizer.eos_token
        apart = self.encode("a") + self.encode("b")
        self.adds_space = apart == self.encode("a b") and apart != self.encode("ab")
        """Whether the tokenizer puts a space before every text, as SentencePiece often does."""

    def encode(self, text: str) -> list[int]:
        """Return the token ids of one text, with no BOS or EOS token added."""
        return list(self._backend.encode(text, add_special_tokens=False).ids)

    def encode_batch(self, texts: list[str], *, with_offsets: bool) -> list[tokenizers.Encoding]:
        """Tokenize the texts in parallel. `chat_example` needs offsets, which take extra time."""
        encode = self._backend.encode_batch if with_offsets else self._backend.encode_batch_fast
        return list(encode(texts, add_special_tokens=False))

    def document_example(
        self, text: str, encoding: tokenizers.Encoding, *, is_first: bool, is_last: bool
    ) -> Example:
        """Return a piece of a plain document, in which every token is learned.

        The document's first piece gains the BOS token if the tokenizer uses one, and its last
        piece gains the EOS token. Neither is added where the text has it already.
        """
        ids = encoding.ids
        if is_first and self._bos_id is not None and ids[:1] != [self._bos_id]:
            ids.insert(0, self._bos_id)
        # Text that a chat template rendered often has a newline after its end token.
        if is_last and ids[-1:] != [self._eos_id] and not text.rstrip().endswith(self._eos_text):
            ids.append(self._eos_id)
        tokens = np.array(ids, np.int32)
        return Example(tokens, tokens)

    def chat_example(self, marked: MarkedText, encoding: tokenizers.Encoding) -> Example:
        """Return a rendered chat, in which the tokens of the marked spans are learned.

        `encoding` is the result of `encode_batch` for `marked.text`, with offsets. Tokens outside
        the spans get the label IGNORE.
        """
        backend = self._backend
        if self._quoter and QUOTE in marked.text:
            backend = self._quoter.backend
            encoding = backend.encode(marked.text, add_special_tokens=False)
        ids = encoding.ids
        offsets = _offsets(encoding)
        # If a token spans both the prompt's end and the reply's start, tokenize the two separately.
        # That matches inference, where the prompt is tokenized alone.
        cuts = _starts_inside_tokens(marked.spans, offsets)
        if cuts:
            cut_ids, cut_offsets = _encode_in_pieces(backend, marked.text, cuts)
            # Use the result only if it decodes to the same text, because some tokenizers put a
            # space before each piece.
            if _spelling(backend, cut_ids) == _spelling(backend, ids):
                ids = cut_ids
                offsets = cut_offsets
        tokens = np.array(ids, np.int32)
        labels = np.where(overlaps(offsets, marked.spans), tokens, IGNORE)
        return self._placeholders.place(Example(tokens, labels.astype(np.int32)), marked.pictures)


def overlaps(offsets: np.ndarray, spans: Sequence[Span]) -> np.ndarray:
    """Return for each token whether one of its characters lies in one of the spans.

    `offsets` has shape `(tokens, 2)`, and holds where each token starts and ends in the text.
    """
    marked = np.zeros(len(offsets), bool)
    for start, end in spans:
        marked |= (offsets[:, 1] > start) & (offsets[:, 0] < end)
    return marked


def _offsets(encoding: tokenizers.Encoding) -> np.ndarray:
    return np.array(encoding.offsets, np.int64).reshape(-1, 2)


def _spelling(backend: tokenizers.Tokenizer, ids: list[int]) -> str:
    return str(backend.decode(ids, skip_special_tokens=False))


def _starts_inside_tokens(spans: Sequence[Span], offsets: np.ndarray) -> list[int]:
    """Return the starts of those spans that begin in the middle of a token."""
    token_starts, token_ends = offsets.T
    return [start for start, _ in spans if ((token_starts < start) & (start < token_ends)).any()]


def _encode_in_pieces(
    backend: tokenizers.Tokenizer, text: str, cuts: list[int]
) -> tuple[list[int], np.ndarray]:
    """Return the ids and offsets of a text in which no token may cross one of the cuts."""
    edges = list(itertools.pairwise([0, *cuts, len(text)]))
    pieces = [text[start:end] for start, end in edges]
    encodings = backend.encode_batch(pieces, add_special_tokens=False)
    ids = []
    offsets = []
    for encoding, (start, _) in zip(encodings, edges, strict=True):
        ids += encoding.ids
        offsets.append(_offsets(encoding) + start)
    return ids, np.concatenate(offsets)
