"""Builds a record from a row's cells, once each cell's role is known."""

import dataclasses
import itertools
import os
import re
from collections.abc import Collection, Mapping
from typing import Any

from determined_llm.data.reading import turns as messages
from determined_llm.data.reading.turns import decoded
from determined_llm.rendering.messages import Message, as_text
from determined_llm.rendering.records import IGNORE, Chat, Record, Text, Tokens
from determined_llm.utils.errors import UserError

LOSS_MASKS = (
    "completion_mask", "assistant_masks", "assistant_mask", "assistant_tokens_mask", "loss_mask",
    "label_mask",
)  # fmt: skip
_PROMPT_ROLES = ("messages", "prompt", "context", "history")
_HH_TURN = re.compile(r"\n\n(Human|Assistant):")


class FilledTemplate(str):
    """A template's result is one user turn, whatever it looks like."""


@dataclasses.dataclass
class Cell:
    """The value of one role in one row."""

    value: Any
    where: str

    @property
    def text(self) -> str:
        return as_text(self.value, self.where)

    @property
    def is_empty(self) -> bool:
        return self.value is None or self.value == "" or self.value == []

    @property
    def is_transcript(self) -> bool:
        """Whether it is in Anthropic's "Human: ... Assistant: ..." form."""
        return type(self.value) is str and bool(_HH_TURN.match(self.value))


_ABSENT = Cell(None, "")


class RecordBuilder:
    """Builds one row's record, and remembers which roles went into it.

    `named` holds the roles whose columns the job names. With `for_prompts`, a reply is only a
    reference, so it is optional. With `may_share_prompt`, two texts may hold their own prompt.
    """

    def __init__(
        self,
        layout: str,
        cells: Mapping[str, Cell],
        named: Collection[str],
        *,
        for_prompts: bool,
        may_share_prompt: bool,
    ) -> None:
        self._layout, self._cells, self._named = layout, cells, named
        self._for_prompts, self._may_share_prompt = for_prompts, may_share_prompt
        self._taken: set[str] = set()

    def unused_roles(self) -> list[str]:
        return [
            role
            for role, cell in self._cells.items()
            if role not in self._taken and not cell.is_empty
        ]

    def build(self, side: str = "chosen") -> Record | None:
        """Return None for a row that holds nothing. Of a pair, `side` names the reply to take."""
        if self._layout == "text":
            text = self._take("text").text
            return Text(text) if text.strip() else None
        if self._layout == "tokenized":
            return self._tokens()
        turns = self._preference_turns(side) if self._layout == "preference" else self._turns()
        if not any(turn["content"].strip() or turn.get("tool_calls") for turn in turns):
            return None
        tools = self._take("tools")
        return Chat(self._with_system(turns), messages.tools(tools.value, tools.where))

    def _peek(self, role: str) -> Cell:
        return self._cells.get(role, _ABSENT)

    def _take(self, role: str) -> Cell:
        self._taken.add(role)
        return self._peek(role)

    def _with_system(self, turns: list[Message]) -> list[Message]:
        cell = self._take("system")
        if cell.is_empty:
            return turns
        system = {"role": "system", "content": cell.text}
        if turns[0] == system:
            return turns
        if turns[0]["role"] == "system":
            raise UserError(f"{cell.where}: the chat has another system turn. Keep one.")
        return [system, *turns]

    def _prompt_turns(self) -> list[Message]:
        has_named_prompt = "prompt" in self._named and "messages" not in self._named
        if not (self._peek("messages").is_empty or has_named_prompt):
            chat = self._take("messages")
            return messages.conversation(chat.value, chat.where)
        prompt = self._take("prompt")
        if messages.is_conversation(prompt.value):
            return messages.conversation(prompt.value, prompt.where)
        if prompt.is_transcript:
            return _transcript(prompt.text)
        turns = _history(self._take("history"))
        parts = [text for text in (prompt.text, self._take("context").text) if text.strip()]
        return [*turns, {"role": "user", "content": "\n\n".join(parts)}] if parts else turns

    def _turns(self) -> list[Message]:
        turns = self._prompt_turns()
        if self._layout != "messages":
            return self._with_completion(turns)
        if turns and turns[-1]["role"] == "assistant":
            if "completion" not in self._named:
                return turns
            turns = turns[:-1]
        return self._with_completion(turns) if turns else turns

    def _with_completion(self, turns: list[Message]) -> list[Message]:
        value = self._peek("completion").value
        if self._for_prompts and isinstance(value, list | dict) and not _has_turns(value):
            # Such as several right answers, which only a reward function can read.
            reply = [{"role": "assistant", "content": ""}]
        elif messages.is_conversation(value):
            reply = messages.conversation(value, self._take("completion").where)
            turns = _unlearned(turns)  # Even where the prompt holds earlier replies.
        else:
            reply = [{"role": "assistant", "content": self._take("completion").text}]
        self._refuse_opened_reply(turns, reply)
        return turns + reply

    def _refuse_opened_reply(self, prompt: list[Message], reply: list[Message]) -> None:
        if not prompt or prompt[-1]["role"] != "assistant" or reply[0]["role"] != "assistant":
            return
        if any(turn["role"] == "user" for turn in prompt):  # Else it is dropped for lack of one.
            where = next(self._cells[role].where for role in _PROMPT_ROLES if role in self._taken)
            raise UserError(
                f"{where}: the prompt ends in a turn of the assistant, and a reply that has begun "
                "cannot be continued. End the prompt with a user's turn, or put the whole chat in "
                "`messages`."
            )

    def _preference_turns(self, side: str) -> list[Message]:
        """Only the last turn is learned, which in `sft` is the preferred reply."""
        reply = self._preferred_reply(self._take(side))
        if reply[0]["role"] != "assistant":
            turns = self._whole_chat(reply)
        elif opening := self._shared_opening():
            rest = reply[0]["content"].removeprefix(opening)
            turns = [{"role": "user", "content": opening}, {"role": "assistant", "content": rest}]
        else:
            prompt = self._prompt_turns()
            self._refuse_opened_reply(prompt, reply)
            turns = prompt + reply
        # The row's own weights become marks, which tells them from the weights given here.
        earlier = [t | {"train": False} if t.get("weight") == 0 else t for t in turns[:-1]]
        return [*_unlearned(earlier), turns[-1]]

    def _preferred_reply(self, cell: Cell) -> list[Message]:
        if isinstance(cell.value, dict):
            return messages.conversation([cell.value], cell.where)
        if messages.is_conversation(cell.value):
            return messages.conversation(cell.value, cell.where)
        if cell.is_transcript:
            return _transcript(cell.text) or [{"role": "assistant", "content": ""}]
        # After a transcript's "Assistant:", the space belongs to the form and not to the reply.
        text = cell.text.strip() if self._peek("prompt").is_transcript else cell.text
        return [{"role": "assistant", "content": text}]

    def _whole_chat(self, chat: list[Message]) -> list[Message]:
        """A side that holds its own prompt. A prompt column beside it is mostly a copy."""
        prompt = self._peek("prompt")
        if "messages" in self._named:
            turns = self._prompt_turns()
            has_reply = bool(turns) and turns[-1]["role"] == "assistant"
            return [*(turns[:-1] if has_reply else turns), chat[-1]]
        if prompt.is_empty:
            return chat
        if repeats_prompt(chat, prompt):
            self._take("prompt")
            return chat
        if "prompt" in self._named:
            return [*self._prompt_turns(), chat[-1]]
        if messages.is_conversation(prompt.value):
            raise UserError(
                f"{prompt.where}: the chosen or rejected chat begins with another prompt. To use "
                "this one, name its column in `columns.prompt`. Otherwise remove it."
            )
        return chat  # As in TRL.

    def _shared_opening(self) -> str:
        """Two plain texts with no prompt beside them hold it themselves, as in TRL."""
        chosen, rejected = self._peek("chosen").value, self._peek("rejected").value
        if not self._may_share_prompt or self._cells.keys() & set(_PROMPT_ROLES):
            return ""
        if not (isinstance(chosen, str) and isinstance(rejected, str)):
            return ""
        shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 - text, not paths
        # The word in which they part belongs to the replies. Some scripts have no gaps.
        if re.search(r"\s", shared) or shared.isascii():
            shared = re.sub(r"(?<!\S)\S+\Z", "", shared)
        return shared.removesuffix(" ")

    def _tokens(self) -> Tokens | None:
        ids, labels, attention = map(self._take, ("input_ids", "labels", "attention_mask"))
        if ids.is_empty:
            return None
        length = len(decoded(ids.value, list, ids.where))

        def numbers(cell: Cell) -> list[int]:
            values = decoded(cell.value, list, cell.where)
            if len(values) != length or not all(type(value) is int for value in values):
                raise UserError(
                    f"{cell.where}: expected {length} whole numbers, one for each token."
                )
            return values

        tokens = numbers(ids)
        targets = numbers(ids if labels.is_empty else labels)
        for cell in map(self._take, LOSS_MASKS):
            if cell.is_empty:
                continue
            mask = decoded(cell.value, list, cell.where)
            if len(mask) != length or not all(value in (0, 1) for value in mask):
                raise UserError(
                    f"{cell.where}: expected {length} zeros and ones, one for each token."
                )
            targets = [target if on else IGNORE for target, on in zip(targets, mask, strict=True)]
        is_real = [True] * length if attention.is_empty else numbers(attention)
        return Tokens(
            list(itertools.compress(tokens, is_real)), list(itertools.compress(targets, is_real))
        )


def repeats_prompt(chat: list[Message], prompt: Cell) -> bool:
    """Whether the chat says all that the prompt does, so that nothing is lost without it."""
    if messages.is_conversation(prompt.value):
        texts = [turn["content"] for turn in messages.conversation(prompt.value, prompt.where)]
    elif prompt.is_transcript:
        texts = [turn["content"] for turn in _transcript(prompt.text)]
    else:
        texts = [str(prompt.value)]
    said = " ".join(" ".join(turn["content"] for turn in chat).split())
    return all(" ".join(text.split()) in said for text in texts)


def _has_turns(value: Any) -> bool:
    if not messages.is_conversation(value):
        return False
    return any(key.strip().lower() in ("role", "from") for key in value[0])


def _unlearned(turns: list[Message]) -> list[Message]:
    return [{**turn, "weight": 0} for turn in turns]


def _history(cell: Cell) -> list[Message]:
    turns = []
    for pair in [] if cell.is_empty else decoded(cell.value, list, cell.where):
        if not isinstance(pair, list) or len(pair) != 2:
            raise UserError(f"{cell.where}: expected [prompt, reply] pairs, got {pair!r:.60}.")
        turns.append({"role": "user", "content": as_text(pair[0], cell.where)})
        turns.append({"role": "assistant", "content": as_text(pair[1], cell.where)})
    return turns


def _transcript(text: str) -> list[Message]:
    pieces = _HH_TURN.split(text)[1:]
    return [
        {"role": "user" if speaker == "Human" else "assistant", "content": said.strip()}
        for speaker, said in zip(pieces[::2], pieces[1::2], strict=True)
        if said.strip()
    ]
