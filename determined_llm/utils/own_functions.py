"""A function of the user's, named as `FILE.py:NAME`, and the files that such code imports."""

import ast
import contextlib
import functools
import importlib.util
import itertools
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError, first_line, near_match

end_process = os._exit
"""The real `os._exit`, which `refusing_exits` replaces for a while."""


class Exited(UserError):
    """The user's code tried to end the process, which would pass for a finished job."""


@contextlib.contextmanager
def refusing_exits(*allowed: type[BaseException]) -> Iterator[None]:
    """Turn `sys.exit`, `os._exit` and their like into an error that names the calling line."""
    outer, is_main = os._exit, threading.current_thread() is threading.main_thread()
    if is_main:
        os._exit = functools.partial(_exit_by_raising, os.getpid())
    try:
        yield
    except BaseException as error:
        if isinstance(error, (Exception, KeyboardInterrupt, *allowed)):
            raise
        frames = traceback.extract_tb(error.__traceback__)
        # Past our stand-in for `os._exit`, and Python's own `exit`.
        caller = [f for f in frames if f.filename not in (__file__, "<frozen _sitebuiltins>")][-1]
        raise Exited(
            f"{caller.filename}, line {caller.lineno} ended the job before it had a result, with "
            f"{error!r:.200}. Return a value there, or raise an ordinary exception."
        ) from None
    finally:
        if is_main:
            os._exit = outer


def _exit_by_raising(process: int, status: int) -> NoReturn:
    if os.getpid() != process:  # A forked child ends in this way.
        end_process(status)
    if threading.current_thread() is threading.main_thread():
        raise SystemExit(status)
    log.error("error: A thread called os._exit(%d) before the job had a result.", status)
    end_process(status or 1)


def load_function(text: str, key: str) -> Callable:
    """Return the function, guarded by `refusing_exits`."""
    file, _, name = text.rpartition(":")
    if not file.endswith(".py") or not Path(file).is_file():
        raise UserError(f"{key}: expected FILE.py:NAME with a file that exists, got {text!r}.")
    try:
        with refusing_exits():
            module = _import(Path(file).resolve())
    except Exited as error:
        raise Exited(f"{key}: {error}") from None
    except Exception as error:  # It is the user's code.
        problem = f"{type(error).__name__}: {first_line(error)}"
        raise UserError(f"{key}: importing {file} failed ({problem}). Mend it.") from None
    if not callable(function := getattr(module, name, None)):
        hint = near_match(name, vars(module)) or " Define it."
        raise UserError(f"{key}: {file} has no function `{name}`.{hint}")
    return refusing_exits()(function)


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
