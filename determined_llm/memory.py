"""Estimates a training job's peak memory on each device, without loading any weights.

    estimate = MemoryEstimate(plan, Shape(model_spec, job), max_length=2048)
    estimate.parts  # Bytes, by part: {"weights": ..., "gradients": ..., "optimizer": ..., ...}
    estimate.gigabytes  # Their sum.

A block is one of the model's repeated layers, with its attention and its feed-forward part.
"""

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
_FP32_BYTES = 4
# This holds the interpreter and its libraries on a CPU, and the driver's workspaces on a GPU.
_RUNTIME_BYTES = 1.0 * GB
# This factor adds what an allocator loses to gaps between short-lived tensors.
_SLACK = 1.25
_QUANTIZED_BYTES = {"nf4": 0.52, "fp4": 0.52, "int8": 1.0}
_USUAL_LORA_RANK = 8
# An optimizer keeps so many numbers for each weight. Those that are not listed keep two, as Adam.
_FEWER_MOMENTS = {"adafactor": 0, "sgd": 0, "lion": 1, "muon": 1}
_ZERO_BUCKET_NUMBERS = 5e8
# A GPU gains little speed past the first of these sizes, and loses much below the last.
_MICRO_BATCH_TOKENS = (16384, 8192, 4096, 2048, 1024)
_SHARE_TO_FILL = 0.85


def add_empty_adapter(
    model: PreTrainedModel, job: Job, resumed_from: Path | None = None
) -> PreTrainedModel:
    """Return a model that has no weights with the job's LoRA adapter added, also without weights.

    Settings of `lora` that do not suit the model raise UserError, as they would in training.
    """
    with torch.device("meta"):
        return with_new_adapter(model, job, [], resumed_from)


class Shape:
    """The sizes of a model that its memory depends on.

    Pass the `job` for the model that it trains, so that the job's adapter is counted exactly. A
    frozen model needs none. Each attribute named `in_...` is a number of parameters.
    """

    def __init__(self, spec: ModelSpec, job: Job | None = None) -> None:
        model = spec.without_weights()
        self.config = model.config.get_text_config()
        self.quantization = spec.quantization
        self.traits = ModelTraits.of(model)
        self.is_eager = upstream.attention_name(model) == "eager"

        linears = [  # Each has the shape (outputs, inputs).
            layer.weight.T if isinstance(layer, Conv1D) else layer.weight
            for layer in model.base_model.modules()
            if isinstance(layer, torch.nn.Linear | Conv1D)
        ]
        experts = [  # Each stacks one matrix for every expert.
            weight
            for name, weight in model.named_parameters()
            if "experts" in name and weight.ndim == 3
        ]
        self.parameters = model.num_parameters()
        self.in_linears = sum(weight.numel() for weight in linears)
        self.in_experts = sum(weight.numel() for weight in experts)
        self.in_tables = self.parameters - self.in_linears - self.in_experts
        """The parameters of the embeddings, the output head and the norms."""

        # A token is copied to each of its experts, and passes through all their layers. Whichever
        # way they are stored, this is twice the inner width, the outer one and the copy.
        expert_outputs = sum(sum(weight.shape[1:]) for weight in experts) * 2 / 3
        linear_outputs = sum(weight.shape[0] for weight in linears)
        self.outputs = linear_outputs + experts_per_token(self.config) * expert_outputs
        """How many numbers the linear layers and experts of all blocks put out for one token."""
        self.attention_outputs = sum(
            weight.shape[0]
            for weight in linears
            if max(weight.shape) <= 2 * self.config.hidden_size
        )
        """The part of `outputs` from attention, whose layers are told apart by being narrow."""

        self.in_adapter = _USUAL_LORA_RANK * sum(sum(weight.shape) for weight in linears)
        """The parameters of the LoRA adapter. For a stored adapter, this is a guess."""
        self.adapts_experts = False
        if job and job.lora is not None and not spec.location.adapter:
            adapted = add_empty_adapter(model, job, spec.resumed_from)
            trained = (weight for weight in adapted.parameters() if weight.requires_grad)
            self.in_adapter = sum(weight.numel() for weight in trained)
            self.adapts_experts = bool(adapted.active_peft_config.target_parameters)

    def frozen_bytes(self, width: int) -> float:
        """Return the size of the model's weights, at `width` bytes for each that is not quantized.

        Only linear layers are ever quantized, and stacked experts are not among them.
        """
        linear_width = _QUANTIZED_BYTES.get(str(self.quantization), width)
        return float(self.in_linears * linear_width + (self.parameters - self.in_linears) * width)


@dataclasses.dataclass
class MemoryEstimate:
    """The peak memory on one device, while a plan trains a model of the given shape."""

    plan: Plan
    shape: Shape
    max_length: int
    """The most tokens that a sequence may have."""
    lengths: Sequence[int] = ()
    """The tokens in some of the examples. Without them, every example counts as `max_length`."""
    frozen: Sequence[Shape] = ()
    """The shapes of the teacher or the reward models, which run beside the model in training."""

    is_padded: bool = dataclasses.field(init=False)
    """Whether the examples of a micro-batch are expected to be padded, and not laid end to end."""
    longest: int = dataclasses.field(init=False)
    """The tokens in the longest example, with any answer that the method samples for it."""
    tokens: int = dataclasses.field(init=False)
    """The tokens that one device runs in the largest micro-batch."""

    def __post_init__(self) -> None:
        plan = self.plan
        method = plan.job.method_settings
        can_be_flat = self.max_length <= self.shape.traits.flat_length
        self.is_padded = plan.padding not in (None, "none") or not can_be_flat

        rows = plan.batch.max_examples
        lengths = sorted(self.lengths, reverse=True)
        if not lengths or plan.padding == "max_length":
            lengths = [self.max_length * plan.job.spec.sequences] * rows
        if method.added_tokens:  # Each prompt becomes a group of answers.
            rows *= method.sequences_per_row
            prompt_lengths = lengths
            lengths = []
            for length in prompt_lengths:
                lengths += [length + method.added_tokens] * method.sequences_per_row
        self.longest = lengths[0]

        sharing_slots = plan.dims.sequence
        in_longest_rows = self.longest * rows if self.is_padded else sum(lengths[:rows])
        within_limit = min(in_longest_rows, plan.batch.max_tokens * sharing_slots)
        self.tokens = max(within_limit, self.longest) // sharing_slots

    def fitted(self, device_gb: float) -> Self:
        """Return the estimate whose plan has the largest micro-batch that such a GPU has room for.

        If no size fits, the smallest is taken. A job that sets `micro_batch_tokens` keeps that.
        """
        if self.plan.job.micro_batch_tokens:
            return self
        for tokens in _MICRO_BATCH_TOKENS:
            batch = self.plan.batch._replace(max_tokens=tokens)
            fitted = dataclasses.replace(self, plan=dataclasses.replace(self.plan, batch=batch))
            if fitted.gigabytes <= _SHARE_TO_FILL * device_gb:
                break
        return fitted

    @functools.cached_property
    def parts(self) -> dict[str, float]:
        """Return the bytes on one device for each part, under the name that users see."""
        parts = self._training_state()
        parts["activations"] = self._activations()
        parts["loss"] = self._logits()
        if self.frozen:
            parts["frozen models"] = self._frozen_models()
        if self.plan.job.method_settings.added_tokens:
            parts["rollouts"] = self._rollouts()
        parts["runtime"] = _RUNTIME_BYTES
        return parts

    @property
    def gigabytes(self) -> float:
        """Return the peak memory on one device, which is the sum of all parts."""
        return sum(self.parts.values()) / GB

    @property
    def _trains_all_weights(self) -> bool:
        return self.plan.job.lora is None

    def _training_state(self) -> dict[str, float]:
        """Return the bytes of the weights, their gradients and the optimizer's state."""
        plan = self.plan
        shape = self.shape
        dims = plan.dims
        stage = dims.stage or 0
        offloaded = () if plan.hardware.is_cpu else dims.offloaded
        in_blocks = shape.in_linears + shape.in_experts
        in_one_block = in_blocks / shape.config.num_hidden_layers

        trained = shape.parameters if self._trains_all_weights else shape.in_adapter
        trained -= in_blocks * (1 - 1 / dims.tensor)  # The other slots of its group hold these.
        loaded_width = plan.precision.weights.itemsize
        is_fp32_adapter = not self._trains_all_weights and dims.stage is None
        width = _FP32_BYTES if is_fp32_adapter else loaded_width

        copies = 2 if plan.job.has_reference else 1
        weights = trained * width * copies
        if not self._trains_all_weights:
            weights += shape.frozen_bytes(loaded_width)
        gradients = trained * width / (dims.data if stage >= 2 else 1)
        optimizer = trained * _optimizer_bytes_per_weight(plan.optimizer)
        if dims.stage is not None:  # ZeRO keeps fp32 weights, and makes fp32 gradients for a step.
            optimizer = (optimizer + trained * 2 * _FP32_BYTES) / (dims.data if stage else 1)

        if dims.shard:
            # FSDP2 gathers the weights outside the blocks, and two blocks at a time.
            experts_in_block = shape.in_experts / shape.config.num_hidden_layers
            gathered_block = in_one_block - experts_in_block * (1 - 1 / dims.expert)
            gathered = shape.in_tables + 2 * gathered_block
            gathered_width = plan.precision.products.itemsize
            weights = weights / dims.shard + gathered * gathered_width
            optimizer /= dims.shard
            gradients /= dims.shard
            if self._trains_all_weights:
                gradients += gathered * (gathered_width + _FP32_BYTES)
        elif plan.hardware.slots > 1:  # The gradients are copied into buckets for sending.
            gradients += min(trained, _ZERO_BUCKET_NUMBERS if stage else math.inf) * width
        if stage == 3:  # ZeRO-3 gathers one table of embeddings, and two blocks at a time.
            gathered = shape.config.vocab_size * shape.config.hidden_size + 2 * in_one_block
            own_shard = 0 if "param" in offloaded else weights / dims.data
            weights = own_shard + gathered * width
        if "optimizer" in offloaded:
            optimizer = 0
        return {"weights": weights, "gradients": gradients, "optimizer": optimizer}

    def _frozen_models(self) -> float:
        dims = self.plan.dims
        width = self.plan.precision.products.itemsize
        shards = dims.shard or (dims.data if dims.shards_weights else 1)
        size = sum(shape.frozen_bytes(width) for shape in self.frozen) / shards
        if shards > 1:  # The weights outside the blocks are gathered.
            size += sum(shape.in_tables for shape in self.frozen) * width
        return size

    def _rollouts(self) -> float:
        """Return the bytes that sampling needs. Its KV cache must have room for one group."""
        plan = self.plan
        config = self.shape.config
        width = plan.precision.products.itemsize
        heads = getattr(config, "num_attention_heads", 1)
        keys_per_token = sum(
            head_width(layer) * (getattr(layer, "num_key_value_heads", None) or heads)
            for layer in config.per_layer_config
        )
        tokens = self.longest * plan.job.method_settings.sequences_per_row
        size: float = 2 * keys_per_token * tokens * width  # There are as many values as keys.
        if plan.dims.shard and plan.dims.expert == 1:  # The weights are gathered for sampling.
            size += self.shape.frozen_bytes(width)
        return size

    def _activations(self) -> float:
        """Return the bytes that the forward pass keeps for the backward pass."""
        plan = self.plan
        config = self.shape.config
        block = self._activations_of_one_block()
        if not plan.recomputes_activations:
            return (config.num_hidden_layers + 1) * block
        is_offloaded = plan.offloads_activations and not plan.hardware.is_cpu
        inputs_kept = 2 if is_offloaded else config.num_hidden_layers
        input_bytes = self.tokens * config.hidden_size * plan.precision.weights.itemsize
        return inputs_kept * input_bytes * _SLACK + 2 * block

    def _activations_of_one_block(self) -> float:
        plan = self.plan
        shape = self.shape
        config = shape.config
        layers = config.num_hidden_layers
        width = 2 if plan.precision.mixed else _FP32_BYTES
        outputs = shape.outputs / layers / plan.dims.tensor

        # A block keeps about two tensors for each linear layer's output, and its norms keep more.
        kept_by_norms = (3 if self._trains_all_weights else 1) * config.hidden_size * _FP32_BYTES
        per_token = 2 * outputs * width + kept_by_norms
        if getattr(config, "activation_function", None) == "gelu_new":
            # It is not one kernel, and keeps three more tensors of four times the hidden size.
            per_token += 3 * 4 * config.hidden_size * width
        has_kernel = "flex" in plan.attention_kernels and not self.is_padded
        if shape.is_eager and not has_kernel:  # All of attention's scores are kept.
            heads = getattr(config, "num_attention_heads", 0)
            per_token += heads * self.longest * (_FP32_BYTES + width)
        size = self.tokens * per_token * _SLACK

        if tile := plan.job.mlp_tile_tokens:  # The feed-forward layers keep only one tile.
            per_token_in_mlp = 2 * (outputs - shape.attention_outputs / layers) * width
            size -= max(self.tokens - tile, 0) * per_token_in_mlp * _SLACK
        runs_peft_experts = self.is_padded or plan.dims.splits_weights
        if not self._trains_all_weights and shape.adapts_experts and runs_peft_experts:
            size += shape.in_experts / layers * width  # peft adds the adapter to a copy of them.
        return size

    def _logits(self) -> float:
        """Return the bytes that the loss needs, counted in fp32 rows of the vocabulary's size."""
        config = self.shape.config
        if self.is_padded:  # The logits of all tokens exist at once, in several copies.
            copies = 6 if self.plan.job.teacher else 4
            rows = copies * self.tokens
        else:
            chunk = chunk_rows(config.vocab_size, "cpu" if self.plan.hardware.is_cpu else "cuda")
            rows = 2 * min(self.tokens, chunk)
            if self._trains_all_weights:
                rows += 2 * config.hidden_size  # These hold the output head's gradient.
        return rows * config.vocab_size * _FP32_BYTES


def _optimizer_bytes_per_weight(optimizer: str) -> int:
    width = 1 if "8bit" in optimizer else _FP32_BYTES
    for name, moments in _FEWER_MOMENTS.items():
        if name in optimizer:
            return moments * width
    return 2 * width
