"""The config section `agent`, which gives a model tools and an environment, and its validation.

An episode is a conversation in which the model replies several times: after each reply, the user's
code answers with the results of its tool calls, or with a new user turn.
"""

from collections.abc import Iterator, Mapping
from typing import Protocol

from pydantic import Field

from determined_llm.config.fields import Count, Names, Section
from determined_llm.config.inference import Evaluation, Generation

ENVIRONMENT_REWARD = "environment"
"""The name of the reward that an environment's `get_reward` gives."""

_SECTION = "hyperparameters.agent"


class Agent(Section):
    """The tools and the environment of episodes. They run your code on what the model wrote."""

    tools: Names = Field(default=[])
    """The model may call these functions, each named as `FILE.py:NAME`. A function needs type hints
    and a Google-style docstring, and may be async."""
    environment: str | None = Field(default=None, min_length=1)
    """Each episode gets an instance of this class, named as `FILE.py:NAME`. It needs `reset`, and
    may have `get_reward`, `respond` and `close`. Its other public methods are tools."""
    max_turns: Count = 8
    """An episode ends after this many replies of the model. The last one's calls are not run."""
    timeout: float = Field(default=30.0, gt=0)
    """One call of a tool, or of an environment's method, may take this many seconds."""
    concurrency: Count = 64
    """Each slot runs at most this many calls at a time. Set 1 if your code is not thread-safe."""

    @property
    def code(self) -> dict[str, str]:
        """Return each `FILE.py:NAME` of this section by its key, such as `agent.tools.0`."""
        named = {f"agent.tools.{index}": tool for index, tool in enumerate(self.tools)}
        if self.environment:
            named["agent.environment"] = self.environment
        return named


class JobWithAgent(Protocol):
    """The parts of a `Job` that `problems` reads. `Job` documents them."""

    task: str
    agent: Agent | None
    generation: Generation
    evaluation: Evaluation
    samples: int

    @property
    def rewards(self) -> Mapping[str, object]:
        """The job's rewards by their names."""

    @property
    def generates(self) -> bool:
        """Whether the job generates answers to be written out or scored."""


def problems(job: JobWithAgent) -> Iterator[str]:
    """Yield an error message for each setting that episodes cannot apply."""
    agent = job.agent
    if agent is None:
        return
    if not agent.code:
        yield f"{_SECTION}: it names no `tools` and no `environment`. Add one, or remove it."
    if agent.max_turns == 1 and agent.tools:
        yield f"{_SECTION}.max_turns: with one reply, no tool would ever run. Raise it."
    if agent.environment and ENVIRONMENT_REWARD in job.rewards:
        yield (
            f"hyperparameters.rewards.{ENVIRONMENT_REWARD}: the environment's own reward has that "
            "name. Choose another."
        )
    if job.task == "evaluate" and not job.generates:
        yield f"{_SECTION}: nothing is generated. Add `hyperparameters.evaluation.metrics`."
    if agent.environment and job.evaluation.judge:
        yield (
            "hyperparameters.evaluation.judge: it would not see what the environment said. Remove "
            "it, and grade the episode in `get_reward`."
        )
    if job.samples:
        yield (
            "hyperparameters.samples: those answers would have no tools, and the report shows "
            "whole episodes. Remove it."
        )
    if "tool_calls" in job.evaluation.metrics:
        yield (
            "hyperparameters.evaluation.metrics: `tool_calls` scores the calls of one reply, and "
            "an episode's last reply has none. Remove `agent`, and give the rows `tools`."
        )
    generation = job.generation
    rules_out_calls = {
        "choices": generation.choices is not None,
        "json_schema": generation.json_schema is not None,
        "chat": generation.chat is False,
    }
    for key, is_set in rules_out_calls.items():
        if is_set:
            yield (
                f"hyperparameters.generation.{key}: an episode needs free replies in the chat "
                "template. Remove it, or `agent`."
            )
