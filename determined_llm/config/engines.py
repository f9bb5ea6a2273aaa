"""The config section `engine`, its validation, and a description of each inference engine.

An engine is the backend that generates text: in the job's own processes, or through an HTTP server.
A slot is one device with its process.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal, NamedTuple

from pydantic import Field

from determined_llm.config.fields import Count, Section
from determined_llm.config.model import ModelConfig


class EngineSpec(NamedTuple):
    """What is known of an engine without importing it. `ENGINES` holds one for each engine."""

    engine: str
    """The engine's class, as `module:Class` in `inference/engines/`."""
    keys: tuple[str, ...] = ()
    """The keys under `engine` that this engine reads, apart from those that all engines read."""
    is_remote: bool = False
    """Whether the model runs in a separate server, which returns text but no logits."""
    splits_model: bool = False
    """Whether one copy of the model is split over all slots, by tensor parallelism."""
    starts_server: bool = False
    """Whether the job launches the server itself, and passes it the model's files."""

    @property
    def takes_pictures(self) -> bool:
        """Return whether rows may have pictures. A split model is proved only on text."""
        return not self.splits_model

    @property
    def reads_model_files(self) -> bool:
        """Return True if the job reads the model's files, or False if it only sends the name."""
        return self.starts_server or not self.is_remote


_SERVER_KEYS = ("url", "key_variable", "retries", "server_errors")
_VLLM_KEYS = ("command", "arguments", "tensor_parallel", "retries", "server_errors")
ENGINES = {
    "local": EngineSpec("local.scheduler:LocalEngine"),
    "deepspeed": EngineSpec("local.scheduler:LocalEngine", splits_model=True),
    "server": EngineSpec("server:ServerEngine", _SERVER_KEYS, is_remote=True),
    "vllm": EngineSpec("vllm:VllmEngine", _VLLM_KEYS, is_remote=True, starts_server=True),
}

if TYPE_CHECKING:  # mypy cannot read a Literal that is built from a table.
    EngineName = str
else:
    EngineName = Literal[*ENGINES]

_FLAGS_THE_JOB_SETS = ("--host", "--port", "--api-key", "--uds", "--served-model-name", "--model")
# These flags of vLLM act only on chats that are sent as messages.
_CHAT_FLAGS = (
    "--chat-template", "--default-chat-template-kwargs", "--tool-call-parser", "--reasoning-parser",
)  # fmt: skip


class EngineConfig(Section):
    """Which engine generates the answers, and how it is run."""

    name: EngineName = "local"
    """`local` runs a copy of the model on each slot, and `deepspeed` splits one copy over all
    slots. `server` asks an OpenAI-compatible server, and `vllm` starts a vLLM server and asks
    it."""
    batch_size: Count | None = None
    """The maximum number of rows that each engine processes at a time. By default it is 64 on a
    CPU, 1024 on a GPU, 16 for a server, and 256 for vLLM."""
    url: str | None = None
    """For `server`, this is the address, such as `http://localhost:8000/v1`."""
    key_variable: str | None = None
    """For `server`, this names the environment variable that holds the API key."""
    retries: int = Field(default=5, ge=0)
    """A request is sent again up to this many times, while a server is busy or unreachable."""
    server_errors: Literal["stop", "record"] = "stop"
    """What to do if a row still gets HTTP status 500 after its retries. `stop` ends the job so that
    it can be resumed, and `record` writes the error into that row and continues."""
    command: str = Field(default="vllm", min_length=1)
    """For `vllm`, this is the program to start. It may be in another Python environment."""
    arguments: list[str] = []
    """For `vllm`, these arguments are added to `vllm serve`, as in `[--max-model-len, "8192"]`."""
    tensor_parallel: bool = False
    """For `vllm`, start one server that spans all slots, and not one server on each slot."""

    @property
    def spec(self) -> EngineSpec:
        """Return the description of the chosen engine from `ENGINES`."""
        return ENGINES[self.name]

    @property
    def flags(self) -> list[str]:
        """Return each of `arguments` without any `=VALUE`, and with dashes for underscores."""
        return [argument.partition("=")[0].replace("_", "-") for argument in self.arguments]

    @property
    def renders_prompts(self) -> bool:
        """Return whether the job, and not a server, turns chats into tokens and reads replies."""
        return self.spec.reads_model_files and set(self.flags).isdisjoint(_CHAT_FLAGS)


def problems(engine: EngineConfig, path: str, model: ModelConfig | None = None) -> Iterator[str]:
    """Yield an error message for each key of `engine` or `model` that this engine cannot apply.

    `path` is the engine's dotted key in the file, such as `hyperparameters.engine`, and begins the
    messages about `engine`. `model` is None for the engine of an LLM judge, which has no `model`
    section.
    """
    if engine.name == "server" and not str(engine.url).startswith(("http://", "https://")):
        yield f"{path}.url: expected an address such as http://localhost:8000/v1."
    if {"@", "?", "#"} & set(engine.url or ""):
        yield f"{path}.url: the config is logged. Use `key_variable` for a login or a query."
    for key in sorted(engine.model_fields_set - set(engine.spec.keys)):
        engines_with_key = [name for name, other in ENGINES.items() if key in other.keys]
        if engines_with_key:
            yield f"{path}.{key}: only `name: {engines_with_key[0]}` uses it. Add that."
    for flag in engine.flags:
        if flag in _FLAGS_THE_JOB_SETS:
            yield f"{path}.arguments: the job sets {flag}. Remove it."
    if model:
        yield from _model_problems(engine.spec, model)


def _model_problems(engine: EngineSpec, model: ModelConfig) -> Iterator[str]:
    if engine.is_remote:
        forwarded_keys = {"name"}
        if engine.reads_model_files:
            forwarded_keys |= {"revision", "dtype", "trust_remote_code"}
        for key in sorted(model.model_fields_set - forwarded_keys):
            yield f"hyperparameters.model.{key}: the server loads the model. Set it there."
    if engine.splits_model and model.quantization:
        yield (
            "hyperparameters.model.quantization: DeepSpeed cannot split quantized weights. "
            "Remove one."
        )
