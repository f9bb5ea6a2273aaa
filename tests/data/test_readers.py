"""No row is lost or misread in silence: named cases, and fuzzing against other parsers."""

import csv
import io
import json
import logging

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from determined_llm.config.data import Source
from determined_llm.data.reading import json_rows
from determined_llm.data.reading.layouts import Layouts
from determined_llm.data.reading.sources import open_source
from determined_llm.data.reading.tables import read_table
from determined_llm.utils import console
from determined_llm.utils.errors import UserError


def rows_of(path, **source):
    opened = open_source(Source(path=str(path), **source), "input", "test")
    return list(opened.rows(Layouts(source.get("columns"), False, for_prompts=True).is_header))


@pytest.fixture
def read(tmp_path):
    """Each row's values, or None for a bad row."""

    def values(name, content, **source):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        found = rows_of(tmp_path / name, **source)
        return [None if row.problem else list(row.fields.values()) for row in found]

    return values


def test_two_stray_quotes_do_not_join_rows_unasked(read):
    text = 'prompt\tanswer\n"Open the\tdoor\nSum?\t4\nA 7"\tnail\nEnd\tnow\n'
    texts = {"a.tsv": text, "b.tsv": text.replace("\t4", "\t"), "a.csv": text.replace("\t", ",")}
    for name, content in texts.items():
        with pytest.raises(UserError, match=f"{name}, line 2: a quote joins several lines"):
            read(name, content)
        assert len(read(name, content, multiline=True)) == 2


@pytest.mark.parametrize("delimiter", ",\t")
@pytest.mark.parametrize("reply", ["Hello\nThanks, Ann", "def f():\n\treturn 1", 'A 7"\nnail'])
def test_real_cells_of_several_lines_raise_no_doubt(read, capsys, delimiter, reply):
    assert read("a.csv", save([["prompt", "answer"], ["q", reply]], delimiter)) == [["q", reply]]
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    "text",
    [
        "Ask,Say\nOne?,Yes\nTwo?,No\nprompt,response\nThree?,Maybe\n",
        "Ask;Say\nprompt;response\nThree?;Maybe\n",
        "Ask,Say\n\nOne?,Yes\n\nprompt,response\n\nThree?,Maybe\n",
        "Ask,Say,Kind\nOne?,Yes,a\nTwo?,,text\n",
        "Ask\ncat\nquestion\ndog\n",
    ],
)
def test_a_row_that_looks_like_a_header_is_not_taken_for_one(read, text):
    with pytest.raises(UserError, match=r"ambiguous whether line 1 \(Ask"):
        read("a.csv", text)
    found = read("a.csv", text, columns={"prompt": "Ask"})
    assert len(found) == len(text.split()) - 1


@pytest.mark.parametrize(
    "title", ["Tickets\n", "Tickets, by day\n", "Tickets,\nMade on,Monday\n,\n", '"Text"\n\n']
)
def test_titles_are_skipped_and_the_log_says_so(read, capsys, title):
    assert read("a.csv", f"{title}prompt,answer\nq,a\n") == [["q", "a"]]
    assert "The lines above it are skipped" in capsys.readouterr().err


def test_a_comma_in_a_heading_changes_no_cell(read):
    assert read("a.csv", 'prompt,"size, in cm"\n q, 1\n') == [[" q", " 1"]]
    assert read("b.csv", "prompt;width,height,depth\nq;1,2,3\n") == [["q", "1,2,3"]]


@pytest.mark.parametrize("indents", [" " * 4, "\t" * 4, ["", "", "  ", " "]])
@pytest.mark.parametrize("broken", ['{"prompt": "x}', '{"prompt": ', "12 monkeys"])
def test_a_broken_line_costs_only_itself(read, indents, broken):
    lines = ['{"prompt": "w"}', broken, '{"prompt": "y"}', '{"prompt": "z"}']
    text = "\n".join(map("".join, zip(indents, lines, strict=True)))
    assert read("a.jsonl", text) == [["w"], None, ["y"], ["z"]]


def test_a_broken_pretty_row_is_one_row_and_its_parts_are_none(tmp_path):
    records = [{"prompt": name, "more": [{"prompt": "inner"}]} for name in "xyz"]
    text = "\n".join(json.dumps(record, indent=2) for record in records).replace('"y"', "y")
    (tmp_path / "a.json").write_text(text.replace("\n", "\n "))
    first, broken, last = rows_of(tmp_path / "a.json")
    assert [first.fields, last.fields] == records[::2]
    assert "line 9: not valid" in broken.problem and "end on line 16" in broken.problem


def test_a_list_inside_a_row_is_not_taken_for_the_rows(read, capsys):
    found = [{"text": "one"}, {"text": "two"}]
    line = json.dumps({"search": "s", "found": found}) + "\n"
    assert read("a.jsonl", line) == [["s", found]]
    assert read("a.json", line * 2) == [["s", found]] * 2
    assert read("pages.jsonl", json.dumps({"data": found}) * 2) == [["one"], ["two"]] * 2
    assert read("b.json", line) == [["one"], ["two"]]
    assert "the rows are those in `found`" in capsys.readouterr().err


def test_rows_with_a_role_and_a_content_are_not_one_chat(read):
    text = json.dumps([{"role": "cook", "content": "soup", "prompt": p} for p in "ab"])
    assert read("a.json", text) == [["cook", "soup", "a"], ["cook", "soup", "b"]]


def test_a_folder_gives_all_its_data_once_and_names_the_rest(tmp_path, capsys):
    folder = tmp_path / "data"
    kept = ["_a.jsonl", "_b/c.jsonl", "changelog.jsonl", "../outside/d.jsonl"]
    skipped = ["README.md", "LICENSE", "_SUCCESS", ".hidden.jsonl", ".git/e.jsonl"]
    for name in kept + skipped:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"prompt": name}))
    (folder / "linked").symlink_to(tmp_path / "outside")
    (folder / "loop").symlink_to(folder)
    assert [row.fields["prompt"] for row in rows_of(folder)] == kept
    assert "skipped LICENSE, README.md, _SUCCESS, loop, .git, .hid" in capsys.readouterr().err
    assert [row.fields["prompt"] for row in rows_of(folder / "**/*.jsonl")] == kept
    (folder / "gone.jsonl").symlink_to(tmp_path / "absent")
    with pytest.raises(UserError, match=r"gone\.jsonl is a broken link"):
        rows_of(folder)


def test_a_late_bad_byte_is_refused_with_the_file_and_a_remedy(read):
    lines = ["prompt", "a real \ufffd", *["fine"] * 3000, ""]
    with pytest.raises(UserError, match=r"a\.csv: not UTF-8 text .* encoding: cp1252"):
        read("a.csv", "\n".join(lines).encode() + b"caf\xe9\n")


@pytest.mark.parametrize("saved", ["utf-16-le", "utf-16-be", "utf-32-le"])
@pytest.mark.parametrize("text", ["the lamp", "добрый день", "กา กา"])
def test_utf_16_without_a_mark_is_read_only_under_its_name(tmp_path, saved, text):
    path = tmp_path / "a.txt"
    path.write_bytes(text.encode(saved))
    for named in (None, "utf-8", "cp1252"):
        with pytest.raises(UserError, match=r"a\.txt: not .* text"):
            rows_of(path, encoding=named)
    assert [row.fields["prompt"] for row in rows_of(path, encoding=saved)] == [text]


def test_encoding_is_refused_where_it_has_no_effect(tmp_path):
    pyarrow.parquet.write_table(pa.table({"prompt": ["a"]}), tmp_path / "a.parquet")
    for path in (tmp_path / "a.parquet", tmp_path, "someone/some-rows"):
        with pytest.raises(UserError, match=r"input\.encoding: it has no effect"):
            rows_of(path, encoding="cp1252")
    (tmp_path / "b.csv").write_bytes(b"prompt\ncaf\xe9")
    assert [row.fields["prompt"] for row in rows_of(tmp_path, encoding="cp1252")] == ["a", "café"]


def test_escape_codes_reach_no_terminal(capsys):
    text = "a\x1b]0;x\x07\x9b2J\rb\tc"
    console.log.log(logging.ERROR, "%s", text)
    console.print_table([[text], [text]])
    shown = "".join(capsys.readouterr())
    assert shown.count(r"a\x1b]0;x\x07\x9b2J\rb") == 3
    assert not set(shown) & set("\x1b\x07\x9b\r")


# Fuzzing. Few characters, so that those with a meaning meet often.
FUZZ = settings(max_examples=200)
CELL = st.text("ab é\u2028,;\t|\"'\n\\#", max_size=6)
GRID = st.lists(st.lists(CELL, min_size=2, max_size=2), max_size=5)
DELIMITER = st.sampled_from(",;\t|")
HEADER = ["k1", "k2"]


def save(grid, delimiter, **dialect):
    stream = io.StringIO()
    csv.writer(stream, delimiter=delimiter, **{"lineterminator": "\n"} | dialect).writerows(grid)
    return stream.getvalue()


def our_table(text):
    stream = io.StringIO(text, newline=None)
    return list(read_table(stream, "f", lambda names: list(names) == HEADER, ","))


def not_blank(grid):
    return [cells for cells in grid if "".join(cells).strip()]


@st.composite
def damaged(draw, text, characters):
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(0, len(text)))
        text = text[:at] + draw(st.text(characters, max_size=1)) + text[at + draw(st.booleans()) :]
    return text


@FUZZ
@given(
    GRID,
    DELIMITER,
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["", "\n\n", "Report\n", "Made today, by us\n\n"]),
)
def test_a_saved_table_comes_back(grid, delimiter, quoting, ending, title):
    text = save([HEADER, *grid], delimiter, quoting=quoting, lineterminator=ending)
    try:
        found = our_table(title + text)
    except UserError as error:
        assert delimiter == "\t" and "ambiguous whether a quote joins" in str(error)
    else:
        assert [list(row.fields.values()) for row in found] == not_blank(grid)


@FUZZ
@given(GRID, DELIMITER, st.data())
def test_a_damaged_table_gives_arrows_rows_or_an_error(grid, delimiter, data):
    body = data.draw(damaged(save(grid, delimiter), f'"\n {delimiter}'))
    text = save([HEADER], delimiter) + body
    try:
        found = our_table(text)
    except UserError as error:
        assert "f, line " in str(error)
        return
    uneven = []
    table = pyarrow.csv.read_csv(
        io.BytesIO(text.encode()),
        pyarrow.csv.ReadOptions(use_threads=False),
        pyarrow.csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=True,
            invalid_row_handler=lambda row: uneven.append(row.text) or "skip",
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(HEADER, pa.string())),
    )
    theirs = not_blank([list(row.values()) for row in table.to_pylist()])
    ours = [list(row.fields.values()) for row in found if not row.problem]
    # Arrow leaves out a row that has empty cells past the last column. We keep it.
    remaining = iter(ours)
    assert all(cells in remaining for cells in theirs)
    assert len(found) - len(theirs) <= len(uneven)


TEXT = st.text('ab é"\\\n{}[],:\u2028', max_size=5)
VALUE = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(TEXT, inner, max_size=2),
    max_leaves=3,
)
RECORDS = st.lists(st.fixed_dictionaries({"k": VALUE}, optional={"more": VALUE}), max_size=4)


def our_json(text, name, size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_READ_CHARACTERS", size)
        return list(json_rows.read_json(io.StringIO(text), name, lambda names: "k" in names))


def parsed(text):
    try:
        return json.loads(text)
    except ValueError:
        return None


@FUZZ
@given(RECORDS, st.sampled_from([None, 0, 2, "\t"]), st.integers(0, 2), st.integers(1, 40))
def test_saved_json_comes_back(records, indent, form, size):
    def dump(value):
        return json.dumps(value, indent=indent, ensure_ascii=bool(size % 2))

    wrapped = dump({"count": 1, "rows": records}) if records else ""
    text = ["\n".join(map(dump, records)), dump(records), wrapped][form]
    assert [row.fields for row in our_json(text, "f.json", size)] == records


@FUZZ
@given(RECORDS, RECORDS, st.sampled_from(["", " ", "\t"]), st.integers(1, 40), st.data())
def test_a_damaged_json_line_leaves_the_others_alone(before, after, indent, size, data):
    record = {"k": data.draw(VALUE), "more": [{"k": "inner"}]}
    line = "{" + data.draw(damaged(json.dumps(record)[1:], '"{}[],:\\ 1'))
    lines = [*map(json.dumps, before), line, *map(json.dumps, after)]
    try:
        found = our_json("\n".join(indent + text for text in lines), "f.jsonl", size)
    except UserError as error:
        assert f"f.jsonl, line {len(before) + 1}" in str(error)
        return
    middle = found[len(before) : len(found) - len(after)]
    assert [row.fields for row in found if row not in middle] == before + after
    if (reference := parsed(line)) is None:
        # A comma after a row is allowed.
        assert any(row.problem for row in middle) or parsed(line.rstrip(", "))
    else:
        assert [row.fields for row in middle] == [reference]


@FUZZ
@given(RECORDS.filter(bool), st.integers(1, 40), st.data())
def test_an_array_that_was_cut_short_is_refused(records, size, data):
    text = json.dumps(records, indent=1)
    with pytest.raises(UserError, match=r"f\.json, line \d+"):
        our_json(text[: data.draw(st.integers(1, len(text) - 1))], "f.json", size)
