"""LoRA fine-tunes, DPO and pretraining: `detllm run` beside its peers, on the same tokens."""

import functools
import itertools
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import transformers
import typer

from benchmarks.compare import (
    ON_GPU,
    RESULTS,
    Chosen,
    Peer,
    Rounds,
    Run,
    compare,
    like_losses,
    same_losses,
    start_imports,
    weight_counts,
)
from benchmarks.measure import Measured, measure, measure_job, measure_work
from determined_llm.data.tokens.pairs import split_pair
from determined_llm.records.run_folder import RunFolder
from determined_llm.rendering.example import Example
from determined_llm.utils.trees import to_yaml

app = typer.Typer(callback=start_imports, help=__doc__)
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS_IN_A_STEP = 8
MAX_LENGTH = 512
_SHAPE_KEYS = (
    "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads",
)  # fmt: skip
SHAPES = {
    "tiny": (32, 64, 1, 4, 2),
    "small": (256, 896, 4, 8, 2),
    "1b": (2048, 5632, 20, 32, 4),
}
_SAVE_IN_FP32 = """
import sys, transformers as t
t.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype="float32").save_pretrained(sys.argv[2])
t.AutoTokenizer.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2])
"""


def written(examples: list[dict], folder: Path) -> Path:
    """Write the examples to a JSON Lines file in the new folder, and return that file."""
    folder.mkdir()
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in examples))
    return folder / "rows.jsonl"


def job_of(task: str, model: str, data: Path, **more: Any) -> dict:
    """Return a job of one epoch without validation, with `more` in place of its defaults."""
    rows = {"train": str(data), "validation": False, "max_length": MAX_LENGTH}
    if task != "pretrain":
        rows["overlong"] = "drop"
    return {
        "task": task,
        "global_batch_size": ROWS_IN_A_STEP,
        "model": model,
        "data": rows,
        "training": {"learning_rate": 2e-4, "num_train_epochs": 1, "save_steps": 500},
    } | more


def tokenized(job: dict, rows: int) -> list[dict]:
    """Return the tokens and labels of the job's first examples."""
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "job.yaml")
        file.write_text(to_yaml({"hyperparameters": job}))
        listing = measure_work("-m", "determined_llm", "data", file, "--json")
    return [json.loads(line) for line in listing.stdout.splitlines()[:rows]]


def our_run(job: Callable[[Path], dict], metric: str = "loss") -> Run:
    """Return the run of the job that `job(file of rows)` gives. It gives each step's metric."""

    def run(examples: list[dict], folder: Path) -> tuple[Measured, list[float]]:
        measured = measure_job(job(written(examples, folder)), folder / "job", by=measure_work)
        steps = RunFolder(folder / "job/run").read_metrics()
        return measured, [step["metrics"][metric] for step in steps]

    return run


def peer_run(module: str, *arguments: Any) -> Run:
    """Return the run of `python -m MODULE ROWS_FILE ARGUMENTS`. Its last line is its result."""

    def run(examples: list[dict], folder: Path) -> tuple[Measured, Any]:
        measured = measure_work("-m", module, written(examples, folder), *arguments)
        return measured, json.loads(measured.stdout.splitlines()[-1])

    return run


def at_batch_sizes(sizes: tuple[int, ...], module: str, *arguments: Any) -> dict[str, Run]:
    """Return a peer's settings: `peer_run` with each size as its `--micro-batch`."""
    return {f"batch {size}": peer_run(module, *arguments, "--micro-batch", size) for size in sizes}


def _trainer(model: str, *flags: Any, sizes: tuple[int, ...] = (1, 2, 4, 8)) -> dict[str, Run]:
    return at_batch_sizes(sizes, "benchmarks.peer_trainers", model, *flags)


def _trl_with_packing(model: str) -> Peer:
    # TRL flattens a batch of packed rows into one, so a longer row stands for a larger batch. Of
    # the two, the longer row is the fuller.
    settings = {}
    for length in (MAX_LENGTH, 2 * MAX_LENGTH, 4 * MAX_LENGTH):
        flags = ("--lora", "--packed-length", length, "--micro-batch", 1)
        settings[f"rows of {length}"] = peer_run("benchmarks.peer_trainers", model, *flags)
    return Peer("trl", "TRL with packing", settings, like_losses)


def _flops_of_a_pass(model: str, examples: list[dict]) -> int:
    """Count the FLOPs of one forward pass, in which the head runs on labelled tokens only."""
    body, head = weight_counts(transformers.AutoConfig.from_pretrained(model))
    tokens = sum(len(row["input_ids"]) for row in examples)
    labelled = sum(label != -100 for row in examples for label in row["labels"])
    print(f"{len(examples)} rows, with {tokens} tokens")
    return 2 * (body * tokens + head * labelled)


def llama_factory(python: Path, model: str, examples: list[dict], folder: Path) -> tuple:
    """In its quickest setting that we found: no padding, and no gradient checkpointing."""
    import datasets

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
    measured = measure_work("-m", "llamafactory.cli", "train", folder / "job.yaml", python=python)
    history = json.loads((folder / "run/trainer_state.json").read_text())["log_history"]
    return measured, [row["loss"] for row in history if "loss" in row]


@app.command()
def finetune(
    instructions: Path,
    model: str = MODEL,
    rows: int = 32,
    rounds: Rounds = 3,
    chosen: Chosen = "",
    out: Path = RESULTS,
    llama_factory_python: Path | None = None,
) -> None:
    """A LoRA fine-tune on instructions. Peers: trl, trainer, trainer-8 and llama-factory."""
    job = functools.partial(job_of, "sft", model, lora={"r": 16})
    examples = tokenized(job(instructions), rows)
    peers = [
        _trl_with_packing(model),
        Peer("trainer", "Trainer", _trainer(model, "--lora", sizes=(1, 2, 4)), same_losses),
        Peer("trainer-8", "Trainer", _trainer(model, "--lora", sizes=(8,)), same_losses),
    ]
    if llama_factory_python:
        run = functools.partial(llama_factory, llama_factory_python, model)
        peers.append(Peer("llama-factory", "LLaMA-Factory", {"batch 1": run}, like_losses))
    flops = 2 * _flops_of_a_pass(model, examples)  # Frozen weights need no gradient.
    ours = our_run(job)
    compare("finetune", ours, peers, examples, flops=flops, rounds=rounds, chosen=chosen, out=out)


@app.command()
def tools(
    chats: Path,
    model: str = MODEL,
    rows: int = 24,
    rounds: Rounds = 3,
    chosen: Chosen = "",
    out: Path = RESULTS,
) -> None:
    """A LoRA fine-tune on chats that begin with the same list of tools. Peer: trl."""
    job = functools.partial(job_of, "sft", model, lora={"r": 16})
    examples = tokenized(job(chats), rows)
    print(f"{len(examples)} rows, with {sum(len(row['input_ids']) for row in examples)} tokens")
    unshared = _trainer(model, "--lora", "--exact-loss", sizes=(1,))
    agrees = functools.partial(same_losses, within=1e-5)
    peers = [
        _trl_with_packing(model),
        Peer("unshared", "The unshared pass of the Trainer", unshared, agrees, is_reference=True),
    ]
    compare("tools", our_run(job), peers, examples, flops=0, rounds=rounds, chosen=chosen, out=out)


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
    model: str = MODEL,
    rows: int = 16,
    rounds: Rounds = 3,
    chosen: Chosen = "",
    out: Path = RESULTS,
) -> None:
    """DPO with LoRA on short pairs. Peer: trl."""
    job = functools.partial(job_of, "dpo", model, lora={"r": 16})
    short = [row for row in read_pairs(pairs) if len(json.dumps(row)) < 1500][:rows]
    with tempfile.TemporaryDirectory() as scratch:
        stored = tokenized(job(written(short, Path(scratch, "pairs"))), rows)
    names = ("prompt_ids", "chosen_ids", "rejected_ids")
    examples = []
    for row, pair in zip(short, stored, strict=True):
        parts = split_pair(Example(np.array(pair["input_ids"]), np.array(pair["labels"])))
        tokens = {name: part.tolist() for name, part in zip(names, parts, strict=True)}
        examples.append(row | {"tokens": tokens})
    peers = [Peer("trl", "TRL", _trainer(model, "--lora", "--dpo"), same_losses)]
    flops = 3 * _flops_of_a_pass(model, stored)  # The reference adds a forward pass.
    compare(
        "dpo", our_run(job), peers, examples, flops=flops, rounds=rounds, chosen=chosen, out=out
    )


@app.command()
def pretrain(
    text: Path,
    shape: str = "small",
    steps: int = 12,
    rounds: Rounds = 3,
    chosen: Chosen = "",
    out: Path = RESULTS,
) -> None:
    """Pretraining a new Mistral on plain text. Peers: trainer and trainer-8."""
    sizes = dict(zip(_SHAPE_KEYS, SHAPES[shape], strict=True))
    config = transformers.MistralConfig(vocab_size=30_000, **sizes)
    with tempfile.TemporaryDirectory() as scratch:
        model = f"{scratch}/model"
        flags = ("--data", text, "--vocab-size", config.vocab_size, "--out", model)
        measure_work("-m", "determined_llm", "tokenizer", "train", *flags)
        transformers.set_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(model)
        job = functools.partial(job_of, "pretrain", model)
        blocks = tokenized(job(text), ROWS_IN_A_STEP * steps)
        peers = [
            Peer("trainer", "Trainer", _trainer(model, sizes=(1, 2, 4)), same_losses),
            Peer("trainer-8", "Trainer", _trainer(model, sizes=(8,)), same_losses),
        ]
        flops = 3 * _flops_of_a_pass(model, blocks)
        ours = our_run(job)
        compare("pretrain", ours, peers, blocks, flops=flops, rounds=rounds, chosen=chosen, out=out)


if __name__ == "__main__":
    app()
