"""Hub data sets, through the real `datasets` client and a small hub on loopback."""

import hashlib
import http.server
import json
import os
import re
import subprocess
import sys
import threading
import urllib.parse

import pytest

from tests.support import tiny

CARD = """---
configs:
- config_name: small
  data_files: [{split: train, path: train.jsonl}, {split: test, path: test.jsonl}]
- config_name: other
  data_files: [{split: train, path: test.jsonl}]
---
"""
COMMITS = {"main": "a" * 40, "v1": "b" * 40}


def files_at(commit):
    texts = {
        name: json.dumps({"text": f"{name} {commit[0]}"}) for name in ("train.jsonl", "test.jsonl")
    }
    return {name: text.encode() for name, text in (texts | {"README.md": CARD}).items()}


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = urllib.parse.urlsplit(self.path).path
        commit = COMMITS["v1" if re.search(r"/(v1|b{40})", path) else "main"]
        files, body = files_at(commit), None
        listing = [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in files.items()
        ]
        if "/team/notes" not in path:
            pass
        elif "/resolve/" in path:
            body = files.get(path.rpartition("/")[2])
        elif re.search(r"/tree/\w+/?$|/paths-info/", path):
            body = json.dumps(listing).encode()
        elif "/tree/" not in path:
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "team/notes", "sha": commit, "siblings": siblings}).encode()
        self.send_response(404 if body is None else 200)
        if body is None:
            self.send_header(
                "X-Error-Code", "EntryNotFound" if "/team/notes" in path else "RepoNotFound"
            )
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body or b"")

    do_HEAD = do_POST = do_GET

    def log_message(self, *args):
        pass


@pytest.mark.slow
def test_name_subset_split_and_revision(tmp_path, model_dir, tokenizer):
    sources = {
        "plain": {"path": "team/notes", "subset": "small"},
        "split": {"path": "team/notes", "subset": "small", "split": "test"},
        "subset": {"path": "team/notes", "subset": "other", "revision": "v1"},
    }
    job = {
        "task": "pretrain",
        "model": str(model_dir),
        "data": {"train": sources, "validation": False},
    }
    file = tiny.write_experiment(tmp_path / "job.yaml", job)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        }
        command = [sys.executable, "-m", "determined_llm", "data", file, "--json"]
        found, missing = (
            subprocess.run([*command, *extra], env=env, capture_output=True, text=True)
            for extra in ([], ["--config", "data.train=team/absent"])
        )
        server.shutdown()
    assert found.returncode == 0, found.stderr
    texts = [tokenizer.decode(json.loads(line)["input_ids"]) for line in found.stdout.splitlines()]
    assert texts == ["train.jsonl a</s>", "test.jsonl a</s>", "test.jsonl b</s>"]
    assert missing.returncode == 2 and "the Hub did not supply it" in missing.stderr
