"""A model to answer with: its files, its weights on this rank's device, and the job that asks."""

import copy
import dataclasses
import functools

import accelerate
import psutil
import torch
from accelerate.utils.memory import clear_device_cache
from transformers import PreTrainedModel

from determined_llm.config.images import SAVED_KEYS, Images
from determined_llm.config.model import ModelConfig
from determined_llm.forward.cpu_layers import pack_weights, speed_up
from determined_llm.inference.settings import completed
from determined_llm.models.loading import CPU, ModelSpec
from determined_llm.models.overflow import overflowing_layer
from determined_llm.plan import Plan
from determined_llm.runtime.launch import Ranks
from determined_llm.runtime.trial import Trial
from determined_llm.utils.errors import UserError

# On a CPU, copies of weights in a quicker layout may take this share of the free memory.
_SHARE_FOR_PACKED_WEIGHTS = 1 / 4


class InferenceModel:
    """A model and its job's settings, from which an engine is opened. Files are read lazily.

    `plan` holds the job, with its `engine` and `generation` sections. `settings` names the model,
    which may differ from the job's own model, for example if it is a judge. `trial` is None in a
    terminal chat. Pass `spec` and `weights` if they are already loaded.
    """

    def __init__(
        self,
        plan: Plan,
        trial: Trial | None,
        settings: ModelConfig,
        *,
        spec: ModelSpec | None = None,
        weights: PreTrainedModel | None = None,
    ) -> None:
        self.plan = plan
        self.job = plan.job
        self.settings = settings
        self.ranks = trial.ranks if trial else Ranks()
        self.is_served = not plan.job.engine.spec.reads_model_files
        """Whether the model is behind an external server, so that it has no `spec` or `weights`."""
        self.runs_in_step = plan.dims.splits_weights
        """Whether the weights are sharded, so that all ranks must run the same forward passes."""
        self._trial = trial
        self._spec = spec
        self._weights = weights

    @classmethod
    def of_job(cls, plan: Plan, trial: Trial) -> "InferenceModel":
        """Return the job's own model, with a copy of the job in which unset settings are filled in.

        They come from the system prompt, prompt template and columns that the model saved in
        training. Files that `generation` names are read too (see `settings.completed`).
        """
        settings = plan.job.base_model
        spec = None
        if plan.job.engine.spec.reads_model_files:
            spec = ModelSpec.of(settings, images=plan.job.images)
        completed_plan = dataclasses.replace(plan, job=completed(plan.job, spec))
        return cls(completed_plan, trial, settings, spec=spec)

    @classmethod
    def of_weights(
        cls, plan: Plan, trial: Trial | None, spec: ModelSpec, weights: PreTrainedModel
    ) -> "InferenceModel":
        """Wrap weights that are loaded already, such as those in training, without a copy."""
        return cls(plan, trial, spec.settings, spec=spec, weights=weights)

    def gathered(self) -> "InferenceModel":
        """Return a shallow copy with `runs_in_step` off. This does not gather any weights.

        Use the copy while sharded weights are gathered on every rank, so that each can answer
        alone.
        """
        whole = copy.copy(self)
        whole.runs_in_step = False
        return whole

    @property
    def trial(self) -> Trial:
        """Return the trial that this model works for."""
        assert self._trial is not None, "A terminal chat has no trial."
        return self._trial

    @property
    def spec(self) -> ModelSpec:
        """Return the model's location, config and tokenizer, which are read on first use."""
        if self._spec is None:
            self._spec = ModelSpec.of(self.settings, images=self.job.images)
        return self._spec

    @property
    def weights(self) -> PreTrainedModel:
        """Return the torch model. The first use loads it, on all ranks if it `runs_in_step`."""
        if self._weights is None:
            is_split = self.plan.dims.splits_weights
            self._weights = self._load_split() if is_split else self._load_whole()
        return self._weights

    @property
    def is_reward_model(self) -> bool:
        """Return whether this is a reward model, which scores conversations and writes nothing."""
        return not self.is_served and self.spec.is_reward_model

    @property
    def images(self) -> Images:
        """Return how pictures are prepared: the job's settings, over any that the model saved."""
        if self.is_served or self.spec.pictures is None:
            return self.job.images
        return self.spec.pictures.settings

    def identity(self) -> dict[str, object]:
        """Return a dict that identifies this model, so that a resumed job can detect a change."""
        described: dict[str, object]
        if self.is_served:
            described = {"served": self.settings.name}
        else:
            described = self.settings.model_dump(include={"config", "dtype", "quantization"})
            described["files (digest)"] = self.spec.location.digest()
        if images := self.images.model_dump(include=SAVED_KEYS, exclude_defaults=True):
            described["images"] = images
        return described

    def takes_chat(self) -> bool:
        """Return whether to send a plain prompt as a user message, and not as text to continue."""
        if self.job.generation.chat is not None:
            return self.job.generation.chat
        return self.is_served or bool(self.spec.tokenizer.chat_template)

    def release(self) -> None:
        """Free the weights, to make room for another model. A later use loads them again."""
        self._weights = None
        clear_device_cache(garbage_collection=True)

    def note_optimization(self, name: str, taken: object, why_slower: str | None) -> None:
        """Record in the trial, if there is one, which implementation was `taken` for `name`.

        `why_slower` is the reason why the fastest one could not be used, or None if it was used.
        """
        if self._trial:
            self._trial.note_choice(name, taken, why_slower)

    def _load_whole(self) -> PreTrainedModel:
        device = CPU if self.plan.hardware.is_cpu else accelerate.PartialState().device
        dtype = self.plan.precision.weights
        weights = self.spec.for_answering(dtype, device)
        if dtype == torch.float16 and weights.dtype != dtype:
            self.note_optimization("precision", "float32", "the model overflows float16")
        self.note_optimization("fast_layers", *speed_up(weights))
        free_bytes = psutil.virtual_memory().available / self.ranks.local_size
        pack_weights(weights, free_bytes * _SHARE_FOR_PACKED_WEIGHTS)
        return weights

    def _load_split(self) -> PreTrainedModel:
        from determined_llm.parallel.deepspeed import split_model

        if not self.plan.hardware.is_cpu:
            accelerate.PartialState()  # It selects this rank's device.
        if self.spec.quantization:
            name = self.settings.name
            raise UserError(f"{name} is quantized, and cannot be split. Export it first.")
        load = functools.partial(
            self.spec.for_inference, self.plan.precision.weights, CPU, merge=True
        )
        model = split_model(load, self.plan.dims.tensor)
        if self.plan.precision.weights == torch.float16 and (layer := overflowing_layer(model)):
            raise self.spec.overflow_error(layer)
        return model
