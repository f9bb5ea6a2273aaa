"""Greedy generation: `detllm infer` beside its peers, on the same prompt tokens."""

import concurrent.futures
import functools
import json
import os
import re
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import requests
import transformers
import typer

from benchmarks import llama_cpp
from benchmarks.compare import (
    ON_GPU,
    RESULTS,
    Chosen,
    Disagreement,
    Peer,
    Rounds,
    compare,
    like_lengths,
    start_imports,
    weight_counts,
)
from benchmarks.measure import WORK_LIMIT, Measured, TooSlow, measure_work
from benchmarks.training import MODEL, at_batch_sizes, peer_run, written

NEW_TOKENS = 64
# The number of rows that llama.cpp answers at once, and whether it uses its flash attention.
_LLAMA_CPP_SETTINGS = ((16, "off"), (16, "on"), (64, "off"), (64, "on"))


def _count_same(ours: list[str], theirs: list[str]) -> int:
    return sum(mine == other for mine, other in zip(ours, theirs, strict=True))


def same_answers(ours: list[str], theirs: list[str]) -> str:
    """Compare the texts, for a peer that has the same weights."""
    same = _count_same(ours, theirs)
    text = f"{same} of {len(ours)} answers the same"
    if same < 0.8 * len(ours) and not ON_GPU:  # In bf16, near ties are common.
        raise Disagreement(f"only {text}")
    return text


def like_answers(tokenizer: Any, ours: list[str], theirs: list[str]) -> str:
    """Compare the lengths, for a peer whose rounded weights change some answers."""
    lengths = [list(map(len, tokenizer(texts)["input_ids"])) for texts in (ours, theirs)]
    return f"{like_lengths(*lengths)}, {_count_same(ours, theirs)} of {len(ours)} the same"


def with_detllm(model: str, prompts: list[dict], folder: Path) -> tuple[Measured, list[str]]:
    """Answer the prompts with `detllm infer`."""
    output = folder / "out.jsonl"
    files = ("--input", written(prompts, folder), "--output", output)
    flags = ("--model", model, *files, "--max-new-tokens", NEW_TOKENS)
    measured = measure_work("-m", "determined_llm", "infer", *flags)
    lines = output.read_text().split("\n")[:-1]
    return measured, [json.loads(line)["completion"] for line in lines]


def with_llama_cpp(
    program: Path, gguf_file: Path, rows: int, flash: str, prompts: list[dict], _: Path
) -> tuple[Measured, list[str]]:
    """Answer the prompts with `llama-server`, `rows` at a time. Its loading is not work."""
    room = rows * (max(len(prompt["input_ids"]) for prompt in prompts) + 2 * NEW_TOKENS)
    options: list[Any] = ["-np", rows, "-c", room, "-fa", flash, "--cache-ram", 0]
    options += ["-t", len(os.sched_getaffinity(0))]
    cache_type = "f32" if gguf_file.stem == "f32" else "f16"
    launched = time.perf_counter()
    with (
        concurrent.futures.ThreadPoolExecutor(rows) as threads,
        llama_cpp.serving(program, gguf_file, *options, cache_type=cache_type) as (url, server),
    ):

        def answer(prompt: dict) -> str:
            greedy = {"n_predict": NEW_TOKENS, "temperature": 0, "top_k": 1}
            body = {"prompt": prompt["input_ids"]} | greedy
            return requests.post(f"{url}/completion", json=body, timeout=3600).json()["content"]

        started = time.perf_counter()
        try:
            answers = list(threads.map(answer, prompts, timeout=WORK_LIMIT.get()))
        except TimeoutError:
            raise TooSlow from None
        ended = time.perf_counter()
        memory = psutil.Process(server.pid).memory_info().rss / 1e9
    return Measured(ended - launched, memory, "", ended - started), answers


def _refuse_slow_build(program: Path, gguf_file: Path) -> None:
    """Print the instructions that llama.cpp uses, and exit if AVX2 is here but unused."""
    with llama_cpp.serving(program, gguf_file, "--verbose"):
        log = gguf_file.with_suffix(".log").read_text(errors="replace")
    used = "".join(re.findall(r"system_info: .*", log)[:1])
    print(f"llama.cpp's {used}")
    cpuinfo = Path("/proc/cpuinfo")
    has_avx2 = cpuinfo.exists() and "avx2" in cpuinfo.read_text()
    if has_avx2 and "AVX2 = 1" not in used:
        raise SystemExit(
            f"{program} does not report AVX2, without which it is no fair peer. Name a build for "
            "this processor."
        )


def _llama_cpp_peers(program: Path, model: str, tokenizer: Any, folder: Path) -> list[Peer]:
    """Write the model in fp32 and in q8_0, with the `llama-quantize` that lies beside `program`."""
    weights = transformers.AutoModelForCausalLM.from_pretrained(model)
    exact = llama_cpp.write_gguf(weights, tokenizer, folder / "f32.gguf")
    rounded = folder / "q8_0.gguf"
    command = [program.with_name("llama-quantize"), exact, rounded, "q8_0"]
    subprocess.run(command, check=True, capture_output=True)
    _refuse_slow_build(program, rounded)

    def settings(file: Path) -> dict[str, Any]:
        return {
            f"{rows} at a time, flash attention {flash}": functools.partial(
                with_llama_cpp, program, file, rows, flash
            )
            for rows, flash in _LLAMA_CPP_SETTINGS
        }

    agrees = functools.partial(like_answers, tokenizer)
    return [
        Peer("q8_0", "llama.cpp in q8_0", settings(rounded), agrees),
        Peer("f32", "llama.cpp in fp32", settings(exact), same_answers),
    ]


def _read_prompts(instructions: Path, tokenizer: Any, rows: int) -> list[dict]:
    prompts = []
    for row in map(json.loads, instructions.read_text().splitlines()):
        question = "\n\n".join(filter(None, [row["instruction"], row["context"]]))
        turns = [{"role": "user", "content": question}]
        ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        if len(ids) <= 512:
            prompts.append({"input_ids": ids})
    return prompts[:rows]


def main(
    instructions: Path,
    model: str = MODEL,
    rows: int = 64,
    rounds: Rounds = 3,
    chosen: Chosen = "",
    out: Path = RESULTS,
    llama_server: Path | None = None,
) -> None:
    """Peers: sorted, plain, generate_batch, and with --llama-server also q8_0 and f32."""
    start_imports()
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    prompts = _read_prompts(instructions, tokenizer, rows)
    generator = ("benchmarks.peer_generators", model, NEW_TOKENS)
    in_order = at_batch_sizes((16, 32, 8), *generator, "sorted")
    as_given = at_batch_sizes((8,), *generator, "plain")
    continuous = {"": peer_run(*generator, "generate_batch")}
    peers = [
        Peer("sorted", "`generate`, sorted", in_order, same_answers),
        Peer("plain", "`generate`, file order", as_given, same_answers),
        Peer("generate_batch", "`generate_batch`", continuous, same_answers),
    ]
    body, head = weight_counts(transformers.AutoConfig.from_pretrained(model))
    tokens = sum(len(prompt["input_ids"]) for prompt in prompts)
    flops = 2 * (body * tokens + (body + head) * NEW_TOKENS * len(prompts))
    print(f"{len(prompts)} prompts, with {tokens} tokens")
    with tempfile.TemporaryDirectory() as scratch:
        if llama_server:
            peers += _llama_cpp_peers(llama_server, model, tokenizer, Path(scratch))
        ours = functools.partial(with_detllm, model)
        compare(
            "generation", ours, peers, prompts, flops=flops, rounds=rounds, chosen=chosen, out=out
        )


if __name__ == "__main__":
    typer.run(main)
