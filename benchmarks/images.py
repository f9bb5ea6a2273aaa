"""Jobs with pictures: LoRA beside TRL, `infer` beside `generate`, and memory with many pictures.

The pictures are the drawn labels of the recipe `parcels`, of one tile each. Every run of ours
begins with an empty cache, so it pays for each picture's features.
"""

import functools
import json
import math
import os
import runpy
import shutil
import tempfile
from pathlib import Path
from typing import Annotated, Any

import transformers
import typer

from benchmarks.compare import (
    RESULTS,
    Peer,
    Rounds,
    Run,
    compare,
    ratios,
    same_losses,
    spread,
    start_imports,
)
from benchmarks.generation import same_answers
from benchmarks.measure import Measured, measure_job, measure_work
from benchmarks.peer_images import EPOCHS, NEW_TOKENS, ONE_TILE, ROWS_IN_A_STEP
from benchmarks.results import record
from benchmarks.training import our_run, tokenized, written
from determined_llm.rendering.records import IGNORE

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PARTS = ("finetune", "infer", "memory")
_DRAW = Path(__file__).parents[1] / "experiments/parcels/draw.py"
_DESCRIBE = "Describe this picture in detail."
_TINY_TEXT = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
_TINY_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
_TINY_TOWER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
_TINY_TOWER |= {"num_attention_heads": 1}


def _drawn_rows(folder: Path, pictures: int, questions: int) -> list[dict]:
    """Draw the pictures into `folder`, and return so many rows for each, with absolute paths."""
    rows = runpy.run_path(str(_DRAW))["write_labels"](folder, "benchmark", pictures)
    per_picture = len(rows) // pictures
    kept = [row for number, row in enumerate(rows) if number % per_picture < questions]
    return [row | {"image": str(folder / row["image"])} for row in kept]


def _training_job(model: str, epochs: int, rows_file: Path) -> dict[str, Any]:
    return {
        "task": "sft",
        "global_batch_size": ROWS_IN_A_STEP,
        "model": model,
        "images": {"processor": ONE_TILE},
        "lora": {"r": 16},
        "data": {"train": str(rows_file), "validation": False},
        "training": {"learning_rate": 2e-4, "num_train_epochs": epochs, "save_steps": 500},
        "samples": 0,  # They would fill the cache before the clock starts.
    }


def _our_answers(model: str, rows: list[dict], folder: Path) -> tuple[Measured, list[str]]:
    shutil.rmtree(os.environ["DETLLM_CACHE"], ignore_errors=True)
    prompts = [{"image": row["image"], "prompt": row["prompt"]} for row in rows]
    job = {
        "task": "infer",
        "model": model,
        "images": {"processor": ONE_TILE},
        "input": str(written(prompts, folder)),
        "output": str(folder / "out.jsonl"),
        "generation": {"max_new_tokens": NEW_TOKENS},
    }
    measured = measure_job(job, folder / "job", by=measure_work)
    lines = (folder / "out.jsonl").read_text().split("\n")[:-1]
    return measured, [json.loads(line)["completion"].strip() for line in lines]


def _peer_settings(command: str, model: str, sizes: tuple[int, ...]) -> dict[str, Run]:
    """Return a run of `peer_images.py` for each batch size."""

    def run(size: int, rows: list[dict], folder: Path) -> tuple[Measured, Any]:
        arguments = (command, model, written(rows, folder), "--micro-batch", size)
        measured = measure_work("-m", "benchmarks.peer_images", *arguments)
        return measured, json.loads(measured.stdout.splitlines()[-1])

    return {f"batch {size}": functools.partial(run, size) for size in sizes}


def _finetune(model: str, rows: list[dict], scratch: Path, rounds: int, out: Path) -> None:
    """Compare three epochs of LoRA, and then the first epoch of the same runs."""
    job = functools.partial(_training_job, model, EPOCHS)
    examples = tokenized(job(written(rows, scratch / "rows")), len(rows))
    marked = []
    for row, example in zip(rows, examples, strict=True):
        learned = [place for place, label in enumerate(example["labels"]) if label != IGNORE]
        marked.append(row | {"learned_until": learned[-1] + 1})
    peer = Peer("trl", "TRL", _peer_settings("finetune", model, (1, 4, 2)), same_losses)
    name = "images, three epochs"
    runs = compare(name, our_run(job), [peer], marked, flops=0, rounds=rounds, chosen="", out=out)

    steps = math.ceil(len(rows) / ROWS_IN_A_STEP)
    seconds = {who: [sum(run.step_seconds[:steps]) for run in each] for who, each in runs.items()}
    first_epoch = ratios(seconds["trl"], seconds["detllm"])
    record(out, {"benchmark": "images, first epoch", "seconds": seconds, "ratios": first_epoch})
    print(f"\nIn the first epoch alone, ours is faster by {spread(first_epoch)}.\n", flush=True)


def _infer(model: str, rows: list[dict], rounds: int, out: Path) -> None:
    """Compare answers of a few tokens, whose time is the tower's, and then descriptions."""
    peer = Peer("generate", "`generate`", _peer_settings("infer", model, (16, 4)), same_answers)
    ours = functools.partial(_our_answers, model)
    to_describe = [row | {"prompt": _DESCRIBE} for row in rows]
    for name, asked in (("images, short answers", rows), ("images, descriptions", to_describe)):
        compare(name, ours, [peer], asked, flops=0, rounds=rounds, chosen="", out=out)


def _save_tiny(model: str, folder: Path) -> str:
    """Save a narrow model with the same processor. The pixels then weigh more than the weights."""
    config = transformers.AutoConfig.from_pretrained(model)
    config.text_config.update(_TINY_TEXT)
    config.vision_config.update(_TINY_TOWER)
    transformers.set_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    transformers.AutoProcessor.from_pretrained(model).save_pretrained(folder)
    return str(folder)


def _memory(model: str, few: int, scratch: Path, out: Path) -> None:
    """Print the peak memory of each task with `few` pictures, and with ten times as many."""
    tiny = _save_tiny(model, scratch / "tiny")
    rows = _drawn_rows(scratch / "many", 10 * few, questions=1)
    tasks = {
        "sft": our_run(functools.partial(_training_job, tiny, 1)),
        "infer": functools.partial(_our_answers, tiny),
    }
    print(f"\n| Peak memory, tiny model | {few} pictures | {len(rows)} pictures | Growth |")
    print("|---|---|---|---|")
    for task, run in tasks.items():
        small, _ = run(rows[:few], scratch / f"{task}-few")
        large, _ = run(rows, scratch / f"{task}-many")
        peaks = {few: small.peak_gb, len(rows): large.peak_gb}
        record(out, {"benchmark": "images, memory", "task": task, "peak_gb": peaks})
        cells = f"{small.peak_gb:.2f} GB | {large.peak_gb:.2f} GB"
        print(f"| `{task}` | {cells} | {large.peak_gb / small.peak_gb - 1:+.1%} |", flush=True)


def main(
    model: str = MODEL,
    pictures: Annotated[int, typer.Option(help="The pictures to train on.")] = 8,
    asked_pictures: Annotated[int, typer.Option(help="The pictures for `infer`.")] = 16,
    questions: Annotated[int, typer.Option(min=1, max=3, help="The rows for each picture.")] = 1,
    memory_pictures: Annotated[int, typer.Option(help="Fewer than 64 do not fill a batch.")] = 64,
    only: Annotated[str, typer.Option(help="Parts, with commas.")] = ",".join(PARTS),
    rounds: Rounds = 3,
    out: Path = RESULTS,
) -> None:
    """Run the parts finetune, infer and memory. `--model` must be of the Idefics3 family.

    Our tower runs once for a picture, and the peers' once for a row. So more `--questions` for each
    picture favour us.
    """
    parts = only.split(",")
    if not set(parts) <= set(PARTS):
        raise SystemExit(f"--only: choose from {', '.join(PARTS)}.")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        os.environ["DETLLM_CACHE"] = str(scratch / "cache")
        start_imports()
        if "finetune" in parts:
            rows = _drawn_rows(scratch / "learned", pictures, questions)
            _finetune(model, rows, scratch, rounds, out)
        if "infer" in parts:
            rows = _drawn_rows(scratch / "asked", asked_pictures, questions)
            _infer(model, rows, rounds, out)
        if "memory" in parts:
            _memory(model, memory_pictures, scratch, out)


if __name__ == "__main__":
    typer.run(main)
