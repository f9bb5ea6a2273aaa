"""The three benchmarks of a GPU, on random weights and with no network.

Each figure is added to a file as soon as it is known. `--tiny` rehearses them on any machine.
"""

import importlib.util
import itertools
import json
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
import typer
from accelerate.utils.memory import clear_device_cache

from benchmarks.measure import measure_job
from benchmarks.random_models import TOKENS, save_llama
from determined_llm.config.inference_settings import Generation
from determined_llm.inference.engines.local import LocalEngine
from determined_llm.inference.requests import Request
from determined_llm.records.run_folder import RunFolder

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
STEPS, WARM_UP, CHATS_IN_A_STEP = 10, 3, 32
Figures = Iterator[dict[str, Any]]


def uneven(count: int, longest: int) -> list[list[int]]:
    """Lengths as in chat data: most are short, and a few long."""
    rng = np.random.default_rng(0)
    lengths = (rng.lognormal(0, 0.8, count) * longest / 6).clip(8, longest).astype(int)
    return [rng.integers(TOKENS, size=length).tolist() for length in lengths]


def train(job: dict, rows: list[dict], folder: Path) -> dict[str, Any]:
    (file := folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    job["data"] |= {"train": str(file), "validation": False}
    training = {"max_steps": STEPS, "save_steps": STEPS, "learning_rate": 1e-4}
    measure_job(job | {"training": training | job.get("training", {})}, folder / "job")
    run = RunFolder(folder / "job/run")
    steps = [row["metrics"] for row in run.read_metrics()][WARM_UP:]
    figures = {
        name: statistics.median(s[name] for s in steps) for name in ("tokens_per_second", "mfu")
    }
    taken = {name: run.state()[name] for name in ("paths", "fallbacks")}
    return figures | {"peak_memory_gb": steps[-1]["peak_memory_gb"]} | taken


def lora(folder: Path, tiny: bool) -> Figures:
    model, longest = (
        save_llama(folder / "model", "tiny" if tiny else "8b", DTYPE),
        64 if tiny else 2048,
    )
    rows = [
        {"input_ids": row, "labels": [-100] * (len(row) // 3) + row[len(row) // 3 :]}
        for row in uneven(STEPS * CHATS_IN_A_STEP, longest)
    ]
    job = {
        "task": "sft",
        "model": str(model),
        "lora": {"r": 16},
        "global_batch_size": CHATS_IN_A_STEP,
    }
    job |= {
        "data": {"max_length": longest},
        "micro_batch_tokens": 2 * longest,
    }  # As TRL's two rows.
    yield {"who": "detllm"} | (ours := train(job, rows, folder))
    theirs = lora_with_trl(model, rows, longest, folder)
    yield theirs | {"ours_is_faster_by": ours["tokens_per_second"] / theirs["tokens_per_second"]}


def lora_with_trl(model: Path, rows: list[dict], longest: int, folder: Path) -> dict[str, Any]:
    import datasets
    import trl
    from peft import LoraConfig

    has_liger, has_flash = (
        ON_GPU and bool(importlib.util.find_spec(n)) for n in ("liger_kernel", "flash_attn")
    )
    loading = {
        "dtype": DTYPE,
        "attn_implementation": "flash_attention_2" if has_flash else "sdpa",
        "use_kernels": False,
    }
    args = trl.SFTConfig(
        folder / "trl", packing=True, max_length=longest, use_liger_kernel=has_liger, bf16=ON_GPU,
        per_device_train_batch_size=2, gradient_accumulation_steps=4, max_steps=STEPS,
        activation_checkpointing=False, logging_steps=1, save_strategy="no", use_cpu=not ON_GPU,
    )  # fmt: skip
    marks = []
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()

    class Clock(transformers.TrainerCallback):
        def on_log(self, *_: object, logs: dict, **__: object) -> None:
            marks.extend([(time.perf_counter(), logs["num_tokens"])] if "loss" in logs else [])

    trl.SFTTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(model, **loading).to(DEVICE),
        args,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=transformers.AutoTokenizer.from_pretrained(model),
        peft_config=LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[Clock()],
    ).train()
    speeds = [(b[1] - a[1]) / (b[0] - a[0]) for a, b in itertools.pairwise(marks[WARM_UP - 1 :])]
    return {
        "who": "TRL with packing",
        "liger": has_liger,
        "attention": loading["attn_implementation"],
        "tokens_per_second": statistics.median(speeds),
        "peak_memory_gb": torch.cuda.max_memory_allocated() / 1e9 if ON_GPU else None,
    }


def pretraining(folder: Path, tiny: bool) -> Figures:
    model, length = save_llama(folder / "model", "tiny" if tiny else "1b"), 32 if tiny else 2048
    blocks = np.random.default_rng(0).integers(TOKENS, size=(64 * STEPS, length)).tolist()
    job = {
        "task": "pretrain",
        "model": str(model),
        "global_batch_size": 64,
        "data": {"max_length": length},
    }
    yield {"who": "detllm"} | train(job, [{"input_ids": block} for block in blocks], folder)


@torch.no_grad()
def generation(folder: Path, tiny: bool) -> Figures:
    path = save_llama(folder / "model", "tiny" if tiny else "1b", DTYPE)
    model = transformers.AutoModelForCausalLM.from_pretrained(path, use_kernels=False).to(DEVICE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(path, padding_side="left")
    prompts, new_tokens = (uneven(64, 64), 4) if tiny else (uneven(1024, 1024), 128)
    engine, settings = (
        LocalEngine(model, tokenizer, None, 1.0),
        Generation(max_new_tokens=new_tokens),
    )

    def ours(prompts: list[list[int]]) -> int:
        batches = engine.answers(Request(n, prompt, settings) for n, prompt in enumerate(prompts))
        return sum(answer.completion_tokens for batch in batches for answer in batch)

    def theirs(prompts: list[list[int]]) -> int:
        ordered, total = sorted(prompts, key=len), 0
        for start in range(0, len(ordered), 64):
            batch = tokenizer.pad({"input_ids": ordered[start : start + 64]}, return_tensors="pt")
            output = model.generate(**batch.to(DEVICE), max_new_tokens=new_tokens, do_sample=False)
            total += output[:, batch["input_ids"].shape[1] :].cpu().numel()
        return total

    speeds = []
    for who, answer in {"detllm": ours, "generate, sorted, 64 at a time": theirs}.items():
        answer(prompts[:8])
        started = time.perf_counter()
        speeds.append(answer(prompts) / (time.perf_counter() - started))
        more = (
            {"paths": engine.paths}
            if answer is ours
            else {"ours_is_faster_by": speeds[0] / speeds[1]}
        )
        yield {"who": who, "tokens_per_second": speeds[-1]} | more


def main(out: Path = Path("runs/gpu_figures.jsonl"), only: str = "", tiny: bool = False) -> None:
    if not (ON_GPU or tiny):
        raise SystemExit("There is no GPU here. Add --tiny for a rehearsal.")
    out.parent.mkdir(parents=True, exist_ok=True)
    host = {"device": torch.cuda.get_device_name() if ON_GPU else "cpu", "torch": torch.__version__}
    for benchmark in (each for each in (pretraining, generation, lora) if only in each.__name__):
        with tempfile.TemporaryDirectory() as scratch:
            for figures in benchmark(Path(scratch), tiny):
                line = json.dumps({"benchmark": benchmark.__name__, "tiny": tiny} | host | figures)
                print(line, flush=True)
                with out.open("a") as stream:
                    print(line, file=stream)
        clear_device_cache(garbage_collection=True)


if __name__ == "__main__":
    typer.run(main)
