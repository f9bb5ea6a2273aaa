"""Plays episodes for the rows of `infer` and `evaluate`, behind the interface of an engine."""

import dataclasses
import math
from typing import Any

from determined_llm.data.reading.turns import is_conversation
from determined_llm.inference.agents.partner import Partner, close_all
from determined_llm.inference.agents.toolkit import Toolkit
from determined_llm.inference.engines import Engine
from determined_llm.inference.episodes import EpisodeGroup, EpisodeLoop, Start, episode_seed
from determined_llm.inference.model import InferenceModel
from determined_llm.inference.opened_pictures import row_with_prompt
from determined_llm.inference.requests import Answer, Request, Sample, assistant_message
from determined_llm.inference.trajectories import Trajectory
from determined_llm.rendering.messages import as_openai
from determined_llm.rendering.records import Chat
from determined_llm.rendering.renderer import RenderSettings
from determined_llm.utils.errors import UserError

# A paused job waits so long for its open environments to close.
_SECONDS_TO_CLOSE = 10.0


@dataclasses.dataclass
class EpisodeAnswer(Answer):
    """The episodes of one row. `samples` holds the last reply of each, empty if it failed.

    `error` is set only if all of them failed.
    """

    episodes: list[Trajectory] = dataclasses.field(default_factory=list)

    @property
    def malformed_calls(self) -> int:
        """Return how many replies, in all turns, began a call that cannot be read."""
        return sum(sample.has_malformed_call for each in self.episodes for sample in each.samples)


class EpisodeEngine:
    """An `Engine` that answers each request with whole episodes, on the engine that it wraps.

    `poll` raises `UserError` if the environment fails. Closing it leaves the wrapped engine open.
    """

    def __init__(self, engine: Engine, model: InferenceModel, toolkit: Toolkit) -> None:
        self.optimizations = engine.optimizations
        self._toolkit = toolkit
        renderer = None
        if not model.job.engine.spec.is_remote:
            renderer = model.spec.renderer(RenderSettings.for_generation(model.job.generation))
        peers = model.trial if model.runs_in_step else None
        self._loop = EpisodeLoop(engine, renderer, in_rounds=False, peers=peers)
        self._groups: set[EpisodeGroup] = set()
        self._refused: list[Answer] = []

    def has_room(self) -> bool:
        """Return whether the engine has use for another row, and the tools can keep up."""
        concurrency = self._toolkit.settings.concurrency
        return len(self._refused) < concurrency and self._loop.has_room(most_waiting=concurrency)

    def submit(self, request: Request) -> None:
        """Begin the episodes of a row."""
        problem = request.problem or why_no_episode(request)
        if problem:
            self._refused.append(Answer(request, error=problem))
            return
        assert isinstance(request.prompt, Chat)
        row = row_for_reset(request) if self._toolkit.make_environment else {}
        partners = [
            Partner(self._toolkit, row, request.where, episode_seed(request, index))
            for index in range(request.settings.n)
        ]
        self._groups.add(self._loop.add(Start(request, request.prompt, partners=partners)))

    def poll(self) -> list[Answer]:
        """Work or wait for a moment, and return the rows whose episodes have all ended."""
        answers = self._refused
        self._refused = []
        for group in self._loop.poll():
            answers.append(_answer_of(group))
            self._groups.remove(group)
        return answers

    def close(self) -> None:
        """Drop the unfinished episodes, and close their environments."""
        self._loop.close()
        partners = [partner for group in self._groups for partner in group.start.partners]
        close_all(partners, _SECONDS_TO_CLOSE)


def why_no_episode(request: Request) -> str | None:
    """Return an error message if a row cannot begin an episode, and otherwise None."""
    if request.body:
        return f"{request.where}: a batch request has one reply. Remove `agent`, or give chats."
    if not isinstance(request.prompt, Chat):
        return (
            f"{request.where}: an episode begins with a prompt or a chat, and not with raw text or "
            "tokens. Give `--column prompt=COLUMN`."
        )
    return None


def nothing_to_score() -> UserError:
    """Return the error for an evaluation whose only score would be a reward that it lacks."""
    return UserError(
        "hyperparameters.agent.environment: it gives no reward, so there is no score. Add "
        "`get_reward`, or `evaluation.metrics`."
    )


def row_for_reset(request: Request) -> dict[str, object]:
    """Return the row's columns and pictures. As in TRL, `prompt` is always among them."""
    assert isinstance(request.prompt, Chat)
    is_chat = any(map(is_conversation, request.fields.values()))
    row = row_with_prompt(request.fields, request.prompt.messages, is_chat=is_chat)
    return row | {"prompt": request.fields.get("prompt", row["prompt"])}


def _answer_of(group: EpisodeGroup) -> EpisodeAnswer:
    episodes = group.trajectories
    for episode in episodes:
        if episode.fault:
            raise UserError(episode.fault)
    # The model can cause an episode's error, so it does not void the row's other episodes.
    error = episodes[0].error if all(episode.error for episode in episodes) else None
    return EpisodeAnswer(
        group.start.request,
        samples=[] if error else list(map(_last_reply, episodes)),
        prompt_tokens=episodes[0].prompt_tokens,
        completion_tokens=sum(episode.completion_tokens for episode in episodes),
        error=error,
        episodes=episodes,
    )


def _last_reply(episode: Trajectory) -> Sample:
    return Sample(assistant_message(""), "error") if episode.error else episode.samples[-1]


def episode_fields(episode: Trajectory) -> dict[str, Any]:
    """Return what an episode adds to an output row. Its calls have OpenAI's form."""
    fields: dict[str, Any] = {
        "transcript": [as_openai(turn) for turn in episode.transcript] if episode.samples else [],
        "turns": len(episode.samples),
        "calls": episode.calls,
        "failed_calls": episode.failed_calls,
    }
    if episode.error:
        fields["error"] = episode.error
    if episode.reward is not None:
        fields["reward"] = None if math.isnan(episode.reward) else episode.reward
    return fields


def answer_fields(answer: Answer) -> dict[str, Any]:
    """Return the first episode's fields, and `episodes` with those of each if there are several.

    An answer without episodes has none.
    """
    if not isinstance(answer, EpisodeAnswer):
        return {}
    each = [episode_fields(episode) for episode in answer.episodes]
    return each[0] | {"episodes": each} if len(each) > 1 else each[0]
