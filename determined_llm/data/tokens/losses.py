"""Refuses to lose the user's data, unless the job asks for that."""

from collections.abc import Iterator
from typing import Any

from determined_llm.config.data_settings import Data, Source
from determined_llm.data.reading.tables import describe_joined_lines
from determined_llm.utils.errors import raise_problems

_MOST_OVERLONG = 0.05
_REMEDIES = {
    "text": "Set `data.chat_template` to one that writes it",
    "calls": "Give each call its own turn",
    "reasoning": "Check `data.template_arguments`, or set `data.chat_template` to one that does",
}


def refuse_losses(key: str, source: Source, account: dict[str, Any], data: Data) -> None:
    """`key` is the source's place in the job, and `account` says what became of its rows."""
    problems = _losses(source, account, data)
    raise_problems([f"{key}: in {source.path}, {problem}" for problem in problems])


def _losses(source: Source, account: dict[str, Any], data: Data) -> Iterator[str]:
    counts = account["counts"]
    rows = counts.get("rows", 0) - counts.get("not_sampled", 0)

    def some(what: str) -> str:
        return f"{counts[what]:,} of {rows:,} rows (first: {account['first_dropped'][what]})"

    if data.overlong is None and counts.get("overlong", 0) > _MOST_OVERLONG * rows:
        yield (
            f"{some('overlong')} are longer than data.max_length, and would be lost. "
            f"{describe_needed_length(account)} To train without them, write `data.overlong: drop`."
        )
    for part, remedy in _REMEDIES.items():
        if f"lost_{part}" in counts and not _may_drop(part, data):
            yield (
                f"{some(f'lost_{part}')} have {part} that the chat template does not write. "
                f"{remedy}. To train without, write `data.may_drop: [{part}]`."
            )
    if "joined_lines" in counts and not source.multiline:
        yield describe_joined_lines(account["first_dropped"]["joined_lines"])


def describe_needed_length(account: dict[str, Any]) -> str:
    if "measured_in_part" in account["counts"]:  # Only the opening of a huge row is tokenized.
        return f"The longest has over {account['longest']:,} tokens, so split such rows."
    return f"`data.max_length: {account['longest']}` keeps them, if the model reads so much."


def _may_drop(part: str, data: Data) -> bool:
    switches = data.template_arguments.items()
    turns_thinking_off = any("think" in name and not value for name, value in switches)
    return part in data.may_drop or (part == "reasoning" and turns_thinking_off)
