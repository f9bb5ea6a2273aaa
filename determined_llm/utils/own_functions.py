"""A function of the user's, named as `FILE.py:NAME`."""

import functools
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from determined_llm.utils.errors import UserError, first_line, near_match


def load_function(text: str, key: str) -> Callable:
    file, _, name = text.rpartition(":")
    if not file.endswith(".py") or not Path(file).is_file():
        raise UserError(f"{key}: expected FILE.py:NAME with a file that exists, got {text!r}.")
    try:
        module = _import(Path(file).resolve())
    except Exception as error:  # It is the user's code.
        problem = f"{type(error).__name__}: {first_line(error)}"
        raise UserError(f"{key}: importing {file} failed ({problem}). Mend it.") from None
    if not callable(function := getattr(module, name, None)):
        hint = near_match(name, vars(module)) or " Define it."
        raise UserError(f"{key}: {file} has no function `{name}`.{hint}")
    return function


@functools.cache
def _import(path: Path) -> ModuleType:
    sys.path.append(str(path.parent))  # So that it can import its neighbours.
    spec = importlib.util.spec_from_file_location(f"detllm_own_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
