"""Every task that trains."""

import functools
import math
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from determined_llm.callback.events import SessionEvents, check_trainer
from determined_llm.callback.session import JobHooks, Session
from determined_llm.data.reading.prompts import SavedPrompt
from determined_llm.data.tokens.encoding import IGNORE
from determined_llm.data.tokens.migration import Migration
from determined_llm.data.tokens.overlap import TrainedPrompts
from determined_llm.data.tokens.summary import log_summary, overlap_metrics, summarize
from determined_llm.evaluation.metrics import Metrics
from determined_llm.inference.model import InferenceModel
from determined_llm.inference.settings import with_files_read
from determined_llm.memory import Estimate, Shape
from determined_llm.models import lineage, originals
from determined_llm.models.configs import position_limit
from determined_llm.models.loading import ModelSpec
from determined_llm.models.location import Location
from determined_llm.plan import Plan, make_plan
from determined_llm.records.job_file import read_job_file, write_job_file
from determined_llm.records.listing import building_listed_folder
from determined_llm.records.report import write_report
from determined_llm.records.run_folder import CheckpointRecord, RunFolder, without_training_state
from determined_llm.runtime.trial import Checkpoint, Trial
from determined_llm.training import build, paths, resuming, wandb_log
from determined_llm.training.early_stopping import Patience
from determined_llm.training.flops import FlopCounter
from determined_llm.training.frozen import check_frozen
from determined_llm.training.inputs import Inputs, load_inputs
from determined_llm.training.methods.kto import imbalance
from determined_llm.training.progress import Progress
from determined_llm.training.rollouts.rewards import open_functions
from determined_llm.training.samples import HeldOut, Samples
from determined_llm.training.trainer import StepTrainer
from determined_llm.utils.console import log, shortened

_METHOD_STATE = "method.pt"


def run(plan: Plan, trial: Trial) -> None:
    job, start = plan.job, trial.starting_point()
    resumed = start.record if start else None
    if resumed:
        plan = make_plan(job, plan.hardware, resumed.settings.get("global_batch_size"))

    # Data comes before the arguments: they start the process group, and with it a timeout.
    inputs = load_inputs(job, resumed_from=start.path if start and resumed else None)
    frozen = {key: ModelSpec.of(settings) for key, settings in job.frozen_models.items()}
    settings, migration = resuming.recorded_settings(plan, inputs, frozen), None
    if start and resumed:
        migration = resuming.check_resume(plan, trial, start, inputs, settings)
    if start:
        inputs.data.learned_before = resuming.learned_before(start, inputs, migration)
    data, summary = inputs.data, summarize(inputs.data)
    if trial.ranks.is_chief:
        log_summary(summary)
        if job.rows != "text" and not resumed:
            first = data.train[0].part[0]
            prompt = first.input_ids[: np.argmax(np.append(first.labels, 0) != IGNORE)]
            log.info("The first prompt: %r", shortened(inputs.model.tokenizer.decode(prompt)))
        if job.rows == "labelled" and (warning := imbalance(job.kto, data.train)):
            log.warning("%s", warning)
    for key, spec in frozen.items():
        check_frozen(key, spec, inputs.model, inputs.max_length)
    open_functions(job.rewards)  # So that a mistake shows before any weights are read.
    with_files_read(job.generation, SavedPrompt.of(inputs.model.tokenizer))

    steps, metrics = plan.total_steps(data), Metrics(job.evaluation.metrics, in_training=True)
    reported = job.validation_metrics([source.name for source in data.validation], metrics.names)
    plan.check_searcher_metric(trial.searcher, reported)
    training = plan.trainer_arguments(steps, reported, on_cluster=trial.ephemeral)
    # Today's rows may make a run's epochs shorter than the steps that it has taken already.
    if resumed and migration and not plan.max_steps and steps < migration.step == resumed.step:
        steps = training["max_steps"] = resumed.step
    # Before the arguments, after which a sharding library would step into building any model.
    flops = FlopCounter(inputs.model.without_weights(), is_frozen=job.lora is not None)
    memory, shapes = plan.hardware.memory_gb, map(Shape, frozen.values())
    estimate = memory and Estimate(plan, Shape(inputs.model, job), inputs.max_length, (), [*shapes])
    args = build.build_arguments(plan, training, trial.workdir)

    folder = RunFolder(trial.workdir)
    if resumed and resumed.finished and resumed.step == steps and folder.model.is_dir():
        log.info("This run has finished already. The model is in %s", folder.model)
        return

    if estimate:  # All ranks must cut a step alike, whatever their cards.
        plan = estimate.fitted(min(trial.allgather(memory))).plan
    trainer = build.build_trainer(plan, trial, args, inputs.model, data)
    trainer.count_flops = flops
    trainer.optimizer_cls_and_kwargs = trainer.parallelism.optimizer(args, steps)
    check_trainer(trainer)
    if not inputs.model.gives_scores:
        _stop_generation_at(trainer.model, inputs.stop_tokens)
    described = {
        "hyperparameters": _resolved(plan, inputs, training),
        "data": summary,
        "hub_commits": inputs.model.location.commits,
        "hub_base": inputs.model.location.hub_name,
        **_describe_base(inputs.model.location, start if resumed else None),
        **resuming.describe_migration(migration),
        "paths": trial.paths,
        "fallbacks": trial.fallbacks,
    }
    _Training(plan, trial, inputs, trainer, described, metrics).run(start, settings, migration)


def _resolved(plan: Plan, inputs: Inputs, training: dict[str, Any]) -> dict[str, Any]:
    """The job, with the values that were derived for it."""
    resolved = plan.job.model_dump(exclude_defaults=True)
    data = resolved["data"]
    data["max_length"] = inputs.max_length
    for split in data.keys() & {"train", "validation"}:
        data[split] = data[split].get("", data[split])  # An only source has no name.
    if inputs.model.location.quantization:
        resolved["model"]["quantization"] = inputs.model.location.quantization
    return resolved | {"global_batch_size": plan.batch.per_step, "training": training}


def _describe_base(location: Location, resumed: Checkpoint | None) -> dict[str, object]:
    """What the run began with. A Hub model is known by its commit instead of a digest."""
    if resumed and originals.BASE_DIGEST in (earlier := read_job_file(resumed.path)):
        return {key: earlier[key] for key in (originals.BASE_DIGEST, originals.ADAPTER_DIGEST)}
    is_folder = bool(location.weights) and Path(location.weights).is_dir()
    digest = originals.weights_digest(Path(location.weights)) if is_folder else None
    of_adapter = originals.weights_digest(location.adapter) if location.adapter else None
    return {originals.BASE_DIGEST: digest, originals.ADAPTER_DIGEST: of_adapter}


class _Training(transformers.TrainerCallback):
    def __init__(
        self,
        plan: Plan,
        trial: Trial,
        inputs: Inputs,
        trainer: StepTrainer,
        described: dict[str, Any],
        metrics: Metrics,
    ) -> None:
        self._plan, self._trial, self._inputs, self._trainer = plan, trial, inputs, trainer
        self._described, self._metrics = described, metrics
        self._model = model = InferenceModel(plan, trial, plan.job.base_model)
        model.spec, model.weights = inputs.model, trainer.model
        held_out = HeldOut(model, inputs.data, trainer.accelerator.autocast)
        self._samples = Samples(held_out)
        self._held_out = held_out
        trainer.score_answers = self._further_scores
        self._resumed_from: Path | None = None
        self._forgets_best = self._forgets_rows = False

    def _further_scores(self) -> dict[str, float]:
        scores = self._held_out.score(self._metrics) if self._metrics.names else {}
        return scores | overlap_metrics(self._described["data"])

    @functools.cached_property
    def _trained_prompts(self) -> TrainedPrompts:
        return self._inputs.data.learned_before | self._inputs.data.trained_prompts()

    def run(
        self, start: Checkpoint | None, settings: dict[str, object], migration: Migration | None
    ) -> None:
        job, trainer, trial, progress = self._plan.job, self._trainer, self._trial, Progress()
        if not self._plan.dims.splits_weights:
            self._open_models()
        self._resumed_from = start.path if start and start.record else None
        perplexity = "perplexity" in job.spec.metrics
        tokens_in = None if job.answer_tokens else trainer.train_dataset.tokens_in
        hooks = JobHooks(settings, self._add_files, tokens_in, perplexity)
        session = Session(trainer, trial, start, hooks, job.save_minutes)
        if migration and migration.validation_rows_differ:
            session.checkpoints.compares_after = migration.step
        # Only the checkpoint that an earlier release saved knows other rows than today's.
        is_first = migration and start and start.record and migration.step == start.record.step
        self._forgets_best = bool(is_first and migration and migration.validation_rows_differ)
        self._forgets_rows = bool(is_first and migration and migration.training_rows_differ)
        remembered = None if self._forgets_best else self._resumed_from
        self._patience = job.early_stopping and Patience(job.early_stopping, remembered)
        for callback in filter(None, (self, self._patience, SessionEvents(session), progress)):
            trainer.add_callback(callback)
        if trial.ranks.is_chief:
            self._describe(trial.workdir)
        with wandb_log.mirroring(job, trial) as session.metrics.mirror:
            try:
                session.run(trainer.train, None)
            finally:
                progress.close()
        keeps_best = trainer.args.load_best_model_at_end and session.checkpoints.best
        if keeps_best or any("after" not in row for row in self._samples.rows):
            self._samples.answer("after")
        if trial.ranks.is_chief:
            self._deliver(str(keeps_best or session.checkpoints.latest))

    def _open_models(self) -> None:
        max_length = self._inputs.max_length + self._plan.job.answer_tokens
        max_length = min(max_length, position_limit(self._inputs.model.config) or max_length)
        paths.choose_forward(self._plan, self._trial, self._trainer, max_length)
        self._trainer.method.open(self._model, max_length)

    def on_train_begin(self, *_: object, **__: object) -> None:
        trainer, checkpoint = self._trainer, self._resumed_from
        if self._plan.dims.splits_weights:  # They can be used only once they are wrapped.
            self._open_models()
        paths.note_what_is_in_force(self._trial, trainer)
        if checkpoint is None:
            return self._samples.answer("before")
        if self._forgets_best:
            state = trainer.state
            state.best_metric = state.best_global_step = state.best_model_checkpoint = None
        else:
            self._samples.restore(checkpoint)
        trainer.parallelism.restore(trainer, checkpoint)
        if (checkpoint / _METHOD_STATE).exists():
            trainer.method.state = torch.load(checkpoint / _METHOD_STATE)
        if self._forgets_rows:
            trainer.method.forget_rows()

    def _results(self) -> list[dict[str, Any]]:
        """The first validation and the last."""
        rows = RunFolder(self._trial.workdir).read_metrics()
        results = [{"step": r["step"]} | r["metrics"] for r in rows if r["group"] == "validation"]
        return results[:1] + results[-1:]

    def _describe(self, folder: Path) -> None:
        trial, results = self._trial, self._results()
        write_job_file(folder, trial.config, trial.hparams, **self._described, results=results)

    def _add_files(self, checkpoint: Path, finished: bool) -> None:
        trainer = self._trainer
        trainer.parallelism.save(trainer, checkpoint)
        if finished:
            self._samples.answer("after")
        if self._trial.ranks.is_chief:
            self._describe(checkpoint)
            lineage.save_prompts(self._trained_prompts, checkpoint)
            for folder in (checkpoint, self._trial.workdir):
                self._samples.save(folder)
                trainer.method.save(folder)
            if not self._inputs.model.gives_scores:
                trainer.model.generation_config.save_pretrained(checkpoint)
            self._inputs.model.save_processor(checkpoint)
            if self._patience:
                self._patience.save(checkpoint)
            if trainer.method.state:
                torch.save(trainer.method.state, checkpoint / _METHOD_STATE)

    def _deliver(self, checkpoint: str) -> None:
        self._samples.show()
        for name in self._metrics.names:
            shown = (
                f"{r.get(f'eval_{name}', math.nan):.3f} at step {r['step']}"
                + (f" ({r['eval_errors']:.0f} failed)" if r.get("eval_errors") else "")
                for r in self._results()
            )
            print(f"\nHeld-out {name}: {', '.join(dict.fromkeys(shown))}", flush=True)
        if self._trial.ephemeral:
            command = f"det checkpoint download {checkpoint}"
            log.info("Finished. The model is in checkpoint %s: %s", checkpoint, command)
            return
        folder = RunFolder(self._trial.workdir)
        self._samples.save(folder.root)
        self._describe(folder.root)
        log.info("The report is %s", write_report(folder))
        # A checkpoint holds whole weights, however they were split for training.
        kept = self._trial.fetch(checkpoint)
        if record := CheckpointRecord.read(kept):
            folder.update_state(model_step=record.step)
        with building_listed_folder(folder.model) as partial:
            for path in without_training_state(kept):
                shutil.copyfile(path, partial / path.name)
        log.info("Finished. The model is in %s", folder.model)


def _stop_generation_at(model: transformers.PreTrainedModel, tokens: list[int]) -> None:
    stops = model.generation_config.eos_token_id
    stops = [] if stops is None else [stops] if isinstance(stops, int) else list(stops)
    if missing := [token for token in tokens if token not in stops]:
        model.generation_config.eos_token_id = stops + missing
