"""The tasks `sft` and `pretrain`. They differ only in how rows become examples."""

import dataclasses
from pathlib import Path
from typing import Any

import transformers

from determined_llm import files
from determined_llm.callback.events import SessionEvents, check_trainer
from determined_llm.callback.resuming import refuse_changes
from determined_llm.callback.session import JobHooks, Session
from determined_llm.config.job import Job
from determined_llm.console import log
from determined_llm.data.summary import log_summary, summarize
from determined_llm.errors import UserError
from determined_llm.models.loading import load_model
from determined_llm.records import SAMPLES_FILE, RunFolder
from determined_llm.runtime.trial import Trial
from determined_llm.tasks.inputs import Inputs, load_inputs
from determined_llm.tasks.job_file import write_job_file
from determined_llm.training import arguments
from determined_llm.training.batches import Split, Steps, steps_per_epoch
from determined_llm.training.flat import enable_flat_forward
from determined_llm.training.progress import Progress
from determined_llm.training.samples import Samples
from determined_llm.training.trainer import StepTrainer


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
    settings = {
        "task": job.task,
        "global_batch_size": sizes.per_step,
        "model": job.base_model.model_dump(exclude_defaults=True),
        "lora": job.lora,
        "training data (fingerprint)": data.fingerprint(),
    }
    if start and resumed:
        refuse_changes(resumed.settings, settings, trial.describe(start.name))
    drop_last = job.training.get("dataloader_drop_last", False)
    steps = arguments.total_steps(job, steps_per_epoch(data.train, sizes.per_step, drop_last))
    eval_sets = [source.name for source in data.validation]
    arguments.check_searcher_metric(trial.searcher, eval_sets)
    training = arguments.resolve_training(job, steps, eval_sets, trial.ephemeral)
    args = arguments.build_arguments(training, trial.workdir, sizes)

    resolved = job.model_dump(exclude_none=True)
    resolved |= {"global_batch_size": sizes.per_step, "training": training}
    resolved["data"]["max_length"] = inputs.max_length

    def describe(folder: Path) -> None:
        write_job_file(folder, trial.config, trial.hparams, hyperparameters=resolved, data=summary)

    folder = RunFolder(trial.workdir)
    if resumed and resumed.finished and resumed.step == steps and folder.model.is_dir():
        trial.begin(resumed.step)
        log.info("This run has finished already. The model is in %s", folder.model)
        return

    trainer = _build_trainer(job, inputs, args, sizes)
    samples = Samples(data, inputs.tokenizer, job.samples if trial.ranks.is_chief else 0)
    samples.answer(trainer.model, "before", inputs.max_length)

    def add_files(checkpoint: Path, finished: bool) -> None:
        if trial.ranks.is_chief:
            describe(checkpoint)
            if finished and samples.rows:
                samples.answer(trainer.model, "after", inputs.max_length)
                files.write_json(checkpoint / SAMPLES_FILE, samples.rows)

    hooks = JobHooks(settings, add_files, lambda: trainer.train_dataset.tokens_in(steps))
    session = Session(trainer, trial, start, hooks)
    progress = Progress()
    trainer.add_callback(SessionEvents(session))
    trainer.add_callback(progress)
    if trial.ranks.is_chief:
        describe(trial.workdir)
    _log_plan(trainer, steps, sizes)
    try:
        session.run(trainer.train, None)
    finally:
        progress.close()
    if trial.ranks.is_chief:
        _deliver(trainer, session, samples, inputs.max_length)


def _build_trainer(job: Job, inputs: Inputs, args: Any, sizes: arguments.BatchSizes) -> StepTrainer:
    if args.n_gpu > 1:
        raise UserError(
            f"One process sees {args.n_gpu} GPUs. Start it with `detllm run` or Determined's "
            "torch_distributed launcher, or set CUDA_VISIBLE_DEVICES."
        )
    transformers.set_seed(args.seed)  # New weights, such as an adapter's, depend on it.
    model = load_model(job, inputs.location, inputs.config, inputs.tokenizer, args.bf16)
    _stop_generation_at(model, inputs.stop_token)
    model.to(args.device)
    flat = enable_flat_forward(model, inputs.max_length)

    split = Split(args.process_index, args.world_size, sizes.most_examples, sizes.most_tokens, flat)
    eval_split = dataclasses.replace(split, most_examples=sizes.most_eval_examples)
    eval_sets = {
        source.name: Steps([source], sizes.most_eval_examples * args.world_size, eval_split)
        for source in inputs.data.validation
    }
    trainer = StepTrainer(
        sizes.per_step,
        model=model,
        args=args,
        processing_class=inputs.tokenizer,
        train_dataset=Steps(
            inputs.data.train,
            sizes.per_step,
            split,
            seed=args.seed if args.data_seed is None else args.data_seed,
            shuffle=args.train_sampling_strategy == "random",
            drop_last=args.dataloader_drop_last,
        ),
        eval_dataset=eval_sets.get("") or eval_sets or None,
    )
    check_trainer(trainer)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.remove_callback(transformers.ProgressCallback)
    return trainer


def _stop_generation_at(model: Any, token: int) -> None:
    stops = model.generation_config.eos_token_id
    stops = [] if stops is None else [stops] if isinstance(stops, int) else list(stops)
    if token not in stops:
        model.generation_config.eos_token_id = [*stops, token]


def _log_plan(trainer: StepTrainer, steps: int, sizes: arguments.BatchSizes) -> None:
    args, model = trainer.args, trainer.model
    log.info(
        "Training %s of %s parameters for %d steps of %d examples, on %d x %s in %s.",
        f"{model.num_parameters(only_trainable=True):,}",
        f"{model.num_parameters():,}",
        steps,
        sizes.per_step,
        args.world_size,
        args.device.type,
        "bf16" if args.bf16 else "fp16" if args.fp16 else str(model.dtype).removeprefix("torch."),
    )


def _deliver(trainer: StepTrainer, session: Session, samples: Samples, max_length: int) -> None:
    trial = session.trial
    keeps_best = trainer.args.load_best_model_at_end and session.checkpoints.best
    if samples.rows and (keeps_best or "after" not in samples.rows[0]):
        samples.answer(trainer.model, "after", max_length)
    samples.show()
    if trial.ephemeral:
        name = session.checkpoints.best if keeps_best else session.checkpoints.latest
        log.info("Finished. The model is in checkpoint %s: det checkpoint download %s", name, name)
        return
    folder = RunFolder(trial.workdir)
    if samples.rows:
        files.write_json(folder.root / SAMPLES_FILE, samples.rows)
    trainer.model.config.use_cache = True  # The Trainer turned it off.
    with files.building_folder(folder.model) as partial:
        trainer.model.save_pretrained(partial)
        trainer.processing_class.save_pretrained(partial)
        trainer.model.generation_config.save_pretrained(partial)
    log.info("Finished. The model is in %s", folder.model)
