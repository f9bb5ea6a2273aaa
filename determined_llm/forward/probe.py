"""Helpers for probes: start-up tests that check that an optimization changes no result.

A probe's test function, called a proof, raises `Unsuitable` if the optimization is wrong for this
model or device. `failure_reason` runs a proof and turns a failure into a reason for the log, so
that the job can continue without the optimization.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator

import numpy as np
import torch
import torch.distributed as dist
from transformers import PreTrainedModel

from determined_llm.models.forwards import Forwards, replacing_forwards
from determined_llm.models.quantization import without_outliers
from determined_llm.utils.errors import first_line, is_out_of_memory

_NOISE_FACTOR = 3


class Unsuitable(Exception):
    """A proof failed. The message is the reason, as a clause that can follow "because"."""


def failure_reason(model: PreTrainedModel, prove: Callable[[], None], together: bool) -> str | None:
    """Call `prove` with `model` in eval mode and without gradients, and return why it failed.

    Return None if the proof passed. Any exception counts as a failure, except an out-of-memory
    (OOM) error, which is re-raised. If `together` is true, all ranks must call this function, and
    all get the reason of the first rank that failed.
    """
    was_training = model.training
    try:
        with torch.no_grad(), without_outliers(model.eval()):
            return attempt(prove, together)
    finally:
        model.train(was_training)


def attempt(action: Callable[[], None], together: bool) -> str | None:
    """Do what `failure_reason` does, but in the caller's own mode, and with gradients if on."""
    reason = None
    try:
        action()
    except Unsuitable as error:
        reason = str(error)
    # An unusual model may raise anything, and can still run without the optimization.
    except Exception as error:
        if is_out_of_memory(error):  # The unoptimized pass would need even more memory.
            raise
        reason = f"it failed: {_cause_of(error)}"
    reasons = [reason]
    if together and dist.is_initialized():
        reasons = [None] * dist.get_world_size()
        dist.all_gather_object(reasons, reason)
    return next(filter(None, reasons), None)


@contextlib.contextmanager
def trying_forwards(forwards: Forwards) -> Iterator[None]:
    """Replace `forwards` within this block, and raise their first error only when it ends.

    Until then, the modules run as they did before. A pass of a sharded model must not be cut short,
    as other ranks would wait for this one, and the gathered weights would never be released.
    """
    errors: list[Exception] = []

    def run(replacement: Callable, own: Callable, /, *args: object, **kwargs: object) -> object:
        if not errors:
            try:
                return replacement(*args, **kwargs)
            except Exception as error:
                errors.append(error)
        return own(*args, **kwargs)

    guarded = {
        module: functools.partial(run, replacement, module.forward)
        for module, replacement in forwards.items()
    }
    with replacing_forwards(guarded):
        yield
    if errors:
        raise errors[0]


def _cause_of(error: BaseException) -> str:
    """Return the line of an error that names its cause."""
    # torch's compiler wraps an error in one whose first line names only the backend.
    error = getattr(error, "inner_exception", error)
    heading = first_line(error)
    if heading.endswith(":"):  # Triton gives a place, then the source there, and then the cause.
        return str(error).strip().splitlines()[-1].strip()
    return heading


def random_tokens(model: PreTrainedModel, count: int) -> np.ndarray:
    """Return `count` ids from the model's vocabulary, the same on every rank and at every call."""
    return np.random.default_rng(0).integers(model.config.get_text_config().vocab_size, size=count)


def check_against(
    causal_lm: PreTrainedModel, ours: torch.Tensor, own_pass: Callable[[], torch.Tensor]
) -> None:
    """Raise `Unsuitable` unless `ours` equals the result of `own_pass()`, up to rounding.

    Both are logits, `(tokens, vocabulary)`. `own_pass` runs `causal_lm`, and is called twice.
    """
    check = expecting(causal_lm, own_pass)
    check(ours)


def expecting(
    causal_lm: PreTrainedModel, own_pass: Callable[[], torch.Tensor]
) -> Callable[[torch.Tensor], None]:
    """Run `own_pass` now, and return a function that checks other logits against its result.

    Use this when the model is about to be changed. The returned function takes logits, `(tokens,
    vocabulary)`, and raises `Unsuitable` if their relative error exceeds the tolerance.

    The tolerance is three times the rounding noise, and at least 1e-4 on a CPU or 2e-3 on a GPU.
    The noise depends on the model's depth and precision, so it is measured: `own_pass` runs a
    second time, with the embeddings of `causal_lm` perturbed in their last bit.
    """
    device = causal_lm.device.type
    generator = torch.Generator().manual_seed(0)
    precision = None
    if getattr(causal_lm, "is_loaded_in_8bit", False):
        precision = torch.bfloat16
    elif torch.is_autocast_enabled(device):
        precision = torch.get_autocast_dtype(device)

    def shake(_: object, __: object, embedded: torch.Tensor) -> torch.Tensor:
        last_bit = torch.finfo(precision or embedded.dtype).eps
        signs = torch.randint(-1, 2, embedded.shape, generator=generator).to(embedded.device)
        return (embedded * (1 + last_bit * signs)).to(embedded.dtype)

    expected = own_pass()
    with causal_lm.get_input_embeddings().register_forward_hook(shake):
        noise = _distance(own_pass(), expected)

    def check(ours: torch.Tensor) -> None:
        min_tolerance = 1e-4 if ours.is_cpu else 2e-3  # A GPU may multiply fp32 as TF32.
        tolerance = (_NOISE_FACTOR * noise).clamp(min=min_tolerance)
        if not (_distance(ours, expected) <= tolerance).all():  # NaN fails too.
            raise Unsuitable("its logits differ from the model's own")

    return check


def _distance(logits: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Return the mean of the tokens' relative errors, and their median.

    The median is included because one unstable token cannot inflate it. For a reward model's
    scores, `(tokens, 1)`, the result is a single relative error.
    """
    logits = logits.float().to(expected.device)
    expected = expected.float()
    if expected.shape[1] == 1:  # A reward model's scores.
        return torch.tensor(gap(logits, expected))
    # Centred, since a shift of all of a token's logits changes no probability.
    logits = logits - logits.mean(1, keepdim=True)
    expected = expected - expected.mean(1, keepdim=True)
    distances = (logits - expected).norm(dim=1) / expected.norm(dim=1)
    return torch.stack([distances.mean(), distances.quantile(0.5)])


def gap(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Return the relative error `norm(actual - expected) / norm(expected)`."""
    actual = actual.detach().float()
    expected = expected.detach().float()
    return float((actual - expected).norm() / expected.norm())
