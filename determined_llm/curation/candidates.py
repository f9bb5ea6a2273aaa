"""A candidate is one sampled answer to a prompt, which may become a row of training data."""

import dataclasses
import json
import math
from typing import Any

from determined_llm.curation import junk
from determined_llm.curation.reasons import CUT, EMPTY, REPEATS
from determined_llm.data.reading.rows import fold
from determined_llm.inference.agents.answers import EpisodeAnswer
from determined_llm.inference.requests import Answer, Sample
from determined_llm.inference.trajectories import Trajectory
from determined_llm.rendering.messages import Message, Tool, as_openai, from_openai
from determined_llm.rendering.records import Chat

MALFORMED_CALL = "malformed call"


@dataclasses.dataclass
class CandidateAnswer:
    """One reply, or with `agent` one episode. All its fields are JSON values."""

    turns: list[Message] = dataclasses.field(default_factory=list)
    """What follows the prompt: the reply, or an episode's turns. Calls have OpenAI's form."""
    tokens: list[list[int]] = dataclasses.field(default_factory=list)
    """The ids that were sampled for each reply. A server gives none."""
    error: str | None = None
    """Why the request failed. That says nothing about what the answer would have been."""
    flaw: str | None = None
    """Why nobody would want to train on the answer, such as "cut"."""
    opening: str | None = None
    """For an episode, the text of the prompt's last turn with what the environment added."""
    tools: list[Tool] | None = None
    """For an episode, the tools that it offered."""
    is_rewarded: bool = False
    """Whether the episode's environment has `get_reward`."""
    reward: float | None = None
    """The value of the environment's `get_reward`."""

    @property
    def is_sound(self) -> bool:
        """Return whether the answer is worth scoring."""
        return not (self.error or self.flaw)

    @property
    def replies(self) -> list[Sample]:
        """Return the turns that the model wrote."""
        own_turns = [turn for turn in self.turns if turn["role"] == "assistant"]
        return [
            Sample(turn, tokens=tokens or None)
            for turn, tokens in zip(own_turns, self.tokens, strict=True)
        ]

    def prompt(self, chat: Chat) -> Chat:
        """Return the row's prompt `chat` as the model saw it, which an environment may change."""
        if self.opening is None:
            return chat
        *earlier, last = chat.messages
        return Chat([*earlier, last | {"content": self.opening}], self.tools)

    def as_episode(self, chat: Chat) -> Trajectory:
        """Return the episode that began with the row's prompt `chat`, as rewards take it."""
        prompt = self.prompt(chat)
        turns = [*prompt.messages, *map(from_openai, self.turns)]
        return Trajectory(
            Chat(turns, prompt.tools), samples=self.replies, opening_turns=len(prompt.messages)
        )

    def key(self) -> str:
        """Return a text that answers share if they differ only in case, spacing or call ids."""
        parts: list[object] = [self.opening]
        for turn in self.turns:
            calls = [call["function"] for call in from_openai(turn).get("tool_calls", ())]
            parts.append([fold(turn.get("reasoning_content", "")), fold(turn["content"]), calls])
        return json.dumps(parts, sort_keys=True)


def to_store(answer: Answer) -> list[dict[str, Any]]:
    """Return the candidates in an engine's answer, as the JSON value that the ledger stores."""
    if answer.error:
        candidates = [CandidateAnswer(error=answer.error)] * answer.request.settings.n
    elif isinstance(answer, EpisodeAnswer):
        candidates = [_of_episode(episode) for episode in answer.episodes]
    else:
        candidates = [_of_sample(sample) for sample in answer.samples]
    return [vars(candidate) for candidate in candidates]


def from_stored(line: str) -> list[CandidateAnswer]:
    """Return the candidates in a line that holds a value of `to_store`."""
    return [CandidateAnswer(**fields) for fields in json.loads(line)]


def _of_sample(sample: Sample) -> CandidateAnswer:
    return CandidateAnswer([sample.message], [sample.tokens or []], flaw=_flaw_of(sample))


def _of_episode(episode: Trajectory) -> CandidateAnswer:
    if episode.error:
        return CandidateAnswer(error=episode.error)
    flaws = [_flaw_of(sample) for sample in episode.samples]
    if episode.samples[-1].tool_calls:  # A limit ended the episode before these calls were run.
        flaws.append(CUT)
    has_reward = episode.reward is not None and not math.isnan(episode.reward)
    return CandidateAnswer(
        turns=[as_openai(turn) for turn in episode.transcript],
        tokens=[sample.tokens or [] for sample in episode.samples],
        flaw=next(filter(None, flaws), None),
        opening=episode.opening[-1]["content"],
        tools=episode.chat.tools,
        is_rewarded=episode.reward is not None,
        reward=episode.reward if has_reward else None,
    )


def _flaw_of(sample: Sample) -> str | None:
    # A server's filter ends a reply as abruptly as the token limit does.
    if sample.is_truncated or sample.finish_reason == "content_filter":
        return CUT
    if sample.has_malformed_call:
        return MALFORMED_CALL
    if junk.repeats_itself(sample.reasoning or ""):
        return REPEATS
    flaw = junk.flaw_in(sample.text)
    return None if flaw == EMPTY and sample.tool_calls else flaw
