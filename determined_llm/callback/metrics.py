"""Gathers what the Trainer logs during a step into one report for each group."""

import functools
import math
import numbers
import resource
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import TrainerState

from determined_llm.forward.cpu_layers import product
from determined_llm.records.run_folder import Metrics
from determined_llm.runtime.trial import Trial

Mirror = Callable[[int, dict[str, Metrics]], None]
"""Gets a step's reports, by group."""


class StepMetrics:
    def __init__(self, trial: Trial, device: torch.device, tokens: int, perplexity: bool) -> None:
        self.training: Metrics = {}
        self.validation: Metrics = {}
        self.mirror: Mirror | None = None
        self._trial = trial
        self._device = device
        self._perplexity = perplexity
        self._tokens = tokens
        self._uncounted: Any = 0  # Stays on the device until a report needs it.
        self._step_started = time.perf_counter()
        self._window_seconds = 0.0
        self._window_start_tokens = tokens

    def count_tokens(self, inputs: object) -> None:
        if not isinstance(inputs, Mapping):  # A job's step counts those of all ranks.
            self._uncounted += getattr(inputs, "token_count", 0) * self._trial.ranks.is_chief
            return
        mask, ids = inputs.get("attention_mask"), inputs.get("input_ids")
        if isinstance(mask, torch.Tensor) and mask.ndim == 2:
            self._uncounted += mask.count_nonzero()
        elif isinstance(ids, torch.Tensor):
            self._uncounted += ids.numel()

    def start_clock(self) -> None:
        self._step_started = time.perf_counter()

    def stop_clock(self) -> None:
        """Only training counts toward the speed, not evaluating or saving."""
        if synchronize := getattr(torch.get_device_module(self._device), "synchronize", None):
            synchronize()  # The host runs ahead of the device.
        self._window_seconds += time.perf_counter() - self._step_started
        self.start_clock()

    def total_tokens(self) -> int:
        """Collective."""
        self._tokens += sum(self._trial.allgather(int(self._uncounted)))
        self._uncounted = 0
        return self._tokens

    def add_training(self, logs: Mapping[str, object]) -> None:
        self.training.update(self._with_perplexity(_scalars(logs)))

    def add_validation(self, logs: Mapping[str, object]) -> None:
        self.validation.update(self._with_perplexity(_scalars(logs)))

    def _with_perplexity(self, metrics: Metrics) -> Metrics:
        return _perplexities(metrics) | metrics if self._perplexity else metrics

    def report(self, state: TrainerState, with_training: bool) -> None:
        """Collective. Whether there is anything to report must be the same on all ranks."""
        if not with_training and not self.validation:
            return
        tokens = self.total_tokens()
        position = {"epoch": float(state.epoch or 0), "tokens": tokens}
        reports = {}
        if with_training:
            seconds = max(self._window_seconds, 1e-9)
            speed = (tokens - self._window_start_tokens) / seconds
            flops = speed * state.total_flos / max(tokens, 1) / self._trial.ranks.size
            reports["training"] = self.training | {
                "tokens_per_second": speed,
                "mfu": flops / peak_flops(self._device),
                "peak_memory_gb": max(self._trial.allgather(_peak_bytes(self._device))) / 1e9,
                "progress": min(state.global_step / state.max_steps, 1.0),
            }
            self._window_seconds, self._window_start_tokens = 0.0, tokens
            self.training = {}
        if self.validation:
            reports["validation"] = {"batches": state.global_step} | self.validation
            self.validation = {}
        if self._trial.ranks.is_chief:
            for group, metrics in reports.items():
                self._trial.report(group, state.global_step, position | metrics)
            if self.mirror:
                self.mirror(state.global_step, reports)


def _scalars(logs: Mapping[str, Any]) -> Metrics:
    values = {
        name: value.item() if getattr(value, "ndim", None) == 0 else value
        for name, value in logs.items()
    }
    return {name: value for name, value in values.items() if isinstance(value, numbers.Real | str)}


def _perplexities(metrics: Metrics) -> Metrics:
    """One for the training loss and one for each eval set's loss, but none for auxiliary losses."""
    return {
        f"{name.removesuffix('loss')}perplexity": math.inf if value > 700 else math.exp(value)
        for name, value in metrics.items()
        if name in ("loss", "eval_loss")
        or (name.endswith("_loss") and f"{name.removesuffix('loss')}runtime" in metrics)
    }


@functools.cache
@torch.no_grad()
def peak_flops(device: torch.device) -> float:
    """The best of a few large matrix products, since no table would know every device."""
    size, count, dtype = (512, 2, torch.float32) if device.type == "cpu" else (4096, 40, torch.half)
    # Not zeros, on which a card draws less power and runs faster. No random state is touched.
    matrix = torch.arange(size * size, device=device).sin().view(size, size).to(dtype) / size**0.5
    times = []
    for _ in range(4):
        started = time.perf_counter()
        for _ in range(count):
            result = product(matrix, matrix)
        result[0, 0].item()
        times.append(time.perf_counter() - started)
    return count * 2 * size**3 / min(times)


def _peak_bytes(device: torch.device) -> int:
    peak = getattr(torch.get_device_module(device), "max_memory_allocated", None)
    if peak:
        return int(peak(device))
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
