"""Small SentencePiece tokenizers in the forms that Gemma, Llama 2 and Phi-3 are published in."""

import functools
import io

import sentencepiece
from tokenizers import AddedToken
from transformers import GemmaTokenizer, LlamaTokenizer
from transformers.tokenization_utils_base import generate_merges

from tests.support import tiny
from tests.support.data import TRL_TEMPLATES

TEXT = "Where is my parcel? It left on Monday,  and the café says:\n\n\tplease wait 12 days."
_TURNS = ["<start_of_turn>", "<end_of_turn>"]


@functools.cache
def original():
    """Return SentencePiece's own tokenizer. Its special tokens have the ids of Gemma's."""
    written = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([TEXT, *(row["prompt"] for row in tiny.rows(20))]),
        model_writer=written,
        model_type="bpe",
        vocab_size=500,
        byte_fallback=True,
        add_dummy_prefix=False,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        control_symbols=[*(f"<unused{index}>" for index in range(102)), *_TURNS],
        pad_id=0,
        eos_id=1,
        bos_id=2,
        unk_id=3,
        pad_piece="<pad>",
        eos_piece="<eos>",
        bos_piece="<bos>",
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=written.getvalue())


def _tokenizer(kind, renamed, family, **options):
    pieces = map(original().id_to_piece, range(original().vocab_size()))
    vocabulary = {renamed.get(piece, piece): index for index, piece in enumerate(pieces)}
    made = kind(vocab=vocabulary, merges=generate_merges(vocabulary), **options)
    made.chat_template = family and (TRL_TEMPLATES / f"{family}.jinja").read_text()
    return made


def gemma(family="gemma3"):
    """As in Gemma, a tab stands in place of its byte's token. `family` names a template of TRL."""
    options = {"add_bos_token": True, "extra_special_tokens": _TURNS, "mask_token": "<unused0>"}
    return _tokenizer(GemmaTokenizer, {"<0x09>": "\t"}, family, **options)


def llama(family=None, **options):
    renamed = {"<bos>": "<s>", "<eos>": "</s>"}
    return _tokenizer(LlamaTokenizer, renamed, family, add_bos_token=True, **options)


def phi3():
    """Its markers lie beyond SentencePiece's tokens, and swallow the white space after them."""
    made = llama("phi3", legacy=True)
    made.add_bos_token = False
    markers = ["<|system|>", "<|user|>", "<|assistant|>", "<|end|>"]
    made.add_tokens([AddedToken(marker, rstrip=True, special=True) for marker in markers])
    made.add_special_tokens({"eos_token": "<|endoftext|>"})
    return made
