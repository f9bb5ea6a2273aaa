"""The table of tasks. Validation reads it without importing the code that a row names."""

import dataclasses
from typing import Literal


@dataclasses.dataclass(frozen=True)
class TaskSpec:
    module: str
    """In `tasks/`. A pipeline has none, since it only starts other jobs."""
    required: tuple[str, ...]
    optional: set[str]
    rows: Literal["replies", "text", "pairs", "ranked", "labelled", "prompts"] | None = None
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
_BOTH = ("model", "data")
_NEXT_TOKEN = "language_modeling:LanguageModeling", {"loss": True, "perplexity": True}
_REWARDS = {"loss": True, "rewards/margins": False, "rewards/accuracies": False}

TASKS = {
    "sft": TaskSpec("train", _BOTH, {*_TRAINING, *_ANSWERS}, "replies", *_NEXT_TOKEN),
    "pretrain": TaskSpec("train", _BOTH, _TRAINING, "text", *_NEXT_TOKEN),
    "dpo": TaskSpec(
        *("train", _BOTH, {*_TRAINING, *_ANSWERS, "dpo"}, "pairs", "dpo:DPO", _REWARDS),
        training={"learning_rate": 1e-6},  # As in TRL.
        has_reference=True,
        balances_experts=True,
    ),
    "kto": TaskSpec(
        *("train", _BOTH, {*_TRAINING, *_ANSWERS, "kto"}, "labelled", "kto:KTO"),
        {"loss": True, "rewards/margins": False},
        training={"learning_rate": 1e-6},
        has_reference=True,
        balances_experts=True,
    ),
    "reward": TaskSpec(
        *("train", _BOTH, _TRAINING - {"samples"} | {"reward"}, "ranked", "reward:RewardModeling"),
        {"loss": True, "accuracy": False, "margin": False},
        training={"learning_rate": 1e-4},
    ),
    "distill": TaskSpec(
        *("train", (*_BOTH, "teacher"), {*_TRAINING, *_ANSWERS, "distill"}, "replies"),
        *("distill:Distillation", {"loss": True, "divergence": True}),
    ),
    "grpo": TaskSpec(
        *("train", (*_BOTH, "rewards"), {*_TRAINING, "grpo"}, "prompts", "grpo:GRPO"),
        {"reward": False, "loss": True},
        training={"learning_rate": 1e-6},
        balances_experts=True,
    ),
    "prepare": TaskSpec("prepare", _BOTH, {"prepare_for", "output"}, makes="data"),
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
