"""The defaults in the reference are those that a job really gets."""

import re

import pytest

from determined_llm.config import schema
from determined_llm.config.job import Job
from determined_llm.config.validation import validate_job
from determined_llm.plan import Hardware, make_plan
from determined_llm.training.build import build_arguments
from determined_llm.utils.trees import parse_yaml

# Only what is required, in a job that has every section of the reference.
WHOLE_JOB = {
    "task": "sft",
    "model": {},
    "data": {"train": "rows"},
    "input": "rows",
    "rewards": {"a": {"metric": "math"}},
    "agent": {"tools": ["tools.py:add"]},
    "early_stopping": {"patience": 1},
    "tokenizer": {"vocab_size": 300},
    "evaluation": {"judge": {"model": "judge", "rubric": "Brief"}},
    "stages": [{"name": "a", "config": "a.yaml", "require": {"loss": {"min": 0}}}],
}


def documented_defaults():
    """Return the cells of the column of defaults, by each table's heading and by key."""
    tables = {}
    for part in schema.reference().split("\n## ")[1:]:
        heading = part.partition("\n")[0]
        tables[heading] = dict(re.findall(r"^\| `(\w+)` \| (.*?) \|", part, re.M))
    return tables


def value_of(cell):
    return None if cell == "unset" else parse_yaml(cell.strip("`"), "the reference")


def test_a_section_gets_the_documented_defaults():
    job = Job.model_validate(WHOLE_JOB)
    sections = {
        "hyperparameters": Job(task="sft"),
        "input, and each source of data": job.input,
        "rewards": job.rewards["a"],
        "evaluation.judge": job.evaluation.judge,
        "stages": job.stages[0],
        "stages.require": job.stages[0].require["loss"],
    }
    tables = documented_defaults()
    del tables["training"]
    assert tables["dpo"]["loss_type"] == "`[sigmoid]`" and "True" not in schema.reference()
    for heading, cells in tables.items():
        section = sections.get(heading) or getattr(job, heading)
        assert list(cells) == list(type(section).model_fields)
        for key in cells.keys() - section.model_fields_set:
            given = {name: getattr(section, name) for name in section.model_fields_set}
            spelled_out = type(section).model_validate(given | {key: value_of(cells[key])})
            assert spelled_out.model_dump() == section.model_dump(), f"{heading}.{key}"


@pytest.mark.parametrize("task", ["sft", "reward"])
def test_the_trainer_gets_the_documented_defaults(tmp_path, task):
    job = validate_job({"task": task, "model": "any", "data": {"train": "rows"}}, {}, 1)
    plan = make_plan(job, Hardware(1))
    values = plan.trainer_arguments(8, job.validation_metrics([""], []), on_cluster=False)
    arguments = build_arguments(plan, values, tmp_path)
    cells = documented_defaults()["training"]
    plain = {key: cell for key, cell in cells.items() if re.fullmatch("`[^`]*`", cell)}
    rates = dict(re.findall(r"(?:for `(\w+)` )?(`[^`]*`)", cells["learning_rate"]))
    plain["learning_rate"] = rates.get(task, rates[""])
    assert plain.pop("report_to") == "`none`" and not arguments.report_to
    assert len(plain) > 20
    assert {key: getattr(arguments, key) for key in plain} == {
        key: value_of(cell) for key, cell in plain.items()
    }
