"""Validates the settings of rejection sampling, which is the task `curate` with a `model`.

The model samples several answers to each prompt. Rewards or a judge score them, and the best become
rows of training data.
"""

from collections.abc import Iterator

from determined_llm.config.job import Job

JUDGE_REWARD = "judge"
"""The name under which the judge's grade counts among an answer's rewards."""

_JOB = "hyperparameters"


def with_sampling_defaults(job: Job) -> Job:
    """Return the job, which by default keeps copies if it has an environment.

    An environment may give each row a task of its own, from a seed or from the row's other columns.
    So rows with the same prompt are no copies.
    """
    if not job.has_environment or "duplicates" in job.curate.model_fields_set:
        return job
    return job.model_copy(update={"curate": job.curate.model_copy(update={"duplicates": "keep"})})


def problems(job: Job) -> Iterator[str]:
    """Yield an error message for each setting of rejection sampling that cannot be applied."""
    if not job.curates:
        return
    if job.model is None:
        yield from _settings_without_a_model(job)
        return
    for key in sorted(job.evaluation.model_fields_set - {"judge"}):
        yield (
            f"{_JOB}.evaluation.{key}: task curate reads only `judge` here. To score by a metric, "
            "write `rewards: {correct: {metric: NAME}}`."
        )
    if job.evaluation.judge and JUDGE_REWARD in job.rewards:
        yield f"{_JOB}.rewards.{JUDGE_REWARD}: the judge's grade has that name. Choose another."
    if job.generation.logprobs:
        yield f"{_JOB}.generation.logprobs: training rows have no place for them. Remove it."
    yield from _selection_problems(job)


def _settings_without_a_model(job: Job) -> Iterator[str]:
    for key in ("rewards", "evaluation"):
        if key in job.model_fields_set and getattr(job, key):
            yield (
                f"{_JOB}.{key}: it scores the answers of a `model`. Add one. To judge the rows' "
                "own replies, name a function in `curate.filters`."
            )
    # A template is allowed, as it says how training will read the rows.
    keys = ["generation"] if job.generation.model_fields_set - {"prompt_template"} else []
    sections = ("engine", "agent")
    keys += [key for key in sections if key in job.model_fields_set and getattr(job, key)]
    given = job.curate.model_dump(include={"min_reward", "best", "pairs"}, exclude_defaults=True)
    for key in [*keys, *(f"curate.{name}" for name in given)]:
        yield f"{_JOB}.{key}: no `model` writes answers. Add one, or remove this."


def _selection_problems(job: Job) -> Iterator[str]:
    may_be_scored = bool(job.rewards or job.evaluation.judge or job.has_environment)
    remedy = "Add `rewards`, or `evaluation.judge`."
    if job.curate.min_reward is not None and not may_be_scored:
        yield f"{_JOB}.curate.min_reward: nothing scores the answers. {remedy}"
    if not job.curate.pairs:
        return
    if not may_be_scored:
        yield f"{_JOB}.curate.pairs: nothing says which answer is better. {remedy}"
    if job.generation.n < 2:
        yield f"{_JOB}.curate.pairs: a pair needs two answers. Raise `generation.n`."
    if job.agent:
        yield (
            f"{_JOB}.curate.pairs: `dpo` compares two replies to one chat, and episodes differ "
            "before their last reply. Remove it, or `agent`."
        )
