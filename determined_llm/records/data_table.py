"""The report's table of a job's data, and the reasons for which a data row is dropped."""

from typing import Any

DROP_REASONS = {
    "overlong": "longer than data.max_length",
    "no_labels": "no reply to learn from",
    "no_prompt": "no prompt",
    "bad_example": "marked `label: false`",
    "cut": "marked `finish_reason: length`, so the reply is not whole",
    "no_pair": "not two different replies to one prompt",
    "empty": "empty",
}
"""The keys of a source's `counts` that count dropped rows, each with the words that users see.

The other keys count rows that were kept, such as those that became several examples.
"""


def data_table(summary: dict[str, Any]) -> list[list[str]]:
    """Return a header, and a row for each source in the `data` section of a run's `job.yaml`."""
    table = [["split", "source", "examples", "tokens", "labelled", "median length", "dropped"]]
    for split in ("train", "validation"):
        for source in summary.get(split, []):
            sizes = [source["examples"], source["tokens"], source["labelled_tokens"]]
            sizes.append(round(source["length"]["median"]))
            dropped = _describe_dropped(source.get("counts", {}))
            table.append([split, source["path"], *(f"{size:,}" for size in sizes), dropped])
    return table


def _describe_dropped(counts: dict[str, int]) -> str:
    phrases = [f"{counts[key]:,} {words}" for key, words in DROP_REASONS.items() if key in counts]
    return "; ".join(phrases)
