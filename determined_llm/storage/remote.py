"""The `StoredPath` of a file or folder in object storage: S3, GCS or Azure, through Arrow."""

import contextlib
import dataclasses
import glob
import io
import os
import re
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, Literal

import xxhash

from determined_llm.storage import buckets, files, locks
from determined_llm.storage.interface import UNFINISHED, StoredPath, copy_all
from determined_llm.utils import outages
from determined_llm.utils.errors import Outage, UserError, on_one_line

if TYPE_CHECKING:
    from pyarrow.fs import FileInfo, FileSystem

_REFUSED = re.compile(
    "ACCESS_DENIED|NO_SUCH_BUCKET|INVALID_ACCESS_KEY|SIGNATURE_DOES_NOT_MATCH|PERMISSION_DENIED|"
    "UNAUTHENTICATED|Auth(oriz|entic)ation(Fail|Permission)|ContainerNotFound"
)
"""Matches the errors by which a server rejects a name or a login, so that retrying is useless."""
_SAS_TOKEN = re.compile(r"\?\S*sig=\S*")
_READ_BYTES = 2**22
_UPLOAD_WINDOW_BYTES = 30 * 2**20
"""One upload has at most this many bytes under way: three parts of an S3 multipart upload."""


@dataclasses.dataclass(frozen=True, order=True)
class RemotePath(StoredPath):
    """A path such as `s3://bucket/rows.jsonl`. Any process of a job may call any method."""

    scheme: str
    """The kind of storage: `s3`, `gs` or `az`."""
    key: PurePosixPath
    """The path after `://`, which begins with the bucket."""
    listed_size: int | None = dataclasses.field(default=None, compare=False)
    """The file's size if the path came from `files()`. It saves `size()` a request."""

    def __str__(self) -> str:
        return f"{self.scheme}://{self.key}"

    def __truediv__(self, name: str) -> "RemotePath":
        return RemotePath(self.scheme, self.key / name)

    @property
    def name(self) -> str:
        """The last part of the key, as in `rows.jsonl.gz`."""
        return self.key.name

    @property
    def stem(self) -> str:
        """The name without its last suffix, as in `rows.jsonl`."""
        return self.key.stem

    @property
    def suffix(self) -> str:
        """The last suffix of the name, as in `.gz`."""
        return self.key.suffix

    @property
    def on_disk(self) -> None:
        """Always None, which tells callers that there is no local `Path` for this object."""
        return None

    @contextlib.contextmanager
    def connected(self, has_begun: bool = False) -> Iterator["FileSystem"]:
        """Yield the bucket's Arrow client, and turn its errors into `UserError` or `Outage`.

        Nothing is retried here, since the clients have retried by the time that they raise. A wrong
        name or login raises `UserError`, and any other failure raises `Outage`. Pass
        `has_begun=True` once an upload has started: the name and credentials were accepted, so
        every failure is then an `Outage`.
        """
        from pyarrow import ArrowException

        try:
            yield buckets.client(self.scheme, self.key.parts[0])
        except (OSError, ArrowException) as error:  # GCS's status 400 is an `ArrowInvalid`.
            reason = _SAS_TOKEN.sub("", on_one_line(error))
            problem = f"Cannot use {self}: {reason:.300}."
            is_refused = isinstance(error, FileNotFoundError) or _REFUSED.search(reason)
            if is_refused and not has_begun:
                raise UserError(f"{problem} Check the name and the credentials.") from None
            raise Outage(
                f"{problem} What it holds is unharmed. Check its address, space and access, and "
                "run again."
            ) from None

    def _info(self) -> "FileInfo":
        with self.connected() as client:
            return client.get_file_info(str(self.key))

    def is_file(self) -> bool:
        """Ask the storage service whether a file has exactly this key."""
        return bool(self._info().is_file)

    def is_dir(self) -> bool:
        """Ask the storage service whether this path is a folder or a bucket."""
        return bool(self._info().type.name == "Directory")

    def exists(self) -> bool:
        """Return whether this is a file, or a folder with at least one file below it."""
        return self.is_file() or bool(self.files())

    def lacks_bucket(self) -> bool:
        """Return True if the service says that the bucket does not exist, and False on an error."""
        bucket = RemotePath(self.scheme, PurePosixPath(self.key.parts[0]))
        # Ignore a refusal, since the credentials may cover only one folder of the bucket.
        with contextlib.suppress(UserError):
            return not bucket.is_dir()
        return False

    def size(self) -> int:
        """Return the file's size in bytes, from `listed_size` or else from the service."""
        return int(self._info().size) if self.listed_size is None else self.listed_size

    def modified_at(self) -> float:
        """Return when the service last stored the file, in seconds since 1970."""
        return float(self._info().mtime_ns / 1e9)

    def version(self) -> list[object]:
        """Return `[size, tag]`, by which callers detect a changed file without downloading it.

        The tag is the file's MD5 hash, or else its ETag, or else its modification time.
        """
        with self.connected() as client, client.open_input_file(str(self.key)) as stream:
            size = stream.size()
            metadata = {name.lower(): value for name, value in stream.metadata().items()}
        tag = metadata.get("md5hash") or metadata.get("etag")
        return [size, tag.decode() if tag else self._info().mtime_ns]

    def is_intact(self, checksum: str) -> bool:
        """Return whether the file exists. `checksum` is ignored, to avoid a download."""
        return self.is_file()

    def files(self, recursive: bool = True) -> dict[str, "RemotePath"]:
        """List the files below this folder, as a sorted dict from relative path to `RemotePath`.

        A missing folder gives an empty dict. Without `recursive`, subfolders are left out.
        """
        from pyarrow.fs import FileSelector

        selector = FileSelector(str(self.key), allow_not_found=True, recursive=recursive)
        with self.connected() as client:
            found = [info for info in client.get_file_info(selector) if info.is_file]
        paths = [RemotePath(self.scheme, PurePosixPath(info.path), info.size) for info in found]
        return {str(path.key.relative_to(self.key)): path for path in sorted(paths)}

    def split_at_pattern(self) -> tuple["RemotePath", str]:
        """Split a glob into the folder before its first wildcard, and the remaining pattern.

        Example: `s3://b/day-*/*.csv` gives `s3://b` and `day-*/*.csv`. A path without a wildcard
        gives itself and an empty string.
        """
        parts = self.key.parts
        for index, part in enumerate(parts):
            if glob.has_magic(part):
                folder = RemotePath(self.scheme, PurePosixPath(*parts[:index]))
                return folder, "/".join(parts[index:])
        return self, ""

    def open(self, mode: Literal["rb"] = "rb") -> io.BufferedReader:
        """Open the file as a seekable binary stream, which downloads byte ranges on demand."""
        assert mode == "rb"
        return io.BufferedReader(_RangeReader(self), _READ_BYTES)

    def read_text(self, encoding: str) -> str:
        """Download the whole file into memory, and decode it. It is not decompressed."""
        with (
            self.connected() as client,
            client.open_input_stream(str(self.key), compression=None) as stream,
        ):
            return str(stream.read().decode(encoding))

    @contextlib.contextmanager
    def reading(self) -> Iterator[Path]:
        """Download this file or folder, yield the local copy, and delete the copy afterwards.

        If nothing is stored at this path, the yielded path does not exist.
        """
        with tempfile.TemporaryDirectory() as scratch:
            copy = Path(scratch, self.name)
            if self.is_file():
                self.copy_to(copy)
            else:
                copy_all(self.files(), copy)
            yield copy

    def copy_to(self, target: Path) -> None:
        """Download this file. It appears at `target` whole, or not at all."""
        with self.connected() as client:
            size = client.get_file_info(str(self.key)).size
            stream = client.open_input_stream(str(self.key), compression=None)

        def read_chunk() -> bytes:
            # Wrap only the read, so that a full local disk is not reported as a failure of the
            # bucket.
            with self.connected():
                return bytes(stream.read(4 * _READ_BYTES))

        with stream, files.building_file(target) as partial:
            with partial.open("wb") as copy:
                copy.writelines(iter(read_chunk, b""))
            self._check_size(partial.stat().st_size, size)

    @contextlib.contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield a temporary local path to write to, and upload that file if the block succeeds."""
        with tempfile.TemporaryDirectory() as scratch, outages.writing_to(Path(scratch)):
            local_file = Path(scratch, self.name)
            yield local_file
            self.upload(local_file)

    def writing_alone(self) -> AbstractContextManager[None]:
        """Return a context that locks this output, or raises `UserError` if it is locked.

        Object storage has no locks, so a local temporary file is locked instead. That excludes only
        this user's other processes on this machine.
        """
        address = f"{buckets.server_of(self.scheme)} {self}"
        digest = xxhash.xxh3_64_hexdigest(address.encode())
        stand_in = Path(tempfile.gettempdir(), f"detllm-{os.getuid()}-{digest}")
        return locks.writing_alone(stand_in, shown=self)

    def upload(self, source: Path) -> None:
        """Store the local file `source` at this path. Readers see it whole, or not at all."""
        if self.scheme != "az":
            self.upload_in_place(source)
            return
        # Upload under a hidden name, and then copy. On Azure an upload begins by writing an empty
        # file, and shows each part as it arrives.
        hidden = RemotePath(self.scheme, self.key.with_name(f".partial-{uuid.uuid4().hex}"))
        try:
            hidden.upload_in_place(source)
            with self.connected(has_begun=True) as client:
                client.copy_file(str(hidden.key), str(self.key))
            self._check_size(self._info().size, source.stat().st_size)
        finally:
            with contextlib.suppress(UserError):
                hidden.unlink()

    def upload_in_place(self, source: Path) -> None:
        """Upload `source` straight to this path, in bounded memory, and check the stored size.

        On Azure, readers see the file grow. Arrow's `copy_files` is not used, because it would drop
        the error of closing, which is what completes an upload.
        """
        size = source.stat().st_size
        earlier_size = self._info().size
        with source.open("rb") as content:
            with self.connected() as client:
                stream = client.open_output_stream(str(self.key), compression=None)
            try:
                with self.connected(has_begun=True), stream:
                    while window := content.read(_UPLOAD_WINDOW_BYTES):
                        stream.write(window)
                        stream.flush()  # Else Arrow queues the whole file in memory.
                self._check_size(self._info().size, size)
            except BaseException:
                # Delete a truncated file. Arrow cannot abort an upload, so closing the stream may
                # have stored the start of the file.
                with contextlib.suppress(UserError):
                    if self._info().size not in (None, earlier_size, size):
                        self.unlink()
                raise

    def _check_size(self, arrived: int | None, expected: int) -> None:
        if arrived != expected:
            raise Outage(
                f"Cannot use {self}: {arrived or 0:,} of its {expected:,} bytes arrived. Run again."
            )

    def unlink(self) -> None:
        """Delete the file. A file that is already missing is not an error."""
        with self.connected() as client, contextlib.suppress(FileNotFoundError):
            client.delete_file(str(self.key))

    def remove_folder(self) -> None:
        """Delete this folder and all files below it, if it exists."""
        with self.connected() as client, contextlib.suppress(FileNotFoundError):
            client.delete_dir(str(self.key))

    def work_folder(self, purpose: str) -> "RemotePath":
        """Return this folder itself as the place for unfinished files, and ignore `purpose`.

        Object storage cannot rename a folder. Writers therefore fill it in place, between
        `mark_unfinished` and `publish_as`.
        """
        return self

    def mark_unfinished(self, **about: object) -> None:
        """Write `about` as JSON to the marker file `UNFINISHED`, so readers refuse the folder."""
        note = "This result is not whole yet. Running its job again completes it."
        with (self / UNFINISHED).writing() as mark:
            files.write_json(mark, {"note": note, **about})

    def publish_as(self, target: StoredPath) -> None:
        """Delete the marker file `UNFINISHED`, so that readers accept this folder.

        The writer calls it once all files are stored. `target` must be this same path.
        """
        assert target == self, "In object storage, a folder is its own work folder."
        (self / UNFINISHED).unlink()


class _RangeReader(io.RawIOBase):
    """Reads byte ranges of a remote file on demand.

    Read errors become `UserError` or `Outage`, so that callers do not mistake a failure of the
    storage for a malformed file.
    """

    def __init__(self, path: RemotePath) -> None:
        self._path = path
        with path.connected() as client:
            self._stream = client.open_input_file(str(path.key))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return int(self._stream.seek(offset, whence))

    def readinto(self, buffer: Any) -> int:
        with self._path.connected():
            return int(self._stream.readinto(buffer))
