"""What every method owes: an exact resume, and one result on any number of ranks."""

import json

import pytest

from determined_llm.config.job import TRAINING_TASKS
from determined_llm.config.tasks import TASKS
from tests.parallel.test_deepspeed import using
from tests.support import tiny

# The exceptions, which `Plan.warnings` tells the user of: a router loss, and DPO's losses `aot`,
# `aot_unpaired` and `sft`, are taken over a micro-batch. Dropout and int8 follow it too.
ROWS = {
    "replies": tiny.rows(11),
    "text": [{"text": row["prompt"]} for row in tiny.rows(60)],
    "pairs": tiny.pairs(11),
}
VARIANTS = {
    "full": [],
    "lora": ["lora.r=4"],
    "zero2": using("zero2"),
    "zero3": using("zero3"),
    "zero3 lora": [*using("zero3"), "lora.target_modules=[v_proj]"],
}
QUICK = [("dpo", "lora")]
CASES = [
    (task, variant)
    for task in TRAINING_TASKS
    for variant in VARIANTS
    if TASKS[task].has_reference or variant == "full"  # Only a reference has its own ZeRO code.
]


@pytest.mark.parametrize("case", tiny.slow_except(QUICK, CASES), ids=" ".join)
def test_resumes_exactly_and_is_the_same_on_two_ranks(
    resumes_exactly, run, tmp_path, wide_model, case
):
    task, variant = case
    rows = str(tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS[TASKS[task].rows]))
    data = {"train": rows, "validation": rows, "max_length": 96}
    job = [f"task={task}", f"model={wide_model}", f"data={json.dumps(data)}"]
    job += ["training.learning_rate=1e-3", "training.max_steps=6"]
    run("one", *job, *(word for word in VARIANTS[variant] if "lora" in word)).ok()
    paths = resumes_exactly(*job, *VARIANTS[variant], "micro_batch_tokens=150", slots=2)
    assert (paths["forward"], paths["slots"]) == ("flat", 2)
    assert paths.get("zero_stage") == (int(variant[4]) if "zero" in variant else None)
    for name in TASKS[task].metrics.keys() - {"rewards/accuracies"}:  # A tie may round either way.
        for curve in (("training", name), ("validation", f"eval_{name}")):
            one, two = (dict(tiny.curve(tmp_path / each, *curve)) for each in ("one", "run"))
            assert two == pytest.approx(one, abs=1e-4, rel=1e-4)
    losses = dict(tiny.curve(tmp_path / "run", "validation", "eval_loss"))
    assert losses[6] < losses[0] - 0.001
