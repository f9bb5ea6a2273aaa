"""Estimates a training job's peak memory on each device, without loading any weights.

Example:

    estimate = MemoryEstimate(plan, Shape(model_spec, job), max_length=2048)
    estimate.parts  # Bytes, by part: {"weights": ..., "gradients": ..., "optimizer": ..., ...}
    estimate.gigabytes  # Their sum.

A block is one transformer layer, with its attention and its MLP. A slot is one device with its
process. A variable whose name ends in `width` holds the bytes per element of a dtype.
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
from determined_llm.models.multimodal import modules_in_towers
from determined_llm.models.tower_shape import PictureLoad, TowerShape
from determined_llm.models.traits import ModelTraits, experts_per_token, head_width
from determined_llm.plan import Plan

GB = 1e9
_FP32_BYTES = 4
# A fixed overhead: the interpreter and its libraries on a CPU, or the driver's workspaces on a GPU.
_RUNTIME_BYTES = 1.0 * GB
# Activations are multiplied by this, to allow for the allocator's fragmentation.
_FRAGMENTATION = 1.25
# The bytes per quantized weight.
_QUANTIZED_BYTES = {"nf4": 0.52, "fp4": 0.52, "int8": 1.0}
_USUAL_LORA_RANK = 8
# The number of state values that an optimizer keeps per weight. Unlisted ones keep two, like Adam.
_FEWER_MOMENTS = {"adafactor": 0, "sgd": 0, "lion": 1, "muon": 1}
_ZERO_BUCKET_NUMBERS = 5e8
# The token limits that `fitted` tries. A GPU gains little speed above 16,384, and loses much below
# 1,024.
_MICRO_BATCH_TOKENS = (16384, 8192, 4096, 2048, 1024)
_SHARE_TO_FILL = 0.85
_NO_PICTURES = PictureLoad()


def add_empty_adapter(
    model: PreTrainedModel, job: Job, resumed_from: Path | None = None
) -> PreTrainedModel:
    """Add the job's LoRA adapter to a model on the meta device, and return the result.

    No memory is allocated. Settings of `lora` that do not suit the model raise UserError, as they
    would in training.
    """
    with torch.device("meta"):
        return with_new_adapter(model, job, [], resumed_from)


class Shape:
    """The parameter counts and layer sizes that a model's memory use depends on.

    They are read from a copy of the model on the meta device. Pass `job` if this is the model that
    the job trains, so that its LoRA adapter is counted exactly. Omit it for a frozen model, such as
    a teacher.
    """

    def __init__(self, spec: ModelSpec, job: Job | None = None) -> None:
        model = spec.without_weights()
        self.config = model.config.get_text_config()
        self.quantization = spec.quantization
        self.traits = ModelTraits.of(model)
        self.is_eager = upstream.attention_name(model) == "eager"
        self.tower = TowerShape(model, job.images.train if job else "none")

        in_towers = modules_in_towers(model)
        linears = [  # Each has the shape (outputs, inputs).
            layer.weight.T if isinstance(layer, Conv1D) else layer.weight
            for layer in model.base_model.modules()
            if isinstance(layer, torch.nn.Linear | Conv1D) and layer not in in_towers
        ]
        experts = [  # Each stacks one matrix for every expert.
            weight
            for name, weight in model.named_parameters()
            if "experts" in name and weight.ndim == 3
        ]
        self.parameters = model.num_parameters()
        self.linear_parameters = sum(weight.numel() for weight in linears)
        self.expert_parameters = sum(weight.numel() for weight in experts)
        self.other_parameters = self.parameters - self.linear_parameters - self.expert_parameters
        """The parameters of the embeddings, the output head, the norms and any towers."""

        # Approximate what one expert produces for a token: `2 * inner` values from the gate and up
        # projections, plus its output and the routed copy of the token. The two dimensions of each
        # matrix are summed, so transposed storage does not matter. Two thirds of that sum is
        # `2 * inner + 2 * hidden`, or `2 * inner + 4/3 * hidden` if gate and up are fused.
        expert_outputs = sum(sum(weight.shape[1:]) for weight in experts) * 2 / 3
        linear_outputs = sum(weight.shape[0] for weight in linears)
        self.outputs = linear_outputs + experts_per_token(self.config) * expert_outputs
        """The output features per token, summed over the linear layers and active experts."""
        self.attention_outputs = sum(
            weight.shape[0]
            for weight in linears
            if max(weight.shape) <= 2 * self.config.hidden_size
        )
        """The part of `outputs` from attention. A linear layer is taken to belong to attention if
        neither of its dimensions exceeds twice the hidden size."""

        self.adapter_parameters = _USUAL_LORA_RANK * sum(sum(weight.shape) for weight in linears)
        """The parameters of the LoRA adapter. For a saved adapter, rank 8 is assumed."""
        self.adapts_experts = False
        if job and job.lora is not None and not spec.location.adapter:
            adapted = add_empty_adapter(model, job, spec.resumed_from)
            trained = (weight for weight in adapted.parameters() if weight.requires_grad)
            self.adapter_parameters = sum(weight.numel() for weight in trained)
            self.adapts_experts = bool(adapted.active_peft_config.target_parameters)

    def frozen_bytes(self, width: int) -> float:
        """Return the bytes of the model's weights, at `width` bytes per unquantized parameter.

        Only linear layers are ever quantized, and stacked experts are not among them.
        """
        linear_width = _QUANTIZED_BYTES.get(str(self.quantization), width)
        return float(
            self.linear_parameters * linear_width
            + (self.parameters - self.linear_parameters) * width
        )


@dataclasses.dataclass
class MemoryEstimate:
    """The peak memory on one device, while a plan trains a model of the given shape."""

    plan: Plan
    shape: Shape
    max_length: int
    """The maximum number of tokens in a sequence."""
    lengths: Sequence[int] = ()
    """The token counts of a sample of the examples. If empty, all sequences have `max_length`."""
    frozen: Sequence[Shape] = ()
    """The shapes of the teacher or the reward models, which run beside the model in training."""
    pictures: PictureLoad = _NO_PICTURES
    """How much of the examples is pictures. Their tokens count in `lengths` like any others."""

    is_padded: bool = dataclasses.field(init=False)
    """Whether a micro-batch is expected to be padded, instead of concatenated without padding."""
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

        sequence_parallel_size = plan.dims.sequence
        tokens_of_longest_rows = self.longest * rows if self.is_padded else sum(lengths[:rows])
        within_limit = min(tokens_of_longest_rows, plan.batch.max_tokens * sequence_parallel_size)
        self.tokens = max(within_limit, self.longest) // sequence_parallel_size

    def fitted(self, device_gb: float) -> Self:
        """Return the estimate with the largest micro-batch that fits a GPU of `device_gb` GB.

        A token limit fits if the peak is at most 85% of that memory. If none in
        `_MICRO_BATCH_TOKENS` fits, the smallest is used. The chosen limit is in the result's
        `plan.batch.max_tokens`. If the job sets `micro_batch_tokens`, return `self` unchanged.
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
        if self.pictures.largest:
            parts["pictures"] = self._pictures()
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
        block_parameters = shape.linear_parameters + shape.expert_parameters
        parameters_per_block = block_parameters / shape.config.num_hidden_layers

        trained: float = shape.adapter_parameters
        if self._trains_all_weights:
            trained = shape.parameters - shape.tower.frozen_parameters
        # Subtract the block parameters that the other tensor-parallel ranks hold.
        trained -= block_parameters * (1 - 1 / dims.tensor)
        loaded_width = plan.precision.weights.itemsize
        is_fp32_adapter = not self._trains_all_weights and dims.stage is None
        width = _FP32_BYTES if is_fp32_adapter else loaded_width

        copies = 2 if plan.job.has_reference else 1
        weights = trained * width * copies
        if self._trains_all_weights:
            weights += shape.tower.frozen_parameters * loaded_width
        else:
            weights += shape.frozen_bytes(loaded_width)
        gradients = trained * width / (dims.data if stage >= 2 else 1)
        optimizer = trained * _optimizer_bytes_per_weight(plan.optimizer)
        if dims.stage is not None:  # ZeRO keeps fp32 weights, and makes fp32 gradients for a step.
            optimizer = (optimizer + trained * 2 * _FP32_BYTES) / (dims.data if stage else 1)

        if dims.shard:
            # FSDP2 gathers the weights outside the blocks, and two blocks at a time.
            experts_in_block = shape.expert_parameters / shape.config.num_hidden_layers
            gathered_block = parameters_per_block - experts_in_block * (1 - 1 / dims.expert)
            gathered = shape.other_parameters + 2 * gathered_block
            gathered_width = plan.precision.products.itemsize
            weights = weights / dims.shard + gathered * gathered_width
            optimizer /= dims.shard
            gradients /= dims.shard
            if self._trains_all_weights:
                gradients += gathered * (gathered_width + _FP32_BYTES)
        # Add the buckets into which the gradients are copied for communication.
        elif plan.hardware.slots > 1:
            gradients += min(trained, _ZERO_BUCKET_NUMBERS if stage else math.inf) * width
        if stage == 3:  # ZeRO-3 gathers one table of embeddings, and two blocks at a time.
            gathered = shape.config.vocab_size * shape.config.hidden_size + 2 * parameters_per_block
            own_shard = 0 if "param" in offloaded else weights / dims.data
            weights = own_shard + gathered * width
        if "optimizer" in offloaded:
            optimizer = 0
        return {"weights": weights, "gradients": gradients, "optimizer": optimizer}

    def _pictures(self) -> float:
        """Return the bytes of the pixels, and of the vision tower's activations."""
        size = self.shape.tower.working_bytes(
            self.pictures.largest,
            round(self.tokens * self.pictures.share),
            self.plan.precision.products.itemsize,
            recomputes=self.plan.recomputes_activations,
        )
        return size * _FRAGMENTATION

    def _frozen_models(self) -> float:
        """Return the bytes that the teacher or the reward models take on one device."""
        dims = self.plan.dims
        width = self.plan.precision.products.itemsize
        shards = dims.shard or (dims.data if dims.shards_weights else 1)
        size = sum(shape.frozen_bytes(width) for shape in self.frozen) / shards
        if shards > 1:  # The weights outside the blocks are gathered.
            size += sum(shape.other_parameters for shape in self.frozen) * width
        return size

    def _rollouts(self) -> float:
        """Return the bytes that GRPO's sampling needs, with a KV cache for one prompt's answers."""
        plan = self.plan
        config = self.shape.config
        width = plan.precision.products.itemsize
        heads = getattr(config, "num_attention_heads", 1)
        key_features_per_token = sum(
            head_width(layer) * (getattr(layer, "num_key_value_heads", None) or heads)
            for layer in config.per_layer_config
        )
        tokens = self.longest * plan.job.method_settings.sequences_per_row
        # The factor 2 counts both keys and values.
        size: float = 2 * key_features_per_token * tokens * width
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
        # With activation checkpointing, count each block's input (only two if they are offloaded),
        # plus the full activations of two blocks.
        is_offloaded = plan.offloads_activations and not plan.hardware.is_cpu
        inputs_kept = 2 if is_offloaded else config.num_hidden_layers
        input_bytes = self.tokens * config.hidden_size * plan.precision.weights.itemsize
        return inputs_kept * input_bytes * _FRAGMENTATION + 2 * block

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
            # `gelu_new` is not fused, so it keeps three more tensors of four times the hidden size.
            per_token += 3 * 4 * config.hidden_size * width
        has_kernel = "flex" in plan.attention_kernels and not self.is_padded
        # Eager attention keeps the full matrix of attention scores.
        if shape.is_eager and not has_kernel:
            heads = getattr(config, "num_attention_heads", 0)
            per_token += heads * self.longest * (_FP32_BYTES + width)
        size = self.tokens * per_token * _FRAGMENTATION

        if tile := plan.job.mlp_tile_tokens:  # The feed-forward layers keep only one tile.
            per_token_in_mlp = 2 * (outputs - shape.attention_outputs / layers) * width
            size -= max(self.tokens - tile, 0) * per_token_in_mlp * _FRAGMENTATION
        runs_peft_experts = self.is_padded or plan.dims.splits_weights
        if not self._trains_all_weights and shape.adapts_experts and runs_peft_experts:
            # Add a copy of the block's expert weights, to which peft adds the adapter.
            size += shape.expert_parameters / layers * width
        return size

    def _logits(self) -> float:
        """Return the bytes that the loss needs, as a number of fp32 vectors of vocabulary size.

        A padded batch holds the logits of all tokens. Without padding, they are computed in chunks.
        """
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
