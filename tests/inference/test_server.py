"""The server engine: against llama.cpp's real server, and against one that misbehaves."""

import contextlib
import email.utils
import functools
import json
import shutil
import time

import pytest

from benchmarks import llama_cpp
from determined_llm.config.engines import EngineConfig
from determined_llm.config.inference import Generation
from determined_llm.config.job import Job
from determined_llm.config.model import ModelConfig
from determined_llm.inference import engines
from determined_llm.inference.engines import wire
from determined_llm.inference.model import InferenceModel
from determined_llm.inference.requests import Request
from determined_llm.plan import Hardware, make_plan
from determined_llm.rendering.records import Chat
from determined_llm.utils.errors import Outage
from tests.runtime.servers import serving
from tests.support import tiny
from tests.support.calls import QUESTION, calling
from tests.support.processes import detllm, until
from tests.tasks.test_infer import read

KEY = "not-a-real-key"


def ask(tmp_path, url, rows, *overrides, output="out.jsonl", slots=1):
    engine = f"engine={{name: server, url: '{url}/v1', key_variable: SERVER_KEY, batch_size: 3}}"
    flags = [word for override in (engine, *overrides) for word in ("--config", override)]
    flags += ["--slots", slots]
    files = (
        "--input",
        tiny.write_jsonl(tmp_path / "in.jsonl", rows),
        "--output",
        tmp_path / output,
    )
    return detllm(
        "infer", "--model", "served", *files, "--max-new-tokens", 8, *flags, env={"SERVER_KEY": KEY}
    )


@pytest.mark.long
def test_llama_cpp_answers_as_the_local_engine_does(run, tmp_path, wide_model):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    if not (program := shutil.which("llama-server")):
        pytest.skip("llama.cpp's llama-server is not on PATH")
    run("run", f"model={wide_model}", "training.num_train_epochs=20", "training.save_steps=99").ok()
    folder = tmp_path / "run/model"
    parts = (kind.from_pretrained(folder) for kind in (AutoModelForCausalLM, AutoTokenizer))
    gguf_file = llama_cpp.write_gguf(*parts, tmp_path / "model.gguf")
    rows = [*tiny.rows(8), {"prompt": "7" * 900}]
    options = ("--api-key", KEY, "-np", 3, "-c", 768, "-t", 1, "-fa", "off")
    with llama_cpp.serving(program, gguf_file, *options) as (url, _):
        assert "9 rows, of which 1 failed" in ask(tmp_path, url, rows).ok().stderr
        ask(tmp_path, url, rows, "engine.key_variable=null", output="no.jsonl").refused("said 401")
    files = ("--input", tmp_path / "in.jsonl", "--output", tmp_path / "local.jsonl")
    detllm("infer", "--model", folder, *files, "--max-new-tokens", 8).ok()
    assert read(tmp_path / "out.jsonl")[:8] == read(tmp_path / "local.jsonl")[:8]


def reply(text, **more):
    return 200, {"choices": [{"message": {"content": text}, "finish_reason": "stop"}], **more}


def prompt_of(request):
    return json.loads(request.body)["messages"][0]["content"]


def completions(tmp_path):
    return [row.get("completion") for row in read(tmp_path / "out.jsonl")]


NUMBERS = [{"prompt": str(number)} for number in range(12)]


@pytest.mark.slow
def test_retries_a_bound_on_requests_and_an_outage(tmp_path):
    asked, open_, widths, failing = [], [], [], ["11"]

    def respond(request):
        text = prompt_of(request)
        asked.append(text)
        open_.append(text)
        widths.append(len(open_))
        time.sleep(0.05)
        open_.remove(text)
        if (text == "3" and asked.count(text) == 1) or text in failing:
            return 503, request.headers["Authorization"]
        return reply(f"re {text}")

    with serving(respond) as url:
        failed = ask(tmp_path, url, NUMBERS, "engine.retries=2").refused("failed 3 times", "503")
        assert KEY not in failed.stderr and max(widths) == 3
        asked[:], failing[:] = [], []
        ask(tmp_path, url, NUMBERS).ok()
    assert asked == ["11"]
    assert completions(tmp_path) == [f"re {n}" for n in range(12)]


@pytest.mark.parametrize("slots", tiny.slow_except([1], [1, 2]))
def test_a_row_that_always_crashes_the_server(tmp_path, slots):
    asked, crashing = [], {"2", "7"}

    def respond(request):
        asked.append(text := prompt_of(request))
        return (500, {"error": "crash"}) if text in crashing else reply(f"re {text}")

    with serving(respond) as url:
        start = functools.partial(ask, tmp_path, url, NUMBERS, "engine.retries=0", slots=slots)
        start().refused("said 500", "server_errors")
        assert len(asked) == 12 and not (tmp_path / "out.jsonl").exists()
        asked.clear()
        crashing.remove("2")
        assert "of which 1 failed" in start("engine.server_errors=record").ok().stderr
    assert sorted(asked) == ["2", "7"]
    assert completions(tmp_path) == [None if n == 7 else f"re {n}" for n in range(12)]


def served_model(**engine):
    job = Job(task="infer", model=ModelConfig(name="served"), engine=EngineConfig(**engine))
    return InferenceModel(make_plan(job, Hardware.detect(1)), None, job.base_model)


def answers(respond, count=1, generation=None, **settings):
    chat = Chat([{"role": "user", "content": "hi"}])
    requests = (Request(n, chat, Generation(**generation or {})) for n in range(count))
    with serving(respond) as url:
        model = served_model(name="server", url=url, **settings)
        with contextlib.closing(engines.open_engine(model)) as engine:
            return [answer for batch in engines.answers(engine, requests) for answer in batch]


def test_a_server_that_refuses_dots_in_names_gets_underscores():
    accepted = []

    def respond(request):
        if b"math.hypot" in request.body:
            refusal = "Invalid 'tools[0].function.name': string does not match pattern."
            return 400, {"error": {"message": refusal}}
        if b"math_hypot" not in request.body:
            return 404, {}
        accepted.append(json.loads(request.body))
        call = {"id": "1", "function": {"name": "math_hypot", "arguments": "{}"}}
        return 200, {"choices": [{"message": {"tool_calls": [call]}}]}

    tools = [{"type": "function", "function": {"name": "math.hypot", "return": {"type": "number"}}}]
    result = {"role": "tool", "name": "math.hypot", "content": "5"}
    chat = Chat([QUESTION, calling(("math.hypot", {})), result], tools)
    with serving(respond) as url:
        model = served_model(name="server", url=url)
        with contextlib.closing(engines.open_engine(model)) as engine:
            request = Request(0, chat, Generation(tool_choice="math.hypot"))
            (answer,) = engines.answer_all(engine, [request])
    assert [call["function"]["name"] for call in answer.first.tool_calls] == ["math.hypot"]
    assert accepted[-1]["tools"] == [{"type": "function", "function": {"name": "math_hypot"}}]


def test_a_server_that_crashes_on_every_row_is_soon_left_alone():
    asked = []
    with pytest.raises(Outage, match="said 500"):
        answers(lambda _: asked.append(1) or (500, {}), count=1000, retries=0, batch_size=2)
    assert len(asked) < 8


def test_retry_after_is_honoured():
    times = []

    def respond(_):
        times.append(time.monotonic())
        return (429, {}, {"Retry-After": 2}) if len(times) == 1 else reply("late")

    assert answers(respond)[0].first.text == "late" and times[1] - times[0] >= 2
    tomorrow = email.utils.formatdate(time.time() + 86400, usegmt=True)
    with pytest.raises(Outage, match="asks for a wait of"):
        answers(lambda _: (503, {}, {"Retry-After": tomorrow}))


def test_a_retry_after_holds_back_other_rows_and_closing_ends_the_wait():
    asked = []
    chat = Chat([{"role": "user", "content": "hi"}])
    with serving(lambda _: asked.append(1) or (429, {}, {"Retry-After": 600})) as url:
        engine = engines.open_engine(served_model(name="server", url=url))
        engine.submit(Request(0, chat, Generation()))
        until(lambda: engine._quiet_until)
        engine.submit(Request(1, chat, Generation()))
        assert engine.poll() == []
        engine.close()
        until(lambda: all(future.done() for future in engine._running), 10)
    assert len(asked) == 1


_CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}


@pytest.mark.parametrize(
    ("message", "text", "reasoning"),
    [
        ({"tool_calls": [_CALL]}, "", None),
        ({"content": None, "reasoning_content": "hm"}, "", "hm"),
        ({"content": "blue", "reasoning": "hm"}, "blue", "hm"),
        ({"content": "<think>hm</think>blue"}, "blue", "hm"),
        ({"content": "<think>it may be blue"}, "", "it may be blue"),
        ({"content": [{"type": "text", "text": "blue"}]}, "blue", None),
    ],
)
def test_replies_as_servers_really_give_them(message, text, reasoning):
    usage = {"prompt_tokens": None, "completion_tokens": None}
    (answer,) = answers(lambda _: (200, {"choices": [{"message": message}], "usage": usage}))
    assert (answer.first.text, answer.first.reasoning, answer.completion_tokens) == (
        text,
        reasoning,
        0,
    )
    assert answer.error is None and answer.first.tool_calls == message.get("tool_calls")


def test_an_aborted_answer_is_asked_again_and_never_recorded():
    aborted = 200, {"choices": [{"message": {"content": "bl"}, "finish_reason": "abort"}]}
    replies = iter([aborted, reply("blue")])
    assert answers(lambda _: next(replies))[0].first.text == "blue"
    with pytest.raises(Outage, match="aborted"):
        answers(lambda _: aborted, retries=0, server_errors="record")


@pytest.mark.parametrize("is_closed", [True, False])
def test_requests_adapt_to_what_openai_refuses(is_closed):
    sent = []

    def respond(request):
        sent.append(body := json.loads(request.body))
        named = body["response_format"]["json_schema"]
        if "max_tokens" in body:
            problem = "'max_tokens' is not supported. Use 'max_completion_tokens' instead."
        elif named.get("strict") and named["schema"]["additionalProperties"]:
            problem = "Invalid schema for response_format 'answer'."
        else:
            return reply("{}")
        return 400, {"error": {"message": problem}}

    schema = {"type": "object", "additionalProperties": not is_closed}
    given = answers(respond, 3, {"json_schema": schema}, retries=0, batch_size=1)
    assert [answer.first.text for answer in given] == ["{}"] * 3
    assert len(sent) == 3 + (1 if is_closed else 2) and sent[-1]["max_completion_tokens"] == 256
    assert sent[-1]["response_format"]["json_schema"].get("strict", False) == is_closed


def test_calls_and_their_results_get_the_ids_that_openai_requires():
    call = {"type": "function", "function": {"name": "count", "arguments": {}}}
    result = {"role": "tool", "content": "7"}
    turns = [{"role": "assistant", "content": "", "tool_calls": [call, call | {"id": "own"}, call]}]
    turns += [result | {"tool_call_id": "own"}, result, result]
    calling, *results = wire.body_of(Request(0, Chat(turns), Generation()), wire.Dialect())[
        "messages"
    ]
    first, own, last = (each["id"] for each in calling["tool_calls"])
    assert [each["tool_call_id"] for each in results] == ["own", first, last]
    assert own == "own" and first != last


def test_a_batch_request_is_sent_as_it_is_and_a_refusal_keeps_its_status(tmp_path):
    def body(text, **more):
        return {"model": "served", "messages": [{"role": "user", "content": text}], **more}

    bodies = [body("a", max_completion_tokens=5), body("b", temperature=0.5), body("bad")]
    rows = [{"custom_id": str(n), "body": each} for n, each in enumerate(bodies)]
    sent, refusal = {}, {"error": {"message": "too long"}}

    def respond(request):
        sent[prompt_of(request)] = json.loads(request.body)
        return (400, refusal) if prompt_of(request) == "bad" else reply("fine")

    with serving(respond) as url:
        ask(tmp_path, url, rows).ok()
    # The job itself sets a length, which serves the request that has none.
    assert (sent["a"], sent["b"]) == (bodies[0], bodies[1] | {"max_tokens": 8})
    responses = [row["response"] for row in read(tmp_path / "out.jsonl")]
    assert [response["status_code"] for response in responses] == [200, 200, 400]
    assert responses[2]["body"] == refusal
