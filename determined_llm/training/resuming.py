"""Checks that a resumed training job still matches the job that saved the checkpoint.

A "migration" is the resume of a run begun by an earlier release, whose rules for reading and
tokenizing data may give different rows than this release's rules.
"""

import dataclasses
from typing import Any

from determined_llm.config.named_inputs import own_files
from determined_llm.config.resume import (
    LENGTH_KEYS,
    forbidden_changes,
    recorded_changes,
    refuse_resume,
)
from determined_llm.data.tokens.cache import TokenCache
from determined_llm.data.tokens.digests import files_digest
from determined_llm.data.tokens.migration import FINGERPRINTS, RULES, Migration, migrate, rules_of
from determined_llm.data.tokens.overlap import TrainedPrompts
from determined_llm.models import lineage
from determined_llm.models.loading import ModelSpec
from determined_llm.models.own_code import OwnCode
from determined_llm.plan import Plan
from determined_llm.records.job_file import LENGTH_CHANGES, read_job_file
from determined_llm.records.run_folder import PROMPTS_FILE
from determined_llm.runtime.trial import Checkpoint, Trial
from determined_llm.training.inputs import Inputs
from determined_llm.utils.console import log
from determined_llm.utils.trees import differences


def recorded_settings(
    plan: Plan, inputs: Inputs, frozen: dict[str, ModelSpec]
) -> dict[str, object]:
    """Return the values that checkpoints record so that a resume can detect a change.

    These values are not visible in the job's config: the resolved batch size, digests of code and
    models, and fingerprints of the data. `frozen` holds the job's other models, such as a teacher,
    by their config keys.
    """
    job = plan.job
    code = OwnCode.of(job.base_model)
    # With LoRA or a reference model, a resume reloads the base model's weights, because no
    # checkpoint holds them. So those weights must not change.
    needs_base = job.lora is not None or job.has_reference
    return {
        "global_batch_size": plan.batch.per_step,
        "model code (digest)": code and code.digest,
        "your files (digest)": {str(path): files_digest([path]) for path in own_files(job)},
        "base model (digest)": inputs.model.location.digest() if needs_base else None,
        **{f"{key} (digest)": spec.location.digest() for key, spec in frozen.items()},
        **plan.dims.recorded_settings(),
        FINGERPRINTS["train"]: inputs.data.fingerprint(),
        FINGERPRINTS["validation"]: inputs.data.validation_fingerprint(),
        RULES: inputs.recipe.version,
    }


def check_resume(
    plan: Plan, trial: Trial, start: Checkpoint, inputs: Inputs, settings: dict[str, object]
) -> Migration | None:
    """Raise `UserError` if the job differs from the one that saved the checkpoint `start`.

    `settings` comes from `recorded_settings`. Return the run's `Migration`, whether it is performed
    by this call or was performed at an earlier resume, or None if there was none. Performing a
    migration updates `start.record` in memory, and does not change the checkpoint's files.
    """
    record = start.record
    assert record is not None
    job_file = read_job_file(start.path)
    has_earlier_rules = rules_of(record) < inputs.recipe.version
    # If the checkpoint used earlier data rules, its data fingerprints may legitimately differ.
    # Exclude them from this comparison, and let `migrate` check them.
    current_data_settings = {}
    if has_earlier_rules:
        current_data_settings = {name: settings[name] for name in (*FINGERPRINTS.values(), RULES)}
    changes = forbidden_changes(
        job_file.get("given", trial.hparams), trial.hparams, any_length=True
    )
    changes += recorded_changes(record.settings | current_data_settings, settings)
    refuse_resume(changes, trial.describe(start.name))
    if not has_earlier_rules:
        return Migration(**job_file["migration"]) if job_file.get("migration") else None

    job = plan.job
    cache = TokenCache(job.dataset, inputs.recipe)
    migration = migrate(start.path, job.dataset, inputs.data, cache, own_files(job))
    record.settings |= current_data_settings
    if migration.validation_rows_differ:
        record.best = None
    if trial.ranks.is_chief:
        log.info("%s", migration.describe())
    return migration


def learned_before(
    start: Checkpoint, inputs: Inputs, migration: Migration | None
) -> TrainedPrompts:
    """Return the prompts that the model was trained on before this job's training data.

    The result always includes the base model's training prompts. It also includes those recorded in
    the checkpoint `start`, minus the job's current training prompts, if the checkpoint is a warm
    start from another run, if a migration changed the training rows, or if it has a prompts file.
    """
    data = inputs.data
    has_other_rows = start.record is None or (migration and migration.training_rows_differ)
    if not (has_other_rows or (start.path / PROMPTS_FILE).is_file()):
        return data.learned_before
    return data.learned_before | (lineage.prompts_in(start.path) - data.trained_prompts())


def describe_migration(migration: Migration | None) -> dict[str, object]:
    """Return the `job.yaml` entries that record a migration for later resumes and the report."""
    if migration is None:
        return {}
    return {"migration": dataclasses.asdict(migration), "note": migration.describe()}


def describe_length_changes(
    resumed: Checkpoint | None, hparams: dict[str, Any]
) -> dict[str, list[str]]:
    """Return the `job.yaml` entry that says when the run got another length, if it ever did.

    Such a run took its earlier steps on another schedule than its settings now give.
    """
    if not (resumed and resumed.record):
        return {}
    earlier = read_job_file(resumed.path)
    changes = differences(earlier.get("given", hparams), hparams)
    step = resumed.record.step
    phrases = [f"after step {step}, {changes[key]}" for key in LENGTH_KEYS if key in changes]
    phrases = [*earlier.get(LENGTH_CHANGES, []), *phrases]
    return {LENGTH_CHANGES: phrases} if phrases else {}
