"""What a run stores: the run folder's layout, its metrics, and each checkpoint's record."""

import contextlib
import json
import math
import operator
import shutil
from pathlib import Path
from typing import Any

import pydantic

from determined_llm.storage import checksums, files
from determined_llm.storage.paths import StoredPath, is_url
from determined_llm.utils.console import log
from determined_llm.utils.errors import Damage, UserError

FORMAT_VERSION = 1
RECORD_FILE = "detllm.json"
JOB_FILE = "job.yaml"
PROMPTS_FILE = "trained_prompts.npz"
SAMPLES_FILE = "samples.json"
SCORES_FILE = "scores.json"
SCORES_PAGE = "scores.html"
ROLLOUTS_FILE = "rollouts.json"
STOPPING_FILE = "early_stopping.json"
SCORED_JOB_FILE = "scores_job.json"
SHOWN_ANSWERS_FILE = "shown_answers.json"

TIMINGS = ("_runtime", "_second")
"""The endings of the Trainer's metrics that tell its speed, and nothing of the model."""
WORST_SCORE = 1e38
"""What a diverged trial reports. It is finite in single precision too."""
NO_RESULT = "exited before it had a result. Look for a call that ends the process in your code."

_TRAINING_STATE = (
    "*.pt", "*.pth", "trainer_state.json", "training_args.bin", "latest", "zero_to_fp32.py",
    "README.md", "report.html", "metrics.jsonl", "resumes.json", RECORD_FILE, SAMPLES_FILE,
    ROLLOUTS_FILE, STOPPING_FILE,
)  # fmt: skip
Metrics = dict[str, Any]


def check_format(version: object, path: object, newest: int = FORMAT_VERSION) -> None:
    if not isinstance(version, int) or version > newest:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to "
            f"{newest}. Upgrade determined-llm."
        )


def write_stored(path: Path, content: dict[str, Any]) -> None:
    """Write a JSON file that carries the format's version and its own checksum."""
    files.write_json(path, checksums.seal({"format_version": FORMAT_VERSION, **content}))


def read_stored(path: Path | StoredPath) -> dict[str, Any]:
    """Read such a file, or an older one that has no checksum. Raises `Damage`."""
    stored = files.read_json(path)
    if isinstance(stored, dict) and isinstance(stored.get("format_version"), int):
        check_format(stored["format_version"], path)  # A later format may have other checksums.
    content = checksums.unseal(stored)
    if content is None:
        raise Damage(f"{path} is damaged: it does not match its checksum. Restore or delete it.")
    return content


def is_training_state(name: str) -> bool:
    """Whether a checkpoint's file, named by its relative path, serves a resume alone."""
    return "/" in name or any(map(Path(name).match, _TRAINING_STATE))


def without_training_state(checkpoint: Path) -> list[Path]:
    """The files that make up a checkpoint's model and tokenizer."""
    return [p for p in checkpoint.iterdir() if p.is_file() and not is_training_state(p.name)]


class CheckpointRecord(pydantic.BaseModel):
    """What a resume needs besides the Trainer's own files."""

    model_config = pydantic.ConfigDict(ser_json_inf_nan="strings")

    format_version: int = FORMAT_VERSION
    step: int
    owner: str
    """The trial that wrote it. Another trial's checkpoint is a warm start."""
    finished: bool
    settings: dict[str, Any]
    """Values that a resume must not change."""
    length: dict[str, float]
    """The training length that was asked for. A new length reopens a finished run."""
    tokens: int
    unlogged_loss: float
    last_logged_step: int
    previous: str | None
    best: str | None
    """The best model's checkpoint, when that is an earlier one."""
    keeps_best: bool = False
    """Whether that, and not the last checkpoint, is the run's result."""
    files: dict[str, int] = {}
    checksums: dict[str, str] = {}
    """Empty in older checkpoints, of which only the sizes are known."""

    @classmethod
    def read(cls, checkpoint: Path) -> "CheckpointRecord | None":
        """The folder's record, or None if it has no sound one."""
        try:
            return cls.model_validate(read_stored(checkpoint / RECORD_FILE))
        except (OSError, Damage, pydantic.ValidationError):
            return None

    def write(self, checkpoint: Path) -> None:
        write_stored(checkpoint / RECORD_FILE, json.loads(self.model_dump_json()))

    def damage(self, checkpoint: Path) -> str | None:
        """How the folder differs from what was saved, if it does."""
        for name, size in self.files.items():
            path = checkpoint / name
            if not path.is_file():
                return f"{name} is missing"
            if path.stat().st_size != size:
                return f"{name} has {path.stat().st_size} bytes instead of {size}"
        return checksums.find_damage(checkpoint, self.checksums)


class RunFolder:
    """The paths of one local run. Only the chief rank writes here."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.job = root / JOB_FILE
        self.metrics = root / "metrics.jsonl"
        self.checkpoints = root / "checkpoints"
        self.model = root / "model"
        self.log = root / "log.txt"
        self.resumes = root / "resumes.json"
        self.report = root / "report.html"
        self.rungs = root / "rungs.json"
        self._state = root / "run.json"

    def trial(self, number: int) -> "RunFolder":
        return RunFolder(self.root / "trials" / str(number))

    def trials(self) -> dict[int, "RunFolder"]:
        numbers = (int(path.name) for path in self.root.glob("trials/*") if path.name.isdigit())
        return {number: self.trial(number) for number in sorted(numbers)}

    def stage(self, name: str) -> "RunFolder":
        return RunFolder(self.root / "stages" / name)

    def has_ended(self, is_single: bool) -> bool:
        """Of a job that exited with status 0, which it also does after a pause."""
        state = self.state()
        return state.get("ending") != "paused" if is_single else "best_trial" in state

    def has_result(self) -> bool:
        """Whether a job delivered its result, or a user's script trained to its end."""
        if self.model.is_dir() or "result" in self.state():
            return True
        record = self._last_record()
        if record is None or "global_batch_size" in record.settings:  # Only a job records that.
            return False
        return record.finished

    def _last_record(self) -> CheckpointRecord | None:
        saved = list(self.saved_checkpoints().values())
        return CheckpointRecord.read(saved[-1]) if saved else None

    def delivered_step(self) -> float:
        """Return the step of the model that the run ends with. Infinity stands for the last."""
        if step := self.state().get("model_step"):
            return int(step)
        record = self._last_record()  # A script writes no `model/`.
        if record and record.finished and record.keeps_best and record.best:
            return int(record.best.rpartition("-")[2])
        return math.inf

    def winner(self) -> "RunFolder":
        """A finished search's best trial. Any other run is its own."""
        best = self.state().get("best_trial")
        return self.trial(best) if best else self

    def result(self) -> str:
        """Where the run's result is, or will be."""
        run = self.winner()
        noted = run.state().get("result", run.model.name)
        return str(noted) if is_url(noted) else str(run.root / noted)

    def state(self) -> dict[str, Any]:
        return read_stored(self._state) if self._state.exists() else {}

    def update_state(self, **changes: object) -> None:
        write_stored(self._state, self.state() | changes)

    def forget(self, key: str) -> None:
        if key in (state := self.state()):
            del state[key]
            write_stored(self._state, state)

    def checkpoint_name(self, step: int) -> str:
        return f"checkpoint-{step}"

    def saved_checkpoints(self) -> dict[int, Path]:
        """Checkpoint folders by step, oldest first."""
        found = {
            int(step): path
            for path in self.checkpoints.glob("checkpoint-*")
            if (step := path.name.removeprefix("checkpoint-")).isdigit()
        }
        return dict(sorted(found.items()))

    def final_metrics(self, with_training: bool = True) -> Metrics:
        """The last step's, with the validation of the model that was kept."""
        kept = self.delivered_step()
        last = {
            row["group"]: row
            for row in self.read_metrics()
            if row["group"] != "validation" or row["step"] <= kept
        }
        training, validation = (last.get(group, {}) for group in ("training", "validation"))
        if not with_training:
            return dict(validation.get("metrics", {}))
        step = {"step": (training or validation)["step"]} if training or validation else {}
        return step | training.get("metrics", {}) | validation.get("metrics", {})

    def read_metrics(self) -> list[dict[str, Any]]:
        if not self.metrics.exists():
            return []
        # The piece after the last newline is empty, or a line that a kill cut short.
        rows = [_parse_metrics_line(line) for line in self.metrics.read_bytes().split(b"\n")[:-1]]
        if None in rows:
            where = f"{self.metrics}, line {rows.index(None) + 1}"
            log.warning("%s is damaged. Left out: %d line(s).", where, rows.count(None))
        return [row for row in rows if row]

    def append_metrics(self, group: str, step: int, metrics: Metrics) -> None:
        with self.metrics.open("a", encoding="utf-8") as stream:
            stream.write(_metrics_line({"group": group, "step": step, "metrics": metrics}))

    def resumed_steps(self) -> list[int]:
        if not self.resumes.exists():
            return []
        with contextlib.suppress(Damage, TypeError):
            return [operator.index(step) for step in files.read_json(self.resumes)]
        log.warning("%s is damaged, so the report does not mark earlier resumes.", self.resumes)
        return []

    def go_on_from(self, step: int) -> None:
        """Forget what came after this step, since it will run again. -1 is a fresh start."""
        kept = [row for row in self.read_metrics() if row["step"] <= step]
        files.write_text(self.metrics, "".join(map(_metrics_line, kept)))
        earlier = [resumed for resumed in self.resumed_steps() if resumed < step]
        files.write_json(self.resumes, [*earlier, step] if step >= 0 else [])

    def copy_history(self, target: Path) -> None:
        for path in filter(Path.exists, [self.metrics, self.resumes]):
            shutil.copyfile(path, target / path.name)

    def mend_metrics(self, checkpoint: Path) -> None:
        """The metrics must begin with the checkpoint's copy of them, which has a checksum."""
        record, copy = CheckpointRecord.read(checkpoint), checkpoint / self.metrics.name
        if record is None or copy.name not in record.checksums:
            return
        if checksums.find_damage(checkpoint, {copy.name: record.checksums[copy.name]}):
            return
        saved = copy.read_bytes()
        if self.metrics.exists():
            if self.metrics.read_bytes().startswith(saved):
                return
            log.warning("%s is damaged. It is restored from %s.", self.metrics, checkpoint)
        files.write_text(self.metrics, saved.decode())


def _parse_metrics_line(line: bytes) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError):
        match json.loads(line):
            case {"group": str(), "step": int(), "metrics": dict()} as row:
                return dict(row)
    return None


def _metrics_line(row: dict[str, Any]) -> str:
    # JSON has no NaN or Infinity. Determined spells them as strings too.
    metrics = {
        name: json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in row["metrics"].items()
    }
    return json.dumps({**row, "metrics": metrics}) + "\n"
