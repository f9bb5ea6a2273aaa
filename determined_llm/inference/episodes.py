"""Samples episodes: conversations in which the model takes one turn or several.

An episode is kept both as a chat and as tokens. The tokens that the model sampled are kept as they
are, since their text might be tokenized in another way, and training must see what was sampled.

Example:
    def ask_again(so_far: Trajectory) -> list[Message] | None:
        return [{"role": "user", "content": "Sure?"}] if len(so_far.samples) == 1 else None

    chat = Chat([{"role": "user", "content": "What is 2 + 2?"}])
    request = Request(0, renderer.prompt(chat), Generation(n=4, temperature=1), templated=True)
    (group,) = sample_episodes(engine, renderer, [Start(request, chat, ask_again)])
    # `group` holds four trajectories, each with two replies.
"""

import bisect
import collections
import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from determined_llm.inference.engines import Engine
from determined_llm.inference.requests import NOT_FINITE, Answer, Request, Sample
from determined_llm.rendering.example import Example
from determined_llm.rendering.messages import Message
from determined_llm.rendering.records import IGNORE, Chat
from determined_llm.rendering.renderer import Renderer
from determined_llm.utils.errors import UserError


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


@dataclasses.dataclass
class Start:
    """The prompt and settings from which a group of episodes is sampled."""

    request: Request
    """The request for the first turn, whose prompt is an `Example` or a list of tokens.

    The group has `settings.n` episodes. Later turns have the same settings, so `max_new_tokens`
    bounds each turn.
    """
    chat: Chat = dataclasses.field(default_factory=lambda: Chat([]))
    """The turns that the prompt stands for. They are rendered only if a second turn follows."""
    respond: Callable[[Trajectory], list[Message] | None] | None = None
    """A callback that runs after each reply, including a truncated one.

    It returns the messages that the model must reply to next, or None to end the episode. Without
    this callback, an episode has one turn.
    """


class _Turn(NamedTuple):
    """A request, with the episodes that its samples belong to."""

    request: Request
    start: Start
    episodes: dict[int, Trajectory]
    """The episodes by their index in the group. There are several only in the first turn."""


def sample_episodes(
    engine: Engine, renderer: Renderer | None, starts: Sequence[Start]
) -> list[list[Trajectory]]:
    """Run every episode to its end, and return the group of `settings.n` episodes for each start.

    An episode's next turn is submitted at once, while others still run. Its random numbers depend
    only on its start's seed and its index in the group. A failed turn sets `Trajectory.error`.

    The engine must give tokens, as the local engine does, and stays open. `renderer` is needed
    only if a start has `respond`. Each rank passes its own starts, unless the weights are sharded:
    then all ranks must pass the same starts, and `respond` must return the same on all of them.
    """
    groups = []
    unsent: collections.deque[_Turn] = collections.deque()
    for start in starts:
        group = [
            Trajectory(dataclasses.replace(start.chat, messages=list(start.chat.messages)))
            for _ in range(start.request.settings.n)
        ]
        groups.append(group)
        # A copy, since answers are matched by identity and starts may share a request.
        unsent.append(_Turn(dataclasses.replace(start.request), start, dict(enumerate(group))))

    running: dict[int, _Turn] = {}
    while unsent or running:
        while unsent and engine.has_room():
            turn = unsent.popleft()
            running[id(turn.request)] = turn
            engine.submit(turn.request)
        for answer in engine.poll():
            turn = running.pop(id(answer.request))
            # Submit follow-up turns first, while the KV cache may still hold their prefixes.
            unsent.extendleft(_take_answer(turn, answer, renderer))
    return groups


def _take_answer(turn: _Turn, answer: Answer, renderer: Renderer | None) -> list[_Turn]:
    """Add each sample to its episode, and return the next turns of the episodes that go on."""
    if answer.error:
        for episode in turn.episodes.values():
            episode.error = answer.error
        return []
    follow_ups = []
    for (index, episode), sample in zip(turn.episodes.items(), answer.samples, strict=True):
        _add_reply(episode, turn.request, sample)
        messages = turn.start.respond(episode) if turn.start.respond else None
        if messages is None:
            continue
        assert renderer is not None, "A second turn must be rendered."
        episode.chat.messages.extend(messages)
        try:
            request = _next_request(turn.start.request, index, episode, renderer)
        except UserError as error:
            episode.error = str(error)
        else:
            follow_ups.append(_Turn(request, turn.start, {index: episode}))
    return follow_ups


def _add_reply(episode: Trajectory, request: Request, sample: Sample) -> None:
    """Record a reply. It extends the last example if its prompt begins with that example."""
    prompt = request.prompt
    if isinstance(prompt, list):
        prompt = Example.of_prompt(prompt)
    assert isinstance(prompt, Example), "An episode's prompt is tokens."
    assert sample.tokens is not None, "An episode needs an engine that gives tokens."
    input_ids = np.append(prompt.input_ids, sample.tokens)
    labels = input_ids.copy()
    labels[: len(prompt.input_ids)] = IGNORE
    if episode.examples:
        earlier = episode.examples[-1]
        if np.array_equal(prompt.input_ids[: len(earlier.input_ids)], earlier.input_ids):
            labels[: len(earlier.labels)] = earlier.labels
            episode.examples.pop()
    episode.examples.append(prompt._replace(input_ids=input_ids, labels=labels))
    episode.samples.append(sample)
    episode.chat.messages.append(sample.message)


def _next_request(first: Request, index: int, episode: Trajectory, renderer: Renderer) -> Request:
    """Return the request for an episode's next turn.

    `first` is the request for its first turn, and `index` is the episode's index in its group.
    """
    rendered = renderer.prompt(episode.chat, first.where)
    seeds = np.random.SeedSequence([first.row_seed % 2**64, index, len(episode.samples)])
    return dataclasses.replace(
        first,
        prompt=_with_sampled_tokens(rendered, episode.examples[-1], renderer),
        settings=first.settings.model_copy(update={"n": 1}),
        seed=int(seeds.generate_state(1, np.uint64)[0]),
    )


def _with_sampled_tokens(rendered: Example, so_far: Example, renderer: Renderer) -> Example:
    """Replace a prefix of `rendered` with the tokens of `so_far`, if both decode to the same text.

    If they do not, the template has rewritten the history, and `rendered` is returned as it is.
    """
    tokens = rendered.input_ids.tolist()

    def text_of_first(count: int) -> str:
        return str(renderer.tokenizer.decode(tokens[:count]))

    text = renderer.tokenizer.decode(so_far.input_ids.tolist())
    # This finds the most tokens whose text is no longer than `text`.
    counts = range(1, len(tokens) + 1)
    count = bisect.bisect_right(counts, len(text), key=lambda each: len(text_of_first(each)))
    # Keep `rendered` if the new turns hold media, since replacing the prefix could shift them.
    has_new_media = bool(rendered.media_key(count, len(tokens)))
    if text_of_first(count) != text or has_new_media:
        return rendered
    input_ids = np.concatenate([so_far.input_ids, rendered.input_ids[count:]])
    return so_far._replace(input_ids=input_ids, labels=np.full_like(input_ids, IGNORE))
