"""An episode as it is kept: a conversation in which the model takes one turn or several.

It is kept both as a chat and as tokens. The tokens that the model sampled are kept as they are,
since their text might be tokenized in another way, and training must see what was sampled.
"""

import dataclasses
import json

import numpy as np

from determined_llm.inference.requests import NOT_FINITE, Prompt, Sample
from determined_llm.rendering.example import Example
from determined_llm.rendering.messages import Message, ToolCall
from determined_llm.rendering.records import IGNORE, Chat


@dataclasses.dataclass
class Trajectory:
    """One episode, as far as it has gone."""

    chat: Chat
    """The turns that the episode began with, then each reply and the messages that answered it."""
    examples: list[Example] = dataclasses.field(default_factory=list)
    """The episode's tokens. A sampled token's label is its id, and other labels are `IGNORE`.

    Normally one example holds all the turns. If the chat template rewrites an earlier reply, for
    example by dropping its reasoning, the next reply begins a new example with the rewritten
    history.
    """
    samples: list[Sample] = dataclasses.field(default_factory=list)
    """The model's replies, one for each of its turns."""
    error: str | None = None
    """Why the model could not take its next turn. The earlier turns are kept."""
    is_unrenderable: bool = False
    """Whether `error` is that the chat template refused a later turn, which the model can cause."""
    fault: str | None = None
    """The error message if the user's environment failed. The caller must stop the job with it."""
    opening_turns: int = 0
    """How many turns of `chat` come before the first reply."""
    prompt_tokens: int = 0
    """The length of the first turn's prompt, if the episode was sampled by itself."""
    completion_tokens: int = 0
    """The number of tokens in all the replies, if the episode was sampled by itself."""
    calls: int = 0
    """How many tool calls were run, or were too malformed to run."""
    failed_calls: int = 0
    """How many of `calls` raised, timed out, named no tool or were malformed."""
    reward: float | None = None
    """The value of the environment's `get_reward`: NaN for None, and None without that method."""

    @property
    def is_truncated(self) -> bool:
        """Return whether the last reply was truncated at the token limit."""
        return bool(self.samples) and self.samples[-1].is_truncated

    @property
    def entropy(self) -> float:
        """Return the sum of the sampled tokens' entropies, if the request `wants_entropy`."""
        return sum(sample.entropy for sample in self.samples)

    @property
    def is_broken(self) -> bool:
        """Return whether the episode failed because the model's logits were not finite."""
        return bool(self.error and self.error.endswith(NOT_FINITE))

    @property
    def opening(self) -> list[Message]:
        """Return the turns before the model's first reply, with any text from `reset`."""
        return self.chat.messages[: self.opening_turns]

    @property
    def transcript(self) -> list[Message]:
        """Return the turns from the model's first reply on."""
        return self.chat.messages[self.opening_turns :]

    @property
    def tool_calls(self) -> list[ToolCall]:
        """Return the calls of all the replies, in OpenAI's form."""
        return [call for sample in self.samples for call in sample.tool_calls or ()]

    def add_reply(self, prompt: Prompt, sample: Sample) -> None:
        """Record a reply. It extends the last example if its prompt begins with that example.

        A prompt that is not tokens, as for a server, adds no example.
        """
        if not self.samples:
            self.opening_turns = len(self.chat.messages)
        self.samples.append(sample)
        self.chat.messages.append(sample.turn)
        if isinstance(prompt, list):
            prompt = Example.of_prompt(prompt)
        if not isinstance(prompt, Example):
            return
        assert sample.tokens is not None, "A prompt of tokens needs an engine that gives tokens."
        input_ids = np.append(prompt.input_ids, sample.tokens)
        labels = input_ids.copy()
        labels[: len(prompt.input_ids)] = IGNORE
        if self.examples:
            earlier = self.examples[-1]
            if np.array_equal(prompt.input_ids[: len(earlier.input_ids)], earlier.input_ids):
                labels[: len(earlier.labels)] = earlier.labels
                self.examples.pop()
        self.examples.append(prompt._replace(input_ids=input_ids, labels=labels))


def turn_lines(turn: Message) -> list[str]:
    """Return a turn for people to read, with a line for its reasoning, its text and each call.

    Example: `["assistant: Let me see.", 'call: add({"a": 1, "b": 2})']`.
    """
    lines = []
    if turn.get("reasoning_content"):
        lines.append(f"reasoning: {turn['reasoning_content']}")
    if turn["content"] or not turn.get("tool_calls"):
        lines.append(f"{turn['role']}: {turn['content']}")
    for call in turn.get("tool_calls", ()):
        function = call["function"]
        arguments = json.dumps(function["arguments"], ensure_ascii=False)
        lines.append(f"call: {function['name']}({arguments})".encode(errors="replace").decode())
    return lines
