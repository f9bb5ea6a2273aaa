"""Runs the user's functions under `curate.filters`, each of which says whether to keep a row."""

from pathlib import Path
from typing import Any

import numpy as np

from determined_llm.data.pictures import written
from determined_llm.data.reading.rows import Row
from determined_llm.data.tokens.digests import files_digest
from determined_llm.rendering.records import Chat, Pair, Record
from determined_llm.utils.errors import UserError, first_line
from determined_llm.utils.own_functions import imported_files, load_function

_KEY = "hyperparameters.curate.filters"


class RowFilters:
    """The functions that `references` name as `FILE.py:NAME`. Making the object imports them."""

    def __init__(self, references: list[str]) -> None:
        self._references = references
        self._names = [reference.rpartition(":")[2] for reference in references]
        self._functions = [
            load_function(reference, f"{_KEY}.{index}")
            for index, reference in enumerate(references)
        ]

    def identity(self) -> dict[str, object]:
        """Describe the functions by their names and their files' digest, and not by their paths."""
        files = imported_files(Path(each.rpartition(":")[0]) for each in self._references)
        return {"names": self._names, "code (digest)": files_digest(files)}

    def first_to_reject(self, row: Row, record: Record | None) -> str | None:
        """Return the name of the first function that rejects the row, or None if all keep it.

        Raise `UserError` if a function fails, or returns anything but True or False.
        """
        for name, function in zip(self._names, self._functions, strict=True):
            try:
                keeps = function(_columns_of(row, record))
            except UserError:
                raise
            except Exception as error:  # It is the user's code.
                problem = f"{type(error).__name__}: {first_line(error)}"
                raise UserError(
                    f"{_KEY}: `{name}` failed on {row.where} ({problem}). Mend it."
                ) from None
            # A function that forgets to return would otherwise drop every row.
            if not isinstance(keeps, bool | np.bool_):
                raise UserError(
                    f"{_KEY}: `{name}` returned {keeps!r:.60} for {row.where}. Return True to keep "
                    "a row, and False to drop it."
                )
            if not keeps:
                return name
        return None


def _columns_of(row: Row, record: Record | None) -> dict[str, Any]:
    """Return a copy of a row's columns. With pictures, `image_root` says where paths start."""
    columns = dict(row.fields)
    chat = record.chosen if isinstance(record, Pair) else record
    if isinstance(chat, Chat) and chat.pictures:
        columns[written.ROOT_COLUMN] = written.address_of(".", row.file)
    return columns
