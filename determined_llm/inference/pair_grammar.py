"""The grammar of a call's arguments, for templates that write them as pairs and not as JSON.

llguidance follows a JSON Schema only in JSON. So the keys, the strings, and any list or object that
has quotes of its own are spelled out here, and all other values are left to llguidance.
"""

import json
import re
from typing import Any

from determined_llm.inference.lark import ANY_TEXT, NOTHING, LarkWriter, either, without
from determined_llm.rendering.call_syntax import Pairs
from determined_llm.rendering.tool_schemas import referred, types_of

_DEFINITIONS = ("$defs", "definitions")
_OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')
_COMBINERS = {"allOf", "oneOf", "not", "if", "$dynamicRef"}
# These keywords constrain an object or a list in ways that are not spelled out here.
_OBJECT_RULES = {
    "patternProperties", "propertyNames", "minProperties", "maxProperties", "dependentRequired",
    "dependentSchemas", "dependencies",
}  # fmt: skip
_LIST_RULES = {"prefixItems", "contains", "uniqueItems"}
_VALUE_RULES = {
    "enum", "const", "properties", "required", "items", "minItems", "maxItems", "pattern",
    "minLength", "maxLength", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum",
    "multipleOf",
}  # fmt: skip
# Many templates write these constants as Python does.
_CONSTANTS = {"boolean": ("true", "false", "True", "False"), "null": ("null", "None")}


class PairGrammar:
    """Writes the rules for the arguments of one tool, whose standard schema is `root`.

    Its methods raise ValueError, with the reason, for a schema that they cannot enforce.
    """

    def __init__(self, writer: LarkWriter, pairs: Pairs, root: dict[str, Any]) -> None:
        self._writer = writer
        self._pairs = pairs
        self._root = root
        quote = pairs.nested_quote
        self._nested = Pairs("", quote, quote, "", "", ",", escapes=False, nested_quote=quote)
        self._references: dict[tuple[str, Pairs], str] = {}

    def arguments(self) -> str:
        """Return an expression for all the arguments of a call."""
        _refuse(self._root, _COMBINERS | _OBJECT_RULES | {"anyOf", "$ref", "enum", "const"})
        if _OTHER_REFERENCE.search(json.dumps(self._root)):
            raise ValueError("a `$ref` points outside `$defs`")
        return self._members(self._root, self._pairs, after_key="")

    def _members(self, schema: dict[str, Any], form: Pairs, after_key: str) -> str:
        """Return an expression for an object's properties, in the order of its schema."""
        writer = self._writer
        required = schema.get("required", [])
        properties = schema.get("properties", {})
        properties = properties | {key: {} for key in required if key not in properties}
        # Working backwards, these are the remaining properties: if none was written before them,
        # and if one was, so that a separator comes first.
        from_start = NOTHING
        after_another = NOTHING
        for key, described in reversed(properties.items()):
            name = writer.literal(form.key_open + key + after_key)
            member = writer.rule(f"{name} {self._value(described, form)}")
            opening = f"{member} {after_another}"
            following = f"{writer.literal(form.separator)} {opening}"
            if key not in required:
                opening += f" | {from_start}"
                following += f" | {after_another}"
            from_start = writer.rule(opening)
            after_another = writer.rule(following)
        return from_start

    def _value(self, schema: Any, form: Pairs) -> str:
        """Return an expression for a value, with the text that `form` puts around it."""
        if not isinstance(schema, dict):
            if schema is not True:
                raise ValueError(f"{schema!r:.40} describes no value")
            schema = {}
        types = types_of(schema, self._root)
        if schema.keys() & _COMBINERS and "string" not in types:
            return self._other(self._json(schema), form)
        _refuse(schema, _COMBINERS)
        if "$ref" in schema:
            _refuse(schema, _VALUE_RULES | {"anyOf"})
            return self._reference(schema["$ref"], form)
        if "anyOf" in schema:
            _refuse(schema, _VALUE_RULES)
            return either(self._value(option, form) for option in schema["anyOf"])
        if "const" in schema or "enum" in schema:
            values = [schema["const"]] if "const" in schema else schema["enum"]
            return either(self._constant(value, form) for value in values)
        return either(self._of_type(schema, name, form) for name in sorted(types))

    def _reference(self, reference: str, form: Pairs) -> str:
        if (reference, form) not in self._references:
            name = self._writer.new_name()
            self._references[reference, form] = name
            self._writer.define(name, self._value(referred(self._root, reference), form))
        return self._references[reference, form]

    def _constant(self, value: object, form: Pairs) -> str:
        if not isinstance(value, str):
            return self._other(self._writer.literal(json.dumps(value, ensure_ascii=False)), form)
        if form.escapes:
            value = value.replace("\\", "\\\\").replace(form.string_close, f"\\{form.string_close}")
        return self._writer.literal(form.string_open + value + form.string_close + form.value_close)

    def _of_type(self, schema: dict[str, Any], name: str, form: Pairs) -> str:
        if name == "string":
            return self._string(schema, form)
        if name in _CONSTANTS:
            return self._other(either(map(self._writer.literal, _CONSTANTS[name])), form)
        if form.nested_quote and name == "array" and schema.get("items"):
            return self._other(self._list(schema), form)
        if form.nested_quote and name == "object" and schema.get("properties"):
            _refuse(schema, _OBJECT_RULES)
            members = self._members(schema, self._nested, after_key=":")
            return self._other(f'"{{" {members} "}}"', form)
        return self._other(self._json(schema | {"type": name}), form)

    def _string(self, schema: dict[str, Any], form: Pairs) -> str:
        closer = form.string_close + form.value_close
        character = "(?s:.)"
        if form.escapes:
            character = rf"[^\\\n{form.string_close}]"
            if "pattern" not in schema:  # A pattern is about the characters, and not their escapes.
                character = rf"""(?:{character}|\\[\\'"nrt])"""
        lengths = f"{schema.get('minLength', 0)},{schema.get('maxLength', '')}"
        text = f"/{character}{{{lengths}}}/"
        if "pattern" in schema:
            text += f" & ({_searched(schema['pattern'])})"
        if not form.escapes:
            text = without(text, [closer.strip()])
        return f"{self._writer.literal(form.string_open)} {self._writer.until(text, closer)}"

    def _list(self, schema: dict[str, Any]) -> str:
        _refuse(schema, _LIST_RULES)
        least = schema.get("minItems", 0)
        most = schema.get("maxItems")
        if most == 0:
            return '"[]"'
        item = self._writer.rule(self._value(schema["items"], self._nested))
        more = f"{max(least - 1, 0)},{'' if most is None else most - 1}"
        items = item if most == 1 else f'{item} ("," {item}){{{more}}}'
        return f'"[" ({items}){"" if least else "?"} "]"'

    def _json(self, schema: dict[str, Any]) -> str:
        definitions = {key: self._root[key] for key in _DEFINITIONS if key in self._root}
        return self._writer.json(definitions | schema)

    def _other(self, expression: str, form: Pairs) -> str:
        """Return an expression for a value that is no string, with the text around it."""
        literal = self._writer.literal
        return f"{literal(form.other_open)} {expression} {literal(form.value_close)}"


def _refuse(schema: dict[str, Any], keywords: set[str]) -> None:
    found = schema.keys() & keywords
    if found:
        raise ValueError(f"`{min(found)}` cannot be followed in this chat template's form of calls")


def _searched(pattern: str) -> str:
    """Return a pattern for whole texts in which JSON Schema's `pattern` is found."""
    before = "" if pattern.startswith("^") else ANY_TEXT
    is_anchored_at_end = pattern.endswith("$") and not pattern.endswith("\\$")
    inner = pattern.removeprefix("^")[: -1 if is_anchored_at_end else None]
    escaped = re.sub(r"\\.|/", lambda found: r"\/" if found[0] == "/" else found[0], inner)
    return f"{before} /{escaped}/ {'' if is_anchored_at_end else ANY_TEXT}"
