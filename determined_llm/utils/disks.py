"""Recognises a disk that is full or read-only, in the error of whichever library met it."""

import contextlib
import contextvars
import re
import traceback
from collections.abc import Iterator
from pathlib import Path

from determined_llm.utils.errors import UserError, chain_of

# By their text, since safetensors, tokenizers, pyarrow and torch.save give no error number.
_SIGNS = {
    "the disk is full": "No space left on device",
    "the disk is full, as your quota is used up": "Dis[ck] quota exceeded",
    "the disk is full, or allows no file so large": (
        r"File too large|file write failed|unexpected pos \d+ vs|\d+ requested and \d+ written"
    ),
    "the disk is read-only": "Read-only file system",
    "the disk is full or read-only": "No usable temporary directory",
}
_NOTE = "It happened while writing "
_HUB_DOWNLOADS = "huggingface_hub.file_download"
_place_being_written = contextvars.ContextVar("place", default="the output or a temporary file")
_WORKING_NAME = re.compile(r"(?<![^/])\.([^/]+)\.(partial|shards|lock)(?![^/])")


@contextlib.contextmanager
def writing_to(place: Path) -> Iterator[None]:
    """Note the place on an error that leaves this block, since a failed write does not name it."""
    token = _place_being_written.set(str(place))  # For an error that is explained inside it.
    try:
        yield
    except Exception as error:
        error.add_note(f"{_NOTE}{place}")
        raise
    finally:
        _place_being_written.reset(token)


def describe_failure(error: BaseException) -> str | None:
    """Name the cause, the place and a remedy, if a disk caused this error or one that led to it."""
    chain = chain_of(error)
    for link in reversed(chain):  # The first failure may have caused the others.
        if isinstance(link, UserError):  # It may quote a user's row.
            continue
        for cause, sign in _SIGNS.items():
            if re.search(sign, str(link)):
                remedy = (
                    "Make it writable" if cause == "the disk is read-only" else "Free some space"
                )
                return (
                    f"Cannot write to {_find_place(link, chain)}: {cause}. What was stored before "
                    f"is unharmed. {remedy}, or use another place, and run again."
                )
    return None


def describe_denial(error: BaseException) -> str | None:
    """As `describe_failure`, for a file or folder that this user may not use."""
    chain = chain_of(error)
    for link in chain:
        if isinstance(link, PermissionError) and link.filename:
            return (
                f"Cannot use {_find_place(link, chain)}: {link.strerror}. Check its permissions, "
                "or use another place, and run again."
            )
    return None


def _find_place(failure: BaseException, chain: list[BaseException]) -> str:
    named = getattr(failure, "filename2", None) or getattr(failure, "filename", None)
    notes = [note for link in reversed(chain) for note in getattr(link, "__notes__", ())]
    noted = [note.removeprefix(_NOTE) for note in notes if note.startswith(_NOTE)]
    frames = (frame for frame, _ in traceback.walk_tb(failure.__traceback__))
    if isinstance(named, str | Path) and not Path(named).name.startswith(".partial-"):
        place = str(named)
    elif any(frame.f_globals.get("__name__") == _HUB_DOWNLOADS for frame in frames):
        from huggingface_hub import constants

        place = constants.HF_HUB_CACHE
    else:
        place = noted[0] if noted else _place_being_written.get()
    return _WORKING_NAME.sub(r"\1", place)
