"""docs/combinations.md, which is found by asking the validation about each pair."""

import functools
from typing import Any

from determined_llm.config.job import TRAINING_TASKS
from determined_llm.config.tasks import TASKS
from determined_llm.config.trees import merged
from determined_llm.config.validation import examine_job

Choices = dict[str, dict[str, Any]]
_JOB = {"task": "sft", "model": {"name": "model"}, "data": {"train": "rows.jsonl"}}
_NEEDED = {"teacher": "teacher", "rewards": {"right": {"metric": "exact_match"}}}
_METHODS: Choices = {
    f"`{task}`": {"task": task} | {k: v for k, v in _NEEDED.items() if k in TASKS[task].required}
    for task in TRAINING_TASKS
}
_METHODS["ORPO and SimPO"] = {"task": "dpo", "dpo": {"loss_type": "orpo"}}
_METHODS["`grpo` with `beta`"] = _METHODS["`grpo`"] | {"grpo": {"beta": 0.1}}
_PARALLELISMS: Choices = {
    "DDP": {},
    "FSDP2": {"training": {"fsdp": True}},
    "Sequence": {"parallel": {"sequence": 2}},
    "Expert": {"training": {"fsdp": True}, "parallel": {"expert": 2}},
    "ZeRO-2": {"deepspeed": {"zero_optimization": {"stage": 2}}},
    "ZeRO-3": {"deepspeed": {"zero_optimization": {"stage": 3}}},
    "Tensor": {"deepspeed": {"tensor_parallel": {"autotp_size": 2}}},
}
_WEIGHTS: Choices = {
    "Full": {},
    "LoRA": {"lora": True},
    "QLoRA, 4 bits": {"lora": True, "model": {"quantization": "nf4"}},
    "QLoRA, 8 bits": {"lora": True, "model": {"quantization": "int8"}},
    "fp8": {"fp8": True},
}
_OTHERS: Choices = {
    **{
        f"`{name}`": {"training": {"optim": name}}
        for name in ("muon", "adafactor", "adamw_8bit", "lion_32bit", "onebit_adam")
    },
    "`torch_compile`": {"training": {"torch_compile": True}},
    "`mlp_tile_tokens`": {"mlp_tile_tokens": 1024},
}
_INTRODUCTION = """# What combines

To see whether a method works with a kind of parallelism or quantization, find their cell.
`detllm check` refuses each "no" with its reason. `make docs` writes this page by asking the same
validation about each pair. [What has run where](status.md) says how far they have been tried."""


def _cell(*changes: dict[str, Any]) -> str:
    _, problems = examine_job(functools.reduce(merged, changes, _JOB), {}, slots=2)
    # Whether an extra is installed here says nothing about the pair.
    return "**no**" if any("pip install" not in problem for problem in problems) else "yes"


def _table(rows: Choices, columns: Choices) -> str:
    lines = [["", *columns], ["---"] * (len(columns) + 1)]
    lines += [
        [name, *(_cell(row, each) for each in columns.values())] for name, row in rows.items()
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def combinations() -> str:
    tables = {
        "Methods and parallelism": _table(_METHODS, _PARALLELISMS),
        "Methods and weights": _table(_METHODS, _WEIGHTS),
        "Weights, optimizers and parallelism": _table(_WEIGHTS | _OTHERS, _PARALLELISMS),
    }
    return "\n\n".join([_INTRODUCTION, *(f"## {k}\n\n{v}" for k, v in tables.items())]) + "\n"
