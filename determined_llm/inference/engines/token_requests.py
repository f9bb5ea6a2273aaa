"""Turns requests into token ids for vLLM, and the token ids that it generates into answers.

Both steps use the local engine's code. So the two engines give a model the same prompt, and agree
on where a reply ends, what its reasoning is, and which tools it calls.

vLLM's route for token ids takes no pictures. So a prompt with pictures goes to its route for chats,
as text that `chat_template` passes through, and the tokens that vLLM reports must equal ours.
"""

import dataclasses
import threading
from typing import Any

from determined_llm.inference import batch_requests
from determined_llm.inference.engines import wire
from determined_llm.inference.engines.local.prompts import PromptEncoder
from determined_llm.inference.engines.local.rows import OpenRequest
from determined_llm.inference.engines.programs.base import UnansweredError
from determined_llm.inference.inputs import refuse_huge
from determined_llm.inference.requests import Answer, Request
from determined_llm.models.loading import ModelSpec
from determined_llm.rendering.example import Example
from determined_llm.rendering.records import Chat
from determined_llm.rendering.renderer import Renderer, TextRenderer
from determined_llm.storage import files
from determined_llm.utils.errors import UserError

# The server limits a row's length, since `engine.arguments` may change the model's own limit.
_NO_POSITION_LIMIT = 2**31
_PROMPT_VARIABLE = "detllm_prompt"


@dataclasses.dataclass(kw_only=True)
class TokenRequest(Request):
    """A request whose prompt has been rendered, with the renderer that reads its answer."""

    prompt: Example
    renderer: TextRenderer
    call_grammar: str | None
    """The llguidance grammar that enforces `tool_choice`, if that asks for one."""
    text: str | None = None
    """With pictures, the prompt as text that has one token for each."""


class TokenRequests:
    """Renders requests and reads their answers, for one model. Any thread may call it."""

    def __init__(self, spec: ModelSpec) -> None:
        self._encoder = PromptEncoder(spec, spec.config, _adapter_end_tokens(spec))
        self._spec = spec
        self.end_tokens = self._encoder.end_tokens
        """The tokens that end any answer. vLLM adds the base model's own."""
        self._lock = threading.Lock()  # A tokenizer must not be used by two threads at once.

    def chat_template(self) -> str | None:
        """Return the template that the server needs for pictures, or None if the model takes none.

        It gives a rendered prompt back as it is, and is the model's own for any other chat.
        """
        if not (self._spec.pictures and self._spec.tokenizer.chat_template):
            return None
        given = f"{{% if {_PROMPT_VARIABLE} is defined %}}{{{{ {_PROMPT_VARIABLE} }}}}"
        return f"{given}{{% else %}}{self._spec.renderer().template}{{% endif %}}"

    def check_settings(self, request: Request) -> None:
        """Raise UserError if the chat template cannot follow the request's settings."""
        with self._lock:
            self._encoder.renderer_for(request)

    def render(self, request: Request) -> TokenRequest | None:
        """Return the request with its prompt as tokens. Raise UserError if the row is unusable.

        Return None for a batch request with a key that only the server can apply.
        """
        settings = request.settings
        if request.body:
            try:
                overrides = batch_requests.local_overrides(request.body, request.where)
            except UserError:
                if settings.special_tokens:  # The server's tokenizer would ignore this setting.
                    raise
                return None
            settings = batch_requests.with_overrides(settings, overrides, request.where)
            request = dataclasses.replace(request, settings=settings)
        refuse_huge(request.prompt, request.where)
        with self._lock:
            prompt = self._encoder.encode(request)
            has_schema = settings.json_schema is not None  # `wire` sends that to the server.
            return TokenRequest(
                request.number,
                settings=settings,
                prompt=prompt,
                call_grammar=None if has_schema else self._encoder.grammar(request, prompt),
                renderer=self._encoder.renderer_for(request),
                templated=request.wants_reply,
                tools=request.offered_tools,
                seed=request.row_seed,
                text=self._text_with_pictures(request) if prompt.media else None,
            )

    def _text_with_pictures(self, request: Request) -> str:
        """Return a chat's prompt as it is before the model's processor gives pictures tokens."""
        renderer = self._encoder.renderer_for(request)
        processor = self._spec.pictures
        assert isinstance(renderer, Renderer) and isinstance(request.prompt, Chat) and processor
        rest = renderer.prompt_text(request.prompt, request.where)
        pieces = []
        for picture in request.pictures:
            before, _, rest = rest.partition(processor.placeholder(picture, request.where))
            pieces.append(before)
        if request.settings.json_schema is not None:  # As `PromptEncoder.encode` adds it.
            rest += str(renderer.tokenizer.decode(renderer.answer_prefix))
        return processor.token.join([*pieces, rest])

    def complete_body(self, request: TokenRequest, body: dict[str, Any]) -> dict[str, Any]:
        """Return `wire`'s body for the request, with the keys that only vLLM knows."""
        # The prompt has been rendered already, and `repeat_penalty` is llama.cpp's key.
        dropped = {"chat_template_kwargs", "repeat_penalty"}
        # vLLM would end a reply at a stop text inside its reasoning, so `answer_in` cuts replies.
        if request.wants_reply:
            dropped.add("stop")
        end_tokens = self.end_tokens | request.renderer.end_tokens(request.settings.stop)
        # vLLM refuses a token that the model cannot generate.
        possible = sorted(token for token in end_tokens if token < self._encoder.vocabulary)
        kept = {key: value for key, value in body.items() if key not in dropped}
        if request.call_grammar:
            kept["structured_outputs"] = {"grammar": request.call_grammar}
        if request.text is not None:
            del kept["prompt"]
            kept |= self._chat_keys(request)
        return kept | {"stop_token_ids": possible, "return_token_ids": True}

    def _chat_keys(self, request: TokenRequest) -> dict[str, Any]:
        """Return the keys that give the route for chats a rendered prompt and its pictures."""
        assert self._spec.pictures
        max_pixels = self._spec.pictures.max_pixels_before
        parts = [wire.picture_part(picture, max_pixels) for picture in request.pictures]
        return {
            "messages": [{"role": "user", "content": parts}],
            "chat_template_kwargs": {_PROMPT_VARIABLE: request.text},
            "add_special_tokens": False,
            "logprobs": request.settings.logprobs,
        }

    def answer_in(self, request: TokenRequest, reply: dict[str, Any]) -> Answer:
        """Read the token ids in a successful reply, and raise as `wire.answer_in` does."""
        choices = wire.choices_in(reply)
        end_tokens = set(self.end_tokens)
        for choice in choices:
            if choice.get("token_ids") is None:
                raise UserError(
                    "hyperparameters.engine.command: this vLLM returns no token ids. Upgrade it."
                )
            # `stop_reason` is text if a stop text ended the reply. Otherwise an end token did.
            if choice["finish_reason"] == "stop" and not isinstance(choice.get("stop_reason"), str):
                end_tokens.update(choice["token_ids"][-1:])
        if request.pictures and reply["prompt_token_ids"] != request.prompt.input_ids.tolist():
            raise UnansweredError(
                "vLLM gave the prompt and its pictures other tokens than training does. Remove any "
                "special token from the row's text, or use the local engine."
            )
        with self._lock:
            opened = OpenRequest(request, request.prompt, request.renderer, end_tokens)
            opened.add_sample_rows(_NO_POSITION_LIMIT, matcher=None)
            for row, choice in zip(opened.rows, choices, strict=True):
                tokens = choice["token_ids"]
                logprobs = [0.0] * len(tokens)
                if request.settings.logprobs:
                    logprobs = wire.token_logprobs_in(choice["logprobs"])[: len(tokens)]
                row.replay(tokens, logprobs, choice["finish_reason"])
        answer = opened.take_answer()
        assert answer is not None
        return answer


def _adapter_end_tokens(spec: ModelSpec) -> int | list[int] | None:
    """Return the end tokens that a LoRA adapter was trained with, which vLLM does not read."""
    if not spec.location.adapter:
        return None
    path = spec.location.adapter / "generation_config.json"
    return files.read_json(path).get("eos_token_id") if path.exists() else None
