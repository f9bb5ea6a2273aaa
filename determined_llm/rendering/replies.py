"""Detects how a chat template formats a reply: its reasoning tags, and its stop token.

This is done by rendering small sample chats whose contents are marker words (ASKED, THOUGHT and
SAID), so the template needs no `{% generation %}` tags. Example: a template such as Qwen3's renders
a question and a reply with reasoning in these parts:

    <|im_start|>user ASKED<|im_end|> <|im_start|>assistant    the head (ends in the reply's header)
    <think> THOUGHT </think>                                  the reasoning, between its tags
    SAID                                                      the answer
    <|im_end|>                                                the ending, which stops generation
"""

import os
import re
from typing import NamedTuple

import numpy as np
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
# How many of a prompt's last tokens are searched for a tag that opens the reasoning.
_TAG_TOKENS = 16
_TAG = re.compile(r"<[^<>]+>|\[/\w+\]")
# For templates that never write reasoning, but show by a tag that their model does.
_USUAL_TAGS = (("<think>\n", "\n</think>\n\n"), ("<|channel>thought\n", "\n<channel|>"))


class ReasoningTags:
    """The text that a template writes around a reply's reasoning."""

    def __init__(self, before: str, after: str) -> None:
        self.before = before
        """All that stands before the reasoning, with its white space."""
        self.after = after
        """All that stands between the reasoning and the answer."""
        self.opener = before.strip()
        """The tag that begins the reasoning, such as `<think>`."""
        first_tag = _TAG.search(after)
        self.closer = first_tag[0] if first_tag else after.strip()
        """The tag that ends the reasoning, such as `</think>`."""

    def is_open(self, prompt: str) -> bool:
        """Return whether the prompt has begun the reasoning."""
        return prompt.rstrip().endswith(self.opener)

    def is_closed(self, prompt: str) -> bool:
        """Return whether the prompt has ended the reasoning, as it does when thinking is off."""
        return prompt.rstrip().endswith(self.closer)

    def split(self, prompt: str, reply: str, finished: bool) -> tuple[str | None, str]:
        """Return a reply's reasoning, or None if it has none, and all after the closing tag.

        `finished` is false if the reply is truncated or still being generated.
        """
        opened_here = reply.lstrip().startswith(self.opener)
        if not opened_here and not self.is_open(prompt):
            return None, reply
        thought, closer, rest = reply.lstrip().removeprefix(self.opener).partition(self.closer)
        if not closer and finished and not opened_here:  # The model answered without reasoning.
            return None, reply
        return thought, rest

    def drop_reasoning(self, reply: str) -> str:
        """Return the reply without the block of reasoning that it begins with, if it has one."""
        if reply.lstrip().startswith((self.opener, self.closer)) and self.closer in reply:
            return reply.partition(self.closer)[2].lstrip("\n")
        return reply

    def holds(self, reply: str, reasoning: str) -> bool:
        """Return whether the reply has a closing tag, and this reasoning before it."""
        thought, closer, _ = reply.partition(self.closer)
        return bool(closer) and reasoning in thought


class Ending(NamedTuple):
    """How a reply ends."""

    token: str
    """The spelling of the token that stops generation."""
    missing: str = ""
    """What to add to a last reply, if the template does not write the token there."""

    def close(self, reply: str) -> str:
        """Return the reply up to and including its last stop token, which is added if absent."""
        if self.missing:
            return reply + self.missing
        said, found, _ = reply.rpartition(self.token)
        return (said if found else reply.rstrip()) + self.token


class ReplyFormat:
    """What one template writes around a reply, and how to read a generated reply back."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, template: Template) -> None:
        self._tokenizer = tokenizer
        self._template = template
        added_tokens = tokenizer.added_tokens_decoder.values()
        self._added = any_of([token.content for token in added_tokens if token.content.strip()])
        special = {token.content for token in added_tokens if token.special}

        prompt = self._render([QUESTION], to_reply=True)
        plain = self._render([QUESTION, REPLY])
        reasoned = self._render([QUESTION, with_reasoning(REPLY, _THOUGHT)]) or plain
        followed = self._render([QUESTION, REPLY, QUESTION], to_reply=True)

        self.head = _find_head(prompt, plain, reasoned)
        """`QUESTION` as rendered, up to where any reply begins."""
        self.prefill = prompt.removeprefix(self.head) if prompt.startswith(self.head) else ""
        """The start of a reply that the prompt writes for the model, such as an opening tag."""
        self._header = prompt.removeprefix(self._render([QUESTION]))
        self._before_answer = plain.removeprefix(self.head).partition(SAID)[0]
        reasoned_reply = reasoned.removeprefix(self.head)
        self.tags = self._find_tags(reasoned_reply)
        """The tags around reasoning, or None if the model does not reason."""
        self.needs_reasoning_field = _THOUGHT in reasoned and not self._reads_inline_reasoning()
        """Whether `<think>` text in a turn's content must be moved to the keys for reasoning."""

        after_last = plain.partition(SAID)[2]
        after_earlier = followed.partition(SAID)[2].partition(ASKED)[0]
        after_question = prompt.partition(ASKED)[2]
        self.ending = self._find_ending(after_last, after_earlier, after_question)
        """How a reply without tool calls ends."""
        one_call = self._render_with_tools(calling_turn(1))
        two_calls = self._render_with_tools(calling_turn(2))
        self.joins_calls = two_calls.count(CALLED) > one_call.count(CALLED)
        """Whether one turn can hold several tool calls."""
        self.call_ending = self._find_call_ending(one_call, two_calls)
        """How a reply that calls a tool ends."""
        self.stop_tokens = self._find_stop_tokens(after_earlier, reasoned_reply)
        """The spellings of all the tokens at which generation stops."""

        around_reasoning = self.tags.before + self.tags.after if self.tags else ""
        self.markup_without_calls = self._before_answer + around_reasoning + after_last
        """All that the template may write inside a reply that calls no tool."""
        self.header_end = self._find_header_end()
        """The tag before a reply's text, if the template writes that as a message of its own."""
        inside_reply = set(self._added.findall(self._before_answer + around_reasoning))
        self._hidden_ids = set(tokenizer.convert_tokens_to_ids(list(special - inside_reply)))
        self._special_inside_reply = any_of(special & inside_reply)
        # DeepSeek's role markers are added tokens that are not flagged as special.
        role_markers = set(self._added.findall(followed)) - inside_reply
        self.control_tokens = special | role_markers | set(self.stop_tokens)
        """The tokens that are escaped in prompts, so that user text cannot forge a turn."""
        self._turn_openers = self._find_turn_openers(prompt)
        self._question_to_reply = _without_spaces(self.head.partition(ASKED)[2])

    def is_rendered(self, prompt: str) -> bool:
        """Return whether a user's text is already formatted with this chat template.

        Such a text starts with a turn's marker, and contains the header of an assistant reply.
        """
        if not prompt.lstrip().startswith(self._turn_openers) or not self._question_to_reply:
            return False
        return self._question_to_reply in _without_spaces(prompt)

    def read(self, prompt: np.ndarray, reply: list[int], finished: bool) -> tuple[str | None, str]:
        """Decode generated tokens, and return `(reasoning, answer)`. The reasoning may be None.

        `prompt` is the prompt's token ids, which may end with the tag that opens the reasoning.
        `reply` is the generated ids without the stop token. `finished` is true if generation ended
        at a stop token, and false if the reply is truncated or still being generated.
        """
        tags = self.tags
        decode = self._tokenizer.decode
        if tags is None:
            text = decode(reply, skip_special_tokens=True)
            if self._before_answer == " ":  # As in SmolVLM's "Assistant: ", it ends the header.
                text = text.removeprefix(" ")
            return split_generated(text) if text.lstrip().startswith("<think>") else (None, text)
        reply = self._without_header(reply)
        text = decode([token for token in reply if token not in self._hidden_ids])
        thought, answer = tags.split(self.end_of(prompt), text, finished)
        if thought is None:
            return None, self._without_special(text.removeprefix(self._before_answer))
        after_closer = tags.after.partition(tags.closer)[2]
        answer = answer.removeprefix(after_closer).lstrip("\n")
        return self._without_special(thought).strip() or None, self._without_special(answer)

    def raw_answer(self, prompt: np.ndarray, reply: list[int], finished: bool) -> str:
        """Return all that follows a reply's reasoning, special tokens too. See `read`."""
        reply = self._without_header(reply)
        text = self._tokenizer.decode(reply, clean_up_tokenization_spaces=False)
        return self.after_reasoning(self.end_of(prompt), text, finished)

    def end_of(self, prompt: np.ndarray) -> str:
        """Return the text of a prompt's last tokens, which may open or close the reasoning."""
        return str(self._tokenizer.decode(prompt[-_TAG_TOKENS:]))

    def after_reasoning(self, prompt: str, reply: str, finished: bool) -> str:
        """Return the text of a reply without the reasoning that it begins with, if it has any."""
        if self.tags:
            return self.tags.split(prompt, reply, finished)[1]
        return split_generated(reply)[1] if reply.lstrip().startswith("<think>") else reply

    def _without_header(self, reply: list[int]) -> list[int]:
        """After a tool's result, a template may leave the turn's header to the model."""
        header = self._tokenizer(self._header, add_special_tokens=False)["input_ids"]
        return reply[len(header) :] if self.tags and reply[: len(header)] == header else reply

    def _find_header_end(self) -> str | None:
        tokens = self._added.findall(self._before_answer)
        if not tokens or not self._before_answer.endswith(tokens[-1]):
            return None
        return None if self.tags and tokens[-1] == self.tags.closer else tokens[-1]

    def _without_special(self, text: str) -> str:
        return self._special_inside_reply.sub("", text)

    def _render(self, turns: list[Message], *, to_reply: bool = False) -> str:
        return self._template.try_render(self._template.text, turns, to_reply=to_reply)

    def _render_with_tools(self, *after_question: Message) -> str:
        turns = [QUESTION, *after_question]
        return self._template.try_render(self._template.text_for_tools, turns, TOOLS)

    def _find_turn_openers(self, prompt: str) -> tuple[str, ...]:
        """Return the added tokens before a question, or else the headings that stand for them."""
        with_system = self._render([{"role": "system", "content": SAID}, QUESTION])
        before_question = prompt.partition(ASKED)[0]
        before_system = with_system.partition(SAID)[0]
        tokens = self._added.findall(before_question + before_system)
        if tokens:
            return tuple(set(tokens) - set(self.stop_tokens) or tokens)
        headings = (before_question.strip(), before_system.strip())
        return tuple(heading for heading in headings if heading)

    def _find_tags(self, reasoned_reply: str) -> ReasoningTags | None:
        before, thought, rest = reasoned_reply.partition(_THOUGHT)
        after, said, _ = rest.partition(SAID)
        if thought and said and before.strip() and after.strip():
            return ReasoningTags(before, after)
        for before, after in _USUAL_TAGS:
            if before.strip() in self._template.text or after.strip() in self._template.text:
                return ReasoningTags(before, after)
        return None

    def _reads_inline_reasoning(self) -> bool:
        """Return whether the template takes `<think>` text in a content as the turn's reasoning."""
        inline = REPLY | {"content": f"<think>{_THOUGHT}</think>{SAID}"}
        reply = self._render([QUESTION, inline]).removeprefix(self.head)
        return bool(self.tags and self.tags.closer == "</think>" and reply.count("</think>") == 1)

    def _find_ending(self, after_last: str, after_earlier: str, after_question: str) -> Ending:
        """Return how a reply without tool calls ends.

        The arguments are what the template writes after a final reply, after a reply that another
        turn follows, and after a final question.
        """
        written = self._added.findall(after_last)
        if not written:
            return self._next_turns_opener(after_last, after_earlier) or self._end_of_text()
        always_written = self._added.findall(_shared_start(after_last, after_earlier))
        # Some templates always open one more turn.
        if not always_written or after_last.endswith(after_question):
            return Ending(written[0])
        eos = self._tokenizer.eos_token
        return Ending(eos if eos in always_written else always_written[-1])

    def _end_of_text(self) -> Ending:
        return Ending(self._tokenizer.eos_token, missing=self._tokenizer.eos_token)

    def _next_turns_opener(self, last: str, followed: str) -> Ending | None:
        """GLM has no end token. It stops by writing the marker of the next turn's role.

        `last` ends with a last reply, and `followed` is the same text with another turn after it.
        """
        opening = followed.removeprefix(last)
        found = self._added.search(opening)
        if not followed.startswith(last) or not found or opening[: found.start()].strip():
            return None
        return Ending(found[0], missing=opening[: found.end()])

    def _find_call_ending(self, one_call: str, two_calls: str) -> Ending:
        """Return how a tool-calling reply ends, given sample chats with one and two tool calls."""
        if self.ending == self._end_of_text():
            return self.ending
        if self.ending.missing:
            answered = self._render_with_tools(calling_turn(1), {"role": "tool", "content": ASKED})
            return self._next_turns_opener(one_call, answered) or self.ending
        after_call = (two_calls or one_call).rpartition(CALLED)[2].rstrip()
        written = self._added.findall(after_call)
        if self.ending.token in written or not written or not after_call.endswith(written[-1]):
            return self.ending
        return Ending(written[-1])

    def _find_stop_tokens(self, after_earlier: str, reasoned_reply: str) -> list[str]:
        stops = [self.ending.token, self.call_ending.token]
        # OLMo ends earlier replies with a token of their own. So does gpt-oss, but its token
        # also ends the reasoning, and so must not stop generation.
        earlier_end = self._added.match(after_earlier)
        if earlier_end and earlier_end[0] not in reasoned_reply:
            stops.append(earlier_end[0])
        return list(dict.fromkeys(stops))


def _find_head(prompt: str, plain: str, reasoned: str) -> str:
    """Return what a prompt shares with a plain and a reasoned reply to it, as whole tags."""
    before, asked, header = _shared_start(prompt, plain, reasoned).partition(ASKED)
    # The common prefix may end inside a tag or inside the reasoning, so trim those off.
    head = before + asked + re.sub(r"</?think>.*|<[^<>]*$", "", header, flags=re.DOTALL)
    before_answer = plain[len(head) :].partition(SAID)[0]
    prefill = prompt[len(head) :]
    if not asked or (prefill != before_answer and prefill.endswith(before_answer)):
        # The template writes a question differently when it is the last turn.
        return head + before_answer
    return head


def _shared_start(*texts: str) -> str:
    return os.path.commonprefix(texts)  # noqa: RUF071 - text, not paths


def _without_spaces(text: str) -> str:
    return "".join(text.split())
