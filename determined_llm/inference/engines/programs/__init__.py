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
    owners = _owners_by_model(connection)
    # A gateway lists the models of several programs. llama.cpp answers to any name, and lists its
    # file's.
    candidates = {owners[connection.model]} if connection.model in owners else set(owners.values())
    if len(candidates) == 1 and (program := _BY_OWNER.get(candidates.pop())):
        return program(connection)
    # Ollama's names all have a tag. Others are not asked, as a proxy may fail on other routes.
    may_be_ollama = bool(owners) and all(":" in name for name in owners)
    ollama = OllamaProgram.find(connection) if may_be_ollama else None
    return ollama or UnknownProgram(connection)


def _owners_by_model(connection: Connection) -> dict[str, str]:
    """Return the `owned_by` of each model that the server lists."""
    listed = json_in(connection.fetch(f"{connection.url}/models", None)).get("data")
    if not isinstance(listed, list):
        return {}
    models = [model for model in listed if isinstance(model, dict)]
    return {str(model.get("id")): str(model.get("owned_by")) for model in models}
