"""Writes the archive of what a release stored. Run it on that release's commit, and never again.

python -m tests.released.write tests/released/version1.tar.xz
"""

import contextlib
import json
import os
import shutil
import sys
import tarfile
from pathlib import Path

# Stored files name their base model's folder, so it must say nothing of the machine.
WORK = Path("/tmp/detllm-release")
PAIRS = {"task": "dpo", "data": {"train": "pairs.jsonl", "validation": "pairs.jsonl"}}
LORA = {"lora": {"r": 2}}


def zero(stage):
    settings = {"stage": stage} | ({"stage3_param_persistence_threshold": 0} if stage == 3 else {})
    return {"deepspeed": {"zero_optimization": settings}}


# Each one's slots, and what it changes in the plain job.
JOBS = {
    "sft": (1, {}),
    "pretrain": (1, {"task": "pretrain", "data": {"train": "text.txt", "max_length": 24}}),
    "lora": (1, LORA),
    "padded": (1, {"padding": "longest"}),
    "two_ranks": (2, {}),
    "zero2": (2, zero(2)),
    "zero3": (2, zero(3)),
    "dpo": (1, PAIRS),
    "dpo_lora": (1, PAIRS | LORA | {"dpo": {"beta": 0.3, "loss_type": "ipo"}}),
    "dpo_lora_zero2": (2, PAIRS | LORA | zero(2)),
    "prepared": (1, {"data": {"train": "prepared"}}),
    "marked_turns": (1, {"data": {"train": "marked.jsonl", "validation": "valid.jsonl"}}),
}
INFER = ("infer", "--model", "base", "--input", "valid.jsonl", "--max-new-tokens", 6)


def write_inputs():
    from tests.support import tiny

    small = {"hidden_size": 16, "intermediate_size": 32, "head_dim": 4}
    tiny.save_model(WORK / "base", tie_word_embeddings=True, initializer_range=0.1, **small)
    rows = tiny.rows(11)
    tiny.write_jsonl(WORK / "train.jsonl", rows)
    tiny.write_jsonl(WORK / "valid.jsonl", tiny.rows(5, seed=1))
    tiny.write_jsonl(WORK / "pairs.jsonl", tiny.pairs(11))
    (WORK / "text.txt").write_text("\n".join(row["prompt"] for row in tiny.rows(30)))
    chats = [
        [
            {"role": "user", "content": row["prompt"]},
            {"role": "assistant", "content": "broken box", "train": False},
            {"role": "user", "content": "please"},
            {"role": "assistant", "content": row["completion"]},
        ]
        for row in rows
    ]
    tiny.write_jsonl(WORK / "marked.jsonl", [{"messages": chat} for chat in chats])
    plain = {
        "task": "sft",
        "global_batch_size": 5,
        "micro_batch_tokens": 120,
        "model": "base",
        "data": {"train": "train.jsonl", "validation": "valid.jsonl"},
        "training": {"learning_rate": 3e-3, "max_steps": 6, "save_steps": 2},
    }
    for name, (slots, changes) in JOBS.items():
        resources = {"slots_per_trial": slots}
        tiny.write_experiment(WORK / f"{name}.yaml", plain | changes, resources=resources)
    preparing = {"task": "prepare", "model": "base", "data": plain["data"], "output": "prepared"}
    tiny.write_experiment(WORK / "prepare.yaml", preparing)


def pause_after_two_rows():
    """These are the names that the released commits have."""
    from determined_llm.inference import sharding
    from determined_llm.runtime.local import LocalTrial

    sharding._SECONDS_IN_A_ROUND = 0
    LocalTrial.should_pause = lambda _: len(list(WORK.glob("paused.jsonl.parts/rows/*.jsonl"))) > 1


@contextlib.contextmanager
def archiving(archive):
    """Give the block an empty `WORK`, and then pack what the block has stored there."""
    os.environ.update(OMP_NUM_THREADS="1", DETLLM_CACHE=str(WORK / "cache"))
    shutil.rmtree(WORK, ignore_errors=True)
    WORK.mkdir()
    yield
    for folder in ("scratch", "cache"):
        shutil.rmtree(WORK / folder)
    with tarfile.open(archive, "w:xz") as stream:
        stream.add(WORK, ".")
    shutil.rmtree(WORK)


def run(*arguments, **options):
    """Run `detllm` in `WORK`. It is imported late, so that it sees the environment set above."""
    from tests.support.processes import detllm

    return detllm(*arguments, cwd=WORK, **options).ok()


def write_curves_and_paused_runs(names):
    """Run each job to its end for its curves, and once more until it pauses at step 2."""
    from tests.support import tiny

    curves = {}
    for name in names:
        run("run", f"{name}.yaml", "--out", f"scratch/{name}")
        groups = ("training", "validation")
        curves[name] = {group: tiny.metric_rows(WORK / "scratch" / name, group) for group in groups}
        run("run", f"{name}.yaml", "--out", f"runs/{name}", env={"DETLLM_PAUSE_AFTER": "2"})
    (WORK / "curves.json").write_text(json.dumps(curves))


def write_finished_and_paused_answers():
    run(*INFER, "--output", "answers.jsonl")
    one_by_one = ("--output", "paused.jsonl", "--config", "engine.batch_size=1")
    run(*INFER, *one_by_one, before=pause_after_two_rows)


def main(archive):
    with archiving(archive):
        write_inputs()
        run("run", "prepare.yaml", "--out", "scratch/prepare")
        write_curves_and_paused_runs(JOBS)
        write_finished_and_paused_answers()


if __name__ == "__main__":
    main(sys.argv[1])
