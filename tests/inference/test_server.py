"""The server engine: against llama.cpp's real server, and against one that misbehaves."""

import contextlib
import http.server
import json
import shutil
import threading
import time

import pytest

from benchmarks import llama_cpp
from tests.support import tiny
from tests.support.processes import detllm
from tests.tasks.test_infer import read

KEY = "not-a-real-key"


def ask(tmp_path, url, rows, *overrides, output="out.jsonl"):
    engine = f"engine={{name: server, url: '{url}/v1', key_variable: SERVER_KEY, batch_size: 3}}"
    flags = [word for override in (engine, *overrides) for word in ("--config", override)]
    files = (
        "--input",
        tiny.write_jsonl(tmp_path / "in.jsonl", rows),
        "--output",
        tmp_path / output,
    )
    return detllm(
        "infer", "--model", "served", *files, "--max-new-tokens", 8, *flags, env={"SERVER_KEY": KEY}
    )


def test_llama_cpp_answers_as_the_local_engine_does(run, tmp_path, wide_model):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    if not (program := shutil.which("llama-server")):
        pytest.skip("llama.cpp's llama-server is not on PATH")
    run("run", f"model={wide_model}", "training.num_train_epochs=20", "training.save_steps=99").ok()
    folder = tmp_path / "run/model"
    parts = (kind.from_pretrained(folder) for kind in (AutoModelForCausalLM, AutoTokenizer))
    gguf_file = llama_cpp.write_gguf(*parts, tmp_path / "model.gguf")
    rows = [*tiny.rows(8), {"prompt": "7" * 900}]
    options = ("--api-key", KEY, "-np", 3, "-c", 768, "-t", 1, "-fa", "off")
    with llama_cpp.serving(program, gguf_file, *options) as (url, _):
        assert "9 rows, of which 1 failed" in ask(tmp_path, url, rows).ok().stderr
        ask(tmp_path, url, rows, "engine.key_variable=null", output="no.jsonl").refused("said 401")
    files = ("--input", tmp_path / "in.jsonl", "--output", tmp_path / "local.jsonl")
    detllm("infer", "--model", folder, *files, "--max-new-tokens", 8).ok()
    assert read(tmp_path / "out.jsonl")[:8] == read(tmp_path / "local.jsonl")[:8]


class Moody(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        state = self.server.state
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        text = body["messages"][0]["content"]
        state["asked"].append(text)
        state["open"].append(text)
        state["most"] = max(state["most"], len(state["open"]))
        time.sleep(0.05)
        state["open"].remove(text)
        busy = (text == "3" and state["asked"].count(text) == 1) or text in state["failing"]
        reply = {"choices": [{"message": {"content": f"re {text}"}, "finish_reason": "stop"}]}
        self.send_response(503 if busy else 200)
        self.end_headers()
        self.wfile.write((self.headers["Authorization"] if busy else json.dumps(reply)).encode())

    def log_message(self, *args):
        pass


def test_retries_a_bound_on_requests_and_an_outage(tmp_path):
    rows = [{"prompt": str(number)} for number in range(12)]
    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), Moody) as server,
        contextlib.ExitStack() as end,
    ):
        server.state = state = {"asked": [], "open": [], "most": 0, "failing": ["11"]}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        end.callback(server.shutdown)
        url = f"http://127.0.0.1:{server.server_port}"
        failed = ask(tmp_path, url, rows, "engine.retries=2").refused("failed 3 times", "said 503")
        assert KEY not in failed.stderr and state["most"] == 3
        state.update(asked=[], failing=[])
        ask(tmp_path, url, rows).ok()
    assert state["asked"] == ["11"]
    assert [row["completion"] for row in read(tmp_path / "out.jsonl")] == [
        f"re {n}" for n in range(12)
    ]
