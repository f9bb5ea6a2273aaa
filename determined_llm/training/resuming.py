"""What a training job records so that a resume can tell that it is still the same run."""

import dataclasses

from determined_llm.config.job import own_files
from determined_llm.config.resume import fixed_changes, recorded_changes, refuse_resume
from determined_llm.data.tokens.cache import TokenCache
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
    """Return what a resume must not change and the job's text does not show, for checkpoints.

    `frozen` holds the job's other models, such as a teacher, by their keys in the job.
    """
    job = plan.job
    code = OwnCode.of(job.base_model)
    # Such a run needs the base model's weights again, and no checkpoint holds them.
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

    `settings` comes from `recorded_settings`. A run that an earlier release began may go on with
    rows that are read differently today, which is called a migration. Return the run's migration,
    whether it happens now or happened at an earlier start, or None. A migration updates
    `start.record` in memory, and leaves the checkpoint's files as they are.
    """
    record = start.record
    assert record is not None
    described = read_job_file(start.path)
    has_earlier_rules = rules_of(record) < inputs.recipe.version
    # Under earlier rules the data's fingerprints may differ rightly. `migrate` judges that.
    todays_rows = {}
    if has_earlier_rules:
        todays_rows = {name: settings[name] for name in (*FINGERPRINTS.values(), RULES)}
    changes = fixed_changes(described.get("given", trial.hparams), trial.hparams, any_length=True)
    changes += recorded_changes(record.settings | todays_rows, settings)
    refuse_resume(changes, trial.describe(start.name))
    if not has_earlier_rules:
        return Migration(**described["migration"]) if described.get("migration") else None

    job = plan.job
    cache = TokenCache(job.dataset, inputs.recipe)
    migration = migrate(start.path, job.dataset, inputs.data, cache, own_files(job))
    record.settings |= todays_rows
    if migration.validation_rows_differ:
        record.best = None
    if trial.ranks.is_chief:
        log.info("%s", migration.describe())
    return migration


def learned_before(
    start: Checkpoint, inputs: Inputs, migration: Migration | None
) -> TrainedPrompts:
    """Return the prompts that the model has learned, apart from the job's own training rows.

    They are those of the base model and of the checkpoint `start`. The checkpoint adds some after a
    warm start from another run's weights, and in a run whose rows were changed by a migration.
    """
    data = inputs.data
    has_other_rows = start.record is None or (migration and migration.training_rows_differ)
    if not (has_other_rows or (start.path / PROMPTS_FILE).is_file()):
        return data.learned_before
    return data.learned_before | (lineage.prompts_in(start.path) - data.trained_prompts())


def describe_migration(migration: Migration | None) -> dict[str, object]:
    """Return the keys of `job.yaml` from which later starts and the report learn of a migration."""
    if migration is None:
        return {}
    return {"migration": dataclasses.asdict(migration), "note": migration.describe()}
