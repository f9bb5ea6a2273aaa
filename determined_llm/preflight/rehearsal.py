"""Runs a few steps, with a pause and a resume, from a copy of the files that `det` would upload."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM

from determined_llm.config.experiment import WORKER, Experiment
from determined_llm.config.job import Job
from determined_llm.config.parallel import ParallelDims
from determined_llm.config.search import Searcher, as_constants
from determined_llm.config.validation import validate_job
from determined_llm.models.loading import ModelSpec
from determined_llm.plan import Hardware, without_gpu_settings
from determined_llm.records.run_folder import RunFolder
from determined_llm.runtime.launch import REHEARSAL_VARIABLE
from determined_llm.runtime.local import PAUSE_VARIABLE
from determined_llm.runtime.submitting import uploaded_files
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError
from determined_llm.utils.trees import merged, to_yaml

_STEPS, _PAUSE_AFTER, _SLOTS = 4, 2, 2
_MOST_PARAMETERS = 4e8
_MOST_BYTES = 2**22
_INTERVALS = ("eval_steps", "save_steps", "logging_steps", "num_train_epochs")


def rehearse(experiment: Experiment) -> None:
    searcher = Searcher.parse(experiment.section("searcher"))
    point = experiment.points()[0]
    with tempfile.TemporaryDirectory(prefix="detllm-rehearsal-") as scratch:
        context, run = Path(scratch, "context"), RunFolder(Path(scratch, "run"))
        for path in uploaded_files(Path()):
            (context / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, context / path)
        if experiment.command == WORKER:
            point = _shortened(validate_job(point, {}, experiment.slots), Path(scratch, "model"))
        config = experiment.config | {
            "hyperparameters": as_constants(merged(point, {"training": {"max_steps": _STEPS}})),
            "searcher": searcher.model_dump(include={"metric", "smaller_is_better"}),
            "reproducibility": None,
        }
        file = Path(scratch, "rehearsal.yaml")
        file.write_text(to_yaml(config), encoding="utf-8")
        command = [sys.executable, "-m", "determined_llm", "run", str(file), "--out", str(run.root)]
        command += ["--slots", str(min(experiment.slots, _SLOTS))]
        quiet = {"WANDB_MODE": "disabled", REHEARSAL_VARIABLE: "1"}
        for variables, step in (({PAUSE_VARIABLE: str(_PAUSE_AFTER)}, _PAUSE_AFTER), ({}, _STEPS)):
            status = subprocess.call(
                command, cwd=context, env=os.environ | quiet | variables, stdout=sys.stderr
            )
            if status or run.state().get("latest_step") != step:
                raise UserError(f"The rehearsal did not reach step {step}. Its log is above.")
    print(f"Rehearsed {_STEPS} steps, with a pause and a resume after step {_PAUSE_AFTER}.")


def _shortened(job: Job, model_folder: Path) -> dict[str, Any]:
    if not job.spec.method:
        raise UserError(
            f"--rehearse serves training jobs. Run task {job.task} on a few rows instead."
        )
    if job.uses_cpu or Hardware.detect(1).is_cpu:
        log.info("Rehearsing on CPUs, so settings for GPUs are left out.")
        job = without_gpu_settings(job)
    values: dict[str, Any] = job.model_dump(exclude_unset=True, exclude_none=True) | {
        "global_batch_size": 2,
        "samples": 0,
    }
    if "parallel" in values:
        values["parallel"] = {key: min(size, _SLOTS) for key, size in values["parallel"].items()}
    if ParallelDims.of(job, _SLOTS).tensor > _SLOTS:
        smaller = {"tensor_parallel": {"autotp_size": _SLOTS}}
        values["deepspeed"] = merged(job.deepspeed or {}, smaller)
    dropped = (*_INTERVALS, "gradient_accumulation_steps")
    values["training"] = {k: v for k, v in values.get("training", {}).items() if k not in dropped}
    if values["training"].get("eval_strategy", "steps") == "steps" and job.dataset.holdout != 0:
        values["training"] |= {"eval_steps": _STEPS, "eval_on_start": False}
    if job.evaluation.metrics:
        values["evaluation"]["rows"] = 2
    for split in ("train", "validation"):
        for source in values["data"].get(split, {}).values():
            if (path := Path(source["path"])).is_file() and path.stat().st_size > _MOST_BYTES:
                source["fraction"] = min(
                    abs(source.get("fraction", 1)), _MOST_BYTES / path.stat().st_size
                )
    spec = ModelSpec.of(job.base_model)
    if spec.without_weights().num_parameters() > _MOST_PARAMETERS:
        log.info("The model is large, so a shrunken one with random weights stands in.")
        values["model"] = _shrunken(values["model"], spec, model_folder)
    return values


def _shrunken(model: dict[str, Any], spec: ModelSpec, folder: Path) -> dict[str, Any]:
    config = spec.config.get_text_config()
    small = {"num_hidden_layers": 2, "hidden_size": 16 * config.num_attention_heads}
    optional: dict[str, Any] = {
        "head_dim": 16,
        "qk_rope_head_dim": 16,  # Latent attention rotates a part of that size.
        "rotary_dim": 8,
        "intermediate_size": 128,
        "ffn_hidden_size": 128,
        "num_kv_shared_layers": 0,
        "per_layer_config": {},
    }
    if kinds := getattr(config, "layer_types", None):  # The first, and one of another kind.
        optional["layer_types"] = [kinds[0], next((k for k in kinds if k != kinds[0]), kinds[0])]
    small |= {key: value for key, value in optional.items() if config.to_dict().get(key)}
    if "architecture" in model:
        return model | {"config": model.get("config", {}) | small}
    config.update(small)
    vars(config).pop("quantization_config", None)
    trusted = spec.settings.trust_remote_code
    AutoModelForCausalLM.from_config(config, trust_remote_code=trusted).save_pretrained(folder)
    spec.tokenizer.save_pretrained(folder)
    kept = {
        key: value for key, value in model.items() if key not in ("revision", "tokenizer", "config")
    }
    return kept | {"name": str(folder)}
