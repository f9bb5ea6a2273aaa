"""Checks that a cluster's container will see the pictures that the first rows of a source name.

A picture with a relative path travels with its rows, so it must be uploaded or mounted as they are.
One with an absolute path must be on a mount.
"""

import contextlib
import functools
import os
import posixpath
from pathlib import Path

from determined_llm.config.data import Source
from determined_llm.config.experiment import Experiment
from determined_llm.data.pictures.scanning import picture_values
from determined_llm.data.pictures.written import ROOT_COLUMN, address_of, is_inline, is_relative
from determined_llm.data.reading.rows import Row
from determined_llm.data.reading.sources import is_on_hub, open_source
from determined_llm.data.tokens.uses import is_prepared
from determined_llm.preflight.sources import SAMPLE_ROWS
from determined_llm.preflight.visibility import Visibility
from determined_llm.runtime.detignore import uploaded_files
from determined_llm.storage.paths import is_url
from determined_llm.utils.errors import UserError


class PicturesOnCluster:
    """The picture files that the first rows of one source name, as a cluster will find them.

    `key`, `split` and `source` are one entry of `sources_of(job)`. A source that cannot be read
    here has no pictures, since `SourceSampler` reports it.
    """

    def __init__(self, visibility: Visibility, key: str, split: str, source: Source) -> None:
        self._visibility = visibility
        self._key = key
        self._source = source
        self._named: list[tuple[Row, str]] = []
        with contextlib.suppress(UserError):
            is_skipped = visibility.is_unavailable(source.path) or is_prepared(source)
            if is_skipped or is_on_hub(source.path):
                return
            for row, value in picture_values(open_source(source, key, split), SAMPLE_ROWS):
                if isinstance(value, str) and not is_inline(value):
                    self._named.append((row, value))

    def are_unavailable(self) -> bool:
        """Return whether a picture is on a mount or in a bucket that only the cluster can reach.

        The rows can then not be read here.
        """
        addresses = (address_of(name, row.file) for row, name in self._named)
        folders = dict.fromkeys(map(posixpath.dirname, addresses))
        return any(map(self._visibility.is_unavailable, folders))

    def check(self, experiment: Experiment) -> None:
        """Raise `UserError` for the first picture that the job's container would not see."""
        has_uploaded_rows = not Path(self._source.path).expanduser().is_absolute()
        for row, name in self._named:
            address = address_of(name, row.file)
            # A missing picture is reported when the rows are read.
            if is_url(address) or not os.path.isfile(address):  # noqa: PTH113 - it never raises
                continue
            path = Path(os.path.normpath(address))
            root = str(row.fields.get(ROOT_COLUMN) or "")
            if has_uploaded_rows and is_relative(name) and is_relative(root):
                self._check_uploaded(row, Path(os.path.relpath(path)))
            elif not experiment.is_mounted(path):
                raise UserError(
                    f"{self._key}: {row.where}: the picture {path} is on no mount, so a container "
                    "will not see it. Add its folder to `bind_mounts`, or move it into this folder "
                    "and give its path from the folder of the rows' file."
                )

    @functools.cached_property
    def _uploaded(self) -> set[Path]:
        return set(uploaded_files(Path()))

    def _check_uploaded(self, row: Row, path: Path) -> None:
        if path not in self._uploaded:
            raise UserError(
                f"{self._key}: {row.where}: the picture {path} is not uploaded: it is outside this "
                "folder, in .detignore, or behind a linked folder. Move it here, or put the rows "
                "and their pictures on a mount."
            )
