"""A LoRA fine-tune in fp32 on the CPU: `detllm run` beside the padded Trainer."""

import json
import statistics
import tempfile
from pathlib import Path

import typer

from benchmarks.measure import measure, measure_job
from determined_llm.config.trees import to_yaml
from determined_llm.records import RunFolder


def main(
    instructions: Path,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    rows: int = 32,
    repeats: int = 2,
) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)

        def job(data: Path) -> dict:
            return {
                "task": "sft",
                "global_batch_size": 8,
                "model": model,
                "lora": {"r": 16},
                "data": {"train": str(data), "validation": False, "max_length": 512},
                "training": {
                    "learning_rate": 2e-4,
                    "num_train_epochs": 1,
                    "save_steps": 500,
                    "use_cpu": True,
                },
            }

        (folder / "all.yaml").write_text(to_yaml({"hyperparameters": job(instructions)}))
        listing = measure("-m", "determined_llm", "data", folder / "all.yaml", "--json")
        examples = listing.stdout.splitlines(keepends=True)[:rows]
        tokens = sum(len(json.loads(line)["input_ids"]) for line in examples)
        (folder / "work.jsonl").write_text("".join(examples))
        (folder / "one.jsonl").write_text(min(examples, key=len))

        def both(name: str, label: str) -> tuple:
            data = folder / f"{name}.jsonl"
            ours = measure_job(job(data), folder / label)
            return ours, measure("-m", "benchmarks.padded_trainer", model, data)

        ratios = []
        for repeat in range(repeats):
            start_ups, runs = both("one", f"one{repeat}"), both("work", f"work{repeat}")
            metrics = RunFolder(folder / f"work{repeat}" / "run").read_metrics()
            losses = zip(metrics, json.loads(runs[1].stdout.splitlines()[-1]), strict=True)
            gap = max(abs(row["metrics"]["loss"] - loss) for row, loss in losses)
            if gap > 1e-4:
                raise SystemExit(f"The losses differ by {gap:.1e}, so the work is not the same.")
            net = [run.seconds - start.seconds for run, start in zip(runs, start_ups, strict=True)]
            for name, run, seconds in zip(("detllm", "padded Trainer"), runs, net, strict=True):
                print(
                    f"{name:15} {run.seconds:6.1f} s whole, {seconds:6.1f} s net, "
                    f"{tokens / seconds:5.0f} tokens/s, {run.peak_gb:5.1f} GB"
                )
            ratios.append(net[1] / net[0])
            print(f"{ratios[-1]:.2f} times as fast on {tokens} tokens; losses within {gap:.0e}")
        print(
            f"Median {statistics.median(ratios):.2f}, from {min(ratios):.2f} to {max(ratios):.2f}"
        )


if __name__ == "__main__":
    typer.run(main)
