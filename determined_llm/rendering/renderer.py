"""The renderer, which turns chats into tokens and generated tokens back into messages.

Get one from `ModelSpec.renderer`, which keeps one for each choice of settings:

    renderer = spec.renderer(RenderSettings.for_generation(job.generation))
    chat = Chat([{"role": "user", "content": "Why is the sky blue?"}])
    prompt = renderer.prompt(chat)            # The tokens to generate from.
    reply = renderer.parse(prompt, sampled)   # {"role": "assistant", "content": "Because ..."}
    examples = renderer.supervised(Chat([*chat.messages, reply]))   # What training would learn.

A renderer needs only the tokenizer. Any rank may call any method by itself.

Several methods take `where`, the place of the row, such as "train.jsonl, line 3". It opens the
message of the `UserError` that is raised for a row that cannot be rendered.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerBase

from determined_llm.config.data import Data
from determined_llm.config.inference import Generation
from determined_llm.rendering.call_syntax import TAG
from determined_llm.rendering.calls import CallReader
from determined_llm.rendering.conversations import ConversationWriter
from determined_llm.rendering.example import Example
from determined_llm.rendering.messages import Message, Tool, check_characters
from determined_llm.rendering.placeholders import Placeholders
from determined_llm.rendering.processor import PictureProcessor
from determined_llm.rendering.records import IGNORE, Chat, MarkedChat
from determined_llm.rendering.replies import ReplyFormat
from determined_llm.rendering.special_tokens import QUOTE, Quoter
from determined_llm.rendering.templates import SAID, Template
from determined_llm.rendering.tokenizing import BatchTokenizer
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError

_UNKNOWN_PLACE = "the prompt"
# How many of a prompt's last tokens are decoded together with its continuation.
_CONTEXT_TOKENS = 4


@dataclasses.dataclass(frozen=True)
class RenderSettings:
    """What a job changes about the model's chat template. The defaults change nothing.

    Training writes its settings into the template that it saves. So the defaults render a trained
    model's prompts as its training did.
    """

    chat_template: str | None = None
    """Jinja text, or the path of a file with it, to use in place of the tokenizer's template."""
    template_arguments: Mapping[str, object] | None = None
    """Values for the template's own switches, such as `enable_thinking`."""
    special_tokens: str | None = None
    """How to tokenize a special token in a prompt: "text" as text, or "parse" as the token."""
    system: str | None = None
    """The system turn that the template puts before a chat that has none."""
    section: str = "data"
    """The section of the job that these settings come from, which error messages name."""

    @classmethod
    def for_data(cls, data: Data, inherited_template: str | None = None) -> "RenderSettings":
        """Return the settings of a job's `data` section.

        `inherited_template` is the one that the data was prepared with, if it is prepared.
        """
        return cls(
            chat_template=data.chat_template or inherited_template,
            template_arguments=data.template_arguments,
            special_tokens=data.special_tokens,
            system=data.system,
        )

    @classmethod
    def for_generation(
        cls, generation: Generation, *, with_system: bool = False
    ) -> "RenderSettings":
        """Return the settings of a job's `generation` section.

        By default `generation.system` is left out, because inference adds it to each chat as a
        system turn, which a remote server needs too. With `with_system=True`, the template adds it
        instead.
        """
        return cls(
            template_arguments=generation.template_arguments,
            special_tokens=generation.special_tokens,
            system=generation.system if with_system else None,
            section="generation",
        )


class Reply(NamedTuple):
    """A generated reply, read with its tool calls."""

    message: Message
    """The reply as a chat's turn. The arguments of its `tool_calls` are dictionaries."""
    has_malformed_call: bool = False
    """Whether a finished reply holds a call that cannot be read. The message then has no
    `tool_calls`, and its content keeps their markup."""
    has_unfinished_call: bool = False
    """Whether the same holds for a reply that is not finished."""


class TextRenderer:
    """Renders plain text that a model continues. It uses no chat template."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self.stop_tokens: list[str] = []
        """The strings of the tokens with which the chat template ends a reply, if it has one."""
        self.added_tokens = tokenizer.get_added_vocab()
        """The id of each token that was added to the vocabulary, by its text."""
        self._choices: dict[tuple[str, ...], list[list[int]]] = {}

    def text_prompt(self, text: str, where: str = _UNKNOWN_PLACE) -> Example:
        """Return the tokens of a plain text, with those that the tokenizer adds, such as BOS."""
        check_characters(text, where)
        return Example.of_prompt(self.tokenizer(text, verbose=False)["input_ids"])

    def parse(self, prompt: Example, tokens: list[int], *, finished: bool = True) -> Message:
        """Return the tokens that were generated after a plain prompt, as an assistant's message.

        `finished` matters only for chats: see `Renderer.parse`.
        """
        # Decode together with the prompt's last tokens, and then remove their text. Some tokenizers
        # would otherwise drop the continuation's leading space.
        context = prompt.input_ids[-_CONTEXT_TOKENS:].tolist()
        prefix = self.decode(context)
        text = self.decode(context + tokens)
        content = text.removeprefix(prefix) if text.startswith(prefix) else self.decode(tokens)
        return {"role": "assistant", "content": content}

    def read(
        self, prompt: Example, tokens: list[int], tools: list[Tool] | None, *, finished: bool = True
    ) -> Reply:
        """Return what `parse` does, as a `Reply`. The continuation of a plain text has no calls."""
        return Reply(self.parse(prompt, tokens, finished=finished))

    def decode(self, tokens: list[int]) -> str:
        """Return the text of the tokens, without the special ones."""
        return str(self.tokenizer.decode(tokens, skip_special_tokens=True))

    def end_tokens(self, stop_texts: Iterable[str] = ()) -> set[int]:
        """Return the ids of those `stop_tokens` and `stop_texts` that are single added tokens."""
        texts = [*stop_texts, *self.stop_tokens]
        return {self.added_tokens[text] for text in texts if text in self.added_tokens}

    def choice_tokens(self, choices: tuple[str, ...]) -> list[list[int]]:
        """Return `answer_tokens` for each choice.

        Raise `UserError` if a choice has no tokens, or if two choices have the same tokens.
        """
        if choices not in self._choices:
            tokens = [self.answer_tokens(choice) for choice in choices]
            distinct = {tuple(each) for each in tokens if each}
            if len(distinct) < len(choices):
                raise UserError(
                    "hyperparameters.generation.choices: the model cannot tell two of them apart. "
                    "Remove one."
                )
            self._choices[choices] = tokens
        return self._choices[choices]

    def answer_tokens(self, answer: str) -> list[int]:
        """Return the tokens with which the model would write this answer after a plain prompt."""
        return self._encode(answer)

    @functools.cached_property
    def answer_prefix(self) -> list[int]:
        """The tokens that stand between a prompt and its answer. Plain text has none."""
        return []

    def _encode(self, text: str) -> list[int]:
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])


class Renderer(TextRenderer):
    """Renders chats with the model's chat template, and reads the model's replies back."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        settings: RenderSettings | None = None,
        pictures: PictureProcessor | None = None,
    ) -> None:
        super().__init__(tokenizer)
        self.pictures = pictures
        """The model's processor, or None if it reads only text and so refuses pictures."""
        settings = settings or RenderSettings()
        self._template = Template(
            tokenizer,
            given=settings.chat_template,
            arguments=settings.template_arguments,
            special_tokens=settings.special_tokens,
            section=settings.section,
            system=settings.system,
        )
        self.reply_format = ReplyFormat(tokenizer, self._template)
        """What the template writes around a reply."""
        self._placeholders = Placeholders(tokenizer, pictures)
        self._quoted_tokens = self.reply_format.control_tokens | self._placeholders.tokens
        self._quoter = Quoter(tokenizer, self._quoted_tokens)
        self._writer = ConversationWriter(
            self._template, self.reply_format, self._quoter, self._placeholders
        )
        self.stop_tokens = self.reply_format.stop_tokens
        self._stop_ids = self.end_tokens()
        self.template = self._template.text
        """The Jinja text for chats without tools, with the settings written into it."""
        self.template_for_tools = self._template.text_for_tools
        """The Jinja text for any chat. It differs where `template` could not write tools."""

    def template_to_save(self, *, with_tools: bool, with_pictures: bool) -> str:
        """Return the Jinja text to save with a model whose data had tools, pictures or both."""
        return self._writer.jinja(with_tools=with_tools, with_pictures=with_pictures)

    def prompt(self, chat: Chat, where: str = _UNKNOWN_PLACE) -> Example:
        """Return the chat's tokens up to where the assistant's next reply begins, unlabelled."""
        return self._unlabelled(self._encode_chat(self.prompt_text(chat, where)), chat)

    def prompt_text(self, chat: Chat, where: str = _UNKNOWN_PLACE) -> str:
        """Return the text of `prompt`, for a server that must tokenize it itself."""
        return self._writer.write(chat, where, to_reply=True)

    def next_prompt(self, so_far: Example, chat: Chat, where: str = _UNKNOWN_PLACE) -> Example:
        """Return the prompt for an episode's next reply, which begins with `so_far` if it can.

        `so_far` is the last prompt and the reply that was sampled for it, whose tokens have labels.
        `chat` ends with that reply and the turns that answer it. Only these turns are tokenized.
        If the template rewrites earlier turns, for example by dropping their reasoning, the whole
        chat is rendered anew. A tool's result is always tokenized as text.
        """
        quoter = self._result_quoter
        turns = [quoter.quote(turn) if turn["role"] == "tool" else turn for turn in chat.messages]
        chat = Chat(turns, chat.tools)
        reply_start = np.flatnonzero(so_far.labels == IGNORE)[-1] + 1
        sampled = self.tokenizer.decode(
            so_far.input_ids[reply_start:].tolist(), clean_up_tokenization_spaces=False
        )
        found = self._writer.continuation(chat, str(sampled), where)
        if found is None:
            text = self._writer.write(chat, where, to_reply=True)
            return self._unlabelled(self._encode_chat(text, quoter), chat)
        text, reply_end = found
        whole = self._encode_chat(text, quoter)
        before = self._encode_chat(text[:reply_end], quoter)
        anew = self._unlabelled(whole, chat)
        if whole[: len(before)] != before:  # One token spans the end of a truncated reply.
            return anew
        added = np.array(whole[len(before) :], so_far.input_ids.dtype)
        input_ids = np.concatenate([so_far.input_ids, added])
        offset = len(so_far.input_ids) - len(before)
        new_media = [item.moved(offset) for item in anew.media if item.start >= len(before)]
        labels = np.full_like(input_ids, IGNORE)
        return Example(input_ids, labels, so_far.fields, (*so_far.media, *new_media))

    def _unlabelled(self, input_ids: list[int], chat: Chat) -> Example:
        return self._placeholders.place(Example.of_prompt(input_ids), chat.pictures)

    @functools.cached_property
    def _result_quoter(self) -> Quoter:
        """Also escapes the tags that are not special tokens, such as Qwen's `</tool_response>`."""
        tags = {token for token in self.added_tokens if TAG.fullmatch(token)}
        in_template = {tag for tag in tags if tag in self.template_for_tools}
        return Quoter(self.tokenizer, self._quoted_tokens | in_template)

    def scored(self, chat: Chat, where: str = _UNKNOWN_PLACE) -> Example:
        """Return the whole chat for a reward model, with a label only on the scored last token."""
        text = self._writer.write(chat, where, to_reply=False)
        example = self._unlabelled(self._encode_chat(text), chat)
        example.labels[-1:] = example.input_ids[-1:]
        return example

    def supervised(self, chat: Chat, where: str = _UNKNOWN_PLACE) -> list[Example]:
        """Return the examples that teach the chat's replies, each after its own prompt.

        Most chats give one example. A reply gets an example of its own where the template
        rewrites it once it is an earlier turn. A chat with no reply to learn gives one example
        without labels. Training takes the same two steps, `mark` and `batch_tokenizer`, for many
        chats at once.

        The labels are the token ids inside the replies, and IGNORE elsewhere.
        """
        sequences = self.mark(chat, where).sequences
        texts = [sequence.text for sequence in sequences]
        encodings = self.batch_tokenizer.encode_batch(texts, with_offsets=True)
        return list(map(self.batch_tokenizer.chat_example, sequences, encodings))

    def parse(self, prompt: Example, tokens: list[int], *, finished: bool = True) -> Message:
        """Return the tokens that were generated after `prompt`, as an assistant's message.

        The answer is its `content`. It has `reasoning_content` only if the model reasoned. A stop
        token at the end of `tokens` is left out. Pass `finished=False` for a reply that was cut
        off or is still being written, as its reasoning may then be unclosed.
        """
        if tokens and tokens[-1] in self._stop_ids:
            tokens = tokens[:-1]
        reasoning, answer = self.reply_format.read(prompt.input_ids, tokens, finished)
        message: Message = {"role": "assistant", "content": answer}
        if reasoning is not None:
            message["reasoning_content"] = reasoning
        return message

    def read(
        self, prompt: Example, tokens: list[int], tools: list[Tool] | None, *, finished: bool = True
    ) -> Reply:
        """Return what `parse` does, but with the reply's tool calls taken out of its content.

        `tools` are the definitions that the prompt offers. With None, no calls are looked for. With
        an empty list they are, but the type of a value is guessed where the template hides it.
        """
        message = self.parse(prompt, tokens, finished=finished)
        if tools is None:
            return Reply(message)
        if tokens and tokens[-1] in self._stop_ids:
            tokens = tokens[:-1]
        found = self.call_reader.read(prompt.input_ids, tokens, tools, finished)
        if found is None:
            return Reply(message)
        message["content"] = found.text
        if not found.calls:
            return Reply(message, has_malformed_call=finished, has_unfinished_call=not finished)
        message["tool_calls"] = found.calls
        return Reply(message)

    @functools.cached_property
    def call_reader(self) -> CallReader:
        """The reader of tool calls, which also knows how the chat template writes them."""
        reader = CallReader(self.tokenizer, self.reply_format, self._writer)
        if not reader.can_read:
            log.warning("This chat template's tool calls cannot be read, and so stay in the text.")
        return reader

    def mark(
        self, chat: Chat, where: str = _UNKNOWN_PLACE, shorten: Callable[[str], str] | None = None
    ) -> MarkedChat:
        """Return the text of each of `supervised`'s examples, with the character spans to train on.

        `shorten`, if given, truncates a huge text to a prefix that is already too long to train on.
        Processing stops at the first reply that begins after that prefix, since each further reply
        would need its own copy of all the text before it.
        """
        return self._writer.mark(chat, where, shorten)

    @functools.cached_property
    def batch_tokenizer(self) -> BatchTokenizer:
        """The tokenizer that turns the texts of `mark` into examples."""
        return BatchTokenizer(self.tokenizer, self._quoter, self._placeholders)

    def answer_tokens(self, answer: str) -> list[int]:
        """Return the tokens that training would teach for this answer, with its stop token."""
        reply = self._writer.sample_reply(answer)
        return self._encode_after(reply.prompt, reply.text)

    @functools.cached_property
    def answer_prefix(self) -> list[int]:
        """The tokens between a prompt and an answer that has no reasoning. Often there are none."""
        reply = self._writer.sample_reply(SAID)
        prefix = reply.text.partition(SAID)[0]
        return self._encode_after(reply.prompt, prefix) if prefix.strip() else []

    @property
    def reasoning_tags(self) -> str:
        """All the text that the template puts around reasoning, such as `<think></think>`."""
        tags = self.reply_format.tags
        return tags.before + tags.after if tags else ""

    def quote(self, text: str) -> str:
        """Escape the special tokens in a text, so that they are tokenized as ordinary text.

        User, system and tool turns are escaped automatically, unless `special_tokens` is "parse".
        Assistant turns are not, so call this on a generated reply before another model reads it.
        """
        return str(self._quoter.quote(text))

    def template_changes(self, with_tools: bool) -> list[str]:
        """Return a phrase for the log about each change that was made to the chat template."""
        if with_tools:
            return self._template.changes + self._template.changes_for_tools
        return list(self._template.changes)

    def _encode_chat(self, text: str, quoter: Quoter | None = None) -> list[int]:
        if QUOTE in text:
            backend = (quoter or self._quoter).backend
            return list(backend.encode(text, add_special_tokens=False).ids)
        return self._encode(text)

    def _encode_after(self, prompt: str, text: str) -> list[int]:
        """Tokenize the text after its prompt, as some tokenizers put a space before a lone text."""
        before = self._encode(prompt)
        whole = self._encode(prompt + text)
        if whole[: len(before)] == before:
            return whole[len(before) :]
        return self._encode(text)
