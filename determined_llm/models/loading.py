"""Loads or builds a model, for training or for inference.

Example:

    spec = ModelSpec.of(job.model)          # Reads the config and the tokenizer, but no weights.
    model = spec.for_inference(torch.float32, CPU, merge=True)
    renderer = spec.renderer()

If a model's folder holds a LoRA adapter, the adapter's base model is loaded first. A "renderer"
turns chats into tokens with the chat template. A model that "gives scores" is a reward model.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from accelerate.utils.memory import clear_device_cache
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from determined_llm.config.images import Images
from determined_llm.config.job import Job
from determined_llm.config.model import ModelConfig
from determined_llm.config.parallel import ParallelDims
from determined_llm.models import merging, multimodal, quantization, upstream, vocabulary
from determined_llm.models.adapters import (
    refuse_other_settings,
    refuse_unadapted_towers,
    with_new_adapter,
    with_stored_adapter,
)
from determined_llm.models.configs import load_config
from determined_llm.models.hub import explaining_load_errors
from determined_llm.models.location import Location, locate
from determined_llm.models.names import ADAPTER_CONFIG
from determined_llm.models.overflow import overflowing_layer
from determined_llm.models.own_code import OwnCode
from determined_llm.models.token_rows import has_tied_tables
from determined_llm.models.vocabulary import TaughtTokens
from determined_llm.rendering.processor import PictureProcessor
from determined_llm.rendering.renderer import Renderer, RenderSettings, TextRenderer
from determined_llm.storage import files
from determined_llm.utils.console import log
from determined_llm.utils.errors import UserError

CPU = torch.device("cpu")


class _GivenGeneration(GenerationConfig):
    """A generation config that skips strict validation, so that it can always be saved.

    Older models set a temperature without `do_sample`, which transformers refuses to save.
    """

    def validate(self, strict: bool = False, **options: Any) -> None:
        super().validate(strict=False, **options)


@dataclasses.dataclass
class ModelSpec:
    """All that is known of a model before its weights are read, and the ways to load it."""

    settings: ModelConfig
    location: Location
    """Where its weights, its tokenizer and any adapter are."""
    tokenizer: PreTrainedTokenizerBase
    config: PreTrainedConfig
    resumed_from: Path | None = None
    """The checkpoint of a run that is resumed."""
    gains_score: bool = False
    """Whether a language model is being made into a reward model."""
    pictures: PictureProcessor | None = None
    """The model's processor for pictures, or None if it is loaded to read only text."""
    _renderers: dict[tuple[str, str], Renderer] = dataclasses.field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    @classmethod
    def for_job(cls, job: Job, resumed_from: Path | None = None) -> "ModelSpec":
        """Return the model that a job starts from, and refuse one of the wrong kind for its task.

        A job that trains a reward model may name a language model, which then gains a score head.
        """
        spec = cls.of(job.base_model, resumed_from, job.images)
        if job.data_task.is_reward_model and not spec.is_reward_model:
            if spec.location.adapter:
                raise UserError(
                    f"hyperparameters.model: {spec.settings.name} is the adapter of a language "
                    "model. Merge it with `detllm export`, and name the result."
                )
            spec.gains_score = True
            spec.pictures = None
            spec.config.num_labels = 1
            spec.check_scorer()
        if job.data_task.writes_text and spec.is_reward_model:
            raise UserError(
                f"hyperparameters.model: {spec.settings.name} is a reward model, and writes no "
                "text. Name a language model, or use `task: reward`."
            )
        return spec

    @classmethod
    def of(
        cls, settings: ModelConfig, resumed_from: Path | None = None, images: Images | None = None
    ) -> "ModelSpec":
        """Find the model that a `model` section names, and read its config and its tokenizer.

        `images` is the job's section of that name, if this is the job's own model.
        """
        location = locate(settings, resumed_from)
        # A new architecture takes its vocabulary from the tokenizer, so its config comes second.
        stored = None if settings.architecture else load_config(settings, location, None)
        tokenizer = load_tokenizer(location.tokenizer, **location.tokenizer_options)
        config = stored or load_config(settings, location, tokenizer)
        spec = cls(settings, location, tokenizer, config, resumed_from)
        if spec.is_reward_model and location.adapter:  # The config came from the base model.
            config.num_labels = 1
        if spec.is_reward_model:
            spec.check_scorer()
        if spec.auto_class is AutoModelForImageTextToText:
            spec.pictures = PictureProcessor.of(
                config, tokenizer, location.weights, location.options, images
            )
        if spec.pictures is None and images and images != Images():
            raise UserError(
                f"hyperparameters.images: {settings.name or 'a new model'} takes no pictures. "
                "Remove the section, or name a vision-language model."
            )
        return spec

    def renderer(self, settings: RenderSettings | None = None) -> Renderer:
        """Return the chat renderer for these settings, cached per settings and chat template.

        Without settings, it uses the tokenizer's current chat template. Training stores the
        template that it used in the tokenizer, so later callers get the same prompts as training.
        """
        settings = settings or RenderSettings()
        key = (repr(settings), str(self.tokenizer.chat_template))
        if key not in self._renderers:
            self._renderers[key] = Renderer(self.tokenizer, settings, self.pictures)
        return self._renderers[key]

    @functools.cached_property
    def text_renderer(self) -> TextRenderer:
        """The renderer for plain text that the model continues, which needs no chat template."""
        return TextRenderer(self.tokenizer)

    def check_scorer(self) -> None:
        """Raise `UserError` unless the model can be a reward model, with one `score` output."""
        if self.config.num_labels != 1 or not hasattr(self.without_weights(), "score"):
            raise UserError(
                f"{self.settings.name} cannot serve as a reward model. That is a decoder, such as "
                "a Llama, with one score. Name another."
            )

    @property
    def is_reward_model(self) -> bool:
        """Whether this is a reward model, which gives a text a score and writes nothing."""
        adapter = self.location.adapter
        if adapter:
            return bool(files.read_json(adapter / ADAPTER_CONFIG)["task_type"] == "SEQ_CLS")
        named = "".join(self.config.architectures or ())
        return self.gains_score or named.endswith("ForSequenceClassification")

    @property
    def auto_class(self) -> type[AutoModelForCausalLM]:
        """The class of transformers that loads this model.

        A multimodal model may be loaded with its towers, the parts that read pictures or sound.
        """
        if self.is_reward_model:
            return AutoModelForSequenceClassification
        trained = self.resumed_from or self.location.adapter
        keeps_towers = not self.settings.architecture and multimodal.keeps_towers(
            self.config, trained
        )
        return AutoModelForImageTextToText if keeps_towers else AutoModelForCausalLM

    def save_processor(self, folder: Path) -> None:
        """Copy a multimodal model's files for preparing pictures or sound into `folder`.

        Such a model is of no use without them. For any other model, this does nothing.
        """
        if self.auto_class is AutoModelForImageTextToText:
            multimodal.copy_processor(self.location, folder)
        if self.pictures:
            self.pictures.save_settings(folder)

    @property
    def quantization(self) -> str | None:
        """The name of the quantization that the loaded weights will have, or None if plain."""
        return self.location.quantization or quantization.stored_quantization(self.config)

    def check_trainable(self, job: Job, dims: ParallelDims) -> None:
        """Refuse quantized weights without LoRA, or under a parallelism that cannot hold them."""
        if self.quantization and (job.lora is None or not dims.can_hold(self.quantization)):
            raise UserError(
                f"The weights of {self.settings.name} are {self.quantization}. Train them with "
                "`lora`, under DDP, ZeRO-2 or (in 4 bits) FSDP2, or make plain ones with "
                "`detllm export`."
            )

    def for_training(
        self, job: Job, dtype: torch.dtype, device: torch.device, taught: TaughtTokens
    ) -> PreTrainedModel:
        """Load the model with the weights that the job trains set to require gradients.

        Without `job.lora` all weights are trained, after any adapter has been merged into them.
        With it, the model's own adapter is trained further, or else a new one is added. `taught`
        holds the special tokens that the training data teaches the model to generate. Quantized
        weights are loaded onto `device`, which is ignored for all other weights.
        """
        model, new_tokens = self._base(dtype, device)
        vocabulary.refuse_missing_embeddings(model, self.tokenizer, taught.special)
        if job.lora is None:
            model = self._merged_for_training(model) if self.location.adapter else model
            multimodal.freeze_towers(model, job.images.train, self.resumed_from)
            return model
        adapter = self.location.adapter
        if adapter:
            model = self._with_adapter(model)
            refuse_other_settings(model, adapter, job.lora)
            multimodal.freeze_towers(causal_lm_of(model), job.images.train, self.resumed_from)
            refuse_unadapted_towers(causal_lm_of(model), adapter, job.images.train)
            if not self.resumed_from:
                self._refuse_frozen_tokens(vocabulary.tokens_out_of_reach(model, taught))
            return model
        unlearned = vocabulary.tokens_to_learn(model, self.tokenizer, taught)
        return with_new_adapter(model, job, new_tokens, self.resumed_from, unlearned)

    def _refuse_frozen_tokens(self, tokens: list[int]) -> None:
        if tokens:
            spelled = " and ".join(self.tokenizer.convert_ids_to_tokens(tokens))
            raise UserError(
                f"hyperparameters.model: the base of {self.settings.name} never learned {spelled}, "
                "and this adapter cannot teach that, so answers may never end. Merge it with "
                "`detllm export` and name the result, or remove `lora` to train all weights."
            )

    def _merged_for_training(self, model: PreTrainedModel) -> PreTrainedModel:
        was_tied = has_tied_tables(model)
        model = self.merge(self._with_adapter(model))
        log.info("Merged the adapter into its base, to train all weights.")
        if was_tied and self.resumed_from:  # Tie or untie the embeddings as in the checkpoint.
            stored = files.read_json(self.resumed_from / "config.json")
            merging.set_tied(model, stored.get("tie_word_embeddings", True))
        return model.requires_grad_(True)

    def merges_without_loss(self, dtype: torch.dtype) -> bool:
        """Return whether an adapter can be merged into weights of this type and lose nothing.

        Quantized weights, and those in half precision, would round a small tuning away.
        """
        return not self.quantization and dtype == torch.float32

    def for_inference(
        self, dtype: torch.dtype, device: torch.device, merge: bool
    ) -> PreTrainedModel:
        """Load the model onto `device`, frozen and in evaluation mode.

        If `merge` is true, quantized weights are dequantized and an adapter is merged into its
        base. If the adapter cannot be merged, the peft model is returned with it unmerged.
        """
        model, _ = self._base(dtype, device)
        vocabulary.refuse_missing_embeddings(model, self.tokenizer)
        if merge and self.quantization:  # Quantized weights would round a merged change away.
            model = model.dequantize(dtype=dtype)
        if self.location.adapter:
            model = self._with_adapter(model)
            if merge and not merging.why_unmergeable(model):
                model = merging.merge(model)
        return (model if self.quantization else model.to(device)).eval().requires_grad_(False)

    def for_answering(self, dtype: torch.dtype, device: torch.device) -> PreTrainedModel:
        """Load the model as `for_inference` does, and merge its adapter if that loses nothing.

        A model that overflows in float16 is loaded in float32 instead. If `model.dtype` asks for
        float16, it is refused.
        """
        model = self.for_inference(dtype, device, merge=self.merges_without_loss(dtype))
        layer = overflowing_layer(causal_lm_of(model)) if dtype == torch.float16 else None
        if layer is None:
            return model
        if self.settings.dtype:
            raise self.overflow_error(layer)
        log.warning("%s overflows float16 in %s, so it runs in float32.", self.settings.name, layer)
        del model
        clear_device_cache(garbage_collection=True)
        return self.for_answering(torch.float32, device)

    def overflow_error(self, layer: str) -> UserError:
        """Return the refusal of this model in float16, in which `layer` overflows."""
        return UserError(
            f"{self.settings.name} overflows float16 in {layer}. Set `model.dtype` to float32, or "
            "to bfloat16 on a GPU that has it."
        )

    def merge(self, adapted: PreTrainedModel) -> PreTrainedModel:
        """Merge a loaded model's adapter into its base, and refuse one that cannot be merged."""
        reason = merging.why_unmergeable(adapted)
        if reason:
            raise UserError(
                f"The adapter of {self.settings.name} cannot be merged, as {reason}. Use it as "
                "it is, or train one without that."
            )
        return merging.merge(adapted)

    def _with_adapter(self, model: PreTrainedModel) -> PreTrainedModel:
        assert self.location.adapter
        if (self.location.adapter / "generation_config.json").exists() and model.can_generate():
            # Use the adapter's generation config, which has the EOS tokens it was trained with.
            tuned = _GivenGeneration.from_pretrained(self.location.adapter)
            if isinstance(model.generation_config, _GivenGeneration):
                tuned.do_sample = model.generation_config.do_sample  # Stored runs may have it on.
            model.generation_config = tuned
        return with_stored_adapter(model, self.location.adapter)

    def without_weights(self) -> PreTrainedModel:
        """Build the model on the meta device, where it has its shapes and takes no memory."""
        with torch.device("meta"):
            return self._from_config(torch.float32)

    def _base(self, dtype: torch.dtype, device: torch.device) -> tuple[PreTrainedModel, list[int]]:
        """Return the model without any adapter, and the ids of the tokens that it just gained."""
        location = self.location
        if self.settings.architecture:
            return self._with_padding(self._from_config(dtype)), []
        model = self._with_padding(self._from_weights(dtype, device))
        multimodal.give_processor(model, self.pictures)
        try:
            if model.can_generate():
                model.generation_config.validate(strict=True)
        except ValueError:
            model.generation_config = _GivenGeneration.from_dict(model.generation_config.to_dict())
        new_tokens = []
        if location.tokenizer != location.weights:
            own_tokenizer = load_tokenizer(location.weights, **location.options)
            new_tokens = vocabulary.extend_embeddings(model, own_tokenizer, self.tokenizer)
        return model, new_tokens

    def _with_padding(self, model: PreTrainedModel) -> PreTrainedModel:
        """Give a reward model a padding token, by which it finds each row's last token."""
        config = model.config.get_text_config()
        tokenizer = self.tokenizer
        is_new = self.gains_score or self.location.adapter
        if self.is_reward_model and (is_new or config.pad_token_id is None):
            tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
            config.pad_token_id = tokenizer.pad_token_id
        return model

    def _options(self, dtype: torch.dtype) -> dict[str, object]:
        # Load with SDPA if flash attention is requested. This library calls flash attention itself,
        # on unpadded batches. See forward/attention.py.
        attention = "sdpa" if self.settings.attention == "flash" else self.settings.attention
        options: dict[str, object] = {"dtype": dtype}
        if attention:
            options["attn_implementation"] = attention
        return options

    def _from_config(self, dtype: torch.dtype) -> PreTrainedModel:
        options = self._options(dtype)
        code = OwnCode.of(self.settings)
        with (
            _explain_unmatched_pattern(),
            explaining_load_errors("architecture", self.config.model_type),
        ):
            if code:
                return upstream.from_config(code.model_class(self.config), self.config, options)
            trusted = self.settings.trust_remote_code
            return self.auto_class.from_config(self.config, trust_remote_code=trusted, **options)

    def _never_quantized(self) -> list[str] | None:
        """Return the names of the towers and the output layer, or None for transformers' choice."""
        if not self.location.quantization or self.auto_class is not AutoModelForImageTextToText:
            return None
        model = self.without_weights()
        head = model.get_output_embeddings()
        head_names = [name for name, module in model.named_modules() if module is head]
        return [*head_names, *multimodal.towers_of(model)]

    def _from_weights(self, dtype: torch.dtype, device: torch.device) -> PreTrainedModel:
        location = self.location
        code = OwnCode.of(self.settings)
        model_class = code.model_class(self.config) if code else self.auto_class
        quantizing = quantization.loading_options(
            location.quantization, self.config, dtype, device, self._never_quantized()
        )
        with _explain_unmatched_pattern(), explaining_load_errors("weights", location.weights):
            model, report = model_class.from_pretrained(
                location.weights,
                config=self.config,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                use_kernels=False,  # Hub kernels are unpinned code that is downloaded mid-run.
                **self._options(dtype),
                **quantizing,
                **location.options,
            )
        unloaded = [*report["missing_keys"], *(item[0] for item in report["mismatched_keys"])]
        if self.gains_score or (self.is_reward_model and location.adapter):
            unloaded = [name for name in unloaded if not name.startswith("score.")]
        if code:
            unloaded = [name for name in unloaded if not code.replaces(name)]
        if unloaded:
            raise UserError(
                f"{location.weights} has no fitting weights for {min(unloaded)} ({len(unloaded)} "
                "in all), which would start at random. Check `model.name` and `model.config`."
            )
        quantization.forbid_repacking(model)
        return model


@contextlib.contextmanager
def _explain_unmatched_pattern() -> Iterator[None]:
    """Explain the bare `LookupError` that is raised for a pattern in `model.modules`."""
    try:
        yield
    except LookupError as error:
        if type(error) is not LookupError:
            raise
        raise UserError(
            f"hyperparameters.model.modules: no module's name matches `{error}`. "
            "Write whole names, as in `model.layers.*.mlp`."
        ) from None


def causal_lm_of(model: PreTrainedModel) -> PreTrainedModel:
    """Return the transformers model inside peft's wrapper, or the model itself if it has none."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def output_layer_of(causal_lm: PreTrainedModel) -> torch.nn.Module:
    """Return the layer that computes the logits, or a reward model's scores."""
    return causal_lm.get_output_embeddings() or causal_lm.score


def load_tokenizer(name: str, **options: object) -> PreTrainedTokenizerBase:
    """Load a tokenizer from a folder or the Hub, and refuse one that is slow or has no EOS token.

    `options` go to `AutoTokenizer.from_pretrained`.
    """
    with explaining_load_errors("tokenizer", name):
        tokenizer = AutoTokenizer.from_pretrained(name, **options)
    if not tokenizer.is_fast or tokenizer.eos_token is None or len(tokenizer) < 8:
        raise UserError(
            f"{name} has no usable tokenizer: it needs a tokenizer.json and an end-of-text token. "
            "Name another in `model.tokenizer`."
        )
    return tokenizer
