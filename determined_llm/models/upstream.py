"""Every private name of a model's that we use. tests/test_upstream.py watches them."""

from typing import Any


def attention_name(model: Any) -> str:
    return str(model.config._attn_implementation)


def can_swap_sdpa_in(model: Any) -> bool:
    return bool(model._supports_sdpa and model._can_set_attn_implementation())


def from_config(kind: Any, config: Any, options: dict[str, Any]) -> Any:
    return kind._from_config(config, **options)
