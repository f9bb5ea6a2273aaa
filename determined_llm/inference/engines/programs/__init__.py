"""Recognizes the program behind a server's address, so that it applies every setting or is refused.

Servers share only the core of OpenAI's API. They name further settings differently, fill in their
own defaults, and silently ignore what they do not know.

- `base` defines `Program`, and the probe requests that show whether a server applies a setting.
- `llama_cpp` and `ollama` hold the subclasses for those programs, and `others` holds the rest.
"""

from determined_llm.inference.engines.programs.base import Connection, Program, json_in
from determined_llm.inference.engines.programs.llama_cpp import LlamaCppProgram
from determined_llm.inference.engines.programs.ollama import OllamaProgram
from determined_llm.inference.engines.programs.others import UnknownProgram, VllmLikeProgram

# These programs give their own name as `owned_by` in their list of models.
_BY_OWNER: dict[str, type[Program]] = {
    "llamacpp": LlamaCppProgram,
    "vllm": VllmLikeProgram,
    "sglang": VllmLikeProgram,
}


def recognize(connection: Connection) -> Program:
    """Ask the server which program it is. Raise `Outage` if it cannot be reached."""
    match json_in(connection.fetch(f"{connection.url}/models", None)):
        case {"data": [{"owned_by": str(owner)}, *_]} if owner in _BY_OWNER:
            return _BY_OWNER[owner](connection)
    return OllamaProgram.find(connection) or UnknownProgram(connection)
