"""From input rows to prompts, and from answers to output rows, without a model."""

import decimal
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from determined_llm.batch.writers import to_json, write_rows
from determined_llm.config.data import Source
from determined_llm.config.inference import Generation
from determined_llm.inference.inputs import Input
from determined_llm.inference.requests import Answer, Sample, ServerReply, assistant_message
from determined_llm.utils.errors import UserError


@pytest.fixture
def open_input(tmp_path):
    def open_file(name, text=None, columns=None, is_chat_model=True, **generation):
        if text is not None:
            (tmp_path / name).write_text(text)
        source = Source(path=str(tmp_path / name), columns=columns)
        return Input(source, Generation(**generation), is_chat_model, whole_bodies=False)

    return open_file


def requests(rows):
    return list(rows.requests(lambda _: True))


def answered(rows, path, error=None, server_reply=None, **parts):
    samples = [Sample(assistant_message("new", **parts))]
    answers = [Answer(r, samples, error=error, server_reply=server_reply) for r in requests(rows)]
    write_rows(path, [rows.output_row(answer, "m") for answer in answers])
    return path


def strict(text):
    return json.loads(text, parse_float=decimal.Decimal, parse_constant=pytest.fail)


def test_every_field_comes_back_with_its_value(open_input, tmp_path):
    line = (
        '{"prompt": "p", "cost": 2.10, "serial": 98765432109876543210.25, "far": [-3e999], '
        '"tiny": 1e-999, "completion": "old", "input_completion": "older", "error": null}'
    )
    rows = open_input("a.jsonl", line)
    text = answered(rows, tmp_path / "out.jsonl").read_text()
    expected = strict(line)
    expected["input_input_completion"] = expected.pop("completion")
    expected["input_error"] = expected.pop("error")
    found = strict(text)
    assert {name: found[name] for name in expected} == expected
    assert found["completion"] == "new" and '"cost": 2.10,' in text
    (row,) = pq.read_table(answered(rows, tmp_path / "out.parquet")).to_pylist()
    assert (row["cost"], row["serial"], row["far"]) == (2.1, "98765432109876543210.25", "[-3e999]")


def test_parquets_values_become_valid_json(open_input, tmp_path):
    row = {"prompt": "p", "v": [float("nan"), float("inf")], "m": {"a": None}, "raw": b"\xff"}
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "a.parquet")
    found = strict(answered(open_input("a.parquet"), tmp_path / "out.jsonl").read_text())
    assert (found["v"][0], float(found["v"][1])) == (None, float("inf"))
    assert (found["m"], found["raw"]) == ({"a": None}, "/w==")


def test_a_column_without_a_heading_comes_back(open_input, tmp_path):
    out = answered(open_input("a.csv", ",prompt\n41,p\n"), tmp_path / "out.jsonl")
    assert strict(out.read_text())["Unnamed: 0"] == "41"


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | st.text(),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
        max_leaves=6,
    )
)
def test_plain_values_are_written_as_json_dumps_writes_them(value):
    assert to_json(value) == json.dumps(value, ensure_ascii=False)


def test_reasoning_stays_apart_from_the_answer(open_input, tmp_path):
    row = {"prompt": "p", "answer": "<think>why</think>blue", "reasoning": "mine"}
    rows = open_input("a.jsonl", json.dumps(row))
    assert requests(rows)[0].reference == "blue"
    found = strict(answered(rows, tmp_path / "out.jsonl", reasoning="its").read_text())
    assert (found["input_reasoning"], found["reasoning"]) == ("mine", "its")
    found = strict(answered(rows, tmp_path / "out.jsonl").read_text())
    assert (found["input_reasoning"], found.get("reasoning")) == ("mine", None)


@pytest.mark.parametrize("ending", ["jsonl", "csv", "parquet"])
def test_an_output_reads_back_as_the_answers_that_it_holds(open_input, tmp_path, ending):
    prompts = ["=1+1", "- item", "'=1+1", "'-5", "'tis", "@you"]
    rows = open_input("a.jsonl", "\n".join(json.dumps({"prompt": text}) for text in prompts))
    call = {"type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    answered(rows, tmp_path / f"out.{ending}", reasoning="why", tool_calls=[call])

    again = requests(open_input(f"out.{ending}"))
    assert [request.prompt.messages[0]["content"] for request in again] == prompts
    assert again[0].reference == "new"
    assert again[0].reference_calls[0]["function"] == {"name": "f", "arguments": {"a": 1}}


def test_a_batch_response_has_the_reasoning_or_the_refusal(open_input, tmp_path):
    body = {"messages": [{"role": "user", "content": "p"}], "chat_template_kwargs": {"x": False}}
    rows, out = open_input("a.jsonl", json.dumps({"custom_id": "a", "body": body})), tmp_path / "o"
    assert requests(rows)[0].settings.template_arguments == {"x": False}
    response = strict(answered(rows, out, reasoning="its").read_text())["response"]
    assert response["body"]["choices"][0]["message"]["reasoning"] == "its"
    response = strict(
        answered(rows, out, error="no", server_reply=ServerReply(400, {"a": 1})).read_text()
    )
    assert response["response"] == {"status_code": 400, "request_id": "req_0", "body": {"a": 1}}


def test_a_template_sends_the_system_column(open_input):
    line = json.dumps({"System": "Be brief.", "word": "{word} {{x}}", "Rules": "Rhyme.", "n": 1})
    user = {"role": "user", "content": "Say {word} {{x}}"}
    for columns, system in ((None, "Be brief."), ({"system": "rules"}, "Rhyme.")):
        (request,) = requests(open_input("a.jsonl", line, columns, prompt_template="Say {word}"))
        assert request.prompt.messages == [{"role": "system", "content": system}, user]
    rows = open_input("a.jsonl", prompt_template="{system} {n}")
    assert requests(rows)[0].prompt.messages == [{"role": "user", "content": "Be brief. 1"}]
    assert rows.survey().unused_columns == ["Rules", "word"]
    with pytest.raises(UserError, match=r"columns\.context: it has no effect"):
        open_input("a.jsonl", columns={"context": "n"}, prompt_template="{word}")


def test_rows_that_hold_lists_of_documents_stay_rows(open_input):
    lines = [{"ask": "x", "hits": [{"text": "1"}, {"text": "2"}]}, {"ask": "y", "hits": []}]
    text = "\n".join(map(json.dumps, lines))
    rows = open_input("a.jsonl", text, prompt_template="{ask}?", is_chat_model=False)
    assert [request.prompt for request in requests(rows)] == ["x?", "y?"]
    with pytest.raises(UserError, match="found the columns `ask`, `hits`"):
        open_input("a.jsonl").survey()


def test_a_table_of_texts_and_labels_is_not_continued_unsaid(open_input):
    reading = open_input("a.csv", "text,topic\nIt broke.,repair\n").survey()
    with pytest.raises(UserError, match=r"Unused columns: `topic`.*--column prompt=text"):
        reading.check(needs_answers=False)
    with pytest.raises(UserError, match=r"line 2: it holds no answer.*`topic`"):
        reading.check(needs_answers=True)
    for settings, kind in [
        ({"is_chat_model": False}, "raw text"),
        ({"columns": {"text": "text"}}, "raw text"),
        ({"columns": {"prompt": "text"}}, "chats"),
        ({"chat": True}, "chats"),
    ]:
        reading = open_input("a.csv", **settings).survey()
        reading.check(needs_answers=False)
        assert f"{kind}. Unused columns: `topic`." in reading.describe()
    open_input("b.csv", "Doc ID,text\n1,Once upon\n").survey().check(needs_answers=False)
