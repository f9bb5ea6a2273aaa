"""Says which checkpoints a cluster must keep for a job's result to outlast the clean-up.

When an experiment ends, the master (Determined's server) deletes each trial's checkpoints but for
the `save_trial_latest` newest, and the `save_trial_best` best by the searcher's metric. Both counts
are keys of the section `checkpoint_storage`.
"""

from determined_llm.config.job import Job
from determined_llm.config.search import Searcher

_EVERY_CHECKPOINT = 1_000_000


def least_counts(jobs: list[Job], searcher: Searcher) -> dict[str, int]:
    """Return the least counts under which the checkpoint that each job delivers is kept.

    `jobs` are those of one experiment. A user's script has none, and may deliver its best or last.
    """
    least = {"save_trial_latest": 1}
    if not jobs or any(map(_delivers_best, jobs)):
        least["save_trial_best"] = 1
    # Keep them all if the master ranks otherwise than the job, since any may be the job's best.
    if any(_delivers_best(job) and not _ranks_as(searcher, job) for job in jobs):
        least["save_trial_latest"] = _EVERY_CHECKPOINT
    return least


def _delivers_best(job: Job) -> bool:
    return bool(job.early_stopping or job.training.get("load_best_model_at_end"))


def _ranks_as(searcher: Searcher, job: Job) -> bool:
    """Return whether the job ranks its checkpoints as the master does, by the searcher's metric."""
    named = job.training.get("metric_for_best_model") or next(iter(job.metrics))
    is_same_metric = f"eval_{named.removeprefix('eval_')}" == searcher.metric
    is_reversed = job.training.get("greater_is_better") == searcher.smaller_is_better
    return is_same_metric and not is_reversed
