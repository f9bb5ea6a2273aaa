"""Finds the rows that nobody would train on: empty, repetitive and truncated ones."""

import re

from determined_llm.curation.reasons import CUT, EMPTY, REPEATS
from determined_llm.curation.rows import InputSurvey
from determined_llm.data.reading.layouts import ReadRow
from determined_llm.rendering.messages import REASONING_KEYS, Message, split_reasoning
from determined_llm.rendering.records import Chat, Pair, Text

# A loop is looked for in this part of a text. So a reply may begin well, and end in any way.
_LOOP_START = 0.45
_LOOP_END = 0.95
_FEWEST_REPEATS = 4.5  # A text that is one word ten times has so many in that part.
_SHORTEST_LOOP = 12
_SHORTEST_LOOP_OF_SIGNS = 100
# Two letters in a row, or one outside ASCII. Grids of digits and tags such as `O O O` have neither.
_WORD = re.compile(r"[^\W\d_]{2}|(?![\0-\x7f])[^\W\d_]")


def flaw_in_row(read: ReadRow, survey: InputSurvey) -> str | None:
    """Return the reason to drop a row as junk, or None. `survey` describes the row's input.

    A reply that is there to be avoided may be junk: a pair's rejected one, and one with
    `label: false`. A row needs a reply only if the input's other rows have one.
    """
    record = read.record
    if record is None:
        return EMPTY
    if isinstance(record, Text):
        return REPEATS if repeats_itself(record.text) else None
    chat = record.chosen if isinstance(record, Pair) else record
    if not isinstance(chat, Chat):
        return None
    if all(turn["role"] in ("system", "assistant") for turn in chat.messages):
        return EMPTY
    if survey.holds_only_prompts:  # Their earlier replies are not learned.
        return _first_flaw(chat.messages[-1:], may_be_empty=True)
    replies = [turn for turn in chat.messages if turn["role"] == "assistant"]
    if not replies:
        # The leaderboard's rows that expect no call have no reply, and rewards score them.
        return EMPTY if survey.expects_reply and not read.is_from_leaderboard else None
    flaw = _first_flaw([turn for turn in replies if _is_learned(turn)], may_be_empty=False)
    flaw = flaw or (CUT if read.is_truncated else None)
    return None if flaw and read.is_bad_example else flaw


def flaw_in(text: str) -> str | None:
    """Return the reason to drop a reply that has this text and no tool call, or None."""
    if repeats_itself(text):
        return REPEATS
    if text.lstrip().startswith("<think>") and "</think>" not in text:
        return CUT
    _, answer = split_reasoning(text)
    return None if answer.strip() else EMPTY


def repeats_itself(text: str) -> bool:
    """Return whether about the second half of a text is one passage, over and over."""
    part = text[int(len(text) * _LOOP_START) : round(len(text) * _LOOP_END)]
    if len(part) < _SHORTEST_LOOP:
        return False
    period = part.find(part[: len(part) // 2], 1)
    if period < 0 or len(part) + 1 < period * _FEWEST_REPEATS or part[period:] != part[:-period]:
        return False
    passage = part[: 2 * period]
    if _WORD.search(passage):
        return True
    return len(part) >= _SHORTEST_LOOP_OF_SIGNS and not any(map(str.isalnum, passage))


def _first_flaw(turns: list[Message], may_be_empty: bool) -> str | None:
    for turn in turns:
        if turn["role"] != "assistant":
            continue
        if any(repeats_itself(str(turn.get(key) or "")) for key in REASONING_KEYS):
            return REPEATS
        flaw = flaw_in(turn["content"])
        if flaw and not (flaw == EMPTY and (may_be_empty or turn.get("tool_calls"))):
            return flaw
    return None


def _is_learned(turn: Message) -> bool:
    return turn.get("weight") != 0 and bool(turn.get("train", True))
