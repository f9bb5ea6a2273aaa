"""What `choices` saves beside a sequence for each choice, and what a schema costs."""

import csv
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jsonschema
import torch
import transformers
import typer

from determined_llm.config.inference import Generation
from determined_llm.config.model import ModelConfig
from determined_llm.inference.engines import answer_all
from determined_llm.inference.engines.local.scheduler import Scheduler
from determined_llm.inference.requests import Request
from determined_llm.models.loading import ModelSpec
from determined_llm.rendering.records import Chat

_TEXT = {"type": "string", "maxLength": 30}


def record(**fields: Any) -> dict:
    return {
        "type": "object",
        "properties": fields,
        "required": [*fields],
        "additionalProperties": False,
    }


SCHEMAS = [
    record(topic=_TEXT, urgent={"type": "boolean"}),
    record(
        mood={"enum": ["calm", "angry", "happy"]},
        priority={"type": "integer", "minimum": 1, "maximum": 5},
    ),
    record(tags={"type": "array", "items": _TEXT, "minItems": 2, "maxItems": 3}),
    record(customer=record(name=_TEXT, order={"type": "string", "pattern": "^[0-9]{4}$"})),
    record(reply={"anyOf": [_TEXT, {"type": "null"}]}, day={"type": "string", "format": "date"}),
]


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    started = time.perf_counter()
    result = work()
    return time.perf_counter() - started, result


@torch.no_grad()
def one_by_one(model: Any, tokenizer: Any, chat: Chat, choices: list[str]) -> torch.Tensor:
    """Return each choice's share, from one batch that has a whole sequence for each choice."""
    prompt = tokenizer.apply_chat_template(chat.messages, add_generation_prompt=True).input_ids
    replies = [torch.tensor(tokenizer.encode(choice + tokenizer.eos_token)) for choice in choices]
    targets = torch.nn.utils.rnn.pad_sequence(replies, batch_first=True, padding_value=-100)
    ids = torch.cat([torch.tensor([prompt] * len(choices)), targets[:, :-1].clamp(min=0)], 1)
    logits = model(ids, logits_to_keep=targets.shape[1], use_cache=False).logits
    return (
        torch.nn.functional.cross_entropy(logits.mT, targets, reduction="none")
        .sum(1)
        .neg()
        .softmax(0)
    )


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct", rows: int = 200) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tickets = list(csv.DictReader(Path("experiments/routing/train.csv").read_text().splitlines()))
    chats = [
        Chat([{"role": "user", "content": f"Describe this ticket in JSON: {t['text']}"}])
        for t in tickets
    ]
    engine = Scheduler(model, ModelSpec.of(ModelConfig(name=name)), None, memory_share=1.0)

    def answer(count: int, settings: list[Generation]) -> list:
        requests = [Request(n, chats[n], settings[n % len(settings)]) for n in range(count)]
        return answer_all(engine, requests)

    choices = sorted({ticket["category"] for ticket in tickets})[:20]
    ours, answers = timed(lambda: answer(8, [Generation(choices=choices)]))
    theirs, shares = timed(lambda: [one_by_one(model, tokenizer, c, choices) for c in chats[:8]])
    our_shares = torch.tensor([list(each.first.probabilities.values()) for each in answers])
    gap = (our_shares - torch.stack(shares)).abs().max()
    print(
        f"20 choices: {ours:.1f} s against {theirs:.1f} s, {theirs / ours:.1f}x; within {gap:.0e}",
        flush=True,
    )

    held = [Generation(temperature=1, max_new_tokens=48, json_schema=each) for each in SCHEMAS]
    warm_up = [each.model_copy(update={"max_new_tokens": 1}) for each in held]
    answer(len(warm_up), warm_up)  # This compiles the schemas, which is not to be timed.
    seconds, answers = timed(lambda: answer(rows, held))
    finished = [each for each in answers if each.first.finish_reason == "stop"]
    for each in finished:
        jsonschema.validate(json.loads(each.first.text), each.request.settings.json_schema)
    free = [Generation(temperature=1, max_new_tokens=each.completion_tokens) for each in answers]
    free_seconds, free_answers = timed(lambda: answer(rows, free))
    speed = sum(each.completion_tokens for each in answers) / seconds
    free_speed = sum(each.completion_tokens for each in free_answers) / free_seconds
    print(f"{len(finished)} of {rows} answers finished, and all of those are valid.")
    print(f"{speed:.0f} tokens/s with schemas, {free_speed:.0f} without: {speed / free_speed:.0%}")


if __name__ == "__main__":
    typer.run(main)
