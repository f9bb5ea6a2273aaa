"""GRPO, reward models, KTO and distillation: `detllm run` beside TRL, with the same settings."""

import functools
import json
import statistics
from pathlib import Path
from typing import Any

import typer

from benchmarks.compare import Peer, compare, like_losses
from benchmarks.measure import Measured, measure, measure_job
from benchmarks.training import job_of, read_pairs, written
from determined_llm.data.reading.layouts import Layouts
from determined_llm.data.reading.rows import Row
from determined_llm.records.run_folder import RunFolder

MODEL, TEACHER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
ANSWER_TOKENS, LENGTH = 32, "completions/mean_length"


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


def ours(task: str, rows: list[dict], folder: Path) -> tuple[Measured, list[float]]:
    more: dict[str, Any] = {"teacher": TEACHER} if task == "distill" else {}
    if task == "grpo":
        more["grpo"] = {"max_completion_length": ANSWER_TOKENS if len(rows) > 2 else 1}
        more |= {
            "global_batch_size": 4,
            "rewards": {"own": {"function": "benchmarks/rewards.py:characters"}},
        }
    job = job_of(task, MODEL, written(rows, folder), lora={"r": 16}, **more)
    measured, name = measure_job(job, folder / "job"), LENGTH if task == "grpo" else "loss"
    return measured, [row["metrics"][name] for row in RunFolder(folder / "job/run").read_metrics()]


def trl(task: str, rows: list[dict], folder: Path) -> tuple[Measured, list[float]]:
    tokens = ANSWER_TOKENS if len(rows) > 2 else 1
    measured = measure(
        "-m", "benchmarks.peer_methods", task, MODEL, TEACHER, written(rows, folder), tokens
    )
    return measured, json.loads(measured.stdout.splitlines()[-1])


def like_lengths(ours: list[float], theirs: list[float]) -> str:
    means = statistics.fmean(ours), statistics.fmean(theirs)
    if abs(means[0] / means[1] - 1) > 0.1:
        raise SystemExit(f"The answers' mean lengths are {means}, so the work is not the same.")
    return "answers of {:.1f} and {:.1f} tokens".format(*means)


def main(instructions: Path, pairs: Path, only: str = "", repeats: int = 2) -> None:
    for task in [only] if only else ("grpo", "reward", "kto", "distill"):
        rows = rows_for(task, instructions, pairs)
        agrees = {"grpo": like_lengths, "reward": unlike_heads}.get(task, like_losses)
        shortest = min(rows, key=lambda row: len(json.dumps(row)))
        least = [shortest] * (2 if task == "kto" else 1)
        print(f"\n{task}, on {len(rows)} rows", flush=True)
        peer = Peer("TRL", functools.partial(trl, task), agrees)
        compare(functools.partial(ours, task), [peer], least, rows, 0, repeats)


def unlike_heads(*losses: list[float]) -> str:
    """Each draws its own head at random."""
    return "mean losses {:.2f} and {:.2f}".format(*map(statistics.fmean, losses))


if __name__ == "__main__":
    typer.run(main)
