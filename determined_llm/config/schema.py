"""Generates the JSON Schema of an experiment file, docs/reference.md and docs/combinations.md.

`make docs` runs this module. The schema and the reference come from the pydantic config classes and
their docstrings. The table of combinations comes from validating a job for each pair of features.
"""

import dataclasses
import functools
import json
import typing
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pydantic
from pydantic.fields import FieldInfo

from determined_llm.config.data import ColumnRole
from determined_llm.config.engines import ENGINES
from determined_llm.config.fields import enum_of, field_types, section_in
from determined_llm.config.job import Job
from determined_llm.config.search import Searcher
from determined_llm.config.sections import ExperimentFile
from determined_llm.config.tasks import TASKS, TRAINING_TASKS
from determined_llm.config.trainer_arguments import FIXED_DEFAULTS
from determined_llm.config.training import MUON, ONEBIT_ADAM, SUPPORTED
from determined_llm.config.validation import examine_job
from determined_llm.config.with_pictures import problems_with_pictures
from determined_llm.utils.trees import merged

SCHEMA_FILE = "experiment.schema.json"

_RANGE = {
    "description": "A value to search over.",
    "type": "object",
    "required": ["type"],
    "properties": {"type": {"enum": ["const", "int", "double", "log", "categorical"]}},
}
_RANGE_REFERENCE = {"$ref": "#/$defs/Range"}
_TEXT = {"type": "string"}
_SOURCE = {"$ref": "#/$defs/Source"}
_SOURCES = [
    _TEXT,
    _SOURCE,
    {"type": "array"},
    {"type": "object", "additionalProperties": {"anyOf": [_TEXT, _SOURCE]}},
]
# The shorthand that each key also accepts, such as `model: NAME`. Validators expand it before type
# checking, so pydantic's own schema lacks it.
_SHORT_FORMS: dict[str, list[Any]] = {
    "model": [_TEXT],
    "input": [_TEXT],
    "teacher": [_TEXT],
    "scale_rewards": [{"type": "boolean"}],
    "lora": [{"type": "boolean"}],
    "train": _SOURCES,
    "validation": [*_SOURCES, {"const": False}],
    "exclude": [_TEXT, _SOURCE, {"type": "array", "items": {"anyOf": [_TEXT, _SOURCE]}}],
    **{name: [_TEXT] for name in ("stop", "metrics", "lm_eval", "loss_type", "filters")},
    **{name: [_TEXT] for name in ("tools", "after")},
}


def json_schema() -> str:
    """Return the text of `experiment.schema.json`, with which editors complete and check a file."""
    from peft import LoraConfig
    from transformers import TrainingArguments

    job = Job.model_json_schema()
    sections = job.pop("$defs")
    training = _dataclass_schema(TrainingArguments, SUPPORTED)
    training["properties"]["optim"]["anyOf"].append({"enum": [ONEBIT_ADAM, MUON]})
    training["properties"]["fsdp"] = {"type": "boolean"}
    job["properties"]["training"].update(training)
    job["properties"]["lora"]["anyOf"][0] = _dataclass_schema(LoraConfig, field_types(LoraConfig))
    for section in (job, *sections.values()):
        _allow_short_forms_and_ranges(section)

    schema = ExperimentFile.model_json_schema()
    schema["$defs"] |= sections | {"Range": _RANGE}
    schema["properties"]["searcher"] = Searcher.model_json_schema()
    # Apply the job's schema only if `task` is present. A user's script may have any other keys.
    schema["properties"]["hyperparameters"] = {"if": {"required": ["task"]}, "then": job}
    draft = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    ordered = json.loads(json.dumps(draft | schema), object_hook=_with_sorted_forms)
    return json.dumps(ordered, separators=(",", ":")) + "\n"


def _allow_short_forms_and_ranges(section: dict[str, Any]) -> None:
    """Change a section's schema in place, so each key also accepts shorthand or a search range."""
    for name, field in section["properties"].items():
        notes = {key: field.pop(key) for key in ("description", "default") if key in field}
        field.pop("title", None)
        forms = [field, *_SHORT_FORMS.get(name, []), _RANGE_REFERENCE]
        section["properties"][name] = notes | {"anyOf": forms}


def _with_sorted_forms(node: dict[str, Any]) -> dict[str, Any]:
    """Sort a schema node's `anyOf`, to make the output reproducible.

    `typing` caches equal unions as one object, so their order depends on the import order.
    """
    return node | {"anyOf": sorted(node["anyOf"], key=json.dumps)} if "anyOf" in node else node


def _dataclass_schema(dataclass: type, names: Iterable[str]) -> dict[str, Any]:
    """Return the schema of a mapping that takes these fields of another library's dataclass."""
    types = field_types(dataclass)
    properties = {
        name: {"anyOf": [_type_schema(types[name]), _RANGE_REFERENCE]} for name in sorted(names)
    }
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _type_schema(annotation: Any) -> dict[str, Any]:
    """Return the schema of a type. For a type that has no simple schema, allow any value."""
    if choices := enum_of(annotation):
        return {"enum": [choice.value for choice in choices]}
    try:
        schema = pydantic.TypeAdapter(annotation).json_schema()
    except pydantic.PydanticUserError:
        return {}
    return {} if "$defs" in schema else schema


_REFERENCE_INTRODUCTION = """# Reference

This page lists every key of a job. A dotted name such as `data.max_length` is the key `max_length`
in the section `data`. Where the default is "unset", the feature is off, or else the meaning says
what happens by default. `make docs` writes this page from the config classes."""
_TRAINING_INTRODUCTION = """A job takes these names of transformers' `TrainingArguments`, with the
meanings that they have there. An unset name is off, or is left to the library that reads it.
`optim` also takes `muon` and `onebit_adam`, and `fsdp` takes only `true` or `false`."""
_SECTION_TITLES = {"data.train": "input, and each source of data"}
# `trainer_arguments` and the plan work these out from the job, its data and its hardware.
_DERIVED_DEFAULTS = {
    "bf16": "`true` on a device that has it",
    "fp16": "`true` on a GPU without bf16, unless the job sets `bf16`",
    "use_cpu": "`true` where there is no accelerator",
    "torch_compile": "On a GPU without DeepSpeed, blocks are compiled if that changes no result",
    "eval_strategy": "`steps` with validation data, else `no`",
    "eval_on_start": "`true` if the job validates",
    "eval_steps": "`save_steps` if that is set, else a quarter of the run, at most 500",
    "save_strategy": "`steps`, or `epoch` with `eval_strategy: epoch`",
    "save_steps": "`eval_steps`, else a quarter of the run, at most 500",
    "save_total_limit": "`2`. A cluster keeps checkpoints by its own rule",
    "load_best_model_at_end": "`true` with `early_stopping`, else `false`",
    "metric_for_best_model": "`eval_loss`, or for `grpo` `eval_reward`",
    "greater_is_better": "The direction of `metric_for_best_model`",
    "per_device_train_batch_size": "It follows from `global_batch_size`. Without that it is `8`",
    "gradient_accumulation_steps": "It follows from `global_batch_size`. Without that it is `1`",
    "data_seed": "The value of `seed`",
    "project": "W&B's own default",
    "run_name": "For W&B, the experiment's `name`",
    "per_device_eval_batch_size": "As many examples as in a micro-batch of training",
}


def reference() -> str:
    """Return the text of docs/reference.md, which has a table of keys for each section."""
    parts = [_REFERENCE_INTRODUCTION]
    titles = _section_titles(Job, prefix="", titles={Job: "hyperparameters"})
    for section, title in titles.items():
        rows = [["Key", "Default", "Meaning"]]
        for name, field in section.model_fields.items():
            rows.append([f"`{name}`", _default_of(field), _meaning_of(field, titles)])
        parts += [f"## {title}", _on_one_line(section.__doc__), _markdown_table(rows)]
    parts += ["## training", _on_one_line(_TRAINING_INTRODUCTION), _training_table()]
    return "\n\n".join(parts) + "\n"


def _section_titles(section: Any, prefix: str, titles: dict[Any, str]) -> dict[Any, str]:
    """Add each section class below `section` to `titles`, with the first key that holds it."""
    inner_sections = {}
    for name, field in section.model_fields.items():
        inner = section_in(field.annotation)
        if inner and inner not in titles and inner not in inner_sections:
            inner_sections[inner] = prefix + name
    for inner, key in inner_sections.items():
        if inner not in titles:
            titles[inner] = _SECTION_TITLES.get(key, key)
            _section_titles(inner, f"{key}.", titles)
    return titles


def _default_of(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if isinstance(field.default, pydantic.BaseModel):
        return "`{}`"  # Each of the section's keys then has its own default.
    return _as_written(field.default)


def _as_written(value: object) -> str:
    """Return a value as a user would write it in YAML."""
    if value is None:
        return "unset"
    text = json.dumps(value).replace('"', "")
    return f"`{text}`"


def _meaning_of(field: FieldInfo, titles: dict[Any, str]) -> str:
    sentences = [_on_one_line(field.description)]
    if choices := _choices_of(field.annotation):
        listed = ", ".join(f"`{choice}`" for choice in choices)
        kind = "roles" if choices == list(typing.get_args(ColumnRole)) else "choices"
        sentences.append(f"The {kind} are {listed}.")
    if section := section_in(field.annotation):
        title = titles[section]
        anchor = title.replace(",", "").replace(".", "").replace(" ", "-")
        sentences.append(f"See [its keys](#{anchor}).")
    return " ".join(sentences)


def _choices_of(annotation: object) -> list[str]:
    """Return the strings of every `Literal` inside a type annotation, at any depth."""
    arguments = typing.get_args(annotation)
    if typing.get_origin(annotation) is typing.Literal:
        return [choice for choice in arguments if isinstance(choice, str)]
    choices = []
    for argument in arguments:
        choices += _choices_of(argument)
    return choices


def _training_table() -> str:
    from transformers import TrainingArguments

    upstream = {}
    for field in dataclasses.fields(TrainingArguments):
        factory = field.default_factory
        upstream[field.name] = field.default if factory is dataclasses.MISSING else factory()
    rows = [["Key", "Default"]]
    for name in sorted(SUPPORTED):
        default = _as_written(FIXED_DEFAULTS.get(name, upstream[name]))
        for task, spec in TASKS.items():
            if name in spec.training:
                default += f", for `{task}` {_as_written(spec.training[name])}"
        rows.append([f"`{name}`", _DERIVED_DEFAULTS.get(name, default)])
    return _markdown_table(rows)


def _on_one_line(text: str | None) -> str:
    assert text, "every section and key of a job needs a docstring"
    return " ".join(text.split())


def _markdown_table(rows: list[list[str]]) -> str:
    """Return a table whose header is the first row."""
    header, *body = (f"| {' | '.join(cells)} |" for cells in rows)
    rule = "|" + "---|" * len(rows[0])
    return "\n".join([header, rule, *body])


_JobVariants = dict[str, dict[str, Any]]
"""The rows or columns of a table, as a mapping from each label to its changes to `_PLAIN_JOB`."""

_PLAIN_JOB = {"task": "sft", "model": {"name": "model"}, "data": {"train": "rows.jsonl"}}
_REQUIRED_VALUES = {"teacher": "teacher", "rewards": {"right": {"metric": "exact_match"}}}
_PARALLELISMS: _JobVariants = {
    "DDP": {},
    "FSDP2": {"training": {"fsdp": True}},
    "Sequence": {"parallel": {"sequence": 2}},
    "Expert": {"training": {"fsdp": True}, "parallel": {"expert": 2}},
    "ZeRO-2": {"deepspeed": {"zero_optimization": {"stage": 2}}},
    "ZeRO-3": {"deepspeed": {"zero_optimization": {"stage": 3}}},
    "Tensor": {"deepspeed": {"tensor_parallel": {"autotp_size": 2}}},
}
_WEIGHTS: _JobVariants = {
    "Full": {},
    "LoRA": {"lora": True},
    "QLoRA, 4 bits": {"lora": True, "model": {"quantization": "nf4"}},
    "QLoRA, 8 bits": {"lora": True, "model": {"quantization": "int8"}},
    "fp8": {"fp8": True},
}
_OPTIMIZERS_AND_KERNELS: _JobVariants = {
    **{
        f"`{name}`": {"training": {"optim": name}}
        for name in ("muon", "adafactor", "adamw_8bit", "lion_32bit", "onebit_adam")
    },
    "`torch_compile`": {"training": {"torch_compile": True}},
    "`mlp_tile_tokens`": {"mlp_tile_tokens": 1024},
}
_PICTURES: _JobVariants = {
    "Frozen tower": {"images": {"train": "none"}},
    "`images.train: projector`": {"images": {"train": "projector"}},
    "`images.train: all`": {"images": {"train": "all"}},
}
_WITH_REWARD_MODEL: _JobVariants = {
    "`grpo` with a reward model": {"task": "grpo", "rewards": {"liked": {"model": "scorer"}}}
}
_COMBINATIONS_INTRODUCTION = """# What combines

To see whether a method works with a kind of parallelism or quantization, find their cell.
`detllm check` refuses each "no" with its reason. `make docs` writes this page by asking the same
validation about each pair. [What has run where](status.md) says how far they have been tried."""


def combinations() -> str:
    """Return the text of docs/combinations.md. Checking the pairs imports DeepSpeed."""
    methods = _method_variants()
    tables = {
        "Methods and parallelism": _pair_table(methods, _PARALLELISMS),
        "Methods and weights": _pair_table(methods, _WEIGHTS),
        "Weights, optimizers and parallelism": _pair_table(
            _WEIGHTS | _OPTIMIZERS_AND_KERNELS, _PARALLELISMS
        ),
        "Pictures and methods": _pair_table(methods | _WITH_REWARD_MODEL, _PICTURES),
        "Pictures and parallelism": _pair_table(_PARALLELISMS, _PICTURES),
        "Pictures and weights": _pair_table(_WEIGHTS, _PICTURES),
        "Pictures and engines": _engine_table(),
    }
    parts = [_COMBINATIONS_INTRODUCTION]
    for title, table in tables.items():
        parts += [f"## {title}", table]
    return "\n\n".join(parts) + "\n"


def _method_variants() -> _JobVariants:
    variants: _JobVariants = {}
    for task in TRAINING_TASKS:
        required = TASKS[task].required
        values = {key: value for key, value in _REQUIRED_VALUES.items() if key in required}
        variants[f"`{task}`"] = {"task": task, **values}
    variants["ORPO and SimPO"] = {"task": "dpo", "dpo": {"loss_type": "orpo"}}
    variants["`grpo` with `beta`"] = variants["`grpo`"] | {"grpo": {"beta": 0.1}}
    return variants


def _pair_table(rows: _JobVariants, columns: _JobVariants) -> str:
    table = [["", *columns]]
    for label, row in rows.items():
        cells = ["yes" if _is_accepted(row, column) else "**no**" for column in columns.values()]
        table.append([label, *cells])
    return _markdown_table(table)


def _engine_table() -> str:
    table = [["", "Pictures"]]
    for name, spec in ENGINES.items():
        table.append([f"`{name}`", "yes" if spec.takes_pictures else "**no**"])
    return _markdown_table(table)


def _is_accepted(*changes: dict[str, Any]) -> bool:
    """Return whether `_PLAIN_JOB`, with these changes merged in, is a valid job on two slots.

    If the changes include an `images` section, the job's rows are taken to have pictures.
    """
    given = functools.reduce(merged, changes, _PLAIN_JOB)
    job, problems = examine_job(given, {}, slots=2)
    if job and "images" in given:
        problems = [*problems, *problems_with_pictures(job)]
    # Ignore errors about missing optional libraries, which depend on this machine and not the job.
    return all("pip install" in problem for problem in problems)


if __name__ == "__main__":
    Path(SCHEMA_FILE).write_text(json_schema(), encoding="utf-8")
    Path("docs/reference.md").write_text(reference(), encoding="utf-8")
    Path("docs/combinations.md").write_text(combinations(), encoding="utf-8")
