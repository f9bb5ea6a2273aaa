"""The engine that starts a vLLM server of its own, on loopback, and keeps it running."""

import json
import os
import re
import secrets
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import requests as http

from determined_llm.config.inference_settings import EngineConfig
from determined_llm.inference.engines.server import ServerEngine
from determined_llm.inference.requests import Answer, Request
from determined_llm.models.loading import ModelSpec
from determined_llm.models.lora_limits import is_plain_lora
from determined_llm.runtime.launch import Ranks
from determined_llm.storage import files
from determined_llm.utils.console import log
from determined_llm.utils.errors import Outage, UserError

_PATH = "hyperparameters.engine"
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_STARTS_WITHOUT_AN_ANSWER = 4
# They describe this job's processes and packages, and would mislead the server's.
_OUR_VARIABLES = re.compile(
    r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_\w+|TORCHELASTIC_\w+|PYTHON(PATH|USERBASE)|DET_\w+"
)


def find_program(settings: EngineConfig) -> list[str]:
    command = (
        [settings.command] if shutil.which(settings.command) else shlex.split(settings.command)
    )
    if not command or not shutil.which(command[0]):
        raise UserError(
            f"{_PATH}.command: there is no program {settings.command}. Install vLLM in an "
            "environment of its own, and name its `bin/vllm`."
        )
    return command


def model_arguments(spec: ModelSpec) -> list[str]:
    location, settings = spec.location, spec.settings
    arguments = [location.weights, "--generation-config", "vllm"]  # No sampling of the model's own.
    arguments += ["--served-model-name", "base" if location.adapter else "model"]
    if location.tokenizer != location.weights:
        arguments += ["--tokenizer", location.tokenizer]
    if commit := location.commits.get(location.weights):
        arguments += ["--revision", commit]
    arguments += ["--dtype", settings.dtype] if settings.dtype else []
    arguments += ["--trust-remote-code"] * settings.trust_remote_code
    if not location.adapter:
        return arguments
    lora = files.read_json(location.adapter / "adapter_config.json")
    rank = max([lora["r"], *(lora.get("rank_pattern") or {}).values()])
    if location.quantization or rank > _LORA_RANKS[-1] or not is_plain_lora(location.adapter):
        raise UserError(
            f"{_PATH}.name: vLLM would not apply this adapter as it was trained. Merge it with "
            "`detllm export`, and name the result."
        )
    arguments += [
        "--enable-lora",
        "--max-lora-rank",
        str(next(r for r in _LORA_RANKS if r >= rank)),
    ]
    return [
        *arguments,
        "--lora-modules",
        json.dumps({"name": "model", "path": str(location.adapter)}),
    ]


class VllmEngine(ServerEngine):
    concurrency = 256

    def __init__(self, settings: EngineConfig, spec: ModelSpec, ranks: Ranks) -> None:
        super().__init__(settings, "model")
        self._key, self._session.trust_env = secrets.token_hex(16), False  # No proxy for loopback.
        self._command = [*find_program(settings), "serve", *model_arguments(spec)]
        self._variables = {k: v for k, v in os.environ.items() if not _OUR_VARIABLES.fullmatch(k)}
        self._variables |= {
            "VLLM_API_KEY": self._key,
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_NO_USAGE_STATS": "1",
        }
        if not settings.tensor_parallel:
            visible = os.environ.get(
                "CUDA_VISIBLE_DEVICES", ",".join(map(str, range(ranks.local_size)))
            )
            self._variables["CUDA_VISIBLE_DEVICES"] = "".join(
                visible.split(",")[ranks.local_rank :][:1]
            )
        elif ranks.local_size < ranks.size:
            raise UserError(f"{_PATH}.tensor_parallel: it serves the slots of one node. Remove it.")
        else:
            self._command += ["--tensor-parallel-size", str(ranks.size)]
        tuned = spec.location.adapter and spec.location.adapter / "generation_config.json"
        stops = files.read_json(tuned).get("eos_token_id") if tuned and tuned.exists() else None
        self._stops = {"stop_token_ids": stops} if isinstance(stops, list) else {}
        self._guard: subprocess.Popen | None = None
        self._lock, self._starts = threading.Lock(), 0

    def answers(self, requests: Iterator[Request]) -> Iterator[list[Answer]]:
        with tempfile.TemporaryFile() as self._log:
            try:
                for answers in super().answers(requests):
                    self._starts = 0 if answers else self._starts
                    yield answers
            finally:
                self._closed.set()
                with self._lock:
                    self._stop()

    def _complete(self, body: dict[str, Any]) -> dict[str, Any]:
        return self._stops | super()._complete(body)

    def _post(self, request: Request) -> http.Response:
        with self._lock:  # The job's own thread goes on meanwhile, and can be paused.
            while not self._guard or self._guard.poll() is not None:
                self._start()
        return super()._post(request)

    def _start(self) -> None:
        self._wait(0)
        if self._guard and (not self._has_answered or self._starts >= _STARTS_WITHOUT_AN_ANSWER):
            self._log.seek(max(self._log.seek(0, os.SEEK_END) - 2000, 0))
            said = self._without_key(self._log.read().decode(errors="replace"))
            raise (Outage if self._has_answered else UserError)(
                f"{_PATH}: the vLLM server has ended. Finished rows are kept. Check "
                f"`engine.arguments` and the card's memory. Its last lines:\n{said}"
            )
        log.info("The server has ended. Starting it again." if self._guard else "Starting vLLM.")
        self._stop()
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        command = [
            *self._command,
            "--host",
            "127.0.0.1",
            "--port",
            str(port),
            *self._settings.arguments,
        ]
        self._url, self._starts = f"http://127.0.0.1:{port}/v1", self._starts + 1
        self._guard = guard = subprocess.Popen(
            [sys.executable, "-I", Path(__file__).with_name("guard.py"), *command],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            env=self._variables,
            start_new_session=True,  # Ctrl-C is for the job, which pauses first.
        )
        while guard.poll() is None and not self._is_healthy(port):
            self._wait(0.2)

    def _is_healthy(self, port: int) -> bool:
        try:
            return self._session.get(f"http://127.0.0.1:{port}/health", timeout=5).ok
        except http.RequestException:
            return False

    def _stop(self) -> None:
        if self._guard and self._guard.stdin:
            self._guard.stdin.close()
            self._guard.wait()
