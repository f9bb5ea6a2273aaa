"""Reads a prompt's and an answer's tokens back, as what the model saw and what it wrote."""

from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from determined_llm.inference.cases import Calls
from determined_llm.rendering.chat import ChatFormat
from determined_llm.rendering.records import Chat
from determined_llm.rendering.templates import QUESTION, TOOLS, default_system
from determined_llm.training import call_texts
from determined_llm.training.rollouts.rewards import StoredRow


class Written(NamedTuple):
    text: str
    """All of it, with the tags of its reasoning, and without the token that ended it."""
    answer: str
    """What stands between its reasoning and its calls."""
    calls: Calls


class Transcriber:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, system: str | None) -> None:
        """`system` is the job's `data.system`."""
        self._tokenizer, self._chat = tokenizer, ChatFormat(tokenizer, None)
        self._system, self._saved_system = system, default_system(self._chat.template)
        self._call_tag = call_texts.opening_tag(self._chat)
        tags = self._chat.reply_format.tags
        around_reasoning = tags.before + tags.after if tags else ""
        self._hidden = {
            number
            for number, token in tokenizer.added_tokens_decoder.items()
            if token.special and token.content not in around_reasoning
        }

    def system_of(self, prompt: list[int]) -> str | None:
        """Return the system turn that the template put before a row that has none."""
        if self._system or not self._saved_system:
            return self._system
        # The saved one may come from the rows themselves, and then others were not given it.
        is_shown = self._saved_system.strip() in self._tokenizer.decode(prompt)
        return self._saved_system if is_shown else None

    def read(self, row: StoredRow, prompt: list[int], reply: list[int], is_cut: bool) -> Written:
        said = reply if is_cut else reply[:-1]
        text = self._tokenizer.decode([token for token in said if token not in self._hidden])
        whole = self._tokenizer.decode(said)
        calls = call_texts.calls_in(whole, self._call_tag)
        if calls:
            before_calls = whole.partition(str(self._call_tag))[0]
            said = self._tokenizer.encode(before_calls, add_special_tokens=False)
        answer = self._chat.reply_format.read(prompt, said, finished=not is_cut)[1]
        if wanted := row.get("reference_calls"):
            rendered = self._reference_text(row)
            if calls and calls == call_texts.calls_in(rendered, self._call_tag):
                calls = wanted
            elif self._call_tag is None and whole.strip() == rendered.strip():
                answer, calls = row["reference"] or "", wanted  # No tag sets its calls apart.
        return Written(text, answer, calls)

    def _reference_text(self, row: StoredRow) -> str:
        """Return the row's own reply as the template writes it, without its end token."""
        reply = {"role": "assistant", "content": row["reference"] or ""}
        chat = Chat([QUESTION, reply | {"tool_calls": row["reference_calls"]}], TOOLS)
        text, spans = self._chat.render(chat, row["where"], shorten=str).sequences[-1]
        start, end = spans[-1]
        stop = next(stop for stop in self._chat.stop_tokens if text[:end].endswith(stop))
        return text[start : end - len(stop)]
