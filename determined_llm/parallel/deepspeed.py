"""DeepSpeed: ZeRO and tensor parallelism for training, and one model over all ranks for use."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import deepspeed
import torch
from deepspeed.module_inject.layers import GatherReplacedLayerParams, LinearAllreduce, LinearLayer
from transformers import PreTrainedModel, Trainer, TrainingArguments
from transformers.pytorch_utils import Conv1D

from determined_llm.callback.resharding import innermost
from determined_llm.config.deepspeed_config import DeepSpeed
from determined_llm.forward import probe
from determined_llm.parallel import upstream
from determined_llm.parallel.ddp import Parallelism, on_device
from determined_llm.parallel.fsdp import load_sharded
from determined_llm.parallel.parking import Parking, over_ranks
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError

# DeepSpeed cannot cut the attention of these, so only their two feed-forward layers are split.
_FEED_FORWARD = {"gpt2": ("c_fc", "c_proj"), "falcon": ("dense_h_to_4h", "dense_4h_to_h")}

# DeepSpeed would compile this first. It hangs on a leftover lock, and changes no result.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


class ZeRO(Parallelism):
    def trainer_arguments(self) -> dict[str, object]:
        if "WORLD_SIZE" not in os.environ:  # Without a launcher it would look for MPI.
            os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            backend = deepspeed.get_accelerator().communication_backend_name()
            store = torch.distributed.HashStore()
            torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)
        return {"deepspeed": DeepSpeed(self.job).complete()}

    def load(self, make: Callable[[], PreTrainedModel], args: TrainingArguments) -> PreTrainedModel:
        if not self.dims.splits_weights:
            self.model = on_device(make(), args.device)
            return self.model
        self._parking = Parking(over_ranks(args.device))
        with self._parking.loading():
            self.model = model = make()
            dtype = model.dtype
            for weight in model.parameters():  # Not buffers: rotary frequencies must stay in fp32.
                weight.data = weight.data.to(dtype)
        if self.dims.shards_weights:  # Tensor parallelism cuts them only as the engine starts.
            with self._parking.lending(model):
                config = args.hf_deepspeed_config.config
                deepspeed.zero.Init(model, config_dict_or_path=config, dtype=dtype)
        return model

    def load_frozen(
        self, make: Callable[[], PreTrainedModel], args: TrainingArguments
    ) -> PreTrainedModel:
        if self.dims.shards_weights:  # A second engine would do no better, and not in 4 bits.
            return load_sharded(make, args, self.dims)
        return super().load_frozen(make, args)

    def attach(self, trainer: Trainer) -> None:
        create_scheduler = trainer.create_scheduler

        def with_defaults(**options: object) -> object:
            # Some schedules read the first rate there, and ZeRO's optimizers do not pass it on.
            trainer.optimizer.defaults = innermost(trainer.optimizer).defaults
            return create_scheduler(**options)

        trainer.create_scheduler = with_defaults
        if self.dims.splits_weights:
            self._save_file_by_file(trainer)
        if self.dims.tensor > 1:
            upstream.wrap_within(trainer, lambda: self._parking.lending(self.model))
        if "optimizer" in self.dims.offloaded and "TORCHELASTIC_RUN_ID" in os.environ:
            # torchrun leaves a rank one thread, and this optimizer runs on the CPU.
            cores = len(os.sched_getaffinity(0)) // int(os.environ["LOCAL_WORLD_SIZE"])
            torch.set_num_threads(max(cores, torch.get_num_threads()))

    def whole(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        if self.dims.shards_weights:
            gathering = deepspeed.zero.GatheredParameters([weight])
        else:
            layer = self.model.get_submodule(name.rpartition(".")[0])
            gathering = GatherReplacedLayerParams(list(layer.parameters(recurse=False)), layer)
        with gathering:
            return weight.detach().clone()

    def save_model(self, trainer: Trainer, folder: Path) -> None:
        self._drop_gathered_weights(trainer)
        super().save_model(trainer, folder)
        self._drop_gathered_weights(trainer)

    def accumulate(self, trainer: Trainer, last: bool) -> contextlib.AbstractContextManager[None]:
        trainer.accelerator.sync_gradients = last  # The engine steps on the last pass.
        return contextlib.nullcontext()

    def stored(self, weight: torch.nn.Parameter) -> torch.Tensor:
        return getattr(weight, "ds_tensor", weight)

    @contextlib.contextmanager
    def swap_weights(
        self, trainer: Trainer, values: dict[torch.nn.Parameter, torch.Tensor]
    ) -> Iterator[None]:
        self._drop_gathered_weights(trainer)
        with super().swap_weights(trainer, values):
            yield
            self._drop_gathered_weights(trainer)

    def _drop_gathered_weights(self, trainer: Trainer) -> None:
        if self.dims.shards_weights:
            trainer.deepspeed.optimizer.empty_partition_cache()
            trainer.deepspeed.optimizer.invalidate_secondary_tensor()

    def describe(self, trainer: Trainer) -> dict[str, object]:
        engine, facts = trainer.deepspeed, super().describe(trainer)
        if self.dims.shards_weights:  # Its optimizer is handed the weights only during a step.
            parts = engine.optimizer.fp32_partitioned_groups_flat
            facts["parameters_updated"] = sum(part.numel() for part in parts)
            facts["parameters"] = sum(weight.ds_numel for weight in engine.parameters())
        stage, tensor = int(engine.zero_optimization_stage()), engine.autotp_size() or 1
        return facts | {"zero_stage": stage, "tensor_parallel": tensor}


def split_model(load: Callable[[], PreTrainedModel], ranks: int) -> PreTrainedModel:
    """DeepSpeed guesses how to cut a layer from its name, so the result is proved. Collective."""
    deepspeed.init_distributed(verbose=False)
    device = torch.device(deepspeed.get_accelerator().current_device_name())
    parking = Parking(over_ranks(device))
    with parking.loading():
        model = load()
    tokens, whole = torch.arange(8)[None], model.num_parameters()

    def logits() -> torch.Tensor:
        return model(input_ids=tokens.to(model.device), use_cache=False).logits[0]

    def prove() -> None:
        with parking.lending(model):
            check = probe.expecting(model, logits)
            if names := _FEED_FORWARD.get(model.config.model_type):
                _split_feed_forward(model, *names)
                model.to(device)
            else:
                split = {"tp_size": ranks}
                deepspeed.init_inference(model, tensor_parallel=split, dtype=model.dtype)
        check(logits())

    if reason := probe.why_not(model, prove, together=True):
        raise UserError(
            f"hyperparameters.engine.name: DeepSpeed cannot split this {model.config.model_type} "
            f"over {ranks} slots: {reason:.200}. Use the local engine."
        )
    log.info("This rank holds %s of %s parameters.", f"{model.num_parameters():,}", f"{whole:,}")
    return model


def _split_feed_forward(model: PreTrainedModel, widening: str, narrowing: str) -> None:
    for block in model.base_model.h:
        for name, kind in ((widening, LinearLayer), (narrowing, LinearAllreduce)):
            layer = getattr(block.mlp, name)
            if isinstance(layer, Conv1D):
                layer.weight.data = layer.weight.data.T
            setattr(block.mlp, name, kind(layer, torch.distributed.group.WORLD, name=name))
