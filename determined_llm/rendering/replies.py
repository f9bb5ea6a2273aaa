"""How a chat template writes a reply: what surrounds its reasoning, and which token ends it.

All of it is found by rendering small conversations, so no template needs generation markers.
"""

import dataclasses
import os
import re
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from determined_llm.rendering.messages import Message, split_generated, with_reasoning
from determined_llm.rendering.special_tokens import any_of
from determined_llm.rendering.templates import (
    ASKED,
    CALLED,
    QUESTION,
    REPLY,
    SAID,
    TOOLS,
    Template,
    calling_turn,
)

_THOUGHT = "detllmThought"
_TAG = re.compile(r"<[^<>]+>|\[/\w+\]")
# For templates that never write reasoning, but show by a tag that their model does.
_USUAL_TAGS = (("<think>\n", "\n</think>\n\n"), ("<|channel>thought\n", "\n<channel|>"))


@dataclasses.dataclass
class ReasoningTags:
    before: str
    after: str
    """All that stands between the reasoning and the answer."""

    def __post_init__(self) -> None:
        self.opener = self.before.strip()
        first_tag = _TAG.search(self.after)
        self.closer = first_tag[0] if first_tag else self.after.strip()

    def is_open(self, prompt: str) -> bool:
        """Whether the prompt has begun the reasoning."""
        return prompt.rstrip().endswith(self.opener)

    def is_closed(self, prompt: str) -> bool:
        """Whether the prompt has ended the reasoning, as it does when thinking is off."""
        return prompt.rstrip().endswith(self.closer)

    def drop_reasoning(self, reply: str) -> str:
        if reply.lstrip().startswith((self.opener, self.closer)) and self.closer in reply:
            return reply.partition(self.closer)[2].lstrip("\n")
        return reply

    def holds(self, reply: str, reasoning: str) -> bool:
        thought, closer, _ = reply.partition(self.closer)
        return bool(closer) and reasoning in thought


class Ending(NamedTuple):
    token: str
    missing: str = ""
    """What to add to a last reply, if the template does not write the token there."""

    def close(self, reply: str) -> str:
        """Return the reply up to and including the token."""
        if self.missing:
            return reply + self.missing
        said, found, _ = reply.rpartition(self.token)
        return (said if found else reply.rstrip()) + self.token


class ReplyFormat:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, template: Template) -> None:
        self._tokenizer, self._template = tokenizer, template
        added = {t.content: t.special for t in tokenizer.added_tokens_decoder.values()}
        self._added = any_of([token for token in added if token.strip()])
        self._special = {token for token, is_special in added.items() if is_special}

        prompt = self._render([QUESTION], to_reply=True)
        plain = self._render([QUESTION, REPLY])
        reasoned = self._render([QUESTION, with_reasoning(REPLY, _THOUGHT)]) or plain
        followed = self._render([QUESTION, REPLY, QUESTION], to_reply=True)
        self.head = _find_head(prompt, plain, reasoned)
        """`QUESTION` rendered, up to where any reply begins."""
        self.prefill = prompt.removeprefix(self.head) if prompt.startswith(self.head) else ""
        self._header = prompt.removeprefix(self._render([QUESTION]))
        self._lead = plain.removeprefix(self.head).partition(SAID)[0]
        self.tags = self._find_tags(reasoned.removeprefix(self.head))
        self.wants_reasoning_apart = _THOUGHT in reasoned and not self._reads_inline_reasoning()

        last, between = plain.partition(SAID)[2], followed.partition(SAID)[2].partition(ASKED)[0]
        self.ending = self._find_ending(last, between, prompt.partition(ASKED)[2])
        self.call_ending, self.joins_calls = self._find_call_ending()
        stops = [self.ending.token, self.call_ending.token]
        # OLMo ends earlier replies with a token of their own. So does gpt-oss, but its token
        # also ends the reasoning, and so must not stop generation.
        earlier = self._added.match(between)
        if earlier and earlier[0] not in reasoned.removeprefix(self.head):
            stops.append(earlier[0])
        self.stop_tokens = list(dict.fromkeys(stops))

        tags = self.tags.before + self.tags.after if self.tags else ""
        self._structure = set(self._added.findall(self._lead + tags))
        self._hidden = set(tokenizer.convert_tokens_to_ids(list(self._special - self._structure)))
        # DeepSeek's role markers are added tokens that are not flagged as special.
        role_markers = set(self._added.findall(followed)) - self._structure
        self.control_tokens = self._special | role_markers | set(stops)
        self._turn_openers = self._find_turn_openers(prompt)
        self._after_question = "".join(self.head.partition(ASKED)[2].split())

    def is_rendered(self, prompt: str) -> bool:
        """Whether a text opens with a turn's marker, and goes on to where a reply begins."""
        if not prompt.lstrip().startswith(self._turn_openers) or not self._after_question:
            return False
        return self._after_question in "".join(prompt.split())

    def _find_turn_openers(self, prompt: str) -> tuple[str, ...]:
        """The special tokens before a question, or else the headings that stand for them."""
        with_system = self._render([{"role": "system", "content": SAID}, QUESTION])
        before = prompt.partition(ASKED)[0]
        if tokens := self._added.findall(before + with_system.partition(SAID)[0]):
            return tuple(set(tokens) - set(self.stop_tokens) or tokens)
        headings = (before.strip(), with_system.partition(SAID)[0].strip())
        return tuple(filter(None, headings))

    def _render(self, turns: list[Message], to_reply: bool = False) -> str:
        return self._template.try_render(self._template.text, turns, to_reply=to_reply)

    def _find_tags(self, reasoned: str) -> ReasoningTags | None:
        before, thought, rest = reasoned.partition(_THOUGHT)
        after, said, _ = rest.partition(SAID)
        if thought and said and before.strip() and after.strip():
            return ReasoningTags(before, after)
        for before, after in _USUAL_TAGS:
            if before.strip() in self._template.text or after.strip() in self._template.text:
                return ReasoningTags(before, after)
        return None

    def _reads_inline_reasoning(self) -> bool:
        inline = REPLY | {"content": f"<think>{_THOUGHT}</think>{SAID}"}
        reply = self._render([QUESTION, inline]).removeprefix(self.head)
        return bool(self.tags and self.tags.closer == "</think>" and reply.count("</think>") == 1)

    def _find_ending(self, last: str, between: str, header: str) -> Ending:
        """`last` follows a last reply, `between` an earlier one, and `header` a question."""
        if not (written := self._added.findall(last)):
            return self._next_turns_opener(last, between) or self._end_of_text()
        always = self._added.findall(_shared_start(last, between))
        if not always or last.endswith(header):  # Some templates always open one more turn.
            return Ending(written[0])
        eos = self._tokenizer.eos_token
        return Ending(eos if eos in always else always[-1])

    def _end_of_text(self) -> Ending:
        return Ending(self._tokenizer.eos_token, missing=self._tokenizer.eos_token)

    def _next_turns_opener(self, last: str, followed: str) -> Ending | None:
        """GLM has no end token. It stops by writing the marker of the next turn's role."""
        opening = followed.removeprefix(last)
        found = self._added.search(opening)
        if not followed.startswith(last) or not found or opening[: found.start()].strip():
            return None
        return Ending(found[0], missing=opening[: found.end()])

    def _find_call_ending(self) -> tuple[Ending, bool]:
        """Also return whether one turn can hold several calls."""

        def render(*turns: Message) -> str:
            text = self._template.text_for_tools
            return self._template.try_render(text, [QUESTION, *turns], TOOLS)

        one, two = render(calling_turn(1)), render(calling_turn(2))
        joins_calls = two.count(CALLED) > one.count(CALLED)
        if self.ending == self._end_of_text():
            return self.ending, joins_calls
        if self.ending.missing:
            answered = render(calling_turn(1), {"role": "tool", "content": ASKED})
            return self._next_turns_opener(one, answered) or self.ending, joins_calls
        tail = (two or one).rpartition(CALLED)[2].rstrip()
        written = self._added.findall(tail)
        if self.ending.token in written or not written or not tail.endswith(written[-1]):
            return self.ending, joins_calls
        return Ending(written[-1]), joins_calls

    def read(self, prompt: list[int], reply: list[int], finished: bool) -> tuple[str | None, str]:
        """Split generated tokens, without the one that stopped them, into reasoning and answer."""
        tags, decode = self.tags, self._tokenizer.decode
        if tags is None:
            text = decode(reply, skip_special_tokens=True)
            return split_generated(text) if text.lstrip().startswith("<think>") else (None, text)
        # After a tool's result, a template may leave the turn's header to the model.
        header = self._tokenizer(self._header, add_special_tokens=False)["input_ids"]
        reply = reply[len(header) :] if reply[: len(header)] == header else reply
        text = decode([token for token in reply if token not in self._hidden])
        opened_here = text.lstrip().startswith(tags.opener)
        if not opened_here and not tags.is_open(decode(prompt[-16:])):
            return None, self._without_special(text.removeprefix(self._lead))
        thought, closer, answer = text.lstrip().removeprefix(tags.opener).partition(tags.closer)
        if not closer and finished and not opened_here:  # The model answered without reasoning.
            return None, self._without_special(text)
        answer = answer.removeprefix(tags.after.partition(tags.closer)[2]).lstrip("\n")
        return self._without_special(thought).strip() or None, self._without_special(answer)

    def _without_special(self, text: str) -> str:
        return any_of(self._special & self._structure).sub("", text)


def _find_head(prompt: str, plain: str, reasoned: str) -> str:
    before, asked, header = _shared_start(prompt, plain, reasoned).partition(ASKED)
    # The texts may part inside a tag, or only inside the reasoning.
    head = before + asked + re.sub(r"</?think>.*|<[^<>]*$", "", header, flags=re.DOTALL)
    lead, prefill = plain[len(head) :].partition(SAID)[0], prompt[len(head) :]
    if not asked or (prefill != lead and prefill.endswith(lead)):
        return head + lead  # The template writes a question differently when it is the last turn.
    return head


def _shared_start(*texts: str) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071 - text, not paths
