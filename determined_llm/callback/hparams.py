"""Applies a Determined trial's hyperparameters to a Trainer that has already been built.

Only the training arguments that the Trainer has not used yet can still change. A hyperparameter
that asks for another value of any other argument is an error.
"""

import difflib
from collections.abc import Iterator, Mapping
from typing import Any

from transformers import Trainer, TrainingArguments

from determined_llm.callback import upstream
from determined_llm.config.fields import checked_value, enum_of, field_types
from determined_llm.runtime.launch import script_read_hyperparameters
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError, near_match, raise_problems

_GROUPS = ("training", "training_arguments")

# The Trainer first reads the arguments in these four sets in train(), so they can still be changed.
# Its constructor has already used all other arguments.
_OPTIMIZER = {
    "learning_rate", "weight_decay", "optim", "optim_args",
    "adam_beta1", "adam_beta2", "adam_epsilon",
}  # fmt: skip
_SCHEDULE = {"lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps"}
_STEP = {"per_device_train_batch_size", "gradient_accumulation_steps", "max_grad_norm"}
_LOOP = {
    "max_steps", "num_train_epochs", "per_device_eval_batch_size",
    "logging_strategy", "logging_steps", "logging_first_step",
    "eval_strategy", "eval_steps", "eval_delay", "eval_on_start",
    "save_strategy", "save_steps", "save_total_limit",
}  # fmt: skip


def apply_hyperparameters(trainer: Trainer, hparams: Mapping[str, object]) -> None:
    """Copy the hyperparameters that name a training argument into `trainer.args`, in place.

    An argument may be at the top level of `hparams`, or nested under `training` or
    `training_arguments`. Other top-level keys are left for the user's script to read.

    `UserError` is raised if a key looks like a misspelled argument, if a value is invalid or would
    have no effect, or if the Trainer has already used a different value. It is also raised if
    `global_batch_size` differs from the Trainer's total batch size, unless the script has read the
    hyperparameters itself.
    """
    if not hparams:
        return
    args = trainer.args
    types = field_types(type(args))
    changes = _checked_changes(trainer, hparams, types)
    for name, value in changes.items():
        choices = enum_of(types[name])
        setattr(args, name, choices(value) if choices else value)
    upstream.refresh_batch_size(trainer)
    examples = trainer.get_total_train_batch_size(args)
    if hparams.get("global_batch_size", examples) != examples and not script_read_hyperparameters():
        raise UserError(
            f"hyperparameters.global_batch_size: the script's steps hold {examples} examples. "
            "Set per_device_train_batch_size instead, or derive that from hyperparameters()."
        )
    if not changes:
        return
    if args.eval_strategy == "steps" and not args.eval_steps:
        args.eval_steps = args.logging_steps
    try:
        upstream.validate_arguments(trainer)
        _refuse_shadowed(args, changes)
    except ValueError as error:
        raise UserError(f"The hyperparameters {changes} do not fit the script: {error}") from None
    log.info("Applied hyperparameters: %s", changes)


def _checked_changes(
    trainer: Trainer, hparams: Mapping[str, object], types: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the arguments that must change, with their values, or raise all problems at once."""
    args = trainer.args
    changeable = _changeable_arguments(trainer)
    problems = list(_problems_with_names(hparams, types))
    wanted: dict[str, Any] = {}
    for key, name, given in _named_arguments(hparams, types):
        try:
            value = checked_value(given, types[name])
        except ValueError as error:
            problems.append(f"{key}: {error}")
            continue
        if wanted.setdefault(name, value) != value:
            problems.append(f"{key}: {name} is given twice, with different values. Keep one.")
        elif name not in changeable and not _has_value(getattr(args, name), value):
            problems.append(
                f"{key}: too late to apply, because the Trainer was built with another value. "
                f"Pass it to {type(args).__name__} from `determined_llm.hyperparameters()`."
            )
    raise_problems(problems)
    return {
        name: value
        for name, value in wanted.items()
        if name in changeable and getattr(args, name) != value
    }


def _changeable_arguments(trainer: Trainer) -> set[str]:
    """Return the names of the arguments that this Trainer has not used yet, and so may change."""
    if trainer.is_deepspeed_enabled:
        return _LOOP  # DeepSpeed's config took its "auto" values when the arguments were built.
    names = _LOOP | _STEP
    if hasattr(trainer.args, "generation_batch_size"):
        # Keep the batch size fixed: TRL's online trainers derive `generation_batch_size` from it.
        names = _LOOP | {"max_grad_norm"}
    if trainer.optimizer is None and trainer.optimizer_cls_and_kwargs is None:
        names |= _OPTIMIZER
    if trainer.lr_scheduler is None:
        names |= _SCHEDULE
    return names


def _refuse_shadowed(args: TrainingArguments, changes: Mapping[str, object]) -> None:
    """Raise ValueError for a change that another argument would leave without effect."""
    if "num_train_epochs" in changes and args.max_steps > 0:
        raise ValueError("max_steps overrides num_train_epochs. Set max_steps to -1.")
    for kind in ("logging", "eval", "save"):
        if f"{kind}_steps" in changes and getattr(args, f"{kind}_strategy") != "steps":
            raise ValueError(f"{kind}_steps has no effect. Set {kind}_strategy to steps.")


def _has_value(current: object, wanted: object) -> bool:
    """Return whether an argument's `current` value already equals the `wanted` value."""
    if isinstance(current, list) and isinstance(wanted, str):  # `report_to` is stored as a list.
        return current == ([] if wanted == "none" else [wanted])
    return bool(current == wanted)


def _named_arguments(
    hparams: Mapping[str, object], names: Mapping[str, object]
) -> Iterator[tuple[str, str, Any]]:
    """Yield the full key, the argument's name and the value for each argument in `hparams`."""
    for prefix, group in [("", hparams), *_groups(hparams)]:
        for name, value in group.items():
            if name in names:
                yield f"hyperparameters.{prefix}{name}", name, value


def _problems_with_names(
    hparams: Mapping[str, object], names: Mapping[str, object]
) -> Iterator[str]:
    """Yield a message for each key that looks like a misspelled training argument."""
    if script_read_hyperparameters():
        return  # The other keys may be the script's own.
    for name in hparams.keys() - names.keys():
        # Flag only near misses, since the script may read other keys through Determined's API.
        if close := difflib.get_close_matches(name, names, n=1, cutoff=0.9):
            yield f"hyperparameters.{name}: not a training argument. Did you mean `{close[0]}`?"
    for prefix, group in _groups(hparams):
        for name in group.keys() - names.keys():
            hint = near_match(name, names) or " Remove it, or read it with hyperparameters()."
            yield f"hyperparameters.{prefix}{name}: not a training argument.{hint}"


def _groups(hparams: Mapping[str, Any]) -> list[tuple[str, Mapping[str, Any]]]:
    """Return each group of training arguments in `hparams`, with the prefix of its keys."""
    return [(f"{key}.", hparams[key]) for key in _GROUPS if isinstance(hparams.get(key), Mapping)]
