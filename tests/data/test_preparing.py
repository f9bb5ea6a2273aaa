"""The cache, the validation split, mixing, and prepared folders."""

import collections
import functools
import json
import os
import signal
import time

import datasets
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from determined_llm.data.tokens import digests, encoding
from determined_llm.data.tokens.order import epoch_counts, epoch_order
from determined_llm.data.tokens.store import Part
from tests.support import tiny
from tests.support.data import examples, listed, prepared
from tests.support.processes import detllm, start_detllm


def note_tokenized(path, seconds=0.0, die=False):
    original = encoding.Encoder._tokenize

    def tokenize(self, batch):
        with path.open("a") as stream:
            stream.writelines(json.dumps(rendered.text) + "\n" for rendered in batch)
        time.sleep(seconds)
        if die:
            os.kill(os.getpid(), signal.SIGKILL)
        return original(self, batch)

    encoding.Encoder._tokenize = tokenize


def experiment(tmp_path, model_dir, **changes):
    job = tiny.job(tmp_path, model_dir, **changes)
    job["data"]["cache"] = str(tmp_path / "cache")
    return tiny.write_experiment(tmp_path / "job.yaml", job)


def test_two_trials_of_two_ranks_tokenize_each_row_once_however_slowly(tmp_path, model_dir):
    file = experiment(tmp_path, model_dir, training={"max_steps": 1})
    slowly = functools.partial(note_tokenized, tmp_path / "seen", seconds=1)
    runs = [start_detllm("run", file, "--slots", 2, before=slowly) for _ in range(2)]
    for run in runs:
        run.wait().ok()
    seen = (tmp_path / "seen").read_text().splitlines()
    assert len(seen) == len(set(seen)) == 11 + 5


def test_a_kill_while_preparing_leaves_no_bad_cache(tmp_path, model_dir, tokenizer):
    file = experiment(tmp_path, model_dir)
    dying = functools.partial(note_tokenized, tmp_path / "seen", die=True)
    assert detllm("data", file, before=dying).status == -9
    assert list((tmp_path / "cache").glob(".*.shards/train/.partial-*"))
    rows = map(json.loads, detllm("data", file, "--json").ok().stdout.splitlines())
    assert [tuple(row.values()) for row in rows] == examples(tokenizer, tmp_path / "train.jsonl")
    assert not list((tmp_path / "cache").rglob(".*"))


def test_the_cache_follows_content_and_settings_but_not_names(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "_REMEMBER_DIGESTS_FROM_BYTES", 0)
    monkeypatch.setattr(digests, "_SECONDS_FOR_TIMESTAMPS_TO_SETTLE", 0)

    def entries(path, using=tokenizer, **settings):
        prepared(using, path, cache=str(tmp_path / "cache"), **settings)
        return len(list((tmp_path / "cache").glob("*/prepared.json")))

    first, copy = (
        tiny.write_jsonl(tmp_path / name, tiny.rows(4)) for name in ("a.jsonl", "b.jsonl")
    )
    assert entries(first) == entries(copy) == 1
    assert entries(first, max_length=99) == 2
    assert entries(first, chat_template="!" + tiny.CHATML) == 3
    assert entries(first, using=tiny.tokenizer(adds_bos=True)) == 4
    stamp = first.stat()
    first.write_text(first.read_text().replace("0", "9"))
    os.utime(first, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert entries(first) == 5
    entry = next((tmp_path / "cache").glob("*/prepared.json")).parent
    assert len(datasets.load_from_disk(entry)["train"]) == 4


def test_one_entry_serves_a_small_file_under_any_key_and_split(tokenizer, tmp_path):
    path = str(tiny.write_jsonl(tmp_path / "a.jsonl", tiny.rows(40)))
    cache = str(tmp_path / "cache")
    both = prepared(tokenizer, {"rows": path}, validation=path, cache=cache)
    split = prepared(tokenizer, path, validation=None, holdout=0.25, cache=cache)
    assert sorted(listed(split.train + split.validation)) == sorted(listed(both.validation))
    assert len(list((tmp_path / "cache").rglob("*.arrow"))) == 1


def test_a_small_prepared_folder_has_shards_and_can_still_be_split(tokenizer, tmp_path):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", tiny.rows(40))
    prepared(tokenizer, path).save(tmp_path / "tokens")
    (entry,) = json.loads((tmp_path / "tokens/prepared.json").read_text())["splits"]["train"]
    assert [examples for _, examples, _ in entry["shards"]] == [40]
    direct, indirect = (
        prepared(tokenizer, source, validation=None, holdout=0.25)
        for source in (path, tmp_path / "tokens")
    )
    assert len(listed(direct.validation)) == 10
    assert listed(indirect.train) == listed(direct.train)
    assert listed(indirect.validation) == listed(direct.validation)


def test_a_fraction_tokenizes_nothing_else(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(encoding.Encoder, "_tokenize", encoding.Encoder._tokenize)
    note_tokenized(tmp_path / "seen")
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [{"text": str(n)} for n in range(5000)])
    assert len(examples(tokenizer, {"path": str(path), "fraction": 0.001})) == 5
    assert (tmp_path / "seen").read_text().split() == [f'"{n}"' for n in range(0, 5000, 1000)]


def test_documents_become_blocks(tokenizer, tmp_path):
    texts = [row["prompt"] for row in tiny.rows(30)]
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in texts])
    stream = [t for text in texts for t in [*tokenizer(text)["input_ids"], tokenizer.eos_token_id]]
    blocks = [stream[start : start + 32] for start in range(0, len(stream) - 1, 32)]
    assert examples(tokenizer, path, task="pretrain", max_length=32) == [(b, b) for b in blocks]


def test_the_default_split_is_small_and_survives_reordering(tokenizer, tmp_path):
    rows = tiny.rows(100)
    splits = [
        prepared(tokenizer, tiny.write_jsonl(tmp_path / "a.jsonl", records), validation=None)
        for records in (rows, rows[::-1])
    ]
    assert (len(listed(splits[0].train)), len(listed(splits[0].validation))) == (95, 5)
    assert listed(splits[0].validation) == listed(splits[1].validation)[::-1]


@given(
    st.lists(st.tuples(st.integers(1, 30), st.floats(0.05, 5)), min_size=1, max_size=4),
    st.booleans(),
)
def test_a_mix_keeps_its_weights_and_repeats_evenly(sources, shuffle):
    sizes, weights = zip(*sources, strict=True)
    counts = epoch_counts(sizes, weights)
    assert counts == pytest.approx([w / sum(weights) * sum(sizes) for w in weights], abs=1)
    seen = collections.Counter()
    for epoch in range(4):
        seen.update(epoch_order(sizes, counts, epoch, 7, shuffle).tolist())
    for start, size, count in zip(np.cumsum([0, *sizes]), sizes, counts, strict=False):
        times = [seen[index] for index in range(start, start + size)]
        assert sum(times) == 4 * count and max(times) - min(times) <= 1


def test_a_prepared_mix_trains_like_its_sources(tmp_path, model_dir):
    mix = {
        name: {
            "path": str(tiny.write_jsonl(tmp_path / f"{name}.jsonl", tiny.rows(count, count))),
            "weight": 1,
        }
        for name, count in (("large", 40), ("small", 4))
    }
    data = {"train": mix, "max_length": 100}
    job = {"model": str(model_dir), "data": data}
    prepare = tiny.write_experiment(tmp_path / "prepare.yaml", job | {"task": "prepare"})
    assert f"is in {tmp_path}/p/data" in detllm("run", prepare, "--out", tmp_path / "p").ok().stderr
    opened = datasets.load_from_disk(tmp_path / "p" / "data")
    assert (len(opened["train"]), len(opened["validation"])) == (41, 3)

    training = {"task": "sft", "training": {"max_steps": 3}}
    file = tiny.write_experiment(tmp_path / "job.yaml", job | training)
    shown = detllm("data", file).ok().stdout
    assert "⟦" in shown and "49%" in shown and "No overlap" in shown
    rows = map(json.loads, detllm("data", file, "--json").ok().stdout.splitlines())
    assert [row["input_ids"] for row in rows] == list(opened["train"]["input_ids"])

    from_folder = ("--config", f"data={{train: [{tmp_path}/p/data]}}")
    detllm("run", file, "--out", tmp_path / "direct").ok()
    prefetched = ("--config", "training.dataloader_num_workers=1")
    detllm("run", file, "--out", tmp_path / "indirect", *from_folder, *prefetched).ok()
    tiny.assert_same_weights(tmp_path / "direct" / "model", tmp_path / "indirect" / "model")
    detllm("run", file, *from_folder, "--config", "data.max_length=50").refused(
        "another max_length"
    )
    detllm("run", prepare, "--config", f"output={tmp_path}").refused("would be lost")


def note_reads(path):
    original = Part.__getitem__

    def read(self, index):
        with path.open("a") as stream:
            stream.write(f"{index}\n")
        return original(self, index)

    Part.__getitem__ = read


def test_a_resume_reads_no_earlier_example(tmp_path, model_dir):
    training = {"train_sampling_strategy": "sequential", "max_steps": 2}
    file = experiment(tmp_path, model_dir, data={"validation": False}, training=training)
    detllm("run", file, "--out", tmp_path / "run").ok()
    longer = ("--resume", tmp_path / "run", "--config", "training.max_steps=3")
    before = functools.partial(note_reads, tmp_path / "read")
    detllm("run", file, "--out", tmp_path / "run", *longer, before=before).ok()
    assert set((tmp_path / "read").read_text().split()) == {"10"}


def test_init_and_check_say_what_is_learned_and_refuse_a_table_of_texts(tmp_path, model_dir):
    (tmp_path / "tickets.csv").write_text("text,queue,agent\nlate lamp,ship,A\n<|im_end|>,bill,B\n")
    given = ("--model", model_dir, "--data", "tickets.csv")
    assert "--column prompt=text" in detllm("init", "bare", *given, cwd=tmp_path).ok().stderr
    detllm("check", "const.yaml", cwd=tmp_path / "bare").refused("columns: {prompt: text")

    columns = ("--column", "prompt=text", "--column", "completion=queue")
    begun = detllm("init", "named", *given, *columns, cwd=tmp_path).ok().stdout
    checked = detllm("check", "const.yaml", cwd=tmp_path / "named").ok().stdout
    for said in (begun, checked):
        assert "`queue` is learned" in said and "columns not used: agent" in said
    assert "warning: 1 of the first 2 rows spell a special token" in checked
