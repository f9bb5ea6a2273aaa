"""The memory estimate of `detllm check`, beside the measured peak of two steps on this machine."""

import tempfile
from pathlib import Path

import typer

from benchmarks.measure import measure_job
from determined_llm.config.validation import validate_job
from determined_llm.memory import MemoryEstimate, Shape
from determined_llm.models.loading import ModelSpec
from determined_llm.plan import Hardware, make_plan
from determined_llm.records.run_folder import RunFolder
from determined_llm.utils.trees import merged

SMOL, PYTHIA = "HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-70m-deduped"
MIXTRAL = {"hidden_size": 256, "intermediate_size": 2048, "num_hidden_layers": 4}
SETUPS = {
    "SmolLM2-135M, LoRA": {"model": SMOL, "lora": {"r": 16}},
    "SmolLM2-135M, QLoRA": {"model": {"name": SMOL, "quantization": "nf4"}, "lora": {"r": 16}},
    "SmolLM2-135M, checkpointing": {"model": SMOL, "training": {"activation_checkpointing": True}},
    "distilgpt2": {"model": "distilbert/distilgpt2"},
    "pythia-70m, Adafactor, padded": {
        "model": PYTHIA,
        "padding": "longest",
        "training": {"optim": "adafactor"},
    },
    "A Mixtral of 8 experts, from scratch": {
        "model": {"architecture": "mixtral", "tokenizer": PYTHIA, "config": MIXTRAL},
        "micro_batch_tokens": 2048,
        "global_batch_size": 8,
    },
    "pythia-70m, ZeRO-2, 2 ranks": {
        "model": PYTHIA,
        "deepspeed": {"zero_optimization": {"stage": 2}},
    },
    "pythia-70m, ZeRO-3, 2 ranks": {
        "model": PYTHIA,
        "deepspeed": {"zero_optimization": {"stage": 3}},
    },
}


def main(text: Path, only: str = "") -> None:
    print("| Job | Estimated GB | Measured GB | Off by |\n|---|---|---|---|")
    for name, setup in SETUPS.items():
        if only not in name:
            continue
        slots = 2 if "deepspeed" in setup else 1
        data = {"train": str(text.resolve()), "validation": False, "max_length": 256}
        common = {"task": "pretrain", "global_batch_size": 2, "data": data}
        values = merged(common | {"training": {"max_steps": 2, "save_steps": 2}}, setup)
        job = validate_job(values, {}, slots)
        model = ModelSpec.of(job.base_model)
        estimated = MemoryEstimate(
            make_plan(job, Hardware.detect(slots)), Shape(model, job), 256
        ).gigabytes
        with tempfile.TemporaryDirectory() as scratch:
            measure_job(values, Path(scratch, "job"), "--slots", slots)
            peak = RunFolder(Path(scratch, "job/run")).read_metrics()[-1]["metrics"][
                "peak_memory_gb"
            ]
        print(
            f"| {name} | {estimated:.2f} | {peak:.2f} | {estimated / peak - 1:+.0%} |", flush=True
        )


if __name__ == "__main__":
    typer.run(main)
