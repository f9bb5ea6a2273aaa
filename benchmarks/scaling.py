"""Batch inference with a tiny model, on 10,000 and on 100,000 rows."""

import json
import statistics
import tempfile
from pathlib import Path

from benchmarks.measure import Measured, measure
from tests.support import tiny

COUNTS, REPEATS = (1, 10_000, 100_000), 3


def infer(model: Path, count: int) -> Measured:
    with tempfile.TemporaryDirectory() as scratch:
        source, output = Path(scratch, "in.jsonl"), Path(scratch, "out.jsonl")
        # Of one width, so that a later row is no more work than an early one.
        prompts = (json.dumps({"prompt": f"order {n:06d} is late"}) for n in range(count))
        source.write_text("\n".join(prompts))
        options = ("--model", model, "--input", source, "--output", output, "--max-new-tokens", 4)
        measured = measure("-m", "determined_llm", "infer", *options)
        assert output.read_bytes().count(b"\n") == count
    return measured


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        model = tiny.save_model(Path(folder, "model"))
        rounds = [[infer(model, count) for count in COUNTS] for _ in range(REPEATS)]
    one_row, *others = zip(*rounds, strict=True)
    start_up = statistics.median(run.seconds for run in one_row)
    for count, runs in zip(COUNTS[1:], others, strict=True):
        seconds = ", ".join(f"{run.seconds - start_up:.1f}" for run in runs)
        print(f"{count:,} rows: {seconds} s, {max(run.peak_gb for run in runs):.3f} GB")
