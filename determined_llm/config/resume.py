"""Decides which settings may change when a run resumes from a checkpoint.

The same rules apply on one machine, on a cluster and in a user's own training script. Each setting
is in one of three classes:

- Free settings may change. They affect logging, saving, speed or memory use. The per-device batch
  size and the gradient accumulation are free only if `global_batch_size` is set.
- Length settings (`LENGTH_KEYS`) may change only if the caller passes `any_length=True`.
- Fixed settings must not change. They are all the others, so a new key is fixed until it is listed
  here.

There are two comparisons. `forbidden_changes` compares hyperparameters as the user wrote them.
`recorded_changes` compares the resolved values that a checkpoint stores, such as the Trainer's
final arguments and the data's fingerprint, so it also catches changes that the YAML does not show.
A job that resumes from a checkpoint makes both comparisons. A user's script makes only the second.
"""

from collections.abc import Mapping

from determined_llm.config.training import INCIDENTAL, SUPPORTED
from determined_llm.utils.errors import UserError
from determined_llm.utils.trees import differences

_FREE = {
    "samples", "micro_batch_tokens", "padding", "save_minutes", "data.cache", "model.attention",
    "mlp_tile_tokens", "agent.concurrency",
    "parallel", "parallel.sequence", "parallel.expert", "parallel.shard",
    *(f"training.{name}" for name in INCIDENTAL),
}  # fmt: skip
# These may change only if `global_batch_size` is set. Without it, they determine the number of
# examples in an optimizer step.
_MICRO_BATCH = {"training.per_device_train_batch_size", "training.gradient_accumulation_steps"}
LENGTH_KEYS = ("training.max_steps", "training.num_train_epochs")

FIXED_ARGUMENTS = sorted(
    name
    # `deepspeed` is left out, since `ParallelDims.recorded_settings` stores the ZeRO stage.
    for name in SUPPORTED - {"deepspeed"}
    if f"training.{name}" not in {*_FREE, *_MICRO_BATCH, *LENGTH_KEYS}
)
"""The names of the `TrainingArguments` that a checkpoint stores, and a resume must not change."""


def forbidden_changes(
    old: Mapping[str, object], new: Mapping[str, object], any_length: bool
) -> list[str]:
    """Compare two jobs' hyperparameters, and describe each change that forbids a resume.

    `old` and `new` are nested mappings, as the user wrote them. Changes to free settings are
    ignored. If `any_length` is true, so are changes to the number of steps or epochs. An empty list
    means that no fixed setting changed. Example of an item: `training.seed was 1 and is now 2`.
    """
    free = set(_FREE)
    if new.get("global_batch_size"):
        free.update(_MICRO_BATCH)
    if any_length:
        free.update(LENGTH_KEYS)
    return [phrase for key, phrase in differences(old, new).items() if key not in free]


def recorded_changes(old: Mapping[str, object], new: Mapping[str, object]) -> list[str]:
    """Compare resolved settings, and describe each difference as `forbidden_changes` does.

    `old` holds the values that the checkpoint stored, and `new` the same values for the current
    run. Both hold only fixed settings, so every difference forbids a resume. Keys that either lacks
    are skipped, since checkpoints of older releases store fewer settings.
    """
    shared = [key for key in new if key in old]
    old_values = {key: old[key] for key in shared}
    new_values = {key: new[key] for key in shared}
    return list(differences(old_values, new_values).values())


def refuse_resume(changes: list[str], checkpoint: str) -> None:
    """If `changes` is not empty, raise a UserError that lists them and names the checkpoint."""
    if changes:
        raise UserError(
            f"Cannot resume from checkpoint {checkpoint}, because the run has changed: "
            f"{'; '.join(changes)}. Undo that, or start a new run: another output folder "
            "on one machine, a new experiment on a cluster."
        )
