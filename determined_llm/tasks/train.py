"""The script of every task that trains: it checks the job, builds a trainer, and runs it."""

from pathlib import Path
from typing import Any

import numpy as np
import transformers

from determined_llm.callback.events import check_trainer
from determined_llm.config.job import Job
from determined_llm.config.trainer_arguments import check_training_metric
from determined_llm.data.reading.prompts import SavedPrompt
from determined_llm.data.tokens.migration import Migration
from determined_llm.data.tokens.summary import log_summary, overlap_metrics, summarize
from determined_llm.evaluation.metrics import MetricSet
from determined_llm.inference.agents.toolkit import Toolkit
from determined_llm.inference.settings import with_files_read
from determined_llm.memory import MemoryEstimate, Shape
from determined_llm.models import originals
from determined_llm.models.loading import ModelSpec
from determined_llm.models.location import Location
from determined_llm.models.tower_shape import PictureLoad
from determined_llm.plan import Plan, make_plan
from determined_llm.records.job_file import ADAPTER_DIGEST, BASE_DIGEST, read_job_file
from determined_llm.records.run_folder import CheckpointRecord, RunFolder
from determined_llm.rendering.records import IGNORE
from determined_llm.runtime.trial import Checkpoint, Trial
from determined_llm.training import resuming
from determined_llm.training.build import build_arguments, build_trainer, method_of
from determined_llm.training.flops import FlopCounter
from determined_llm.training.frozen import check_frozen
from determined_llm.training.inputs import Inputs, load_inputs
from determined_llm.training.pictures import refuse_unsupported
from determined_llm.training.policy import Policy
from determined_llm.training.rollouts.rewards import check_rewards_exist, open_functions
from determined_llm.training.run import TrainingRun
from determined_llm.training.samples import HeldOut, Samples
from determined_llm.utils.console import log, shortened


def run(plan: Plan, trial: Trial) -> None:
    """Train the plan's job, from the trial's latest checkpoint if it has one. All ranks call it."""
    job = plan.job
    start = trial.starting_point()
    # A checkpoint of this run has a record of its step and settings, and training resumes from it.
    # Any other checkpoint has no record, and provides only the initial weights.
    record = start.record if start else None
    resumed = start if record else None
    if record:
        plan = make_plan(job, plan.hardware, record.settings.get("global_batch_size"))

    # Load the data before building the training arguments. Building them starts the process group,
    # whose timeout could expire while the data is loading.
    inputs = load_inputs(job, resumed_from=resumed.path if resumed else None)
    frozen = {key: ModelSpec.of(settings) for key, settings in job.frozen_models.items()}
    settings = resuming.recorded_settings(plan, inputs, frozen)
    migration = resuming.check_resume(plan, trial, resumed, inputs, settings) if resumed else None
    if start:
        inputs.data.learned_before = resuming.learned_before(start, inputs, migration)
    summary = summarize(inputs.data)
    if trial.ranks.is_chief:
        log_summary(summary)
        if not job.data_task.reads_plain_text and not resumed:
            _log_first_prompt(inputs)
        if warning := method_of(job).data_warning(job, inputs.data):
            log.warning("%s", warning)
    _check_before_loading(job, inputs, frozen)

    steps = plan.total_steps(inputs.data)
    metrics = MetricSet(job.evaluation.metrics, in_training=True)
    validation_names = [source.name for source in inputs.data.validation]
    reported = job.validation_metrics(validation_names, metrics.names)
    check_training_metric(job, trial.searcher, reported)
    training = plan.trainer_arguments(steps, reported, on_cluster=trial.ephemeral)
    if record and _is_past_its_end(plan, record, migration, steps):
        steps = record.step
        training["max_steps"] = steps

    # Build the weightless models for counting FLOPs and memory before the training arguments. Once
    # the arguments exist, a sharding library would intercept the construction of any model.
    flops = FlopCounter(inputs.model.without_weights(), is_frozen=job.lora is not None)
    estimate = None
    if plan.hardware.memory_gb:
        frozen_shapes = [Shape(spec) for spec in frozen.values()]
        counts = [each.account["counts"] for each in inputs.data.train + inputs.data.validation]
        pictures = PictureLoad.heaviest([PictureLoad.of_counts(each) for each in counts])
        estimate = MemoryEstimate(
            plan, Shape(inputs.model, job), inputs.max_length, (), frozen_shapes, pictures
        )
    args = build_arguments(plan, training, trial.workdir)

    folder = RunFolder(trial.workdir)
    is_at_its_end = record and record.finished and (record.step == steps or folder.is_cleaned())
    if is_at_its_end and folder.model.is_dir():
        log.info("This run has finished already. The model is in %s", folder.model)
        return

    # Fit the plan to the smallest GPU, since all ranks must split a step in the same way.
    if estimate:
        plan = estimate.fitted(min(trial.allgather(plan.hardware.memory_gb))).plan
    held_out = HeldOut(job, inputs.model, inputs.data)

    def further_scores(policy: Policy) -> dict[str, float]:
        scores = held_out.score(policy, metrics) if metrics.names else {}
        return scores | overlap_metrics(summary)

    trainer = build_trainer(
        plan, trial, args, inputs, steps=steps, count_flops=flops, further_scores=further_scores
    )
    check_trainer(trainer)
    if not inputs.model.is_reward_model:
        _stop_generation_at(trainer.model, inputs.stop_tokens)
    description = {
        "hyperparameters": _resolved(plan, inputs, training),
        "data": summary,
        "hub_commits": inputs.model.location.commits,
        "hub_base": inputs.model.location.hub_name,
        **_describe_base(inputs.model.location, resumed),
        **resuming.describe_migration(migration),
        **resuming.describe_length_changes(resumed, trial.hparams),
        "paths": trial.choices,
        "fallbacks": trial.fallbacks,
    }
    TrainingRun(
        plan,
        trial,
        inputs,
        trainer,
        samples=Samples(held_out, job.samples),
        scored_metrics=list(metrics.names),
        description=description,
        start=start,
        migration=migration,
    ).train(settings)


def _log_first_prompt(inputs: Inputs) -> None:
    first = inputs.data.train[0].part[0]
    labelled = np.flatnonzero(first.labels != IGNORE)
    prompt = first.prefix(int(labelled[0])) if len(labelled) else first
    log.info("The first prompt: %r", shortened(prompt.as_text(inputs.model.tokenizer.decode)))


def _check_before_loading(job: Job, inputs: Inputs, frozen: dict[str, ModelSpec]) -> None:
    """Raise for an unsuitable teacher, reward, generation file or use of pictures."""
    refuse_unsupported(job, inputs)
    for key, spec in frozen.items():
        check_frozen(key, spec, inputs.model, inputs.max_length, job.method_settings.added_tokens)
    open_functions(job.rewards)
    check_rewards_exist(job.rewards, Toolkit(job.agent) if job.agent else None)
    with_files_read(job.generation, SavedPrompt.of(inputs.model.tokenizer))


def _is_past_its_end(
    plan: Plan, record: CheckpointRecord, migration: Migration | None, steps: int
) -> bool:
    """Return whether a run from an earlier release has already taken more than `steps` steps.

    This release may prepare the same data into fewer rows, which lowers the planned number of
    steps. `migration` is set only for such a run. An explicit `max_steps` is not affected.
    """
    if migration is None or plan.max_steps:
        return False
    return migration.step == record.step and steps < record.step


def _resolved(plan: Plan, inputs: Inputs, training: dict[str, Any]) -> dict[str, Any]:
    """Return the job's settings, with the values that were derived for it."""
    resolved = plan.job.model_dump(exclude_defaults=True)
    data = resolved["data"]
    data["max_length"] = inputs.max_length
    for split in data.keys() & {"train", "validation"}:
        # A single unnamed source is stored under the key "". Unwrap it.
        data[split] = data[split].get("", data[split])
    if inputs.model.location.quantization:
        resolved["model"]["quantization"] = inputs.model.location.quantization
    return resolved | {"global_batch_size": plan.batch.per_step, "training": training}


def _describe_base(location: Location, resumed: Checkpoint | None) -> dict[str, object]:
    """Return digests of the weights and of any adapter that the run began with.

    A model from the Hub has no digest, since its commit identifies it.
    """
    earlier = read_job_file(resumed.path) if resumed else {}
    if BASE_DIGEST in earlier:
        return {key: earlier[key] for key in (BASE_DIGEST, ADAPTER_DIGEST)}
    is_folder = bool(location.weights) and Path(location.weights).is_dir()
    digest = originals.weights_digest(Path(location.weights)) if is_folder else None
    adapter_digest = originals.weights_digest(location.adapter) if location.adapter else None
    return {BASE_DIGEST: digest, ADAPTER_DIGEST: adapter_digest}


def _stop_generation_at(model: transformers.PreTrainedModel, tokens: list[int]) -> None:
    """Add the chat template's end tokens to those at which the saved model stops generating."""
    stops = model.generation_config.eos_token_id
    if isinstance(stops, int):
        stops = [stops]
    stops = list(stops or [])
    if missing := [token for token in tokens if token not in stops]:
        model.generation_config.eos_token_id = stops + missing
