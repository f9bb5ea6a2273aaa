"""The engine that starts its own server. vLLM itself does not run here."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import llama_cpp
from tests.support import tiny
from tests.support.processes import start_detllm, until
from tests.tasks.test_infer import read

STANDIN = Path(__file__).with_name("vllm_standin.py")


def start(folder, model, count, *overrides, slots=1, env=None):
    rows = tiny.write_jsonl(folder / "in.jsonl", tiny.rows(count))
    engine = {"name": "vllm", "command": f"{sys.executable} {STANDIN}", "batch_size": 2}
    flags = [w for each in (f"engine={json.dumps(engine)}", *overrides) for w in ("--config", each)]
    flags += ["--output", folder / "out.jsonl", "--slots", slots, "--max-new-tokens", 24]
    env = {"STARTS": str(folder / "starts"), "CUDA_VISIBLE_DEVICES": "6,7"} | (env or {})
    return start_detllm("infer", "--model", model, "--input", rows, *flags, env=env)


def starts(folder):
    return read(folder / "starts") if (folder / "starts").exists() else []


def assert_none_is_left(folder):
    def is_alive(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    until(lambda: not any(is_alive(pid) for each in starts(folder) for pid in each["pids"]), 20)


@pytest.mark.slow
@pytest.mark.parametrize("over_all", [False, True])
def test_its_arguments_and_requests(run, tmp_path, over_all):
    run("run", "lora.r=12", "data.system=Be brief.", "training.max_steps=1").ok()
    sampling = "generation={temperature: 1, n: 2, logprobs: true, min_p: 0.1, json_schema: %s}"
    (schema := tmp_path / "schema.json").write_text('{"type": "object"}')
    overrides = (sampling % schema, f"engine.tensor_parallel={over_all}")
    start(tmp_path, tmp_path / "run", 12, *overrides, slots=2).wait().ok()
    devices = sorted(each["variables"]["CUDA_VISIBLE_DEVICES"] for each in starts(tmp_path))
    first = starts(tmp_path)[0]
    command = " ".join(first["arguments"])
    assert devices == (["6,7"] if over_all else ["6", "7"]) and "RANK" not in first["variables"]
    assert ("--tensor-parallel-size 2" in command) == over_all
    assert "--host 127.0.0.1" in command and "--max-lora-rank 16" in command
    rows = read(tmp_path / "out.jsonl")
    bodies = [json.loads(row["completion"]) for row in rows]
    assert all(len(row["completions"]) == 2 and row["logprob"] == -3 for row in rows)
    assert bodies[0]["messages"][0]["content"] == "Be brief." and bodies[0]["min_p"] == 0.1
    assert bodies[0]["response_format"]["json_schema"]["schema"] == {"type": "object"}
    assert 3 in bodies[0]["stop_token_ids"] and len({body["port"] for body in bodies}) <= 4
    assert_none_is_left(tmp_path)


def test_a_server_that_cannot_start_is_quoted_without_its_key(tmp_path, model_dir):
    result = start(tmp_path, model_dir, 3, "engine.arguments=[--fail]").wait()
    result.refused("no room for the cache, with the key [key]")
    assert_none_is_left(tmp_path)


@pytest.mark.parametrize(
    "is_real",
    [pytest.param(False, marks=pytest.mark.slow), pytest.param(True, marks=pytest.mark.long)],
)
def test_kills_of_the_job_and_of_the_server_lose_and_double_no_row(
    run, tmp_path, wide_model, is_real
):
    model, env, count = wide_model, {}, 300
    if is_real:
        if not (program := shutil.which("llama-server")):
            pytest.skip("llama.cpp's llama-server is not on PATH")
        # It fails on the broken characters of an untrained model.
        run("run", f"model={model}", "training.num_train_epochs=20", "training.save_steps=99").ok()
        model, env, count = tmp_path / "run/model", {"LLAMA_SERVER": program}, 1500
        parts = (kind.from_pretrained(model) for kind in (AutoModelForCausalLM, AutoTokenizer))
        llama_cpp.write_gguf(*parts, model / "model.gguf")

    def await_more_rows():
        parts = set(tmp_path.glob("out.jsonl.parts/rows/[0-9]*"))
        until(lambda: len(set(tmp_path.glob("out.jsonl.parts/rows/[0-9]*")) - parts) > 1, 60)

    for _ in range(5 if is_real else 1):
        job = start(tmp_path, model, count, env=env)
        await_more_rows()
        known = len(starts(tmp_path))
        os.kill(starts(tmp_path)[-1]["pids"][0], signal.SIGKILL)
        until(lambda known=known: len(starts(tmp_path)) > known, 60)
        await_more_rows()
        job.process.kill()
        assert job.wait().status == -signal.SIGKILL
        assert_none_is_left(tmp_path)
    assert "Resuming" in start(tmp_path, model, count, env=env).wait().ok().stderr
    rows = read(tmp_path / "out.jsonl")
    assert [row["prompt"] for row in rows] == [row["prompt"] for row in tiny.rows(count)]
    assert all("completion" in row for row in rows)
    assert_none_is_left(tmp_path)
