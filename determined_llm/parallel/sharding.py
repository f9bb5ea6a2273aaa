"""Shards a model with FSDP2, optionally with expert parallelism for a mixture of experts.

Under expert parallelism the experts are "spread": each rank keeps only some experts of a layer, and
each token is sent to the ranks that hold its experts.
"""

import functools
import os
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard
from transformers import PreTrainedModel, TrainingArguments
from transformers.distributed.expert_parallel import apply_expert_parallelism

from determined_llm.config.parallel import ParallelDims
from determined_llm.models.loading import causal_lm_of
from determined_llm.models.multimodal import picture_towers
from determined_llm.parallel import upstream
from determined_llm.parallel.parking import Parking, over_ranks
from determined_llm.utils.errors import UserError

_EXPERT_KEY = "hyperparameters.parallel.expert"
# The names of two styles in transformers' plans for expert parallelism.
_DISPATCH_TOKENS = "ep_dispatch_experts"
_SPLIT_WEIGHT = "grouped_gemm"


def load_sharded(
    make: Callable[[], PreTrainedModel],
    args: TrainingArguments,
    dims: ParallelDims,
    expert_ranks: int = 1,
    has_pictures: bool = False,
) -> PreTrainedModel:
    """Build a model with `make`, and shard it. No rank holds more than its share and one block.

    All ranks must call it. Without a launcher it starts a process group of one rank.

    Args:
        make: Builds the whole model, as it would for a single process.
        args: The training arguments, which give the device and the mixed precision.
        dims: The parallel layout. Each copy of the model is sharded over `dims.shard` ranks, or
            over all ranks if that is None.
        expert_ranks: Over how many ranks the experts of each layer are spread.
        has_pictures: Whether the model will be given pictures. Ranks then call its tower unequally
            often, so the tower is gathered once in each pass, with the weights outside the blocks.
    """
    if not dist.is_initialized():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        backend = dist.get_default_backend_for_device(args.device)
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    parking = Parking(over_ranks(args.device))
    with parking.loading():
        model = make()
    blocks = list(_blocks(model))
    if has_pictures:
        causal_lm = causal_lm_of(model)
        towers = map(causal_lm.get_submodule, picture_towers(causal_lm))
        in_towers = {module for tower in towers for module in tower.modules()}
        blocks = [block for block in blocks if block not in in_towers]
    with parking.lending(model):
        _shard(model, blocks, args, dims.shard or dist.get_world_size(), expert_ranks)
    return model


def _shard(
    model: PreTrainedModel,
    blocks: list[nn.Module],
    args: TrainingArguments,
    shards: int,
    expert_ranks: int,
) -> None:
    # Packed 4-bit weights must be sharded as bytes, which needs torch 2.13. If they were stored as
    # floats, a GPU copy would alter the bit patterns that are NaNs.
    if getattr(model, "is_quantized", False) and torch.__version__ < "2.13":
        raise UserError("Sharding 4-bit weights needs torch 2.13 or later. Upgrade it.")
    replicas = dist.get_world_size() // shards
    data_axes = ("replica", "shard") if replicas > 1 else ("shard",)
    policy = MixedPrecisionPolicy(
        param_dtype=_mixed_dtype(args), reduce_dtype=torch.float32, cast_forward_inputs=False
    )
    shard = functools.partial(fully_shard, mp_policy=policy, reshard_after_forward=True)

    def make_mesh(**sizes: int) -> dist.DeviceMesh:
        shape = (replicas, *sizes.values())
        return dist.init_device_mesh(args.device.type, shape, mesh_dim_names=("replica", *sizes))

    frozen_experts: set[nn.Parameter] = set()  # FSDP2 leaves these as they are.
    if expert_ranks > 1:
        shards_per_expert = shards // expert_ranks
        expert_mesh = make_mesh(shard=shards_per_expert, expert=expert_ranks, tensor=1)
        for layer in expert_layers(model, expert_ranks):
            frozen = _spread_experts(layer, expert_mesh)
            if frozen:
                frozen_experts.update(frozen)
                continue
            axis = Shard(1 if layer.num_experts % shards_per_expert else 0)
            shard(layer, mesh=expert_mesh[data_axes], shard_placement_fn=lambda _, axis=axis: axis)
            # Divide by the world size, because an expert's gradient sums over the tokens of all
            # ranks, however few ranks hold that expert.
            layer.set_gradient_divide_factor(dist.get_world_size())
            layer.set_force_sum_reduction_for_comms(shards_per_expert > 1)
    mesh = make_mesh(shard=shards)[data_axes]
    for block in blocks:
        shard(block, mesh=mesh, ignored_params=frozen_experts)
    shard(model, mesh=mesh, ignored_params=frozen_experts, reshard_after_forward=False)
    upstream.make_root(model)
    _gather_for_inner_calls(model, blocks)


def _mixed_dtype(args: TrainingArguments) -> torch.dtype | None:
    if args.bf16:
        return torch.bfloat16
    return torch.float16 if args.fp16 else None


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost modules that are entries of a `ModuleList`, such as decoder layers."""
    for child in module.children():
        is_container = isinstance(child, nn.ModuleList | nn.ModuleDict)
        if isinstance(module, nn.ModuleList) and not is_container:
            yield child
        else:
            yield from _blocks(child)


def _gather_for_inner_calls(model: PreTrainedModel, blocks: list[nn.Module]) -> None:
    """Gather the weights outside the blocks whenever a module that may need them is called.

    Start-up checks and inference engines call the decoder or the output layer directly, which
    bypasses FSDP2's hooks on the root module.
    """
    outside_blocks = set(model.modules()) - {model}
    for block in blocks:
        outside_blocks.difference_update(block.modules())

    @torch.compiler.disable
    def gather(*_: object) -> None:
        model.unshard()

    for module in outside_blocks:
        module.register_forward_pre_hook(gather)


def expert_layers(model: PreTrainedModel, ranks: int) -> list[Any]:
    """Return the expert modules that can be spread, as their peft wrappers if they have any.

    Raises:
        UserError: The model has none, or `ranks` does not divide the number of experts.
    """
    causal_lm = causal_lm_of(model)
    plan = causal_lm.ep_plan or {}
    patterns = [pattern for pattern, style in plan.items() if style == _DISPATCH_TOKENS]
    layers = []
    for name, layer in causal_lm.named_modules():
        if any(fnmatchcase(name, pattern) for pattern in patterns):
            layers.append(layer)
    if not layers:
        kind = causal_lm.config.model_type
        raise UserError(f"{_EXPERT_KEY}: a {kind} has no experts that can be spread. Remove it.")
    count = _without_adapter(layers[0]).num_experts
    if count % ranks:
        raise UserError(
            f"{_EXPERT_KEY}: {ranks} does not divide the model's {count} experts. Change it."
        )
    return layers


def _without_adapter(layer: Any) -> Any:
    return layer.get_base_layer() if hasattr(layer, "get_base_layer") else layer


def _spread_experts(layer: Any, mesh: dist.DeviceMesh) -> list[nn.Parameter]:
    """Divide a layer's experts among the mesh's `expert` ranks, and return its frozen weights.

    Frozen weights stay plain tensors, since an adapter cannot be added to a distributed one.
    """
    experts = _without_adapter(layer)
    names = [name for name, _ in experts.named_parameters(recurse=False)]
    plan = dict.fromkeys(names, _SPLIT_WEIGHT) | {"": _DISPATCH_TOKENS}
    apply_expert_parallelism(experts, mesh["expert"], mesh["tensor"], plan)
    frozen_names = [name for name in names if not getattr(experts, name).requires_grad]
    for name in frozen_names:
        local = getattr(experts, name).to_local().clone()
        setattr(experts, name, nn.Parameter(local, requires_grad=False))

    # Slice each adapter's LoRA factors to this rank's experts. The adapter still has factors for
    # all experts, while `num_experts` counts only this rank's after the call above.
    first = mesh["expert"].get_local_rank() * experts.num_experts
    mine = slice(first, first + experts.num_experts)
    for adapter in layer.modules():
        if hasattr(adapter, "get_delta_factors"):
            adapter.get_delta_factors = functools.partial(
                _factors_of, adapter.get_delta_factors, mine
            )
    return [getattr(experts, name) for name in frozen_names]


def _factors_of(all_factors: Callable[[str], tuple], experts: slice, adapter_name: str) -> tuple:
    left, right, scale = all_factors(adapter_name)
    return left[experts], right[experts], scale
