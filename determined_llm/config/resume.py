"""What a resume may change, on one machine, on a cluster and in a user's script alike.

A key is free to change, or sets the run's length, or else is fixed. So a new key is fixed until it
is listed here.
"""

from collections.abc import Mapping

from determined_llm.config.training import INCIDENTAL, SUPPORTED
from determined_llm.utils.errors import UserError
from determined_llm.utils.trees import differences

_FREE = {
    "samples", "micro_batch_tokens", "padding", "save_minutes", "data.cache", "model.attention",
    "mlp_tile_tokens",
    "parallel", "parallel.sequence", "parallel.expert", "parallel.shard",
    *(f"training.{name}" for name in INCIDENTAL),
}  # fmt: skip
# These are free only beside `global_batch_size`. Without it, they make the step's size.
_MICRO_BATCH = {"training.per_device_train_batch_size", "training.gradient_accumulation_steps"}
LENGTH_KEYS = ("training.max_steps", "training.num_train_epochs")

FIXED_ARGUMENTS = sorted(
    name
    for name in SUPPORTED - {"deepspeed"}  # Of DeepSpeed's config, a job records only the stage.
    if f"training.{name}" not in {*_FREE, *_MICRO_BATCH, *LENGTH_KEYS}
)
"""The Trainer's arguments that a checkpoint records, since a resume must not change them."""


def fixed_changes(
    old: Mapping[str, object], new: Mapping[str, object], any_length: bool
) -> list[str]:
    """Return a phrase for each change between two jobs that rules a resume out.

    `old` and `new` are hyperparameters as the user wrote them. With `any_length`, the number of
    steps or epochs may change too. A phrase reads like `training.seed was 1 and is now 2`.
    """
    free = set(_FREE)
    if new.get("global_batch_size"):
        free.update(_MICRO_BATCH)
    if any_length:
        free.update(LENGTH_KEYS)
    return [phrase for key, phrase in differences(old, new).items() if key not in free]


def recorded_changes(old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    """Return a phrase for each setting that differs between a checkpoint's record and this run's.

    Only keys that both records hold are compared, since older checkpoints recorded fewer settings.
    """
    shared = [key for key in new if key in old]
    old_values = {key: old[key] for key in shared}
    new_values = {key: new[key] for key in shared}
    return list(differences(old_values, new_values).values())


def refuse_resume(changes: list[str], checkpoint: str) -> None:
    """Raise UserError if there are any `changes`, naming them and the checkpoint."""
    if changes:
        raise UserError(
            f"Cannot resume from checkpoint {checkpoint}, because the run has changed: "
            f"{'; '.join(changes)}. Undo that, or start a new run: another output folder "
            "on one machine, a new experiment on a cluster."
        )
