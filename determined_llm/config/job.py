"""The job: everything under `hyperparameters` in an experiment file."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator

Task = Literal["sft", "pretrain", "prepare", "tokenizer"]
TRAINING_TASKS = ("sft", "pretrain")

ColumnRole = Literal[
    "text", "prompt", "context", "completion", "system", "history",
    "messages", "tools", "chosen", "rejected", "input_ids", "labels",
]  # fmt: skip


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


Count = Annotated[int, BeforeValidator(_whole), Field(gt=0)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class Source(Section):
    """Where rows come from."""

    path: str = Field(min_length=1)
    weight: float | None = Field(None, ge=0)
    fraction: float = Field(1.0, gt=0, le=1)
    columns: dict[ColumnRole, str] | None = None
    encoding: str | None = None
    subset: str | None = None
    split: str | None = None
    revision: str | None = None
    files: str | None = None


def named_sources(value: Any) -> Any:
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


Sources = Annotated[dict[str, Source], BeforeValidator(named_sources), Field(min_length=1)]


class Data(Section):
    train: Sources
    validation: Sources | None = None
    holdout: float | None = Field(None, ge=0, lt=1)
    max_length: Annotated[Count, Field(ge=2)] | None = None
    columns: dict[ColumnRole, str] | None = None
    chat_template: str | None = None
    overlong: Literal["drop", "truncate", "error"] = "drop"
    cache: str | None = None


class Model(Section):
    name: str = Field(min_length=1)
    revision: str | None = None
    tokenizer: str | None = None
    config: dict[str, Any] = {}
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    trust_remote_code: bool = False


class Tokenizer(Section):
    algorithm: Literal["bpe", "unigram"] = "bpe"
    vocab_size: Annotated[Count, Field(ge=300)]
    merge_into: str | None = None


class Job(Section):
    task: Task
    global_batch_size: Count | None = None
    micro_batch_tokens: Count | None = None
    model: Model | None = None
    lora: dict[str, Any] | None = None
    data: Data
    training: dict[str, Any] = {}
    samples: int = Field(0, ge=0)
    prepare_for: Literal["sft", "pretrain"] | None = None
    tokenizer: Tokenizer | None = None
    output: str | None = None

    @field_validator("model", mode="before")
    @classmethod
    def _model_by_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @field_validator("lora", mode="before")
    @classmethod
    def _lora_switch(cls, value: Any) -> Any:
        return ({} if value else None) if isinstance(value, bool) else value

    @field_validator("data", mode="before")
    @classmethod
    def _validation_switch(cls, value: Any) -> Any:
        if isinstance(value, dict) and value.get("validation") is False:
            if value.get("holdout"):
                raise ValueError("`holdout` needs validation. Remove it, or `validation: false`")
            return {"holdout": 0, **value, "validation": None}
        return value

    @property
    def base_model(self) -> Model:
        assert self.model is not None, "validation requires a model for this task"
        return self.model
