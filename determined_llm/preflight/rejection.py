"""Checks the model and the rewards of a `curate` job that samples answers."""

import functools
from collections.abc import Callable, Iterator

from determined_llm.config.job import Job
from determined_llm.config.model import ModelConfig
from determined_llm.curation import checks
from determined_llm.curation.rows import SAMPLE_ROWS
from determined_llm.inference.inputs import Input
from determined_llm.inference.settings import completed
from determined_llm.models.loading import ModelSpec
from determined_llm.preflight.visibility import Visibility
from determined_llm.utils.errors import UserError


def rejection_steps(
    job: Job, visibility: Visibility, notes: list[str], is_readable: Callable[[str], bool]
) -> Iterator[Callable[[], None]]:
    """Yield the checks, as functions that raise `UserError`. They add their remarks to `notes`.

    `is_readable` says whether the source at a path can be read here.
    """
    spec = visibility.open_model_or_none(job)
    yield lambda: checks.refuse_reward_model(bool(spec and spec.is_reward_model))
    for key, settings in job.frozen_models.items():
        yield functools.partial(_check_reward_model, key, settings, visibility)
    yield lambda: notes.extend(_try_rewards(job, spec, is_readable))


def _check_reward_model(key: str, settings: ModelConfig, visibility: Visibility) -> None:
    try:
        spec = visibility.open_frozen_model(settings)
    except UserError as error:
        problem = str(error).removeprefix("hyperparameters.model")
        raise UserError(f"hyperparameters.{key}{problem}") from None
    if spec:
        checks.refuse_unless_reward_model(key, spec)


def _try_rewards(
    job: Job, spec: ModelSpec | None, is_readable: Callable[[str], bool]
) -> Iterator[str]:
    if not (job.input and is_readable(job.input.path)):
        return checks.try_on_first_rows(job, None, 0)
    job = completed(job, spec)
    assert job.input is not None
    as_chat = job.generation.chat is not False
    is_remote = job.engine.spec.is_remote
    source = Input(job.input, job.generation, chat=as_chat, whole_bodies=is_remote, split="train")
    return checks.try_on_first_rows(job, source, SAMPLE_ROWS)
