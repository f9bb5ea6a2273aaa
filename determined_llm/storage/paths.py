"""Files and folders in object storage, with as much of `Path` as the rest needs."""

import concurrent.futures
import contextlib
import dataclasses
import io
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, TypeVar

import xxhash

from determined_llm.storage import buckets, files, locks
from determined_llm.utils import disks
from determined_llm.utils.errors import Outage, UserError

if TYPE_CHECKING:
    from pyarrow.fs import FileInfo, FileSystem

S = TypeVar("S")
T = TypeVar("T")

_URL = re.compile(r"(s3|gs|az)://([^/@:?*\[]+)(?:/(.*))?", re.DOTALL)
_ANY_URL = re.compile(r"[A-Za-z][\w+]+://")
_REFUSED = re.compile(
    "ACCESS_DENIED|NO_SUCH_BUCKET|INVALID_ACCESS_KEY|SIGNATURE_DOES_NOT_MATCH|PERMISSION_DENIED|"
    "UNAUTHENTICATED|Auth(oriz|entic)ation(Fail|Permission)|ContainerNotFound"
)
UNFINISHED = "detllm_unfinished"
"""The file that marks a folder in object storage until all its other files are there."""
_READ_BYTES = 2**22
_AT_ONCE = 16
_UPLOAD_WINDOW_BYTES = 30 * 2**20
"""What one upload has under way at most: three of S3's parts."""


def is_url(name: str) -> bool:
    return bool(_ANY_URL.match(name))


@dataclasses.dataclass(frozen=True, order=True)
class RemotePath:
    scheme: str
    key: PurePosixPath
    """It begins with the bucket."""
    listed_size: int | None = dataclasses.field(default=None, compare=False)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.key}"

    def __truediv__(self, name: str) -> "RemotePath":
        return RemotePath(self.scheme, self.key / name)

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def stem(self) -> str:
        return self.key.stem

    @property
    def suffix(self) -> str:
        return self.key.suffix

    @contextlib.contextmanager
    def connected(self, has_begun: bool = False) -> Iterator["FileSystem"]:
        """The clients have retried by the time that they raise.

        Once an upload `has_begun`, its name and credentials were right, so a failure is an outage.
        """
        from pyarrow import ArrowException

        try:
            yield buckets.client(self.scheme, self.key.parts[0])
        except (OSError, ArrowException) as error:  # GCS's status 400 is an `ArrowInvalid`.
            reason = re.sub(r"\?\S*sig=\S*", "", " ".join(str(error).split()))  # A SAS token.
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
        return bool(self._info().is_file)

    def is_dir(self) -> bool:
        return bool(self._info().type.name == "Directory")

    def lacks_bucket(self) -> bool:
        with contextlib.suppress(UserError):  # A login may serve one folder of it alone.
            return not RemotePath(self.scheme, PurePosixPath(self.key.parts[0])).is_dir()
        return False

    def size(self) -> int:
        return int(self._info().size) if self.listed_size is None else self.listed_size

    def modified_at(self) -> float:
        return float(self._info().mtime_ns / 1e9)

    def version(self) -> list[object]:
        """What changes whenever the content does, found without reading it."""
        with self.connected() as client, client.open_input_file(str(self.key)) as stream:
            size, metadata = stream.size(), {k.lower(): v for k, v in stream.metadata().items()}
        tag = metadata.get("md5hash") or metadata.get("etag")
        return [size, tag.decode() if tag else self._info().mtime_ns]

    def files(self, recursive: bool = True) -> dict[str, "RemotePath"]:
        """Those below this folder, by relative path. There are none if it does not exist."""
        from pyarrow.fs import FileSelector

        selector = FileSelector(str(self.key), allow_not_found=True, recursive=recursive)
        with self.connected() as client:
            found = [info for info in client.get_file_info(selector) if info.is_file]
        paths = sorted(RemotePath(self.scheme, PurePosixPath(i.path), i.size) for i in found)
        return {str(path.key.relative_to(self.key)): path for path in paths}

    def open(self, mode: str = "rb") -> io.BufferedReader:
        assert mode == "rb"
        return io.BufferedReader(_Ranges(self), _READ_BYTES)

    def read_text(self, encoding: str) -> str:
        with self.connected() as client, client.open_input_stream(str(self.key), None) as stream:
            return str(stream.read().decode(encoding))

    def download(self, target: Path) -> None:
        """The file appears whole, or not at all."""
        with self.connected() as client:
            size = client.get_file_info(str(self.key)).size
            stream = client.open_input_stream(str(self.key), compression=None)

        def read() -> bytes:
            with self.connected():  # Around the read alone, so that a full disk is told as one.
                return bytes(stream.read(4 * _READ_BYTES))

        with stream, files.building_file(target) as partial:
            with partial.open("wb") as copy:
                copy.writelines(iter(read, b""))
            self._check_size(partial.stat().st_size, size)

    def upload(self, source: Path) -> None:
        """When this returns the file is stored, with the right size."""
        if self.scheme != "az":
            return self.upload_in_place(source)
        # There an upload begins by writing an empty file, and shows each part as it arrives.
        first = RemotePath(self.scheme, self.key.with_name(f".partial-{uuid.uuid4().hex}"))
        try:
            first.upload_in_place(source)
            with self.connected(has_begun=True) as client:
                client.copy_file(str(first.key), str(self.key))
            self._check_size(self._info().size, source.stat().st_size)
        finally:
            with contextlib.suppress(UserError):
                first.unlink()

    def upload_in_place(self, source: Path) -> None:
        """Arrow's `copy_files` would drop the error of closing, which completes an upload."""
        size, earlier_size = source.stat().st_size, self._info().size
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
                # Arrow cannot abort an upload, so closing may have stored the start of the file.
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
        with self.connected() as client, contextlib.suppress(FileNotFoundError):
            client.delete_file(str(self.key))

    def remove_folder(self) -> None:
        with self.connected() as client, contextlib.suppress(FileNotFoundError):
            client.delete_dir(str(self.key))


class _Ranges(io.RawIOBase):
    """Reads on demand, and tells a failure of the storage from a fault in the file."""

    def __init__(self, path: RemotePath) -> None:
        self.connected = path.connected
        with self.connected() as client:
            self._stream = client.open_input_file(str(path.key))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return int(self._stream.seek(offset, whence))

    def readinto(self, buffer: Any) -> int:
        with self.connected():
            return int(self._stream.readinto(buffer))


AnyPath = Path | RemotePath


def path_of(name: str) -> AnyPath:
    if not is_url(name):
        return Path(name).expanduser()
    found = _URL.fullmatch(name)
    if not found or ".." in name.split("/") or re.search(r"\?[\w-]+=", name):
        shown = re.sub(r"(?<=://).*@|\?.*", "", name)  # Without any login.
        raise UserError(
            f"Cannot use {shown}. Write s3://BUCKET/PATH, gs://BUCKET/PATH or az://CONTAINER/PATH, "
            "and keep credentials in the environment."
        )
    return RemotePath(found[1], PurePosixPath(found[2], (found[3] or "").lstrip("/")))


def size_of(path: AnyPath) -> int:
    return path.stat().st_size if isinstance(path, Path) else path.size()


def modified_at(path: AnyPath) -> float:
    return path.stat().st_mtime if isinstance(path, Path) else path.modified_at()


def names_in(folder: AnyPath) -> list[str]:
    """The relative paths of all the files below it."""
    return list(files.file_sizes(folder) if isinstance(folder, Path) else folder.files())


def remove_folder(folder: AnyPath) -> None:
    if isinstance(folder, Path):
        files.remove_folder(folder)
    else:
        folder.remove_folder()


@contextlib.contextmanager
def writing(target: AnyPath) -> Iterator[Path]:
    """Fill this local file. It appears as `target` whole, or not at all."""
    if isinstance(target, Path):
        with files.building_file(target) as path:
            yield path
        return
    with tempfile.TemporaryDirectory() as scratch, disks.writing_to(Path(scratch)):
        yield Path(scratch, target.name)
        target.upload(Path(scratch, target.name))


def writing_alone(target: AnyPath) -> contextlib.AbstractContextManager[None]:
    """Lock an output. Object storage has no locks, so there it binds this machine alone."""
    if isinstance(target, Path):
        return locks.writing_alone(target.resolve(), target)
    name = xxhash.xxh3_64_hexdigest(f"{buckets.server_of(target.scheme)} {target}".encode())
    return locks.writing_alone(Path(tempfile.gettempdir(), f"detllm-{os.getuid()}-{name}"), target)


@contextlib.contextmanager
def reading(source: AnyPath) -> Iterator[Path]:
    """A local file or folder with its content. It does not exist if the source does not."""
    if isinstance(source, Path):
        yield source
        return
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, source.name)
        if source.is_file():
            source.download(copy)
        else:
            download_all(source.files(), copy)
        yield copy


def link_or_copy(source: AnyPath, target: Path) -> None:
    if isinstance(source, RemotePath):
        return source.download(target)
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        target.hardlink_to(source)
    except OSError:  # It lies on another disk.
        shutil.copyfile(source, target)


def mark_unfinished(folder: RemotePath, **about: object) -> None:
    note = "This result is not whole yet. Running its job again completes it."
    with writing(folder / UNFINISHED) as mark:
        files.write_json(mark, {"note": note, **about})


def refuse_unfinished(folder: AnyPath) -> None:
    if (folder / UNFINISHED).is_file():
        raise UserError(f"{folder} is not whole yet. Wait for its job, or run that job again.")


def download_all(named: dict[str, RemotePath], folder: Path) -> None:
    if strays := [name for name in named if ".." in name.split("/")]:
        raise UserError(f"{named[strays[0]]} would lie outside its folder. Remove it.")
    in_parallel(lambda name: named[name].download(folder / name), named)


def in_parallel(call: Callable[[S], T], items: Iterable[S], at_once: int = _AT_ONCE) -> list[T]:
    """For requests, each of which mostly waits."""
    with concurrent.futures.ThreadPoolExecutor(at_once) as threads:
        return list(threads.map(call, items))
