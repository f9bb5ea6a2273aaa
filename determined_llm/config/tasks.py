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
    def gives_scores(self) -> bool:
        """Return whether the model in training gives a score to a chat, instead of writing text."""
        return self.rows == "ranked"

    @property
    def writes_text(self) -> bool:
        """Return whether the task trains a language model, and not a model of scores."""
        return self.rows is not None and not self.gives_scores

    @property
    def reads_plain_text(self) -> bool:
        """Return whether rows are plain text that is cut into blocks, with no chat template."""
        return self.rows == "text"

    @property
    def reads_replies(self) -> bool:
        """Return whether each row holds replies that the model learns to write as they are."""
        return self.rows == "replies"

    @property
    def reads_pairs(self) -> bool:
        """Return whether each row holds a chosen and a rejected reply."""
        return self.rows in ("pairs", "ranked")

    @property
    def reads_good_or_bad(self) -> bool:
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
