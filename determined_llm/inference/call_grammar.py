"""Turns `generation.tool_choice` into a grammar, in the syntax of the model's chat template.

Under a forced choice, the model may first reason, if its template has reasoning and the prompt has
not ended it. Then come the calls, and nothing else. Under `none`, it may write anything but the
markup that only calls have.
"""

import itertools
import re
from collections.abc import Callable
from typing import Any

from determined_llm.config.job import Job
from determined_llm.inference.lark import ANY_TEXT, NOTHING, LarkWriter, either, quoted, without
from determined_llm.inference.pair_grammar import PairGrammar
from determined_llm.inference.requests import Request
from determined_llm.inference.schemas import grammar_problem
from determined_llm.inference.tool_choice import check_schemas, forced_tools
from determined_llm.models.loading import ModelSpec
from determined_llm.rendering.call_syntax import CallSyntax
from determined_llm.rendering.example import Example
from determined_llm.rendering.renderer import Renderer, RenderSettings, TextRenderer
from determined_llm.rendering.templates import CALLED
from determined_llm.utils.errors import UserError

_SPACES = r"/[ \n]{1,4}/?"


def syntax_of(renderer: Renderer, where: str) -> CallSyntax:
    """Return how the template writes calls. Raise UserError, naming `where`, if it is unknown."""
    syntax = renderer.call_reader.syntax
    if syntax is None:
        raise UserError(
            f"{where}: the chat template writes calls in a form that cannot be enforced. Remove "
            "`tool_choice`, or train with another `data.chat_template`."
        )
    return syntax


def choice_check(job: Job, spec: ModelSpec | None) -> Callable[[Request], None] | None:
    """Return the `check` for an `Input`, which refuses a row whose choice cannot be enforced.

    `spec` is None if the model is behind a server, which enforces the choice by itself. There is
    no check for a job with an `agent`, whose tools are not in the rows.
    """

    def check(request: Request) -> None:
        if not request.settings.forces_call:
            return
        if spec is None or not job.engine.renders_prompts:
            check_schemas(request)
            return
        renderer = spec.renderer(RenderSettings.for_generation(request.settings))
        choice_grammar(request, renderer, Example.of_prompt([]))

    return None if job.agent else check


def choice_grammar(request: Request, renderer: TextRenderer, prompt: Example) -> str | None:
    """Return the grammar for the reply to `prompt`, or None if `tool_choice` leaves it free.

    Raises UserError, naming the row, if the choice cannot be enforced.
    """
    schemas = forced_tools(request)
    forbids_calls = request.settings.tool_choice == "none" and request.offered_tools
    if not (schemas or forbids_calls) or not isinstance(renderer, Renderer):
        return None
    syntax = syntax_of(renderer, request.where)
    writer = LarkWriter(renderer.added_tokens, f"{renderer.reasoning_tags} {syntax.markup}")
    if forbids_calls:
        return writer.grammar(_without_calls(writer, renderer, syntax))
    try:
        calls = _calls(writer, syntax, schemas, several=request.settings.tool_choice == "required")
    except (ValueError, TypeError, AttributeError) as error:  # The last two: it is no schema.
        problem = str(error)
    else:
        reasoning = _reasoning(writer, renderer, prompt, syntax)
        grammar = writer.grammar(f"{reasoning} {_SPACES} {calls}")
        problem = grammar_problem(grammar)
    if problem:
        raise UserError(
            f"{request.where}: `tool_choice` cannot be enforced for {', '.join(schemas):.100} "
            f"({problem:.300}). Simplify the tool's `parameters`, or remove `tool_choice`."
        )
    return grammar


def _calls(
    writer: LarkWriter, syntax: CallSyntax, schemas: dict[str, dict[str, Any]], *, several: bool
) -> str:
    """Return an expression for one call to any of the tools, or with `several` for one or more."""
    bodies = {name: _body(writer, syntax, name, schema) for name, schema in schemas.items()}

    def any_call(before: str) -> str:
        return either(
            f"{writer.literal(before.replace(CALLED, name))} {body}"
            for name, body in bodies.items()
        )

    calls = any_call(syntax.first.lstrip())
    if several and syntax.between is not None:
        calls += f" {any_call(syntax.between)}*"
    ends = dict.fromkeys([syntax.end, syntax.end_of_several])
    return f"{calls} {either(map(writer.literal, ends))}"


def _body(writer: LarkWriter, syntax: CallSyntax, name: str, schema: dict[str, Any]) -> str:
    """Return the rule for the arguments of one tool, in their envelope if they have one."""
    if not re.fullmatch(r"[\w.:/-]+", name):
        raise ValueError("a tool's name may hold only letters, digits and `_.:/-`")
    if schema.get("type", "object") != "object":
        raise ValueError("`parameters` must describe an object")
    if syntax.pairs:
        return writer.rule(PairGrammar(writer, syntax.pairs, schema).arguments())
    schema = schema | {"type": "object"}
    # JSON Schema allows any further key by default, but a function takes only its own arguments.
    if not schema.keys() & {"$ref", "anyOf", "oneOf", "allOf"}:
        properties = schema.get("properties", {})
        undescribed = {key: True for key in schema.get("required", []) if key not in properties}
        schema = {"additionalProperties": False} | schema | {"properties": properties | undescribed}
    arguments = writer.json(schema)
    if syntax.envelope is None:
        return arguments
    before = writer.literal(syntax.envelope.before.replace(CALLED, name))
    after = writer.literal(syntax.envelope.after.replace(CALLED, name))
    return writer.rule(f"{before} {arguments} {after}")


def _reasoning(writer: LarkWriter, renderer: Renderer, prompt: Example, syntax: CallSyntax) -> str:
    """Return an expression for the reasoning that may stand between the prompt and the calls."""
    tags = renderer.reply_format.tags
    prompt_end = renderer.reply_format.end_of(prompt.input_ids)
    if tags is None or tags.is_closed(prompt_end):
        return NOTHING
    thought = writer.until(without(ANY_TEXT, [tags.closer]), tags.closer)
    rest = f"{thought} {writer.literal(syntax.after_reasoning.strip())}"
    if tags.is_open(prompt_end):
        return rest
    return f"({_SPACES} {writer.literal(tags.opener)} {rest})?"


def _without_calls(writer: LarkWriter, renderer: Renderer, syntax: CallSyntax) -> str:
    """Return an expression for any text and tokens in which no call begins."""
    markers = renderer.call_reader.markers
    if markers or syntax.envelope is None:
        text = without(ANY_TEXT, markers)
    else:  # The call is bare JSON, which only its keys tell from an answer.
        key = quoted(f'"{syntax.envelope.arguments_key}"')
        text = rf"{ANY_TEXT} & ~(/\s*\{{/ {ANY_TEXT} {key} {ANY_TEXT})"
    text = writer.terminal(text)
    ids = sorted(
        token_id
        for token, token_id in renderer.added_tokens.items()
        if token.strip() and not any(marker in token for marker in markers)
    )
    return f"{text}? ({_any_token(ids)} {text}?)*" if ids else f"{text}?"


def _any_token(ids: list[int]) -> str:
    """Return an expression for any one of these tokens, whose ids are in ascending order."""
    ranges = []
    for _, run in itertools.groupby(enumerate(ids), lambda pair: pair[1] - pair[0]):
        consecutive = [token_id for _, token_id in run]
        ranges.append(f"{consecutive[0]}-{consecutive[-1]}")
    return f"<[{','.join(ranges)}]>"
