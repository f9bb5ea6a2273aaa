"""The sections `data` and `input`, which say where rows come from, and their problems."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from determined_llm.config.fields import Count, Section, SpecialTokens
from determined_llm.config.tasks import TaskSpec

ColumnRole = Literal[
    "text", "prompt", "context", "completion", "system", "history",
    "messages", "tools", "chosen", "rejected", "input_ids", "labels", "label", "margin",
]  # fmt: skip
TEMPLATE_KEYS = {"template_arguments", "special_tokens"}
"""The keys, in both `data` and `generation`, that say how the chat template is applied."""

_DATA = "hyperparameters.data"
_CHAT_KEYS = {"overlong", "chat_template", "system", "prompt_template", *TEMPLATE_KEYS}
_PROMPT_ROLES = {"prompt", "context", "messages", "text", "history", "tools"}


def _not_zero(share: float) -> float:
    if share == 0:
        raise ValueError("0 would leave no rows")
    return share


class Source(Section):
    """One place that rows come from. A plain path is short for `{path: PATH}`."""

    path: str = Field(min_length=1)
    """The rows are in this file, folder, glob or `save_to_disk` folder, on a disk or in object
    storage. It may also name a data set on the Hub."""
    weight: float | None = Field(default=None, ge=0)
    """This source's share of the examples in each epoch. Give a weight to all sources or to none.
    By default each example is used once in an epoch."""
    fraction: Annotated[float, AfterValidator(_not_zero)] = Field(default=1.0, gt=-1, le=1)
    """Use only this share of the rows, evenly spread. `-0.1` uses the rows that `0.1` leaves
    out."""
    by: list[str] | None = None
    """With `fraction`, rows that have the same values in these columns are used or left out
    together. `[]` means all columns. By default each row is chosen alone."""
    columns: dict[ColumnRole, str] | None = None
    """Each entry `ROLE: COLUMN` says what one of your columns holds, as in `prompt: question`. For
    this source, it replaces `data.columns`."""
    encoding: str | None = None
    """The encoding, such as `cp1252`, of text files that are not UTF-8 and have no byte-order
    mark."""
    multiline: bool = False
    """Allow a quoted cell of a table to hold lines that each look like a whole row. Otherwise such
    a cell is refused, since a stray quote is the likelier cause."""
    subset: str | None = None
    """The configuration to read, for a data set on the Hub that has several."""
    split: str | None = None
    """The split to read. By default it is `train`, or `validation` for `data.validation`, or `test`
    for `input`. On the Hub, `train[:N]` is the first N rows. In a folder, `all` is every file."""
    revision: str | None = None
    """The branch, tag or commit of a data set on the Hub. By default it is the main branch."""
    files: str | None = None
    """Read only the files that match this pattern, of a data set on the Hub."""


def _named_sources(value: object) -> object:
    """Expand the short forms of sources into `{name: {path: ...}}`. An only source is named ""."""
    if isinstance(value, str):
        return {"": {"path": value}}
    if isinstance(value, list):
        return {str(item): {"path": item} for item in value}
    if isinstance(value, dict):
        is_one_source = "path" in value or (value and set(value) <= set(Source.model_fields))
        if is_one_source:
            return {"": value}
        return {
            name: {"path": source} if isinstance(source, str) else source
            for name, source in value.items()
        }
    raise ValueError("expected a path, a list of paths, or a mapping of named sources")


Sources = Annotated[dict[str, Source], BeforeValidator(_named_sources), Field(min_length=1)]


class Data(Section):
    """The rows that a job trains and validates on, and how they become tokens."""

    train: Sources
    """The rows to train on: a path, one source, a list of paths, or a mapping from names to
    sources."""
    validation: Sources | None = None
    """The rows to validate on, in the same forms as `train`, or `false` for no validation. By
    default some rows are held out of `train`."""
    holdout: float | None = Field(default=None, ge=0, lt=1)
    """The share of each source that is held out for validation. By default it is 5%, but at most
    200 examples."""
    max_length: Annotated[Count, Field(ge=2)] | None = None
    """The most tokens in one example, or in one block of plain text. By default it is the model's
    limit, but at most 2,048."""
    columns: dict[ColumnRole, str] | None = None
    """Each entry `ROLE: COLUMN` says what one of your columns holds, as in `prompt: question`. By
    default the usual names of columns are recognised. It is saved with the model."""
    system: str | None = Field(default=None, min_length=1)
    """Rows that have no system prompt get this one. It is saved with the model."""
    prompt_template: str | None = None
    """This text makes the prompt from a row's columns, as in `Ticket: {text}`. It is saved with
    the model."""
    chat_template: str | None = None
    """The chat template, as Jinja text or as a file. By default it is the model's template."""
    template_arguments: dict[str, Any] = {}
    """These variables are passed to the chat template, such as `enable_thinking: false`. They are
    saved with the model."""
    special_tokens: SpecialTokens | None = None
    """When a user, system or tool turn spells out a special token, `text` keeps that as plain text,
    and `parse` makes it the token. By default it is `text`. It is saved with the model."""
    overlong: Literal["drop", "truncate", "error"] | None = None
    """What happens to an example that is longer than `max_length`. By default it is dropped, and a
    source that would lose over 5% of its rows is refused. Truncating loses the end token."""
    may_drop: list[Literal["text", "calls", "reasoning"]] = []
    """The chat template may leave these parts of a reply out. A template that leaves out any other
    part is refused."""
    shard_mb: float = Field(default=32, ge=0.001)
    """A large source is tokenized in shards, each of about this many megabytes of text."""
    cache: str | None = None
    """The folder in which tokenized data is kept. By default it is `$DETLLM_CACHE`, or else
    `$HF_HOME/detllm`."""

    @property
    def shard_bytes(self) -> int:
        """Return `shard_mb` in bytes."""
        return round(self.shard_mb * 1e6)


def problems(data: Data, task: str, data_task: TaskSpec) -> Iterator[str]:
    """Yield an error message for each key of `data` that does not suit the others or the task.

    `task` is the name of the job's task, and `data_task` the task that the data is tokenized for.
    """
    yield from _source_problems(data)
    if task == "tokenizer":
        for key in sorted(data.model_fields_set - {"train", "columns"}):
            yield f"{_DATA}.{key}: task tokenizer does not use it. Remove it."
        if any(source.weight for source in data.train.values()):
            yield (
                f"{_DATA}.train: task tokenizer reads sources whole. Use `fraction`, not `weight`."
            )
    if data_task.reads_plain_text:
        for key in sorted(data.model_fields_set & _CHAT_KEYS):
            yield f"{_DATA}.{key}: pretraining cuts plain text into blocks. Remove it."
    if data_task.rows not in ("replies", "text", None) and data.overlong == "truncate":
        yield f"{_DATA}.overlong: a cut row is not the one that was preferred or asked. Use drop."
    yield from _column_problems(data, task, data_task)


def _source_problems(data: Data) -> Iterator[str]:
    weights = [source.weight for source in data.train.values()]
    if None in weights and any(weight is not None for weight in weights):
        yield f"{_DATA}.train: only some sources have a `weight`. Give one to all, or to none."
    if all(weight == 0 for weight in weights):
        yield f"{_DATA}.train: every weight is 0. Give some source a positive weight."
    if any(source.weight is not None for source in (data.validation or {}).values()):
        yield f"{_DATA}.validation: validation sets are scored whole. Remove `weight`."
    if data.validation and data.holdout:
        yield f"{_DATA}.holdout: there is a `validation` source already. Remove one of the two."


def _column_problems(data: Data, task: str, data_task: TaskSpec) -> Iterator[str]:
    roles: set[str] = set(data.columns or ())
    for source in [*data.train.values(), *(data.validation or {}).values()]:
        roles.update(source.columns or ())
    if data.prompt_template:
        for role in sorted(roles & _PROMPT_ROLES):
            yield (
                f"{_DATA}.columns.{role}: `prompt_template` makes the prompt. "
                "Name the column there."
            )
    if "label" in roles and not data_task.reads_good_or_bad:
        yield f"{_DATA}.columns.label: task {task} does not read it. Remove it."
    if "margin" in roles and not data_task.gives_scores:
        yield f"{_DATA}.columns.margin: task {task} does not read it. Remove it."
