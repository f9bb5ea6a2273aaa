"""The user's side of one episode: its environment, and the tools that answer the model's calls.

Each method of a `Partner` starts its work in the background and returns a future, so that the
engine decodes other episodes meanwhile. The caller waits for one future before it asks for another.

Example:
    partner = Partner(toolkit, row={"prompt": "2 + 2?"}, where="row 1", seed=7)
    chat = partner.begin(Chat([{"role": "user", "content": "2 + 2?"}])).result().chat
    results = partner.answer(reply, is_last=False).result().messages
    reward = partner.finish().result().reward
"""

import asyncio
import concurrent.futures
import contextlib
import copy
import inspect
import math
import numbers
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from determined_llm.inference.agents.threads import Caller, Outcome, TimeLimitError, in_background
from determined_llm.inference.agents.toolkit import ENVIRONMENT_KEY, CallableTool, Toolkit
from determined_llm.rendering.messages import Message, ToolCall
from determined_llm.rendering.records import Chat
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError, first_line

# How long `close` waits for a call that is still running, before it closes the environment anyway.
_SECONDS_TO_SETTLE = 2.0


class Reaction(NamedTuple):
    """What a partner gives back. It is plain data, so that it can be sent to other ranks."""

    chat: Chat | None = None
    """From `begin`: the episode's opening turns, and the tools that it offers."""
    messages: Sequence[Message] = ()
    """From `answer`: the turns that the model must reply to next. Without any, the episode ends."""
    calls: int = 0
    """From `answer`: how many tool calls were run."""
    failures: int = 0
    """From `answer`: how many of those raised, timed out or named no tool."""
    reward: float | None = None
    """From `finish`: the value of `get_reward`, which is NaN for None. None without that method."""
    fault: str | None = None
    """The error message, if the user's code failed in a way that must stop the job."""


class Partner:
    """Answers the model in one episode. Nothing runs before `begin`.

    Args:
        row: The keyword arguments of the environment's `reset`.
        where: The row's place, for error messages.
        seed: The episode's seed, for a `reset` that names `seed`, unless the row has that column.
        stays_open: Whether `finish` leaves the environment open, for reward functions to read. The
            caller must then call `close`.
    """

    def __init__(
        self,
        toolkit: Toolkit,
        row: Mapping[str, object],
        where: str,
        seed: int,
        *,
        stays_open: bool = False,
    ) -> None:
        self.max_turns = toolkit.settings.max_turns
        self.environment: Any = None
        """The episode's instance of the environment, once it has begun."""
        self._toolkit = toolkit
        self._row = row
        self._where = where
        self._seed = seed
        self._stays_open = stays_open
        self._caller = Caller(toolkit.settings.timeout, toolkit.slots)
        self._tools: dict[str, CallableTool] = {}
        self._latest: concurrent.futures.Future[Reaction] | None = None
        self._is_closed = False

    def begin(self, chat: Chat) -> concurrent.futures.Future[Reaction]:
        """Make and reset the environment, and give `chat` with the tools and any added text."""
        return self._start(self._begin(chat))

    def answer(self, reply: Message, *, is_last: bool) -> concurrent.futures.Future[Reaction]:
        """Run the calls of `reply`, or else show it to the environment's `respond`.

        If the reply `is_last`, its calls are not run, since the model would not see their results.
        `respond` still gets it, so that the environment can judge it.
        """
        return self._start(self._answer(reply, is_last))

    def finish(self, *, is_rewarded: bool = True) -> concurrent.futures.Future[Reaction]:
        """Ask the environment for its reward, and close it unless it `stays_open`."""
        return self._start(self._finish(is_rewarded))

    def close(self) -> concurrent.futures.Future[None]:
        """Cancel any work, and close the environment, unless it is closed already."""
        if self._latest is not None:
            self._latest.cancel()
        return in_background(self._close())

    def _start(self, work: Coroutine[Any, Any, Reaction]) -> concurrent.futures.Future[Reaction]:
        async def reporting_faults() -> Reaction:
            try:
                return await work
            except UserError as error:
                return Reaction(fault=str(error))

        self._latest = in_background(reporting_faults())
        return self._latest

    # The environment

    async def _begin(self, chat: Chat) -> Reaction:
        turns = list(chat.messages)
        if self._toolkit.make_environment is not None:
            await self._required("its constructor", self._construct)
        self._tools = self._toolkit.tools_of(self.environment)
        if self.environment is not None:
            reset = self.environment.reset
            returned = await self._required("`reset`", reset, **self._arguments_for(reset))
            added = self._text_from("`reset`", returned)
            if added:
                turns[-1] = turns[-1] | {"content": turns[-1]["content"] + added}
        schemas = [tool.schema for tool in self._tools.values()]
        schemas += [each for each in chat.tools or () if _name_in(each) not in self._tools]
        return Reaction(chat=Chat(turns, schemas or None))

    def _construct(self) -> None:
        """Keep the instance from within its thread, so that a cancelled episode can close it."""
        assert self._toolkit.make_environment is not None
        self.environment = self._toolkit.make_environment()
        if self.environment is None:
            raise TypeError("it returned None")

    def _arguments_for(self, reset: Callable[..., object]) -> dict[str, object]:
        """Return a copy of those of the row's columns that `reset` takes, and perhaps the seed."""
        parameters = inspect.signature(reset).parameters
        arguments = copy.deepcopy(dict(self._row))
        if "seed" in parameters:
            arguments["seed"] = self._seed_from(arguments.get("seed"))
        if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            return arguments
        return {name: value for name, value in arguments.items() if name in parameters}

    def _seed_from(self, cell: object) -> object:
        """Return the row's own seed, which a CSV holds as text, or the episode's if it has none."""
        if isinstance(cell, str):
            with contextlib.suppress(ValueError):
                return int(cell)
            return cell.strip() or self._seed
        is_missing = cell is None or (isinstance(cell, float) and math.isnan(cell))
        return self._seed if is_missing else cell

    async def _answer(self, reply: Message, is_last: bool) -> Reaction:
        if calls := reply.get("tool_calls"):
            return Reaction() if is_last else await self._run_calls(calls)
        respond = getattr(self.environment, "respond", None)
        if not callable(respond):
            return Reaction()
        returned = await self._required("`respond`", respond, reply["content"])
        text = self._text_from("`respond`", returned)
        if text is None or is_last:
            return Reaction()
        return Reaction(messages=[{"role": "user", "content": text}])

    async def _finish(self, is_rewarded: bool) -> Reaction:
        reward = None
        get_reward = getattr(self.environment, "get_reward", None)
        if is_rewarded and callable(get_reward):
            reward = self._reward_from(await self._required("`get_reward`", get_reward))
        if not self._stays_open:
            await self._close()
        return Reaction(reward=reward)

    async def _close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        await self._caller.settle(_SECONDS_TO_SETTLE)
        close = getattr(self.environment, "close", None)
        if callable(close):
            error = (await self._caller.call(close)).error
            if error is not None:  # The episode is complete, so its result still counts.
                log.warning("%s", self._fault("`close`", _what_happened(error)))
        self._caller.leave_thread()

    async def _required(
        self, name: str, method: Callable[..., object], /, *args: object, **arguments: object
    ) -> object:
        """Return what a method of the environment returns. Raise `UserError` if it fails."""
        outcome = await self._caller.call(method, *args, **arguments)
        if outcome.error is not None:
            raise self._fault(name, _what_happened(outcome.error))
        return outcome.value

    def _text_from(self, name: str, returned: object) -> str | None:
        if returned is None:
            return None
        if not (isinstance(returned, str) or _are_text_parts(returned)):
            raise self._fault(name, f"returned {returned!r:.60}. Return text or None")
        return _as_text(returned)

    def _reward_from(self, returned: Any) -> float:
        if returned is None:
            return math.nan
        value = returned.tolist() if hasattr(returned, "tolist") else returned
        if not (isinstance(value, numbers.Real) and math.isfinite(value)):
            problem = f"returned {returned!r:.60}. Return a finite number or None"
            raise self._fault("`get_reward`", problem)
        return float(value)

    def _fault(self, name: str, problem: str) -> UserError:
        return UserError(f"{ENVIRONMENT_KEY}: on {self._where}, {name} {problem}.")

    # The tools

    async def _run_calls(self, calls: Sequence[ToolCall]) -> Reaction:
        """Run a reply's calls in order, since one may depend on what another did.

        Async functions outside the environment run side by side instead, as they do in TRL.
        """
        async with asyncio.TaskGroup() as group:
            started = {
                index: group.create_task(self._run_call(call))
                for index, call in enumerate(calls)
                if self._is_async_function(call["function"]["name"])
            }
            outcomes = []
            for index, call in enumerate(calls):
                outcomes.append(await (started.get(index) or self._run_call(call)))
        results = [self._result(*pair) for pair in zip(calls, outcomes, strict=True)]
        failures = sum(outcome.error is not None for outcome in outcomes)
        return Reaction(messages=results, calls=len(calls), failures=failures)

    def _is_async_function(self, name: str) -> bool:
        tool = self._toolkit.functions.get(name)
        return tool is not None and inspect.iscoroutinefunction(tool.function)

    async def _run_call(self, call: ToolCall) -> Outcome:
        """Run one call. The outcome's value is the result's text, unless it holds a picture."""
        name = call["function"]["name"]
        if name not in self._tools:
            return Outcome(error=ValueError(f"Tool {name} not found."))
        try:
            # The tool gets a copy, since the arguments stay in the episode's chat.
            arguments = copy.deepcopy(call["function"]["arguments"])
            outcome = await self._caller.call(self._tools[name].function, **arguments)
            if outcome.error is not None or _has_picture(outcome.value):
                return outcome
            return Outcome(_as_text(outcome.value))
        except Exception as error:  # The model can cause it: `str` refuses a huge integer.
            return Outcome(error=error)

    def _result(self, call: ToolCall, outcome: Outcome) -> Message:
        """Return the tool's turn for a call. A result and an error are written as TRL does."""
        name = call["function"]["name"]
        if _has_picture(outcome.value):
            raise UserError(
                f"hyperparameters.agent: on {self._where}, the tool `{name}` returned a picture. "
                "Return text."
            )
        text = outcome.value if outcome.error is None else _error_text(outcome.error)
        result: Message = {"role": "tool", "name": name, "content": text}
        if "id" in call:
            result["tool_call_id"] = call["id"]
        return result


def close_all(partners: Iterable[Partner], seconds: float | None = None) -> None:
    """Close the partners side by side. Wait until they are closed, or at most `seconds`."""
    concurrent.futures.wait([partner.close() for partner in partners], seconds)


def _error_text(error: BaseException) -> str:
    try:
        message = str(error)
    except Exception:  # It may hold a value that `str` refuses.
        message = type(error).__name__
    return _as_text({"error": message})


def _what_happened(error: BaseException) -> str:
    if isinstance(error, TimeLimitError):
        return f"{error}. Raise `agent.timeout`"
    return f"raised {type(error).__name__}: {first_line(error).rstrip('.')}"


def _name_in(schema: Any) -> object:
    """Return the name in a row's description of a tool, which may lack OpenAI's wrapper."""
    described = schema.get("function", schema) if isinstance(schema, dict) else None
    return described.get("name") if isinstance(described, dict) else None


def _are_text_parts(value: object) -> bool:
    """Return whether the value is a list of parts such as `{"type": "text", "text": "Hi"}`."""
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(part, dict) and part.keys() == {"type", "text"} for part in value)


def _has_picture(value: object) -> bool:
    parts = value if isinstance(value, list) else []
    return any(isinstance(part, dict) and part.keys() == {"type", "image"} for part in parts)


def _as_text(value: Any) -> str:
    """Return a value as a turn's text. Half a character, which no tokenizer takes, becomes `?`."""
    text = "".join(str(part["text"]) for part in value) if _are_text_parts(value) else str(value)
    return text.encode(errors="replace").decode()
