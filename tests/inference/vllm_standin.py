"""Takes `vllm serve`'s arguments. It becomes the program in LLAMA_SERVER, or else an echo."""

import argparse
import http.server
import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

parser = argparse.ArgumentParser()
for name in ("action", "model", "--host", "--port", "--served-model-name", "--generation-config"):
    parser.add_argument(name)
given, _ = parser.parse_known_args()
worker = subprocess.Popen(["sleep", "600"])  # As vLLM's own, it would outlive the server.
start = {
    "pids": [os.getpid(), worker.pid],
    "arguments": sys.argv[1:],
    "variables": dict(os.environ),
}
with Path(os.environ["STARTS"]).open("a") as stream:
    print(json.dumps(start), file=stream)
key = os.environ["VLLM_API_KEY"]
if "--fail" in sys.argv:
    sys.exit(f"no room for the cache, with the key {key}")
if program := os.environ.get("LLAMA_SERVER"):
    options = ["--host", given.host, "--port", given.port, "--api-key", key, "-t", "1", "-np", "2"]
    os.execv(program, [program, "-m", f"{given.model}/model.gguf", "-c", "512", *options])
FOLLOWED = {"lamp": threading.Event(), "box": threading.Event()}


class Echo(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self, reply=b"{}"):
        self.send_response(200)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def do_POST(self):
        assert self.headers["Authorization"] == f"Bearer {key}"
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        time.sleep(0.02)
        match body["messages"][-1]["content"].split():  # A slow request waits for a follow-up.
            case ["follow", name] if name in FOLLOWED:
                FOLLOWED[name].set()
            case ["slow", name, _] if name in FOLLOWED:
                FOLLOWED[name].wait(60)
        text = json.dumps(body | {"port": self.client_address[1]})
        choice = {"message": {"content": text}, "logprobs": {"content": [{"logprob": -1.5}] * 2}}
        self.do_GET(json.dumps({"choices": [choice] * body.get("n", 1)}).encode())


http.server.ThreadingHTTPServer((given.host, int(given.port)), Echo).serve_forever()
