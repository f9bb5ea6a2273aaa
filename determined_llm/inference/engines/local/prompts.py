"""Turns a request's prompt into tokens that a model can take."""

import numpy as np
from transformers import PreTrainedConfig

from determined_llm.inference.call_grammar import choice_grammar
from determined_llm.inference.requests import Request
from determined_llm.inference.schemas import grammar_of
from determined_llm.models.configs import position_limit
from determined_llm.models.loading import ModelSpec
from determined_llm.rendering.example import Example
from determined_llm.rendering.records import IGNORE, Chat
from determined_llm.rendering.renderer import RenderSettings, TextRenderer
from determined_llm.utils.errors import UserError


class PromptEncoder:
    """Renders prompts with the renderers of `spec`, and checks them against the model's limits.

    `ends` is the `eos_token_id` of the model's generation config.
    """

    def __init__(
        self, spec: ModelSpec, config: PreTrainedConfig, ends: int | list[int] | None
    ) -> None:
        self._spec = spec
        self.position_limit = position_limit(config) or 2**31
        self.vocabulary = config.get_text_config().vocab_size
        if ends is None:
            ends = spec.tokenizer.eos_token_id
        self.end_tokens: set[int] = {ends} if isinstance(ends, int) else set(ends)
        """The tokens that end any answer of this model, whatever the chat template says."""

    def renderer_for(self, request: Request) -> TextRenderer:
        """Return the renderer that writes the request's prompt and reads its answer.

        Raises UserError if the chat template does not support the settings. If `template_arguments`
        or `special_tokens` is set, this is checked even for a prompt that is not a chat.
        """
        settings = request.settings
        if request.wants_reply or settings.template_arguments or settings.special_tokens:
            for_chats = self._spec.renderer(RenderSettings.for_generation(settings))
            if request.wants_reply:
                return for_chats
        return self._spec.text_renderer

    def encode(self, request: Request) -> Example:
        """Return the request's prompt as tokens. Raise UserError if the model cannot take them."""
        prompt = request.prompt
        if isinstance(prompt, Chat):
            renderer = self._spec.renderer(RenderSettings.for_generation(request.settings))
            prompt = renderer.prompt(prompt, request.where)
        elif isinstance(prompt, str):
            prompt = self._spec.text_renderer.text_prompt(prompt, request.where)
        self._check_tokens(
            prompt if isinstance(prompt, list) else prompt.input_ids.tolist(), request
        )
        example = Example.of_prompt(prompt) if isinstance(prompt, list) else prompt
        if request.settings.json_schema is None:
            return example
        # Append the tokens that the chat template puts before an answer's text. The schema is
        # enforced from the first sampled token, so the model cannot generate them itself.
        answer_prefix = np.array(self.renderer_for(request).answer_prefix, example.input_ids.dtype)
        input_ids = np.concatenate([example.input_ids, answer_prefix])
        return example._replace(input_ids=input_ids, labels=np.full_like(input_ids, IGNORE))

    def grammar(self, request: Request, prompt: Example) -> str | None:
        """Return the llguidance grammar that the answer to `prompt` must follow, if any.

        Raises UserError if the request's `tool_choice` cannot be enforced.
        """
        schema = request.settings.json_schema
        if schema is not None:
            return grammar_of(schema, "json_schema")
        return choice_grammar(request, self.renderer_for(request), prompt)

    def check_room(self, request: Request, prompt: Example, new_tokens: int) -> None:
        """Raise UserError if the prompt plus `new_tokens` exceeds the model's context length."""
        length = len(prompt.input_ids)
        if length + new_tokens > self.position_limit:
            raise UserError(
                f"{request.where}: the prompt has {length:,} tokens, and the model has "
                f"{self.position_limit:,} positions. Shorten it."
            )

    def _check_tokens(self, tokens: list[int], request: Request) -> None:
        if not tokens:
            raise UserError(f"{request.where}: the prompt is empty.")
        if min(tokens) < 0 or max(tokens) >= self.vocabulary:
            raise UserError(
                f"{request.where}: the prompt holds a token that the model does not have."
            )
