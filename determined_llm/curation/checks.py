"""Refuses what would make rejection sampling fail, before any answer is sampled.

The task and `detllm check` both use these functions. `functions` maps a reward's key, such as
`rewards.correct`, to each reward that needs no model.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping

from determined_llm.config.job import Job
from determined_llm.curation.questions import Question, QuestionReader
from determined_llm.evaluation.judge import refuse_blind_judge
from determined_llm.inference.agents.toolkit import Toolkit
from determined_llm.inference.inputs import Input
from determined_llm.inference.requests import Request
from determined_llm.models.loading import ModelSpec
from determined_llm.training.rollouts.rewards import (
    RewardFunction,
    no_reward,
    open_functions,
    try_rewards,
)
from determined_llm.utils.errors import UserError


def refuse_reward_model(is_reward_model: bool) -> None:
    """Raise `UserError` if the model that is to write the answers is a reward model."""
    if is_reward_model:
        raise UserError(
            "hyperparameters.model: a reward model writes no answers. Name a language model here, "
            "and this one under `rewards`."
        )


def refuse_unless_reward_model(key: str, spec: ModelSpec) -> None:
    """Raise `UserError` unless the model that the job names under `key` gives scores."""
    if not spec.is_reward_model:
        raise UserError(
            f"hyperparameters.{key}: {spec.settings.name} gives no single score. Name a run of "
            "`task: reward`."
        )


def check_rewards(job: Job, functions: Mapping[str, RewardFunction]) -> None:
    """Raise `UserError` if a function asks for what it cannot get, or nothing gives a reward."""
    for key, function in functions.items():
        if function.names_argument("environments"):
            raise UserError(
                f"hyperparameters.{key}: `environments` are closed before answers are scored. "
                "Give that reward in the environment's `get_reward`."
            )
        if function.names_argument("completion_ids") and not job.engine.renders_prompts:
            raise UserError(
                f"hyperparameters.{key}: a server gives no `completion_ids`. Use `completions`, or "
                "another engine."
            )
    has_own_rewards = bool(job.rewards or job.evaluation.judge)
    needs_environments_reward = job.curate.min_reward is not None and not has_own_rewards
    if job.agent and needs_environments_reward and not Toolkit(job.agent).may_give_reward:
        raise no_reward()


def check_questions(
    job: Job, questions: Iterable[Question], functions: Mapping[str, RewardFunction]
) -> list[str]:
    """Return the names of all columns. Raise `UserError` if a reward could not score a row.

    A metric needs the row's reference, and a model that scores must take the row's pictures.
    """
    columns: set[str] = set()
    has_met_picture = False
    for question in questions:
        if question.request.problem:
            continue
        if question.request.pictures and not has_met_picture:
            has_met_picture = True
            _refuse_blind_scorers(job, question.request)
        columns.update(question.for_rewards["columns"])
        try:
            for function in functions.values():
                function.check_row(question.for_rewards)
        except UserError as error:
            raise UserError(str(error).replace("`data.columns.", "`input.columns.")) from None
    return sorted(columns)


def _refuse_blind_scorers(job: Job, with_picture: Request) -> None:
    for key in job.frozen_models:
        raise UserError(
            f"hyperparameters.{key}: {with_picture.where} has a picture, and a reward model reads "
            "only text. Score with a function, or with a judge that takes pictures."
        )
    if job.evaluation.judge:
        refuse_blind_judge(job.evaluation.judge, [with_picture])


def try_on_first_rows(job: Job, source: Input | None, rows: int) -> Iterator[str]:
    """Try the rewards on the first `rows` rows, and yield a line about each for `detllm check`.

    `source` is None if the input cannot be read here. The rewards are then only loaded.
    """
    functions = {f"rewards.{name}": each for name, each in open_functions(job.rewards).items()}
    check_rewards(job, functions)
    questions = []
    if source:
        reader = QuestionReader(source, job.generation)
        for number, row in enumerate(itertools.islice(source.rows(), rows)):
            questions.append(reader.question(number, row))
    usable = [question.for_rewards for question in questions if not question.request.problem]
    if questions and not usable:
        problem = questions[0].request.problem
        raise UserError(f"hyperparameters.input: it begins with no usable row. {problem}")
    check_questions(job, questions, functions)
    if functions:
        yield from try_rewards(job.rewards, usable[0] if usable else None, usable, agent=job.agent)
