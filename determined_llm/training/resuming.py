"""What a training job records so that a resume can tell that it is still the same run."""

import dataclasses

from determined_llm.config.paths import own_files
from determined_llm.config.resume import fixed_changes, recorded_changes, refuse_resume
from determined_llm.data.tokens.cache import Cache
from determined_llm.data.tokens.digests import files_digest
from determined_llm.data.tokens.migration import FINGERPRINTS, RULES, Migration, migrate, rules_of
from determined_llm.data.tokens.overlap import TrainedPrompts
from determined_llm.models import lineage
from determined_llm.models.loading import ModelSpec
from determined_llm.models.own_code import OwnCode
from determined_llm.plan import Plan
from determined_llm.records.job_file import read_job_file
from determined_llm.records.run_folder import PROMPTS_FILE
from determined_llm.runtime.trial import Checkpoint, Trial
from determined_llm.training.inputs import Inputs
from determined_llm.utils.console import log


def recorded_settings(
    plan: Plan, inputs: Inputs, frozen: dict[str, ModelSpec]
) -> dict[str, object]:
    """What a resume must not change, and the job's text does not show."""
    job, code = plan.job, OwnCode.of(plan.job.base_model)
    needs_base = job.lora is not None or job.has_reference  # No checkpoint holds that.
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
    """Refuse a run that has changed. Return its migration, if it has one now or had one before.

    A run is migrated by bringing the checkpoint's record up to date in memory. Its files stay as
    they are.
    """
    record, described = start.record, read_job_file(start.path)
    assert record is not None
    is_earlier = rules_of(record) < inputs.recipe.version
    of_rows = {name: settings[name] for name in (*FINGERPRINTS.values(), RULES) if is_earlier}
    changes = fixed_changes(described.get("given", trial.hparams), trial.hparams, any_length=True)
    changes += recorded_changes(record.settings | of_rows, settings)
    refuse_resume(changes, trial.describe(start.name))
    if not is_earlier:
        return Migration(**described["migration"]) if described.get("migration") else None

    job, cache = plan.job, Cache(plan.job.dataset, inputs.recipe)
    migration = migrate(start.path, job.dataset, inputs.data, cache, own_files(job))
    record.settings |= of_rows
    if migration.validation_rows_differ:
        record.best = None
    if trial.ranks.is_chief:
        log.info("%s", migration.describe())
    return migration


def learned_before(
    start: Checkpoint, inputs: Inputs, migration: Migration | None
) -> TrainedPrompts:
    """Add what the starting checkpoint has learned, apart from the job's own training rows.

    That matters after a warm start, and for a run whose rows were changed on the way.
    """
    data = inputs.data
    has_other_rows = start.record is None or (migration and migration.training_rows_differ)
    if not (has_other_rows or (start.path / PROMPTS_FILE).is_file()):
        return data.learned_before
    return data.learned_before | (lineage.prompts_in(start.path) - data.trained_prompts())


def describe_migration(migration: Migration | None) -> dict[str, object]:
    """For `job.yaml`, from which later starts and the report read it."""
    if migration is None:
        return {}
    return {"migration": dataclasses.asdict(migration), "note": migration.describe()}
