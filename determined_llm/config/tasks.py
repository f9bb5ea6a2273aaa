"""`TASKS`, which describes each value of a job's `task`, such as `sft` or `infer`.

Implementations are named by strings, so validation can use `TASKS` without importing them. A row is
one record of the training data.
"""

import dataclasses
from typing import TYPE_CHECKING, Any, Literal

Rows = Literal["replies", "text", "pairs", "ranked", "labelled", "prompts"]


@dataclasses.dataclass(frozen=True)
class TaskSpec:
    """What the rest of the package needs to know of a task. `TASKS` holds one for each task."""

    module: str
    """The module in `tasks/` that runs the task. A pipeline has none: it only starts other jobs."""
    required: tuple[str, ...]
    """The keys that a job of this task must have."""
    optional: set[str]
    """The other keys that the task reads. All further keys are refused."""
    rows: Rows | None = None
    """The kind of example that each row of `data` becomes, or None if the task does not train.

    `replies` are chats for supervised training, `text` is plain text, `pairs` are two replies to
    one prompt, `ranked` are two whole chats for a reward model, `labelled` are replies marked good
    or bad, and `prompts` have no reply. Code outside `config/` should use the properties below
    instead of comparing this name."""
    method: str | None = None
    """The training method, as `module:Class` in `training/methods/`. Other tasks have None."""
    metrics: dict[str, bool] = dataclasses.field(default_factory=dict)
    """Maps the name of each metric to True if a smaller value is better. A training task reports
    these for each validation set.

    The first metric decides which checkpoint is the best, unless the job names another."""
    training: dict[str, object] = dataclasses.field(default_factory=dict)
    """The task's defaults for the Trainer's arguments."""
    has_reference: bool = False
    """Whether the loss needs a reference model, which is the model before training."""
    balances_experts: bool = False
    """Whether a mixture of experts gets its router (load-balancing) loss even if the model's config
    does not ask for it."""
    takes_tokenizer: bool = False
    """Whether `model.name` may point to a tokenizer that has no model weights."""
    makes: Literal["model", "data", "file", "scores", "stages"] = "model"
    """The kind of result that the task makes. A tokenizer counts as a model."""

    @property
    def is_reward_model(self) -> bool:
        """Return whether the task trains a reward model, which outputs a score for a chat."""
        return self.rows == "ranked"

    @property
    def writes_text(self) -> bool:
        """Return whether the task trains a language model, as opposed to a reward model."""
        return self.rows is not None and not self.is_reward_model

    @property
    def reads_plain_text(self) -> bool:
        """Return whether rows are plain text that is cut into blocks, with no chat template."""
        return self.rows == "text"

    @property
    def reads_replies(self) -> bool:
        """Return whether rows hold replies for the model to imitate, as in SFT and distillation."""
        return self.rows == "replies"

    @property
    def reads_pairs(self) -> bool:
        """Return whether each row holds a chosen and a rejected reply."""
        return self.rows in ("pairs", "ranked")

    @property
    def reads_binary_labels(self) -> bool:
        """Return whether each row holds one reply, with a label that calls it good or bad."""
        return self.rows == "labelled"

    @property
    def reads_prompts(self) -> bool:
        """Return whether each row holds only a prompt, which the model answers while it trains."""
        return self.rows == "prompts"

    @property
    def sequences(self) -> int:
        """Return how many sequences of tokens one stored example holds: two for a pair."""
        return 2 if self.reads_pairs else 1


_TRAINING_KEYS = {
    "lora", "training", "global_batch_size", "micro_batch_tokens", "padding", "deepspeed",
    "save_minutes", "samples", "fp8", "mlp_tile_tokens", "parallel", "early_stopping",
    "images",
}  # fmt: skip
_ANSWER_KEYS = {"evaluation", "generation"}
_MODEL_AND_DATA = ("model", "data")
_NEXT_TOKEN_METRICS = {"loss": True, "perplexity": True}


def _training(
    method: str,
    rows: Rows,
    metrics: dict[str, bool],
    optional: set[str] = _TRAINING_KEYS,
    required: tuple[str, ...] = (),
    **more: Any,
) -> TaskSpec:
    """Build the `TaskSpec` of a training task, which requires `model`, `data` and `required`."""
    return TaskSpec(
        module="train",
        required=(*_MODEL_AND_DATA, *required),
        optional=optional,
        rows=rows,
        method=method,
        metrics=metrics,
        **more,
    )


TASKS = {
    "sft": _training(
        "language_modeling:LanguageModeling",
        "replies",
        _NEXT_TOKEN_METRICS,
        optional=_TRAINING_KEYS | _ANSWER_KEYS,
    ),
    "pretrain": _training(
        "language_modeling:LanguageModeling",
        "text",
        _NEXT_TOKEN_METRICS,
        optional=_TRAINING_KEYS - {"images"},
    ),
    "dpo": _training(
        "dpo:DPO",
        "pairs",
        {"loss": True, "rewards/margins": False, "rewards/accuracies": False},
        optional=_TRAINING_KEYS | _ANSWER_KEYS | {"dpo"},
        training={"learning_rate": 1e-6},  # As in TRL.
        has_reference=True,
        balances_experts=True,
    ),
    "kto": _training(
        "kto:KTO",
        "labelled",
        {"loss": True, "rewards/margins": False},
        optional=_TRAINING_KEYS | _ANSWER_KEYS | {"kto"},
        training={"learning_rate": 1e-6},
        has_reference=True,
        balances_experts=True,
    ),
    "reward": _training(
        "reward:RewardModeling",
        "ranked",
        {"loss": True, "accuracy": False, "margin": False},
        optional=_TRAINING_KEYS - {"samples"} | {"reward"},
        training={"learning_rate": 1e-4},
    ),
    "distill": _training(
        "distill:Distillation",
        "replies",
        {"loss": True, "divergence": True},
        optional=_TRAINING_KEYS | _ANSWER_KEYS | {"distill"},
        required=("teacher",),
    ),
    "grpo": _training(
        "grpo:GRPO",
        "prompts",
        {"reward": False, "loss": True},
        optional=_TRAINING_KEYS | {"grpo", "agent"},
        required=("rewards",),
        training={"learning_rate": 1e-6},
        balances_experts=True,
    ),
    "prepare": TaskSpec(
        "prepare", _MODEL_AND_DATA, {"prepare_for", "output", "images"}, makes="data"
    ),
    "tokenizer": TaskSpec("tokenizer", ("tokenizer", "data"), {"output"}),
    "infer": TaskSpec(
        "infer",
        ("model", "input"),
        {"generation", "engine", "output", "agent", "images"},
        metrics={"rows": False, "errors": True, "tokens": False},
        makes="file",
    ),
    "evaluate": TaskSpec(
        "evaluate",
        ("model",),
        {*_ANSWER_KEYS, "input", "engine", "output", "agent", "images"},
        makes="scores",
    ),
    "curate": TaskSpec(
        "curate",
        ("input",),
        {*_ANSWER_KEYS, "curate", "output", "model", "engine", "rewards", "agent", "images"},
        metrics={"rows": False, "outputs": False, "dropped": True, "errors": True},
        makes="file",
    ),
    "export": TaskSpec("export", ("model",), {"export", "output"}, takes_tokenizer=True),
    "pipeline": TaskSpec("", ("stages",), set(), makes="stages"),
}
ON_POLICY_DISTILL = dataclasses.replace(
    TASKS["distill"], rows="prompts", method="on_policy_distill:OnPolicyDistillation"
)
"""What the task `distill` is with `distill.on_policy`. It takes the same keys."""
TRAINING_TASKS = tuple(name for name, spec in TASKS.items() if spec.method)

if TYPE_CHECKING:  # mypy cannot read a Literal that is built from a table.
    Task = str
    TrainingTask = str
else:
    Task = Literal[*TASKS]
    TrainingTask = Literal[*TRAINING_TASKS]
