"""Reports what happened to a source's rows during tokenization, and rejects silent data loss.

An *account* is a dict of statistics about one source. A *finding* is something that was counted for
a row: a reason for dropping it, such as `overlong`, or a remark on a row that was kept.
"""

import collections
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from determined_llm.config.data import Data, Source
from determined_llm.data.reading.tables import describe_joined_lines
from determined_llm.data.tokens.short_replies import ShortReplies
from determined_llm.records.data_table import DROP_REASONS
from determined_llm.utils.errors import raise_problems

Account = dict[str, Any]
"""The dict that `Encoder.account` returns. A stored account also has its examples' `digest`.

`counts` has the total under `rows`, and the number of rows with each finding. `first_dropped` maps
each finding to the location of the first such row, even if that row was kept. A source with
pictures also counts `pictures` and `picture_tokens`, and has the `processor` that made them tokens.
"""

_MAX_OVERLONG_SHARE = 0.05
_REMEDIES = {
    "text": "Set `data.chat_template` to one that writes it",
    "calls": "Give each call its own turn",
    "reasoning": "Check `data.template_arguments`, or set `data.chat_template` to one that does",
}
# These two tables describe what was found in rows that are kept.
_NOTES = {
    "split": "became several examples, as the template rewrites a reply once it is history",
}
_WARNINGS = {
    "lost_text": "have text that the chat template leaves out or changes. Set "
    "`data.chat_template` to one that writes it",
    "lost_calls": "have tool calls that the chat template leaves out. Give each call its own turn",
    "lost_reasoning": "have reasoning that the chat template leaves out. Check "
    "`data.template_arguments`, or set `data.chat_template` to one that writes it",
    "thinking_off": "have reasoning, which is learned, but the template's prompt turns thinking "
    "off. Turn it on in `data.template_arguments`, as with `enable_thinking: true`",
    "stops_early": "have a reply that spells a stop token, where the model will learn to stop. "
    "Remove it from the reply",
    "special_as_text": "spell a special token in a user, system or tool turn, where it stays "
    "text. `data.special_tokens: parse` makes it the token",
    "special_parsed": "spell a special token in a user, system or tool turn, where "
    "`data.special_tokens: parse` makes it the token",
}


def add_up(several_counts: Iterable[Mapping[Any, int]]) -> dict[Any, int]:
    """Return the sum of several tables of counts, sorted by their keys."""
    total: collections.Counter[Any] = collections.Counter()
    for counts in several_counts:
        total.update(counts)
    return dict(sorted(total.items()))


def join_accounts(accounts: list[Account]) -> Account:
    """Return one account for a source, given those of its shards in order."""
    joined: Account = {}
    for name in ("counts", "layouts"):
        joined[name] = add_up(account[name] for account in accounts)
    for name in ("unused_columns", "template_changes", "systems"):
        with_repeats = []
        for account in accounts:
            with_repeats += account[name]
        joined[name] = list(dict.fromkeys(with_repeats))
    replies = ShortReplies.joined(account["short_replies"] for account in accounts)
    joined["short_replies"] = replies.prompts
    joined["longest"] = max(account["longest"] for account in accounts)
    firsts = collections.ChainMap(*(account["first_dropped"] for account in accounts))
    joined["first_dropped"] = dict(sorted(firsts.items()))
    for account in accounts:
        if "processor" in account:
            joined["processor"] = account["processor"]
    return joined


def refuse_lost_data(key: str, source: Source, account: Account, data: Data) -> None:
    """Raise `UserError` if tokenizing lost part of a source, unless the job allows that loss.

    - Over 5% of the rows are too long. Setting `data.overlong` allows this.
    - The chat template omits text, tool calls or reasoning. `data.may_drop` allows this, and
      omitted reasoning is also allowed if the template arguments turn thinking off.
    - Stray quotes seem to merge rows of a CSV or TSV file. The source's `multiline` allows this.

    `key` is the source's key in the job config, for the message.
    """
    problems = _describe_lost_data(source, account, data)
    raise_problems([f"{key}: in {source.path}, {problem}" for problem in problems])


def _describe_lost_data(source: Source, account: Account, data: Data) -> Iterator[str]:
    counts = account["counts"]
    rows = counts.get("rows", 0) - counts.get("not_sampled", 0)

    def rows_with(finding: str) -> str:
        return f"{counts[finding]:,} of {rows:,} rows (first: {account['first_dropped'][finding]})"

    if data.overlong is None and counts.get("overlong", 0) > _MAX_OVERLONG_SHARE * rows:
        yield (
            f"{rows_with('overlong')} are longer than data.max_length, and would be lost. "
            f"{_describe_needed_length(account)} To train without them, write "
            "`data.overlong: drop`."
        )
    for part, remedy in _REMEDIES.items():
        if f"lost_{part}" in counts and not _may_drop(part, data):
            yield (
                f"{rows_with(f'lost_{part}')} have {part} that the chat template does not write. "
                f"{remedy}. To train without, write `data.may_drop: [{part}]`."
            )
    if "joined_lines" in counts and not source.multiline:
        yield describe_joined_lines(account["first_dropped"]["joined_lines"])


def _describe_needed_length(account: Account) -> str:
    # Only a prefix of a huge row is tokenized, so `longest` is a lower bound.
    if "measured_in_part" in account["counts"]:
        return f"The longest has over {account['longest']:,} tokens, so split such rows."
    remedy = f"`data.max_length: {account['longest']}` keeps them, if the model reads so much."
    if "overlong_with_pictures" in account["counts"]:
        remedy += " `images.max_pixels` or `images.processor` can give their pictures fewer tokens."
    return remedy


def _may_drop(part: str, data: Data) -> bool:
    switches = data.template_arguments.items()
    turns_thinking_off = any("think" in name and not value for name, value in switches)
    return part in data.may_drop or (part == "reasoning" and turns_thinking_off)


def why_empty(account: Account) -> str:
    """Return sentences that say why a source gave no example, and what to do about it."""
    reasons = [
        f"{account['counts'][reason]} {text} (first: {account['first_dropped'][reason]})"
        for reason, text in DROP_REASONS.items()
        if reason in account["counts"]
    ]
    if not reasons:
        return "It is empty."
    remedy = "Check `data.max_length` and `data.columns`."
    if "overlong" in account["counts"]:
        remedy = _describe_needed_length(account)
    return f"Dropped: {'; '.join(reasons)}. {remedy}"


def row_remarks(account: Account, which: str = "") -> tuple[list[str], list[str]]:
    """Return `(notes, warnings)`: messages about the rows that were dropped, changed or suspect.

    `which` is inserted before the row count. Example: `"the first "` gives "2 of the first 300
    rows".
    """
    counts = account.get("counts", {})
    rows = f"{which}{counts.get('rows', 0):,} rows"
    changes = account.get("template_changes", [])
    notes = [f"the chat template was changed: {change}" for change in changes]
    warnings: list[str] = []
    for finding, text in (DROP_REASONS | _NOTES | _WARNINGS).items():
        if finding not in counts:
            continue
        share = f"{counts[finding]:,} of {rows}"
        remark = f"dropped {share}: {text}" if finding in DROP_REASONS else f"{share} {text}"
        remark += f" (first: {account['first_dropped'][finding]})"
        if finding == "empty" or finding in _NOTES:
            notes.append(remark)
        else:
            warnings.append(remark)
    if "truncated" in counts:
        warnings.append(f"truncated {counts['truncated']:,} rows, which lose their end token")
    return notes, warnings
