"""Builds a model class from a user's custom code, which `save_pretrained` saves with the model.

The user may supply a whole model class (`model.own_class`), classes that replace ("swap") the
submodules that match a pattern (`model.modules`), or both.
"""

import importlib
import importlib.machinery
import importlib.util
import itertools
import shutil
import sys
import tempfile
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

import xxhash
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import get_relative_import_files

from determined_llm.config.model import ModelConfig
from determined_llm.utils.errors import UserError, first_line
from determined_llm.utils.own_functions import refuse_missing_class_file, refusing_exits

MARK = "needs_own_code"
"""The config key that marks a model as needing custom code.

Without a check of this key, transformers would silently load the stock class instead.
"""
_MODULE = "modeling_own"
# Saved beside the weights, so it may import nothing of ours.
_SOURCE = """\
import fnmatch
import inspect

{imports}

SWAPS = {{{swaps}}}


class OwnModelForCausalLM(Base):
    def __init__(self, config):
        super().__init__(config)
        for pattern, kind in SWAPS.items():
            names = [name for name, _ in self.named_modules() if fnmatch.fnmatchcase(name, pattern)]
            if not names:
                raise LookupError(pattern)
            for name in names:
                options = {{}}
                if "layer_idx" in inspect.signature(kind).parameters:
                    options["layer_idx"] = next(int(x) for x in name.split(".") if x.isdigit())
                self.set_submodule(name, kind(config, **options))
        self.post_init()
"""
# Keeps the temporary packages alive, because each `save_pretrained` copies the code from them.
_folders: list[tempfile.TemporaryDirectory[str]] = []


class _ClassName(NamedTuple):
    """A class that the job names as FILE.py:CLASS."""

    path: Path
    name: str


class OwnCode:
    """The user's code for one model: `model.own_class`, and the swaps under `model.modules`.

    `text` is the source of all its files, with those that they import, and `digest` is its hash.
    """

    def __init__(self, model: ModelConfig) -> None:
        self._base = _parse("own_class", model.own_class) if model.own_class else None
        self._swaps = {
            pattern: _parse(f"modules.{pattern}", text) for pattern, text in model.modules.items()
        }
        paths = set()
        for named in filter(None, [self._base, *self._swaps.values()]):
            paths.add(named.path)
            paths.update(map(Path, get_relative_import_files(str(named.path))))
        self._paths = sorted(paths)
        for first, second in itertools.combinations(self._paths, 2):
            if first.name == second.name and not first.samefile(second):
                raise UserError(
                    f"hyperparameters.model: {first} and {second} would be saved under one name. "
                    "Rename one."
                )
        self.text = "".join(path.read_text(encoding="utf-8") for path in self._paths)
        self.digest = xxhash.xxh3_64_hexdigest(self.text.encode())

    @classmethod
    def of(cls, model: ModelConfig) -> "OwnCode | None":
        """Return the model's own code, or None if it uses only stock classes."""
        return cls(model) if model.own_class or model.modules else None

    def replaces(self, weight: str) -> bool:
        """Return whether the weight of this name lies in a module that the user swaps."""
        return any(fnmatchcase(weight, f"{pattern}.*") for pattern in self._swaps)

    def model_class(self, config: PreTrainedConfig) -> type[PreTrainedModel]:
        """Import the user's code, and return a model class that applies it.

        The class is written to a temporary package beside copies of the user's files, from where
        `save_pretrained` copies them all.
        """
        folder = tempfile.TemporaryDirectory(prefix="detllm_own_")
        _folders.append(folder)
        for path in self._paths:
            shutil.copy(path, folder.name)
        Path(folder.name, f"{_MODULE}.py").write_text(self._source(config), encoding="utf-8")
        package = importlib.machinery.ModuleSpec(Path(folder.name).name, None, is_package=True)
        package.submodule_search_locations = [folder.name]
        sys.modules[package.name] = importlib.util.module_from_spec(package)
        names = ", ".join(map(str, self._paths))
        try:
            with refusing_exits():
                kind = importlib.import_module(f"{package.name}.{_MODULE}").OwnModelForCausalLM
        except (ImportError, SyntaxError, NameError) as error:
            reason = first_line(error).partition(f" from '{package.name}")[0]
            raise UserError(f"Cannot import {names}: {reason}. Correct the code.") from None
        if not issubclass(kind, PreTrainedModel):
            raise UserError(f"{names}: `model.own_class` must derive from PreTrainedModel.")
        # Also guard the constructor against `sys.exit()`, as `detllm check` builds the model
        # outside of any worker process.
        kind.__init__ = refusing_exits()(kind.__init__)
        kind.register_for_auto_class("AutoModelForCausalLM")
        return kind

    def _source(self, config: PreTrainedConfig) -> str:
        stock = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__
        if self._base:
            imports = [f"from .{self._base.path.stem} import {self._base.name} as Base"]
        else:
            imports = [f"from transformers import {stock} as Base"]
        swaps = []
        for number, (pattern, (path, name)) in enumerate(self._swaps.items()):
            imports.append(f"from .{path.stem} import {name} as Swap{number}")
            swaps.append(f"{pattern!r}: Swap{number}")
        return _SOURCE.format(imports="\n".join(imports), swaps=", ".join(swaps))


def _parse(key: str, text: str) -> _ClassName:
    file, _, name = text.rpartition(":")
    path = Path(file)
    if not (path.suffix == ".py" and path.stem.isidentifier() and name.isidentifier()):
        raise UserError(f"hyperparameters.model.{key}: expected FILE.py:CLASS, got {text!r}.")
    refuse_missing_class_file(path, f"hyperparameters.model.{key}")
    return _ClassName(path, name)
