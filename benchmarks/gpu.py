"""The benchmarks of a GPU, on random weights and with no network.

Each figure is added to a file as soon as it is known. `--tiny` rehearses them on any machine.
"""

import functools
import json
import shutil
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
from torch.nn.attention import sdpa_kernel

from benchmarks import rewards
from benchmarks.measure import measure, measure_job, measure_work
from benchmarks.random_models import TOKENS, save_llama
from benchmarks.results import record
from determined_llm.config.inference import Generation
from determined_llm.config.model import ModelConfig
from determined_llm.config.validation import validate_job
from determined_llm.forward.attention_kernels import SDPA_BACKENDS
from determined_llm.inference.engines import answers
from determined_llm.inference.engines.local.scheduler import Scheduler
from determined_llm.inference.requests import Request
from determined_llm.memory import MemoryEstimate, Shape
from determined_llm.models.loading import ModelSpec
from determined_llm.plan import Hardware, make_plan
from determined_llm.records.run_folder import RunFolder
from determined_llm.rendering.example import Example
from determined_llm.training.flops import FlopCounter
from determined_llm.training.steps import Group, Step

ON_GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
STEPS, WARM_UP, CHATS_IN_A_STEP = 10, 3, 32
GRPO_STEPS = 3
Figures = Iterator[dict[str, Any]]


def uneven(count: int, longest: int) -> list[list[int]]:
    """Lengths as in chat data: most are short, and a few long."""
    rng = np.random.default_rng(0)
    lengths = (rng.lognormal(0, 0.8, count) * longest / 6).clip(8, longest).astype(int)
    return [rng.integers(TOKENS, size=length).tolist() for length in lengths]


def _written(rows: list[dict], folder: Path) -> Path:
    file = folder / "rows.jsonl"
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def train(job: dict, rows: list[dict], folder: Path, *trl_flags: object) -> Figures:
    """Ours, and then TRL's on the same rows."""
    file = _written(rows, folder)
    job["data"] |= {"train": str(file), "validation": False}
    length = {"max_steps": STEPS, "save_steps": STEPS, "learning_rate": 1e-4}
    job["training"] = job.get("training", {}) | length
    measured, run = measure_job(job, folder / "job"), RunFolder(folder / "job/run")
    steps = [row["metrics"] for row in run.read_metrics()]
    speeds = [step["tokens_per_second"] for step in steps[WARM_UP:]]
    speed, (flops, estimated_gb) = statistics.median(speeds), foreseen(job, rows)
    yield {
        "who": "detllm",
        "tokens_per_second": speed,
        "slowest_and_fastest": [min(speeds), max(speeds)],
        "teraflops": speed * flops / 1e12,
        "mfu": statistics.median(step["mfu"] for step in steps[WARM_UP:]),
        "peak_memory_gb": steps[-1]["peak_memory_gb"],
        "estimated_gb": estimated_gb,
        "first_loss": steps[0]["loss"],
        "seconds": measured.seconds,
    } | measured.details
    shutil.rmtree(folder / "job")
    arguments = "sft", job["model"]["name"], file, job["data"]["max_length"], STEPS, *trl_flags
    measured = measure("-m", "benchmarks.peer_gpu", *arguments)
    theirs = json.loads(measured.stdout.splitlines()[-1])
    their_speed = statistics.median(theirs.pop("speeds")[WARM_UP:])
    yield (
        {"who": "TRL", "tokens_per_second": their_speed}
        | theirs
        | {
            "seconds": measured.seconds,
            "ours_is_faster_by": speed / their_speed,
        }
    )


def foreseen(values: dict, rows: list[dict]) -> tuple[float, float]:
    """The FLOPs for a token, and the memory estimate in GB."""
    job = validate_job(values, {}, 1)
    spec, hardware = ModelSpec.of(job.base_model), Hardware.detect(1)
    examples = [Example(np.array(row["input_ids"]), np.array(row["labels"])) for row in rows]
    step = Step([Group(examples, 1)], is_training=True)
    flops = FlopCounter(spec.without_weights(), job.lora is not None)(step) / step.token_count
    estimate = MemoryEstimate(
        make_plan(job, hardware), Shape(spec, job), values["data"]["max_length"]
    )
    return flops, estimate.fitted(hardware.memory_gb).gigabytes


def lora(folder: Path, tiny: bool, checkpointing: bool = False, nf4: bool = False) -> Figures:
    """LoRA on a Llama of 8B, beside TRL with packing and Liger, in passes of the same size."""
    model = save_llama(folder / "model", "tiny" if tiny else "8b", DTYPE)
    longest = 64 if tiny else 2048
    rows = [
        {"input_ids": row, "labels": [-100] * (len(row) // 3) + row[len(row) // 3 :]}
        for row in uneven(STEPS * CHATS_IN_A_STEP, longest)
    ]
    # Eight packed rows hold about as many tokens as our step. With checkpointing, all fit a pass.
    packed_rows = 8 if checkpointing else 2
    job = {
        "task": "sft",
        "model": {"name": str(model), "quantization": "nf4" if nf4 else None},
        "lora": {"r": 16},
        "data": {"max_length": longest},
        "training": {"activation_checkpointing": checkpointing},
        "global_batch_size": CHATS_IN_A_STEP,
        "micro_batch_tokens": packed_rows * longest,
    }
    flags = ["--lora", "--rows", packed_rows, "--passes", 8 // packed_rows]
    if checkpointing:
        flags.append("--checkpointing")
    if nf4:
        flags.append("--nf4")
    yield from train(job, rows, folder, *flags)


def grpo(folder: Path, tiny: bool) -> Figures:
    """A step of GRPO with LoRA on a model of 1.5B, beside TRL without vLLM."""
    model = save_llama(folder / "model", "tiny" if tiny else "1.5b", DTYPE)
    prompts, answer_tokens = (2, 8) if tiny else (32, 512)
    texts = [
        "".join(chr(ord("a") + token % 26) for token in row)
        for row in uneven(GRPO_STEPS * prompts, 64 if tiny else 512)
    ]
    file = _written([{"prompt": [{"role": "user", "content": text}]} for text in texts], folder)
    job = {
        "task": "grpo",
        "model": str(model),
        "lora": {"r": 16},
        "data": {"train": str(file), "validation": False, "max_length": 2048},
        "grpo": {"num_generations": 8, "max_completion_length": answer_tokens},
        "rewards": {"own": {"function": f"{rewards.__file__}:characters"}},
        "training": {"max_steps": GRPO_STEPS, "save_steps": GRPO_STEPS, "learning_rate": 1e-5},
        "global_batch_size": prompts,
    }
    ours = measure_job(job, folder / "job", by=measure_work)
    steps = [row["metrics"] for row in RunFolder(folder / "job/run").read_metrics()]
    assert len(ours.step_seconds) == GRPO_STEPS
    our_step = statistics.median(ours.step_seconds[1:])  # The first step compiles.
    yield {
        "who": "detllm",
        "seconds_for_a_step": our_step,
        "each_step": ours.step_seconds,
        "answer_tokens": statistics.fmean(step["completions/mean_length"] for step in steps),
        "peak_memory_gb": steps[-1]["peak_memory_gb"],
    } | ours.details
    arguments = ("grpo", model, file, GRPO_STEPS, 8 * prompts, answer_tokens)
    theirs = measure_work("-m", "benchmarks.peer_gpu", *arguments)
    their_step = statistics.median(theirs.step_seconds[1:])
    yield {
        "who": "TRL",
        "seconds_for_a_step": their_step,
        "each_step": theirs.step_seconds,
        "ours_is_faster_by": their_step / our_step,
    } | json.loads(theirs.stdout.splitlines()[-1])


def pretraining(folder: Path, tiny: bool) -> Figures:
    model, length = save_llama(folder / "model", "tiny" if tiny else "1b"), 32 if tiny else 2048
    blocks = np.random.default_rng(0).integers(TOKENS, size=(32 * STEPS, length)).tolist()
    rows = [{"input_ids": block, "labels": block} for block in blocks]
    job = {"task": "pretrain", "model": {"name": str(model)}, "global_batch_size": 32}
    job["data"] = {"max_length": length}
    yield from train(job, rows, folder, "--rows", 8, "--passes", 4)


@torch.no_grad()
def generation(folder: Path, tiny: bool) -> Figures:
    path = save_llama(folder / "model", "tiny" if tiny else "1b", DTYPE)
    model = transformers.AutoModelForCausalLM.from_pretrained(path, use_kernels=False).to(DEVICE)
    tokenizer = transformers.AutoTokenizer.from_pretrained(path, padding_side="left")
    prompts, new_tokens = (uneven(64, 64), 4) if tiny else (uneven(1024, 1024), 128)
    engine = Scheduler(model, ModelSpec.of(ModelConfig(name=str(path))), None, memory_share=1.0)
    settings = Generation(max_new_tokens=new_tokens)

    def ours(prompts: list[list[int]]) -> int:
        requests = (Request(n, prompt, settings) for n, prompt in enumerate(prompts))
        batches = answers(engine, requests)
        return sum(answer.completion_tokens for batch in batches for answer in batch)

    def theirs(size: int, prompts: list[list[int]]) -> int:
        ordered, total = sorted(prompts, key=len), 0
        for start in range(0, len(ordered), size):
            batch = tokenizer.pad({"input_ids": ordered[start : start + size]}, return_tensors="pt")
            with sdpa_kernel(SDPA_BACKENDS):
                output = model.generate(
                    **batch.to(DEVICE), max_new_tokens=new_tokens, do_sample=False
                )
            total += output[:, batch["input_ids"].shape[1] :].cpu().numel()
        return total

    # Smaller batches were much slower on an H100.
    peers = {f"generate, sorted, {n} at a time": functools.partial(theirs, n) for n in (256, 512)}
    speeds = []
    for who, answer in ({"detllm": ours} | peers).items():
        answer(prompts[:8])
        started = time.perf_counter()
        speeds.append(answer(prompts) / (time.perf_counter() - started))
        more = (
            {"paths": engine.optimizations}
            if answer is ours
            else {"ours_is_faster_by": speeds[0] / speeds[-1]}
        )
        yield {"who": who, "tokens_per_second": speeds[-1]} | more


BENCHMARKS = {
    "lora": lora,
    "pretraining": pretraining,
    "generation": generation,
    "grpo": grpo,
    "checkpointed-lora": functools.partial(lora, checkpointing=True),
    "qlora": functools.partial(lora, checkpointing=True, nf4=True),
}


def main(out: Path = Path("runs/gpu_figures.jsonl"), only: str = "", tiny: bool = False) -> None:
    """Run all the benchmarks, or `only` some, with commas between their names."""
    if not (ON_GPU or tiny):
        raise SystemExit("There is no GPU here. Add --tiny for a rehearsal.")
    names = only.split(",") if only else list(BENCHMARKS)
    for name in names:
        if name not in BENCHMARKS:
            raise SystemExit(f"--only: there is no {name}. Choose from {', '.join(BENCHMARKS)}.")
    host = {"device": torch.cuda.get_device_name() if ON_GPU else "cpu", "torch": torch.__version__}
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            for figures in BENCHMARKS[name](Path(scratch), tiny):
                result = {"benchmark": name, "tiny": tiny} | host | figures
                print(json.dumps(result), flush=True)
                record(out, result)
        clear_device_cache(garbage_collection=True)


if __name__ == "__main__":
    typer.run(main)
