"""Every engine stays open for two rounds, and takes a follow-up while other requests still run."""

import contextlib
import functools
import json
import sys
import threading

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from determined_llm.config.engines import ENGINES
from determined_llm.config.inference import Generation
from determined_llm.inference import answering
from determined_llm.inference.requests import Request
from determined_llm.rendering.records import Chat
from tests.inference.test_local_engine import LIVELY, generated
from tests.inference.test_server import reply
from tests.inference.test_vllm import STANDIN, assert_none_is_left, starts
from tests.runtime.servers import serving
from tests.support import tiny
from tests.support.processes import detllm


def user(text):
    return {"role": "user", "content": text}


def ask(engine, turns, new_tokens):
    request = Request(0, Chat(turns), Generation(max_new_tokens=new_tokens))
    engine.submit(request)
    return request


def one_round(engine, name):
    """Ask one quick and two slow questions, and follow the quick one up once it is answered."""
    quick = ask(engine, [user(f"quick {name}")], 3)
    for number in range(2):
        ask(engine, [user(f"slow {name} {number}")], 24)
    finished = []
    while not any(answer.request is quick for answer in finished):
        finished += engine.poll()
    still_running = 3 - len(finished)
    said = next(answer.first.text for answer in finished if answer.request is quick)
    turns = [*quick.prompt.messages, {"role": "assistant", "content": said}, user(f"follow {name}")]
    ask(engine, turns, 5)
    while len(finished) < 4:
        finished += engine.poll()
    return {
        "still_running": still_running,
        "left_over": len(engine.poll()),
        "answers": [
            {
                "turns": answer.request.prompt.messages,
                "new_tokens": answer.request.settings.max_new_tokens,
                "error": answer.error,
                "text": answer.first.text,
                "tokens": answer.first.tokens,
                "scores": answer.scores,
            }
            for answer in finished
        ],
    }


def two_rounds_first(report):
    """Drive the engine that a real job has opened, on each rank, before the job's own rows."""
    own_answers = answering.answers

    def answers(engine, requests):
        rounds = [one_round(engine, name) for name in ("lamp", "box")]
        with report.open("a") as stream:
            stream.write(json.dumps(rounds) + "\n")
        return own_answers(engine, requests)

    answering.answers = answers


def echo_server():
    """It answers with the request's body. A slow request waits for its round's follow-up."""
    followed = {"lamp": threading.Event(), "box": threading.Event()}

    def respond(request):
        match json.loads(request.body)["messages"][-1]["content"].split():
            case ["follow", name]:
                followed[name].set()
            case ["slow", name, _]:
                followed[name].wait(60)
        return reply(request.body.decode())

    return serving(respond)


def check_generated(model, tokenizer, answer):
    prompt = tokenizer.apply_chat_template(answer["turns"], add_generation_prompt=True).input_ids
    expected = generated(model, prompt, answer["new_tokens"])
    assert answer["tokens"] == expected
    assert answer["text"] == tokenizer.decode(expected, skip_special_tokens=True)


@torch.no_grad()
def check_scored(model, tokenizer, answer):
    tokens = tokenizer.apply_chat_template(answer["turns"]).input_ids
    hidden = model.model(torch.tensor([tokens])).last_hidden_state[0, -1]
    assert answer["scores"] == pytest.approx(model.score(hidden).tolist(), abs=1e-4)


def check_echoed(model, tokenizer, answer):
    sent = json.loads(answer["text"])
    assert (sent["messages"], sent["max_tokens"]) == (answer["turns"], answer["new_tokens"])


def check_repeated(model, tokenizer, answer):
    prompt = tokenizer.apply_chat_template(answer["turns"], add_generation_prompt=True).input_ids
    ordinary = [token for token in prompt if token not in tokenizer.added_tokens_decoder]
    assert answer["tokens"] == ordinary[-answer["new_tokens"] :]
    assert answer["text"] == tokenizer.decode(answer["tokens"])


@pytest.mark.parametrize(
    "name", tiny.slow_except(["local", "server", "reward"], [*ENGINES, "reward"])
)
def test_two_rounds_with_a_follow_up_while_others_run(tmp_path, tokenizer, name):
    model = tiny.model(**LIVELY)
    engine = {"name": name, "batch_size": 4}
    check = check_generated
    slots = 1
    with contextlib.ExitStack() as stack:
        if name == "reward":  # Any job whose model gives scores gets this engine.
            model.config.num_labels = 1
            model = AutoModelForSequenceClassification.from_config(model.config)
            engine = {"batch_size": 2}
            check = check_scored
        elif ENGINES[name].starts_server:
            engine["command"] = f"{sys.executable} {STANDIN}"
            check = check_repeated
        elif ENGINES[name].is_remote:
            engine["url"] = stack.enter_context(echo_server())
            check = check_echoed
        elif ENGINES[name].splits_model:
            slots = 2
        for part in (model, tokenizer):
            part.save_pretrained(tmp_path / "model")
        tiny.write_jsonl(tmp_path / "in.jsonl", tiny.rows(2))
        job = detllm(
            *("infer", "--model", "model", "--input", "in.jsonl", "--output", "out.jsonl"),
            *("--slots", slots, "--config", f"engine={json.dumps(engine)}"),
            cwd=tmp_path,
            env={"STARTS": str(tmp_path / "starts")},
            before=functools.partial(two_rounds_first, tmp_path / "report"),
        )
    assert "2 rows, of which 0 failed" in job.ok().stderr
    of_ranks = [json.loads(line) for line in (tmp_path / "report").read_text().splitlines()]
    assert len(of_ranks) == slots and of_ranks[0] == of_ranks[-1]
    for result, word in zip(of_ranks[0], ("lamp", "box"), strict=True):
        assert result["still_running"] > 0 and result["left_over"] == 0
        asked = sorted(answer["turns"][-1]["content"] for answer in result["answers"])
        assert asked == [f"follow {word}", f"quick {word}", f"slow {word} 0", f"slow {word} 1"]
        for answer in result["answers"]:
            assert answer["error"] is None
            check(model.eval(), tokenizer, answer)
    assert len(starts(tmp_path)) == ("command" in engine)  # One server served every round.
    assert_none_is_left(tmp_path)
