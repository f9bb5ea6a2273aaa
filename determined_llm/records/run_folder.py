"""What a run stores: the run folder's layout, its metrics, and each checkpoint's record.

A checkpoint's "record" is its file `detllm.json`. A run's "state" is its file `run.json`. A "job"
runs one of this package's tasks, and a "script" is the user's own training code. The model that a
run "delivers" is its result: the last model, or the best if the run keeps that.
"""

import contextlib
import json
import math
import operator
from pathlib import Path
from typing import Any

import pydantic

from determined_llm.storage import checksums, files
from determined_llm.storage.paths import is_url
from determined_llm.utils.console import log
from determined_llm.utils.errors import Damage

RECORD_FILE = "detllm.json"
JOB_FILE = "job.yaml"
PROMPTS_FILE = "trained_prompts.npz"
SAMPLES_FILE = "samples.json"
SCORES_FILE = "scores.json"
CURATION_FILE = "curation.json"
SCORES_PAGE = "scores.html"
ROLLOUTS_FILE = "rollouts.json"
STOPPING_FILE = "early_stopping.json"
SCORED_JOB_FILE = "scores_job.json"
SHOWN_ANSWERS_FILE = "shown_answers.json"
CLEANED_FOLDER = "detllm_cleaned"
THINNED_FILE = "history/metrics.jsonl"
"""A long run's checkpoint has some of the metrics here, where no release takes them for all."""
AGAINST_PREFIX = "against_"
"""An evaluation puts this before the files and the reported scores of its second model."""
LOSSES_FILE = "losses.jsonl"
LOSS_FILES = (LOSSES_FILE, AGAINST_PREFIX + LOSSES_FILE)
"""An evaluation keeps each row's loss in these files: its own model's, and the other model's."""
WORST_ROWS = "Rows with the highest loss"
"""This is the title of the table that `evaluation.worst` adds to the scores."""

TIMINGS = ("_runtime", "_second")
"""The suffixes of the Trainer's metrics that measure speed, and not the model's quality."""
WORST_SCORE = 1e38
"""A diverged trial reports this as its score. It is finite in single precision too."""
NO_RESULT = "exited before it had a result. Look for a call that ends the process in your code."
"""This ends the message about a job or trial that exited with status 0 too early."""

_TRAINING_STATE = (
    "*.pt", "*.pth", "trainer_state.json", "training_args.bin", "latest", "zero_to_fp32.py",
    "README.md", "report.html", "metrics.jsonl", "resumes.json", RECORD_FILE, SAMPLES_FILE,
    ROLLOUTS_FILE, STOPPING_FILE,
)  # fmt: skip
Metrics = dict[str, Any]
"""The values that were reported together, by name, as in `{"loss": 1.5}`."""


def is_training_state(name: str) -> bool:
    """Return whether a checkpoint's file, named by its relative path, is only for resuming."""
    return "/" in name or any(map(Path(name).match, _TRAINING_STATE))


def without_training_state(checkpoint: Path) -> list[Path]:
    """Return the files that make up a checkpoint's model and tokenizer."""
    entries = checkpoint.iterdir()
    return [path for path in entries if path.is_file() and not is_training_state(path.name)]


class CheckpointRecord(pydantic.BaseModel):
    """The record in a checkpoint: what a resume needs besides the Trainer's own files."""

    model_config = pydantic.ConfigDict(ser_json_inf_nan="strings")

    format_version: int = checksums.FORMAT_VERSION
    step: int
    owner: str
    """The `Trial.owner` that wrote the checkpoint. Another trial takes only the weights from it."""
    finished: bool
    """Whether training had reached its end."""
    settings: dict[str, Any]
    """The values that a resume must not change."""
    length: dict[str, float]
    """The training length that was asked for. A new length reopens a finished run."""
    tokens: int
    """The number of tokens that were trained on so far."""
    unlogged_loss: float
    """The sum of the steps' losses since `last_logged_step`, which the next log line averages."""
    last_logged_step: int
    previous: str | None
    """The name of the checkpoint before this one, for a resume that finds this one damaged."""
    best: str | None
    """The name of the best model's checkpoint if it is an earlier checkpoint, and otherwise None.
    """
    keeps_best: bool = False
    """Whether the best checkpoint, and not the last, is the run's result."""
    files: dict[str, int] = {}
    """The size in bytes of each of the checkpoint's files, by relative path."""
    checksums: dict[str, str] = {}
    """The checksum of each file. Older checkpoints have none, so only their sizes are known."""
    metrics_so_far: tuple[int, str] | None = None
    """The size and the checksum of `metrics.jsonl`, if it was too long to copy. See `history`."""

    @property
    def is_of_a_job(self) -> bool:
        """Whether a job wrote the checkpoint, and not a user's script."""
        return "global_batch_size" in self.settings

    @classmethod
    def read(cls, checkpoint: Path) -> "CheckpointRecord | None":
        """Return the record in a checkpoint's folder, or None if it is missing or damaged."""
        try:
            return cls.model_validate(checksums.read_stored(checkpoint / RECORD_FILE))
        except (OSError, Damage, pydantic.ValidationError):
            return None

    def write(self, checkpoint: Path) -> None:
        """Write this record into a checkpoint's folder."""
        checksums.write_stored(checkpoint / RECORD_FILE, json.loads(self.model_dump_json()))

    def damage(self, checkpoint: Path) -> str | None:
        """Return a phrase such as "a.pt is missing" if the folder differs from this record."""
        for name, size in self.files.items():
            path = checkpoint / name
            if not path.is_file():
                return f"{name} is missing"
            if path.stat().st_size != size:
                return f"{name} has {path.stat().st_size} bytes instead of {size}"
        return checksums.find_damage(checkpoint, self.checksums)


class RunFolder:
    """The folder of one run, with the paths of its files. It need not exist yet.

    A search holds one such folder for each trial, and a pipeline one for each stage. Any rank may
    read, but only the chief, which is rank 0, or the launcher may write.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.job = root / JOB_FILE
        self.metrics = root / "metrics.jsonl"
        self.checkpoints = root / "checkpoints"
        self.model = root / "model"
        self.log = root / "log.txt"
        self.resumes = root / "resumes.json"  # The steps at which the run was resumed.
        self.report = root / "report.html"
        self.rungs = root / "rungs.json"  # The scores by which a search stops trials early.
        self.cleaned = root / CLEANED_FOLDER  # What `detllm clean` keeps of the last checkpoint.
        self._state = root / "run.json"

    def trial(self, number: int) -> "RunFolder":
        """Return the folder of the trial with this number, in a search."""
        return RunFolder(self.root / "trials" / str(number))

    def trials(self) -> dict[int, "RunFolder"]:
        """Return the folders of a search's trials by number, in order. Other runs have none."""
        numbers = (int(path.name) for path in self.root.glob("trials/*") if path.name.isdigit())
        return {number: self.trial(number) for number in sorted(numbers)}

    def stage(self, name: str) -> "RunFolder":
        """Return the folder of the stage with this name, in a pipeline."""
        return RunFolder(self.root / "stages" / name)

    def has_ended(self, is_single: bool) -> bool:
        """Return whether a job that exited with status 0 is over, and not merely paused.

        `is_single` is False for a search, which is over once it has chosen its best trial.
        """
        state = self.state()
        return state.get("ending") != "paused" if is_single else "best_trial" in state

    def has_result(self) -> bool:
        """Return whether a job delivered its result, or a user's script trained to its end."""
        if self.model.is_dir() or "result" in self.state():
            return True
        record = self.last_record()
        if record is None or record.is_of_a_job:  # For a job, a checkpoint alone is not a result.
            return False
        return record.finished

    def is_cleaned(self) -> bool:
        """Return whether `detllm clean` has removed the last checkpoint, so that none can go on."""
        return self.cleaned.is_dir()

    def has_trained(self) -> bool:
        """Return whether the run or one of its trials has checkpoints, or had until cleaned."""
        runs = [self, *self.trials().values()]
        return any(run.is_cleaned() or any(run.checkpoints.glob("*")) for run in runs)

    def last_record(self) -> CheckpointRecord | None:
        """Return the record of the run's last checkpoint, which outlasts `detllm clean`."""
        if self.is_cleaned():
            return CheckpointRecord.read(self.cleaned)
        saved = list(self.saved_checkpoints().values())
        return CheckpointRecord.read(saved[-1]) if saved else None

    def delivered_step(self) -> float:
        """Return the step of the model that the run ends with. Infinity means the last step."""
        if step := self.state().get("model_step"):
            return int(step)
        # Read the last checkpoint's record instead, since a user's script writes no `model/`.
        record = self.last_record()
        if record and record.finished and record.keeps_best and record.best:
            return int(record.best.rpartition("-")[2])
        return math.inf

    def winner(self) -> "RunFolder":
        """Return the folder of a finished search's best trial. Any other run returns itself."""
        best = self.state().get("best_trial")
        return self.trial(best) if best else self

    def result(self) -> str:
        """Return the path or URL at which the run's result is, or will be."""
        run = self.winner()
        noted = run.state().get("result", run.model.name)
        return str(noted) if is_url(noted) else str(run.root / noted)

    def state(self) -> dict[str, Any]:
        """Return the content of `run.json`, or {} if there is none yet."""
        return checksums.read_stored(self._state) if self._state.exists() else {}

    def update_state(self, **changes: object) -> None:
        """Set these keys in `run.json`, and keep its other keys."""
        checksums.write_stored(self._state, self.state() | changes)

    def replace_state(self, state: dict[str, Any]) -> None:
        """Make `run.json` hold these keys and no others."""
        checksums.write_stored(self._state, state)

    def forget(self, key: str) -> None:
        """Remove a key from `run.json`, if it is there."""
        state = self.state()
        if key in state:
            del state[key]
            checksums.write_stored(self._state, state)

    def checkpoint_name(self, step: int) -> str:
        """Return the name of the folder in `checkpoints` for this step's checkpoint."""
        return f"checkpoint-{step}"

    def saved_checkpoints(self) -> dict[int, Path]:
        """Return the checkpoints' folders by step, oldest first."""
        found = {}
        for path in self.checkpoints.glob("checkpoint-*"):
            step = path.name.removeprefix("checkpoint-")
            if step.isdigit():
                found[int(step)] = path
        return dict(sorted(found.items()))

    def final_metrics(self, with_training: bool = True) -> Metrics:
        """Return the metrics of the last validation at or before `delivered_step()`.

        `with_training` adds the last training metrics, and their step under the key `step`.
        """
        delivered_step = self.delivered_step()
        training: dict[str, Any] = {}
        validation: dict[str, Any] = {}
        for row in self.read_metrics():
            if row["group"] == "training":
                training = row
            elif row["group"] == "validation" and row["step"] <= delivered_step:
                validation = row
        if not with_training:
            return dict(validation.get("metrics", {}))
        last = training or validation
        step = {"step": last["step"]} if last else {}
        return step | training.get("metrics", {}) | validation.get("metrics", {})

    def read_metrics(self) -> list[dict[str, Any]]:
        """Return the rows of `metrics.jsonl`, each with the keys `group`, `step` and `metrics`.

        Damaged lines are left out, with a warning. A long run's checkpoint gives its thinned copy.
        """
        path = self.metrics if self.metrics.exists() else self.root / THINNED_FILE
        if not path.exists():
            return []
        # The piece after the last newline is empty, or a line that a kill truncated.
        lines = path.read_bytes().split(b"\n")[:-1]
        rows = [parse_metrics_line(line) for line in lines]
        if None in rows:
            where = f"{path}, line {rows.index(None) + 1}"
            log.warning("%s is damaged. Left out: %d line(s).", where, rows.count(None))
        return [row for row in rows if row]

    def append_metrics(self, group: str, step: int, metrics: Metrics) -> None:
        """Add a row to `metrics.jsonl`. A group is a name such as `training` or `validation`."""
        with self.metrics.open("a", encoding="utf-8") as stream:
            stream.write(_metrics_line({"group": group, "step": step, "metrics": metrics}))

    def resumed_steps(self) -> list[int]:
        """Return the steps from which the run was resumed, in order."""
        if not self.resumes.exists():
            return []
        with contextlib.suppress(Damage, TypeError):
            return [operator.index(step) for step in files.read_json(self.resumes)]
        log.warning("%s is damaged, so the report does not mark earlier resumes.", self.resumes)
        return []

    def truncate_history(self, step: int) -> None:
        """Note a resume from `step`, and drop the metrics and resumes after it, which run again.

        A step of -1 is a fresh start, which drops all of them.
        """
        kept = [row for row in self.read_metrics() if row["step"] <= step]
        files.write_text(self.metrics, "".join(map(_metrics_line, kept)))
        earlier = [resumed for resumed in self.resumed_steps() if resumed < step]
        files.write_json(self.resumes, [*earlier, step] if step >= 0 else [])


def parse_metrics_line(line: bytes) -> dict[str, Any] | None:
    """Return the row that a line of `metrics.jsonl` holds, or None if the line is damaged."""
    with contextlib.suppress(ValueError):
        match json.loads(line):
            case {"group": str(), "step": int(), "metrics": dict()} as row:
                return dict(row)
    return None


def _metrics_line(row: dict[str, Any]) -> str:
    # Write NaN and Infinity as strings, as Determined does, since JSON has no such numbers.
    metrics = {
        name: json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in row["metrics"].items()
    }
    return json.dumps({**row, "metrics": metrics}) + "\n"
