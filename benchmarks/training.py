"""A LoRA fine-tune, DPO and pretraining: `detllm run` beside its peers, on the same tokens."""

import functools
import itertools
import json
import tempfile
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import transformers
import typer

from benchmarks.compare import ON_GPU, Peer, compare, like_losses, same_losses, weight_counts
from benchmarks.measure import Measured, measure, measure_job
from determined_llm.data.tokens.pairs import split_pair
from determined_llm.records.run_folder import RunFolder
from determined_llm.rendering.example import Example
from determined_llm.utils.trees import to_yaml

app = typer.Typer()
SHAPES = {  # Width, feed-forward width, layers, heads, key and value heads.
    "small": (256, 896, 4, 8, 2),
    "1b": (2048, 5632, 20, 32, 4),
}
_SAVE_IN_FP32 = """
import sys, transformers as t
t.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype="float32").save_pretrained(sys.argv[2])
t.AutoTokenizer.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2])
"""


def written(examples: list[dict], folder: Path) -> Path:
    folder.mkdir()
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in examples))
    return folder / "rows.jsonl"


def job_of(task: str, model: str, data: Path, **more: Any) -> dict:
    return {
        "task": task,
        "global_batch_size": 8,
        "model": model,
        "data": {"train": str(data), "validation": False, "max_length": 512, "overlong": "drop"},
        "training": {"learning_rate": 2e-4, "num_train_epochs": 1, "save_steps": 500},
    } | more


def tokenized(job: dict, rows: int) -> list[dict]:
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "job.yaml")
        file.write_text(to_yaml({"hyperparameters": job}))
        listing = measure("-m", "determined_llm", "data", file, "--json")
    return [json.loads(line) for line in listing.stdout.splitlines()[:rows]]


def ours(job: Any, examples: list[dict], folder: Path) -> tuple[Measured, list[float]]:
    measured = measure_job(job(written(examples, folder)), folder / "job")
    return measured, [
        row["metrics"]["loss"] for row in RunFolder(folder / "job/run").read_metrics()
    ]


def trainer(model: str, *flags: Any) -> Any:
    def run(examples: list[dict], folder: Path) -> tuple[Measured, list[float]]:
        measured = measure(
            "-m", "benchmarks.peer_trainers", model, written(examples, folder), *flags
        )
        return measured, json.loads(measured.stdout.splitlines()[-1])

    return run


def llama_factory(python: Path, model: str, examples: list[dict], folder: Path) -> tuple:
    """In its quickest setting that we found: no padding, and no gradient checkpointing."""
    if not ON_GPU:  # It keeps a checkpoint's bf16, which many CPUs only emulate.
        measure("-c", _SAVE_IN_FP32, model, model := str(folder / "model"))
    rows = [row | {"attention_mask": [1] * len(row["input_ids"])} for row in examples]
    datasets.DatasetDict(train=datasets.Dataset.from_list(rows)).save_to_disk(folder / "tokens")
    # The two environments' `datasets` describe features differently, and both can infer them.
    (folder / "tokens/train/dataset_info.json").write_text("{}")
    settings = {
        "model_name_or_path": model, "stage": "sft", "do_train": True, "finetuning_type": "lora",
        "lora_rank": 16, "lora_alpha": 8, "lora_target": "all", "template": "default",
        "dataset": "unused", "tokenized_path": str(folder / "tokens"),
        "output_dir": str(folder / "run"), "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 8, "learning_rate": 2e-4, "num_train_epochs": 1,
        "logging_steps": 1, "disable_gradient_checkpointing": True, "use_cpu": not ON_GPU,
        "bf16": ON_GPU, "report_to": "none",
    }  # fmt: skip
    (folder / "job.yaml").write_text(to_yaml(settings))
    measured = measure("-m", "llamafactory.cli", "train", folder / "job.yaml", python=python)
    history = json.loads((folder / "run/trainer_state.json").read_text())["log_history"]
    return measured, [row["loss"] for row in history if "loss" in row]


@app.command()
def finetune(
    instructions: Path,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    rows: int = 32,
    repeats: int = 2,
    llama_factory_python: Path | None = None,
) -> None:
    job = functools.partial(job_of, "sft", model, lora={"r": 16})
    examples = tokenized(job(instructions), rows)
    peers = [
        Peer("Trainer, padded", trainer(model, "--lora"), same_losses),
        Peer(
            "TRL, packing", trainer(model, "--lora", "--packing", "--micro-batch", 1), like_losses
        ),
        Peer(
            "Trainer, one example at a time",
            trainer(model, "--lora", "--micro-batch", 1),
            same_losses,
            True,
        ),
    ]
    if llama_factory_python:
        run = functools.partial(llama_factory, llama_factory_python, model)
        peers.append(Peer("LLaMA-Factory", run, like_losses, once=True))
    body, head = weight_counts(transformers.AutoConfig.from_pretrained(model))
    tokens = sum(len(row["input_ids"]) for row in examples)
    labelled = sum(label != -100 for row in examples for label in row["labels"])
    print(f"{tokens} tokens")
    shortest = min(examples, key=lambda row: len(row["input_ids"]))
    flops = 4 * (body * tokens + head * labelled)
    compare(functools.partial(ours, job), peers, [shortest], examples, flops, repeats)


def read_pairs(path: Path) -> list[dict]:
    """In a file of instructions, each row's reply is preferred to the next row's."""
    text, rows = path.read_text(), []
    while text := text.lstrip():
        row, end = json.JSONDecoder().raw_decode(text)
        rows.append(row)
        text = text[end:]
    if "chosen" in rows[0]:
        return rows
    return [
        {"prompt": row["instruction"], "chosen": row["response"], "rejected": other["response"]}
        for row, other in itertools.pairwise(rows)
    ]


@app.command()
def dpo(
    pairs: Path,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    rows: int = 16,
    repeats: int = 2,
) -> None:
    job = functools.partial(job_of, "dpo", model, lora={"r": 16})
    short = [row for row in read_pairs(pairs) if len(json.dumps(row)) < 1500][:rows]
    with tempfile.TemporaryDirectory() as scratch:
        stored = tokenized(job(written(short, Path(scratch, "pairs"))), rows)
    names, examples = ("prompt_ids", "chosen_ids", "rejected_ids"), []
    for row, pair in zip(short, stored, strict=True):
        parts = split_pair(Example(np.array(pair["input_ids"]), np.array(pair["labels"])))
        examples.append(
            row | {"tokens": {n: p.tolist() for n, p in zip(names, parts, strict=True)}}
        )
    flags = ("--lora", "--dpo")
    peers = [
        Peer("TRL", trainer(model, *flags), same_losses),
        Peer(
            "TRL, one pair at a time", trainer(model, *flags, "--micro-batch", 1), same_losses, True
        ),
    ]
    body, head = weight_counts(transformers.AutoConfig.from_pretrained(model))
    tokens = sum(len(row["input_ids"]) for row in stored)
    labelled = sum(label != -100 for row in stored for label in row["labels"])
    print(f"{tokens} tokens")
    shortest = min(examples, key=lambda row: len(json.dumps(row["tokens"])))
    flops = 6 * (body * tokens + head * labelled)  # The reference adds a forward pass.
    compare(functools.partial(ours, job), peers, [shortest], examples, flops, repeats)


@app.command()
def pretrain(text: Path, shape: str = "small", steps: int = 12, repeats: int = 4) -> None:
    names = (
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "num_key_value_heads",
    )
    config = transformers.MistralConfig(
        vocab_size=30_000, **dict(zip(names, SHAPES[shape], strict=True))
    )
    with tempfile.TemporaryDirectory() as scratch:
        model = f"{scratch}/model"
        measure(
            "-m",
            "determined_llm",
            "tokenizer",
            "train",
            "--data",
            text,
            "--vocab-size",
            30_000,
            "--out",
            model,
        )
        transformers.set_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(model)
        job = functools.partial(job_of, "pretrain", model)
        blocks = tokenized(job(text), 8 * steps)
        peers = [
            Peer("Trainer", trainer(model), same_losses),
            Peer(
                "Trainer, one block at a time",
                trainer(model, "--micro-batch", 1),
                same_losses,
                True,
            ),
        ]
        flops = 6 * sum(weight_counts(config)) * 512 * len(blocks)
        print(f"{512 * len(blocks)} tokens")
        one_row = [{name: values[:8] for name, values in blocks[0].items()}]
        compare(functools.partial(ours, job), peers, one_row, blocks, flops, repeats)


if __name__ == "__main__":
    app()
