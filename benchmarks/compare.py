"""Runs the product and its peers in turn on the same work, and prints a table."""

import dataclasses
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks.measure import Measured
from determined_llm.forward.cpu_layers import product

Run = Callable[[Any, Path], tuple[Measured, Any]]
"""Given the work and a new folder, returns the measurement and the result."""
ON_GPU = torch.cuda.is_available()


@dataclasses.dataclass
class Peer:
    name: str
    run: Run
    agrees: Callable[[Any, Any], str]
    """Given our result and the peer's, says how close they are, or exits."""
    once: bool = False


def matrix_product_speed() -> float:
    """In FLOP/s, by the quickest routine at hand."""
    size, options = (8192, {"device": "cuda", "dtype": torch.bfloat16}) if ON_GPU else (2048, {})
    matrix, seconds = torch.randn(size, size, **options), []
    for multiply in (product, torch.matmul) * 10:
        started = time.perf_counter()
        multiply(matrix, matrix)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)


def compare(
    ours: Run, peers: list[Peer], one_row: Any, work: Any, flops: float, repeats: int
) -> None:
    """`flops` counts the matrix products that the work needs, and no padding."""
    us = Peer("detllm", ours, lambda *_: "")
    everyone, limits = [us, *peers], [matrix_product_speed()]
    seconds: dict[str, list[float]] = {peer.name: [] for peer in everyone}
    start_ups, peaks, results = {}, {}, {}

    def run(peer: Peer, rows: Any) -> tuple[Measured, Any]:
        with tempfile.TemporaryDirectory() as scratch:
            return peer.run(rows, Path(scratch, "run"))

    run(us, one_row)  # A start from a cold disk would take too much off.
    for peer in everyone:
        start_ups[peer.name] = run(peer, one_row)[0].seconds
    again = [peer for peer in everyone if not peer.once]
    for peer in [*everyone, *again * (repeats - 1), us]:  # Each peer runs between two of ours.
        measured, results[peer.name] = run(peer, work)
        seconds[peer.name].append(measured.seconds - start_ups[peer.name])
        peaks[peer.name] = max(peaks.get(peer.name, 0), measured.peak_gb)
        start_up, gb = start_ups[peer.name], measured.peak_gb
        print(
            f"{peer.name}: {measured.seconds:.1f} s less {start_up:.1f} s, {gb:.2f} GB", flush=True
        )
    limits.append(matrix_product_speed())
    # A shared machine's speed drifts, so a peer's run is set against ours before and after it.
    ours_around = list(map(statistics.fmean, itertools.pairwise(seconds[us.name])))

    print(f"\nMatrix products reach {max(limits) / 1e9:.0f} GFLOP/s.\n")
    print("| | Seconds | Ours is faster by | Host memory | Share of that speed | Agreement |")
    print("|---|---|---|---|---|---|")
    for peer in everyone:
        own = seconds[peer.name]
        ratios = [theirs / mine for theirs, mine in zip(own, ours_around, strict=False)]
        cells = [
            peer.name,
            ", ".join(f"{value:.1f}" for value in own),
            spread(ratios) if peer is not us else "",
            f"{peaks[peer.name]:.2f} GB",
            f"{flops / statistics.median(own) / max(limits):.0%}" if flops else "",
            peer.agrees(results["detllm"], results[peer.name]),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def spread(values: list[float]) -> str:
    ends = f" ({min(values):.2f} to {max(values):.2f})" if len(values) > 1 else ""
    return f"{statistics.median(values):.2f}{ends}"


def same_losses(ours: list[float], theirs: list[float]) -> str:
    gap = max(abs(mine - other) for mine, other in zip(ours, theirs, strict=True))
    if gap > (0.05 if ON_GPU else 1e-4):
        raise SystemExit(f"The losses differ by {gap:.1e}, so the work is not the same.")
    return f"each loss within {gap:.0e}"


def like_losses(ours: list[float], theirs: list[float]) -> str:
    """For a peer that groups the same examples into other steps."""
    gap = abs(statistics.fmean(theirs) / statistics.fmean(ours) - 1)
    if gap > 0.1:
        raise SystemExit(f"The mean losses differ by {gap:.0%}, so the work is not the same.")
    return f"mean loss within {gap:.1%}"


def weight_counts(config: Any) -> tuple[int, int]:
    """The weights in the blocks' linear layers, and in the output head."""
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    layers = (m for m in model.base_model.modules() if isinstance(m, torch.nn.Linear))
    return sum(layer.weight.numel() for layer in layers), model.lm_head.weight.numel()
