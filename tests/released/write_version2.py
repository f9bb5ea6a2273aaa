"""Writes the archive of what commit 0eef39b stored. Run it on that commit, and never again.

Copy it there together with write.py, whose helpers it uses.

python -m tests.released.write_version2 tests/released/version2.tar.xz
"""

import sys

from tests.released.write import (
    LORA,
    WORK,
    archiving,
    run,
    write_curves_and_paused_runs,
    write_finished_and_paused_answers,
    zero,
)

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
    with archiving(archive):
        write_inputs()
        for name in ("prepare_prepared", "prepare_shards"):
            run("run", f"{name}.yaml", "--out", f"scratch/{name}")
        write_curves_and_paused_runs(JOBS)
        for name in FINISHED:
            run("run", f"{name}.yaml", "--out", f"finished/{name}")
        run("export", "finished/private", "--to", "exported")
        (WORK / "printed_scores.json").write_text(run(*EVALUATE, "--output", "scores").stdout)
        write_finished_and_paused_answers()


if __name__ == "__main__":
    main(sys.argv[1])
