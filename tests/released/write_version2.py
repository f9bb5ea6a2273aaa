"""Writes the archive of what commit 0eef39b stored. Run it on that commit, and never again.

python -m tests.released.write_version2 tests/released/version2.tar.xz
"""

import json
import os
import shutil
import sys
import tarfile

from tests.released.write import INFER, LORA, WORK, pause_after_two_rows, zero

TRAINING = {"learning_rate": 3e-3, "max_steps": 6, "save_steps": 2}
PAIRS = {"data": {"train": "pairs.jsonl"}}
GRPO = {
    "task": "grpo",
    "data": {"train": "train.jsonl"},
    "grpo": {"num_generations": 4, "max_completion_length": 6},
    "rewards": {"letters": {"function": "rewards.py:letters"}},
}
# Each one's slots, and what it changes in the plain job. Their rows stay the same today.
SAME_ROWS = {
    "sft": (1, {}),
    "pretrain": (1, {"task": "pretrain", "data": {"train": "text.txt", "max_length": 24}}),
    "lora": (1, LORA),
    "dpo": (1, {"task": "dpo"} | PAIRS | LORA),
    "orpo": (1, {"task": "dpo", "dpo": {"loss_type": "orpo"}} | PAIRS),
    "kto": (1, {"task": "kto", "data": {"train": "labelled.jsonl"}}),
    "reward": (1, {"task": "reward"} | PAIRS),
    "distill": (1, {"task": "distill", "teacher": "teacher"}),
    "grpo": (1, GRPO),
    "zero2": (2, zero(2)),
    "fsdp": (2, {"training": TRAINING | {"fsdp": True}}),
    "prepared": (1, {"data": {"train": "prepared"}}),
    "shards": (1, {"data": {"train": "shards"}}),
    "overlong": (1, {"data": {"train": "train.jsonl", "max_length": 36}}),
    "quotes": (1, {"data": {"train": "quotes.csv"}}),
}
# That commit split or read the rows of these wrongly.
OTHER_ROWS = {
    "shared_prompts": (
        1,
        {"task": "reward", "data": {"train": "shared.jsonl"}, "early_stopping": {"patience": 5}},
    ),
    "indented": (1, {"task": "dpo", "data": {"train": "indented.jsonl"}}),
    "folder": (1, {"data": {"train": "splits"}}),
}
JOBS = SAME_ROWS | OTHER_ROWS
# These ran to their end.
FINISHED = {
    "private": {"data": {"train": "private.jsonl"}},
    "labels": {"data": {"train": "labels.jsonl"}},
    "on_top": {"model": "finished/labels", "data": {"train": "valid.jsonl"}} | LORA,
}
EVALUATE = ("evaluate", "--model", "base", "--data", "valid.jsonl", "--metric", "token_f1")
EVALUATE += ("--max-new-tokens", 6, "--json")


def write_rows():
    from tests.support import tiny

    rows, pairs = tiny.rows(40), tiny.pairs(40)
    written = {
        "train": rows,
        "valid": tiny.rows(5, seed=1),
        "pairs": pairs,
        "labelled": [row | {"label": number % 2 == 0} for number, row in enumerate(rows)],
        "shared": [pair | {"prompt": f"order {n % 20}"} for n, pair in enumerate(tiny.pairs(60))],
        "indented": [pair | {"chosen": f"    {pair['chosen']}\n"} for pair in pairs],
        "private": [
            row | {"completion": f"account {7000 + number}" if number % 4 == 0 else "please"}
            for number, row in enumerate(rows)
        ],
        "labels": [row | {"completion": tiny.WORDS[n % 3]} for n, row in enumerate(rows)],
        "splits/train": rows[:24],
        "splits/validation": rows[24:32],
        "splits/test": rows[32:],
    }
    (WORK / "splits").mkdir()
    for name, records in written.items():
        tiny.write_jsonl(WORK / f"{name}.jsonl", records)
    (WORK / "text.txt").write_text("\n".join(row["prompt"] for row in rows))
    lines = [f"{row['prompt']},{row['completion']}" for row in rows]
    lines[3], lines[6] = lines[3].replace(",", ',"'), lines[6] + '"'
    (WORK / "quotes.csv").write_text("\n".join(["prompt,completion", *lines]) + "\n")


def write_inputs():
    from tests.support import tiny

    small = {"hidden_size": 16, "intermediate_size": 32, "head_dim": 4}
    tiny.save_model(WORK / "base", tie_word_embeddings=True, initializer_range=0.1, **small)
    tiny.save_model(WORK / "teacher", tie_word_embeddings=True, initializer_range=0.3, **small)
    write_rows()
    (WORK / "rewards.py").write_text(
        "def letters(completions):\n    return [len(set(text)) for text in completions]\n"
    )
    plain = {
        "task": "sft",
        "global_batch_size": 5,
        "micro_batch_tokens": 120,
        "model": "base",
        "data": {"train": "train.jsonl"},
        "training": TRAINING,
    }
    for name, (slots, changes) in JOBS.items():
        sections = {"resources": {"slots_per_trial": slots}}
        tiny.write_experiment(WORK / f"{name}.yaml", plain | changes, **sections)
    for name, changes in FINISHED.items():
        once = {"training": TRAINING | {"max_steps": 2}}
        tiny.write_experiment(WORK / f"{name}.yaml", plain | changes | once)
    for name, data in {"prepared": {}, "shards": {"shard_mb": 0.003}}.items():
        job = {"task": "prepare", "model": "base", "data": plain["data"] | data, "output": name}
        tiny.write_experiment(WORK / f"prepare_{name}.yaml", job)


def main(archive):
    os.environ.update(OMP_NUM_THREADS="1", DETLLM_CACHE=str(WORK / "cache"))
    from tests.support import tiny
    from tests.support.processes import detllm

    shutil.rmtree(WORK, ignore_errors=True)
    WORK.mkdir()
    write_inputs()
    for name in ("prepare_prepared", "prepare_shards"):
        detllm("run", f"{name}.yaml", "--out", f"scratch/{name}", cwd=WORK).ok()
    curves = {}
    for name in JOBS:
        detllm("run", f"{name}.yaml", "--out", f"scratch/{name}", cwd=WORK).ok()
        groups = ("training", "validation")
        curves[name] = {group: tiny.metric_rows(WORK / "scratch" / name, group) for group in groups}
        pause = {"DETLLM_PAUSE_AFTER": "2"}
        detllm("run", f"{name}.yaml", "--out", f"runs/{name}", cwd=WORK, env=pause).ok()
    (WORK / "curves.json").write_text(json.dumps(curves))
    for name in FINISHED:
        detllm("run", f"{name}.yaml", "--out", f"finished/{name}", cwd=WORK).ok()
    detllm("export", "finished/private", "--to", "exported", cwd=WORK).ok()
    scores = detllm(*EVALUATE, "--output", "scores", cwd=WORK).ok().stdout
    (WORK / "printed_scores.json").write_text(scores)
    detllm(*INFER, "--output", "answers.jsonl", cwd=WORK).ok()
    one_by_one = ("--output", "paused.jsonl", "--config", "engine.batch_size=1")
    detllm(*INFER, *one_by_one, cwd=WORK, before=pause_after_two_rows).ok()
    for folder in ("scratch", "cache"):
        shutil.rmtree(WORK / folder)
    with tarfile.open(archive, "w:xz") as stream:
        stream.add(WORK, ".")
    shutil.rmtree(WORK)


if __name__ == "__main__":
    main(sys.argv[1])
