"""Greedy generation: `detllm infer` beside its peers, on the same prompt tokens."""

import concurrent.futures
import functools
import json
import os
import tempfile
import time
from pathlib import Path

import psutil
import requests
import transformers
import typer

from benchmarks import llama_cpp
from benchmarks.compare import ON_GPU, Peer, compare, weight_counts
from benchmarks.measure import Measured, measure
from benchmarks.training import written

NEW_TOKENS = 64


def same_answers(ours: list[str], theirs: list[str]) -> str:
    same = sum(mine == other for mine, other in zip(ours, theirs, strict=True))
    if same < 0.8 * len(ours) and not ON_GPU:  # In bf16, near ties are common.
        raise SystemExit(f"Only {same} answers are the same, so the work is not.")
    return f"{same} of {len(ours)} answers the same"


def with_llama_cpp(program: Path, gguf_file: Path, prompts: list[dict], _: Path) -> tuple:
    started, rows = time.perf_counter(), 16
    room = rows * (max(len(prompt["input_ids"]) for prompt in prompts) + 2 * NEW_TOKENS)
    options = ("-np", rows, "-c", room, "-t", os.cpu_count(), "-fa", "off", "--cache-ram", 0)
    with llama_cpp.serving(program, gguf_file, *options) as (url, server):

        def answer(prompt: dict) -> str:
            body = {
                "prompt": prompt["input_ids"],
                "n_predict": NEW_TOKENS,
                "temperature": 0,
                "top_k": 1,
            }
            return requests.post(f"{url}/completion", json=body, timeout=3600).json()["content"]

        with concurrent.futures.ThreadPoolExecutor(rows) as threads:
            answers = list(threads.map(answer, prompts))
        memory = psutil.Process(server.pid).memory_info().rss / 1e9
    return Measured(time.perf_counter() - started, memory, ""), answers


def main(
    instructions: Path,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    rows: int = 64,
    repeats: int = 2,
    llama_server: Path | None = None,
) -> None:
    tokenizer, prompts = transformers.AutoTokenizer.from_pretrained(model), []
    for row in map(json.loads, instructions.read_text().splitlines()):
        question = "\n\n".join(filter(None, [row["instruction"], row["context"]]))
        turns = [{"role": "user", "content": question}]
        ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        if len(ids) <= 512 and len(prompts) < rows:
            prompts.append({"input_ids": ids})

    def ours(prompts: list[dict], folder: Path) -> tuple[Measured, list[str]]:
        files = ("--input", written(prompts, folder), "--output", folder / "out.jsonl")
        measured = measure(
            "-m",
            "determined_llm",
            "infer",
            "--model",
            model,
            *files,
            "--max-new-tokens",
            NEW_TOKENS if len(prompts) > 1 else 1,
        )
        lines = (folder / "out.jsonl").read_text().split("\n")[:-1]
        return measured, [json.loads(line)["completion"] for line in lines]

    def peer(method: str, prompts: list[dict], folder: Path) -> tuple[Measured, list[str]]:
        most = NEW_TOKENS if len(prompts) > 1 else 1
        measured = measure(
            "-m", "benchmarks.peer_generators", model, written(prompts, folder), most, method
        )
        return measured, json.loads(measured.stdout.splitlines()[-1])

    methods = {
        "generate, file order": "plain",
        "generate, sorted": "sorted",
        "generate_batch": "generate_batch",
    }
    peers = [
        Peer(name, functools.partial(peer, method), same_answers)
        for name, method in methods.items()
    ]
    body, head = weight_counts(transformers.AutoConfig.from_pretrained(model))
    tokens = sum(len(prompt["input_ids"]) for prompt in prompts)
    print(f"{tokens} prompt tokens")
    with tempfile.TemporaryDirectory() as scratch:
        if llama_server:
            weights = transformers.AutoModelForCausalLM.from_pretrained(model)
            gguf_file = llama_cpp.write_gguf(weights, tokenizer, Path(scratch, "model.gguf"))
            run = functools.partial(with_llama_cpp, llama_server, gguf_file)
            peers.append(Peer("llama.cpp", run, same_answers, once=True))
        flops = 2 * (body * tokens + (body + head) * NEW_TOKENS * len(prompts))
        compare(
            ours, peers, [min(prompts, key=lambda p: len(p["input_ids"]))], prompts, flops, repeats
        )


if __name__ == "__main__":
    typer.run(main)
