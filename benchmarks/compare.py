"""Runs the product and its peers in turn on the same work, and prints a table.

A round is one run of ours and then one of each peer, and one more run of ours ends the last round.
A shared machine's speed drifts, so a peer's run is set against the mean of our runs before and
after it. The ratio is the median over the rounds. `benchmarks/clock.py` says what is timed.

    peer = Peer("trl", "TRL", {"batch 1": in_ones, "batch 8": in_eights}, same_losses)
    compare("dpo", ours, [peer], rows, flops=0, rounds=3, chosen="", out=RESULTS)
"""

import dataclasses
import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from benchmarks.measure import WORK_LIMIT, Measured, TooSlow, warm_parent
from benchmarks.results import processor, record
from determined_llm.forward.cpu_layers import product

Run = Callable[[Any, Path], tuple[Measured, Any]]
"""Given the work and a folder that does not exist yet, returns the measurement and the result."""
ON_GPU = torch.cuda.is_available()
RESULTS = Path("runs/bench.jsonl")

Rounds = Annotated[int, typer.Option(min=1, help="How often each peer runs.")]
Chosen = Annotated[str, typer.Option("--peers", help="Their keys, with commas. Default: all.")]


class Disagreement(Exception):
    """A peer's result shows that it did not do the same work."""


@dataclasses.dataclass
class Peer:
    """Another tool that does the benchmark's work."""

    key: str
    """Its name in `--peers`."""
    name: str
    settings: Mapping[str, Run]
    """The ways to run it, such as its batch sizes, with the likely best first. The first round
    tries them all, and later rounds run the quickest."""
    agrees: Callable[[Any, Any], str]
    """Given our result and the peer's, says how close they are, or raises `Disagreement`."""
    is_reference: bool = False
    """Whether it only checks our result. It then runs once, whichever peers are chosen."""


@dataclasses.dataclass
class _Outcome:
    setting: str
    measured: Measured
    result: Any

    @property
    def seconds(self) -> float:
        assert self.measured.work_seconds is not None, "the run never started the clock"
        return self.measured.work_seconds


class _Runner:
    """Runs anyone on a benchmark's work, and prints and records each run."""

    def __init__(self, benchmark: str, work: Any, out: Path) -> None:
        self._benchmark = benchmark
        self._work = work
        self._out = out

    def run(self, name: str, setting: str, run: Run) -> _Outcome:
        with tempfile.TemporaryDirectory() as scratch:
            outcome = _Outcome(setting, *run(self._work, Path(scratch, "run")))
        measured = outcome.measured
        figures = {
            "work_seconds": outcome.seconds,
            "job_seconds": measured.seconds,
            "peak_gb": measured.peak_gb,
        }
        text = f"{outcome.seconds:.1f} s of {measured.seconds:.1f} s, {measured.peak_gb:.2f} GB"
        self._report(name, setting, text, figures | measured.details)
        return outcome

    def quickest(self, peer: Peer) -> _Outcome:
        """Try each of the peer's settings. One is ended as soon as it can no longer win."""
        outcomes: list[_Outcome] = []
        for setting, run in peer.settings.items():
            limit = min((outcome.seconds for outcome in outcomes), default=None)
            token = WORK_LIMIT.set(limit)
            try:
                outcomes.append(self.run(peer.name, setting, run))
            except TooSlow:
                self._report(peer.name, setting, f"over {limit:.1f} s", {"ended_after": limit})
            finally:
                WORK_LIMIT.reset(token)
        return min(outcomes, key=lambda outcome: outcome.seconds)

    def _report(self, name: str, setting: str, text: str, figures: dict[str, Any]) -> None:
        print(f"{_label(name, setting)}: {text}", flush=True)
        record(self._out, {"benchmark": self._benchmark, "who": name, "setting": setting} | figures)


def start_imports() -> None:
    """Have our side and the peers' import their libraries, while the caller prepares the work."""
    for side in ("ours", "peers"):
        warm_parent(side, sys.executable)


def compare(
    benchmark: str,
    ours: Run,
    peers: list[Peer],
    work: Any,
    *,
    flops: float,
    rounds: int,
    chosen: str,
    out: Path,
) -> dict[str, list[Measured]]:
    """Measure, print the table, and add each run and each row to `out`.

    `flops` counts the matrix products that the work needs, without padding, or is 0 if unknown.
    `chosen` holds the keys of the peers to run, with commas, or is empty for all. If a peer's
    result disagrees with ours, this exits with an error after the table.

    Return the runs that the table counts, under "detllm" and under each peer's key.
    """
    peers = _chosen_peers(peers, chosen)
    runner = _Runner(benchmark, work, out)
    our_runs = [runner.run("detllm", "", ours)]
    their_runs = {peer.key: [runner.quickest(peer)] for peer in peers}
    our_runs.append(runner.run("detllm", "", ours))
    for _ in range(rounds - 1):
        for peer in peers:
            if not peer.is_reference:
                best = their_runs[peer.key][0].setting
                their_runs[peer.key].append(runner.run(peer.name, best, peer.settings[best]))
        our_runs.append(runner.run("detllm", "", ours))

    speed = matrix_product_speed()
    machine = torch.cuda.get_device_name() if ON_GPU else processor()
    rows = [_summary("detllm", our_runs, flops / speed)]
    disagreements = []
    for peer in peers:
        runs = their_runs[peer.key]
        row = _summary(peer.name, runs, flops / speed)
        if not peer.is_reference:
            row["ratios"] = ratios(row["work_seconds"], rows[0]["work_seconds"])
            row["job_ratios"] = ratios(row["job_seconds"], rows[0]["job_seconds"])
        try:
            row["agreement"] = peer.agrees(our_runs[0].result, runs[0].result)
        except Disagreement as error:
            row["agreement"] = f"NONE: {error}"
            disagreements.append(f"{peer.name} did not do the same work: {error}.")
        rows.append(row)
    for row in rows:
        record(out, {"benchmark": benchmark, "machine": machine, "gflops": speed / 1e9} | row)
    print(f"\n{benchmark}, on {machine}. Matrix products reach {speed / 1e9:.0f} GFLOP/s.\n")
    _print_table(rows)
    if disagreements:
        raise SystemExit("\n".join(disagreements))
    counted = {"detllm": our_runs} | their_runs
    return {who: [run.measured for run in runs] for who, runs in counted.items()}


def _chosen_peers(peers: list[Peer], chosen: str) -> list[Peer]:
    known = [peer.key for peer in peers if not peer.is_reference]
    keys = chosen.split(",") if chosen else known
    for key in keys:
        if key not in known:
            raise SystemExit(f"--peers: there is no {key}. Choose from {', '.join(known)}.")
    return [peer for peer in peers if peer.is_reference or peer.key in keys]


def _label(name: str, setting: str) -> str:
    return f"{name}, {setting}" if setting else name


def _summary(name: str, runs: list[_Outcome], least_seconds: float) -> dict[str, Any]:
    """Return a row of the table. `least_seconds` is the work's time at the best product's speed."""
    seconds = [run.seconds for run in runs]
    return {
        "summary": _label(name, runs[0].setting),
        "work_seconds": seconds,
        "job_seconds": [run.measured.seconds for run in runs],
        "peak_gb": max(run.measured.peak_gb for run in runs),
        "share": least_seconds / statistics.median(seconds),
    }


def ratios(theirs: list[float], ours: list[float]) -> list[float]:
    """Divide each of a peer's times by the mean of ours before and after it."""
    around = map(statistics.fmean, itertools.pairwise(ours))
    return [their / our for their, our in zip(theirs, around, strict=True)]


def _print_table(rows: list[dict[str, Any]]) -> None:
    print(
        "| | Seconds | Ours is faster by | With loading and saving | Memory | Share | Agreement |"
    )
    print("|---|---|---|---|---|---|---|")
    for row in rows:
        cells = [
            row["summary"],
            ", ".join(f"{seconds:.1f}" for seconds in row["work_seconds"]),
            spread(row["ratios"]) if "ratios" in row else "",
            spread(row["job_ratios"]) if "ratios" in row else "",
            f"{row['peak_gb']:.2f} GB",
            f"{row['share']:.0%}" if row["share"] else "",
            row.get("agreement", ""),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def spread(values: list[float]) -> str:
    """Write the median and the range, such as "2.10 (1.95 to 2.31)"."""
    ends = f" ({min(values):.2f} to {max(values):.2f})" if len(values) > 1 else ""
    return f"{statistics.median(values):.2f}{ends}"


def matrix_product_speed() -> float:
    """Return the FLOP/s of the quickest routine at hand."""
    size, options = (8192, {"device": "cuda", "dtype": torch.bfloat16}) if ON_GPU else (2048, {})
    matrix = torch.randn(size, size, **options)
    seconds = []
    for multiply in (product, torch.matmul) * 10:
        started = time.perf_counter()
        multiply(matrix, matrix)[0, 0].item()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)


def same_losses(ours: list[float], theirs: list[float], within: float = 1e-4) -> str:
    """Compare each step's loss, for a peer that takes the same steps."""
    if len(ours) != len(theirs):
        raise Disagreement(f"it took {len(theirs)} steps, and we took {len(ours)}")
    gap = max(abs(mine - other) for mine, other in zip(ours, theirs, strict=True))
    if not gap <= (0.05 if ON_GPU else within):
        raise Disagreement(f"the losses differ by {gap:.1e}")
    return f"each loss within {gap:.0e}"


def like_losses(ours: list[float], theirs: list[float]) -> str:
    """Compare the mean losses, for a peer that groups the same examples into other steps."""
    gap = abs(statistics.fmean(theirs) / statistics.fmean(ours) - 1)
    if not gap <= 0.1:
        raise Disagreement(f"the mean losses differ by {gap:.0%}")
    return f"mean loss within {gap:.1%}"


def like_lengths(ours: list[float], theirs: list[float]) -> str:
    """Compare the answers' mean lengths in tokens, for a peer that gives other answers."""
    our_mean = statistics.fmean(ours)
    their_mean = statistics.fmean(theirs)
    text = f"answers of {our_mean:.1f} and {their_mean:.1f} tokens"
    if abs(our_mean / their_mean - 1) > 0.1:
        raise Disagreement(text)
    return text


def weight_counts(config: Any) -> tuple[int, int]:
    """Count the weights in the blocks' linear layers, and those in the output head."""
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    layers = (m for m in model.base_model.modules() if isinstance(m, torch.nn.Linear))
    return sum(layer.weight.numel() for layer in layers), model.lm_head.weight.numel()
