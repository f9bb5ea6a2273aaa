"""Extends a base BPE tokenizer with the tokens of a second tokenizer.

The new tokens are built by new merges, which have lower priority than all of the base's merges.
Only tokens with a non-ASCII character are added, so ASCII text keeps its token ids.
"""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from determined_llm.tokenizer.training import WORD_PATTERN
from determined_llm.utils.errors import UserError

_CHARACTER_OF_BYTE = bytes_to_unicode()
_BYTE_OF_CHARACTER = {character: byte for byte, character in _CHARACTER_OF_BYTE.items()}
_SPACE = "▁"  # SentencePiece's symbol for a space.
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")


class _Merges:
    """A BPE model's vocabulary and merge list, which are edited in place in its `description`.

    The description is the parsed `tokenizer.json`. A `byte_level` model's pieces spell bytes, each
    as one printable character. Any other model's pieces are text.
    """

    def __init__(self, description: dict[str, Any], byte_level: bool) -> None:
        self._vocabulary: dict[str, int] = description["model"]["vocab"]
        self._merges: list[list[str]] = description["model"]["merges"]
        self._ranks = {(left, right): rank for rank, (left, right) in enumerate(self._merges)}
        self._byte_level = byte_level
        # Put the added tokens into the vocabulary to pin their ids. Otherwise the library would
        # renumber them to come after the enlarged vocabulary.
        for added in description["added_tokens"]:
            self._vocabulary.setdefault(added["content"], added["id"])
        self._new_ids = itertools.count(max(self._vocabulary.values()) + 1)

    def add(self, token: bytes) -> None:
        """Add the pieces and merges that encode `token` as one token, or skip it if impossible."""
        if self._byte_level:
            pieces = [_CHARACTER_OF_BYTE[byte] for byte in token]
        elif token.decode(errors="ignore").encode() == token:
            pieces = list(token.decode().replace(" ", _SPACE))
        else:
            return  # Not valid UTF-8, so only a byte-level model could represent the token.
        if any(piece not in self._vocabulary and self._is_ascii(piece) for piece in pieces):
            return  # A new ASCII piece would change the ids of ASCII text.
        for piece in pieces:
            self._define(piece)
        # Apply the existing merges, which have priority, then add merges for the remaining pieces.
        pieces = self._apply_merges(pieces)
        while len(pieces) > 1:
            pairs = itertools.pairwise(pieces)
            pair = next(each for each in pairs if not self._is_ascii("".join(each)))
            self._ranks[pair] = len(self._merges)
            self._merges.append(list(pair))
            self._define("".join(pair))
            pieces = self._apply_merges(pieces)

    def _define(self, piece: str) -> None:
        if piece not in self._vocabulary:
            self._vocabulary[piece] = next(self._new_ids)

    def _is_ascii(self, piece: str) -> bool:
        return _as_bytes(piece, self._byte_level).isascii()

    def _apply_merges(self, pieces: list[str]) -> list[str]:
        """Join neighbours as BPE does, by the best-ranked merge first, until no merge applies."""
        while True:
            applicable = [
                (self._ranks[pair], index)
                for index, pair in enumerate(itertools.pairwise(pieces))
                if pair in self._ranks
            ]
            if not applicable:
                return pieces
            _, index = min(applicable)
            pieces = [*pieces[:index], pieces[index] + pieces[index + 1], *pieces[index + 2 :]]


def merge_tokenizers(
    base: PreTrainedTokenizerBase, extra: PreTrainedTokenizerBase
) -> PreTrainedTokenizerBase:
    """Return a new tokenizer that has `base`'s ids and settings, and `extra`'s non-ASCII tokens.

    Raise `UserError` if `base` is not a plain BPE tokenizer, if its byte-level pre-tokenizer sets
    both `add_prefix_space` and `use_regex`, or if `extra` has no non-ASCII token.
    """
    description = json.loads(base.backend_tokenizer.to_str())
    model = description["model"]
    if model["type"] != "BPE" or model["continuing_subword_prefix"] or model["end_of_word_suffix"]:
        raise UserError(
            f"{base.name_or_path} is not a plain BPE tokenizer, so it cannot take merges. "
            "Use one of the GPT-2, NeoX, Falcon or Llama families."
        )
    merges = _Merges(description, _is_byte_level(description))
    tokens = [token for token in _tokens(extra) if not token.isascii()]
    if not tokens:
        raise UserError(
            "The extra vocabulary has only ASCII tokens, and merging leaves ASCII text as it is. "
            "Train it on text in the new script."
        )
    for token in tokens:
        merges.add(token)
    description["pre_tokenizer"] = _keeping_marks(description["pre_tokenizer"])
    # Use the generic class: a model family's class would rebuild the pre-tokenizer on loading.
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(description)),
        chat_template=base.chat_template,
        model_max_length=base.model_max_length,
        clean_up_tokenization_spaces=False,
        **base.special_tokens_map,
    )


def _is_byte_level(description: dict[str, Any]) -> bool:
    return '"ByteLevel"' in json.dumps([description["pre_tokenizer"], description["decoder"]])


def _as_bytes(token: str, byte_level: bool) -> bytes:
    if byte_level:
        return bytes(_BYTE_OF_CHARACTER[character] for character in token)
    return token.replace(_SPACE, " ").encode()


def _tokens(tokenizer: PreTrainedTokenizerBase) -> Iterator[bytes]:
    """Yield the tokens as bytes in id (training) order, without added or byte-fallback tokens."""
    byte_level = _is_byte_level(json.loads(tokenizer.backend_tokenizer.to_str()))
    vocabulary = tokenizer.get_vocab()
    added = tokenizer.get_added_vocab()
    for token in sorted(vocabulary, key=vocabulary.get):
        if token not in added and not _BYTE_TOKEN.fullmatch(token):
            yield _as_bytes(token, byte_level)


def _keeping_marks(step: dict[str, Any] | None) -> dict[str, Any] | None:
    """Return a pre-tokenizer's description, changed to keep combining marks with their letters."""
    if step is None:
        return None
    if step["type"] == "Sequence":
        return step | {"pretokenizers": [_keeping_marks(each) for each in step["pretokenizers"]]}
    if step["type"] == "Split" and "Regex" in step["pattern"]:
        pattern = step["pattern"]["Regex"].replace(r"\p{L}+", r"[\p{L}\p{M}]+")
        return step | {"pattern": {"Regex": pattern}}
    if step["type"] == "Digits":
        # Split on ASCII digits only. Falcon runs this step after the byte-level mapping, where one
        # byte of a multi-byte letter may appear as "¹", which `Digits` treats as a digit.
        return _split("[0-9]" if step["individual_digits"] else "[0-9]+")
    if step["type"] != "ByteLevel" or not step["use_regex"]:
        return step
    if step["add_prefix_space"]:
        raise UserError("The base tokenizer sets add_prefix_space, which cannot be kept. Unset it.")
    return {
        "type": "Sequence",
        "pretokenizers": [_split(WORD_PATTERN), step | {"use_regex": False}],
    }


def _split(pattern: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
