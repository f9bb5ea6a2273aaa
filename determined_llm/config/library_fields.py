"""Reads the field names of `TrainingArguments` and `LoraConfig` from their installed source.

Importing either class imports torch, which takes seconds. Its source tells in milliseconds whether
a key is misspelt. The types of the values are checked later, against the classes themselves.
"""

import ast
import functools
import importlib.util
from pathlib import Path

# For each class: its package, and the file of itself and of each class that it inherits from.
_SOURCES = {
    "TrainingArguments": ("transformers", {"TrainingArguments": "training_args.py"}),
    "LoraConfig": (
        "peft",
        {
            "PeftConfigMixin": "config.py",
            "PeftConfig": "config.py",
            "LoraConfig": "tuners/lora/config.py",
        },
    ),
}
_BASES_WITHOUT_FIELDS = {"PushToHubMixin"}


@functools.cache
def field_names(class_name: str) -> list[str] | None:
    """Return the names that the class's constructor takes, without importing its package.

    Return None if the installed release is laid out otherwise, so that no valid key is refused.
    """
    package, files = _SOURCES[class_name]
    spec = importlib.util.find_spec(package)
    if not spec or not spec.origin:
        return None
    names = []
    for name, file in files.items():
        definition = _classes_in(Path(spec.origin).parent / file).get(name)
        if definition is None:
            return None
        bases = set(map(ast.unparse, definition.bases))
        if not bases <= files.keys() | _BASES_WITHOUT_FIELDS:
            return None
        for statement in definition.body:
            if isinstance(statement, ast.AnnAssign) and _is_argument(statement):
                names.append(ast.unparse(statement.target))
    return list(dict.fromkeys(names))


@functools.cache
def _classes_in(file: Path) -> dict[str, ast.ClassDef]:
    if not file.is_file():
        return {}
    statements = ast.parse(file.read_bytes()).body
    return {each.name: each for each in statements if isinstance(each, ast.ClassDef)}


def _is_argument(field: ast.AnnAssign) -> bool:
    """Return whether the constructor takes the field, as it does without `field(init=False)`."""
    keywords = field.value.keywords if isinstance(field.value, ast.Call) else []
    return "init=False" not in map(ast.unparse, keywords)
