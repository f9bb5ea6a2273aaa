"""The config section `curate`, which says which rows of a job's `input` are dropped."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from determined_llm.config.data import Source
from determined_llm.config.fields import Count, Names, Section, as_list

DEFAULT_OUTPUT = "curated.jsonl"
"""The name of the file of kept rows, if the job names no `output`."""

_SUFFIX = ".jsonl"


def _as_sources(value: object) -> object:
    """Accept one source for a list of them, and a path for `{path: PATH}`."""
    listed = [value] if isinstance(value, dict) else as_list(value)
    if not isinstance(listed, list):
        return listed
    return [{"path": item} if isinstance(item, str) else item for item in listed]


class Curate(Section):
    """Which rows the task `curate` drops. Empty, repetitive and truncated replies always go."""

    duplicates: Literal["near", "exact", "keep"] = "near"
    """`exact` drops each row that equals an earlier one apart from case and spacing. `near` also
    drops rows that differ from an earlier one only by small edits, and `keep` drops neither."""
    exclude: Annotated[list[Source], BeforeValidator(_as_sources)] = Field(default=[])
    """Rows that ask a prompt of these test sets are dropped. Each is given like `input`."""
    filters: Names = Field(default=[])
    """Your functions, as `FILE.py:NAME`. Each gets a row as a dict, and says whether to keep it."""
    min_reward: float | None = None
    """With `rewards` or a judge, answers whose reward is below this are dropped."""
    best: Count | None = None
    """At most this many answers are kept for a prompt. By default it is 1 if answers are scored,
    and otherwise all that differ."""
    pairs: bool = False
    """Write a prompt's best and worst answer as a pair for `dpo`. Two answers of equal reward make
    no pair."""


def dropped_name(output: str) -> str:
    """Return the name of the list of dropped rows: `clean.dropped.jsonl` for `clean.jsonl`."""
    return f"{output.removesuffix(_SUFFIX)}.dropped{_SUFFIX}"


def report_name(output: str) -> str:
    """Return the name of the page beside the output: `clean.report.html` for `clean.jsonl`."""
    return f"{output.removesuffix(_SUFFIX)}.report.html"


def problems(curate: Curate, output: str | None) -> Iterator[str]:
    """Yield an error message for each setting of a `curate` job that could not be applied."""
    # CSV and Parquet would change some values, such as the arguments of tool calls.
    if output and not output.endswith(_SUFFIX):
        yield f"hyperparameters.output: expected a {_SUFFIX} file, got {output!r}."
    for index, source in enumerate(curate.exclude):
        if source.weight is not None:
            yield f"hyperparameters.curate.exclude.{index}.weight: nothing is mixed. Remove it."
