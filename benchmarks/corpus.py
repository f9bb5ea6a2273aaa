"""The time and memory up to the first step, on a million tokens and on a hundred billion."""

import math
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import transformers
import typer

from benchmarks.measure import measure_job
from benchmarks.random_models import TOKENS, save_llama
from determined_llm.config.validation import validate_job
from determined_llm.data.tokens import prepared
from determined_llm.data.tokens.cache import TokenCache
from determined_llm.data.tokens.manifest import MANIFEST_FILE, PREPARED_FORMAT
from determined_llm.data.tokens.origins import Origin
from determined_llm.data.tokens.store import describe_sizes, write_arrow
from determined_llm.models.loading import ModelSpec
from determined_llm.rendering.example import Example
from determined_llm.storage import checksums, files
from determined_llm.training.inputs import encoding_config
from determined_llm.training.methods.language_modeling import LanguageModeling
from determined_llm.training.steps import Steps

BLOCK = 1024
BLOCKS_IN_A_SHARD = 8192  # About what `prepare` makes of 32 MB of text.


def write_store(folder: Path, tokens: float, recipe: dict) -> None:
    """Write a prepared folder of about so many tokens, whose shards are all links to one file."""
    blocks = min(round(tokens / BLOCK), BLOCKS_IN_A_SHARD)
    (folder / "train").mkdir(parents=True)
    rows = np.random.default_rng(0).integers(TOKENS, size=(blocks, BLOCK), dtype=np.int32)
    first = folder / "first.arrow"
    digest = write_arrow(first, ((Origin(n), Example(row, row)) for n, row in enumerate(rows)))
    shards = math.ceil(tokens / BLOCK / blocks - 0.01)
    names = [f"train/{number:032x}-00000.arrow" for number in range(shards)]
    for name in names:
        os.link(first, folder / name)
    checksum = checksums.hash_file(first)
    count = blocks * shards
    entry = {
        "name": "",
        "weight": None,
        "examples": count,
        "account": {"digest": digest, "counts": {}},
    }
    entry["sizes"] = describe_sizes({BLOCK: count}, count * (BLOCK - 1))
    entry["shards"] = [[name, blocks, checksum] for name in names]
    manifest = {"format_version": PREPARED_FORMAT, "recipe": recipe, "splits": {"train": [entry]}}
    files.write_json(folder / MANIFEST_FILE, checksums.seal(manifest))


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        model = str(save_llama(Path(scratch, "model"), "tiny"))
        print("| Tokens | Seconds | Peak memory |\n|---|---|---|")
        for tokens in (1e6, 1e11):
            store = Path(scratch, f"{tokens:.0f}")
            values = {
                "task": "pretrain",
                "model": model,
                "global_batch_size": 8,
                "training": {"max_steps": 1},
            }
            values["data"] = {"train": str(store), "validation": False, "max_length": BLOCK}
            job = validate_job(values, {}, 1)
            config = encoding_config(job, ModelSpec.of(job.base_model))
            write_store(store, tokens, TokenCache(job.dataset, config).recipe_description)
            runs = [measure_job(values, Path(scratch, f"{tokens:.0f}-{n}")) for n in range(2)]
            seconds = min(run.seconds for run in runs)
            peak = max(run.peak_gb for run in runs)
            print(f"| {tokens:,.0f} | {seconds:.1f} | {peak:.3f} GB |", flush=True)
        args = transformers.TrainingArguments(scratch, use_cpu=True)
        for step in (10, 1_000_000):
            started = time.perf_counter()
            sources = prepared.prepare(job.dataset, config).train
            Steps(LanguageModeling.group, sources, 8, args)[step]
            seconds = time.perf_counter() - started
            print(f"Opening it and reading step {step:,} takes {seconds:.2f} s.")


if __name__ == "__main__":
    typer.run(main)
