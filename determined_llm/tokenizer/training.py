"""Trains a byte-level BPE or a unigram tokenizer, streaming the text from a job's data sources."""

import io
import json
from collections.abc import Iterator

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from determined_llm.config import job
from determined_llm.data.reading.layouts import Layouts
from determined_llm.data.reading.long_texts import text_pieces
from determined_llm.data.reading.rows import TextPiece
from determined_llm.data.reading.sources import open_source
from determined_llm.rendering.pictures import MARKER
from determined_llm.rendering.records import Chat, Record, Text
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError

END_OF_TEXT = "<|endoftext|>"
_UNKNOWN = "<unk>"
# GPT-2's pre-tokenization regex, but with combining marks (\p{M}) counted as letters. Otherwise
# Thai and Indic words are split at every vowel sign. Both regexes split ASCII text identically.
WORD_PATTERN = (
    r"'s|'t|'re|'ve|'m|'ll|'d| ?[\p{L}\p{M}]+| ?\p{N}+| ?[^\s\p{L}\p{M}\p{N}]+|\s+(?!\S)|\s+"
)


def train_tokenizer(data: job.Data, settings: job.Tokenizer) -> PreTrainedTokenizerFast:
    """Learn a vocabulary from the texts and chat turns of the training sources in `data`.

    `<|endoftext|>` becomes the BOS, EOS and padding token. If the text is too short to give
    `settings.vocab_size` tokens, a warning says so and the vocabulary is smaller.
    """
    train = _train_bpe if settings.algorithm == "bpe" else _train_unigram
    backend = train(_texts(data), settings.vocab_size)
    if backend.get_vocab_size() < settings.vocab_size:
        log.warning(
            "The text gave only %d of the %d tokens asked for. More text would give more.",
            backend.get_vocab_size(),
            settings.vocab_size,
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=END_OF_TEXT,
        eos_token=END_OF_TEXT,
        pad_token=END_OF_TEXT,
        clean_up_tokenization_spaces=False,
    )


def _texts(data: job.Data) -> Iterator[str]:
    """Yield all training text in short pieces, and refuse a source that has none."""
    for name, source in data.train.items():
        key = ".".join(filter(None, ["hyperparameters.data.train", name]))
        layouts = Layouts(source.columns or data.columns, prefer_text=True)
        items = open_source(source, key, "train").read(layouts.is_header)
        has_text = False
        for item in filter(None, items):
            if isinstance(item, TextPiece):
                record: Record | None = Text(item.text)
            else:
                record = layouts.record(item, opens=False)
            if isinstance(record, Text):
                yield from _cut(record.text, item.where)
            elif isinstance(record, Chat):
                for message in record.messages:
                    yield from _cut(message["content"].replace(MARKER, " "), item.where)
            elif record is not None:
                raise UserError(f"{item.where}: this row holds tokens. A tokenizer needs text.")
            has_text = has_text or record is not None
        if not has_text:
            raise UserError(f"{key}: {source.path} holds no text. Name another source.")


def _cut(text: str, where: str) -> Iterator[str]:
    """Split a text into chunks between words, as training needs many times a text's size in RAM."""
    return (piece.text for piece in text_pieces(io.StringIO(text, newline=""), where))


def _words() -> pre_tokenizers.PreTokenizer:
    return pre_tokenizers.Split(Regex(WORD_PATTERN), "isolated")


def _train_bpe(texts: Iterator[str], size: int) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([_words(), as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def _train_unigram(texts: Iterator[str], size: int) -> Tokenizer:
    """Train a unigram model that writes unseen characters as bytes, so any text round-trips."""
    tokenizer = Tokenizer(models.Unigram())
    tokenizer.pre_tokenizer = _words()
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    trainer = trainers.UnigramTrainer(
        vocab_size=size - 256,  # The tokens for bytes are added below.
        special_tokens=[END_OF_TEXT, _UNKNOWN],
        unk_token=_UNKNOWN,
        show_progress=False,
    )
    try:
        tokenizer.train_from_iterator(texts, trainer)
    except Exception as error:  # The Rust side raises a bare Exception.
        if "not large enough" not in str(error):
            raise
        raise UserError(
            f"A vocabulary of {size} cannot hold the text's characters and 256 bytes. Raise it."
        ) from None
    description = json.loads(tokenizer.to_str())
    description["model"]["vocab"] += [[f"<0x{byte:02X}>", -1e4] for byte in range(256)]
    description["model"]["byte_fallback"] = True
    return Tokenizer.from_str(json.dumps(description))
