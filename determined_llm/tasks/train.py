"""The tasks `sft`, `pretrain` and `dpo`."""

import functools
import math
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers
from transformers import PreTrainedModel

from determined_llm.callback.events import SessionEvents, check_trainer
from determined_llm.callback.resharding import innermost
from determined_llm.callback.resuming import refuse_changes
from determined_llm.callback.session import JobHooks, Session
from determined_llm.config.deepspeed_config import DeepSpeed
from determined_llm.config.job import Job
from determined_llm.data.summary import log_summary, summarize
from determined_llm.inference.metrics import Metrics
from determined_llm.models.own_code import OwnCode
from determined_llm.parallel.onebit import OneBitAdam
from determined_llm.records.job_file import write_job_file
from determined_llm.records.report import write_report
from determined_llm.records.run_folder import RunFolder, without_training_state
from determined_llm.runtime.trial import Checkpoint, Trial
from determined_llm.tasks.inputs import Inputs, load_inputs
from determined_llm.training import arguments, wandb_log
from determined_llm.training.build import Assembly
from determined_llm.training.progress import Progress
from determined_llm.training.samples import HeldOut, Samples
from determined_llm.training.steps import steps_per_epoch
from determined_llm.utils import files
from determined_llm.utils.console import log


def run(job: Job, trial: Trial) -> None:
    start = trial.starting_point()
    resumed = start.record if start else None

    # Data comes before the arguments: they start the process group, and with it a timeout.
    inputs = load_inputs(job)
    data, summary = inputs.data, summarize(inputs.data)
    if trial.ranks.is_chief:
        log_summary(summary)
    earlier_batch_size = resumed.settings.get("global_batch_size") if resumed else None
    sizes = arguments.batch_sizes(job, trial.ranks.size, earlier_batch_size)
    settings = _fixed_settings(job, inputs, sizes.per_step)
    if start and resumed:
        refuse_changes(resumed.settings, settings, trial.describe(start.name))

    drop_last = job.training.get("dataloader_drop_last", False)
    steps = arguments.total_steps(job, steps_per_epoch(data.train, sizes.per_step, drop_last))
    metrics, eval_sets = Metrics(job.evaluation.metrics), [s.name for s in data.validation]
    reported = arguments.validation_metrics(job, eval_sets, metrics.names)
    arguments.check_searcher_metric(trial.searcher, reported)
    training = arguments.resolve_training(job, steps, reported, trial.ephemeral)
    args = arguments.build_arguments(job, training, trial.workdir, sizes)

    folder = RunFolder(trial.workdir)
    if resumed and resumed.finished and resumed.step == steps and folder.model.is_dir():
        log.info("This run has finished already. The model is in %s", folder.model)
        return

    if "num_train_epochs" in job.training and job.training.get("max_steps", -1) > 0:
        log.info("training.max_steps sets the length, in place of num_train_epochs.")
    assembly = Assembly(job, args, sizes, inputs.max_length)
    described = {
        "hyperparameters": _resolved(job, inputs, sizes.per_step, training),
        "data": summary,
        "hub_base": inputs.model.location.hub_name,
    }
    _Training(job, trial, inputs, assembly, steps, described, metrics).run(start, settings)


def _resolved(
    job: Job, inputs: Inputs, batch_size: int, training: dict[str, Any]
) -> dict[str, Any]:
    """The job, with the values that were derived for it."""
    resolved = job.model_dump(exclude_defaults=True)
    data = resolved["data"]
    data["max_length"] = inputs.max_length
    for split in data.keys() & {"train", "validation"}:
        data[split] = data[split].get("", data[split])  # An only source has no name.
    if inputs.model.location.quantization:
        resolved["model"]["quantization"] = inputs.model.location.quantization
    return resolved | {"global_batch_size": batch_size, "training": training}


def _fixed_settings(job: Job, inputs: Inputs, batch_size: int) -> dict[str, Any]:
    """What a resume must not change, besides the Trainer's own arguments."""
    code, deepspeed = OwnCode.of(job.base_model), DeepSpeed.of(job)
    return {
        "task": job.task,
        "global_batch_size": batch_size,
        "model": job.base_model.model_dump(exclude_defaults=True, exclude={"attention"}),
        "model code (digest)": code and code.digest,
        # A checkpoint holds neither a frozen base nor DPO's reference.
        "base model (digest)": inputs.model.location.digest()
        if job.lora is not None or job.task == "dpo"
        else None,
        "lora": job.lora,
        "dpo": job.dpo or None,
        "1-bit Adam": job.training.get("optim") == "onebit_adam" or None,
        "ZeRO stage": deepspeed and deepspeed.stage,
        "autotp_size": deepspeed and deepspeed.tensor_parallel,
        "training data (fingerprint)": inputs.data.fingerprint(),
    }


class _Training(transformers.TrainerCallback):
    def __init__(
        self,
        job: Job,
        trial: Trial,
        inputs: Inputs,
        assembly: Assembly,
        steps: int,
        described: dict[str, Any],
        metrics: Metrics,
    ) -> None:
        self._job, self._trial, self._assembly = job, trial, assembly
        self._steps, self._described = steps, described
        self._trainer = assembly.build(inputs.model, inputs.data, steps)
        check_trainer(self._trainer)
        _stop_generation_at(self._trainer.model, inputs.stop_token)
        tokenizer, model = inputs.model.tokenizer, self._trainer.model
        held_out = HeldOut(job, trial, inputs.data, tokenizer, model, assembly.splits_weights)
        self._samples, self._metrics = Samples(held_out), metrics
        if metrics.names:
            self._trainer.score_answers = functools.partial(
                self._generating, held_out.score, metrics
            )
        self._resumed_from: Path | None = None

    def run(self, start: Checkpoint | None, settings: dict[str, Any]) -> None:
        trainer, trial, progress = self._trainer, self._trial, Progress()
        self._resumed_from = start.path if start and start.record else None
        hooks = JobHooks(
            settings, self._add_files, lambda: trainer.train_dataset.tokens_in(self._steps)
        )
        session = Session(trainer, trial, start, hooks, self._job.save_minutes)
        for callback in (self, SessionEvents(session), progress):
            trainer.add_callback(callback)
        if trial.ranks.is_chief:
            self._describe(trial.workdir)
        with wandb_log.mirroring(self._job, trial) as session.metrics.mirror:
            try:
                session.run(trainer.train, None)
            finally:
                progress.close()
        keeps_best = trainer.args.load_best_model_at_end and session.checkpoints.best
        if keeps_best or any("after" not in row for row in self._samples.rows):
            self._answer("after")
        if trial.ranks.is_chief:
            self._deliver(str(keeps_best or session.checkpoints.latest))

    def on_train_begin(self, *_: object, **__: object) -> None:
        self._assembly.complete(self._trainer)
        if self._resumed_from is None:
            return self._answer("before")
        self._samples.restore(self._resumed_from)
        if isinstance(optimizer := innermost(self._trainer.optimizer), OneBitAdam):
            optimizer.load_errors(self._resumed_from, self._trainer.args.device)

    def _generating(self, call: Callable[..., object], *arguments: object) -> Any:
        with self._trainer.accelerator.autocast():
            return call(*arguments)

    def _answer(self, moment: str) -> None:
        self._generating(self._samples.answer, moment)

    def _results(self) -> list[dict[str, Any]]:
        """The first validation and the last."""
        rows = RunFolder(self._trial.workdir).read_metrics()
        results = [{"step": r["step"]} | r["metrics"] for r in rows if r["group"] == "validation"]
        return results[:1] + results[-1:]

    def _describe(self, folder: Path) -> None:
        trial, results = self._trial, self._results()
        write_job_file(folder, trial.config, trial.hparams, **self._described, results=results)

    def _add_files(self, checkpoint: Path, finished: bool) -> None:
        if isinstance(optimizer := innermost(self._trainer.optimizer), OneBitAdam):
            optimizer.save_errors(checkpoint)
        if finished:
            self._answer("after")
        if self._trial.ranks.is_chief:
            self._describe(checkpoint)
            for folder in (checkpoint, self._trial.workdir):
                self._samples.save(folder)
            self._trainer.model.generation_config.save_pretrained(checkpoint)

    def _deliver(self, checkpoint: str) -> None:
        self._samples.show()
        for name in self._metrics.names:
            shown = (
                f"{r.get(f'eval_{name}', math.nan):.3f} at step {r['step']}"
                for r in self._results()
            )
            print(f"\nHeld-out {name}: {', '.join(shown)}", flush=True)
        if self._trial.ephemeral:
            log.info(
                "Finished. The model is in checkpoint %s: det checkpoint download %s",
                *[checkpoint] * 2,
            )
            return
        folder = RunFolder(self._trial.workdir)
        self._samples.save(folder.root)
        self._describe(folder.root)
        log.info("The report is %s", write_report(folder))
        # A checkpoint holds whole weights, however they were split for training.
        with files.building_folder(folder.model) as partial:
            for path in without_training_state(self._trial.fetch(checkpoint)):
                shutil.copyfile(path, partial / path.name)
        log.info("Finished. The model is in %s", folder.model)


def _stop_generation_at(model: PreTrainedModel, token: int) -> None:
    stops = model.generation_config.eos_token_id
    stops = [] if stops is None else [stops] if isinstance(stops, int) else list(stops)
    if token not in stops:
        model.generation_config.eos_token_id = [*stops, token]
