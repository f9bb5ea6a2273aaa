"""What `generation.tool_choice` asks of a reply, whichever engine writes it.

With `auto` the model is free, and with `none` it calls no tool. `required` and a tool's name are
*forced* choices: the reply then consists of calls, whose arguments follow their tools' schemas.
`call_grammar` enforces a choice on the tokens.
"""

from typing import Any

from determined_llm.config.inference import TOOL_CHOICES
from determined_llm.inference.requests import Request, Sample
from determined_llm.inference.schemas import follows
from determined_llm.rendering.tool_schemas import parameters_by_tool
from determined_llm.utils.errors import UserError, first_line, near_match


def forced_tools(request: Request) -> dict[str, dict[str, Any]]:
    """Return the schema of the arguments of each tool that a forced choice allows, by its name.

    The result is empty if no call is forced. Raises UserError if the row lacks such a tool, or if
    its own settings, as a batch request has them, rule out a call.
    """
    choice = request.settings.tool_choice
    if not request.settings.forces_call:
        return {}
    if request.settings.stop or request.settings.json_schema is not None:
        raise UserError(
            f"{request.where}: a call that `tool_choice` forces cannot also end at `stop` or "
            "follow `response_format`. Remove one of them."
        )
    offered = parameters_by_tool(request.offered_tools or [])
    if not offered:
        raise UserError(
            f"{request.where}: `tool_choice` is `{choice}`, but the row offers no tools. Add "
            "`tools` to it, or remove `tool_choice`."
        )
    if choice == "required":
        return offered
    if choice not in offered:
        raise UserError(
            f"{request.where}: `tool_choice` names `{choice}`, which the row does not offer."
            + (near_match(choice, [*offered, *TOOL_CHOICES]) or " Add it to the row's `tools`.")
        )
    return {choice: offered[choice]}


def check_schemas(request: Request) -> None:
    """Raise UserError unless the tools of a forced choice exist, and have valid schemas."""
    import jsonschema

    for name, schema in forced_tools(request).items():
        try:
            jsonschema.validators.validator_for(schema).check_schema(schema)
        except jsonschema.SchemaError as error:
            raise UserError(
                f"{request.where}: the `parameters` of `{name}` are no JSON Schema "
                f"({first_line(error)}). Mend them, or remove `tool_choice`."
            ) from None


def to_openai(choice: str) -> object:
    """Return `tool_choice` as OpenAI's API takes it."""
    return choice if choice in TOOL_CHOICES else {"type": "function", "function": {"name": choice}}


def from_openai(given: object, where: str) -> str:
    """Return the setting for the `tool_choice` in a request's body, or raise UserError."""
    match given:
        case str(word) if word in TOOL_CHOICES:
            return word
        case {"type": "function", "function": {"name": str(name)}} if name not in TOOL_CHOICES:
            return name
    raise UserError(
        f"{where}: this `tool_choice` cannot be applied here. Write `auto`, `required`, `none`, or "
        '{"type": "function", "function": {"name": NAME}}.'
    )


def is_followed(request: Request, sample: Sample) -> bool:
    """Return whether a reply is one that the request's `tool_choice` allows, or is truncated."""
    if request.settings.tool_choice == "none":
        return not sample.tool_calls
    allowed = forced_tools(request)
    if not allowed or sample.is_truncated:
        return True
    functions = [call["function"] for call in sample.tool_calls or ()]
    return bool(functions) and all(
        each["name"] in allowed and follows(allowed[each["name"]], each["arguments"])
        for each in functions
    )
