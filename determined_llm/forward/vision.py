"""Turns the pictures of examples into what a model's text decoder needs, for training and decoding.

The "tower" is the part of a model that encodes a picture. Its "features" replace the embeddings of
the picture's placeholder tokens. The model's own code still runs from the token ids on, so whatever
else it derives from them, such as Gemma 4's inputs for each layer, is its own.

Example: two examples end to end, under the caller's own attention.

    vision = vision_of(model)
    with vision.placing(lambda: PictureTokens.joined(vision.read(examples))):
        model(input_ids=joined_ids, position_ids=restarting_positions, ...)

`picture_proof.prove_features` must have passed first. A model that fails it takes pictures only
through its own inputs, which `Vision.own_inputs` makes.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from determined_llm.data.pictures.files import check_unchanged, open_picture, picture_inputs
from determined_llm.forward.feature_store import Encoded, FeaturesInMemory, FeatureStore
from determined_llm.forward.layout import take, to_device
from determined_llm.forward.lookahead import Lookahead
from determined_llm.models import multimodal
from determined_llm.models.loading import causal_lm_of
from determined_llm.rendering.example import Example, Media
from determined_llm.rendering.pictures import Picture
from determined_llm.rendering.processor import PictureProcessor
from determined_llm.utils.errors import UserError

_FEATURES = "features"
_REMEMBERED_CHECKS = 2**17
_PER_TOKEN = ("input_ids", "attention_mask", "labels", "token_type_ids", "mm_token_type_ids")


class PictureTokens(NamedTuple):
    """What pictures change about a run of tokens, which may be several examples end to end."""

    is_placeholder: np.ndarray
    """Whether features replace each token's embedding, `(tokens,)`."""
    features: Tensor | None
    """`(layers, placeholders, hidden)`, or None if there are no placeholders.

    Entry 0 replaces the embeddings. Any others are added after the decoder's first layers, as in
    Qwen3-VL.
    """
    positions: np.ndarray | None
    """`(1 + axes, tokens)` if the model's positions have several axes, as Qwen's do, or else None.

    Row 0 counts the tokens, and the others are the rotary embedding's. A token that follows an
    example stands at `positions[1:].max() + 1` on every axis.
    """

    @classmethod
    def joined(cls, parts: Sequence["PictureTokens"]) -> "PictureTokens":
        """Return the parts end to end. They must be of one model."""
        features = [part.features for part in parts if part.features is not None]
        positions = [part.positions for part in parts if part.positions is not None]
        return cls(
            is_placeholder=np.concatenate([part.is_placeholder for part in parts]),
            features=torch.cat(features, 1) if features else None,
            positions=np.concatenate(positions, 1) if positions else None,
        )

    def only(self, indices: np.ndarray) -> "PictureTokens":
        """Return the tokens with these indices, such as those that follow a cached prefix."""
        is_placeholder = self.is_placeholder[indices]
        rows = (self.is_placeholder.cumsum() - 1)[indices][is_placeholder]
        features = None
        if self.features is not None and len(rows):
            features = take(self.features, 1, to_device(rows, self.features.device))
        positions = None if self.positions is None else self.positions[:, indices]
        return PictureTokens(is_placeholder, features, positions)


def vision_of(model: torch.nn.Module) -> "Vision":
    """Return a loaded model's one `Vision`. Raise `UserError` if it was loaded without a tower."""
    causal_lm = causal_lm_of(getattr(model, "module", model))
    if not hasattr(causal_lm, "detllm_vision"):
        processor = multimodal.processor_of(causal_lm)
        if processor is None:
            name = causal_lm.name_or_path or "This model"
            raise UserError(f"{name} cannot be given pictures. Name a vision-language model.")
        causal_lm.detllm_vision = Vision(causal_lm, processor)
    return causal_lm.detllm_vision


def pictures_of(examples: Iterable[Example]) -> list[Picture]:
    """Return the distinct pictures of the examples, in order."""
    return list(dict.fromkeys(item.picture for example in examples for item in example.media))


class Vision:
    """A loaded model's tower, with its processor and the features that it has made.

    The tower gets one picture at a time, so that a picture's features never depend on its
    neighbours, even in their last bit. Kept features therefore equal fresh ones. Only one thread
    may call the methods.
    """

    def __init__(self, causal_lm: PreTrainedModel, processor: PictureProcessor) -> None:
        self.causal_lm = causal_lm
        self.processor = processor
        self.places_features = False
        """Whether `placing` is proved for this model. `picture_proof.prove_features` sets it."""
        self.store: FeatureStore = FeaturesInMemory()
        """Where features are kept while the tower is frozen. Training keeps them on disk."""
        self.precision: Callable[[], contextlib.AbstractContextManager] = contextlib.nullcontext
        """Returns the context, such as autocast, in which a frozen tower runs for every caller."""
        self.tower_runs = 0
        """How many pictures the tower has encoded for `read`."""
        self.towers = list(map(causal_lm.get_submodule, multimodal.picture_towers(causal_lm)))
        """The outermost modules of the tower and its projector."""
        self._holders = multimodal.tower_holders(causal_lm)
        self._lookahead = Lookahead(functools.partial(picture_inputs, processor))
        # Features may be left from another run. A picture's file is still read once in this one,
        # so that a changed or missing picture stops a job whatever the cache holds.
        self._checks = Lookahead(_checked)
        self._checked_digests: set[str] = set()
        self._rope_index = getattr(causal_lm.base_model, "get_rope_index", None)
        for tower in self.towers:
            if isinstance(getattr(tower, "embeddings", None), torch.nn.Module):
                tower.embeddings.register_forward_hook(_made_contiguous)

    def weights(self) -> Iterator[torch.nn.Parameter]:
        """Yield the weights of the tower and its projector."""
        for module in self.towers:
            yield from module.parameters()
        for module in self._holders:
            yield from module.parameters(recurse=False)

    @property
    def is_frozen(self) -> bool:
        """Whether no weight of the tower or its projector learns."""
        return not any(weight.requires_grad for weight in self.weights())

    def expect(self, pictures: Iterable[Picture]) -> None:
        """Name the pictures that `read` will need next, in order, so that threads decode them.

        Each call replaces the last one's list. An error in decoding is raised only by `read`.
        """
        if not self.places_features:
            return
        is_frozen = self.is_frozen
        to_encode = []
        to_check = []
        for picture in pictures:
            if not (is_frozen and self.store.holds(picture)):
                to_encode.append(picture)
            elif picture.digest not in self._checked_digests:
                to_check.append(picture)
        self._lookahead.expect(to_encode)
        self._checks.expect(to_check)

    def read(self, examples: Sequence[Example]) -> list[PictureTokens]:
        """Return what each example's pictures change. An example may have none.

        A picture that occurs several times is encoded once. A tower that learns must be run inside
        the model's `forward`, so call this from the function that `placing` is given. Raise
        `UserError` for a picture that cannot be read.
        """
        encode = self._kept_or_encoded if self.is_frozen else self._encoded
        encoded = {picture: encode(picture) for picture in pictures_of(examples)}
        return [self._tokens_of(example, encoded) for example in examples]

    def text(self, positions: np.ndarray) -> PictureTokens:
        """Return the `PictureTokens` of tokens that belong to no picture, at these positions."""
        on_each_axis = np.tile(positions, (4, 1)) if self._rope_index else None
        return PictureTokens(np.zeros(len(positions), bool), None, on_each_axis)

    def placeholders(self, example: Example) -> np.ndarray:
        """Return whether each token stands for a part of a picture, `(tokens,)`.

        A model may also sample that token. It then lies in no picture, and is embedded as text.
        """
        return (example.input_ids == self.processor.token_id) & _in_pictures(example)

    def runs(self, example: Example) -> list[tuple[int, int]]:
        """Return the start and end of each unbroken run of placeholders.

        In the layers that `attention_layers.layers_seeing_pictures` finds, a run's tokens also
        attend to its later ones.
        """
        edges = np.flatnonzero(np.diff(self.placeholders(example), prepend=False, append=False))
        return list(zip(edges[::2].tolist(), edges[1::2].tolist(), strict=True))

    @contextlib.contextmanager
    def placing(self, arrange: Callable[[], PictureTokens]) -> Iterator[None]:
        """Give the decoder features and positions, in a call of the model within this block.

        `arrange` is called inside the model's `forward`, and describes all of its tokens, row after
        row. If it has `positions`, they replace the call's `position_ids`.
        """

        def place(_: object, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
            return args, kwargs | _decoder_inputs(arrange(), kwargs["inputs_embeds"])

        with self.causal_lm.get_decoder().register_forward_pre_hook(place, with_kwargs=True):
            yield

    def token_types(self, examples: Sequence[Example], shape: Sequence[int]) -> dict[str, Tensor]:
        """Return the model's own inputs that mark the pictures' tokens in right-padded rows."""
        arrays: dict[str, np.ndarray] = {}
        for row, example in enumerate(examples):
            for name, types in self._types_of(example).items():
                arrays.setdefault(name, np.zeros(shape, np.int64))[row, : len(types)] = types
        return {name: to_device(array, self.causal_lm.device) for name, array in arrays.items()}

    def own_inputs(self, examples: Sequence[Example]) -> dict[str, Tensor]:
        """Return the model's own inputs for all of the examples' pictures, such as `pixel_values`.

        The model also needs `token_types`. Its own `forward` then runs the tower, for each picture
        as often as it occurs.
        """
        images = [open_picture(item.picture) for example in examples for item in example.media]
        outputs = self.processor.outputs(images, self.processor.token * len(images))
        return self.on_device({name: outputs[name] for name in outputs if name not in _PER_TOKEN})

    def on_device(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        """Return a processor's outputs on the model's device, with pixels in the tower's dtype."""
        dtype = next(weight.dtype for weight in self.weights() if weight.is_floating_point())
        device = self.causal_lm.device
        return {
            name: value.to(device, dtype if value.is_floating_point() else value.dtype)
            for name, value in inputs.items()
            if isinstance(value, Tensor)
        }

    def _kept_or_encoded(self, picture: Picture) -> Encoded:
        encoded = self.store.get(picture)
        if encoded is None:
            for module in self.towers:  # A frozen tower has no dropout.
                module.eval()
            with torch.no_grad(), self.precision():
                encoded = self._encoded(picture)
            self.store.put(picture, encoded)
        elif picture.digest not in self._checked_digests:
            self._checks.take(picture)
        if len(self._checked_digests) >= _REMEMBERED_CHECKS:
            self._checked_digests.clear()
        self._checked_digests.add(picture.digest)
        return encoded | {_FEATURES: encoded[_FEATURES].to(self.causal_lm.device)}

    def _encoded(self, picture: Picture) -> Encoded:
        """Run the tower. Return the features, and the inputs from which positions follow."""
        inputs = self._lookahead.take(picture)
        base_model = self.causal_lm.base_model
        encode = base_model.get_image_features
        output = encode(**self.on_device(_arguments_for(encode, inputs)), return_dict=True)
        self.tower_runs += 1
        layers = [output.pooler_output, *(output.get("deepstack_features") or ())]
        features = torch.stack([_as_rows(layer) for layer in layers])
        grid = _arguments_for(self._rope_index, inputs) if self._rope_index else {}
        return grid | {_FEATURES: features}

    def _tokens_of(self, example: Example, encoded: Mapping[Picture, Encoded]) -> PictureTokens:
        if not example.media:
            return self.text(np.arange(len(example.input_ids)))
        is_placeholder = self.placeholders(example)
        own = [encoded[item.picture] for item in example.media]
        for item, each in zip(example.media, own, strict=True):
            _check_count(item, is_placeholder, each[_FEATURES])
        features = torch.cat([each[_FEATURES] for each in own], 1)
        return PictureTokens(is_placeholder, features, self._positions(example, own))

    def _positions(self, example: Example, encoded: Sequence[Encoded]) -> np.ndarray | None:
        """Ask the model for an example's positions, on the CPU so that no device is waited for."""
        if not self._rope_index:
            return None
        per_token = {"input_ids": example.input_ids, **self._types_of(example)}
        inputs = {name: torch.tensor(row[None], device="cpu") for name, row in per_token.items()}
        for name in encoded[0].keys() - {_FEATURES}:
            inputs[name] = torch.cat([each[name] for each in encoded])
        axes, _ = self._rope_index(**_arguments_for(self._rope_index, inputs))
        return np.vstack([np.arange(len(example.input_ids)), axes[:, 0].numpy()])

    def _types_of(self, example: Example) -> dict[str, np.ndarray]:
        types = self.processor.token_types(example.input_ids)
        taken = _arguments_for(type(self.causal_lm).forward, types)
        return {name: values * _in_pictures(example) for name, values in taken.items()}


def _checked(picture: Picture) -> dict[str, Tensor]:
    """Check the file of a picture whose features are kept, and return no inputs for the tower."""
    check_unchanged(picture)
    return {}


def _made_contiguous(_: object, __: object, embedded: object) -> object:
    """Lay a tower's embeddings out patch by patch. No value changes.

    SigLIP's are a transposed view. Each block's sums inherit that layout, and its norms copy them.
    """
    return embedded.contiguous() if isinstance(embedded, Tensor) else embedded


def _in_pictures(example: Example) -> np.ndarray:
    is_inside = np.zeros(len(example.input_ids), bool)
    for item in example.media:
        is_inside[item.start : item.end] = True
    return is_inside


def _arguments_for(function: Callable, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of the inputs that a function names among its parameters."""
    names = inspect.signature(function).parameters
    return {name: value for name, value in inputs.items() if name in names}


def _as_rows(parts: Iterable[Tensor]) -> Tensor:
    """Join features, which may come for each tile or crop, into `(placeholders, hidden)`."""
    return torch.cat([part.reshape(-1, part.shape[-1]) for part in parts])


def _check_count(item: Media, is_placeholder: np.ndarray, features: Tensor) -> None:
    count = int(is_placeholder[item.start : item.end].sum())
    if count != features.shape[1]:
        raise UserError(
            f"The picture {item.address} has {count:,} tokens, and the model's tower makes "
            f"{features.shape[1]:,} of it. Remove the settings in `images.processor` that do not "
            "suit this model."
        )


def _decoder_inputs(tokens: PictureTokens, embedded: Tensor) -> dict[str, object]:
    """Return the decoder's arguments that pictures change. `embedded` is its `inputs_embeds`."""
    device = embedded.device
    shape = embedded.shape[:2]
    inputs: dict[str, object] = {}
    if tokens.positions is not None:
        inputs["position_ids"] = to_device(tokens.positions.reshape(-1, *shape), device)
    if tokens.features is None:
        return inputs
    features, *inner_features = tokens.features.to(embedded.dtype)
    places = to_device(np.flatnonzero(tokens.is_placeholder), device)
    placed = embedded.flatten(0, 1).index_copy(0, places, features)
    inputs["inputs_embeds"] = placed.view(embedded.shape)
    if inner_features:
        mask = tokens.is_placeholder.reshape(shape)
        inputs["visual_pos_masks"] = to_device(mask, device, torch.bool)
        inputs["deepstack_visual_embeds"] = inner_features
    return inputs
