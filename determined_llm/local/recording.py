"""Decides when a single trial's start goes into its run folder's record.

The "record" is `job.yaml` and the launch in `run.json`. It must describe the work that the folder
holds. The ranks may refuse a job long after they have started, so the record of earlier work is
replaced only once they have finished or paused.
"""

from determined_llm.config.experiment import Experiment, constant_values
from determined_llm.config.job import Job
from determined_llm.local.repeating import note_launch
from determined_llm.records.job_file import write_job_file
from determined_llm.records.run_folder import RunFolder


class Recorder:
    """Records the start of `experiment` in `folder`, which this process has locked.

    `job` is None for a user's script. Call `begin` before the ranks start, and `confirm` if they
    end with status 0.
    """

    def __init__(
        self, folder: RunFolder, experiment: Experiment, job: Job | None, slots: int
    ) -> None:
        self._folder = folder
        self._experiment = experiment
        self._job = job
        self._slots = slots
        self._had_result = folder.has_result()
        self._had_model = folder.model.is_dir()
        self._is_put_off = False

    def begin(self, is_rewound: bool) -> None:
        """Record the start now, unless the folder holds earlier work.

        `is_rewound` says that `--resume` has just rewound the folder.
        """
        folder = self._folder
        if self._job:
            has_work = folder.has_trained() or self._had_result or folder.metrics.exists()
        else:  # Only the launcher records a script's job, which a resume after a kill must find.
            has_work = folder.has_trained() and not is_rewound
        self._is_put_off = has_work and folder.job.exists()
        if not self._is_put_off:
            self._write(with_job_file=True)

    def confirm(self) -> None:
        """Record a start that was put off. After a pause, an earlier result keeps its record."""
        is_result_older = self._had_result and not self._folder.has_ended(is_single=True)
        if self._is_put_off and not is_result_older:
            # A training job has written the file itself, with the settings that it resolved.
            trains = self._job is not None and self._job.spec.method is not None
            self._write(with_job_file=not trains)

    def _write(self, with_job_file: bool) -> None:
        if with_job_file:
            hparams = constant_values(self._experiment.section("hyperparameters"))
            write_job_file(self._folder.root, self._experiment.config, hparams)
        if not self._had_model:  # A finished run keeps the slots and folder that it had.
            note_launch(self._folder, self._experiment, self._slots)
