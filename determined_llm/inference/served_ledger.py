"""A ledger that knows which server gave its rows, and takes none from another."""
# OLD: remove

import hashlib
import urllib.parse
from typing import Any

from determined_llm.inference.ledger import Ledger, begun_version
from determined_llm.inference.model import InferenceModel
from determined_llm.records.run_folder import SCORED_JOB_FILE, read_stored, write_stored
from determined_llm.runtime.storage import OutputStore
from determined_llm.storage import files
from determined_llm.utils.console import log
from determined_llm.utils.errors import Damage, UserError


def ledger_for(model: InferenceModel, place: OutputStore, name: str, job: dict[str, Any]) -> Ledger:
    """Return the ledger for rows that this model answers."""
    if model.is_served:
        return ServedLedger(place, name, job, str(model.job.engine.url))
    return Ledger(place, name, job)


class ServedLedger(Ledger):
    """The server is noted apart from the job, so that a user can say that a model has moved."""

    def __init__(self, place: OutputStore, name: str, job: dict[str, Any], url: str) -> None:
        super().__init__(place, name, job)
        self._server_file = f"{name}.parts/server.json"
        # A login, a path or a query may hold a secret, so only the host is kept as text.
        self._host = urllib.parse.urlsplit(url).netloc.rpartition("@")[2]
        self._address = _digest(url)

    def open(self) -> dict[str, int] | None:
        has_rows = begun_version(self._place, self._name) is not None
        is_noted = has_rows and self._place.has(self._server_file)
        if is_noted:
            self._refuse_other_server()
        elif has_rows:
            self._refuse_other_scored_server()
        summary = super().open()
        if has_rows and not is_noted:
            log.warning(
                "%s does not say which server gave its rows. They now count as those of %s.",
                self.where,
                self._host,
            )
        if not is_noted:
            with self._place.writing(self._server_file) as path:
                write_stored(path, {"host": self._host, "address (digest)": self._address})
        return summary

    def finish(self, total: int) -> dict[str, int]:
        self._refuse_other_server()  # Another job may have begun before this one stored a row.
        return super().finish(total)

    def _refuse_other_scored_server(self) -> None:
        """An earlier release named the servers only in the job of a finished evaluation."""
        with self._place.reading(SCORED_JOB_FILE) as path:
            job = files.read_json(path) if path.is_file() else {}
        asker = job.get("evaluation", {}).get("judge", {}) if "grades_" in self._name else job
        url = asker.get("engine", {}).get("url")
        if url and _digest(url) != self._address:
            raise UserError(
                f"{self.where} holds rows from another `engine.url`. Name another output, or "
                f"delete {self._name} and {self._name}.parts."
            )

    def _refuse_other_server(self) -> None:
        noted_in = f"{self._place.where}/{self._server_file}"
        with self._place.reading(self._server_file) as path:
            try:
                noted = read_stored(path)
            except (Damage, FileNotFoundError):
                raise Damage(
                    f"{noted_in} is damaged. If {self._host} serves the model that began "
                    f"{self.where}, delete that file and run again."
                ) from None
        if noted["address (digest)"] != self._address:
            raise UserError(
                f"{self.where} holds rows from another `engine.url`, on {noted['host']}. If the "
                f"same model has only moved, delete {noted_in}, and the same command goes on with "
                f"those rows. Otherwise name another output, or delete {self._name} and "
                f"{self._name}.parts."
            )


def _digest(url: str) -> str:
    return hashlib.sha256(url.rstrip("/").encode()).hexdigest()
