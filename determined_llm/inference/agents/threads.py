"""Calls the user's code in the background, with a time limit for each call.

Three kinds of threads take part. The *control loop* is an event loop that runs only our own
coroutines, so that no tool can keep a time limit from firing. The user's async functions share a
second event loop, since async clients are bound to the loop that first used them. The user's other
functions run on one thread for each episode, since objects such as SQLite's connections are bound
to the thread that made them.

All are daemon threads. Python cannot end a thread, so a call that hangs is left behind, and must
not keep the process from exiting.
"""

import asyncio
import concurrent.futures
import functools
import inspect
import os
import queue
import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class Outcome(NamedTuple):
    """What one call of the user's code returned or raised."""

    value: Any = None
    error: BaseException | None = None


class TimeLimitError(Exception):
    """A call of the user's code did not return within its time limit."""


def in_background(coroutine: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
    """Start one of our own coroutines on the control loop, and return its future."""
    return asyncio.run_coroutine_threadsafe(coroutine, _event_loop("control", os.getpid()))


class Caller:
    """Calls the user's code for one episode. Its methods must be awaited on the control loop.

    `timeout` is in seconds. `slots` is shared by all episodes, and bounds the calls that run at a
    time. A call's time begins once it has a slot.
    """

    def __init__(self, timeout: float, slots: asyncio.Semaphore) -> None:
        self._timeout = timeout
        self._slots = slots
        self._thread: _CallThread | None = None

    async def call(
        self, function: Callable[..., object], /, *args: object, **arguments: object
    ) -> Outcome:
        """Call a sync or async function. A time-out gives a `TimeLimitError` as the error."""
        bound = functools.partial(function, *args, **arguments)
        is_async = inspect.iscoroutinefunction(function)
        async with self._slots:
            try:
                async with asyncio.timeout(self._timeout):
                    # Calling an async function only makes its coroutine, which needs no thread.
                    outcome = _outcome_of(bound) if is_async else await self._on_thread(bound)
                    if inspect.isawaitable(outcome.value):
                        outcome = await _on_users_loop(outcome.value)
                    return outcome
            except TimeoutError:
                if not is_async:
                    self.leave_thread()
                return Outcome(error=TimeLimitError(f"timed out after {self._timeout:g} seconds"))

    async def settle(self, seconds: float) -> None:
        """Wait so long for a call that is still running on the thread, and then leave it behind."""
        if self._thread is None:
            return
        try:
            await asyncio.wait_for(self._on_thread(lambda: None), seconds)
        except TimeoutError:
            self.leave_thread()

    def leave_thread(self) -> None:
        """Let the episode's thread end once it is free. A later call gets a new thread."""
        if self._thread is not None:
            self._thread.stop()
            self._thread = None

    def _on_thread(self, function: Callable[[], object]) -> Awaitable[Outcome]:
        if self._thread is None:
            self._thread = _CallThread()
        return asyncio.wrap_future(self._thread.submit(functools.partial(_outcome_of, function)))


def _outcome_of(function: Callable[[], object]) -> Outcome:
    try:
        return Outcome(function())
    except BaseException as error:  # `sys.exit` too, as argparse calls it on a bad argument.
        return Outcome(error=error)


def _on_users_loop(awaitable: Awaitable[object]) -> Awaitable[Outcome]:
    async def outcome() -> Outcome:
        try:
            return Outcome(await awaitable)
        except BaseException as error:  # `SystemExit` would otherwise stop the event loop.
            return Outcome(error=error)

    loop = _event_loop("tools", os.getpid())
    return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(outcome(), loop))


class _CallThread:
    """A daemon thread that runs the functions submitted to it, in order."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        threading.Thread(target=self._work, name="detllm-tool", daemon=True).start()

    def submit(self, function: Callable[[], T]) -> concurrent.futures.Future[T]:
        future: concurrent.futures.Future[T] = concurrent.futures.Future()

        def run() -> None:
            if not future.set_running_or_notify_cancel():
                return
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)

        self._queue.put(run)
        return future

    def stop(self) -> None:
        self._queue.put(None)

    def _work(self) -> None:
        while run := self._queue.get():
            run()


class _DaemonExecutor(concurrent.futures.ThreadPoolExecutor):
    """Serves `asyncio.to_thread` in async tools. Python would join the usual threads at exit."""

    def submit(
        self, function: Callable[..., T], /, *args: Any, **kwargs: Any
    ) -> concurrent.futures.Future[T]:
        thread = _CallThread()
        future = thread.submit(functools.partial(function, *args, **kwargs))
        thread.stop()
        return future


@functools.cache
def _event_loop(name: str, process: int) -> asyncio.AbstractEventLoop:
    """Return the running event loop of this name. A forked `process` needs loops of its own."""
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_DaemonExecutor())
    threading.Thread(target=loop.run_forever, name=f"detllm-{name}", daemon=True).start()
    return loop
