"""A trial that Determined manages, on its Core API.

A trial is one run of a job. The "chief" is its rank 0, and the "master" is Determined's central
server. A checkpoint's "record" is its `CheckpointRecord`. A checkpoint's name is its UUID. A
"rank" is one process of the trial.
"""

import contextlib
import logging
import os
import tempfile
import time
import uuid
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import determined
from determined import core
from determined.common import api
from determined.common.api import authentication, bindings, certs

from determined_llm.records.damage import refuse_damaged
from determined_llm.records.history import restore_history
from determined_llm.records.run_folder import CheckpointRecord, Metrics, RunFolder
from determined_llm.runtime import hangs, upstream
from determined_llm.runtime.launch import Ranks, trial_hyperparameters
from determined_llm.runtime.master import retry_when_busy
from determined_llm.runtime.reporter import Reporter
from determined_llm.runtime.trial import Checkpoint, Trial
from determined_llm.runtime.uploads import METADATA_FILE, Upload, Uploader
from determined_llm.storage import files
from determined_llm.utils.console import log
from determined_llm.utils.errors import REFUSAL_PREFIX, Outage, UserError, on_one_line

T = TypeVar("T")

_MOUNTED_STORAGE = ("shared_fs", "directory")
_SECONDS_TO_SHIP_LOGS = 5


class ClusterTrial(Trial):
    """A trial whose metrics go to the master, and whose checkpoints go to checkpoint storage.

    Both are sent on threads, while training goes on. `workdir` is only a place to stage files.
    """

    ephemeral = True

    def __init__(self, info: determined.ClusterInfo, workdir: Path) -> None:
        ranks = Ranks.from_launcher()
        self.ranks = ranks
        self.hparams = trial_hyperparameters()
        self.config = upstream.experiment_config(info)
        self.owner = f"{info.cluster_id}/{info.trial.trial_id}"
        self.workdir = workdir
        self._info = info
        self._fetched: dict[str, Path] = {}
        # Hide Determined's warning that TensorFlow is absent. It uses torch's writer instead.
        logging.getLogger("determined.tensorboard").addFilter(
            lambda record: "TensorFlow writer" not in record.getMessage()
        )
        distributed = core.DistributedContext(
            rank=ranks.rank,
            size=ranks.size,
            local_rank=ranks.local_rank,
            local_size=ranks.local_size,
            cross_rank=ranks.node,
            cross_size=ranks.nodes,
            chief_ip=os.environ.get("DET_CHIEF_IP") or info.container_addrs[0],
        )
        tensorboard = core.TensorboardMode.AUTO if ranks.is_chief else core.TensorboardMode.MANUAL
        retry_when_busy(times=7)  # About a minute. After that the trial fails, and restarts.
        self._core = core.init(distributed=distributed, tensorboard_mode=tensorboard)
        self._core.start()
        self._reporter = Reporter(self._core)
        self._uploader = Uploader(upstream.storage_manager(self._core), ranks)
        # Metrics are also kept in files, which each checkpoint carries on for the report.
        self._folder = RunFolder(workdir)
        self._start: Checkpoint | None = None

    def _waiting_for_ranks(self) -> contextlib.AbstractContextManager[None]:
        """Apply `timeout` to a wait on Determined's channel, which has no timeout of its own."""
        return hangs.waiting_at_most(self.timeout if self.ranks.size > 1 else None)

    def _all_checkpoints(self) -> Sequence[bindings.v1Checkpoint]:
        """Return every checkpoint that the master knows of this trial, deleted ones too."""
        session = upstream.session(self._core)
        return bindings.get_GetTrialCheckpoints(session, id=self._info.trial.trial_id).checkpoints

    def allgather(self, value: T) -> list[T]:
        """Return every rank's picklable `value`, in rank order. All ranks must call it."""
        with self._waiting_for_ranks():
            return self._core.distributed.allgather(value)

    def starting_point(self) -> Checkpoint | None:
        """Fetch the checkpoint that the master offers, or return None. All ranks must call it.

        A checkpoint of another trial is a warm start, which gives only weights and no record. If
        this trial's own checkpoint is damaged, the newest undamaged one before it is returned.
        """
        name = self._info.latest_checkpoint
        if name is None:
            self._refuse_restart_without_checkpoint()
            return None
        if self._metadata(name).get("owner") != self.owner:
            weights = self.fetch(name)
            refuse_damaged(weights)
            return Checkpoint(name, weights, record=None)
        self._start = self._resumable(name, lambda damaged: self._metadata(damaged).get("previous"))
        return self._start

    def _refuse_restart_without_checkpoint(self) -> None:
        """Raise `UserError` if an earlier attempt saved checkpoints, and none of them is left.

        The master offers no checkpoint in that case, so the trial would silently start over.
        """
        if upstream.run_id(self._info) <= 1:
            return
        lost = self._all_checkpoints()
        if lost:
            newest = max(lost, key=lambda checkpoint: checkpoint.metadata["steps_completed"])
            raise UserError(self._describe_loss(newest.uuid))

    def _metadata(self, name: str) -> dict[str, Any]:
        try:
            return self._core.checkpoint.get_metadata(name)
        except api.errors.NotFoundException:
            raise UserError(f"The master has no checkpoint {name}. Check the UUID.") from None

    def _describe_loss(self, name: str) -> str:
        return (
            f"Checkpoint {name} is gone from checkpoint storage. Restore it, or create a new "
            "experiment to start again."
        )

    def fetch(self, name: str) -> Path:
        """Return a local folder with the checkpoint's files. All ranks must call it.

        The folder may be the stored original, so it must not be changed. Raise `UserError` if the
        checkpoint is gone from storage.
        """
        if name not in self._fetched:
            # The first rank of each node downloads for all of that node's ranks.
            mine = self._download(name) if self.ranks.local_rank == 0 else None
            copies = self.allgather((self.ranks.node, self.ranks.local_rank, mine))
            by_node = {node: path for node, local_rank, path in copies if local_rank == 0}
            if None in by_node.values():
                raise UserError(self._describe_loss(name))
            self._fetched[name] = Path(str(by_node[self.ranks.node]))
        return self._fetched[name]

    def _download(self, name: str) -> Path | None:
        """Return a folder with the checkpoint's files, or None if they are gone from storage."""
        alone = core.DownloadMode.NoSharedDownload
        try:
            if self.config["checkpoint_storage"]["type"] in _MOUNTED_STORAGE:
                with self._core.checkpoint.restore_path(name, alone) as stored:
                    return stored  # The stored folder itself, which stays valid after the block.
            copy = Path(tempfile.mkdtemp(prefix="detllm-checkpoint-"))
            self._core.checkpoint.download(name, copy, alone)
            return copy
        except determined.errors.CheckpointNotFound:
            return None

    def stored_checkpoints(self) -> dict[int, str]:
        """Ask the master for this trial's completed checkpoints, and return UUIDs by step.

        Only the chief calls it.
        """
        return {
            each.metadata["steps_completed"]: each.uuid
            for each in self._all_checkpoints()
            if each.state == bindings.checkpointv1State.COMPLETED
        }

    def describe(self, name: str) -> str:
        """Return the UUID unchanged, since users find a checkpoint by it. Any rank may call it."""
        return name

    def begin(self, resumed_step: int | None) -> None:
        """Start Determined's profiler if it is enabled. All ranks call it before they work.

        The chief also copies the resumed checkpoint's metrics into `workdir`, and drops those after
        `resumed_step`. None means a fresh start.
        """
        if self.ranks.is_chief:
            self.workdir.mkdir(parents=True, exist_ok=True)
            if self._start:
                restore_history(self._folder, self._start.path)
            self.history.go_on_from(resumed_step)
        if (self.config.get("profiling") or {}).get("enabled"):
            self._core.profiler.on()  # core.init() does not read this setting.

    def report(self, group: str, step: int, metrics: Metrics) -> None:
        """Write a step's metrics to `workdir`, and send them to the master. The chief calls it."""
        self._folder.append_metrics(group, step, metrics)
        self._reporter.metrics(group, step, metrics)

    def report_progress(self, share: float) -> None:
        """Send the fraction done, from 0 to 1, to the Web UI. Only the chief calls it."""
        self._reporter.progress(share)

    def should_pause(self) -> bool:
        """Return whether the master wants to pause or preempt the trial. All ranks must call it.

        It also raises the error of a background upload that has failed.
        """
        self._uploader.raise_failure()
        # Leave the acknowledgement to `confirm_pause`, after the save. Once the signal is
        # acknowledged, the master takes even a crash for a pause.
        with self._waiting_for_ranks():
            return self._core.preempt.should_preempt(auto_ack=False)

    def is_stopped(self, validation: Metrics) -> bool:
        """Return whether an ASHA search has stopped this trial. Only the chief calls it.

        The master decides from the metrics that were reported, so `validation` is not read.
        """
        if not self.searcher.rung_counts():
            return False
        # The master sends no signal for a stop. It only changes the trial's state.
        self._reporter.flush()
        session = upstream.session(self._core)
        state = bindings.get_GetTrial(session, trialId=self._info.trial.trial_id).trial.state
        return state == bindings.trialv1State.STOPPING_COMPLETED

    def note_ending(self, ending: str) -> None:
        """Do nothing, since the master needs only the clean exit."""

    def commit(
        self,
        folder: Path,
        record: CheckpointRecord,
        keep: int | None,
        spared: Collection[Path] = (),
    ) -> str:
        """Start uploading `folder` as a checkpoint, and return its UUID. All ranks must call it.

        The upload runs in the background and then deletes `folder`. `record` gets the files' sizes.
        `keep` and `spared` are ignored, since the master deletes old checkpoints.
        """
        if self.ranks.is_chief:
            self.history.save(folder, record)
        name = self.allgather(str(uuid.uuid4()))[0]  # Every rank has now finished writing.
        files.apply_umask(folder)
        # Each file is uploaded by the lowest rank that sees it, as nodes may or may not share a
        # disk.
        mine = set()
        for rank, sizes in enumerate(self.allgather(files.file_sizes(folder))):
            if rank == self.ranks.rank:
                mine = sizes.keys() - record.files.keys()
            record.files = sizes | record.files
        metadata = record.model_dump(include={"owner", "finished", "previous"}, exclude_none=True)
        metadata["steps_completed"] = record.step
        if record.keeps_best and record.best:
            metadata["best"] = record.best
        if self.ranks.is_chief:
            files.write_json(folder / METADATA_FILE, metadata)

        def register(sizes: dict[str, int]) -> None:
            self._reporter.after_metrics(
                upstream.report_checkpoint, self._core, name, sizes, metadata
            )

        self._uploader.start(Upload(folder, name, record, mine=mine, register=register))
        return name

    def settle(self) -> None:
        """Wait until every rank has finished its checkpoint upload. All ranks must call it."""
        # Meet under the timeout first, to detect a hung rank. The waits below have no time limit.
        self.allgather(None)
        self._uploader.wait()
        with self.waiting_at_most(None):
            self.allgather(None)

    def lasting_id(self) -> str:
        """Return `CLUSTER_ID-TRIAL_ID`, which is stable across resumes. The chief calls it."""
        return self.owner.replace("/", "-")

    def store_result(self, folder: Path) -> str:
        """Upload a folder as a checkpoint, and return its UUID. Only the chief calls it.

        The model registry can hold nothing but checkpoints.
        """
        return self._core.checkpoint.upload(folder, {"steps_completed": 0, "owner": "result"})

    @contextlib.contextmanager
    def storing(self, metadata: dict[str, Any]) -> Iterator[Path]:
        """Yield an empty folder, and then store it as a checkpoint with `metadata`.

        Only the chief calls it, to let users download a result that is not a model. `metadata` is
        updated in place.
        """
        earlier = self._all_checkpoints()
        # Use a counter as the step, so that the newest checkpoint has the highest step.
        metadata.update(steps_completed=len(earlier) + 1, owner="result", finished=True)
        with self._core.checkpoint.store_path(metadata) as (folder, _):
            yield folder

    def confirm_pause(self) -> None:
        """Tell the master that the coming exit is a pause. All ranks must call it after saving."""
        if self.ranks.is_chief:
            self._core.preempt.acknowledge_preemption_signal()
        self.allgather(None)  # A rank that left sooner could end the trial as completed.

    def close(self, error: BaseException | None = None) -> None:
        """Wait for the last upload, and close the metrics reporter and the Core API context.

        All ranks call it last. If `error` says that a rank is missing, the upload is abandoned.
        """
        with contextlib.ExitStack() as closing:
            closing.callback(self._core.close)
            closing.callback(self._reporter.close)
            if isinstance(error, hangs.MissingRank):
                self._uploader.abandon()
            else:
                self._uploader.wait()


def log_failure(info: determined.ClusterInfo, error: UserError) -> None:
    """Log the error that ends a cluster's trial, and prevent a restart unless it is an `Outage`.

    The shipped experiment files have a `log_policies` entry that cancels restarts when a log line
    matches `REFUSAL_PREFIX`. If the experiment lacks that policy, this function asks the master to
    kill the trial.
    """
    if isinstance(error, Outage):
        log.error("failure: %s", error)
        return
    # Log the error on one line, because the master repeats only the matching line at the end of the
    # log.
    log.error("error: %s", on_one_line(error))
    policies = upstream.experiment_config(info).get("log_policies") or []
    if any(policy.get("pattern") == REFUSAL_PREFIX for policy in policies):
        return
    time.sleep(_SECONDS_TO_SHIP_LOGS)
    session = authentication.login_from_task(info.master_url, certs.default_load(info.master_url))
    bindings.post_KillTrial(session, id=info.trial.trial_id)
