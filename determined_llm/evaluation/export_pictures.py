"""The parts of an export's proof that need a picture, for a model that reads them.

The "tower" is the part of such a model that encodes a picture.
"""

import torch
from PIL import Image
from transformers import PreTrainedModel

from determined_llm.forward.picture_proof import probing
from determined_llm.models.loading import ModelSpec, causal_lm_of
from determined_llm.models.multimodal import modules_in_towers, processor_of
from determined_llm.utils.errors import UserError

_SAMPLE_SIZE = (1600, 960)  # Most limits on a picture's size change one so large.


def prepares_pictures_alike(source: ModelSpec, exported: ModelSpec) -> bool:
    """Return whether plain transformers prepares a picture for the export as we do for the source.

    A limit that only we apply is left to `describe_own_limit`. A source whose own processor cannot
    be loaded here passes, since its files are merely copied.
    """
    if source.pictures is None:
        return True
    try:
        own = source.pictures.loaded()
    except UserError:
        return True
    if exported.pictures is None or exported.pictures.settings != source.pictures.settings:
        return False
    try:
        stored = exported.pictures.loaded()
    except UserError:
        return False
    image = Image.linear_gradient("L").resize(_SAMPLE_SIZE).convert("RGB")
    given = {"images": [[image]], "text": [source.pictures.token], "return_tensors": "pt"}
    expected = own(**given, images_kwargs=source.pictures.own_settings)
    found = stored(**given)
    # The export's tokenizer has a check of its own, and may differ from the base model's.
    names = [name for name in expected if "pixel" in name or "image" in name]
    return all(name in found and _is_equal(found[name], expected[name]) for name in names)


def describe_own_limit(spec: ModelSpec) -> list[str]:
    """Return a warning if the exported processor cannot hold `images.max_pixels`, or else none."""
    limit = spec.pictures.max_pixels_before if spec.pictures else None
    if limit is None:
        return []
    return [
        f"This model expects pictures of at most {limit:,} pixels, and its processor has no "
        "setting for that. `detllm` scales larger ones down. In any other program, do so first, or "
        "the answers may differ."
    ]


def _is_equal(first: object, second: object) -> bool:
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return torch.equal(first, second)
    return first == second


def adapts_a_tower(model: PreTrainedModel) -> bool:
    """Return whether a model has an unmerged adapter that changes how it sees pictures."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper

    causal_lm = causal_lm_of(model)
    if model is causal_lm or processor_of(causal_lm) is None:
        return False
    kinds = (BaseTunerLayer, ModulesToSaveWrapper)
    return any(isinstance(module, kinds) for module in modules_in_towers(causal_lm))


def after_a_picture(model: PreTrainedModel, tokens: torch.Tensor) -> dict[str, torch.Tensor]:
    """Return the model's own inputs for a sample picture that `tokens`, `(1, count)`, follow."""
    with probing(model) as sample:
        inputs = dict(sample.own_inputs)
    inputs.pop("attention_mask", None)
    for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
        inputs[name] = torch.cat([inputs[name], torch.zeros_like(tokens)], 1)
    return inputs | {"input_ids": torch.cat([inputs["input_ids"], tokens], 1)}
