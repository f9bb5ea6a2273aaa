"""Held-out means held out: rows are split by their prompt, and files by their names."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from determined_llm.config.data import Source
from determined_llm.data.reading.sources import open_source
from determined_llm.data.reading.splits import splits_of
from determined_llm.data.tokens.holdout import Groups, held_out
from determined_llm.data.tokens.summary import summarize
from determined_llm.utils.errors import UserError
from determined_llm.utils.trees import read_yaml
from tests.support import tiny
from tests.support.data import listed, prepared
from tests.support.processes import detllm


def prompts_of(tokenizer, sources):
    """The first user turn of each example, read back from its tokens."""
    texts = (tokenizer.decode(ids) for ids, _ in listed(sources))
    return [text.split("user\n")[1].split("<|im_end|>")[0].lower().strip() for text in texts]


def rows_for(task, prompts, each):
    rows = []
    for prompt, number in itertools.product(prompts, range(each)):
        reply = f"{tiny.WORDS[number]} {prompt}"
        asked = prompt.upper() if number % 2 else f"{prompt} "
        if task in ("dpo", "reward"):
            rows.append({"prompt": asked, "chosen": reply, "rejected": "late"})
        else:
            rows.append({"prompt": asked, "completion": reply, "label": number % 2})
    return rows


@pytest.mark.parametrize("task", ["sft", "dpo", "reward", "kto", "grpo"])
@pytest.mark.parametrize("shard_mb", [32, 0.008])
def test_no_held_out_prompt_is_trained_on(tokenizer, tmp_path, task, shard_mb):
    rows = rows_for(task, [f"order {n}" for n in range(50)], each=4)
    path = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
    data = prepared(tokenizer, path, task, validation=None, shard_mb=shard_mb)
    trained, held = prompts_of(tokenizer, data.train), prompts_of(tokenizer, data.validation)
    assert (len(trained), len(held)) == (192, 8)
    assert not set(trained) & set(held)
    assert (len(data.train[0].part.shard_sizes) > 1) == (shard_mb < 1)


@pytest.mark.parametrize("shard_mb", [32, 0.01])
def test_copies_in_two_sources_stay_on_one_side(tokenizer, tmp_path, shard_mb):
    rows = tiny.rows(160)
    other_replies = [row | {"completion": "late"} for row in rows[:20]]
    sources = {
        "all": str(tiny.write_jsonl(tmp_path / "all.jsonl", rows)),
        "some": str(tiny.write_jsonl(tmp_path / "some.jsonl", other_replies + rows[20:60])),
    }
    data = prepared(tokenizer, sources, validation=None, shard_mb=shard_mb)
    held = prompts_of(tokenizer, data.validation)
    assert len(held) >= 5 and not set(prompts_of(tokenizer, data.train)) & set(held)
    assert {source["also_in_training"] for source in summarize(data)["validation"]} == {0}


def test_prepare_splits_all_its_sharded_sources_together(tokenizer, tmp_path, model_dir):
    rows = tiny.rows(120)
    tiny.write_jsonl(tmp_path / "a.jsonl", rows)
    tiny.write_jsonl(tmp_path / "b.jsonl", [row | {"completion": "late"} for row in rows])
    data = {"train": {"a": "a.jsonl", "b": "b.jsonl"}, "shard_mb": 0.01, "max_length": 200}
    job = {"task": "prepare", "model": str(model_dir), "data": data, "output": "tokens"}
    detllm("run", tiny.write_experiment(tmp_path / "job.yaml", job), cwd=tmp_path).ok()
    data = prepared(tokenizer, tmp_path / "tokens", max_length=200, validation=None)
    trained, held = prompts_of(tokenizer, data.train), prompts_of(tokenizer, data.validation)
    assert len(trained) + len(held) == 240 and len(held) >= 12
    assert not set(trained) & set(held)


def test_a_greeting_that_opens_most_chats_does_not_hold_them_together(tokenizer, tmp_path):
    def chat(greeting, question, answer):
        texts = (greeting, "please", question, answer)
        roles = itertools.cycle(("user", "assistant"))
        return {"messages": [{"role": r, "content": t} for t, r in zip(texts, roles, strict=False)]}

    rows = [chat(("hi", "hey")[n % 2], f"order {n}", a) for n in range(50) for a in ("box", "my")]
    path = tiny.write_jsonl(tmp_path / "chats.jsonl", rows)
    data = prepared(tokenizer, path, validation=None)
    questions = [
        {tokenizer.decode(ids).split("user\n")[2].split("<")[0] for ids, _ in listed(side)}
        for side in (data.train, data.validation)
    ]
    assert len(data.validation[0].part) == 4 and not questions[0] & questions[1]


def test_rows_that_all_have_one_prompt_are_split_by_their_replies(tokenizer, tmp_path):
    rows = [{"prompt": "write", "completion": f"order {n}"} for n in range(40)]
    data = prepared(tokenizer, tiny.write_jsonl(tmp_path / "a.jsonl", rows), validation=None)
    assert (len(data.train[0].part), len(data.validation[0].part)) == (38, 2)


ROW = st.tuples(st.integers(0, 12), st.integers(0, 5))


@given(
    st.lists(st.lists(ROW, min_size=1), min_size=1, max_size=3), st.none() | st.floats(0.01, 0.99)
)
def test_a_prompt_never_straddles_the_split(sources, share):
    def groups(rows):
        contents = [hash((prompt, reply)) % 2**60 + 100 for prompt, reply in rows]
        prompts = [prompt for prompt, _ in rows]
        return Groups(
            np.array(contents, np.uint64), np.array(prompts, np.uint64), np.arange(len(rows))
        )

    marks = held_out(list(map(groups, sources)), share)
    sides = {True: set(), False: set()}
    for rows, is_held in zip(sources, marks, strict=True):
        assert not is_held.all()
        for row, side in zip(rows, is_held.tolist(), strict=True):
            sides[side].add(row)
    assert not sides[True] & sides[False]
    whole_sources = {rows[0][0] for rows in sources if len({prompt for prompt, _ in rows}) == 1}
    held, kept = ({prompt for prompt, _ in sides[side]} for side in (True, False))
    assert held & kept <= whole_sources
    if len(sources) == 1:
        assert bool(held) == (len(set(sources[0])) > 1)


@pytest.mark.parametrize(
    "expected",
    [
        {"train.jsonl": "train", "Valid.CSV": "validation", "test.jsonl.gz": "test", "b.csv": None},
        {"data/train-00000-of-00002.parquet": "train", "data/dev-00000.parquet": "validation"},
        {"en/train/a.txt": "train", "en/test/a.txt": "test", "split=val/a.txt": "validation"},
        {"chats_train.json": "train", "chatsTest.json": "test", "chats.val.json": "validation"},
        {"train.jsonl": "train", "test_hard.jsonl": "test", "contest.jsonl": None},
        {"part1.jsonl": None, "test.jsonl": "test"},
        {"blood_test.txt": None, "the_train_robbery.txt": None, "src/test/main.txt": None},
    ],
)
def test_a_files_name_says_its_split(expected):
    assert dict(zip(expected, splits_of(list(expected)), strict=True)) == expected


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "rows").mkdir()
    for name in ("train", "validation", "test"):
        rows = [{"prompt": f"{name} {n}", "completion": "box"} for n in range(20)]
        tiny.write_jsonl(tmp_path / "rows" / f"{name}.jsonl", rows)
    return tmp_path / "rows"


def kinds(tokenizer, sources):
    return sorted(prompt.split()[0] for prompt in prompts_of(tokenizer, sources))


@pytest.mark.parametrize("ending", ["", "/*.jsonl"])
def test_a_folders_files_are_used_as_their_names_say(tokenizer, folder, ending):
    data = prepared(tokenizer, f"{folder}{ending}", validation=None)
    assert kinds(tokenizer, data.train) == ["train"] * 20
    assert kinds(tokenizer, data.validation) == ["validation"] * 20
    tested = open_source(Source(path=f"{folder}{ending}"), "input", "test")
    assert tested.paths == [folder / "test.jsonl"]


def test_a_job_may_choose_among_a_folders_splits(tokenizer, folder):
    data = prepared(tokenizer, folder, validation=None, holdout=0.1)
    assert kinds(tokenizer, data.validation) == ["train"] * 2
    data = prepared(tokenizer, folder, validation={"path": str(folder), "split": "test"})
    assert kinds(tokenizer, data.validation) == ["test"] * 20
    assert len(prepared(tokenizer, {"path": str(folder), "split": "all"}).train[0].part) == 60
    assert kinds(tokenizer, prepared(tokenizer, folder / "test.jsonl").train) == ["test"] * 20
    (folder / "train.jsonl").unlink()
    with pytest.raises(UserError, match=r"no `train` files.*test, validation, or to `all`"):
        prepared(tokenizer, folder)


@given(st.lists(st.tuples(st.integers(0, 30), st.booleans()), min_size=1), st.floats(0.05, 0.5))
def test_a_fraction_by_columns_and_its_rest_share_no_prompt(tmp_path_factory, rows, share):
    records = [
        {"Ask": f"Order {prompt}" if is_plain else f"ORDER  {prompt}", "say": number}
        for number, (prompt, is_plain) in enumerate(rows)
    ]
    path = tiny.write_jsonl(tmp_path_factory.mktemp("by") / "rows.jsonl", records)

    def numbers(fraction):
        opened = open_source(Source(path=str(path), fraction=fraction, by=["ask"]), "input", "test")
        return [row.fields["say"] for row in opened.rows(lambda _: True)]

    picked, rest = numbers(share), numbers(-share)
    assert picked and sorted(picked + rest) == list(range(len(rows)))
    assert not {rows[number][0] for number in picked} & {rows[number][0] for number in rest}


def test_validation_rows_that_are_trained_on_are_named(tokenizer, tmp_path):
    rows = tiny.rows(10)
    rows[4]["prompt"] = "caf\u00e9 order"
    again = {"prompt": "CAFE\u0301  order", "completion": "late", "system": "be brief"}
    validation = tiny.write_jsonl(tmp_path / "valid.jsonl", [*tiny.rows(2, seed=9), again])
    data = prepared(
        tokenizer, tiny.write_jsonl(tmp_path / "a.jsonl", rows), validation=str(validation)
    )
    (found,) = summarize(data)["validation"]
    assert (found["also_in_training"], found["rows_in_training"]) == (1, "line 3")


def test_rows_that_ask_the_same_of_other_documents_do_not_overlap(tokenizer, tmp_path):
    def write(name, numbers):
        rows = [{"system": f"order {n}", "prompt": "sum up", "completion": "box"} for n in numbers]
        return str(tiny.write_jsonl(tmp_path / name, rows))

    data = prepared(tokenizer, write("a.jsonl", range(9)), validation=write("b.jsonl", [20, 3, 21]))
    assert summarize(data)["validation"][0]["rows_in_training"] == "line 2"


def test_documents_that_pretraining_has_seen_are_named(tokenizer, tmp_path):
    texts = [{"text": row["prompt"]} for row in tiny.rows(40)]
    train = tiny.write_jsonl(tmp_path / "a.jsonl", texts[:30])
    validation = tiny.write_jsonl(tmp_path / "b.jsonl", [*texts[30:], texts[7]])
    data = prepared(tokenizer, train, "pretrain", max_length=32, validation=str(validation))
    assert summarize(data)["validation"][0]["rows_in_training"] == "line 11"


@pytest.mark.parametrize("kind", ["copies", "rotation"])
def test_inits_pipeline_tests_on_prompts_that_it_does_not_train_on(tmp_path, model_dir, kind):
    count = 20 if kind == "copies" else 200
    lines = [f"order {n % count},{tiny.WORDS[n % 10]}\n" for n in range(200)]
    (tmp_path / "t.csv").write_text("text,category\n" + "".join(lines))
    init = ("init", "work", "--recipe", "classifier", "--model", model_dir, "--data", "t.csv")
    detllm(*init, cwd=tmp_path).ok()
    tuning = read_yaml(tmp_path / "work/pipeline.yaml")["hyperparameters"]["stages"][0]["set"]
    scoring = read_yaml(tmp_path / "work/stages/evaluate.yaml")["hyperparameters"]

    def rows(settings):
        source = Source(**settings | {"path": str(tmp_path / "work" / settings["path"])})
        return [row.fields for row in open_source(source, "rows", "test").rows(lambda _: True)]

    trained, tested = rows(tuning["data.train"]), rows(scoring["input"])
    assert (len(trained), len(tested)) == (180, 20)
    assert not {row["text"] for row in trained} & {row["text"] for row in tested}
    assert {row["category"] for row in trained} == set(tiny.WORDS[:10])
    assert kind == "copies" or len({row["category"] for row in tested}) > 5
