"""Takes `vllm serve`'s arguments, and logs them and each request to files beside $STARTS.

It answers a prompt with the text in REPLY, or else with the prompt's last ordinary tokens. With
LLAMA_SERVER, that program generates the answer. With FRONT_END, the real vLLM that it names gets
the arguments and renders each request first, and its refusals are passed on.
"""

import argparse
import http.server
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from pathlib import Path

import tokenizers

parser = argparse.ArgumentParser(allow_abbrev=False)
for name in ("action", "model", "--host", "--port", "--served-model-name", "--tokenizer"):
    parser.add_argument(name)
given, _ = parser.parse_known_args()
key = os.environ["VLLM_API_KEY"]
llama_server = os.environ.get("LLAMA_SERVER")
front_end = os.environ.get("FRONT_END")
with socket.create_server(("127.0.0.1", 0)) as listener:
    inner_port = str(listener.getsockname()[1])

command = ["sleep", "600"]  # As vLLM's own worker, it would outlive the server.
if llama_server:
    command = [llama_server, "-m", f"{given.model}/model.gguf", "-c", "512", "-t", "1", "-np", "2"]
    command += ["--host", given.host, "--port", inner_port, "--api-key", key]
elif front_end:
    command = [front_end, "launch", "render", *sys.argv[2:]]
    command[command.index("--port") + 1] = inner_port
worker = subprocess.Popen(command)
log_lock = threading.Lock()


def log(suffix, entry):
    with log_lock, Path(os.environ["STARTS"] + suffix).open("a") as stream:
        print(json.dumps(entry), file=stream)


pids = [os.getpid(), worker.pid]
log("", {"pids": pids, "arguments": sys.argv[1:], "variables": dict(os.environ)})
if "--fail" in sys.argv:
    sys.exit(f"no room for the cache, with the key {key}")
tokenizer = tokenizers.Tokenizer.from_file(f"{given.tokenizer or given.model}/tokenizer.json")
FOLLOWED = {"lamp": threading.Event(), "box": threading.Event()}


def ask_worker(path, body=None):
    """Return the status and the JSON of the worker's reply."""
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    data = body and json.dumps(body).encode()
    request = urllib.request.Request(f"http://127.0.0.1:{inner_port}{path}", data, headers)
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return 200, json.loads(response.read() or "{}")
    except urllib.error.HTTPError as error:
        return error.code, json.loads(error.read())
    except OSError:
        return 503, {}


def generate(body):
    """Return the tokens that the model would write, if nothing stopped it."""
    if llama_server:
        options = {"prompt": body["prompt"], "n_predict": body["max_tokens"], "temperature": 0}
        return ask_worker("/completion", options | {"return_tokens": True})[1]["tokens"]
    time.sleep(0.02)
    turns = re.findall(r"(\w+) (lamp|box)", tokenizer.decode(body["prompt"]))
    match turns[-1:]:  # A slow request waits for a follow-up.
        case [("follow", name)]:
            FOLLOWED[name].set()
        case [("slow", name)]:
            FOLLOWED[name].wait(60)
    if "REPLY" in os.environ:
        return tokenizer.encode(os.environ["REPLY"]).ids
    added = tokenizer.get_added_tokens_decoder()
    return [token for token in body["prompt"] if token not in added][-body["max_tokens"] :]


def reply_for(body, rendered):
    """Return the reply. A chat that holds a rendered prompt is answered as its tokens would be."""
    text = body.get("chat_template_kwargs", {}).get("detllm_prompt")
    if text is None:
        return {"choices": [choice_for(body)] * body.get("n", 1)}
    prompt = rendered["token_ids"] if rendered else tokenizer.encode(text).ids
    as_tokens = {key: value for key, value in body.items() if key != "messages"}
    choice = choice_for(as_tokens | {"prompt": prompt})
    values = choice["logprobs"]["token_logprobs"]
    choice["logprobs"] = {"content": [{"logprob": value} for value in values]}
    return {"choices": [choice] * body.get("n", 1), "prompt_token_ids": prompt}


def choice_for(body):
    if "messages" in body:
        return {"message": {"content": "vLLM read the messages."}}
    choice = {"text": "unused", "finish_reason": "length", "stop_reason": None}
    if isinstance(body["prompt"], str):
        return choice
    tokens = []
    for token in generate(body)[: body["max_tokens"]]:
        tokens.append(token)
        stops = [stop for stop in body.get("stop", []) if stop in tokenizer.decode(tokens)]
        if stops or token in body["stop_token_ids"]:
            choice |= {"finish_reason": "stop", "stop_reason": stops[0] if stops else token}
            break
    choice["logprobs"] = {"token_logprobs": [-1.5] * len(tokens)}
    return choice | {"token_ids": tokens if body.get("return_token_ids") else None}


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def send(self, status, reply):
        data = json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self):
        if worker.poll() is not None:
            os._exit(1)
        self.send(*(ask_worker("/health") if llama_server or front_end else (200, {})))

    def do_POST(self):
        assert self.headers["Authorization"] == f"Bearer {key}"
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        entry = {"body": body, "port": self.client_address[1]}
        if front_end:  # It loads no adapter, and so knows only the base model's name.
            named = body | {"model": given.served_model_name}
            status, rendered = ask_worker(f"{self.path}/render", named)
            if status != 200:
                return self.send(status, rendered)
            entry["rendered"] = rendered[0] if isinstance(rendered, list) else rendered
        log(".requests", entry)
        return self.send(200, reply_for(body, entry.get("rendered")))


http.server.ThreadingHTTPServer((given.host, int(given.port)), Handler).serve_forever()
