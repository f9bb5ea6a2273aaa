"""Estimates a training job's peak memory on each device, and finds a change that makes it fit."""

import dataclasses
import itertools
import math
from typing import Any

import torch
from transformers import PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from determined_llm.config.conflicts import conflicts
from determined_llm.config.deepspeed_config import DeepSpeed
from determined_llm.config.job import Job
from determined_llm.config.trees import merged
from determined_llm.forward import heads
from determined_llm.models import hardware, upstream
from determined_llm.models.loading import ModelSpec
from determined_llm.tasks.inputs import encoding_config
from determined_llm.training import arguments
from determined_llm.utils.errors import UserError

_GB = 1e9
# The interpreter and its libraries on a CPU; the driver's context and workspaces on a GPU.
_RUNTIME = 1.0 * _GB
# What an allocator loses to gaps between short-lived tensors.
_SLACK = 1.25
_QUANTIZED_BYTES = {"nf4": 0.52, "fp4": 0.52, "int8": 1.0}
_USUAL_RANK = 8
_FEWER_MOMENTS = {"adafactor": 0, "sgd": 0, "lion": 1}


@dataclasses.dataclass(frozen=True)
class Shape:
    parameters: int
    linears: dict[str, tuple[int, ...]]
    """The blocks' layers, each with its input and output width."""
    config: PreTrainedConfig
    eager: bool

    @classmethod
    def of(cls, spec: ModelSpec) -> "Shape":
        model = spec.without_weights()
        linears = {
            name: tuple(layer.weight.shape[:: 1 if isinstance(layer, Conv1D) else -1])
            for name, layer in model.base_model.named_modules()
            if isinstance(layer, torch.nn.Linear | Conv1D)
        }
        eager = upstream.attention_name(model) == "eager"
        return cls(model.num_parameters(), linears, model.config.get_text_config(), eager)


@dataclasses.dataclass(frozen=True)
class Setup:
    shape: Shape
    cpu: bool
    half: bool
    slots: int
    max_length: int
    tokens: int
    """In a micro-batch, if examples were short."""
    padded: bool
    dpo: bool
    optimizer: str
    frozen_bytes: int
    lora: dict[str, Any] | None
    quantization: str | None
    checkpointing: bool
    stage: int | None
    tensor_parallel: int = 1
    offload_optimizer: bool = False
    offload_weights: bool = False

    @classmethod
    def of(cls, job: Job, spec: ModelSpec, shape: Shape, slots: int, local: bool) -> "Setup":
        training, deepspeed = job.training, DeepSpeed.of(job)
        cpu = hardware.on_cpu(job) if local else bool(training.get("use_cpu"))
        half = bool(training.get("fp16") or training.get("bf16", not cpu))
        max_length = encoding_config(job, spec).max_length * (2 if job.task == "dpo" else 1)
        sizes = arguments.batch_sizes(job, slots, None)
        tokens = job.micro_batch_tokens or arguments.usual_micro_batch_tokens(cpu)
        dtype = job.base_model.dtype
        narrow = dtype != "float32" if dtype else half and not training.get("fp16")
        return cls(
            shape,
            cpu,
            half,
            slots,
            max_length,
            tokens=min(tokens, sizes.max_examples * max_length),
            padded=shape.eager or job.padding in ("longest", "max_length"),
            dpo=job.task == "dpo",
            optimizer=training.get("optim", "adamw_torch_fused"),
            frozen_bytes=2 if narrow else 4,
            lora=job.lora,
            quantization=job.base_model.quantization or spec.quantization,
            checkpointing=bool(
                training.get("activation_checkpointing") or training.get("gradient_checkpointing")
            ),
            stage=deepspeed.stage if deepspeed else None,
            tensor_parallel=deepspeed.tensor_parallel if deepspeed else 1,
            offload_optimizer=bool(deepspeed and deepspeed.offloads("optimizer") and not cpu),
            offload_weights=bool(deepspeed and deepspeed.offloads("param") and not cpu),
        )

    def estimate(self) -> dict[str, float]:
        """In bytes."""
        return self._state() | self._passing() | {"runtime": _RUNTIME}

    @property
    def total(self) -> float:
        return sum(self.estimate().values())

    def _trained(self) -> int:
        if self.lora is None:
            return self.shape.parameters
        targets = self.lora.get("target_modules")
        endings = tuple(targets) if isinstance(targets, list) else ("",)
        sizes = (sum(size) for name, size in self.shape.linears.items() if name.endswith(endings))
        tables = len(self.lora.get("modules_to_save") or []) * self.shape.config.vocab_size
        return int(
            self.lora.get("r", _USUAL_RANK) * sum(sizes) + tables * self.shape.config.hidden_size
        )

    def _state(self) -> dict[str, float]:
        shape, stage, replicas = self.shape, self.stage or 0, self.slots // self.tensor_parallel
        in_blocks = sum(math.prod(size) for size in shape.linears.values())
        elsewhere = in_blocks * (1 - 1 / self.tensor_parallel)
        trained = self._trained() - elsewhere
        width = 2 if self.half and self.stage is not None else 4
        weights = trained * width + (self.dpo and self.lora is None) * shape.parameters * width
        if self.lora is not None:
            each = _QUANTIZED_BYTES.get(str(self.quantization), self.frozen_bytes)
            weights += in_blocks * each + (shape.parameters - in_blocks) * self.frozen_bytes
        moments = next((n for name, n in _FEWER_MOMENTS.items() if name in self.optimizer), 2)
        optimizer = trained * moments * (1 if "8bit" in self.optimizer else 4)
        gradients = trained * width / (replicas if stage >= 2 else 1)
        if self.stage is not None:  # It keeps fp32 weights, and makes fp32 gradients for a step.
            optimizer = (optimizer + trained * 8) / (replicas if stage else 1)
        if self.slots > 1:  # They are copied into buckets for sending.
            gradients += min(trained, 5e8 if stage else math.inf) * width
        if stage == 3:
            in_use = width * (
                shape.config.vocab_size * shape.config.hidden_size
                + 2 * in_blocks / shape.config.num_hidden_layers
            )
            weights = (0 if self.offload_weights else weights / replicas) + in_use
        return {
            "weights": weights,
            "gradients": gradients,
            "optimizer": 0 if self.offload_optimizer else optimizer,
        }

    def _passing(self) -> dict[str, float]:
        config, layers = self.shape.config, self.shape.config.num_hidden_layers
        tokens, width = max(self.tokens, self.max_length), 2 if self.half else 4
        outputs = (
            sum(size[1] for size in self.shape.linears.values()) / layers / self.tensor_parallel
        )
        # A block keeps about two tensors for each linear layer's output, and its norms keep more.
        kept = 2 * outputs * width + (3 if self.lora is None else 1) * config.hidden_size * 4
        if getattr(config, "activation_function", None) == "gelu_new":  # It is not one kernel.
            kept += 3 * 4 * config.hidden_size * width
        if self.shape.eager:
            kept += config.num_attention_heads * self.max_length * (4 + width)
        per_token = (
            layers * config.hidden_size * 4 + 2 * kept
            if self.checkpointing
            else (layers + 1) * kept
        )
        head = config.vocab_size * config.hidden_size * 4 * (self.lora is None and not self.padded)
        chunk = heads.chunk_rows(config.vocab_size, "cpu" if self.cpu else "cuda")
        rows = tokens if self.padded else min(tokens, chunk)
        logits = rows * config.vocab_size * 4 * (4 if self.padded else 2)
        return {"activations": tokens * per_token * _SLACK, "loss": logits + 2 * head}


def _offers(setup: Setup) -> list[tuple[str, Any]]:
    """From those that keep the result and the speed, to those that change what is learned."""
    config = "deepspeed_configs/{}.json".format
    splits = setup.slots > 1 and setup.tensor_parallel == 1
    offers = [
        ("micro_batch_tokens", setup.max_length, setup.tokens > setup.max_length),
        ("training.deepspeed", config("zero2"), splits and (setup.stage or 0) < 2),
        ("training.activation_checkpointing", True, not setup.checkpointing),
        ("training.deepspeed", config("zero3"), splits and setup.stage != 3),
        ("training.optim", "adamw_8bit", setup.optimizer.startswith("adamw_torch")),
        ("training.deepspeed", config("zero2_offload"), not setup.cpu),
        ("lora", True, setup.lora is None),
        ("model.quantization", "nf4", setup.quantization is None),
    ]
    return [(key, value) for key, value, applies in offers if applies]


def _changed(job: Job, changes: dict[str, Any], slots: int) -> Job | None:
    """None if the job would be refused."""
    values = job.model_dump(exclude_unset=True)
    for key, value in changes.items():
        section, _, name = key.rpartition(".")
        values = merged(values, {section: {name: value}} if section else {name: value})
    changed = Job.model_validate(values)
    return None if conflicts(changed, slots) else changed


def verdict(
    jobs: list[tuple[Job, ModelSpec]], slots: int, local: bool, device_gb: float | None
) -> str:
    """Of a search, for the largest point. Raises if it does not fit."""
    shapes = {id(model): Shape.of(model) for model in {id(m): m for _, m in jobs}.values()}

    def sized(job: Job, model: ModelSpec) -> Setup:
        return Setup.of(job, model, shapes[id(model)], slots, local)

    job, model = max(jobs, key=lambda each: sized(*each).total)
    setup = sized(job, model)
    parts = ", ".join(f"{name} {size / _GB:.2f}" for name, size in setup.estimate().items())
    device, tokens = "CPU rank" if setup.cpu else "GPU", max(setup.tokens, setup.max_length)
    text = f"About {setup.total / _GB:.2f} GB on each {device} ({parts}), "
    text += f"if a micro-batch reaches its limit of {tokens:,} tokens."
    if device_gb is None or setup.total <= device_gb * _GB:
        return text + (f" It fits in {device_gb:g} GB." if device_gb else "")
    text += f" That does not fit in {device_gb:g} GB."
    offers = _offers(setup)
    # Counting in binary tries every set of cheap changes before a dearer one.
    for chosen in itertools.product((False, True), repeat=len(offers)):
        changes = dict(itertools.compress(offers, reversed(chosen)))
        changed = _changed(job, changes, slots)
        if changed and (needed := sized(changed, model).total / _GB) <= device_gb:
            listed = " and ".join(
                f"`{key}: {str(value).lower()}`" for key, value in changes.items()
            )
            raise UserError(f"{text} It needs {needed:.2f} GB with {listed}.")
    raise UserError(
        f"{text} No setting makes it fit. Use more slots, a shorter `data.max_length` or a "
        "smaller model."
    )
