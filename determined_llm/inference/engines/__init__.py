"""Engines turn requests into answers. This module defines their interface, and opens one.

- `local/` generates in this process, and `reward` scores with a reward model in this process.
- `server` asks an OpenAI-compatible server, and `vllm` first starts such a server.
- `wire` writes and reads their JSON, and `token_requests` lets `vllm` work on token ids.
- `programs/` and `mending` make a server apply the settings as `local` does, or refuse them.

`config/engines.py` has the table from a job's `engine.name` to a class. Each class has the
constructor `(settings: EngineConfig, model: InferenceModel)`.

Example:
    with contextlib.closing(open_engine(model)) as engine:
        engine.submit(Request(0, "The capital of France is", Generation()))
        while not (finished := engine.poll()):
            pass  # More requests may be submitted at any time.
        print(finished[0].first.text)
"""

import pkgutil
from collections.abc import Generator, Iterable, Sequence
from typing import NamedTuple, Protocol

from determined_llm.inference.model import InferenceModel
from determined_llm.inference.requests import Answer, Request

_REWARD_ENGINE = "reward:ScoreEngine"


class Optimization(NamedTuple):
    """Which implementation an engine uses for a part of its work, such as "paged" for decoding."""

    taken: object
    why_slower: str | None
    """Why the fastest way could not be taken, or None if it was."""


class Engine(Protocol):
    """Answers each submitted request once, in any order, until it is closed.

    Usually each rank has an engine and requests of its own. Where one model's weights are split
    over the ranks (`InferenceModel.runs_in_step`), all ranks must make the same calls.
    """

    optimizations: dict[str, Optimization]
    """How the engine works, under the names that `run.json` records."""

    def has_room(self) -> bool:
        """Return whether the engine has use for another request now.

        This only bounds how far a caller reads ahead. `submit` accepts a request in any case.
        """

    def submit(self, request: Request) -> None:
        """Accept a request, without waiting for its answer."""

    def poll(self) -> list[Answer]:
        """Work or wait for a moment, and return the answers that are newly finished, if any.

        An error that affects one request is returned in `Answer.error`. An error that affects the
        whole job is raised, and the engine can then only be closed.
        """

    def close(self) -> None:
        """Drop any unanswered requests, and end what the engine started."""


def open_engine(model: InferenceModel) -> Engine:
    """Open the engine that the model's job names. The caller must close it.

    All ranks must call this function if the model `runs_in_step`.
    """
    settings = model.job.engine
    name = _REWARD_ENGINE if model.is_reward_model else settings.spec.engine
    engine_class = pkgutil.resolve_name(f"{__name__}.{name}")
    engine: Engine = engine_class(settings, model)
    note_optimizations(engine, model)
    return engine


def note_optimizations(engine: Engine, model: InferenceModel) -> None:
    """Record the engine's `optimizations` in the run, with a warning for each slower fallback."""
    for name, (taken, why_slower) in engine.optimizations.items():
        model.note_optimization(name, taken, why_slower)


def answers(engine: Engine, requests: Iterable[Request]) -> Generator[list[Answer], None, None]:
    """Answer all the requests, reading them only as the engine has room. The engine stays open.

    Yields the result of each poll, even an empty one, so that the caller can pause at any time.
    The engine must have no unanswered request from before.
    """
    unread = iter(requests)
    unanswered = 0
    while True:
        while engine.has_room() and (request := next(unread, None)):
            engine.submit(request)
            unanswered += 1
        if not unanswered:
            return
        finished = engine.poll()
        unanswered -= len(finished)
        yield finished


def answer_all(engine: Engine, requests: Sequence[Request]) -> list[Answer]:
    """Return the answer to each request, in the order of the requests. The engine stays open."""
    by_request = {}
    for finished in answers(engine, requests):
        for answer in finished:
            by_request[id(answer.request)] = answer
    return [by_request[id(request)] for request in requests]
