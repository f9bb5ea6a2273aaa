"""What every method owes: an exact resume, and one result on any number of ranks."""

import collections
import functools
import json

import pytest

from determined_llm.config.tasks import TASKS, TRAINING_TASKS
from tests.parallel.test_deepspeed import using
from tests.support import agents, faults, tiny
from tests.support.processes import detllm

# The exceptions, which `Plan.warnings` tells the user of: a router loss, and DPO's losses `aot`,
# `aot_unpaired` and `sft`, are taken over a micro-batch. Dropout and int8 follow it too.
ROWS = {
    "replies": tiny.rows(11),
    "text": [{"text": row["prompt"]} for row in tiny.rows(60)],
    "pairs": tiny.pairs(11),
    "ranked": tiny.pairs(11),
    "labelled": [
        {
            "prompt": row["prompt"],
            "completion": row["chosen" if n % 2 else "rejected"],
            "label": n % 2,
        }
        for n, row in enumerate(tiny.pairs(11))
    ],
    "prompts": tiny.rows(11),
}
FSDP = "training.fsdp=true"
QLORA = ["lora.r=4", "model.quantization=nf4"]
VARIANTS = {
    "full": [],
    "lora": ["lora.r=4"],
    "qlora fsdp": [*QLORA, FSDP],
    "fsdp": [FSDP],
    "sequence": ["parallel.sequence=2"],
    "zero2": using("zero2"),
    "zero3": using("zero3"),
    "zero3 lora": [*using("zero3"), "lora.target_modules=[v_proj]"],
}
# CI takes each method once, and each variant once.
QUICK = [("grpo", "lora")]
SLOW = [
    ("pretrain", "sequence"), ("dpo", "zero3 lora"), ("kto", "zero2"), ("reward", "qlora fsdp"),
    ("distill", "zero3"), ("grpo", "fsdp"), ("sft", "full"),
]  # fmt: skip
CASES = [
    pytest.param(task, variant, marks=[] if case in QUICK else getattr(pytest.mark, kind))
    for task in TRAINING_TASKS
    for variant in VARIANTS
    for case in [(task, variant)]
    for kind in ["slow" if case in SLOW else "long"]
]
CASES += [
    pytest.param("distill on policy", variant, marks=getattr(pytest.mark, kind))
    for variant in VARIANTS
    for kind in ["slow" if variant == "lora" else "long"]
]
ON_POLICY = ["distill={on_policy: true, max_completion_length: 6}", "training.learning_rate=1e-2"]


@pytest.mark.parametrize(("task", "variant"), CASES)
def test_resumes_exactly_and_is_the_same_on_two_ranks(run, tmp_path, wide_model, task, variant):
    task, _, on_policy = task.partition(" ")
    job = job_for(task, tmp_path, wide_model) + (ON_POLICY if on_policy else [])
    run("one", *job, *(word for word in VARIANTS[variant] if "lora" in word or word in QLORA)).ok()
    job += [*VARIANTS[variant], "micro_batch_tokens=150"]
    run("unbroken", *job, slots=2).ok()
    assert run("run", *job, slots=2, fault=(faults.kill_last_rank, 5)).status
    run("run", *job, slots=2).ok()
    assert tiny.resumes(tmp_path / "run")
    tiny.assert_same_run(tmp_path / "run", tmp_path / "unbroken")

    paths = tiny.paths(tmp_path / "run")
    assert (paths["forward"], paths["slots"]) == ("flat", 2)
    assert paths.get("zero_stage") == (int(variant[4]) if "zero" in variant else None)
    assert (paths["wrapper"] == "FSDP2") == ("fsdp" in variant)
    assert paths.get("sequence_slots") == (2 if variant == "sequence" else None)
    if task == "distill" and variant in ("fsdp", "zero3"):
        whole = tiny.paths(tmp_path / "one")["teacher_parameters_held"]
        assert paths["teacher_parameters_held"] < 0.8 * whole
    for name in TASKS[task].metrics.keys() - {"rewards/accuracies"}:  # A tie may round either way.
        for group, key in (("training", name), ("validation", f"eval_{name}")):
            one, two = (
                {step: row.get(key, 0) for step, row in tiny.metric_rows(tmp_path / each, group)}
                for each in ("one", "run")
            )
            assert two == pytest.approx(one, abs=1e-4, rel=1e-4) and any(one.values())
    name, is_loss = next(iter(TASKS[task].metrics.items()))
    values = dict(tiny.curve(tmp_path / "run", "validation", f"eval_{name}"))
    assert (values[0] - values[6]) * (1 if is_loss else -1) > 0.001


@pytest.mark.parametrize(
    "variant",
    [
        pytest.param(variant, marks=pytest.mark.slow if variant == "lora" else pytest.mark.long)
        for variant in VARIANTS
    ],
)
def test_grpo_with_tools_resumes_exactly_and_is_the_same_on_two_ranks(run, tmp_path, variant):
    """Under ZeRO-3 both ranks decode every episode. The calls take a random time."""
    job = agents.job(tmp_path, agents.save_model(tmp_path / "agent"))
    job["data"]["system"] = "Play."
    job["training"]["learning_rate"] = 1e-3
    job["grpo"] |= {"beta": 0.01, "num_iterations": 3}
    job = [f"{key}={json.dumps(value)}" for key, value in job.items()]

    def logging_to(name):
        variables = {"AGENT_LOG": str(tmp_path / name), "AGENT_JITTER": "0.02"}
        return functools.partial(detllm, env=variables)

    on_one = [word for word in VARIANTS[variant] if "lora" in word or word in QLORA]
    run("one", *job, *on_one, launch=logging_to("one.log")).ok()
    job += VARIANTS[variant]
    run("unbroken", *job, slots=2, launch=logging_to("two.log")).ok()
    assert run("run", *job, slots=2, fault=(faults.kill_last_rank, 4)).status
    run("run", *job, slots=2).ok()
    assert tiny.resumes(tmp_path / "run") == [2]  # Step 3 learns from the stored episodes.
    tiny.assert_same_run(tmp_path / "run", tmp_path / "unbroken")

    one, two = ((tmp_path / name).read_text().splitlines() for name in ("one.log", "two.log"))
    assert collections.Counter(one) == collections.Counter(two)  # Each call ran once.
    closed = [event for event in one if event.startswith("close")]
    assert len(closed) == one.count("reset") and len(set(closed)) == 2 * 3 * 4 + 6 * 2
    names = ["rewards/environment", "rewards/long", "turns", "grad_norm"]
    for name in [*names, "tools/call_frequency", "tools/failure_frequency"]:
        one, two = (dict(tiny.curve(tmp_path / each, name=name)) for each in ("one", "run"))
        assert two == pytest.approx(one, abs=1e-4, rel=1e-4) and any(one.values())
    report = (tmp_path / "run/report.html").read_text()
    assert "environment: Below" in report and "call: guess({&#34;number&#34;" in report


def job_for(task, folder, model):
    rows = str(tiny.write_jsonl(folder / "rows.jsonl", ROWS[TASKS[task].rows]))
    data = {"train": rows, "validation": rows, "max_length": 96}
    job = [f"task={task}", f"model={model}", f"data={json.dumps(data)}"]
    job += ["training.learning_rate=1e-3", "training.max_steps=6"]
    if task == "distill":
        job += [f"teacher={tiny.save_model(folder / 'teacher', initializer_range=0.2)}"]
    if task == "grpo":
        (folder / "own.py").write_text(LETTERS)
        job += ["rewards.letters.function=own.py:letters", "training.learning_rate=1e-2"]
        job += [
            "grpo={num_generations: 4, max_completion_length: 6, beta: 0.01, num_iterations: 3}"
        ]
    return job


LETTERS = """
def letters(prompts, completions, **columns):
    return [sum(map(str.isalpha, text)) for text in completions]
"""
