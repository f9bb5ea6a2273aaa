"""The sections of a job that say where rows come from."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from determined_llm.config.fields import Count, Section, SpecialTokens

ColumnRole = Literal[
    "text", "prompt", "context", "completion", "system", "history",
    "messages", "tools", "chosen", "rejected", "input_ids", "labels", "label", "margin",
]  # fmt: skip


def _not_zero(share: float) -> float:
    if share == 0:
        raise ValueError("0 would leave no rows")
    return share


class Source(Section):
    """Where rows come from."""

    path: str = Field(min_length=1)
    """A file, folder, glob or `save_to_disk` folder, on a disk or in object storage, or a Hub
    data set."""
    weight: float | None = Field(default=None, ge=0)
    """Its share of each epoch's examples. Give it for all sources or none."""
    fraction: Annotated[float, AfterValidator(_not_zero)] = Field(default=1.0, gt=-1, le=1)
    """Use this share of the rows, evenly spread. `-0.1` uses the rows that `0.1` leaves out."""
    by: list[str] | None = None
    """With `fraction`: rows that agree in these columns are used or left out together. `[]` means
    all columns."""
    columns: dict[ColumnRole, str] | None = None
    """`{role: your column}`, in place of `data.columns`."""
    encoding: str | None = None
    """For text files that are not UTF-8 and have no byte-order mark, such as `cp1252`."""
    multiline: bool = False
    """Whether a table's quoted cell may hold lines that each look like a row."""
    subset: str | None = None
    """A Hub data set's configuration."""
    split: str | None = None
    """By default `train`, or `validation` under that key. On the Hub, `train[:N]` is its first N
    rows. Of a folder, `all` is every file."""
    revision: str | None = None
    """A Hub data set's branch, tag or commit."""
    files: str | None = None
    """A pattern that narrows a Hub data set to some of its files."""


def _named_sources(value: object) -> object:
    """Expand the short forms of a source into `{name: {path: ...}}`."""
    if isinstance(value, str):
        return {"": {"path": value}}
    if isinstance(value, list):
        return {str(item): {"path": item} for item in value}
    if isinstance(value, dict):
        if "path" in value or (value and set(value) <= set(Source.model_fields)):
            return {"": value}
        return {
            name: {"path": source} if isinstance(source, str) else source
            for name, source in value.items()
        }
    raise ValueError("expected a path, a list of paths, or a mapping of named sources")


Sources = Annotated[dict[str, Source], BeforeValidator(_named_sources), Field(min_length=1)]


class Data(Section):
    """What is trained on."""

    train: Sources
    """A source, a list of paths, or named sources."""
    validation: Sources | None = None
    """The same forms, or `false`. By default it is held out of `train`."""
    holdout: float | None = Field(default=None, ge=0, lt=1)
    """The share of each source to hold out. By default 5%, at most 200 examples."""
    max_length: Annotated[Count, Field(ge=2)] | None = None
    """Tokens in an example or block. By default the model's limit, at most 2,048."""
    columns: dict[ColumnRole, str] | None = None
    """`{role: your column}`, where the layout is not recognised. It is saved with the model."""
    system: str | None = Field(default=None, min_length=1)
    """The system prompt of rows that have none. It is saved with the model."""
    prompt_template: str | None = None
    """Makes the prompt from a row's columns, as in `Ticket: {text}`. It is saved with the model."""
    chat_template: str | None = None
    """Jinja text, or a file. By default the model's."""
    template_arguments: dict[str, Any] = {}
    """The chat template's switches, such as `enable_thinking`. They are saved with the model."""
    special_tokens: SpecialTokens | None = None
    """What a special token's spelling becomes in a user, system or tool turn. By default `text`.
    It is saved with the model."""
    overlong: Literal["drop", "truncate", "error"] | None = None
    """What becomes of a longer example. By default it is dropped, and a source that would lose over
    5% of its rows is refused. Truncating loses the end token."""
    may_drop: list[Literal["text", "calls", "reasoning"]] = []
    """The parts of a reply that the chat template may leave out. By default that is refused."""
    shard_mb: float = Field(default=32, ge=0.001)
    """A larger source is tokenized in shards of about so many megabytes of text."""
    cache: str | None = None
    """Where tokens are kept. By default `$DETLLM_CACHE`, else `$HF_HOME/detllm`."""

    @property
    def shard_bytes(self) -> int:
        return round(self.shard_mb * 1e6)
