"""`detllm check --rehearse`: a smoke test that trains for a few steps, pauses and resumes.

It runs on this machine, in a copy of the files that `det` would upload, so it also reveals files
that the upload lacks.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from determined_llm.config.experiment import WORKER, Experiment
from determined_llm.config.job import Job
from determined_llm.config.parallel import ParallelDims
from determined_llm.config.search import Searcher, as_constants
from determined_llm.config.validation import validate_job
from determined_llm.models.loading import ModelSpec
from determined_llm.plan import Hardware, without_gpu_settings
from determined_llm.preflight.shrinking import shrunken
from determined_llm.records.run_folder import RunFolder
from determined_llm.runtime.detignore import uploaded_files
from determined_llm.runtime.launch import REHEARSAL_VARIABLE
from determined_llm.runtime.local import PAUSE_VARIABLE
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError
from determined_llm.utils.trees import merged, to_yaml

_STEPS = 4
_PAUSE_AFTER = 2
_MAX_SLOTS = 2
_MAX_PARAMETERS = 4e8
_MAX_SOURCE_BYTES = 2**22
# These would not suit a run of four steps with two examples each.
_DROPPED_ARGUMENTS = (
    "eval_steps", "save_steps", "logging_steps", "num_train_epochs", "gradient_accumulation_steps",
)  # fmt: skip


def rehearse(experiment: Experiment) -> None:
    """Train for four steps in a temporary folder, with a pause and a resume after the second.

    The run is scaled down to at most two processes. For a job of ours, large data files are
    subsampled, and a large model is replaced by a tiny one with random weights. A search uses the
    first set of hyperparameters in `experiment.points()`.

    Raise `UserError` if the first launch or the resume fails, or if the job's task does not train.
    """
    with tempfile.TemporaryDirectory(prefix="detllm-rehearsal-") as scratch:
        upload = Path(scratch, "context")
        for path in uploaded_files(Path()):
            (upload / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, upload / path)
        file = Path(scratch, "rehearsal.yaml")
        config = _short_experiment(experiment, model_folder=Path(scratch, "model"))
        file.write_text(to_yaml(config), encoding="utf-8")
        run = RunFolder(Path(scratch, "run"))
        command = [sys.executable, "-m", "determined_llm", "run", str(file), "--out", str(run.root)]
        command += ["--slots", str(min(experiment.slots, _MAX_SLOTS))]

        def run_until(step: int, variables: dict[str, str]) -> None:
            env = os.environ | {"WANDB_MODE": "disabled", REHEARSAL_VARIABLE: "1"} | variables
            status = subprocess.call(command, cwd=upload, env=env, stdout=sys.stderr)
            if status or run.state().get("latest_step") != step:
                raise UserError(f"The rehearsal did not reach step {step}. Its log is above.")

        run_until(_PAUSE_AFTER, {PAUSE_VARIABLE: str(_PAUSE_AFTER)})
        run_until(_STEPS, {})
    print(f"Rehearsed {_STEPS} steps, with a pause and a resume after step {_PAUSE_AFTER}.")


def _short_experiment(experiment: Experiment, model_folder: Path) -> dict[str, Any]:
    """Return the experiment's config as a single trial of a few steps."""
    searcher = Searcher.parse(experiment.section("searcher"))
    point = experiment.points()[0]
    # Shrink only our own jobs. A user's script gets no change but `max_steps`, below.
    if experiment.command == WORKER:
        point = _small_job(validate_job(point, {}, experiment.slots), model_folder)
    return experiment.config | {
        "hyperparameters": as_constants(merged(point, {"training": {"max_steps": _STEPS}})),
        "searcher": searcher.model_dump(include={"metric", "smaller_is_better"}),
        "reproducibility": None,
    }


def _small_job(job: Job, model_folder: Path) -> dict[str, Any]:
    """Return the job's hyperparameters, scaled down for a quick run.

    If the model is large, a tiny replacement is used, and may be saved in `model_folder`.
    """
    if not job.spec.method:
        raise UserError(
            f"--rehearse serves training jobs. Run task {job.task} on a few rows instead."
        )
    is_on_cpu = job.uses_cpu or Hardware.detect(1).is_cpu
    if is_on_cpu:
        log.info("Rehearsing on CPUs, so settings for GPUs are left out.")
        job = without_gpu_settings(job)
    values: dict[str, Any] = job.model_dump(exclude_unset=True, exclude_none=True)
    values |= {"global_batch_size": 2, "samples": 0}
    if "parallel" in values:
        sizes = values["parallel"]
        values["parallel"] = {key: min(size, _MAX_SLOTS) for key, size in sizes.items()}
    if ParallelDims.of(job, _MAX_SLOTS).tensor > _MAX_SLOTS:
        smaller = {"tensor_parallel": {"autotp_size": _MAX_SLOTS}}
        values["deepspeed"] = merged(job.deepspeed or {}, smaller)
    training = values.setdefault("training", {})
    for name in _DROPPED_ARGUMENTS:
        training.pop(name, None)
    if training.get("eval_strategy", "steps") == "steps" and job.dataset.holdout != 0:
        training.update(eval_steps=_STEPS, eval_on_start=False)
    if job.evaluation.metrics:
        values["evaluation"]["rows"] = 2
    for split in ("train", "validation"):
        for source in values["data"].get(split, {}).values():
            _sample_if_large(source)
    spec = ModelSpec.of(job.base_model)
    # Even a small vision tower takes a CPU seconds for each tile of a picture.
    has_slow_tower = is_on_cpu and spec.pictures is not None
    if has_slow_tower or spec.without_weights().num_parameters() > _MAX_PARAMETERS:
        log.info("The model is large, so a shrunken one with random weights stands in.")
        values["model"] = shrunken(values["model"], spec, model_folder)
    return values


def _sample_if_large(source: dict[str, Any]) -> None:
    """Lower the `fraction` in a source's settings, so that only a few MB of its file are used."""
    path = Path(source["path"])
    size = path.stat().st_size if path.is_file() else 0
    if size > _MAX_SOURCE_BYTES:
        source["fraction"] = min(abs(source.get("fraction", 1)), _MAX_SOURCE_BYTES / size)
