"""`tool_choice`: whatever tokens a model prefers, its reply is one that the choice allows."""

import itertools
import json
import random

import jsonschema
import numpy as np
import pytest

from determined_llm.config.inference import Generation
from determined_llm.inference.call_grammar import choice_grammar
from determined_llm.inference.requests import Request
from determined_llm.inference.schemas import Matchers
from determined_llm.rendering.example import Example
from determined_llm.rendering.records import Chat
from determined_llm.rendering.renderer import Renderer, RenderSettings
from determined_llm.utils.errors import UserError
from tests.support import tiny
from tests.support.calls import (
    ORIGINALS,
    QUESTION,
    SYNTAXES,
    calling,
    functions,
    most_calls,
    renderer_of,
    taught,
    tool,
)
from tests.support.data import published_tokenizer

LEADERBOARD = tiny.ROOT.parent / "shared/data/bfcl_calls.jsonl"
PLACE = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 6}, "floor": {"type": "integer"}},
    "required": ["city"],
    "additionalProperties": False,
}
# The keys are in alphabetical order, in which Gemma's template writes them.
BOOKING = {
    "code": {"type": "string", "pattern": "^[A-Z]{2}/[0-9]$"},
    "count": {"type": "integer", "minimum": 1, "maximum": 9},
    "exact": {"type": "boolean"},
    "names": {"type": "array", "items": {"type": "string"}, "minItems": 1, "maxItems": 2},
    "note": {"anyOf": [{"type": "string", "minLength": 2}, {"type": "null"}]},
    "place": PLACE,
    "unit": {"type": "string", "enum": ["1", "km", "km/h"]},
}
OFFERED = [
    tool("book", BOOKING, required=["count", "unit"]),
    tool("book_all", {}),
    tool("math.hypot", {"x": {"type": "number", "minimum": 0, "maximum": 5}}, required=["x"]),
]
SCHEMAS = {each["function"]["name"]: each["function"]["parameters"] for each in OFFERED}
FULL_BOOKING = {
    "code": "AB/1", "count": 3, "exact": True, "names": ["Ann", "Bo é"], "note": "a, b=(c)",
    "place": {"city": "Paris", "floor": 2}, "unit": "km/h",
}  # fmt: skip
OTHERS = [name for name in ORIGINALS if name not in SYNTAXES]
FAMILIES = [
    *tiny.slow_except(SYNTAXES[:2], SYNTAXES),
    *(pytest.param(name, marks=[pytest.mark.slow, pytest.mark.long]) for name in OTHERS),
]


class Constrained:
    """The grammar of one choice, on one template."""

    def __init__(self, renderer, choice, tools=OFFERED):
        self.renderer = renderer
        self.tools = tools
        chat = Chat([QUESTION], tools)
        self.prompt = renderer.prompt(chat)
        request = Request(0, chat, Generation(tool_choice=choice))
        self.grammar = choice_grammar(request, renderer, self.prompt)
        self.ends = renderer.end_tokens()
        matchers = Matchers(renderer.tokenizer, len(renderer.tokenizer))
        self.start = matchers.for_grammar(self.grammar, self.ends)
        assert not self.start.is_error(), self.start.get_error()

    def accepts(self, tokens):
        matcher = self.start.deep_copy()
        return all(token in allowed(matcher) and matcher.consume_token(token) for token in tokens)

    def wander(self, rng):
        """Return a reply of random allowed tokens. It often tries markup, and so it ends."""
        syntax = self.renderer.call_reader.syntax
        markup = ['"', "]", "}", "\\", syntax.first.lstrip(), syntax.end]
        if tags := self.renderer.reply_format.tags:
            markup.append(tags.closer)
        if syntax.pairs:
            markup.append(syntax.pairs.string_close + syntax.pairs.value_close)
        phrases = [self.renderer.tokenizer.encode(text) for text in markup if text]
        phrases += [[token] for token in self.ends]
        matcher = self.start.deep_copy()
        tokens = []
        while not tokens or tokens[-1] not in self.ends:
            wished = rng.choice(phrases) if rng.random() < 0.6 else [rng.choice(allowed(matcher))]
            for token in itertools.takewhile(lambda each: each in allowed(matcher), wished):
                assert matcher.consume_token(token), matcher.get_error()
                tokens.append(token)
        return tokens

    def read(self, tokens):
        return self.renderer.read(self.prompt, tokens, self.tools)


def allowed(matcher):
    bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
    return np.flatnonzero(bits).tolist()


@pytest.mark.parametrize("family", FAMILIES)
def test_any_reply_under_a_forced_choice_is_calls_that_follow_their_schemas(family):
    rng = random.Random(family)
    for choice in ("required", "book"):
        constrained = Constrained(renderer_of(family), choice)
        for _ in range(5):
            tokens = constrained.wander(rng)
            shown = constrained.renderer.tokenizer.decode(tokens)
            message = constrained.read(tokens).message
            called = functions(message)
            assert called and not message["content"], shown
            assert choice == "required" or [each["name"] for each in called] == [choice]
            for each in called:
                schema = SCHEMAS[each["name"]] | {"additionalProperties": False}
                assert jsonschema.Draft202012Validator(schema).is_valid(each["arguments"]), shown


@pytest.mark.parametrize("family", FAMILIES)
def test_a_forced_choice_allows_what_training_teaches(family):
    renderer = renderer_of(family)
    required = Constrained(renderer, "required")
    # Some templates write a list as Python does, where the grammar asks for JSON.
    arguments = FULL_BOOKING | {"place": {"city": "Paris"}}
    if family.startswith(("lfm2_2_5", "qwen3_coder_v2")):
        del arguments["names"], arguments["place"]
    calls = [("book", arguments), ("book_all", {}), ("math.hypot", {"x": 1.5})]
    turn = calling(*calls[: most_calls(family)])
    turns = (
        [turn, turn | {"reasoning_content": "A < b.\nSo."}] if renderer.reasoning_tags else [turn]
    )
    for each in turns:
        prompt, tokens = taught(renderer, each, OFFERED)
        if np.array_equal(prompt.input_ids, required.prompt.input_ids):  # Else thinking is off.
            assert required.accepts(tokens), renderer.tokenizer.decode(tokens)
    for wrong in (calling(content="No."), calling(("book", {"count": 10, "unit": "km"}))):
        assert not required.accepts(taught(renderer, wrong, OFFERED)[1])


@pytest.mark.parametrize("family", FAMILIES)
def test_none_allows_any_reply_but_a_call(family):
    renderer = renderer_of(family)
    forbidding = Constrained(renderer, "none")
    assert not forbidding.accepts(taught(renderer, calling(("book_all", {})), OFFERED)[1])
    plain = calling(content='{"name": "<b>é</b>"}')
    for turn in (plain, plain | {"reasoning_content": "Hm."}):
        assert forbidding.accepts(taught(renderer, turn, OFFERED)[1])


def test_reasoning_that_the_prompt_has_ended_stays_ended():
    tokenizer = published_tokenizer("qwen3")
    renderer = Renderer(tokenizer, RenderSettings(template_arguments={"enable_thinking": False}))
    opener = tokenizer.convert_tokens_to_ids("<think>")
    assert opener not in allowed(Constrained(renderer, "required").start)
    assert opener in allowed(Constrained(renderer_of("qwen3"), "required").start)


@pytest.mark.parametrize("family", tiny.slow_except(["gemma4"], ["gemma4", "qwen3", "qwen3_6"]))
def test_pythons_names_for_types_and_references_are_followed(family):
    children = {"type": "tuple", "items": {"$ref": "#/$defs/tree"}}
    tree = {"type": "dict", "properties": {"children": children}}
    properties = {"scale": {"type": "float"}, "tree": {"type": "dict", "$ref": "#/$defs/tree"}}
    offered = tool("plot.tree", properties, required=["scale"])
    offered["function"]["parameters"] |= {"type": "dict", "$defs": {"tree": tree}}
    constrained = Constrained(renderer_of(family), "plot.tree", [offered])

    def accepts(**arguments):
        turn = calling(("plot.tree", arguments))
        return constrained.accepts(taught(constrained.renderer, turn, [offered])[1])

    assert accepts(scale=0.5, tree={"children": [{"children": []}, {}]})
    assert not accepts(scale=0.5, tree={"children": [1]})
    assert not accepts(scale="big") and not accepts() and not accepts(scale=1, other=1)


@pytest.mark.parametrize(
    ("family", "choice", "tools", "complaint"),
    [
        ("qwen3", "required", None, "row 1: `tool_choice` is `required`, but the row offers no"),
        ("qwen3", "bok", OFFERED, "names `bok`, which the row does not offer.*book"),
        ("qwen3", "f", [tool("f", {"a": {"type": "array", "uniqueItems": True}})], "uniqueItems"),
        ("qwen3", "f", [tool("f", {"a": {"type": "HashMap"}})], "cannot be enforced for f"),
        ("qwen3", "required", [tool("my tool", {})], "a tool's name may hold only"),
        ("qwen3_6", "f", [tool("f", {"a": {"type": "string", "not": {"const": "a"}}})], "`not`"),
    ],
)
def test_what_cannot_be_enforced_is_refused(family, choice, tools, complaint):
    with pytest.raises(UserError, match=complaint):
        Constrained(renderer_of(family), choice, tools)


@pytest.mark.slow
@pytest.mark.skipif(not LEADERBOARD.exists(), reason="the leaderboard's rows are not here")
@pytest.mark.parametrize("family", ["qwen3", "qwen3_6", "gemma4"])
def test_the_leaderboards_tools_can_be_enforced(family):
    for line in LEADERBOARD.read_text().splitlines():
        tools = [{"type": "function", "function": each} for each in json.loads(line)["function"]]
        request = Request(0, Chat([QUESTION], tools), Generation(tool_choice="required"))
        assert choice_grammar(request, renderer_of(family), Example.of_prompt([]))
