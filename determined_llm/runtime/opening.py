"""Opens the kind of trial that this process is part of, and handles the errors that end a job.

A trial is one run of a job, on a Determined cluster or on this machine. See `Trial`.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from determined_llm.runtime import detignore
from determined_llm.runtime.launch import LocalLaunch, Ranks, cluster_info
from determined_llm.runtime.local import LocalTrial
from determined_llm.runtime.trial import Trial
from determined_llm.storage import locks
from determined_llm.utils import outages
from determined_llm.utils.errors import UserError, first_line, is_out_of_memory

_launched_trial_taken = False


def open_trial(workdir: Path) -> Trial:
    """Return this process's trial, which the caller closes. All ranks must call it.

    The trial writes to `workdir`. Under `detllm run`, it writes to that command's run folder
    instead. If a cluster or `detllm run` started the process, a second call raises `UserError`.
    """
    global _launched_trial_taken
    info = cluster_info()
    launch = LocalLaunch.current()
    if not info and not launch:
        if Ranks.from_launcher().is_chief:
            detignore.leave_out_run(workdir)
        return LocalTrial(workdir, launch=None)
    if _launched_trial_taken:
        raise UserError(
            "This trial has trained once already, and has only one line of steps and checkpoints. "
            "Give each train() call an experiment of its own."
        )
    _launched_trial_taken = True
    if launch is None:
        from determined_llm.runtime.cluster import ClusterTrial

        return ClusterTrial(info, workdir)
    if launch.track and Ranks.from_launcher().is_chief:
        from determined_llm.runtime.tracked import TrackedTrial

        return TrackedTrial(Path(launch.folder), launch)
    return LocalTrial(Path(launch.folder), launch)


@contextlib.contextmanager
def handling_job_errors() -> Iterator[None]:
    """Run a job in this block, so that on a cluster a user's mistake ends it without restarts.

    Running out of memory becomes a `UserError`, and a failure of a service or disk becomes an
    `Outage`, after which the trial does restart. On a cluster, each `UserError` is logged, and
    prevents a restart unless it is an `Outage`. No error is swallowed. The job's locks on its
    outputs are released when the block ends.
    """
    launch = LocalLaunch.current()
    in_run_folder = outages.writing_to(Path(launch.folder)) if launch else contextlib.nullcontext()
    try:
        with _out_of_memory_as_mistake(), outages.recognizing(), in_run_folder, locks.job_scope():
            yield
    except UserError as error:
        if info := cluster_info():
            from determined_llm.runtime.cluster import log_failure

            log_failure(info, error)
        raise


@contextlib.contextmanager
def _out_of_memory_as_mistake() -> Iterator[None]:
    """Raise `UserError` if memory runs out, since a restart would only run out again."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(
            f"Out of memory: {first_line(error)} Use smaller micro-batches (in a job, lower "
            "`micro_batch_tokens`), activation_checkpointing, or LoRA; for inference, a lower "
            "`engine.batch_size`."
        ) from error
