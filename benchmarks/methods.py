"""GRPO, reward models, KTO and distillation: `detllm run` beside TRL, with the same settings."""

import functools
import json
import statistics
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks.compare import (
    RESULTS,
    Peer,
    Rounds,
    compare,
    like_lengths,
    like_losses,
    start_imports,
)
from benchmarks.training import MODEL, at_batch_sizes, job_of, our_run, read_pairs
from determined_llm.data.reading.layouts import Layouts
from determined_llm.data.reading.rows import Row

TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
ANSWER_TOKENS = 32
SIZES = {
    "grpo": (4, 8, 2, 1, 16),
    "reward": (1, 2, 4, 8),
    "kto": (2, 4, 8),  # TRL refuses 1, as it estimates the KL term within a batch.
    "distill": (1, 2, 4, 8),
}
"""For each task, the batch sizes at which TRL is tried."""


def turns(role: str, text: str) -> list[dict]:
    return [{"role": role, "content": text}]


def rows_for(task: str, instructions: Path, pairs: Path) -> list[dict]:
    if task in ("grpo", "distill"):
        rows = [
            json.loads(line) for line in instructions.read_text().splitlines() if len(line) < 1000
        ]
        asked = [turns("user", f"{row['instruction']}\n\n{row['context']}".strip()) for row in rows]
        if task == "grpo":
            return [{"prompt": prompt} for prompt in asked[:8]]
        replies = (turns("assistant", row["response"]) for row in rows)
        return [{"messages": a + b} for a, b in zip(asked, replies, strict=True)][:16]
    layouts = Layouts(None, prefer_text=False)
    short = [Row("", row) for row in read_pairs(pairs) if len(json.dumps(row)) < 1500][:16]
    sides = [
        [
            [{k: t[k] for k in ("role", "content")} for t in chat.messages]
            for chat in vars(pair).values()
        ]
        for pair in (layouts.record(row, as_pair=True) for row in short)
    ]
    if task == "reward":
        return [{"chosen": chosen, "rejected": rejected} for chosen, rejected in sides]
    chats = [pair[number % 2] for number, pair in enumerate(sides)]
    return [
        {"prompt": c[:-1], "completion": c[-1:], "label": n % 2 == 0} for n, c in enumerate(chats)
    ]


def unlike_heads(*losses: list[float]) -> str:
    """Only state the mean losses, since each reward model draws its own head at random."""
    return "mean losses {:.2f} and {:.2f}".format(*map(statistics.fmean, losses))


def main(
    instructions: Path,
    pairs: Path,
    only: Annotated[str, typer.Option(help="Some of the tasks, with commas.")] = ",".join(SIZES),
    model: str = MODEL,
    teacher: str = TEACHER,
    rounds: Rounds = 3,
    out: Path = RESULTS,
) -> None:
    """Run each task for two steps, with LoRA."""
    start_imports()
    for task in only.split(","):
        rows = rows_for(task, instructions, pairs)
        more: dict[str, Any] = {"lora": {"r": 16}}
        if task == "distill":
            more["teacher"] = teacher
        if task == "grpo":
            more["grpo"] = {"max_completion_length": ANSWER_TOKENS}
            more["global_batch_size"] = 4
            more["rewards"] = {"own": {"function": "benchmarks/rewards.py:characters"}}
        job = functools.partial(job_of, task, model, **more)
        ours = our_run(job, "completions/mean_length" if task == "grpo" else "loss")
        arguments = (task, model, teacher, ANSWER_TOKENS)
        settings = at_batch_sizes(SIZES[task], "benchmarks.peer_methods", *arguments)
        agrees = {"grpo": like_lengths, "reward": unlike_heads}.get(task, like_losses)
        peers = [Peer("trl", "TRL", settings, agrees)]
        print(f"\n{task}, on {len(rows)} rows", flush=True)
        compare(task, ours, peers, rows, flops=0, rounds=rounds, chosen="", out=out)


if __name__ == "__main__":
    typer.run(main)
