"""Loads a user's function, named as `FILE.py:NAME`, and finds the files that such code imports."""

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
"""The real `os._exit`, which stays available while `refusing_exits` has patched `os._exit`."""


class Exited(UserError):
    """The user's code tried to end the process, which could be mistaken for a finished job."""


@contextlib.contextmanager
def refusing_exits(*allowed: type[BaseException]) -> Iterator[None]:
    """Turn `sys.exit`, `os._exit` and their like into `Exited`, which names the calling line.

    Ordinary exceptions, Ctrl-C and the `allowed` classes pass unchanged. It works as a decorator
    too. Python has no hook for `os._exit`, so the main thread replaces that function for the block.
    """
    outer_exit = os._exit
    is_main = threading.current_thread() is threading.main_thread()
    if is_main:
        os._exit = functools.partial(_exit_by_raising, os.getpid())
    try:
        yield
    except BaseException as error:
        if isinstance(error, (Exception, KeyboardInterrupt, *allowed)):
            raise
        frames = traceback.extract_tb(error.__traceback__)
        # The caller is the last frame that is neither our stand-in nor Python's own `exit`.
        passed_over = (__file__, "<frozen _sitebuiltins>")
        caller = [frame for frame in frames if frame.filename not in passed_over][-1]
        raise Exited(
            f"{caller.filename}, line {caller.lineno} ended the job before it had a result, with "
            f"{error!r:.200}. Return a value there, or raise an ordinary exception."
        ) from None
    finally:
        if is_main:
            os._exit = outer_exit


def _exit_by_raising(process: int, status: int) -> NoReturn:
    """Stand in for `os._exit` in the process whose id is `process`."""
    if os.getpid() != process:  # Let a forked child exit, since that is how it normally ends.
        end_process(status)
    if threading.current_thread() is threading.main_thread():
        raise SystemExit(status)
    log.error("error: A thread called os._exit(%d) before the job had a result.", status)
    end_process(status or 1)


def find_function_file(text: str, key: str) -> str:
    """Return the FILE.py of `FILE.py:NAME`. If it is missing, raise `UserError` about `key`."""
    file = text.rpartition(":")[0]
    if not file.endswith(".py") or not Path(file).is_file():
        raise UserError(f"{key}: expected FILE.py:NAME with a file that exists, got {text!r}.")
    return file


def refuse_missing_class_file(path: Path, key: str) -> None:
    """Raise `UserError` if the file of a class that the setting `key` names is missing."""
    if not path.is_file():
        raise UserError(f"{key}: there is no file {path} in {Path.cwd()}.")


def load_function(text: str, key: str) -> Callable:
    """Import the function that `text` names as `FILE.py:NAME`, and guard it by `refusing_exits`.

    Raise `UserError` if the file or the function is missing, or if the import fails. Each message
    begins with `key`, the name of the setting that holds `text`. Each file is imported only once.
    """
    file = find_function_file(text, key)
    name = text.rpartition(":")[2]
    try:
        with refusing_exits():
            module = _import(Path(file).resolve())
    except Exited as error:
        raise Exited(f"{key}: {error}") from None
    except Exception as error:  # It is the user's code.
        problem = f"{type(error).__name__}: {first_line(error)}"
        raise UserError(f"{key}: importing {file} failed ({problem}). Mend it.") from None
    function = getattr(module, name, None)
    if not callable(function):
        hint = near_match(name, vars(module)) or " Define it."
        raise UserError(f"{key}: {file} has no function `{name}`.{hint}")
    return refusing_exits()(function)


@functools.cache
def _import(path: Path) -> ModuleType:
    sys.path.append(str(path.parent))  # So that it can import its neighbours.
    _forget_bytecode(path)
    spec = importlib.util.spec_from_file_location(f"detllm_own_{path.stem}", path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    return module


def _forget_bytecode(path: Path) -> None:
    """Remove Python's cached bytecode of a user's file, and of the user's files that it imports.

    Python trusts that cache if a file has the same size and was changed in the same second. A job
    would then record one version of the code, and run another.
    """
    for file in imported_files([path]):
        with contextlib.suppress(OSError):  # There is none, or the folder is read-only.
            Path(importlib.util.cache_from_source(str(file))).unlink()


def imported_files(named: Iterable[Path]) -> list[Path]:
    """Return the `named` Python files and the user's files that they import, however indirectly.

    Imports are looked for beside the named file and in the current folder, so installed libraries
    are left out. No file is run, and files that do not exist are left out.
    """
    found: set[Path] = set()
    waiting = [(path, path.parent) for path in named]
    while waiting:
        path, home = waiting.pop()
        path = Path(os.path.normpath(path))
        if path not in found and path.is_file():
            found.add(path)
            waiting += [(other, home) for other in _imports_of(path, home)]
    return sorted(found)


def _imports_of(path: Path, home: Path) -> Iterator[Path]:
    """Yield each file that an import in `path` might run. Absolute imports may start at `home`."""
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):  # Skip the file. Running it will report the error.
        return
    for node in ast.walk(tree):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        package = getattr(node, "module", None) or ""
        leading_dots = getattr(node, "level", 0)
        roots = [path / ("../" * leading_dots)] if leading_dots else [home, Path()]
        for root, alias in itertools.product(roots, node.names):
            yield from module_files(root, f"{package}.{alias.name}".lstrip("."))


def module_files(root: Path, name: str) -> Iterator[Path]:
    """Yield the files below `root` that importing the module `name` might run. They need not exist.

    Example: `a.b` gives `a.py`, `a/__init__.py`, `a/b.py` and `a/b/__init__.py`.
    """
    # Skip this package. A project may hold a copy of it to upload to a cluster.
    if name.partition(".")[0] == "determined_llm":
        return
    folder = root
    for part in name.split("."):
        yield folder / f"{part}.py"
        yield folder / part / "__init__.py"
        folder /= part
