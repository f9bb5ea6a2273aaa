"""Reasoning comes back apart from the answer, and the template's settings reach inference."""

import json

import pytest
import torch

from determined_llm.config.inference import Generation
from determined_llm.inference.engines.local.scheduler import Scheduler
from determined_llm.inference.requests import Request
from determined_llm.rendering.records import Chat
from determined_llm.utils.errors import UserError
from tests.inference.schedulers import scheduler
from tests.inference.test_local_engine import answered
from tests.support import tiny
from tests.support.data import published_tokenizer
from tests.support.processes import detllm

FRUIT = {"lemon?": "sour", "fig?": "sweet", "olive?": "bitter"}


def scripted(family, reply, text="ask", **settings):
    """Answers one row with a real engine, whose choice of tokens is dictated."""
    tokenizer = published_tokenizer(family)
    model = tiny.model(vocab_size=len(tokenizer)).eval()
    model.config.max_position_embeddings = 1024
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    engine, script = scheduler(model, tokenizer, 1), iter(tokenizer(reply)["input_ids"])
    model.lm_head.register_forward_hook(
        lambda _, __, logits: torch.zeros_like(logits).index_fill(-1, torch.tensor(next(script)), 1)
    )
    request = Request(0, Chat([{"role": "user", "content": text}]), Generation(**settings))
    return answered(engine, [request])[0]


@pytest.mark.parametrize(
    ("family", "reply"),
    [
        ("qwen3", "<think>\nwhy\nso\n</think>\n\nblue<|im_end|>"),
        ("glm4_7", "why\nso</think>blue<|user|>"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>why\nso<|end|>"
            "<|start|>assistant<|channel|>final<|message|>blue<|return|>",
        ),
        ("qwen3_5_think", "why\nso\n</think>\n\nblue\nand"),
    ],
)
def test_the_engine_splits_a_reply_and_stops_at_its_end(family, reply):
    answer = scripted(family, reply + " more", stop=["\n"])
    assert (answer.first.reasoning, answer.first.text, answer.first.finish_reason) == (
        "why\nso",
        "blue",
        "stop",
    )


def test_generation_settings_change_the_prompt_or_fail_the_job():
    def prompt_tokens(**settings):
        return scripted("qwen3", "a<|im_end|>", "<|im_end|>", **settings).prompt_tokens

    usual = prompt_tokens()
    assert prompt_tokens(special_tokens="parse") == usual - len("<|im_end|>") + 1
    empty_block = ["<think>", *"\n\n", "</think>", *"\n\n"]
    assert prompt_tokens(template_arguments={"enable_thinking": False}) == usual + len(empty_block)
    with pytest.raises(UserError, match=r"generation\.template_arguments\.speed"):
        prompt_tokens(template_arguments={"speed": 1})


def train(tmp_path, family, rows, data):
    tokenizer = published_tokenizer(family)
    model = tiny.model(vocab_size=len(tokenizer), hidden_size=64, head_dim=16)
    model.config.max_position_embeddings = 512
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "base")
    tiny.write_jsonl(tmp_path / "fruit.jsonl", rows)
    job = {
        "task": "sft",
        "model": "base",
        "data": {"train": "fruit.jsonl", "validation": "fruit.jsonl"} | data,
        "evaluation": {"metrics": "exact_match"},
        "generation": {"max_new_tokens": 48},
        "training": {"learning_rate": 1e-2, "max_steps": 150, "save_steps": 150, "eval_steps": 150},
    }
    tiny.write_experiment(tmp_path / "job.yaml", job)
    detllm("run", "job.yaml", "--out", "run", cwd=tmp_path).ok()
    return tiny.metric_rows(tmp_path / "run", "validation")[-1][1]


@pytest.mark.parametrize(
    ("family", "reasoning", "arguments"),
    [
        ("qwen3", "hm", {}),
        pytest.param("qwen3", None, {"enable_thinking": False}, marks=pytest.mark.slow),
        pytest.param("gptoss", None, {}, marks=pytest.mark.slow),
    ],
)
def test_answers_learned_by_heart_score_one(tmp_path, family, reasoning, arguments):
    opening = f"<think>{reasoning}</think>" if reasoning else ""
    rows = [{"question": fruit, "answer": opening + taste} for fruit, taste in FRUIT.items()]
    metrics = train(tmp_path, family, rows, {"template_arguments": arguments})
    assert (metrics["eval_exact_match"], metrics["eval_errors"]) == (1, 0)

    files = ("--input", "fruit.jsonl", "--output", "out.jsonl")
    detllm("infer", "--model", "run", *files, cwd=tmp_path).ok()
    answers = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [row["completion"] for row in answers] == list(FRUIT.values())
    assert [row.get("reasoning") for row in answers] == [reasoning] * 3
    if arguments:  # The empty reasoning block came with the prompt.
        assert answers[0]["completion_tokens"] == len("sour") + 1
    if reasoning:
        short = (
            "--data",
            "fruit.jsonl",
            "--metric",
            "exact_match",
            "--max-new-tokens",
            4,
            "--json",
        )
        cut = detllm("evaluate", "--model", "run", *short, cwd=tmp_path).ok()
        assert json.loads(cut.stdout)["errors"] == 3 and "max_new_tokens" in cut.stderr


def fail_the_first_row():
    original = Scheduler._open

    def row(self, request):
        if request.number == 0:
            raise UserError("no room")
        return original(self, request)

    Scheduler._open = row


def test_training_counts_failed_generations_and_prints_samples_safely(tmp_path, model_dir):
    rows = [{"prompt": f"hi \x1b[2J {n}", "completion": "lamp"} for n in range(2)]
    data = {"validation": str(tiny.write_jsonl(tmp_path / "odd.jsonl", rows))}
    scoring = {"evaluation": {"metrics": "exact_match"}, "generation": {"max_new_tokens": 2}}
    job = tiny.job(tmp_path, model_dir, data=data, training={"max_steps": 1}, samples=2, **scoring)
    file = tiny.write_experiment(tmp_path / "job.yaml", job)
    shown = detllm("run", file, "--out", tmp_path / "run", before=fail_the_first_row).ok().stdout
    assert tiny.metric_rows(tmp_path / "run", "validation")[-1][1]["eval_errors"] == 1
    assert "(1 failed)" in shown and "\x1b[2J" not in shown and "\\x1b[2J" in shown
