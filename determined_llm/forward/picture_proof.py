"""The start-up probe with a picture, which decides how a model is given pictures.

The reference is the model's own pass on its own processor's outputs. Three ways are tried against
it, from the quickest: the flat pass with features that we place, the padded pass with such
features, and the padded pass with the model's own inputs. A model that fails all three is refused.
"""

import contextlib
import copy
import functools
import io
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from determined_llm.data.pictures.files import open_picture, picture_of
from determined_llm.forward import Forward, probe
from determined_llm.forward.attention import see_whole_pictures
from determined_llm.forward.attention_layers import layers_seeing_pictures
from determined_llm.forward.flat import FlatBatch, FlatForward
from determined_llm.forward.flat_proof import probe_examples, projected
from determined_llm.forward.padded import padded_inputs, showing_pictures
from determined_llm.forward.vision import Vision, vision_of
from determined_llm.models import multimodal
from determined_llm.models.forwards import replacing_forwards
from determined_llm.rendering.example import Example, Media
from determined_llm.rendering.records import IGNORE
from determined_llm.utils.errors import UserError

_SIZE = (120, 72)  # Not square, so that the axes of positions differ.
_TEXT = "Look at {} and say in a few plain words what this one picture shows."
_COMPARED_TOKENS = 8


class PictureProbe:
    """One example with a drawn picture, and the model's own result for it. `probing` makes it."""

    def __init__(self, vision: Vision) -> None:
        self.vision = vision
        processor = vision.processor
        picture = picture_of(_drawn(), "The probe's picture")
        outputs = processor.outputs([open_picture(picture)], _TEXT.format(processor.token))
        outputs.pop("labels", None)
        self.own_inputs = vision.on_device(outputs)
        """The example as plain transformers gives it to the model, with `input_ids`."""
        ids = outputs["input_ids"][0].numpy()
        places = np.flatnonzero(ids == processor.token_id)
        labels = np.where(np.arange(len(ids)) < len(ids) - _COMPARED_TOKENS, IGNORE, ids)
        media = (Media.of(picture, int(places[0]), int(places[-1]) + 1),)
        self.example = Example(ids, labels, media=media)
        """The example in our form. Its last 8 tokens are labelled."""

    @functools.cached_property
    def check(self) -> Callable[[Tensor], None]:
        """A function that raises `Unsuitable` unless it gets the model's own logits.

        They are the output layer's results for the labelled tokens, before any scale or cap.
        """
        own_pass = functools.partial(self.logits, self.own_inputs)
        return probe.expecting(self.vision.causal_lm, own_pass)

    def logits(self, inputs: dict[str, Tensor]) -> Tensor:
        """Run the model on inputs whose last row is the example, and return what `check` takes."""
        causal_lm = self.vision.causal_lm
        layer = causal_lm.get_output_embeddings()
        seen = []

        def shorten(_: object, args: tuple[Tensor]) -> Tensor:
            return args[0][-1:, -_COMPARED_TOKENS - 1 : -1]

        def keep(_: object, __: object, logits: Tensor) -> None:
            seen.append(logits[0].clone())

        with layer.register_forward_pre_hook(shorten), layer.register_forward_hook(keep):
            causal_lm(**inputs, use_cache=False)
        return seen[0]

    def check_padded(self, before: Sequence[Example] = ()) -> None:
        """Raise `Unsuitable` unless the padded pass is right, with the example in its last row.

        The example's last token is changed, which no compared token may see. A model that lets a
        reply see its later tokens would learn to copy them.
        """
        ids = self.example.input_ids.copy()
        ids[-1] = ids[-2]
        sequences = [*before, self.example._replace(input_ids=ids)]
        inputs = self.vision.on_device(padded_inputs(sequences))
        del inputs["labels"]
        check = self.check
        with showing_pictures(self.vision, sequences, inputs["input_ids"].shape) as further:
            logits = self.logits(inputs | further)
        check(logits)


@contextlib.contextmanager
def probing(model: torch.nn.Module) -> Iterator[PictureProbe]:
    """Yield a probe. Within this block, the costly part of the tower runs only once."""
    vision = vision_of(model)
    causal_lm = vision.causal_lm
    name = multimodal.encoder_name(causal_lm)
    encoders = [causal_lm.get_submodule(name)] if name else []
    try:
        with replacing_forwards({each: _remembering(each.forward) for each in encoders}):
            yield PictureProbe(vision)
    finally:
        # Qwen's own pass keeps its positions' offset, and would add it to a later text's.
        if hasattr(causal_lm.base_model, "rope_deltas"):
            causal_lm.base_model.rope_deltas = None


def prove_features(sample: PictureProbe, together: bool) -> str | None:
    """Set `Vision.places_features` if a probe passes, and otherwise return the reason.

    Raise `UserError` if the model's own inputs cannot be made either. If `together` is true, all
    ranks must call it.
    """
    vision = sample.vision
    causal_lm = vision.causal_lm
    vision.places_features = True
    reason = probe.failure_reason(causal_lm, sample.check_padded, together)
    if not reason:
        return None
    vision.places_features = False
    text = probe_examples(causal_lm, (3,))
    if failure := probe.failure_reason(causal_lm, lambda: sample.check_padded(text), together):
        raise UserError(
            f"{causal_lm.name_or_path or 'This model'} cannot be given pictures here. On a sample "
            f"picture, {failure}. Check `images.processor`, or name another model."
        )
    return f"its tower's features cannot be placed apart from its own pass: {reason}"


def prove_pictures(forward: Forward, together: bool = True) -> str | None:
    """Set a pass up for pictures, and return why it cannot take them in the quickest way, or None.

    A `FlatForward` for which there is a reason pads each micro-batch that has a picture. Raise
    `UserError` if the model cannot take pictures at all. If `together` is true, all ranks must call
    it.
    """
    with probing(forward.model) as sample:
        reason = prove_features(sample, together)
        if isinstance(forward, FlatForward) and not reason:
            proof = functools.partial(_prove_flat, sample, forward.device)
            reason = probe.failure_reason(forward.model, proof, together)
            forward.takes_pictures = not reason
    return reason


def _prove_flat(sample: PictureProbe, device: torch.device) -> None:
    vision = sample.vision
    causal_lm = vision.causal_lm
    type_names = vision.token_types([sample.example], (1, len(sample.example.input_ids)))
    see_whole_pictures(layers_seeing_pictures(causal_lm, type_names))
    sequences = [*probe_examples(causal_lm, (3,)), sample.example]
    logits = causal_lm(flat=FlatBatch(sequences, projected, device))["values"]
    sample.check(logits[-_COMPARED_TOKENS:])


def _drawn() -> bytes:
    """Return a PNG of coloured squares, the same on every rank."""
    colours = np.random.default_rng(0).integers(256, size=(3, 5, 3), dtype=np.uint8)
    content = io.BytesIO()
    Image.fromarray(colours).resize(_SIZE, Image.Resampling.NEAREST).save(content, "png")
    return content.getvalue()


def _remembering(forward: Callable) -> Callable:
    """Return a `forward` that gives its earlier result, if its tensors and options are the same."""
    calls: list[tuple[list[Any], Any]] = []

    def run(*args: Any, **kwargs: Any) -> Any:
        # A model's own pass hands its decoder's options on to the tower, which ignores them.
        own = {name: each for name, each in kwargs.items() if isinstance(each, Tensor)}
        given = [*args, *own.values(), kwargs.get("output_hidden_states")]
        for earlier, output in calls:
            if len(earlier) == len(given) and all(map(_is_same, earlier, given)):
                return copy.copy(output)  # Callers replace its entries.
        output = forward(*args, **kwargs)
        calls.append((given, copy.copy(output)))
        return output

    return run


def _is_same(first: object, second: object) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.dtype == second.dtype and torch.equal(first, second)
    return type(first) is type(second) and first == second
