"""`detllm infer`: inputs, outputs, and every row exactly once."""

import functools
import json
import os
import random
import signal
import time
import types

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from peft import AutoPeftModelForCausalLM

from determined_llm.batch import ledger, sharing
from determined_llm.batch.parts import RowResult, merge_parts
from determined_llm.batch.writers import write_rows
from determined_llm.data.tokens.digests import digest_of
from determined_llm.inference.engines.local.scheduler import Scheduler
from determined_llm.runtime.output_store import OutputStore
from determined_llm.utils.errors import UserError
from tests.inference.test_local_engine import LIVELY, generated
from tests.runtime.servers import serving
from tests.runtime.test_outages import NAME, Hub, use_hub
from tests.support import tiny
from tests.support.processes import detllm, start_detllm, until


@pytest.fixture(scope="session")
def lively(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("models") / "lively", **LIVELY)


@pytest.fixture
def infer(tmp_path, lively):
    def start(source, *flags, output="out.jsonl", launch=detllm, **options):
        if isinstance(source, list):
            source = tiny.write_jsonl(tmp_path / "in.jsonl", source)
        files = ("--input", source, "--output", tmp_path / output)
        return launch("infer", "--model", lively, *files, "--max-new-tokens", 6, *flags, **options)

    return start


def read(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]


def test_every_kind_of_row_gives_the_same_answer(infer, tmp_path, tokenizer):
    turns = [{"role": "user", "content": "my lamp"}]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    expected = tokenizer.decode(
        generated(tiny.model(**LIVELY).eval(), prompt, 6), skip_special_tokens=True
    )
    rows = [
        {"prompt": "my lamp", "id": 7},
        {"instruction": "my lamp", "completion": "kept"},
        {"messages": [*turns, {"role": "assistant", "content": "not part of the prompt"}]},
        {"input_ids": prompt},
    ]
    infer(rows).ok()
    answers = read(tmp_path / "out.jsonl")
    assert answers[0] == rows[0] | {
        "completion": expected,
        "finish_reason": "length",
        "prompt_tokens": len(prompt),
        "completion_tokens": 6,
    }
    assert answers[1]["input_completion"] == "kept"
    (tmp_path / "in.txt").write_text("my lamp\n\nmy lamp\n")
    infer(tmp_path / "in.txt", output="lines.jsonl").ok()
    (tmp_path / "in.csv").write_text("Whose;thing\nmy;lamp\n")
    template = ("--config", "generation.prompt_template='{whose} {thing}'")
    infer(tmp_path / "in.csv", *template, output="table.parquet").ok()
    answers += (
        read(tmp_path / "lines.jsonl") + pq.read_table(tmp_path / "table.parquet").to_pylist()
    )
    assert [row["completion"] for row in answers] == [expected] * 7
    infer(tmp_path / "in.csv", output="no.jsonl").refused("no usable row", "`Whose`, `thing`")


def test_bad_rows_become_error_rows_in_their_places(infer, tmp_path):
    lines = [
        '{"prompt": "a"}',
        '{"prompt": "cut',
        json.dumps({"prompt": "7" * 300}),
        '{"other": 1}',
    ]
    lines += ['{"prompt": "\\ud83d"}', '{"prompt": ""}', "17", '{"prompt": "b", "other": "x"}']
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    for output in ("out.jsonl", "out.parquet"):
        assert (
            "8 rows, of which 6 failed" in infer(tmp_path / "in.jsonl", output=output).ok().stderr
        )
    for rows in (read(tmp_path / "out.jsonl"), pq.read_table(tmp_path / "out.parquet").to_pylist()):
        phrases = [
            "line 2: not valid JSON",
            "256 positions",
            "no known layout",
            "half a character",
            "no prompt",
            "expected an object",
        ]
        assert all(phrase in row["error"] for phrase, row in zip(phrases, rows[1:], strict=False))
        assert [row["prompt"] for row in rows if not row.get("error")] == ["a", "b"]


def test_rows_and_their_values_survive_the_whole_job(infer, tmp_path):
    row = ' {"ask": "lamp", "id": 1234567890123456789.50, "far": 1e400, "hits": [{"text": "x"}]}'
    (tmp_path / "in.jsonl").write_text("\n".join([row, ' {"ask": "cut}', row, row]))
    template = ("--config", "generation.prompt_template=Name, please: {ask}")
    log = infer(tmp_path / "in.jsonl", *template).ok().stderr
    assert "3 as chats from the prompt template, 1 unusable. Unused columns: `far`," in log
    first, broken, *others = (tmp_path / "out.jsonl").read_text().splitlines()
    assert first.startswith(row.strip()[:-1]) and others == [first, first]
    assert "line 2: not valid JSON" in json.loads(broken)["error"]


def test_a_table_of_texts_and_labels_needs_its_roles(infer, tmp_path):
    (tmp_path / "in.csv").write_text("text,topic\nmy lamp,repair\n")
    infer(tmp_path / "in.csv").refused("`topic`", "--column prompt=text")
    assert list(tmp_path.glob("out*")) == []
    log = infer(tmp_path / "in.csv", "--column", "prompt=text").ok().stderr
    assert "1 as chats. Unused columns: `topic`." in log
    (tmp_path / "out.jsonl").unlink()  # The folder of its parts stays.
    infer(tmp_path / "in.csv").refused("--column prompt=text")


def test_batch_requests_have_their_own_settings(infer, tmp_path):
    def request(name, url="/v1/chat/completions", **body):
        asked = (
            {"messages": [{"role": "user", "content": "box"}]}
            if "chat" in url
            else {"prompt": "box"}
        )
        return {"custom_id": name, "method": "POST", "url": url, "body": asked | body}

    sampled = {"temperature": 1.5, "seed": 4}
    infer(
        [
            request("z", max_completion_tokens=2, n=1),
            request("y", **sampled),
            request("x", **sampled),
            request("w", "/v1/completions"),
            request("v"),
            request("u", logit_bias={"5": 1}),
            request("t", temperature=-1),
        ]
    ).ok()
    rows = read(tmp_path / "out.jsonl")
    assert "".join(row["custom_id"] for row in rows) == "zyxwvut"
    short, first, second, plain, greedy = (row["response"]["body"] for row in rows[:5])
    assert (short["usage"]["completion_tokens"], short["object"]) == (2, "chat.completion")
    assert first["choices"] == second["choices"] != greedy["choices"]
    assert "text" in plain["choices"][0]
    assert (
        "`logit_bias` cannot be applied" in rows[5]["error"]["message"]
        and rows[6]["response"] is None
    )


def test_public_batch_file(infer, tmp_path, shared_data):
    infer(shared_data / "openai_batch_requests.jsonl").ok()
    rows = read(tmp_path / "out.jsonl")
    assert [(r["custom_id"], r["error"]) for r in rows] == [
        ("request-2", None),
        ("request-1", None),
    ]


def test_an_adapter_on_a_plain_and_on_a_quantized_base(run, tmp_path, wide_model, tokenizer):
    run("run", f"model={wide_model}", "lora.r=4").ok()
    source = tiny.write_jsonl(tmp_path / "in.jsonl", [{"input_ids": [5, 6, 7]}])
    command = ("infer", "--model", tmp_path / "run", "--input", source, "--max-new-tokens", 8)
    detllm(*command, "--output", tmp_path / "a.jsonl").ok()
    tokens = generated(
        AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run/model"), [5, 6, 7], 8
    )
    assert read(tmp_path / "a.jsonl")[0]["completion"] == tokenizer.decode(
        tokens, skip_special_tokens=True
    )
    quantized = ("--config", "model.quantization=nf4")
    detllm(*command, "--output", tmp_path / "a.jsonl", *quantized).refused("quantization was unset")
    assert (
        "row by row"
        not in detllm(*command, "--output", tmp_path / "b.jsonl", *quantized).ok().stderr
    )


def slowly(started):
    """Notes each row that starts, and leaves time for a signal."""
    sharing._SECONDS_IN_A_ROUND = 0.05
    original = Scheduler._open

    def row(self, request):
        time.sleep(0.01)
        with started.open("a") as stream:
            print(request.number, file=stream)
        return original(self, request)

    Scheduler._open = row


def interrupted(infer, started, rows, flags, number):
    started.write_text("")
    process = infer(*flags, launch=start_detllm, before=functools.partial(slowly, started))
    until(lambda: len(started.read_text().split()) >= rows or process.process.exitcode is not None)
    os.kill(process.process.pid, number)
    return process.wait()


@pytest.mark.parametrize("kills", [4, pytest.param(20, marks=pytest.mark.slow)])
def test_kills_on_changing_slots_lose_and_double_no_row(infer, tmp_path, kills):
    rows, rng = [{"prompt": row["prompt"]} for row in tiny.rows(40 * kills)], random.Random(0)
    source = tiny.write_jsonl(tmp_path / "in.jsonl", rows)
    common = (source, "--temperature", 0.8, "--config", "engine.batch_size=4")
    infer(*common, output="unbroken.jsonl").ok()
    for number in range(kills):
        flags = (*common, "--slots", 1 + number % 2)
        killed = interrupted(infer, tmp_path / "started", rng.randint(5, 35), flags, signal.SIGKILL)
        assert killed.status == -9 and not (tmp_path / "out.jsonl").exists()
    assert "Resuming: " in infer(*common).ok().stderr
    assert (tmp_path / "out.jsonl").read_text() == (tmp_path / "unbroken.jsonl").read_text()
    assert [path.name for path in (tmp_path / "out.jsonl.parts").iterdir()] == ["job.json"]


def test_after_a_pause_only_unfinished_rows_run_and_changes_are_noticed(infer, tmp_path):
    source, started = tiny.write_jsonl(tmp_path / "in.jsonl", tiny.rows(150)), tmp_path / "started"
    flags = (source, "--slots", 2, "--config", "engine.batch_size=3")
    assert "Paused" in interrupted(infer, started, 30, flags, signal.SIGTERM).ok().stderr
    done = {row["row"] for part in tmp_path.glob("out.jsonl.parts/rows/*") for row in read(part)}
    assert 20 < len(done) < 150

    infer(source, "--stop", "x").refused("generation.stop was [] and is now ['x']")
    infer(tiny.write_jsonl(tmp_path / "other.jsonl", tiny.rows(150, seed=1))).refused(
        "input.content"
    )
    infer(source, "--model", tiny.save_model(tmp_path / "other")).refused("model.files")
    started.write_text("")
    assert "rows/s" in infer(source, before=functools.partial(slowly, started)).ok().stderr
    assert sorted(map(int, started.read_text().split())) == sorted(set(range(150)) - done)

    written = (tmp_path / "out.jsonl").stat().st_mtime_ns
    assert "Finished: 150 rows" in infer(source).ok().stderr
    assert (tmp_path / "out.jsonl").stat().st_mtime_ns == written
    infer(source, output="other.jsonl").refused("exists, and would be lost")


def test_only_a_job_of_the_first_release_may_have_an_encoding_on_parquet(infer, tmp_path):
    pq.write_table(pa.table({"prompt": ["a", "b"]}), source := tmp_path / "in.parquet")
    flags = (source, "--config", "input.encoding=cp1252")
    infer(*flags).refused("no effect on Parquet")
    infer(source).ok()
    _, second = read(tmp_path / "out.jsonl")
    (tmp_path / "out.jsonl").unlink()
    parts = tmp_path / "out.jsonl.parts"
    job = json.loads((parts / "job.json").read_text())["job"]
    job["input"]["encoding"] = "cp1252"
    (parts / "job.json").write_text(json.dumps({"format_version": 1, "job": job}))
    (parts / "rows").mkdir()
    kept = {"completion": "kept"}
    write_rows(parts / f"rows/{0:012d}-{digest_of(job)[:12]}-a.jsonl", [{"row": 0, "out": kept}])
    infer(*flags).ok()
    assert read(tmp_path / "out.jsonl") == [kept, second]


def test_a_new_commit_on_the_hub_is_another_model(infer, tmp_path, lively):
    with serving(hub := Hub(lively)) as url:
        flags = ([{"prompt": "lamp"}], "--model", NAME)
        infer = functools.partial(infer, before=functools.partial(use_hub, url, tmp_path / "hub"))
        infer(*flags).ok()
        hub.push({"README.md": b"New"})
        infer(*flags).refused("model.files", "`model.revision`")
        infer(*flags, "--config", f"model.revision={hub.first}").ok()


def test_a_slower_way_to_score_choices_is_recorded(tmp_path):
    source = tiny.write_jsonl(tmp_path / "in.jsonl", [{"prompt": "lamp"}])
    job = {"task": "infer", "model": str(tiny.save_model(tmp_path / "model", "mpt"))}
    job |= {"input": str(source), "generation": {"choices": ["yes", "no"]}}
    detllm("run", tiny.write_experiment(tmp_path / "job.yaml", job), "--out", tmp_path / "run").ok()
    assert tiny.paths(tmp_path / "run")["choices"] == "one by one"


@given(st.lists(st.sets(st.integers(0, 40), min_size=1), max_size=8))
def test_parts_merge_in_order_however_they_overlap(tmp_path_factory, parts):
    folder = tmp_path_factory.mktemp("parts")
    for index, rows in enumerate(parts):
        lines = [{"row": row, "out": row} for row in sorted(rows)]
        write_rows(folder / f"{min(rows):012d}-{index}.jsonl", lines)
    merged = [result.row for result in merge_parts(sorted(folder.iterdir()))]
    assert merged == sorted(set().union(*parts))


@pytest.mark.slow
def test_parts_and_the_result_on_s3(infer, tmp_path, lively):
    import boto3
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    try:
        url = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        client = boto3.client(
            "s3", "us-east-1", endpoint_url=url, aws_access_key_id="a", aws_secret_access_key="b"
        )
        client.create_bucket(Bucket="runs")
        source = tiny.write_jsonl(tmp_path / "in.jsonl", tiny.rows(100))
        infer(source).ok()
        storage = f"checkpoint_storage={{type: s3, bucket: runs, endpoint_url: '{url}', "
        storage += "access_key: a, secret_key: b}"
        flags = (
            source,
            "--config",
            storage,
            "--output",
            "s3://runs/day/out.jsonl",
            "--config",
            "engine.batch_size=3",
        )
        infer = functools.partial(infer, env={"AWS_EC2_METADATA_DISABLED": "true"})
        interrupted(infer, tmp_path / "started", 20, flags, signal.SIGTERM).ok()
        assert "Resuming: " in infer(*flags, "--slots", 2).ok().stderr
        infer(*flags, "--stop", "x").refused("a different job")
        infer(*flags, "--output", "s3://absent/day/out.jsonl").refused("Cannot use s3://absent/day")
        keys = [item["Key"] for item in client.list_objects(Bucket="runs")["Contents"]]
        files = [key for key in keys if not key.endswith("/")]  # pyarrow marks an emptied folder.
        assert files == ["day/out.jsonl", "day/out.jsonl.parts/job.json"]
        assert (
            client.get_object(Bucket="runs", Key=keys[0])["Body"].read()
            == (tmp_path / "out.jsonl").read_bytes()
        )
    finally:
        server.stop()


def test_parquet_keeps_a_column_whose_type_changes_late(tmp_path):
    write_rows(
        tmp_path / "out.parquet", [{"id": 2**60 + 1}] * 5000 + [{"id": None}] * 4000 + [{"id": 0.5}]
    )
    column = pq.read_table(tmp_path / "out.parquet")["id"].to_pylist()
    assert (column[0], column[-1]) == (str(2**60 + 1), "0.5")


def test_two_jobs_on_one_output_are_not_mixed(tmp_path):
    place = OutputStore(types.SimpleNamespace(config={}, ephemeral=False), str(tmp_path), "")
    first, second = (ledger.Ledger(place, "out.jsonl", {"model": name}) for name in "ab")
    assert first.open() is None and second.open() is None
    first.add([RowResult(0, ["a"])])
    assert not second.done(1).any()
    with pytest.raises(UserError, match="Another job"):
        first.finish(1)


def refuse_every_row():
    def refuse(self, request):
        raise UserError(f"{request.where}: the engine is out of order.")

    Scheduler._open = refuse


@pytest.mark.parametrize("slots", tiny.slow_except([1], [1, 2]))
def test_no_answered_row_is_an_error_and_is_asked_again(infer, tmp_path, slots):
    rows, flags = tiny.rows(3), ("--slots", slots)
    infer(rows, *flags, before=refuse_every_row).refused("Every row failed", "out of order")
    assert not (tmp_path / "out.jsonl").exists()
    assert "3 rows, of which 0 failed" in infer(rows, *flags).ok().stderr
