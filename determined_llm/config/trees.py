"""Nested mappings, as YAML text and as dotted paths."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ruamel.yaml

from determined_llm.utils.errors import UserError


def parse_yaml(text: str | bytes, source: str) -> Any:
    """YAML 1.2, as `det` reads it: `2e-5` is a number and `no` is text."""
    try:
        return ruamel.yaml.YAML(typ="safe", pure=True).load(text)
    except ruamel.yaml.error.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = str(error.problem).split(" with value")[0]
        raise UserError(f"{source}{line}: not valid YAML ({problem}). Correct it.") from None
    except ruamel.yaml.YAMLError as error:
        raise UserError(f"{source}: not valid YAML ({error}). Save it as UTF-8 text.") from None


def read_yaml(path: Path) -> Any:
    try:
        return parse_yaml(path.read_bytes(), str(path))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def to_yaml(value: object) -> str:
    yaml = ruamel.yaml.YAML(typ="safe", pure=True)
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.representer.ignore_aliases = lambda _: True
    stream = io.StringIO()
    yaml.dump(value, stream)
    return stream.getvalue()


def flatten(tree: Mapping[str, object], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping) and value:
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def differences(old: Mapping[str, object], new: Mapping[str, object]) -> dict[str, str]:
    """Each changed path, with a phrase that tells the change."""
    before, after = flatten(old), flatten(new)

    def show(value: object) -> str:
        return "unset" if value is None else repr(value)

    return {
        path: f"{path} was {show(before.get(path))} and is now {show(after.get(path))}"
        for path in before | after
        if before.get(path) != after.get(path)
    }


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    nested = {
        key: merged(base[key], value)
        for key, value in changes.items()
        if isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
    }
    return {**base, **changes, **nested}
