"""What `detllm init` does for data with pictures: it finds them, and picks a model that reads them.

`job` is the raw `hyperparameters` mapping of a recipe.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from determined_llm.config.data import Source
from determined_llm.data.pictures.scanning import picture_values
from determined_llm.data.pictures.written import (
    ROOT_COLUMN,
    address_of,
    has_only_links,
    is_inline,
    is_relative,
)
from determined_llm.data.reading.rows import Row
from determined_llm.data.reading.sources import open_source
from determined_llm.utils.errors import UserError

PICTURE_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_SAMPLE_ROWS = 300


def has_pictures(data: Path, columns: dict[str, str], *, in_any_row: bool) -> bool:
    """Return whether one of the first rows has a picture, or with `in_any_row` one of them all."""
    found = _pictures(data, columns, None if in_any_row else _SAMPLE_ROWS)
    # A document's link to a picture on the web only describes it.
    return any(not ("text" in row.fields and has_only_links(row)) for row, _ in found)


def pictures_to_copy(data: Path, columns: dict[str, str], room: int) -> set[Path] | None:
    """Return the pictures outside `data` that its rows name by relative paths.

    `data` and the results are absolute paths. Return None if the pictures cannot be copied: they
    take more than `room` bytes, or a path leads back out of a linked folder.
    """
    found = set()
    for row, value in _pictures(data, columns, None):
        if isinstance(value, bytes) or is_inline(value) or not is_relative(value):
            continue
        if not is_relative(str(row.fields.get(ROOT_COLUMN) or "")):
            continue
        address = address_of(value, row.file)
        path = Path(os.path.normpath(address))
        # A missing picture is left to the job to report.
        if path in found or path.is_relative_to(data) or not os.path.isfile(address):  # noqa: PTH113
            continue
        if not (path.is_file() and path.samefile(address)):
            return None
        found.add(path)
        room -= path.stat().st_size
        if room < 0:
            return None
    return found


def _pictures(
    data: Path, columns: dict[str, str], most_rows: int | None
) -> Iterator[tuple[Row, str | bytes]]:
    source = Source(path=str(data)).model_copy(update={"columns": columns})
    # Ignore unreadable data here, since `detllm init` reports it separately.
    with contextlib.suppress(UserError):
        yield from picture_values(
            open_source(source, "--data", "train").with_all_files(), most_rows
        )


def use_picture_model(job: Any) -> None:
    """Give the job a small model that reads pictures, with one tile for each, and say so."""
    if isinstance(job.get("model"), str):
        job["model"] = {"name": job["model"]}
    if "name" not in job.get("model", {}):
        return
    job["model"]["name"] = PICTURE_MODEL
    if "images" not in job:
        after_model = list(job).index("model") + 1
        job.insert(after_model, "images", {"processor": {"do_image_splitting": False}})
    print(f"The rows have pictures, so the model is {PICTURE_MODEL}. Name another with --model.")
    print("It sees each picture at 512 pixels. For small print, remove `images.processor`.")
