"""A model to answer with: its weights on this rank's device, and the engine that the job names."""

import dataclasses
import functools
import pkgutil

import accelerate
import psutil
from accelerate.utils.memory import clear_device_cache
from transformers import PreTrainedModel

from determined_llm.config.job import ModelConfig
from determined_llm.forward.cpu_layers import pack_weights, speed_up
from determined_llm.inference.engines.reward import ScoreEngine
from determined_llm.inference.requests import Engine
from determined_llm.inference.settings import completed
from determined_llm.models.loading import CPU, ModelSpec
from determined_llm.plan import Plan
from determined_llm.runtime.trial import Trial
from determined_llm.utils.errors import UserError


@dataclasses.dataclass
class InferenceModel:
    """Its weights are read only if there is work for them. Training assigns its own instead."""

    plan: Plan
    trial: Trial
    settings: ModelConfig

    def __post_init__(self) -> None:
        self.job, self.is_served = self.plan.job, not self.plan.job.engine.spec.knows_model

    @classmethod
    def of_job(cls, plan: Plan, trial: Trial) -> "InferenceModel":
        """Its job is completed by the prompt that the model has saved."""
        settings = plan.job.base_model
        spec = ModelSpec.of(settings) if plan.job.engine.spec.knows_model else None
        model = cls(dataclasses.replace(plan, job=completed(plan.job, spec)), trial, settings)
        vars(model).update({"spec": spec} if spec else {})
        return model

    @property
    def gives_scores(self) -> bool:
        return not self.is_served and self.spec.gives_scores

    @functools.cached_property
    def spec(self) -> ModelSpec:
        return ModelSpec.of(self.settings)

    def identity(self) -> dict[str, object]:
        if self.is_served:
            return {"served": self.settings.name}
        settings = self.settings.model_dump(include={"config", "dtype", "quantization"})
        return settings | {"files (digest)": self.spec.location.digest()}

    def takes_chat(self) -> bool:
        if self.job.generation.chat is not None:
            return self.job.generation.chat
        return self.is_served or bool(self.spec.tokenizer.chat_template)

    @functools.cached_property
    def weights(self) -> PreTrainedModel:
        plan, quantized = self.plan, bool(self.spec.quantization)
        device = CPU if plan.hardware.is_cpu else accelerate.PartialState().device
        if plan.dims.splits_weights:
            from determined_llm.parallel.deepspeed import split_model

            if quantized:
                name = self.settings.name
                raise UserError(f"{name} is quantized, and cannot be split. Export it first.")
            load = functools.partial(self.spec.for_use, plan.precision.weights, CPU, merge=True)
            return split_model(load, plan.dims.tensor)
        dtype = plan.precision.weights
        model = self.spec.for_use(dtype, device, merge=self.spec.merges_without_loss(dtype))
        self.trial.note_path("fast_layers", *speed_up(model))
        pack_weights(model, psutil.virtual_memory().available / 4 / self.trial.ranks.local_size)
        return model

    def release(self) -> None:
        """Make room for another model."""
        vars(self).pop("weights", None)
        clear_device_cache(garbage_collection=True)

    def open_engine(self, is_gathered: bool = False) -> Engine:
        """Where weights are split, this is collective, and all ranks must get the same requests."""
        settings = self.job.engine
        kind = pkgutil.resolve_name(f"determined_llm.inference.engines.{settings.spec.engine}")
        if self.is_served:
            return kind(settings, str(self.settings.name))
        if settings.spec.starts_server:
            return kind(settings, self.spec, self.trial.ranks)
        in_step = self.plan.dims.splits_weights and not is_gathered
        share = None if in_step else 1 / self.trial.ranks.local_size
        engine: Engine
        if self.gives_scores:
            engine = ScoreEngine(self.plan, self.weights, self.spec.tokenizer)
        else:
            engine = kind(self.weights, self.spec.tokenizer, settings.batch_size, share)
        self.note_paths(engine)
        return engine

    def note_paths(self, engine: Engine) -> None:
        for name, (taken, reason) in engine.paths.items():
            self.trial.note_path(name, taken, reason)
