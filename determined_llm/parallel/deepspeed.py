"""DeepSpeed: ZeRO and tensor parallelism for training, and tensor parallelism for inference.

ZeRO-3 shards every weight and gathers it for use. Tensor parallelism splits each large layer
permanently, and each rank computes its own part of the layer.

While such a model loads, its weights are "parked": their bytes are spread over the ranks and
fetched on demand, so that no rank holds the whole model. See `parking`.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import deepspeed
import torch
from deepspeed.module_inject.layers import GatherReplacedLayerParams, LinearAllreduce, LinearLayer
from transformers import PreTrainedModel, Trainer, TrainingArguments
from transformers.integrations import unset_hf_deepspeed_config
from transformers.pytorch_utils import Conv1D

from determined_llm.callback.resharding import inner_optimizer
from determined_llm.config.parallel import DeepSpeed
from determined_llm.forward import probe
from determined_llm.parallel.ddp import Parallelism, on_device
from determined_llm.parallel.parking import Parking, over_ranks
from determined_llm.parallel.sharding import load_sharded
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError

# DeepSpeed cannot split the attention of these model types, so only the two linear layers of their
# MLP are split. Each entry names the up projection and then the down projection.
_FEED_FORWARD = {"gpt2": ("c_fc", "c_proj"), "falcon": ("dense_h_to_4h", "dense_4h_to_h")}

# Disable the shared-memory communication op, which DeepSpeed would JIT-compile first. That build
# hangs on a stale lock file, and the op does not affect results.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


class ZeRO(Parallelism):
    """Trains through a DeepSpeed engine, which the Trainer builds. All ranks call each method."""

    def trainer_arguments(self) -> dict[str, object]:
        """Return the job's DeepSpeed config. Without a launcher, start a group of one rank."""
        if "WORLD_SIZE" not in os.environ:  # DeepSpeed would look for MPI.
            os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            backend = deepspeed.get_accelerator().communication_backend_name()
            store = torch.distributed.HashStore()
            torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)
        return {"deepspeed": DeepSpeed(self.job).complete()}

    def load(self, make: Callable[[], PreTrainedModel], args: TrainingArguments) -> PreTrainedModel:
        """Return the model that `make` builds. If it is to be split, no rank ever holds it whole.

        Under tensor parallelism the weights are still parked, and so unusable, when this returns.
        The engine splits them later, inside the `wrapping` context.
        """
        if not self.dims.splits_weights:
            self.model = on_device(make(), args.device)
            return self.model
        self._parking = Parking(over_ranks(args.device))
        with _loading_without_zero(args), self._parking.loading():
            self.model = make()
            dtype = self.model.dtype
            for weight in self.model.parameters():  # Not buffers: rotary frequencies stay in fp32.
                weight.data = weight.data.to(dtype)
        if self.dims.shards_weights:
            with self._parking.lending(self.model):
                config = args.hf_deepspeed_config.config
                deepspeed.zero.Init(self.model, config_dict_or_path=config, dtype=dtype)
        return self.model

    def load_frozen(
        self, make: Callable[[], PreTrainedModel], args: TrainingArguments
    ) -> PreTrainedModel:
        """Return a further model that is not trained. Under ZeRO-3, FSDP2 shards it.

        A second DeepSpeed engine would do no better than FSDP2, and could not shard 4-bit weights.
        """
        if not self.dims.shards_weights:
            return super().load_frozen(make, args)
        with _loading_without_zero(args):
            return load_sharded(make, args, self.dims)

    def attach(self, trainer: Trainer) -> None:
        """If the optimizer is offloaded to the CPU, give torch this rank's share of the cores."""
        # torchrun limits each rank to one thread.
        is_under_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
        if "optimizer" in self.dims.offloaded and is_under_torchrun:
            cores = len(os.sched_getaffinity(0)) // int(os.environ["LOCAL_WORLD_SIZE"])
            torch.set_num_threads(max(cores, torch.get_num_threads()))

    def wrapping(self) -> contextlib.AbstractContextManager[None]:
        """Return a context that fetches parked weights as tensor parallelism splits them."""
        if self.dims.tensor > 1:
            return self._parking.lending(self.model)
        return super().wrapping()

    def before_scheduler(self, trainer: Trainer) -> None:
        """Copy the optimizer's `defaults` to ZeRO's wrapper. Some schedulers read `lr` there."""
        trainer.optimizer.defaults = inner_optimizer(trainer.optimizer).defaults

    def accumulate(self, trainer: Trainer, last: bool) -> contextlib.AbstractContextManager[None]:
        """Make the engine take its optimizer step in the `last` micro-batch's backward pass."""
        trainer.accelerator.sync_gradients = last
        return contextlib.nullcontext()

    def stored(self, weight: torch.nn.Parameter) -> torch.Tensor:
        """Return this rank's flat slice of a weight under ZeRO-3, and otherwise the weight."""
        return getattr(weight, "ds_tensor", weight)

    @contextlib.contextmanager
    def swap_weights(
        self, trainer: Trainer, values: dict[torch.nn.Parameter, torch.Tensor]
    ) -> Iterator[None]:
        """Give some weights other `values` within this block, and drop ZeRO-3's stale copies."""
        self._drop_gathered_weights(trainer)
        with super().swap_weights(trainer, values):
            yield
            self._drop_gathered_weights(trainer)

    def _drop_gathered_weights(self, trainer: Trainer) -> None:
        if self.dims.shards_weights:
            trainer.deepspeed.optimizer.empty_partition_cache()
            trainer.deepspeed.optimizer.invalidate_secondary_tensor()

    @property
    def saves_file_by_file(self) -> bool:
        """True under ZeRO-3 and tensor parallelism, where no rank holds the whole model."""
        return self.dims.splits_weights

    def whole(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        """Return a copy of the full values of the weight `name`, gathered from all ranks."""
        if self.dims.shards_weights:
            gathering = deepspeed.zero.GatheredParameters([weight])
        else:
            layer = self.model.get_submodule(name.rpartition(".")[0])
            gathering = GatherReplacedLayerParams(list(layer.parameters(recurse=False)), layer)
        with gathering:
            return weight.detach().clone()

    def save_model(self, trainer: Trainer, folder: Path) -> None:
        """Write a Hugging Face folder from the shards, and not from any copy that ZeRO-3 kept."""
        self._drop_gathered_weights(trainer)
        super().save_model(trainer, folder)
        self._drop_gathered_weights(trainer)

    def describe(self, trainer: Trainer) -> dict[str, object]:
        """Return the facts for the run's record, with the engine's stage and tensor parallelism."""
        engine = trainer.deepspeed
        facts = super().describe(trainer)
        # Count ZeRO-3's own partitions, since its optimizer holds the weights only during a step.
        if self.dims.shards_weights:
            parts = engine.optimizer.fp32_partitioned_groups_flat
            facts["parameters_updated"] = sum(part.numel() for part in parts)
            facts["parameters"] = sum(weight.ds_numel for weight in engine.parameters())
        facts["zero_stage"] = int(engine.zero_optimization_stage())
        facts["tensor_parallel"] = engine.autotp_size() or 1
        return facts


@contextlib.contextmanager
def _loading_without_zero(args: TrainingArguments) -> Iterator[None]:
    """Hide the DeepSpeed config from transformers, which would load all files on the first rank."""
    unset_hf_deepspeed_config()
    try:
        yield
    finally:
        # Register the config with transformers again, as `TrainingArguments` originally did.
        args.deepspeed_plugin.set_deepspeed_weakref()


def split_model(load: Callable[[], PreTrainedModel], ranks: int) -> PreTrainedModel:
    """Build a model with `load`, and split it over `ranks` ranks for tensor-parallel inference.

    DeepSpeed guesses how to split a layer from its name, so the split model's logits are compared
    with the unsplit model's. If they differ, or DeepSpeed fails, this raises `UserError`. All ranks
    must call it.
    """
    deepspeed.init_distributed(verbose=False)
    device = torch.device(deepspeed.get_accelerator().current_device_name())
    parking = Parking(over_ranks(device))
    with parking.loading():
        model = load()
    tokens = torch.arange(8)[None]
    total = model.num_parameters()

    def logits() -> torch.Tensor:
        return model(input_ids=tokens.to(model.device), use_cache=False).logits[0]

    def split_and_prove() -> None:
        with parking.lending(model):
            check = probe.expecting(model, logits)
            if model.config.model_type in _FEED_FORWARD:
                _split_feed_forward(model, *_FEED_FORWARD[model.config.model_type])
                model.to(device)
            else:
                split = {"tp_size": ranks}
                deepspeed.init_inference(model, tensor_parallel=split, dtype=model.dtype)
        check(logits())

    reason = probe.failure_reason(model, split_and_prove, together=True)
    if reason:
        raise UserError(
            f"hyperparameters.engine.name: DeepSpeed cannot split this {model.config.model_type} "
            f"over {ranks} slots: {reason:.200}. Use the local engine."
        )
    log.info("This rank holds %s of %s parameters.", f"{model.num_parameters():,}", f"{total:,}")
    return model


def _split_feed_forward(model: PreTrainedModel, up_name: str, down_name: str) -> None:
    for block in model.base_model.h:
        for name, kind in ((up_name, LinearLayer), (down_name, LinearAllreduce)):
            layer = getattr(block.mlp, name)
            if isinstance(layer, Conv1D):  # GPT-2 stores its weights transposed.
                layer.weight.data = layer.weight.data.T
            setattr(block.mlp, name, kind(layer, torch.distributed.group.WORLD, name=name))
