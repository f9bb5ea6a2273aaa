"""The job: everything under `hyperparameters` in an experiment file."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import (
    Field,
    ValidationInfo,
    field_validator,
)

from determined_llm.config.data_settings import Data, Source
from determined_llm.config.fields import Count, Section
from determined_llm.config.inference_settings import EngineConfig, Evaluation, Export, Generation
from determined_llm.config.method_settings import (
    Distill,
    Dpo,
    Grpo,
    Kto,
    MethodSettings,
    Reward,
    RewardSource,
)
from determined_llm.config.parallel_settings import Parallel
from determined_llm.config.stages import Stage
from determined_llm.config.tasks import TASKS, TaskSpec

TRAINING_TASKS = tuple(name for name, spec in TASKS.items() if spec.method)
if TYPE_CHECKING:
    Task = str
    TrainingTask = str
else:
    Task, TrainingTask = Literal[*TASKS], Literal[*TRAINING_TASKS]
Quantization = Literal["nf4", "fp4", "int8"]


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
    """By default float32; on a GPU, half precision for frozen weights."""
    attention: Literal["flash", "sdpa", "eager"] | None = None
    """By default on a GPU, one flash or flex kernel for all examples. Else SDPA."""
    trust_remote_code: bool = False
    """Whether code that comes with the model may run."""


class Tokenizer(Section):
    """For the task `tokenizer`."""

    algorithm: Literal["bpe", "unigram"] = "bpe"
    """Byte-level BPE, or unigram with a fallback to bytes."""
    vocab_size: Annotated[Count, Field(ge=300)]
    """The number of tokens."""
    merge_into: str | None = None
    """A model or tokenizer whose vocabulary is extended."""


class EarlyStopping(Section):
    """It follows `training.metric_for_best_model`, and keeps the best model."""

    patience: Count
    """Stop after so many validations without a better value."""
    threshold: float = Field(default=0.0, ge=0)
    """How much better a value must be to count."""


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
    """Tokens in one forward pass: by default 1,024 on a CPU, and on a GPU what fits, up to
    16,384. LoRA on a CPU takes 512. A longer example goes alone."""
    padding: Literal["none", "longest", "max_length"] | None = None
    """By default none where the model allows it, and `max_length` on a TPU."""
    mlp_tile_tokens: Count | None = None
    """Run feed-forward layers on this many tokens at a time, which saves memory on long rows."""
    fp8: bool = False
    """Multiply in 8-bit floats, through torchao. It needs compute capability 8.9."""
    deepspeed: dict[str, Any] | None = None
    """Values that override those of `training.deepspeed`."""
    parallel: Parallel = Parallel()
    """How the slots of a training job are grouped."""
    dpo: Dpo = Dpo()
    """For the task `dpo`."""
    kto: Kto = Kto()
    """For the task `kto`."""
    reward: Reward = Reward()
    """For the task `reward`."""
    teacher: ModelConfig | None = None
    """For the task `distill`: the model to learn from, with the keys of `model`."""
    distill: Distill = Distill()
    """For the task `distill`."""
    grpo: Grpo = Grpo()
    """For the task `grpo`."""
    rewards: dict[Annotated[str, Field(pattern=r"^[\w.-]+$")], RewardSource] = {}
    """For the task `grpo`: its rewards, by name."""
    early_stopping: EarlyStopping | None = None
    """End training once validation stops improving."""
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
    stages: list[Stage] = []
    """For the task `pipeline`."""
    output: str | None = None
    """A folder, on a disk or in object storage; for `infer`, a `.jsonl`, `.csv` or `.parquet` file.
    By default in the run folder, or in a cluster's checkpoint storage."""

    @field_validator("input", "model", "teacher", mode="before")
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
    def data_task(self) -> TaskSpec:
        """Return the task that `data` is tokenized for: the job's own, or that of `prepare_for`."""
        return TASKS[self.prepare_for or "sft"] if self.task == "prepare" else self.spec

    @property
    def method_settings(self) -> MethodSettings:
        """Return the section that is named after the task, or the defaults if there is none."""
        section = getattr(self, self.task, None)
        return section if isinstance(section, MethodSettings) else MethodSettings()

    @property
    def method(self) -> str | None:
        """`module:Class` in `training/methods/`."""
        return self.spec.method if self.dpo.needs_reference else "reference_free:ReferenceFree"

    @property
    def has_reference(self) -> bool:
        """Whether the model that the job began with is needed beside the one in training."""
        return (self.spec.has_reference and self.dpo.needs_reference) or self.grpo.beta > 0

    @property
    def disables_dropout(self) -> bool:
        return bool(getattr(getattr(self, self.task, None), "disable_dropout", False))

    @property
    def metrics(self) -> dict[str, bool]:
        """Those of each validation set, each with whether smaller is better."""
        return self.spec.metrics | {f"rewards/{name}": False for name in self.rewards}

    def validation_metrics(self, eval_sets: list[str], on_answers: list[str]) -> dict[str, bool]:
        """Each one's name, and whether smaller is better. An only set has an empty name."""
        each = self.metrics
        overall: dict[str, bool] = {
            name: each[name] for name in ("loss", "perplexity", "reward") if name in each
        }
        overall |= dict.fromkeys(on_answers, False)
        named = {f"{name}_{k}".lstrip("_"): v for name in eval_sets for k, v in each.items()}
        return {f"eval_{name}": smaller for name, smaller in (overall | named).items() if eval_sets}

    @property
    def expected_eval_sets(self) -> list[str]:
        """Their names, before any data is read."""
        if self.data is None:  # As most jobs have, if a mistake hides this one's.
            return [""]
        return list(self.data.validation or (self.data.train if self.data.holdout != 0 else []))

    @property
    def answer_tokens(self) -> int:  # OLD: remove
        """The most that training adds to a stored example."""
        return self.method_settings.added_tokens

    @property
    def frozen_models(self) -> dict[str, ModelConfig]:
        """Those that run beside the one in training, by their keys."""
        models = {
            f"rewards.{n}.model": ModelConfig(name=r.model)
            for n, r in self.rewards.items()
            if r.model
        }
        return models | ({"teacher": self.teacher} if self.teacher else {})

    @property
    def rows(self) -> str | None:
        """What the rows of `data` become."""
        return self.data_task.rows

    @property
    def is_classifier(self) -> bool:
        """Whether the job says that its replies are labels."""
        return bool(self.generation.choices) or "labels" in self.evaluation.metrics

    @property
    def generates(self) -> bool:
        return self.task == "infer" or self.evaluation.needs_answers

    @property
    def scores_perplexity(self) -> bool:
        if self.evaluation.perplexity is not None:
            return self.evaluation.perplexity
        has_template = self.generation.prompt_template and self.evaluation.needs_answers
        return bool(self.input) and not (self.engine.spec.is_remote or has_template)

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
