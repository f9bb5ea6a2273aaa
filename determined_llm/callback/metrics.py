"""Gathers what the Trainer logs in a step into one report for training and one for validation."""

import functools
import math
import numbers
import resource
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import Trainer, TrainerState

from determined_llm.forward.cpu_layers import product
from determined_llm.records.run_folder import Metrics
from determined_llm.runtime.trial import Trial

Mirror = Callable[[int, dict[str, Metrics]], None]
"""An extra receiver of reports, called as `mirror(step, {"training": ..., "validation": ...})`.

A group with nothing to report is absent from the dict.
"""

_LARGEST_EXPONENT = 700  # `math.exp` overflows a little above it.


class StepMetrics:
    """Collects one step's metrics on a rank, and adds the tokens, the speed and the memory.

    Args:
        trial: Where the chief, rank 0, sends the reports.
        device: The device that trains.
        tokens: How many tokens the run had trained on before it was resumed, or 0.
        perplexity: Whether to also report `exp(loss)` for the training and eval losses.
    """

    def __init__(self, trial: Trial, device: torch.device, tokens: int, perplexity: bool) -> None:
        self.training: Metrics = {}
        """The training metrics that wait for the next report."""
        self.validation: Metrics = {}
        """The validation metrics that wait for the next report."""
        self.mirror: Mirror | None = None
        self._trial = trial
        self._device = device
        self._perplexity = perplexity
        # Measure it now. After a step, the device may have no memory left for the matrices.
        self._peak_flops = peak_flops(device)
        self._tokens = tokens
        # This rank's tokens that are not yet in `_tokens`. The count may be a tensor, which stays
        # on the device until a report needs it, to avoid a GPU sync.
        self._uncounted: Any = 0
        self._step_started = time.perf_counter()
        self._seconds_since_report = 0.0
        self._tokens_at_report = tokens

    def count_tokens(self, inputs: object) -> None:
        """Add the tokens of one batch, as passed to `Trainer.training_step`, to the count.

        For a dict of tensors, this counts the nonzero entries of a 2-D `attention_mask`, or else
        all of `input_ids`. This library's own trainers pass an object whose `token_count` covers
        all ranks, so only rank 0 counts it.
        """
        if not isinstance(inputs, Mapping):
            if self._trial.ranks.is_chief:
                self._uncounted += getattr(inputs, "token_count", 0)
            return
        mask = inputs.get("attention_mask")
        ids = inputs.get("input_ids")
        if isinstance(mask, torch.Tensor) and mask.ndim == 2:
            self._uncounted += mask.count_nonzero()
        elif isinstance(ids, torch.Tensor):
            self._uncounted += ids.numel()

    def start_clock(self) -> None:
        """Start timing a step. Time since `stop_clock`, such as for saving, is not counted."""
        self._step_started = time.perf_counter()

    def stop_clock(self) -> None:
        """Synchronize the device, and add the time since `start_clock` to the training time."""
        synchronize = getattr(torch.get_device_module(self._device), "synchronize", None)
        if synchronize:
            synchronize()  # The host runs ahead of the device.
        self._seconds_since_report += time.perf_counter() - self._step_started
        self.start_clock()

    def total_tokens(self) -> int:
        """Return the tokens that the whole run has trained on. All ranks must call it."""
        self._tokens += sum(self._trial.allgather(int(self._uncounted)))
        self._uncounted = 0
        return self._tokens

    def add_training(self, logs: Mapping[str, object]) -> None:
        """Keep the numbers and texts among `logs` for the next training report."""
        self.training.update(self._with_perplexity(_scalars(logs)))

    def add_validation(self, logs: Mapping[str, object]) -> None:
        """Keep the numbers and texts among `logs` for the next validation report."""
        self.validation.update(self._with_perplexity(_scalars(logs)))

    def _with_perplexity(self, metrics: Metrics) -> Metrics:
        return _perplexities(metrics) | metrics if self._perplexity else metrics

    def report(self, state: TrainerState, with_training: bool) -> None:
        """Send and clear any validation metrics, and the training metrics if `with_training`.

        All ranks must call it, and must agree on whether there is anything to report.
        """
        if not with_training and not self.validation:
            return
        tokens = self.total_tokens()
        reports = {}
        if with_training:
            reports["training"] = self.training | self._performance(state, tokens)
            self.training = {}
            self._seconds_since_report = 0.0
            self._tokens_at_report = tokens
        if self.validation:
            reports["validation"] = {"batches": state.global_step} | self.validation
            self.validation = {}
        if self._trial.ranks.is_chief:
            position = {"epoch": float(state.epoch or 0), "tokens": tokens}
            for group, metrics in reports.items():
                self._trial.report(group, state.global_step, position | metrics)
            if self.mirror:
                self.mirror(state.global_step, reports)

    def _performance(self, state: TrainerState, tokens: int) -> Metrics:
        """Return throughput, MFU, peak memory and progress. All ranks must call it.

        Throughput covers the steps since the last training report. MFU (model FLOPs utilization) is
        `tokens per second * FLOPs per token / number of ranks / peak_flops(device)`.
        """
        speed = (tokens - self._tokens_at_report) / max(self._seconds_since_report, 1e-9)
        flops_per_rank = speed * state.total_flos / max(tokens, 1) / self._trial.ranks.size
        return {
            "tokens_per_second": speed,
            "mfu": flops_per_rank / self._peak_flops,
            "peak_memory_gb": max(self._trial.allgather(_peak_bytes(self._device))) / 1e9,
            "progress": min(state.global_step / state.max_steps, 1.0),
        }


def _scalars(logs: Mapping[str, Any]) -> Metrics:
    scalars = {}
    for name, value in logs.items():
        if getattr(value, "ndim", None) == 0:  # A tensor or an array with one number.
            value = value.item()
        if isinstance(value, numbers.Real | str):
            scalars[name] = value
    return scalars


def _perplexities(metrics: Metrics) -> Metrics:
    """Return `exp(loss)` for the training loss and each eval set's loss, but no auxiliary loss."""
    perplexities = {}
    for name, loss in metrics.items():
        prefix = name.removesuffix("loss")
        is_of_an_eval_set = name.endswith("_loss") and f"{prefix}runtime" in metrics
        if name in ("loss", "eval_loss") or is_of_an_eval_set:
            overflows = loss > _LARGEST_EXPONENT
            perplexities[f"{prefix}perplexity"] = math.inf if overflows else math.exp(loss)
    return perplexities


def takes_cross_entropy(trainer: Trainer) -> bool:
    """Return whether the Trainer's loss is plain cross-entropy, so `exp(loss)` is a perplexity."""
    output_layer = getattr(trainer.model, "get_output_embeddings", lambda: None)()
    owner = getattr(trainer.compute_loss, "__qualname__", "").removesuffix(".compute_loss")
    is_plain = owner == "Trainer" or (owner == "SFTTrainer" and "nll" in trainer.args.loss_type)
    is_changed = trainer.compute_loss_func or trainer.args.label_smoothing_factor
    return output_layer is not None and is_plain and not is_changed


def adds_router_loss(model: object) -> bool:
    """Return whether the model's loss includes a mixture-of-experts load-balancing term."""
    return bool(getattr(getattr(model, "config", None), "output_router_logits", False))


@functools.cache
@torch.no_grad()
def peak_flops(device: torch.device) -> float:
    """Return the device's peak FLOP/s, measured as the fastest of a few rounds of matmuls.

    It is measured because no table of vendor specifications would cover every device.
    """
    is_cpu = device.type == "cpu"
    size = 512 if is_cpu else 4096
    count = 2 if is_cpu else 40
    dtype = torch.float32 if is_cpu else torch.half
    # Fill the matrix with sines. On zeros a GPU draws less power and runs unrealistically fast,
    # and random numbers would advance the RNG state.
    matrix = torch.arange(size * size, dtype=torch.float32, device=device).view(size, size)
    matrix = matrix.sin_().div_(size**0.5).to(dtype)
    times = []
    for _ in range(4):
        started = time.perf_counter()
        for _ in range(count):
            result = product(matrix, matrix)
        result[0, 0].item()  # Forces a GPU sync.
        times.append(time.perf_counter() - started)
    return count * 2 * size**3 / min(times)


def _peak_bytes(device: torch.device) -> int:
    """Return the most memory that this process has held on an accelerator, or else on the host."""
    peak = getattr(torch.get_device_module(device), "max_memory_allocated", None)
    if peak:
        return int(peak(device))
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
