"""Decodes the tokens of a rollout (a sampled answer) into the text that rewards see."""

from typing import NamedTuple

from determined_llm.evaluation.cases import Calls
from determined_llm.rendering.example import Example
from determined_llm.rendering.messages import Message
from determined_llm.rendering.renderer import Renderer
from determined_llm.rendering.templates import default_system
from determined_llm.training import call_texts
from determined_llm.training.rollouts.rewards import StoredRow


class Written(NamedTuple):
    """What the model wrote in one sampled reply."""

    text: str
    """The whole reply, with the tags of its reasoning, and without the token that ended it."""
    answer: str
    """The reply's content, without its reasoning and its tool calls."""
    calls: Calls
    """The reply's tool calls, or None if it made none.

    If their text matches the data row's reference tool calls, this is the row's `reference_calls`.
    Otherwise it is one unparsed pseudo-call, from `call_texts.calls_in`.
    """


class Transcriber:
    """Recovers a prompt's system message and a reply's text and tool calls from token ids.

    `renderer` applies the policy's chat template, and `system` is the job's `data.system`.
    """

    def __init__(self, renderer: Renderer, system: str | None) -> None:
        self._renderer = renderer
        self._tokenizer = renderer.tokenizer
        self._system = system
        self._saved_system = default_system(renderer.template)
        self._call_tag = call_texts.opening_tag(renderer)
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

    def read(
        self, row: StoredRow, prompt: list[int], reply: list[int], is_truncated: bool
    ) -> Written:
        """Decode the tokens of `reply`, which was sampled after the tokens of `prompt`.

        `row` is the prompt's data row, which supplies the reference tool calls. `is_truncated` says
        that the reply was truncated at the token limit. Otherwise its last token is a stop token.
        """
        reply_tokens = reply if is_truncated else reply[:-1]
        text = self._tokenizer.decode(
            [token for token in reply_tokens if token not in self._hidden_ids]
        )
        raw_text = self._tokenizer.decode(reply_tokens)
        calls = call_texts.calls_in(raw_text, self._call_tag)
        if calls:
            before_calls = raw_text.partition(str(self._call_tag))[0]
            reply_tokens = self._tokenizer.encode(before_calls, add_special_tokens=False)
        message = self._renderer.parse(
            Example.of_prompt(prompt), reply_tokens, finished=not is_truncated
        )
        answer = message["content"]
        wanted_calls = row.get("reference_calls")
        if wanted_calls:
            reference = self._reference_text(row)
            if calls and calls == call_texts.calls_in(reference, self._call_tag):
                calls = wanted_calls
            elif self._call_tag is None and raw_text.strip() == reference.strip():
                # This template has no tag that marks tool calls, so compare the whole reply.
                answer = row["reference"] or ""
                calls = wanted_calls
        return Written(text, answer, calls)

    def _reference_text(self, row: StoredRow) -> str:
        """Return the row's own reply as the template writes it, without its stop token."""
        reply: Message = {
            "role": "assistant",
            "content": row["reference"] or "",
            "tool_calls": row["reference_calls"],
        }
        text = call_texts.reply_text(self._renderer, reply, row["where"])
        stop = next(stop for stop in self._renderer.stop_tokens if text.endswith(stop))
        return text.removesuffix(stop)
