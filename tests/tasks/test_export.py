"""`detllm export`, to a folder, to DVC and to a small hub on loopback."""

import base64
import http.server
import json
import os
import shutil
import subprocess
import sys
import threading

import pytest
import torch
from huggingface_hub import ModelCard
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import tiny
from tests.support.processes import detllm


def test_an_adapter_becomes_one_plain_folder_with_a_card(run, tmp_path):
    run("run", "lora.r=4", "name=<b>mine</b>").ok()
    assert (
        "changed the loss by 0.000%"
        in detllm("export", tmp_path / "run", "--to", tmp_path / "out").ok().stdout
    )
    stored = [*tmp_path.glob("out/*"), *tmp_path.glob("run/checkpoints/*/*.safetensors")]
    assert {path.stat().st_mode for path in stored} == {(tmp_path / "run/job.yaml").stat().st_mode}
    merged, ids = AutoModelForCausalLM.from_pretrained(tmp_path / "out"), torch.tensor([[5, 6, 7]])
    adapted = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run/model")
    torch.testing.assert_close(merged(ids).logits, adapted(ids).logits)
    assert not list(tmp_path.glob("out/adapter*"))
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.chat_template == tiny.CHATML
    assert tokenizer.convert_tokens_to_ids("<|im_end|>") in merged.generation_config.eos_token_id

    card = ModelCard.load(tmp_path / "out/README.md").text
    loss = tiny.curve(tmp_path / "run", "validation", "eval_loss")[-1][1]
    for part in ("Base: `llama`", "| `train.jsonl` | 11 |", f"{loss:.4f} |", "# `<b>mine</b>`"):
        assert part in card
    assert str(tmp_path.parent) not in card
    detllm("export", tmp_path / "run", "--to", tmp_path / "run").refused("holds other files")


@pytest.mark.slow
def test_dvc_with_a_local_remote(tmp_path, model_dir, tokenizer):
    project = tmp_path / "project"
    project.mkdir()

    def dvc(*arguments):
        subprocess.run([sys.executable, "-m", "dvc", *arguments], cwd=project, check=True)

    detllm("export", model_dir, "--to", project / "model", "--dvc").refused("dvc init")
    dvc("init", "--no-scm")
    dvc("remote", "add", "--default", "store", tmp_path / "remote")
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    for source, name in ((model_dir, "model"), (tmp_path / "tokenizer", "tokenizer")):
        assert (
            "and pushed it" in detllm("export", source, "--to", project / name, "--dvc").ok().stderr
        )
    for name in ("model", "tokenizer", ".dvc/cache"):
        shutil.rmtree(project / name)
    dvc("pull")
    tiny.assert_same_weights(project / "model", model_dir)
    assert AutoTokenizer.from_pretrained(project / "tokenizer").get_vocab() == tokenizer.get_vocab()


class Hub(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        raw, reply = self.rfile.read(int(self.headers.get("Content-Length", 0))), {}
        url = f"http://127.0.0.1:{self.server.server_port}/team/mine"
        if self.path.endswith("repos/create"):
            self.server.created, reply = json.loads(raw), {"url": url}
        elif "/preupload/" in self.path:
            plain = {"uploadMode": "regular", "shouldIgnore": False}
            reply = {"files": [file | plain for file in json.loads(raw)["files"]]}
        elif "/commit/" in self.path:
            for line in map(json.loads, raw.splitlines()):
                if line["key"] == "file":
                    self.server.files[line["value"]["path"]] = base64.b64decode(
                        line["value"]["content"]
                    )
            reply = {"commitUrl": f"{url}/commit/{'a' * 40}", "commitOid": "a" * 40}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *args):
        pass


@pytest.mark.slow
def test_push_to_a_hub(tmp_path, model_dir):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_TOKEN": "hf_notReal",
            "HF_HUB_DISABLE_XET": "1",
        }
        command = [
            "-m",
            "determined_llm",
            "export",
            model_dir,
            "--to",
            tmp_path / "out",
            "--hub",
            "team/mine",
        ]
        result = subprocess.run(
            [sys.executable, *command], env=os.environ | env, capture_output=True, text=True
        )
        server.shutdown()
    assert result.returncode == 0 and "hf_notReal" not in result.stderr, result.stderr
    assert server.files == {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    assert server.created.get("private") or server.created["visibility"] == "private"
