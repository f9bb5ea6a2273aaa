"""The folder of an evaluation. It may hold the user's files too, so each file is guarded alone."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from determined_llm.records.run_folder import (
    SCORED_JOB_FILE,
    SCORES_FILE,
    SCORES_PAGE,
    read_stored,
    write_stored,
)
from determined_llm.records.stamps import kind_of_file
from determined_llm.runtime import detignore
from determined_llm.runtime.storage import OutputStore
from determined_llm.runtime.trial import Trial
from determined_llm.storage import checksums, files
from determined_llm.utils.errors import Damage, UserError

SCORES_RECORD = "detllm_scores.json"
"""It has the checksums of the files that no ledger guards."""
SUMMARIES = (SCORES_FILE, SCORES_PAGE, SCORED_JOB_FILE)
_SURE_SCORE = re.compile(r"intervals|bits_per_byte|errors|.+/.+")
"""Each `scores.json` of ours has such a key. Those with a slash are lm-eval's."""
_TABLES = ("answers.csv", "against_answers.csv")


class ScoresStore(OutputStore):
    """Making it claims the folder, and refuses one in which scores would replace something else."""

    def __init__(self, trial: Trial, given: str | None) -> None:
        super().__init__(trial, given, "scores")
        self._is_whole_folder = self.folder is not None and not any(self.folder.glob("*"))
        self.claim_file(SCORES_FILE)
        for name in SUMMARIES if trial.ranks.is_chief else ():
            self._own_checksum(name)

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        if self.folder and self._is_whole_folder:
            detignore.leave_out(self.folder)
        with super().writing(name) as path:
            yield path
            if name in (*SUMMARIES, *_TABLES):
                # With the earlier one too, since that stays if the write fails.
                sound = [checksums.hash_file(path), *filter(None, [self._own_checksum(name)])]
                recorded = self._recorded() | {name: sound}
                with super().writing(SCORES_RECORD) as record:
                    write_stored(record, {"checksums": recorded})

    def _recorded(self) -> dict[str, list[str]]:
        record = self.path / SCORES_RECORD
        return dict(read_stored(record)["checksums"]) if record.is_file() else {}

    def _own_checksum(self, name: str) -> str | None:
        """Return None if there is no such file, and refuse one that is not as we wrote it."""
        with self.reading(name) as path:
            if not path.exists():
                return None
            if path.is_file():
                checksum, recorded = checksums.hash_file(path), self._recorded().get(name)
                if checksum in recorded if recorded else self._is_from_before_records(path):
                    return checksum
        raise UserError(
            f"{self.where}/{name} exists, and would be lost: no evaluation wrote it, or it was "
            "edited. Move it away, or name another output."
        )

    def _is_from_before_records(self, path: Path) -> bool:
        """Commits 2cd3006 and 0eef39b recorded no checksums, so the content has to tell."""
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
        return "model" in content and any(map(_SURE_SCORE.fullmatch, content))
