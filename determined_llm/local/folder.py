"""Decides whether a job may use a run folder, and finds the checkpoint that `--resume` names.

A run folder holds one run's checkpoints, metrics and model. `hparams` are the job's settings.
"""

from pathlib import Path
from typing import Any

from determined_llm.config.resume import forbidden_changes
from determined_llm.models.names import resolve
from determined_llm.records.damage import refuse_damaged, set_aside_if_damaged
from determined_llm.records.job_file import read_job_file
from determined_llm.records.places import RUN_ENTRIES, is_run_folder, kinds_of
from determined_llm.records.run_folder import RECORD_FILE, CheckpointRecord, RunFolder
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError
from determined_llm.utils.trees import differences

_NEW_RUN_OR_UNDO = (
    "Start a new run with --out, or undo the change to resume. "
    "To train for longer, add --resume with the run's folder."
)


def refuse_foreign_folder(folder: RunFolder) -> None:
    """Raise `UserError` if a run in this folder would overwrite files that no run wrote.

    A new run may begin in a folder of the user's, but never over one of their files.
    """
    # `kinds_of` names the kind of finished result that the folder holds, such as "an export".
    if kinds := kinds_of(folder.root):
        raise UserError(f"{folder.root} holds {kinds[0]}, and no run. Use another --out.")
    if CheckpointRecord.read(folder.root):
        raise UserError(f"{folder.root} is a checkpoint. Name it in --resume, and not in --out.")
    # Accept a folder that a run has used. `is_run_folder` needs two of a run's files, since a
    # user's file may share one name. If only the job file or only `run.json` is there, it is
    # recognized by its `format_version` key.
    has_job_file = folder.job.is_file() and folder.job.read_bytes().startswith(b"format_version:")
    if is_run_folder(folder.root) or has_job_file or "format_version" in folder.state():
        return
    for name in RUN_ENTRIES:
        path = folder.root / name
        if name != ".lock" and path.exists():
            raise UserError(f"{path} exists, and would be replaced. Use another --out.")


def refuse_changed_job(folder: RunFolder, hparams: dict[str, Any], any_length: bool) -> None:
    """Raise `UserError` if the folder holds progress of a job that `hparams` may not continue.

    If the job may continue, a damaged `model/` is moved aside, as the run can rebuild it from the
    last checkpoint. A cleaned run cannot, so there `Damage` is raised. `any_length` says that
    `--resume` has already rewound the folder for this length, which the job file may still lack.
    """
    is_cleaned = folder.is_cleaned()
    has_progress = is_cleaned or folder.saved_checkpoints() or folder.state().get("latest_step")
    if not has_progress:
        if folder.model.exists():
            raise UserError(f"{folder.model} exists, and would be replaced. Use another --out.")
        return  # Nothing was learned here, so nothing can be mixed up.
    if is_cleaned:
        _compare_jobs(folder.root, hparams, any_length=False, remedy="Start a new run with --out.")
        refuse_damaged(folder.model)
    else:
        _compare_jobs(folder.root, hparams, any_length, remedy=_NEW_RUN_OR_UNDO)
        set_aside_if_damaged(folder.model)


def _compare_jobs(stored_in: Path, hparams: dict[str, Any], any_length: bool, remedy: str) -> None:
    """Raise if `hparams` changes a setting that a resume must keep, and log other changes.

    `stored_in` is the folder with the earlier job's file. If `any_length` is true, the number of
    steps or epochs may change too. `remedy` is the advice that ends the error message.
    """
    # The job file's key "given" holds the earlier settings as the user wrote them.
    given = read_job_file(stored_in).get("given", hparams)
    if refused := forbidden_changes(given, hparams, any_length):
        raise UserError(f"{stored_in} holds a different job: {'; '.join(refused)}. {remedy}")
    if changes := differences(given, hparams):
        log.info("Settings changed since the last start: %s.", "; ".join(changes.values()))


def find_checkpoint(name: str, hparams: dict[str, Any]) -> tuple[Path, CheckpointRecord]:
    """Return the folder and the `CheckpointRecord` of the checkpoint that `--resume NAME` means.

    If `name` is a run folder, its newest undamaged checkpoint is used. Raise `UserError` if `name`
    is not a checkpoint, if it is damaged, or if `hparams` changes a setting that a resume must
    keep.
    """
    if RunFolder(Path(name)).is_cleaned():
        raise UserError(
            f"--resume: `detllm clean` has removed the last checkpoint of {name}. To train on "
            "from its model, name it in `model.name` of a new run."
        )
    saved = RunFolder(Path(name)).saved_checkpoints()
    path = _newest_undamaged(list(saved.values())).resolve() if saved else Path(resolve(name))
    record = CheckpointRecord.read(path)
    if record is None:
        raise UserError(
            f"--resume: {name} is not a checkpoint, as it has no {RECORD_FILE}. Name a folder "
            "under checkpoints/. To start from its weights alone, set `model.name`."
        )
    if damage := record.damage(path):
        raise UserError(f"--resume: {name} is damaged: {damage}. Name another checkpoint.")
    remedy = "Undo that, or start from its weights with `model.name`."
    _compare_jobs(path, hparams, any_length=True, remedy=remedy)
    return path, record


def _newest_undamaged(checkpoints: list[Path]) -> Path:
    """Return the newest undamaged checkpoint, or else the oldest, which the caller checks."""
    for path in reversed(checkpoints[1:]):
        record = CheckpointRecord.read(path)
        damage = record.damage(path) if record else f"{RECORD_FILE} is missing or unreadable"
        if damage is None:
            return path
        log.warning("Checkpoint %s is damaged: %s. Trying the one before.", path, damage)
    return checkpoints[0]
