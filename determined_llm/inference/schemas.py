"""JSON and JSON Schemas: reading a schema, checking an answer, and enforcing a schema on tokens.

To enforce a schema, the library llguidance compiles it into a *grammar*. A *matcher* then follows
one answer through that grammar, and says at each step which tokens may come next.
"""

import decimal
import functools
import json
import re
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers import PreTrainedTokenizerBase

from determined_llm.rendering.tool_schemas import referred
from determined_llm.utils.errors import UserError, first_line

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# Allow up to 24 whitespace characters between JSON tokens. That covers any indentation that a model
# may have learned, but prevents it from generating whitespace forever.
_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,24}"

# The keys under which APIs and tool definitions hold a schema, or another wrapper.
_TOOL_ARGUMENT_KEYS = ("parameters", "input_schema", "inputSchema")
_WRAPPER_KEYS = ("response_format", "json_schema", "schema", "function", *_TOOL_ARGUMENT_KEYS)
_WRAPPER_TYPES = ("json_schema", "function")
_EVERY_TYPE = {"object", "array", "string", "number", "boolean", "null"}
# These keywords hold one schema, for some parts of a value.
_SUBSCHEMA_KEYWORDS = (
    "items", "additionalItems", "unevaluatedItems", "additionalProperties",
    "unevaluatedProperties", "propertyNames",
)  # fmt: skip
# These keywords hold a schema for each of several names.
_NAMED_SUBSCHEMA_KEYWORDS = ("properties", "patternProperties", "dependentSchemas")
# These keywords constrain a value unless they are empty, zero or false.
_OFF_WHEN_EMPTY = (
    "required", "dependentRequired", "dependencies", "minItems", "minLength", "minProperties",
    "uniqueItems", "pattern",
)  # fmt: skip
# These keywords always count as a constraint.
_ALWAYS_ON = (
    "const", "enum", "not", "oneOf", "contains", "multipleOf", "minimum", "maximum",
    "exclusiveMinimum", "exclusiveMaximum", "maxItems", "maxLength", "maxProperties",
    "$dynamicRef", "$recursiveRef",
)  # fmt: skip


def read_schema(given: str | Mapping[str, object], key: str) -> dict[str, object]:
    """Return the JSON Schema in `given`, which is a file name or a mapping.

    A schema that is wrapped in OpenAI's `response_format` or in a tool definition is unwrapped.
    Raises UserError, whose message begins with `key`, if the schema is invalid or allows any JSON.
    """
    import jsonschema

    named = given if isinstance(given, str) else "it"
    try:
        read = json.loads(Path(given).read_bytes()) if isinstance(given, str) else dict(given)
        schema = _unwrapped(read)
        if not isinstance(schema, dict):
            raise ValueError("it is no JSON object")
        jsonschema.validators.validator_for(schema).check_schema(schema)
    except (OSError, ValueError, RecursionError, jsonschema.SchemaError) as error:
        raise UserError(
            f"{key}: {named} is no JSON Schema ({first_line(error)}). Mend it."
        ) from None
    if not _constrains(schema, schema):
        raise UserError(
            f"{key}: {named} constrains nothing, so any JSON would pass. Describe the answer with "
            'a JSON Schema, such as {"type": "object", "required": ["name"]}.'
        )
    return schema


def _unwrapped(given: Any) -> Any:
    """Return the schema inside OpenAI's `response_format`, or inside a tool's definition."""
    if isinstance(given, list) and len(given) == 1:  # A request's `tools`.
        return _unwrapped(given[0])
    if not isinstance(given, dict):
        return given
    if given.get("type") == "json_object":
        return _unwrapped(given.get("schema") or {"type": "object"})
    key = next((key for key in _WRAPPER_KEYS if isinstance(given.get(key), dict)), None)
    if key is None:
        return given
    if given.get("type") not in _WRAPPER_TYPES and _constrains(given, given):
        return given  # It is a schema itself, which happens to have a wrapper's key.
    if key in _TOOL_ARGUMENT_KEYS and given[key]:  # A tool call's arguments are always an object.
        return {"type": "object"} | given[key]
    return _unwrapped(given[key])


def _constrains(schema: Any, root: Any, followed: tuple[str, ...] = ()) -> bool:
    """Return whether a schema, or any in a list, has a rule that some JSON breaks.

    A validator ignores the keys that it does not know, so a mistaken schema often has no rule.
    `root` is the whole schema. `followed` holds the `$ref`s that led here, to stop at a cycle.
    """
    if isinstance(schema, list):
        return any(_constrains(each, root, followed) for each in schema)
    if not isinstance(schema, dict):
        return schema is False

    def is_rule(key: str, value: Any) -> bool:
        if key == "type":
            return not (isinstance(value, list) and set(map(str, value)) >= _EVERY_TYPE)
        if key == "anyOf" and isinstance(value, list):
            return all(_constrains(each, root, followed) for each in value)
        if key in ("allOf", "prefixItems", *_SUBSCHEMA_KEYWORDS):
            return _constrains(value, root, followed)
        if key in _NAMED_SUBSCHEMA_KEYWORDS and isinstance(value, dict):
            return _constrains(list(value.values()), root, followed)
        if key == "if":
            return _constrains([schema.get("then"), schema.get("else")], root, followed)
        if key == "$ref" and value not in followed:
            # A broken reference gives False, which is a rule, so it is reported when it is used.
            return _constrains(referred(root, str(value)), root, (*followed, value))
        return key in _ALWAYS_ON or (key in _OFF_WHEN_EMPTY and bool(value))

    return any(is_rule(key, value) for key, value in schema.items())


def parsed(text: str, *, exactly: bool = False) -> object:
    """Parse a JSON text, which may be wrapped in a Markdown code block.

    Raises ValueError if it is not valid JSON, which includes NaN and Infinity. With `exactly`,
    non-integer numbers become `Decimal`s, which keep all their digits.
    """

    def refuse(name: str) -> None:
        raise ValueError(f"JSON has no {name}")

    fenced = re.fullmatch(r"\s*```(?:json)?\s(.*)```\s*", text, re.DOTALL)
    bare = fenced[1] if fenced else text
    number_class = decimal.Decimal if exactly else float
    try:
        return json.loads(bare, parse_constant=refuse, parse_float=number_class)
    except (RecursionError, decimal.InvalidOperation):
        raise ValueError("it nests too deeply, or has too large a number") from None


def comparable(value: Any) -> Hashable:
    """Return a hashable form of a JSON value, in which 1.0 equals 1, but `true` does not."""
    if isinstance(value, dict):
        return frozenset((key, comparable(item)) for key, item in value.items())
    if isinstance(value, list):
        return "list", tuple(map(comparable, value))
    kind = "truth" if isinstance(value, bool) else "plain"
    return kind, value


def follows(schema: Mapping[str, object], text: str) -> bool:
    """Return whether the text is JSON, perhaps in a code block, that the schema accepts.

    Raises UserError if validation reaches a `$ref` that cannot be resolved within the schema.
    """
    import jsonschema
    import referencing

    validator_class = jsonschema.validators.validator_for(schema)
    try:
        # With an empty registry, the validator fetches no address that a schema names.
        validator = validator_class(schema, registry=referencing.Registry())
        return bool(validator.is_valid(parsed(text)))
    except ValueError:
        return False
    except referencing.exceptions.Unresolvable as error:
        raise UserError(
            f"json_schema: `{error.ref}` is not in the schema. Put it in `$defs`."
        ) from None


def grammar_of(schema: object, where: str) -> str:
    """Return llguidance's grammar for a schema.

    Raises UserError, whose message begins with `where`, if llguidance cannot fully enforce it.
    """
    grammar, problem = _compile(json.dumps(schema))
    if problem:
        raise UserError(f"{where}: this schema cannot be enforced ({problem:.300}). Simplify it.")
    return grammar


@functools.lru_cache
def _compile(schema: str) -> tuple[str, str]:
    """Return the grammar and an error message or "". Errors are not raised, so they are cached."""
    from llguidance import LLMatcher

    strict = {"lenient": False, "coerce_one_of": False}
    try:
        grammar = LLMatcher.grammar_from_json_schema(
            schema,
            {"whitespace_pattern": _WHITESPACE},
            strict,  # type: ignore[arg-type]
        )
    except ValueError as error:
        return "", str(error)
    return grammar, grammar_problem(grammar)


@functools.lru_cache
def grammar_problem(grammar: str) -> str:
    """Return why llguidance cannot enforce a grammar, or "" if it can."""
    from llguidance import LLMatcher

    return " ".join(LLMatcher.validate_grammar(grammar).split())


class Matchers:
    """Makes and keeps the matchers for one tokenizer. `vocabulary` is the number of logits."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, vocabulary: int) -> None:
        self._tokenizer = tokenizer
        self._size = max(vocabulary, len(tokenizer))
        self._vocabulary = functools.cache(self._read_vocabulary)  # Reading takes about a second.
        self._matcher = functools.lru_cache(self._make_matcher)

    def for_grammar(self, grammar: str, end_tokens: set[int]) -> "LLMatcher":
        """Return a matcher for a new answer, which ends with one of `end_tokens`.

        The matcher is shared, so each answer must take a `deep_copy` of it.
        """
        return self._matcher(grammar, tuple(sorted(end_tokens)))

    def _read_vocabulary(self, end_tokens: tuple[int, ...]) -> "LLTokenizer":
        from llguidance.hf import from_tokenizer

        try:
            return from_tokenizer(self._tokenizer, self._size, list(end_tokens))
        except ValueError as error:
            raise UserError(
                f"llguidance cannot read this tokenizer ({error}). Remove `json_schema` and "
                "`tool_choice`."
            ) from None

    def _make_matcher(self, grammar: str, end_tokens: tuple[int, ...]) -> "LLMatcher":
        from llguidance import LLMatcher

        return LLMatcher(self._vocabulary(end_tokens), grammar, log_level=0)
