"""A function of the user's, named as `FILE.py:NAME`, and the files that such code imports."""

import ast
import functools
import importlib.util
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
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


def imported_files(named: Iterable[Path]) -> list[Path]:
    """These, and the modules beside them or in the current folder that they come to import."""
    found: set[Path] = set()
    waiting = [(path, path.parent) for path in named]
    while waiting:
        path, home = waiting.pop()
        if (path := Path(os.path.normpath(path))) not in found and path.is_file():
            found.add(path)
            waiting += [(other, home) for other in _imports_of(path, home)]
    return sorted(found)


def _imports_of(path: Path, home: Path) -> Iterator[Path]:
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):  # Running it reports that.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package, level = getattr(node, "module", None) or "", getattr(node, "level", 0)
            roots = [path.joinpath(*[".."] * level)] if level else [home, Path()]
            for root, alias in itertools.product(roots, node.names):
                yield from module_files(root, f"{package}.{alias.name}".lstrip("."))


def module_files(root: Path, name: str) -> Iterator[Path]:
    """Where the files that importing `name` runs would lie."""
    if name.partition(".")[0] != "determined_llm":  # A project may hold a copy, for its cluster.
        for part in name.split("."):
            yield from (root / f"{part}.py", root / part / "__init__.py")
            root /= part
