"""The JSON Schema of an experiment file, and docs/reference.md. `make docs` writes both."""

import json
import typing
from pathlib import Path
from typing import Any

import pydantic

from determined_llm.config import job, training_options
from determined_llm.config.combinations import combinations
from determined_llm.config.explaining import section_in
from determined_llm.config.searcher import Searcher
from determined_llm.config.sections import ExperimentFile
from determined_llm.config.upstream_fields import enum_of, field_types

SCHEMA_FILE = "experiment.schema.json"
_RANGE = {
    "description": "A value to search over.",
    "type": "object",
    "required": ["type"],
    "properties": {"type": {"enum": ["const", "int", "double", "log", "categorical"]}},
}
_TEXT, _SOURCE = {"type": "string"}, {"$ref": "#/$defs/Source"}
_SOURCES = [
    _TEXT,
    _SOURCE,
    {"type": "array"},
    {"type": "object", "additionalProperties": {"anyOf": [_TEXT, _SOURCE]}},
]
_SHORT_FORMS: dict[str, list[Any]] = {
    "model": [_TEXT],
    "input": [_TEXT],
    "teacher": [_TEXT],
    "scale_rewards": [{"type": "boolean"}],
    "lora": [{"type": "boolean"}],
    "train": _SOURCES,
    "validation": [*_SOURCES, {"const": False}],
    **{name: [_TEXT] for name in ("stop", "metrics", "lm_eval", "loss_type")},
}


def json_schema() -> str:
    from peft import LoraConfig
    from transformers import TrainingArguments

    schema, of_job = ExperimentFile.model_json_schema(), job.Job.model_json_schema()
    sections = of_job.pop("$defs")
    training = _keys(TrainingArguments, training_options.SUPPORTED)
    ours = [training_options.ONEBIT_ADAM, training_options.MUON]
    training["properties"]["optim"]["anyOf"].append({"enum": ours})
    training["properties"]["fsdp"] = {"type": "boolean"}
    of_job["properties"]["training"].update(training)
    of_job["properties"]["lora"]["anyOf"][0] = _keys(LoraConfig, field_types(LoraConfig))
    for section in (of_job, *sections.values()):
        for name, field in section["properties"].items():
            notes = {key: field.pop(key) for key in ("description", "default") if key in field}
            field.pop("title", None)
            forms = [field, *_SHORT_FORMS.get(name, []), {"$ref": "#/$defs/Range"}]
            section["properties"][name] = notes | {"anyOf": forms}
    schema["$defs"] |= sections | {"Range": _RANGE}
    schema["properties"]["searcher"] = Searcher.model_json_schema()
    # A script of the user's own has no `task`, and any keys.
    schema["properties"]["hyperparameters"] = {"if": {"required": ["task"]}, "then": of_job}
    draft = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    ordered = json.loads(json.dumps(draft | schema), object_hook=_with_sorted_forms)
    return json.dumps(ordered, separators=(",", ":")) + "\n"


def _with_sorted_forms(node: dict[str, Any]) -> dict[str, Any]:
    """`typing` caches equal unions as one, so their order depends on what was imported first."""
    return node | {"anyOf": sorted(node["anyOf"], key=json.dumps)} if "anyOf" in node else node


def _keys(dataclass: type, names: Any) -> dict[str, Any]:
    types, properties = field_types(dataclass), {}
    for name in sorted(names):
        try:
            choices = enum_of(types[name])
            form = pydantic.TypeAdapter(types[name]).json_schema()
        except pydantic.PydanticUserError:
            form = {}
        form = {"enum": [choice.value for choice in choices]} if choices else form
        properties[name] = {"anyOf": [{} if "$defs" in form else form, {"$ref": "#/$defs/Range"}]}
    return {"type": "object", "properties": properties, "additionalProperties": False}


def reference() -> str:
    parts = [
        "# Reference",
        "Every key of a job. `make docs` writes this page from the config classes.",
    ]
    sections = {"hyperparameters": job.Job}
    for name, field in job.Job.model_fields.items():
        if (section := section_in(field.annotation)) and section not in sections.values():
            sections["input, and each source of data" if section is job.Source else name] = section
    for title, section in sections.items():
        rows = ["| Key | Default | Meaning |", "|---|---|---|"]
        for name, field in section.model_fields.items():
            is_plain = isinstance(field.default, str | int | float)
            default = f"`{json.dumps(field.default).strip(chr(34))}`" if is_plain else ""
            meaning = " ".join(str(field.description).split()) + _choices(field.annotation)
            rows.append(
                f"| `{name}` | {'required' if field.is_required() else default} | {meaning} |"
            )
        parts += [f"## {title}", "\n".join(rows)]
    names = ", ".join(f"`{name}`" for name in sorted(training_options.SUPPORTED))
    return (
        "\n\n".join([*parts, "## training", f"These names of `TrainingArguments`: {names}."]) + "\n"
    )


def _choices(annotation: object) -> str:
    for member in (annotation, *typing.get_args(annotation)):
        if typing.get_origin(member) is typing.Literal:
            return f" One of {', '.join(f'`{value}`' for value in typing.get_args(member))}."
    return ""


if __name__ == "__main__":
    Path(SCHEMA_FILE).write_text(json_schema(), encoding="utf-8")
    Path("docs/reference.md").write_text(reference(), encoding="utf-8")
    Path("docs/combinations.md").write_text(combinations(), encoding="utf-8")
