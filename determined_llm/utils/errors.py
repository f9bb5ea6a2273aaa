"""The one error that means "the user can fix this"."""

import difflib
from collections.abc import Iterable, Sequence

# The recipes' log policy matches this text, to tell Determined not to retry.
REFUSAL_PREFIX = "detllm: error:"
EXIT_USER_ERROR = 2
_NEXT_PROBLEM = "\n  - "


class UserError(ValueError):
    """A setting, file or row that cannot be used. The message names it and a remedy."""

    status = EXIT_USER_ERROR

    @property
    def problems(self) -> list[str]:
        first, *others = str(self).split(_NEXT_PROBLEM)
        return others or [first]


class Outage(UserError):
    """Storage or a server failed. Unlike a mistake, that may pass, so a cluster tries again."""


class Damage(UserError):
    """A stored file is not as it was written. The job is not at fault, and no retry helps."""


class Stopped(UserError):
    """A pipeline did not reach its end, since a stage failed or did not meet its `require`."""

    status = 1


def raise_problems(problems: Sequence[str]) -> None:
    """Raise all the problems as one error, if there are any."""
    if len(problems) == 1:
        raise UserError(problems[0])
    if problems:
        raise UserError(_NEXT_PROBLEM.join([f"{len(problems)} problems:", *problems]))


def near_match(word: str, choices: Iterable[str]) -> str:
    """A sentence that suggests the closest choice, or nothing."""
    matches = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean `{matches[0]}`?" if matches else ""


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def chain_of(error: BaseException) -> list[BaseException]:
    """The error, and those that led to it."""
    chain = [error]
    for link in chain:  # It grows. `raise ... from None` hides a context, but keeps it.
        chain += [e for e in (link.__cause__, link.__context__) if e and e not in chain]
    return chain


def is_out_of_memory(error: BaseException) -> bool:
    phrases = ("out of memory", "can't allocate memory")
    return isinstance(error, MemoryError) or any(phrase in str(error) for phrase in phrases)
