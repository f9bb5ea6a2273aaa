"""Writes the tokenizer files from which llama.cpp's converter builds a GGUF file's vocabulary.

For a SentencePiece tokenizer, such as Gemma's or Llama 2's, the converter needs `tokenizer.model`.
Without it, it fails or gives all tokens one score, and llama.cpp then splits words wrongly.
transformers does not save that file, so it is rebuilt here from the merges in `tokenizer.json`.
"""

import json
import re
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from determined_llm.models.gguf_template import gguf_template
from determined_llm.rendering.renderer import Renderer
from determined_llm.rendering.templates import adds_bos
from determined_llm.storage import files

_SPACE = "\u2581"  # SentencePiece writes a space as this character.
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
# `detllm tokenizer` changes the pattern that splits text into words, so that a letter keeps its
# combining marks. Each pair is found in one of the resulting patterns, and in no published one.
_OUR_WORD_PATTERNS = (
    (r" ?[\p{L}\p{M}]+|", r"| ?\p{N}+|"),  # This comes from GPT-2's pattern.
    (r"[\p{L}\p{M}]+", r"[^\s\p{L}\p{N}]+"),  # This comes from Llama 3's and Qwen2's.
)


def is_sentencepiece(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Return whether the tokenizer is a BPE on characters, which falls back to bytes."""
    model = tokenizer.backend_tokenizer.model
    return bool(getattr(model, "byte_fallback", False)) and _SPACE in tokenizer.get_vocab()


def was_made_here(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Return whether `detllm tokenizer` gave this tokenizer rules that llama.cpp cannot follow.

    The converter does not always notice. It recognizes a tokenizer by the tokens of one sample
    text, which a merge leaves as they are if the text lacks the new script.
    """
    description = json.loads(tokenizer.backend_tokenizer.to_str())
    if is_sentencepiece(tokenizer):
        return _lacks_merges(description["model"], set(tokenizer.get_added_vocab()))
    splitter = description["pre_tokenizer"] or {}
    for step in splitter.get("pretokenizers", [splitter]):
        for part in step.get("pretokenizers", [step]):
            pattern = part.get("pattern", {}).get("Regex", "")
            if any(one in pattern and other in pattern for one, other in _OUR_WORD_PATTERNS):
                return True
    return False


def _lacks_merges(model: dict[str, Any], added: set[str]) -> bool:
    """Return whether two tokens spell a third one that is not ASCII, and no merge joins them.

    SentencePiece joins any such two, and so does llama.cpp.
    """
    tokens = model["vocab"].keys() - added
    merges = set(map(tuple, model["merges"]))
    for token in tokens:
        if token.replace(_SPACE, " ").isascii():
            continue
        for cut in range(1, len(token)):
            pair = (token[:cut], token[cut:])
            if tokens.issuperset(pair) and pair not in merges:
                return True
    return False


def write_tokenizer(tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """Save the tokenizer in `folder`, in the form that llama.cpp's converter needs."""
    tokenizer.save_pretrained(folder)
    settings = files.read_json(folder / "tokenizer_config.json")
    if tokenizer.chat_template:
        settings["chat_template"] = gguf_template(tokenizer)
        # Make the token that ends a reply the end token. llama.cpp stops only there, and at tokens
        # whose spelling it knows.
        stops = Renderer(tokenizer).stop_tokens
        if tokenizer.eos_token not in stops:
            settings["eos_token"] = stops[0]
    if is_sentencepiece(tokenizer):
        (folder / "tokenizer.model").write_bytes(_sentencepiece_model(tokenizer))
        # State these, because llama.cpp takes both to be true for such a tokenizer.
        settings["add_bos_token"] = adds_bos(tokenizer)
        settings["add_prefix_space"] = _adds_space(tokenizer)
    files.write_text(folder / "tokenizer_config.json", json.dumps(settings))


def _adds_space(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Return whether the text in a prompt gains a leading space.

    llama.cpp adds one both at the start and after each special token, or nowhere. transformers may
    add one at the start alone, which a chat does not show since it starts with a special token.
    """
    before = tokenizer.eos_token if tokenizer.chat_template else ""
    return _SPACE in "".join(tokenizer.tokenize(before + "a")).removeprefix(before)


def _sentencepiece_model(tokenizer: PreTrainedTokenizerBase) -> bytes:
    """Return a `tokenizer.model` with this tokenizer's tokens, the added ones too.

    SentencePiece joins the two neighbours that spell the token with the highest score. So a
    token's score is minus the rank of the first merge that gives it.
    """
    from sentencepiece import sentencepiece_model_pb2

    description = json.loads(tokenizer.backend_tokenizer.to_str())
    merges = description["model"]["merges"]
    ranks: dict[str, int] = {}
    for rank, (left, right) in enumerate(merges):
        ranks.setdefault(left + right, rank)
    ids = tokenizer.get_vocab()
    tokens = {index: token for token, index in ids.items()}
    for byte in range(128):
        # Gemma has a tab in place of that byte's token, and SentencePiece requires all the bytes.
        if f"<0x{byte:02X}>" not in ids and chr(byte) in ids:
            tokens[ids[chr(byte)]] = f"<0x{byte:02X}>"
    added = tokenizer.added_tokens_decoder

    model = sentencepiece_model_pb2.ModelProto(  # type: ignore[attr-defined]
        trainer_spec={"model_type": "BPE", "byte_fallback": True}
    )
    for index in range(max(tokens) + 1):
        token = tokens.get(index)
        if token is None:
            kind = "UNUSED"
            token = f"[PAD{index}]"
        elif token == (description["model"]["unk_token"] or tokenizer.unk_token):
            kind = "UNKNOWN"
        elif _BYTE_TOKEN.fullmatch(token):
            kind = "BYTE"
        elif index in added and added[index].special:
            kind = "CONTROL"
        elif index in added and _SPACE not in token:  # Runs of spaces arise from merges.
            kind = "USER_DEFINED"
        else:
            kind = "NORMAL"
        model.pieces.add(piece=token, score=-ranks.get(token, len(merges)), type=kind)
    return bytes(model.SerializeToString())
