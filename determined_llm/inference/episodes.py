"""The loop that samples episodes: conversations in which the model takes one turn or several.

Training, `infer`, `evaluate` and `chat` all use it. An episode alternates between the engine, which
writes a reply, and its `Partner`, which runs the reply's tool calls or writes a user turn. A
partner works in the background, while the engine decodes other episodes.

Example:
    chat = Chat([{"role": "user", "content": "What is 12 * 34?"}])
    request = Request(0, chat, Generation(n=4, temperature=1))
    partners = [Partner(toolkit, {}, "row 1", episode_seed(request, n)) for n in range(4)]
    (group,) = sample_episodes(engine, renderer, [Start(request, chat, partners=partners)])
    # `group` holds four trajectories, each with its replies and their tools' results.
"""

import collections
import concurrent.futures
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from determined_llm.inference.agents.partner import Partner, Reaction
from determined_llm.inference.engines import Engine
from determined_llm.inference.inputs import refuse_huge
from determined_llm.inference.requests import Answer, CacheHold, Prompt, Request, is_broken
from determined_llm.inference.trajectories import Trajectory
from determined_llm.rendering.example import Example
from determined_llm.rendering.messages import Message
from determined_llm.rendering.records import Chat
from determined_llm.rendering.renderer import Renderer
from determined_llm.runtime.trial import Trial
from determined_llm.utils.errors import UserError

# How long a poll waits for a partner when the engine has nothing to do.
_SECONDS_IN_A_POLL = 0.1


@dataclasses.dataclass
class Start:
    """The prompt and settings from which a group of `settings.n` episodes is sampled.

    Without `respond` and `partners`, an episode has one turn.
    """

    request: Request
    """The request for the first turn. Later turns have its settings, so `max_new_tokens` bounds
    each turn. With `partners`, its prompt is replaced by the chat that they begin with."""
    chat: Chat = dataclasses.field(default_factory=lambda: Chat([]))
    """The turns that the prompt stands for."""
    respond: Callable[[Trajectory], list[Message] | None] | None = None
    """A callback that runs at once after each reply, including a truncated one. It returns the
    messages that the model must reply to next, or None to end the episode."""
    partners: Sequence[Partner] = ()
    """The tools and the environment of each episode. A truncated reply ends such an episode."""
    max_completion_length: float = math.inf
    """The most tokens after the first prompt, in replies and results together. As in TRL, results
    that leave no room for a reply are dropped, and the episode ends."""
    max_length: float = math.inf
    """The most tokens in an episode, with its prompt."""
    watcher: Callable[[Message], None] | None = None
    """A callback that gets each turn as it joins an episode, from the first reply on."""


@dataclasses.dataclass(eq=False)
class EpisodeGroup:
    """The episodes of one start."""

    start: Start
    number: int
    """How many groups the loop got before this one."""
    trajectories: list[Trajectory]
    unfinished: int
    rendered: tuple[Chat, Example] | None = None
    """The latest opening with its tokens. A group's episodes mostly begin alike."""


@dataclasses.dataclass(eq=False)
class _Episode:
    group: EpisodeGroup
    index: int
    hold: CacheHold = dataclasses.field(default_factory=CacheHold)

    @property
    def start(self) -> Start:
        return self.group.start

    @property
    def trajectory(self) -> Trajectory:
        return self.group.trajectories[self.index]


class _Wait(NamedTuple):
    """An episode whose partner is at work, and what to do with the partner's reaction."""

    episode: _Episode
    future: concurrent.futures.Future[Reaction] | None
    """It is None if the partner works on another rank."""
    then: Callable[[_Episode, Reaction], None]


def episode_seed(request: Request, index: int, turn: int | None = None) -> int:
    """Return a 31-bit seed for an episode's environment, or for sampling its reply `turn`.

    It depends only on the seed of the start's `request`, and on the episode's `index` in its group.
    """
    stream = 0 if turn is None else turn + 1
    seeds = np.random.SeedSequence([request.row_seed % 2**64, index, stream])
    return int(seeds.generate_state(1)[0]) // 2


class EpisodeLoop:
    """Plays the episodes of the starts that are added to it. The engine stays open.

    A failed turn sets `Trajectory.error`, and a failed environment `Trajectory.fault`. Neither is
    raised here, since other ranks may be waiting for this one.

    Args:
        renderer: Renders each turn's prompt. With None, the engine gets chats, as a server needs.
        in_rounds: Whether later turns wait until the engine has answered all earlier ones. Then no
            batch depends on how long a tool took, and so no rounding of the logits does.
        peers: The trial, if its ranks run sharded weights together. They must then all make the
            same calls. Group N's partners work only on rank N modulo the number of ranks.
    """

    def __init__(
        self, engine: Engine, renderer: Renderer | None, *, in_rounds: bool, peers: Trial | None
    ) -> None:
        self._engine = engine
        self._renderer = renderer
        self._in_rounds = in_rounds
        self._peers = peers
        self._groups_added = 0
        self._unsent: collections.deque[tuple[Request, _Episode | EpisodeGroup]]
        self._unsent = collections.deque()
        # Answers are matched by the identity of their requests.
        self._decoding: dict[int, _Episode | EpisodeGroup] = {}
        self._waits: dict[tuple[int, int], _Wait] = {}
        self._open: set[_Episode] = set()
        self._finished: list[EpisodeGroup] = []

    @property
    def is_done(self) -> bool:
        """Return whether `poll` has returned every group."""
        return not (self._unsent or self._decoding or self._waits or self._finished)

    def has_room(self, most_waiting: int) -> bool:
        """Return whether the engine has room, and fewer episodes than this wait for a partner."""
        return not self._unsent and len(self._waits) < most_waiting and self._engine.has_room()

    def add(self, start: Start) -> EpisodeGroup:
        """Begin a start's episodes. `poll` returns their group once all of them have ended."""
        count = start.request.settings.n
        chats = [Chat(list(start.chat.messages), start.chat.tools) for _ in range(count)]
        group = EpisodeGroup(start, self._groups_added, list(map(Trajectory, chats)), count)
        self._groups_added += 1
        if not (start.partners or start.respond):
            # A copy, since starts may share a request.
            self._unsent.append((dataclasses.replace(start.request), group))
        else:
            for index in range(count):
                self._begin(_Episode(group, index))
        self._submit()
        return group

    def poll(self) -> list[EpisodeGroup]:
        """Work or wait for a moment, and return the groups that are newly finished."""
        self._submit()
        if self._decoding or self._unsent:
            for answer in self._engine.poll():
                self._take_answer(self._decoding.pop(id(answer.request)), answer)
        if self._waits:
            for key, reaction in sorted(self._reactions().items()):
                episode, _, then = self._waits.pop(key)
                episode.trajectory.fault = episode.trajectory.fault or reaction.fault
                then(episode, reaction)
        finished = self._finished
        self._finished = []
        return finished

    def close(self) -> None:
        """Let the engine forget the unfinished episodes. The caller closes their partners."""
        for episode in self._open:
            episode.hold.release()

    def _submit(self) -> None:
        while self._unsent and self._engine.has_room():
            request, owner = self._unsent.popleft()
            self._decoding[id(request)] = owner
            self._engine.submit(request)

    # Waiting for partners

    def _ask_partner(
        self,
        episode: _Episode,
        ask: Callable[[Partner], concurrent.futures.Future[Reaction]],
        then: Callable[[_Episode, Reaction], None],
    ) -> None:
        ranks = self._peers.ranks if self._peers else None
        is_own = ranks is None or episode.group.number % ranks.size == ranks.rank
        future = ask(episode.start.partners[episode.index]) if is_own else None
        self._waits[episode.group.number, episode.index] = _Wait(episode, future, then)

    def _reactions(self) -> dict[tuple[int, int], Reaction]:
        """Return the reactions to go on with now, by the keys of `_waits`."""
        is_engine_busy = bool(self._decoding or self._unsent)
        if self._in_rounds and is_engine_busy:
            return {}
        due = self._waits
        if self._in_rounds:  # No turn depends on a reward, so slow rewards are waited for last.
            due = {key: wait for key, wait in due.items() if wait.then != self._finish} or due
        futures = {key: wait.future for key, wait in due.items() if wait.future}
        if self._in_rounds:
            concurrent.futures.wait(futures.values())
        elif not is_engine_busy:
            first = concurrent.futures.FIRST_COMPLETED
            concurrent.futures.wait(futures.values(), _SECONDS_IN_A_POLL, first)
        reactions = {key: future.result() for key, future in futures.items() if future.done()}
        if self._peers:
            for of_rank in self._peers.allgather(reactions):
                reactions = reactions | of_rank
        return reactions

    # The stages of an episode

    def _begin(self, episode: _Episode) -> None:
        self._open.add(episode)
        start = episode.start
        if start.partners:
            self._ask_partner(episode, lambda partner: partner.begin(start.chat), self._first_turn)
        else:
            self._unsent.append((_request_for(episode, start.request.prompt), episode))

    def _first_turn(self, episode: _Episode, reaction: Reaction) -> None:
        trajectory = episode.trajectory
        if reaction.chat is None:
            self._finish(episode, reaction)
            return
        trajectory.chat = reaction.chat
        try:
            prompt = self._first_prompt(episode.group, reaction.chat)
        except UserError as error:
            trajectory.error = str(error)
            self._end(episode)
            return
        if _room_after(episode, prompt) < 1:
            trajectory.error = (
                f"{episode.start.request.where}: with its tools and the environment's text, the "
                "prompt leaves no room for a reply. Raise `data.max_length`."
            )
            self._end(episode)
            return
        self._unsent.append((_request_for(episode, prompt), episode))

    def _first_prompt(self, group: EpisodeGroup, chat: Chat) -> Prompt:
        opening = Chat(list(chat.messages), chat.tools)
        if self._renderer is None:
            return opening
        if group.rendered is None or group.rendered[0] != opening:
            where = group.start.request.where
            refuse_huge(opening, where)
            group.rendered = (opening, self._renderer.prompt(opening, where))
        return group.rendered[1]

    def _take_answer(self, owner: _Episode | EpisodeGroup, answer: Answer) -> None:
        if isinstance(owner, EpisodeGroup):
            for index, trajectory in enumerate(owner.trajectories):
                trajectory.error = answer.error
                if not answer.error:
                    trajectory.add_reply(answer.request.prompt, answer.samples[index])
                    _show(owner.start, trajectory.chat.messages[-1:])
            self._finished.append(owner)
        elif answer.error:
            owner.trajectory.error = answer.error
            if owner.trajectory.samples and not is_broken(answer):
                owner.trajectory.error += " The prompt includes the episode's replies and results."
            self._end(owner)
        else:
            self._take_reply(owner, answer)

    def _take_reply(self, episode: _Episode, answer: Answer) -> None:
        start = episode.start
        trajectory = episode.trajectory
        sample = answer.first
        trajectory.add_reply(answer.request.prompt, sample)
        trajectory.prompt_tokens = trajectory.prompt_tokens or answer.prompt_tokens
        trajectory.completion_tokens += answer.completion_tokens
        if sample.has_malformed_call:
            trajectory.calls += 1
            trajectory.failed_calls += 1
        reply = trajectory.chat.messages[-1]
        _show(start, [reply])
        if start.respond:
            self._next_turn(episode, Reaction(messages=start.respond(trajectory) or ()))
        elif sample.is_truncated:
            self._end(episode)
        else:
            is_last = len(trajectory.samples) >= start.partners[episode.index].max_turns
            self._ask_partner(
                episode, lambda partner: partner.answer(reply, is_last=is_last), self._next_turn
            )

    def _next_turn(self, episode: _Episode, reaction: Reaction) -> None:
        trajectory = episode.trajectory
        trajectory.calls += reaction.calls
        trajectory.failed_calls += reaction.failures
        if not reaction.messages:
            self._end(episode)
            return
        chat = Chat([*trajectory.chat.messages, *reaction.messages], trajectory.chat.tools)
        try:
            prompt = self._next_prompt(episode, chat)
        except UserError as error:
            trajectory.error = str(error)
            trajectory.is_unrenderable = True
            self._end(episode)
            return
        if _room_after(episode, prompt) < 1:
            self._end(episode)
            return
        trajectory.chat.messages.extend(reaction.messages)
        _show(episode.start, reaction.messages)
        # Later turns go first, while the KV cache still holds their earlier ones.
        self._unsent.appendleft((_request_for(episode, prompt), episode))

    def _next_prompt(self, episode: _Episode, chat: Chat) -> Prompt:
        if self._renderer is None:
            return chat
        where = episode.start.request.where
        refuse_huge(chat, where)
        return self._renderer.next_prompt(episode.trajectory.examples[-1], chat, where)

    def _end(self, episode: _Episode) -> None:
        """Take no more turns, and ask for the reward unless the environment has failed."""
        episode.hold.release()
        if episode.start.partners and not episode.trajectory.fault:
            has_replied = bool(episode.trajectory.samples)  # If not, there is nothing to reward.
            self._ask_partner(
                episode, lambda partner: partner.finish(is_rewarded=has_replied), self._finish
            )
        else:
            self._finish(episode, Reaction())

    def _finish(self, episode: _Episode, reaction: Reaction) -> None:
        episode.trajectory.reward = reaction.reward
        self._open.remove(episode)
        episode.group.unfinished -= 1
        if not episode.group.unfinished:
            self._finished.append(episode.group)


def sample_episodes(
    engine: Engine, renderer: Renderer | None, starts: Sequence[Start], peers: Trial | None = None
) -> list[list[Trajectory]]:
    """Run every episode to its end, and return the group of `settings.n` episodes for each start.

    The result does not depend on how long the tools take. `EpisodeLoop` describes the arguments.
    """
    loop = EpisodeLoop(engine, renderer, in_rounds=True, peers=peers)
    try:
        groups = [loop.add(start) for start in starts]
        while not loop.is_done:
            loop.poll()
    finally:
        loop.close()
    return [group.trajectories for group in groups]


def _show(start: Start, turns: Sequence[Message]) -> None:
    if start.watcher:
        for turn in turns:
            start.watcher(turn)


def _room_after(episode: _Episode, prompt: Prompt) -> float:
    """Return how many tokens the episode's limits leave for a reply to this prompt."""
    if not isinstance(prompt, Example):
        return math.inf
    trajectory = episode.trajectory
    length = len(prompt.input_ids)
    used = length - trajectory.prompt_tokens if trajectory.samples else 0
    # Sampled tokens count even if the template has since dropped them from the history.
    used = max(used, trajectory.completion_tokens)
    return min(episode.start.max_completion_length - used, episode.start.max_length - length)


def _request_for(episode: _Episode, prompt: Prompt) -> Request:
    """Return the request for an episode's next reply."""
    first = episode.start.request
    turn = len(episode.trajectory.samples)
    max_new_tokens = int(min(first.settings.max_new_tokens, _room_after(episode, prompt)))
    changes: dict[str, object] = {"n": 1, "max_new_tokens": max_new_tokens}
    if turn and first.settings.forces_call:  # Otherwise the model could never give its answer.
        changes["tool_choice"] = "auto"
    return dataclasses.replace(
        first,
        prompt=prompt,
        settings=first.settings.model_copy(update=changes),
        templated=True,
        tools=episode.trajectory.chat.tools,
        seed=episode_seed(first, episode.index, turn),
        hold=episode.hold,
    )
