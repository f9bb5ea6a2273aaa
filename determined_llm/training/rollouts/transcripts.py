"""Decodes the tokens of a rollout (a sampled answer) into the text that rewards see."""

from determined_llm.inference.requests import Sample
from determined_llm.rendering.renderer import Renderer
from determined_llm.rendering.templates import default_system


class Transcriber:
    """Recovers a prompt's system message and a reply's whole text from token ids.

    `renderer` applies the policy's chat template, and `system` is the job's `data.system`.
    """

    def __init__(self, renderer: Renderer, system: str | None) -> None:
        self._tokenizer = renderer.tokenizer
        self._system = system
        self._saved_system = default_system(renderer.template)
        self._hidden_ids = {
            token_id
            for token_id, token in self._tokenizer.added_tokens_decoder.items()
            if token.special and token.content not in renderer.reasoning_tags
        }

    def system_prompt_of(self, prompt: list[int]) -> str | None:
        """Return the system prompt that the model saw, for a data row that has none of its own.

        This is `data.system` if that is set. Otherwise it is the default saved in the chat
        template, provided that it appears in the tokens of `prompt`, or else None.
        """
        if self._system or not self._saved_system:
            return self._system
        # Check that this prompt contains the saved default. The default may have been taken from
        # some of the data's rows, in which case the other rows were rendered without it.
        is_shown = self._saved_system.strip() in self._tokenizer.decode(prompt)
        return self._saved_system if is_shown else None

    def whole_text(self, reply: Sample) -> str:
        """Return a reply with its reasoning and its calls, and without the token that ended it."""
        tokens = reply.tokens or []
        if not reply.is_truncated:
            tokens = tokens[:-1]
        shown = [token for token in tokens if token not in self._hidden_ids]
        return str(self._tokenizer.decode(shown))
