"""Reads the tokens of a rollout back as text, for the rewards that judge it."""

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
    """The part of the reply between its reasoning and its calls."""
    calls: Calls
    """The row's reference calls if it made just those, else its calls as text, or None."""


class Transcriber:
    """Tells rewards what the model saw and what it wrote, from the tokens alone.

    `renderer` is the policy's, and `system` is the job's `data.system`.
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

    def system_of(self, prompt: list[int]) -> str | None:
        """Return the system turn that the template put before a row that has none."""
        if self._system or not self._saved_system:
            return self._system
        # The saved one may come from the rows themselves, and then other rows were not given it.
        is_shown = self._saved_system.strip() in self._tokenizer.decode(prompt)
        return self._saved_system if is_shown else None

    def read(self, row: StoredRow, prompt: list[int], reply: list[int], is_cut: bool) -> Written:
        """Return what the tokens of `reply` say. They end with a stop token unless `is_cut`."""
        said = reply if is_cut else reply[:-1]
        text = self._tokenizer.decode([token for token in said if token not in self._hidden_ids])
        whole = self._tokenizer.decode(said)
        calls = call_texts.calls_in(whole, self._call_tag)
        if calls:
            before_calls = whole.partition(str(self._call_tag))[0]
            said = self._tokenizer.encode(before_calls, add_special_tokens=False)
        message = self._renderer.parse(Example.of_prompt(prompt), said, finished=not is_cut)
        answer = message["content"]
        wanted_calls = row.get("reference_calls")
        if wanted_calls:
            reference = self._reference_text(row)
            if calls and calls == call_texts.calls_in(reference, self._call_tag):
                calls = wanted_calls
            elif self._call_tag is None and whole.strip() == reference.strip():
                # No tag sets this template's calls apart, so only the whole reply can match.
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
