"""Loads a job's model on this rank's device, and starts the engine that the job names."""

import dataclasses
import functools
from typing import Any

import accelerate
import psutil
import torch
from transformers import PreTrainedModel

from determined_llm.config.job import Job, ModelConfig
from determined_llm.forward.fast_layers import pack_weights, speed_up
from determined_llm.inference.engines.local import LocalEngine
from determined_llm.inference.engines.server import ServerEngine
from determined_llm.inference.requests import Engine
from determined_llm.inference.splitting import split_model
from determined_llm.models import hardware
from determined_llm.models.loading import CPU, ModelSpec
from determined_llm.runtime.launch import Ranks
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError


@dataclasses.dataclass
class InferenceModel:
    """A model to run. Its weights are read only if there is work for them."""

    job: Job
    settings: ModelConfig
    ranks: Ranks

    @property
    def is_served(self) -> bool:
        return self.job.engine.name == "server"

    @property
    def is_split(self) -> bool:
        """Whether all ranks hold one model together, and so get the same rows."""
        return self.job.engine.name == "deepspeed" and self.ranks.size > 1

    @functools.cached_property
    def spec(self) -> ModelSpec:
        return ModelSpec.of(self.settings)

    def identity(self) -> dict[str, Any]:
        if self.is_served:
            return {"served": self.settings.name}
        settings = self.settings.model_dump(include={"config", "dtype", "quantization"})
        return settings | {"files (digest)": self.spec.location.digest()}

    def takes_chat(self) -> bool:
        if self.job.generation.chat is not None:
            return self.job.generation.chat
        return self.is_served or bool(self.spec.tokenizer.chat_template)

    @functools.cached_property
    def model(self) -> PreTrainedModel:
        cpu = hardware.on_cpu(self.job)
        if self.is_split:
            hardware.start_deepspeed()
        device = CPU if cpu else accelerate.PartialState().device
        default = "bfloat16" if not cpu and hardware.has_bf16() else "float32"
        dtype = getattr(torch, self.settings.dtype or default)
        quantized = bool(self.spec.quantization)
        if self.is_split and quantized:
            raise UserError(
                f"{self.settings.name} is quantized, and cannot be split. Export it first."
            )
        model = self.spec.for_use(dtype, CPU if self.is_split else device, merge=not quantized)
        if self.is_split:
            return split_model(model, self.ranks.size)
        if speed_up(model):
            pack_weights(model, psutil.virtual_memory().available / 4 / self.ranks.local_size)
        return model

    def engine(self) -> Engine:
        if self.is_served:
            return ServerEngine(self.job.engine, str(self.settings.name))
        share = None if self.is_split else 1 / self.ranks.local_size
        engine = LocalEngine(self.model, self.spec.tokenizer, self.job.engine.batch_size, share)
        if engine.why_separately and self.ranks.is_chief:
            log.warning("Answering row by row, which is slow, as %s.", engine.why_separately)
        return engine
