"""The job: everything under `hyperparameters` in an experiment file."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    ValidationInfo,
    field_validator,
    model_serializer,
)

from determined_llm.config.engines import ENGINES, EngineSpec
from determined_llm.config.tasks import TASKS, TaskSpec

TRAINING_TASKS = tuple(name for name, spec in TASKS.items() if spec.method)
if TYPE_CHECKING:
    Task = str
    TrainingTask = str
    EngineName = str
else:
    Task, TrainingTask, EngineName = (Literal[*names] for names in (TASKS, TRAINING_TASKS, ENGINES))
Divergence = Literal["reverse_kl", "forward_kl", "js_divergence", "alpha_divergence"]
DpoLoss = Literal[
    "sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair",
    "sppo_hard", "aot", "aot_unpaired", "apo_zero", "apo_down", "discopop", "sft", "udpo",
]  # fmt: skip
ColumnRole = Literal[
    "text", "prompt", "context", "completion", "system", "history",
    "messages", "tools", "chosen", "rejected", "input_ids", "labels",
]  # fmt: skip


def _whole(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


Quantization = Literal["nf4", "fp4", "int8"]
SpecialTokens = Literal["text", "parse"]
Names = Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(_as_list)]
DpoLosses = Annotated[list[DpoLoss], BeforeValidator(_as_list), Field(min_length=1)]
Count = Annotated[int, BeforeValidator(_whole), Field(gt=0)]


class Section(BaseModel):
    """The text under each field goes into the JSON Schema and docs/reference.md."""

    model_config = ConfigDict(
        extra="forbid", strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class Source(Section):
    """Where rows come from."""

    path: str = Field(min_length=1)
    """A file, folder, glob, `save_to_disk` folder or Hub data set."""
    weight: float | None = Field(default=None, ge=0)
    """Its share of each epoch's examples. Give it for all sources or none."""
    fraction: float = Field(default=1.0, gt=0, le=1)
    """Use this share of the rows, evenly spread. The rest is read but not tokenized."""
    columns: dict[ColumnRole, str] | None = None
    """`{role: your column}`, in place of `data.columns`."""
    encoding: str | None = None
    """For text files that are not UTF-8 and have no byte-order mark, such as `cp1252`."""
    subset: str | None = None
    """A Hub data set's configuration."""
    split: str | None = None
    """By default `train`, or `validation` under that key. A Hub split is downloaded whole."""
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
    """`{role: your column}`, where the layout is not recognised."""
    chat_template: str | None = None
    """Jinja text, or a file. By default the model's."""
    template_arguments: dict[str, Any] = {}
    """The chat template's switches, such as `enable_thinking`. They are saved with the model."""
    special_tokens: SpecialTokens | None = None
    """What a special token's spelling becomes in a user, system or tool turn. By default `text`.
    It is saved with the model."""
    overlong: Literal["drop", "truncate", "error"] = "drop"
    """What becomes of a longer example. Truncating loses its end token."""
    cache: str | None = None
    """Where tokens are kept. By default `$DETLLM_CACHE`, else `$HF_HOME/detllm`."""


class ModelConfig(Section):
    """`model: NAME` is short for `model: {name: NAME}`."""

    name: str | None = Field(default=None, min_length=1)
    """A Hub name, a folder, a run or search folder, a checkpoint UUID, `experiment:ID` for its
    best trial, or `registry:MODEL[/VERSION]`."""
    architecture: str | None = None
    """To train from scratch instead: a model type of transformers, such as `llama`."""
    revision: str | None = None
    """A Hub branch, tag or commit."""
    tokenizer: str | None = None
    """Any tokenizer for an `architecture`, or a merged one for a `name`."""
    config: dict[str, Any] = {}
    """Values for the model's config. Under LoRA, dropout only."""
    own_class: str | None = None
    """`FILE.py:CLASS`, a model class of your own."""
    modules: dict[str, str] = {}
    """`{pattern of module names: FILE.py:CLASS}`, modules of your own to swap in."""
    quantization: Quantization | None = None
    """How frozen weights are held. An adapter's base is quantized as it was in training."""
    dtype: Literal["float32", "bfloat16", "float16"] | None = None
    """By default float32; on a GPU that has it, bfloat16 for frozen weights."""
    attention: Literal["flash", "sdpa", "eager"] | None = None
    """By default FlashAttention where it is installed and fits, else SDPA, else eager."""
    trust_remote_code: bool = False
    """Whether code that comes with the model may run."""


class Dpo(Section):
    """The loss of the task `dpo`, under TRL's names."""

    beta: float = Field(default=0.1, gt=0)
    """How strongly the model is held to the reference."""
    loss_type: DpoLosses = ["sigmoid"]
    """A loss, or a list of losses to add up."""
    loss_weights: list[float] | None = None
    """One for each loss. By default 1."""
    label_smoothing: float = Field(default=0.0, ge=0, lt=1)
    """The share of wrong preferences, for `robust`, `udpo`, `exo_pair` and the `aot` losses."""
    f_divergence_type: Divergence = "reverse_kl"
    """The divergence from the reference."""
    f_alpha_divergence_coef: float = 0.5
    """For `alpha_divergence`."""
    ld_alpha: float | None = None
    """The weight of the tokens by which a reply is longer than the other."""
    use_weighting: bool = False
    """Weigh each pair by how likely the model finds it."""
    discopop_tau: float = 0.05
    """For `discopop`."""
    disable_dropout: bool = True
    """Switch all dropout off, LoRA's too."""


class Tokenizer(Section):
    """For the task `tokenizer`."""

    algorithm: Literal["bpe", "unigram"] = "bpe"
    """Byte-level BPE, or unigram with a fallback to bytes."""
    vocab_size: Annotated[Count, Field(ge=300)]
    """The number of tokens."""
    merge_into: str | None = None
    """A model or tokenizer whose vocabulary is extended."""


class Export(Section):
    """Where an export goes besides `output`."""

    registry: str | None = Field(default=None, min_length=1)
    """A name in Determined's model registry, which gains a version."""
    dvc: bool = False
    """Add it to the DVC project that `output` lies in, and push it to the default remote."""
    hub: str | None = Field(default=None, min_length=1)
    """A repository on the Hub. A new one is private."""


class Generation(Section):
    """How rows become prompts, and prompts answers."""

    max_new_tokens: Count = 256
    """The longest answer."""
    temperature: float = Field(default=0.0, ge=0)
    """0 is greedy."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Sample among the likeliest tokens that make up this share."""
    top_k: Count | None = None
    """Sample among this many of the likeliest tokens."""
    seed: int = 0
    """A row's random numbers follow from this and the row's number."""
    stop: Names = []
    """Texts that end an answer, and are cut from it."""
    prompt_template: str | None = None
    """Makes the prompt from a row's columns, as in `Translate: {sentence}`."""
    chat: bool | None = None
    """Whether a plain prompt is put in the chat template. By default, if the model has one."""
    template_arguments: dict[str, Any] | None = None
    """The chat template's switches, over those that the model was trained with."""
    special_tokens: SpecialTokens | None = None
    """As `data.special_tokens`. By default what the model was trained with, else `text`."""

    @model_serializer(mode="wrap")
    def _without_unset_later_keys(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Stored inference parts are known by these settings, and older ones lack these keys."""
        later = ("template_arguments", "special_tokens")
        return {k: v for k, v in dump(self).items() if v is not None or k not in later}


class EngineConfig(Section):
    """What generates."""

    name: EngineName = "local"
    """A model on each slot, one model split over all slots, or an OpenAI-compatible server."""
    batch_size: Count | None = None
    """Rows in progress on each engine. By default 64 on a CPU, 256 on a GPU, 16 for a server."""
    url: str | None = None
    """The server's address, such as `http://localhost:8000/v1`."""
    key_variable: str | None = None
    """The environment variable that holds the server's key."""
    retries: int = Field(default=5, ge=0)
    """How often a request is sent again to a server that is busy or away."""
    server_errors: Literal["stop", "record"] = "stop"
    """For a row that still gets a 500 after its retries: end the job so that it can resume, or
    write an error row."""

    @property
    def spec(self) -> EngineSpec:
        return ENGINES[self.name]


class Evaluation(Section):
    """What is scored. In a training job, only `metrics` and `rows` apply."""

    metrics: Names = []
    """On generated answers: `exact_match`, `token_f1`, `rouge`, or an `evaluate` module."""
    rows: Count | None = None
    """Score only the first rows. During training, 64 of the first validation set by default."""
    window: Annotated[Count, Field(ge=2)] | None = None
    """Tokens in a perplexity window. By default the model's limit, at most 2,048."""
    stride: Count | None = None
    """Tokens from one window to the next. By default the window."""
    lm_eval: Names = []
    """Tasks of lm-eval, by name or by YAML file."""
    against: str | None = None
    """A second model to score, or `base` for the one that training began with."""


class Job(Section):
    """Everything under `hyperparameters`."""

    task: Task
    """What the job does."""
    model: ModelConfig | None = None
    """The model."""
    data: Data | None = None
    """For training, `prepare` and `tokenizer`."""
    lora: dict[str, Any] | None = None
    """peft's `LoraConfig` names, or `true`. All linear layers by default."""
    training: dict[str, Any] = {}
    """`TrainingArguments` names."""
    global_batch_size: Count | None = None
    """Examples, blocks or pairs in one optimizer step, on any number of slots."""
    micro_batch_tokens: Count | None = None
    """Tokens in one forward pass: by default 1,024 on a CPU, else 8,192. A longer example goes
    alone."""
    padding: Literal["none", "longest", "max_length"] | None = None
    """By default none where the model allows it, and `max_length` on a TPU."""
    fp8: bool = False
    """Multiply in 8-bit floats, through torchao. It needs compute capability 8.9."""
    deepspeed: dict[str, Any] | None = None
    """Values that override those of `training.deepspeed`."""
    dpo: Dpo = Dpo()
    """For the task `dpo`."""
    save_minutes: float | None = Field(default=None, gt=0)
    """Also save a checkpoint whenever the last one is this old."""
    samples: int = Field(default=0, ge=0)
    """Held-out prompts to answer before and after training."""
    prepare_for: TrainingTask | None = None
    """The task that `prepare` tokenizes for. By default `sft`."""
    tokenizer: Tokenizer | None = None
    """For the task `tokenizer`."""
    input: Source | None = None
    """The rows or text for `infer` and `evaluate`."""
    generation: Generation = Generation()
    """For `infer`, and for metrics on generated answers."""
    engine: EngineConfig = EngineConfig()
    """For `infer` and `evaluate`."""
    evaluation: Evaluation = Evaluation()
    """For `evaluate`, and for metrics during training."""
    export: Export = Export()
    """For `export`."""
    output: str | None = None
    """A folder or `s3://BUCKET/PATH`; for `infer`, a `.jsonl` or `.parquet` file. By default in
    the run folder, or in a cluster's checkpoint storage."""

    @field_validator("input", "model", mode="before")
    @classmethod
    def _short_form(cls, value: object, info: ValidationInfo) -> object:
        key = "path" if info.field_name == "input" else "name"
        return {key: value} if isinstance(value, str) else value

    @field_validator("lora", mode="before")
    @classmethod
    def _lora_switch(cls, value: object) -> object:
        return ({} if value else None) if isinstance(value, bool) else value

    @field_validator("data", mode="before")
    @classmethod
    def _validation_switch(cls, value: object) -> object:
        if isinstance(value, dict) and value.get("validation") is False:
            if value.get("holdout"):
                raise ValueError("`holdout` needs validation. Remove it, or `validation: false`")
            return {"holdout": 0, **value, "validation": None}
        return value

    @property
    def base_model(self) -> ModelConfig:
        assert self.model is not None, "validation requires a model for this task"
        return self.model

    @property
    def spec(self) -> TaskSpec:
        return TASKS[self.task]

    @property
    def rows(self) -> str | None:
        """What the rows of `data` become."""
        return (TASKS[self.prepare_for or "sft"] if self.task == "prepare" else self.spec).rows

    @property
    def generates(self) -> bool:
        return self.task == "infer" or bool(self.evaluation.metrics)

    @property
    def uses_cpu(self) -> bool:
        return bool(self.training.get("use_cpu"))

    @property
    def deepspeed_file(self) -> str | None:
        return given if isinstance(given := self.training.get("deepspeed"), str) else None

    @property
    def wandb_names(self) -> dict[str, str | None] | None:
        """Of the project and the run, if the job reports to W&B."""
        reporters = self.training.get("report_to") or []
        if "wandb" not in ([reporters] if isinstance(reporters, str) else reporters):
            return None
        return {"project": self.training.get("project"), "name": self.training.get("run_name")}

    @property
    def dataset(self) -> Data:
        assert self.data is not None, "validation requires data for this task"
        return self.data
