"""Turns a name into a `StoredPath`, and re-exports the names of `interface` for other packages."""

import re
from pathlib import Path, PurePosixPath

from determined_llm.storage.disk import LocalPath
from determined_llm.storage.interface import UNFINISHED, StoredPath, copy_all, in_parallel
from determined_llm.storage.remote import RemotePath
from determined_llm.utils.errors import UserError

__all__ = ["UNFINISHED", "StoredPath", "copy_all", "in_parallel", "is_url", "path_of"]

_BUCKET_URL = re.compile(
    r"(?P<scheme>s3|gs|az)://(?P<bucket>[^/@:?*\[]+)(?:/(?P<inside>.*))?", re.DOTALL
)
_ANY_URL = re.compile(r"[A-Za-z][\w+]+://")
_QUERY = re.compile(r"\?[\w-]+=")
_LOGIN_OR_QUERY = re.compile(r"(?<=://).*@|\?.*")


def is_url(name: str) -> bool:
    """Return whether a name begins with any `scheme://`, also one that `path_of` would refuse."""
    return bool(_ANY_URL.match(name))


def path_of(name: str | Path | StoredPath) -> LocalPath | RemotePath:
    """Return the `StoredPath` that a name or a `Path` stands for. No storage is contacted.

    In a string, `~` is the home folder, and `s3://`, `gs://` and `az://` lead to object storage.
    Any other URL raises `UserError`, as does a URL with `..`, a login or a query.
    """
    if isinstance(name, RemotePath):
        return name
    if isinstance(name, Path):
        return LocalPath(name)
    text = str(name)
    return _parse_url(text) if is_url(text) else LocalPath(text).expanduser()


def _parse_url(url: str) -> RemotePath:
    found = _BUCKET_URL.fullmatch(url)
    if not found or ".." in url.split("/") or _QUERY.search(url):
        shown = _LOGIN_OR_QUERY.sub("", url)  # Either may hold a secret.
        raise UserError(
            f"Cannot use {shown}. Write s3://BUCKET/PATH, gs://BUCKET/PATH or az://CONTAINER/PATH, "
            "and keep credentials in the environment."
        )
    inside = (found["inside"] or "").lstrip("/")
    return RemotePath(found["scheme"], PurePosixPath(found["bucket"], inside))
