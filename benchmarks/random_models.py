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
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
SHAPES = {
    "tiny": (64, 128, 2, 4, 2, 512),
    "400m": (1024, 4096, 22, 16, 4, 32000),
    "1b": (2048, 5632, 20, 32, 4, 32000),
    "1.5b": (1536, 8960, 28, 12, 2, 151936),
    "8b": (4096, 14336, 32, 32, 8, 128256),
}


def save_llama(folder: Path, shape: str, dtype: torch.dtype = torch.float32) -> Path:
    """Save a Llama with a tokenizer of bytes. It hardly ever picks its end, so answers are full."""
    config = transformers.LlamaConfig(
        **dict(zip(_NAMES, SHAPES[shape], strict=True)),
        eos_token_id=TOKENS,
        tie_word_embeddings=shape == "1.5b",  # As in Qwen2.5-1.5B, whose sizes these are.
    )
    transformers.set_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.lm_head.weight.data[TOKENS] = 0
    model.save_pretrained(folder, max_shard_size="2GB")
    del model
    torch.cuda.empty_cache()
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    # No text is encoded as a filler, but a sampled one must have a text.
    fillers = [f"w{number}" for number in range(TOKENS + 1, config.vocab_size)]
    vocabulary = {token: number for number, token in enumerate([*alphabet, "</s>", *fillers])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", pad_token="</s>", chat_template=_TEMPLATE
    ).save_pretrained(folder)
    return folder
