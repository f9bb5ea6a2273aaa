"""What a resume may change, on one machine, on a cluster and in a user's script alike.

A key is free, or sets the length, or else is fixed. So a new key is fixed until it is listed here.
"""

from collections.abc import Mapping

from determined_llm.config.training_options import INCIDENTAL, SUPPORTED
from determined_llm.config.trees import differences
from determined_llm.utils.errors import UserError

_FREE = {
    "samples", "micro_batch_tokens", "padding", "save_minutes", "data.cache", "model.attention",
    "mlp_tile_tokens",
    "parallel", "parallel.sequence", "parallel.expert", "parallel.shard",
    *(f"training.{name}" for name in INCIDENTAL),
}  # fmt: skip
# Free only beside `global_batch_size`. Without it, they make the step's size.
_MICRO_BATCH = {"training.per_device_train_batch_size", "training.gradient_accumulation_steps"}
LENGTH_KEYS = ("training.max_steps", "training.num_train_epochs")

FIXED_ARGUMENTS = sorted(
    name
    for name in SUPPORTED - {"deepspeed"}  # Of that, a job records the stage.
    if f"training.{name}" not in {*_FREE, *_MICRO_BATCH, *LENGTH_KEYS}
)
"""The Trainer's arguments that a checkpoint records."""


def fixed_changes(
    old: Mapping[str, object], new: Mapping[str, object], any_length: bool
) -> list[str]:
    """The changes between two jobs, as they were written, that rule a resume out."""
    free = _FREE | (_MICRO_BATCH if new.get("global_batch_size") else set())
    free |= set(LENGTH_KEYS if any_length else ())
    return [text for key, text in differences(old, new).items() if key not in free]


def recorded_changes(old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    """The same for a checkpoint's record. What an older one never recorded is not compared."""
    shared = [key for key in new if key in old]
    return list(differences({k: old[k] for k in shared}, {k: new[k] for k in shared}).values())


def refuse_resume(changes: list[str], checkpoint: str) -> None:
    if changes:
        raise UserError(
            f"Cannot resume from checkpoint {checkpoint}, because the run has changed: "
            f"{'; '.join(changes)}. Undo that, or start a new run: another output folder "
            "on one machine, a new experiment on a cluster."
        )
