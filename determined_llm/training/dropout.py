"""`disable_dropout`. A model keeps its rates in its modules, or reads them from its config."""

import contextlib
from collections.abc import Iterator

import torch
from transformers import PreTrainedConfig


def _rates(holder: object) -> dict[str, float]:
    """Also outside `Dropout` modules: attention keeps its rate as a number."""
    word = "p" if isinstance(holder, torch.nn.Dropout) else "drop"
    return {n: v for n, v in vars(holder).items() if word in n and isinstance(v, float)}


def disable_in_modules(model: torch.nn.Module) -> None:
    for module in model.modules():
        vars(module).update(dict.fromkeys(_rates(module), 0.0))


@contextlib.contextmanager
def disabled_in_config(config: PreTrainedConfig) -> Iterator[None]:
    """Only for a while, since the config is saved with the model. Falcon reads it in each pass."""
    rates = _rates(config)
    vars(config).update(dict.fromkeys(rates, 0.0))
    try:
        yield
    finally:
        vars(config).update(rates)
