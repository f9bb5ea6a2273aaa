"""Connects a model to `batch/`: picks the ledger for its answers, and how ranks divide the rows.

A *ledger* stores a job's finished rows (input records) next to the result file, so that the job can
resume. Its *manifest* is the file that describes the job and, at the end, the result.
"""

import hashlib
import urllib.parse
from collections.abc import Iterable
from typing import Any

from determined_llm.batch.ledger import Ledger, Summary, begun_version
from determined_llm.batch.sharing import Sharing
from determined_llm.inference.inputs import Input
from determined_llm.inference.model import InferenceModel
from determined_llm.records.run_folder import SCORED_JOB_FILE
from determined_llm.runtime.output_store import OutputStore
from determined_llm.storage import files
from determined_llm.storage.checksums import read_stored, write_stored
from determined_llm.utils.console import log
from determined_llm.utils.errors import Damage, UserError

_HAS_NOTE = "server_noted"
# Since these values of `ROWS_VERSION`, chats have today's prompts, and calls are read from replies.
_PROMPTS_VERSION = 2
_CALLS_VERSION = 3


def ledger_for(model: InferenceModel, store: OutputStore, name: str, job: dict[str, Any]) -> Ledger:
    """Return the ledger for the result file `name` in `store`, whose rows `model` produces.

    `job` holds everything that the rows depend on. If the model is behind a server, the ledger also
    refuses to resume from rows that a different server produced.
    """
    if model.is_served:
        return ServedLedger(store, name, job, str(model.job.engine.url))
    return ModelLedger(store, name, job)


def redo_unread_calls(
    model: InferenceModel, rows: Input, store: OutputStore, name: str, ledger: Ledger
) -> None:
    """Discard an unfinished output whose rows may have their tool calls in their text.

    Earlier releases left them there, unless a server read them, and one output must not hold both
    forms. Only the chief calls this, before `ledger`, which is that of `name`, is opened.
    """
    version = begun_version(store, name)
    if version is None or version >= _CALLS_VERSION or not model.job.engine.renders_prompts:
        return
    is_finished = store.has(name)
    stored = {result.row for result in ledger.unfinished()}
    requests = rows.requests(lambda number: is_finished or number in stored)
    if all(request.offered_tools is None for request in requests):
        if version == _PROMPTS_VERSION and not is_finished:
            ledger.adopt_rows()  # Otherwise a later resume would distrust the rows that we add.
        return
    if is_finished:
        log.warning(
            "%s was finished by an earlier release, which left tool calls in the text. Name "
            "another output to get them in `tool_calls`.",
            ledger.where,
        )
    else:
        log.warning("An earlier release left tool calls in the text, so its rows run again.")
        ledger.discard()


def sharing_for(model: InferenceModel) -> Sharing:
    """Return how the ranks divide the rows, which depends on how `model` is spread over GPUs."""
    if model.plan.dims.splits_weights:
        return Sharing.IN_STEP
    if model.job.engine.tensor_parallel:
        return Sharing.CHIEF_ALONE
    return Sharing.BY_ROW


class ModelLedger(Ledger):
    """A ledger for a model's answers, which adds model-specific warnings and advice."""

    def open(self) -> Summary | None:
        """Open the ledger, and warn if its rows were prompted by an earlier release's rules."""
        summary = super().open()
        if self._version < _PROMPTS_VERSION:
            log.warning(
                "%s keeps rows from an earlier release, which gave some chats other "
                "prompts than today's. Name another output to have them done again.",
                self.where,
            )
        return summary

    def _advice_on(self, changed_keys: Iterable[str]) -> str:
        if "model.files (digest)" in changed_keys:
            return " If a Hub model has a new commit, set `model.revision` to the earlier one."
        return ""


class ServedLedger(ModelLedger):
    """A ledger that records which server produced its rows, and refuses to mix two servers' rows.

    The server's address is recorded in a *note*, `NAME.parts/server.json`, and not in the job
    description. If the same model has moved to a new address, the user deletes the note, and the
    job resumes with the new server. The manifest records that a note was written, so that a deleted
    note can be told from one that never existed.

    Outputs of earlier releases have no note, so their server is usually unknown. They must still
    open: an unfinished output resumes with the current server, and a finished one is used as it is.
    Both cases log a warning.
    """

    def __init__(self, store: OutputStore, name: str, job: dict[str, Any], url: str) -> None:
        super().__init__(store, name, job)
        self._note_file = f"{name}.parts/server.json"
        # A login, a path or a query may hold a secret, so only the host is kept as text.
        self._host = urllib.parse.urlsplit(url).netloc.rpartition("@")[2]
        self._address_digest = _digest_of_url(url)

    def open(self) -> Summary | None:
        """Open the ledger, unless rows of two servers could be mixed. Only rank 0 calls it."""
        has_rows = begun_version(self._store, self._name) is not None
        if has_rows and self._store.has(self._note_file):
            self._refuse_other_server()
            return super().open()
        is_same_server = not has_rows or self._is_known_without_note()
        summary = super().open()
        if is_same_server:
            self._write_note()
        elif summary is None:
            log.warning(
                "%s was begun by an earlier release, which did not note the server. Its rows now "
                "count as those of %s. If another model gave them, name another output.",
                self.where,
                self._host,
            )
            self._write_note()
        else:  # No row will be added, so the result stays that of one server.
            log.warning(
                "%s was finished by an earlier release, which did not note the server. %s was not "
                "asked. If it may answer differently, name another output.",
                self.where,
                self._host,
            )
        return summary

    def finish(self, total: int) -> Summary:
        """Write the result, unless a job with another server has taken the output over."""
        # Check the note again. Another job may have replaced it before this job stored any row.
        self._refuse_other_server()
        return super().finish(total)

    def _write_note(self) -> None:
        """Write the note, and then mark the manifest."""
        with self._store.writing(self._note_file) as path:
            write_stored(path, {"host": self._host, "address (digest)": self._address_digest})
        manifest = self._read_manifest()
        with self._store.writing(self._manifest_file) as path:
            write_stored(path, manifest | {_HAS_NOTE: True})

    def _write_manifest(self, **entries: object) -> None:
        if self._store.has(self._note_file):
            entries[_HAS_NOTE] = True
        super()._write_manifest(**entries)

    def _is_known_without_note(self) -> bool:
        """Return whether stored rows that have no note may be treated as this server's."""
        was_note_deleted = self._read_manifest().get(_HAS_NOTE, False)
        return was_note_deleted or self._is_named_by_scored_job()

    def _is_named_by_scored_job(self) -> bool:
        """Return whether the job file of a finished evaluation names this server.

        Return False if it names no server, and raise UserError if it names a different one. That
        file is the only place where an earlier release wrote the address.
        """
        with self._store.reading(SCORED_JOB_FILE) as path:
            job = files.read_json(path) if path.is_file() else {}
        # Files of grades come from the judge's server, and all others from the job's own server.
        section = job.get("evaluation", {}).get("judge", {}) if "grades_" in self._name else job
        url = section.get("engine", {}).get("url")
        if url and _digest_of_url(url) != self._address_digest:
            raise UserError(
                f"{self.where} holds rows from another `engine.url`. Name another output, or "
                f"delete {self._name} and {self._name}.parts."
            )
        return bool(url)

    def _refuse_other_server(self) -> None:
        note_path = f"{self._store.where}/{self._note_file}"
        with self._store.reading(self._note_file) as path:
            try:
                note = read_stored(path)
            except (Damage, FileNotFoundError):
                raise Damage(
                    f"{note_path} is damaged. If {self._host} serves the model that began "
                    f"{self.where}, delete that file and run again."
                ) from None
        if note["address (digest)"] == self._address_digest:
            return
        raise UserError(
            f"{self.where} holds rows from another `engine.url`, on {note['host']}. If the same "
            f"model has only moved, delete {note_path}, and the same command goes on with those "
            f"rows. Otherwise name another output, or delete {self._name} and {self._name}.parts."
        )


def _digest_of_url(url: str) -> str:
    return hashlib.sha256(url.rstrip("/").encode()).hexdigest()
