"""Runs a job's engine on the rows (records) of its input, for both `infer` and `evaluate`."""

import contextlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from determined_llm.batch.parts import RowResult
from determined_llm.batch.sharing import Batches, Wanted, Work
from determined_llm.config.agent import Agent
from determined_llm.config.data import Source
from determined_llm.data.tokens.digests import files_digest, source_identity
from determined_llm.inference.agents.answers import EpisodeEngine
from determined_llm.inference.agents.toolkit import Toolkit
from determined_llm.inference.call_grammar import choice_check
from determined_llm.inference.engines import answers, note_optimizations, open_engine
from determined_llm.inference.inputs import Input
from determined_llm.inference.model import InferenceModel
from determined_llm.inference.readings import Reading
from determined_llm.inference.requests import Answer, Request, refuse_broken
from determined_llm.inference.settings import input_split, why_no_pictures
from determined_llm.rendering.messages import as_written
from determined_llm.rendering.records import Chat
from determined_llm.rendering.renderer import RenderSettings
from determined_llm.utils.console import log, shortened
from determined_llm.utils.errors import UserError
from determined_llm.utils.own_functions import imported_files

AnswerToJson = Callable[[Answer], object]
"""Turns an answer into the JSON value that is stored for its row."""


def open_input(model: InferenceModel, source: Source | None = None) -> Input:
    """Open the job's input, or `source` in its place, to be read as this model needs it."""
    job = model.job
    source = source or job.input
    assert source is not None
    if job.agent and model.is_reward_model:
        raise UserError("hyperparameters.agent: a reward model only gives scores. Remove it.")
    spec = None if model.is_served else model.spec
    return Input(
        source,
        job.generation,
        chat=bool(job.agent) or model.takes_chat(),
        whole_bodies=job.engine.spec.is_remote,
        to_score=model.is_reward_model,
        check=choice_check(job, spec),
        why_no_pictures=why_no_pictures(job, spec),
        split=input_split(job),
    )


def describe(model: InferenceModel, reading: Reading) -> None:
    """Log how the input was read, and its first prompt as the model will see it."""
    if model.job.has_environment:  # `reset` gets every column.
        reading.unused_columns = []
    log.info("%s", reading.describe())
    prompt = reading.first_prompt
    if isinstance(prompt, Chat):
        if model.job.agent and model.job.agent.tools:
            functions = Toolkit(model.job.agent).functions.values()
            prompt = Chat(prompt.messages, [tool.schema for tool in functions])
        prompt = _as_shown(prompt, model)
    if prompt and isinstance(prompt, str):
        log.info("The first prompt: %r", shortened(prompt))


def _as_shown(chat: Chat, model: InferenceModel) -> str:
    """Return a chat in the model's template, or as a list of turns where that is not possible."""
    if not model.is_served:
        renderer = model.spec.renderer(RenderSettings.for_generation(model.job.generation))
        with contextlib.suppress(UserError):  # The row's answer will report the error.
            example = renderer.scored(chat) if model.is_reward_model else renderer.prompt(chat)
            return example.as_text(renderer.tokenizer.decode)
    return str([as_written(turn) for turn in chat.messages])


def identity(model: InferenceModel, rows: Input) -> dict[str, Any]:
    """Return everything that the answers depend on, so that a resumed job can detect a change."""
    described = {
        "input": source_identity(rows.opened),
        "model": model.identity(),
        "generation": model.job.generation.model_dump(),
    }
    if model.job.agent:
        described["agent"] = _identity_of_agent(model.job.agent)
    return described


def _identity_of_agent(agent: Agent) -> dict[str, object]:
    """Describe the user's code by its names and its files' digest, and not by its paths."""
    references = [reference.rpartition(":") for reference in agent.code.values()]
    code = imported_files(Path(file) for file, _, _ in references)
    return {
        "names": [name for _, _, name in references],
        "code (digest)": files_digest(code),
        "max_turns": agent.max_turns,
        "timeout": agent.timeout,
    }


def answering(model: InferenceModel, rows: Input, output: AnswerToJson) -> Work:
    """Return the `work` function for `map_rows`, which answers the input rows that it is asked for.

    `output` converts each answer into the value that is stored for its row.
    """

    def work(wanted: Wanted) -> Batches:
        return records(model, rows.requests(wanted), output)

    return work


def records(model: InferenceModel, requests: Iterable[Request], output: AnswerToJson) -> Batches:
    """Answer the requests, and yield a list of `RowResult`s after each poll of the engine.

    Results come in any order, and a list may be empty. Each result holds `output(answer)`. The
    engine is opened on the first iteration, and closed with the generator. Raises UserError if the
    model's logits are not finite. If the job has an `agent`, each answer comes from whole episodes.
    """
    toolkit = Toolkit(model.job.agent) if model.job.agent else None
    with contextlib.ExitStack() as stack:
        engine = stack.enter_context(contextlib.closing(open_engine(model)))
        if toolkit:
            engine = stack.enter_context(contextlib.closing(EpisodeEngine(engine, model, toolkit)))
        for finished in answers(engine, requests):
            yield _results(finished, output)
        # Record the optimizations again: how choices are scored is decided only on first use.
        note_optimizations(engine, model)


def _results(finished: list[Answer], output: AnswerToJson) -> list[RowResult]:
    for answer in finished:
        refuse_broken(answer)
    return [
        RowResult(
            answer.request.number,
            [output(answer)],
            tokens=answer.completion_tokens,
            failed=bool(answer.error),
            malformed_calls=answer.malformed_calls,
        )
        for answer in finished
    ]
