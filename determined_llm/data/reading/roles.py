"""Builds a record (a `Chat`, `Text` or `Tokens`) from a row's cells, given each cell's role.

A *role* is what a column means, such as `prompt` or `completion`. A *layout* is a set of roles that
together make a record, such as "prompt and completion". The module `layouts` detects both from the
column names. A *side* is the chosen or the rejected half of a preference row. A turn or token is
*learned* if the loss is computed on it.
"""

import dataclasses
import itertools
import os
import re
from collections.abc import Collection, Mapping
from typing import Any

from determined_llm.data.reading.turns import conversation, decoded, is_conversation, tools
from determined_llm.rendering.messages import Message, as_text
from determined_llm.rendering.records import IGNORE, Chat, Record, Text, Tokens
from determined_llm.utils.errors import UserError

LOSS_MASKS = (
    "completion_mask", "assistant_masks", "assistant_mask", "assistant_tokens_mask", "loss_mask",
    "label_mask",
)  # fmt: skip
"""The columns with which other tools mark the learned tokens of a tokenized row."""
_PROMPT_ROLES = ("messages", "prompt", "context", "history")
_HH_TURN = re.compile(r"\n\n(Human|Assistant):")


class FilledTemplate(str):
    """The text that a prompt template made. It is one user's turn, whatever it looks like."""


@dataclasses.dataclass
class Cell:
    """The value of one role in one row."""

    value: Any
    where: str
    """The cell's place in its file, for error messages."""

    @property
    def text(self) -> str:
        """The value as text. A list or an object is refused."""
        return as_text(self.value, self.where)

    @property
    def is_empty(self) -> bool:
        """Whether the value is null, an empty text or an empty list. Zero is not empty."""
        return self.value is None or self.value == "" or self.value == []

    @property
    def is_transcript(self) -> bool:
        """Whether the value is a whole chat in Anthropic's "Human: ... Assistant: ..." form."""
        # Compare the exact type, so that a `FilledTemplate` is never taken for a transcript.
        return type(self.value) is str and bool(_HH_TURN.match(self.value))


_ABSENT = Cell(None, "")


class RecordBuilder:
    """Builds one row's record, and remembers which roles went into it.

    `cells` holds the row's value for each role of the layout. `named` holds the roles whose columns
    the job names. With `for_prompts`, a reply is only a reference, so it is optional. With
    `may_share_prompt`, a chosen and a rejected text may both begin with their prompt.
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
        self._layout = layout
        self._cells = cells
        self._named = named
        self._for_prompts = for_prompts
        self._may_share_prompt = may_share_prompt
        self._taken: set[str] = set()

    def unused_roles(self) -> list[str]:
        """Return the roles that have a value which no call of `build` has used."""
        return [
            role
            for role, cell in self._cells.items()
            if role not in self._taken and not cell.is_empty
        ]

    def build(self, side: str = "chosen") -> Record | None:
        """Return the row's record, or None if the row holds nothing.

        In a preference row, `side` says whether to take the "chosen" or the "rejected" reply.
        """
        if self._layout == "text":
            text = self._take("text").text
            return Text(text) if text.strip() else None
        if self._layout == "tokenized":
            return self._tokens()
        turns = self._preference_turns(side) if self._layout == "preference" else self._turns()
        if not any(turn["content"].strip() or turn.get("tool_calls") for turn in turns):
            return None
        offered = self._take("tools")
        return Chat(self._with_system(turns), tools(offered.value, offered.where))

    def _peek(self, role: str) -> Cell:
        return self._cells.get(role, _ABSENT)

    def _take(self, role: str) -> Cell:
        """Return a role's cell as `_peek` does, and count the role as used."""
        self._taken.add(role)
        return self._peek(role)

    def _with_system(self, turns: list[Message]) -> list[Message]:
        cell = self._take("system")
        if cell.is_empty:
            return turns
        system: Message = {"role": "system", "content": cell.text}
        if turns[0] == system:
            return turns
        if turns[0]["role"] == "system":
            raise UserError(f"{cell.where}: the chat has another system turn. Keep one.")
        return [system, *turns]

    def _prompt_turns(self) -> list[Message]:
        """Return the turns from `messages`, or else from `history`, `prompt` and `context`."""
        has_named_prompt = "prompt" in self._named and "messages" not in self._named
        if not (self._peek("messages").is_empty or has_named_prompt):
            chat = self._take("messages")
            return conversation(chat.value, chat.where)
        prompt = self._take("prompt")
        if is_conversation(prompt.value):
            return conversation(prompt.value, prompt.where)
        if prompt.is_transcript:
            return _transcript(prompt.text)
        turns = _history(self._take("history"))
        parts = [text for text in (prompt.text, self._take("context").text) if text.strip()]
        if parts:
            turns.append({"role": "user", "content": "\n\n".join(parts)})
        return turns

    def _turns(self) -> list[Message]:
        """Return the turns of a row that is not a preference row.

        If the job maps a `completion` column, it replaces the last reply in `messages`.
        """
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
        reply: list[Message]
        if self._for_prompts and isinstance(value, list | dict) and not _has_turns(value):
            # Leave the reply empty. A structured value, such as a list of correct answers, can only
            # be read by a reward function.
            reply = [{"role": "assistant", "content": ""}]
        elif is_conversation(value):
            reply = conversation(value, self._take("completion").where)
            turns = _unlearned(turns)  # Exclude any earlier replies in the prompt from the loss.
        else:
            reply = [{"role": "assistant", "content": self._take("completion").text}]
        self._refuse_prefilled_reply(turns, reply)
        return turns + reply

    def _refuse_prefilled_reply(self, prompt: list[Message], reply: list[Message]) -> None:
        if not prompt or prompt[-1]["role"] != "assistant" or reply[0]["role"] != "assistant":
            return
        # A row without a user turn raises nothing here, because it is dropped later.
        if any(turn["role"] == "user" for turn in prompt):
            where = next(self._cells[role].where for role in _PROMPT_ROLES if role in self._taken)
            raise UserError(
                f"{where}: the prompt ends in a turn of the assistant, and a reply that has begun "
                "cannot be continued. End the prompt with a user's turn, or put the whole chat in "
                "`messages`."
            )

    def _preference_turns(self, side: str) -> list[Message]:
        """Return one side's chat. Only its last turn is learned, also when `sft` reads the row."""
        reply = self._turns_of_side(self._take(side))
        if reply[0]["role"] != "assistant":
            turns = self._whole_chat(reply)
        elif shared_prompt := self._implicit_prompt():
            rest = reply[0]["content"].removeprefix(shared_prompt)
            turns = [
                {"role": "user", "content": shared_prompt},
                {"role": "assistant", "content": rest},
            ]
        else:
            prompt = self._prompt_turns()
            self._refuse_prefilled_reply(prompt, reply)
            turns = prompt + reply
        # All earlier turns get `weight: 0` below. Give `train: False` to those that had `weight: 0`
        # in the data, so that the two cases can still be told apart.
        earlier = []
        for turn in turns[:-1]:
            earlier.append(turn | {"train": False} if turn.get("weight") == 0 else turn)
        return [*_unlearned(earlier), turns[-1]]

    def _turns_of_side(self, cell: Cell) -> list[Message]:
        """Return the turns in a `chosen` or `rejected` cell: one reply, or a whole chat."""
        if isinstance(cell.value, dict):
            return conversation([cell.value], cell.where)
        if is_conversation(cell.value):
            return conversation(cell.value, cell.where)
        if cell.is_transcript:
            return _transcript(cell.text) or [{"role": "assistant", "content": ""}]
        # After a transcript's "Assistant:", the space belongs to the form and not to the reply.
        text = cell.text.strip() if self._peek("prompt").is_transcript else cell.text
        return [{"role": "assistant", "content": text}]

    def _whole_chat(self, chat: list[Message]) -> list[Message]:
        """Return the turns of a side that is a whole chat, including its own prompt.

        A separate prompt column is usually a copy of that prompt. It replaces the chat's own prompt
        only if the job's `columns` maps it explicitly.
        """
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
        if is_conversation(prompt.value):
            raise UserError(
                f"{prompt.where}: the chosen or rejected chat begins with another prompt. To use "
                "this one, name its column in `columns.prompt`. Otherwise remove it."
            )
        return chat  # As in TRL.

    def _implicit_prompt(self) -> str:
        """Return the common prefix of the chosen and rejected texts, as TRL's implicit prompt.

        Return "" if the row has a prompt column, or if implicit prompts do not apply to it.
        """
        chosen = self._peek("chosen").value
        rejected = self._peek("rejected").value
        if not self._may_share_prompt or self._cells.keys() & set(_PROMPT_ROLES):
            return ""
        if not (isinstance(chosen, str) and isinstance(rejected, str)):
            return ""
        shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 - text, not paths
        # Drop the partial word at which the texts diverge, since it belongs to the replies. Skip
        # this for scripts that are written without spaces.
        if re.search(r"\s", shared) or shared.isascii():
            shared = re.sub(r"(?<!\S)\S+\Z", "", shared)
        return shared.removesuffix(" ")

    def _tokens(self) -> Tokens | None:
        """Return a tokenized row, with its loss masks applied and its padding removed."""
        ids = self._take("input_ids")
        labels = self._take("labels")
        attention = self._take("attention_mask")
        if ids.is_empty:
            return None
        length = len(decoded(ids.value, list, ids.where))
        tokens = _integers(ids, length)
        targets = _integers(ids if labels.is_empty else labels, length)
        for role in LOSS_MASKS:
            cell = self._take(role)
            if cell.is_empty:
                continue
            mask = decoded(cell.value, list, cell.where)
            if len(mask) != length or not all(value in (0, 1) for value in mask):
                raise UserError(
                    f"{cell.where}: expected {length} zeros and ones, one for each token."
                )
            targets = [target if on else IGNORE for target, on in zip(targets, mask, strict=True)]
        is_real = [1] * length if attention.is_empty else _integers(attention, length)
        return Tokens(
            list(itertools.compress(tokens, is_real)), list(itertools.compress(targets, is_real))
        )


def _integers(cell: Cell, length: int) -> list[int]:
    values: list[int] = decoded(cell.value, list, cell.where)
    if len(values) != length or not all(type(value) is int for value in values):
        raise UserError(f"{cell.where}: expected {length} whole numbers, one for each token.")
    return values


def repeats_prompt(chat: list[Message], prompt: Cell) -> bool:
    """Return whether the chat holds all the prompt's text, so that the prompt adds nothing."""
    if is_conversation(prompt.value):
        texts = [turn["content"] for turn in conversation(prompt.value, prompt.where)]
    elif prompt.is_transcript:
        texts = [turn["content"] for turn in _transcript(prompt.text)]
    else:
        texts = [str(prompt.value)]
    said = " ".join(" ".join(turn["content"] for turn in chat).split())
    return all(" ".join(text.split()) in said for text in texts)


def _has_turns(value: Any) -> bool:
    """Return whether the value is a list of objects, of which the first names a speaker."""
    if not is_conversation(value):
        return False
    return any(key.strip().lower() in ("role", "from") for key in value[0])


def _unlearned(turns: list[Message]) -> list[Message]:
    return [turn | {"weight": 0} for turn in turns]


def _history(cell: Cell) -> list[Message]:
    """Return the turns of Alpaca's `history`, which is a list of [prompt, reply] pairs."""
    if cell.is_empty:
        return []
    turns: list[Message] = []
    for pair in decoded(cell.value, list, cell.where):
        if not isinstance(pair, list) or len(pair) != 2:
            raise UserError(f"{cell.where}: expected [prompt, reply] pairs, got {pair!r:.60}.")
        turns.append({"role": "user", "content": as_text(pair[0], cell.where)})
        turns.append({"role": "assistant", "content": as_text(pair[1], cell.where)})
    return turns


def _transcript(text: str) -> list[Message]:
    """Return the turns of a "Human: ... Assistant: ..." text, without the empty ones."""
    pieces = _HH_TURN.split(text)[1:]
    return [
        {"role": "user" if speaker == "Human" else "assistant", "content": said.strip()}
        for speaker, said in zip(pieces[::2], pieces[1::2], strict=True)
        if said.strip()
    ]
