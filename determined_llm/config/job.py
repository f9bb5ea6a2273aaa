"""`Job`, the validated settings under `hyperparameters`.

A row is one record of the data. A slot is one device with its process.
"""

from typing import Annotated, Any

from pydantic import Field, ValidationInfo, field_validator

from determined_llm.config.agent import ENVIRONMENT_REWARD, Agent
from determined_llm.config.curate import Curate
from determined_llm.config.data import Data, Source
from determined_llm.config.engines import EngineConfig
from determined_llm.config.fields import Count, Section
from determined_llm.config.images import Images
from determined_llm.config.inference import Evaluation, Export, Generation
from determined_llm.config.methods import (
    Distill,
    Dpo,
    Grpo,
    Kto,
    MethodSettings,
    Reward,
    RewardSource,
)
from determined_llm.config.model import ModelConfig, Tokenizer
from determined_llm.config.parallel import Parallel
from determined_llm.config.stages import Stage
from determined_llm.config.tasks import ON_POLICY_DISTILL, TASKS, Task, TaskSpec, TrainingTask
from determined_llm.config.training import EarlyStopping, Padding, reports_to_wandb


class Job(Section):
    """A job is everything under `hyperparameters`. Each task reads some of these keys, and refuses
    the others."""

    task: Task
    """The task says what the job does."""
    model: ModelConfig | None = None
    """The model to train or to use. Every task but `tokenizer`, `curate` and `pipeline` needs one.
    In `curate` it writes the replies."""
    data: Data | None = None
    """The training data. It is required by the training tasks, `prepare` and `tokenizer`."""
    images: Images = Images()
    """This section says how a vision-language model is given pictures, and which of its parts
    learn."""
    lora: dict[str, Any] | None = None
    """Train a LoRA adapter, and not the model's own weights. Write `true`, or values under the
    names of peft's `LoraConfig`. Unless they say otherwise, all linear layers are adapted."""
    training: dict[str, Any] = {}
    """Settings of the Trainer, such as `learning_rate`, under the names of `TrainingArguments`."""
    global_batch_size: Count | None = None
    """One optimizer step takes this many examples, blocks, pairs or prompts, on any number of
    slots. By default it is `training.per_device_train_batch_size` times
    `training.gradient_accumulation_steps` times the number of slots."""
    micro_batch_tokens: Count | None = None
    """The maximum number of tokens in one forward pass. A longer example gets a pass of its own. By
    default it is 1,024 on a CPU, and on a GPU what fits, up to 16,384."""
    padding: Padding | None = None
    """`none` concatenates the examples of a batch without padding. `longest` pads them to the
    longest, and `max_length` to `data.max_length`. By default it is `none` where the model allows
    that, and `max_length` on a TPU."""
    mlp_tile_tokens: Count | None = None
    """Run the feed-forward layers on this many tokens at a time, which saves memory on long
    examples."""
    fp8: bool = False
    """Multiply matrices in 8-bit floats, through torchao. It needs a GPU of compute capability 8.9
    or more."""
    deepspeed: dict[str, Any] | None = None
    """These values of a DeepSpeed config override those in `training.deepspeed`. Either of the two
    keys turns DeepSpeed on."""
    parallel: Parallel = Parallel()
    """This section says how the slots of a training job are grouped."""
    dpo: Dpo = Dpo()
    """This section sets up the loss of the task `dpo`."""
    kto: Kto = Kto()
    """This section sets up the loss of the task `kto`."""
    reward: Reward = Reward()
    """This section sets up the loss of the task `reward`."""
    teacher: ModelConfig | None = None
    """The task `distill` learns from this model, which is given like `model`."""
    distill: Distill = Distill()
    """This section sets up the loss of the task `distill`."""
    grpo: Grpo = Grpo()
    """This section sets up the sampling and the loss of the task `grpo`."""
    rewards: dict[Annotated[str, Field(pattern=r"^[\w.-]+$")], RewardSource] = {}
    """The tasks `grpo` and `curate` add up these rewards for each answer. Give each a name of your
    choice."""
    agent: Agent | None = None
    """The tasks `grpo`, `infer` and `evaluate` let the model call these tools, or act in this
    environment, over several turns."""
    early_stopping: EarlyStopping | None = None
    """End training once validation stops improving."""
    save_minutes: float | None = Field(default=None, gt=0)
    """Also save a checkpoint whenever this many minutes have passed since the last one."""
    samples: int = Field(default=0, ge=0)
    """Answer this many held-out prompts before and after training, so that you can compare. These
    answers are greedy and have up to 64 tokens. `generation` applies only to scored answers."""
    prepare_for: TrainingTask | None = None
    """The task `prepare` tokenizes the data for this task. By default it is `sft`."""
    tokenizer: Tokenizer | None = None
    """This section says what the task `tokenizer` trains."""
    input: Source | None = None
    """The tasks `infer`, `evaluate` and `curate` read their rows or text from here."""
    curate: Curate = Curate()
    """This section says which rows the task `curate` drops."""
    generation: Generation = Generation()
    """This section says how answers are generated, for `infer`, `curate` and metrics on answers."""
    engine: EngineConfig = EngineConfig()
    """This section says what generates the answers for `infer`, `evaluate` and `curate`."""
    evaluation: Evaluation = Evaluation()
    """This section says what `evaluate` scores, and which metrics are computed in training."""
    export: Export = Export()
    """This section says what the task `export` writes, and where it is sent."""
    stages: list[Stage] = []
    """The task `pipeline` runs these experiments, each after those that it depends on."""
    output: str | None = None
    """The result goes into this folder, on a disk or in object storage. For `infer` it is a
    `.jsonl`, `.csv` or `.parquet` file, and for `curate` a `.jsonl` file. By default the result
    goes into the run folder, or into a cluster's checkpoint storage."""

    @field_validator("input", "model", "teacher", mode="before")
    @classmethod
    def _expand_short_form(cls, value: object, info: ValidationInfo) -> object:
        """Expand `model: X` and `teacher: X` to `{name: X}`, and `input: X` to `{path: X}`."""
        key = "path" if info.field_name == "input" else "name"
        return {key: value} if isinstance(value, str) else value

    @field_validator("lora", mode="before")
    @classmethod
    def _expand_lora_switch(cls, value: object) -> object:
        """Read `lora: true` as `{}` (default settings), and `lora: false` as None (no LoRA)."""
        if isinstance(value, bool):
            return {} if value else None
        return value

    @field_validator("data", mode="before")
    @classmethod
    def _expand_validation_switch(cls, value: object) -> object:
        """Read `validation: false` as no validation source, and no rows held out."""
        if isinstance(value, dict) and value.get("validation") is False:
            if value.get("holdout"):
                raise ValueError("`holdout` needs validation. Remove it, or `validation: false`")
            return {"holdout": 0, **value, "validation": None}
        return value

    @property
    def spec(self) -> TaskSpec:
        """Return the description of this job's task from `TASKS`.

        On-policy distillation has a description of its own, since its rows are prompts.
        """
        if self.task == "distill" and self.distill.on_policy:
            return ON_POLICY_DISTILL
        return TASKS[self.task]

    @property
    def data_task(self) -> TaskSpec:
        """Return the description of the task that `data` is tokenized for.

        This is `spec`, except for the task `prepare`, where it is the task named by `prepare_for`.
        """
        return TASKS[self.prepare_for or "sft"] if self.task == "prepare" else self.spec

    @property
    def rows(self) -> str | None:
        """Return the kind of example that `data` is tokenized into, such as "replies" or "pairs".

        It is None for tasks that make no examples, such as `infer`. Use the name only as a key. To
        branch on the kind, use the properties of `data_task`, such as `reads_pairs`.
        """
        return self.data_task.rows

    @property
    def base_model(self) -> ModelConfig:
        """Return the section `model`, asserting that it is set. Use it in tasks that require it."""
        assert self.model is not None, "validation requires a model for this task"
        return self.model

    @property
    def dataset(self) -> Data:
        """Return the section `data`, asserting that it is set. Use it in tasks that require it."""
        assert self.data is not None, "validation requires data for this task"
        return self.data

    @property
    def method(self) -> str | None:
        """Return the training method as `module:Class` in `training/methods/`, or None.

        It is None for tasks that do not train. ORPO and SimPO are losses of the task `dpo`, but
        have a class of their own, since they use no reference model.
        """
        return self.spec.method if self.dpo.needs_reference else "reference_free:ReferenceFree"

    @property
    def method_settings(self) -> MethodSettings:
        """Return the section that is named after the task, or the defaults if there is none."""
        section = getattr(self, self.task, None)
        return section if isinstance(section, MethodSettings) else MethodSettings()

    @property
    def has_reference(self) -> bool:
        """Return whether the loss needs a reference model, which is the model before training."""
        return (self.spec.has_reference and self.dpo.needs_reference) or self.grpo.beta > 0

    @property
    def disables_dropout(self) -> bool:
        """Return whether the method has the key `disable_dropout`, and it is true."""
        return bool(getattr(self.method_settings, "disable_dropout", False))

    @property
    def frozen_models(self) -> dict[str, ModelConfig]:
        """Return the reward models and the teacher, which are loaded but not trained.

        The keys are their dotted keys in the job, such as `teacher` or `rewards.helpful.model`.
        """
        models = {}
        for name, reward in self.rewards.items():
            if reward.model:
                models[f"rewards.{name}.model"] = ModelConfig(name=reward.model)
        if self.teacher:
            models["teacher"] = self.teacher
        return models

    @property
    def metrics(self) -> dict[str, bool]:
        """Map the name of each metric of the task to True if a smaller value is better."""
        names = list(self.rewards)
        if self.spec.method and self.has_environment:
            names.append(ENVIRONMENT_REWARD)
        return self.spec.metrics | {f"rewards/{name}": False for name in names}

    @property
    def has_environment(self) -> bool:
        """Return whether the job's episodes have an environment, which may give them a reward."""
        return bool(self.agent and self.agent.environment)

    def validation_metrics(self, eval_sets: list[str], on_answers: list[str]) -> dict[str, bool]:
        """Map each metric name that validation will report to True if a smaller value is better.

        `eval_sets` are the names of the validation sets, where "" stands for a single unnamed set.
        If it is empty, so is the result. `on_answers` are the names of the metrics that score
        generated answers.

        Example: `sft` with the sets `a` and `b` reports `eval_loss`, `eval_a_loss`, `eval_b_loss`,
        and the same three for perplexity.
        """
        if not eval_sets:
            return {}
        per_set_metrics = self.metrics
        reported = {}
        for metric in ("loss", "perplexity", "reward"):  # These are also reported over all sets.
            if metric in per_set_metrics:
                reported[f"eval_{metric}"] = per_set_metrics[metric]
        for metric in on_answers:
            reported[f"eval_{metric}"] = False
        for set_name in eval_sets:
            for metric, smaller_is_better in per_set_metrics.items():
                name = f"{set_name}_{metric}".lstrip("_")
                reported[f"eval_{name}"] = smaller_is_better
        return reported

    @property
    def expected_eval_sets(self) -> list[str]:
        """Predict the names of the validation sets from the settings, without reading the data.

        Without `data.validation`, rows are held out of each training source, under that source's
        name.
        """
        # If `data` was dropped as invalid, assume the usual case of one unnamed set.
        if self.data is None:
            return [""]
        if self.data.validation:
            return list(self.data.validation)
        return [] if self.data.holdout == 0 else list(self.data.train)

    @property
    def is_classifier(self) -> bool:
        """Return whether the job treats its replies as labels, by `choices` or by a metric."""
        return bool(self.generation.choices) or "labels" in self.evaluation.metrics

    @property
    def generates(self) -> bool:
        """Return whether the job generates answers to be written out or scored."""
        scores_episodes = self.task == "evaluate" and self.has_environment
        if self.curates:
            return self.model is not None
        return self.task == "infer" or self.evaluation.needs_answers or scores_episodes

    @property
    def curates(self) -> bool:
        """Return whether the job sorts the rows of `input` into kept and dropped ones."""
        return self.task == "curate"

    @property
    def needs_plan(self) -> bool:
        """Return False if the job uses neither a model nor a tokenizer, and so needs no torch."""
        return not self.curates or self.model is not None

    @property
    def scores_perplexity(self) -> bool:
        """Return `evaluation.perplexity`, or its default if it is not set."""
        if self.evaluation.perplexity is not None:
            return self.evaluation.perplexity
        answers_from_template = self.generation.prompt_template and self.evaluation.needs_answers
        only_answers = self.engine.spec.is_remote or answers_from_template or self.agent
        return bool(self.input) and not (only_answers or self.curates)

    @property
    def uses_cpu(self) -> bool:
        """Return whether the job runs on CPUs even where there is an accelerator."""
        return bool(self.training.get("use_cpu")) or not self.needs_plan

    @property
    def deepspeed_file(self) -> str | None:
        """Return the path in `training.deepspeed`, or None if that is a mapping or is not set."""
        given = self.training.get("deepspeed")
        return given if isinstance(given, str) else None

    @property
    def wandb_names(self) -> dict[str, str | None] | None:
        """Return the `project` and the run's `name` for W&B, or None if W&B is not reported to."""
        if not reports_to_wandb(self.training):
            return None
        return {"project": self.training.get("project"), "name": self.training.get("run_name")}


def without_deepspeed(job: Job) -> Job:
    """Return a copy of the job without either of the two keys that turn DeepSpeed on."""
    training = {name: value for name, value in job.training.items() if name != "deepspeed"}
    return job.model_copy(update={"training": training, "deepspeed": None})
