"""Proves a speed-up against the model's own pass, or says why the model keeps that."""

from collections.abc import Callable

import numpy as np
import torch
import torch.distributed as dist
from transformers import PreTrainedModel

from determined_llm.models.quantization import without_outliers
from determined_llm.utils.errors import first_line, is_out_of_memory

_NOISE_FACTOR = 3


class Unsuitable(Exception):
    """The message is the reason, as a clause."""


def why_not(model: PreTrainedModel, prove: Callable[[], None], together: bool) -> str | None:
    """Run a proof, which raises if it fails. With `together`, all ranks take any one's refusal."""
    reasons: list[str | None] = [None]
    was_training = model.training
    try:
        with torch.no_grad(), without_outliers(model.eval()):
            prove()
    except Exception as error:  # Whatever a strange model raises, its own path still works.
        if is_out_of_memory(error):  # That path would need even more.
            raise
        reason = str(error) if isinstance(error, Unsuitable) else f"it failed: {first_line(error)}"
        reasons = [reason]
    finally:
        model.train(was_training)
    if together and dist.is_initialized():
        reasons *= dist.get_world_size()
        dist.all_gather_object(reasons, reasons[0])
    return next(filter(None, reasons), None)


def random_tokens(model: PreTrainedModel, count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(model.config.get_text_config().vocab_size, size=count)


def check_against(
    causal_lm: PreTrainedModel, ours: torch.Tensor, own_pass: Callable[[], torch.Tensor]
) -> None:
    expecting(causal_lm, own_pass)(ours)


def expecting(
    causal_lm: PreTrainedModel, own_pass: Callable[[], torch.Tensor]
) -> Callable[[torch.Tensor], None]:
    """A check of logits, `(tokens, vocabulary)`. They may differ as much as rounding makes them.

    That depends on the depth and the precision, so it is measured: the model's own pass runs
    again with its embeddings moved in their last bit.
    """
    device, generator = causal_lm.device.type, torch.Generator().manual_seed(0)
    is_int8 = getattr(causal_lm, "is_loaded_in_8bit", False)
    mixed = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None

    def shake(_: object, __: object, embedded: torch.Tensor) -> torch.Tensor:
        last_bit = torch.finfo(torch.bfloat16 if is_int8 else mixed or embedded.dtype).eps
        signs = torch.randint(-1, 2, embedded.shape, generator=generator).to(embedded.device)
        return (embedded * (1 + last_bit * signs)).to(embedded.dtype)

    own = own_pass()
    with causal_lm.get_input_embeddings().register_forward_hook(shake):
        noise = _distance(own_pass(), own)

    def check(ours: torch.Tensor) -> None:
        least = 1e-4 if ours.is_cpu else 2e-3  # A GPU may multiply fp32 as TF32.
        if not (_distance(ours, own) <= (_NOISE_FACTOR * noise).clamp(min=least)).all():
            raise Unsuitable("its logits differ from the model's own")

    return check


def _distance(logits: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """The mean over tokens, and their median, which one unstable token cannot inflate.

    Centred, since a shift of all logits changes no probability.
    """
    pair = [x.float().to(expected.device) for x in (logits, expected)]
    if expected.shape[1] == 1:  # Scores.
        return torch.tensor(gap(*pair))
    logits, expected = (x - x.mean(1, keepdim=True) for x in pair)
    distances = (logits - expected).norm(dim=1) / expected.norm(dim=1)
    return torch.stack([distances.mean(), distances.quantile(0.5)])


def gap(actual: torch.Tensor, expected: torch.Tensor) -> float:
    actual, expected = actual.detach().float(), expected.detach().float()
    return float((actual - expected).norm() / expected.norm())
