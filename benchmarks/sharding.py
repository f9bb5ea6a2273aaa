"""Each rank's peak memory under FSDP2, from loading to the saved model, beside the estimate."""

import shutil
import tempfile
from pathlib import Path

import typer

from benchmarks.measure import measure, measure_job
from determined_llm.config.validation import validate_job
from determined_llm.memory import MemoryEstimate, Shape
from determined_llm.models.loading import ModelSpec
from determined_llm.plan import Hardware, make_plan

# In a process of its own, since a child's peak counts what its parent held.
_SAVE = "import sys, benchmarks.random_models as m; m.save_llama(*sys.argv[1:])"


def main(text: Path, shape: str = "400m", slots: str = "1,2,4", lora: bool = False) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        measure("-c", _SAVE, model := Path(scratch, "model"), shape)
        data = {"train": str(text.resolve()), "validation": False, "max_length": 32}
        values = {"task": "pretrain", "model": str(model), "data": data, "lora": lora}
        print("| Ranks | Estimated GB | Measured GB | Off by |\n|---|---|---|---|")
        for count in map(int, slots.split(",")):
            values |= {
                "global_batch_size": count,
                "training": {"max_steps": 2, "save_steps": 2, "fsdp": True},
            }
            job, folder = validate_job(values, {}, count), Path(scratch, "job")
            shutil.rmtree(folder, ignore_errors=True)
            plan = make_plan(job, Hardware.detect(count))
            estimated = MemoryEstimate(plan, Shape(ModelSpec.of(job.base_model), job), 32).gigabytes
            peak = measure_job(values, folder, "--slots", count).peak_gb
            print(
                f"| {count} | {estimated:.2f} | {peak:.2f} | {estimated / peak - 1:+.0%} |",
                flush=True,
            )
        exported = measure(
            "-m", "determined_llm", "export", folder / "run", "--to", Path(scratch, "out")
        )
        size = sum(path.stat().st_size for path in Path(scratch, "out").iterdir()) / 1e9
        print(f"\nThe export of {size:.2f} GB peaks at {exported.peak_gb:.2f} GB.")


if __name__ == "__main__":
    typer.run(main)
