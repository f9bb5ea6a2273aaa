"""The engine that starts a vLLM server of its own, on loopback, and keeps it running.

`token_requests` renders the prompts and reads the answers, so vLLM only continues token ids.
"""

import dataclasses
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
from pathlib import Path
from typing import Any

import requests as http

from determined_llm.config.engines import EngineConfig
from determined_llm.inference.engines.programs.base import Program
from determined_llm.inference.engines.server import ServerEngine
from determined_llm.inference.engines.token_requests import TokenRequest, TokenRequests
from determined_llm.inference.model import InferenceModel
from determined_llm.inference.requests import Answer, Request
from determined_llm.models.loading import ModelSpec
from determined_llm.models.lora_limits import is_plain_lora
from determined_llm.runtime.launch import Ranks
from determined_llm.storage import files
from determined_llm.utils.console import log
from determined_llm.utils.errors import Outage, UserError

_SECTION = "hyperparameters.engine"
_SERVED_NAME = "model"
_PROCESSOR_FLAG = "--mm-processor-kwargs"
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # vLLM's `--max-lora-rank` takes only these.
_FUSED_EXPERTS = {"gate_up_proj", "down_proj"}  # vLLM adapts these parameters only as a pair.
_MOST_STOP_STRINGS = 1024  # By default vLLM refuses a request with more than 4.
_STARTS_WITHOUT_AN_ANSWER = 4
_QUOTED_LOG_BYTES = 2000
# These environment variables are not passed to the server. They describe this job's ranks and
# Python packages, and would mislead vLLM.
_OUR_VARIABLES = re.compile(
    r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_\w+|TORCHELASTIC_\w+|PYTHON(PATH|USERBASE)|DET_\w+"
)


def find_program(settings: EngineConfig) -> list[str]:
    """Return `engine.command` as a list of words. Raise UserError if no such program exists."""
    # A program's path may hold spaces, so it is tried whole first.
    is_one_word = shutil.which(settings.command)
    command = [settings.command] if is_one_word else shlex.split(settings.command)
    if not command or not shutil.which(command[0]):
        raise UserError(
            f"{_SECTION}.command: there is no program {settings.command}. Install vLLM in an "
            "environment of its own, and name its `bin/vllm`."
        )
    return command


def model_arguments(spec: ModelSpec) -> list[str]:
    """Return the arguments of `vllm serve` that load this model, with its adapter if it has one.

    Raises UserError for an adapter that vLLM would apply wrongly.
    """
    location = spec.location
    # Use vLLM's sampling defaults, and not those in the model's `generation_config.json`.
    arguments = [location.weights, "--generation-config", "vllm"]
    arguments += ["--served-model-name", "base" if location.adapter else _SERVED_NAME]
    # In a chat that is sent as messages, vLLM would otherwise turn text into a list of parts.
    arguments += ["--chat-template-content-format", "string"]
    if location.tokenizer != location.weights:
        arguments += ["--tokenizer", location.tokenizer]
        # Without this flag, vLLM looks for the weights' commit in the tokenizer's repository.
        if commit := location.commits.get(location.tokenizer):
            arguments += ["--tokenizer-revision", commit]
    if commit := location.commits.get(location.weights):
        arguments += ["--revision", commit]
    if spec.settings.dtype:
        arguments += ["--dtype", spec.settings.dtype]
    if spec.settings.trust_remote_code:
        arguments.append("--trust-remote-code")
    if not location.adapter:
        return arguments

    lora = files.read_json(location.adapter / "adapter_config.json")
    rank = max([lora["r"], *(lora.get("rank_pattern") or {}).values()])
    fused = {name.rpartition(".")[2] for name in lora.get("target_parameters") or ()}
    fits = rank <= _LORA_RANKS[-1] and (not fused or fused == _FUSED_EXPERTS)
    if location.quantization or not fits or not is_plain_lora(location.adapter):
        raise UserError(
            f"{_SECTION}.name: vLLM would not apply this adapter as it was trained. Merge it with "
            "`detllm export`, and name the result."
        )
    max_rank = min(allowed for allowed in _LORA_RANKS if allowed >= rank)
    arguments += ["--enable-lora", "--max-lora-rank", str(max_rank)]
    module: dict[str, object] = {"name": _SERVED_NAME, "path": str(location.adapter)}
    if fused:  # peft stores one tensor for all experts, where vLLM may expect one for each.
        arguments.append("--enable-mixed-moe-lora-format")
        module["is_3d_lora_weight"] = True
    return [*arguments, "--lora-modules", json.dumps(module)]


def _picture_arguments(spec: ModelSpec, settings: EngineConfig) -> list[str]:
    """Return the arguments that give vLLM our settings for pictures, which no request may hold."""
    pictures = spec.pictures
    if not (pictures and pictures.changes and pictures.own_settings):
        return []
    if any(flag.startswith(_PROCESSOR_FLAG) for flag in settings.flags):
        raise UserError(
            f"{_SECTION}.arguments: {_PROCESSOR_FLAG} would replace the `images` settings of the "
            "job or its model. Move its values to `images.processor`."
        )
    return [_PROCESSOR_FLAG, json.dumps(pictures.own_settings)]


class _OwnProgram(Program):
    """The vLLM that this job has started."""

    def why_no_pictures(self, request: Request) -> str | None:
        """Return None. The job has read the model's files, and vLLM refuses what it cannot see."""
        return None


class VllmEngine(ServerEngine):
    """A `ServerEngine` whose first request starts the server, and whose `close` ends it.

    A server that dies is started again. It runs under the script `guard.py`, which ends it even
    if this process is killed. Each rank has a server on its own GPU, unless
    `engine.tensor_parallel` is set: then only rank 0 may submit, and its server takes all GPUs.
    """

    default_concurrency = 256

    def __init__(self, settings: EngineConfig, model: InferenceModel) -> None:
        super().__init__(settings, model)
        self._model_name = _SERVED_NAME
        self._key = secrets.token_hex(16)
        self._session.trust_env = False  # No proxy is to be used for loopback.
        self._command = [*find_program(settings), "serve", *model_arguments(model.spec)]
        self._variables = _server_variables(self._key)
        ranks = model.ranks
        if not settings.tensor_parallel:
            self._variables["CUDA_VISIBLE_DEVICES"] = _own_gpu(ranks)
        elif ranks.local_size < ranks.size:
            raise UserError(
                f"{_SECTION}.tensor_parallel: it serves the slots of one node. Remove it."
            )
        else:
            self._command += ["--tensor-parallel-size", str(ranks.size)]
        self._token_requests = TokenRequests(model.spec)
        if settings.renders_prompts and (template := self._token_requests.chat_template()):
            self._command += ["--chat-template", template]
        self._command += _picture_arguments(model.spec, settings)
        self._guard: subprocess.Popen | None = None
        self._guard_lock = threading.Lock()
        self._starts_since_an_answer = 0
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  # It is open as long as the engine.

    def submit(self, request: Request) -> None:
        """Send a request. Raise UserError if the chat template cannot follow the job's settings."""
        if "--chat-template" not in self._settings.flags and not request.body:
            self._token_requests.check_settings(request)
        super().submit(request)

    def poll(self) -> list[Answer]:
        """Wait a moment for answers, as `ServerEngine.poll` does."""
        answers = super().poll()
        if answers:
            self._starts_since_an_answer = 0
        return answers

    def close(self) -> None:
        """Send nothing more, and wait until the server has ended."""
        super().close()
        with self._guard_lock:
            self._stop_server()
        self._log.close()

    @property
    def _program(self) -> Program:
        """The server needs no probe, since this job chose its defaults and knows its template."""
        return _OwnProgram(self._connection())

    def _answer(self, request: Request) -> Answer:
        """Send the request as token ids if that can express it, and otherwise as it is."""
        if request.problem or not self._settings.renders_prompts:
            return super()._answer(request)
        try:
            rendered = self._token_requests.render(request)
        except UserError as error:
            return Answer(request, error=str(error))
        return dataclasses.replace(super()._answer(rendered or request), request=request)

    def _body_of(self, request: Request) -> dict[str, Any]:
        body = super()._body_of(request)
        if isinstance(request, TokenRequest):
            return self._token_requests.complete_body(request, body)
        return {"stop_token_ids": sorted(self._token_requests.end_tokens)} | body

    def _answer_in(self, request: Request, reply: dict[str, Any]) -> Answer:
        if isinstance(request, TokenRequest):
            return self._token_requests.answer_in(request, reply)
        return super()._answer_in(request, reply)

    def _post(self, request: Request) -> http.Response:
        # Start the server here, in a worker thread, so that the job can be paused while it loads.
        with self._guard_lock:
            while not self._guard or self._guard.poll() is not None:
                self._start_server()
        return super()._post(request)

    def _start_server(self) -> None:
        """Start the server, and wait until it is healthy or has died."""
        self._wait(0)  # This raises if the engine has been closed.
        if self._guard:
            self._refuse_hopeless_restart()
        log.info("The server has ended. Starting it again." if self._guard else "Starting vLLM.")
        self._stop_server()
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        address = ["--host", "127.0.0.1", "--port", str(port)]
        command = [*self._command, *address, *self._settings.arguments]
        self._url = f"http://127.0.0.1:{port}/v1"
        self._starts_since_an_answer += 1
        self._guard = subprocess.Popen(
            [sys.executable, "-I", Path(__file__).with_name("guard.py"), *command],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            env=self._variables,
            start_new_session=True,  # Ctrl-C is for the job, which pauses first.
        )
        while self._guard.poll() is None and not self._is_healthy(port):
            self._wait(0.2)

    def _refuse_hopeless_restart(self) -> None:
        """Raise, quoting the server's log, if restarting the dead server is unlikely to help.

        Raises UserError if the server has never answered. Raises `Outage` if it has answered
        before, but has since been started `_STARTS_WITHOUT_AN_ANSWER` times without another answer.
        """
        if self._has_answered and self._starts_since_an_answer < _STARTS_WITHOUT_AN_ANSWER:
            return
        size = self._log.seek(0, os.SEEK_END)
        self._log.seek(max(size - _QUOTED_LOG_BYTES, 0))
        last_lines = self._without_key(self._log.read().decode(errors="replace"))
        error_class = Outage if self._has_answered else UserError
        raise error_class(
            f"{_SECTION}: the vLLM server has ended. Finished rows are kept. Check "
            f"`engine.arguments` and the card's memory. Its last lines:\n{last_lines}"
        )

    def _is_healthy(self, port: int) -> bool:
        try:
            return self._session.get(f"http://127.0.0.1:{port}/health", timeout=5).ok
        except http.RequestException:
            return False

    def _stop_server(self) -> None:
        if self._guard and self._guard.stdin:
            self._guard.stdin.close()  # This tells the guard to end the server.
            self._guard.wait()


def _server_variables(key: str) -> dict[str, str]:
    """Return the server's environment, in which it demands `key` and listens on loopback only."""
    inherited = {
        name: value for name, value in os.environ.items() if not _OUR_VARIABLES.fullmatch(name)
    }
    return inherited | {
        "VLLM_API_KEY": key,
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_MAX_STOP_STRINGS": str(_MOST_STOP_STRINGS),
        "VLLM_NO_USAGE_STATS": "1",
    }


def _own_gpu(ranks: Ranks) -> str:
    """Return this rank's entry of CUDA_VISIBLE_DEVICES, or "" if that lists too few."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return str(ranks.local_rank)
    gpus = visible.split(",")
    return gpus[ranks.local_rank] if ranks.local_rank < len(gpus) else ""
