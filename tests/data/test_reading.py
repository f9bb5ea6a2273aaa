"""Files as people save them give the same tokens as clean ones."""

import bz2
import csv
import gzip
import io
import json
import lzma
import time

import datasets
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from determined_llm.data.reading import json_rows, rows
from determined_llm.data.reading.long_texts import text_pieces
from determined_llm.data.tokens.summary import summarize
from determined_llm.utils.errors import UserError
from tests.support import tiny
from tests.support.data import examples, learned, prepared

PAIRS = [("007", "NA"), ('a, "b"; c\nd', "1.50"), ("สวัสดี {{name}}", "null")]
RECORDS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def table(header=("prompt", "completion"), pairs=PAIRS, **dialect):
    stream = io.StringIO()
    csv.writer(stream, lineterminator="\n", **dialect).writerows([header, *pairs])
    return stream.getvalue()


def as_json(make):
    return json.dumps([make(*pair) for pair in PAIRS])


def turns(prompt, completion, keys=("role", "content"), roles=("user", "assistant")):
    return [
        dict(zip(keys, turn, strict=True)) for turn in zip(roles, (prompt, completion), strict=True)
    ]


FILES = {
    "clean.jsonl": JSONL,
    "bom-crlf.jsonl": JSONL.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "capitals.JSONL": JSONL,
    "pretty.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "number.jsonl": JSONL.replace('"1.50"', "1.50"),
    "lines.json": JSONL + "{}\n",
    "array.json": json.dumps(RECORDS, indent=1),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "a.jsonl.gz": gzip.compress(JSONL.encode(), mtime=0),
    "a.jsonl.xz": lzma.compress(JSONL.encode()),
    "a.jsonl.zst": pa.compress(JSONL.encode(), "zstd", asbytes=True),
    "a.csv.bz2": bz2.compress(table().encode()),
    "clean.csv": table(),
    "excel.csv": ("sep=;\n" + table(delimiter=";") + ";\n")
    .replace("\n", "\r\n")
    .encode("utf-8-sig"),
    "clean.tsv": table(delimiter="\t"),
    "titled.csv": "Text\nExported today, by us\n\n" + table((" Question", "ANSWER ")),
    "joined.csv": table(pairs=PAIRS[:1]) + "\n" + table(pairs=PAIRS[1:]),
    "indexed.csv": table(("", "prompt", "completion"), [(n, *p) for n, p in enumerate(PAIRS)]),
    "chats.csv": table(["messages"], [[json.dumps(turns(*pair))] for pair in PAIRS]),
    "alpaca.json": as_json(lambda p, c: {"instruction": p, "input": "", "output": c, "text": "x"}),
    "dolly.json": as_json(lambda p, c: {"instruction": p, "context": None, "response": c}),
    "pandas.json": as_json(lambda p, c: {"instruction": p, "input": float("nan"), "output": c}),
    "sharegpt.json": as_json(
        lambda *pair: {"conversations": turns(*pair, ("from", "value"), ("Human", "GPT"))}
    ),
    "parts.json": as_json(
        lambda p, c: {"Messages": turns([{"type": "text", "text": p[:2]}, {"text": p[2:]}], c)}
    ),
    "split-chat.json": as_json(lambda *p: {"prompt": turns(*p)[:1], "completion": turns(*p)[1:]}),
    "preference.json": as_json(lambda p, c: {"prompt": p, "chosen": c, "rejected": "no"}),
    "pairs.json": as_json(lambda p, c: {"chosen": turns(p, c), "rejected": turns(p, "no")}),
    "hh.json": as_json(
        lambda p, c: {"chosen": f"\n\nHuman: {p}\n\nAssistant: {c}", "rejected": "no"}
    ),
}


def write(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def assert_holds_the_pairs(tokenizer, source, **settings):
    found = examples(tokenizer, source, **settings)
    expected = [tokenizer.apply_chat_template(turns(*pair))["input_ids"] for pair in PAIRS]
    assert [ids for ids, _ in found] == expected
    assert [learned(tokenizer, e) for e in found] == [f"{reply}<|im_end|>" for _, reply in PAIRS]


@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_same_tokens(tokenizer, tmp_path, name):
    assert_holds_the_pairs(tokenizer, write(tmp_path / name, FILES[name]))


def test_arrow_files_folders_and_globs(tokenizer, tmp_path):
    pyarrow.parquet.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "a.parquet")
    pyarrow.feather.write_feather(pa.Table.from_pylist(RECORDS), tmp_path / "a.arrow")
    dataset = datasets.Dataset.from_list(RECORDS)
    dataset.save_to_disk(tmp_path / "saved", num_shards=2)
    datasets.DatasetDict(test=dataset.select([0]), train=dataset).save_to_disk(tmp_path / "splits")
    (tmp_path / "parts" / "more").mkdir(parents=True)
    write(tmp_path / "parts" / "README.md", "About this data.")
    write(tmp_path / "parts" / ".DS_Store", "\0")
    write(tmp_path / "parts" / "a-part.csv", table(pairs=PAIRS[:2]))
    tiny.write_jsonl(tmp_path / "parts" / "more" / "b-part.jsonl", RECORDS[2:])
    for name in ("a.parquet", "a.arrow", "saved", "splits", "parts", "parts/**/*-part.*"):
        assert_holds_the_pairs(tokenizer, tmp_path / name)


@pytest.mark.parametrize(
    ("saved", "named"), [("cp874", "cp874"), ("utf-16", None), ("utf-8-sig", "cp1252")]
)
def test_columns_and_encoding(tokenizer, tmp_path, saved, named):
    path = write(tmp_path / "a.csv", table(("Ask", "text")).encode(saved))
    columns = {"prompt": "ask", "completion": "text"}
    assert_holds_the_pairs(tokenizer, {"path": str(path), "encoding": named}, columns=columns)


def test_context_system_history_and_tokens(tokenizer, tmp_path):
    alpaca = {
        "instruction": "i",
        "input": "c",
        "output": "o",
        "system": "s",
        "history": [["q", "a"]],
    }
    tokens = {"input_ids": [5, 6, 7, 0], "labels": [-100, 6, 7, 0], "attention_mask": [1, 1, 1, 0]}
    chat, given = examples(tokenizer, tiny.write_jsonl(tmp_path / "a.jsonl", [alpaca, tokens]))
    messages = [{"role": "system", "content": "s"}, *turns("q", "a"), *turns("i\n\nc", "o")]
    assert chat[0] == tokenizer.apply_chat_template(messages)["input_ids"]
    assert given == ([5, 6, 7], [-100, 6, 7])


def test_types_that_change_late_in_a_file(tokenizer, tmp_path):
    def call(arguments):
        calls = [{"function": {"name": "f", "arguments": arguments}}]
        return {"messages": [turns("q", "")[0], {"role": "assistant", "tool_calls": calls}]}

    records = [{"text": "a", "note": None}] * 50_000 + [{"text": "b", "note": "late"}]
    records += [call({"x": 1}), call({"x": "one"}), call('{"x": [1.5]}')]
    data = prepared(tokenizer, tiny.write_jsonl(tmp_path / "a.jsonl", records))
    assert len(data.train[0].part) == 50_004
    assert '{"x": [1.5]}' in tokenizer.decode(data.train[0].part[50_003].input_ids)


@pytest.mark.parametrize(
    ("name", "content", "phrase"),
    [
        (
            "a.jsonl",
            JSONL + '{"prompt": "x", "completion": \n' + JSONL,
            "a.jsonl, line 4: not valid",
        ),
        ("a.jsonl", JSONL + '{"prompt": "x"}', "line 4: found the columns `prompt`"),
        ("a.jsonl", '{"prompt": "x", "completion": {"a": 1}}', "field `completion`: expected text"),
        ("a.jsonl", '{"text": "x", "text": "y"}', "`text` appears twice"),
        (
            "a.jsonl",
            '{"prompt": "x", "answer": "y", "output": "z"}',
            "could each be the completion",
        ),
        ("a.jsonl", '{"text": "\\ud83d"}', "half a character"),
        ("a.jsonl", '{"messages": [{"role": "robot", "content": "x"}]}', "turn 1: unknown role"),
        ("a.jsonl", json.dumps({"messages": turns([{"type": "image_url"}], "x")}), "0 picture"),
        ("a.jsonl", '{"input_ids": [1, 9999]}', "token 9999 is outside"),
        ("a.jsonl", '{"prompt": "x", "completion": ""}', "no usable row"),
        ("a.jsonl", "", "no usable row"),
        ("a.jsonl", '{"prompt": "x", "chosen": "\\n\\nAssistant:", "rejected": "y"}', "no reply"),
        ("a.json", json.dumps(RECORDS)[:-1], "never closed"),
        ("a.json", '["text"]', "expected an object"),
        ("a.csv", "title,body\na,b\n", "found the columns `title`, `body`"),
        ("a.csv", "prompt,completion\na,b\nc,d,e\n", r"line 3: 3 cell\(s\) under 2"),
        ("a.csv", 'prompt,completion\na,"b\nc,d\n', "line 2: the quotes do not pair up"),
        ("a.csv", "prompt,completion\na,b\nc,é\n".encode("cp1252"), r"a\.csv: not UTF-8"),
        ("a.txt", "no mark".encode("utf-16-le"), "not UTF-8"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-20], "Check that it is whole"),
        (
            "a.txt.zst",
            pa.compress(JSONL.encode() * 9999, "zstd", asbytes=True)[:-9],
            "Check that it is whole",
        ),
        ("a.parquet", JSONL, "cannot be read as parquet"),
        ("a.xlsx", "PK", "cannot tell the format"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_wrong_or_ambiguous_is_named(tokenizer, tmp_path, name, content, phrase):
    with pytest.raises(UserError, match=phrase):
        prepared(tokenizer, write(tmp_path / name, content))


def test_rows_past_the_limits_are_refused_quickly(tokenizer, tmp_path):
    huge = "x" * (rows.MAX_ROW_CHARACTERS + 1)
    started = time.process_time()
    for name, content, phrase in [
        ("a.jsonl", f'{{"text": "{huge}', "longer than"),
        ("a.csv", f"text\n{huge}", "longer than"),
        ("b.jsonl", '{"text": "a", "x": ' + "[" * 70 + "]" * 70 + "}", "nests deeper"),
        ("c.jsonl", '{"text": ' + "[" * 100_000, "nests deeper"),
    ]:
        with pytest.raises(UserError, match=phrase):
            prepared(tokenizer, write(tmp_path / name, content))
    assert time.process_time() - started < 10


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("alpaca_identity.json", 91),
        ("dolly_sample.jsonl", 100),
        ("gsm8k_test.jsonl", 1319),
        ("openai_messages_tools.jsonl", 86),
        ("preference_hh_sample.jsonl", 100),
        ("sharegpt_dummy_conversation.json", 500),
    ],
)
def test_every_public_row_is_used_or_accounted_for(tokenizer, shared_data, name, count):
    (summary,) = summarize(prepared(tokenizer, shared_data / name, overlong="drop"))["train"]
    counts = summary["counts"]
    assert counts["rows"] == count == summary["examples"] + counts.get("overlong", 0)
    assert summary["examples"] > 0.9 * count


@pytest.mark.slow
def test_public_text_is_tokenized_exactly_as_it_stands(tokenizer, shared_data):
    for path in shared_data.glob("*.txt"):
        blocks = examples(tokenizer, path, task="pretrain")
        expected = [*tokenizer(path.read_text("utf-8-sig"))["input_ids"], tokenizer.eos_token_id]
        assert [token for ids, _ in blocks for token in ids] == expected


TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\r\0"), max_size=30)
VALUE = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT,
    st.lists,
    max_leaves=4,
)


@given(st.lists(st.dictionaries(st.sampled_from("abc"), VALUE)), st.integers(1, 9), st.booleans())
def test_json_is_read_alike_wherever_the_buffer_ends(records, size, as_array):
    text = json.dumps(records, indent=1) if as_array else "\n".join(map(json.dumps, records))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_READ_CHARACTERS", size)
        found = list(json_rows.read_json(io.StringIO(text), "f", lambda _: True))
    assert [row.fields for row in found] == records
    assert as_array or [row.where for row in found] == [
        f"f, line {n + 1}" for n in range(len(records))
    ]


@given(
    st.lists(st.sampled_from([*tiny.WORDS, " ", " ", " ", "\n", ".", "é"]), min_size=1),
    st.integers(8, 30),
)
def test_cutting_a_text_changes_no_token(tokenizer, words, size):
    text = "".join(words)
    pieces = [piece.text for piece in text_pieces(io.StringIO(text), "f", size)]
    assert [t for ids in tokenizer(pieces)["input_ids"] for t in ids] == tokenizer(text)[
        "input_ids"
    ]
