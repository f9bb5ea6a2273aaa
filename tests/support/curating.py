"""Runs `curate` without a model in this process, and makes texts for it."""

import dataclasses
import json
import random
import string
from pathlib import Path

from determined_llm.config.validation import validate_job
from determined_llm.runtime.launch import LocalLaunch
from determined_llm.runtime.local import LocalTrial
from determined_llm.storage import locks
from determined_llm.tasks.curate import run_without_model


@dataclasses.dataclass
class Curated:
    kept: list[dict]
    dropped: list[dict]

    @classmethod
    def of(cls, output):
        return cls(read_rows(output), read_rows(output.with_suffix(".dropped.jsonl")))

    @property
    def reasons(self):
        return {each["row"]: each["reason"] for each in self.dropped}

    @property
    def likes(self):
        return {each["row"]: each["like"] for each in self.dropped}


def read_rows(path):
    with path.open(encoding="utf-8") as stream:
        return [json.loads(line) for line in stream]


def write_rows(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def curate(folder, source, output="clean.jsonl", template=None, **settings):
    """`source` is a list of rows, a path, or the mapping of `input`."""
    if isinstance(source, list):
        source = write_rows(folder / "raw.jsonl", source)
    source = str(source) if isinstance(source, Path) else source
    hparams = {"task": "curate", "input": source, "output": str(folder / output)}
    if template:
        hparams["generation"] = {"prompt_template": template}
    job = validate_job(hparams | {"curate": settings}, {}, 1)
    run = folder / "run"
    run.mkdir(exist_ok=True)
    with locks.job_scope(), LocalTrial(run, LocalLaunch(str(run), {}, {})) as trial:
        run_without_model(job, trial)
    return Curated.of(folder / output)


def prose(seed, count):
    """Return so many made-up words. Texts of two seeds have nothing in common."""
    rng = random.Random(seed)
    return " ".join("".join(rng.choices(string.ascii_lowercase, k=6)) for _ in range(count))


def edited(text, place, word="changed"):
    words = text.split(" ")
    words[place] = word
    return " ".join(words)


def chat(*texts, system=None, **columns):
    turns = [{"role": "system", "content": system}] if system else []
    for index, text in enumerate(texts):
        turns.append({"role": "assistant" if index % 2 else "user", "content": text})
    return {"messages": turns, **columns}
