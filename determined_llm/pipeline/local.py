"""A pipeline on one machine. The stages run in turn, each in the run folder `stages/NAME`.

A stage is one experiment of the pipeline. Its "identity" is a dict of all that its result depends
on, and is stored in its `run.json`. If the identity changes, the old run is moved to `superseded/`
and the stage runs again, unless it is unfinished and a resume allows the change.
"""

import codecs
import contextlib
import itertools
import json
import multiprocessing
import os
import re
import shutil
import sys
import time
import uuid
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from determined_llm.config.curate import dropped_name, report_name
from determined_llm.config.experiment import Experiment
from determined_llm.config.resume import forbidden_changes
from determined_llm.config.tasks import TASKS
from determined_llm.config.validation import validate_job
from determined_llm.local import ranks
from determined_llm.local.repeating import note_launch
from determined_llm.local.run import open_run_folder, run_experiment
from determined_llm.models.names import ADAPTER_CONFIG, BASE_FOLDER
from determined_llm.pipeline import results
from determined_llm.pipeline.checking import Review
from determined_llm.pipeline.driver import Driver, Runner
from determined_llm.records.job_file import write_job_file
from determined_llm.records.report import write_report
from determined_llm.records.results import searched_values
from determined_llm.records.run_folder import LOSS_FILES, RunFolder
from determined_llm.records.stages import StageRecord
from determined_llm.runtime.local import lock_run_folder
from determined_llm.runtime.scores_store import SCORES_RECORD, SUMMARIES
from determined_llm.storage import files, paths
from determined_llm.storage.buckets import use_checkpoint_storage
from determined_llm.storage.checksums import read_stored
from determined_llm.storage.listing import LISTING_FILE
from determined_llm.utils import outages
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError, raise_problems
from determined_llm.utils.trees import differences

_POLL_SECONDS = 0.2
_SECONDS_BETWEEN_SLOT_HOUR_UPDATES = 30
_SCORING_LEDGER = re.compile(r"(against_)?(windows|answers|grades_\w+|lm_eval_\w+)\.jsonl\.parts")


def run_pipeline(pipeline: Experiment, slots: int | None, out: Path | None) -> None:
    """Run or resume a pipeline in the run folder `out`. `slots` overrides the stages' slots."""
    folder = open_run_folder(pipeline, out)
    hparams = pipeline.points()[0]
    stages = validate_job(hparams, pipeline.config, 1, pipeline.problems).stages
    use_checkpoint_storage(pipeline.config)
    review = Review(pipeline, stages, on_cluster=False)
    problems = list(review.problems)
    for name, experiment in review.experiments.items():
        problems += [f"Stage {name}: {problem}" for problem in experiment.near_misses]
    raise_problems(problems)
    with contextlib.ExitStack() as held:
        held.callback(lock_run_folder(folder.root).release)
        if folder.job.exists() and "stages" not in folder.state():
            raise UserError(f"{folder.root} holds another kind of run. Use another --out.")
        # This key marks the folder as a pipeline's.
        folder.update_state(stages=folder.state().get("stages", []))
        write_job_file(folder.root, pipeline.config, hparams)
        note_launch(folder, pipeline, slots)
        runner = _LocalRunner(folder, slots)
        runner.signals = held.enter_context(ranks.passing_signals(runner.processes))
        metrics = Driver(stages, pipeline.config, runner).run()
        if metrics is None:
            log.info("Paused. Run the same command again to resume.")
        else:
            folder.truncate_history(-1)  # This forgets the metrics of an earlier launch.
            folder.append_metrics("validation", len(stages), metrics)
            log.info("Finished. The report is %s", folder.report)


class _LocalRunner(Runner):
    """Runs one stage at a time, in a child process. `folder` is the pipeline's run folder."""

    def __init__(self, folder: RunFolder, slots: int | None) -> None:
        self._folder = folder
        self._slots = slots
        self._experiments: dict[str, Experiment] = {}
        self._running: _StageProcess | None = None
        # A signal may pause the stage without reaching this process.
        self._has_paused_stage = False
        self.signals: list[int] = []
        """The signals that this process has received. Any of them pauses the pipeline."""

    def processes(self) -> list[multiprocessing.Process]:
        """Return the processes to which a signal must be passed on."""
        return [self._running.process] if self._running else []

    def has_room(self) -> bool:
        return not (self._running or self.signals or self._has_paused_stage)

    def start(self, record: StageRecord, experiment: Experiment, identity: dict[str, Any]) -> None:
        folder = self._folder.stage(record.name)
        # Round-trip through JSON, so that the identity can be compared with the stored one.
        identity = json.loads(json.dumps(identity, default=str))
        changes = _describe_changes(folder, identity) if folder.root.exists() else ""
        if changes:
            aside = _set_aside(folder, self._folder.root, identity)
            log.info(
                "Stage %s runs anew, as %.300s. The old run is in %s", record.name, changes, aside
            )

        if changed := _find_changed_result(folder):
            raise UserError(
                f"{changed} was edited or replaced after the stage wrote it. Move "
                f"{folder.result()} away, and the stage runs again. If another job writes there, "
                "give one of the two another `output`."
            )
        state = folder.state()
        is_done = _is_done(folder)
        if is_done and "stage_digests" not in state:  # An earlier release noted none.
            folder.update_state(stage_digests=_result_digests(folder))
        # A result that is made again may come out differently, so it counts as a new run.
        is_remade = "stage_done" in state and not is_done
        is_new_run = is_remade or "stage_run" not in state
        record.run = uuid.uuid4().hex if is_new_run else state["stage_run"]
        record.log = str(folder.log)
        folder.update_state(stage=identity, stage_run=record.run)
        self._experiments[record.name] = experiment
        if not is_done and not self.signals:
            slots = self._slots if experiment.needs_slots else None
            self._running = _StageProcess(experiment, folder, slots, self._folder)

    def update(self, record: StageRecord) -> None:
        folder = self._folder.stage(record.name)
        process = self._running
        status = process.poll() if process else 0
        record.slot_hours = self._folder.state().get("slot_hours", {}).get(record.run, 0.0)
        if status is None:
            record.state = "running"
            return
        self._running = None
        if _is_done(folder):
            self._read_result(folder, record)
        elif self.signals or status == 0:
            record.state = "paused"
            self._has_paused_stage = True
        else:
            error = process.error() if process else None
            record.state = "failed"
            record.problem = error or f"it ended with status {status}."

    def _read_result(self, folder: RunFolder, record: StageRecord) -> None:
        record.state = "finished"
        record.metrics = folder.winner().final_metrics(with_training=False)
        record.where = folder.result()
        is_url = paths.is_url(record.where)
        record.result = record.where if is_url else str(Path(record.where).resolve())
        experiment = self._experiments[record.name]
        if not experiment.is_single:
            hparams = folder.winner().state()["hparams"]
            record.winning_values = searched_values(experiment.config, hparams)

    def wait(self, records: list[StageRecord]) -> bool:
        if self._running:
            self._running.process.join(_POLL_SECONDS)
        return self._running is not None

    def publish(self, stages: list[dict[str, Any]]) -> None:
        self._folder.update_state(stages=stages)
        write_report(self._folder)


class _StageProcess:
    """Starts the child process that runs one stage, and shows the stage's log as it grows."""

    def __init__(
        self, experiment: Experiment, folder: RunFolder, slots: int | None, pipeline: RunFolder
    ) -> None:
        devices = ranks.accelerator_count()
        # Without --slots, a search spreads its trials over all devices.
        default_slots = experiment.slots if experiment.is_single else devices or experiment.slots
        self._slots = (slots or default_slots) if experiment.needs_slots else 0
        self._pipeline = pipeline
        self._run_id = folder.state()["stage_run"]
        self._counted_until = time.monotonic()
        # These keys describe an earlier attempt.
        for key in ("ending", "stage_done", "stage_digests", "best_trial"):
            folder.forget(key)

        folder.log.touch()
        self._log = folder.log
        self._shown_bytes = folder.log.stat().st_size
        # Decode incrementally, since a read may end in the middle of a character.
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode

        context = ranks.process_context(devices)
        # An error comes back through a pipe, since the disk may be what has failed.
        self._errors, errors = context.Pipe(duplex=False)
        arguments = (experiment, folder, slots, errors)
        self.process = context.Process(target=_stage_main, args=arguments)
        self.process.start()

    def error(self) -> str | None:
        """Return the message of the `UserError` that ended the stage, if one did."""
        with contextlib.suppress(EOFError):
            return self._errors.recv() if self._errors.poll() else None
        return None

    def poll(self) -> int | None:
        """Show the log's new lines and count the time used. Return the exit status, if any yet."""
        status = self.process.exitcode
        with self._log.open("rb") as stream:
            stream.seek(self._shown_bytes)
            print(self._decode(stream.read()), end="", file=sys.stderr, flush=True)
            self._shown_bytes = stream.tell()
        now = time.monotonic()
        seconds = now - self._counted_until
        if status is not None or seconds > _SECONDS_BETWEEN_SLOT_HOUR_UPDATES:
            hours = self._pipeline.state().get("slot_hours", {})
            hours[self._run_id] = hours.get(self._run_id, 0) + seconds * self._slots / 3600
            self._pipeline.update_state(slot_hours=hours)
            self._counted_until = now
        return status


def _stage_main(
    experiment: Experiment, folder: RunFolder, slots: int | None, errors: Connection
) -> None:
    """Run a stage in the child process, and send any `UserError`'s message to `errors`."""
    ranks.become_child(share_of_cores=1)
    ranks.write_output_to(folder.log)
    try:
        with outages.recognizing(), outages.writing_to(folder.root):
            _run_stage(experiment, folder, slots)
    except UserError as error:
        one_line = " ".join(str(error).split())
        errors.send(one_line[: ranks.LONGEST_ERROR])
        with contextlib.suppress(OSError):
            log.error("error: %s", error)
        sys.exit(error.status)


def _run_stage(experiment: Experiment, folder: RunFolder, slots: int | None) -> None:
    status: int | str
    try:
        status = run_experiment(experiment, slots, folder.root, resume=None, track=False)
    except SystemExit as ending:  # A pause raises this, and so may the end of a script.
        status = ending.code or 0
    # The stage marks itself as done, since the driver may be killed before it looks.
    if status == 0 and folder.has_ended(experiment.is_single):
        if experiment.runs_worker and not _has_result(folder):
            raise UserError(f"its result is gone. Delete {folder.root} to run it anew.")
        folder.update_state(
            stage_done=True,
            stage_has_result=_has_result(folder),
            stage_digests=_result_digests(folder),
        )
    sys.exit(status)


def _has_result(folder: RunFolder) -> bool:
    result = paths.path_of(folder.result())
    return result.is_file() or result.is_dir()


def _is_done(folder: RunFolder) -> bool:
    """Return whether the stage has finished, and any result that it stored is still there."""
    state = folder.state()
    if "stage_done" not in state:
        return False
    if not state["stage_has_result"]:
        return True
    return _has_result(folder) and results.has_all_files(
        folder.result(), state.get("stage_digests", {})
    )


def _result_digests(folder: RunFolder) -> dict[str, str]:
    """Return the digests of the stage's result. A trained model has checksums of its own."""
    return results.result_digests(folder.result()) if "result" in folder.winner().state() else {}


def _find_changed_result(folder: RunFolder) -> str | None:
    return results.find_changed(folder.result(), folder.state().get("stage_digests", {}))


def _describe_changes(folder: RunFolder, new: dict[str, Any]) -> str:
    """Return why the folder's run cannot be reused for the identity `new`, or "" if it can.

    An unfinished single trial accepts the changes that any resume accepts.
    """
    state = folder.state()
    old = state.get("stage", {})
    if not old:
        return "its folder held other files" if any(folder.root.iterdir()) else ""
    old_job = old["hyperparameters"]
    new_job = new["hyperparameters"]
    is_search = "seed" in state
    if "stage_done" in state or is_search:
        changes = list(differences(old_job, new_job).values())
    else:
        changes = forbidden_changes(old_job, new_job, any_length=False)
    for section in ("searcher", "reproducibility", "data"):
        changes += differences({section: old[section]}, {section: new[section]}).values()
    for name in differences(old["inputs"], new["inputs"]):
        changes.append(f"{name} has changed")
    for stage in differences(old["after"], new["after"]):
        changes.append(f"it follows another run of {stage}")
    return "; ".join(changes)


def _set_aside(folder: RunFolder, pipeline_root: Path, new: dict[str, Any]) -> Path:
    """Move a stage's outdated run folder to `superseded/`, and return its new place."""
    superseded = pipeline_root / "superseded"
    superseded.mkdir(exist_ok=True)
    places = (superseded / f"{folder.root.name}-{number}" for number in itertools.count(1))
    aside = next(place for place in places if not place.exists())

    old_job = folder.state().get("stage", {}).get("hyperparameters", {})
    output = old_job.get("output")
    is_needed_again = isinstance(output, str) and output == new["hyperparameters"].get("output")
    if is_needed_again and not _find_changed_result(folder):  # It may be another job's by now.
        _move_output_into(folder, Path(output).expanduser().resolve(), str(old_job.get("task")))

    # Link each adapter that was trained on this run's model to the model's new location. Otherwise
    # it would load the new run's model as its base.
    old_root = folder.root.resolve()
    for config in pipeline_root.glob(f"**/model/{ADAPTER_CONFIG}"):
        base = Path(files.read_json(config)["base_model_name_or_path"])
        link = config.parent / BASE_FOLDER
        if base.is_relative_to(old_root) and not os.path.lexists(link):
            link.symlink_to(aside.resolve() / base.relative_to(old_root))
    folder.root.rename(aside)
    return aside


def _move_output_into(folder: RunFolder, output: Path, task: str) -> None:
    """Move what the stage wrote to its `output` into its run folder, to free that place.

    Only what the stage surely wrote is moved, as a folder may hold the user's own files too.
    """
    if task in TASKS and TASKS[task].makes == "scores":
        written = _scoring_files(output)
    else:
        written = [Path(f"{output}.parts")]
        keys = TASKS[task].optional if task in TASKS else set()
        writes_beside = "curate" in keys  # Its list of dropped rows, and its report.
        is_whole = output.is_file() or (output / LISTING_FILE).is_file()
        if is_whole and str(output) == folder.result():
            if writes_beside:
                written += [output.with_name(dropped_name(output.name))]
                written += [output.with_name(report_name(output.name))]
            written.append(output)
    for path in filter(Path.exists, written):
        (folder.root / "output").mkdir(exist_ok=True)
        shutil.move(path, folder.root / "output")


def _scoring_files(output: Path) -> list[Path]:
    """Return the files that an evaluation writes to this folder, in the order to move them.

    A data file, such as `answers.jsonl`, is found through its `.parts` folder. That folder is moved
    last, so that after a kill the next attempt still finds the files that are left.
    """
    record = output / SCORES_RECORD
    recorded = read_stored(record)["checksums"] if record.is_file() else {}
    losses = [name for name in LOSS_FILES if name in recorded]
    found = [output / name for name in (*losses, *SUMMARIES, SCORES_RECORD)]
    for parts in output.glob("*.parts"):
        if _SCORING_LEDGER.fullmatch(parts.name):
            rows = parts.with_suffix("")
            found += [rows.with_suffix(".csv"), rows, parts]
    return found
