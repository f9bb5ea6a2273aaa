"""Finds the rows that would leak a test set into training, by the rule of `evaluate`."""

import io
from collections.abc import Collection, Iterator
from typing import Any

from determined_llm.config.job import Job
from determined_llm.data.reading.formats import format_of
from determined_llm.data.reading.layouts import Layouts, ReadRow
from determined_llm.data.reading.long_texts import text_pieces
from determined_llm.data.reading.sources import OpenSource, open_source
from determined_llm.data.tokens.digests import source_identity
from determined_llm.data.tokens.origins import Origin, prompt_keys
from determined_llm.data.tokens.overlap import read_origins, telling_keys
from determined_llm.inference.inputs import template_of
from determined_llm.rendering.records import Text
from determined_llm.utils.console import warn_once
from determined_llm.utils.errors import Outage, UserError


class ExcludedSets:
    """The prompts of the test sets under a job's `curate.exclude`.

    If a model is trained on the rows in which `find` finds nothing, `evaluate` counts no row of
    these sets as seen in training. Making the object raises `UserError` for a set without prompts.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._opened: list[OpenSource] = []
        self._readings: list[tuple[OpenSource, Layouts, bool]] = []
        self._places: dict[int, str] = {}
        self._has_text_files = False
        for index, source in enumerate(job.curate.exclude):
            key = f"hyperparameters.curate.exclude.{index}"
            opened = open_source(source, key, "test")
            self._opened.append(opened)
            if not self._add(opened):
                raise UserError(
                    f"{key}: no row of {source.path} holds a prompt or a text that can be read. "
                    "Name its columns, as in `{path: FILE, columns: {prompt: COLUMN}}`."
                )

    def identity(self) -> list[object]:
        """Return what identifies the sets' content, for a resumed job to compare."""
        return [source_identity(opened) for opened in self._opened]

    def find(self, read: ReadRow) -> str | None:
        """Return the file and place of an excluded row whose prompt this row asks, or None."""
        if self._places:
            for key in self._keys_of(read):
                if key in self._places:
                    return self._places[key]
        return None

    def _keys_of(self, read: ReadRow) -> Iterator[int]:
        if read.record:
            yield from prompt_keys(read.record, read.bare_prompt)
        # A long text file is known by the keys of its pieces, so a text is cut in the same way.
        if self._has_text_files and isinstance(read.record, Text):
            for piece in text_pieces(io.StringIO(read.record.text), read.row.where):
                yield from prompt_keys(Text(piece.text))

    def rows_at(self, places: Collection[str]) -> dict[str, dict[str, Any]]:
        """Return the fields of the excluded rows at some of the places that `find` gave."""
        found: dict[str, dict[str, Any]] = {}
        for opened, layouts, lines_are_prompts in self._readings if places else ():
            for origin, read in read_origins(opened, layouts, lines_are_prompts):
                if read and _named(opened, origin.places[0]) in places:
                    found.setdefault(_named(opened, origin.places[0]), read.row.fields)
        return found

    def _add(self, opened: OpenSource) -> bool:
        """Note a set's prompts, in each way that `evaluate` may read it. Say if it has any."""
        has_text_files = any(format_of(path) == "text" for path in opened.paths)
        self._has_text_files |= has_text_files
        has_prompts = False
        for lines_are_prompts in (False, True) if has_text_files else (False,):
            origins = self._origins(opened, lines_are_prompts)
            has_prompts |= bool(origins)
            for last_alone in (False, True):
                questions = [each for origin in origins for each in origin.questions(last_alone)]
                for key, place in telling_keys(questions):
                    self._places.setdefault(key, _named(opened, place))
        return has_prompts

    def _origins(self, opened: OpenSource, lines_are_prompts: bool) -> list[Origin]:
        """Read a set by its own columns, or else like the input, or else by the usual names."""
        assert self._job.input is not None
        columns = self._job.input.columns
        template = template_of(self._job.generation)
        ways = [Layouts(opened.source.columns, for_prompts=True)]
        if not opened.source.columns and (columns or template):
            ways.insert(0, Layouts(columns, for_prompts=True, template=template))
        for layouts in ways:
            try:
                origins = [origin for origin, _ in read_origins(opened, layouts, lines_are_prompts)]
            except UserError as error:  # A table may have no header with these columns.
                if layouts is ways[-1] or isinstance(error, Outage):
                    raise
                continue
            with_prompts = [origin for origin in origins if origin.prompts]
            if with_prompts:
                if len(with_prompts) < len(origins):
                    warn_once(
                        f"{len(origins) - len(with_prompts):,} row(s) of {opened.source.path} are "
                        "empty or cannot be read, so their prompts are not looked for."
                    )
                self._readings.append((opened, layouts, lines_are_prompts))
                return with_prompts
        return []


def _named(opened: OpenSource, place: str) -> str:
    """Return a row's place with its file, which `read_origins` leaves out for a single file."""
    is_bare = place.startswith(("line ", "row "))
    return f"{opened.source.path}, {place}" if is_bare else place
