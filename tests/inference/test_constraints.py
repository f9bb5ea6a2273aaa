"""Choices, log-probabilities and schemas, against plain passes and a plain validator."""

import csv
import json

import jsonschema
import pytest
import torch

from determined_llm.config.inference import Generation
from determined_llm.inference.requests import Request
from determined_llm.rendering.records import Chat
from tests.inference.schedulers import scheduler
from tests.inference.test_local_engine import answered, family
from tests.support import tiny
from tests.support.processes import detllm
from tests.tasks.test_infer import read

CHOICES = ["refund", "refund please", "late", "my lamp is broken", "é"]
SCHEMAS = [
    {"enum": ["yes", "no", 3]},
    {"type": "integer", "minimum": -20, "maximum": 500},
    {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 3},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {
        "type": "object",
        "properties": {
            "item": {"type": "string", "maxLength": 4},
            "more": {"$ref": "#/$defs/more"},
        },
        "required": ["item", "more"],
        "additionalProperties": False,
        "$defs": {"more": {"anyOf": [{"type": "null"}, {"const": {"a": [1]}}]}},
    },
]


def chat(number):
    return Chat([{"role": "user", "content": tiny.rows(number + 1)[number]["prompt"]}])


@torch.no_grad()
def log_probability(model, prompt, reply):
    scores = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1].log_softmax(1)
    return scores[range(len(reply)), reply].sum()


def prompt_of(tokenizer, request):
    return tokenizer.apply_chat_template(
        request.prompt.messages, add_generation_prompt=True
    ).input_ids


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss", "qwen3_5_text", "lfm2"])
def test_choices_have_their_shares_of_a_plain_pass_and_take_one_pass(tokenizer, name):
    model, passes = family(name, initializer_range=0.05), []
    engine, settings = (
        scheduler(model, tokenizer, 8),
        Generation(choices=CHOICES, logprobs=True),
    )
    answered(engine, [Request(0, chat(9), settings)])
    with model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1)):
        answers = answered(engine, [Request(n, chat(n), settings) for n in range(3)])
    assert len(passes) == 1
    for answer in answers:
        replies = [tokenizer.encode(f"{choice}<|im_end|>") for choice in CHOICES]
        prompt = prompt_of(tokenizer, answer.request)
        scores = torch.stack([log_probability(model, prompt, reply) for reply in replies])
        assert answer.first.text == CHOICES[scores.argmax()]
        assert answer.first.logprob == pytest.approx(scores.max().item(), abs=1e-4)
        found = torch.tensor(list(answer.first.probabilities.values())).log()
        torch.testing.assert_close(found, scores.log_softmax(0), atol=1e-4, rtol=1e-5)


def test_the_logprob_of_each_sample_is_the_models_own(tokenizer):
    model = family("llama")
    settings = Generation(temperature=0.7, top_k=50, n=3, logprobs=True, max_new_tokens=6)
    (answer,) = answered(scheduler(model, tokenizer, 8), [Request(0, chat(0), settings)])
    assert len({sample.text for sample in answer.samples}) == 3
    for sample in answer.samples:
        expected = log_probability(model, prompt_of(tokenizer, answer.request), sample.tokens)
        assert sample.logprob == pytest.approx(expected.item(), abs=1e-4)


def test_every_finished_answer_follows_its_schema(tokenizer):
    engine = scheduler(family("llama"), tokenizer, 64)
    settings = [Generation(temperature=1, max_new_tokens=120, json_schema=each) for each in SCHEMAS]
    answers = answered(engine, [Request(n, chat(n % 9), settings[n % 5]) for n in range(200)])
    finished = [answer for answer in answers if answer.first.finish_reason == "stop"]
    for answer in finished:
        jsonschema.validate(json.loads(answer.first.text), answer.request.settings.json_schema)
    assert len(finished) > 180 and len({answer.first.text for answer in finished}) > 80


def test_batch_requests_and_a_csv_get_them_too(tmp_path, model_dir):
    wanted = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMAS[0]}}
    body = {"messages": chat(0).messages, "n": 2, "temperature": 1, "logprobs": True}
    rows = [
        {"custom_id": "a", "body": body | {"response_format": wanted}},
        {"custom_id": "b", "body": body | {"top_logprobs": 3}},
    ]
    infer = ("infer", "--model", model_dir, "--input")
    detllm(
        *infer, tiny.write_jsonl(tmp_path / "in.jsonl", rows), "--output", tmp_path / "out.jsonl"
    ).ok()
    done, refused = read(tmp_path / "out.jsonl")
    for choice in (choices := done["response"]["body"]["choices"]):
        assert json.loads(text := choice["message"]["content"]) in SCHEMAS[0]["enum"]
        assert "".join(each["token"] for each in choice["logprobs"]["content"]).startswith(text)
    assert len(choices) == 2 and "top_logprobs" in refused["error"]["message"]

    (tmp_path / "in.csv").write_text('prompt,note,n\n=1+1,"@a, ""b""",-5\n')
    (tmp_path / "choices.txt").write_text("\ufeff+a \r\n\r\n-b\r\n")
    flags = ("--output", tmp_path / "out.csv", "--choices", tmp_path / "choices.txt")
    detllm(*infer, tmp_path / "in.csv", *flags).ok()
    (row,) = csv.DictReader((tmp_path / "out.csv").read_text(encoding="utf-8-sig").splitlines())
    assert (row["prompt"], row["note"], row["n"]) == ("'=1+1", '\'@a, "b"', "-5")
    assert row["completion"] in ("'+a ", "'-b") and [*json.loads(row["probabilities"])] == [
        "+a ",
        "-b",
    ]


@torch.no_grad()
def test_an_answers_entropy_is_that_of_its_tempered_logits(tokenizer):
    model, settings = family("llama"), Generation(temperature=0.7, max_new_tokens=5)
    request = Request(0, [5, 6, 7], settings, wants_entropy=True)
    (answer,) = answered(scheduler(model, tokenizer, 8), [request])
    logits = model(torch.tensor([request.prompt + answer.first.tokens])).logits[0, 2:-1] / 0.7
    expected = torch.distributions.Categorical(logits=logits).entropy().sum()
    assert answer.first.entropy == pytest.approx(expected.item(), abs=1e-4)
