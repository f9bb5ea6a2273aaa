"""A hyperparameter search on one machine. Each trial is an ordinary run in `trials/N`.

A "point" is one trial's set of hyperparameters. A "slot" is a GPU, or a share of the CPU. A trial's
`run.json` holds its `ending`, which the trial writes if it exits early, and its `outcome`, which
the search writes once the trial will not run again.
"""

import collections
import contextlib
import dataclasses
import gc
import importlib
import multiprocessing.connection
import secrets
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from determined_llm.config.experiment import WORKER, Experiment
from determined_llm.config.job import Job
from determined_llm.config.named_inputs import own_files, sources_of
from determined_llm.config.search import Searcher, SearchSpace
from determined_llm.config.validation import validate_job
from determined_llm.data.reading.sources import is_on_hub, open_source
from determined_llm.data.tokens.digests import digest_of, files_digest, pictures_digest
from determined_llm.local import ranks
from determined_llm.local.repeating import note_launch
from determined_llm.records.damage import refuse_damaged, set_aside_if_damaged
from determined_llm.records.history import mend_metrics
from determined_llm.records.job_file import read_job_file, write_job_file
from determined_llm.records.report import write_report
from determined_llm.records.results import BEST_FILE, TrialResult, conclude
from determined_llm.records.run_folder import NO_RESULT, RunFolder
from determined_llm.runtime.launch import LocalLaunch
from determined_llm.runtime.local import lock_run_folder
from determined_llm.storage.interface import StoredPath
from determined_llm.utils import outages
from determined_llm.utils.console import log
from determined_llm.utils.errors import EXIT_USER_ERROR, Damage, Outage, UserError, raise_problems
from determined_llm.utils.trees import differences

_DEFAULT_RESTARTS = 5
_MOST_POINTS_TO_DIGEST = 100
_MOST_SECONDS_BEFORE_A_RETRY = 60
# A trial exits with these statuses, from sysexits.h, if an outage or a damaged file stopped it.
_EXIT_OUTAGE = 75
_EXIT_DAMAGE = 74


@dataclasses.dataclass
class _SearchTrial:
    """One trial of the search, with how often it was restarted since the search was launched."""

    number: int
    folder: RunFolder
    hparams: dict[str, Any]
    bracket: int | None
    """The index of the trial's ASHA bracket, or None if the search does not stop trials early."""
    restarts: int = 0
    outages: int = 0

    def result(self, metric: str | None) -> TrialResult:
        return TrialResult.read(self.number, self.folder, metric)


def run_search(
    experiment: Experiment, searcher: Searcher, folder: RunFolder, slots: int | None
) -> int:
    """Run or resume a search in `folder`, then print its ranking and write `best.yaml`.

    `slots` is the total number of slots that the trials share. Return the exit status 0, also after
    a pause. Raise `UserError` if no trial completed with a score. Raise `Outage` or `Damage` if an
    outage or a damaged file kept some trials from ending.
    """
    trials = _lay_out_trials(experiment, searcher, folder)
    note_launch(folder, experiment, slots)
    for trial in trials:
        _mend_ended(trial.folder)
    waiting = [trial for trial in trials if "outcome" not in trial.folder.state()]
    if len(waiting) < len(trials):
        log.info("%d of %d trials have ended already.", len(trials) - len(waiting), len(trials))
    finished = _Pool(experiment, searcher, slots).run(waiting)
    log.info("The report is %s", write_report(folder))
    if not finished:
        log.info("Paused. Run the same command again to resume.")
        return 0
    held_up = [trial for trial in trials if "outcome" not in trial.folder.state()]
    if held_up:
        first = held_up[0]
        error_type = Outage if first.outages else Damage
        raise error_type(
            f"{len(held_up)} of {len(trials)} trials could not go on, and the same command resumes "
            f"them. Trial {first.number}: {first.folder.state().get('error')}"
        )
    results = [trial.result(searcher.metric) for trial in trials]
    if all(result.outcome == "failed" for result in results):
        reason = trials[0].folder.state().get("error")
        # Clear the outcomes so that the next launch retries, as the cause is likely outside the
        # experiment file.
        for trial in trials:
            trial.folder.forget("outcome")
        raise UserError(f"Every trial failed. The first: {reason}")
    best = conclude(experiment.config, results, folder.root / BEST_FILE)
    folder.update_state(best_trial=best.number)
    return 0


def _mend_ended(folder: RunFolder) -> None:
    """Repair the metrics of a trial that has ended, and have it run again if its model is gone.

    The ranking rests on those metrics, and the search's result may be that model.
    """
    state = folder.state()
    if "outcome" not in state:
        if state.get("ending") not in ("stopped", "diverged"):
            return
        folder.update_state(outcome=state["ending"])  # The search was killed before it saw that.
    if folder.is_cleaned():  # Nothing is left to make its model from again.
        mend_metrics(folder, folder.cleaned)
        refuse_damaged(folder.model)
        return
    checkpoints = list(folder.saved_checkpoints().values())
    if checkpoints:
        mend_metrics(folder, checkpoints[-1])
    # Rerun a "completed" trial that has no result. An earlier release called a trial completed
    # whenever it exited with status 0.
    never_delivered = not (folder.has_result() or "model_step" in state)
    is_empty = state.get("outcome") == "completed" and never_delivered
    if is_empty or set_aside_if_damaged(folder.model):
        folder.forget("outcome")


def _lay_out_trials(
    experiment: Experiment, searcher: Searcher, folder: RunFolder
) -> list[_SearchTrial]:
    """Give each trial its values and its folder, which are the same at every launch."""
    hyperparameters = experiment.section("hyperparameters")
    space = SearchSpace.parse(hyperparameters, for_grid=searcher.name == "grid")
    space.count_trials(searcher.max_trials)  # This raises if the search has too many trials.
    seed = experiment.section("reproducibility").get("experiment_seed")
    given = {
        "hyperparameters": hyperparameters,
        "searcher": searcher.model_dump(exclude={"max_concurrent_trials"}, exclude_defaults=True),
        "experiment_seed": seed,
    }
    has_checkpoints = folder.has_trained()
    changes = differences(read_job_file(folder.root).get("given", given), given)
    if has_checkpoints and changes:
        raise UserError(
            f"{folder.root} holds a different job: {'; '.join(changes.values())}. "
            "Start a new search with --out, or undo the change to resume."
        )
    if seed is None:
        if has_checkpoints and searcher.name != "grid" and "seed" not in folder.state():
            raise Damage(
                f"{folder.root} has checkpoints, but no run.json with a search's seed. Restore "
                "that, or start a new search with --out."
            )
        seed = folder.state().get("seed", secrets.randbelow(2**31))

    brackets: list[Any] = searcher.trial_brackets() if searcher.rung_counts() else []
    count = len(brackets) or searcher.max_trials
    points = space.sample(count, seed) if count else space.grid()
    raise_problems(experiment.problems)
    if experiment.command == WORKER:
        # A task that does not train has results without checkpoints.
        has_results = has_checkpoints or (not changes and _has_completed_trial(folder))
        _record_inputs(experiment, points, folder, must_be_unchanged=has_results)
    if changes:
        _forget_trials(folder)

    trials = []
    for index, point in enumerate(points):
        number = index + 1
        bracket = brackets[index] if brackets else None
        folder.trial(number).update_state(hparams=point)
        trials.append(_SearchTrial(number, folder.trial(number), point, bracket))
    write_job_file(folder.root, experiment.config, given)
    folder.update_state(seed=seed)
    return trials


def _has_completed_trial(folder: RunFolder) -> bool:
    outcomes = [trial.state().get("outcome") for trial in folder.trials().values()]
    return "completed" in outcomes


def _record_inputs(
    experiment: Experiment, points: list[dict[str, Any]], folder: RunFolder, must_be_unchanged: bool
) -> None:
    """Store digests of the search's data and code, to keep its trials comparable.

    If `must_be_unchanged` is set, raise `UserError` if they differ from the stored digests.
    """
    data = _digest_data(_first_valid_job(experiment, points))
    code = _digest_code(experiment, points)
    if must_be_unchanged:
        state = folder.state()
        if state.get("data", data) != data:
            raise UserError(
                f"The data of the search in {folder.root} has changed, so its trials would not "
                "compare. Restore the files, or start a new search with --out."
            )
        edited = differences(state.get("code", code), code)
        if edited:
            raise UserError(
                f"{', '.join(edited)} has changed since the search in {folder.root} began, so its "
                "trials would not compare. Undo that, or start a new search with --out."
            )
    folder.update_state(data=data, code=code)


def _forget_trials(folder: RunFolder) -> None:
    """Forget how the trials of another search in this folder ended. None of them has trained."""
    folder.rungs.unlink(missing_ok=True)
    folder.forget("best_trial")
    for stale in folder.trials().values():
        for key in ("outcome", "ending", "hparams", "result"):
            stale.forget(key)


def _first_valid_job(experiment: Experiment, points: list[dict[str, Any]]) -> Job:
    errors = []
    for point in points:
        try:
            return validate_job(point, experiment.config, experiment.slots)
        except UserError as error:
            errors.append(error)
    raise errors[0]


def _digest_data(job: Job) -> str:
    """Return a digest of the job's data files and their pictures, except those on the Hub.

    The search must check the data itself, since a trial that has ended cannot notice a change.
    """
    from determined_llm.data.tokens.uses import is_prepared  # It imports torch, which is slow.

    paths: list[Path | StoredPath] = []
    pictures = []
    for key, split, source in sources_of(job):
        with _ignoring_mistakes():
            if not is_on_hub(source.path):
                opened = open_source(source, key, split)
                paths += opened.found
                if not (job.data_task.reads_plain_text or is_prepared(source)):
                    pictures.append(pictures_digest(opened.with_all_files()))
    # Without pictures it is the files' own digest, which earlier releases stored.
    return digest_of([files_digest(paths), pictures]) if any(pictures) else files_digest(paths)


def _digest_code(experiment: Experiment, points: list[dict[str, Any]]) -> dict[str, str]:
    """Return the digest of each of the user's own files that shapes a trial's result."""
    paths: set[Path] = set()
    for point in points[:_MOST_POINTS_TO_DIGEST]:
        with _ignoring_mistakes():
            paths.update(own_files(validate_job(point, experiment.config, experiment.slots)))
    return {str(path): files_digest([path]) for path in sorted(paths)}


@contextlib.contextmanager
def _warm_for_forking() -> Iterator[None]:
    """Import the training code once, so that the forked trials need not."""
    for module in ("determined_llm.tasks.train", "peft"):
        importlib.import_module(module)
    # Freeze the imported objects. Otherwise garbage collection in each forked trial would touch
    # them, and so copy their memory pages.
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()  # Otherwise some libraries report the frozen objects as leaks at the exit.


class _Pool:
    """Runs trials side by side. Each runs in a lane, which is one trial's share of the slots."""

    def __init__(self, experiment: Experiment, searcher: Searcher, slots: int | None) -> None:
        self._experiment = experiment
        self._searcher = searcher
        self._devices = ranks.accelerator_count()
        slots = slots or self._devices or experiment.slots
        if slots < experiment.slots or 0 < self._devices < slots:
            raise UserError(
                f"A trial needs {experiment.slots} slot(s), and the search has "
                f"{min(slots, self._devices or slots)} of the {slots} asked for. Change --slots."
            )
        self._lanes = min(slots // experiment.slots, searcher.max_concurrent_trials or slots)
        given = experiment.config.get("max_restarts")
        self._max_restarts = _DEFAULT_RESTARTS if given is None else given
        self._outages_in_a_row = 0

    def run(self, trials: list[_SearchTrial]) -> bool:
        """Run each trial until it has ended. Return False if a signal paused the search first."""
        waiting = collections.deque(trials)
        running: dict[int, tuple[_SearchTrial, multiprocessing.Process]] = {}

        def processes() -> list[multiprocessing.Process]:
            return [process for _, process in running.values()]

        will_fork = trials and not self._devices
        warming = _warm_for_forking() if will_fork else contextlib.nullcontext()
        with warming, ranks.passing_signals(processes) as signals:
            while running or (waiting and not signals):
                for lane in range(self._lanes):
                    if lane not in running and waiting and not signals:
                        trial = waiting.popleft()
                        running[lane] = (trial, self._start(trial, lane))
                sentinels = [process.sentinel for process in processes()]
                multiprocessing.connection.wait(sentinels, timeout=1)
                for lane, (trial, process) in list(running.items()):
                    if process.exitcode is None:
                        continue
                    del running[lane]
                    if not self._settle(trial, process.exitcode, interrupted=bool(signals)):
                        waiting.appendleft(trial)
        return not waiting

    def _start(self, trial: _SearchTrial, lane: int) -> multiprocessing.Process:
        for key in ("error", "ending"):  # These keys describe an earlier attempt.
            trial.folder.forget(key)
        context = ranks.process_context(self._devices)
        process = context.Process(target=self._run_trial, args=(trial, lane))
        process.start()
        return process

    def _settle(self, trial: _SearchTrial, status: int, interrupted: bool) -> bool:
        """Act on a trial's exit status. Return False if the trial must be started again."""
        state = trial.folder.state()
        if status == _EXIT_OUTAGE and self._retries_after_outage(trial):
            return False
        # After an outage or damage, record no outcome, so that the next launch resumes the trial.
        if status in (_EXIT_OUTAGE, _EXIT_DAMAGE):
            log.warning("Trial %d cannot go on for now: %s", trial.number, state.get("error"))
            return True
        self._outages_in_a_row = 0
        if status == 0 and state.get("ending") == "paused":
            return False

        has_crashed = status not in (0, EXIT_USER_ERROR)
        if has_crashed:
            trial.restarts += 1
            if interrupted:
                return False
            if trial.restarts <= self._max_restarts:
                cause = state.get("error") or f"Rank 0 {ranks.describe_exit(status)}."
                log.warning("Trial %d restarts. %s", trial.number, cause)
                return False
        self._record_outcome(trial, status, state)
        return True

    def _record_outcome(self, trial: _SearchTrial, status: int, state: dict[str, Any]) -> None:
        outcome = state.get("ending") or "completed"
        error = None
        if status != 0:
            crash = f"Rank 0 {ranks.describe_exit(status)}. See {trial.folder.log}"
            outcome = "failed"
            error = state.get("error") or crash
        elif outcome == "completed" and not trial.folder.has_result():
            outcome = "failed"
            error = f"It {NO_RESULT}"
        trial.folder.update_state(outcome=outcome, error=error)

        result = trial.result(self._searcher.metric)
        score = "has no value" if result.score is None else f"{result.score:.5g}"
        detail = error or f"{self._searcher.metric} {score}"
        log.info("Trial %d %s at step %d: %s", trial.number, outcome, result.steps, detail)

    def _retries_after_outage(self, trial: _SearchTrial) -> bool:
        """Count an outage that ended this trial, and return whether the trial may try again.

        A trial is retried up to `max_restarts` times. After more than `max_restarts * lanes`
        outages in a row across all trials, the outage counts as lasting, and trials are not
        retried.
        """
        trial.outages += 1
        self._outages_in_a_row += 1
        is_lasting = self._outages_in_a_row > self._max_restarts * self._lanes
        if is_lasting or trial.outages > self._max_restarts:
            return False
        log.info("Trial %d met an outage, and will try again.", trial.number)
        return True

    def _run_trial(self, trial: _SearchTrial, lane: int) -> None:
        """Run one trial in this child process, and exit with a status that `_settle` reads."""
        slots = self._experiment.slots
        ranks.become_child(share_of_cores=1 / self._lanes)
        ranks.show_devices(lane * slots, slots)
        time.sleep(min(2**trial.outages - 1, _MOST_SECONDS_BEFORE_A_RETRY))
        lock = lock_run_folder(trial.folder.root)
        ranks.write_output_to(trial.folder.log)
        config = self._experiment.config
        LocalLaunch(str(trial.folder.root), config, trial.hparams, bracket=trial.bracket).export()
        try:
            with outages.recognizing():
                if not trial.folder.has_trained():  # Training adds the resolved settings to it.
                    write_job_file(trial.folder.root, config, trial.hparams)
                status = ranks.run_ranks(self._experiment.command, slots, use_cpu=not self._devices)
            sys.exit(status)
        except UserError as error:
            log.error("error: %s", error)
            trial.folder.update_state(error=str(error))
            blameless = {Outage: _EXIT_OUTAGE, Damage: _EXIT_DAMAGE}
            sys.exit(blameless.get(type(error), error.status))
        finally:
            lock.release()


@contextlib.contextmanager
def _ignoring_mistakes() -> Iterator[None]:
    """Ignore a mistake in the job, which its trials will report.

    An outage is raised, since it would leave a digest that no resume could match.
    """
    try:
        yield
    except UserError as error:
        if isinstance(error, Outage):
            raise
