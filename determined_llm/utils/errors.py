"""`UserError`, which is shown as a message with no traceback, and helpers for wording one."""

import difflib
from collections.abc import Iterable, Sequence

REFUSAL_PREFIX = "detllm: error:"
"""The start of a log line that reports a user's mistake. The `log_policies` of the shipped
experiment files match this text, to tell Determined not to restart the trial."""
EXIT_USER_ERROR = 2
_NEXT_PROBLEM = "\n  - "


class UserError(ValueError):
    """A setting, file or data row cannot be used. The message names the cause and a remedy."""

    status = EXIT_USER_ERROR
    """The command exits with this status."""

    @property
    def problems(self) -> list[str]:
        """The messages that `raise_problems` joined into this error, or else its one message."""
        heading, *listed = str(self).split(_NEXT_PROBLEM)
        return listed or [heading]


class Outage(UserError):
    """Storage or a server failed. The failure may be temporary, so a cluster restarts the trial."""


class Damage(UserError):
    """A stored file is not as it was written. The job is not at fault, and no retry helps."""


class Stopped(UserError):
    """A pipeline ended early, since a stage failed or missed a metric bound (`require`)."""

    status = 1


def raise_problems(problems: Sequence[str]) -> None:
    """Raise all the problems as one `UserError`, if there are any."""
    if len(problems) == 1:
        raise UserError(problems[0])
    if problems:
        raise UserError(_NEXT_PROBLEM.join([f"{len(problems)} problems:", *problems]))


def near_match(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean `CHOICE`?" for the choice closest to `word`, or "" if none is close."""
    matches = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean `{matches[0]}`?" if matches else ""


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, or its class's name if it has no message."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def on_one_line(error: BaseException) -> str:
    """Return an error's whole message, with one space for each run of spaces and line breaks."""
    return " ".join(str(error).split())


def chain_of(error: BaseException) -> list[BaseException]:
    """Return the error and then the errors that led to it, the nearest first.

    A context that `raise ... from None` hides is included.
    """
    chain = [error]
    for link in chain:  # The list grows as the loop runs.
        for earlier in (link.__cause__, link.__context__):
            if earlier and earlier not in chain:
                chain.append(earlier)
    return chain


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether the error says that the host or a GPU ran out of memory."""
    phrases = ("out of memory", "can't allocate memory")
    return isinstance(error, MemoryError) or any(phrase in str(error) for phrase in phrases)
