"""`detllm run`: check an experiment, lock its run folder, and start its processes (ranks).

An "experiment" is a Determined experiment file, and its "job" is the validated `hyperparameters`
section. A "slot" is a GPU, or a share of the CPU, and runs one rank.
"""

import contextlib
import os
from pathlib import Path

from determined_llm.config.experiment import WORKER, Experiment, constant_values
from determined_llm.config.job import Job
from determined_llm.config.resume import LENGTH_KEYS
from determined_llm.config.search import Searcher, SearchSpace
from determined_llm.config.validation import validate_job
from determined_llm.local.folder import find_checkpoint, refuse_changed_job, refuse_foreign_folder
from determined_llm.local.ranks import run_ranks
from determined_llm.local.recording import Recorder
from determined_llm.local.repeating import variables_of
from determined_llm.local.rewinding import Rewind
from determined_llm.local.search import run_search
from determined_llm.records.report import write_report
from determined_llm.records.run_folder import NO_RESULT, RunFolder
from determined_llm.runtime.launch import LocalLaunch
from determined_llm.runtime.local import lock_run_folder
from determined_llm.storage.buckets import use_checkpoint_storage
from determined_llm.utils.errors import EXIT_USER_ERROR, UserError, raise_problems
from determined_llm.utils.libraries import quiet_libraries
from determined_llm.utils.trees import flatten


def checked_job(experiment: Experiment, slots: int) -> Job:
    """Validate the experiment for this number of slots, and return its job.

    For a search, this is the job of one sampled trial. As a side effect, this process starts to use
    the credentials under `checkpoint_storage` for object storage.
    """
    use_checkpoint_storage(experiment.config)
    hparams = experiment.section("hyperparameters")
    if Searcher.parse(experiment.section("searcher")).is_search:
        hparams = SearchSpace.parse(hparams).sample(1, seed=0)[0]
    else:
        hparams = constant_values(hparams)
    return validate_job(hparams, experiment.config, slots, experiment.problems)


def open_run_folder(experiment: Experiment, out: Path | None) -> RunFolder:
    """Return the run folder, or raise `UserError` if a run would overwrite the user's files.

    This also sets the experiment's environment variables in this process.
    """
    os.environ.update(variables_of(experiment))
    quiet_libraries()
    if out and out.parts[:1] in (("s3:",), ("gs:",), ("az:",)):
        raise UserError("--out: a run folder must be on a disk. Name object storage in `output`.")
    folder = RunFolder(out or experiment.default_folder)
    refuse_foreign_folder(folder)
    return folder


def run_experiment(
    experiment: Experiment, slots: int | None, out: Path | None, resume: str | None, track: bool
) -> int:
    """Run or resume a single trial or a search, and return the exit status.

    The arguments are the flags of `detllm run`. `resume` names a checkpoint to go on from, and
    `track` also shows the run in a master's Web UI.
    """
    folder = open_run_folder(experiment, out)
    searcher = Searcher.parse(experiment.section("searcher"))
    searcher.check_complete()
    for key in ("source_trial_id", "source_checkpoint_uuid"):
        if getattr(searcher, key):
            raise UserError(f"searcher.{key}: only a master applies it. Set `model.name` instead.")
    if "stages" in folder.state():
        raise UserError(f"{folder.root} holds a pipeline. Use another --out.")
    if not searcher.is_search:
        return _run_single(experiment, folder, slots or experiment.slots, resume, track)
    if resume or track:
        flag = "--resume" if resume else "--track"
        raise UserError(f"{flag} serves a single trial. Remove it.")
    with contextlib.ExitStack() as held:
        held.callback(lock_run_folder(folder.root).release)
        return run_search(experiment, searcher, folder, slots)


def _run_single(
    experiment: Experiment, folder: RunFolder, slots: int, resume: str | None, track: bool
) -> int:
    hparams = constant_values(experiment.section("hyperparameters"))
    job = checked_job(experiment, slots) if experiment.command == WORKER else None
    raise_problems(experiment.problems)
    if resume and job and not job.spec.method:
        raise UserError(f"--resume: task {job.task} has no checkpoints. Remove it.")
    if track:
        from determined_llm.runtime.master import connect

        connect()  # A missing login should show before the run folder is touched.

    with contextlib.ExitStack() as held:
        held.callback(lock_run_folder(folder.root).release)
        if "seed" in folder.state():
            raise UserError(f"{folder.root} holds a search. Use another --out.")
        # Rewind only the first time that `--resume` is given with this checkpoint and length. If
        # the same command is repeated, the run continues from its own newest checkpoint.
        request = [resume, *(flatten(hparams).get(name) for name in LENGTH_KEYS)]
        rewind = None
        if resume and folder.state().get("resume_request") != request:
            checkpoint, record = find_checkpoint(resume, hparams)
            rewind = Rewind(folder, checkpoint, record)
            rewind.carry_out()
            folder.update_state(resume_request=request)
        else:
            refuse_changed_job(folder, hparams, any_length=bool(resume))
        recorder = Recorder(folder, experiment, job, slots)
        recorder.begin(is_rewound=rewind is not None)
        LocalLaunch(str(folder.root), experiment.config, hparams, track).export()
        # Write the report at the end. A training job writes it at each checkpoint instead.
        if not job or not job.spec.method:
            held.callback(write_report, folder)
        try:
            status = run_ranks(experiment.command, slots, use_cpu=bool(job and job.uses_cpu))
        except SystemExit as ending:  # A pause raises this, and so may the end of a script.
            if not ending.code:
                recorder.confirm()
            raise
        except UserError as error:
            if rewind and error.status == EXIT_USER_ERROR:
                rewind.undo()
            raise
        if not status:
            recorder.confirm()
        if job and not status and folder.has_ended(is_single=True) and not folder.has_result():
            raise UserError(f"The job in {folder.root} {NO_RESULT}")
        return status
