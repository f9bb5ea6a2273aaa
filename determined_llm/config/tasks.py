"""The table of tasks. Validation reads it without importing the code that a row names."""

import dataclasses
from typing import Any, Literal

Rows = Literal["replies", "text", "pairs", "ranked", "labelled", "prompts"]


@dataclasses.dataclass(frozen=True)
class TaskSpec:
    module: str
    """In `tasks/`. A pipeline has none, since it only starts other jobs."""
    required: tuple[str, ...]
    """The job's keys that it needs."""
    optional: set[str]
    """The job's other keys that it reads. The rest are refused."""
    rows: Rows | None = None
    """What the rows of `data` become. `ranked` is a pair of whole chats, for a model of scores."""
    method: str | None = None
    """For training: `module:Class` in `training/methods/`."""
    metrics: dict[str, bool] = dataclasses.field(default_factory=dict)
    """Those of each validation set, each with whether smaller is better. The first ranks models."""
    training: dict[str, object] = dataclasses.field(default_factory=dict)
    """Its own defaults for the Trainer's arguments."""
    has_reference: bool = False
    """Whether the model that the job began with is needed beside the one in training."""
    balances_experts: bool = False
    """Whether a router loss is added even if the model's config does not ask for it."""
    takes_tokenizer: bool = False
    """Whether `model` may name a tokenizer alone."""
    makes: Literal["model", "data", "file", "scores", "stages"] = "model"
    """Its result. A tokenizer counts as a model."""

    @property
    def sequences(self) -> int:
        """In one example."""
        return 2 if self.rows in ("pairs", "ranked") else 1


_TRAINING = {
    "lora", "training", "global_batch_size", "micro_batch_tokens", "padding", "deepspeed",
    "save_minutes", "samples", "fp8", "mlp_tile_tokens", "parallel", "early_stopping",
}  # fmt: skip
_ANSWERS = {"evaluation", "generation"}
_MODEL_AND_DATA = ("model", "data")
_NEXT_TOKEN = {"loss": True, "perplexity": True}


def _training(
    method: str,
    rows: Rows,
    metrics: dict[str, bool],
    optional: set[str] = _TRAINING,
    required: tuple[str, ...] = (),
    **more: Any,
) -> TaskSpec:
    return TaskSpec("train", (*_MODEL_AND_DATA, *required), optional, rows, method, metrics, **more)


TASKS = {
    "sft": _training(
        "language_modeling:LanguageModeling", "replies", _NEXT_TOKEN, optional=_TRAINING | _ANSWERS
    ),
    "pretrain": _training("language_modeling:LanguageModeling", "text", _NEXT_TOKEN),
    "dpo": _training(
        "dpo:DPO",
        "pairs",
        {"loss": True, "rewards/margins": False, "rewards/accuracies": False},
        optional=_TRAINING | _ANSWERS | {"dpo"},
        training={"learning_rate": 1e-6},  # As in TRL.
        has_reference=True,
        balances_experts=True,
    ),
    "kto": _training(
        "kto:KTO",
        "labelled",
        {"loss": True, "rewards/margins": False},
        optional=_TRAINING | _ANSWERS | {"kto"},
        training={"learning_rate": 1e-6},
        has_reference=True,
        balances_experts=True,
    ),
    "reward": _training(
        "reward:RewardModeling",
        "ranked",
        {"loss": True, "accuracy": False, "margin": False},
        optional=_TRAINING - {"samples"} | {"reward"},
        training={"learning_rate": 1e-4},
    ),
    "distill": _training(
        "distill:Distillation",
        "replies",
        {"loss": True, "divergence": True},
        optional=_TRAINING | _ANSWERS | {"distill"},
        required=("teacher",),
    ),
    "grpo": _training(
        "grpo:GRPO",
        "prompts",
        {"reward": False, "loss": True},
        optional=_TRAINING | {"grpo"},
        required=("rewards",),
        training={"learning_rate": 1e-6},
        balances_experts=True,
    ),
    "prepare": TaskSpec("prepare", _MODEL_AND_DATA, {"prepare_for", "output"}, makes="data"),
    "tokenizer": TaskSpec("tokenizer", ("tokenizer", "data"), {"output"}),
    "infer": TaskSpec(
        "infer",
        ("model", "input"),
        {"generation", "engine", "output"},
        metrics={"rows": False, "errors": True, "tokens": False},
        makes="file",
    ),
    "evaluate": TaskSpec(
        "evaluate", ("model",), {*_ANSWERS, "input", "engine", "output"}, makes="scores"
    ),
    "export": TaskSpec("export", ("model",), {"export", "output"}, takes_tokenizer=True),
    "pipeline": TaskSpec("", ("stages",), set(), makes="stages"),
}
