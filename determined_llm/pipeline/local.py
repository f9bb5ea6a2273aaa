"""A pipeline on one machine. The stages run in turn, each in the run folder `stages/NAME`."""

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

from determined_llm.config.experiment import Experiment
from determined_llm.config.resume import fixed_changes
from determined_llm.config.tasks import TASKS
from determined_llm.config.trees import differences
from determined_llm.config.validation import validate_job
from determined_llm.local import ranks
from determined_llm.local.run import open_run_folder, run_experiment
from determined_llm.models.location import ADAPTER_CONFIG, BASE_FOLDER
from determined_llm.pipeline.checking import Review
from determined_llm.pipeline.driver import Driver, Runner
from determined_llm.records.job_file import write_job_file
from determined_llm.records.listing import LISTING_FILE
from determined_llm.records.report import write_report
from determined_llm.records.run_folder import RunFolder
from determined_llm.records.stages import StageRecord
from determined_llm.runtime.local import lock_run_folder
from determined_llm.runtime.scores_store import SCORES_RECORD, SUMMARIES
from determined_llm.storage import files, paths
from determined_llm.storage.buckets import use_checkpoint_storage
from determined_llm.utils import disks, outages
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError, raise_problems

_SECONDS_BETWEEN_LOOKS = 0.2
_SECONDS_BETWEEN_NOTES = 30
_SCORING_LEDGER = re.compile(r"(against_)?(windows|answers|grades_\w+|lm_eval_\w+)\.jsonl\.parts")


def run_pipeline(pipeline: Experiment, slots: int | None, out: Path | None) -> None:
    folder, hparams = open_run_folder(pipeline, out), pipeline.points()[0]
    stages = validate_job(hparams, pipeline.config, 1, pipeline.problems).stages
    use_checkpoint_storage(pipeline.config)
    raise_problems(Review(pipeline, stages, on_cluster=False).problems)
    with contextlib.ExitStack() as held:
        held.callback(lock_run_folder(folder.root).release)
        if folder.job.exists() and "stages" not in folder.state():
            raise UserError(f"{folder.root} holds another kind of run. Use another --out.")
        folder.update_state(stages=folder.state().get("stages", []))
        write_job_file(folder.root, pipeline.config, hparams)
        runner = _InTurn(folder, slots)
        runner.signals = held.enter_context(ranks.passing_signals(runner.processes))
        metrics = Driver(stages, pipeline.config, runner).run()
        if metrics is None:
            log.info("Paused. Run the same command again to resume.")
        else:
            folder.go_on_from(-1)
            folder.append_metrics("validation", len(stages), metrics)
            log.info("Finished. The report is %s", folder.report)


class _InTurn(Runner):
    def __init__(self, folder: RunFolder, slots: int | None) -> None:
        self._folder, self._slots = folder, slots
        self._running: _Process | None = None
        self._has_paused_stage = False  # A signal may reach the stage alone.
        self.signals: list[int] = []

    def processes(self) -> list[multiprocessing.Process]:
        return [self._running.process] if self._running else []

    def has_room(self) -> bool:
        return not (self._running or self.signals or self._has_paused_stage)

    def start(self, record: StageRecord, experiment: Experiment, known_by: dict[str, Any]) -> None:
        folder = self._folder.stage(record.name)
        known_by = json.loads(json.dumps(known_by, default=str))
        if folder.root.exists() and (changes := _changes(folder, known_by)):
            aside = _set_aside(folder, self._folder.root, known_by)
            log.info(
                "Stage %s runs anew, as %.300s. The old run is in %s", record.name, changes, aside
            )
        state, is_done = folder.state(), _is_done(folder)
        is_remade = "stage_done" in state and not is_done  # It may come out differently.
        run = uuid.uuid4().hex if is_remade or "stage_run" not in state else state["stage_run"]
        folder.update_state(stage=known_by, stage_run=run)
        record.run, record.log = run, str(folder.log)
        if not (is_done or self.signals):
            slots = self._slots if experiment.needs_slots else None
            self._running = _Process(experiment, folder, slots, self._folder)

    def update(self, record: StageRecord) -> None:
        folder, running = self._folder.stage(record.name), self._running
        status = running.look() if running else 0
        record.slot_hours = self._folder.state().get("slot_hours", {}).get(record.run, 0.0)
        if status is None:
            record.state = "running"
            return
        self._running = None
        if _is_done(folder):
            record.state, record.metrics = (
                "finished",
                folder.winner().final_metrics(with_training=False),
            )
            result = record.where = folder.result()
            record.result = result if paths.is_url(result) else str(Path(result).resolve())
        elif self.signals or status == 0:
            record.state, self._has_paused_stage = "paused", True
        else:
            record.state = "failed"
            error = running.error() if running else None
            record.problem = error or f"it ended with status {status}."

    def wait(self, records: list[StageRecord]) -> bool:
        if self._running:
            self._running.process.join(_SECONDS_BETWEEN_LOOKS)
        return self._running is not None

    def publish(self, stages: list[dict[str, Any]]) -> None:
        self._folder.update_state(stages=stages)
        write_report(self._folder)


class _Process:
    """One stage's. It writes to its log, which is shown here as it grows."""

    def __init__(
        self, experiment: Experiment, folder: RunFolder, slots: int | None, pipeline: RunFolder
    ) -> None:
        devices = ranks.accelerator_count()
        usual = experiment.slots if experiment.is_single else devices or experiment.slots
        self._slots = (slots or usual) if experiment.needs_slots else 0
        self._pipeline, self._run = pipeline, folder.state()["stage_run"]
        for key in ("ending", "stage_done", "best_trial"):
            folder.forget(key)
        folder.log.touch()
        self._log, self._shown = folder.log, folder.log.stat().st_size
        self._decode = codecs.getincrementaldecoder("utf-8")("replace").decode
        self._noted = time.monotonic()
        context = ranks.process_context(devices)
        self._errors, errors = context.Pipe(duplex=False)  # The disk may be what has failed.
        self.process = context.Process(target=_be_stage, args=(experiment, folder, slots, errors))
        self.process.start()

    def error(self) -> str | None:
        with contextlib.suppress(EOFError):
            return self._errors.recv() if self._errors.poll() else None
        return None

    def look(self) -> int | None:
        """Its exit status, once it has one."""
        status, now = self.process.exitcode, time.monotonic()
        with self._log.open("rb") as stream:
            stream.seek(self._shown)
            print(self._decode(stream.read()), end="", file=sys.stderr, flush=True)
            self._shown = stream.tell()
        if status is not None or now - self._noted > _SECONDS_BETWEEN_NOTES:
            hours = self._pipeline.state().get("slot_hours", {})
            hours[self._run] = hours.get(self._run, 0) + (now - self._noted) * self._slots / 3600
            self._pipeline.update_state(slot_hours=hours)
            self._noted = now
        return status


def _be_stage(
    experiment: Experiment, folder: RunFolder, slots: int | None, errors: Connection
) -> None:
    ranks.become_child(share_of_cores=1)
    ranks.write_output_to(folder.log)
    try:
        with outages.recognizing(), disks.writing_to(folder.root):
            _run_stage(experiment, folder, slots)
    except UserError as error:
        errors.send(" ".join(str(error).split())[:4000])  # Short, so that the pipe holds it.
        with contextlib.suppress(OSError):
            log.error("error: %s", error)
        sys.exit(error.status)


def _run_stage(experiment: Experiment, folder: RunFolder, slots: int | None) -> None:
    try:
        status = run_experiment(experiment, slots, folder.root, resume=None, track=False)
    except SystemExit as ending:  # As after a pause, or at the end of a script.
        status = ending.code or 0  # type: ignore[assignment]
    # Noted here, since the driver may be killed before it looks.
    if status == 0 and folder.has_ended(experiment.is_single):
        if experiment.runs_worker and not _has_result(folder):
            raise UserError(f"its result is gone. Delete {folder.root} to run it anew.")
        folder.update_state(stage_done=True, stage_has_result=_has_result(folder))
    sys.exit(status)


def _has_result(folder: RunFolder) -> bool:
    result = paths.path_of(folder.result())
    return result.is_file() or result.is_dir()


def _is_done(folder: RunFolder) -> bool:
    """A result that was deleted is made again. A script may have stored none."""
    state = folder.state()
    return "stage_done" in state and (not state["stage_has_result"] or _has_result(folder))


def _changes(folder: RunFolder, new: dict[str, Any]) -> str:
    """Why the folder's run does not serve. One that is unfinished takes what a resume takes."""
    state = folder.state()
    old = state.get("stage", {})
    if not old:
        return "its folder held other files" if any(folder.root.iterdir()) else ""
    jobs = old["hyperparameters"], new["hyperparameters"]
    is_resumable = "stage_done" not in state and "seed" not in state  # A search takes no change.
    changes = fixed_changes(*jobs, False) if is_resumable else list(differences(*jobs).values())
    for section in ("searcher", "reproducibility", "data"):
        changes += differences({section: old[section]}, {section: new[section]}).values()
    changes += [f"{name} has changed" for name in differences(old["inputs"], new["inputs"])]
    changes += [f"it follows another run of {n}" for n in differences(old["after"], new["after"])]
    return "; ".join(changes)


def _set_aside(folder: RunFolder, root: Path, new: dict[str, Any]) -> Path:
    places = (root / "superseded" / f"{folder.root.name}-{n}" for n in itertools.count(1))
    aside = next(place for place in places if not place.exists())
    aside.parent.mkdir(exist_ok=True)
    old = folder.state().get("stage", {}).get("hyperparameters", {})
    output = old.get("output")
    if isinstance(output, str) and output == new["hyperparameters"].get("output"):
        _take_in_output(folder, Path(output).expanduser().resolve(), str(old.get("task")))
    # An old adapter must keep the base that it was trained on, and not get the new one.
    for config in root.glob(f"**/model/{ADAPTER_CONFIG}"):
        base, link = (
            Path(files.read_json(config)["base_model_name_or_path"]),
            config.parent / BASE_FOLDER,
        )
        if base.is_relative_to(folder.root.resolve()) and not os.path.lexists(link):
            link.symlink_to(aside.resolve() / base.relative_to(folder.root.resolve()))
    folder.root.rename(aside)
    return aside


def _take_in_output(folder: RunFolder, output: Path, task: str) -> None:
    """Only what the stage surely wrote. Another folder may hold the user's own files too."""
    if task in TASKS and TASKS[task].makes == "scores":
        written = _scoring_files(output)
    else:
        is_whole = output.is_file() or (output / LISTING_FILE).is_file()
        written = [Path(f"{output}.parts")]
        if is_whole and str(output) == folder.result():
            written.append(output)
    for path in filter(Path.exists, written):
        (folder.root / "output").mkdir(exist_ok=True)
        shutil.move(path, folder.root / "output")


def _scoring_files(output: Path) -> list[Path]:
    """A ledger's parts come after its rows, so that a kill leaves none that cannot be found."""
    found = [output / name for name in (*SUMMARIES, SCORES_RECORD)]
    for parts in output.glob("*.parts"):
        if _SCORING_LEDGER.fullmatch(parts.name):
            rows = parts.with_suffix("")
            found += [rows.with_suffix(".csv"), rows, parts]
    return found
