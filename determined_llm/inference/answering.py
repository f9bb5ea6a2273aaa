"""Has a job's engine answer its input rows, for `infer` and `evaluate` alike."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from determined_llm.config.data_settings import Source
from determined_llm.data.tokens.digests import source_identity
from determined_llm.inference.engines.finite import refuse_broken
from determined_llm.inference.inputs import Input, Reading
from determined_llm.inference.ledger import Batches
from determined_llm.inference.model import InferenceModel
from determined_llm.inference.requests import Answer
from determined_llm.inference.sharding import Work
from determined_llm.rendering.chat import ChatFormat
from determined_llm.rendering.records import Chat
from determined_llm.utils.console import log, shortened
from determined_llm.utils.errors import UserError


def open_input(model: InferenceModel, source: Source | None = None) -> Input:
    job = model.job
    source = source or job.input
    assert source is not None
    chat, is_remote = model.takes_chat(), job.engine.spec.is_remote
    return Input(source, job.generation, chat, is_remote, model.gives_scores)


def describe(model: InferenceModel, reading: Reading) -> None:
    log.info("%s", reading.describe())
    prompt, generation = reading.first_prompt, model.job.generation
    if isinstance(prompt, Chat) and not model.is_served:
        tokenizer, switches = (
            model.spec.tokenizer,
            (generation.template_arguments, generation.special_tokens),
        )
        chat = ChatFormat(tokenizer, None, *switches, section="generation")
        with contextlib.suppress(UserError):  # The row's own answer tells of it.
            prompt = tokenizer.decode(chat.encode_whole(prompt, "", not model.gives_scores))
    if prompt and not isinstance(prompt, list):
        shown = str(prompt.messages) if isinstance(prompt, Chat) else prompt
        log.info("The first prompt: %r", shortened(shown))


def identity(model: InferenceModel, rows: Input) -> dict[str, Any]:
    """All that the answers depend on."""
    return {
        "input": source_identity(rows.opened),
        "model": model.identity(),
        "generation": model.job.generation.model_dump(),
    }


def answering(model: InferenceModel, rows: Input, output: Callable[[Answer], object]) -> Work:
    def work(wanted: Callable[[int], bool]) -> Batches:
        engine = model.open_engine()
        yield from recorded(engine.answers(rows.requests(wanted)), output)
        model.note_paths(engine)  # That of choices is known only once it has scored some.

    return work


def recorded(batches: Iterator[list[Answer]], output: Callable[[Answer], object]) -> Batches:
    with contextlib.closing(batches):  # type: ignore[type-var]  # It may have a server to stop.
        for answers in batches:
            for answer in answers:
                refuse_broken(answer)
            yield [
                {
                    "row": answer.request.number,
                    "out": output(answer),
                    "tokens": answer.completion_tokens,
                    "failed": bool(answer.error),
                }
                for answer in answers
            ]
