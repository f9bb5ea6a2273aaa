"""Runs training: resumes, adds the job's own files to checkpoints, and exports the model.

The "chief" is rank 0, which alone writes the files that are the same on all ranks.
"""

import functools
import math
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers

from determined_llm.callback.events import SessionEvents
from determined_llm.callback.saving import Ranking
from determined_llm.callback.session import JobHooks, Session
from determined_llm.data.tokens.migration import Migration
from determined_llm.data.tokens.overlap import TrainedPrompts
from determined_llm.models import lineage
from determined_llm.plan import Plan
from determined_llm.records.job_file import write_job_file
from determined_llm.records.report import write_report
from determined_llm.records.run_folder import CheckpointRecord, RunFolder, without_training_state
from determined_llm.runtime.trial import Checkpoint, Trial
from determined_llm.storage.listing import building_listed_folder
from determined_llm.training.early_stopping import Patience
from determined_llm.training.inputs import Inputs
from determined_llm.training.optimizations import note_what_is_in_force
from determined_llm.training.pictures import keep_features_on_disk, restore_padding_token
from determined_llm.training.progress import TrainingProgress, mirroring_to_wandb
from determined_llm.training.samples import Samples
from determined_llm.training.trainer import StepTrainer
from determined_llm.utils.console import log

_METHOD_STATE = "method.pt"


class TrainingRun(transformers.TrainerCallback):
    """One attempt at a training job, from its start or a checkpoint to its end or a pause.

    All ranks build it and call `train`.
    """

    def __init__(
        self,
        plan: Plan,
        trial: Trial,
        inputs: Inputs,
        trainer: StepTrainer,
        *,
        samples: Samples,
        scored_metrics: list[str],
        description: dict[str, Any],
        start: Checkpoint | None,
        migration: Migration | None,
    ) -> None:
        """Gather the run's parts. Nothing is trained or written yet.

        Args:
            scored_metrics: The names of the metrics on generated answers, which are printed at the
                end of the run.
            description: The entries to write to `job.yaml` in addition to the results.
            start: The checkpoint to start from, or None. If it has no `record`, it is a warm start
                that supplies only weights. Otherwise the run resumes from it.
            migration: How the data rows have changed, if an earlier release began this run and
                prepared its data differently.
        """
        self._plan = plan
        self._trial = trial
        self._inputs = inputs
        self._trainer = trainer
        self._samples = samples
        self._scored_metrics = scored_metrics
        self._description = description
        self._start = start
        self._migration = migration
        self._resumed_from = start.path if start and start.record else None

        # Discard state that depends on the old rows only when resuming from the very checkpoint
        # that was migrated. Later checkpoints were already saved with the current rows.
        self._forgets_best = False
        self._forgets_rows = False
        if migration and start and start.record and migration.step == start.record.step:
            self._forgets_best = migration.validation_rows_differ
            self._forgets_rows = migration.training_rows_differ

        self._patience = None
        if plan.job.early_stopping:
            remembered = None if self._forgets_best else self._resumed_from
            self._patience = Patience(plan.job.early_stopping, remembered)

    def train(self, recorded_settings: dict[str, object]) -> None:
        """Train to the end and export the model. A pause or a failure raises an exception.

        Checkpoints keep `recorded_settings`, so that a resume can refuse a change to them.
        """
        trainer = self._trainer
        trial = self._trial
        if not self._plan.dims.splits_weights:
            trainer.open()
        session = self._session(recorded_settings)
        progress = TrainingProgress()
        for callback in (self, self._patience, SessionEvents(session), progress):
            if callback is not None:
                trainer.add_callback(callback)
        if trial.ranks.is_chief:
            self._write_job_file(trial.workdir)
        with mirroring_to_wandb(self._plan.job, trial) as mirror:
            session.metrics.mirror = mirror
            try:
                session.run(trainer.train, None)
            finally:
                progress.close()

            best = session.checkpoints.best if trainer.args.load_best_model_at_end else None
            if best or self._samples.lacks("after"):
                self._samples.answer(trainer.policy, "after")
            if trial.ranks.is_chief:
                self._deliver(str(best or session.checkpoints.latest))

    def _session(self, recorded_settings: dict[str, object]) -> Session:
        job = self._plan.job
        trainer = self._trainer
        samples_tokens = job.method_settings.added_tokens > 0
        hooks = JobHooks(
            settings=recorded_settings,
            add_files=self._add_files,
            tokens_in=None if samples_tokens else trainer.train_dataset.tokens_in,
            has_perplexity="perplexity" in job.spec.metrics,
            ranking=Ranking(*trainer.main_metric()),
            # Use a lambda, since `trainer.method` may not exist yet.
            check_result=lambda: trainer.method.check_result(),
            load_weights=trainer.load_shards,
        )
        session = Session(trainer, self._trial, self._start, hooks, job.save_minutes)
        if self._migration and self._migration.validation_rows_differ:
            session.checkpoints.compares_after = self._migration.step
        return session

    def on_train_begin(self, *_: object, **__: object) -> None:
        """Finish the set-up. The Trainer calls this once it has wrapped and restored the model."""
        trainer = self._trainer
        if self._inputs.data.has_pictures():
            restore_padding_token(trainer.model, self._inputs.model)
        # Sharded or tensor-parallel weights can run only after the Trainer has wrapped the model.
        if self._plan.dims.splits_weights:
            trainer.open()
        for vision in trainer.runner.visions:
            keep_features_on_disk(self._plan, vision)
        note_what_is_in_force(self._trial, trainer, trainer.parallelism, trainer.noise_alpha)
        step_size = trainer.train_dataset.batch_size
        log.info("Training for %d steps of %d examples.", trainer.state.max_steps, step_size)
        if self._resumed_from is None:
            self._samples.answer(trainer.policy, "before")
        else:
            self._restore(self._resumed_from)

    def _restore(self, checkpoint: Path) -> None:
        """Read back what `_add_files` wrote."""
        trainer = self._trainer
        if self._forgets_best:
            trainer.state.best_metric = None
            trainer.state.best_global_step = None
            trainer.state.best_model_checkpoint = None
        else:
            self._samples.restore(checkpoint)
        trainer.parallelism.restore(trainer, checkpoint)
        if (checkpoint / _METHOD_STATE).exists():
            trainer.method.state = torch.load(checkpoint / _METHOD_STATE)
        if self._forgets_rows:
            trainer.method.forget_rows()

    def _add_files(self, checkpoint: Path, finished: bool) -> None:
        """Add to a checkpoint what the Trainer does not save. All ranks must call it."""
        trainer = self._trainer
        trainer.parallelism.save(trainer, checkpoint)
        if finished:
            self._samples.answer(trainer.policy, "after")
        if not self._trial.ranks.is_chief:
            return
        if trainer.runner.visions:
            self._trial.note_choices(tower_runs=trainer.runner.visions[0].tower_runs)
        self._write_job_file(checkpoint)
        lineage.save_prompts(self._trained_prompts, checkpoint)
        for folder in (checkpoint, self._trial.workdir):
            self._samples.save(folder)
            trainer.method.save(folder)
        if not self._inputs.model.is_reward_model:
            trainer.model.generation_config.save_pretrained(checkpoint)
        self._inputs.model.save_processor(checkpoint)
        if self._patience:
            self._patience.save(checkpoint)
        if trainer.method.state:
            torch.save(trainer.method.state, checkpoint / _METHOD_STATE)

    @functools.cached_property
    def _trained_prompts(self) -> TrainedPrompts:
        """The keys of the prompts that this run, or one that it builds on, has trained on."""
        return self._inputs.data.learned_before | self._inputs.data.trained_prompts()

    def _write_job_file(self, folder: Path) -> None:
        trial = self._trial
        results = self._trial.history.first_and_last_validation()
        write_job_file(folder, trial.config, trial.hparams, **self._description, results=results)

    def _deliver(self, checkpoint: str) -> None:
        """Print the results. If the run's folder is persistent, copy the model there."""
        self._samples.show()
        for name in self._scored_metrics:
            self._show_score(name)
        if self._trial.ephemeral:
            command = f"det checkpoint download {checkpoint}"
            log.info("Finished. The model is in checkpoint %s: %s", checkpoint, command)
            return
        folder = RunFolder(self._trial.workdir)
        self._samples.save(folder.root)
        self._write_job_file(folder.root)
        log.info("The report is %s", write_report(folder))
        # A checkpoint holds whole weights, however they were split for training.
        kept = self._trial.fetch(checkpoint)
        if record := CheckpointRecord.read(kept):
            folder.update_state(model_step=record.step)
        with building_listed_folder(folder.model) as partial:
            for path in without_training_state(kept):
                shutil.copyfile(path, partial / path.name)
        log.info("Finished. The model is in %s", folder.model)

    def _show_score(self, name: str) -> None:
        shown = []
        for validation in self._trial.history.first_and_last_validation():
            text = f"{validation.get(f'eval_{name}', math.nan):.3f} at step {validation['step']}"
            if errors := validation.get("eval_errors"):
                text += f" ({errors:.0f} failed)"
            if text not in shown:
                shown.append(text)
        print(f"\nHeld-out {name}: {', '.join(shown)}", flush=True)
