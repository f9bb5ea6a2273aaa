"""A job's DeepSpeed config: its file, its overrides, and the values that only the YAML may set."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pydantic

from determined_llm.config.job import Job
from determined_llm.config.trees import flatten, merged
from determined_llm.utils.errors import UserError, near_match, raise_problems
from determined_llm.utils.extras import require

_PATH = "hyperparameters.training.deepspeed"
_BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
# DeepSpeed passes over keys that it does not know, so this is an allow list.
_KNOWN = {
    *_BATCH_KEYS, "gradient_clipping", "zero_optimization", "steps_per_print",
    "wall_clock_breakdown", "communication_data_type", "data_types.grad_accum_dtype",
    "tensor_parallel.autotp_size", "bf16.enabled", "fp16.enabled", "fp16.loss_scale",
    "fp16.loss_scale_window", "fp16.initial_scale_power", "fp16.hysteresis", "fp16.min_loss_scale",
    "zero_allow_untested_optimizer",
}  # fmt: skip
# ZeRO hands the optimizer flat slices, which suits only those that treat each number alone.
_ELEMENTWISE = ("adamw_torch", "adamw_8bit", "adamw_bnb", "lion_", "paged_", "sgd", "adagrad")


class DeepSpeed:
    """The settings as the user gave them."""

    def __init__(self, job: Job) -> None:
        given = job.training.get("deepspeed") or {}
        self._source = job.deepspeed_file or _PATH
        self._job = job
        self.values = merged(_read(given) if isinstance(given, str) else given, job.deepspeed or {})
        self._flat = flatten(self.values)
        self.stage = self._flat.get("zero_optimization.stage", 0)
        self.tensor_parallel = self._flat.get("tensor_parallel.autotp_size", 1)

    @classmethod
    def of(cls, job: Job) -> "DeepSpeed | None":
        return cls(job) if job.training.get("deepspeed") or job.deepspeed else None

    def offloads(self, what: str) -> bool:
        return self._flat.get(f"zero_optimization.offload_{what}.device", "none") != "none"

    def complete(self) -> dict[str, Any]:
        """The config for the Trainer, which fills in each `auto` from its arguments."""
        ours = {
            "train_batch_size": None,  # DeepSpeed derives it, and counts a parallel group once.
            "train_micro_batch_size_per_gpu": "auto",
            "gradient_accumulation_steps": "auto",
            "gradient_clipping": "auto",
            "bf16": {"enabled": "auto"},
            "fp16": {"enabled": "auto"},
            # Or the job's optimizer is replaced by one that must be compiled first.
            "zero_force_ds_cpu_optimizer": False,
            # Or a checkpoint holds no whole weights.
            "zero_optimization": {
                "stage": self.stage,
                "stage3_gather_16bit_weights_on_model_save": True,
            },
        }
        return {k: v for k, v in merged(self.values, ours).items() if v is not None}

    def check(self, slots: int) -> None:
        require("deepspeed", _PATH)
        if self._job.uses_cpu:  # DeepSpeed reads this once, on import.
            os.environ.setdefault("DS_ACCELERATOR", "cpu")
        raise_problems([f"{self._source}: {text}" for text in self._form_problems()])
        problems = [*self._conflicts(), *self._pairings(slots)]
        raise_problems([f"{self._source}: {text}" for text in problems])

    def _form_problems(self) -> Iterator[str]:
        from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

        for section in sorted({"optimizer", "scheduler"} & self.values.keys()):
            yield f"{section}: it would replace the one under `training`. Remove it."
        sections = {*_KNOWN, "optimizer", "scheduler"}
        for key in self._flat:
            if key not in _KNOWN and key.partition(".")[0] not in sections:
                yield f"{key}: not applied by jobs.{near_match(key, _KNOWN) or ' Remove it.'}"
        if type(self.tensor_parallel) is not int or self.tensor_parallel < 1:
            yield f"tensor_parallel.autotp_size: expected 1 or more, got {self.tensor_parallel!r}."
        zero = self.values.get("zero_optimization", {})
        if type(self.stage) is not int or not isinstance(zero, dict):
            yield "zero_optimization: expected a mapping with a `stage` of 0, 1, 2 or 3."
            return
        try:
            DeepSpeedZeroConfig(**zero)
        except pydantic.ValidationError as error:
            for found in error.errors():
                key = ".".join(["zero_optimization", *map(str, found["loc"])])
                yield f"{key}: {found['msg']}, got {found['input']!r}. Correct it."

    def _conflicts(self) -> Iterator[str]:
        training = self._job.training
        written = {
            "train_batch_size": ("global_batch_size", self._job.global_batch_size),
            **{
                key: (f"training.{name}", training.get(name, default))
                for key, name, default in (
                    ("train_micro_batch_size_per_gpu", "per_device_train_batch_size", None),
                    ("gradient_accumulation_steps", "gradient_accumulation_steps", None),
                    ("gradient_clipping", "max_grad_norm", 1.0),
                    ("bf16.enabled", "bf16", None),
                    ("fp16.enabled", "fp16", False),
                )
            },
        }
        for key, (name, value) in written.items():
            if self._flat.get(key, "auto") not in ("auto", value):
                yield f"{key}: {self._flat[key]!r} conflicts with the job. Set `{name}` alone."
        if self._flat.get("zero_optimization.stage3_gather_16bit_weights_on_model_save") is False:
            yield "stage3_gather_16bit_weights_on_model_save: results need it. Remove the key."

    def _pairings(self, slots: int) -> Iterator[str]:
        job, parallel = self._job, self.tensor_parallel > 1
        optimizer = job.training.get("optim", "adamw_torch")
        if optimizer == "onebit_adam":
            yield "1-bit Adam needs the whole momentum on each rank, and ZeRO splits it. Keep one."
        elif (self.stage or parallel or optimizer == "muon") and not optimizer.startswith(
            _ELEMENTWISE
        ):
            yield f"{optimizer} needs whole matrices, and would get slices. Use AdamW or Lion."
        if self.offloads("optimizer") and ("8bit" in optimizer or "paged" in optimizer):
            yield f"offload_optimizer holds fp32 state, which {optimizer} lacks. Keep one."
        for what, stage in (("optimizer", 1), ("param", 3)):
            if self.offloads(what) and self.stage < stage:
                yield f"offload_{what} does nothing in stage {self.stage}. Use stage {stage}."
            if self._flat.get(f"zero_optimization.offload_{what}.device") == "nvme":
                yield f"offload_{what}.device: state on NVMe is not checkpointed. Use cpu."
        if slots % self.tensor_parallel:
            yield f"autotp_size {self.tensor_parallel} does not divide {slots} slot(s). Change one."
        if parallel and (self.stage == 3 or job.lora is not None or job.has_reference):
            yield (
                "tensor parallelism works neither with ZeRO-3 nor with LoRA or a reference model, "
                "as in DPO. Remove one."
            )
        whole_weights = {
            "`model.quantization`": job.model and job.model.quantization,
            "an int8 `teacher`": job.teacher and job.teacher.quantization == "int8",
            "`training.torch_compile`": job.training.get("torch_compile"),
        }
        for name, used in whole_weights.items():
            if used and (parallel or self.stage == 3):
                yield f"{name} needs whole weights on each rank. Use ZeRO-2."
        for name, used in (("fp8", job.fp8), ("model.dtype", job.model and job.model.dtype)):
            if used:
                yield f"DeepSpeed would override `{name}`. Use `training.bf16` or `fp16`."


def without_deepspeed(job: Job) -> Job:
    training = {name: value for name, value in job.training.items() if name != "deepspeed"}
    return job.model_copy(update={"training": training, "deepspeed": None})


def _read(name: str) -> dict[str, Any]:
    try:
        values = json.loads(Path(name).read_bytes())
    except OSError as error:
        raise UserError(f"{_PATH}: cannot read {name}: {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{name}: not valid JSON ({error}). Correct it.") from None
    if not isinstance(values, dict) or not values:
        raise UserError(f"{name}: expected a JSON object with DeepSpeed's settings.")
    return values
