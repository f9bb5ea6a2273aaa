"""Renders a conversation as text, and marks the character spans on which the loss is computed.

Each reply (assistant turn) is trained exactly as the model would generate it: it follows the prompt
that inference would give, and ends with a stop token. Replies share one sequence if the chat
template allows it. If the template rewrites earlier turns, for example by dropping their reasoning,
a reply gets a sequence of its own.

A *remark* is a short key, such as "lost_reasoning", for something to report to the user. To *quote*
a special token is to escape it, so that it is tokenized as ordinary text.
"""

import collections
import contextlib
import json
from collections.abc import Callable, Iterator
from typing import NamedTuple

from determined_llm.rendering.messages import (
    REASONING_KEYS,
    Message,
    as_text,
    check_characters,
    pictures_in,
    split_reasoning,
    with_reasoning,
)
from determined_llm.rendering.picture_templates import parts_as_text
from determined_llm.rendering.pictures import MARKER
from determined_llm.rendering.placeholders import Placeholders
from determined_llm.rendering.records import Chat, MarkedChat, MarkedText
from determined_llm.rendering.replies import ReplyFormat
from determined_llm.rendering.special_tokens import Quoter
from determined_llm.rendering.templates import QUESTION, SAID, TEMPLATE_ERRORS, Template
from determined_llm.utils.errors import UserError, first_line


class PromptedReply(NamedTuple):
    """The text of one assistant's turn, and the text of the prompt that leads to it."""

    prompt: str
    text: str
    follows_inference: bool = True
    """False if inference turns thinking off by default, but this reply is learned with it on."""


class ConversationWriter:
    """The part of a `Renderer` that works on text. `where` is a row's place, for error messages."""

    def __init__(
        self,
        template: Template,
        reply_format: ReplyFormat,
        quoter: Quoter,
        placeholders: Placeholders,
    ) -> None:
        self._template = template
        self._format = reply_format
        self._quoter = quoter
        self._placeholders = placeholders

    def jinja(self, *, with_tools: bool, with_pictures: bool) -> str:
        """Return the Jinja text for chats that may have tools, pictures or both."""
        text = self._template.text_for_tools if with_tools else self._template.text
        if with_pictures and not self._template.writes_pictures:
            return parts_as_text(self._placeholders.processor.token_with_tags) + text
        return text

    def write(self, chat: Chat, where: str, *, to_reply: bool) -> str:
        """Render the chat as one text. With `to_reply`, append the generation prompt."""
        with _naming_row(where):
            chat, _ = self._normalize(chat, where)
            text = self._render(chat, chat.messages, to_reply=to_reply)
        check_characters(text, where)
        return text

    def sample_reply(self, answer: str) -> PromptedReply:
        """Return how the model should write this answer to a made-up question."""
        chat = Chat([QUESTION, {"role": "assistant", "content": answer}])
        return self._reply_at(chat, 1, whole=self._render(chat, chat.messages))

    def continuation(self, chat: Chat, sampled: str, where: str) -> tuple[str, int] | None:
        """Return the chat's prompt, and where the chat's last reply ends in that text.

        `sampled` is the text that the model wrote for that reply. Return None if the template has
        rewritten the reply or its prompt, now that other turns follow. A reply that calls tools
        need not be spelled as the template spells it, since its calls were read as values.
        """
        with _naming_row(where):
            chat, _ = self._normalize(chat, where)
            turns = chat.messages
            index = max(n for n, turn in enumerate(turns) if turn["role"] == "assistant")
            whole = self._render(chat, turns, to_reply=True)
            prompt = self._render(chat, turns[:index], to_reply=True)
            spellings = [sampled]
            if turns[index].get("tool_calls") and not whole.startswith(prompt + sampled):
                spellings = self._spellings_of_calls(chat, index, sampled)
        check_characters(whole, where)
        for spelling in spellings:
            if whole.startswith(prompt + spelling):
                return whole, len(prompt + spelling)
        return None

    def _spellings_of_calls(self, chat: Chat, index: int, sampled: str) -> list[str]:
        """Return the template's texts for the reply at `index` that stop as `sampled` does."""
        stops = tuple(stop for stop in self._format.stop_tokens if sampled.endswith(stop))
        reply = self._reply_at(chat, index, whole=self._render(chat, chat.messages))
        spellings = self._spellings(reply, chat.messages[index])
        return [spelling for spelling in spellings if spelling.endswith(stops)]

    def mark(self, chat: Chat, where: str, shorten: Callable[[str], str] | None) -> MarkedChat:
        """Return the chat's training texts with their reply spans, and the remarks about the chat.

        There is at least one text. It has no spans if the chat has no reply to train on.

        `shorten`, if given, truncates a huge text to a prefix that is already too long to train on.
        Processing stops at the first reply that begins after that prefix, since each further reply
        would need its own copy of all the text before it.
        """
        with _naming_row(where):
            chat, remarks = self._normalize(chat, where)
            whole = self._render(chat, chat.messages)
            kept_prefix = shorten(whole) if shorten else whole
            replies = {}
            for index, turn in enumerate(chat.messages):
                if index > 0 and _is_learned(turn, where):  # No prompt leads to a first turn.
                    replies[index] = self._reply_at(chat, index, whole)
                    if len(kept_prefix) < min(len(replies[index].prompt), len(whole)):
                        break
            if len(kept_prefix) == len(whole):
                remarks |= self._find_dropped_parts(chat, whole, replies, where)
        sequences = self._place_replies(chat, whole, replies)
        for reply in replies.values():
            if not reply.follows_inference:
                remarks.add("thinking_off")
            if sum(reply.text.count(stop) for stop in self._format.stop_tokens) > 1:
                remarks.add("stops_early")
        if len(sequences) > 1:
            remarks.add("split")
        pictures = tuple(chat.pictures)
        return MarkedChat([each._replace(pictures=pictures) for each in sequences], remarks)

    def _render(self, chat: Chat, turns: list[Message], *, to_reply: bool = False) -> str:
        """Render some turns with the tools of `chat`, and with the template that it needs."""
        pictures = pictures_in(turns)
        jinja = self.jinja(with_tools=chat.uses_tools, with_pictures=bool(pictures))
        text = Quoter.restore(self._template.render(jinja, turns, chat.tools, to_reply=to_reply))
        return self._placeholders.expand(text, pictures) if pictures else text

    def _normalize(self, chat: Chat, where: str) -> tuple[Chat, set[str]]:
        """Give reasoning and calls the form that the template reads, and quote special tokens.

        Return the new chat, and the remarks about it.
        """
        self._placeholders.check(chat.pictures, where)
        turns: list[Message] = []
        for turn in chat.messages:
            if turn["role"] == "assistant":
                turn = self._normalize_reasoning(turn, where)
            elif turn["role"] == "user" and self._format.is_rendered(turn["content"]):
                raise UserError(
                    f"{where}: the prompt is in the chat template's form already, and would be "
                    "wrapped in it again. Give the plain prompt or its turns. To continue the "
                    "text as it stands, make it a `text` row."
                )
            if turns and self._format.joins_calls and _only_adds_calls(turns[-1], turn):
                calls = turns[-1]["tool_calls"] + turn["tool_calls"]
                turns[-1] = turns[-1] | {"tool_calls": calls}
            else:
                turns.append(turn)
        unquoted = Chat(turns, chat.tools)
        quote = self._quoter.quote
        quoted_turns = [turn if turn["role"] == "assistant" else quote(turn) for turn in turns]
        quoted = Chat(quoted_turns, quote(chat.tools))
        if quoted == unquoted:
            return self._with_picture_tokens_quoted(quoted), set()
        if self._template.parses_special_tokens:
            return self._with_picture_tokens_quoted(unquoted), {"special_parsed"}
        return self._with_picture_tokens_quoted(quoted), {"special_as_text"}

    def _with_picture_tokens_quoted(self, chat: Chat) -> Chat:
        """A picture's token is text in any turn, since the model would look for its features."""
        if not self._placeholders.tokens:
            return chat
        return Chat(self._placeholders.quote(chat.messages), self._placeholders.quote(chat.tools))

    def _normalize_reasoning(self, turn: Message, where: str) -> Message:
        for key in REASONING_KEYS:
            reasoning = as_text(turn.get(key), f"{where}, `{key}`")
            if reasoning:
                return with_reasoning(turn, reasoning)
        return _with_reasoning_extracted(turn) if self._format.needs_reasoning_field else turn

    def _reply_at(self, chat: Chat, index: int, whole: str) -> PromptedReply:
        """Return the prompt that inference gives for a turn, and what the model should write.

        `whole` is the rendered chat, which saves rendering it again for its last turn.
        """
        turns = chat.messages
        turn = turns[index]
        prompt = self._render(chat, turns[:index], to_reply=True)
        is_last = index == len(turns) - 1
        through_reply = whole if is_last else self._render(chat, turns[: index + 1])
        reply = PromptedReply(prompt, through_reply[len(prompt) :])
        if not through_reply.startswith(prompt) or not self._has_reasoning_in_place(reply, turn):
            reply = self._compose(prompt, turn)
        ending = self._format.call_ending if turn.get("tool_calls") else self._format.ending
        return reply._replace(text=ending.close(reply.text))

    def _has_reasoning_in_place(self, reply: PromptedReply, turn: Message) -> bool:
        """Return whether the reply holds the turn's reasoning, and closes any that was opened."""
        tags = self._format.tags
        reasoning = _reasoning_of(_with_reasoning_extracted(turn))
        if tags is None or not (reasoning or tags.is_open(reply.prompt)):
            return True
        return not tags.is_closed(reply.prompt) and tags.holds(reply.text, reasoning)

    def _compose(self, prompt: str, turn: Message) -> PromptedReply:
        """Render the reply apart from its history, and fit its reasoning to the prompt's end."""
        tags = self._format.tags
        if tags:
            turn = _with_reasoning_extracted(turn)
        alone = Chat([QUESTION, turn])
        text = self._render(alone, alone.messages)
        if not text.startswith(self._format.head):
            raise ValueError("it writes this reply without the header that its other replies have")
        text = text.removeprefix(self._format.head)
        if tags is None:
            return PromptedReply(prompt, text)

        reasoning = _reasoning_of(turn)
        is_open = tags.is_open(prompt)
        is_closed = tags.is_closed(prompt)
        # The prompt has thinking turned off. Drop the reasoning if the job set template arguments.
        # If thinking is only off by default, a reply that has reasoning keeps it.
        if is_closed and (not reasoning or self._template.has_arguments):
            return PromptedReply(prompt, tags.drop_reasoning(text))
        is_written = text.lstrip().startswith(tags.opener) and tags.holds(text, reasoning)
        if (reasoning or is_open) and not is_written:
            text = tags.before + reasoning + tags.after + tags.drop_reasoning(text)
        if is_closed:
            reopened = prompt.removesuffix(self._format.prefill)
            return PromptedReply(reopened, text, follows_inference=False)
        if is_open:
            spaces = prompt.rpartition(tags.opener)[2]
            text = text.lstrip().removeprefix(tags.opener).removeprefix(spaces)
        return PromptedReply(prompt, text)

    def _place_replies(
        self, chat: Chat, whole: str, replies: dict[int, PromptedReply]
    ) -> list[MarkedText]:
        """Place each reply in the longest sequence that holds it after its own prompt.

        `replies` is keyed by the turn's index. The last one comes first, as its text is longest.
        """
        sequences: list[MarkedText] = []
        for index, reply in reversed(replies.items()):
            spellings = self._spellings(reply, chat.messages[index])
            candidates = [sequence.text for sequence in sequences] or [whole]
            text, spelling = _find_reply(reply, spellings, candidates)
            sequence = next((each for each in sequences if each.text is text), None)
            if sequence is None:
                sequence = MarkedText(text, [])
                sequences.append(sequence)
            start = len(reply.prompt)
            sequence.spans.insert(0, (start, start + len(spelling)))
        return sequences[::-1] or [MarkedText(whole, [])]

    def _spellings(self, reply: PromptedReply, turn: Message) -> list[str]:
        """Return the texts that count as this reply.

        As an earlier turn, a reply may lose an empty reasoning block, or stop another way.
        """
        tags = self._format.tags
        stops = self._format.stop_tokens
        texts = [reply.text]
        has_reasoning = bool(_reasoning_of(_with_reasoning_extracted(turn)))
        if tags and not tags.is_open(reply.prompt) and not has_reasoning:
            texts.append(tags.drop_reasoning(reply.text))
        written_stop = next(stop for stop in stops if reply.text.endswith(stop))
        spellings = []
        for text in texts:
            spellings += [text.removesuffix(written_stop) + stop for stop in stops]
        return spellings

    def _find_dropped_parts(
        self, chat: Chat, whole: str, replies: dict[int, PromptedReply], where: str
    ) -> set[str]:
        """Return remarks on what the template left out of replies and of tools' results.

        A prompt or a system turn that it left out is refused.
        """
        everything = "".join([whole, *(reply.prompt for reply in replies.values())])
        dropped = set()
        for index, turn in enumerate(chat.messages):
            if index in replies:
                dropped |= _dropped_parts(turn, replies[index].text)
            elif turn["role"] in ("assistant", "tool"):
                # Inference leaves out the reasoning of earlier turns too.
                dropped |= _dropped_parts(turn, everything) - {"lost_reasoning"}
            elif not all(text in everything for text in _texts_of(turn)):
                self._refuse_if_dropped(chat, index, where)
        return dropped

    def _refuse_if_dropped(self, chat: Chat, index: int, where: str) -> None:
        """Raise `UserError` if the template omits the turn at `index`.

        The turn's text may be absent merely because the template escapes or edits it. So the chat
        is rendered again with a marker word as the turn's content.
        """
        turns = list(chat.messages)
        role = turns[index]["role"]
        turns[index] = {"role": role, "content": SAID}
        if SAID not in self._render(chat, turns):
            raise UserError(
                f"{where}: the chat template leaves out the {role} turn. "
                "Remove the turn, or set `data.chat_template`."
            )


@contextlib.contextmanager
def _naming_row(where: str) -> Iterator[None]:
    """Turn an error that the template raises into one that names the row."""
    try:
        yield
    except TEMPLATE_ERRORS as error:
        if isinstance(error, UserError):
            raise
        raise UserError(
            f"{where}: the chat template refuses this conversation ({first_line(error)}). "
            "Correct the row, or set `data.chat_template`."
        ) from None


def _find_reply(reply: PromptedReply, spellings: list[str], texts: list[str]) -> tuple[str, str]:
    """Return the first text that has the reply right after its prompt, and its spelling there.

    If no text has, return a new one that is only the prompt and the reply.
    """
    for text in texts:
        if not text.startswith(reply.prompt):
            continue
        for spelling in spellings:
            if text.startswith(spelling, len(reply.prompt)):
                return text, spelling
    return reply.prompt + reply.text, reply.text


def _is_learned(turn: Message, where: str) -> bool:
    if turn["role"] != "assistant" or turn.get("weight") == 0 or turn.get("train") is False:
        return False
    if "train" in turn:  # Reading the row has removed a `train` that is plainly true.
        raise UserError(
            f"{where}: a reply is marked to be learned only in part, and a turn is learned whole "
            "or not at all. Mark it with `train: true` or `train: false` alone, or give the row "
            "as `input_ids` and `labels`."
        )
    return bool(turn["content"].strip() or turn.get("tool_calls") or _reasoning_of(turn))


def _reasoning_of(turn: Message) -> str:
    return str(turn.get("reasoning_content", "")).strip()


def _with_reasoning_extracted(turn: Message) -> Message:
    """Move reasoning that stands in the content between `<think>` tags to its own keys."""
    reasoning, answer = split_reasoning(turn["content"])
    if answer == turn["content"] or _reasoning_of(turn):
        return turn
    turn = turn | {"content": answer}
    return with_reasoning(turn, reasoning) if reasoning else turn


def _only_adds_calls(earlier: Message, turn: Message) -> bool:
    """Return whether `turn` only adds tool calls to those of `earlier`, so the two can merge.

    ShareGPT writes parallel tool calls as one turn each.
    """
    both_call = earlier.get("tool_calls") and turn.get("tool_calls")
    says_more = turn["content"].strip() or _reasoning_of(turn)
    marked_alike = all(earlier.get(key) == turn.get(key) for key in ("weight", "train"))
    return bool(both_call and marked_alike and not says_more)


def _texts_of(turn: Message) -> list[str]:
    """Return the texts between a turn's pictures, without the white space around them."""
    return [text.strip() for text in turn["content"].split(MARKER)]


def _dropped_parts(turn: Message, rendered: str) -> set[str]:
    """Return a remark for each part of a turn that the rendered text lacks."""
    if turn["role"] == "assistant":
        turn = _with_reasoning_extracted(turn)
    dropped = set()
    if not all(_appears_in(text, rendered) for text in _texts_of(turn)):
        dropped.add("lost_text")
    if not _appears_in(_reasoning_of(turn), rendered):
        dropped.add("lost_reasoning")
    calls = collections.Counter(call["function"]["name"] for call in turn.get("tool_calls", []))
    if any(rendered.count(str(name)) < count for name, count in calls.items()):
        dropped.add("lost_calls")
    return dropped


def _appears_in(text: str, rendered: str) -> bool:
    """Return whether the text is there as it stands, or escaped as in a JSON string."""
    if text in rendered:
        return True
    escaped = (json.dumps(text, ensure_ascii=only_ascii)[1:-1] for only_ascii in (False, True))
    return any(form in rendered for form in escaped)
