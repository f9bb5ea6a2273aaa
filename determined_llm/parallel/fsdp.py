"""FSDP2: each rank keeps a slice of every weight, and a block is gathered only while it runs."""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from transformers import PreTrainedModel, Trainer, TrainingArguments

from determined_llm.config.parallel import ParallelDims
from determined_llm.parallel import experts, upstream
from determined_llm.parallel.checkpoints import ShardedState
from determined_llm.parallel.ddp import Parallelism, leave_unwrapped
from determined_llm.parallel.parking import Parking, over_ranks
from determined_llm.utils.errors import UserError


class FSDP(Parallelism):
    def trainer_arguments(self) -> dict[str, object]:
        # The Trainer's own would load whole weights, and on CPUs falls back to DDP without a word.
        return super().trainer_arguments() | {"fsdp": None}

    def load(self, make: Callable[[], PreTrainedModel], args: TrainingArguments) -> PreTrainedModel:
        def prepared() -> PreTrainedModel:
            model = make()
            self._train_in_one_type(model)
            self._parameters = model.num_parameters()  # Packed 4-bit weights are hidden later.
            return model

        self.model = load_sharded(prepared, args, self.dims, self.dims.expert)
        return self.model

    def _train_in_one_type(self, model: PreTrainedModel) -> None:
        """FSDP2 asks that of a block. Some families keep a few weights in fp32."""
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        dtype = trained[0].dtype if self.job.lora is None else torch.float32
        for weight in trained:
            if weight.dtype != dtype:
                weight.data = weight.data.to(dtype)

    def load_frozen(
        self, make: Callable[[], PreTrainedModel], args: TrainingArguments
    ) -> PreTrainedModel:
        return load_sharded(make, args, self.dims)

    def attach(self, trainer: Trainer) -> None:
        leave_unwrapped(trainer)
        self._save_file_by_file(trainer)

        def state() -> ShardedState:
            reshard(trainer.model)
            changing = {
                name: weight
                for name, weight in trainer.model.state_dict(keep_vars=True).items()
                if weight.requires_grad or self.job.lora is None
            }
            return ShardedState(trainer, _once(changing))

        upstream.keep_state_through(
            trainer,
            save=lambda checkpoint: state().save(checkpoint),
            load_weights=lambda checkpoint: state().load_weights(checkpoint),
            load_optimizer=lambda checkpoint: state().load_optimizer(checkpoint),
        )

    def save_model(self, trainer: Trainer, folder: Path) -> None:
        model, sharded = trainer.model, type(trainer.model)
        reshard(model)
        model.__class__ = sharded.__bases__[-1]  # A model's own code is found through its class.
        try:
            super().save_model(trainer, folder)
        finally:
            model.__class__ = sharded

    def whole(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        return weight.full_tensor() if isinstance(weight, DTensor) else weight

    def accumulate(self, trainer: Trainer, last: bool) -> contextlib.AbstractContextManager[None]:
        """Each pass's gradients are sharded at once. Only replicas wait for the last to meet."""
        trainer.model.set_requires_all_reduce(last)
        return contextlib.nullcontext()

    def stored(self, weight: nn.Parameter) -> torch.Tensor:
        return weight.to_local().detach() if isinstance(weight, DTensor) else weight

    @contextlib.contextmanager
    def swap_weights(
        self, trainer: Trainer, values: dict[nn.Parameter, torch.Tensor]
    ) -> Iterator[None]:
        def exchange() -> None:  # In place, since FSDP2 gathers from its own views of the shards.
            reshard(trainer.model)
            for weight, other in values.items():
                own = self.stored(weight).clone()
                self.stored(weight).copy_(other)
                other.copy_(own)

        exchange()
        try:
            yield
        finally:
            exchange()

    @contextlib.contextmanager
    def gathered(self, trainer: Trainer) -> Iterator[bool]:
        if self.dims.expert > 1:
            yield False
            return
        _, *blocks = units = _units(trainer.model)
        for unit in units:
            unit.unshard()
        for block in blocks:
            block.set_reshard_after_forward(False, recurse=False)
        yield True
        for block in blocks:
            block.set_reshard_after_forward(True, recurse=False)
        for unit in units:
            unit.reshard()
            upstream.forget_passes(unit)

    def describe(self, trainer: Trainer) -> dict[str, object]:
        reshard(trainer.model)
        first = next(trainer.model.parameters())
        mesh = first.device_mesh
        return super().describe(trainer) | {
            "wrapper": "FSDP2",
            "parameters": self._parameters,
            "shards": mesh["shard"].size(),
            "replicas": mesh.size() // mesh["shard"].size(),
            "expert_parallel": self.dims.expert,
        }


def _once(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Tied weights go by their last name."""
    return {name: weight for weight, name in {w: n for n, w in weights.items()}.items()}


def _units(model: nn.Module) -> list[FSDPModule]:
    return [module for module in model.modules() if isinstance(module, FSDPModule)]


def reshard(model: nn.Module) -> None:
    """After a pass without gradients, the weights outside the blocks are still gathered."""
    for unit in _units(model):
        unit.reshard()


def load_sharded(
    make: Callable[[], PreTrainedModel],
    args: TrainingArguments,
    dims: ParallelDims,
    expert_ranks: int = 1,
) -> PreTrainedModel:
    """Collective. No rank holds more than its share and one block."""
    if not dist.is_initialized():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        backend = dist.get_default_backend_for_device(args.device)
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    parking = Parking(over_ranks(args.device))
    with parking.loading():
        model = make()
    with parking.lending(model):
        _shard(model, args, dims.shard or dist.get_world_size(), expert_ranks)
    return model


def _shard(model: PreTrainedModel, args: TrainingArguments, shards: int, expert_ranks: int) -> None:
    replicas = dist.get_world_size() // shards
    across = ("replica", "shard") if replicas > 1 else ("shard",)
    mixed = torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else None
    policy = MixedPrecisionPolicy(mixed, torch.float32, cast_forward_inputs=False)
    shard = functools.partial(fully_shard, mp_policy=policy, reshard_after_forward=True)

    def mesh(**sizes: int) -> dist.DeviceMesh:
        names, shape = ("replica", *sizes), (replicas, *sizes.values())
        return dist.init_device_mesh(args.device.type, shape, mesh_dim_names=names)

    # Packed weights stay bytes, since a GPU's copy of floats changes those that are no numbers.
    if getattr(model, "is_quantized", False) and torch.__version__ < "2.13":
        raise UserError("Sharding 4-bit weights needs torch 2.13 or later. Upgrade it.")
    own_experts: set[nn.Parameter] = set()
    if expert_ranks > 1:
        copies = shards // expert_ranks
        spread = mesh(shard=copies, expert=expert_ranks, tensor=1)
        for layer in experts.expert_layers(model, expert_ranks):
            if frozen := experts.spread(layer, spread):
                own_experts.update(frozen)
                continue
            axis = Shard(1 if layer.num_experts % copies else 0)
            shard(layer, mesh=spread[across], shard_placement_fn=lambda _, axis=axis: axis)
            # An expert's gradient is a sum over all ranks' tokens, whichever ranks hold it.
            layer.set_gradient_divide_factor(dist.get_world_size())
            layer.set_force_sum_reduction_for_comms(copies > 1)
    dense = mesh(shard=shards)[across]
    for block in _blocks(model):
        shard(block, mesh=dense, ignored_params=own_experts)
    shard(model, mesh=dense, ignored_params=own_experts, reshard_after_forward=False)
    upstream.make_root(model)
    _gather_for_inner_calls(model)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        is_container = isinstance(child, nn.ModuleList | nn.ModuleDict)
        if isinstance(module, nn.ModuleList) and not is_container:
            yield child
        else:
            yield from _blocks(child)


def _gather_for_inner_calls(model: PreTrainedModel) -> None:
    """Probes and engines call the decoder or the head directly, past the model's own hooks."""
    in_blocks = set(itertools.chain.from_iterable(block.modules() for block in _blocks(model)))

    @torch.compiler.disable
    def gather(*_: object) -> None:
        model.unshard()

    for module in set(model.modules()) - in_blocks - {model}:
        module.register_forward_pre_hook(gather)
