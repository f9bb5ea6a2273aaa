"""Models with random weights, for benchmarks that need no network."""

from pathlib import Path

import tokenizers
import torch
import transformers

TOKENS = 256
_NAMES = (
    "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "vocab_size",
)  # fmt: skip
SHAPES = {
    "tiny": (64, 128, 2, 4, 2, 512),
    "400m": (1024, 4096, 22, 16, 4, 32000),
    "1b": (2048, 5632, 20, 32, 4, 32000),
    "8b": (4096, 14336, 32, 32, 8, 128256),
}


def save_llama(folder: Path, shape: str, dtype: torch.dtype = torch.float32) -> Path:
    """With a tokenizer of bytes. It has no end token that it would pick, so answers are full."""
    config = transformers.LlamaConfig(
        **dict(zip(_NAMES, SHAPES[shape], strict=True)), eos_token_id=TOKENS
    )
    transformers.set_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.lm_head.weight.data[TOKENS] = 0
    model.save_pretrained(folder, max_shard_size="2GB")
    del model
    torch.cuda.empty_cache()
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: n for n, c in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    ends = {"eos_token": "</s>", "pad_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **ends).save_pretrained(folder)
    return folder
