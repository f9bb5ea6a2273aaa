"""Train language models on a Determined cluster or on one machine.

The names in `__all__` are the whole Python API. Every submodule is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from determined_llm.utils.version import __version__ as __version__

if TYPE_CHECKING:
    from determined_llm.api import run
    from determined_llm.callback.events import DeterminedCallback
    from determined_llm.runtime.launch import hyperparameters
    from determined_llm.utils.errors import UserError

__all__ = ["DeterminedCallback", "UserError", "hyperparameters", "run"]

_HOMES = {
    "DeterminedCallback": "callback.events",
    "UserError": "utils.errors",
    "hyperparameters": "runtime.launch",
    "run": "api",
}


def __getattr__(name: str) -> Any:
    # Lazy, so that the command line starts without torch.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
