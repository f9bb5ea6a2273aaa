"""Asks a vision-language model's own processor for a picture's tokens and tensors.

    processor = spec.pictures                 # None if the model reads only text.
    processor.placeholder(picture, where)     # The text of the picture's tokens. Reads no file.
    processor.inputs(image)                   # {"pixel_values": ..., "image_grid_thw": ...}

transformers' processor is loaded on first use, so a job without pictures never needs it. Any
thread may call any method.
"""

import functools
import json
import math
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import xxhash

from determined_llm.config.images import SAVED_KEYS, Images
from determined_llm.rendering.pictures import Picture
from determined_llm.utils.errors import UserError, first_line, near_match
from determined_llm.utils.libraries import needing_vision_extra

if TYPE_CHECKING:
    import torch
    from PIL.Image import Image
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

_KEY = "detllm_images"
_TOKENIZER_FILE = "tokenizer_config.json"
_SECTION = "hyperparameters.images"
# A processor's outputs that have one value for each token, and not for each picture.
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_PER_TOKEN = ("input_ids", "attention_mask", *_TOKEN_TYPES)
# These settings change the values of pixels and not their number, and skip most of the work.
_QUICKEST = {"do_normalize": False, "do_rescale": False, "resample": 0}
_PIXEL_LIMITS = {"min_pixels", "max_pixels"}
_SAMPLE_SIZE = (96, 64)
_TELLING_SIZES = (_SAMPLE_SIZE, (480, 640), (1600, 1200))
# The names under which configs give the tokens that a model treats as other than text.
_MEDIA_TOKENS = (
    "image_token_id", "boi_token_id", "eoi_token_id", "vision_start_token_id",
    "vision_end_token_id", "video_token_id", "audio_token_id",
)  # fmt: skip
_REMEMBERED_SIZES = 4096
_PROCESSOR_ERRORS = (ValueError, TypeError, LookupError, ArithmeticError, RuntimeError)
_loading = threading.RLock()


def scaled_size(width: int, height: int, max_pixels: int | None) -> tuple[int, int]:
    """Return the largest size of the same shape that has at most `max_pixels`, and is no larger."""
    if max_pixels is None or width * height <= max_pixels:
        return width, height
    factor = math.sqrt(max_pixels / (width * height))
    # A side cannot shrink below one pixel, so the other side may have to shrink further.
    new_width = min(max(1, int(width * factor)), max_pixels)
    new_height = min(max(1, int(height * factor)), max_pixels)
    return new_width, new_height


def scaled_down(image: "Image", max_pixels: int | None) -> "Image":
    """Return the image at its `scaled_size`."""
    from PIL.Image import Resampling

    size = scaled_size(image.width, image.height, max_pixels)
    return image if size == image.size else image.resize(size, Resampling.BICUBIC)


class PictureProcessor:
    """A model's own processor, with the job's `images` settings. `of` makes one."""

    def __init__(
        self,
        config: "PreTrainedConfig",
        tokenizer: "PreTrainedTokenizerBase",
        name: str,
        options: Mapping[str, Any],
        settings: Images,
        saved_max_pixels: int | None = None,
    ) -> None:
        self.name = name
        """The folder or Hub repository that the processor is read from."""
        self._options = dict(options)
        self.settings = settings
        """The job's `max_pixels` and `processor`, over those that were saved with the model."""
        self._saved_max_pixels = saved_max_pixels
        self.token_id: int = config.image_token_id
        """The id of the token whose embedding the model replaces with a picture's features."""
        added = {number: text for text, number in tokenizer.get_added_vocab().items()}
        named = {key: added.get(getattr(config, key, None)) for key in _MEDIA_TOKENS}
        self.tokens = frozenset(filter(None, named.values()))
        """The spellings of the tokens that stand for pictures or other media, or around them."""
        self._opener = named["vision_start_token_id"] or ""
        self._closer = named["vision_end_token_id"] or ""
        self._processor: Any = None
        self._sample: Mapping[str, Any] = {}
        self._own_settings: dict[str, Any] = {}
        self._quick_settings: dict[str, Any] = {}
        self._placeholders = functools.lru_cache(_REMEMBERED_SIZES)(self._placeholder_of_size)

    @classmethod
    def of(
        cls,
        config: "PreTrainedConfig",
        tokenizer: "PreTrainedTokenizerBase",
        name: str,
        options: Mapping[str, Any],
        given: Images | None = None,
    ) -> "PictureProcessor | None":
        """Return the processor of the model in the folder or Hub repository `name`.

        Return None if the model has no token for pictures. `options` go to `from_pretrained`.

        The tokenizer is changed in two ways, so that both are saved with it. It stores the `given`
        settings, over any that it had. If it has no chat template, it gets the processor's.
        """
        if getattr(config, "image_token_id", None) is None or not name:
            return None
        saved = tokenizer.init_kwargs.get(_KEY) or {}
        own = given.model_dump(include=SAVED_KEYS, exclude_defaults=True) if given else {}
        merged = saved | own
        if "processor" in own:
            merged["processor"] = saved.get("processor", {}) | own["processor"]
        if merged:
            tokenizer.init_kwargs[_KEY] = merged
        processor = cls(config, tokenizer, name, options, Images(**merged), saved.get("max_pixels"))
        if not tokenizer.chat_template and processor.chat_template:
            tokenizer.chat_template = processor.chat_template
        return processor

    @functools.cached_property
    def chat_template(self) -> str | None:
        """The chat template that older models keep for their processor alone, if this one does."""
        from transformers.utils import cached_file

        try:
            revision = self._options.get("revision")
            file = cached_file(self.name, "chat_template.json", revision=revision)
        except OSError:
            return None
        return json.loads(Path(file).read_text("utf-8"))["chat_template"] if file else None

    @property
    def token(self) -> str:
        """The text that a chat template writes for a picture, and that `placeholder` replaces."""
        return str(self.loaded().image_token)

    @property
    def token_with_tags(self) -> str:
        """What to write for a picture where the chat template knows of none."""
        return self._opener + self.token + self._closer

    @property
    def changes(self) -> dict[str, Any]:
        """Those of `settings` that are not the defaults, as JSON. This loads nothing."""
        return self.settings.model_dump(include=SAVED_KEYS, exclude_defaults=True)

    @property
    def own_settings(self) -> dict[str, Any]:
        """What the image processor is told: `images.processor`, and any limit that it can apply."""
        self.loaded()
        return dict(self._own_settings)

    @property
    def max_pixels_before(self) -> int | None:
        """The pixels to which we scale a picture down before the processor gets it.

        This is `images.max_pixels`, unless the processor applies that limit itself.
        """
        if self.settings.max_pixels is None or _limits_pixels(self.loaded()):
            return None
        return self.settings.max_pixels

    @functools.cached_property
    def token_digest(self) -> str:
        """A hash that differs between processors that give some sample pictures other tokens."""
        samples = [self.placeholder(Picture("", *size), "a sample") for size in _TELLING_SIZES]
        return xxhash.xxh3_128_hexdigest(json.dumps([self.token_id, samples]).encode())

    @functools.cached_property
    def digest(self) -> str:
        """A hash of all the settings that decide what `placeholder` and `inputs` return."""
        processor = self._with_settings()
        own = {name: value for name, value in processor.items() if not isinstance(value, dict)}
        # The classes for Pillow and for torchvision resize a little differently.
        backend = type(self.loaded().image_processor).__name__
        parts = [own, processor["image_processor"], backend, self.max_pixels_before]
        return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())

    @functools.cached_property
    def takes_several(self) -> bool:
        """Whether the processor gives a picture the same tokens beside another as alone.

        We prepare each picture alone. LLaVA-OneVision's processor cuts only a lone one into tiles.
        """
        processor = self.loaded()
        sizes = [_SAMPLE_SIZE, _SAMPLE_SIZE[::-1]]
        try:
            together = self._replacements(processor, sizes, self._quick_settings)
            return together == [self._placeholders(size) for size in sizes]
        except _PROCESSOR_ERRORS:
            return False

    def placeholder(self, picture: Picture, where: str) -> str:
        """Return the text of all the tokens that stand for a picture. It depends on size alone.

        Raise `UserError`, beginning with `where`, if the processor cannot take such a picture.
        """
        self.loaded()
        size = scaled_size(picture.width, picture.height, self.max_pixels_before)
        try:
            return self._placeholders(size)
        except _PROCESSOR_ERRORS as error:
            raise UserError(
                f"{where}: the model's processor refuses a picture of {size[0]} by {size[1]} "
                f"pixels ({first_line(error)}). Crop or pad it, or remove the row."
            ) from None

    def inputs(self, image: "Image") -> dict[str, "torch.Tensor"]:
        """Return the model's inputs for one upright RGB image, such as `pixel_values`.

        They have the names and shapes that the processor gives for a batch of one text with this
        one picture. `data.pictures.files.picture_inputs` also opens the picture.
        """
        outputs = self.outputs([image], self.token)
        return {name: value for name, value in outputs.items() if name not in _PER_TOKEN}

    def outputs(self, images: list["Image"], text: str) -> Any:
        """Return the processor's tensors for a text that has one `token` for each of the images."""
        scaled = [scaled_down(image, self.max_pixels_before) for image in images]
        return self.loaded()(
            images=[scaled], text=[text], images_kwargs=self.own_settings, return_tensors="pt"
        )

    def token_types(self, input_ids: np.ndarray) -> dict[str, np.ndarray]:
        """Return the inputs that mark a picture's tokens, as the processor would give them.

        Gemma 3 has `token_type_ids`, Gemma 4 and Qwen have `mm_token_type_ids`, and many models
        have neither. Each has the shape of `input_ids`.
        """
        self.loaded()
        sample_ids = np.asarray(self._sample["input_ids"])
        types = {}
        for name in _TOKEN_TYPES:
            if name in self._sample and np.any(np.asarray(self._sample[name])):
                marked_ids = sample_ids[np.asarray(self._sample[name]) == 1]
                types[name] = np.isin(input_ids, marked_ids).astype(np.int64)
        return types

    def save_settings(self, folder: Path) -> None:
        """Write `own_settings` into a saved model's folder, where transformers will read it.

        Call it after the tokenizer and the processor's own files are there. Without such settings,
        it does nothing.
        """
        if not (self.changes and self.own_settings):
            return
        description = self._with_settings()
        files = {
            "processor_config.json": description,
            "preprocessor_config.json": description["image_processor"],
        }
        # A processor's class may have defaults that beat its image processor's settings, as Gemma
        # 3's has for pan and scan. Of all that is saved, only the tokenizer's settings beat those.
        beaten = sorted(self.own_settings.keys() & _class_defaults(self.loaded()))
        if beaten:
            saved = json.loads((folder / _TOKENIZER_FILE).read_text("utf-8"))
            files[_TOKENIZER_FILE] = saved | {name: self.own_settings[name] for name in beaten}
        for name, values in files.items():
            (folder / name).write_text(json.dumps(values, indent=2, sort_keys=True) + "\n")

    def loaded(self) -> Any:
        """Return transformers' processor. Raise `UserError` if it or a setting cannot be used."""
        with _loading:
            if self._processor is None:
                processor = self._read_processor()
                self._check_setting_names(processor)
                self._try_out(processor)
                self._processor = processor
        return self._processor

    def _read_processor(self) -> Any:
        from transformers import AutoProcessor

        try:
            with needing_vision_extra(self.name):
                processor = AutoProcessor.from_pretrained(self.name, **self._options)
        except UserError:
            raise
        # A processor raises AttributeError when the tokenizer does not name a picture's tokens.
        except (OSError, ImportError, AttributeError, *_PROCESSOR_ERRORS) as error:
            raise UserError(
                f"{self.name}: its processor for pictures cannot be loaded ({first_line(error)}). "
                "Check that the model has its `processor_config.json` or "
                "`preprocessor_config.json`, and the tokenizer that was published with it."
            ) from None
        if not (hasattr(processor, "image_processor") and getattr(processor, "image_token", None)):
            raise self._unsupported("it has no processor that gives a picture tokens")
        return processor

    def _check_setting_names(self, processor: Any) -> None:
        known = set(processor.image_processor.valid_kwargs.__annotations__)
        known -= {"return_tensors", "data_format", "input_data_format", "device"}
        for name in self.settings.processor.keys() - known:
            hint = near_match(name, known) or f" It has {', '.join(sorted(known))}."
            raise UserError(
                f"{_SECTION}.processor.{name}: this model's processor has no such setting.{hint}"
            )

    def _try_out(self, processor: Any) -> None:
        """Run the processor on a sample, and see whether `_QUICKEST` gives the same tokens."""
        settings = self.settings.processor
        try:
            if self.settings.max_pixels and _limits_pixels(processor):
                settings = self._with_limit(processor, self.settings.max_pixels)
            expected = self._replacements(processor, [_SAMPLE_SIZE], settings)
            images = [_blank(_SAMPLE_SIZE)]
            self._sample = self._call(processor, images, settings, add_special_tokens=False)
        except Exception as error:  # Its checks of settings share no base class with the rest.
            if not settings:
                raise self._unsupported(f"its processor fails: {first_line(error)}") from None
            raise UserError(
                f"{_SECTION}.processor: the model's processor fails with these settings "
                f"({first_line(error)}). Correct them."
            ) from None
        if self.token_id not in np.asarray(self._sample["input_ids"]):
            raise self._unsupported("its processor and its config name different image tokens")
        if processor.image_token not in self.tokens:
            raise self._unsupported("its tokenizer lacks the processor's token for pictures")
        (placeholder_ids,) = processor.tokenizer(expected, add_special_tokens=False)["input_ids"]
        (own_ids,) = np.asarray(self._sample["input_ids"]).tolist()
        if own_ids[-len(placeholder_ids) :] != placeholder_ids:  # PaliGemma's adds to the prompt.
            raise self._unsupported("its processor also changes the text that follows a picture")
        self._own_settings = settings
        self._quick_settings = settings | _QUICKEST
        try:
            quick = self._replacements(processor, [_SAMPLE_SIZE], self._quick_settings)
        except _PROCESSOR_ERRORS:
            quick = None
        if quick != expected:
            self._quick_settings = settings

    def _with_limit(self, processor: Any, max_pixels: int) -> dict[str, Any]:
        """Return `images.processor` with a `size` that allows at most `max_pixels`."""
        settings = self.settings.processor
        size = _changed(processor.image_processor, settings).size
        # A limit that an earlier job saved gives way, but the model's own lower one stays.
        if size.longest_edge != self._saved_max_pixels:
            max_pixels = min(max_pixels, size.longest_edge)
        limits = {"shortest_edge": min(size.shortest_edge, max_pixels), "longest_edge": max_pixels}
        others = {name: value for name, value in settings.items() if name not in _PIXEL_LIMITS}
        return others | {"size": limits}

    def _unsupported(self, reason: str) -> UserError:
        return UserError(
            f"{self.name} cannot be given pictures here, as {reason}. Name another model."
        )

    def _placeholder_of_size(self, size: tuple[int, int]) -> str:
        return self._replacements(self.loaded(), [size], self._quick_settings)[0]

    def _replacements(
        self, processor: Any, sizes: list[tuple[int, int]], settings: dict[str, Any]
    ) -> list[str]:
        """Return the placeholders of pictures of these sizes, in one text."""
        images = [_blank(size) for size in sizes]
        outputs = self._call(processor, images, settings, return_text_replacement_offsets=True)
        return [str(each["replacement"]) for each in outputs["text_replacement_offsets"][0]]

    @staticmethod
    def _call(
        processor: Any, images: list["Image"], settings: dict[str, Any], **options: Any
    ) -> Any:
        text = [str(processor.image_token) * len(images)]
        return processor(images=[images], text=text, images_kwargs=dict(settings), **options)

    def _with_settings(self) -> dict[str, Any]:
        """Return the processor's saved form, with `own_settings` applied to it."""
        processor = self.loaded()
        changed = _changed(processor.image_processor, self.own_settings)
        description: dict[str, Any] = json.loads(processor.to_json_string())
        return description | {"image_processor": json.loads(changed.to_json_string())}


def _limits_pixels(processor: Any) -> bool:
    """Return whether the `size` of a processor counts pixels, as Qwen's does, and not a side."""
    return processor.image_processor.valid_kwargs.__annotations__.keys() >= _PIXEL_LIMITS


def _class_defaults(processor: Any) -> set[str]:
    """Return the names of the settings that a processor passes to its image processor unasked."""
    older = getattr(processor.valid_processor_kwargs, "_defaults", {}).get("images_kwargs", {})
    return {*getattr(processor, "images_kwargs", {}), *older}


def _changed(image_processor: Any, settings: dict[str, Any]) -> Any:
    """Return a copy of an image processor, with these settings."""
    return type(image_processor).from_dict(image_processor.to_dict() | settings)


def _blank(size: tuple[int, int]) -> "Image":
    import PIL.Image

    return PIL.Image.new("RGB", size)
