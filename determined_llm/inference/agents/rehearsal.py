"""Plays one short episode without a model, so that `detllm check` finds a faulty environment.

A stand-in gives the replies. It calls no tool, since made-up arguments could do real harm.
"""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from determined_llm.config.agent import Agent
from determined_llm.config.inference import Generation
from determined_llm.config.job import Job
from determined_llm.inference.agents.answers import nothing_to_score, row_for_reset, why_no_episode
from determined_llm.inference.agents.partner import Partner, close_all
from determined_llm.inference.agents.toolkit import Toolkit
from determined_llm.inference.engines import Optimization
from determined_llm.inference.episodes import Start, sample_episodes
from determined_llm.inference.requests import Answer, Request, Sample, assistant_message
from determined_llm.inference.tool_choice import check_schemas
from determined_llm.inference.trajectories import Trajectory
from determined_llm.rendering.records import Chat
from determined_llm.rendering.renderer import Renderer
from determined_llm.utils.errors import UserError

REPLY = "I do not know."
_MOST_TURNS = 2


class Rehearsed(NamedTuple):
    """A rehearsed episode, and its environment, which is still open."""

    episode: Trajectory
    environment: object | None

    def describe(self) -> str:
        """Return a line for the user on what the episode offered, and what it earned."""
        names = [each.get("function", each).get("name") for each in self.episode.chat.tools or ()]
        offered = ", ".join(f"`{name}`" for name in names) or "no tool"
        line = f"On the first row, an episode offers {offered}."
        reward = self.episode.reward
        if reward is None:
            return line
        value = "None" if math.isnan(reward) else f"{reward:g}"
        return f"{line} The environment gives {value} for {REPLY!r}."


@contextlib.contextmanager
def rehearsed(
    settings: Agent, chat: Chat, row: Mapping[str, object], where: str, renderer: Renderer | None
) -> Iterator[Rehearsed]:
    """Play an episode of at most two replies, and close its environment after the block.

    It raises `UserError` if the user's code fails, or if `renderer` cannot render the episode.
    """
    short = settings.model_copy(update={"max_turns": min(settings.max_turns, _MOST_TURNS)})
    partner = Partner(Toolkit(short), row, where, seed=0, stays_open=True)
    start = Start(Request(0, chat, Generation()), chat, partners=[partner])
    try:
        ((episode,),) = sample_episodes(_StandIn(), None, [start])
        if episode.fault:
            raise UserError(episode.fault)
        if renderer:
            renderer.prompt(Chat(episode.chat.messages[:-1], episode.chat.tools), where)
        yield Rehearsed(episode, partner.environment)
    finally:
        close_all([partner])


def rehearse_input(job: Job, requests: Sequence[Request], renderer: Renderer | None) -> str:
    """Play an episode on the first usable row of a job's input, and return a line about it."""
    assert job.agent is not None
    problems = [request.problem or why_no_episode(request) for request in requests]
    if all(problems):
        raise UserError(f"hyperparameters.input: it begins with no usable row. {problems[0]}")
    request = requests[problems.index(None)]
    assert isinstance(request.prompt, Chat)
    row = row_for_reset(request)
    with rehearsed(job.agent, request.prompt, row, request.where, renderer) as played:
        check_schemas(dataclasses.replace(request, prompt=played.episode.chat))
        needs_reward = job.spec.makes == "scores" and not job.evaluation.needs_answers
        if needs_reward and played.episode.reward is None:
            raise nothing_to_score()
        return played.describe()


class _StandIn:
    """An `Engine` that always gives `REPLY`."""

    def __init__(self) -> None:
        self.optimizations: dict[str, Optimization] = {}
        self._answers: list[Answer] = []

    def has_room(self) -> bool:
        return True

    def submit(self, request: Request) -> None:
        self._answers.append(Answer(request, [Sample(assistant_message(REPLY))]))

    def poll(self) -> list[Answer]:
        answers = self._answers
        self._answers = []
        return answers

    def close(self) -> None:
        pass
