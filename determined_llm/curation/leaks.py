"""Finds the rows that would leak a test set into training, by the rule of `evaluate`."""

import io
import itertools
from collections.abc import Collection, Iterator
from typing import Any

from determined_llm.config.inference import ROLES_BESIDE_A_TEMPLATE
from determined_llm.config.job import Job
from determined_llm.curation.other_columns import content_digests
from determined_llm.data.reading.formats import format_of
from determined_llm.data.reading.layouts import Layouts, ReadRow
from determined_llm.data.reading.long_texts import text_pieces
from determined_llm.data.reading.rows import Row
from determined_llm.data.reading.sources import OpenSource, open_source
from determined_llm.data.tokens.digests import source_identity
from determined_llm.data.tokens.origins import Origin, prompt_keys
from determined_llm.data.tokens.overlap import read_origins, telling_keys
from determined_llm.inference.inputs import template_of
from determined_llm.rendering.records import Text
from determined_llm.utils.console import warn_once
from determined_llm.utils.errors import Outage, UserError

_PROMPT_ROLES = ("prompt", "messages", "text", "context", "input_ids", "chosen")


class ExcludedSets:
    """The prompts of the test sets under a job's `curate.exclude`.

    If a model is trained on the rows in which `find` finds nothing, `evaluate` counts no row of
    these sets as seen in training. Making the object raises `UserError` for a set without prompts.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._opened: list[OpenSource] = []
        self._readings: list[tuple[OpenSource, Layouts, bool]] = []
        self._places: dict[int, list[str]] = {}
        self._other_columns: dict[str, dict[str, int]] = {}  # Their digests, by the row's place.
        assert job.input is not None
        names_prompt = any(role in _PROMPT_ROLES for role in job.input.columns or ())
        self._is_prompt_known = bool(job.model or job.generation.prompt_template or names_prompt)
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
        """Return the file and place of an excluded row whose prompt this row asks, or None.

        Raise `UserError` if that depends on a column which training may put into the prompt.
        """
        if not self._places:
            return None
        asking = [self._places[key] for key in self._keys_of(read) if key in self._places]
        if not asking:
            return None
        own = {} if self._is_prompt_known else content_digests(read)
        own.pop("label", None)  # It is an answer, and no part of a prompt.
        for place in itertools.chain(*asking):
            if not self._differing(own, place):
                return place
        place = asking[0][0]
        raise _unclear_leak(read, place, self._differing(own, place)[0])

    def _differing(self, digests: dict[str, int], place: str) -> list[str]:
        """Return those of a row's other columns in which the row at `place` has another value."""
        theirs = self._other_columns.get(place, {})
        return [name for name, digest in digests.items() if theirs.get(name, digest) != digest]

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
                    self._places.setdefault(key, []).append(_named(opened, place))
        return has_prompts

    def _origins(self, opened: OpenSource, lines_are_prompts: bool) -> list[Origin]:
        """Read a set in the first of its `_ways_to_read` that finds a prompt."""
        ways = self._ways_to_read(opened)
        for layouts in ways:
            origins = []
            try:
                for origin, read in read_origins(opened, layouts, lines_are_prompts):
                    origins.append(origin)
                    if read and not self._is_prompt_known:
                        place = _named(opened, origin.places[0])
                        self._other_columns[place] = content_digests(read)
            except UserError as error:  # A table may have no header with these columns.
                if layouts is ways[-1] or isinstance(error, Outage):
                    raise
                continue
            with_prompts = [origin for origin in origins if origin.prompts]
            unusable = len(origins) - len(with_prompts)
            if unusable:
                _refuse_bad_pictures(opened, layouts)
            if with_prompts:
                if unusable:
                    warn_once(
                        f"{unusable:,} row(s) of {opened.source.path} are "
                        "empty or cannot be read, so their prompts are not looked for."
                    )
                self._readings.append((opened, layouts, lines_are_prompts))
                return with_prompts
        return []

    def _ways_to_read(self, opened: OpenSource) -> list[Layouts]:
        """Return readers by a set's own columns, or else by the input's and by the usual names.

        The job's template comes first, since `evaluate` applies the one that a model has learned.
        """
        assert self._job.input is not None
        own = opened.source.columns
        template = template_of(self._job.generation)
        ways = []
        if not own and self._job.input.columns:
            ways.append(Layouts(self._job.input.columns, for_prompts=True, template=template))
        if template and set(own or ()) <= ROLES_BESIDE_A_TEMPLATE:
            ways.append(Layouts(own, for_prompts=True, template=template))
        return [*ways, Layouts(own, for_prompts=True)]


def _refuse_bad_pictures(opened: OpenSource, layouts: Layouts) -> None:
    """Raise `UserError` for a row that is sound but for its picture, as its leaks would stay."""
    for row in opened.read(layouts.is_header, skip_bad=True):
        if not isinstance(row, Row):
            continue
        try:
            layouts.read(row, opens=False)
        except UserError:
            continue
        try:
            layouts.read(row)
        except Outage:
            raise
        except UserError as error:
            raise UserError(f"The leaks of an excluded row cannot be found. {error}") from None


def _unclear_leak(read: ReadRow, place: str, column: str) -> UserError:
    """Return the error for a row that has the prompt at `place`, but another value in `column`."""
    role = next(role for role in _PROMPT_ROLES if role in read.roles)
    name = read.roles[role][0]
    template = f"{{{column}}} {{{name}}}"
    return UserError(
        f"{read.row.where}: it asks the prompt of {place}, but differs in `{column}`, so it is "
        f"ambiguous whether it leaks. If training puts `{column}` into the prompt, give its "
        f"template, as in `--prompt-template '{template}'` or `generation.prompt_template`. If "
        f"not, say so with `--column {role}={name}` or `input.columns`, and such rows are dropped."
    )


def _named(opened: OpenSource, place: str) -> str:
    """Return a row's place with its file, which `read_origins` leaves out for a single file."""
    is_bare = place.startswith(("line ", "row "))
    return f"{opened.source.path}, {place}" if is_bare else place
