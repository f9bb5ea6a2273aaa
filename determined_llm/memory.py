"""Estimates a training job's peak memory on each device."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import torch
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from determined_llm.config.job import Job
from determined_llm.forward.heads import chunk_rows
from determined_llm.models import upstream
from determined_llm.models.adapters import with_new_adapter
from determined_llm.models.loading import ModelSpec
from determined_llm.models.traits import ModelTraits, experts_per_token, head_width
from determined_llm.plan import Plan

GB = 1e9
# The interpreter and its libraries on a CPU; the driver's context and workspaces on a GPU.
_RUNTIME = 1.0 * GB
# What an allocator loses to gaps between short-lived tensors.
_SLACK = 1.25
_QUANTIZED_BYTES = {"nf4": 0.52, "fp4": 0.52, "int8": 1.0}
_USUAL_RANK = 8
_FEWER_MOMENTS = {"adafactor": 0, "sgd": 0, "lion": 1, "muon": 1}
# A GPU gains little past the first, and loses much below the last.
_MICRO_BATCH_TOKENS = (16384, 8192, 4096, 2048, 1024)
_SHARE_TO_FILL = 0.85


def add_empty_adapter(
    model: PreTrainedModel, job: Job, resumed_from: Path | None = None
) -> PreTrainedModel:
    """Give a model without weights the job's adapter, or refuse that as training would."""
    with torch.device("meta"):
        return with_new_adapter(model, job, [], resumed_from)


class Shape:
    """The sizes of a model that memory depends on."""

    def __init__(self, spec: ModelSpec, job: Job | None = None) -> None:
        """Without a job, the model is frozen."""
        model = spec.without_weights()
        self.config = config = model.config.get_text_config()
        self.quantization, self.traits = spec.quantization, ModelTraits.of(model)
        self.is_eager = upstream.attention_name(model) == "eager"
        self.parameters = model.num_parameters()
        linears = [
            layer.weight.T if isinstance(layer, Conv1D) else layer.weight
            for layer in model.base_model.modules()
            if isinstance(layer, torch.nn.Linear | Conv1D)
        ]
        experts = [w for name, w in model.named_parameters() if "experts" in name and w.ndim == 3]
        self.in_linears, self.in_experts = (sum(w.numel() for w in x) for x in (linears, experts))
        # A token is copied to each of its experts, and passes through all their layers.
        per_token = experts_per_token(config)
        # Whichever way they are stored, this is twice the inner width, the outer one and the copy.
        widths = sum(sum(w.shape[1:]) for w in experts) * 2 / 3
        self.outputs = sum(map(len, linears)) + per_token * widths
        narrow = (len(weight) for weight in linears if max(weight.shape) <= 2 * config.hidden_size)
        self.attention_outputs = sum(narrow)
        self.in_tables = self.parameters - self.in_linears - self.in_experts
        self.in_adapter = _USUAL_RANK * sum(sum(weight.shape) for weight in linears)
        self.adapts_experts = False
        if job and job.lora is not None and not spec.location.adapter:
            adapted = add_empty_adapter(model, job, spec.resumed_from)
            self.in_adapter = sum(w.numel() for w in adapted.parameters() if w.requires_grad)
            self.adapts_experts = bool(adapted.active_peft_config.target_parameters)

    def frozen_bytes(self, width: int) -> float:
        """Only linear layers are quantized, and experts are not such."""
        each = _QUANTIZED_BYTES.get(str(self.quantization), width)
        return float(self.in_linears * each + (self.parameters - self.in_linears) * width)


@dataclasses.dataclass
class Estimate:
    plan: Plan
    shape: Shape
    max_length: int
    lengths: Sequence[int] = ()
    """Of some examples. Without them, every example counts as long as it may be."""
    frozen: Sequence[Shape] = ()
    """A teacher, or reward models."""

    def __post_init__(self) -> None:
        plan, job = self.plan, self.plan.job
        is_flat = self.max_length <= self.shape.traits.flat_length
        self.is_padded = plan.padding not in (None, "none") or not is_flat
        rows, lengths = plan.batch.max_examples, sorted(self.lengths, reverse=True)
        if not lengths or plan.padding == "max_length":
            lengths = [self.max_length * job.spec.sequences] * rows
        if added := job.answer_tokens:  # Each prompt becomes a group of answers.
            rows *= job.grpo.num_generations
            lengths = [
                length + added for length in lengths for _ in range(job.grpo.num_generations)
            ]
        self.longest, sharing = lengths[0], plan.dims.sequence
        most = self.longest * rows if self.is_padded else sum(lengths[:rows])
        self.tokens = max(min(most, plan.batch.max_tokens * sharing), self.longest) // sharing

    def fitted(self, device_gb: float) -> Self:
        """With the largest micro-batch that a card has room for, unless the job sets its size."""
        plan, fitted = self.plan, self
        for tokens in () if plan.job.micro_batch_tokens else _MICRO_BATCH_TOKENS:
            batch = plan.batch._replace(max_tokens=tokens)
            fitted = dataclasses.replace(self, plan=dataclasses.replace(plan, batch=batch))
            if fitted.gigabytes <= _SHARE_TO_FILL * device_gb:
                break
        return fitted

    @functools.cached_property
    def parts(self) -> dict[str, float]:
        """In bytes."""
        return self._state() | self._passing() | self._beside() | {"runtime": _RUNTIME}

    @property
    def gigabytes(self) -> float:
        return sum(self.parts.values()) / GB

    def _state(self) -> dict[str, float]:
        plan, shape, dims, job = self.plan, self.shape, self.plan.dims, self.plan.job
        stage, in_blocks = dims.stage or 0, shape.in_linears + shape.in_experts
        offloaded = () if plan.hardware.is_cpu else dims.offloaded
        trained = shape.parameters if job.lora is None else shape.in_adapter
        trained -= in_blocks * (1 - 1 / dims.tensor)
        loaded = plan.precision.weights.itemsize
        width = loaded if job.lora is None or dims.stage is not None else 4
        weights = trained * width * (1 + job.has_reference)
        if job.lora is not None:
            weights += shape.frozen_bytes(loaded)
        moments = next((n for name, n in _FEWER_MOMENTS.items() if name in plan.optimizer), 2)
        optimizer = trained * moments * (1 if "8bit" in plan.optimizer else 4)
        gradients = trained * width / (dims.data if stage >= 2 else 1)
        if dims.stage is not None:  # It keeps fp32 weights, and makes fp32 gradients for a step.
            optimizer = (optimizer + trained * 8) / (dims.data if stage else 1)
        block = in_blocks / shape.config.num_hidden_layers
        if dims.shard:
            # Gathered at a time: the weights outside the blocks, and two blocks.
            block -= shape.in_experts / shape.config.num_hidden_layers * (1 - 1 / dims.expert)
            in_use, gathered = shape.in_tables + 2 * block, plan.precision.products.itemsize
            weights, optimizer = weights / dims.shard + in_use * gathered, optimizer / dims.shard
            gradients = gradients / dims.shard + (job.lora is None) * in_use * (gathered + 4)
        elif plan.hardware.slots > 1:  # They are copied into buckets for sending.
            gradients += min(trained, 5e8 if stage else math.inf) * width
        if stage == 3:
            in_use = shape.config.vocab_size * shape.config.hidden_size + 2 * block
            weights = (0 if "param" in offloaded else weights / dims.data) + in_use * width
        optimizer *= "optimizer" not in offloaded
        return {"weights": weights, "gradients": gradients, "optimizer": optimizer}

    def _beside(self) -> dict[str, float]:
        plan, config, parts = self.plan, self.shape.config, {}
        width, dims = plan.precision.products.itemsize, plan.dims
        if self.frozen:
            shards = dims.shard or (dims.data if dims.shards_weights else 1)
            tables = sum(each.in_tables for each in self.frozen) * width * (shards > 1)
            parts["frozen models"] = (
                sum(s.frozen_bytes(width) for s in self.frozen) / shards + tables
            )
        if plan.job.answer_tokens:  # The cache takes what is free, but needs room for one group.
            heads = getattr(config, "num_attention_heads", 1)
            keys = sum(
                head_width(layer) * (getattr(layer, "num_key_value_heads", None) or heads)
                for layer in config.per_layer_config
            )
            tokens = self.longest * plan.job.grpo.num_generations
            parts["rollouts"] = 2 * keys * tokens * width
            if dims.shard and dims.expert == 1:  # The weights are gathered for them.
                parts["rollouts"] += self.shape.frozen_bytes(width)
        return parts

    def _passing(self) -> dict[str, float]:
        plan, shape, config = self.plan, self.shape, self.shape.config
        layers, is_full = config.num_hidden_layers, plan.job.lora is None
        width = 2 if plan.precision.mixed else 4
        outputs = shape.outputs / layers / plan.dims.tensor
        # A block keeps about two tensors for each linear layer's output, and its norms keep more.
        kept = 2 * outputs * width + (3 if is_full else 1) * config.hidden_size * 4
        if getattr(config, "activation_function", None) == "gelu_new":  # It is not one kernel.
            kept += 3 * 4 * config.hidden_size * width
        has_kernel = "flex" in plan.attention_kernels and not self.is_padded
        if shape.is_eager and not has_kernel:  # All of attention's scores are kept.
            kept += getattr(config, "num_attention_heads", 0) * self.longest * (4 + width)
        block = self.tokens * kept * _SLACK
        if tile := plan.job.mlp_tile_tokens:
            in_mlp = 2 * (outputs - shape.attention_outputs / layers) * width
            block -= max(self.tokens - tile, 0) * in_mlp * _SLACK
        if not is_full and shape.adapts_experts and (self.is_padded or plan.dims.splits_weights):
            block += shape.in_experts / layers * width  # peft adds the adapter to a copy of them.
        stored = 2 if plan.offloads_activations and not plan.hardware.is_cpu else layers
        inputs = (
            self.tokens * stored * config.hidden_size * plan.precision.weights.itemsize * _SLACK
        )
        activations = inputs + 2 * block if plan.recomputes_activations else (layers + 1) * block
        chunk = chunk_rows(config.vocab_size, "cpu" if plan.hardware.is_cpu else "cuda")
        rows = 4 * self.tokens if self.is_padded else 2 * min(self.tokens, chunk)
        rows += 2 * config.hidden_size * (is_full and not self.is_padded)  # The head's gradient.
        rows += 2 * self.tokens * bool(self.is_padded and plan.job.teacher)
        return {"activations": activations, "loss": rows * config.vocab_size * 4}
