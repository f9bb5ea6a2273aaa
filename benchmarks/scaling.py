"""Batch inference with a tiny model, on 10,000 and on 100,000 rows."""

import json
import tempfile
from pathlib import Path

from benchmarks.measure import measure
from tests.support import tiny

with tempfile.TemporaryDirectory() as scratch:
    model, start_up = tiny.save_model(Path(scratch, "model")), 0.0
    for count in (1, 10_000, 100_000):
        source, output = Path(scratch, f"{count}.jsonl"), Path(scratch, f"out-{count}.jsonl")
        source.write_text(
            "".join(json.dumps({"prompt": f"order {n} is late"}) + "\n" for n in range(count))
        )
        files = ("--input", source, "--output", output)
        run = measure(
            "-m", "determined_llm", "infer", "--model", model, *files, "--max-new-tokens", 4
        )
        assert output.read_bytes().count(b"\n") == count
        start_up = start_up or run.seconds
        print(f"{count:,} rows: {run.seconds - start_up:.1f} s, {run.peak_gb:.3f} GB")
