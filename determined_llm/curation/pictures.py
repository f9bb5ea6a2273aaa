"""Rewrites the paths of a row's pictures, so that they hold in the file that keeps the row."""

import base64
import os
from collections.abc import Collection
from pathlib import Path

from determined_llm.data.pictures import written
from determined_llm.data.reading.rows import Row, normal_name
from determined_llm.runtime.launch import cluster_info
from determined_llm.storage.paths import is_url


def moved_picture(value: str | bytes, rows_file: str | None, folder: Path | None) -> str | bytes:
    """Return a picture's value, from a row of `rows_file`, for a file in another folder.

    A relative path stays relative if `folder` is given, and otherwise becomes absolute. On a
    cluster, a picture that was uploaded with the job is put into the row, since its file is gone
    once the job ends.
    """
    if isinstance(value, bytes) or written.is_inline(value) or is_url(value):
        return value
    address = written.address_of(value, rows_file)
    if is_url(address) or value.startswith(("/", "~/", "file://")):
        return address if is_url(address) else value
    # The file's own name is not resolved, as it may be a link into a cache that can change.
    path = Path(address).parent.resolve() / Path(address).name
    if cluster_info():
        is_uploaded = path.is_relative_to(Path.cwd()) and path.is_file()
        return _as_data_url(path) if is_uploaded else str(path)
    return os.path.relpath(path, folder.resolve()) if folder else str(path)


def moved_spare_pictures(row: Row, used: Collection[str], folder: Path | None) -> dict[str, str]:
    """Return the moved paths of the pictures in columns that this job ignores, and a later may not.

    `used` has the `normal_name` of each column that may have a role. Only a name whose file exists
    is moved, and it stays a name.
    """
    moved = {}
    for name, cell in row.fields.items():
        is_spare = normal_name(name) not in used and written.has_picture_ending(cell)
        if is_spare and written.is_file(cell, row.file):
            value = moved_picture(cell.strip(), row.file, folder)
            if not written.is_inline(value):
                moved[name] = str(value)
    return moved


def _as_data_url(path: Path) -> str:
    return f"data:;base64,{base64.b64encode(path.read_bytes()).decode()}"
