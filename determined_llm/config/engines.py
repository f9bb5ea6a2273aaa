"""The table of engines, by which `check` refuses what one cannot do."""

from typing import NamedTuple


class EngineSpec(NamedTuple):
    engine: str
    """`module:Class` in `inference/engines/`."""
    keys: tuple[str, ...] = ()
    """The keys under `engine` that only it reads."""
    is_remote: bool = False
    """Whether another process holds the model, so that there are answers and no logits."""
    splits_model: bool = False
    starts_server: bool = False
    """Whether the job finds the model's files, and hands them to that process."""

    @property
    def knows_model(self) -> bool:
        return self.starts_server or not self.is_remote


_OF_SERVER = ("url", "key_variable", "retries", "server_errors")
_OF_VLLM = ("command", "arguments", "tensor_parallel", "retries", "server_errors")
ENGINES = {
    "local": EngineSpec("local.scheduler:LocalEngine"),
    "deepspeed": EngineSpec("local.scheduler:LocalEngine", splits_model=True),
    "server": EngineSpec("server:ServerEngine", _OF_SERVER, is_remote=True),
    "vllm": EngineSpec("vllm:VllmEngine", _OF_VLLM, is_remote=True, starts_server=True),
}
