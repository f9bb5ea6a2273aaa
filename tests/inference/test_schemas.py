"""Schemas in wrappers, schemas that say nothing, and files of choices."""

import json

import pytest

from determined_llm.config.data import Source
from determined_llm.config.inference import Generation
from determined_llm.data.reading.prompts import SavedPrompt
from determined_llm.inference.inputs import Input
from determined_llm.inference.schemas import follows, read_schema
from determined_llm.inference.settings import with_files_read
from determined_llm.utils.errors import UserError
from tests.support import tiny
from tests.support.processes import detllm

SCHEMA = {
    "type": "object",
    "properties": {"size": {"enum": ["small", "large"]}},
    "required": ["size"],
    "additionalProperties": False,
}
NAMED = {"name": "order", "strict": True, "schema": SCHEMA}
FUNCTION = {"name": "order", "description": "Orders a box.", "parameters": SCHEMA}


@pytest.mark.parametrize(
    "wrapped",
    [
        NAMED,
        {"type": "json_schema", "json_schema": NAMED},
        {"type": "json_schema", **NAMED},
        {"response_format": {"type": "json_schema", "json_schema": NAMED}},
        FUNCTION,
        {"type": "function", "function": FUNCTION},
        {"type": "function", **FUNCTION},
        [{"type": "function", "function": FUNCTION}],
        {"name": "order", "input_schema": SCHEMA},
    ],
)
def test_a_wrapper_is_taken_off(tmp_path, wrapped):
    (path := tmp_path / "schema.json").write_text(json.dumps(wrapped))
    schema = read_schema(str(path), "key")
    assert schema == SCHEMA
    assert follows(schema, '{"size": "small"}') and not follows(schema, "4")


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object"},
        {"properties": {"schema": {"type": "string"}, "parameters": {}}},
        {"type": "string", "schema": {"type": "number"}},
        {"$defs": {"order": SCHEMA}, "$ref": "#/$defs/order"},
        {"anyOf": [SCHEMA, {"type": "null"}]},
        {"const": None},
    ],
)
def test_a_schema_stays_as_it_is(schema):
    assert read_schema(schema, "key") == schema


@pytest.mark.parametrize(
    "schema",
    [
        {},
        {"size": "small"},
        {"title": "Order", "description": "A box."},
        {"name": "order", "schema": {}},
        {"name": "order", "description": "It has no parameters."},
        {"$defs": {"order": SCHEMA}},
        {"$defs": {"order": {}}, "$ref": "#/$defs/order"},
        {"$ref": "#"},
        {"properties": {"size": {"description": "Any."}}, "required": []},
        {"anyOf": [SCHEMA, {}], "additionalProperties": True},
    ],
)
def test_a_schema_that_constrains_nothing_is_refused(schema):
    with pytest.raises(UserError, match="key: it constrains nothing"):
        read_schema(schema, "key")


@pytest.mark.parametrize("for_server", [False, True])
def test_batch_requests_follow_the_same_rules(tmp_path, for_server):
    def row(schema):
        wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
        body = {"messages": [{"role": "user", "content": "box"}], "response_format": wanted}
        return {"custom_id": "1", "body": body}

    path = tiny.write_jsonl(tmp_path / "in.jsonl", [row(FUNCTION), row({"size": "small"})])
    rows = Input(Source(path=str(path)), Generation(), chat=True, whole_bodies=for_server)
    wrapped, empty = rows.requests(lambda _: True)
    sent = wrapped.body["response_format"]["json_schema"]["schema"]
    assert (sent if for_server else wrapped.settings.json_schema) == SCHEMA
    assert "constrains nothing" in empty.problem


def test_generation_follows_a_wrapped_schema(tmp_path, wide_model):
    (tmp_path / "schema.json").write_text(json.dumps(NAMED))
    tiny.write_jsonl(tmp_path / "in.jsonl", tiny.rows(4))
    files = ("--input", "in.jsonl", "--output", "out.jsonl", "--json-schema", "schema.json")
    sampled = ("--config", "generation.temperature=1")
    detllm("infer", "--model", wide_model, *files, *sampled, cwd=tmp_path).ok()
    rows = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    answers = [json.loads(row["completion"]) for row in rows]
    assert len(answers) == 4 and all(a in ({"size": "small"}, {"size": "large"}) for a in answers)


def test_a_file_of_choices_gives_what_the_list_does(tmp_path):
    (path := tmp_path / "choices.txt").write_bytes(b" Rome\r\n\r\n R \r\nRome\r\n")
    read = with_files_read(Generation(choices=str(path)), SavedPrompt())
    assert read.choices == [" Rome", " R ", "Rome"]
