"""The entry point of each process (rank) of a trial, which is one run of a job.

Determined starts it on a cluster, and `detllm run` on one machine. The task runs the same way in
both cases.
"""

import faulthandler
import importlib
import os
import sys
import tempfile
from pathlib import Path

from determined_llm.config.parallel import DeepSpeed
from determined_llm.config.validation import validate_job
from determined_llm.runtime.launch import LocalLaunch, cluster_info
from determined_llm.runtime.opening import handling_job_errors, open_trial
from determined_llm.runtime.trial import EndedEarly
from determined_llm.storage.buckets import use_checkpoint_storage
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError
from determined_llm.utils.libraries import deferring_extras, quiet_libraries, tune_allocator
from determined_llm.utils.own_functions import refusing_exits


def run_trial() -> None:
    """Open this process's trial, validate its job, and run the job's task. All ranks call it."""
    if not cluster_info() and not LocalLaunch.current():
        raise UserError("The worker has no trial. Use `detllm run` or `det experiment create`.")
    if cluster_info():  # `detllm run` has a first line of its own.
        log.info("Starting the trial.")
    quiet_libraries()
    # Only a cluster trial writes here. The path is the same for all ranks of a container.
    scratch = Path(tempfile.gettempdir(), f"detllm-{os.environ.get('DET_ALLOCATION_ID')}")
    with handling_job_errors(), open_trial(scratch) as trial, refusing_exits(EndedEarly):
        use_checkpoint_storage(trial.config)
        job = validate_job(trial.hparams, trial.config, trial.ranks.size)
        if job.stages:
            from determined_llm.pipeline.cluster import run_pipeline

            with deferring_extras():  # Each stage's own container installs what the stage needs.
                run_pipeline(job.stages, trial)
            return
        if job.spec.method and not DeepSpeed.of(job):
            # Block the import of DeepSpeed, which this training job does not use. accelerate would
            # import it whenever it is installed, at a cost in time and memory.
            sys.modules.setdefault("deepspeed", None)  # type: ignore[arg-type]
        task_module = f"determined_llm.tasks.{job.spec.module}"
        if not job.needs_plan:
            importlib.import_module(task_module).run_without_model(job, trial)
            return
        from determined_llm.plan import Hardware, make_plan  # It imports torch, which is slow.

        plan = make_plan(job, Hardware.detect(trial.ranks.size))
        importlib.import_module(task_module).run(plan, trial)


def main() -> None:
    """Run the trial. On a `UserError`, exit with its status, or re-raise it under `detllm run`."""
    tune_allocator()
    faulthandler.enable(file=2)  # A crash in native code then names its signal and its line.
    try:
        run_trial()
    except UserError as error:
        if LocalLaunch.current():
            raise  # The launcher shows it once for all ranks.
        if not cluster_info():  # A cluster trial has logged it already.
            log.error("error: %s", error)
        sys.exit(error.status)


if __name__ == "__main__":
    main()
