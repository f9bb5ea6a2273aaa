"""`detllm data` on sources that take long to tokenize."""

import functools
import json
import re

import pytest

from determined_llm.data.tokens import preview, workers
from determined_llm.data.tokens.encoding import Encoder
from tests.support import tiny, vision
from tests.support.processes import detllm


def make_large_and_slow():
    """Let any source be large, let a line of progress be due at once, and print each row read."""
    preview._LARGE_BYTES = 0
    workers._SECONDS_BEFORE_A_LINE = 0
    original = Encoder._render

    def render(self, item):
        print("<row>", flush=True)
        return original(self, item)

    Encoder._render = render


def data(folder, job, *flags, **options):
    file = tiny.write_experiment(folder / "job.yaml", job)
    return detllm("data", file, *flags, env={"DETLLM_CACHE": str(folder / "cache")}, **options).ok()


@pytest.mark.parametrize("task", tiny.slow_except(["sft"], ["sft", "pretrain"]))
def test_examples_come_before_the_rest_is_read_and_are_the_same(tmp_path, model_dir, task):
    rows = [{"completion": "", "prompt": ""}, *tiny.rows(300)]
    if task == "pretrain":
        rows = [{"text": row["prompt"]} for row in rows]
    source = {"train": str(tiny.write_jsonl(tmp_path / "rows.jsonl", rows)), "holdout": 0}
    job = {"task": task, "model": str(model_dir), "data": source | {"max_length": 64}}
    early = data(tmp_path, job, before=functools.partial(make_large_and_slow))
    before_last_example, _, rest = early.stdout.partition("example 2")
    assert before_last_example.count("<row>") < 100 and rest.count("<row>") == 301
    assert "Read 1 rows so far" in early.stderr
    assert early.stdout.replace("<row>\n", "") == data(tmp_path, job).stdout


@pytest.mark.slow
def test_a_picture_stands_in_place_of_its_tokens(tmp_path):
    model = vision.save(tmp_path / "model", "llava")
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", vision.rows(tmp_path, 3, counts=(2,)))
    job = {"task": "sft", "model": str(model), "data": {"train": str(rows), "holdout": 0}}
    shown = data(tmp_path, job, "--examples", 1).stdout
    named = re.findall(r"\[picture (\S+), \d+x\d+, (\d+) tokens\]", shown)
    first = json.loads(data(tmp_path, job, "--json").stdout.splitlines()[0])
    listed = [(each["address"], str(each["end"] - each["start"])) for each in first["pictures"]]
    assert len(named) == 2 and named == listed and "<image>" not in shown
