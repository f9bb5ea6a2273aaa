"""An evaluation's output folder, which never overwrites the user's own files.

The folder may hold other files too, so each file is checked before it is replaced. A data file,
such as `answers.jsonl`, is known to be ours by its "ledger": the folder `NAME.parts` in which its
rows were collected. Summaries, CSV tables and the rows' losses are known by their checksums in the
"record", the file `detllm_scores.json`.
"""

import contextlib
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from determined_llm.records.places import kind_of_file
from determined_llm.records.run_folder import (
    AGAINST_PREFIX,
    LOSS_FILES,
    LOSSES_FILE,
    SCORED_JOB_FILE,
    SCORES_FILE,
    SCORES_PAGE,
)
from determined_llm.runtime import detignore
from determined_llm.runtime.output_store import OutputStore
from determined_llm.runtime.trial import Trial
from determined_llm.storage import checksums, files
from determined_llm.storage.checksums import read_stored, write_stored
from determined_llm.utils.console import log
from determined_llm.utils.errors import Damage, UserError

SCORES_RECORD = "detllm_scores.json"
SUMMARIES = (SCORES_FILE, SCORES_PAGE, SCORED_JOB_FILE)
"""Every evaluation writes these files, besides its per-row data files."""
_TELLTALE_KEY = re.compile(r"intervals|bits_per_byte|errors|.+/.+")
"""Every `scores.json` that we write has a key that matches. Keys with a slash come from lm-eval."""
_TABLES = ("answers.csv", "against_answers.csv")
_MADE_FROM = {
    prefix + name: prefix + data_file
    for name, data_file in ((LOSSES_FILE, "windows.jsonl"), ("answers.csv", "answers.jsonl"))
    for prefix in ("", AGAINST_PREFIX)
}


class ScoresStore(OutputStore):
    """An evaluation's folder: `given` by the user, or else the trial's default folder `scores`.

    Every rank makes one. Doing so locks the folder's `scores.json` until the job ends, and raises
    `UserError` if the scores would replace a file that no evaluation wrote, or one that was edited.
    """

    def __init__(self, trial: Trial, given: str | None) -> None:
        super().__init__(trial, given, "scores")
        self._was_empty = self.folder is not None and not any(self.folder.glob("*"))
        self._written: set[str] = set()
        self.claim_file(SCORES_FILE)
        if trial.ranks.is_chief:
            for name in SUMMARIES:
                self._verified_checksum(name)

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yield a local path to write to, and store the file atomically as `name` on success.

        For a file without a ledger, also record the checksum, and raise `UserError` if the file
        that would be replaced is not ours or was edited.
        """
        if self.folder and self._was_empty:
            detignore.leave_out(self.folder)
        with super().writing(name) as path:
            yield path
            if name in (*SUMMARIES, *_TABLES, *LOSS_FILES):
                accepted = [checksums.hash_file(path)]
                # Keep accepting the earlier file's checksum, since that file stays if the write
                # fails.
                earlier = self._verified_checksum(name)
                if earlier and earlier not in accepted:
                    accepted.append(earlier)
                recorded = self._recorded() | {name: accepted}
                with super().writing(SCORES_RECORD) as record:
                    write_stored(record, {"checksums": recorded})
        self._written.add(name)

    def remove_outdated(self, still_valid: Collection[str]) -> None:
        """Remove the losses and tables of earlier evaluations, which would pass for this one's.

        Those stay that were made from one of the data files `still_valid`, and so does a file that
        was edited. Only the chief calls it.
        """
        recorded = self._recorded()
        for name, data_file in _MADE_FROM.items():
            is_current = name in self._written or data_file in still_valid
            if is_current or name not in recorded or not self.has(name):
                continue
            if self._checksum_of(name) in recorded[name]:
                (self.path / name).unlink()
                log.info("Removed %s/%s, which was of an earlier evaluation.", self.where, name)
            else:
                log.warning(
                    "%s/%s is not of this evaluation. It stays, as it was edited.", self.where, name
                )

    def _checksum_of(self, name: str) -> str:
        with self.reading(name) as path:
            return checksums.hash_file(path)

    def own_loss_files(self) -> list[str]:
        """Return the names of the files of rows' losses that an evaluation has written here."""
        recorded = self._recorded()
        return [name for name in LOSS_FILES if name in recorded and self.has(name)]

    def _recorded(self) -> dict[str, list[str]]:
        """Return, for each file's name, the checksums under which it counts as ours."""
        record = self.path / SCORES_RECORD
        return dict(read_stored(record)["checksums"]) if record.is_file() else {}

    def _verified_checksum(self, name: str) -> str | None:
        """Return a file's checksum, or None if it is absent. Raise if the file is not ours."""
        with self.reading(name) as path:
            if not path.exists():
                return None
            if path.is_file():
                checksum = checksums.hash_file(path)
                recorded = self._recorded().get(name)
                is_ours = checksum in recorded if recorded else self._is_from_before_records(path)
                if is_ours:
                    return checksum
        raise UserError(
            f"{self.where}/{name} exists, and would be lost: no evaluation wrote it, or it was "
            "edited. Move it away, or name another output."
        )

    def _is_from_before_records(self, path: Path) -> bool:
        """Return whether a file's content shows that an earlier release of ours wrote it.

        The releases at commits 2cd3006 and 0eef39b recorded no checksums.
        """
        if path.name in LOSS_FILES:
            return False
        if path.name in _TABLES:
            has_ledger = self.has(f"{path.stem}.jsonl.parts") and not self.has(f"{path.name}.parts")
            with path.open("rb") as stream:
                return has_ledger and stream.readline().startswith("\ufeffrow,".encode())
        if path.name == SCORES_PAGE:
            return kind_of_file(path) == "scores page"
        try:
            content = files.read_json(path)
        except Damage:
            return False
        if not (isinstance(content, dict) and self.finished_files()):
            return False
        if path.name == SCORED_JOB_FILE:
            return "task" in content
        return "model" in content and any(map(_TELLTALE_KEY.fullmatch, content))
