"""Sets training up for rows with pictures: what is refused, and how the model's tower runs.

The "tower" is the part of the model that encodes a picture, with its projector.
"""

import json

import torch
import transformers
import xxhash
from torch.distributed.tensor import DTensor

from determined_llm.config.job import Job
from determined_llm.config.with_pictures import NO_PICTURE_TO_LEARN, problems_with_pictures
from determined_llm.data.tokens.digests import cache_folder
from determined_llm.forward.cpu_layers import prefers_onednn
from determined_llm.forward.feature_store import FeaturesOnDisk
from determined_llm.forward.vision import Vision
from determined_llm.models.loading import ModelSpec, causal_lm_of
from determined_llm.plan import Plan
from determined_llm.training.inputs import Inputs
from determined_llm.utils.errors import UserError, raise_problems

# These entries of a model's config have no effect on its tower.
_NOT_THE_TOWERS = ("text_config", "_name_or_path", "architectures", "quantization_config")
_SCALARS = ("scaling", "variance_epsilon")


def refuse_unsupported(job: Job, inputs: Inputs) -> None:
    """Raise `UserError` if a training job's settings do not suit the pictures in its data."""
    if inputs.data.has_pictures():
        raise_problems(problems_with_pictures(job))
        if job.teacher:
            teacher_with_pictures(job, inputs.model)
    trains_on_pictures = any(each.account["counts"].get("pictures") for each in inputs.data.train)
    if job.images.train != "none" and not trains_on_pictures:
        raise UserError(NO_PICTURE_TO_LEARN)


def teacher_with_pictures(job: Job, student: ModelSpec) -> ModelSpec:
    """Return the job's teacher, with the student's settings for pictures.

    Both models read the same tokens. So raise `UserError` unless their processors are alike.
    """
    assert job.teacher and student.pictures
    teacher = ModelSpec.of(job.teacher)
    if teacher.pictures:
        teacher = ModelSpec.of(job.teacher, images=student.pictures.settings)
    own = teacher.pictures
    if not own or (own.token_id, own.digest) != (
        student.pictures.token_id,
        student.pictures.digest,
    ):
        raise UserError(
            f"hyperparameters.teacher: {job.teacher.name} does not prepare pictures as the student "
            "does. Name a teacher with the same processor, or let this one write the replies with "
            "`infer`, and train on those with `sft`."
        )
    return teacher


def restore_padding_token(model: torch.nn.Module, spec: ModelSpec) -> None:
    """Give the model's config back its padding token, which the Trainer sets to the tokenizer's.

    Gemma 4 derives a picture's inputs for each layer from that token. An adapter that was trained
    with another one would not suit its base model.
    """
    own = getattr(spec.config.get_text_config(), "pad_token_id", None)
    if own is not None:
        causal_lm_of(model).config.get_text_config().pad_token_id = own


def set_up_tower(vision: Vision) -> str:
    """Prepare the tower for training, once its probe has run.

    Return how it runs, for `run.json`: `trained`, `cached`, or `recomputed` if it is frozen but
    the model takes only its own inputs.
    """
    if not vision.is_frozen:
        _give_gradients_in_every_pass(vision)
        return "trained"
    return "cached" if vision.places_features else "recomputed"


def keep_features_on_disk(plan: Plan, vision: Vision) -> None:
    """Make a frozen tower keep its features in the job's cache. All ranks must call it.

    The weights must be final: restored from any checkpoint, and cast by any engine.
    """
    if vision.is_frozen and vision.places_features:
        vision.precision = plan.autocast
        root = cache_folder(plan.job.dataset.cache)
        vision.store = FeaturesOnDisk(root, _tower_digest(plan, vision))


def _give_gradients_in_every_pass(vision: Vision) -> None:
    """Give each trained weight of the tower a gradient of zero, besides any that pictures give it.

    Ranks combine the same gradients in the same order, also when one of them has no picture. The
    optimizer treats a step without pictures alike on any number of ranks. The zeros are added to
    the embeddings, which come before the tower, so each weight's gradient is complete only then.
    """

    def add_zeros(_: object, __: object, embedded: torch.Tensor) -> torch.Tensor:
        if not torch.is_grad_enabled():
            return embedded
        # The sum of no values is 0 even if a weight has overflowed.
        zeros = [weight.flatten()[:0].sum() for weight in vision.weights() if weight.requires_grad]
        return embedded + sum(zeros)

    vision.causal_lm.get_input_embeddings().register_forward_hook(add_zeros)


def _tower_digest(plan: Plan, vision: Vision) -> str:
    """Return a hash of all that decides a picture's features, down to their rounding."""
    causal_lm = vision.causal_lm
    config = causal_lm.config.to_dict()
    modules = [module for tower in vision.towers for module in tower.modules()]
    description = [
        {name: value for name, value in config.items() if name not in _NOT_THE_TOWERS},
        vision.processor.digest,
        [torch.__version__, transformers.__version__],
        [plan.dims.backend, plan.precision.mixed],
        torch.backends.fp32_precision,  # type: ignore[attr-defined]
        plan.job.base_model.attention,
        _describe_device(plan.device),
        ["forward" in vars(module) for module in modules],
        # An adapter's scale and a norm's epsilon are in neither the weights nor the tower's config.
        [getattr(module, name, None) for module in modules for name in _SCALARS],
    ]
    digest = xxhash.xxh3_128(json.dumps(description, sort_keys=True, default=str).encode())
    buffers = [buffer for tower in vision.towers for buffer in tower.buffers()]
    for tensor in (*vision.weights(), *buffers):
        whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        # Copy, since `numpy()` would keep FSDP2 from freeing a gathered weight.
        values = whole.detach().to("cpu", copy=True)
        digest.update(str(values.dtype).encode())
        digest.update(values.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _describe_device(device: torch.device) -> list[object]:
    if device.type == "cuda":
        return [torch.cuda.get_device_name(device)]
    capability = torch.backends.cpu.get_cpu_capability()
    return [device.type, capability, prefers_onednn(), torch.get_num_threads()]
