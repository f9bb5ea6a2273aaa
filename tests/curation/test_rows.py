"""Junk, leaks and filters, and the rows that are written."""

import json
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from determined_llm.config.data import Source
from determined_llm.curation.junk import repeats_itself
from determined_llm.curation.rows import SAMPLE_ROWS
from determined_llm.data.reading.layouts import Layouts
from determined_llm.data.reading.prompts import PromptTemplate
from determined_llm.data.reading.rows import Row
from determined_llm.data.reading.sources import open_source
from determined_llm.data.tokens.copies import copy_notes
from determined_llm.data.tokens.overlap import find_trained, read_origins
from determined_llm.utils.errors import UserError
from tests.support import data, vision
from tests.support.curating import chat, curate, prose, read_rows, write_rows
from tests.support.processes import detllm

LOOP = "again and " * 30


def test_junk_goes_and_what_somebody_may_want_stays(tmp_path):
    call = {"function": {"name": "f", "arguments": {}}}
    calling = {"role": "assistant", "content": None, "tool_calls": [call]}
    junk = [
        ("empty", {"prompt": "a", "completion": " \n"}),
        ("empty", {"prompt": "b", "completion": None}),
        ("empty", {"prompt": "c"}),
        ("empty", chat("Nobody answers this.")),
        ("empty", {"prompt": "", "completion": "An answer to nothing"}),
        ("empty", {"text": ""}),
        ("empty", chat("d", "<think>Hm.</think>")),
        ("empty", {"prompt": "e", "chosen": "", "rejected": "No"}),
        ("repeats", chat("f", "word " * 10)),
        ("repeats", chat("g", f"{prose(0, 20)} {LOOP}", "h", "Fine")),
        ("repeats", {"text": "สวัสดี" * 20}),
        ("cut", {"prompt": "i", "completion": "It is", "finish_reason": "length"}),
        ("cut", chat("j", "<think>Let me see")),
        ("unreadable", {"other": "columns"}),
        ("unreadable", chat("k", "half \ud83d")),
    ]
    wanted = [
        *(chat(prose(seed, 3), "Yes") for seed in range(15)),
        {"messages": [{"role": "user", "content": "l"}, calling]},
        chat(LOOP, "You repeat yourself."),
        chat("Where is it?", "Here.", "Thank you."),
        {"prompt": "m", "chosen": "Good", "rejected": LOOP},
        {"prompt": "n", "completion": LOOP, "label": False},
        {"prompt": "o", "completion": "Done", "finish_reason": "stop"},
        {"prompt": "p", "completion": 0},
    ]
    result = curate(tmp_path, [row for _, row in junk] + wanted)
    assert result.reasons == {number: reason for number, (reason, _) in enumerate(junk)}
    assert result.kept == wanted
    assert "raw.jsonl, line 14" in result.dropped[13]["detail"]


@pytest.mark.parametrize(
    "text", ["no no no", "O " * 40, "0 0 0 0\n" * 30, "-" * 60, prose(0, 50) + " la" * 12, "ha" * 4]
)
def test_repeats_that_may_be_meant_are_no_junk(text):
    assert not repeats_itself(text)


def test_prompts_need_no_reply(tmp_path):
    rows = [{"prompt": "a"}, {"prompt": "b", "answer": [1, 2]}, chat("c", "d", "e"), chat("f")]
    assert curate(tmp_path, rows).kept == rows


def test_a_reply_that_is_an_object_is_unreadable_unless_it_is_a_prompts_reference(tmp_path):
    plain = [{"prompt": prose(n, 3), "completion": "Yes"} for n in range(2)]
    objects = [{"prompt": prose(n, 4), "completion": {"a": n}} for n in range(3)]
    answer = {"prompt": "a", "answer": [1, 2]}
    for name, rows in (("few", [objects[0], answer]), ("most", objects)):
        result = curate(tmp_path, plain + rows, output=f"{name}.jsonl")
        assert result.kept == plain and set(result.reasons.values()) == {"unreadable"}
        with pytest.raises(UserError) as refusal:
            Layouts(None).read(Row(f"{tmp_path}/raw.jsonl, line 3", objects[0]))
        assert result.dropped[0]["detail"] == str(refusal.value)
    with pytest.raises(UserError, match=r"no usable row.*field `completion`"):
        curate(tmp_path, objects)
    named = {"path": str(tmp_path / "raw.jsonl"), "columns": {"completion": "completion"}}
    assert curate(tmp_path, named).kept == objects
    prompts = [answer, chat("b", answer=[3])]
    assert curate(tmp_path, prompts, output="prompts.jsonl").kept == prompts


def test_prompts_need_no_reply_because_a_few_of_them_have_one(tmp_path):
    rows = [chat("a"), chat("b", "c"), chat("d"), chat("e", ""), chat("f")]
    assert curate(tmp_path, rows).reasons == {3: "empty"}


def test_chats_after_many_texts_are_still_judged(tmp_path):
    rows = [{"text": prose(seed, 3)} for seed in range(SAMPLE_ROWS)]
    rows += [chat("a", ""), chat("b", "It is", finish_reason="length"), chat("c", "d"), chat("e")]
    assert curate(tmp_path, rows).reasons == {SAMPLE_ROWS: "empty", SAMPLE_ROWS + 1: "cut"}


def test_a_broken_line_is_listed_and_a_file_of_other_columns_is_refused(tmp_path):
    source = tmp_path / "broken.jsonl"
    source.write_text('{"text": "a"}\n{"text": \n{"text": "b"\n{"text": "c", "price": 1.50}\n')
    assert set(curate(tmp_path, source).reasons.values()) == {"unreadable"}
    assert (tmp_path / "clean.jsonl").read_text().endswith('{"text": "c", "price": 1.50}\n')
    with pytest.raises(UserError, match=r"no usable row.*--column"):
        curate(tmp_path, [{"q": "a", "a": "b"}], output="other.jsonl")


def test_a_column_without_a_heading_is_kept_and_does_not_count(tmp_path):
    (tmp_path / "raw.csv").write_text(",prompt,completion,price\n7,a,b,€5\n8,a,b,€5\n", "utf-8")
    result = curate(tmp_path, tmp_path / "raw.csv")
    assert result.kept == [{"Unnamed: 0": "7", "prompt": "a", "completion": "b", "price": "€5"}]


def test_training_learns_from_a_kept_chat_that_ends_on_the_users_turn(tmp_path, tokenizer):
    curate(tmp_path, [chat("Where is it?", "Here.", "Thank you.")])
    (example,) = data.examples(tokenizer, tmp_path / "clean.jsonl")
    assert "Here." in str(data.learned(tokenizer, example))


def overlap_as_in_evaluate(tokenizer, train, test, template=None):
    trained = data.prepared(tokenizer, train, prompt_template=template).trained_prompts()
    layouts = Layouts(None, for_prompts=True, template=template and PromptTemplate(template, ""))
    origins = read_origins(open_source(Source(path=str(test)), "", "test"), layouts)
    return find_trained([each for origin, _ in origins for each in origin.questions()], trained)


def test_leaks_go_until_evaluate_would_count_no_overlap(tmp_path, tokenizer):
    test = [
        {"question": "What is red?", "answer": "A colour"},
        chat("Summarize this.", system="First text"),
        chat("Summarize this.", system="Second text"),
        chat("Who won?"),
    ]
    rows = [
        chat("what is  RED?", "Another answer", system="Be brief."),
        chat("Summarize this.", "Short", system="Second text"),
        chat("Summarize this.", "Short", system="Third text"),
        chat("Who won?", "Ann", "When?", "Today"),
        chat("What is blue?", "A colour"),
    ]
    path = write_rows(tmp_path / "test.jsonl", test)
    result = curate(tmp_path, rows, exclude=[str(path)])
    assert result.likes == {0: f"{path}, line 1", 1: f"{path}, line 3", 3: f"{path}, line 4"}
    assert set(result.reasons.values()) == {"leak"}
    assert len(overlap_as_in_evaluate(tokenizer, tmp_path / "raw.jsonl", path)) == 3
    assert overlap_as_in_evaluate(tokenizer, tmp_path / "clean.jsonl", path) == []


def cities(folder, name, *premises):
    lines = [f"{name}{n},{each},Which country?,France\n" for n, each in enumerate(premises)]
    (folder / f"{name}.csv").write_text("".join(["id,premise,question,answer\n", *lines]))
    return folder / f"{name}.csv"


def test_with_trainings_template_only_what_evaluate_would_count_leaks(tmp_path, tokenizer):
    raw = cities(tmp_path, "raw", "Paris", "Lyon", "Nice")
    test = cities(tmp_path, "test", "Metz", "Lyon")
    template = "In {premise}: {question}"
    flags = ("--input", raw, "--exclude", test, "--output", "clean.jsonl")
    log = detllm("curate", *flags, "--prompt-template", template, cwd=tmp_path).ok().stderr
    clean = tmp_path / "clean.jsonl"
    assert [row["premise"] for row in read_rows(clean)] == ["Paris", "Nice"]
    assert "`premise` as prompt" in log and "Not compared: `id`" in log
    assert overlap_as_in_evaluate(tokenizer, raw, test, template) == ["line 3"]
    assert overlap_as_in_evaluate(tokenizer, clean, test, template) == []
    with_columns = {"path": str(test), "columns": {"completion": "answer"}}
    assert curate(tmp_path, raw, "own.jsonl", template, exclude=with_columns).reasons == {1: "leak"}


def test_a_leak_that_hangs_on_a_column_without_a_role_is_not_guessed(tmp_path):
    test = str(cities(tmp_path, "test", "Metz", "Lyon"))
    raw = cities(tmp_path, "raw", "Lyon", "Paris")
    with pytest.raises(UserError, match=r"line 3: .*`premise`.*--column prompt=question"):
        curate(tmp_path, raw, exclude=test)
    named = {"path": str(raw), "columns": {"prompt": "question"}}
    assert curate(tmp_path, named, exclude=test).reasons == {0: "leak", 1: "leak"}
    rows = [chat("Which country?", "France", premise="LYON"), chat("Which country?", "Peru")]
    likes = curate(tmp_path, rows, output="plain.jsonl", exclude=test).likes
    assert likes == {0: f"{test}, line 3", 1: f"{test}, line 2"}


def test_an_excluded_set_is_read_like_the_input_or_by_its_usual_names_or_refused(tmp_path):
    (tmp_path / "raw.csv").write_text("Body,Team\none,a\ntwo,b\nthree,c\nfour,d\n")
    (tmp_path / "alike.csv").write_text("Body,Team\nONE,x\n")
    (tmp_path / "usual.csv").write_text("question,answer\ntwo,x\n")
    (tmp_path / "lines.txt").write_text("zero\nthree\n")
    source = {
        "path": str(tmp_path / "raw.csv"),
        "columns": {"prompt": "Body", "completion": "Team"},
    }
    exclude = [str(tmp_path / name) for name in ("alike.csv", "usual.csv", "lines.txt")]
    assert curate(tmp_path, source, exclude=exclude).kept == [{"Body": "four", "Team": "d"}]
    unknown = write_rows(tmp_path / "unknown.jsonl", [{"q": "one"}])
    with pytest.raises(UserError, match=r"exclude\.0: no row of"):
        curate(tmp_path, source, output="other.jsonl", exclude=str(unknown))


FILTERS = """
def is_good(row): return row["id"] > 1
def forgets(row): row["id"] > 1
def fails(row): return row["missing"]
"""


def test_filters_come_before_copies_and_their_mistakes_are_named(tmp_path):
    (tmp_path / "filters.py").write_text(FILTERS)
    rows = [{"text": "same", "id": number} for number in (1, 2, 3)]
    result = curate(tmp_path, rows, filters=f"{tmp_path}/filters.py:is_good")
    assert result.dropped == [
        {"row": 0, "reason": "filtered", "like": None, "detail": "is_good"},
        {"row": 2, "reason": "copy", "like": 1},
    ]
    for name, phrase in (("forgets", "returned None for"), ("fails", "line 1 .KeyError")):
        with pytest.raises(UserError, match=phrase):
            curate(tmp_path, rows, output=f"{name}.jsonl", filters=f"{tmp_path}/filters.py:{name}")
    (tmp_path / "filters.py").write_text(FILTERS.replace("> 1", "> 2"))
    with pytest.raises(UserError, match="begun by a different job"):
        curate(tmp_path, rows, filters=f"{tmp_path}/filters.py:is_good")


def digests_in(path):
    rows = open_source(Source(path=str(path)), "", "train").rows(Layouts(None).is_header)
    return [[each.digest for each in Layouts(None).record(row).pictures] for row in rows]


def test_pictures_count_by_content_and_are_found_from_the_outputs_folder(tmp_path):
    folder = tmp_path / "set" / "raw"
    folder.mkdir(parents=True)
    files = [vision.write_picture(folder, seed) for seed in range(3)]
    os.link(files[0], folder / "same.png")
    names = ["picture0.png", "picture1.png", "same.png", "picture2.png", "gone.png"]
    rows = [{"image": name, "prompt": prose(0, 80), "completion": "A box"} for name in names]
    rows[1] |= {"image": "raw/picture1.png", "image_root": ".."}
    for number in (0, 2):
        rows[number] |= {"back": "picture2.png", "logo": "gone.png"}
    source = write_rows(folder / "rows.jsonl", rows[:4])
    expected = digests_in(source)[:2]
    write_rows(source, rows)
    test = write_rows(folder / "test.jsonl", [rows[3]])

    result = curate(tmp_path, source, output="set/out/clean.jsonl", exclude=str(test))

    assert result.reasons == {2: "copy", 3: "leak", 4: "unreadable"}
    assert result.kept[0]["image"] == "../raw/picture0.png"
    assert (result.kept[0]["back"], result.kept[0]["logo"]) == ("../raw/picture2.png", "gone.png")
    (tmp_path / "set").rename(tmp_path / "moved")
    assert digests_in(tmp_path / "moved/out/clean.jsonl") == expected


def test_parquet_rows_with_pictures_and_calls_are_read_back_as_they_were(tmp_path):
    images = [
        {"bytes": vision.write_picture(tmp_path, n).read_bytes(), "path": "x"} for n in (0, 1)
    ]
    rows = [chat("What is it?", "A box", image=image) for image in (*images, images[0])]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "raw.parquet")
    assert curate(tmp_path, tmp_path / "raw.parquet").reasons == {2: "copy"}
    assert digests_in(tmp_path / "clean.jsonl") == digests_in(tmp_path / "raw.parquet")[:2]


def test_each_text_file_is_a_row(tmp_path):
    (tmp_path / "texts").mkdir()
    texts = [prose(0, 3000), f"Title\n{prose(0, 3000)}\n", "Short\n\ntext\n"]
    for number, text in enumerate(texts):
        (tmp_path / f"texts/{number}.txt").write_text(text)
    assert curate(tmp_path, tmp_path / "texts").kept == [{"text": texts[0]}, {"text": texts[2]}]


def test_a_kept_text_file_is_packed_by_pretrain_and_is_one_row_for_sft(tmp_path, tokenizer):
    (tmp_path / "book.txt").write_text(prose(0, 300))
    curate(tmp_path, tmp_path / "book.txt")
    blocks = [
        data.examples(tokenizer, tmp_path / name, task="pretrain", max_length=64)
        for name in ("book.txt", "clean.jsonl")
    ]
    assert blocks[0] == blocks[1] and len(blocks[0]) > 1
    with pytest.raises(UserError, match="max_length"):
        data.examples(tokenizer, tmp_path / "clean.jsonl", max_length=64)


def test_a_long_text_file_of_the_test_set_is_a_leak(tmp_path):
    (tmp_path / "texts").mkdir()
    texts = ["\r\n".join(prose(f"{seed} {line}", 12) for line in range(300)) for seed in range(2)]
    for name, text in (("texts/0.txt", texts[0]), ("texts/1.txt", texts[1]), ("t.txt", texts[1])):
        (tmp_path / name).write_text(text, newline="")
    result = curate(tmp_path, tmp_path / "texts", exclude=str(tmp_path / "t.txt"))
    assert result.dropped == [{"row": 1, "reason": "leak", "like": str(tmp_path / "t.txt")}]


@pytest.mark.parametrize("source", ["clean.jsonl", ".", "*.jsonl", "clean.dropped.jsonl"])
def test_the_output_may_not_be_among_the_inputs(tmp_path, source):
    write_rows(tmp_path / "clean.dropped.jsonl", [{"text": "mine"}])
    with pytest.raises(UserError, match=r"among the files of hyperparameters\.input"):
        curate(tmp_path, tmp_path / source)
    assert json.loads((tmp_path / "clean.dropped.jsonl").read_text()) == {"text": "mine"}


@pytest.mark.parametrize("task", ["sft", "pretrain"])
def test_data_counts_the_copies_that_curate_drops(tmp_path, tokenizer, task):
    texts = [prose(seed, 5) for seed in [*range(20), *[3] * 9]]
    rows = [{"text": text} if task == "pretrain" else chat(text, "a", "b", "c") for text in texts]
    assert len(curate(tmp_path, rows).dropped) == 9

    def notes(name):
        settings = {"max_length": 256, "validation": None, "holdout": 0.2}
        return list(copy_notes(data.prepared(tokenizer, tmp_path / name, task, **settings)))

    (note,) = notes("raw.jsonl")
    assert "9 row(s) are copies" in note and "detllm curate --input" in note
    assert notes("clean.jsonl") == []


def test_the_list_of_dropped_rows_replaces_only_another_such_list(tmp_path):
    rows = [chat("a", "b"), chat("c", "")]
    own = write_rows(tmp_path / "clean.dropped.jsonl", [chat("mine")])
    with pytest.raises(UserError, match=r"clean\.dropped\.jsonl exists, and would be lost"):
        curate(tmp_path, rows)
    assert read_rows(own) == [chat("mine")]
    write_rows(own, [{"row": 5, "reason": "copy", "like": 4}])
    assert curate(tmp_path, rows).reasons == {1: "empty"}


def test_dropped_rows_keep_their_numbers_in_the_file_under_a_fraction(tmp_path):
    rows = [chat(f"Question {number}", "Yes") for number in range(10)]
    rows[2] = chat("Unanswered", "")
    rows[8] = rows[4]
    source = {"path": str(write_rows(tmp_path / "raw.jsonl", rows)), "fraction": 0.5}
    result = curate(tmp_path, source)
    assert result.reasons == {2: "empty", 8: "copy"}
    assert result.likes[8] == 4
    page = (tmp_path / "clean.report.html").read_text()
    assert all(f"row {n} ({tmp_path}/raw.jsonl, line {n + 1})" in page for n in (2, 4, 8))


def rows_with_pictures(folder, count):
    folder.mkdir()
    files = [vision.write_picture(folder, seed) for seed in range(count)]
    return [{"image": file.name, "prompt": "What is it?", "completion": "A box"} for file in files]


def test_a_filter_finds_a_rows_picture_under_image_root(tmp_path):
    (tmp_path / "filters.py").write_text(
        "from pathlib import Path\n"
        "def is_there(row): return Path(row['image_root'], row['image']).is_file()\n"
    )
    source = write_rows(tmp_path / "set/rows.jsonl", rows_with_pictures(tmp_path / "set", 2))
    result = curate(tmp_path, source, filters=f"{tmp_path}/filters.py:is_there")
    assert [row["image"] for row in result.kept] == ["set/picture0.png", "set/picture1.png"]
    assert "image_root" not in result.kept[0]


@pytest.mark.parametrize("sound", [0, 1])
def test_an_excluded_row_whose_picture_is_missing_is_refused(tmp_path, sound):
    rows = rows_with_pictures(tmp_path / "set", 2)
    source = write_rows(tmp_path / "set/rows.jsonl", rows)
    test = write_rows(tmp_path / "set/test.jsonl", [*rows[:sound], rows[1] | {"image": "gone.png"}])
    with pytest.raises(UserError, match=rf"test\.jsonl, line {sound + 1}.*gone\.png"):
        curate(tmp_path, source, exclude=str(test))
