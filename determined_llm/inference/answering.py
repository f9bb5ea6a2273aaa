"""Has a job's engine answer the rows of its input, for `infer` and `evaluate` alike."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

from determined_llm.batch.ledger import RowResult
from determined_llm.batch.sharing import Batches, Wanted, Work
from determined_llm.config.data import Source
from determined_llm.data.tokens.digests import source_identity
from determined_llm.inference.engines import answers, note_optimizations, open_engine
from determined_llm.inference.inputs import Input, Reading
from determined_llm.inference.model import InferenceModel
from determined_llm.inference.requests import Answer, Request, refuse_broken
from determined_llm.rendering.records import Chat
from determined_llm.rendering.renderer import RenderSettings
from determined_llm.utils.console import log, shortened
from determined_llm.utils.errors import UserError

AnswerToJson = Callable[[Answer], object]
"""Turns an answer into the JSON value that is stored for its row."""


def open_input(model: InferenceModel, source: Source | None = None) -> Input:
    """Open the job's input, or `source` in its place, to be read as this model needs it."""
    job = model.job
    source = source or job.input
    assert source is not None
    return Input(
        source,
        job.generation,
        chat=model.takes_chat(),
        whole_bodies=job.engine.spec.is_remote,
        to_score=model.gives_scores,
    )


def describe(model: InferenceModel, reading: Reading) -> None:
    """Log how the input was read, and its first prompt as the model will see it."""
    log.info("%s", reading.describe())
    prompt = reading.first_prompt
    if isinstance(prompt, Chat):
        prompt = _as_shown(prompt, model)
    if prompt and isinstance(prompt, str):
        log.info("The first prompt: %r", shortened(prompt))


def _as_shown(chat: Chat, model: InferenceModel) -> str:
    """Return a chat in the model's template, or as a list of turns where that is not possible."""
    if not model.is_served:
        renderer = model.spec.renderer(RenderSettings.for_generation(model.job.generation))
        with contextlib.suppress(UserError):  # The row's answer will report the error.
            example = renderer.scored(chat) if model.gives_scores else renderer.prompt(chat)
            return str(renderer.tokenizer.decode(example.input_ids.tolist()))
    return str(chat.messages)


def identity(model: InferenceModel, rows: Input) -> dict[str, Any]:
    """Return all that the answers depend on, so that a resume can refuse a changed job."""
    return {
        "input": source_identity(rows.opened),
        "model": model.identity(),
        "generation": model.job.generation.model_dump(),
    }


def answering(model: InferenceModel, rows: Input, output: AnswerToJson) -> Work:
    """Return the work for `map_rows` that answers whichever rows of the input are still wanted."""

    def work(wanted: Wanted) -> Batches:
        return records(model, rows.requests(wanted), output)

    return work


def records(model: InferenceModel, requests: Iterable[Request], output: AnswerToJson) -> Batches:
    """Answer the requests, and yield their results for a ledger as they are finished.

    The engine is opened when the first batch is asked for, and closed with the generator.
    """
    with contextlib.closing(open_engine(model)) as engine:
        for finished in answers(engine, requests):
            yield _results(finished, output)
        note_optimizations(engine, model)  # How choices are scored is known only after the first.


def _results(finished: list[Answer], output: AnswerToJson) -> list[RowResult]:
    for answer in finished:
        refuse_broken(answer)
    return [
        RowResult(
            answer.request.number,
            [output(answer)],
            tokens=answer.completion_tokens,
            failed=bool(answer.error),
        )
        for answer in finished
    ]
