"""A local trial that also shows in a master's Web UI, through Determined's detached mode.

The "master" is Determined's central server. In detached mode it only displays a run that was
started elsewhere, and neither schedules nor restarts it.
"""

from pathlib import Path

from determined import core
from determined.common.api import bindings
from determined.experimental import core_v2

from determined_llm.records.run_folder import Metrics
from determined_llm.runtime import upstream
from determined_llm.runtime.launch import LocalLaunch
from determined_llm.runtime.local import LocalTrial
from determined_llm.runtime.master import connect, retry_when_busy
from determined_llm.runtime.reporter import Reporter
from determined_llm.utils.console import log
from determined_llm.utils.errors import first_line


class TrackedTrial(LocalTrial):
    """The trial of rank 0 under `detllm run --track`. Other ranks have a plain `LocalTrial`.

    It also sends metrics and progress to the master. The run folder remains the source of truth, so
    losing the master never stops training.
    """

    def __init__(self, root: Path, launch: LocalLaunch) -> None:
        super().__init__(root, launch)
        external_id = f"detllm-{self.lasting_id()}"
        shown = ("name", "description", "labels", "workspace", "project")
        config = core_v2.Config(
            **{key: self.config.get(key) for key in shown},
            hparams=self.hparams,
            searcher={
                "name": "single",
                "metric": self.searcher.metric or "eval_loss",
                "smaller_is_better": self.searcher.smaller_is_better,
            },
            checkpoint_storage=str(self.folder.checkpoints.resolve()),
            external_experiment_id=external_id,
            external_trial_id=external_id,
        )
        retry_when_busy(times=3)
        self._core = core_v2.init_context(
            config=config, client=connect(), tensorboard_mode=core.TensorboardMode.MANUAL
        )
        self._core.start()
        self._reporter: Reporter | None = Reporter(self._core)
        self._paused = False
        assert self._core.info is not None
        self._info = self._core.info
        page = f"{self._info.master_url}/det/experiments/{self._info.trial.experiment_id}"
        log.info("Tracking this run at %s", page)

    def begin(self, resumed_step: int | None) -> None:
        """Begin as `LocalTrial` does, and send the run folder's stored metrics to the master.

        Rank 0 calls it before it works. `resumed_step` is None for a fresh start.
        """
        super().begin(resumed_step)
        # Resend all stored metrics, as earlier attempts may have run untracked or lost the master.
        for row in self.folder.read_metrics():
            self._send(row["group"], row["step"], row["metrics"])

    def report(self, group: str, step: int, metrics: Metrics) -> None:
        """Write a step's metrics to the run folder, and send them to the master too."""
        super().report(group, step, metrics)
        self._send(group, step, metrics)

    def _send(self, group: str, step: int, metrics: Metrics) -> None:
        try:
            if self._reporter:
                self._reporter.metrics(group, step, metrics)
        except Exception as error:
            self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        if self._reporter:
            self._reporter.abandon()
        self._reporter = None
        log.warning(
            "Tracking stopped: %s. The run folder has every metric; the same command sends them.",
            first_line(error),
        )

    def report_progress(self, share: float) -> None:
        """Send the fraction done, from 0 to 1, to the Web UI, unless tracking has stopped."""
        if self._reporter:
            self._reporter.progress(share)

    def confirm_pause(self) -> None:
        """Mark the run folder as paused after a save. `close` then tells the master."""
        super().confirm_pause()
        self._paused = True

    def close(self, error: BaseException | None = None) -> None:
        """Close the local trial, and tell the master that it completed, failed or paused.

        `error` is what ended the work, if anything. A failure to reach the master is only logged.
        """
        super().close(error)
        try:
            if self._reporter:
                self._reporter.close()
            failure = None if self._paused else error
            self._core.close(type(failure) if failure else None, failure)
            if self._paused:  # Detached mode has just marked the trial as completed.
                trial_id = self._info.trial.trial_id
                paused = bindings.v1PatchTrialRequest(
                    trialId=trial_id, state=bindings.trialv1State.PAUSED
                )
                bindings.patch_PatchTrial(
                    upstream.session(self._core), body=paused, trialId=trial_id
                )
        except Exception as closing_error:
            self._give_up(closing_error)
