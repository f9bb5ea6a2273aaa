"""Tiny models of today's families, set up so that what is special about each really shows."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support import tiny

WINDOW = 10
_WINDOWS = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_LATENT = {
    "num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8, "v_head_dim": 8,
}  # fmt: skip
_MAMBA = {"mamba_d_state": 8, "mamba_n_heads": 4, "mamba_d_head": 16, "mamba_chunk_size": 16}

FAMILIES = {
    "llama": {},
    "qwen3": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "qwen3_5_text": {
        "head_dim": 32, "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "gemma2": _WINDOWS | {
        "attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 8,
    },
    "gemma3_text": _WINDOWS | {"query_pre_attn_scalar": 8},
    "gemma4_text": {
        "num_hidden_layers": 4, "sliding_window": WINDOW, "num_kv_shared_layers": 2,
        "layer_types": _WINDOWS["layer_types"] * 2, "global_head_dim": 16, "pad_token_id": 2,
        "final_logit_softcapping": 2.0, "vocab_size_per_layer_input": 320,
        "hidden_size_per_layer_input": 8,
    },
    "gpt_oss": _WINDOWS | _EXPERTS,
    "mixtral": _EXPERTS | {"sliding_window": WINDOW},
    "deepseek_v3": _LATENT | {
        "n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1,
        "first_k_dense_replace": 1, "moe_intermediate_size": 16,
    },
    "granite": {"logits_scaling": 2.0, "attention_multiplier": 0.2, "residual_multiplier": 0.5},
    "phi3": {"sliding_window": WINDOW},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 16},
}  # fmt: skip

# Of the same kinds. No line of the package names them.
RELATIVES = {
    "cohere2": _WINDOWS | {"logit_scale": 0.5},
    "llama4_text": _EXPERTS | {
        "attention_chunk_size": WINDOW, "no_rope_layers": [1, 0], "floor_scale": 4,
        "intermediate_size_mlp": 64,
    },
    "phimoe": _EXPERTS | {"sliding_window": WINDOW, "router_jitter_noise": 0.0},
    "minicpm3": _LATENT | {"dim_model_base": 16, "scale_emb": 2, "tie_word_embeddings": False},
    "granitemoehybrid": _EXPERTS | _MAMBA | {
        "layer_types": ["mamba", "attention"], "shared_intermediate_size": 32,
    },
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 64, "lm_head_multiplier": 0.5},
    "mamba": {},
}  # fmt: skip

_VISION = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4}
_LAYERS = {"num_hidden_layers": 1, "num_attention_heads": 2}
MULTIMODAL = {
    "gemma3": ("gemma3_text", _LAYERS | {"image_size": 16}),
    "qwen3_5": (
        "qwen3_5_text",
        {"depth": 1, "num_heads": 2, "num_position_embeddings": 16, "out_hidden_size": 32},
    ),
    "gemma4": (
        "gemma4_text",
        _LAYERS | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
    ),
    "mistral3": ("llama", _LAYERS | {"model_type": "pixtral", "image_size": 16, "head_dim": 8}),
}  # fmt: skip


def model(name, **overrides):
    """With weights large enough for caps and windows to change the result."""
    if name not in MULTIMODAL:
        options = {"initializer_range": 0.2} | (FAMILIES | RELATIVES)[name]
        return tiny.model(name, **options | overrides)
    text, vision = MULTIMODAL[name]
    text_config = model(text, **overrides).config.to_dict()
    config = AutoConfig.for_model(name, text_config=text_config, vision_config=_VISION | vision)
    torch.manual_seed(0)
    built = AutoModelForImageTextToText.from_config(config)
    built.generation_config.eos_token_id = 1
    return built


def for_kernels(name):
    """Overrides. A GPU's kernels want heads of at least 16, and round more than a CPU does."""
    latent = ("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim", "head_dim")
    widths = dict.fromkeys(latent, 16) if name == "deepseek_v3" else {"head_dim": 32}
    return widths | {"initializer_range": 0.05}


def save(folder, name, **overrides):
    model(name, **overrides).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def load(folder, name):
    kind = AutoModelForImageTextToText if name in MULTIMODAL else AutoModelForCausalLM
    return kind.from_pretrained(folder)
