"""Reads the definitions of tools: their names, and the JSON Schemas of their arguments."""

from typing import Any

JSON_TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")

# Tools are often described with Python's names for types, as on the Berkeley leaderboard.
_TYPE_NAMES = {
    "dict": "object", "float": "number", "double": "number", "int": "integer", "long": "integer",
    "bool": "boolean", "str": "string", "list": "array", "tuple": "array",
}  # fmt: skip
_HOLDS_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_HOLDS_NAMED_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")


def parameters_by_tool(tools: list[Any]) -> dict[str, dict[str, Any]]:
    """Return the JSON Schema of each tool's arguments, by the tool's name.

    `tools` are in OpenAI's form. One that has no name is left out.
    """
    schemas = {}
    for tool in tools:
        function = tool.get("function", tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            continue
        given = function.get("parameters") or function.get("input_schema")
        schemas[function["name"]] = standard_schema(given) if isinstance(given, dict) else {}
    return schemas


def standard_schema(schema: Any) -> Any:
    """Return a copy of a schema, or of a list of them, that has only JSON Schema's own types.

    For example, `dict` becomes `object`, `any` is dropped, and `nullable` adds the type `null`.
    """
    if isinstance(schema, list):
        return [standard_schema(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    # A table fills the keys that only other rows' schemas have with null.
    standard = {key: value for key, value in schema.items() if value is not None or key == "const"}
    for key in _HOLDS_SCHEMAS:
        if key in standard:
            standard[key] = standard_schema(standard[key])
    for key in _HOLDS_NAMED_SCHEMAS:
        if isinstance(standard.get(key), dict):
            named = standard[key].items()
            standard[key] = {
                name: standard_schema(each) for name, each in named if each is not None
            }
    given = standard.pop("type", "any")
    names = [str(name).lower() for name in (given if isinstance(given, list) else [given])]
    if standard.pop("nullable", False):
        names.append("null")
    types = list(dict.fromkeys(_TYPE_NAMES.get(name, name) for name in names))
    if "any" not in types:
        standard["type"] = types[0] if len(types) == 1 else types
    return standard


def referred(root: Any, reference: str) -> Any:
    """Return the schema that a `$ref` points to within `root`, or False if there is none."""
    import referencing.jsonschema

    resource = referencing.jsonschema.DRAFT202012.create_resource(root)
    try:
        return referencing.Registry().resolver_with_root(resource).lookup(reference).contents
    except referencing.exceptions.Unresolvable:
        return False


def types_of(schema: Any, root: Any, followed: tuple[str, ...] = ()) -> set[str]:
    """Return the types that a value of this standard schema may have, or all if it does not say.

    `root` is the whole schema. `followed` holds the `$ref`s that led here, to stop at a cycle.
    """
    match schema:
        case {"type": str(name)}:
            return {name}
        case {"type": list(names)}:
            return set(names)
        case {"enum": list(values)}:
            return set(map(type_of, values))
        case {"const": value}:
            return {type_of(value)}
        case {"anyOf": list(options)} | {"oneOf": list(options)} | {"allOf": list(options)}:
            return {name for option in options for name in types_of(option, root, followed)}
        case {"$ref": str(reference)} if reference not in followed:
            return types_of(referred(root, reference), root, (*followed, reference))
    return set(JSON_TYPES)


def type_of(value: object) -> str:
    """Return JSON Schema's name for the type of a JSON value."""
    if value is None:
        return "null"
    name = type(value).__name__
    return _TYPE_NAMES.get(name, "number")
