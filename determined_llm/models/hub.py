"""Looks up a model's commits on the Hugging Face Hub, and explains download failures.

An `Outage` is an error for a temporary failure of a service, after which a retry may succeed.
"""

import contextlib
import re
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from determined_llm.utils import outages
from determined_llm.utils.console import log
from determined_llm.utils.errors import Outage, UserError, first_line

if TYPE_CHECKING:
    from httpx2 import Response

_FILE_URL = re.compile(r"/(?P<name>.+?)/resolve/(?P<revision>[^/]+)/(?P<file>.+)")


def find_commit(name: str, file: str, revision: str | None, recorded: str | None) -> str | None:
    """Return the commit to read from the Hub repository `name`, and download `file` from it.

    `recorded` is the commit that an earlier run was trained on, if any. It is returned if it is
    still available. Otherwise the result is the commit that `revision` resolves to, or None if
    transformers returns no path for the file.
    """
    from transformers.utils import cached_file

    if recorded:
        try:
            cached_file(name, file, revision=recorded)
            return recorded
        except OSError as error:
            if outages.find_outage(error):
                raise
            log.warning("Commit %s of %s, which was trained on, cannot be had.", recorded, name)
    path = cached_file(name, file, revision=revision)
    return Path(path).parent.name if path else None


def list_cached_commits(name: str) -> list[str]:
    """Return the commits of a Hub model that this machine's Hugging Face cache holds."""
    from huggingface_hub.constants import HF_HUB_CACHE

    snapshots = Path(HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots")
    return [path.name for path in snapshots.glob("*")]


def list_commits(name: str, revision: str | None) -> list[str]:
    """Ask the Hub for a model's commits up to `revision`. An unknown model has none."""
    from huggingface_hub import list_repo_commits

    try:
        commits = outages.retry(lambda: list_repo_commits(name, revision=revision))
    except Exception as error:  # huggingface_hub's and httpx's errors share no base class.
        if outages.find_outage(error):
            problem = f"Cannot list the commits of {name}: {first_line(error)}"
            raise outages.explain(error, problem) from None
        return []
    return [commit.commit_id for commit in commits]


@contextlib.contextmanager
def raising_if_hub_busy() -> Iterator[None]:
    """Raise `Outage` at the end of this block if the Hub was too busy to send an uncached file.

    transformers treats such a file as nonexistent, and would silently load a model without its chat
    template or its EOS tokens. It offers no hook for this case, so the responses of its HTTP client
    are watched instead.
    """
    from huggingface_hub import constants, get_session, try_to_load_from_cache

    statuses: dict[str, int] = {}

    def note(response: "Response") -> None:
        statuses[str(response.url).removeprefix(constants.ENDPOINT)] = response.status_code

    hooks = get_session().event_hooks["response"]
    hooks.append(note)
    try:
        yield
    finally:
        hooks.remove(note)
        for url, status in statuses.items():
            asked = _FILE_URL.fullmatch(url)
            if not asked or status not in outages.BUSY_STATUSES:
                continue
            name, revision, file = map(urllib.parse.unquote, asked.groups())
            if try_to_load_from_cache(name, file, revision=revision) is None:
                raise Outage(
                    f"Cannot load {file} of {name}, as the Hub is busy or away (status {status}). "
                    "Run again once it is back."
                )


@contextlib.contextmanager
def explaining_load_errors(what: str, name: str) -> Iterator[None]:
    """Turn a library's failure in this block into a `UserError` or an `Outage` with a remedy.

    The message begins "Cannot load the WHAT of NAME", where `what` is a part such as "tokenizer".
    """
    try:
        with raising_if_hub_busy():
            yield
    except (OSError, ValueError) as error:
        if isinstance(error, UserError):
            raise
        remedy = "Check the name. A private or gated model needs the HF_TOKEN variable."
        if what == "architecture":
            remedy = "Check `model.config` and `model.attention`."
        if "trust_remote_code" in str(error):
            remedy = "If you trust its code, set `model.trust_remote_code: true`."
        problem = f"Cannot load the {what} of {name}: {first_line(error)}"
        raise outages.explain(error, problem, remedy) from None
