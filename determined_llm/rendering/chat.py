"""Renders a conversation so that each reply is learned as the model would generate it.

A reply follows the very prompt that inference gives, and ends with a token that stops generation.
Replies share one sequence where the template allows it. Where it rewrites earlier turns, as by
dropping their reasoning, a reply gets a sequence of its own.
"""

import collections
import contextlib
import functools
import json
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from determined_llm.rendering.messages import REASONING_KEYS, Message, as_text, split_reasoning
from determined_llm.rendering.records import Chat
from determined_llm.rendering.replies import ReplyFormat, with_reasoning
from determined_llm.rendering.special_tokens import QUOTE, Quoter
from determined_llm.rendering.templates import QUESTION, SAID, TEMPLATE_ERRORS, Template
from determined_llm.utils.errors import UserError, first_line

Span = tuple[int, int]


class Sequence(NamedTuple):
    text: str
    spans: list[Span]
    """The parts of the text that are learned."""


class Rendering(NamedTuple):
    sequences: list[Sequence]
    remarks: set[str]
    """What the row's owner should know, as keys of the tables in `summary`."""


class _Reply(NamedTuple):
    prompt: str
    text: str
    follows_inference: bool = True


def uses_tools(chat: Chat) -> bool:
    return bool(chat.tools) or any(
        m.get("tool_calls") or m["role"] == "tool" for m in chat.messages
    )


class ChatFormat:
    """`section` names the part of the job that the two settings before it come from."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        given: str | None,
        arguments: Mapping[str, object] | None = None,
        special_tokens: str | None = None,
        section: str = "data",
        system: str | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._template = Template(
            tokenizer, given, arguments or {}, special_tokens, section, system
        )
        self.template = self._template.text
        self.template_for_tools = self._template.text_for_tools
        self.reply_format = ReplyFormat(tokenizer, self._template)
        self.stop_tokens = self.reply_format.stop_tokens
        self.quoter = Quoter(tokenizer, self.reply_format.control_tokens)

    def template_changes(self, with_tools: bool) -> list[str]:
        return self._template.changes + (self._template.changes_for_tools if with_tools else [])

    def encode_prompt(self, chat: Chat, where: str) -> list[int]:
        """Return the tokens up to where the assistant's next reply begins."""
        return self.encode_whole(chat, where, to_reply=True)

    def encode_whole(self, chat: Chat, where: str, to_reply: bool = False) -> list[int]:
        with naming_row(where):
            chat, _ = self._normalize(chat, where)
            text = self._render(chat, chat.messages, to_reply=to_reply)
        check_characters(text, where)
        if QUOTE in text:
            return list(self.quoter.backend.encode(text, add_special_tokens=False).ids)
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def encode_reply(self, answer: str) -> list[int]:
        """Return the tokens that training would teach for this answer, with its end."""
        return self._encode_after(*self._reply_with(answer)[:2])

    @functools.cached_property
    def answer_opening(self) -> list[int]:
        """The tokens between a prompt and an answer that has no reasoning. Often there are none."""
        prompt, text, _ = self._reply_with(SAID)
        opening = text.partition(SAID)[0]
        return self._encode_after(prompt, opening) if opening.strip() else []

    def _reply_with(self, answer: str) -> _Reply:
        chat = Chat([QUESTION, {"role": "assistant", "content": answer}])
        return self._generate(chat, 1, self._render(chat, chat.messages))

    def _encode_after(self, prompt: str, text: str) -> list[int]:
        """In its place, since some tokenizers put a space before a text of its own."""
        encode = functools.partial(self._tokenizer.encode, add_special_tokens=False)
        before, whole = encode(prompt), encode(prompt + text)
        return list(whole[len(before) :] if whole[: len(before)] == before else encode(text))

    def render(self, chat: Chat, where: str, shorten: Callable[[str], str]) -> Rendering:
        """Return at least one sequence. It has no spans if the row has no reply to learn.

        `shorten` cuts a huge text to an opening that is overlong already. Replies beyond that are
        not looked at, since each would hold a copy of all the text before it.
        """
        with naming_row(where):
            chat, remarks = self._normalize(chat, where)
            whole = self._render(chat, chat.messages)
            opening = shorten(whole)
            replies = {}
            for index, turn in enumerate(chat.messages):
                if index > 0 and _is_learned(turn, where):  # No prompt leads to a first turn.
                    replies[index] = self._generate(chat, index, whole)
                    if len(opening) < min(len(replies[index].prompt), len(whole)):
                        break
            if len(opening) == len(whole):
                remarks |= self._find_losses(chat, whole, replies, where)
        sequences = self._merge(whole, replies, chat)
        for reply in replies.values():
            if not reply.follows_inference:
                remarks.add("thinking_off")
            if sum(map(reply.text.count, self.stop_tokens)) > 1:
                remarks.add("stops_early")
        if len(sequences) > 1:
            remarks.add("split")
        return Rendering(sequences, remarks)

    def _find_losses(
        self, chat: Chat, whole: str, replies: dict[int, _Reply], where: str
    ) -> set[str]:
        everything = "".join([whole, *(reply.prompt for reply in replies.values())])
        losses = set()
        for index, turn in enumerate(chat.messages):
            if index in replies:
                losses |= _losses(turn, replies[index].text)
            elif turn["role"] in ("assistant", "tool"):
                # Inference leaves out the reasoning of earlier turns too.
                losses |= _losses(turn, everything) - {"lost_reasoning"}
            elif turn["content"].strip() not in everything:
                self._refuse_if_dropped(chat, index, where)
        return losses

    def _render(self, chat: Chat, turns: list[Message], to_reply: bool = False) -> str:
        text = self.template_for_tools if uses_tools(chat) else self.template
        return Quoter.restore(self._template.render(text, turns, chat.tools, to_reply))

    def _normalize(self, chat: Chat, where: str) -> tuple[Chat, set[str]]:
        """Give reasoning and calls the form that the template reads, and quote special tokens."""
        turns: list[Message] = []
        for turn in chat.messages:
            if turn["role"] == "assistant":
                turn = self._normalize_reasoning(turn, where)
            elif turn["role"] == "user" and self.reply_format.is_rendered(turn["content"]):
                raise UserError(
                    f"{where}: the prompt is in the chat template's form already, and would be "
                    "wrapped in it again. Give the plain prompt or its turns. To continue the "
                    "text as it stands, make it a `text` row."
                )
            if turns and self.reply_format.joins_calls and _adds_calls(turns[-1], turn):
                calls = turns[-1]["tool_calls"] + turn["tool_calls"]
                turns[-1] = turns[-1] | {"tool_calls": calls}
            else:
                turns.append(turn)
        quote = self.quoter.quote
        quoted = Chat(
            [t if t["role"] == "assistant" else quote(t) for t in turns], quote(chat.tools)
        )
        if quoted == Chat(turns, chat.tools):
            return quoted, set()
        if self._template.parses_special_tokens:
            return Chat(turns, chat.tools), {"special_parsed"}
        return quoted, {"special_as_text"}

    def _normalize_reasoning(self, turn: Message, where: str) -> Message:
        given = (as_text(turn.get(key), f"{where}, `{key}`") for key in REASONING_KEYS)
        if reasoning := next(filter(None, given), None):
            return with_reasoning(turn, reasoning)
        return _with_reasoning_apart(turn) if self.reply_format.wants_reasoning_apart else turn

    def _generate(self, chat: Chat, index: int, whole: str) -> _Reply:
        """Return the prompt that inference gives for a turn, and what the model should write."""
        turns, form = chat.messages, self.reply_format
        turn = turns[index]
        prompt = self._render(chat, turns[:index], to_reply=True)
        through = whole if index == len(turns) - 1 else self._render(chat, turns[: index + 1])
        reply = _Reply(prompt, through[len(prompt) :])
        if not through.startswith(prompt) or not self._reasons_in_place(reply, turn):
            reply = self._compose(prompt, turn)
        ending = form.call_ending if turn.get("tool_calls") else form.ending
        return reply._replace(text=ending.close(reply.text))

    def _reasons_in_place(self, reply: _Reply, turn: Message) -> bool:
        tags, reasoning = self.reply_format.tags, _reasoning_of(_with_reasoning_apart(turn))
        if tags is None or not (reasoning or tags.is_open(reply.prompt)):
            return True
        return not tags.is_closed(reply.prompt) and tags.holds(reply.text, reasoning)

    def _compose(self, prompt: str, turn: Message) -> _Reply:
        """Render the reply apart from its history, and fit its reasoning to the prompt's end."""
        form, tags = self.reply_format, self.reply_format.tags
        turn = _with_reasoning_apart(turn) if tags else turn
        alone = Chat([QUESTION, turn])
        text = self._render(alone, alone.messages)
        if not text.startswith(form.head):
            raise ValueError("it writes this reply without the header that its other replies have")
        text, reasoning = text[len(form.head) :], _reasoning_of(turn)
        if tags is None:
            return _Reply(prompt, text)
        is_open, is_closed = tags.is_open(prompt), tags.is_closed(prompt)
        # Thinking that the job turned off stays off. Where it is off by default, the data decides.
        if is_closed and (not reasoning or self._template.has_arguments):
            return _Reply(prompt, tags.drop_reasoning(text))
        is_written = text.lstrip().startswith(tags.opener) and tags.holds(text, reasoning)
        if (reasoning or is_open) and not is_written:
            text = tags.before + reasoning + tags.after + tags.drop_reasoning(text)
        if is_closed:
            return _Reply(prompt.removesuffix(form.prefill), text, follows_inference=False)
        if is_open:
            spaces = prompt.rpartition(tags.opener)[2]
            text = text.lstrip().removeprefix(tags.opener).removeprefix(spaces)
        return _Reply(prompt, text)

    def _merge(self, whole: str, replies: dict[int, _Reply], chat: Chat) -> list[Sequence]:
        """Place each reply in the longest sequence that holds it after its own prompt."""
        sequences: list[Sequence] = []
        for index, reply in reversed(replies.items()):
            start, forms = len(reply.prompt), self._forms(reply, chat.messages[index])
            texts = [sequence.text for sequence in sequences] or [whole]
            after_prompt = [text for text in texts if text.startswith(reply.prompt)]
            places = (
                (t, form) for t in after_prompt for form in forms if t.startswith(form, start)
            )
            text, form = next(places, (reply.prompt + reply.text, reply.text))
            sequence = next((s for s in sequences if s.text is text), None)
            if sequence is None:
                sequences.append(sequence := Sequence(text, []))
            sequence.spans.insert(0, (start, start + len(form)))
        return sequences[::-1] or [Sequence(whole, [])]

    def _forms(self, reply: _Reply, turn: Message) -> list[str]:
        """As an earlier turn, a reply may lose an empty reasoning block, or stop another way."""
        tags, texts = self.reply_format.tags, [reply.text]
        if (
            tags
            and not tags.is_open(reply.prompt)
            and not _reasoning_of(_with_reasoning_apart(turn))
        ):
            texts.append(tags.drop_reasoning(reply.text))
        own = next(stop for stop in self.stop_tokens if reply.text.endswith(stop))
        return [text.removesuffix(own) + stop for text in texts for stop in self.stop_tokens]

    def _refuse_if_dropped(self, chat: Chat, index: int, where: str) -> None:
        """A turn's text may be missing only because the template escapes or edits it."""
        turns = list(chat.messages)
        role = turns[index]["role"]
        turns[index] = {"role": role, "content": SAID}
        if SAID not in self._render(chat, turns):
            raise UserError(
                f"{where}: the chat template leaves out the {role} turn. "
                "Remove the turn, or set `data.chat_template`."
            )


@contextlib.contextmanager
def naming_row(where: str) -> Iterator[None]:
    try:
        yield
    except TEMPLATE_ERRORS as error:
        if isinstance(error, UserError):
            raise
        raise UserError(
            f"{where}: the chat template refuses this conversation ({first_line(error)}). "
            "Correct the row, or set `data.chat_template`."
        ) from None


def check_characters(text: str, where: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(
            f"{where}: {text[error.start]!r} is half a character, perhaps of an emoji. Remove it."
        ) from None


def _is_learned(turn: Message, where: str) -> bool:
    if turn["role"] != "assistant" or turn.get("weight") == 0 or turn.get("train") is False:
        return False
    if "train" in turn:
        raise UserError(
            f"{where}: a reply is marked to be learned only in part, and a turn is learned whole "
            "or not at all. Mark it with `train: true` or `train: false` alone, or give the row "
            "as `input_ids` and `labels`."
        )
    return bool(turn["content"].strip() or turn.get("tool_calls") or _reasoning_of(turn))


def _reasoning_of(turn: Message) -> str:
    return str(turn.get("reasoning_content", "")).strip()


def _with_reasoning_apart(turn: Message) -> Message:
    """Move reasoning that stands in the content between `<think>` tags to its own keys."""
    reasoning, answer = split_reasoning(turn["content"])
    if answer == turn["content"] or _reasoning_of(turn):
        return turn
    turn = turn | {"content": answer}
    return with_reasoning(turn, reasoning) if reasoning else turn


def _adds_calls(earlier: Message, turn: Message) -> bool:
    """ShareGPT writes calls that are made together as one turn each."""
    both_call = earlier.get("tool_calls") and turn.get("tool_calls")
    says_more = turn["content"].strip() or _reasoning_of(turn)
    marked_alike = all(earlier.get(key) == turn.get(key) for key in ("weight", "train"))
    return bool(both_call and marked_alike and not says_more)


def _losses(turn: Message, rendered: str) -> set[str]:
    """Name the parts of a turn that the rendered text lacks."""

    def lacks(text: str) -> bool:
        as_json = (json.dumps(text, ensure_ascii=flag)[1:-1] for flag in (False, True))
        return text not in rendered and not any(form in rendered for form in as_json)

    turn = _with_reasoning_apart(turn) if turn["role"] == "assistant" else turn
    calls = collections.Counter(call["function"]["name"] for call in turn.get("tool_calls", []))
    lost = {
        "lost_text": lacks(turn["content"].strip()),
        "lost_reasoning": lacks(_reasoning_of(turn)),
        "lost_calls": any(rendered.count(str(name)) < count for name, count in calls.items()),
    }
    return {name for name, is_lost in lost.items() if is_lost}
