"""`detllm curate` as a user runs it: through kills, on several slots, and on object storage."""

import functools
import json
import os
import signal
import subprocess
import sys

import pytest

from determined_llm.batch import sharing
from determined_llm.batch.ledger import Ledger
from tests.support import tiny
from tests.support.curating import Curated, chat, curate, edited, prose, write_rows
from tests.support.processes import detllm

FLAGS = ("curate", "--input", "raw.jsonl", "--exclude", "test.jsonl")


def write_inputs(folder, count):
    """Of every six rows, two are their own, and one each is a copy, a near copy, junk or a leak."""
    rows = []
    for seed in range(count // 6):
        answer = prose(seed, 90)
        rows += [chat(f"Question {seed}", answer), chat(f"Other {seed}", prose(-seed - 1, 9))]
        rows += [chat(f"QUESTION {seed}", answer), chat(f"Question {seed}", edited(answer, 30))]
        rows += [chat(f"Empty {seed}", ""), chat("A test question", f"Answer {seed}")]
    write_rows(folder / "raw.jsonl", rows)
    write_rows(folder / "test.jsonl", [chat("A test question")])
    return rows


def signal_after(method, ledger_name, calls, number):
    """Send a signal once a ledger's method has returned so often on this rank."""
    original = getattr(Ledger, method)
    launcher = os.getpid()
    seen = []

    def counting(ledger, *arguments):
        result = original(ledger, *arguments)
        if ledger.where.endswith(ledger_name) and (method != "add" or arguments[0]):
            seen.append(1)
            if len(seen) == calls:
                os.kill(launcher if number == signal.SIGTERM else os.getpid(), number)
        return result

    setattr(Ledger, method, counting)
    sharing._MOST_SECONDS_UNSTORED = 0
    sharing._SECONDS_IN_A_ROUND = 0


@pytest.mark.slow
def test_five_kills_a_pause_and_other_slots_give_the_same_files(tmp_path):
    rows = write_inputs(tmp_path, 3000)
    detllm(*FLAGS, "--output", "whole/clean.jsonl", cwd=tmp_path).ok()
    interruptions = [
        (1, "add", "screened.jsonl", 2, signal.SIGKILL),
        (1, "add", "screened.jsonl", 1, signal.SIGTERM),
        (3, "add", "screened.jsonl", 1, signal.SIGKILL),
        (2, "add", "compared.jsonl", 1, signal.SIGKILL),
        (1, "add", "clean.jsonl", 35, signal.SIGKILL),
        (2, "_write_result", "clean.jsonl", 1, signal.SIGKILL),
    ]
    flags = (*FLAGS, "--output", "broken/clean.jsonl")
    logs = ""
    for slots, *fault in interruptions:
        before = functools.partial(signal_after, *fault)
        ended = detllm(*flags, "--slots", slots, before=before, cwd=tmp_path)
        assert "Finished" not in ended.stderr
        assert (ended.status == 0) == (fault[-1] == signal.SIGTERM), ended.stderr
        logs += ended.stderr
    detllm(*flags, cwd=tmp_path).ok()

    assert "Resuming: 2 of 12 blocks" in logs and "Paused" in logs and "of 3,000 rows are" in logs
    for name in ("clean.jsonl", "clean.dropped.jsonl"):
        assert (tmp_path / "broken" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()
    result = Curated.of(tmp_path / "broken/clean.jsonl")
    assert result.kept == [row for number, row in enumerate(rows) if number % 6 < 2]
    reasons = {2: "copy", 3: "near copy", 4: "empty", 5: "leak"}
    assert result.reasons == {row: reasons[row % 6] for row in range(3000) if row % 6 >= 2}
    assert [path.name for path in (tmp_path / "broken/clean.jsonl.parts").iterdir()] == ["job.json"]


@pytest.mark.slow
def test_one_slot_imports_no_torch(tmp_path):
    write_inputs(tmp_path, 12)
    command = [sys.executable, "-X", "importtime", "-m", "determined_llm", *FLAGS]
    environment = os.environ | {"PYTHONPATH": str(tiny.ROOT)}
    ended = subprocess.run(
        [*command, "--output", "clean.jsonl"],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in ended.stderr.splitlines()}
    assert "rensa" in imported and "torch" not in imported
    assert "4 of 12 rows are kept" in ended.stderr


@pytest.mark.slow
@pytest.mark.parametrize("task", ["sft", "dpo"])
def test_training_reads_the_output(run, tmp_path, task):
    rows = tiny.pairs(12) if task == "dpo" else tiny.rows(12)
    kept = curate(tmp_path, rows + rows[:3], output="out/clean.jsonl").kept
    assert kept == rows
    data = f"data={{train: {tmp_path}/out/clean.jsonl, validation: false}}"
    trained = run("trained", f"task={task}", data, "training.num_train_epochs=1").ok()
    assert "12 examples" in trained.stderr


MISTAKES = {
    "filter": ({"curate": {"filters": "filters.py:fails"}}, "`fails` failed on raw.jsonl, line 1"),
    "excluded set": ({"curate": {"exclude": "unknown.jsonl"}}, "no row of unknown.jsonl"),
    "columns": ({"input": "unknown.jsonl"}, "begins with no usable row"),
    "output": ({"output": "raw.jsonl"}, "among the files of"),
    "format": ({"output": "clean.csv"}, "expected a .jsonl file"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MISTAKES)
def test_check_refuses_what_run_would(tmp_path, name):
    write_inputs(tmp_path, 6)
    write_rows(tmp_path / "unknown.jsonl", [{"q": "a"}])
    (tmp_path / "filters.py").write_text("def fails(row): return row['missing']")
    changes, phrase = MISTAKES[name]
    job = {"task": "curate", "input": "raw.jsonl"} | changes
    searcher = {"name": "single", "metric": "none"}
    tiny.write_experiment(tmp_path / "job.yaml", job, searcher=searcher)
    detllm("check", "job.yaml", "--local", cwd=tmp_path).refused(phrase)
    detllm("run", "job.yaml", cwd=tmp_path).refused(phrase)


@pytest.mark.long
def test_rows_are_read_from_and_written_to_s3(tmp_path):
    import boto3
    from moto.server import ThreadedMotoServer

    write_inputs(tmp_path, 600)
    expected = curate(tmp_path, tmp_path / "raw.jsonl")
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    try:
        url = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        client = boto3.client(
            "s3", "us-east-1", endpoint_url=url, aws_access_key_id="a", aws_secret_access_key="b"
        )
        client.create_bucket(Bucket="rows")
        client.upload_file(str(tmp_path / "raw.jsonl"), "rows", "raw.jsonl")
        storage = f"checkpoint_storage={{type: s3, bucket: rows, endpoint_url: '{url}', "
        storage += "access_key: a, secret_key: b}"
        flags = ("--input", "s3://rows/raw.jsonl", "--output", "s3://rows/day/clean.jsonl")
        environment = {"AWS_EC2_METADATA_DISABLED": "true"}
        detllm("curate", *flags, "--config", storage, "--slots", 2, env=environment).ok()

        def stored(key):
            lines = client.get_object(Bucket="rows", Key=key)["Body"].iter_lines()
            return [json.loads(line) for line in lines]

        assert Curated(stored("day/clean.jsonl"), stored("day/clean.dropped.jsonl")) == expected
        keys = [each["Key"] for each in client.list_objects(Bucket="rows")["Contents"]]
        assert not [key for key in keys if "screening" in key]
    finally:
        server.stop()
