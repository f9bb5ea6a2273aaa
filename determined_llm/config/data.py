"""The config sections `data` and `input`, which say where a job's data comes from.

`Source` describes one file, folder or Hub data set, and is also the type of `input`. `Data` is the
section `data`: the training and validation sources, and how they are tokenized. `problems`
validates a `Data` against the job's task. A row is one record of a source, such as a line of JSONL.
"""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from determined_llm.config.fields import Count, Section, SpecialTokens
from determined_llm.config.tasks import TaskSpec

ColumnRole = Literal[
    "text", "prompt", "context", "completion", "system", "history",
    "messages", "tools", "chosen", "rejected", "input_ids", "labels", "label", "margin", "image",
]  # fmt: skip
"""The meanings that a column can have. `columns` maps these roles to the user's column names."""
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
    """A file, folder, glob or `save_to_disk` folder, on a disk or in object storage, or the name of
    a data set on the Hub."""
    weight: float | None = Field(default=None, ge=0)
    """This source's share of the examples in each epoch. Give a weight to all sources or to none.
    By default each example is used once in an epoch."""
    fraction: Annotated[float, AfterValidator(_not_zero)] = Field(default=1.0, gt=-1, le=1)
    """Use only this share of the rows, evenly spread. `-0.1` uses the rows that `0.1` leaves
    out."""
    by: list[str] | None = None
    """With `fraction`, rows that have the same values in these columns are used or left out
    together. `[]` means all columns. By default each row is chosen independently."""
    columns: dict[ColumnRole, str] | None = None
    """Each entry `ROLE: COLUMN` says what one of your columns holds, as in `prompt: question`. For
    this source, it replaces `data.columns`."""
    encoding: str | None = None
    """The encoding, such as `cp1252`, of text files that are not UTF-8 and have no byte-order
    mark."""
    multiline: bool = False
    """Allow a quoted CSV or TSV cell to span lines that each look like a complete row. Otherwise
    such a cell is an error, since a stray quote is the likelier cause."""
    subset: str | None = None
    """The configuration to read, for a data set on the Hub that has several."""
    split: str | None = None
    """The split to read. By default it is `train`, or `validation` for `data.validation`, or `test`
    for `input` (`train` in `curate`). On the Hub, `train[:N]` is the first N rows. In a folder,
    `all` is every file."""
    revision: str | None = None
    """The branch, tag or commit of a data set on the Hub. By default it is the main branch."""
    files: str | None = None
    """For a data set on the Hub, read only the files that match this pattern."""


def _named_sources(value: object) -> object:
    """Normalize the accepted ways of writing sources to `{name: {"path": ..., ...}}`.

    A bare path, or the mapping of a single source, gets the empty string as its name. Each path in
    a list is its own name, even if the list has one item. A mapping of named sources keeps its
    names.
    """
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
    """The section `data`: the rows to train and validate on, and how they are tokenized."""

    train: Sources
    """The rows to train on: a path, one source, a list of paths, or a mapping from names to
    sources."""
    # This type rejects `false`. `Job._expand_validation_switch` in job.py converts
    # `validation: false` to `validation=None, holdout=0` before this class is validated.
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
    default the usual names of columns are recognised. `image: none` says that no column holds
    pictures. It is saved with the model."""
    system: str | None = Field(default=None, min_length=1)
    """Rows that have no system prompt get this one. It is saved with the model."""
    prompt_template: str | None = None
    """A template that builds the prompt from a row's columns, as in `Ticket: {text}`. It is saved
    with the model."""
    chat_template: str | None = None
    """The chat template, as Jinja text or as a file. By default it is the model's template."""
    template_arguments: dict[str, Any] = {}
    """These variables are passed to the chat template, such as `enable_thinking: false`. They are
    saved with the model."""
    special_tokens: SpecialTokens | None = None
    """How to tokenize a special token's string, such as `<eos>`, inside a user, system or tool
    message. The value `text` (the default) treats it as ordinary characters, and the value `parse`
    turns it into the special token. The setting is saved with the model."""
    overlong: Literal["drop", "truncate", "error"] | None = None
    """What to do with an example that is longer than `max_length`. By default it is dropped, but it
    is an error if a source would lose over 5% of its rows. Truncating removes the end token."""
    may_drop: list[Literal["text", "calls", "reasoning"]] = []
    """The parts of an assistant reply that the chat template is allowed to omit: its text, its tool
    calls or its reasoning. It is an error if the template omits a part that is not listed."""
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
    """Validate the section `data`, and yield an error message for each mistake.

    This finds keys that conflict with each other, and keys that the task does not use.

    `task` is the name of the job's task, and appears in the messages. `data_task` describes the
    task that the data is tokenized for. The two differ only for `prepare`, which tokenizes for
    another task. Example: with `task: prepare` and `prepare_for: dpo`, `task` is "prepare" and
    `data_task` is `TASKS["dpo"]`.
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
    # Preference pairs, labelled replies and GRPO's prompts must stay whole.
    needs_whole_rows = data_task.rows not in ("replies", "text", None)
    if needs_whole_rows and data.overlong == "truncate":
        yield (
            f"{_DATA}.overlong: truncating would change the replies that were rated, or the "
            "prompt that is to be answered. Use drop."
        )
    yield from _column_problems(data, task, data_task)


def _source_problems(data: Data) -> Iterator[str]:
    """Yield an error message for each misuse of `weight` or `holdout`."""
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
    """Yield an error message for each role in a `columns` mapping that the job would not read."""
    roles: set[str] = set(data.columns or ())
    for source in [*data.train.values(), *(data.validation or {}).values()]:
        roles.update(source.columns or ())
    if data.prompt_template:
        for role in sorted(roles & _PROMPT_ROLES):
            yield (
                f"{_DATA}.columns.{role}: `prompt_template` makes the prompt. "
                "Name the column there."
            )
    if "label" in roles and not data_task.reads_binary_labels:
        yield f"{_DATA}.columns.label: task {task} does not read it. Remove it."
    if "margin" in roles and not data_task.is_reward_model:
        yield f"{_DATA}.columns.margin: task {task} does not read it. Remove it."
