"""Rewinds a run folder to a checkpoint for `--resume`, and undoes that if the job is refused."""

import shutil
import tempfile
from pathlib import Path

from determined_llm.records.run_folder import CheckpointRecord, RunFolder
from determined_llm.utils.console import log


class Rewind:
    """Makes the run in `folder` resume from `checkpoint`, which may belong to another run.

    The folder's later checkpoints and its model are moved to `superseded-*`, and not deleted. If
    the checkpoint belongs to another run, all of the folder's checkpoints are moved, and the other
    run's metrics are copied in. Nothing changes before `carry_out` is called.
    """

    def __init__(self, folder: RunFolder, checkpoint: Path, record: CheckpointRecord) -> None:
        self._folder = folder
        self._checkpoint = checkpoint
        self._step = record.step
        self._is_own = checkpoint.parent == folder.checkpoints.resolve()
        self._earlier_state = folder.state()
        saved = folder.saved_checkpoints()
        self._kept_steps = {step for step in saved if self._is_own and step <= record.step}
        self._moved = [path for step, path in saved.items() if step not in self._kept_steps]
        self._moved += filter(Path.exists, [folder.model, folder.cleaned])
        self._copied = list(filter(Path.exists, [folder.metrics, folder.job, folder.resumes]))
        self._aside: Path | None = None

    def carry_out(self) -> None:
        """Set the later work aside, and note in `run.json` where the run goes on."""
        folder = self._folder
        if self._moved:
            self._aside = Path(tempfile.mkdtemp(prefix="superseded-", dir=folder.root))
            for path in self._copied:
                shutil.copy(path, self._aside)
            for path in self._moved:
                path.rename(self._aside / path.name)
            log.info("Moved the later checkpoints and model to %s", self._aside)
        if not self._is_own:
            source_metrics = RunFolder(self._checkpoint.parent.parent).metrics
            folder.metrics.unlink(missing_ok=True)
            if source_metrics.is_file():
                shutil.copy(source_metrics, folder.metrics)
        latest_step = self._step if self._is_own else None
        folder.update_state(resumed_from=str(self._checkpoint), latest_step=latest_step)

    def undo(self) -> None:
        """Put back what was set aside, unless the run has saved something since.

        Only the ranks can tell that the data has changed, so a job may be refused after its rewind.
        """
        folder = self._folder
        has_new_checkpoint = not folder.saved_checkpoints().keys() <= self._kept_steps
        if self._aside is None or has_new_checkpoint or folder.model.exists():
            return
        # If this is interrupted, the same command must rewind again.
        folder.forget("resume_request")
        for path in [*self._copied, *self._moved]:
            (self._aside / path.name).replace(path)
        folder.replace_state(self._earlier_state)
        self._aside.rmdir()
        log.info("Moved them back, so %s is as it was.", folder.root)
