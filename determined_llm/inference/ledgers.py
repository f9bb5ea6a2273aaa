"""Joins a model to `batch/`: the ledger for its rows, and the way its ranks share them.

A ledger stores a job's finished rows beside the result file, so that the job can resume.
"""

import hashlib
import urllib.parse
from collections.abc import Iterable
from typing import Any

from determined_llm.batch.ledger import ROWS_VERSION, Ledger, Summary, begun_version
from determined_llm.batch.sharing import Sharing
from determined_llm.inference.model import InferenceModel
from determined_llm.records.run_folder import SCORED_JOB_FILE
from determined_llm.runtime.output_store import OutputStore
from determined_llm.storage import files
from determined_llm.storage.checksums import read_stored, write_stored
from determined_llm.utils.console import log
from determined_llm.utils.errors import Damage, UserError

_HAS_NOTE = "server_noted"


def ledger_for(model: InferenceModel, store: OutputStore, name: str, job: dict[str, Any]) -> Ledger:
    """Return the ledger of the result `name` in `store`, whose rows `model` gives.

    `job` holds all that the rows depend on. For a model on a server, the ledger also refuses rows
    that another server gave.
    """
    if model.is_served:
        return ServedLedger(store, name, job, str(model.job.engine.url))
    return ModelLedger(store, name, job)


def sharing_for(model: InferenceModel) -> Sharing:
    """Return how the ranks divide the rows, which follows from how `model` lies on the slots."""
    if model.plan.dims.splits_weights:
        return Sharing.IN_STEP
    if model.job.engine.tensor_parallel:
        return Sharing.CHIEF_ALONE
    return Sharing.BY_ROW


class ModelLedger(Ledger):
    """A ledger whose messages know that its rows come from a model."""

    def open(self) -> Summary | None:
        """Open the ledger, and warn if its rows were prompted by an earlier release's rules."""
        summary = super().open()
        if self._version < ROWS_VERSION:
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
    """A ledger that notes which server gave its rows, and adds none from another.

    The note is `NAME.parts/server.json`, apart from the job. A user deletes it to say that the
    server at today's address has the model that gave the stored rows. The ledger's manifest says
    that there has been a note, which tells a deleted one from one that was never written.

    Earlier releases wrote no note. Nothing can show which server they asked, and their outputs
    must still open. So an unfinished one goes on with today's server, and both kinds get a warning.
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
        self._refuse_other_server()  # That job may have begun before this one stored a row.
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
        """Whether stored rows that have no note may count as this server's."""
        was_note_deleted = self._read_manifest().get(_HAS_NOTE, False)
        return was_note_deleted or self._is_named_by_scored_job()

    def _is_named_by_scored_job(self) -> bool:
        """Whether a finished evaluation's stored job names this server. Refuse it if another.

        That file is the only place where an earlier release wrote the address.
        """
        with self._store.reading(SCORED_JOB_FILE) as path:
            job = files.read_json(path) if path.is_file() else {}
        asker = job.get("evaluation", {}).get("judge", {}) if "grades_" in self._name else job
        url = asker.get("engine", {}).get("url")
        if url and _digest_of_url(url) != self._address_digest:
            raise UserError(
                f"{self.where} holds rows from another `engine.url`. Name another output, or "
                f"delete {self._name} and {self._name}.parts."
            )
        return bool(url)

    def _refuse_other_server(self) -> None:
        note_place = f"{self._store.where}/{self._note_file}"
        with self._store.reading(self._note_file) as path:
            try:
                note = read_stored(path)
            except (Damage, FileNotFoundError):
                raise Damage(
                    f"{note_place} is damaged. If {self._host} serves the model that began "
                    f"{self.where}, delete that file and run again."
                ) from None
        if note["address (digest)"] == self._address_digest:
            return
        raise UserError(
            f"{self.where} holds rows from another `engine.url`, on {note['host']}. If the same "
            f"model has only moved, delete {note_place}, and the same command goes on with those "
            f"rows. Otherwise name another output, or delete {self._name} and {self._name}.parts."
        )


def _digest_of_url(url: str) -> str:
    return hashlib.sha256(url.rstrip("/").encode()).hexdigest()
