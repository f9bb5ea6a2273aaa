"""What a job will do on given hardware. `check`, the memory estimate and `run` all start here.

Making a plan reads no model and no data, and starts no process group.
"""

import dataclasses
import json
import math
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from accelerate import PartialState
from transformers.utils import is_torch_xla_available

from determined_llm.config.job import Job
from determined_llm.config.method_conflicts import unused_settings
from determined_llm.config.no_effect import without_effect
from determined_llm.config.parallel import ParallelDims
from determined_llm.config.searcher import Searcher
from determined_llm.config.training_options import ON_PLATEAU, ONEBIT_ADAM, follows_a_metric
from determined_llm.data.tokens.order import epoch_counts
from determined_llm.data.tokens.prepared import PreparedData
from determined_llm.models.traits import ModelTraits
from determined_llm.runtime.launch import Ranks, gpus_given
from determined_llm.utils.console import log
from determined_llm.utils.errors import Outage, UserError, near_match, raise_problems

_PATH = "hyperparameters.training"
_FP8_CAPABILITY, _FLASH_CAPABILITY = (8, 9), (8, 0)
_UPSTREAM_BATCH_SIZE = 8
# Past about this size a CPU gains no speed, and only uses more memory.
_MICRO_BATCH_TOKENS_ON_CPU, _MICRO_BATCH_TOKENS_ELSEWHERE = 1024, 8192
_MAX_STEPS_BETWEEN_SAVES = 500
# Of an `evaluate` module's metrics, only the user knows the direction.
_GAINS = (
    "margins", "margin", "accuracies", "accuracy", "reward", "exact_match", "numeric_match",
    "math", "token_f1", "macro_f1", "json_valid", "rouge1", "rouge2", "rougeL",
)  # fmt: skip
_UNQUANTIZED_EXPERTS = (
    "bitsandbytes quantizes linear layers only, so the experts, which are most of this model, stay "
    "unquantized."
)
_EVAL_STEPS_BY_EPOCH = (
    f"{_PATH}.eval_steps: it has no effect, as keeping the best model with `save_strategy: epoch` "
    "validates once in an epoch. Remove it."
)
_NEED_VALIDATION = (
    "eval_strategy", "eval_steps", "eval_on_start", "load_best_model_at_end",
    "metric_for_best_model",
)  # fmt: skip
_DERIVED_IF_NULL = ("metric_for_best_model", "greater_is_better", "lr_scheduler_kwargs")


class Hardware(NamedTuple):
    slots: int
    is_cpu: bool = True
    has_bf16: bool = False
    cuda_capability: tuple[int, int] = (0, 0)
    is_xla: bool = False
    memory_gb: float = 0.0
    """Of the card, where that can be seen."""
    unseen_gpus: int = 0
    """Those that a cluster gave the trial, if torch finds none."""

    @classmethod
    def detect(cls, slots: int) -> "Hardware":
        if not torch.accelerator.is_available():
            xla, given = is_torch_xla_available(), gpus_given()
            return cls(slots, is_cpu=not xla, has_bf16=xla, is_xla=xla, unseen_gpus=given)
        device = torch.get_device_module(torch.accelerator.current_accelerator())
        has_bf16 = getattr(device, "is_bf16_supported", lambda **_: False)
        found = cls(slots, is_cpu=False, has_bf16=has_bf16(including_emulation=False))
        if not torch.cuda.is_available():
            return found
        card = torch.cuda.get_device_properties(Ranks.from_launcher().local_rank)
        capability = card.major, card.minor
        return found._replace(cuda_capability=capability, memory_gb=card.total_memory / 1e9)

    @classmethod
    def of_cluster(cls, slots: int) -> "Hardware":
        """Its GPUs cannot be seen from here, so they count as recent ones."""
        return cls(slots, is_cpu=False, has_bf16=True, cuda_capability=(9, 0))


class Precision(NamedTuple):
    mixed: str | None
    """`bf16` or `fp16`, if products are taken in it."""
    weights: torch.dtype
    """As they are loaded."""

    @property
    def products(self) -> torch.dtype:
        return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(str(self.mixed), self.weights)


class BatchSizes(NamedTuple):
    per_step: int
    max_examples: int
    max_eval_examples: int
    max_tokens: int


@dataclasses.dataclass(frozen=True)
class Plan:
    job: Job
    hardware: Hardware
    dims: ParallelDims
    precision: Precision
    batch: BatchSizes
    padding: str | None
    """None leaves it to the probe."""
    attention_kernels: tuple[str, ...]
    """Those to try on the flat path, in this order."""
    compile_options: dict[str, str] | None
    """If the job asks for compiled blocks."""
    fuses_by_default: bool
    """Whether the blocks and the loss are compiled where that is proved."""
    optimizer: str
    recomputes_activations: bool
    offloads_activations: bool
    is_resumed: bool

    @property
    def device(self) -> torch.device:
        """Once the training arguments exist."""
        return torch.device("cpu") if self.hardware.is_cpu else PartialState().device

    def autocast(self) -> torch.autocast:
        mixed = bool(self.precision.mixed) and not self.hardware.is_xla
        return torch.autocast(self.device.type, self.precision.products, enabled=mixed)

    def refuse_unapplied(self, problems: Iterable[str]) -> None:
        """A run that an earlier release began with such settings keeps them, and is warned."""
        if not self.is_resumed:
            raise_problems(list(problems))
        for problem in problems:
            log.warning("%s", problem.removesuffix(" Remove it."))

    def total_steps(self, data: PreparedData) -> int:
        given = self.job.training
        sizes, weights = [len(s.part) for s in data.train], [s.weight for s in data.train]
        examples = sum(epoch_counts(sizes, weights))
        rounded = math.floor if given.get("dataloader_drop_last") else math.ceil
        if not (per_epoch := rounded(examples / self.batch.per_step)):
            raise UserError(
                f"{_PATH}.dataloader_drop_last: the data is smaller than one step. "
                "Remove it, or lower global_batch_size."
            )
        if self.max_steps and "num_train_epochs" in given:
            log.info("training.max_steps sets the length, in place of num_train_epochs.")
        per_epoch *= self.job.grpo.num_iterations
        return self.max_steps or math.ceil(given.get("num_train_epochs", 3) * per_epoch)

    @property
    def max_steps(self) -> int:
        """0 if epochs set the length."""
        return max(self.job.training.get("max_steps", 0), 0)

    def warnings(self, traits: ModelTraits) -> list[str]:
        job = self.job
        causes = {
            "The router loss of a mixture of experts": traits.router_weight(job.spec),
            "The DPO loss": set(job.dpo.loss_type) & {"aot", "aot_unpaired", "sft"},
        }
        found = list(unused_settings(job))
        if traits.has_experts and job.base_model.quantization:
            found.append(_UNQUANTIZED_EXPERTS)
        return found + [
            f"{cause} is taken over each micro-batch, so the result depends on the number of "
            "slots and on `micro_batch_tokens`."
            for cause, applies in causes.items()
            if applies
        ]

    def check_searcher_metric(self, searcher: Searcher, reported: dict[str, bool]) -> None:
        """A single trial without validation has nothing to rank, whatever the metric is called."""
        metric = searcher.metric
        if metric is None or not (reported or searcher.is_search):
            return
        reported = reported or self.job.metrics
        if metric not in reported:
            hint = near_match(metric, reported) or f" Use one of {', '.join(reported)}."
            raise UserError(f"searcher.metric: this job never reports {metric!r}.{hint}")
        if searcher.is_search:
            self._refuse_policy_loss("searcher.metric", metric)
        gains = (*_GAINS, *(f"rewards/{name}" for name in self.job.rewards))
        if searcher.smaller_is_better and not reported[metric] and metric.endswith(gains):
            raise UserError(
                f"searcher.smaller_is_better: a larger {metric} is better. Set it to false."
            )
        if reported[metric] and not searcher.smaller_is_better:
            raise UserError(f"searcher.smaller_is_better: a smaller {metric} is better. Remove it.")

    def _refuse_policy_loss(self, key: str, metric: str) -> None:
        if self.job.answer_tokens and metric.endswith("loss"):
            raise UserError(f"{key}: GRPO's loss says nothing of a model. Use eval_reward.")

    def trainer_arguments(
        self, steps: int, reported: dict[str, bool], on_cluster: bool
    ) -> dict[str, object]:
        """The job's `training` over our defaults. `reported` is from `validation_metrics`."""
        given = {
            name: value
            for name, value in self.job.training.items()
            if value is not None or name not in _DERIVED_IF_NULL
        }
        asked = [f"training.{n}" for n in _NEED_VALIDATION if given.get(n) not in (None, 0, "no")]
        if self.job.early_stopping:
            asked, first = [*asked, "early_stopping"], f"eval_{next(iter(self.job.metrics))}"
            given = {"load_best_model_at_end": True, "metric_for_best_model": first} | given
        asked += ["evaluation.metrics"] if self.job.evaluation.metrics else []
        if asked and not reported:
            raise UserError(
                f"hyperparameters.{asked[0]}: the job has no validation data. Add some, or "
                "remove it."
            )
        if on_cluster and given.get("save_total_limit"):
            raise UserError(
                f"{_PATH}.save_total_limit: a cluster keeps checkpoints by its own rule. "
                "Set `checkpoint_storage.save_trial_latest` instead."
            )
        self.refuse_unapplied(without_effect(self.job, validates=bool(reported)))
        interval = min(math.ceil(steps / 4), _MAX_STEPS_BETWEEN_SAVES)
        evaluates = bool(reported) and given.get("eval_strategy") != "no"
        values: dict[str, Any] = {
            "eval_strategy": "steps" if evaluates else "no",
            "eval_on_start": evaluates,
            "save_total_limit": None if on_cluster else 2,
            "logging_steps": 1,
            "logging_nan_inf_filter": False,  # It would report a diverged loss as a healthy one.
            # Else DDP regroups gradients after its first step, and a resume rounds differently.
            "ddp_find_unused_parameters": True,
            **self.job.spec.training,
        }
        values |= {"use_cpu": True} if self.hardware.is_cpu else {}
        values |= {self.precision.mixed: True} if self.precision.mixed else {}
        keeps_best = given.get("load_best_model_at_end")
        if keeps_best and evaluates and given.get("save_strategy") == "epoch":
            values["eval_strategy"] = "epoch"
            if given.get("eval_steps") and "eval_strategy" not in given:
                self.refuse_unapplied([_EVAL_STEPS_BY_EPOCH])
        if given.get("eval_strategy") == "epoch" and "save_steps" not in given:
            values["save_strategy"] = "epoch"
        values |= given
        if values["eval_strategy"] == "steps":
            values["eval_steps"] = given.get("eval_steps") or given.get("save_steps") or interval
        if values.get("save_strategy", "steps") == "steps":
            values.setdefault("save_steps", values.get("eval_steps") or interval)
        if follows_a_metric(given):
            metric = values.setdefault(
                "metric_for_best_model", f"eval_{next(iter(self.job.metrics))}"
            )
            name = f"eval_{metric.removeprefix('eval_')}"
            if name not in (names := [name for name in reported if "perplexity" not in name]):
                listed = ", ".join(names)
                raise UserError(f"{_PATH}.metric_for_best_model: expected one of {listed}.")
            self._refuse_policy_loss(f"{_PATH}.metric_for_best_model", name)
            values.setdefault("greater_is_better", not reported[name])
            if given.get("lr_scheduler_type") in ON_PLATEAU and values["greater_is_better"]:
                values["lr_scheduler_kwargs"] = {"mode": "max"} | _scheduler_options(given)
        return values


def _scheduler_options(given: dict[str, object]) -> dict[str, object]:
    """The Trainer also takes them as JSON text."""
    options: Any = given.get("lr_scheduler_kwargs", {})
    try:
        return dict(json.loads(options) if isinstance(options, str) else options)
    except (ValueError, TypeError):
        raise UserError(
            f"{_PATH}.lr_scheduler_kwargs: expected a mapping, got {options!r}. Write one, such "
            "as `{patience: 2}`."
        ) from None


def make_plan(job: Job, hardware: Hardware, step_size: int | None = None) -> Plan:
    """Refuses what the hardware cannot do. `step_size` is the one that an earlier start fixed."""
    given, model = job.training, job.model
    hardware = Hardware(hardware.slots) if job.uses_cpu else hardware
    runs_model = job.spec.method or ("engine" in job.spec.optional and job.engine.spec.knows_model)
    if hardware.unseen_gpus and runs_model:  # Another agent may be sound, so the cluster retries.
        raise Outage(
            f"This trial holds {hardware.unseen_gpus} GPUs here, and torch {torch.__version__} "
            "sees none. The agent's driver may be too old for the image. Update it, or use a "
            "resource pool of CPUs."
        )
    dims = ParallelDims.of(job, hardware.slots)
    is_cuda = hardware.cuda_capability > (0, 0)
    bf16 = given.get("bf16", hardware.has_bf16)
    fp16 = given.get("fp16", is_cuda and not hardware.has_bf16 and "bf16" not in given)
    mixed = "fp16" if fp16 else "bf16" if bf16 else None
    can_flash = bool(mixed) and hardware.cuda_capability >= _FLASH_CAPABILITY
    attention = model and model.attention
    raise_problems([f"hyperparameters.{p}" for p in _hardware_problems(job, hardware, can_flash)])

    # Weights that are trained stay in fp32, since small updates vanish in half precision.
    is_frozen = job.lora is not None or not job.spec.method
    weights = "float32"
    if mixed and (is_frozen or dims.stage is not None):  # ZeRO keeps its own fp32 copy.
        weights = "bfloat16" if mixed == "bf16" else "float16"

    per_device = given.get("per_device_train_batch_size")
    passes = given.get("gradient_accumulation_steps", 1) * hardware.slots
    per_step = job.global_batch_size or step_size or (per_device or _UPSTREAM_BATCH_SIZE) * passes
    max_examples = (per_device or math.ceil(per_step / passes)) * dims.sequence
    max_eval_examples = (
        given.get("per_device_eval_batch_size") or 0
    ) * dims.sequence or max_examples
    tokens = _MICRO_BATCH_TOKENS_ON_CPU if hardware.is_cpu else _MICRO_BATCH_TOKENS_ELSEWHERE
    if hardware.is_cpu and job.lora is not None:  # No large gradient is added up after each pass.
        tokens //= 2
    if job.spec.rows == "labelled" and job.kto.loss_type == "kto" and per_step == 1:
        raise UserError("hyperparameters.global_batch_size: KTO's baseline needs 2 rows. Raise it.")

    padding = "max_length" if hardware.is_xla else "longest" if attention == "eager" else None
    kernels = ("varlen", "flex") if can_flash else ("flex",) if is_cuda else ()
    options = {k: v for k in ("backend", "mode") if (v := given.get(f"torch_compile_{k}"))}
    recomputes = given.get("activation_checkpointing") or given.get("gradient_checkpointing")
    recomputing = given.get("activation_checkpointing_kwargs") or given.get(
        "gradient_checkpointing_kwargs"
    )
    return Plan(
        job,
        hardware,
        dims,
        Precision(mixed, getattr(torch, (model and model.dtype) or weights)),
        BatchSizes(per_step, max_examples, max_eval_examples, job.micro_batch_tokens or tokens),
        padding=job.padding or ("none" if attention == "flash" or dims.sequence > 1 else padding),
        attention_kernels=("varlen",) if attention == "flash" else () if attention else kernels,
        compile_options=options if given.get("torch_compile") else None,
        fuses_by_default=is_cuda and given.get("torch_compile", True) and dims.stage is None,
        optimizer=given.get("optim", "adamw_torch_fused"),
        recomputes_activations=bool(recomputes),
        offloads_activations=bool((recomputing or {}).get("offload")),
        is_resumed=step_size is not None,
    )


def _hardware_problems(job: Job, hardware: Hardware, can_flash: bool) -> Iterator[str]:
    given = job.training
    if job.fp8 and hardware.cuda_capability < _FP8_CAPABILITY:
        yield "fp8: it needs a GPU of compute capability 8.9 or more (Ada, Hopper). Remove it."
    if job.model and job.model.attention == "flash" and not can_flash:
        yield (
            "model.attention: flash needs bf16 or fp16 on a GPU of compute capability 8.0 or "
            "more. Remove it."
        )
    if given.get("optim") == ONEBIT_ADAM and hardware.slots == 1:
        yield "training.optim: one slot sends nothing to compress. Use more, or AdamW."
    if not hardware.is_cpu:
        if given.get("bf16") and not hardware.has_bf16:
            yield "training.bf16: this device lacks it. Use `fp16: true`."
        return
    for name in filter(given.get, ("fp16", "tf32")):
        yield f"training.{name}: it needs a GPU, and this job runs on CPUs. Remove it."
    if given.get("use_cpu") is False:
        yield "training.use_cpu: it is false, and no accelerator is visible here."
    if given.get("optim", "").startswith("paged"):
        yield "training.optim: nothing is paged on a CPU. Drop the `paged_` prefix."


def without_gpu_settings(job: Job) -> Job:
    """The nearest job that runs on CPUs, to try a cluster's job on a machine without a GPU."""
    needs_gpu = ("fp16", "bf16", "tf32", "ddp_backend")
    training = {k: v for k, v in job.training.items() if k not in needs_gpu} | {"use_cpu": True}
    if optimizer := job.training.get("optim"):
        training["optim"] = re.sub("^paged_", "", optimizer).replace("adamw_32bit", "adamw_torch")
    model = job.model
    if model and model.attention == "flash":
        model = model.model_copy(update={"attention": None})
    return job.model_copy(update={"training": training, "fp8": False, "model": model})
