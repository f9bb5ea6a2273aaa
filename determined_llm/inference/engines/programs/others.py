"""Adapts requests to vLLM and SGLang, and probes the servers whose program is not known."""

from typing import Any

from determined_llm.inference.engines.programs.base import Program
from determined_llm.inference.requests import Request


class VllmLikeProgram(Program):
    """vLLM or SGLang, which fill unset keys from the model's `generation_config.json`."""

    def check(self, request: Request) -> None:
        """Raise `UnappliedError` for an argument that the chat template does not read."""
        self._check_template_arguments(request)

    def translate(self, request: Request, body: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """Add the values that switch off whatever the body does not ask for."""
        neutral = {"top_k": -1, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
        return super().translate(request, neutral | body)


class UnknownProgram(Program):
    """Any other server, such as OpenAI's or a gateway.

    It gets a key outside OpenAI's API only if the job sets it, since OpenAI rejects such keys.
    """

    def check(self, request: Request) -> None:
        """Probe each key outside OpenAI's API. A batch request's own keys are not probed."""
        added = _given_keys(request) - request.body.keys()
        for key in sorted(added & {"top_k", "min_p"}):
            self._check_truncation(request, key)
        if "repetition_penalty" in added:
            self._check_penalty(request)
        if "chat_template_kwargs" not in request.body:
            self._check_template_arguments(request)

    def translate(self, request: Request, body: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        """Add the keys that the job sets to our default, which may not be the server's."""
        given = {key: getattr(request.settings, key) for key in sorted(_given_keys(request))}
        if "repetition_penalty" in given:
            given["repeat_penalty"] = given["repetition_penalty"]
        if body.get("tools") and not request.body:
            body = body | {"tools": [_without_return(tool) for tool in body["tools"]]}
        return super().translate(request, given | body)


def _without_return(tool: dict[str, Any]) -> dict[str, Any]:
    """Drop the type of a tool's result, which transformers writes and OpenAI's API lacks."""
    function = tool.get("function")
    if not isinstance(function, dict):
        return tool
    return tool | {"function": {key: value for key, value in function.items() if key != "return"}}


def _given_keys(request: Request) -> set[str]:
    """Return the sampling keys outside OpenAI's API that the job or the row sets."""
    settings = request.settings
    keys = settings.model_fields_set & {"top_k", "min_p", "repetition_penalty"}
    return {key for key in keys if getattr(settings, key) is not None}
