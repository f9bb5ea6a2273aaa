"""The part of `detllm check` that tries a `curate` job's checks on its first rows."""

from collections.abc import Callable

from determined_llm.config.job import Job
from determined_llm.curation.filters import RowFilters
from determined_llm.curation.leaks import ExcludedSets
from determined_llm.curation.places import refuse_output_among_inputs
from determined_llm.curation.screening import Screen


def check_screening(job: Job, is_readable: Callable[[str], bool]) -> list[str]:
    """Raise the `UserError` that screening would begin with, and otherwise return notes.

    `is_readable` says whether the source at a path can be read here. The others are left out.
    """
    if job.input is None:  # Validation has reported it.
        return []
    refuse_output_among_inputs(job)
    exclude = [source for source in job.curate.exclude if is_readable(source.path)]
    if len(exclude) < len(job.curate.exclude):
        job = job.model_copy(update={"curate": job.curate.model_copy(update={"exclude": exclude})})
    assert job.input is not None
    if not is_readable(job.input.path):
        ExcludedSets(job)
        RowFilters(job.curate.filters)
        return []
    rows, dropped = Screen(job).rehearse()
    listed = ", ".join(f"{count:,} {reason}" for reason, count in dropped.most_common()) or "none"
    return [f"hyperparameters.input: dropped of the first {rows:,} rows, besides copies: {listed}."]
