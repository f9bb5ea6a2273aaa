"""JSON schemas as grammars, which say what tokens may come next."""

import functools
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from transformers import PreTrainedTokenizerBase

from determined_llm.utils.errors import UserError, first_line

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# Any layout that a model may have learned, but no endless run of blanks.
_WHITESPACE = r"[\x20\x0A\x0D\x09]{1,24}"


def read_schema(given: str | Mapping[str, object], key: str) -> dict[str, object]:
    """From a file, or as it stands in the job."""
    import jsonschema

    try:
        schema = json.loads(Path(given).read_bytes()) if isinstance(given, str) else dict(given)
        if not isinstance(schema, dict):
            raise ValueError("it is no JSON object")
        jsonschema.validators.validator_for(schema).check_schema(schema)
    except (OSError, ValueError, jsonschema.SchemaError) as error:
        named = given if isinstance(given, str) else "it"
        raise UserError(
            f"{key}: {named} is no JSON Schema ({first_line(error)}). Mend it."
        ) from None
    return schema


def parsed(text: str) -> object:
    """Raises ValueError unless it is JSON, alone or in a Markdown code block."""

    def refuse(name: str) -> None:
        raise ValueError(f"JSON has no {name}")

    fenced = re.fullmatch(r"\s*```(?:json)?\s(.*)```\s*", text, re.DOTALL)
    try:
        return json.loads(fenced[1] if fenced else text, parse_constant=refuse)
    except RecursionError:
        raise ValueError("it nests too deeply") from None


def follows(schema: Mapping[str, object], text: str) -> bool:
    import jsonschema
    import referencing

    # With a registry of its own, it fetches no address that a schema names.
    kind = jsonschema.validators.validator_for(schema)
    try:
        return bool(kind(schema, registry=referencing.Registry()).is_valid(parsed(text)))
    except ValueError:
        return False
    except referencing.exceptions.Unresolvable as error:
        raise UserError(
            f"json_schema: `{error.ref}` is not in the schema. Put it in `$defs`."
        ) from None


def grammar_of(schema: object, where: str) -> str:
    """Refuses a schema that could be followed only in part."""
    grammar, problem = _compile(json.dumps(schema))
    if problem:
        raise UserError(f"{where}: this schema cannot be enforced ({problem:.300}). Simplify it.")
    return grammar


@functools.lru_cache
def _compile(schema: str) -> tuple[str, str]:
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
    return grammar, " ".join(LLMatcher.validate_grammar(grammar).split())


class Matchers:
    """Gives a matcher at a schema's start, which is to be copied for each row."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, vocabulary: int) -> None:
        self._tokenizer, self._size = tokenizer, max(vocabulary, len(tokenizer))
        self._vocabulary = functools.cache(self._read_vocabulary)  # It takes a second.
        self._matcher = functools.lru_cache(self._make_matcher)

    def __call__(self, schema: object, end_tokens: set[int]) -> "LLMatcher":
        return self._matcher(grammar_of(schema, "json_schema"), tuple(sorted(end_tokens)))

    def _read_vocabulary(self, end_tokens: tuple[int, ...]) -> "LLTokenizer":
        from llguidance.hf import from_tokenizer

        try:
            return from_tokenizer(self._tokenizer, self._size, list(end_tokens))
        except ValueError as error:
            raise UserError(
                f"json_schema: llguidance cannot read this tokenizer: {error}"
            ) from None

    def _make_matcher(self, grammar: str, end_tokens: tuple[int, ...]) -> "LLMatcher":
        from llguidance import LLMatcher

        return LLMatcher(self._vocabulary(end_tokens), grammar, log_level=0)
