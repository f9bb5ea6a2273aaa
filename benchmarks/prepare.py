"""The task `prepare` on two sizes of text, beside the tokenizer's own `encode_batch`."""

import json
import tempfile
import time
from pathlib import Path

import typer
from transformers import AutoTokenizer

from benchmarks.measure import measure_job

_DOCUMENT_CHARACTERS = 4000


def main(
    text: Path, model: str = "openai-community/gpt2", small: int = 50, large: int = 500
) -> None:
    """Sizes are in MB. The text is cut into documents, which repeat to fill them."""
    content = text.read_text(encoding="utf-8")
    starts = range(0, len(content), _DOCUMENT_CHARACTERS)
    documents = [content[start : start + _DOCUMENT_CHARACTERS] for start in starts]
    once_mb = len(content.encode()) / 1e6
    lines = [json.dumps({"text": document}, ensure_ascii=False) + "\n" for document in documents]

    with tempfile.TemporaryDirectory() as scratch:

        def prepare(lines: list[str], copies: int) -> tuple[float, float]:
            data = Path(scratch, "text.jsonl")
            with data.open("w", encoding="utf-8") as stream:
                for _ in range(copies):
                    stream.writelines(lines)
            job = {"task": "prepare", "prepare_for": "pretrain", "model": model}
            job["data"] = {"train": str(data)}
            run = measure_job(job, Path(scratch, f"{len(lines)}x{copies}"))
            return run.seconds, run.peak_gb

        start_up, _ = prepare(lines[:1], 1)
        speeds = []
        for size in (small, large):
            copies = round(size / once_mb)
            seconds, peak = prepare(lines, copies)
            speeds.append(copies * once_mb / (seconds - start_up))
            print(f"{size:4} MB: {seconds - start_up:6.1f} s, {speeds[-1]:.2f} MB/s, {peak:.2f} GB")

    backend = AutoTokenizer.from_pretrained(model).backend_tokenizer
    copies = round(small / once_mb)
    started = time.perf_counter()
    for _ in range(copies):
        backend.encode_batch(documents, add_special_tokens=False)
    plain_speed = copies * once_mb / (time.perf_counter() - started)
    shares = " and ".join(f"{speed / plain_speed:.0%}" for speed in speeds)
    print(f"encode_batch alone: {plain_speed:.2f} MB/s. Preparing runs at {shares} of that.")


if __name__ == "__main__":
    typer.run(main)
