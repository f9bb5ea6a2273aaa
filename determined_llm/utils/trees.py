"""Reads and writes YAML, and flattens, compares and merges nested mappings.

A "tree" is a value that is made of nested mappings and lists, such as a parsed config.
"""

import dataclasses
import io
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import ruamel.yaml
from ruamel.yaml import events

from determined_llm.utils.errors import UserError

MAX_DEPTH = 64
MAX_VALUES = 100_000
MAX_CHARACTERS = 2**22


@dataclasses.dataclass
class _Extent:
    """The size that a YAML node has once its aliases are expanded."""

    anchor: str | None = None
    values: int = 1
    characters: int = 0
    depth: int = 0


def parse_yaml(text: str | bytes, source: str) -> Any:
    """Parse YAML 1.2, as `det` does: `2e-5` is a number, and `no` is text.

    Text that is invalid, too large or too deep raises a UserError that begins with `source`, which
    says where the text came from.
    """
    if len(text) > MAX_CHARACTERS:
        raise UserError(f"{source}: longer than {MAX_CHARACTERS:,} characters. Is it a config?")
    try:
        _check_extent(text, source)
        return ruamel.yaml.YAML(typ="safe", pure=True).load(text)
    except ruamel.yaml.error.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = str(error.problem).split(" with value")[0]
        raise UserError(f"{source}{line}: not valid YAML ({problem}). Correct it.") from None
    except ruamel.yaml.YAMLError as error:
        raise UserError(f"{source}: not valid YAML ({error}). Save it as UTF-8 text.") from None
    except UserError:
        raise
    except (ValueError, TypeError, KeyError) as error:  # As for the date 2026-13-01.
        raise UserError(f"{source}: not valid YAML ({error!s:.100}). Quote that value.") from None


def _check_extent(text: str | bytes, source: str) -> None:
    """Refuse YAML that is too deep, or whose aliases would make it huge.

    Only the parser's events are read, so nothing large is built.
    """
    anchored: dict[str | None, _Extent] = {}
    parents = [_Extent()]
    for event in ruamel.yaml.YAML(typ="safe", pure=True).parse(text):
        where = f"{source}, line {event.start_mark.line + 1}"
        if isinstance(event, events.CollectionStartEvent):
            parents.append(_Extent(event.anchor, depth=1))
            node = _Extent(values=0)
        elif isinstance(event, events.CollectionEndEvent):
            node = parents.pop()
            anchored[node.anchor] = node
        elif isinstance(event, events.ScalarEvent):
            node = _Extent(characters=len(event.value))
            anchored[event.anchor] = node
        elif isinstance(event, events.AliasEvent):
            if any(parent.anchor == event.anchor for parent in parents):
                raise UserError(f"{where}: the alias *{event.anchor} is inside itself. Remove it.")
            node = anchored.get(event.anchor, _Extent())  # Loading refuses an unknown alias.
        else:
            continue
        parent = parents[-1]
        parent.values += node.values
        parent.characters += node.characters
        parent.depth = max(parent.depth, node.depth + 1)
        if len(parents) - 1 + node.depth > MAX_DEPTH:
            raise UserError(f"{where}: it nests deeper than {MAX_DEPTH} levels. Flatten it.")
        if parent.values > MAX_VALUES or parent.characters > MAX_CHARACTERS:
            raise UserError(
                f"{where}: with its aliases written out, it holds over {MAX_VALUES:,} values or "
                f"{MAX_CHARACTERS:,} characters. Use fewer aliases, or move data to its own file."
            )


def read_yaml(path: Path) -> Any:
    """Return the content of a YAML file. Raise UserError if it cannot be read or parsed."""
    try:
        with path.open("rb") as stream:
            return parse_yaml(stream.read(MAX_CHARACTERS + 1), str(path))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def to_yaml(value: object) -> str:
    """Return a value as YAML in block style, with its keys in their order and no aliases."""
    yaml = ruamel.yaml.YAML(typ="safe", pure=True)
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.representer.ignore_aliases = lambda _: True
    stream = io.StringIO()
    yaml.dump(value, stream)
    return stream.getvalue()


def flatten(tree: Mapping[str, object], prefix: str = "") -> dict[str, Any]:
    """Return nested values under dotted keys: `{"a": {"b": 1}}` gives `{"a.b": 1}`.

    Each key begins with `prefix`. Lists and empty mappings stay as they are.
    """
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, Mapping) and value:
            flat.update(flatten(value, f"{prefix}{key}."))
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def differences(old: Mapping[str, object], new: Mapping[str, object]) -> dict[str, str]:
    """Map each dotted key whose value differs to a phrase such as `a was 1 and is now 2`.

    A missing key counts as equal to None.
    """
    before = flatten(old)
    after = flatten(new)

    def show(value: object) -> str:
        return "unset" if value is None else repr(value)

    return {
        path: f"{path} was {show(before.get(path))} and is now {show(after.get(path))}"
        for path in before | after
        if before.get(path) != after.get(path)
    }


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return `base` with `changes` laid over it. Nested mappings are merged key by key."""
    nested = {
        key: merged(base[key], value)
        for key, value in changes.items()
        if isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
    }
    return {**base, **changes, **nested}


def map_texts(tree: Any, change: Callable[[str], str]) -> Any:
    """Return a copy of nested mappings and lists, with `change` applied to each string value."""
    if isinstance(tree, Mapping):
        return {key: map_texts(value, change) for key, value in tree.items()}
    if isinstance(tree, list):
        return [map_texts(item, change) for item in tree]
    return change(tree) if isinstance(tree, str) else tree
